//! Which axes of an op's operands and results must be cut alike.
//!
//! An op is a nest of loops, its *factors*, as in an einsum. Each axis of each array runs over some of them.

use ferrox_ir::{
    BinaryOp, Exchange, Graph, Indexing, Linalg, Monoid, Node, Op, PadAxis, SliceAxis, WindowAxis, other_axes,
};
use itertools::Itertools;
use num_integer::Integer;
use smallvec::SmallVec;

/// The factors of one axis, the coarsest first. They need not cover it, and an axis with none cannot be cut.
pub type Factors = SmallVec<[usize; 1]>;

/// An array of the op, and one of its axes.
type Place = (usize, usize);

#[derive(Default)]
pub struct Rule {
    /// Of the factors.
    pub sizes: Vec<usize>,
    /// For each operand and then each result, for each axis.
    pub arrays: Vec<Vec<Factors>>,
    /// For an op that folds over the factors that its results lack. Where one is cut, the results are partial.
    pub combiner: Option<Combiner>,
}

/// What makes a whole result of partial ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Combiner {
    Monoid(BinaryOp),
    /// The body of a reduction, which no collective can apply.
    Reducer,
}

impl Rule {
    pub fn new(ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { arrays: ranks.into_iter().map(|rank| vec![Factors::new(); rank]).collect(), ..Self::default() }
    }

    /// For two arrays that are the same.
    pub fn identity(dims: &[usize]) -> Self {
        let mut rule = Self::new([dims.len(); 2]);
        dims.iter().enumerate().for_each(|(axis, &size)| rule.add(size, [(0, axis), (1, axis)]));
        rule
    }

    pub fn add(&mut self, size: usize, places: impl IntoIterator<Item = Place>) {
        if size > 1 {
            places.into_iter().for_each(|(array, axis)| self.arrays[array][axis].push(self.sizes.len()));
            self.sizes.push(size);
        }
    }

    pub fn of(graph: &Graph, node: &Node) -> Self {
        let dims = node.operands.iter().copied().chain(node.results()).map(|value| &graph.ty(value).dims[..]);
        let mut maker = Maker { dims: dims.collect(), result: node.operands.len(), rule: Self::default() };
        maker.rule = Self::new(maker.dims.iter().map(|dims| dims.len()));
        if maker.dims.iter().all(|dims| !dims.contains(&0)) {
            maker.add_factors(graph, node);
        }
        Self { combiner: Combiner::of(&node.op), ..maker.rule }
    }
}

impl Combiner {
    fn of(op: &Op) -> Option<Self> {
        let monoid = |body| Monoid::of(body).map(|monoid| Self::Monoid(monoid.op));
        match op {
            Op::Dot(_) | Op::Convolution(_) | Op::Gather { .. } => Some(Self::Monoid(BinaryOp::Add)),
            Op::Reduce { body, .. } => monoid(body).or(Some(Self::Reducer)),
            Op::Scatter { body, .. } => monoid(body),
            _ => None,
        }
    }
}

struct Maker<'a> {
    rule: Rule,
    dims: Vec<&'a [usize]>,
    /// The position of the first result among the arrays.
    result: usize,
}

