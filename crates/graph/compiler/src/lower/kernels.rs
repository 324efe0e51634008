//! Generates each distinct kernel of a program once, in parallel.

use std::sync::Arc;

use ferrox_device_model::Target;
use ferrox_fusion::{Estimate, Sharing};
use ferrox_ir::{Graph, Node, Op, TensorType, Value};
use ferrox_kernel_ir::{Kernel, Segments, Sequence, Slot, Step};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::sizes;
use crate::CompileError;
use crate::passes::loops::estimate::in_one_kernel;

/// An op and the types of its operands, which together decide its kernels.
type Key = (Op, Vec<TensorType>);

pub struct Generated {
    pub sequence: Sequence,
    /// For each step, the index of its kernel among the distinct ones.
    pub kernels: Vec<usize>,
    /// For each result; empty if no result may share memory with an operand.
    pub sharing: Vec<Sharing>,
    pub estimate: Option<Estimate>,
    /// The predicted time of each step of a sort or a loop on a GPU, which have no estimate.
    pub seconds: Vec<f64>,
}

pub struct Kernels {
    pub distinct: Vec<Arc<Kernel>>,
    /// Whether they take their sizes as arguments, so that programs of other shapes share them.
    pub take_sizes: bool,
    generated: FxHashMap<Key, Generated>,
}

impl Kernels {
    pub fn generate(graph: &Graph, target: &Target) -> Result<Self, CompileError> {
        let _span = tracing::debug_span!("generate kernels").entered();
        let mut keys = Vec::new();
        collect_keys(graph, &mut keys);
        let keys = keys.into_iter().unique().collect_vec();
        let spare_seconds = sizes::spare_seconds(graph).filter(|_| target.compiles_to_ptx());
        let generated = keys.par_iter().map(|key| generate(key, target, spare_seconds.unwrap_or(0.0)));
        let mut generated = generated.collect::<Result<Vec<_>, _>>()?;
        let take_sizes = spare_seconds.is_some() && sizes::lift(graph, &mut generated);

        let (mut distinct, mut indices) = (Vec::new(), FxHashMap::<Arc<Kernel>, usize>::default());
        for Generated { sequence, kernels, .. } in &mut generated {
            kernels.extend(sequence.steps.iter().map(|step| {
                *indices.entry(step.kernel.clone()).or_insert_with(|| {
                    distinct.push(step.kernel.clone());
                    distinct.len() - 1
                })
            }));
        }
        Ok(Self { distinct, take_sizes, generated: keys.into_iter().zip(generated).collect() })
    }

    pub fn of(&self, graph: &Graph, node: &Node) -> Option<&Generated> {
        self.generated.get(&key(graph, node)?)
    }

    /// `value`, and in turn each value whose memory the last is meant to take over, without being copied.
    pub fn update_chain(&self, graph: &Graph, value: Value) -> impl Iterator<Item = Value> {
        ferrox_fusion::update_chain(graph, value, |node, position| self.updated(graph, node, position))
    }

    /// The parameter that `value` is, or is a chain of updates of.
    pub fn updated_parameter(&self, graph: &Graph, value: Value) -> Option<usize> {
        ferrox_fusion::updated_parameter(graph, value, |node, position| self.updated(graph, node, position))
    }

    fn updated(&self, graph: &Graph, node: &Node, position: usize) -> Option<usize> {
        match &node.op {
            Op::While { .. } | Op::Repeat { .. } => Some(position),
            Op::Call(callee) => callee.aliased_operand(position),
            Op::Case(branches) => Some(
                1 + branches.iter().find_map(|branch| self.updated_parameter(branch, branch.results()[position]))?,
            ),
            _ => match self.of(graph, node)?.sharing.get(position)? {
                Sharing::InPlace(operand) => Some(*operand),
                Sharing::Optional(_) => None,
            },
        }
    }
}

fn key(graph: &Graph, node: &Node) -> Option<Key> {
    match node.op {
        Op::Attention(_) | Op::Fusion(_) | Op::Batch { .. } | Op::Slices { .. } | Op::Stencil { .. } => {
            Some((node.op.clone(), Vec::new()))
        }
        Op::Sort { .. } | Op::Grid(_) => Some((node.op.clone(), graph.types(&node.operands))),
        _ => None,
    }
}

fn collect_keys(graph: &Graph, keys: &mut Vec<Key>) {
    for (_, node) in graph.nodes() {
        keys.extend(key(graph, node));
        if node.op.is_control_flow() {
            node.op.regions().into_iter().for_each(|region| collect_keys(region, keys));
        }
    }
}

