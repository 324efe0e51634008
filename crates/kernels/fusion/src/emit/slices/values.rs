//! Computes a slice's stored values, and keeps its threads in step.

use std::iter::repeat_n;

use cranelift_entity::{EntitySet, SecondaryMap};
use ferrox_ir::{ElementType, Graph, Node, NodeId, Op, Value};
use ferrox_kernel_ir::{Array, Reg, Regs, WARP};
use itertools::{Itertools, izip};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::arrays::Spare;
use super::spread::matrix_sides;
use super::{IN_REGISTERS, Obstacle, REPLICATED, Slices};
use crate::access::Within;
use crate::emit::memory::{Memory, Place};
use crate::emit::rows::reduce_with_lanes;
use crate::group::{Group, UNROLLED, in_place_targets, is_fusible, reduced_extent, strip_reshapes};
use crate::index::Index;
use crate::roots::{Seeds, roots};

/// A value is not stored if its readers take no more than one in this many of its elements, such as its diagonal.
const SPARSELY_READ: usize = 2;
/// Loads that a thread has in flight together, when it copies a value.
const COPIED_TOGETHER: usize = 8;
/// The ops of a value that is little more than a copy.
const MOST_OPS_IN_COPY: usize = 16;
/// Each warp computes a reduction of up to this many elements for itself, which needs no barrier.
const MOST_REDUCED_BY_WARP: usize = 2 * WARP;

#[derive(Clone)]
pub(super) struct Region {
    stored: EntitySet<NodeId>,
    /// The updates of small arrays that stay in global memory because only windows of them are used, such as a scan's outputs.
    logs: EntitySet<NodeId>,
    /// The last stored node that needs each value; `None` if the region's results do.
    last_readers: SecondaryMap<Value, Option<NodeId>>,
    /// The arrays that the region may overwrite.
    owned: FxHashSet<Array>,
    /// The arrays that it has taken, each with the last value that was left there.
    taken: Vec<(Spare, Value)>,
}

impl Region {
    /// Windows of up to `longest_window` elements are stored, and so are the updates of the `logs`.
    pub fn new(graph: &Graph, owned: FxHashSet<Array>, longest_window: usize, logs: EntitySet<NodeId>) -> Self {
        let Seeds { roots: mut stored, pinned, .. } = roots(graph);
        // How many of each value's elements its readers will ask for, with repeats.
        let mut wanted = SecondaryMap::<Value, usize>::new();
        let (mut last_readers, mut is_read, mut is_operand) = (SecondaryMap::new(), EntitySet::new(), EntitySet::new());
        is_read.extend(graph.results().iter().copied());
        for (id, node) in graph.nodes().rev() {
            let in_place = in_place_targets(graph, node);
            if matches!(node.op, Op::Parameter(..)) {
                stored.remove(id);
            } else if logs.contains(id) {
                stored.insert(id);
            } else if matches!(node.op, Op::DynamicSlice(_) | Op::Gather { .. })
                && graph.ty(node.result()).count() <= longest_window
            {
                // Read at once, the window no longer stands in the way of an update of the array.
                stored.insert(id);
            } else if is_fusible(&node.op)
                && in_place.is_empty()
                && node.results().all(|result| !is_operand.contains(result))
            {
                // What is only a result is computed straight into its destination.
                stored.remove(id);
            } else if node.op.is_elementwise()
                && !pinned.contains(node.result())
                && wanted[node.result()] <= graph.ty(node.result()).count() / SPARSELY_READ
            {
                stored.remove(id);
            }
            let computed = |result| match stored.contains(id) || pinned.contains(result) {
                true => graph.ty(result).count(),
                false => wanted[result],
            };
            let computed = node.results().map(computed).max().unwrap_or(0);
            for &operand in &node.operands {
                let takes_one_each = node.op.is_elementwise()
                    || node.op.is_view()
                    || matches!(node.op, Op::Gather { .. } | Op::DynamicSlice(_));
                wanted[operand] =
                    wanted[operand].saturating_add(if takes_one_each { computed } else { graph.ty(operand).count() });
            }
            let reader = if stored.contains(id) {
                Some(id)
            } else {
                latest(node.results().filter(|&v| is_read.contains(v)).map(|v| last_readers[v]))
            };
            for &operand in &node.operands {
                is_operand.insert(operand);
                last_readers[operand] =
                    if is_read.insert(operand) { reader } else { latest([reader, last_readers[operand]]) };
            }
        }
        Self { stored, logs, last_readers, owned, taken: Vec::new() }
    }

    pub fn is_stored(&self, id: NodeId) -> bool {
        self.stored.contains(id)
    }

    pub fn take(&mut self, spare: Spare, value: Value) {
        self.owned.insert(spare.0);
        self.taken.push((spare, value));
    }

