//! Finds how far from its own cell a step of a loop reads the fields.
//!
//! Pads and concatenations make the answer differ near the grid's edges. So the grid is cut into boxes wherever one of
//! them changes its source, until each load in a box is a short way from its cell.

use std::ops::Range;

use ferrox_device_model::Target;
use ferrox_ir::{Dims, Graph, Op, Value};
use itertools::{Itertools, izip};

use super::{MOST_UNROLLED, cell_elements, grid_axes};
use crate::access::Within;
use crate::group::Group;
use crate::index::{Atom, Frequency, Index};
use crate::survey::{Variable, Walker};

/// With a wider stencil, a few steps would spoil all of a tile in two dimensions.
const MOST_RADIUS: i64 = 8;
/// This bounds the time of the analysis. A stencil of radius 1 has 9 boxes in two dimensions, and 27 in three.
const MOST_BOXES: usize = 200;

/// What one step of one cell reads.
pub struct Reach {
    /// For each axis of the grid.
    pub radii: Dims,
    /// The fields that are read in other cells, and so pass through shared memory.
    pub shared: Vec<Value>,
    /// For a cell that may be anywhere, and for one that is far from the grid's edges.
    pub anywhere: CellWork,
    pub interior: CellWork,
}

#[derive(Clone, Copy, Default)]
pub struct CellWork {
    /// How many elements of other cells are read, and their size.
    pub neighbours: usize,
    pub neighbour_bytes: usize,
    /// The size of those that differ from the cell along the first axis alone, which its thread may hold itself.
    pub in_line_bytes: usize,
    pub invariant_loads: usize,
    pub instructions: f64,
}

/// One step of the cells in a box, which has a range of coordinates along each axis of the grid.
struct Step<'a> {
    walker: Walker<'a>,
    ranges: Vec<Range<usize>>,
    cell: Vec<Index>,
}

impl Reach {
    /// `None` if a cell reads a field far away, or if a carry that is no field reads one at all.
    pub fn of(body: &Graph, grid: &[usize], target: &Target) -> Option<Self> {
        let is_input = |value| matches!(body.producer(value).op, Op::Parameter(..));
        let group = Group { graph: body, outputs: body.results(), is_input: &is_input };
        let whole = grid.iter().map(|&size| 0..size).collect_vec();
        let inner = grid.iter().map(|&size| MOST_RADIUS as usize..size - MOST_RADIUS as usize).collect();
        let (anywhere, shared) = Step::of(group, whole.clone(), target)?.work();
        let (interior, _) = Step::of(group, inner, target)?.work();
        let mut reach = Self { radii: grid.iter().map(|_| 0).collect(), shared, anywhere, interior };
        let mut pending = vec![whole];
        for _ in 0..MOST_BOXES {
            let Some(ranges) = pending.pop() else { return Some(reach) };
            let mut step = Step::of(group, ranges, target)?;
            let radii = step.radii(grid);
            match radii.iter().position(|&radius| radius > MOST_RADIUS) {
                Some(axis) => pending.extend(step.cut(axis)?),
                None => izip!(&mut reach.radii, radii).for_each(|(all, own)| *all = own.max(*all as i64) as usize),
            }
        }
        None
    }
}

fn is_field(body: &Graph, value: Value) -> bool {
    body.parameters()[..body.results().len()].contains(&value) && !grid_axes(&body.ty(value).dims).is_empty()
}

