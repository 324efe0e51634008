//! The kernel of an [`Op::Slices`]: a thread or a block runs a slice's whole graph, loops included.
//!
//! The graph's stored values are computed one after another. A small one is held in the registers of each of the
//! slice's threads. A larger one is shared out among them and left in shared memory, with a barrier only where one
//! thread needs what another wrote; what does not fit there goes to scratch in global memory. A matrix that a loop carries
//! may be [`spread`] over the threads' registers. An array that is only updated in place, such as a scan's output, stays
//! in global memory.

mod arrays;
mod control;
mod spread;
mod values;

use ferrox_device_model::{Capability, Processor, Target};
use ferrox_ir::{Graph, NodeId, Op, Slicing, Value, row_major_strides};
use ferrox_kernel_ir::{Access, Array, Binary, Builder, Comparison, Kernel, Reg, WARP};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use self::arrays::Arrays;
pub use self::spread::MOST_LINE_WORDS;
use super::emitter::Emitter;
use super::memory::{Memory, Place};
use super::{FusedKernel, Sharing, greatest_index, kernel_name};
use crate::access::Within;
use crate::group::{in_place_targets, update_chain, updated_parameter};
use crate::index::Index;
use crate::plan::MOST_BUFFERS;
use crate::schedule::{MOST_SHARED_BYTES, Schedule};

/// In a block, every thread computes all of a value with up to this many elements.
pub const REPLICATED: usize = 4;
/// A thread that has a slice to itself holds values of up to this many elements in registers.
pub const IN_REGISTERS: usize = 64;
/// Registers, and so instructions, past which assembly would take longer than most loops could save.
const MOST_CODE: usize = 24_000;

/// Why a graph cannot run in one kernel.
type Obstacle = &'static str;

#[derive(Clone)]
struct Slices<'a> {
    e: Emitter<'a>,
    most_code: usize,
    /// All the slices, and which of them this is.
    count: usize,
    slice: Index,
    /// Those of one slice, and which of them this is.
    threads: usize,
    lane: Index,
    /// The slices of a block, and which of them the thread has.
    slots: usize,
    slot: Index,
    arrays: Arrays,
    /// The arrays that have been written and read since the last barrier.
    written: FxHashSet<Array>,
    read: FxHashSet<Array>,
    /// Whether the warps have since read one another's totals of a reduction, which its next run will overwrite.
    shares_totals: bool,
    /// The outputs that several slices have in common, with whether this is the slice that writes each.
    common: Vec<(Array, Reg)>,
}

impl Slices<'_> {
    /// Whether a slice has whole warps of a GPU.
    fn has_warps(&self) -> bool {
        self.threads > 1 && self.e.target.has_warps()
    }
}

/// Whether a slice of so many `threads` has a loop that may keep a matrix in their registers.
pub fn has_spread_loop(slice: &Graph, threads: usize) -> bool {
    let may_spread = |body: &Graph| !spread::spread_carries(body, threads).1.is_empty();
    slice.any_node(&|_, node| node.op.is_loop() && node.op.regions().last().is_some_and(|body| may_spread(body)))
}

/// How many of a loop's `slices` run side by side in a block, if each has `threads`.
pub fn slices_in_block(slices: usize, threads: usize, target: &Target) -> usize {
    match &target.processor {
        _ if threads > 1 => 1,
        // Each thread's stores lie apart, and a multiprocessor passes on only so many, so few slices use all of those.
        Processor::Multiprocessor(_) => {
            slices.min(if slices <= 2 * WARP * target.processors { WARP } else { 2 * WARP })
        }
        // A second vector has work while the first waits for its last result.
        Processor::Core(core) => match slices {
            ..4 => 1,
            4..256 => core.lanes,
            _ => 2 * core.lanes,
        },
    }
}

