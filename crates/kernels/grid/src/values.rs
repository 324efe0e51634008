//! Evaluates a value for the elements that each thread is asked for.
//!
//! A value is always computed in the scope of its own region, even if it is first wanted in a loop within that.

use ferrox_ir::{AccessKind, BinaryOp, ElementType, Graph, Node, Op, UnaryOp, Value, row_major_strides};
use ferrox_kernel_ir::{Builder, Reg, Type, Unary};
use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;

use crate::operands::Staged;
use crate::preference::Preferences;
use crate::spread::Spread;
use crate::{Emitter, Obstacle, coordinates};

/// Registers, and so instructions, past which the assembler would take many seconds.
const MOST_CODE: usize = 120_000;
/// A chain of ops this long takes a small part of a compiler thread's stack.
const MOST_NESTING: usize = 2000;

/// A value of one of the [frames](Frame).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    pub frame: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Argument {
    Held(Spread, Vec<Reg>),
    /// A value of a region further out.
    Outer(Tile),
    /// One that will not be asked for.
    Absent,
}

/// One emission of a region.
pub struct Frame<'a> {
    pub graph: &'a Graph,
    /// The builder's depth in it.
    pub depth: usize,
    pub staged: Vec<Staged>,
    preferences: Preferences,
    /// The parameters, and the results that are not evaluated on demand.
    given: FxHashMap<Value, Argument>,
    /// For a value and the threads of a spread, the register of each element that has been asked for.
    computed: FxHashMap<(Value, Vec<usize>), FxHashMap<usize, Reg>>,
}

impl Tile {
    pub fn sibling(self, value: Value) -> Self {
        Self { value, ..self }
    }
}

impl<'a> Emitter<'a> {
    /// Makes a frame in the builder's current scope.
    pub(crate) fn enter(&mut self, graph: &'a Graph, arguments: Vec<Argument>) -> usize {
        let preference = |argument: &Argument| match argument {
            Argument::Held(spread, _) => Some(spread.clone()),
            Argument::Outer(tile) => self.preference(*tile).cloned(),
            Argument::Absent => None,
        };
        let preferences = Preferences::new(self.shape, graph, &arguments.iter().map(preference).collect_vec());
        let ((staged, given, computed), frame) = (Default::default(), self.frames.len());
        self.frames.push(Frame { graph, depth: self.b.depth(), staged, preferences, given, computed });
        izip!(graph.parameters(), arguments).for_each(|(&value, argument)| self.give(Tile { frame, value }, argument));
        frame
    }

    pub(crate) fn give(&mut self, tile: Tile, argument: Argument) {
        let frame = &mut self.frames[tile.frame];
        if let Argument::Held(spread, registers) = &argument {
            let elements = spread.elements.iter().copied().zip(registers.iter().copied());
            frame.computed.insert((tile.value, spread.threads.clone()), elements.collect());
        }
        frame.given.insert(tile.value, argument);
    }