    /// Notes that `array` now holds `value`.
    pub fn pass_on(&mut self, array: Array, value: Value) {
        self.taken.iter_mut().filter(|(spare, _)| spare.0 == array).for_each(|taken| taken.1 = value);
    }

    /// The arrays whose values `reader` was the last to need.
    pub fn give_up(&mut self, reader: NodeId) -> impl Iterator<Item = Spare> {
        let (last_readers, owned) = (&self.last_readers, &mut self.owned);
        let is_spent =
            move |(spare, value): &mut (Spare, Value)| last_readers[*value] == Some(reader) && owned.remove(&spare.0);
        self.taken.extract_if(.., is_spent).map(|(spare, _)| spare)
    }

    pub fn into_arrays(self) -> impl Iterator<Item = Spare> {
        self.taken.into_iter().map(|(spare, _)| spare)
    }
}

/// Elements in rows, each of which some `lanes` take together.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    rows: usize,
    columns: usize,
    lanes: usize,
}

impl Shares {
    fn flat(count: usize) -> Self {
        Self { rows: count, columns: 1, lanes: 1 }
    }
}

/// The condition and the new values of a dynamic update that otherwise puts back what was there. Such an update need not
/// wait to load that.
fn conditional_window(graph: &Graph, update: &Node) -> Option<(Value, Value)> {
    let &[condition, new, old] = graph.operands_of(strip_reshapes(graph, update.operands[1]), &Op::Select)? else {
        return None;
    };
    let old =
        graph.operands_of(strip_reshapes(graph, old), &Op::DynamicSlice(graph.ty(update.operands[1]).dims.clone()))?;
    (old[0] == update.operands[0] && old[1..] == update.operands[2..]).then_some((condition, new))
}

fn latest(readers: impl IntoIterator<Item = Option<NodeId>>) -> Option<NodeId> {
    readers.into_iter().collect::<Option<Vec<_>>>()?.into_iter().max()
}

