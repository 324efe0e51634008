//! Runs a whole loop in one kernel, where that beats a kernel for each step of its body.
//!
//! A loop with a small body spends its time on launches. So the loop is cut into slices that never exchange data, if
//! it has any, and a thread or a block takes each slice from the first iteration to the last. The outermost loop that
//! gains is the one that is taken.
//!
//! ```text
//! repeat 100 (x: f32[4096,3]) { .. }      =>      slices 4096 (x: f32[1,3]) { repeat 100 (x) { .. } }
//! ```
//!
//! | Module | Its job |
//! | --- | --- |
//! | `kernel`, `estimate` | Make the kernel of one loop, and predict whether it gains |
//! | `isolate`, `axes`, `slice` | Take the loop out of its graph, find its slices, and give the graph of one |
//! | `sorts`, `scatters` | Write those ops as reductions, which the threads of a slice can share |
//! | `predicate`, `carried_test`, `start_flag` | Show that the slices of a vmapped `while` can stop by themselves |
//! | `assume`, `idle_updates` | Simplify a body for a slice that is done, which is how they show it |
//! | `factorisations` | The pass that does the same for the steps of small linear algebra |
//! | `guards` | Sets aside the branches that call the host |

mod assume;
mod axes;
mod carried_test;
pub mod estimate;
pub mod factorisations;
mod guards;
mod idle_updates;
mod isolate;
mod kernel;
mod predicate;
mod scatters;
mod slice;
mod sorts;
mod start_flag;

use ferrox_ir::{Builder, Graph, Node, Op, Value, Values, rewrite_graph};

use self::guards::ahead::Split;
use self::guards::speculate;
use self::isolate::isolated;
use self::kernel::{Kernel, Rival, offers};
use super::{scans, simplify};
use crate::Context;

/// One walk over the loops of a graph.
#[derive(Clone, Copy)]
struct Walk<'a> {
    cx: &'a Context<'a>,
    rival: Rival,
    /// False for the copy of a loop that runs once a guard has called the host, so that no loop is copied again.
    lifts_guards: bool,
    /// False inside a loop that first runs without any of its guards, those of its inner loops included.
    speculates: bool,
    /// Whether to remark on each loop that does not become a kernel.
    explains: bool,
}

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    Walk { cx, rival: shortened_seconds, lifts_guards: true, speculates: true, explains: true }
        .over(&carried_test::run(graph, cx))
}

/// The `scans` pass: takes out of the loops that are left what their recurrences do not need. Some then fit a kernel
/// after all.
pub fn shorten(graph: &Graph, cx: &Context) -> Graph {
    let rival: Rival = |whole, cx| estimate::step_by_step(whole, cx.target);
    match scans::run(graph, cx) {
        Some(shortened) => Walk { cx, rival, lifts_guards: false, speculates: false, explains: false }
            .over(&simplify::run(&shortened, cx)),
        None => graph.clone(),
    }
}

impl Walk<'_> {
    fn over(self, graph: &Graph) -> Graph {
        let uses = graph.use_counts();
        rewrite_graph(graph, |b, node, operands| match node.op.is_loop() {
            true => {
                self.push_loop(b, node, operands, &node.results().map(|result| uses[result] > 0).collect::<Vec<_>>())
            }
            false => b.push(self.step_by_step(&node.op), operands),
        })
    }

    /// The op as it is, with kernels for the loops inside it.
    fn step_by_step(self, op: &Op) -> Op {
        op.with_bodies(|body| self.over(body))
    }

    fn push_loop(self, b: &mut Builder, node: &Node, operands: &[Value], is_used: &[bool]) -> Values {
        let cx = self.cx;
        let split = (self.lifts_guards && node.op.has_effects()).then(|| Split::of(&node.op, cx)).flatten();
        let as_kernel = match node.op.has_effects() && split.as_ref().is_none_or(Split::is_periodic) {
            true => Err("it calls the host"),
            false => self.push_as_kernel(b, node, operands, is_used),
        };
        as_kernel.unwrap_or_else(|reason| {
            if let Some(split) = split.as_ref().filter(|split| split.is_worthwhile(cx.target))
                && cx.allows("test a loop's guards ahead", node)
            {
                cx.remark(node, "an inner loop runs the iterations that do not call the host");
                return split.push(b, operands, |body| self.leaving_guards().over(&simplify::run(body, cx)));
            }
            if self.explains {
                cx.remark(node, format!("not one kernel, because {reason}"));
            }
            let may_speculate = self.speculates
                && split.is_some_and(|split| !split.is_periodic())
                && speculate::suits_graph(b, &node.op, operands, cx.target);
            let op = Self { speculates: self.speculates && !may_speculate, ..self }.step_by_step(&node.op);
            if may_speculate
                && guards::are_costly(op.regions().last().expect("a loop has a body"), 0.0, cx.target)
                && cx.allows("run a loop without its guards first", node)
            {
                cx.remark(node, "it runs without its guards, and again with them if it should have called the host");
                return speculate::in_graph(b, op, operands);
            }
            b.push(op, operands)
        })
    }

    /// The loop's results from one kernel, which may follow its first few iterations; or why there is none.
    fn push_as_kernel(
        self,
        b: &mut Builder,
        node: &Node,
        operands: &[Value],
        is_used: &[bool],
    ) -> Result<Values, &'static str> {
        let (cx, trial) = (self.cx, self.cx.trial());
        let proviso = if node.op.has_effects() { ", unless it calls the host" } else { "" };
        if let Some([start, rest]) = start_flag::split(&node.op, cx) {
            let state = |results: Values| results.iter().chain(&operands[results.len()..]).copied().collect::<Values>();
            // The first loop is not worth optimising until the split is chosen, and without guards it is dropped if not.
            let stand_in = state(b.push(guards::without(&start), operands));
            if let Ok(kernel) = Kernel::of(b, &rest, &stand_in, is_used, self.rival, &trial)
                && kernel.slicing.slices() > 1
                && cx.allows("run the rest of a loop as one kernel", node)
            {
                cx.remark(node, format!("once every slice has started, {}{proviso}", kernel.described()));
                let started = state(b.push(self.leaving_guards().step_by_step(&start), operands));
                return Ok(self.push_kernel(b, kernel, &rest, &started));
            }
        }
        let kernel = Kernel::of(b, &node.op, operands, is_used, self.rival, &trial)?;
        if !cx.allows("run a loop as one kernel", node) {
            return Err("that rewrite is switched off");
        }
        cx.remark(node, format!("{}{proviso}", kernel.described()));
        Ok(self.push_kernel(b, kernel, &node.op, operands))
    }

    fn push_kernel(self, b: &mut Builder, kernel: Kernel, as_written: &Op, operands: &[Value]) -> Values {
        let results = kernel.push(b, operands);
        if !as_written.has_effects() {
            return results;
        }
        let fallback = Self { explains: false, ..self.leaving_guards() }.step_by_step(as_written);
        speculate::unless_called(b, &results, fallback, operands)
    }

    fn leaving_guards(self) -> Self {
        Self { lifts_guards: false, ..self }
    }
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
        let (rest, _) = isolated(&shortened, &node.op, &node.operands, &vec![true; node.results().len()]);
        let step_by_step = estimate::step_by_step(&rest, target);
        Some(step_by_step - offers(&rest, step_by_step, cx).0.first()?.seconds)
    });
    estimate::step_by_step(&shortened, target) - savings.sum::<f64>()
}