/// Says why the graph should not be one kernel. If it may be, says whether its values are *cramped*: they take so much
/// shared memory that fewer blocks run at once, or lie in scratch.
pub fn try_slices(slicing: &Slicing, body: &Graph, target: &Target) -> Result<bool, Obstacle> {
    let FusedKernel { kernel, blocks, scratch_bytes, .. } = emit_within(MOST_CODE, slicing, body, target)?;
    if kernel.buffers.len() > MOST_BUFFERS {
        return Err("it has too many arrays");
    }
    let crowds_others =
        target.has_warps() && kernel.shared_bytes() > MOST_SHARED_BYTES && blocks as usize > target.processors;
    Ok(crowds_others || !scratch_bytes.is_empty())
}

/// For a graph that [`try_slices`] has accepted, and that passes may since have lengthened a little.
pub fn emit_slices(slicing: &Slicing, body: &Graph, target: &Target) -> Result<FusedKernel, Obstacle> {
    emit_within(2 * MOST_CODE, slicing, body, target)
}

fn emit_within(most_code: usize, slicing: &Slicing, body: &Graph, target: &Target) -> Result<FusedKernel, Obstacle> {
    let (count, threads) = (slicing.slices(), slicing.threads);
    let slots = slices_in_block(count, threads, target);
    let schedule = Schedule { lanes: threads, slots, ..Schedule::plain(count, target) };
    let b = Builder::new(kernel_name(body), schedule.threads() as u32, target.has_special_functions());
    let is_large = greatest_index(body).saturating_mul(count) > 1 << 30;
    let mut e = Emitter::new(body, b, is_large, target);
    let blocks = u32::try_from(schedule.blocks())
        .ok()
        .filter(|&blocks| blocks <= Capability::MOST_BLOCKS)
        .ok_or("it has too many slices")?;

    let (thread, block) = (e.b.thread(), e.b.block());
    let (thread, block) = (e.bind(thread, schedule.threads()), e.bind(block, schedule.blocks()));
    let (slot, lane) = if threads == 1 { (thread, Index::constant(0)) } else { (Index::constant(0), thread) };
    let slice = e.indices.join(block, slots, slot);
    let slice = e.register(slice);
    let is_exact = target.threads_are_vector_lanes() && count.is_multiple_of(slots);
    let exists = if is_exact { e.always } else { e.b.compare_with(Comparison::Lt, slice, count as i64) };
    e.b.begin_if();
    let slice = match is_exact {
        true => e.indices.join(block, slots, slot),
        false => {
            let slice = e.b.binary_with(Binary::Min, slice, count as i64 - 1);
            e.bind(slice, count)
        }
    };
    let position = e.indices.coordinates(slice, &slicing.counts);

    let mut memory = |value: Value, axes: &[Option<usize>], access| {
        let array = e.b.buffer(ferrox_elementwise::storage(body.ty(value).element), access);
        let strides = row_major_strides(&slicing.whole(body.ty(value), axes).dims);
        let base =
            e.indices.sum(axes.iter().zip(&position).filter_map(|(axis, &at)| Some((at, strides[(*axis)?] as i64))));
        let axes = body.ty(value).dims.iter().zip(strides).map(|(&size, stride)| (size, stride as i64)).collect();
        Memory { array, base, axes, changes: access == Access::ReadWrite }
    };
    let uses = body.use_counts();
    let updated = body.results().iter().enumerate().map(|(position, &result)| {
        only_updated(body, position).filter(|&parameter| uses[body.parameters()[parameter]] == 1 && uses[result] == 1)
    });
    let updated = updated.collect_vec();
    let access = |parameter| if updated.contains(&Some(parameter)) { Access::ReadWrite } else { Access::Read };
    let inputs = body
        .parameters()
        .iter()
        .zip(&slicing.operand_axes)
        .enumerate()
        .map(|(i, (&value, axes))| memory(value, axes, access(i)));
    let mut inputs = inputs.collect_vec();
    let outputs = body
        .results()
        .iter()
        .zip(&slicing.result_axes)
        .map(|(&value, axes)| memory(value, axes, Access::ReadWrite))
        .collect_vec();

    let mut common = Vec::new();
    for ((output, axes), updated) in outputs.iter().zip(&slicing.result_axes).zip(&updated) {
        let absent = axes.iter().zip(&position).filter(|(axis, _)| axis.is_none());
        let firsts = absent.map(|(_, &index)| e.holds(Within { index, size: 1 })).collect_vec();
        common.extend(firsts.into_iter().reduce(|a, b| e.b.and(a, b)).map(|writes| (output.array, writes)));
        if let Some(parameter) = *updated {
            inputs[parameter] = output.clone();
        }
    }
    let (arrays, (written, read, shares_totals)) = (Arrays::new(&schedule, target), Default::default());
    let mut slices =
        Slices { e, most_code, count, slice, threads, lane, slots, slot, arrays, written, read, shares_totals, common };
    let destinations = outputs.into_iter().map(control::Destination::Memory).collect_vec();
    slices.region(body, inputs.into_iter().map(Place::Memory).collect(), &destinations)?;
    slices.e.b.end_if(exists);
    let sharing = updated
        .into_iter()
        .map(|parameter| parameter.map_or(Sharing::Optional(Vec::new()), Sharing::InPlace))
        .collect();
    let mut kernel = Kernel { starts_early: false, is_short_running: false, ..slices.e.b.finish() };
    if target.has_warps() && kernel.shared_bytes() > Capability::MOST_STATIC_SHARED_BYTES {
        kernel.resident_blocks = Some(1);
    }
    Ok(FusedKernel { kernel, blocks, estimate: None, sharing, scratch_bytes: slices.arrays.scratch_bytes })
}