impl Maker<'_> {
    /// One factor for axes of one size.
    fn tie(&mut self, places: impl IntoIterator<Item = Place>) {
        let places = places.into_iter().collect_vec();
        if let Ok(size) = places.iter().map(|&(array, axis)| self.dims[array][axis]).all_equal_value() {
            self.rule.add(size, places);
        }
    }

    /// Ties each axis that passes `test` in all arrays that have it.
    fn tie_alike(&mut self, test: impl Fn(usize) -> bool) {
        for axis in (0..self.dims.first().map_or(0, |dims| dims.len())).filter(|&axis| test(axis)) {
            let arrays = self.dims.iter().positions(|dims| axis < dims.len()).collect_vec();
            if arrays.last().is_some_and(|&last| last >= self.result) {
                self.tie(arrays.into_iter().map(|array| (array, axis)));
            }
        }
    }

    fn add_factors(&mut self, graph: &Graph, node: &Node) {
        let (result, first) = (self.result, self.dims.first().copied().unwrap_or_default());
        let (rank, is_plain) = (first.len(), |window: &WindowAxis| *window == WindowAxis::sliding(1));
        match &node.op {
            op if op.is_elementwise() => self.tie_alike(|_| true),
            Op::Shard(_) | Op::DynamicSlice(_) | Op::DynamicUpdateSlice => self.tie_alike(|_| true),
            Op::Slice(axes) => self.tie_alike(|axis| axes[axis] == SliceAxis::range(0, first[axis])),
            Op::Pad(axes) => self.tie_alike(|axis| axes[axis] == PadAxis::default()),
            Op::Reverse(axes) => self.tie_alike(|axis| !axes.contains(&axis)),
            Op::Concatenate(along) | Op::Sort { axis: along, .. } => self.tie_alike(|axis| axis != *along),
            Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
                self.tie_alike(|axis| is_plain(&window[axis]))
            }
            Op::TopK(_) | Op::Linalg(Linalg::Permutation { .. } | Linalg::TridiagonalSolve) => {
                self.tie_alike(|axis| axis + 1 < rank)
            }
            Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) => self.tie_alike(|axis| axis + 2 < rank),
            Op::Fft { lengths, .. } => self.tie_alike(|axis| axis + lengths.len() < rank),
            Op::Barrier => {
                for array in 0..result {
                    (0..self.dims[array].len()).for_each(|axis| self.tie([(array, axis), (result + array, axis)]));
                }
            }
            Op::Broadcast { axes, .. } => {
                axes.iter().enumerate().for_each(|(from, &to)| self.tie([(0, from), (1, to)]))
            }
            Op::Transpose(axes) => axes.iter().enumerate().for_each(|(to, &from)| self.tie([(0, from), (1, to)])),
            Op::Reshape(_) => self.reshape(),
            Op::Reduce { axes, .. } => {
                let (kept, count) = (other_axes(rank, &[axes]), result / 2);
                for axis in 0..rank {
                    let place = kept.iter().position(|&other| other == axis);
                    let results = place.into_iter().flat_map(|place| (result..result + count).map(move |i| (i, place)));
                    self.tie((0..count).map(|input| (input, axis)).chain(results));
                }
            }
            Op::Dot(dot) => {
                let batch = dot.lhs_batch.iter().zip(&dot.rhs_batch).map(|(&lhs, &rhs)| vec![(0, lhs), (1, rhs)]);
                let sides = [[&dot.lhs_batch[..], &dot.lhs_contracting], [&dot.rhs_batch, &dot.rhs_contracting]];
                let free = (0..2).flat_map(|side| {
                    other_axes(self.dims[side].len(), &sides[side]).into_iter().map(move |axis| vec![(side, axis)])
                });
                for (axis, places) in batch.chain(free).collect_vec().into_iter().enumerate() {
                    self.tie(places.into_iter().chain([(2, axis)]));
                }
                dot.lhs_contracting
                    .iter()
                    .zip(&dot.rhs_contracting)
                    .for_each(|(&lhs, &rhs)| self.tie([(0, lhs), (1, rhs)]));
            }
            Op::Convolution(conv) => {
                let (input, kernel, output) = (&conv.input_layout, &conv.kernel_layout, &conv.output_layout);
                if conv.batch_groups == 1 {
                    self.tie([(0, input[0]), (2, output[0])]);
                }
                if conv.batch_groups * conv.feature_groups == 1 {
                    self.tie([(1, kernel[0]), (2, output[1])]);
                    self.tie([(0, input[1]), (1, kernel[1])]);
                }
            }
            Op::Gather { indexing, sizes } => {
                self.indexed(indexing, [&[0], &[1], &[2]], true);
                if Exchange::can_reduce(BinaryOp::Add, graph.ty(node.result()).element) {
                    let single = indexing.indexed_axes.iter().filter(|&&axis| sizes[axis] == 1);
                    single.for_each(|&axis| self.tie([(0, axis)]));
                }
            }
            Op::Scatter { indexing, body, .. } => {
                let count = result / 2;
                let (targets, updates) =
                    ((0..count).chain(result..result + count).collect_vec(), (count + 1..result).collect_vec());
                self.indexed(indexing, [&targets, &[count], &updates], Monoid::of(body).is_some());
                for &axis in indexing.indexed_axes.iter().filter(|axis| indexing.collapsed_axes.contains(axis)) {
                    self.tie(targets.iter().map(|&array| (array, axis)));
                }
            }
            _ => {}
        }
    }

    /// Goes down both shapes together. Where they part ways, nothing finer can be cut until they meet again.
    fn reshape(&mut self) {
        let mut sides = [0, 1].map(|side| self.dims[side].iter().copied().enumerate().filter(|&(_, size)| size > 1));
        let mut current = [None; 2];
        loop {
            current = [0, 1].map(|side| current[side].filter(|&(_, rest)| rest > 1).or_else(|| sides[side].next()));
            let [Some((from, mut left)), Some((to, mut right))] = current else { return };
            let common = left.gcd(&right);
            self.rule.add(common, [(0, from), (1, to)]);
            (left, right) = (left / common, right / common);
            current = [Some((from, left)), Some((to, right))];
            if left > 1 && right > 1 {
                while left != right {
                    let (side, product) = if left < right { (0, &mut left) } else { (1, &mut right) };
                    *product *= sides[side].next().expect("the shapes have as many elements").1;
                }
                current = [None; 2];
            }
        }
    }

    /// The axes that a gather or a scatter does not index. `windows` are the arrays that hold a window for each index.
    fn indexed(&mut self, indexing: &Indexing, [operands, indices, windows]: [&[usize]; 3], splits_indices: bool) {
        let along = |arrays: &[usize], axis: usize| arrays.iter().map(|&array| (array, axis)).collect_vec();
        let batch_axes = other_axes(self.dims[windows[0]].len(), &[&indexing.window_axes]);
        for (axis, source) in batch_axes.into_iter().zip((0..).filter(|&axis| axis != indexing.index_vector_axis)) {
            let pair = indexing.index_batch_axes.iter().position(|&other| other == source);
            if pair.is_some() || splits_indices {
                let paired = pair.map_or(Vec::new(), |pair| along(operands, indexing.operand_batch_axes[pair]));
                self.tie([along(windows, axis), along(indices, source), paired].concat());
            }
        }
        let kept = other_axes(self.dims[0].len(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
        for (&axis, source) in indexing.window_axes.iter().zip(kept) {
            if !indexing.indexed_axes.contains(&source) {
                self.tie([along(windows, axis), along(operands, source)].concat());
            }
        }
    }
}