    pub(crate) fn graph(&self, tile: Tile) -> &'a Graph {
        self.frames[tile.frame].graph
    }

    pub(crate) fn preference(&self, tile: Tile) -> Option<&Spread> {
        self.frames[tile.frame].preferences.of(tile.value)
    }

    pub(crate) fn home(&self, tile: Tile) -> Spread {
        let usual = || Spread::usual(self.shape, self.graph(tile).ty(tile.value).count());
        self.preference(tile).map_or_else(usual, Spread::without_repeats)
    }

    /// The same value in the region that computes it.
    pub(crate) fn outermost(&self, tile: Tile) -> Tile {
        match self.frames[tile.frame].given.get(&tile.value) {
            Some(&Argument::Outer(outer)) => self.outermost(outer),
            _ => tile,
        }
    }

    /// Runs `emit` in the scope of `frame`.
    pub(crate) fn within<T>(&mut self, frame: usize, emit: impl FnOnce(&mut Self) -> T) -> T {
        let inner = self.b.suspend(self.frames[frame].depth);
        let result = emit(self);
        self.b.resume(inner);
        result
    }

    pub(crate) fn scalar(&mut self, tile: Tile) -> Result<Reg, Obstacle> {
        Ok(self.evaluate(tile, &Spread::whole(self.shape, 1))?[0])
    }

    /// A register for each of the spread's elements.
    pub(crate) fn evaluate(&mut self, tile: Tile, spread: &Spread) -> Result<Vec<Reg>, Obstacle> {
        let tile = self.outermost(tile);
        let key = (tile.value, spread.threads.clone());
        let known = self.frames[tile.frame].computed.entry(key.clone()).or_default();
        let missing = spread.elements.iter().copied().filter(|element| !known.contains_key(element));
        let missing = Spread { threads: spread.threads.clone(), elements: missing.unique().collect() };
        if !missing.elements.is_empty() {
            if self.b.register_count() > MOST_CODE || self.nesting == MOST_NESTING {
                return Err("its kernel would be too long");
            }
            self.nesting += 1;
            let registers = self.within(tile.frame, |e| e.compute(tile, &missing))?;
            self.nesting -= 1;
            self.frames[tile.frame].computed.entry(key.clone()).or_default().extend(izip!(missing.elements, registers));
        }
        let known = &self.frames[tile.frame].computed[&key];
        Ok(spread.elements.iter().map(|element| known[element]).collect())
    }

    /// The registers of each of `values`.
    pub(crate) fn evaluate_each(
        &mut self,
        frame: usize,
        values: &[Value],
        spread: &Spread,
    ) -> Result<Vec<Vec<Reg>>, Obstacle> {
        values.iter().map(|&value| self.evaluate(Tile { frame, value }, spread)).collect()
    }

    fn compute(&mut self, tile: Tile, spread: &Spread) -> Result<Vec<Reg>, Obstacle> {
        let graph = self.graph(tile);
        let (node, ty) = (graph.producer(tile.value), graph.ty(tile.value));
        // What follows from held values is moved once it is finished, and so in its narrowest type.
        let home = self.preference(tile).filter(|home| home.threads != spread.threads && node.op.is_elementwise());
        if let Some(home) = home.filter(|_| ty.count() > 1).map(Spread::without_repeats) {
            let registers = self.evaluate(tile, &home)?;
            return Ok(self.exchange(&home, &registers, spread));
        }
        if let Some(Argument::Held(home, registers)) = self.frames[tile.frame].given.get(&tile.value).cloned() {
            return Ok(self.exchange(&home, &registers, spread));
        }
        match &node.op {
            Op::Constant(literal) => {
                let bits = literal.splat().ok_or("it has a constant array")?.bits_at(0);
                Ok(vec![ferrox_elementwise::constant(&mut self.b, ty.element, bits as u64); spread.elements.len()])
            }
            Op::Iota { axis, .. } => {
                let positions = self.positions(spread, &ty.dims, *axis);
                let convert =
                    |at| self.integers.lower(&mut self.b, &Op::Convert(ty.element), &[(ElementType::I32, at)]);
                Ok(positions.into_iter().map(convert).collect())
            }
            Op::Access(access) if access.kind == AccessKind::Read => self.load(tile.frame, node, access, spread),
            Op::Concatenate(axis) => self.concatenate(tile, node, *axis, spread),
            op if op.is_elementwise() && graph.ty(node.operands[0]).dims == ty.dims => {
                let operands = self.evaluate_each(tile.frame, &node.operands, spread)?;
                let element = |at: usize| {
                    let own = izip!(&node.operands, &operands).map(|(&value, all)| (graph.ty(value).element, all[at]));
                    self.elementwise(op, &own.collect_vec())
                };
                Ok((0..spread.elements.len()).map(element).collect())
            }
            _ => {
                let source = source_of_view(graph, node).ok_or("it has an op that only whole programs can have")?;
                let spread = Some(spread.map(source)).filter(Spread::is_regular).ok_or("it has an unaligned slice")?;
                self.evaluate(tile.sibling(node.operands[0]), &spread)
            }
        }
    }

    fn elementwise(&mut self, op: &Op, operands: &[(ElementType, Reg)]) -> Reg {
        match (op, operands) {
            // As under Triton, a subnormal result becomes zero. Keeping it would take three more instructions.
            (Op::Unary(UnaryOp::Exp2), &[(ElementType::F32, x)]) => self.b.unary(Unary::Exp2Approx, x),
            (Op::Binary(BinaryOp::Mul), &[(ElementType::F32 | ElementType::Bf16, x), (_, factor)])
                if is_one(&self.b, factor) =>
            {
                x
            }
            _ => self.integers.lower(&mut self.b, op, operands),
        }
    }

    /// Where each element lies along `axis`.
    fn positions(&mut self, spread: &Spread, dims: &[usize], axis: usize) -> Vec<Reg> {
        let stride = row_major_strides(dims)[axis];
        let along = spread.map(|index| index / stride % dims[axis]);
        let own = self.integers.of_thread(&mut self.b, &along.threads);
        along.elements.iter().map(|&more| self.integers.plus(&mut self.b, own, more as i64)).collect()
    }

    fn concatenate(&mut self, tile: Tile, node: &Node, axis: usize, spread: &Spread) -> Result<Vec<Reg>, Obstacle> {
        let graph = self.graph(tile);
        let (dims, mut start, mut joined) = (&graph.ty(tile.value).dims, 0, Vec::new());
        let (positions, stride) = (self.positions(spread, dims, axis), row_major_strides(dims)[axis]);
        for &operand in &node.operands {
            let run = graph.ty(operand).dims[axis] * stride;
            if !(start * stride).is_multiple_of(run) {
                return Err("it has an unaligned concatenation");
            }
            let source = spread.map(|index| index / (dims[axis] * stride) * run + index % run);
            let (part, first) = (self.evaluate(tile.sibling(operand), &source)?, self.b.int(Type::I32, start as i64));
            let choose = |(&position, earlier, own): (&Reg, Reg, Reg)| {
                let is_earlier = self.integers.less(&mut self.b, position, first);
                self.b.select(is_earlier, earlier, own)
            };
            joined = if start == 0 { part } else { izip!(&positions, joined, part).map(choose).collect() };
            start += run / stride;
        }
        Ok(joined)
    }
}