fn generate((op, operands): &Key, target: &Target, spare_seconds: f64) -> Result<Generated, CompileError> {
    let mut seconds = Vec::from_iter(loop_seconds(op, target));
    let (sequence, sharing, estimate) = match op {
        Op::Sort { axis, comparator } => {
            let sort = ferrox_sort::sort(operands, *axis, comparator, target);
            seconds = sort.seconds;
            (sort.sequence, Vec::new(), None)
        }
        Op::Grid(grid) => {
            let launch =
                ferrox_grid::launch(grid, operands, target).map_err(|why| CompileError::Internal(why.into()))?;
            (launch, grid.written.iter().map(|&array| Sharing::InPlace(array)).collect(), None)
        }
        Op::Attention(op) => (ferrox_attention::attention(op, target), Vec::new(), None),
        Op::Fusion(body) | Op::Slices { body, .. } | Op::Stencil { body, .. } => {
            let fused = match op {
                Op::Slices { slicing, .. } => ferrox_fusion::emit_slices(slicing, body, target).ok(),
                Op::Stencil { steps, tile, .. } => ferrox_fusion::emit_stencil(body, *steps, tile, target),
                _ => ferrox_fusion::emit(body, target, spare_seconds),
            };
            let fused = fused.ok_or_else(|| CompileError::Internal(format!("no kernel for {body}")))?;
            let buffers = (0..body.parameters().len())
                .map(Slot::Input)
                .chain((0..body.results().len()).map(Slot::Output))
                .chain((0..fused.scratch_bytes.len()).map(Slot::Scratch))
                .collect();
            let step = Step { kernel: fused.kernel.into(), blocks: fused.blocks, buffers, scalars: Vec::new() };
            (Sequence { steps: vec![step], scratch_bytes: fused.scratch_bytes }, fused.sharing, fused.estimate)
        }
        Op::Batch { count, body } => {
            return Ok(batch(generate(&(Op::Fusion(body.clone()), Vec::new()), target, 0.0)?, *count, target));
        }
        _ => unreachable!("{} has no key", op.name()),
    };
    Ok(Generated { sequence, kernels: Vec::new(), sharing, estimate, seconds })
}

/// The time of a loop that is one kernel on a GPU, if its trip counts are known.
fn loop_seconds(op: &Op, target: &Target) -> Option<f64> {
    let Op::Slices { slicing, body } = op else { return None };
    let is_counted = !body.any_node(&|_, node| matches!(node.op, Op::While { .. }));
    (is_counted && target.has_warps())
        .then(|| target.launch_seconds + in_one_kernel(body, slicing.slices(), slicing.threads, target))
}

/// One launch for `count` of a fusion, whose operands and results follow one another. A kernel with specialised warps
/// cannot have segments, and is launched for each.
fn batch(mut single: Generated, count: usize, target: &Target) -> Generated {
    let mut step = single.sequence.steps.remove(0);
    let (results, operands) = (single.sharing.len(), step.buffers.len() - single.sharing.len());
    let slots = |index: usize| {
        let inputs = (index * operands..(index + 1) * operands).map(Slot::Input);
        inputs.chain((index * results..(index + 1) * results).map(Slot::Output))
    };
    let mut estimate = single.estimate;
    if step.kernel.specialisation.is_some() {
        single.sequence.steps =
            (0..count).map(|index| Step { buffers: slots(index).collect(), ..step.clone() }).collect();
    } else {
        let kernel = Arc::make_mut(&mut step.kernel);
        kernel.buffers = kernel.buffers.repeat(count);
        kernel.segments = Some(Segments { count: count as u32, blocks: step.blocks });
        estimate = estimate.map(|estimate| estimate.times(count, target));
        kernel.is_short_running &=
            estimate.zip(single.estimate).is_some_and(|(all, one)| all.seconds < 2.0 * one.seconds);
        let (blocks, buffers) = (step.blocks.saturating_mul(count as u32), (0..count).flat_map(slots).collect());
        single.sequence.steps.push(Step { blocks, buffers, ..step });
    }
    let sharing = (0..count).cartesian_product(&single.sharing).map(|(index, sharing)| match sharing {
        Sharing::Optional(shared) => {
            Sharing::Optional(shared.iter().map(|operand| index * operands + operand).collect())
        }
        Sharing::InPlace(operand) => Sharing::InPlace(index * operands + operand),
    });
    Generated { sharing: sharing.collect(), estimate, ..single }
}
