//! Turns a fusion into a kernel, as its plan says.
//!
//! There are five kinds of kernel: [`rows`], a small [`matmul`], a [`pipelined`] one, [`slices`], which is a whole
//! loop, and several steps of a [`stencil`]. Each decides which thread takes which elements, and computes what needs
//! several threads. It leaves all else to the [`Emitter`].

mod butterflies;
mod elements;
mod emitter;
mod loops;
mod matmul;
mod memory;
mod pipelined;
mod rows;
mod slices;
mod stencil;
mod stores;

use ferrox_device_model::{Capability, Target};
use ferrox_ir::{Graph, Node, Op};
use ferrox_kernel_ir::{Access, Builder, Kernel};
use itertools::Itertools;

use self::emitter::Emitter;
use self::memory::{Memory, Place};
pub use self::slices::{
    IN_REGISTERS, MOST_LINE_WORDS, REPLICATED, emit_slices, has_spread_loop, is_log, is_updated_in_place,
    slices_in_block, try_slices,
};
pub use self::stencil::emit_stencil;
use crate::cost::Estimate;
use crate::group::{Group, in_place_targets, strip_reshapes};
use crate::plan::{Layout, Plan, final_plan};
use crate::requests::reread_inputs;

/// Sums of indices overshoot before they are clamped, so 32 bits must hold more than the largest array.
const MOST_NARROW_INDEX: usize = 3 << 29;

/// The kernel of a fusion. Its buffers are the fusion's operands, then its results, and then its scratch.
pub struct FusedKernel {
    pub kernel: Kernel,
    pub blocks: u32,
    pub estimate: Option<Estimate>,
    /// For each result, how it may share memory with the operands.
    pub sharing: Vec<Sharing>,
    pub scratch_bytes: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The result may take the memory of any one of these operands.
    Optional(Vec<usize>),
    /// Only part of the result is written: its memory must be that operand's, or start as a copy of it.
    InPlace(usize),
}

/// `None` if the fusion has no plan; the fuser only makes fusions that do.
///
/// A short kernel may take up to `spare_seconds` longer, in order to differ only in constants from that of other sizes.
pub fn emit(fusion: &Graph, target: &Target, spare_seconds: f64) -> Option<FusedKernel> {
    let is_input = |value| matches!(fusion.producer(value).op, Op::Parameter(..));
    let group = Group { graph: fusion, outputs: fusion.results(), is_input: &is_input };
    let mut plan = final_plan(group, target, spare_seconds)?;
    let sharing = (0..fusion.results().len()).map(|output| sharing(fusion, &mut plan, output)).collect_vec();

    let (blocks, threads) = plan.launch();
    let mut b = Builder::new(kernel_name(fusion), threads as u32, target.has_special_functions());
    let storage = |value| ferrox_elementwise::storage(fusion.ty(value).element);
    let inputs = fusion.parameters().iter().enumerate().map(|(position, &input)| {
        let overwritten = sharing.iter().any(|sharing| sharing.operands().contains(&position));
        let array = b.buffer(storage(input), if overwritten { Access::ReadWrite } else { Access::Read });
        (input, Place::Memory(Memory::dense(array, fusion.ty(input).count())))
    });
    let places = inputs.collect();
    let outputs = fusion.results().iter().map(|&output| b.buffer(storage(output), Access::ReadWrite)).collect();
    let mut emitter =
        Emitter { places, outputs, ..Emitter::new(fusion, b, greatest_index(fusion) > MOST_NARROW_INDEX, target) };
    match &plan.layout {
        Layout::Rows { schedule, kept } => rows::emit(&mut emitter, &plan.survey, *schedule, kept),
        Layout::Tiles(matmuls, tiling) => emitter.matmul_kernel(&plan.survey, matmuls, tiling),
        Layout::Pipelined(pipelined, tiling) => pipelined::emit(&mut emitter, &plan.survey, pipelined, tiling),
    }
    let weights = if let Layout::Tiles(matmuls, _) = &plan.layout { &matmuls.weights[..] } else { &[] };
    let streamed = weights.iter().filter_map(|&value| Some(fusion.parameter_position(value)? as u32)).collect_vec();
    // However long a kernel streams weights, the next one's should be on their way when it ends.
    let [starts_early, is_short_running] = [target.early_start_seconds, target.short_kernel_seconds]
        .map(|most| plan.estimate.seconds < most || !streamed.is_empty());
    let mut kernel = Kernel { starts_early, is_short_running, streamed, ..emitter.b.finish() };
    if let Layout::Rows { schedule, .. } = &plan.layout
        && target.has_warps()
    {
        let reread = reread_inputs(fusion, &plan.survey, schedule, target);
        kernel.reread = reread.into_iter().filter_map(|input| Some(fusion.parameter_position(input)? as u32)).collect();
    }
    if target.has_warps() && kernel.shared_bytes() > Capability::MOST_STATIC_SHARED_BYTES {
        kernel.resident_blocks.get_or_insert(1);
    }
    if kernel.specialisation.is_some() {
        // Its blocks take whole multiprocessors, so the next kernel could not start beside them.
        kernel.is_short_running = false;
    } else if target.has_warps() && blocks * threads <= target.saturating_threads() {
        kernel.advance_loads();
    }
    Some(FusedKernel {
        kernel,
        blocks: blocks as u32,
        estimate: Some(plan.estimate),
        sharing,
        scratch_bytes: Vec::new(),
    })
}

