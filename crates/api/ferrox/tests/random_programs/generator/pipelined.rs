//! Small matmuls in the form that `select-matmul` leaves, with all that the pipelined GEMM can fuse before and after.
//!
//! As in the other families, every sum is exact. Elements that a matmul must not read, such as those beside a slice or
//! after the last group of a ragged dot, are NaN wherever the type has one.

use ferrox_ir::ElementType::{self, Bf16, F8E4M3Fn, F8E5M2, F16, F32, I8, I16, I32, U8};
use ferrox_ir::{BinaryOp, Dot, Literal, Op, Precision, Ragged, RaggedDot, TensorType, Value};
use ferrox_ir::{inverse_permutation, row_major_strides};
use num_integer::gcd;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::Generator;
use crate::case::Case;

const FORMATS: &[[ElementType; 2]] = &[
    [F32, F32],
    [F32, F32],
    [Bf16, Bf16],
    [Bf16, Bf16],
    [F16, F16],
    [I8, I8],
    [U8, I8],
    [I8, U8],
    [F8E4M3Fn, F8E4M3Fn],
    [F8E5M2, F8E4M3Fn],
    [F8E4M3Fn, F8E5M2],
];
/// Whole 16-byte vectors in every format. The last has more rows than a band of the work order.
const ALIGNED_SIZES: &[usize] = &[16, 48, 64, 64, 80, 128, 128, 144, 192, 256, 320, 528, 2176];
const OTHER_SIZES: &[usize] = &[1, 2, 3, 7, 24, 33, 63, 65, 72, 100, 130, 200, 257, 2100];
/// Keep the interpreter and the simulator quick. Sizes count as whole units, since a tile costs as much when it is not full.
const MOST_MULTIPLY_ADDS: usize = 1 << 23;
const MOST_RESULTS: usize = 150_000;
/// The rows and columns that an epilogue warp takes at a time.
const UNIT: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    /// The product of two matmuls with one left operand, as in a gated MLP.
    Pair,
    /// The same, with the two as halves of one matmul.
    Halves,
    /// A sum of matmuls, which may become one with its K dimension in segments.
    Sum,
    /// One that has been joined already.
    Segments,
    /// Narrow layers, each of which feeds the next.
    Chain,
    /// A matrix times its own transpose.
    Symmetric,
    Rotary,
    /// A plain matmul, one of whose operands the consumers could convert themselves.
    Raw,
}

const FORMS: &[Form] = {
    use Form::*;
    &[Plain, Plain, Plain, Pair, Halves, Sum, Segments, Chain, Symmetric, Symmetric, Rotary, Raw, Raw]
};

struct Matmuls<'a> {
    g: Generator<'a>,
    arguments: Vec<Literal>,
    /// Whether the operands are such that the TMA can copy them, which clusters need.
    is_tidy: bool,
    /// How many more operands come before the one that is converted or transposed, however tidy the others are.
    before_raw: Option<usize>,
}

/// Says which elements of a batch of matrices are NaN.
type Poison<'a> = &'a dyn Fn([usize; 3]) -> bool;

pub fn pipelined(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let form = FORMS[seed as usize % FORMS.len()];
    let is_tidy = random.random_bool(if matches!(form, Form::Sum | Form::Segments) { 0.75 } else { 0.4 });
    let before_raw = (form == Form::Raw).then(|| random.random_range(0..2));
    let is_tidy = is_tidy || form == Form::Raw;
    let mut matmuls = Matmuls { g: Generator::new(&mut random, 20_000), arguments: Vec::new(), is_tidy, before_raw };
    let value = matmuls.product(form);
    let value = matmuls.epilogue(value);
    let Matmuls { mut g, mut arguments, .. } = matmuls;
    let output = g.output(value);
    g.pool = vec![value, output];
    if g.below(5) == 0 {
        g.pool[1] = g.update(output, &mut arguments);
    }
    g.finish(arguments, 1)
}

