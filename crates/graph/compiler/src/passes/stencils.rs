//! Takes several steps of a stencil loop in each pass over memory, where that is predicted to be faster.
//!
//! ```text
//! repeat 100: u = step(u)      =>      repeat 12: u = stencil 8 { step }(u)
//!                                      u = stencil 4 { step }(u)
//! ```

use ferrox_fusion::Stencil;
use ferrox_ir::{Builder, ElementType, Graph, Literal, Op, PadAxis, Region, Value, Values, rewrite_graph};
use itertools::izip;

use super::form_fma;
use crate::Context;

/// A longer body would leave no thread of the kernel even one cell, so it is not worth looking at.
const MOST_NODES: usize = 600;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !cx.target.has_warps() || !graph.any_node(&|_, node| matches!(node.op, Op::Repeat { .. })) {
        return graph.clone();
    }
    rewrite_graph(graph, |b, node, operands| {
        if let Op::Repeat { count: count @ 2.., body } = &node.op
            && body.nodes().len() <= MOST_NODES
            && let step = form_fma::run(&without_static_updates(body), &cx.trial())
            && let Some((steps, tile)) = Stencil::of(&step, cx.target).and_then(|found| found.choose(*count, cx.target))
            && cx.allows("take several steps of a stencil in one kernel", node)
        {
            cx.remark(node, format!("a stencil, which takes {steps} steps in each kernel, on tiles of {tile:?}"));
            let (body, invariants) = (Region::from(step), &operands[node.results().len()..]);
            let launch = |steps| Op::Stencil { steps, tile: tile.clone(), body: body.clone() };
            let (mut inner, state) = Builder::with_parameters(b.types(operands));
            let carries = inner.push(launch(steps), &state);
            let whole = match count / steps {
                1 => launch(steps),
                count => Op::Repeat { count, body: inner.finish(&carries).into() },
            };
            let carries = b.push(whole, operands);
            return if count % steps == 0 {
                carries
            } else {
                b.push(launch(count % steps), &[&carries, invariants].concat())
            };
        }
        b.push(node.op.with_bodies(|body| run(body, cx)), operands)
    })
}

/// Writes each update at a constant position, as in `u.at[1:-1].set(v)`, as a choice that each element makes.
fn without_static_updates(body: &Graph) -> Graph {
    rewrite_graph(body, |b, node, operands| {
        let padding = (node.op == Op::DynamicUpdateSlice).then(|| padding_of_update(b, operands)).flatten();
        let Some(padding) = padding else { return b.push(node.op.clone(), operands) };
        let (target, update) = (operands[0], operands[1]);
        let zero = b.constant(Literal::scalar(b.element(update), 0.0));
        let inside = b.filled(Literal::integer(ElementType::Bool, 1), &b.dims(update));
        let outside = b.constant(Literal::integer(ElementType::Bool, 0));
        let [inside, update] = [[inside, outside], [update, zero]].map(|pair| b.op(Op::Pad(padding.clone()), &pair));
        Values::from_slice(&[b.select(inside, update, target)])
    })
}

/// What lies around a dynamic update's window, if its position is known.
fn padding_of_update(graph: &Graph, operands: &[Value]) -> Option<Vec<PadAxis>> {
    let around = |(&whole, &window, &start): (&usize, &usize, &Value)| {
        let room = (whole - window) as i64;
        let low = (graph.splat(start)?.integer_at(0)).clamp(0, room.into()) as i64;
        Some(PadAxis { low, high: room - low, interior: 0 })
    };
    izip!(&graph.ty(operands[0]).dims, &graph.ty(operands[1]).dims, &operands[2..]).map(around).collect()
}
