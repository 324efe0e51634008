//! Follows each element that a row needs, as the emitter would, and accounts for its work and its loads.

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::WARP;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::roles::{domain, role};
use super::{Role, Staged, Survey, Traffic, Variable, Work};
use crate::access::{Start, Within};
use crate::group::{
    Group, LOADS_IN_FLIGHT, SEGMENT_COLUMNS, SERIAL_UNROLL, UNROLLED, in_place_targets, reduced_extent, searches_pieces,
};
use crate::index::{Atom, Frequency, Index, Indices};

/// The instructions of a load: these, and some for each term of its index.
const LOAD_INSTRUCTIONS: f64 = 1.0;
const TERM_INSTRUCTIONS: f64 = 0.5;
/// For a division by a constant, a remainder or a clamp in an index.
const ATOM_INSTRUCTIONS: f64 = 3.0;
const STORE_INSTRUCTIONS: f64 = 2.0;
/// For each bounds check of a pad, a concatenation or a dynamic update.
const CONDITION_INSTRUCTIONS: f64 = 3.0;
const CONSTANT_DIVISION_INSTRUCTIONS: f64 = 2.0;
/// How far apart the stores of a scatter's neighbouring threads are taken to be, in elements.
const SCATTER_STRIDE: f64 = 4.0;
/// The most elements of a [total](Survey::totals), which is more than the partial results of any split reduction.
const LONGEST_TOTAL: usize = 2048;
/// For a warp to combine a total: five shuffles and additions.
const TOTAL_INSTRUCTIONS: f64 = 10.0;
/// For each point of a transform, and each bit of its length: butterflies, twiddle factors and shared memory.
const TRANSFORM_INSTRUCTIONS: f64 = 5.0;
/// Evaluations past which a group is too large for one kernel, whatever it would save.
const MOST_EVALUATIONS: usize = 6000;

pub(crate) struct Walker<'a> {
    pub group: Group<'a>,
    pub target: &'a Target,
    pub survey: Survey,
    /// Stages from an earlier survey, if each is to have a loop of its own and share nothing with the others.
    separate: &'a [Staged],
    /// The last stage that each element depends on, and the first `reduction` that it was walked for.
    visited: FxHashMap<(Value, Index), (u32, Option<NodeId>)>,
    /// The staged reduction whose input is being walked.
    reduction: Option<NodeId>,
    columns: FxHashMap<(usize, u32), Index>,
    starts: FxHashMap<Start, Index>,
    looped: Vec<NodeId>,
    /// Elements of matmuls, whose operands are walked apart.
    pub matmuls: Vec<(Value, Index)>,
    /// Those that choose among the sources of pads and concatenations.
    pub conditions: Vec<Within>,
    /// The frequency of the innermost loop that is being walked.
    context: Frequency,
    /// The share of the elements that take the branch that is being walked.
    share: f64,
    /// How many loops that one thread runs alone are around it.
    serial_nesting: usize,
    /// Whether each thread is sure to compute runs of neighbouring elements.
    pub has_neighbours: bool,
    /// The longest reduction that a thread runs without a loop.
    pub unrolled: usize,
    /// Whether it walks a GPU's kernel of rows, which can compute [totals](Survey::totals) and transforms.
    has_gpu_rows: bool,
}

impl Survey {
    /// `None` if the group cannot be cut so.
    pub fn new(group: Group, nodes: &[NodeId], rows: usize, separate: &[Staged], target: &Target) -> Option<Self> {
        let roles = group.outputs.iter().map(|&output| role(group.graph, nodes, output, rows, target));
        let mut walker = Walker::new(group, rows, roles.collect::<Option<_>>()?, separate, target);
        walker.has_gpu_rows = target.has_warps();
        walker.visited.reserve(nodes.len() * 2);
        walker.survey.row = walker.variable(Variable::Row, rows, Frequency::ONCE);
        for (position, &output) in group.outputs.iter().enumerate() {
            walker.output(output, walker.survey.roles[position])?;
        }
        if target.has_warps() {
            walker.count_index_arithmetic();
        }
        let consistent = walker.survey.staged.iter().all(|staged| !walker.looped.contains(&staged.node));
        consistent.then_some(walker.survey)
    }
}

