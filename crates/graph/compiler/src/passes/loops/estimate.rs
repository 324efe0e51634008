//! Estimates a loop's time in each of its two forms: step by step, with kernels for its body, and as one kernel. The
//! estimates are rough, since they need only tell apart cases that usually differ tenfold.

use std::iter::successors;

use ferrox_device_model::{Core, Multiprocessor, Processor, Target};
use ferrox_fusion::{IN_REGISTERS, REPLICATED, UNROLLED, has_spread_loop, in_place_targets, is_log, slices_in_block};
use ferrox_ir::{Graph, Node, Op, Value, rewrite};
use ferrox_kernel_ir::WARP;
use itertools::Itertools;

/// Iterations that a loop with no known count is taken to run.
const UNKNOWN_COUNT: f64 = 16.0;
/// How many times cheaper a multiply-add is in a library's matmul.
const LIBRARY_ADVANTAGE: f64 = 8.0;
/// For each element of a scatter, and of another update in place.
const SCATTER_INSTRUCTIONS: f64 = 6.0;
const UPDATE_INSTRUCTIONS: f64 = 2.0;
/// The launches of a factorisation or an FFT.
const ROUTINE_LAUNCHES: f64 = 4.0;
/// Those that a GPU loses while the host waits for it, reads a predicate and starts the next kernel. These 18 µs are
/// an estimate, not a measurement.
const ROUND_TRIP_LAUNCHES: f64 = 12.0;
/// Those of a long reduction, which is often fused with another.
const REDUCTION_LAUNCHES: f64 = 0.5;
/// Those of an op that fuses, since a kernel's length is bounded. Brax's step of 4,600 ops takes 12 kernels, which each
/// last two launches.
const FUSED_LAUNCHES: f64 = 1.0 / 200.0;
/// A matmul with a K of up to this, as in a rotation, is a few multiply-adds in its neighbours' kernel.
const LONGEST_FUSED_K: usize = 4;
/// A block that shares a slice also issues addresses, accesses to shared memory and barriers. On an H100, 4,096 Cholesky
/// factors of 27×27 take this many times as long as their arithmetic, and triangular solves 4 times.
const BLOCK_OVERHEAD: f64 = 3.0;
/// The instructions on a matrix's line in registers do not wait for one another, and a warp issues one about this often.
const LINE_INSTRUCTION_CYCLES: f64 = 1.5;
/// A thread with arrays longer than a warp spills them, and reads them with a stride. On an H100, MJX's line search over
/// 53 constraints then takes 11 times as long as its arithmetic.
const LONG_ARRAYS_OVERHEAD: f64 = 10.0;
/// Between kernels the values go through memory, which about doubles the work.
const THROUGH_MEMORY: f64 = 2.0;
/// The threads that a GPU's block may have for one slice, each if some op has more elements than the number before it.
const BLOCK_SIZES: [(usize, usize); 5] = [(REPLICATED, 32), (32, 64), (128, 128), (512, 256), (4096, 512)];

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

/// The graph as it runs if every conditional takes its cheapest branch, where the estimates count the dearest. `None` if
/// it has no conditional.
pub fn with_cheapest_branches(graph: &Graph, target: &Target) -> Option<Graph> {
    graph.any_node(&|_, node| matches!(node.op, Op::Case(_))).then(|| {
        rewrite(graph, &mut |b, op, operands| {
            let Op::Case(branches) = op else { return None };
            let cheapest =
                branches.iter().min_by(|a, b| instructions(a, target).total_cmp(&instructions(b, target)))?;
            Some(b.push(Op::Case(vec![cheapest.clone(); branches.len()]), operands))
        })
    })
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
        Op::RaggedDot(_) => (count(node.operands[0]) * graph.ty(node.result()).dims[2], 1.0 / LIBRARY_ADVANTAGE),
        op if let Some(gemm) = op.gemm() => (count(node.operands[0]) * gemm.n, 1.0 / LIBRARY_ADVANTAGE),
        Op::Scatter { .. } | Op::Update(_) => (count(node.operands[node.operands.len() - 1]), SCATTER_INSTRUCTIONS),
        _ if !in_place_targets(graph, node).is_empty() || writes_log(graph, node) => {
            (count(node.operands[1]), UPDATE_INSTRUCTIONS)
        }
        op => (count(node.result()), target.op_cost(op, graph.ty(node.result()).element)),
    }
}

