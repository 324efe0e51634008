//! Finds a bias that depends only on the distance from a query to a key, as T5's looks up a bucket of distances in a
//! table. Each of its diagonals holds one number, so only its first row and its first column need to be stored.

use ferrox_ir::{BinaryOp, Builder, Graph, Op};

use super::super::axes::{Array, Axis, joined, sizes};
use super::terms::counted_axes;

/// The most ops that the proof looks at. A shared operand is looked at for each of its uses.
const MOST_VISITS: usize = 512;

/// Whether `term` stays the same when both `lengths` advance together.
pub fn is_constant_along_diagonals(graph: &Graph, term: &Array, lengths: [Axis; 2]) -> bool {
    lengths.iter().all(|&axis| term.has(axis)) && follows_distance(graph, term, lengths, &mut { MOST_VISITS })
}

fn follows_distance(graph: &Graph, array: &Array, lengths: [Axis; 2], visits: &mut usize) -> bool {
    let array = array.origin(graph);
    let (node, [first, second]) = (graph.producer(array.value), lengths);
    let operand = |position: usize| Array { value: node.operands[position], ..array.clone() };
    let counts = |position, axis| is_index(graph, &operand(position), axis, lengths);
    *visits = visits.saturating_sub(1);
    match &node.op {
        _ if !array.has_any(&lengths) || graph.splat(array.value).is_some() => true,
        _ if *visits == 0 => false,
        Op::Binary(BinaryOp::Sub) if counts(0, first) && counts(1, second) || counts(0, second) && counts(1, first) => {
            true
        }
        Op::Gather { indexing, .. } if indexing.operand_batch_axes.is_empty() => {
            let Some(groups) = array.groups(graph) else { return false };
            let own = groups.iter().enumerate().filter(|(axis, _)| !indexing.window_axes.contains(axis));
            let (order, indices) = (joined(own.map(|(_, group)| group)), graph.producer(node.operands[1]));
            let components = match indices.op {
                Op::Concatenate(axis) if axis == indexing.index_vector_axis => &indices.operands[..],
                _ => &node.operands[1..],
            };
            lengths.iter().all(|axis| order.contains(axis))
                && components.iter().all(|&value| {
                    graph.ty(value).count() == sizes(&order).iter().product::<usize>()
                        && follows_distance(graph, &Array { value, order: order.clone() }, lengths, visits)
                })
        }
        Op::Bitcast(_) => false,
        op => {
            op.is_elementwise()
                && (0..node.operands.len()).all(|at| follows_distance(graph, &operand(at), lengths, visits))
        }
    }
}

/// Whether `array` is the index along `axis`, plus something that has neither of `lengths`. Floats could round.
fn is_index(graph: &Graph, array: &Array, axis: Axis, lengths: [Axis; 2]) -> bool {
    let array = array.origin(graph);
    let node = graph.producer(array.value);
    let operand = |position: usize| Array { value: node.operands[position], ..array.clone() }.origin(graph);
    let is_moved = |side: usize| !operand(1 - side).has_any(&lengths) && is_index(graph, &operand(side), axis, lengths);
    graph.ty(array.value).element.is_integer()
        && match node.op {
            Op::Binary(BinaryOp::Add) => is_moved(0) || is_moved(1),
            _ => counted_axes(graph, &array).is_some_and(|axes| axes[..] == [axis]),
        }
}

/// The first column from the bottom up, and then the rest of the first row. `array` ends with its rows and columns.
pub fn diagonals(b: &mut Builder, array: &Array) -> Array {
    let (mut order, rank) = (array.order.clone(), array.order.len() - 2);
    let (columns, rows) = (order.remove(rank + 1), order[rank]);
    let [first_row, first_column] = [(rank, columns), (rank + 1, rows)].map(|(cut, kept)| {
        let line = b.slice_axis(array.value, cut, 0, 1);
        b.reshape(line, &[&sizes(&order[..rank])[..], &[kept.size]].concat())
    });
    let (upwards, rest) =
        (b.op(Op::Reverse([rank][..].into()), &[first_column]), b.slice_axis(first_row, rank, 1, columns.size));
    order[rank].size += columns.size - 1;
    Array { value: b.concatenate(&[upwards, rest], rank), order }
}