impl Slices<'_> {
    /// Computes a node that is not control flow, and says where its results are.
    pub(super) fn store(&mut self, region: &mut Region, id: NodeId, node: &Node) -> Result<Vec<Place>, Obstacle> {
        let (graph, results) = (self.e.graph, node.results().collect_vec());
        match &node.op {
            Op::Constant(literal) if literal.ty().count() <= IN_REGISTERS * 4 => {
                let constant =
                    |at| ferrox_elementwise::constant(&mut self.e.b, literal.ty().element, literal.bits_at(at) as u64);
                return Ok(vec![Place::Registers((0..literal.ty().count()).map(constant).collect())]);
            }
            Op::Barrier => {
                // Its results are other names for the same memory, whose last use is then not known.
                let places = node.operands.iter().map(|&operand| self.place(operand)).collect_vec();
                node.operands
                    .iter()
                    .filter_map(|&operand| self.memory_of(operand))
                    .for_each(|memory| _ = region.owned.remove(&memory.array));
                return Ok(places);
            }
            op if !is_fusible(op) => {
                return Err(
                    "it holds a large constant or an op that does not fuse, such as a long sort or a library call",
                );
            }
            _ => {}
        }
        if let Some(places) = self.store_lines(region, node)? {
            return Ok(places);
        }
        let targets = if region.logs.contains(id) { &node.operands[..1] } else { in_place_targets(graph, node) };
        if !targets.is_empty() {
            return self.update(region, id, node, targets);
        }
        let read = self.before_reading(&results)?;
        if self.has_warps()
            && matches!(node.op, Op::Reduce { .. })
            && self.is_replicated(results[0])
            && reduced_extent(graph, node) > UNROLLED
        {
            return Ok(self.reduce_together(id, node));
        }
        if self.is_replicated(results[0]) {
            let elements = |&result: &Value| {
                (0..graph.ty(result).count()).map(|at| self.e.element(result, Index::constant(at as i64))).collect()
            };
            return Ok(results.iter().map(elements).map(Place::Registers).collect());
        }
        let homes: Vec<_> = results.iter().map(|&result| self.fresh(region, result)).try_collect()?;
        self.fill(&results, read, &homes);
        Ok(homes.into_iter().map(Place::Memory).collect())
    }

    fn reduce_together(&mut self, id: NodeId, node: &Node) -> Vec<Place> {
        let (graph, warps) = (self.e.graph, self.threads / WARP);
        let mut totals = node.results().flat_map(|result| repeat_n(graph.ty(result).element, graph.ty(result).count()));
        let is_shared_by_warps = warps > 1
            && reduced_extent(graph, node) > MOST_REDUCED_BY_WARP
            && totals.all(|element| self.arrays.reserve(element, warps).is_some());
        let lanes = if is_shared_by_warps { self.threads } else { WARP };
        let lane = self.e.indices.rem(self.lane, lanes as i64);
        self.shares_totals |= is_shared_by_warps;
        reduce_with_lanes(&mut self.e, id, lanes, lane)
    }

    /// Fresh memory that holds the value.
    pub(super) fn copy(&mut self, region: &mut Region, value: Value) -> Result<Memory, Obstacle> {
        let (read, copy) = (self.before_reading(&[value])?, self.fresh(region, value)?);
        self.fill(&[value], read, std::slice::from_ref(&copy));
        Ok(copy)
    }

    fn update(
        &mut self,
        region: &mut Region,
        id: NodeId,
        node: &Node,
        targets: &[Value],
    ) -> Result<Vec<Place>, Obstacle> {
        let (graph, sources) = (self.e.graph, &node.operands[targets.len()..]);
        let read = self.before_reading(sources)?;
        let mut homes = Vec::new();
        for &target in targets {
            let home = self.spent(region, id, target).filter(|memory| !read.contains(&memory.array));
            homes.push(home.map_or_else(|| self.copy(region, target), Ok)?);
        }
        self.before_writing(&homes.iter().map(|home| home.array).collect_vec());
        self.read.extend(read);
        if node.op == Op::DynamicUpdateSlice {
            let (condition, window) =
                conditional_window(graph, node).map_or((None, sources[0]), |(holds, new)| (Some(holds), new));
            self.for_each_element(graph.ty(window).count(), |slices, index, exists| {
                let (place, value) = (slices.e.window_source(node, index), slices.e.element(window, index));
                let holds = condition.map_or(slices.e.always, |condition| slices.e.element(condition, index));
                let writes = slices.e.b.and(exists, holds);
                slices.write(&homes[0], graph.ty(window).element, place, value, writes);
            });
        } else if homes.iter().any(|home| self.is_common(home.array)) {
            return Err("its slices all update one array");
        } else {
            self.for_each_element(graph.ty(sources[0]).dims[0], |slices, lane, exists| {
                slices.e.scatter(node, lane, exists, &homes, false)
            });
        }
        Ok(homes.into_iter().map(Place::Memory).collect())
    }

    pub(super) fn fill(&mut self, values: &[Value], read: Vec<Array>, homes: &[Memory]) {
        self.before_writing(&homes.iter().map(|home| home.array).collect_vec());
        // A barrier there comes before these reads, and so does not cover them.
        self.read.extend(read);
        let (graph, ops) = (self.e.graph, self.group(values).0);
        let is_copy = ops.len() <= MOST_OPS_IN_COPY && ops.iter().all(|&id| graph.node(id).op.regions().is_empty());
        let together = if is_copy && self.e.target.has_warps() { COPIED_TOGETHER } else { 1 };
        self.for_elements(self.shares(values[0]), together, |slices, shares| {
            let elements = shares.iter().map(|&(index, _)| slices.e.all_elements(values, index)).collect_vec();
            for (&(index, exists), elements) in shares.iter().zip(elements) {
                for (&value, reg, home) in izip!(values, elements, homes) {
                    slices.write(home, graph.ty(value).element, index, reg, exists);
                }
            }
        });
    }

    /// The nodes that computing `values` would evaluate, and the stored values that those read.
    pub(super) fn group(&self, values: &[Value]) -> (Vec<NodeId>, Vec<Value>) {
        Group { graph: self.e.graph, outputs: values, is_input: &|value| self.e.places.contains_key(&value) }.contents()
    }

    /// The memory of `value`, if the region may overwrite it and nothing after `reader`, nor that twice, needs it.
    pub(super) fn spent(&self, region: &Region, reader: NodeId, value: Value) -> Option<Memory> {
        let (graph, memory) = (self.e.graph, self.memory_of(value)?);
        let sharers = graph
            .node(reader)
            .operands
            .iter()
            .filter(|&&operand| self.memory_of(operand).is_some_and(|at| at.array == memory.array));
        let is_last_use = region.last_readers[strip_reshapes(graph, value)] == Some(reader) && sharers.count() == 1;
        (is_last_use && region.owned.contains(&memory.array)).then(|| memory.clone())
    }

    pub(super) fn is_replicated(&self, value: Value) -> bool {
        self.e.graph.ty(value).count() <= if self.threads == 1 { IN_REGISTERS } else { REPLICATED }
    }

    /// Where a stored value, or a reshape of one, is.
    pub(super) fn place(&self, value: Value) -> Place {
        self.e.places[&strip_reshapes(self.e.graph, value)].clone()
    }

    pub(super) fn memory_of(&self, value: Value) -> Option<&Memory> {
        if let Place::Memory(memory) = self.e.places.get(&strip_reshapes(self.e.graph, value))? {
            Some(memory)
        } else {
            None
        }
    }

    /// How the threads share out the elements of a value. Each keeps to one column of a matrix, if few are then idle,
    /// because that needs no division.
    pub(super) fn shares(&self, value: Value) -> Shares {
        let ty = self.e.graph.ty(value);
        match matrix_sides(ty).map(|[rows, columns]| (rows, columns, columns.next_power_of_two())) {
            Some((rows, columns, lanes)) if self.has_warps() && lanes <= self.threads && 3 * columns >= 2 * lanes => {
                Shares { rows, columns, lanes }
            }
            _ => Shares::flat(ty.count()),
        }
    }

    pub(super) fn turns(&self, shares: Shares) -> usize {
        shares.rows.div_ceil(self.threads / shares.lanes)
    }

    /// The element that this thread takes at a turn, and whether there is one.
    pub(super) fn share_of(&mut self, Shares { rows, columns, lanes }: Shares, turn: Index) -> (Index, Reg) {
        let (first_row, column) =
            (self.e.indices.div(self.lane, lanes as i64), self.e.indices.rem(self.lane, lanes as i64));
        let row = self.e.indices.join(turn, self.threads / lanes, first_row);
        let [(row, has_row), (column, has_column)] = [(row, rows), (column, columns)]
            .map(|(index, size)| (self.e.indices.confine(index, size), self.e.holds(Within { index, size })));
        (self.e.indices.join(row, columns, column), self.e.b.and(has_row, has_column))
    }

    fn for_each_element(&mut self, count: usize, mut body: impl FnMut(&mut Self, Index, Reg)) {
        self.for_elements(Shares::flat(count), 1, |slices, shares| body(slices, shares[0].0, shares[0].1));
    }

    /// Calls `body` with up to `together` of the thread's [shares](Self::share_of) at a time.
    fn for_elements(&mut self, all: Shares, together: usize, mut body: impl FnMut(&mut Self, &[(Index, Reg)])) {
        let turns = self.turns(all);
        let trips = turns.div_ceil(together);
        let together = turns.div_ceil(trips);
        let mut take_turns = |slices: &mut Self, trip| {
            let first = slices.e.indices.join(trip, together, Index::constant(0));
            let shares = (0..together as i64).map(|turn| slices.share_of(all, first.plus(turn))).collect_vec();
            body(slices, &shares);
        };
        if if self.threads == 1 { turns <= IN_REGISTERS } else { trips <= 2 } {
            return (0..trips).for_each(|trip| take_turns(self, Index::constant(trip as i64)));
        }
        let (start, end) = (self.e.integer(0), self.e.integer(trips));
        let (counter, trip) = self.e.b.begin_range(start, end);
        let trip = self.e.bind(trip, trips);
        take_turns(self, trip);
        self.e.b.end_range(counter, 1);
    }

    pub(super) fn write(&mut self, memory: &Memory, element: ElementType, index: Index, value: Reg, exists: Reg) {
        let is_writer = self
            .common
            .iter()
            .filter(|(array, _)| *array == memory.array)
            .fold(exists, |all, &(_, first)| self.e.b.and(all, first));
        let place = self.e.locate(memory, index);
        let (address, stored): (_, Regs) = (
            self.e.address(memory.array, place),
            smallvec![ferrox_elementwise::to_storage(&mut self.e.b, element, value)],
        );
        self.e.b.when(is_writer, |b| b.store(address, &stored));
    }

    pub(super) fn is_common(&self, array: Array) -> bool {
        self.common.iter().any(|(other, _)| *other == array)
    }

    /// Waits for whatever computing `values` will read, and returns those arrays.
    pub(super) fn before_reading(&mut self, values: &[Value]) -> Result<Vec<Array>, Obstacle> {
        let arrays = self
            .group(values)
            .1
            .into_iter()
            .filter_map(|input| self.memory_of(input))
            .filter(|memory| memory.changes)
            .map(|memory| memory.array)
            .collect_vec();
        if arrays.iter().any(|&array| self.is_common(array)) {
            return Err("its slices all update and read one array");
        }
        if arrays.iter().any(|array| self.written.contains(array)) {
            self.synchronize();
        }
        self.read.extend(&arrays);
        Ok(arrays)
    }

    pub(super) fn before_writing(&mut self, arrays: &[Array]) {
        if arrays.iter().any(|array| self.read.contains(array) || self.written.contains(array)) {
            self.synchronize();
        }
        self.written.extend(arrays);
    }

    pub(super) fn synchronize(&mut self) {
        if self.threads > 1 && (self.shares_totals || !self.written.is_empty() || !self.read.is_empty()) {
            self.e.b.barrier();
        }
        self.shares_totals = false;
        self.written.clear();
        self.read.clear();
    }
}
