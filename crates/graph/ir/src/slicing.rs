//! Describes how an [`Op::Slices`](crate::Op::Slices) cuts its arrays into the independent slices that its region runs
//! on.

use crate::{Dims, TensorType};

/// The slices form a grid. An array has an axis for each of the grid's, or is the same all along it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slicing {
    /// The size of each axis of the grid.
    pub counts: Dims,
    /// For each array, its axis for each of the grid's. A slice sees those axes with size 1.
    pub operand_axes: Vec<Vec<Option<usize>>>,
    pub result_axes: Vec<Vec<Option<usize>>>,
    /// Threads for each slice: one, or a block.
    pub threads: usize,
}

impl Slicing {
    pub fn slices(&self) -> usize {
        self.counts.iter().product()
    }

    /// The type of the array of which a slice sees `part`.
    pub fn whole(&self, part: &TensorType, axes: &[Option<usize>]) -> TensorType {
        let mut whole = part.clone();
        for (axis, &count) in axes.iter().zip(&self.counts) {
            axis.iter().for_each(|&axis| whole.dims[axis] = count);
        }
        whole
    }
}
