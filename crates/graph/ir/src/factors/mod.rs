//! How the axes of an op's operands and results relate to one another.
//!
//! An op is read as a nest of loops, its *factors*, like the letters of an einsum. Each factor lists the axes that it
//! runs along:
//!
//! ```text
//! dot        [8,4], [4,6] -> [8,6]     (i, k), (k, j) -> (i, j)    k is reduced; i and j are parallel
//! reshape    [8,6] -> [2,4,6]          (ij, k) -> (i, j, k)        the first axis splits into i = 2 and j = 4
//! broadcast  [6] -> [8,6]              (j) -> (i, j)               only the result has i
//! sort       [8,6] -> [8,6]            (i, _) -> (i, _)            the sorted axis has no factor
//! ```
//!
//! An axis with no factor must stay whole, because the op moves data along it or because nothing is known of the op.
//! Axes of size 1 have no factor either. Control flow is not described: its axes relate through its regions.
//!
//! These are facts about ops. Which factors are worth cutting is for each pass to decide.

use itertools::Itertools;
use num_integer::gcd;
use smallvec::SmallVec;

use self::FactorKind::{Indexed, Parallel, Reduced};
use crate::{Dot, Graph, Indexing, Linalg, Monoid, Node, Op, PadAxis, Ragged, SliceAxis, WindowAxis, other_axes};

/// An array of an op, counting its operands and then its results, and an axis of that array.
pub type ArrayAxis = (usize, usize);

/// One loop of an op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Factor {
    /// The size of each of `axes`, except in a reshape, where it may be a divisor of that size.
    pub size: usize,
    pub kind: FactorKind,
    /// At most one for each array.
    pub axes: SmallVec<[ArrayAxis; 3]>,
}

/// What it takes to run an op on pieces of a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FactorKind {
    /// Like a batch axis: each piece of the results needs only the same piece of the operands.
    Parallel,
    /// The results lack it, so the pieces give partial results that must be combined, as along a matmul's K dimension.
    Reduced,
    /// A gather's or a scatter's indices pick single positions along it. Each piece must shift the indices to its own
    /// start, and ignore those that fall outside it. A ragged dot's offsets do the same along its ragged dimension, and
    /// along its groups each piece needs its own stretch of them.
    Indexed,
}

impl Factor {
    /// The factors of `node`. Where several share an axis, the major one comes first.
    pub fn all_of(graph: &Graph, node: &Node) -> Vec<Self> {
        let dims = node.operands.iter().copied().chain(node.results()).map(|value| &graph.ty(value).dims[..]);
        let mut collector = Collector { dims: dims.collect(), first_result: node.operands.len(), factors: Vec::new() };
        collector.op(&node.op);
        collector.factors
    }

    /// The axis of that array along which this runs, if the array has one.
    pub fn axis_in(&self, array: usize) -> Option<usize> {
        self.axes.iter().find(|&&(other, _)| other == array).map(|&(_, axis)| axis)
    }
}

struct Collector<'a> {
    /// The shapes of the operands and then of the results.
    dims: Vec<&'a [usize]>,
    first_result: usize,
    factors: Vec<Factor>,
}