impl<'a> Walker<'a> {
    pub(crate) fn new(
        group: Group<'a>,
        rows: usize,
        roles: Vec<Role>,
        separate: &'a [Staged],
        target: &'a Target,
    ) -> Self {
        let survey = Survey {
            rows,
            row: Index::constant(0),
            roles,
            staged: Vec::new(),
            transforms: Vec::new(),
            windows: Vec::new(),
            totals: Vec::new(),
            accumulator_bytes: 0,
            work: Work::default(),
            loads: Vec::new(),
            stores: Vec::new(),
            repeated_rows: Vec::new(),
            indices: Indices::new(),
            variables: Vec::new(),
        };
        let (visited, reduction, columns, starts, looped, matmuls) = Default::default();
        let context = Frequency::ONCE;
        Self {
            group,
            target,
            survey,
            separate,
            visited,
            reduction,
            columns,
            starts,
            looped,
            matmuls,
            conditions: Vec::new(),
            context,
            share: 1.0,
            serial_nesting: 0,
            has_neighbours: false,
            unrolled: UNROLLED,
            has_gpu_rows: false,
        }
    }

    pub(super) fn output(&mut self, output: Value, role: Role) -> Option<()> {
        let (graph, row) = (self.group.graph, self.survey.row);
        let node = graph.producer(output);
        let (first, count) = match role {
            Role::Narrow(count) => (self.survey.indices.join(row, count, Index::constant(0)), count),
            Role::Short => (self.variable(Variable::Other, domain(graph, output), Frequency::ONCE), 1),
            Role::Wide(extent, order) => {
                let column = self.column(extent, u32::MAX);
                match order {
                    Some(reduction) => (self.survey.indices.in_order_of(graph, reduction, output, [row, column]), 1),
                    None => (self.survey.indices.join(row, extent, column), 1),
                }
            }
            Role::ColumnSums { columns, .. } => {
                let column = self.column(columns, u32::MAX);
                let index = self.survey.indices.join(row, columns, column);
                self.all(&node.operands[..node.results().len()], index)?;
                self.count(index, 1.0);
                self.context = Frequency::ONCE;
                let store = self.traffic(output, index);
                self.survey.stores.push(store);
                return Some(());
            }
            Role::Scatter => {
                let arrays = &node.operands[node.results().len()..];
                let steps = graph.ty(arrays[0]).dims[1];
                let step = self.serial_loop(Variable::Other, steps, steps);
                let index = self.survey.indices.join(row, steps, step);
                self.all(arrays, index)?;
                self.context = Frequency::ONCE;
                let store = Traffic { row_stride: SCATTER_STRIDE, ..self.traffic(output, index) };
                self.survey.stores.push(store);
                return self.survey.staged.is_empty().then_some(());
            }
            Role::Tiled | Role::InPrologue => return None,
        };
        self.elements(output, first, count)
    }

    /// Accounts for `count` neighbouring elements of an output's domain, and for storing them.
    pub(super) fn elements(&mut self, output: Value, first: Index, count: usize) -> Option<()> {
        let graph = self.group.graph;
        let node = graph.producer(output);
        for offset in 0..count as i64 {
            let mut index = first.plus(offset);
            if in_place_targets(graph, node).is_empty() {
                self.walk(output, index)?;
            } else {
                self.walk(node.operands[1], index)?;
                let (starts, _) = self.starts(node, index)?;
                index = self.survey.indices.window_source(graph, node, index, &starts);
            }
            self.count(index, STORE_INSTRUCTIONS);
            if offset == 0 {
                let store = self.traffic(output, index);
                self.survey.stores.push(store);
            }
        }
        self.context = Frequency::ONCE;
        Some(())
    }

    /// Accounts for one element, and returns the last stage that it depends on.
    pub(crate) fn walk(&mut self, value: Value, index: Index) -> Option<u32> {
        if let Some(&(stage, reduction)) = self.visited.get(&(value, index)) {
            if reduction != self.reduction && self.target.threads_are_vector_lanes() {
                self.note_repeat(value, index);
            }
            return Some(stage);
        }
        if self.visited.len() > MOST_EVALUATIONS || self.survey.indices.is_too_long(index) {
            return None;
        }
        let stage = if (self.group.is_input)(value) {
            let load = self.traffic(value, index);
            self.survey.loads.push(load);
            self.count(index, self.load_instructions(index));
            0
        } else {
            self.compute(value, index)?
        };
        self.visited.insert((value, index), (stage, self.reduction));
        Some(stage)
    }

    pub(super) fn load_instructions(&self, index: Index) -> f64 {
        LOAD_INSTRUCTIONS + self.survey.indices.terms(index).count() as f64 * TERM_INSTRUCTIONS
    }

