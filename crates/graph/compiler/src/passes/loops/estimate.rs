//! Rough times of a loop in its two forms. They need only tell apart cases that usually differ tenfold.

use std::iter::successors;

use ferrox_device_model::Target;
use ferrox_fusion::{IN_REGISTERS, REPLICATED, UNROLLED, cpu, in_place_targets, launch_seconds};
use ferrox_ir::{Graph, Node, Op, Value};
use itertools::Itertools;

/// Iterations that a loop with no known count is taken to run.
const UNKNOWN_COUNT: f64 = 16.0;
/// Testing a condition between the nodes of a CUDA graph costs this many launches.
const LAUNCHES_FOR_A_TEST: f64 = 3.0;
/// Instructions that one processor of a GPU executes in a cycle, over all its threads.
const GPU_WIDTH: f64 = 100.0;
/// How many times cheaper a multiply-add is in a library's product.
const LIBRARY_ADVANTAGE: f64 = 8.0;
const CYCLES_PER_DEPENDENT_INSTRUCTION: f64 = 3.5;
const CYCLES_PER_BARRIER: f64 = 80.0;
/// Arrays larger than a processor's own cache reach it at this rate.
const CACHE_BYTES: usize = 128 << 10;
const UNCACHED_BYTES_PER_CYCLE: f64 = 24.0;

/// The sum of `cost` over every node that runs, as often as it runs.
fn total(graph: &Graph, cost: &impl Fn(&Graph, &Node) -> f64) -> f64 {
    let of = |node: &Node| {
        let inner = node.op.regions().into_iter().map(|region| total(region, cost));
        match node.op {
            Op::Repeat { count, .. } => count as f64 * inner.sum::<f64>(),
            Op::While { .. } => UNKNOWN_COUNT * (cost(graph, node) + inner.sum::<f64>()),
            Op::Case(_) => cost(graph, node) + inner.fold(0.0, f64::max),
            _ => cost(graph, node),
        }
    };
    graph.nodes().map(|(_, node)| of(node)).sum()
}

/// How many elements the node computes, and the instructions for each.
fn work(graph: &Graph, node: &Node, target: &Target) -> (usize, f64) {
    let count = |value| graph.ty(value).count();
    match &node.op {
        Op::Parameter(..) | Op::Constant(_) | Op::Barrier => (0, 0.0),
        Op::Broadcast { .. } if count(node.operands[0]) > REPLICATED => (count(node.result()), 1.0),
        op if op.is_view() || op.is_control_flow() => (0, 0.0),
        Op::Reduce { .. } | Op::Sort { .. } => (count(node.operands[0]), 1.0),
        Op::Dot(dot) => (
            count(node.result()) * graph.ty(node.operands[0]).sizes_of(&dot.lhs_contracting).iter().product::<usize>(),
            1.0 / LIBRARY_ADVANTAGE,
        ),
        op if let Some(gemm) = op.gemm() => (count(node.operands[0]) * gemm.n, 1.0 / LIBRARY_ADVANTAGE),
        Op::Scatter { .. } | Op::Update(_) => (count(node.operands[node.operands.len() - 1]), 6.0),
        _ if !in_place_targets(graph, node).is_empty() => (count(node.operands[1]), 2.0),
        op => (count(node.result()), target.op_cost(op, graph.ty(node.result()).element)),
    }
}

fn instructions(graph: &Graph, target: &Target) -> f64 {
    total(graph, &|graph, node| {
        let (count, each) = work(graph, node, target);
        count as f64 * each
    })
}

fn instructions_per_second(target: &Target) -> f64 {
    target.processors as f64 * target.clock_hz * if target.is_gpu() { GPU_WIDTH } else { cpu::LANES as f64 }
}

pub fn step_by_step(graph: &Graph, target: &Target) -> f64 {
    let launches = total(graph, &|graph, node| match &node.op {
        Op::While { .. } | Op::Case(_) => LAUNCHES_FOR_A_TEST + 1.0,
        // Every body has a first parameter, and at least one kernel.
        Op::Parameter(0, _) | Op::Dot(_) | Op::Scatter { .. } | Op::Sort { .. } | Op::Convolution(_) => 1.0,
        op if op.gemm().is_some() || matches!(op, Op::TopK(_)) => 1.0,
        Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) | Op::Fft { .. } => 4.0,
        Op::Reduce { .. } if graph.ty(node.operands[0]).count() > UNROLLED * graph.ty(node.result()).count() => 0.5,
        _ => 0.0,
    });
    let work = match target.is_gpu() {
        true => instructions(graph, target) / instructions_per_second(target),
        false => total(graph, &|graph, node| seconds_on_cores(graph, node, target)),
    };
    // Between kernels the values go through memory, which about doubles the work.
    launches * launch_seconds(target) + 2.0 * work
}

/// For a node in a kernel of its own, which takes only as many cores as it has blocks for.
fn seconds_on_cores(graph: &Graph, node: &Node, target: &Target) -> f64 {
    let cycles = vector_cycles(graph, node, target);
    cycles / (target.clock_hz * (cycles / cpu::BLOCK_CYCLES).clamp(1.0, target.processors as f64))
}

