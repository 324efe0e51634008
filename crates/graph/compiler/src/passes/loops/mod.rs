//! Runs a whole loop in one kernel where that beats a kernel for each step of its body.
//!
//! The loop is cut into slices that never exchange data, if it has any, and a thread or a block takes each from the
//! first iteration to the last. The outermost loop that gains is the one that is taken.

mod axes;
pub mod estimate;
pub mod forms;
mod predicate;
mod slice;
mod sorts;

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Graph, Libraries, Op, Slicing, UnaryOp, Value, Values, rewrite_graph};

use self::axes::{AxisClasses, Class};
use super::{form_fma, scans, select_matmul, simplify, split_reductions};

/// No body longer than this fits the length of a kernel, so it is not worth looking at.
const MOST_NODES: usize = 8000;

/// A loop's operand, or the real or imaginary part of one. A kernel takes and gives the parts apart.
type Input = (Value, Option<UnaryOp>);

/// One way to run a loop as a kernel.
struct Offer {
    seconds: f64,
    slicing: Slicing,
    body: Graph,
}

/// The time of a lone loop if it does not become a kernel.
type Rival = fn(&Graph, &Target) -> f64;

pub fn run(graph: &Graph, target: &Target) -> Graph {
    with_kernels(graph, shortened_seconds, target)
}

fn with_kernels(graph: &Graph, rival: Rival, target: &Target) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let is_loop = node.op.is_loop();
        let Some(Ok((kernel, inputs))) = is_loop.then(|| as_kernel(b, &node.op, operands, rival, target)) else {
            return b.push(node.op.with_bodies(|body| with_kernels(body, rival, target)), operands);
        };
        let inputs: Values =
            inputs.into_iter().map(|(value, part)| part.map_or(value, |part| b.unary(part, value))).collect();
        let mut parts = b.push(kernel, &inputs).into_iter();
        let mut part = || parts.next().expect("the kernel gives every part");
        let result = |result| match graph.ty(result).element.is_complex() {
            true => b.binary(BinaryOp::Complex, part(), part()),
            false => part(),
        };
        node.results().map(result).collect()
    })
}

/// Takes out of the loops that are left what their recurrences do not need. Some then fit a kernel after all.
pub fn shorten(graph: &Graph, target: &Target) -> Graph {
    match scans::run(graph) {
        Some(shortened) => with_kernels(&simplify::run(&shortened), estimate::step_by_step, target),
        None => graph.clone(),
    }
}

/// The loop as one kernel, and its inputs; or why it cannot be one, or should not.
fn as_kernel(
    outer: &Graph,
    op: &Op,
    operands: &[Value],
    rival: Rival,
    target: &Target,
) -> Result<(Op, Vec<Input>), &'static str> {
    if op.has_effects() {
        return Err("it calls the host");
    }
    if operands.iter().any(|&operand| outer.ty(operand).bytes() == 0) {
        return Err("it carries tokens or empty arrays");
    }
    if node_count(op) > MOST_NODES {
        return Err("its body is too long");
    }
    let (whole, inputs) = isolated(outer, op, operands);
    let (offers, mut reason) = offers(&whole, rival(&whole, target), target);
    for Offer { slicing, body, .. } in offers {
        let body = form_fma::run(&split_reductions::within_block(&body, slicing.threads));
        match ferrox_fusion::emit_slices(&slicing, &body, target) {
            Ok(_) => return Ok((Op::Slices { slicing: Box::new(slicing), body: Arc::new(body) }, inputs)),
            Err(obstacle) => reason = obstacle,
        }
    }
    Err(reason)
}

