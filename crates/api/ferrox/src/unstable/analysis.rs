//! Reports a compiled program's memory footprint and its arithmetic, for JAX's memory and cost analyses.

use ferrox_ir::{Callee, Graph, Node, Op, Space};
use ferrox_program::{AllocationKind, ThunkKind};

use crate::executable::{ORIGIN, read, with_large_stack};
use crate::{Error, Executable, Result};

/// What a program takes of one memory, in bytes.
#[derive(Default)]
pub struct Footprint {
    /// Its constants, and the PTX of its kernels.
    pub code: usize,
    pub arguments: usize,
    pub results: usize,
    /// The results that lie in donated arguments.
    pub aliased: usize,
    pub temporaries: usize,
    /// Everything that an execution has allocated at once.
    pub peak: usize,
}

impl Footprint {
    pub fn of(executable: &Executable, space: Space) -> Self {
        let program = executable.0.loaded.program();
        let mut footprint = Self::default();
        if space == Space::Device {
            footprint.code = program.kernels.iter().filter_map(|kernel| kernel.ptx.as_ref()).map(String::len).sum();
        }
        for allocation in program.allocations.iter().filter(|allocation| allocation.space == space) {
            footprint.peak += allocation.bytes;
            match allocation.kind {
                AllocationKind::Parameter { .. } => footprint.arguments += allocation.bytes,
                AllocationKind::Constants(_) => footprint.code += allocation.bytes,
                AllocationKind::Arena => footprint.temporaries += allocation.bytes,
                AllocationKind::Result => {}
            }
        }
        for result in program.results.iter().filter(|result| program.allocations[result.allocation].space == space) {
            footprint.results += result.ty.bytes();
            if result.allocation < program.parameters.len() {
                footprint.aliased += result.ty.bytes();
            }
        }
        footprint
    }
}

/// The work of one execution. As in XLA, the body of a loop counts once.
pub struct Costs {
    /// The arithmetic of the program as it was written: matmuls, convolutions, reductions and elementwise ops.
    pub flops: f64,
    /// The sizes of the buffers that each thunk is given.
    pub bytes_accessed: f64,
    /// The cost model's estimate.
    pub seconds: f64,
}

impl Costs {
    /// Reads the source again, so that only those who ask pay for the count.
    pub fn of(executable: &Executable) -> Result<Self> {
        let flops = with_large_stack(|| Ok(total(&read(&executable.0.source, ORIGIN)?.main, node_flops)))?;
        let mut costs = Self { flops, bytes_accessed: 0.0, seconds: 0.0 };
        executable.0.loaded.program().root.for_all(&mut |thunk| {
            let bytes = match &thunk.kind {
                ThunkKind::Kernel(launch) => launch.buffers.iter().map(|slice| slice.bytes).sum(),
                ThunkKind::Call { callee: Callee::Transfer(transfer), .. } => transfer.moved().bytes(),
                ThunkKind::Call { operands, results, .. } => {
                    operands.iter().chain(results).map(|slice| slice.bytes).sum()
                }
                ThunkKind::Copy { source, destination } => source.bytes + destination.bytes,
                _ => return,
            };
            costs.bytes_accessed += bytes as f64;
            costs.seconds += thunk.info.predicted_seconds.unwrap_or(0.0);
        });
        Ok(costs)
    }
}

/// The work of a program as it was written, before it is partitioned. As in XLA, the body of a loop counts once.
pub struct SourceCosts {
    pub flops: f64,
    /// The sizes of the operands and results of each op, as if none were fused.
    pub bytes_accessed: f64,
}

impl SourceCosts {
    pub fn of(source: &[u8]) -> Result<Self> {
        with_large_stack(|| {
            let graph = ferrox_stablehlo::read(source, ORIGIN).map_err(Error::from_reader)?.main;
            Ok(Self { flops: total(&graph, node_flops), bytes_accessed: total(&graph, node_bytes) })
        })
    }
}

/// The sum of `cost` over the ops of a graph, and of the regions that run on whole arrays.
fn total(graph: &Graph, cost: fn(&Graph, &Node) -> f64) -> f64 {
    let own = |node: &Node| match node.op.is_control_flow() || matches!(node.op, Op::Manual { .. }) {
        true => node.op.regions().iter().map(|region| total(region, cost)).sum(),
        false => cost(graph, node),
    };
    graph.nodes().fold(0.0, |sum, (_, node)| sum + own(node))
}

fn node_bytes(graph: &Graph, node: &Node) -> f64 {
    let bytes = |value| graph.ty(value).bytes() as f64;
    match node.op {
        Op::Parameter(..) | Op::Constant(_) | Op::Reshape(_) | Op::Barrier | Op::Shard(_) => 0.0,
        Op::Slice(_) | Op::DynamicSlice(_) | Op::Gather { .. } => 2.0 * bytes(node.result()),
        Op::DynamicUpdateSlice => 2.0 * bytes(node.operands[1]),
        _ => node.operands.iter().copied().chain(node.results()).map(bytes).sum(),
    }
}

fn node_flops(graph: &Graph, node: &Node) -> f64 {
    let operand = |index: usize| graph.ty(node.operands[index]);
    let results = || graph.ty(node.result()).count() as f64;
    match &node.op {
        Op::Dot(dot) => 2.0 * results() * operand(0).sizes_of(&dot.lhs_contracting).iter().product::<usize>() as f64,
        Op::RaggedDot(_) => 2.0 * operand(0).count() as f64 * operand(1).dims[operand(1).rank() - 1] as f64,
        Op::Convolution(convolution) => {
            2.0 * results() * operand(1).sizes_of(&convolution.kernel_layout[1..]).iter().product::<usize>() as f64
        }
        Op::Reduce { body, .. } => operand(0).count() as f64 * total(body, node_flops),
        op if op.is_elementwise() => results(),
        _ => 0.0,
    }
}
