//! Reports a compiled program's memory footprint and its arithmetic, for JAX's memory and cost analyses.

use ferrox_ir::{Graph, Node, Op};
use ferrox_program::{AllocationKind, ThunkKind};

use crate::executable::{ORIGIN, read, with_large_stack};
use crate::{Executable, Result};

/// A program's memory, in bytes.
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
    pub fn of(executable: &Executable) -> Self {
        let program = executable.0.loaded.program();
        let code = program.kernels.iter().filter_map(|kernel| kernel.ptx.as_ref()).map(String::len).sum();
        let arguments = program.parameters.iter().map(|ty| ty.bytes()).sum();
        let mut footprint = Self { code, arguments, ..Self::default() };
        for allocation in &program.allocations {
            footprint.peak += allocation.bytes;
            match allocation.kind {
                AllocationKind::Constants(_) => footprint.code += allocation.bytes,
                AllocationKind::Arena => footprint.temporaries += allocation.bytes,
                _ => {}
            }
        }
        for result in &program.results {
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
        let flops = with_large_stack(|| Ok(graph_flops(&read(&executable.0.source, ORIGIN)?.main)))?;
        let mut costs = Self { flops, bytes_accessed: 0.0, seconds: 0.0 };
        executable.0.loaded.program().root.for_all(&mut |thunk| {
            let bytes = match &thunk.kind {
                ThunkKind::Kernel(launch) => launch.buffers.iter().map(|slice| slice.bytes).sum(),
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

fn graph_flops(graph: &Graph) -> f64 {
    graph.nodes().map(|(_, node)| node_flops(graph, node)).sum()
}

fn node_flops(graph: &Graph, node: &Node) -> f64 {
    let operand = |index: usize| graph.ty(node.operands[index]);
    let results = || graph.ty(node.result()).count() as f64;
    match &node.op {
        Op::Dot(dot) => 2.0 * results() * operand(0).sizes_of(&dot.lhs_contracting).iter().product::<usize>() as f64,
        Op::RaggedDot(_) => 2.0 * operand(0).count() as f64 * operand(1).dims[2] as f64,
        Op::Convolution(convolution) => {
            2.0 * results() * operand(1).sizes_of(&convolution.kernel_layout[1..]).iter().product::<usize>() as f64
        }
        Op::Reduce { body, .. } => operand(0).count() as f64 * graph_flops(body),
        op if op.is_control_flow() => op.regions().iter().map(|region| graph_flops(region)).sum(),
        op if op.is_elementwise() => results(),
        _ => 0.0,
    }
}
