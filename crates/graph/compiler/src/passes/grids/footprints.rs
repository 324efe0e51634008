//! Bounds the part of each written array that one cell touches, by running its body on intervals.

use ferrox_ir::{AccessKind, BinaryOp, Counted, ElementType, End, Graph, Grid, Interval, Node, Op, UnaryOp, Value};
use itertools::{Itertools, izip};

/// Bounds on all the elements of a value.
#[derive(Clone, Copy)]
struct Bounds {
    range: Interval,
    /// Whether it follows from the contents of an array, or from a loop that is not understood.
    is_opaque: bool,
}

#[derive(Clone)]
pub struct Footprint {
    /// For each axis of the array.
    pub ranges: Vec<Interval>,
    pub is_opaque: bool,
}

/// The footprint in each of `arrays` operands of the cell at `position`. `None` if it has no effect on one.
pub fn of_cell(grid: &Grid, arrays: usize, position: &[usize]) -> Vec<Option<Footprint>> {
    let arguments = position.iter().map(|&at| Bounds::clear(Interval::exactly(at as i128))).collect_vec();
    let mut footprints = vec![None; arrays];
    Run::new(&grid.body, &arguments).record(false, &mut footprints);
    footprints
}

/// A region with its arguments. Values are bounded on demand, since indices are a small part of most kernels.
struct Run<'a> {
    graph: &'a Graph,
    arguments: &'a [Bounds],
    known: Vec<Option<Bounds>>,
}

impl Bounds {
    fn clear(range: Interval) -> Self {
        Self { range, is_opaque: false }
    }

    fn opaque(element: ElementType) -> Self {
        Self { range: Interval::all(element), is_opaque: true }
    }
}

impl<'a> Run<'a> {
    fn new(graph: &'a Graph, arguments: &'a [Bounds]) -> Self {
        Self { graph, arguments, known: vec![None; graph.value_count()] }
    }

    /// `is_opaque` says whether data decides if the region runs.
    fn record(&mut self, is_opaque: bool, footprints: &mut [Option<Footprint>]) {
        for (_, node) in self.graph.nodes().filter(|(_, node)| node.op.has_effects()) {
            match &node.op {
                Op::Access(access) if access.kind != AccessKind::Read => {
                    let operands = access.operands(&node.operands);
                    let mask = self.bounds(operands.mask);
                    let mut own = Footprint { ranges: Vec::new(), is_opaque: is_opaque || mask.is_opaque };
                    for (&index, &start, &block, &size) in
                        izip!(operands.indices, operands.starts, &access.block, &access.ty.dims)
                    {
                        let (index, start) = (self.bounds(index), self.bounds(start).range);
                        let block =
                            Interval::new(start.least.max(0), (start.greatest + block as i128).min(size as i128) - 1);
                        own.ranges.push(index.range.intersection(block));
                        own.is_opaque |= index.is_opaque;
                    }
                    if mask.range.greatest > 0 && !own.ranges.iter().any(|range| range.is_empty()) {
                        let all = footprints[access.array].get_or_insert_with(|| own.clone());
                        izip!(&mut all.ranges, own.ranges).for_each(|(all, own)| *all = all.hull(own));
                        all.is_opaque |= own.is_opaque;
                    }
                }
                Op::While { condition, body } => {
                    let Some((state, is_end_opaque)) = self.state(node, condition, body) else { continue };
                    for region in [condition, body] {
                        Run::new(region, &state).record(is_opaque || is_end_opaque, footprints);
                    }
                }
                Op::Case(branches) => {
                    let operands = node.operands.iter().map(|&operand| self.bounds(operand)).collect_vec();
                    let (Bounds { range, is_opaque: is_index_opaque }, last) =
                        (operands[0], branches.len() as i128 - 1);
                    for (branch, number) in branches.iter().zip(0..) {
                        let is_default = number == last && !Interval::new(0, last).contains(range);
                        if is_default || range.contains(Interval::exactly(number)) {
                            Run::new(branch, &operands[1..]).record(is_opaque || is_index_opaque, footprints);
                        }
                    }
                }
                _ => {}
            }
        }
    }

