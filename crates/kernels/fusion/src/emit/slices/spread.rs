//! Keeps a matrix that a loop carries in registers: each thread has one *line* of it, which is a row or a column.
//!
//! That suits the steps of a factorisation. One thread *publishes* its line in shared memory, and every thread then
//! updates its own from that. The loop is emitted for rows and for columns, and the shorter code is kept. If some thread
//! needs another's line in both, the matrix lies in shared memory like any other value.

use ferrox_ir::{Graph, Node, Op, TensorType, Value};
use ferrox_kernel_ir::{Reg, WARP};
use itertools::Itertools;

use super::values::Region;
use super::{Obstacle, Slices};
use crate::access::Within;
use crate::emit::memory::{Lines, Memory, Place};
use crate::group::UNROLLED;
use crate::index::Index;

/// The registers of a thread that may hold lines. It has 255, and needs some for a published line.
pub const MOST_LINE_WORDS: usize = 128;

/// The rows and columns of a value that has only those axes, if they are too long to unroll and short enough for a line.
pub(super) fn matrix_sides(ty: &TensorType) -> Option<[usize; 2]> {
    let sides: [usize; 2] = ty.dims.iter().copied().filter(|&size| size > 1).collect_array()?;
    sides.iter().all(|side| (UNROLLED + 1..=MOST_LINE_WORDS).contains(side)).then_some(sides)
}

/// The positions of the matrices that a loop's `body` carries, and each way in which so many `threads` could hold them.
pub fn spread_carries(body: &Graph, threads: usize) -> (Vec<usize>, Vec<Lines>) {
    let ty = |carry: usize| body.ty(body.results()[carry]);
    let carries = (0..body.results().len()).filter(|&carry| matrix_sides(ty(carry)).is_some()).collect_vec();
    let words: usize = carries.iter().map(|&carry| ty(carry).element.bytes().div_ceil(4)).sum();
    let ways = match carries.iter().filter_map(|&carry| matrix_sides(ty(carry))).all_equal_value() {
        Ok([rows, columns]) if !body.nodes().any(|(_, node)| node.op.is_control_flow()) => {
            vec![
                Lines { count: columns, length: rows, are_rows: false },
                Lines { count: rows, length: columns, are_rows: true },
            ]
        }
        _ => Vec::new(),
    };
    let fits =
        |lines: &Lines| threads == lines.count.next_power_of_two().max(WARP) && lines.length * words <= MOST_LINE_WORDS;
    (carries, ways.into_iter().filter(fits).collect())
}

impl Slices<'_> {
    /// The index of each element of the thread's line. A thread past the last line repeats that one.
    pub(super) fn own_line(&mut self, lines: Lines) -> Vec<Index> {
        let line = self.e.indices.confine(self.lane, lines.count);
        (0..lines.length as i64).map(|at| lines.index(&mut self.e.indices, line, Index::constant(at))).collect()
    }

    pub(super) fn spread_place(&mut self, lines: Lines, elements: Vec<Reg>) -> Place {
        Place::Spread { lines, own: self.e.indices.confine(self.lane, lines.count), elements: elements.into() }
    }

    /// Computes a node of a loop with spread matrices, if it is another such matrix or one line of one.
    pub(super) fn store_lines(&mut self, region: &mut Region, node: &Node) -> Result<Option<Vec<Place>>, Obstacle> {
        let (graph, results) = (self.e.graph, node.results().collect_vec());
        let Some(lines) = self.lines_read(&results) else { return Ok(None) };
        let is_matrix = |value: Value| graph.ty(value).count() == lines.count * lines.length;
        if is_matrix(results[0]) && !matches!(node.op, Op::Update(_)) {
            self.before_reading(&results)?;
            let line = self.own_line(lines);
            let place = |&result: &Value| {
                let elements = line.iter().map(|&index| self.e.element(result, index)).collect();
                self.spread_place(lines, elements)
            };
            return Ok(Some(results.iter().map(place).collect()));
        }
        let is_window = matches!(node.op, Op::DynamicSlice(_) | Op::Gather { .. });
        if !is_window || !is_matrix(node.operands[0]) || graph.ty(results[0]).count() != lines.length {
            return Ok(None);
        }
        let read = self.before_reading(&results)?;
        let owner = |at: i64| {
            let source = self.e.window_source(node, Index::constant(at));
            let (line, position) = lines.locate(&mut self.e.indices, source);
            (position == Index::constant(at)).then_some(line)
        };
        let Ok(Some(owner)) = (0..lines.length as i64).map(owner).all_equal_value() else { return Ok(None) };
        let home = self.fresh(region, results[0])?;
        self.before_writing(&[home.array]);
        self.read.extend(read);
        let distance = self.e.indices.sum([(self.lane, 1), (owner, -1)]);
        let (is_owner, line) = (self.e.holds(Within { index: distance, size: 1 }), self.own_line(lines));
        let elements = line.into_iter().zip(0..).map(|(index, at)| (Index::constant(at), index)).collect();
        self.write_line(node.operands[0], elements, &home, is_owner);
        Ok(Some(vec![Place::Memory(home)]))
    }

    /// How the spread matrices that `values` are computed from are held, if there are any.
    fn lines_read(&self, values: &[Value]) -> Option<Lines> {
        self.group(values).1.iter().find_map(|input| match self.e.places[input] {
            Place::Spread { lines, .. } => Some(lines),
            _ => None,
        })
    }

    /// Leaves a loop's spread result in `home`, where any thread can read it.
    pub(super) fn gather_lines(&mut self, result: Value, lines: Lines, home: &Memory) {
        self.before_writing(&[home.array]);
        let (exists, line) = (self.e.holds(Within { index: self.lane, size: lines.count }), self.own_line(lines));
        self.write_line(result, line.into_iter().map(|index| (index, index)).collect(), home, exists);
        self.e.elements.retain(|&(value, _), _| value != result);
    }

    /// Each of `moves` is an index in `home`, and that of the element of `value` which goes there.
    fn write_line(&mut self, value: Value, moves: Vec<(Index, Index)>, home: &Memory, condition: Reg) {
        let elements = moves.into_iter().map(|(to, from)| (self.e.locate(home, to), self.e.element(value, from)));
        let (elements, element) = (elements.collect(), self.e.graph.ty(value).element);
        self.e.when(condition, |e| e.store_to(home.array, element, elements));
    }
}