/// For a node whose elements lie in the lanes of vectors.
fn vector_cycles(graph: &Graph, node: &Node, target: &Target) -> f64 {
    let (count, each) = work(graph, node, target);
    let has_whole_vectors = |value: &Value| graph.ty(*value).dims.last().is_none_or(|&size| size >= cpu::LANES);
    let gathers = !node.op.is_elementwise() && !node.results().all(|result| has_whole_vectors(&result));
    count.div_ceil(cpu::LANES) as f64 * each * if gathers { cpu::GATHER_CYCLES } else { 1.0 }
}

/// How many iterations of a loop of unknown length to run between tests: more spare tests, and are wasted at the end.
pub fn iterations_for_a_test(body: &Graph, target: &Target) -> u64 {
    let bytes: f64 = body.parameters().iter().chain(body.results()).map(|&value| body.ty(value).bytes() as f64).sum();
    let iteration = step_by_step(body, target) + bytes / target.bandwidth;
    let test = if target.is_gpu() { LAUNCHES_FOR_A_TEST * launch_seconds(target) } else { 0.0 };
    let seconds = |&count: &u64| (UNKNOWN_COUNT + (count - 1) as f64 / 2.0) * (iteration + test / count as f64);
    [1, 2, 4, 8].into_iter().min_by(|a, b| seconds(a).total_cmp(&seconds(b))).expect("there are counts")
}

/// Whether a slice's work is small enough for its graph to be worth decomposing.
pub fn is_promising(slice: &Graph, slices: usize, step_by_step: f64, target: &Target) -> bool {
    instructions(slice, target) / instructions_per_second(target) * slices.max(target.processors) as f64 <= step_by_step
}

/// The numbers of threads that a slice could have.
pub fn thread_counts(slice: &Graph, target: &Target) -> Vec<usize> {
    let has_more_than = |limit: usize| slice.any_node(&|graph, node| work(graph, node, target).0 > limit);
    let blocks: &[_] = match target.is_gpu() {
        true => &[(REPLICATED, 32), (32, 64), (128, 128), (512, 256), (4096, 512)],
        false => &[(REPLICATED, cpu::LANES)],
    };
    blocks.iter().filter(|&&(limit, _)| has_more_than(limit)).map(|&(_, threads)| threads).chain([1]).collect()
}

/// How much of its parameters a region reads, apart from windows that it looks up.
fn streamed_bytes(graph: &Graph) -> usize {
    let readers = graph.nodes().map(|(_, node)| node).filter(|node| {
        node.op.is_elementwise() || matches!(node.op, Op::Reduce { .. } | Op::Pad(_) | Op::Concatenate(_))
    });
    let read = readers.flat_map(|node| &node.operands).filter_map(|&operand| {
        let is_view = |value: &Value| graph.producer(*value).op.is_view();
        let views = successors(Some(operand), |value| is_view(value).then(|| graph.producer(*value).operands[0]));
        let narrowest = views.clone().min_by_key(|&value| graph.ty(value).bytes());
        narrowest.filter(|_| views.last().is_some_and(|source| matches!(graph.producer(source).op, Op::Parameter(..))))
    });
    read.unique().map(|value| graph.ty(value).bytes()).sum()
}

pub fn in_one_kernel(slice: &Graph, slices: usize, threads: usize, target: &Target) -> f64 {
    let each_thread = total(slice, &|graph, node| {
        let (count, each) = work(graph, node, target);
        // What a core cannot hold in registers is taken in loops, where each instruction waits for the last.
        let has_long_axis = |value: &Value| graph.ty(*value).dims.iter().any(|&size| size > 2 * UNROLLED);
        let is_looped = !target.is_gpu() && count > IN_REGISTERS && node.operands.iter().any(has_long_axis);
        let each = if is_looped { each * CYCLES_PER_DEPENDENT_INSTRUCTION } else { each };
        each * if count <= REPLICATED { count } else { count.div_ceil(threads) } as f64
    });
    if !target.is_gpu() {
        let slots = if threads == 1 { cpu::slices_in_block(slices) } else { 1 };
        let block = match (threads, slots) {
            (1, 1) => each_thread * cpu::SCALAR_CYCLES,
            (1, _) => each_thread * (slots / cpu::LANES) as f64,
            // Each value goes through memory, as it does between kernels.
            _ => 2.0 * total(slice, &|graph, node| vector_cycles(graph, node, target)),
        };
        return block * slices.div_ceil(slots * target.processors) as f64 / target.clock_hz;
    }
    let waits = total(slice, &|graph, node| match &node.op {
        Op::Reduce { .. } if threads > 1 => CYCLES_PER_BARRIER,
        Op::Parameter(0, _) => match streamed_bytes(graph) {
            ..=CACHE_BYTES => 0.0,
            bytes => bytes as f64 / UNCACHED_BYTES_PER_CYCLE,
        },
        _ => 0.0,
    });
    let on_each_processor = (slices * threads).div_ceil(target.processors) as f64;
    let latency = (each_thread * CYCLES_PER_DEPENDENT_INSTRUCTION + waits) * (on_each_processor / 1024.0).max(1.0);
    latency.max(on_each_processor * each_thread / GPU_WIDTH) / target.clock_hz
}
