//! Which axes of an op's operands and results must be cut alike.
//!
//! [`ferrox_ir::factors`] says how an op's axes relate. A rule holds those factors that the partitioner can cut, listed
//! by axis, and says how to combine the partial results that cutting them may leave.

use ferrox_ir::factors::{ArrayAxis, Factor, FactorKind};
use ferrox_ir::{BinaryOp, Callee, Exchange, Graph, Monoid, Node, Op};
use smallvec::SmallVec;

use crate::halo;

/// The factors of one axis, the major one first. They need not cover it, and an axis with none cannot be cut.
pub type Factors = SmallVec<[usize; 1]>;

#[derive(Default)]
pub struct Rule {
    /// The size of each factor.
    pub sizes: Vec<usize>,
    /// For each operand and then each result, for each axis.
    pub arrays: Vec<Vec<Factors>>,
    /// For an op that reduces over the factors that its results lack. Where one is cut, the results are partial.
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

    pub fn add(&mut self, size: usize, axes: impl IntoIterator<Item = ArrayAxis>) {
        if size > 1 {
            axes.into_iter().for_each(|(array, axis)| self.arrays[array][axis].push(self.sizes.len()));
            self.sizes.push(size);
        }
    }

    pub fn of(graph: &Graph, node: &Node) -> Self {
        let types = node.operands.iter().copied().chain(node.results()).map(|value| graph.ty(value));
        let mut rule = Self { combiner: Combiner::of(&node.op), ..Self::new(types.clone().map(|ty| ty.rank())) };
        if types.clone().all(|ty| ty.count() > 0) {
            let factors = Factor::all_of(graph, node).into_iter().filter(|factor| is_cut(graph, node, factor));
            factors.for_each(|factor| rule.add(factor.size, factor.axes));
            halo::slidings(graph, node).into_iter().for_each(|sliding| rule.add(sliding.size, sliding.axes));
        }
        // These are no factors, because no other pass could change the call to match.
        if let (Some(Callee::Foreign(call)), Some(ty)) = (node.op.callee(), types.clone().next()) {
            let arrays = 0..rule.arrays.len();
            (0..call.batch_axes).for_each(|axis| rule.add(ty.dims[axis], arrays.clone().map(|array| (array, axis))));
        }
        rule
    }
}

/// Whether a factor of `node` belongs in its rule.
fn is_cut(graph: &Graph, node: &Node, factor: &Factor) -> bool {
    match (&node.op, factor.kind) {
        // Each device gathers from its own part of the table, and a collective must add up the results.
        (Op::Gather { .. }, FactorKind::Indexed) => {
            Exchange::can_reduce(BinaryOp::Add, graph.ty(node.result()).element)
        }
        // Only the result may have the axis of groups, but cutting it still shares out the work.
        (Op::RaggedDot(_), _) => true,
        // A factor that no operand has, such as a new axis of a broadcast, has no cuts to pass between arrays.
        _ => factor.axes.iter().any(|&(array, _)| array < node.operands.len()),
    }
}

impl Combiner {
    fn of(op: &Op) -> Option<Self> {
        let monoid = |body| Monoid::of(body).map(|monoid| Self::Monoid(monoid.op));
        match op {
            Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_) | Op::Gather { .. } => Some(Self::Monoid(BinaryOp::Add)),
            Op::Reduce { body, .. } => monoid(body).or(Some(Self::Reducer)),
            Op::Scatter { body, .. } => monoid(body),
            _ => None,
        }
    }
}
