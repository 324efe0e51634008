//! The best way to run a group as one kernel.

use ferrox_device_model::{Capability, Chooser, Processor, Target};
use ferrox_ir::{Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::WARP;
use ferrox_tile::gemm::{MOST_CHAINED_K, Tiling};
use itertools::Itertools;
use num_integer::Integer;

use crate::cost::{Estimate, predict};
use crate::group::{Group, UNROLLED, in_place_targets, reduced_extent, strip_reshapes};
use crate::schedule::{MOST_SHARED_BYTES, Schedule, cpu};
use crate::survey::{Domain, MOST_SHORT, Matmuls, Pipelined, Role, Survey, column_sum_shape, domain, is_streamed};
use crate::tiling::MatmulTiling;

/// Every GPU takes 4 KiB of kernel parameters.
pub const MOST_BUFFERS: usize = 400;
/// How many of a group's largest reductions suggest a number of rows.
const MOST_REDUCTIONS: usize = 3;
/// If no output has more elements, it is also worth trying rows that divide even the shortest.
const SMALL_OUTPUT: usize = 1024;
/// How often a random plan is drawn, before the best one stands in for it.
const MOST_DRAWS: usize = 16;

/// The multiply-adds from which a pipeline may win back the time that it takes to start.
const LEAST_PIPELINED_WORK: usize = 1 << 26;
/// Those, times the bytes of an element, that direct loads complete in about that time.
const MOST_DIRECT_WORK_BYTES: usize = 1 << 30;
/// With an M or N up to this, a matmul only streams its other operand. With up to twice as many, the small operand
/// must stay in the cache, so K or the long side must be at most `CACHED_LENGTH`.
const SKINNY_SIDE: usize = 16;
const CACHED_LENGTH: usize = 512;

pub struct Plan {
    pub estimate: Estimate,
    /// The values that the kernel reads.
    pub inputs: Vec<Value>,
    pub(crate) survey: Survey,
    pub(crate) layout: Layout,
}

/// How the work is given to blocks and threads.
pub(crate) enum Layout {
    Rows {
        schedule: Schedule,
        /// Values whose row one pass computes and later ones load.
        kept: Vec<Value>,
    },
    /// For small or skinny matmuls, whose operands go straight to registers.
    Tiles(Matmuls, MatmulTiling),
    Pipelined(Box<Pipelined>, Tiling),
}

/// The plan with the least predicted time. `None` if no one kernel can compute the group.
pub fn plan(group: Group, target: &Target) -> Option<Plan> {
    choose_plan(group, target, &Chooser::default())
}

/// The plan to emit for a whole fusion, which is that of [`plan`] unless the target asks for random schedules.
///
/// The fuser never sees those, so a seed changes how each fusion is computed, and not what is fused. For
/// `spare_seconds`, see [`emit`](crate::emit).
pub(crate) fn final_plan(fusion: Group, target: &Target, spare_seconds: f64) -> Option<Plan> {
    let (mut best, chooser) = (plan(fusion, target)?, target.chooser(fusion.graph));
    if chooser.is_random() {
        let mut draws = (0..MOST_DRAWS).filter_map(|_| choose_plan(fusion, target, &chooser));
        return Some(draws.find(|drawn| drawn.is_comparable_to(&best)).unwrap_or(best));
    }
    if spare_seconds > 0.0 {
        let seconds = (best.estimate.seconds + spare_seconds).min(target.short_kernel_seconds);
        best.generalise(fusion, seconds, target);
    }
    Some(best)
}

fn choose_plan(group: Group, target: &Target, chooser: &Chooser) -> Option<Plan> {
    let (nodes, inputs) = group.contents();
    if inputs.len() + group.outputs.len() > MOST_BUFFERS {
        return None;
    }
    let matmuls = nodes.iter().map(|&id| group.graph.node(id)).filter(|node| node.op.is_matmul()).collect_vec();
    let plans = if !matmuls.is_empty() {
        let (mut direct, mut pipelined) = (Vec::new(), Vec::new());
        if matmuls.iter().all(|node| may_use_registers(group.graph, node, matmuls.len())) {
            direct = Domain::candidates(group, &nodes);
        }
        let is_large = matmuls.iter().any(|node| work(group.graph, node) >= LEAST_PIPELINED_WORK);
        if chooser.is_random() || direct.is_empty() || is_large {
            pipelined = Domain::pipelined_candidates(group, &nodes);
        }
        let direct = chooser
            .first(direct.into_iter().filter_map(|domain| plan_with_tiles(group, &nodes, domain, target, chooser)));
        // A direct kernel that streams weights overlaps with its neighbours, which the predictions do not count.
        if !chooser.is_random() && direct.as_ref().is_some_and(Plan::streams_weights_for_few_rows) {
            pipelined.clear();
        }
        let pipelined = pipelined.into_iter().find_map(|domain| plan_pipelined(group, domain, target, chooser));
        // Direct loads would fetch each of a convolution's inputs in small parts, once for every tap.
        let reads_windows = nodes.iter().any(|&id| matches!(group.graph.node(id).op, Op::Windows(_)));
        let is_lone = pipelined.is_none() && group.outputs == [matmuls[0].result()];
        let direct = direct.filter(|_| !reads_windows || !is_large || is_lone || chooser.is_random());
        direct.into_iter().chain(pipelined).collect_vec()
    } else {
        let counts = row_counts(group, &nodes, target).into_iter();
        counts.filter_map(|rows| plan_with_rows(group, &nodes, rows, target, chooser)).collect()
    };
    let plans = plans.into_iter().filter_map(|mut plan| plan.updates_in_place(group).then_some(plan));
    chooser.cheapest(plans, |plan| plan.estimate.seconds).map(|plan| Plan { inputs, ..plan })
}

/// The numbers of rows worth trying: those that stage the largest reductions, and those that suit the outputs.
fn row_counts(group: Group, nodes: &[NodeId], target: &Target) -> Vec<usize> {
    let graph = group.graph;
    if let Some(transform) = nodes.iter().map(|&id| graph.node(id)).find(|node| matches!(node.op, Op::Dft(_))) {
        let dims = &graph.ty(transform.result()).dims;
        return vec![dims[0] * dims[2]];
    }
    let reductions = nodes.iter().map(|&id| graph.node(id)).filter(|node| matches!(node.op, Op::Reduce { .. }));
    let largest_first = reductions
        .filter(|node| reduced_extent(graph, node) > UNROLLED)
        .map(|node| (graph.ty(node.operands[0]).count(), graph.ty(node.result())))
        .sorted_by_key(|(work, result)| (std::cmp::Reverse(*work), result.count(), result.dims.clone()))
        .dedup();
    let mut counts = Vec::new();
    for (_, result) in largest_first.take(MOST_REDUCTIONS) {
        counts.push(result.count());
        let last = result.dims.iter().rev().find(|&&size| size > 1);
        counts.extend(last.filter(|&&size| size <= UNROLLED).map(|size| result.count() / size));
    }
    let partial_sums =
        group.outputs.iter().map(|&output| graph.producer(output)).find_map(|node| column_sum_shape(graph, node));
    // A CPU reads whole rows fastest, even if it only sums them.
    counts.extend(
        partial_sums
            .filter(|_| group.outputs.len() > 1 || target.threads_are_vector_lanes())
            .map(|[blocks, rows, _]| blocks * rows),
    );
    let domains = || group.outputs.iter().map(|&output| domain(graph, output));
    let largest = domains().max().unwrap_or(1);
    counts.push(
        domains().filter(|&count| count > MOST_SHORT || count == largest).fold(0, |common, count| count.gcd(&common)),
    );
    if largest <= SMALL_OUTPUT {
        counts.push(domains().fold(0, |common, count| count.gcd(&common)));
    }
    // A thread for each short last axis resolves slices and concatenations along it at compile time.
    let chooses = nodes.iter().any(|&id| matches!(graph.node(id).op, Op::Concatenate(_) | Op::Pad(_)));
    if let Some(&last) = graph.ty(group.outputs[0]).dims.last().filter(|&&last| chooses && last <= UNROLLED) {
        counts.push(graph.ty(group.outputs[0]).count() / last);
    }
    counts.into_iter().unique().collect()
}

fn plan_with_rows(group: Group, nodes: &[NodeId], rows: usize, target: &Target, chooser: &Chooser) -> Option<Plan> {
    let graph = group.graph;
    let survey = Survey::new(group, nodes, rows, &[], target)?;
    let schedule = Schedule::choose(group, &survey, target, chooser)?;
    // On a GPU, the threads of an update may also make other updates, and elementwise outputs.
    let is_thread_to_a_row = || survey.extents().next().is_none() && !survey.roles.contains(&Role::Short);
    let can_scatter = !survey.roles.contains(&Role::Scatter)
        || group.outputs.iter().map(|&v| graph.producer_id(v)).all_equal()
        || target.has_warps() && is_thread_to_a_row() && schedule.shared_tile.is_none();
    if !can_scatter || !can_launch(&survey, &schedule) {
        return None;
    }

    let recomputes = survey.passes() > 1 && survey.extents().any(|extent| schedule.trips(extent) > 1);
    let separate = if recomputes { Some(Survey::new(group, nodes, rows, &survey.staged, target)?) } else { None };
    let keeps = match (&separate, &target.processor) {
        (Some(separate), Processor::Core(core)) => {
            cpu::keeps_rows(graph, [&survey, separate], &schedule, core, chooser)
        }
        _ => false,
    };
    let executed = separate.as_ref().filter(|_| !keeps).unwrap_or(&survey);
    let estimate = predict(graph, executed, &schedule, target);
    let kept = if keeps { survey.repeated_rows.clone() } else { Vec::new() };
    Some(Plan { estimate, inputs: Vec::new(), survey, layout: Layout::Rows { schedule, kept } })
}

fn can_launch(survey: &Survey, schedule: &Schedule) -> bool {
    let warps_per_row = schedule.lanes / schedule.lanes_in_warp();
    let shared_bytes =
        if warps_per_row > 1 { survey.accumulator_bytes * schedule.jam * schedule.slots * warps_per_row } else { 0 };
    let has_warps_for_totals = survey.totals.is_empty() || schedule.threads().is_multiple_of(WARP);
    shared_bytes <= MOST_SHARED_BYTES && has_warps_for_totals && schedule.blocks() <= Capability::MOST_BLOCKS as usize
}

fn plan_with_tiles(group: Group, nodes: &[NodeId], domain: Domain, target: &Target, chooser: &Chooser) -> Option<Plan> {
    let (survey, matmuls) = Survey::of_matmuls(group, nodes, domain, target)?;
    let (tiling, estimate) = MatmulTiling::choose(group.graph, &survey, &matmuls, target, chooser)?;
    Some(Plan { estimate, inputs: Vec::new(), survey, layout: Layout::Tiles(matmuls, tiling) })
}

fn plan_pipelined(group: Group, domain: Domain, target: &Target, chooser: &Chooser) -> Option<Plan> {
    let (survey, pipelined) = Survey::of_pipelined(group, domain, target)?;
    let (tiling, seconds) = Tiling::choose(&pipelined.gemm, target, chooser)?;
    let code = tiling.instructions(&pipelined.gemm);
    let estimate = Estimate { seconds, bytes: pipelined.gemm.bytes, code, has_matmuls: true };
    Some(Plan { estimate, inputs: Vec::new(), survey, layout: Layout::Pipelined(Box::new(pipelined), tiling) })
}

/// Whether a `[batch, m, k]` by `[batch, k, n]` matmul is so small or so skinny that its operands should go straight
/// to registers, and not through a pipeline.
pub fn suits_registers([batch, m, n, k]: [usize; 4], element_bytes: usize) -> bool {
    let is_skinny = m.min(n) <= SKINNY_SIDE || (m.min(n) <= 2 * SKINNY_SIDE && k.min(m.max(n)) <= CACHED_LENGTH);
    let work_bytes = [m, n, k, element_bytes].into_iter().fold(batch, usize::saturating_mul);
    element_bytes > 1 && (is_skinny || work_bytes <= MOST_DIRECT_WORK_BYTES)
}

/// Whether the node is a matmul that is expected to become a pipelined kernel.
pub fn is_pipelined(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Dot(_) => !suits_registers(sizes(graph, node), graph.ty(node.operands[0]).element.bytes()),
        _ => node.op.is_matmul(),
    }
}

