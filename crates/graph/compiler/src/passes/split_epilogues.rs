//! Cuts the reductions that follow a pipelined matmul into pieces that its epilogue can compute.
//!
//! An epilogue warp holds 64 rows by 64 columns of the result, so it can reduce 64 elements along either axis. A small
//! kernel then reduces those partial results, and a result that is only reduced is never stored.
//!
//! ```text
//! y: f32[8192,4096] = dot x, w               y: f32[8192,4096] = dot x, w
//! m: f32[8192] = reduce-max y, axis 1   =>   p: f32[8192,64]   = reduce-max reshape(y): f32[8192,64,64], axis 2
//!                                            m: f32[8192]      = reduce-max p, axis 1
//! ```
//!
//! A log-sum-exp needs the maximum of the whole row, so its pieces are summed as in [`split_softmax`](super::split_softmax).

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_fusion::is_pipelined;
use ferrox_ir::{Builder, Dims, Graph, Node, NodeId, Op, Region, Value, Values, rewrite_graph};
use ferrox_tile::gemm::UNIT;
use rustc_hash::FxHashMap;

use super::split_softmax::{Exponentials, Pieces};
use crate::Context;

/// A row up to this long stays in the registers of one block. A kernel that normalises it then reads it once, and gains
/// nothing if the epilogue has reduced it.
const MOST_KEPT_ROW: usize = 8192;
/// From this K on, an epilogue that sums columns is hidden behind the next tile's matmuls, so it takes all the sums of a
/// norm's gradient. On an H100 that was faster with a K of 3,456, and one kernel for the whole gradient with one of 384.
const LEAST_HIDING_K: usize = 1024;

/// How a reduction lies over the result of a matmul.
#[derive(Clone, Copy)]
enum Cut {
    /// Each result covers one or more runs of this many neighbouring columns.
    Rows(usize),
    /// Each result covers neighbouring rows of one column. The matmul has this many matrices and columns.
    Columns { batches: usize, columns: usize },
    /// It sums `exp(logits - shift)`, with one shift for each run of `length` columns.
    Exponentials { logits: Value, shift: Value, length: usize },
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&is_pipelined) {
        return graph.clone();
    }
    let (cuts, mut rebuilt) = (find_cuts(graph), FxHashMap::default());
    rewrite_graph(graph, |b, node, operands| {
        rebuilt.extend(node.operands.iter().copied().zip(operands.iter().copied()));
        let cut = node.results().next().and_then(|result| cuts.get(&graph.producer_id(result)));
        let (Op::Reduce { body, .. }, Some(&cut)) =
            (&node.op, cut.filter(|_| cx.allows("split a reduction for an epilogue", node)))
        else {
            return b.push(node.op.with_bodies(|body| run(body, cx)), operands);
        };
        let kept = graph.ty(node.result());
        let totals = match cut {
            Cut::Rows(length) => {
                let pieces = pieces(b, body, operands, rows_of(b, operands[0], length).shape);
                finish(b, body, &pieces, operands, &[kept.count(), b.ty(pieces[0]).count() / kept.count()])
            }
            Cut::Columns { batches, columns } => {
                let rows = b.ty(operands[0]).count() / batches / columns;
                let pieces = pieces(b, body, operands, [batches, rows, columns]);
                let groups = kept.count() / columns;
                finish(b, body, &pieces, operands, &[groups, b.ty(pieces[0]).dims[0] / groups, columns])
            }
            Cut::Exponentials { logits, shift, length } => {
                Values::from_slice(&[rows_of(b, operands[0], length).sum_of_exponentials(
                    b,
                    rebuilt[&logits],
                    rebuilt[&shift],
                )])
            }
        };
        totals.into_iter().map(|total| b.reshape(total, &kept.dims)).collect()
    })
}