    /// Bounds on a loop's state in all its steps, and whether data decides their number. `None` if it takes none.
    fn state(&mut self, node: &Node, condition: &Graph, body: &Graph) -> Option<(Vec<Bounds>, bool)> {
        let firsts = node.operands.iter().map(|&operand| self.bounds(operand)).collect_vec();
        let element = |position: usize| self.graph.ty(node.operands[position]).element;
        let carried = |at: usize| if body.keeps(at) { firsts[at] } else { Bounds::opaque(element(at)) };
        let mut state = (0..firsts.len()).map(carried).collect_vec();
        let Some(Counted { counter, end, inductions }) = Counted::of(condition, body) else {
            return Some((state, true));
        };
        let end = match end {
            End::Constant(end) => Bounds::clear(Interval::exactly(end.into())),
            End::Operand(position) => firsts[position],
        };
        let (start, is_opaque) = (firsts[counter].range.least, firsts[counter].is_opaque || end.is_opaque);
        let taken = Some(Interval::new(0, end.range.greatest - 1 - start)).filter(|taken| !taken.is_empty())?;
        for (at, step) in inductions {
            let change = taken.binary(BinaryOp::Mul, Interval::exactly(step.into()), element(at));
            let range = firsts[at].range.binary(BinaryOp::Add, change, element(at));
            state[at] = Bounds { range, is_opaque: is_opaque || firsts[at].is_opaque };
        }
        Some((state, is_opaque))
    }

    fn bounds(&mut self, value: Value) -> Bounds {
        let slot = value.as_u32() as usize;
        self.known[slot].unwrap_or_else(|| {
            let bounds = self.compute(value);
            *self.known[slot].insert(bounds)
        })
    }

    fn compute(&mut self, value: Value) -> Bounds {
        let (node, element) = (self.graph.producer(value), self.graph.ty(value).element);
        if !element.is_integer() && element != ElementType::Bool {
            return Bounds::opaque(element);
        }
        let is_float = |&operand: &Value| {
            !self.graph.ty(operand).element.is_integer() && self.graph.ty(operand).element != ElementType::Bool
        };
        match &node.op {
            Op::Parameter(position, _) => return self.arguments[*position],
            op if op.is_view() => return self.bounds(node.operands[0]),
            Op::Iota { ty, axis } => {
                return Bounds::clear(Interval::new(0, ty.dims[*axis] as i128 - 1).wrapped(element));
            }
            Op::Constant(literal) => {
                let values = (0..literal.ty().count()).map(|at| Interval::exactly(literal.integer_at(at)));
                return values.reduce(Interval::hull).map_or(Bounds::opaque(element), Bounds::clear);
            }
            op if !op.is_elementwise() || node.operands.iter().any(is_float) => return Bounds::opaque(element),
            _ => {}
        }
        let (mut ranges, mut is_opaque) = ([Interval::exactly(0); 3], false);
        for (range, &operand) in izip!(&mut ranges, &node.operands) {
            let bounds = self.bounds(operand);
            (*range, is_opaque) = (bounds.range, is_opaque || bounds.is_opaque);
        }
        let ([x, y, z], constant) = (ranges, Interval::exactly);
        let range = match node.op {
            Op::Binary(op) => x.binary(op, y, element),
            Op::Compare { direction, .. } => {
                x.compare(direction, y).map_or(Interval::all(element), |holds| constant(holds.into()))
            }
            Op::Select => x.constant().map_or(y.hull(z), |holds| if holds == 1 { y } else { z }),
            Op::Convert(_) => x.wrapped(element),
            Op::Unary(UnaryOp::Not) if element == ElementType::Bool => constant(1).binary(BinaryOp::Sub, x, element),
            Op::Unary(UnaryOp::Neg) => constant(0).binary(BinaryOp::Sub, x, element),
            Op::Unary(UnaryOp::Sign) => Interval::new(x.least.signum(), x.greatest.signum()),
            _ => Interval::all(element),
        };
        Bounds { range, is_opaque }
    }
}
