//! Matrices whose rows and columns each run over several axes of an array, as a convolution's windows do.

use std::ops::Range;

/// The offsets that nested loops visit, in elements.
#[derive(Clone, Copy)]
pub struct Walk {
    /// The count and the stride of each loop, from the innermost.
    levels: [(usize, isize); 4],
}

/// Neighbouring elements.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: isize,
    pub length: usize,
}

/// An element lies at the sum of its row's offset and its column's.
#[derive(Clone, Copy)]
pub struct Matrix<E> {
    pub start: *mut E,
    /// Of the array. Vectors may read past the matrix as far as this.
    pub end: *const E,
    pub rows: Walk,
    pub columns: Walk,
}

// SAFETY: a matrix is only addresses. The unsafe functions that follow them say who may write.
unsafe impl<E> Sync for Matrix<E> {}

impl<E> Matrix<E> {
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    pub fn moved(self, offset: usize) -> Self {
        Self { start: self.start.wrapping_add(offset), ..self }
    }

    pub fn is_row_major(&self) -> bool {
        self.columns.run() >= self.rows.run()
    }
}

impl Walk {
    /// Of up to four counts with their strides, from the outermost.
    pub fn new(loops: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let (mut levels, mut top) = ([(1, 1); 4], 0);
        for (count, stride) in loops.rev().filter(|&(count, _)| count != 1) {
            match levels[top] {
                (1, _) => levels[top] = (count, stride),
                (inner, step) if inner as isize * step == stride => levels[top].0 *= count,
                _ => {
                    top += 1;
                    levels[top] = (count, stride);
                }
            }
        }
        Self { levels }
    }

    pub fn line(count: usize, stride: usize) -> Self {
        Self::new([(count, stride as isize)].into_iter())
    }

    pub fn count(&self) -> usize {
        self.levels.iter().map(|level| level.0).product()
    }

    /// The distance between each offset and the next, if that is constant.
    pub fn stride(&self) -> Option<isize> {
        (self.levels[1].0 == 1).then_some(self.levels[0].1)
    }

    /// The stride of a [`Walk::line`].
    pub fn spacing(&self) -> usize {
        self.stride().expect("a line is one loop") as usize
    }

    /// How many offsets at a time are neighbours.
    pub fn run(&self) -> usize {
        if self.levels[0].1 == 1 { self.levels[0].0 } else { 1 }
    }

    pub fn offsets(&self, indices: Range<usize>, offsets: &mut Vec<isize>) {
        offsets.clear();
        self.stretches(indices, |first, count| {
            offsets.extend((0..count as isize).map(|i| first + i * self.levels[0].1))
        });
    }

    pub fn runs(&self, indices: Range<usize>, runs: &mut Vec<Run>) {
        runs.clear();
        self.stretches(indices, |offset, length| match self.levels[0].1 {
            1 => runs.push(Run { offset, length }),
            stride => runs.extend((0..length as isize).map(|i| Run { offset: offset + i * stride, length: 1 })),
        });
    }

    /// Visits each part of `indices` that the innermost loop covers, with its first offset and its length.
    fn stretches(&self, mut indices: Range<usize>, mut visit: impl FnMut(isize, usize)) {
        let split = |index: usize, count| if index < count { (0, index) } else { (index / count, index % count) };
        let (count, stride) = self.levels[0];
        let (mut outer, mut inner) = split(indices.start, count);
        while !indices.is_empty() {
            let (_, offset) = self.levels[1..].iter().fold((outer, 0), |(index, offset), &(count, stride)| {
                let (rest, place) = split(index, count);
                (rest, offset + place as isize * stride)
            });
            let length = indices.len().min(count - inner);
            visit(offset + inner as isize * stride, length);
            (indices.start, outer, inner) = (indices.start + length, outer + 1, 0);
        }
    }
}