/// The operand that a direct matmul with few rows streams, if it is large enough to count as weights.
pub fn streamed_operand(graph: &Graph, node: &Node) -> Option<Value> {
    if !matches!(node.op, Op::Dot(_)) || is_pipelined(graph, node) {
        return None;
    }
    let [_, m, n, _] = sizes(graph, node);
    let operand = node.operands[usize::from(n >= m)];
    is_streamed(m.min(n), graph.ty(operand).bytes()).then_some(operand)
}

/// A large matmul is worth trying in registers only as a link in a chain of narrow ones.
fn may_use_registers(graph: &Graph, matmul: &Node, matmuls: usize) -> bool {
    let is_taken = matches!(matmul.op, Op::Dot(_)) && graph.ty(matmul.operands[0]).element.bytes() > 1;
    let [_, m, n, k] = sizes(graph, matmul);
    is_taken && (!is_pipelined(graph, matmul) || (matmuls > 1 && m.min(n).max(k) <= MOST_CHAINED_K))
}

/// The batch, M, N and K of a matmul.
fn sizes(graph: &Graph, matmul: &Node) -> [usize; 4] {
    let dims = &graph.ty(matmul.result()).dims;
    [dims[0], dims[1], dims[2], graph.ty(matmul.operands[0]).dims[2]]
}