impl Matmuls<'_> {
    fn product(&mut self, form: Form) -> Value {
        let ragged = match form {
            Form::Chain | Form::Symmetric | Form::Raw => None,
            Form::Segments => self.g.pick(&[None, Some(Ragged::Rows)]),
            _ => self.g.pick(&[None, None, Some(Ragged::Rows), Some(Ragged::Contraction)]),
        };
        let mut elements = self.g.pick(FORMATS);
        while form == Form::Chain && elements[0].bytes() == 1 {
            elements = self.g.pick(FORMATS);
        }
        // The terms of a sum are not rounded one by one, so their type must hold them exactly.
        let floats: &[_] = if form == Form::Sum { &[F32] } else { &[F32, F32, Bf16, F16] };
        let result = if elements[0].is_float() { self.g.pick(floats) } else { I32 };
        let is_float8 = elements[0].is_float() && elements[0].bytes() == 1;
        let precision = if is_float8 && self.g.below(3) == 0 { Precision::Highest } else { Precision::Default };
        let [batch, m, n, k] = self.sizes(form, ragged);
        let starts = self.offsets(batch, if ragged == Some(Ragged::Rows) { m } else { k });
        let offsets = ragged.map(|_| self.array(I32, &[batch + 1], |_, at| starts[at] as f64));
        let (op, batches) = match ragged {
            None => (Op::Dot(Box::new(Dot::of_matrices([false; 2], precision, result))), [batch; 2]),
            Some(ragged) => (Op::RaggedDot(RaggedDot { ragged, precision, result }), [1, ragged.matrices(batch)[0]]),
        };

        // One group may hold NaNs too, which must not reach its neighbours.
        let spoilt = self.g.below(4 * batch);
        let is_spoilt = |at: usize| starts[1..].iter().position(|&end| at < end).is_none_or(|group| group == spoilt);
        let poison = |side: usize, [matrix, row, column]: [usize; 3]| match (ragged, side) {
            (None, _) => false,
            (Some(Ragged::Rows), 1) => starts[matrix] == starts[matrix + 1],
            (Some(Ragged::Contraction), 0) => is_spoilt(column),
            _ => is_spoilt(row),
        };
        let left = |this: &mut Self, k| this.operand(elements[0], [batches[0], m, k], 2, &|index| poison(0, index));
        let right = |this: &mut Self, k, n| this.operand(elements[1], [batches[1], k, n], 1, &|index| poison(1, index));
        let times = |this: &mut Self, lhs, rhs| this.g.b.op(op.clone(), &[&[lhs, rhs], offsets.as_slice()].concat());
        let times_new = |this: &mut Self, lhs: Value, n| {
            let rhs = right(this, this.g.b.ty(lhs).dims[2], n);
            times(this, lhs, rhs)
        };

        let lhs = left(self, k);
        match form {
            Form::Plain | Form::Raw => times_new(self, lhs, n),
            Form::Pair => {
                let [value, gate] = [n; 2].map(|n| times_new(self, lhs, n));
                self.gated(value, gate)
            }
            Form::Halves => {
                let whole = times_new(self, lhs, 2 * n);
                let [value, gate] = [0, n].map(|start| self.g.b.slice_axis(whole, 2, start, start + n));
                self.gated(value, gate)
            }
            Form::Sum => (0..1 + self.g.below(2)).fold(times_new(self, lhs, n), |total, _| {
                let k = if ragged == Some(Ragged::Contraction) { k } else { self.g.pick(&[k, 16, 48, 80]) };
                let lhs = left(self, k);
                let term = times_new(self, lhs, n);
                let factor = self.g.pick(&[1.0, 1.0, 2.0]);
                let term = self.g.b.binary_with(BinaryOp::Mul, term, factor);
                self.g.b.add(total, term)
            }),
            Form::Segments => {
                let (mut lhs, mut rhs) = (vec![lhs], vec![right(self, k, n)]);
                for _ in 0..1 + self.g.below(2) {
                    let k = self.g.pick(&[8, 16, 48, 80, 144]);
                    lhs.push(left(self, k));
                    rhs.push(right(self, k, n));
                }
                let (lhs, rhs) = (self.g.b.concatenate(&lhs, 2), self.g.b.concatenate(&rhs, 1));
                times(self, lhs, rhs)
            }
            Form::Chain => {
                let hidden = (0..1 + self.g.below(2)).fold(lhs, |input, _| {
                    let width = self.g.pick(&[7, 16, 40, 64, 100, 128]);
                    let sums = times_new(self, input, width);
                    let activations = self.elementwise(sums);
                    let activations = self.g.b.binary_with(BinaryOp::Rem, activations, 7.0);
                    self.g.b.convert(activations, elements[0])
                });
                times_new(self, hidden, n)
            }
            Form::Symmetric => {
                let rhs = self.g.b.transpose(lhs, &[0, 2, 1]);
                times(self, lhs, rhs)
            }
            Form::Rotary => {
                let whole = times_new(self, lhs, n);
                self.rotated(whole)
            }
        }
    }

    fn gated(&mut self, value: Value, gate: Value) -> Value {
        let gate = self.g.small(gate, self.g.b.element(value));
        self.g.b.mul(value, gate)
    }

    /// Combines each element with another of its row, as a rotary embedding does.
    fn rotated(&mut self, value: Value) -> Value {
        let dims = self.g.b.dims(value);
        let widths: Vec<_> =
            [2, 32, 64, 96, 128, 256].into_iter().filter(|&width| dims[2].is_multiple_of(width)).collect();
        let width = self.g.pick(&widths);
        let heads = self.g.b.reshape(value, &[dims[0], dims[1], dims[2] / width, width]);
        let halves = [width / 2, 0].map(|start| self.g.b.slice_axis(heads, 3, start, start + width / 2));
        let swapped = self.g.b.concatenate(&halves, 3);
        let differences = self.g.b.sub(heads, swapped);
        self.g.b.reshape(differences, &dims)
    }

    /// The batch or the number of groups, M, N and K.
    fn sizes(&mut self, form: Form, ragged: Option<Ragged>) -> [usize; 4] {
        let matrices =
            if matches!(form, Form::Pair | Form::Halves | Form::Sum | Form::Segments | Form::Chain) { 2 } else { 1 };
        loop {
            let batch = self.g.pick(if ragged.is_some() { &[1, 2, 3, 5, 9] } else { &[1, 1, 1, 2, 3] });
            let [m, n, k] = [1, 2, 3].map(|axis| {
                let is_ragged = ragged.is_some_and(|ragged| axis == [1, 3][ragged.lhs_axis() - 1]);
                let is_aligned = (self.is_tidy && !is_ragged) || self.g.random.random();
                self.g.pick(if is_aligned { ALIGNED_SIZES } else { OTHER_SIZES })
            });
            let [m, n] = match form {
                Form::Symmetric => [m.max(n).max(UNIT + 8); 2],
                Form::Rotary => [m, n.next_multiple_of(UNIT)],
                _ => [m, n],
            };
            let [rows, columns, length] = [m, n, k].map(|size| size.next_multiple_of(UNIT));
            let results =
                matrices * columns * if ragged == Some(Ragged::Rows) { rows + batch * UNIT } else { batch * rows };
            if results <= MOST_RESULTS && results * length <= MOST_MULTIPLY_ADDS {
                return [batch, m, n, k];
            }
        }
    }

    /// Some groups are empty, some start with a tile, and the last may end early.
    fn offsets(&mut self, groups: usize, size: usize) -> Vec<usize> {
        let end = if self.g.random.random() { size } else { self.g.below(size + 1) };
        let mut offsets = vec![0, end];
        for _ in 1..groups {
            let (anywhere, repeated) = (self.g.below(end + 1), self.g.pick(&offsets));
            offsets.push(self.g.pick(&[anywhere, anywhere, anywhere / UNIT * UNIT, repeated]));
        }
        offsets.sort_unstable();
        offsets
    }

    /// A new parameter, whose element at each offset is given.
    fn array(
        &mut self,
        element: ElementType,
        dims: &[usize],
        mut at: impl FnMut(&mut SmallRng, usize) -> f64,
    ) -> Value {
        let ty = TensorType::new(element, dims);
        self.arguments.push(Literal::from_f64(ty.clone(), (0..ty.count()).map(|offset| at(self.g.random, offset))));
        self.g.b.parameter(ty)
    }

    /// Bytes take all their values, so that a wrong sign shows.
    fn stored(&mut self, element: ElementType, dims: [usize; 3], poison: Poison) -> Value {
        let strides = row_major_strides(&dims);
        self.array(element, &dims, |random, offset| match element {
            I8 => random.random::<i8>().into(),
            U8 => random.random::<u8>().into(),
            _ if poison([0, 1, 2].map(|axis| offset / strides[axis] % dims[axis])) => f64::NAN,
            _ => random.random_range(-7..8).into(),
        })
    }

    /// A batch of matrices, in any layout.
    fn operand(&mut self, element: ElementType, dims: [usize; 3], k_axis: usize, poison: Poison) -> Value {
        let is_raw = self.before_raw == Some(0);
        self.before_raw = self.before_raw.and_then(|count| count.checked_sub(1));
        let minor = if self.is_tidy && !is_raw && element.bytes() != 2 { k_axis } else { 1 + self.g.below(2) };
        let order = self.g.pick(&[[0, 3 - minor, minor], [0, 3 - minor, minor], [3 - minor, 0, minor]]);
        let back = inverse_permutation(&order);
        let kind =
            if is_raw { self.g.pick(&[3, 10, 14, 15, 15]) } else { self.g.below(if self.is_tidy { 6 } else { 16 }) };
        let poison = |index: [usize; 3]| poison([0, 1, 2].map(|axis| index[back[axis]]));
        let source = self.source(kind, element, order.map(|axis| dims[axis]), &poison);
        self.g.b.transpose(source, &back)
    }

    /// A parameter, a view of one (`kind` 3 to 9), or a prologue, such as a dequantisation (10, 15) or a cast (14).
    fn source(&mut self, kind: usize, element: ElementType, dims: [usize; 3], poison: Poison) -> Value {
        let (axis, mut other, clean) = (self.g.below(3), dims, &|_| false);
        match kind {
            0..3 => self.stored(element, dims, poison),
            3 => {
                let [before, after] =
                    [(); 2].map(|()| self.g.pick(if self.is_tidy { &[0, 16] } else { &[0, 1, 8, 16] }));
                other[axis] += before + after;
                let whole = self.stored(element, other, &|mut index| {
                    index[axis] = index[axis].wrapping_sub(before);
                    index[axis] >= dims[axis] || poison(index)
                });
                self.g.b.slice_axis(whole, axis, before, before + dims[axis])
            }
            4 => {
                let axis = if self.is_tidy { axis % 2 } else { axis };
                other[axis] += self.g.pick(&[1, 16]);
                let (whole, zero) = (self.stored(element, other, clean), self.g.b.constant(Literal::integer(I32, 0)));
                let mut operands = [whole, zero, zero, zero];
                operands[1 + axis] = self.g.parameter(I32, &[], &mut self.arguments);
                self.g.b.op(Op::DynamicSlice(dims[..].into()), &operands)
            }
            5 => {
                let axis = if self.is_tidy { 0 } else { axis };
                other[axis] = 1;
                let one = self.stored(element, other, clean);
                self.g.b.broadcast(one, &dims, &[0, 1, 2])
            }
            6 | 7 => {
                // Rows, or whole matrices, of a table. Some indices are out of range.
                let (indexed, rows) = (1 + axis.min(1), self.g.pick(&[1, 6]));
                other[..indexed].fill(1);
                other[0] = rows;
                let table = self.stored(element, other, clean);
                let table = self.g.b.reshape(table, &[&[rows], &dims[indexed..]].concat());
                let indices = self.g.parameter(I32, &dims[..indexed], &mut self.arguments);
                self.g.b.take(table, indices)
            }
            8 => {
                let added = self.g.below(dims[axis]).min(self.g.pick(&[3, 16, 70]));
                other[axis] -= added;
                let (inner, low) = (self.stored(element, other, clean), self.g.pick(&[0, added / 2, added]));
                let filler = self.g.b.constant(Literal::scalar(element, self.g.random.random_range(0..2).into()));
                self.g.b.pad_axis(inner, filler, axis, low, added - low)
            }
            9 => {
                let forwards = self.stored(element, dims, clean);
                self.g.b.op(Op::Reverse([axis][..].into()), &[forwards])
            }
            12 | 13 if dims[axis] > 1 => {
                let first = self.g.pick(&[16, 64, dims[axis] / 2]).min(dims[axis] - 1);
                let parts = [first, dims[axis] - first].map(|size| {
                    other[axis] = size;
                    self.stored(element, other, clean)
                });
                self.g.b.concatenate(&parts, axis)
            }
            10 | 11 if element.bytes() > 1 => {
                let quantised = self.g.parameter(I8, &dims, &mut self.arguments);
                let scales = self.g.parameter(element, &dims[axis..=axis], &mut self.arguments);
                let (widened, scales) =
                    (self.g.b.convert(quantised, element), self.g.b.broadcast(scales, &dims, &[axis]));
                self.g.b.mul(widened, scales)
            }
            15 if element.bytes() > 1 => self.unpacked(element, dims),
            _ => {
                let wide = self.stored(if element == F32 { Bf16 } else { F32 }, dims, poison);
                self.g.b.convert(wide, element)
            }
        }
    }

    /// Fields of two bits, packed in words along one axis, times a scale for each block of the matrix.
    fn unpacked(&mut self, element: ElementType, dims: [usize; 3]) -> Value {
        let (word, axis) = (self.g.pick(&[U8, I16]), 1 + self.g.below(2));
        let mut fields = [1; 3];
        fields[axis] = gcd(dims[axis], 4 * word.bytes());
        let (least, greatest) = word.integer_range();
        let words = [0, 1, 2].map(|axis| dims[axis] / fields[axis]);
        let words = self.array(word, &words, |random, _| random.random_range(least..=greatest) as f64);
        let words = self.repeated(words, fields);
        let split = self.g.b.dims(words);
        let places = self.g.b.iota(word, &split, 2 * axis + 1);
        let shifts = self.g.b.add(places, places);
        let shifted = self.g.b.binary(BinaryOp::ShiftRightLogical, words, shifts);
        let masked = self.g.b.binary_with(BinaryOp::And, shifted, 3.0);
        let widened = self.g.b.convert(masked, element);
        let centred = self.g.b.binary_with(BinaryOp::Sub, widened, 2.0);

        let block = [1, self.g.pick(&[1, 16, 48, 128]), self.g.pick(&[1, 32, 128])];
        let block = [0, 1, 2].map(|axis| gcd(dims[axis], block[axis]));
        let scales = self.g.parameter(element, &[0, 1, 2].map(|axis| dims[axis] / block[axis]), &mut self.arguments);
        let factors = [centred, self.repeated(scales, block)].map(|factor| self.g.b.reshape(factor, &dims));
        self.g.b.mul(factors[0], factors[1])
    }

    /// `matrices`, with a new axis of each of these sizes after each of its own.
    fn repeated(&mut self, matrices: Value, times: [usize; 3]) -> Value {
        let dims: Vec<_> = self.g.b.dims(matrices).into_iter().zip(times).flat_map(<[usize; 2]>::from).collect();
        self.g.b.broadcast(matrices, &dims, &[0, 2, 4])
    }

    fn epilogue(&mut self, mut value: Value) -> Value {
        if self.g.below(4) == 0 {
            let order = self.g.pick(&[[0, 2, 1], [1, 0, 2], [2, 0, 1]]);
            value = self.g.b.transpose(value, &order);
        }
        self.elementwise(value)
    }

    /// Biases and residuals. They have the type of the value, so that a kernel may overwrite one with its result.
    fn elementwise(&mut self, mut value: Value) -> Value {
        let (element, dims) = (self.g.b.element(value), self.g.b.dims(value));
        for _ in 0..self.g.below(3) {
            let axes = self.g.pick(&[&[2][..], &[1], &[0, 2], &[0, 1, 2], &[0, 1, 2]]);
            let term = self.g.parameter(element, &self.g.b.ty(value).sizes_of(axes), &mut self.arguments);
            let term = self.g.b.broadcast(term, &dims, axes);
            let op = self.g.pick(&[BinaryOp::Add, BinaryOp::Max]);
            value = self.g.b.binary(op, value, term);
        }
        value
    }
}