/// The kernels for a lone loop that would take less than `rival` seconds, fastest first, and why there may be none.
fn offers(whole: &Graph, rival: f64, target: &Target) -> (Vec<Offer>, &'static str) {
    let classes = AxisClasses::of(whole);
    let independent = classes.independent(whole);
    let (cuts, reason): (&[&[Class]], _) = match independent.is_empty() {
        true => (&[&[]], "it has no independent slices, and one block would be slower"),
        false => (&[&independent, &[]], "a kernel for each step uses the device better"),
    };
    let mut offers = Vec::new();
    for &cut in cuts {
        let (slicing, body) = slice::one_of(whole, &classes, cut);
        if !estimate::is_promising(&body, slicing.slices(), rival, target) {
            continue;
        }
        let Some(body) = core_form(&body, target) else { continue };
        for threads in estimate::thread_counts(&body, target) {
            let seconds = estimate::in_one_kernel(&body, slicing.slices(), threads, target);
            let offer = || Offer { seconds, slicing: Slicing { threads, ..slicing.clone() }, body: body.clone() };
            offers.extend((seconds < rival).then(offer));
        }
    }
    offers.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    (offers, reason)
}

/// The time of a lone loop if it is not taken as it is, but left for [`shorten`].
fn shortened_seconds(whole: &Graph, target: &Target) -> f64 {
    let has_products = whole.any_node(&|_, node| matches!(node.op, Op::Dot(_)));
    let Some(shortened) = has_products.then(|| scans::run(whole)).flatten() else {
        return estimate::step_by_step(whole, target);
    };
    let shortened = simplify::run(&shortened);
    let loops = shortened.nodes().filter(|(_, node)| matches!(node.op, Op::Repeat { .. }));
    let savings = loops.filter_map(|(_, node)| {
        let (rest, _) = isolated(&shortened, &node.op, &node.operands);
        let step_by_step = estimate::step_by_step(&rest, target);
        Some(step_by_step - offers(&rest, step_by_step, target).0.first()?.seconds)
    });
    estimate::step_by_step(&shortened, target) - savings.sum::<f64>()
}

fn node_count(op: &Op) -> usize {
    1 + op.regions().into_iter().flat_map(|region| region.nodes()).map(|(_, node)| node_count(&node.op)).sum::<usize>()
}

/// A graph of the loop alone, and its arguments. It makes constant carries itself, unless it only updates them.
fn isolated(outer: &Graph, op: &Op, operands: &[Value]) -> (Graph, Vec<Input>) {
    const PARTS: [UnaryOp; 2] = [UnaryOp::Real, UnaryOp::Imag];
    let (mut b, mut inputs) = (Builder::new(), Vec::new());
    let body = *op.regions().last().expect("a loop has a body");
    let operand = |(position, &value): (usize, &Value)| match (outer.splat(value), outer.ty(value)) {
        (Some(scalar), ty) if !ferrox_fusion::is_updated_in_place(body, position, position) => {
            b.filled(scalar.clone(), &ty.dims)
        }
        (_, ty) if ty.element.is_complex() => {
            inputs.extend(PARTS.map(|part| (value, Some(part))));
            let [real, imaginary] = PARTS.map(|_| b.parameter(ty.with_element(ty.element.real())));
            b.binary(BinaryOp::Complex, real, imaginary)
        }
        (_, ty) => {
            inputs.push((value, None));
            b.parameter(ty.clone())
        }
    };
    let operands: Values = operands.iter().enumerate().map(operand).collect();
    let mut results = Vec::new();
    for result in b.push(op.clone(), &operands) {
        match b.element(result).is_complex() {
            true => results.extend(PARTS.map(|part| b.unary(part, result))),
            false => results.push(result),
        }
    }
    (b.finish(&results), inputs)
}

/// The graph in core ops alone, with no library to call.
fn core_form(graph: &Graph, target: &Target) -> Option<Graph> {
    let options = ferrox_decompose::Options { serial: true, libraries: Libraries::default() };
    let core = ferrox_decompose::decompose(&simplify::run(graph), &options).ok()?;
    Some(simplify::run(&select_matmul::as_reductions(&simplify::run(&sorts::by_counting(&core)), target)))
}
