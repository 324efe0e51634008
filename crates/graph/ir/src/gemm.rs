//! Describes a matmul in the fixed layout in which a GEMM library takes it.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Callee, ElementType, Op, Precision, Ragged, RaggedDot, Signature, TensorType};

/// `[batch, m, k]` by `[batch, k, n]` into `[batch, m, n]`, all dense and row-major, and none empty.
///
/// Every library takes two operands of one type among bf16, f16, f32 and f64. The result has that type, or is f32
/// where they have 16 bits, and the accumulator is at least f32 throughout. The CPU's library also takes s8 or u8
/// by s8 or u8 into s32, f32 by s8 in either order into f32, and ragged GEMMs.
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
    /// The left one's type and the right one's.
    pub operands: [ElementType; 2],
    pub result: ElementType,
    pub precision: Precision,
    /// If it is set, this is a [`RaggedDot`] with `batch` groups, and has the arrays of one.
    pub ragged: Option<Ragged>,
}

impl Gemm {
    /// The GEMM of two arrays of rank 3. One that is `transposed` has its last two axes swapped.
    pub fn of([lhs, rhs]: [&TensorType; 2], transposed: [bool; 2], precision: Precision, result: ElementType) -> Self {
        let ([transpose_lhs, transpose_rhs], operands) = (transposed, [lhs.element, rhs.element]);
        let [m, k] = swapped_if(transpose_lhs, [lhs.dims[1], lhs.dims[2]]);
        let [_, n] = swapped_if(transpose_rhs, [rhs.dims[1], rhs.dims[2]]);
        Self { batch: lhs.dims[0], m, n, k, transpose_lhs, transpose_rhs, operands, result, precision, ragged: None }
    }

    pub fn of_ragged_dot(dot: &RaggedDot, [lhs, rhs, offsets]: [&TensorType; 3]) -> Self {
        let dense = Self::of([lhs, rhs], [false; 2], dot.precision, dot.result);
        Self { batch: offsets.dims[0] - 1, ragged: Some(dot.ragged), ..dense }
    }

    /// The left operand, the right one and the result, as they lie in memory.
    pub fn matrices(&self) -> [TensorType; 3] {
        let &Self { batch, m, n, k, transpose_lhs, transpose_rhs, operands, result, ragged, .. } = self;
        let [rights, results] = ragged.map_or([batch; 2], |ragged| ragged.matrices(batch));
        [
            (operands[0], self.products(), swapped_if(transpose_lhs, [m, k])),
            (operands[1], rights, swapped_if(transpose_rhs, [k, n])),
            (result, results, [m, n]),
        ]
        .map(|(element, count, [rows, columns])| TensorType::new(element, &[count, rows, columns]))
    }

    /// The sizes of its [matrices](Self::matrices).
    pub fn bytes(&self) -> [usize; 3] {
        self.matrices().map(|ty| ty.dims.iter().copied().fold(ty.element.bytes(), usize::saturating_mul))
    }

    /// For a ragged GEMM, those that it does if its groups cover the whole ragged dimension.
    pub fn multiply_adds(&self) -> f64 {
        [self.products(), self.m, self.n, self.k].iter().map(|&size| size as f64).product()
    }

    /// How many whole `[m, k]` by `[k, n]` matmuls its arithmetic amounts to.
    fn products(&self) -> usize {
        if self.ragged.is_some() { 1 } else { self.batch }
    }

    /// BLAS's letters for the two operands, `t` if it is transposed and otherwise `n`, and what is ragged.
    pub(crate) fn layout(&self) -> String {
        let [lhs, rhs] = [self.transpose_lhs, self.transpose_rhs].map(|transposed| if transposed { 't' } else { 'n' });
        self.ragged.map_or_else(|| format!("{lhs}{rhs}"), |ragged| format!("{lhs}{rhs} ragged {}", ragged.name()))
    }

    pub(crate) fn signature(&self) -> Signature {
        let [lhs, rhs, result] = self.matrices();
        let offsets = self.ragged.map(|_| TensorType::new(ElementType::I32, &[self.batch.saturating_add(1)]));
        Signature { operands: [lhs, rhs].into_iter().chain(offsets).collect(), results: vec![result] }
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
        write!(f, "{batch}x{m}x{n}x{k} {} {}->{result}", self.layout(), operands.iter().dedup().format(","))
    }
}