    /// Accounts for each division, remainder and clamp that the address of some load needs.
    fn count_index_arithmetic(&mut self) {
        let (mut pending, mut seen) =
            (self.survey.loads.iter().map(|load| load.index).collect_vec(), FxHashSet::default());
        while let Some(index) = pending.pop() {
            for (atom, _) in self.survey.indices.terms(index).filter(|&(atom, _)| seen.insert(atom)).collect_vec() {
                let (operand, instructions) = match atom {
                    Atom::Variable(_) => continue,
                    Atom::Div(operand, by) | Atom::Rem(operand, by) if by.count_ones() == 1 => (operand, 1.0),
                    Atom::Div(operand, _) | Atom::Rem(operand, _) | Atom::Clamp(operand, ..) => {
                        (operand, ATOM_INSTRUCTIONS)
                    }
                };
                self.count(operand, instructions);
                pending.push(operand);
            }
        }
    }

    fn note_repeat(&mut self, mut value: Value, index: Index) {
        let (Group { graph, is_input, .. }, survey) = (self.group, &mut self.survey);
        while !is_input(value) && matches!(graph.producer(value).op, Op::Reshape(_)) {
            value = graph.producer(value).operands[0];
        }
        let extent = graph.ty(value).count() / survey.rows;
        let Some(&column) = self.columns.get(&(extent, 0)) else { return };
        let is_computed = !is_input(value) && !graph.producer(value).op.is_view();
        if is_computed
            && index == survey.indices.join(survey.row, extent, column)
            && !survey.repeated_rows.contains(&value)
        {
            survey.repeated_rows.push(value);
        }
    }

    fn compute(&mut self, value: Value, index: Index) -> Option<u32> {
        let graph = self.group.graph;
        let node = graph.producer(value);
        match &node.op {
            _ if value != node.result() => self.walk(node.result(), index),
            _ if !in_place_targets(graph, node).is_empty() => None,
            Op::Constant(_) => Some(0),
            Op::Iota { .. } => {
                self.count(index, 1.0);
                Some(0)
            }
            Op::DynamicSlice(_) | Op::Gather { .. } => {
                let (starts, stage) = self.starts(node, index)?;
                let source = self.survey.indices.window_source(graph, node, index, &starts);
                Some(self.walk(node.operands[0], source)?.max(stage))
            }
            Op::Pad(_) | Op::Concatenate(_) | Op::DynamicUpdateSlice => {
                let (starts, mut stage) =
                    if node.op == Op::DynamicUpdateSlice { self.starts(node, index)? } else { Default::default() };
                let (choices, outside) = (self.survey.indices.choices(graph, node, index, &starts), self.share);
                if searches_pieces(graph, node, choices.len()) {
                    self.count(index, CONDITION_INSTRUCTIONS * (choices.len() as f64).log2());
                    self.share /= choices.len() as f64;
                }
                for choice in choices {
                    self.count(index, CONDITION_INSTRUCTIONS * choice.conditions.len() as f64);
                    self.conditions.extend(choice.conditions);
                    stage = stage.max(self.walk(choice.value, choice.index)?);
                }
                self.share = outside;
                Some(stage)
            }
            Op::Reduce { body, .. } => self.reduction(graph.producer_id(value), body, index),
            Op::SegmentedReduce(body) => self.segmented_reduction(node, body, index),
            Op::Dot(_) | Op::RaggedDot(_) => {
                self.matmuls.push((value, index));
                Some(0)
            }
            Op::Dft(_) => self.transform(graph.producer_id(value), index),
            op if op.is_view() => {
                self.survey.windows.extend(matches!(op, Op::Windows(_)).then(|| graph.producer_id(value)));
                let source = self.survey.indices.view_source(graph, node, index);
                self.walk(node.operands[0], source)
            }
            Op::Binary(BinaryOp::Div)
                if graph.splat(node.operands[1]).is_some() && graph.ty(value).element.is_float() =>
            {
                self.count(index, CONSTANT_DIVISION_INSTRUCTIONS);
                self.all(&node.operands, index)
            }
            op => {
                let cost = if self.has_neighbours { Target::paired_op_cost } else { Target::op_cost };
                self.count(index, cost(self.target, op, graph.ty(value).element));
                self.all(&node.operands, index)
            }
        }
    }

