//! Expands Fourier transforms. On a GPU, each axis whose [`lines`] fit in a block becomes an op that fuses. Other large
//! transforms call the library, if there is one.
//!
//! What is left takes O(n log n) by Stockham's algorithm, each stage of which is a matmul with a small DFT matrix and a
//! multiplication by twiddle factors.
//! A length without small factors becomes a convolution of a power-of-two length, by Bluestein's algorithm.

mod lines;

use ferrox_ir::formula::formula;
use ferrox_ir::{
    BinaryOp, Builder, Callee, ElementType, Fft, FftKind, Library, Literal, Node, Op, TensorType, Value, root_of_unity,
};
use itertools::iproduct;
use smallvec::smallvec;

use crate::shorthand::{Shorthand, product};
use crate::{Options, routine};

/// Up to this many points, a transform is a matmul or two that fuse with their neighbours.
const TINY: usize = 32;
/// From this many points in all, the CPU's library repays its call even for such transforms.
const MANY_POINTS_ON_A_CPU: usize = 1 << 12;
/// A stage costs its radix in arithmetic and one pass over memory.
const MAX_RADIX: usize = 16;
/// A kernel's thread takes a butterfly of that radix only in f32, and if this many points leave enough threads for a GPU.
const LEAST_POINTS_FOR_WIDE_BUTTERFLIES: usize = 1 << 21;
/// Up to this prime, one matmul is cheaper than Bluestein's three transforms.
const MAX_PRIME: usize = 127;
/// A longer table of twiddle factors is the outer product of two short ones.
const MAX_TABLE: usize = 1024;

pub(crate) fn expand(b: &mut Builder, kind: FftKind, lengths: &[usize], operand: Value, options: &Options) -> Value {
    let dims = b.dims(operand);
    let batch = &dims[..dims.len() - lengths.len()];
    let fft =
        Callee::Fft(Fft { kind, real: b.element(operand).real(), batch: product(batch), lengths: lengths.into() });
    let complex = if b.element(operand).real() == ElementType::F32 { ElementType::C64 } else { ElementType::C128 };
    let inverse = matches!(kind, FftKind::Inverse | FftKind::RealInverse);
    let is_large = product(&dims) >= LEAST_POINTS_FOR_WIDE_BUTTERFLIES;
    let widest_radix = if is_large && complex == ElementType::C64 { MAX_RADIX } else { MAX_RADIX / 2 };
    let dft = Dft { complex, inverse, widest_radix, line_bytes: options.transform_bytes };
    if let Some(result) = dft.in_place_of_transpose(b, kind, lengths, operand) {
        return result;
    }
    let is_tiny = product(lengths) <= TINY && (!options.few_threads || product(&dims) < MANY_POINTS_ON_A_CPU);
    let is_generated = is_tiny || dft.has_kernels(kind, lengths);
    if !options.libraries.contains(Library::Fft) || is_generated || fft.signature().is_none() {
        return generate(b, dft, kind, lengths, operand);
    }
    let operand =
        if kind == FftKind::RealInverse && options.nvidia_libraries { hermitian(b, operand, lengths) } else { operand };
    let mut x = routine::call(b, fft, &[operand])[0];
    if inverse {
        x = divided(b, x, product(lengths));
    }
    x = b.split_axis(x, 0, batch);
    if kind == FftKind::RealInverse { x } else { routine::joined(b, x) }
}

/// What is left of a length for Bluestein's algorithm, whose table of that size is computed while the user waits.
pub(crate) fn chirp_length(mut length: usize) -> usize {
    for radix in 2..=MAX_PRIME {
        while length > 0 && length.is_multiple_of(radix) {
            length /= radix;
        }
    }
    length
}

/// Half a spectrum, without the part that no real signal has: NumPy and the CPU's routine ignore it, and cuFFT does not.
fn hermitian(b: &mut Builder, x: Value, lengths: &[usize]) -> Value {
    let (dims, last) = (b.dims(x), b.ty(x).rank() - 1);
    let opposite = (last + 1 - lengths.len()..last).filter(|&axis| dims[axis] > 1).fold(x, |x, axis| {
        let (first, rest) = (b.slice_axis(x, axis, 0, 1), b.slice_axis(x, axis, 1, dims[axis]));
        let rest = b.op(Op::Reverse(smallvec![axis]), &[rest]);
        b.concatenate(&[first, rest], axis)
    });
    let (opposite, frequency) = (b.conjugate(opposite), b.iota(ElementType::index_for(2 * dims[last]), &dims, last));
    let half = b.constant(Literal::scalar(b.element(x).real(), 0.5));
    formula(b, [x, opposite, frequency, half], |[x, opposite, frequency, half]| {
        let mirrors_itself = frequency.eq(0) | (frequency * 2).eq(lengths[lengths.len() - 1]);
        mirrors_itself.select(x * half + opposite * half, x)
    })
}