impl Sharing {
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Optional(operands) => operands,
            Self::InPlace(operand) => std::slice::from_ref(operand),
        }
    }
}

/// How far the indices of a graph and its regions reach. A pad may spread its operand over far more than it then keeps.
fn greatest_index(graph: &Graph) -> usize {
    let of = |node: &Node| {
        let padding = if let Op::Pad(axes) = &node.op { &axes[..] } else { &[] };
        let spread = padding.iter().enumerate().map(|(axis, padding)| {
            graph.ty(node.operands[0]).dims[axis] * (padding.interior + 1) + padding.low.unsigned_abs() as usize
        });
        let inner = node.op.regions().into_iter().map(|region| greatest_index(region));
        node.results().map(|result| graph.ty(result).count()).chain(spread).chain(inner).max()
    };
    graph.nodes().filter_map(|(_, node)| of(node)).max().unwrap_or(0)
}

fn sharing(fusion: &Graph, plan: &mut Plan, position: usize) -> Sharing {
    let output = fusion.results()[position];
    let mut inputs = fusion.parameters().iter().copied();
    if let Some(&target) = in_place_targets(fusion, fusion.producer(output)).get(fusion.result_index(output)) {
        let target = strip_reshapes(fusion, target);
        return Sharing::InPlace(
            inputs.position(|input| input == target).expect("the plan found the target to be an input"),
        );
    }
    let shape = |value| (fusion.ty(value).count(), fusion.ty(value).element.bytes());
    Sharing::Optional(
        inputs.positions(|input| shape(input) == shape(output) && plan.may_overwrite(position, input)).collect(),
    )
}

/// The most telling ops of the fusion, such as `reduce_exponential_divide`.
fn kernel_name(fusion: &Graph) -> String {
    let interest = |op: &Op| match op {
        Op::Parameter(..) | Op::Constant(_) | Op::Reshape(_) | Op::Broadcast { .. } => 0,
        Op::Dot(_) | Op::RaggedDot(_) | Op::Dft(_) => 5,
        Op::Unary(_) => 3,
        Op::Binary(_) | Op::Fma => 2,
        _ if op.is_elementwise() => 1,
        _ => 4,
    };
    let ops = fusion.nodes().map(|(_, node)| &node.op).sorted_by_key(|op| -interest(op));
    let telling = ops.filter(|op| interest(op) > 0).map(|op| op.name().replace('-', "")).unique().take(3).join("_");
    format!("{}_kernel", if telling.is_empty() { "broadcast" } else { &telling })
}