    fn reduction(&mut self, id: NodeId, body: &Graph, index: Index) -> Option<u32> {
        let (graph, rows, row) = (self.group.graph, self.survey.rows, self.survey.row);
        let node = graph.node(id);
        let (inputs, initial) = node.operands.split_at(node.results().len());
        let (extent, count) = (reduced_extent(graph, node), graph.ty(node.result()).count());
        let mut stage = self.all(initial, Index::constant(0))?;
        let mut gather = |walker: &mut Self, index: Index, position: Index| {
            let source = walker.survey.indices.reduction_source(graph, node, index, position);
            walker.count(source, walker.region_cost(body));
            stage = stage.max(walker.all(inputs, source)?);
            Some(stage)
        };
        if extent <= self.unrolled {
            return (0..extent as i64).try_fold(0, |_, position| gather(self, index, Index::constant(position)));
        }

        let (outside, results_per_row) = (self.context, count / rows);
        let is_local = count % rows == 0
            && results_per_row <= UNROLLED
            && self.survey.indices.div(index, results_per_row as i64) == row;
        let stage = if !is_local && count == 1 && extent <= LONGEST_TOTAL && self.has_gpu_rows {
            let turns = extent.div_ceil(WARP);
            self.context = Frequency { per_row: turns as u64, spread: false };
            let position = self.variable(Variable::Other, extent, self.context);
            self.survey.work.repeated_trips += (SERIAL_UNROLL * turns.div_ceil(LOADS_IN_FLIGHT)) as f64;
            self.count(index, TOTAL_INSTRUCTIONS);
            self.serial_nesting += 1;
            let stage = gather(self, index, position)?;
            self.serial_nesting -= 1;
            self.survey.totals.push(id);
            stage
        } else if !is_local {
            self.looped.push(id);
            let position = self.serial_loop(Variable::Other, extent, extent);
            self.survey.work.has_lone_loops = true;
            self.serial_nesting += 1;
            let stage = gather(self, index, position)?;
            self.serial_nesting -= 1;
            stage
        } else if let Some(staged) = self.survey.staged.iter().find(|staged| staged.node == id) {
            staged.stage
        } else {
            let pass = self.separate.iter().find(|staged| staged.node == id).map_or(0, |staged| staged.stage);
            let column = self.column(extent, pass);
            let first = self.survey.indices.join(row, results_per_row, Index::constant(0));
            let outer = self.reduction.replace(id);
            let stage =
                1 + (0..results_per_row as i64).try_fold(0, |_, offset| gather(self, first.plus(offset), column))?;
            self.reduction = outer;
            self.survey.accumulator_bytes +=
                results_per_row * node.results().map(|v| graph.ty(v).element.bytes().max(4)).sum::<usize>();
            self.survey.staged.push(Staged { node: id, stage, extent, results_per_row });
            stage
        };
        self.context = outside;
        Some(stage)
    }

    /// Only its own row may read a line of a transform.
    fn transform(&mut self, id: NodeId, index: Index) -> Option<u32> {
        let (graph, row, outside) = (self.group.graph, self.survey.row, self.context);
        let (node, dims) = (graph.node(id), &graph.ty(graph.node(id).result()).dims);
        if !self.has_gpu_rows
            || dims[0] * dims[2] != self.survey.rows
            || self.survey.indices.line_and_position(dims, index).0 != row
        {
            return None;
        }
        self.count(index, LOAD_INSTRUCTIONS + ATOM_INSTRUCTIONS);
        if let Some(staged) = self.survey.transforms.iter().find(|staged| staged.node == id) {
            return Some(staged.stage);
        }
        let column = self.column(dims[1], u32::MAX);
        let source = self.survey.indices.in_line(dims, [row, column]);
        let stage = 1 + self.all(&node.operands[..2], source)?;
        self.count(source, TRANSFORM_INSTRUCTIONS * (dims[1] as f64).log2());
        if let Some(&twiddles) = node.operands.get(2) {
            self.walk(twiddles, Index::constant(0))?;
        }
        self.survey.transforms.push(Staged { node: id, stage, extent: dims[1], results_per_row: dims[1] });
        self.context = outside;
        Some(stage)
    }

