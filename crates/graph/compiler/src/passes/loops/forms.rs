//! Says which form each loop takes, and why it is not a faster one.

use std::fmt::Write;

use ferrox_device_model::Target;
use ferrox_ir::{Graph, Node, Op};

use super::{as_kernel, isolated, shorten, shortened_seconds};
use crate::passes::convolutions;

/// A line for each loop of a simplified graph that is not inside a kernel, with inner loops indented.
pub fn describe(graph: &Graph, target: &Target, depth: usize, text: &mut String) {
    for (_, node) in graph.nodes().filter(|(_, node)| node.op.is_control_flow()) {
        let is_loop = node.op.is_loop();
        if is_loop {
            let place = node.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
            let form = one_kernel(graph, node, target).map_err(|reason| slower_form(graph, node, target, reason));
            _ = writeln!(text, "{}loop{place}: {}", "  ".repeat(depth), form.as_ref().unwrap_or_else(|form| form));
            if form.is_ok() {
                continue;
            }
        }
        node.op.regions().into_iter().for_each(|region| describe(region, target, depth + usize::from(is_loop), text));
    }
}

fn one_kernel(graph: &Graph, node: &Node, target: &Target) -> Result<String, &'static str> {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let described = |op: &Op| match op {
        Op::Slices { slicing, .. } => Some(format!(
            "one kernel, with {} of {}",
            counted(slicing.slices(), "slice"),
            counted(slicing.threads, "thread")
        )),
        _ => None,
    };
    match as_kernel(graph, &node.op, &node.operands, shortened_seconds, target) {
        Ok((kernel, _)) => Ok(described(&kernel).expect("it is a loop's kernel")),
        Err(reason) => {
            let shortened = shorten(&isolated(graph, &node.op, &node.operands).0, target);
            shortened.nodes().find_map(|(_, node)| described(&node.op)).ok_or(reason)
        }
    }
}

fn slower_form(graph: &Graph, node: &Node, target: &Target, reason: &str) -> String {
    match host_routine(graph, node, target) {
        _ if !target.is_gpu() => format!("a kernel for each step, because {reason}"),
        _ if node.op.has_effects() => format!("driven from the host, because {reason}"),
        Some(name) => format!("driven from the host, which {name} needs; not one kernel, because {reason}"),
        None => format!("a graph; not one kernel, because {reason}"),
    }
}

/// A library routine in the loop that a graph cannot hold.
fn host_routine(graph: &Graph, node: &Node, target: &Target) -> Option<&'static str> {
    fn find(graph: &Graph) -> Option<&'static str> {
        graph.nodes().find_map(|(_, node)| match &node.op {
            Op::Call(callee) => (!callee.can_be_captured()).then(|| callee.name()),
            op => op.regions().into_iter().find_map(|region| find(region)),
        })
    }
    let options = ferrox_decompose::Options { serial: false, libraries: target.libraries };
    let whole = convolutions::run(&isolated(graph, &node.op, &node.operands).0, target);
    find(&ferrox_decompose::decompose(&whole, &options).ok()?)
}
