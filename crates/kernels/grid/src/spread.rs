//! Which thread has which elements of a tile whose sizes are powers of two.
//!
//! Each bit of a thread's index sets one bit of an element's row-major index, or none. A broadcast, a reshape, a transpose
//! and a reduction only move or drop such bits, so none of them moves data by itself.

use ferrox_kernel_ir::WARPGROUP_ROWS;
use ferrox_tile::Layout;
use itertools::{Itertools, iproduct};

use crate::Shape;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spread {
    /// What each bit of the thread's index adds to the index of its elements. Threads that differ only in bits that add
    /// nothing are **replicas**.
    pub threads: Vec<usize>,
    /// The elements of thread 0, one for each register. They have no bit in common with those above.
    pub elements: Vec<usize>,
}

/// The bits of a number below `count`, lowest first.
pub fn bits_below(count: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..count.ilog2()).map(|bit| 1 << bit)
}

impl Spread {
    /// Every thread has every element.
    pub fn whole(shape: Shape, count: usize) -> Self {
        Self { threads: vec![0; shape.threads.ilog2() as usize], elements: (0..count).collect() }
    }

    /// Neighbouring threads have neighbouring vectors.
    pub fn usual(shape: Shape, count: usize) -> Self {
        let vector = shape.vector.min(count / shape.threads).max(1);
        Self::by_bits(Shape { vector, ..shape }, &bits_below(count).collect_vec())
    }

    /// The first of `bits` run along a vector, the next over the threads, and the rest over a thread's vectors.
    pub fn by_bits(shape: Shape, bits: &[usize]) -> Self {
        let (within, rest) = bits.split_at(bits.len().min(shape.vector.ilog2() as usize));
        let thread_bits = shape.threads.ilog2() as usize;
        let (across, rest) = rest.split_at(rest.len().min(thread_bits));
        Self {
            threads: across.iter().copied().pad_using(thread_bits, |_| 0).collect(),
            elements: sums(&[within, rest].concat()),
        }
    }

    /// That of a matmul's result. If it has fewer rows than the block's warpgroups, they are repeated.
    pub fn accumulator(shape: Shape, [rows, columns]: [usize; 2]) -> Self {
        let (layout, height) = (Layout::accumulator(shape.warpgroups(), columns), shape.warpgroups() * WARPGROUP_ROWS);
        let index = |[row, column]: [usize; 2]| row % rows * columns + column;
        let threads = layout.threads.iter().flat_map(|digit| {
            bits_below(digit.size)
                .map(|bit| index([0, 1].map(|axis| usize::from(axis == digit.axis) * bit * digit.step)))
        });
        let elements = iproduct!((0..rows).step_by(height), layout.offsets());
        Self {
            threads: threads.collect(),
            elements: elements.map(|(first, [row, column])| index([first + row, column])).collect(),
        }
    }

    /// The spread of the elements that `source` gives for these. It must be a constant plus a part for each bit.
    pub fn map(&self, source: impl Fn(usize) -> usize) -> Self {
        let origin = source(0);
        Self {
            threads: self.threads.iter().map(|&bit| source(bit) - origin).collect(),
            elements: self.elements.iter().map(|&element| source(element)).collect(),
        }
    }

    /// Whether it is as the fields' comments say, which the source of a slice may not be.
    pub fn is_regular(&self) -> bool {
        let taken = self.elements.iter().fold(0, |taken, element| taken | element);
        self.threads.iter().all(|&bit| bit.count_ones() <= 1 && bit & taken == 0)
    }

    pub fn without_repeats(&self) -> Self {
        Self { threads: self.threads.clone(), elements: self.elements.iter().copied().unique().collect() }
    }

    /// The bits of a thread's index in which its replicas differ.
    pub fn replica_bits(&self) -> usize {
        self.threads.iter().positions(|&bit| bit == 0).map(|position| 1 << position).sum()
    }
}

impl Shape {
    pub fn warpgroups(self) -> usize {
        self.threads / ferrox_kernel_ir::WARPGROUP
    }
}

/// Every sum of some of `bits`, of which the first changes fastest.
pub fn sums(bits: &[usize]) -> Vec<usize> {
    bits.iter().fold(vec![0], |lower, bit| lower.iter().copied().chain(lower.iter().map(|sum| sum + bit)).collect())
}