fn writes_log(body: &Graph, node: &Node) -> bool {
    node.op == Op::DynamicUpdateSlice
        && body.results().iter().position(|&result| result == node.result()).is_some_and(|carry| is_log(body, carry))
}

fn instructions(graph: &Graph, target: &Target) -> f64 {
    total(graph, &|graph, node| {
        let (count, each) = work(graph, node, target);
        count as f64 * each
    })
}

fn instructions_per_second(target: &Target) -> f64 {
    let in_a_cycle = match &target.processor {
        Processor::Multiprocessor(sm) => sm.thread_instructions_per_cycle,
        Processor::Core(core) => core.lanes as f64,
    };
    target.processors as f64 * target.clock_hz * in_a_cycle
}

/// The time of a graph if its ops are fused as usual, and each kernel is launched in every iteration.
pub fn step_by_step(graph: &Graph, target: &Target) -> f64 {
    let launches = total(graph, &|graph, node| match &node.op {
        Op::Case(_) if node.op.has_effects() && target.has_streams() => ROUND_TRIP_LAUNCHES,
        Op::While { .. } | Op::Case(_) => target.launches_per_condition + 1.0,
        Op::Dot(_) if work(graph, node, target).0 <= LONGEST_FUSED_K * graph.ty(node.result()).count() => {
            FUSED_LAUNCHES
        }
        Op::Scatter { .. } if has_constant_indices(graph, node) => FUSED_LAUNCHES,
        // Every body has a first parameter, and at least one kernel.
        Op::Parameter(0, _) | Op::Dot(_) | Op::Scatter { .. } | Op::Sort { .. } | Op::Convolution(_) => 1.0,
        op if op.gemm().is_some() || matches!(op, Op::TopK(_) | Op::RaggedDot(_)) => 1.0,
        Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) | Op::Fft { .. } => ROUTINE_LAUNCHES,
        Op::Reduce { .. } if graph.ty(node.operands[0]).count() > UNROLLED * graph.ty(node.result()).count() => {
            REDUCTION_LAUNCHES
        }
        _ => FUSED_LAUNCHES,
    });
    let work = match &target.processor {
        Processor::Multiprocessor(_) => instructions(graph, target) / instructions_per_second(target),
        Processor::Core(core) => total(graph, &|graph, node| seconds_on_cores(graph, node, core, target)),
    };
    launches * target.launch_seconds + THROUGH_MEMORY * work
}

/// Such a scatter usually becomes gathers.
fn has_constant_indices(graph: &Graph, scatter: &Node) -> bool {
    matches!(graph.producer(scatter.operands[scatter.operands.len() / 2]).op, Op::Constant(_))
}

/// For a node in a kernel of its own, which takes only as many cores as it has blocks for.
fn seconds_on_cores(graph: &Graph, node: &Node, core: &Core, target: &Target) -> f64 {
    let cycles = vector_cycles(graph, node, core, target);
    cycles / (target.clock_hz * (cycles / core.block_cycles).clamp(1.0, target.processors as f64))
}

/// For a node whose elements lie in the lanes of vectors.
fn vector_cycles(graph: &Graph, node: &Node, core: &Core, target: &Target) -> f64 {
    let (count, each) = work(graph, node, target);
    let has_whole_vectors = |value: &Value| graph.ty(*value).dims.last().is_none_or(|&size| size >= core.lanes);
    let gathers = !node.op.is_elementwise() && !node.results().all(|result| has_whole_vectors(&result));
    count.div_ceil(core.lanes) as f64 * each * if gathers { core.gather_cycles } else { 1.0 }
}