/// The reductions that an epilogue should begin.
fn find_cuts(graph: &Graph) -> FxHashMap<NodeId, Cut> {
    // For each value, the last matmul of which it is an elementwise function, and whether a row's total has gone into it.
    let (mut matmuls, mut normalised) = (SecondaryMap::<Value, Option<Value>>::new(), EntitySet::<Value>::new());
    // For each small value, the matmul whose rows have been reduced to give it.
    let mut totals_of = SecondaryMap::<Value, Option<Value>>::new();
    let (mut candidates, mut kept_whole) = (Vec::new(), EntitySet::<Value>::new());
    let mut hides_sums = EntitySet::<Value>::new();
    for (id, node) in graph.nodes() {
        let operands = || node.operands.iter().copied();
        let (matmul, total_of) =
            (operands().filter_map(|v| matmuls[v]).max(), operands().filter_map(|v| totals_of[v]).max());
        match (&node.op, matmul) {
            _ if is_pipelined(graph, node) => matmuls[node.result()] = Some(node.result()),
            (Op::Reduce { axes, .. }, Some(matmul)) => {
                let cut = cut_of(graph, node, axes, matmul);
                let is_along_rows = axes.contains(&(graph.ty(node.operands[0]).rank() - 1));
                node.results().for_each(|result| totals_of[result] = is_along_rows.then_some(matmul));
                let cut = match (cut, operands().any(|operand| normalised.contains(operand))) {
                    (Some(Cut::Rows(length)), true) => {
                        Exponentials::of(graph, node, rows_of(graph, node.operands[0], length).shape)
                            .filter(|found| {
                                !normalised.contains(found.logits)
                                    && graph.ty(node.result()).count() == graph.ty(found.shift).count()
                            })
                            .map(|Exponentials { logits, shift }| Cut::Exponentials { logits, shift, length })
                    }
                    (_, true) => None,
                    (cut, false) => cut,
                };
                let k = graph.ty(graph.producer(matmul).operands[0]).dims[2];
                hides_sums.extend((matches!(cut, Some(Cut::Columns { .. })) && k >= LEAST_HIDING_K).then_some(matmul));
                candidates.extend(cut.map(|cut| (id, matmul, cut)));
            }
            (op, Some(matmul)) if op.is_elementwise() || matches!(op, Op::Reshape(_)) => {
                matmuls[node.result()] = Some(matmul);
                // A norm's gradient multiplies a total by the norm's input, which may come from an earlier matmul.
                totals_of[node.result()] = total_of.filter(|&later| later > matmul && !hides_sums.contains(later));
                if total_of == Some(matmul) || operands().any(|v| matmuls[v] == Some(matmul) && normalised.contains(v))
                {
                    normalised.insert(node.result());
                }
            }
            (op, _) if op.is_elementwise() || op.is_view() => totals_of[node.result()] = total_of,
            _ => {}
        }
    }
    // If a normalised value is used for more than a log-sum-exp, some kernel reads whole rows of the matmul anyway.
    for (id, node) in graph.nodes().filter(|(_, node)| !node.op.is_elementwise() && !matches!(node.op, Op::Reshape(_)))
    {
        if !candidates.iter().any(|&(other, ..)| other == id) {
            kept_whole.extend(node.operands.iter().filter(|&&v| normalised.contains(v)).filter_map(|&v| matmuls[v]));
        }
    }
    kept_whole.extend(graph.results().iter().filter(|&&v| normalised.contains(v)).filter_map(|&v| matmuls[v]));
    let pays = |matmul: Value| !kept_whole.contains(matmul) || graph.ty(matmul).dims[2] > MOST_KEPT_ROW;
    candidates.into_iter().filter(|&(_, matmul, _)| pays(matmul)).map(|(id, _, cut)| (id, cut)).collect()
}

/// `None` unless the pieces of the reduction would lie on the units of the matmul.
fn cut_of(graph: &Graph, reduction: &Node, axes: &[usize], matmul: Value) -> Option<Cut> {
    let (dims, &[batches, rows, columns]) =
        (&graph.ty(reduction.operands[0]).dims, graph.ty(matmul).dims[..].try_into().ok()?);
    let (first, last) = (*axes.first()?, *axes.last()?);
    let [extent, minor] = [&dims[first..=last], &dims[last + 1..]].map(|sizes| sizes.iter().product::<usize>());
    if extent != graph.ty(reduction.operands[0]).count() / graph.ty(reduction.result()).count() || extent <= UNIT {
        return None;
    }
    let are_whole = |sizes: [usize; 2]| sizes.iter().all(|size| size.is_multiple_of(UNIT));
    let has_ragged_rows =
        matches!(graph.producer(matmul).op, Op::RaggedDot(dot) if dot.ragged == ferrox_ir::Ragged::Rows);
    match minor {
        1 if extent.is_multiple_of(columns) => (columns >= UNIT / 2).then_some(Cut::Rows(columns)),
        1 => are_whole([extent, columns]).then_some(Cut::Rows(extent)),
        _ if minor != columns || columns < UNIT / 2 || has_ragged_rows => None,
        _ => (extent.is_multiple_of(rows) || are_whole([extent, rows])).then_some(Cut::Columns { batches, columns }),
    }
}

/// The reduction's input as rows of `length`, in the pieces of an epilogue.
fn rows_of(graph: &Graph, input: Value, length: usize) -> Pieces {
    Pieces { shape: [graph.ty(input).count() / length, length, 1], piece: UNIT }
}

/// The reduction of each piece. `operands` are the inputs and then the initial values.
fn pieces(b: &mut Builder, body: &Region, operands: &[Value], shape: [usize; 3]) -> Values {
    let (inputs, initial) = operands.split_at(operands.len() / 2);
    let arranged: Values = inputs
        .iter()
        .zip(initial)
        .map(|(&input, &filler)| Pieces { shape, piece: UNIT }.cut(b, input, filler))
        .collect();
    b.push(Op::Reduce { axes: Dims::from_slice(&[1]), body: body.clone() }, &[&arranged, initial].concat())
}

/// Reduces the `pieces` along the second of `dims`.
fn finish(b: &mut Builder, body: &Region, pieces: &[Value], operands: &[Value], dims: &[usize]) -> Values {
    let arranged: Values = pieces.iter().map(|&piece| b.reshape(piece, dims)).collect();
    match dims[1] {
        1 => arranged,
        _ => b.push(
            Op::Reduce { axes: Dims::from_slice(&[1]), body: body.clone() },
            &[&arranged, &operands[pieces.len()..]].concat(),
        ),
    }
}