fn work(graph: &Graph, matmul: &Node) -> usize {
    sizes(graph, matmul).into_iter().fold(1, usize::saturating_mul)
}

impl Plan {
    /// The last matmul, if the kernel is pipelined.
    pub fn pipelined_matmul(&self) -> Option<Value> {
        let Layout::Pipelined(pipelined, _) = &self.layout else { return None };
        pipelined.matrices.iter().map(|matrix| matrix.matmul).max()
    }

    fn streams_weights_for_few_rows(&self) -> bool {
        let Layout::Tiles(matmuls, _) = &self.layout else { return false };
        !matmuls.weights.is_empty() && matmuls.domain.lines.iter().any(|&lines| lines <= SKINNY_SIDE)
    }

    /// The kernel's blocks, and the threads in each.
    pub(crate) fn launch(&self) -> (usize, usize) {
        match &self.layout {
            Layout::Tiles(matmuls, tiling) => (tiling.blocks(matmuls), tiling.threads()),
            Layout::Pipelined(pipelined, tiling) => (tiling.blocks(&pipelined.gemm), tiling.threads()),
            Layout::Rows { schedule, .. } => (schedule.blocks(), schedule.threads()),
        }
    }

    /// Whether the plan is close enough to the `best` that a test can afford to assemble and to simulate it.
    fn is_comparable_to(&self, best: &Self) -> bool {
        const FACTOR: f64 = 8.0;
        /// Code, and instructions of all threads together, that are always affordable.
        const SHORT_CODE: f64 = 2000.0;
        const LITTLE_WORK: f64 = 1e6;
        let instructions = |Self { survey: Survey { rows, work, .. }, layout, .. }: &Self| match layout {
            Layout::Rows { schedule, .. } => *rows as f64 * (schedule.lanes as f64 * work.repeated + work.spread),
            Layout::Tiles(..) | Layout::Pipelined(..) => 0.0,
        };
        self.estimate.code <= (2.0 * best.estimate.code).max(SHORT_CODE)
            && instructions(self) <= (FACTOR * instructions(best)).max(LITTLE_WORK)
    }