fn generate(b: &mut Builder, dft: Dft, kind: FftKind, lengths: &[usize], operand: Value) -> Value {
    let (last, length) = (b.ty(operand).rank() - 1, lengths[lengths.len() - 1]);
    let by_rows = |b: &mut Builder, x: Value, transform: fn(Dft, &mut Builder, Value) -> Value| {
        let dims = b.dims(x);
        let rows = b.reshape(x, &[product(&dims[..last]), dims[last]]);
        let rows = transform(dft, b, rows);
        b.split_axis(rows, 0, &dims[..last])
    };
    let mut x = match kind {
        FftKind::RealInverse => operand,
        FftKind::RealForward if dft.packs_real(length) => by_rows(b, operand, Dft::of_real),
        FftKind::RealForward => {
            let whole = dft.along(b, operand, last);
            b.slice_axis(whole, last, 0, length / 2 + 1)
        }
        _ => dft.along(b, operand, last),
    };
    x = (last + 1 - lengths.len()..last).fold(x, |x, axis| dft.along(b, x, axis));
    if kind == FftKind::RealInverse && dft.packs_real(length) {
        x = by_rows(b, x, Dft::to_real);
    } else if kind == FftKind::RealInverse {
        if length > 2 {
            // The missing half of a real signal's spectrum mirrors the given one.
            let mirrored = b.slice_axis(x, last, 1, length.div_ceil(2));
            let mirrored = b.op(Op::Reverse(smallvec![last]), &[mirrored]);
            let mirrored = b.conjugate(mirrored);
            x = b.concatenate(&[x, mirrored], last);
        }
        x = dft.along(b, x, last);
        x = b.real(x);
    }
    if dft.inverse { divided(b, x, product(lengths)) } else { x }
}

fn divided(b: &mut Builder, x: Value, divisor: usize) -> Value {
    let (op, number) =
        if divisor.is_power_of_two() { (BinaryOp::Mul, 1.0 / divisor as f64) } else { (BinaryOp::Div, divisor as f64) };
    let number = b.filled(Literal::scalar(b.element(x).real(), number), &b.dims(x));
    b.scale(op, x, number)
}

/// A transform without normalisation.
#[derive(Clone, Copy)]
struct Dft {
    complex: ElementType,
    inverse: bool,
    /// As [`Options::transform_bytes`].
    line_bytes: usize,
    /// That of a butterfly in a kernel's thread.
    widest_radix: usize,
}

impl Dft {
    /// Whether a real transform of this length is best taken as a complex one of half that.
    fn packs_real(self, length: usize) -> bool {
        length.is_multiple_of(2) && self.radices(length / 2, 1).is_some()
    }

    /// JAX moves the axis that it transforms to the end, and afterwards back. A kernel can take that axis where it lies.
    fn in_place_of_transpose(self, b: &mut Builder, kind: FftKind, lengths: &[usize], operand: Value) -> Option<Value> {
        let (Node { op: Op::Transpose(order), operands, .. }, &[length]) = (b.producer(operand).clone(), lengths)
        else {
            return None;
        };
        let axis = *order.last().filter(|_| matches!(kind, FftKind::Forward | FftKind::Inverse))?;
        self.radices(length, product(&b.dims(operands[0])[axis + 1..]))?;
        let x = self.along(b, operands[0], axis);
        let x = if self.inverse { divided(b, x, length) } else { x };
        Some(b.transpose(x, &order))
    }

    /// Whether a kernel takes each axis that is too long for one matmul.
    fn has_kernels(self, kind: FftKind, lengths: &[usize]) -> bool {
        let (mut sizes, last) = (lengths.to_vec(), lengths.len() - 1);
        let is_real = matches!(kind, FftKind::RealForward | FftKind::RealInverse);
        if is_real {
            sizes[last] = lengths[last] / 2 + 1;
        }
        let has_kernel = |axis: usize| {
            axis == last && is_real && self.packs_real(lengths[axis])
                || self.radices(lengths[axis], product(&sizes[axis + 1..])).is_some()
        };
        (0..lengths.len()).any(has_kernel)
            && (0..lengths.len()).all(|axis| has_kernel(axis) || lengths[axis] <= MAX_RADIX)
    }

