//! Puts the indices of gathered rows in a segmented reduction's order, rather than the rows.
//!
//! The reduction reads `updates[order]`. Where those are computed from `table[ids]`, it then reads `table[ids[order]]`, with
//! `ids[order]` stored once for all of them: a sequential load in place of a scattered one that waits for another.

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_ir::{Builder, Graph, Node, Op, Value, Values, rewrite_graph};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

/// Each order gets its own copy of this many levels of an expression at most.
const MOST_DEPTH: usize = 16;
/// Narrower rows cost no more to load than their indices.
const LEAST_WIDTH: usize = 8;

struct Reordering<'a> {
    graph: &'a Graph,
    /// Values that something other than those reductions needs, and that are best read as they are.
    needed: EntitySet<Value>,
    built: SecondaryMap<Value, Option<Value>>,
    reordered: FxHashMap<(Value, Value), Value>,
}

pub fn run(graph: &Graph) -> Graph {
    let mut needed = EntitySet::new();
    needed.extend(graph.results().iter().copied());
    for (_, node) in graph.nodes().rev() {
        let count = node.results().len();
        let passed_on = match node.op {
            Op::SegmentedReduce(_) => count..2 * count,
            _ if node.results().any(|result| needed.contains(result)) => 0..0,
            _ if node.op.is_elementwise() => 0..node.operands.len(),
            _ => 0..usize::from(permutes_rows(graph, node)),
        };
        needed.extend(node.operands.iter().enumerate().filter(|(at, _)| !passed_on.contains(at)).map(|(_, &v)| v));
    }

    let mut state = Reordering { graph, needed, built: SecondaryMap::new(), reordered: FxHashMap::default() };
    rewrite_graph(graph, |b, node, operands| {
        node.operands.iter().zip(operands).for_each(|(&old, &new)| state.built[old] = Some(new));
        if permutes_rows(graph, node) && !state.needed.contains(node.result()) {
            return smallvec![state.rows(b, node.operands[0], operands[1], MOST_DEPTH)];
        }
        b.push(node.op.clone(), operands)
    })
}

/// Whether the node takes as many wide rows from a matrix as that has.
fn permutes_rows(graph: &Graph, node: &Node) -> bool {
    let Op::Gather { indexing, .. } = &node.op else { return false };
    let (matrix, order) = (graph.ty(node.operands[0]), graph.ty(node.operands[1]));
    matches!(matrix.dims[..], [rows, width] if width >= LEAST_WIDTH && order.dims[..] == [rows])
        && graph.ty(node.result()) == matrix
        && [&indexing.collapsed_axes, &indexing.indexed_axes].iter().all(|axes| axes[..] == [0])
        && indexing.window_axes[..] == [1]
}

impl Reordering<'_> {
    /// `value[order]`, where `value` is of the old graph and has been an operand in the new one.
    fn rows(&mut self, b: &mut Builder, value: Value, order: Value, depth: usize) -> Value {
        if let Some(&known) = self.reordered.get(&(value, order)) {
            return known;
        }
        let node = self.graph.producer(value);
        let [itself, first] = [Some(&value), node.operands.first()].map(|old| self.built[*old?]);
        let itself = itself.expect("its user has been built");
        let is_free = !self.needed.contains(value) && depth > 0;
        let result = match (&node.op, first) {
            (Op::Broadcast { axes, .. }, _) if !axes.contains(&0) => itself,
            (Op::Broadcast { axes, dims }, Some(column)) if axes[..] == [0] && b.ty(column).dims[0] == dims[0] => {
                let column = b.take(column, order);
                b.op(node.op.clone(), &[column])
            }
            (Op::Gather { indexing, .. }, Some(table))
                if is_free
                    && indexing.window_axes[..] == [1]
                    && indexing.index_vector_axis > 0
                    && indexing.operand_batch_axes.is_empty() =>
            {
                let ids = b.take(self.built[node.operands[1]].expect("the gather has been built"), order);
                b.op(node.op.clone(), &[table, ids])
            }
            (op, _) if is_free && op.is_elementwise() => {
                let operands: Values = node.operands.iter().map(|&v| self.rows(b, v, order, depth - 1)).collect();
                b.op(op.clone(), &operands)
            }
            _ => b.take(itself, order),
        };
        self.reordered.insert((value, order), result);
        result
    }
}
