//! Updates a stack of arrays, such as the KV caches of a model's layers, by writing only the rows that change.
//!
//! A program takes a layer out of the stack, updates a few rows, reads the layer, and puts it back. Taken literally
//! that copies the layer twice. Here the rows are written to the stack itself, and the readers get a slice of the new
//! stack:
//!
//! ```text
//! own = stack[i]                         =>      stack = update stack, (i, at), row
//! own = update own, at, row                      y = attend(stack[i])
//! y = attend(own)
//! stack = update stack, i, own
//! ```
//!
//! | Module | Its job |
//! | --- | --- |
//! | this one | A scan's input, whose updated slices are stacked as an output, becomes one carry |
//! | `write_backs` | Finds the layers that are taken out, updated and put back, and rewrites them as above |
//! | `window` | Where a layer lies in its stack, and what an update of it is in the stack's terms |
//! | `stores` | The earlier pass `stack-stores`, which turns `stack.at[i].set(own)` into a plain update of a slice |

pub mod stores;
mod window;
mod write_backs;

use ferrox_ir::{Graph, Op, Value, Values, rewrite_graph};
use itertools::Itertools;

use super::scans::form::{Role, Scan};
use super::simplify;
use crate::Context;

/// A stacked output of a scan that is made of the updated slices of an input.
struct Restacked {
    carry: usize,
    /// The step's slice of that input.
    slice: Value,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    let is_update = |op: &Op| matches!(op, Op::Update(_) | Op::DynamicUpdateSlice);
    if !graph.any_node(&|_, node| is_update(&node.op)) {
        return graph.clone();
    }
    let updated = within(graph, cx);
    if updated == *graph { updated } else { simplify::run(&updated, cx) }
}

fn within(graph: &Graph, cx: &Context) -> Graph {
    let carried = rewrite_graph(graph, |b, node, operands| {
        let (mut op, mut operands) = (node.op.with_bodies(|body| within(body, cx)), Values::from_slice(operands));
        if let Op::Repeat { count, body } = &mut op
            && let Some((in_place, inputs)) = Scan::of(b, *count, body, &operands).and_then(|scan| carried(&scan, cx))
            && cx.allows("carry a scanned stack", node)
        {
            cx.remark(node, "a stacked input is updated in place, and becomes the stacked output");
            inputs.into_iter().for_each(|(carry, input)| operands[carry] = input);
            *body = in_place.into();
        }
        b.push(op, &operands)
    });
    write_backs::remove(carried, cx)
}

/// The scan's body with its restacked outputs updated in place, and the input that each of those carries starts from.
///
/// A step finds its slice of such a carry as it was in the input, because no other step writes there.
fn carried(scan: &Scan, cx: &Context) -> Option<(Graph, Vec<(usize, Value)>)> {
    let outputs = (0..scan.roles.len()).filter_map(|carry| restacked(scan, carry));
    let mut outputs = outputs.unique_by(|output| output.slice).collect_vec();
    while !outputs.is_empty() {
        let body = rewrite_graph(scan.body, |b, node, operands| {
            let mut operands = Values::from_slice(operands);
            if let Some(output) = outputs.iter().find(|output| node.results().contains(&output.slice)) {
                operands[0] = b.parameters()[output.carry];
            }
            b.push(node.op.clone(), &operands)
        });
        let body = write_backs::remove(body, &cx.trial());
        let is_put_back = |output: &Restacked| {
            let update = body.operands_of(body.results()[output.carry], &Op::DynamicUpdateSlice);
            update.is_some_and(|operands| body.ty(operands[1]) == scan.body.ty(output.slice))
        };
        if !outputs.iter().any(is_put_back) {
            return Some((body, outputs.iter().map(|output| (output.carry, scan.inputs[&output.slice])).collect()));
        }
        outputs.retain(|output| !is_put_back(output));
    }
    None
}

fn restacked(scan: &Scan, carry: usize) -> Option<Restacked> {
    let (body, &Role::Output(mut value)) = (scan.body, &scan.roles[carry]) else { return None };
    while !scan.inputs.contains_key(&value) {
        let node = body.producer(value);
        let (Op::Reshape(_) | Op::Slice(_) | Op::Concatenate(_) | Op::Update(_) | Op::DynamicUpdateSlice) = node.op
        else {
            return None;
        };
        value = node.operands[0];
    }
    let input = body.producer(value).operands[0];
    (body.ty(input) == body.ty(body.results()[carry])).then_some(Restacked { carry, slice: value })
}