/// Whether a result of `graph` is one of its parameters, large and changed by nothing but updates in place.
pub fn is_updated_in_place(graph: &Graph, parameter: usize, result: usize) -> bool {
    only_updated(graph, result) == Some(parameter)
}

/// The parameter of which that is so.
fn only_updated(graph: &Graph, result: usize) -> Option<usize> {
    let value = *graph.results().get(result).filter(|&&value| graph.ty(value).count() > IN_REGISTERS)?;
    updated_parameter(graph, value, |node, position| match &node.op {
        Op::While { body, .. } | Op::Repeat { body, .. } => {
            is_updated_in_place(body, position, position).then_some(position)
        }
        Op::Case(_) => updated_by_case(&node.op, position),
        _ => (!in_place_targets(graph, node).is_empty()).then_some(position),
    })
}

/// Whether a loop's body touches only windows of a carry, and writes some, as a scan does with its outputs. Such a *log* is
/// best kept in global memory, however small it is.
pub fn is_log(body: &Graph, carry: usize) -> bool {
    let chain = window_chain(body, carry).collect_vec();
    if chain.len() == 1 || chain.last() != body.parameters().get(carry) || body.ty(chain[0]).count() <= REPLICATED {
        return false;
    }
    let mut uses = body.use_counts();
    body.nodes()
        .filter(|(_, node)| matches!(node.op, Op::DynamicSlice(_)))
        .for_each(|(_, node)| uses[node.operands[0]] -= 1);
    chain.into_iter().all(|value| uses[value] == 1)
}

/// The nodes of the body itself that write such windows.
fn window_writes(body: &Graph, carry: usize) -> impl Iterator<Item = NodeId> {
    window_chain(body, carry)
        .map(|value| body.producer_id(value))
        .filter(|&id| body.node(id).op == Op::DynamicUpdateSlice)
}

fn window_chain(body: &Graph, carry: usize) -> impl Iterator<Item = Value> {
    update_chain(body, body.results()[carry], |node, position| match &node.op {
        Op::While { body, .. } | Op::Repeat { body, .. } => is_log(body, position).then_some(position),
        op => (*op == Op::DynamicUpdateSlice).then_some(0),
    })
}

/// The operand that every branch updates in place to make one result.
fn updated_by_case(case: &Op, result: usize) -> Option<usize> {
    let parameter = case.regions().into_iter().map(|branch| only_updated(branch, result)).all_equal_value().ok()??;
    Some(parameter + 1)
}