    /// Changes to a [general](Schedule::general) schedule, if one takes no more than `seconds`.
    fn generalise(&mut self, group: Group, seconds: f64, target: &Target) {
        if !matches!(self.layout, Layout::Rows { .. }) || !self.survey.transforms.is_empty() {
            return;
        }
        for schedule in Schedule::general(&self.survey, target).collect_vec() {
            let estimate = predict(group.graph, &self.survey, &schedule, target);
            let own = std::mem::replace(&mut self.layout, Layout::Rows { schedule, kept: Vec::new() });
            if estimate.seconds <= seconds && can_launch(&self.survey, &schedule) && self.updates_in_place(group) {
                self.estimate = estimate;
                return;
            }
            self.layout = own;
        }
    }

    /// Whether each output that is an update may be made in the memory of its target.
    fn updates_in_place(&mut self, group: Group) -> bool {
        let graph = group.graph;
        group.outputs.iter().enumerate().all(|(position, &output)| {
            let target = in_place_targets(graph, graph.producer(output)).get(graph.result_index(output));
            let target = target.map(|&target| strip_reshapes(graph, target));
            target.is_none_or(|target| (group.is_input)(target) && self.may_overwrite(position, target))
        })
    }

    /// Whether the kernel reads all that it needs of `input` before it stores the same places of an output.
    pub(crate) fn may_overwrite(&mut self, output: usize, input: Value) -> bool {
        let Self { survey, layout, .. } = self;
        let store = survey.stores[output];
        let mut reads = survey.loads.iter().filter(|load| load.value == input).map(|load| load.index).peekable();
        match (survey.roles[output], layout) {
            _ if reads.peek().is_none() => true,
            (_, Layout::Rows { schedule, .. }) if schedule.has_overlapping_tiles() => false,
            (Role::Narrow(_) | Role::Short, Layout::Rows { schedule, .. }) if schedule.is_single_phase() => true,
            (Role::Narrow(count), Layout::Rows { schedule, .. }) if schedule.lanes == 1 => {
                let is_dense = store.index == survey.indices.sum([(survey.row, count as i64)]);
                let own = if is_dense { count as i64 } else { 1 };
                reads.all(|read| {
                    read.terms == store.index.terms && (0..own).contains(&(read.constant - store.index.constant))
                })
            }
            (Role::Wide(extent, _), Layout::Rows { schedule, .. }) => {
                schedule.reads_once(extent) && reads.all(|read| read == store.index)
            }
            (Role::Tiled, Layout::Tiles(matmuls, tiling)) => {
                tiling.is_exact(matmuls) && reads.all(|read| read == store.index)
            }
            (Role::Tiled, Layout::Pipelined(pipelined, tiling)) => {
                tiling.is_exact(&pipelined.gemm) && reads.all(|read| read == store.index)
            }
            _ => false,
        }
    }
}
