//! Gives each matrix of a small factorisation or triangular solve to a thread or a block, which takes all its steps.
//!
//! The other ways are a kernel for each column, or a library call, which fuses with nothing and ends a CUDA graph. The
//! kernel also takes in the solves that use the factors, and the light ops before, between and after them.
//!
//! ```text
//! l = cholesky (a + transpose a): f32[4096,27,27]      =>      x = slices 4096 (a, y) { all of these ops }
//! x = triangular-solve l, y
//! ```

use std::collections::BTreeSet;

use cranelift_entity::SecondaryMap;
use ferrox_fusion::{Group, MOST_LINE_WORDS};
use ferrox_ir::{Builder, Callee, Graph, Linalg, Method, Node, NodeId, Op, Solver, Value, Values};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::estimate;
use super::isolate::isolated;
use super::kernel::Kernel;
use crate::Context;
use crate::passes::{decompose, simplify};

/// A thread's registers could not hold a row of a larger matrix.
const MOST_ELEMENTS: usize = MOST_LINE_WORDS * MOST_LINE_WORDS;
/// The most ops in a kernel, before its factorisations are expanded. More would be better spread over the whole device.
const MOST_OPS: usize = 96;
/// How many times its estimate a kernel is taken to need, where it competes with a library. That is what a Kalman filter
/// in one block needs on an H100.
const OPTIMISM: f64 = 1.4;
/// A call of NVIDIA's solvers has several launches, and the CUDA graph ends before it. This is an estimate.
const CALL_SECONDS: f64 = 20e-6;
/// Their time for each of the n³ steps of a small matrix. XLA takes 107 µs for 4,096 Cholesky factors of 27×27 on an
/// H100, and 125 µs for as many solves with 27 columns.
const STEP_SECONDS: f64 = 1e-12;

/// The nodes of one kernel.
type Members = BTreeSet<NodeId>;

pub fn run(graph: &Graph, cx: &Context) -> Graph {
    if !graph.any_node(&is_small) {
        return graph.clone();
    }
    let allowed = graph.nodes().filter(|(_, node)| is_small(graph, node));
    let mut allowed: FxHashMap<NodeId, f64> = allowed.map(|(id, node)| (id, time_allowed(graph, node, cx))).collect();
    allowed.retain(|_, seconds| *seconds > 0.0);
    let (uses, mut taken, mut kernels) = (graph.use_counts(), Members::new(), FxHashMap::default());
    for &first in allowed.keys().sorted() {
        if taken.contains(&first) {
            continue;
        }
        let with_neighbours = with_readers(graph, first, &uses, |id| allowed.contains_key(&id), &taken);
        let candidates = [with_sources(graph, with_neighbours, &uses, &taken), [first].into()].into_iter().dedup();
        let kernel_of = |members: Members| {
            let seconds: f64 = members.iter().filter_map(|id| allowed.get(id)).sum();
            let (ops, inputs, outputs) = fusion(graph, &members, &uses);
            let kernel = Kernel::of(graph, &ops, &inputs, &vec![true; outputs.len()], |_, _| seconds, &cx.trial());
            Some((members, (kernel.ok()?, inputs, outputs, first)))
        };
        if let Some((members, kernel)) = candidates.filter_map(kernel_of).next()
            && cx.allows("factorise in one kernel", graph.node(first))
        {
            kernels.insert(*members.last().expect("it has its first"), kernel);
            taken.extend(members.into_iter().filter(|&id| !is_free(graph.node(id)) || id > first));
        }
    }

    // A kernel stands where its last op did. The ops that it replaces are copied too, and dropped as dead.
    let (mut b, parameters) = Builder::with_parameters(graph.types(graph.parameters()));
    let mut built: FxHashMap<Value, Value> = graph.parameters().iter().copied().zip(parameters).collect();
    let translate =
        |built: &FxHashMap<_, _>, values: &[Value]| values.iter().map(|value| built[value]).collect::<Values>();
    for (id, node) in graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Parameter(..))) {
        b.locate(node.location.clone());
        let results = b.push(node.op.with_bodies(|body| run(body, cx)), &translate(&built, &node.operands));
        built.extend(node.results().zip(results));
        if let Some((kernel, inputs, outputs, first)) = kernels.remove(&id) {
            b.locate(graph.node(first).location.clone());
            let results = kernel.push(&mut b, &translate(&built, &inputs));
            built.extend(outputs.into_iter().zip(results));
        }
    }
    b.finish(&translate(&built, graph.results()))
}

fn is_small(graph: &Graph, node: &Node) -> bool {
    let has_steps = match node.op {
        Op::Linalg(Linalg::Eig { .. } | Linalg::Schur | Linalg::TridiagonalSolve | Linalg::Permutation { .. }) => false,
        Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) => true,
        _ => false,
    };
    has_steps && graph.ty(node.operands[0]).dims.iter().rev().take(2).product::<usize>() <= MOST_ELEMENTS
}

/// Whether any number of kernels may compute the node for themselves.
fn is_free(node: &Node) -> bool {
    match &node.op {
        Op::Constant(literal) => literal.ty().rank() == 0,
        op => matches!(op, Op::Iota { .. } | Op::Broadcast { .. } | Op::Transpose(_)),
    }
}

