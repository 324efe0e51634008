//! Matmuls of the sizes for which the compiler generates a tensor-core kernel, with prologues and epilogues to fuse.
//!
//! The operands are integers below 128, which TF32 and both 16-bit types hold exactly, and so are their sums in f32.

use ferrox_ir::ElementType::{self, Bf16, F16, F32, I8};
use ferrox_ir::{BinaryOp, Dims, Literal, Value};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::Generator;
use crate::case::Case;
use crate::einsum::{broadcast_like, einsum};

/// Whole tiles, ragged edges, and rows that are not aligned to a vector.
const M_AND_N: &[usize] = &[1, 3, 8, 16, 24, 33, 64, 100, 128, 264, 520];
/// The last is long enough to be split between blocks.
const K: &[usize] = &[9, 16, 24, 33, 64, 100, 256, 520, 4104];
/// Keeps the interpreter and the simulator quick.
const MOST_MULTIPLY_ADDS: usize = 1 << 22;

pub fn matmul(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let (mut g, mut arguments) = (Generator::new(&mut random, 20_000), Vec::new());
    let element = g.pick(&[F32, Bf16, F16]);
    // Below these, `select-matmul` makes a reduction.
    let fewest = if element == F32 { (1 << 21) + 1 } else { 1 << 16 };
    let sizes = loop {
        let sizes = [g.pick(&[1, 1, 2, 5]), g.pick(M_AND_N), g.pick(M_AND_N), g.pick(K)];
        if (fewest..=MOST_MULTIPLY_ADDS).contains(&sizes.iter().product()) {
            break sizes;
        }
    };
    let dims = |axes: &str| axes.chars().map(|axis| sizes["bmnk".find(axis).unwrap()]).collect::<Dims>();
    let (lhs_axes, rhs_axes) = (g.pick(&["bmk", "bkm", "mbk"]), g.pick(&["bkn", "bnk", "kn", "nk"]));
    let (axes, result) = (g.pick(&["bmn", "bmn", "bnm"]), g.pick(&[F32, F32, element]));
    let lhs = g.operand(element, &dims(lhs_axes), &mut arguments);
    // Two matmuls of one left operand, as in a gated MLP, may share a kernel.
    let matmuls = (0..g.pick(&[1, 1, 2])).map(|_| {
        let rhs = g.operand(element, &dims(rhs_axes), &mut arguments);
        einsum(&mut g.b, (lhs_axes, lhs), (rhs_axes, rhs), (axes, result))
    });
    let matmuls: Vec<_> = matmuls.collect();
    g.pool.clone_from(&matmuls);

    let mut value = g.b.convert(matmuls[0], F32);
    if g.random.random() {
        let bias_axes = g.pick(&["n", "m", axes]);
        let bias = g.parameter(F32, &dims(bias_axes), &mut arguments);
        let bias = broadcast_like(&mut g.b, (bias_axes, bias), (axes, value));
        value = g.b.add(value, bias);
    }
    if let [_, gate] = matmuls[..] {
        let gate = g.small(gate, F32);
        value = g.b.mul(value, gate);
    }
    if g.random.random() {
        value = g.b.binary_with(BinaryOp::Max, value, 0.0);
    }
    g.pool.push(value);
    let steps = g.pick(&[0, 0, 1, 3]);
    g.grow(steps);
    g.pool.push(value);
    g.finish(arguments, 2)
}

impl Generator<'_> {
    /// An operand of a matmul or a convolution: a new parameter, or a prologue that starts from one.
    pub(super) fn operand(&mut self, element: ElementType, dims: &[usize], arguments: &mut Vec<Literal>) -> Value {
        match self.below(7) {
            0 => {
                let stored = self.pick(&[I8, F32]);
                let stored = self.parameter(stored, dims, arguments);
                self.b.convert(stored, element)
            }
            1 => {
                let axis = self.below(dims.len());
                let [x, scales] = [dims, &dims[axis..=axis]].map(|dims| self.parameter(element, dims, arguments));
                let scales = self.b.broadcast(scales, dims, &[axis]);
                self.b.mul(x, scales)
            }
            2 => {
                let [x, y] = [dims; 2].map(|dims| self.parameter(element, dims, arguments));
                let sum = self.b.add(x, y);
                self.b.binary_with(BinaryOp::Max, sum, 0.0)
            }
            3 => {
                let (axis, start, mut larger) = (self.below(dims.len()), self.pick(&[1, 8]), Dims::from(dims));
                larger[axis] += start;
                let whole = self.parameter(element, &larger, arguments);
                self.b.slice_axis(whole, axis, start, larger[axis])
            }
            _ => self.parameter(element, dims, arguments),
        }
    }
}
