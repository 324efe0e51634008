//! Makes one kernel of one loop, if that is faster than its rival.

use std::sync::Arc;

use ferrox_ir::{Builder, Graph, Op, Slicing, Value, Values};

use super::axes::{AxisClasses, Class};
use super::guards::speculate;
use super::isolate::{Interface, isolated};
use super::{estimate, scatters, slice, sorts};
use crate::Context;
use crate::passes::{form_fma, offload, select_matmul, simplify, split_reductions};

/// No body longer than this fits the length of a kernel, so it is not worth looking at.
const MOST_NODES: usize = 8000;

/// How many times longer a kernel is taken to run if its values overflow the usual share of shared memory.
const CRAMPED: f64 = 2.0;

/// The time of a lone loop if it does not become a kernel.
pub type Rival = fn(&Graph, &Context) -> f64;

/// One way to run a loop as a kernel.
pub struct Offer {
    pub seconds: f64,
    slicing: Slicing,
    body: Graph,
}

/// A loop that has become a kernel.
pub struct Kernel {
    pub slicing: Slicing,
    body: Graph,
    interface: Interface,
}

impl Kernel {
    /// The loop as one kernel; or why it cannot be one, or should not. `is_used` says which of its results are read. If
    /// it calls the host, it must do so only in guards.
    pub fn of(
        outer: &Graph,
        op: &Op,
        operands: &[Value],
        is_used: &[bool],
        rival: impl Fn(&Graph, &Context) -> f64,
        cx: &Context,
    ) -> Result<Self, &'static str> {
        if op.regions().iter().any(|region| offload::places_arrays(region)) {
            return Err("it moves arrays between the device and the host");
        }
        if operands.iter().any(|&operand| outer.ty(operand).bytes() == 0) {
            return Err("it carries tokens or empty arrays");
        }
        if node_count(op) > MOST_NODES {
            return Err("its body is too long");
        }
        let (mut whole, interface) = isolated(outer, op, operands, is_used);
        let mut rival = rival(&whole, cx);
        if op.has_effects() {
            rival = speculate::time_allowed(rival, outer, op, operands, cx.target);
            whole = simplify::run(&speculate::with_stubs(&whole), cx);
        }
        let (offers, mut reason) = offers(&whole, rival, cx);
        let mut best = None;
        for Offer { slicing, body, seconds } in offers {
            if seconds >= rival {
                break;
            }
            let body = form_fma::run(&split_reductions::within_block(&body, slicing.threads, cx), cx);
            match ferrox_fusion::try_slices(&slicing, &body, cx.target) {
                Ok(false) => (rival, best) = (seconds, Some((slicing, body))),
                Ok(true) if seconds * CRAMPED < rival => (rival, best) = (seconds * CRAMPED, Some((slicing, body))),
                Ok(true) => reason = "its values do not fit in shared memory",
                Err(obstacle) => reason = obstacle,
            }
        }
        best.map(|(slicing, body)| Self { slicing, body, interface }).ok_or(reason)
    }

    /// Takes the loop's operands, and gives its results. If the loop has guards, one more result says for each slice
    /// whether it would have called the host.
    pub fn push(self, b: &mut Builder, operands: &[Value]) -> Values {
        let op = Op::Slices { slicing: Box::new(self.slicing), body: Arc::new(self.body) };
        self.interface.call(b, op, operands)
    }

    pub fn described(&self) -> String {
        let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let is_nested = |op: &Op| op.regions().iter().any(|region| region.any_node(&|_, node| node.op.is_loop()));
        let inner =
            if self.body.nodes().any(|(_, node)| is_nested(&node.op)) { ", its inner loops included" } else { "" };
        let (slices, threads) = (counted(self.slicing.slices(), "slice"), counted(self.slicing.threads, "thread"));
        format!("one kernel{inner}, with {slices} of {threads}")
    }
}

/// The kernels for a lone loop that would take less than `rival` seconds, fastest first, and why there may be none.
pub fn offers(whole: &Graph, rival: f64, cx: &Context) -> (Vec<Offer>, &'static str) {
    let (classes, target) = (AxisClasses::of(whole, cx), cx.target);
    let independent = classes.independent(whole);
    let (cuts, reason): (&[&[Class]], _) = match independent.is_empty() {
        true => (&[&[]], "it has no independent slices, and one block would be slower"),
        false => (&[&independent, &[]], "a kernel for each step uses the device better"),
    };
    let idle_rival = estimate::with_cheapest_branches(whole, target).map(|idle| estimate::step_by_step(&idle, target));
    let mut offers = Vec::new();
    for &cut in cuts {
        let (mut slicing, mut body) = slice::one_of(whole, &classes, cut);
        if body.has_effects() {
            body = speculate::watched_slice(&body, &mut slicing);
        }
        if !estimate::is_promising(&body, slicing.slices(), rival, target) {
            continue;
        }
        let Some(body) = core_form(&body, cx) else { continue };
        let idle = estimate::with_cheapest_branches(&body, target).zip(idle_rival);
        for threads in estimate::thread_counts(&body, target) {
            let seconds_of = |body: &Graph| estimate::in_one_kernel(body, slicing.slices(), threads, target);
            // Every slice tests a condition that a kernel for each step tests once. Nothing says which branch is the
            // usual one, so the kernel must gain more on the dearest than it may lose on the cheapest.
            let loss = idle.as_ref().map_or(1.0, |(body, rival)| (seconds_of(body) / rival).max(1.0));
            let body = scatters::by_comparing(&body, threads);
            let seconds = seconds_of(&body);
            let offer = || Offer { seconds, slicing: Slicing { threads, ..slicing.clone() }, body };
            offers.extend((seconds * loss < rival).then(offer));
        }
    }
    offers.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    (offers, reason)
}

fn node_count(op: &Op) -> usize {
    1 + op.regions().into_iter().flat_map(|region| region.nodes()).map(|(_, node)| node_count(&node.op)).sum::<usize>()
}

/// The graph in core ops alone, with no library to call.
fn core_form(graph: &Graph, cx: &Context) -> Option<Graph> {
    let options = ferrox_decompose::Options { few_threads: true, ..Default::default() };
    let core = ferrox_decompose::decompose(&simplify::run(graph, cx), &options).ok()?;
    let core = simplify::run(&sorts::by_counting(&core), cx);
    Some(simplify::run(&select_matmul::as_reductions(&core, cx.target), cx))
}