/// `first`, the later factorisations that depend on it, and the light ops on the way to those and just after them. Every
/// other reader of their results comes after the last of them.
fn with_readers(
    graph: &Graph,
    first: NodeId,
    uses: &SecondaryMap<Value, u32>,
    has_steps: impl Fn(NodeId) -> bool,
    taken: &Members,
) -> Members {
    let largest = graph.node(first).operands.iter().map(|&operand| graph.ty(operand).count()).max().unwrap_or(0);
    let (mut members, mut last, mut is_trailing) = (Members::from([first]), first, true);
    for (id, node) in graph.nodes().skip_while(|&(id, _)| id <= first) {
        let read = node.operands.iter().filter(|&&operand| members.contains(&graph.producer_id(operand))).collect_vec();
        if read.is_empty() {
            continue;
        }
        let is_local = node.op.is_elementwise() || node.op.is_view() || matches!(node.op, Op::Pad(_));
        let moves_data = matches!(
            node.op,
            Op::Concatenate(_) | Op::Gather { .. } | Op::Reduce { .. } | Op::Linalg(Linalg::Permutation { .. })
        );
        let is_light = (is_local || moves_data) && graph.ty(node.result()).count() <= largest;
        if !is_light && !has_steps(id) || taken.contains(&id) || members.len() == MOST_OPS {
            break;
        }
        // An op that is the only reader of a result saves a pass over memory.
        is_trailing = has_steps(id) || is_trailing && is_local && read.iter().all(|&&operand| uses[operand] == 1);
        if is_trailing {
            last = id;
        }
        members.insert(id);
    }
    members.retain(|&id| id <= last);
    members
}

/// Adds the elementwise ops and views that only the `members` read.
fn with_sources(graph: &Graph, mut members: Members, uses: &SecondaryMap<Value, u32>, taken: &Members) -> Members {
    let (mut own_uses, last) = (SecondaryMap::<Value, u32>::new(), members.last().copied());
    for (id, node) in graph.nodes().rev().skip_while(|&(id, _)| Some(id) > last) {
        let is_local = node.op.is_elementwise() || matches!(node.op, Op::Slice(_));
        let is_source = node.results().len() == 1
            && own_uses[node.result()] > 0
            && (is_free(node)
                || is_local && own_uses[node.result()] == uses[node.result()] && members.len() < MOST_OPS);
        if members.contains(&id) || is_source && !taken.contains(&id) {
            members.insert(id);
            node.operands.iter().for_each(|&operand| own_uses[operand] += 1);
        }
    }
    members
}

/// The `members` as one op, with the values that it reads and those that it replaces.
fn fusion(graph: &Graph, members: &Members, uses: &SecondaryMap<Value, u32>) -> (Op, Vec<Value>, Vec<Value>) {
    let nodes = || members.iter().map(|&id| graph.node(id));
    let own_uses = nodes().flat_map(|node| &node.operands).counts();
    let mut depends = Members::new();
    for (&id, node) in members.iter().zip(nodes()) {
        if is_small(graph, node) || node.operands.iter().any(|&operand| depends.contains(&graph.producer_id(operand))) {
            depends.insert(id);
        }
    }
    let is_read_outside = |value: &Value| uses[*value] as usize > own_uses.get(value).copied().unwrap_or(0);
    let outputs = depends.iter().flat_map(|&id| graph.node(id).results()).filter(is_read_outside).collect_vec();
    let is_input = |value| !members.contains(&graph.producer_id(value));
    let (body, inputs) = Group { graph, outputs: &outputs, is_input: &is_input }.extract();
    (Op::Fusion(body.into()), inputs, outputs)
}

/// The time that a kernel must beat for a lone factorisation, which `decompose` would otherwise expand.
fn time_allowed(graph: &Graph, node: &Node, cx: &Context) -> f64 {
    let (whole, _) = isolated(graph, &node.op, &node.operands, &vec![true; node.results().len()]);
    let Ok(expanded) = decompose::run(&whole, &cx.trial()) else { return 0.0 };
    match solver_of(&expanded) {
        Some(solver) if cx.target.has_nvidia_libraries() => library_seconds(solver) / OPTIMISM,
        // A CPU's library also takes a matrix at a time, and does less arithmetic than these steps.
        Some(_) => 0.0,
        None if expanded.any_node(&|_, node| node.op.is_loop()) => {
            estimate::step_by_step(&simplify::run(&expanded, &cx.trial()), cx.target)
        }
        // Steps that are all unrolled fuse with their neighbours.
        None => 0.0,
    }
}

fn solver_of(graph: &Graph) -> Option<&Solver> {
    graph.nodes().find_map(|(_, node)| match node.op.callee() {
        Some(Callee::Solver(solver)) => Some(solver),
        _ => node.op.regions().into_iter().find_map(|region| solver_of(region)),
    })
}

fn library_seconds(solver @ &Solver { method, batch, rows, columns, .. }: &Solver) -> f64 {
    // The least time for a column, however small the work, from calls on matrices of 128×128 on an H100.
    let column_seconds = match method {
        Method::Cholesky => 0.8e-6,
        Method::TriangularSolve(_) => 0.4e-6,
        Method::Eigh => 8e-6,
        Method::Svd(_) => 20e-6,
        _ => 2.3e-6,
    };
    let (size, calls) = (rows.max(columns), if solver.is_batched_on_gpu() { 1 } else { batch });
    let steps = (batch * size * rows * columns) as f64;
    calls as f64 * (CALL_SECONDS + rows.min(columns) as f64 * column_seconds) + steps * STEP_SECONDS
}