impl Collector<'_> {
    fn op(&mut self, op: &Op) {
        let (result, first) = (self.first_result, self.dims.first().copied().unwrap_or_default());
        let rank = first.len();
        match op {
            op if op.is_elementwise() => self.parallel_where(|_| true),
            Op::Parameter(..) | Op::Shard(_) | Op::Place { .. } => self.parallel_where(|_| true),
            // A window can only start at 0 along an axis that it fills, and `add` skips the other axes.
            Op::DynamicSlice(_) | Op::DynamicUpdateSlice => self.parallel_where(|_| true),
            Op::Slice(axes) => self.parallel_where(|axis| axes[axis] == SliceAxis::range(0, first[axis])),
            Op::Pad(axes) => self.parallel_where(|axis| axes[axis] == PadAxis::default()),
            Op::Reverse(axes) => self.parallel_where(|axis| !axes.contains(&axis)),
            Op::Iota { axis: along, .. } | Op::Concatenate(along) | Op::Sort { axis: along, .. } => {
                self.parallel_where(|axis| axis != *along)
            }
            Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
                self.parallel_where(|axis| window[axis] == WindowAxis::sliding(1))
            }
            Op::TopK(_) | Op::Linalg(Linalg::Permutation { .. } | Linalg::TridiagonalSolve) => {
                self.parallel_where(|axis| axis + 1 < rank)
            }
            Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) => self.parallel_where(|axis| axis + 2 < rank),
            Op::Fft { lengths, .. } => self.parallel_where(|axis| axis + lengths.len() < rank),
            Op::Barrier => {
                for array in 0..result {
                    (0..self.dims[array].len())
                        .for_each(|axis| self.add(Parallel, along([array, result + array], axis)));
                }
            }
            Op::Broadcast { dims, axes } => {
                for (to, &size) in dims.iter().enumerate() {
                    let from = axes.iter().position(|&axis| axis == to).filter(|&from| first[from] == size);
                    self.add(Parallel, from.map(|from| (0, from)).into_iter().chain([(1, to)]));
                }
            }
            Op::Transpose(permutation) => {
                permutation.iter().enumerate().for_each(|(to, &from)| self.add(Parallel, [(0, from), (1, to)]))
            }
            Op::Reshape(_) if !first.contains(&0) => self.reshape(),
            Op::Reduce { axes, .. } => {
                let (kept, count) = (other_axes(rank, &[axes]), result / 2);
                for axis in 0..rank {
                    let inputs = along(0..count, axis);
                    match kept.iter().position(|&other| other == axis) {
                        Some(to) => self.add(Parallel, inputs.chain(along(result..result + count, to))),
                        None => self.add(Reduced, inputs),
                    }
                }
            }
            Op::Dot(dot) => self.dot(dot),
            Op::RaggedDot(dot) => {
                let has_ragged_rows = dot.ragged == Ragged::Rows;
                self.add(Indexed, [(if has_ragged_rows { 1 } else { 3 }, 0)]);
                self.add(if has_ragged_rows { Indexed } else { Parallel }, [(0, 1), (3, 1)]);
                self.add(Parallel, [(1, 2), (3, 2)]);
                self.add(if has_ragged_rows { Reduced } else { Indexed }, [(0, 2), (1, 1)]);
            }
            Op::Convolution(conv) => {
                let (input, kernel, output) = (&conv.input_layout, &conv.kernel_layout, &conv.output_layout);
                if conv.batch_groups == 1 {
                    self.add(Parallel, [(0, input[0]), (2, output[0])]);
                }
                if conv.batch_groups * conv.feature_groups == 1 {
                    self.add(Parallel, [(1, kernel[0]), (2, output[1])]);
                    self.add(Reduced, [(0, input[1]), (1, kernel[1])]);
                }
            }
            Op::Gather { indexing, sizes } => {
                self.unindexed_axes(indexing, &[0], 1, &[2], Some(Parallel));
                for &axis in indexing.indexed_axes.iter().filter(|&&axis| sizes[axis] == 1) {
                    self.add(Indexed, [(0, axis)]);
                }
            }
            Op::Scatter { indexing, body, .. } => {
                let count = result / 2;
                let targets = (0..count).chain(result..result + count).collect_vec();
                let updates = (count + 1..result).collect_vec();
                // Updates may collide, and only a monoid may apply them in any order.
                self.unindexed_axes(indexing, &targets, count, &updates, Monoid::of(body).map(|_| Reduced));
                for &axis in indexing.indexed_axes.iter().filter(|axis| indexing.collapsed_axes.contains(axis)) {
                    self.add(Indexed, along(targets.iter().copied(), axis));
                }
            }
            _ => {}
        }
    }

    /// Makes one factor of `axes`, unless their sizes differ.
    fn add(&mut self, kind: FactorKind, axes: impl IntoIterator<Item = ArrayAxis>) {
        let axes: SmallVec<[ArrayAxis; 3]> = axes.into_iter().collect();
        if let Ok(size) = axes.iter().map(|&(array, axis)| self.dims[array][axis]).all_equal_value()
            && size != 1
        {
            self.factors.push(Factor { size, kind, axes });
        }
    }

    /// For ops that keep axes in place: makes a factor of each axis that passes `test` and that some result has.
    fn parallel_where(&mut self, test: impl Fn(usize) -> bool) {
        for axis in (0..self.dims.first().map_or(0, |dims| dims.len())).filter(|&axis| test(axis)) {
            let arrays = self.dims.iter().positions(|dims| axis < dims.len()).collect_vec();
            if arrays.last().is_some_and(|&last| last >= self.first_result) {
                self.add(Parallel, along(arrays, axis));
            }
        }
    }

    /// The result has the batch axes, then the left operand's free axes, then the right operand's.
    fn dot(&mut self, dot: &Dot) {
        let both = |(&lhs, &rhs): (&usize, &usize)| [(0, lhs), (1, rhs)];
        for (to, axes) in dot.lhs_batch.iter().zip(&dot.rhs_batch).map(both).enumerate() {
            self.add(Parallel, axes.into_iter().chain([(2, to)]));
        }
        let lhs_free = other_axes(self.dims[0].len(), &[&dot.lhs_batch, &dot.lhs_contracting]);
        let rhs_free = other_axes(self.dims[1].len(), &[&dot.rhs_batch, &dot.rhs_contracting]);
        let free = lhs_free.iter().map(|&axis| (0, axis)).chain(rhs_free.iter().map(|&axis| (1, axis)));
        for (to, from) in (dot.lhs_batch.len()..).zip(free) {
            self.add(Parallel, [from, (2, to)]);
        }
        dot.lhs_contracting.iter().zip(&dot.rhs_contracting).map(both).for_each(|axes| self.add(Reduced, axes));
    }

    /// Walks both shapes from the major end, and makes a factor of what the two current axes have in common.
    ///
    /// In `[4,6,5] -> [6,4,5]` the first axes share a factor of 2. What is left of them, 2 and 3, has no common
    /// divisor, so there are no more factors until both shapes have covered as many elements, which is at the 5.
    fn reshape(&mut self) {
        let mut sides = [0, 1].map(|side| self.dims[side].iter().copied().enumerate().filter(|&(_, size)| size > 1));
        let mut current = [None; 2];
        loop {
            current = [0, 1].map(|side| current[side].filter(|&(_, rest)| rest > 1).or_else(|| sides[side].next()));
            let [Some((from, mut left)), Some((to, mut right))] = current else { return };
            let size = gcd(left, right);
            if size > 1 {
                self.factors.push(Factor { size, kind: Parallel, axes: SmallVec::from_slice(&[(0, from), (1, to)]) });
            }
            (left, right) = (left / size, right / size);
            current = [Some((from, left)), Some((to, right))];
            if left > 1 && right > 1 {
                while left != right {
                    let (side, covered) = if left < right { (0, &mut left) } else { (1, &mut right) };
                    *covered *= sides[side].next().expect("the shapes have as many elements").1;
                }
                current = [None; 2];
            }
        }
    }

    /// The factors of a gather or a scatter, other than the [`FactorKind::Indexed`] ones.
    ///
    /// `tables` are the arrays that are indexed, and `windows` those that hold a window for each index. An axis of the
    /// indices that is no batch axis of the tables gets a factor of `index_kind`, if there is one.
    fn unindexed_axes(
        &mut self,
        indexing: &Indexing,
        tables: &[usize],
        indices: usize,
        windows: &[usize],
        index_kind: Option<FactorKind>,
    ) {
        let [in_tables, in_windows] = [tables, windows].map(|arrays| move |axis| along(arrays.iter().copied(), axis));
        let index_axes = (0..).filter(|&axis| axis != indexing.index_vector_axis);
        let outside_window = other_axes(self.dims[windows[0]].len(), &[&indexing.window_axes]);
        for (axis, index_axis) in outside_window.into_iter().zip(index_axes) {
            let axes = in_windows(axis).chain([(indices, index_axis)]);
            if let Some(batch) = indexing.index_batch_axes.iter().position(|&other| other == index_axis) {
                self.add(Parallel, axes.chain(in_tables(indexing.operand_batch_axes[batch])));
            } else if let Some(kind) = index_kind {
                self.add(kind, axes);
            }
        }
        let kept = other_axes(self.dims[0].len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
        for (&axis, table_axis) in indexing.window_axes.iter().zip(kept) {
            if !indexing.indexed_axes.contains(&table_axis) {
                self.add(Parallel, in_windows(axis).chain(in_tables(table_axis)));
            }
        }
    }
}

/// The same axis of each of `arrays`.
fn along(arrays: impl IntoIterator<Item = usize>, axis: usize) -> impl Iterator<Item = ArrayAxis> {
    arrays.into_iter().map(move |array| (array, axis))
}

#[cfg(test)]
mod tests;