    /// `x` may be real.
    fn along(self, b: &mut Builder, x: Value, axis: usize) -> Value {
        let dims = b.dims(x);
        let x = b.reshape(x, &[product(&dims[..axis]), dims[axis], product(&dims[axis + 1..])]);
        let x = self.transform(b, x);
        b.reshape(x, &dims)
    }

    /// Transforms the middle axis of three.
    fn transform(self, b: &mut Builder, x: Value) -> Value {
        let dims = b.dims(x);
        let (outer, n, inner) = (dims[0], dims[1], dims[2]);
        if let Some(radices) = self.radices(n, inner) {
            return self.in_kernel(b, x, radices);
        }
        let mut radices = (2..=MAX_RADIX).rev().chain(MAX_RADIX + 1..=MAX_PRIME);
        let Some(radix) = radices.find(|&radix| n.is_multiple_of(radix)) else {
            let x = b.convert(x, self.complex);
            return if n == 1 { x } else { self.bluestein(b, x) };
        };
        let rest = n / radix;
        let (x, matrix) = (b.split_axis(x, 1, &[radix, rest]), self.table(b, radix, [radix, radix], 1));
        let x = b.contract((x, 1), (matrix, 0), 0);
        let mut x = b.transpose(x, &[0, 1, 3, 2]);
        if rest > 1 {
            let twiddles = self.twiddles(b, rest, radix);
            let twiddles = b.broadcast(twiddles, &b.dims(x), &[1, 2]);
            x = b.mul(x, twiddles);
        }
        let x = b.reshape(x, &[outer, rest, radix * inner]);
        let x = self.transform(b, x);
        b.reshape(x, &dims)
    }

    /// Since `2jk = j² + k² - (k - j)²`, a transform is a convolution with a chirp between two products with it.
    fn bluestein(self, b: &mut Builder, x: Value) -> Value {
        let (n, zero) = (b.dims(x)[1], b.zero(self.complex));
        let size = (2 * n - 1).next_power_of_two();
        let times = |b: &mut Builder, x: Value, factors: Value| {
            let factors = b.broadcast(factors, &b.dims(x), &[1]);
            b.mul(x, factors)
        };
        let chirp = self.roots(b, 2 * n, &[n], (0..n).map(|j| j * j));
        let (forward, backward) = (Self { inverse: false, ..self }, Self { inverse: true, ..self });

        let ahead = b.conjugate(chirp);
        let behind = b.slice_axis(ahead, 0, 1, n);
        let behind = b.op(Op::Reverse(smallvec![0]), &[behind]);
        let ahead = b.pad_axis(ahead, zero, 0, 0, size - (2 * n - 1));
        let filter = b.concatenate(&[ahead, behind], 0);
        let filter = forward.along(b, filter, 0);
        let filter = divided(b, filter, size);

        let x = times(b, x, chirp);
        let x = b.pad_axis(x, zero, 1, 0, size - n);
        let x = forward.transform(b, x);
        let x = times(b, x, filter);
        let x = backward.transform(b, x);
        let x = b.slice_axis(x, 1, 0, n);
        times(b, x, chirp)
    }

    /// `[rows, radix]` powers `jk` of the root of unity of order `rows * radix`.
    fn twiddles(self, b: &mut Builder, rows: usize, radix: usize) -> Value {
        if rows <= MAX_TABLE {
            return self.table(b, rows * radix, [rows, radix], 1);
        }
        let step = rows.isqrt().next_power_of_two();
        let dims = [rows.div_ceil(step), step, radix];
        let [coarse, fine] = [(0, step), (1, 1)].map(|(axis, step)| {
            let table = self.table(b, rows * radix, [dims[axis], radix], step);
            b.broadcast(table, &dims, &[axis, 2])
        });
        let table = b.mul(coarse, fine);
        let table = b.reshape(table, &[dims[0] * step, radix]);
        b.slice_axis(table, 0, 0, rows)
    }

    /// The powers `step * j * k` of the root of unity of `order`.
    fn table(self, b: &mut Builder, order: usize, dims: [usize; 2], step: usize) -> Value {
        self.roots(b, order, &dims, iproduct!(0..dims[0], 0..dims[1]).map(|(j, k)| step * j * k))
    }

    fn roots(self, b: &mut Builder, order: usize, dims: &[usize], powers: impl Iterator<Item = usize>) -> Value {
        let parts = powers.flat_map(|power| {
            let [re, im] = root_of_unity(power, order);
            [re, if self.inverse { im } else { -im }]
        });
        let parts = Literal::from_f64(TensorType::new(self.complex.real(), &[2 * product(dims)]), parts);
        b.constant(parts.reinterpreted(TensorType::new(self.complex, dims)))
    }
}
