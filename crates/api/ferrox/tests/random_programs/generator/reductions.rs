//! Every shape of reduction after a pipelined matmul, which `split-epilogues` may cut into pieces.

use ferrox_ir::ElementType::{F32, I8, I32};
use ferrox_ir::{BinaryOp, Builder, Dims, Donation, Dot, Literal, Op, Precision, TensorType, UnaryOp, Value};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::Generator;
use crate::case::{Case, Expected};

const SIZES: &[usize] = &[1, 2, 6, 32, 40, 64, 65, 96, 128, 130, 192, 256];
/// Those that are cut into pieces.
const LONG_ROWS: &[usize] = &[65, 96, 128, 130, 256];
const MOST_RESULTS: usize = 40_000;
/// The interpreter rounds after each term of a sum of up to 256, by half a unit in the last place at most.
const RELATIVE_ERROR: f64 = 256.0 * f32::EPSILON as f64;

/// Sums, extrema and argmax, along any axes of any reshape of the result.
pub fn reductions(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let (mut g, mut arguments) = (Generator::new(&mut random, MOST_RESULTS), Vec::new());
    let product = g.byte_matmul(SIZES, &mut arguments);
    let mut dims = Dims::new();
    for size in g.b.dims(product) {
        let divisors: Vec<_> = (1..=size).filter(|&divisor| size.is_multiple_of(divisor)).collect();
        match (g.below(5), dims.last_mut()) {
            (0, Some(last)) => *last *= size,
            (1, _) => {
                let minor = g.pick(&divisors);
                dims.extend([size / minor, minor]);
            }
            (2, _) => dims.extend([1, size]),
            _ => dims.push(size),
        }
    }
    let mut value = g.b.reshape(product, &dims);
    g.pool = vec![value];
    if g.below(4) == 0 {
        value = g.normalisation(value);
    }
    let (first, count) = (g.below(dims.len()), 1 + g.below(3));
    let axes = if g.below(4) == 0 { g.axes(dims.len()) } else { (first..dims.len().min(first + count)).collect() };
    let total = match g.below(5) {
        // A reducer that is no monoid of the IR, with an initial value that is no identity.
        0 => {
            let (mut body, p) = Builder::with_parameters([I32; 2].map(TensorType::scalar));
            let sum = body.add(p[0], p[1]);
            let sum = body.binary_with(BinaryOp::Add, sum, 3.0);
            let initial = g.b.constant(Literal::integer(I32, 5));
            g.b.op(Op::Reduce { axes, body: body.finish(&[sum]).into() }, &[value, initial])
        }
        _ => g.reduce_along(value, axes),
    };
    g.pool.push(total);
    g.finish(arguments, 1)
}

/// `sum(exp(logits - shift))` along the rows, with shifts that need not be the rows' maxima, and with logits that need
/// not be finite.
pub fn exponentials(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let (mut g, mut arguments) = (Generator::new(&mut random, MOST_RESULTS), Vec::new());
    let product = g.byte_matmul(LONG_ROWS, &mut arguments);
    let (dims, logits) = (g.b.dims(product), g.b.convert(product, F32));
    let logits = g.b.binary_with(BinaryOp::Mul, logits, 0.125);
    let (ty, mut mask) = (g.b.ty(logits).clone(), Vec::new());
    for _ in 0..dims[0] * dims[1] {
        let special =
            g.pick(&[0.0, 0.0, f64::NEG_INFINITY, f64::NEG_INFINITY, f64::INFINITY, f64::NAN, f32::MIN.into()]);
        let (start, length) = (g.pick(&[0, 0, 5, 64]), g.pick(&[1, 64, 100, dims[2]]));
        mask.extend((0..dims[2]).map(|column| if (start..start + length).contains(&column) { special } else { 0.0 }));
    }
    arguments.push(Literal::from_f64(ty.clone(), mask));
    let mask = g.b.parameter(ty);
    let logits = g.b.add(logits, mask);

    let extremum = g.pick(&[BinaryOp::Max, BinaryOp::Max, BinaryOp::Min]);
    let mut shift = g.b.reduce(extremum, logits, &[2]);
    // Shifted by -inf, a piece that has both -inf and a finite logit sums to infinity, where the program's sum is NaN.
    if extremum == BinaryOp::Min || g.random.random() {
        let (is_finite, zero) = (g.b.unary(UnaryOp::IsFinite, shift), g.b.like(shift, 0.0));
        shift = g.b.select(is_finite, shift, zero);
    }
    let offset = g.pick(&[0.0, 0.0, -20.0, 20.0]);
    let shift = g.b.binary_with(BinaryOp::Add, shift, offset);
    // In a square matrix, the shifts may also lie along the columns.
    let along = if dims[1] == dims[2] { 1 + g.below(2) } else { 1 };
    let shift = if g.random.random() {
        g.b.broadcast(shift, &dims, &[0, along])
    } else {
        let mut kept = dims.clone();
        kept[3 - along] = 1;
        let kept = g.b.reshape(shift, &kept);
        g.b.broadcast(kept, &dims, &[0, 1, 2])
    };
    let difference = g.b.sub(logits, shift);
    let powers = g.b.unary(UnaryOp::Exp, difference);
    let sum = g.b.reduce(BinaryOp::Add, powers, &[2]);

    let main = g.b.finish(&[sum]);
    let value = ferrox_interp::evaluate(&main, &arguments).unwrap().remove(0);
    let bound = |at| Some(value.f64_at(at)).filter(|sum| sum.is_finite()).map_or(0.0, |sum| RELATIVE_ERROR * sum);
    let bounds = Some((0..value.ty().count()).map(bound).collect());
    Case::new(main, vec![Donation::Kept; arguments.len()], arguments, vec![Expected { value, bounds }])
}

impl Generator<'_> {
    /// A matmul of bytes is pipelined at any size, and with a K of 1 it costs the interpreter little.
    fn byte_matmul(&mut self, columns: &[usize], arguments: &mut Vec<Literal>) -> Value {
        let [batch, m, n] = loop {
            let [batch, m, n] = [self.pick(&[1, 1, 2, 3]), self.pick(SIZES), self.pick(columns)];
            let sizes = [batch, self.pick(&[m, m, n]), n];
            if sizes.iter().product::<usize>() <= MOST_RESULTS {
                break sizes;
            }
        };
        let operands = [[batch, m, 1], [batch, 1, n]].map(|dims| self.parameter(I8, &dims, arguments));
        self.b.op(Op::Dot(Box::new(Dot::of_matrices([false; 2], Precision::Default, I32))), &operands)
    }
}
