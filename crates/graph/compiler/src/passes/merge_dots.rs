//! Joins a loop's small matmuls of one operand, such as a token's queries, keys and values, into one.
//!
//! Their weights are laid side by side once, before the loop, and each step then saves launches. The next `simplify`
//! hoists the concatenation.
//!
//! ```text
//! q = x @ wq      =>      qk = x @ concatenate(wq, wk)
//! k = x @ wk              q, k = slices of qk
//! ```

use ferrox_ir::{Dot, Graph, Node, Op, Value, Values, rewrite_graph};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::Context;

/// A shorter loop would not repay the copy of the weights.
const FEWEST_STEPS: u64 = 8;
/// Larger weights take longer to read than their kernel takes to start.
const MOST_BYTES: usize = 2 << 20;
/// The copies of the weights may take this many bytes, and what the loop holds divided by this share. Both are chosen
/// to be too small to matter to a program's peak memory.
const SPARE_BYTES: usize = 16 << 20;
const SPARE_SHARE: usize = 16;

/// A matmul of a matrix that the loop never changes.
#[derive(Clone, Copy)]
struct Weighted<'a> {
    matmul: &'a Node,
    dot: &'a Dot,
    /// Which operand the matrix is.
    side: usize,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.launches_are_expensive() {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        let mut op = node.op.with_bodies(|body| run(body, cx));
        if let Op::Repeat { count: FEWEST_STEPS.., body } | Op::While { body, .. } = &mut op {
            *body = joined(body, cx).into();
        }
        b.push(op, operands)
    })
}

fn joined(body: &Graph, cx: &Context) -> Graph {
    let held = body.parameters().iter().map(|&value| body.ty(value).bytes()).fold(0, usize::saturating_add);
    let mut spare_bytes = held / SPARE_SHARE + SPARE_BYTES;
    let weighted = body.nodes().filter_map(|(_, node)| Weighted::of(body, node));
    let groups =
        weighted.into_group_map_by(|w| (w.matmul.operands[1 - w.side], w.side, w.dot, body.ty(w.matrix()).element));
    let mut group_of = FxHashMap::<Value, &[Weighted]>::default();
    for group in groups.values().filter(|group| group.len() > 1).sorted_by_key(|group| group[0].matmul.result()) {
        if let Some(left) = spare_bytes.checked_sub(group.iter().map(|w| body.ty(w.matrix()).bytes()).sum())
            && cx.allows("merge matmuls of one operand", group[0].matmul)
        {
            spare_bytes = left;
            group_of.extend(group.iter().map(|w| (w.matmul.result(), &group[..])));
        }
    }

    rewrite_graph(body, |b, node, operands| {
        let Some(group) = node.results().next().and_then(|result| group_of.get(&result)) else {
            return b.push(node.op.clone(), operands);
        };
        let (side, free_axis) = (group[0].side, group[0].free_axis());
        let inside = |w: &Weighted| b.parameters()[body.parameter_position(w.matrix()).expect("it is invariant")];
        let (matrices, mut operands): (Values, Values) = (group.iter().map(inside).collect(), operands.into());
        operands[side] = b.concatenate(&matrices, free_axis);
        let matmul = b.op(node.op.clone(), &operands);
        let width = |w: &Weighted| body.ty(w.matrix()).dims[free_axis];
        let start = group.iter().take_while(|w| w.matmul.result() != node.result()).map(width).sum();
        let axis = if side == 0 { 0 } else { b.ty(matmul).rank() - 1 };
        smallvec![b.slice_axis(matmul, axis, start, start + body.ty(node.result()).dims[axis])]
    })
}

impl<'a> Weighted<'a> {
    fn of(body: &Graph, matmul: &'a Node) -> Option<Self> {
        let Op::Dot(dot) = &matmul.op else { return None };
        let is_invariant = |&value: &Value| body.parameter_position(value).is_some_and(|at| at >= body.results().len());
        let weighted = Self { matmul, dot, side: matmul.operands.iter().position(is_invariant)? };
        let ty = body.ty(weighted.matrix());
        let is_plain = ty.rank() == 2 && dot.lhs_batch.is_empty() && dot.lhs_contracting.len() == 1;
        (is_plain && ty.bytes() <= MOST_BYTES).then_some(weighted)
    }

    fn matrix(&self) -> Value {
        self.matmul.operands[self.side]
    }

    fn free_axis(&self) -> usize {
        1 - [&self.dot.lhs_contracting, &self.dot.rhs_contracting][self.side][0]
    }
}