impl<'a> Step<'a> {
    fn of(group: Group<'a>, ranges: Vec<Range<usize>>, target: &'a Target) -> Option<Self> {
        let (body, mut walker) = (group.graph, Walker::new(group, 1, Vec::new(), &[], target));
        walker.unrolled = MOST_UNROLLED;
        let coordinate = |range: &Range<usize>| {
            walker.variable(Variable::Other, range.len(), Frequency::ONCE).plus(range.start as i64)
        };
        let cell = ranges.iter().map(coordinate).collect_vec();
        // The numbers come first, so that any load of a field until then is theirs.
        for &carry in group.outputs.iter().sorted_by_key(|&&carry| grid_axes(&body.ty(carry).dims).len()) {
            let (dims, axes) = (&body.ty(carry).dims, grid_axes(&body.ty(carry).dims));
            if izip!(&axes, &ranges).any(|(&axis, range)| range.start >= dims[axis]) {
                continue;
            }
            walker.conditions.extend(izip!(&axes, &cell).map(|(&axis, &index)| Within { index, size: dims[axis] }));
            for element in cell_elements(&mut walker.survey.indices, dims, &cell) {
                walker.walk(carry, element)?;
            }
            if axes.is_empty() && walker.survey.loads.iter().any(|load| is_field(body, load.value)) {
                return None;
            }
        }
        // Threads that share a reduction would have to meet.
        walker.survey.staged.is_empty().then_some(Self { walker, ranges, cell })
    }

    /// The work of a cell, and the fields that it reads in others.
    fn work(mut self) -> (CellWork, Vec<Value>) {
        let (body, survey) = (self.walker.group.graph, &mut self.walker.survey);
        let mut work = CellWork { instructions: survey.work.repeated.max(1.0), ..CellWork::default() };
        let mut shared = Vec::new();
        for load in &survey.loads {
            let (dims, times) = (&body.ty(load.value).dims, load.frequency.per_row as usize);
            if !is_field(body, load.value) {
                work.invariant_loads += usize::from(load.index.as_constant().is_none()) * times;
            } else if !cell_elements(&mut survey.indices, dims, &self.cell).contains(&load.index) {
                let coordinates = survey.indices.coordinates(load.index, dims);
                let is_in_line =
                    izip!(grid_axes(dims), &self.cell).skip(1).all(|(axis, &own)| coordinates[axis] == own);
                shared.push(load.value);
                work.neighbours += times;
                work.neighbour_bytes += times * load.element_bytes;
                work.in_line_bytes += usize::from(is_in_line && self.cell.len() > 1) * times * load.element_bytes;
            }
        }
        (work, shared.into_iter().unique().collect())
    }

    /// The furthest that a load of a field is from its cell along each axis, the shorter way around the grid.
    fn radii(&mut self, grid: &[usize]) -> Vec<i64> {
        let (body, survey) = (self.walker.group.graph, &mut self.walker.survey);
        let mut radii = vec![0; grid.len()];
        for load in survey.loads.iter().filter(|load| is_field(body, load.value)) {
            let dims = &body.ty(load.value).dims;
            let coordinates = survey.indices.coordinates(load.index, dims);
            for (radius, axis, &own, &size) in izip!(&mut radii, grid_axes(dims), &self.cell, grid) {
                let distance = survey.indices.sum([(coordinates[axis], 1), (own, -1)]);
                let ((least, greatest), size) = (survey.indices.range(distance), size as i64);
                let ways = [-size, 0, size].map(|turn| (least + turn).abs().max((greatest + turn).abs()));
                *radius = ways.into_iter().fold(i64::MAX, i64::min).max(*radius);
            }
        }
        radii
    }

    /// The two boxes on either side of a coordinate along `axis` at which some condition changes.
    fn cut(&self, axis: usize) -> Option<[Vec<Range<usize>>; 2]> {
        let (indices, range) = (&self.walker.survey.indices, &self.ranges[axis]);
        let limits = self.walker.conditions.iter().flat_map(|&Within { index, size }| {
            let limits = match indices.terms(index).exactly_one() {
                Ok((Atom::Variable(number), 1)) if number == axis => [-index.constant, size as i64 - index.constant],
                Ok((Atom::Variable(number), -1)) if number == axis => {
                    [index.constant + 1, index.constant + 1 - size as i64]
                }
                _ => [0; 2],
            };
            limits.into_iter().filter(|offset| (1..range.len() as i64).contains(offset))
        });
        // The cut nearest the middle leaves the fewest conditions undecided in the larger part.
        let cut = range.start + limits.min_by_key(|offset| (2 * offset - range.len() as i64).abs())? as usize;
        Some([range.start..cut, cut..range.end].map(|part| {
            let mut ranges = self.ranges.clone();
            ranges[axis] = part;
            ranges
        }))
    }
}