/// How many iterations of a loop of unknown length to run between tests: more spare tests, and are wasted at the end.
pub fn iterations_for_a_test(body: &Graph, target: &Target) -> u64 {
    let bytes: f64 = body.parameters().iter().chain(body.results()).map(|&value| body.ty(value).bytes() as f64).sum();
    let iteration = step_by_step(body, target) + bytes / target.bandwidth;
    let test = if target.has_streams() { target.launches_per_condition * target.launch_seconds } else { 0.0 };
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
    let blocks: &[_] = match &target.processor {
        Processor::Multiprocessor(_) => &BLOCK_SIZES,
        Processor::Core(core) => &[(REPLICATED, core.lanes)],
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

/// The time of one kernel that gives each of its `slices` some `threads`, which is one of the [`thread_counts`].
///
/// If the target asks for random schedules, one of the counts is made to seem just faster than the best. It is then
/// tried first, and the others remain for the case that it does not fit.
pub fn in_one_kernel(slice: &Graph, slices: usize, threads: usize, target: &Target) -> f64 {
    let seconds = |threads: usize| match &target.processor {
        Processor::Multiprocessor(sm) => cycles_on_gpu(slice, slices, threads, sm, target) / target.clock_hz,
        Processor::Core(core) => cycles_on_cpu(slice, slices, threads, core, target) / target.clock_hz,
    };
    let chooser = target.chooser((slice, slices));
    if chooser.is_random() && chooser.first(thread_counts(slice, target)) == Some(threads) {
        return thread_counts(slice, target).into_iter().map(seconds).fold(f64::INFINITY, f64::min).next_down();
    }
    seconds(threads)
}

/// How many of an op's `count` elements each of a slice's threads computes.
fn own_elements(count: usize, threads: usize) -> f64 {
    (if count <= REPLICATED { count } else { count.div_ceil(threads) }) as f64
}

fn cycles_on_cpu(slice: &Graph, slices: usize, threads: usize, core: &Core, target: &Target) -> f64 {
    let each_thread = total(slice, &|graph, node| {
        let (count, each) = work(graph, node, target);
        // What a core cannot hold in registers is taken in loops, where each instruction waits for the last.
        let has_long_axis = |value: &Value| graph.ty(*value).dims.iter().any(|&size| size > 2 * UNROLLED);
        let is_looped = count > IN_REGISTERS && node.operands.iter().any(has_long_axis);
        (if is_looped { each * core.dependent_instruction_cycles } else { each }) * own_elements(count, threads)
    });
    let slots = slices_in_block(slices, threads, target);
    let block = match (threads, slots) {
        (1, 1) => each_thread * core.scalar_cycles,
        (1, _) => each_thread * (slots / core.lanes) as f64,
        _ => THROUGH_MEMORY * total(slice, &|graph, node| vector_cycles(graph, node, core, target)),
    };
    block * slices.div_ceil(slots * target.processors) as f64
}

fn cycles_on_gpu(slice: &Graph, slices: usize, threads: usize, sm: &Multiprocessor, target: &Target) -> f64 {
    let each_thread = total(slice, &|graph, node| {
        let (count, each) = work(graph, node, target);
        each * own_elements(count, threads)
    });
    let waits = total(slice, &|graph, node| match &node.op {
        Op::Reduce { .. } if threads > 1 => sm.barrier_cycles,
        Op::Parameter(0, _) => match streamed_bytes(graph) {
            bytes if bytes > sm.l1_bytes => bytes as f64 / sm.l1_miss_bytes_per_cycle,
            _ => 0.0,
        },
        _ => 0.0,
    });
    let on_each_processor = (slices * threads).div_ceil(target.processors) as f64;
    let waves = (on_each_processor / sm.saturating_threads as f64).max(1.0);
    let has_long_arrays =
        threads == 1 && slices > 1 && slice.any_node(&|graph, node| work(graph, node, target).0 > WARP);
    let each_thread = each_thread * if has_long_arrays { LONG_ARRAYS_OVERHEAD } else { 1.0 };
    let (instruction_cycles, overhead) = match threads {
        1 => (sm.dependent_instruction_cycles, 1.0),
        _ if has_spread_loop(slice, threads) => (LINE_INSTRUCTION_CYCLES, 1.0),
        _ => (sm.dependent_instruction_cycles, BLOCK_OVERHEAD),
    };
    let (latency, issued) = ((each_thread * instruction_cycles + waits) * waves, each_thread * overhead);
    latency.max(on_each_processor * issued / sm.thread_instructions_per_cycle)
}
