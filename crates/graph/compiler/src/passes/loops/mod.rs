//! Runs a whole loop in one kernel, where that beats a kernel for each step of its body.
//!
//! A loop with a small body spends its time on launches. So the loop is cut into slices that never exchange data, if
//! it has any, and a thread or a block takes each slice from the first iteration to the last. The outermost loop that
//! gains is the one that is taken.
//!
//! ```text
//! repeat 100 (x: f32[4096,3]) { .. }      =>      slices 4096 (x: f32[1,3]) { repeat 100 (x) { .. } }
//! ```

mod axes;
pub mod estimate;
mod predicate;
mod slice;
mod sorts;

use std::sync::Arc;

use ferrox_ir::{BinaryOp, Builder, Graph, Node, Op, Slicing, UnaryOp, Value, Values, rewrite_graph};

use self::axes::{AxisClasses, Class};
use super::{form_fma, offload, scans, select_matmul, simplify, split_reductions};
use crate::Context;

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
type Rival = fn(&Graph, &Context) -> f64;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    with_kernels(graph, shortened_seconds, cx, &|node, reason| {
        cx.remark(node, format!("not one kernel, because {reason}"))
    })
}

/// `decline` is told of each loop that does not become a kernel, and why.
fn with_kernels(graph: &Graph, rival: Rival, cx: &Context, decline: &dyn Fn(&Node, &str)) -> Graph {
    rewrite_graph(graph, |b, node, operands| {
        let choice = node.op.is_loop().then(|| {
            let kernel = as_kernel(b, &node.op, operands, rival, &cx.trial())?;
            cx.allows("run a loop as one kernel", node).then_some(kernel).ok_or("that rewrite is switched off")
        });
        let Some((slicing, body, inputs)) = choice.and_then(|choice| choice.inspect_err(|why| decline(node, why)).ok())
        else {
            return b.push(node.op.with_bodies(|body| with_kernels(body, rival, cx, decline)), operands);
        };
        cx.remark(node, described(&slicing, &body));
        let kernel = Op::Slices { slicing: Box::new(slicing), body: Arc::new(body) };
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

fn described(slicing: &Slicing, body: &Graph) -> String {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let is_nested = |op: &Op| op.regions().iter().any(|region| region.any_node(&|_, node| node.op.is_loop()));
    let inner = if body.nodes().any(|(_, node)| is_nested(&node.op)) { ", its inner loops included" } else { "" };
    format!("one kernel{inner}, with {} of {}", counted(slicing.slices(), "slice"), counted(slicing.threads, "thread"))
}

/// The `scans` pass: takes out of the loops that are left what their recurrences do not need. Some then fit a kernel
/// after all.
pub fn shorten(graph: &Graph, cx: &Context) -> Graph {
    let step_by_step: Rival = |whole, cx| estimate::step_by_step(whole, cx.target);
    match scans::run(graph, cx) {
        Some(shortened) => with_kernels(&simplify::run(&shortened, cx), step_by_step, cx, &|_, _| ()),
        None => graph.clone(),
    }
}

/// The slicing, the body and the inputs of the loop as one kernel; or why it cannot be one, or should not.
fn as_kernel(
    outer: &Graph,
    op: &Op,
    operands: &[Value],
    rival: Rival,
    cx: &Context,
) -> Result<(Slicing, Graph, Vec<Input>), &'static str> {
    if op.has_effects() {
        return Err("it calls the host");
    }
    if op.regions().iter().any(|region| offload::places_arrays(region)) {
        return Err("it moves arrays between the device and the host");
    }
    if operands.iter().any(|&operand| outer.ty(operand).bytes() == 0) {
        return Err("it carries tokens or empty arrays");
    }
    if node_count(op) > MOST_NODES {
        return Err("its body is too long");
    }
    let (whole, inputs) = isolated(outer, op, operands);
    let (offers, mut reason) = offers(&whole, rival(&whole, cx), cx);
    for Offer { slicing, body, .. } in offers {
        let body = form_fma::run(&split_reductions::within_block(&body, slicing.threads, cx), cx);
        match ferrox_fusion::emit_slices(&slicing, &body, cx.target) {
            Ok(_) => return Ok((slicing, body, inputs)),
            Err(obstacle) => reason = obstacle,
        }
    }
    Err(reason)
}

/// The kernels for a lone loop that would take less than `rival` seconds, fastest first, and why there may be none.
fn offers(whole: &Graph, rival: f64, cx: &Context) -> (Vec<Offer>, &'static str) {
    let (classes, target) = (AxisClasses::of(whole), cx.target);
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
        let Some(body) = core_form(&body, cx) else { continue };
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
fn shortened_seconds(whole: &Graph, cx: &Context) -> f64 {
    let target = cx.target;
    let has_matmuls = whole.any_node(&|_, node| matches!(node.op, Op::Dot(_)));
    let Some(shortened) = has_matmuls.then(|| scans::run(whole, cx)).flatten() else {
        return estimate::step_by_step(whole, target);
    };
    let shortened = simplify::run(&shortened, cx);
    let loops = shortened.nodes().filter(|(_, node)| matches!(node.op, Op::Repeat { .. }));
    let savings = loops.filter_map(|(_, node)| {
        let (rest, _) = isolated(&shortened, &node.op, &node.operands);
        let step_by_step = estimate::step_by_step(&rest, target);
        Some(step_by_step - offers(&rest, step_by_step, cx).0.first()?.seconds)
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
fn core_form(graph: &Graph, cx: &Context) -> Option<Graph> {
    let options = ferrox_decompose::Options { few_threads: true, ..Default::default() };
    let core = ferrox_decompose::decompose(&simplify::run(graph, cx), &options).ok()?;
    let core = simplify::run(&sorts::by_counting(&core), cx);
    Some(simplify::run(&select_matmul::as_reductions(&core, cx.target), cx))
}
