//! Runs a whole loop in one kernel where that beats a kernel for each step of its body.
//!
//! The loop is cut into slices that never exchange data, if it has any, and a thread or a block takes each from the
//! first iteration to the last. The outermost loop that gains is the one that is taken.

mod axes;
mod estimate;
mod predicate;
mod slice;

use std::sync::Arc;

use ferrox_ir::{Builder, Graph, Libraries, Op, Slicing, Value, Values, rewrite_graph};
use ferrox_target::Target;
use itertools::Itertools;

use self::axes::{AxisClasses, Class};
use crate::{contract, products, reductions, simplify, with_bodies};

/// No body longer than this fits the length of a kernel, so it is not worth looking at.
const MOST_NODES: usize = 8000;

pub fn run(graph: &Graph, target: &Target) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let is_loop = matches!(node.op, Op::While { .. } | Op::Repeat { .. });
        let kernel = is_loop.then(|| as_kernel(b, &node.op, operands, target));
        if let Some(Err(reason)) = &kernel {
            let place = node.location.as_ref().map(ToString::to_string).unwrap_or_default();
            tracing::debug!("the loop at {place} runs a kernel for each step, because {reason}");
        }
        kernel.and_then(Result::ok).unwrap_or_else(|| b.push(with_bodies(&node.op, |body| run(body, target)), operands))
    })
}

/// The loop's results, or why it cannot be one kernel, or should not.
fn as_kernel(b: &mut Builder, op: &Op, operands: &[Value], target: &Target) -> Result<Values, &'static str> {
    if op.has_effects() {
        return Err("it calls the host");
    }
    if operands.iter().any(|&operand| b.element(operand).is_complex() || b.ty(operand).bytes() == 0) {
        return Err("it carries complex numbers, tokens or empty arrays");
    }
    if node_count(op) > MOST_NODES {
        return Err("its body is too long");
    }
    let (whole, inputs) = isolated(b, op, operands);
    let classes = AxisClasses::of(&whole);
    let independent = classes.independent(&whole);
    let cuts: &[&[Class]] = if independent.is_empty() { &[&[]] } else { &[&independent, &[]] };
    let step_by_step = estimate::step_by_step(&whole, target);

    let mut reason = "its body is too large for a block";
    let mut offers = Vec::new();
    for &cut in cuts {
        let (slicing, body) = slice::one_of(&whole, &classes, cut);
        if !estimate::is_promising(&body, slicing.slices(), step_by_step, target) {
            continue;
        }
        let Some(body) = core_form(&body, target) else { continue };
        let seconds = |threads| (estimate::in_one_kernel(&body, slicing.slices(), threads, target), threads);
        for (seconds, threads) in estimate::thread_counts(&body, target).into_iter().map(seconds) {
            reason = "a kernel for each step uses the device better";
            offers.extend(
                (seconds < step_by_step).then(|| (seconds, Slicing { threads, ..slicing.clone() }, body.clone())),
            );
        }
    }
    for (_, slicing, body) in offers.into_iter().sorted_by(|a, b| a.0.total_cmp(&b.0)) {
        let body = contract::run(&reductions::within_block(&body, slicing.threads));
        match ferrox_codegen::emit_slices(&slicing, &body, target) {
            Ok(_) => return Ok(b.push(Op::Slices { slicing: Box::new(slicing), body: Arc::new(body) }, &inputs)),
            Err(obstacle) => reason = obstacle,
        }
    }
    Err(reason)
}

fn node_count(op: &Op) -> usize {
    1 + op.regions().into_iter().flat_map(|region| region.nodes()).map(|(_, node)| node_count(&node.op)).sum::<usize>()
}

/// A graph of the loop alone, and its arguments. It makes constant carries itself, unless it only updates them.
fn isolated(outer: &Builder, op: &Op, operands: &[Value]) -> (Graph, Values) {
    let (mut b, mut inputs) = (Builder::new(), Values::new());
    let body = *op.regions().last().expect("a loop has a body");
    let operand = |(position, &value): (usize, &Value)| match outer.splat(value) {
        Some(scalar) if !ferrox_codegen::is_updated_in_place(body, position, position) => {
            b.filled(scalar.clone(), &outer.ty(value).dims)
        }
        _ => {
            inputs.push(value);
            b.parameter(outer.ty(value).clone())
        }
    };
    let operands: Values = operands.iter().enumerate().map(operand).collect();
    let results = b.push(op.clone(), &operands);
    (b.finish(&results), inputs)
}

/// The graph in core ops alone, with no library to call.
fn core_form(graph: &Graph, target: &Target) -> Option<Graph> {
    let options = ferrox_decompose::Options { serial: true, libraries: Libraries::default() };
    let core = simplify::run(&ferrox_decompose::decompose(&simplify::run(graph), &options).ok()?);
    Some(simplify::run(&products::as_reductions(&core, target)))
}
