//! Describes a matmul in the fixed layout in which a GEMM library takes it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Callee, ElementType, Op, Precision, Signature, TensorType};

/// `[batch, m, k]` by `[batch, k, n]` into `[batch, m, n]`, all dense and row-major, and none empty.
///
/// The operands are bf16, f16, f32 or f64. The result has their type, or is f32 where they have 16 bits. The
/// accumulator is at least f32 throughout.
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
    /// The GEMM of two arrays of rank 3. One that is `transposed` has its last two axes swapped.
    pub fn of([lhs, rhs]: [&TensorType; 2], transposed: [bool; 2], precision: Precision, result: ElementType) -> Self {
        let [transpose_lhs, transpose_rhs] = transposed;
        let [m, k] = swapped_if(transpose_lhs, [lhs.dims[1], lhs.dims[2]]);
        let [_, n] = swapped_if(transpose_rhs, [rhs.dims[1], rhs.dims[2]]);
        Self { batch: lhs.dims[0], m, n, k, transpose_lhs, transpose_rhs, operands: lhs.element, result, precision }
    }

    /// The sizes of the left operand, the right one and the result.
    pub fn bytes(&self) -> [usize; 3] {
        let &Self { batch, m, n, k, operands, result, .. } = self;
        let bytes = |factors: [usize; 3]| factors.into_iter().fold(batch, usize::saturating_mul);
        [[m, k, operands.bytes()], [k, n, operands.bytes()], [m, n, result.bytes()]].map(bytes)
    }

    /// BLAS's letters for the two operands: `t` if it is transposed, and otherwise `n`.
    pub(crate) fn transpositions(&self) -> String {
        [self.transpose_lhs, self.transpose_rhs].map(|transposed| if transposed { 't' } else { 'n' }).iter().collect()
    }

    pub(crate) fn signature(&self) -> Signature {
        let &Self { batch, m, n, k, transpose_lhs, transpose_rhs, operands, result, .. } = self;
        let matrices = |element, [rows, columns]: [usize; 2]| TensorType::new(element, &[batch, rows, columns]);
        let shapes = [swapped_if(transpose_lhs, [m, k]), swapped_if(transpose_rhs, [k, n])];
        Signature {
            operands: shapes.map(|shape| matrices(operands, shape)).into(),
            results: vec![matrices(result, [m, n])],
        }
    }
}

fn swapped_if(transposed: bool, [rows, columns]: [usize; 2]) -> [usize; 2] {
    if transposed { [columns, rows] } else { [rows, columns] }
}

impl From<Gemm> for Op {
    fn from(gemm: Gemm) -> Self {
        Callee::Gemm(gemm).into()
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, operands, result, .. } = self;
        write!(f, "{batch}x{m}x{n}x{k} {} {operands}->{result}", self.transpositions())
    }
}