    fn segmented_reduction(&mut self, node: &Node, body: &Graph, index: Index) -> Option<u32> {
        let (graph, count, outside) = (self.group.graph, node.results().len(), self.context);
        let (dims, length) = (&graph.ty(node.result()).dims, graph.ty(node.operands[count]).dims[0]);
        let coordinates = self.survey.indices.coordinates(index, dims);
        // Segments differ in length, so inside another loop the longest could hold up the whole kernel.
        if self.serial_nesting > 0 {
            return None;
        }
        // A lane of a row would reduce a segment of its own, apart from the neighbours that read the same lines.
        if self.context.spread
            && self.survey.probe(coordinates[0], 0, i64::MAX) != self.survey.probe(coordinates[0], 0, 0)
            && dims[1] > 1
        {
            return None;
        }
        self.survey.work.has_uneven_loops |= length > 2 * dims[0];
        self.survey.work.has_lone_loops |= !dims[1].is_multiple_of(SEGMENT_COLUMNS);
        let stage =
            self.all(&node.operands[..count], index)?.max(self.all(&node.operands[2 * count..], coordinates[0])?);
        let position = self.serial_loop(Variable::Loaded(coordinates[0]), length, length.div_ceil(dims[0]).max(2));
        let source = self.survey.indices.join(position, dims[1], coordinates[1]);
        self.count(source, self.region_cost(body));
        self.serial_nesting += 1;
        let stage = stage.max(self.all(&node.operands[count..2 * count], source)?);
        self.serial_nesting -= 1;
        self.context = outside;
        Some(stage)
    }

    pub(super) fn all(&mut self, values: &[Value], index: Index) -> Option<u32> {
        values.iter().try_fold(0, |stage, &value| Some(stage.max(self.walk(value, index)?)))
    }

    fn starts(&mut self, node: &Node, index: Index) -> Option<(SmallVec<[Index; 4]>, u32)> {
        let (mut coordinates, mut stage) = (SmallVec::new(), 0);
        for start in self.survey.indices.starts(self.group.graph, node, index) {
            stage = stage.max(self.walk(start.value, start.index)?);
            if !self.starts.contains_key(&start) {
                self.survey.variables.push(Variable::Loaded(start.index));
                self.starts.insert(start, self.survey.indices.loaded(start.index, start.greatest + 1));
            }
            coordinates.push(self.starts[&start]);
        }
        Some((coordinates, stage))
    }

    /// Enters a loop over a row's columns.
    pub(super) fn column(&mut self, extent: usize, pass: u32) -> Index {
        let key = (extent, if self.separate.is_empty() { 0 } else { pass });
        self.context = Frequency { per_row: extent as u64, spread: true };
        if !self.columns.contains_key(&key) {
            let column = self.variable(Variable::Column, extent, self.context);
            self.columns.insert(key, column);
        }
        self.columns[&key]
    }

    /// Enters a loop that one thread runs alone, `trips` times on average.
    fn serial_loop(&mut self, kind: Variable, extent: usize, trips: usize) -> Index {
        self.context.per_row = self.context.per_row.saturating_mul(trips as u64);
        let work = &mut self.survey.work;
        if extent > 1 {
            *(if self.context.spread { &mut work.spread_trips } else { &mut work.repeated_trips }) +=
                self.context.per_row as f64;
        }
        self.variable(kind, extent, self.context)
    }

    pub(crate) fn variable(&mut self, kind: Variable, extent: usize, frequency: Frequency) -> Index {
        self.survey.variables.push(kind);
        self.survey.indices.variable(extent, frequency)
    }

    pub(super) fn count(&mut self, index: Index, instructions: f64) {
        let (frequency, work) = (self.survey.indices.frequency(index), &mut self.survey.work);
        let (executed, code) = if frequency.spread {
            (&mut work.spread, &mut work.column_code)
        } else {
            (&mut work.repeated, &mut work.row_code)
        };
        *executed += instructions * self.share * frequency.per_row as f64;
        *code += instructions;
    }

    fn region_cost(&self, region: &Graph) -> f64 {
        let ops = region.nodes().filter(|(_, node)| node.op.is_elementwise());
        ops.map(|(_, node)| self.target.op_cost(&node.op, region.ty(node.result()).element)).sum()
    }

    pub(super) fn traffic(&self, value: Value, index: Index) -> Traffic {
        /// The strides are means over this many neighbours.
        const STEPS: i64 = 3;
        let survey = &self.survey;
        let (frequency, origin) = (survey.indices.frequency(index), survey.probe(index, 0, 0));
        let stride =
            |row: i64, column: i64| (survey.probe(index, row, column) - origin).abs() as f64 / (row + column) as f64;
        Traffic {
            value,
            index,
            frequency,
            share: self.share,
            element_bytes: self.group.graph.ty(value).element.bytes(),
            row_stride: stride((survey.rows as i64 - 1).clamp(1, STEPS), 0),
            column_stride: if frequency.spread { stride(0, STEPS) } else { 0.0 },
        }
    }
}
