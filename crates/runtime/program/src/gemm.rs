//! The description of a library matrix product.

use ferrox_ir::{ElementType, Precision};
use serde::{Deserialize, Serialize};

/// `[batch, m, k]` by `[batch, k, n]` into `[batch, m, n]`, all dense and row-major, and none empty.
///
/// The operands are bf16, f16, f32 or f64. The result has their type, or is f32 where they have 16 bits. Sums are
/// kept in at least f32 throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gemm {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The left operand lies as `[batch, k, m]`.
    pub transpose_lhs: bool,
    /// The right operand lies as `[batch, n, k]`.
    pub transpose_rhs: bool,
    pub operands: ElementType,
    pub result: ElementType,
    pub precision: Precision,
}

impl Gemm {
    /// The sizes of the left operand, the right one and the result.
    pub fn bytes(&self) -> [usize; 3] {
        let &Self { batch, m, n, k, operands, result, .. } = self;
        let bytes = |factors: [usize; 3]| factors.into_iter().fold(batch, usize::saturating_mul);
        [[m, k, operands.bytes()], [k, n, operands.bytes()], [m, n, result.bytes()]].map(bytes)
    }
}