fn is_one(b: &Builder, float: Reg) -> bool {
    b.constant_bits(float) == Some(1f32.to_bits().into())
}

/// If `node` only rearranges its operand, the element of that which each of its own is.
pub fn source_of_view<'g>(graph: &'g Graph, node: &Node) -> Option<impl Fn(usize) -> usize + use<'g>> {
    let (from, to) = (&graph.ty(*node.operands.first()?).dims, &graph.ty(node.results().next()?).dims);
    let (strides, mut steps, mut origin) = (row_major_strides(from), vec![0; to.len()], 0);
    match &node.op {
        Op::Reshape(_) => steps = row_major_strides(to).to_vec(),
        Op::Transpose(order) => steps = order.iter().map(|&axis| strides[axis]).collect(),
        Op::Broadcast { axes, .. } => {
            izip!(axes, from, strides).for_each(|(&axis, &size, stride)| steps[axis] = stride * usize::from(size > 1))
        }
        Op::Slice(axes) => {
            steps = izip!(axes, &strides).map(|(axis, stride)| axis.stride * stride).collect();
            origin = izip!(axes, &strides).map(|(axis, stride)| axis.start * stride).sum();
        }
        _ => return None,
    }
    Some(move |index| origin + coordinates(index, to).zip(&steps).map(|(at, step)| at * step).sum::<usize>())
}