impl Generator<'_> {
    /// The value itself, a narrower form of it, or a reduction.
    fn output(&mut self, value: Value) -> Value {
        let dims = self.b.dims(value);
        match self.below(10) {
            0..3 => value,
            8 | 9 => {
                let (value, axis) = (self.summable(value), 1 + self.below(2));
                self.argmax(value, [axis][..].into())
            }
            3 => {
                let element = self.pick(&[I8, Bf16, F32]);
                self.small(value, element)
            }
            // A norm of each head.
            4 if dims[2].is_multiple_of(UNIT) => {
                let heads = self.b.reshape(value, &[dims[0], dims[1], dims[2] / UNIT, UNIT]);
                let heads = self.summable(heads);
                let maxima = self.b.reduce(BinaryOp::Max, heads, &[3]);
                let maxima = self.b.broadcast(maxima, &self.b.dims(heads), &[0, 1, 2]);
                self.b.sub(heads, maxima)
            }
            _ => {
                let (value, axes) =
                    (self.summable(value), self.pick(&[&[2][..], &[2], &[1], &[1], &[0, 1], &[0, 1, 2]]));
                self.reduce_along(value, axes.into())
            }
        }
    }

    /// A larger array with `value` written into it, as a cache of keys is.
    fn update(&mut self, value: Value, arguments: &mut Vec<Literal>) -> Value {
        let mut dims = self.b.dims(value);
        if dims.is_empty() {
            return value;
        }
        let (axis, zero) = (self.below(dims.len()), self.b.constant(Literal::integer(I32, 0)));
        dims[axis] += self.pick(&[1, 2, 8]);
        let (pool, mut starts) = (self.pool.clone(), vec![zero; dims.len()]);
        let target = self.parameter(self.b.element(value), &dims, arguments);
        starts[axis] = self.parameter(I32, &[], arguments);
        self.pool = pool;
        self.b.op(Op::DynamicUpdateSlice, &[&[target, value], &starts[..]].concat())
    }
}
