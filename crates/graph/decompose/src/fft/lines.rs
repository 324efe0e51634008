//! Writes a transform as [`Op::Dft`], for lines that a GPU's block can hold, and a real one as a complex one of half its
//! length.

use ferrox_ir::formula::formula;
use ferrox_ir::{BinaryOp, Builder, Dims, ElementType, Literal, Op, TensorType, UnaryOp, Value, root_of_unity};
use itertools::{Itertools, iproduct};
use smallvec::smallvec;

use super::Dft;
use crate::shorthand::Shorthand;

/// A shorter line is a few multiply-adds in one thread.
const SHORTEST: usize = 9;
/// A block has up to 512 threads for the points of its lines, and each holds up to 32.
const MOST_POINTS: usize = 8192;
/// Such a prime is one butterfly, however narrow the others are.
const GREATEST_PRIME: usize = 13;
/// Lines that run down the columns of an array are taken together, so that each of its rows fills half a sector.
const LEAST_ROW_BYTES: usize = 16;

impl Dft {
    /// The radices of a kernel for lines of this `length`, which lie `inner` elements apart. `None` if there is no kernel.
    pub(super) fn radices(self, length: usize, inner: usize) -> Option<Dims> {
        let points = length.saturating_mul(inner.min(LEAST_ROW_BYTES / self.complex.real().bytes()));
        let fits = length >= SHORTEST && points <= MOST_POINTS && points * self.complex.bytes() <= self.line_bytes;
        fits.then(|| balanced_radices(length, self.widest_radix))?
    }

    /// Transforms the middle axis of three.
    pub(super) fn in_kernel(self, b: &mut Builder, x: Value, radices: Dims) -> Value {
        let x = b.convert(x, self.complex);
        let mut operands = [UnaryOp::Real, UnaryOp::Imag].map(|part| b.unary(part, x)).to_vec();
        // Exchanging the two parts, before and after, makes the forward transform into the inverse one.
        operands.rotate_left(usize::from(self.inverse));
        let passes = (1..radices.len()).map(|pass| (radices[pass], radices[..pass].iter().product::<usize>()));
        let factors = passes.flat_map(|(radix, done)| {
            iproduct!(1..radix, 0..done).flat_map(move |(part, frequency)| {
                let [cos, sin] = root_of_unity(part * frequency, done * radix);
                [cos, -sin]
            })
        });
        let ty = TensorType::new(self.complex.real(), &[b.dims(x)[1] - radices[0], 2]);
        operands.extend((radices.len() > 1).then(|| Literal::from_f64(ty, factors)).map(|table| b.constant(table)));
        let mut parts = b.push(Op::Dft(radices), &operands);
        parts.rotate_left(usize::from(self.inverse));
        b.binary(BinaryOp::Complex, parts[0], parts[1])
    }

    /// Half the spectrum of each of some real `rows`, whose length is even.
    pub(super) fn of_real(self, b: &mut Builder, rows: Value) -> Value {
        let (count, half) = (b.dims(rows)[0], b.dims(rows)[1] / 2);
        let pairs = b.reshape(rows, &[count, half, 2]);
        let [even, odd] = [0, 1].map(|part| b.slice_axis(pairs, 2, part, part + 1));
        let packed = b.binary(BinaryOp::Complex, even, odd);
        let spectrum = self.transform(b, packed);
        let twice = b.broadcast(spectrum, &[count, 2, half, 1], &[0, 2, 3]);
        let twice = b.reshape(twice, &[count, 2 * half]);
        let periodic = b.slice_axis(twice, 1, 0, half + 1);
        let unpacked = self.with_opposites(b, periodic, half + 1);
        super::divided(b, unpacked, 2)
    }

    /// The real rows that have these halves of a spectrum, without normalisation.
    pub(super) fn to_real(self, b: &mut Builder, spectra: Value) -> Value {
        let (count, half) = (b.dims(spectra)[0], b.dims(spectra)[1] - 1);
        // A real signal has no imaginary part at its least and greatest frequencies.
        let frequency = b.iota(ElementType::I32, &[count, half + 1], 1);
        let spectra = formula(b, [spectra, frequency], |[x, frequency]| {
            x.real().complex((frequency.ne(0) & frequency.ne(half)).select(x.imag(), 0))
        });
        let packed = self.with_opposites(b, spectra, half);
        let packed = b.reshape(packed, &[count, half, 1]);
        let packed = self.transform(b, packed);
        let parts = [UnaryOp::Real, UnaryOp::Imag].map(|part| b.unary(part, packed));
        let pairs = b.concatenate(&parts, 2);
        b.reshape(pairs, &[count, 2 * half])
    }

    /// Joins each of the first frequencies of `spectra` with its opposite. Going forward, that parts the spectra of the even
    /// and the odd samples and gives twice that of them all. Going backward, it packs them.
    fn with_opposites(self, b: &mut Builder, spectra: Value, frequencies: usize) -> Value {
        let half = b.dims(spectra)[1] - 1;
        let opposites = b.op(Op::Reverse(smallvec![1]), &[spectra]);
        let opposites = b.conjugate(opposites);
        let [own, opposite] = [spectra, opposites].map(|array| b.slice_axis(array, 1, 0, frequencies));
        // The last factor is a quarter turn.
        let turns = self.roots(b, 4 * half, &[frequencies], (0..frequencies).map(|frequency| 2 * frequency + half));
        let turns = b.broadcast(turns, &b.dims(own), &[1]);
        formula(b, [own, opposite, turns], |[own, opposite, turns]| own + opposite + turns * (own - opposite))
    }
}

/// The fewest radices whose product is `length`, as nearly equal as they can be, the widest first.
fn balanced_radices(length: usize, widest: usize) -> Option<Dims> {
    if length == 1 {
        return Some(Dims::new());
    }
    let is_prime = |radix: usize| (2..radix).all(|factor| !radix.is_multiple_of(factor));
    let firsts = (2..=widest.max(GREATEST_PRIME))
        .filter(|&radix| length.is_multiple_of(radix) && (radix <= widest || is_prime(radix)));
    let choices = firsts.filter_map(|first| {
        let rest = balanced_radices(length / first, widest.min(first))?;
        Some(rest.into_iter().chain([first]).sorted().rev().collect::<Dims>())
    });
    choices.min_by_key(|radices| (radices.len(), radices.clone()))
}
