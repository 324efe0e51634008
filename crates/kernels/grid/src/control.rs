//! Emits a region in order, with its branches and loops. Their conditions are scalars, so a block never diverges.
//!
//! In a counted loop, a matmul operand that can be copied, and whose place follows from the counter alone, has a **ring** of
//! stages. Each step waits for its own stage and passes one barrier, which also says that the last step's stage is free.
//! It then starts to fill that one for a later step.

use ferrox_ir::{AccessKind, Counted, End, Graph, Interval, Node, Op, Region};
use ferrox_kernel_ir::{Address, Array, Binary, Comparison, Reg, Type, Unary, Variable};
use itertools::{Itertools, izip};

use crate::accesses::Touched;
use crate::matmuls::accumulation;
use crate::operands::Operand;
use crate::spread::Spread;
use crate::values::{Argument, Tile};
use crate::{Emitter, Obstacle};

/// A tile that a loop or a branch assigns.
type Carry = (Spread, Vec<Variable>);

/// A counted loop that is being emitted.
struct Steps<'a> {
    body: &'a Graph,
    counted: Counted,
    operands: Vec<Tile>,
    start: Reg,
    end: Reg,
    /// The operands that are copied ahead, each with its ring.
    rings: Vec<(Operand, Array)>,
}

impl<'a> Emitter<'a> {
    pub(crate) fn run(&mut self, frame: usize) -> Result<(), Obstacle> {
        let graph = self.frames[frame].graph;
        let uses = graph.use_counts();
        let accumulation = |node| accumulation(graph, node, |value| uses[value] == 1);
        let absorbed = graph.nodes().filter_map(|(_, node)| Some(accumulation(node)?.0)).collect_vec();
        for (_, node) in graph.nodes() {
            let result = || Tile { frame, value: node.result() };
            match &node.op {
                Op::Dot(_) if !absorbed.contains(&node.result()) => self.multiply(result(), node.result(), &[])?,
                _ if let Some((product, addend)) = accumulation(node) => self.multiply(result(), product, &addend)?,
                Op::Reduce { axes, body } => self.reduce(frame, node, axes, body)?,
                Op::While { condition, body } => self.repeat(frame, node, condition, body)?,
                Op::Case(branches) => self.branch(frame, node, branches)?,
                Op::Access(access) => match access.kind {
                    AccessKind::Read => {}
                    AccessKind::Load => {
                        let home = self.home(result());
                        self.order(access);
                        let registers = self.load(frame, node, access, &home)?;
                        self.give(result(), Argument::Held(home, registers));
                    }
                    AccessKind::Store => self.store(frame, node, access)?,
                    AccessKind::Combine(_) => return Err("it has atomics, which are combined in a fixed order"),
                },
                _ => {}
            }
        }
        Ok(())
    }

    fn branch(&mut self, frame: usize, node: &Node, branches: &'a [Region]) -> Result<(), Obstacle> {
        let index = self.scalar(Tile { frame, value: node.operands[0] })?;
        let index = self.b.binary_with(Binary::MinUnsigned, index, branches.len() as i64 - 1);
        let arguments = node.operands[1..].iter().map(|&value| Argument::Outer(Tile { frame, value })).collect_vec();
        let declare = |value| {
            let (tile, element) = (Tile { frame, value }, self.frames[frame].graph.ty(value).element);
            let (home, zero) = (self.home(tile), ferrox_elementwise::constant(&mut self.b, element, 0));
            let variables = home.elements.iter().map(|_| self.b.variable(zero)).collect();
            Some((home, variables))
        };
        let carries = node.results().map(declare).collect_vec();
        for (branch, number) in branches.iter().zip(0..) {
            let (is_taken, before) = (self.b.compare_with(Comparison::Eq, index, number), self.touched.clone());
            self.b.begin_if();
            let inner = self.enter(branch, arguments.clone());
            self.run(inner)?;
            self.assign(inner, &carries)?;
            self.b.end_if(is_taken);
            self.leave(&before);
        }
        for (value, carry) in node.results().zip(carries.iter().flatten()) {
            let held = self.contents(carry);
            self.give(Tile { frame, value }, held);
        }
        Ok(())
    }

    fn repeat(&mut self, frame: usize, node: &Node, condition: &'a Graph, body: &'a Graph) -> Result<(), Obstacle> {
        let operands = node.operands.iter().map(|&value| Tile { frame, value }).collect_vec();
        let mut carries = Vec::new();
        for (position, (value, &first)) in node.results().zip(&operands).enumerate() {
            let home = self.home(Tile { frame, value });
            let firsts = (!body.keeps(position)).then(|| self.evaluate(first, &home)).transpose()?;
            carries.push(firsts.map(|firsts| (home, firsts.into_iter().map(|first| self.b.variable(first)).collect())));
        }
        // Each step may follow whatever another has done.
        for access in [condition, body].into_iter().flat_map(Graph::accesses) {
            self.touched[access.array] = self.touched[access.array].or(Touched::by(access.kind));
        }
        let before = self.touched.clone();
        let steps = Counted::of(condition, body).map(|counted| self.steps(body, counted, &operands)).transpose()?;
        let zero = self.b.int(Type::I32, 0);
        let stage = self.b.variable(zero);

        self.b.begin_loop();
        let mut state = self.state(&operands, &carries);
        let test = self.enter(condition, state.clone());
        self.run(test)?;
        let goes_on = self.scalar(Tile { frame: test, value: condition.results()[0] })?;
        let stops = self.b.unary(Unary::Not, goes_on);
        self.b.break_if(stops);
        let counter = steps.as_ref().map(|steps| {
            let counter = self.b.get(carries[steps.counted.counter].as_ref().expect("a counter changes").1[0]);
            self.set_inductions(steps, counter, &mut state).map(|()| counter)
        });
        let inner = self.enter(body, state);
        if let Some((steps, counter)) = steps.as_ref().zip(counter.transpose()?) {
            self.turn_rings(steps, inner, counter, stage)?;
        }
        self.run(inner)?;
        self.assign(inner, &carries)?;
        self.b.end_loop();

        self.leave(&before);
        for (_, ring) in steps.iter().flat_map(|steps| &steps.rings) {
            self.b.await_copies(0);
            self.pool.free(*ring);
        }
        let state = self.state(&operands, &carries);
        node.results().zip(state).for_each(|(value, last)| self.give(Tile { frame, value }, last));
        Ok(())
    }

    /// Chooses a loop's rings, and starts to fill all but one stage of each.
    fn steps(&mut self, body: &'a Graph, counted: Counted, operands: &[Tile]) -> Result<Steps<'a>, Obstacle> {
        let start = self.scalar(operands[counted.counter])?;
        let end = match counted.end {
            End::Constant(end) => self.b.int(self.b.ty(start), end),
            End::Operand(position) => self.scalar(operands[position])?,
        };
        let mut steps = Steps { body, counted, operands: operands.to_vec(), start, end, rings: Vec::new() };
        // Code that is emitted only to try an operand is never used, and so is pruned.
        let is_inside = self.integers.less(&mut self.b, start, end);
        self.b.begin_if();
        let trial = self.frame_ahead(&steps, start)?;
        let (mut copied, is_ahead) = (Vec::<Operand>::new(), known_ahead(body, &steps.counted));
        for (_, node) in body.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_)) && self.stages > 1).collect_vec()
        {
            let (lhs, rhs) = self.shared_operands(&self.matmul(Tile { frame: trial, value: node.result() })?);
            for operand in lhs.into_iter().chain([rhs]) {
                let is_new = operand.source.frame == trial && !copied.iter().any(|other| other.serves(&operand));
                if is_new && is_ahead[operand.source.value.as_u32() as usize] && self.copies(operand)?.is_some() {
                    copied.retain(|other| !operand.serves(other));
                    copied.push(operand);
                }
            }
        }
        self.b.end_if(is_inside);
        self.pool.leave_scopes(&self.b);
        steps.rings = copied.into_iter().map(|operand| (operand, self.take_stages(operand, self.stages))).collect();
        if !steps.rings.is_empty() {
            self.b.barrier();
            for ahead in 0..self.stages as i64 - 1 {
                let stage = self.b.int(Type::I32, ahead);
                self.copy_ahead(&steps, start, ahead, stage)?;
            }
        }
        Ok(steps)
    }

    fn turn_rings(&mut self, steps: &Steps<'a>, frame: usize, counter: Reg, stage: Variable) -> Result<(), Obstacle> {
        if steps.rings.is_empty() {
            return Ok(());
        }
        let (b, last) = (&mut self.b, self.stages as i64 - 1);
        let (own, [first_stage, last_stage]) = (b.get(stage), [0, last].map(|stage| b.int(Type::I32, stage)));
        let [next, previous] =
            [(last_stage, first_stage, 1), (first_stage, last_stage, -1)].map(|(end, other_end, by)| {
                let (wraps, moved) = (b.compare(Comparison::Eq, own, end), b.binary_with(Binary::Add, own, by));
                b.select(wraps, other_end, moved)
            });
        b.set(stage, next);
        b.await_copies(self.stages - 2);
        b.barrier();
        self.copy_ahead(steps, counter, last, previous)?;
        for &(operand, array) in &steps.rings {
            let start = self.stage_start(operand, array, own);
            self.frames[frame].staged.push((operand.in_frame(frame), start));
        }
        Ok(())
    }

    /// Starts the copies of the step that is `ahead` of `counter`, if there is such a step, as one group.
    fn copy_ahead(&mut self, steps: &Steps<'a>, counter: Reg, ahead: i64, stage: Reg) -> Result<(), Obstacle> {
        let (ty, b) = (self.b.ty(counter), &mut self.b);
        let (is_inside, left, ahead) =
            (b.compare(Comparison::Lt, counter, steps.end), b.sub(steps.end, counter), b.int(ty, ahead));
        let (is_near, later) = (b.compare(Comparison::LtUnsigned, ahead, left), b.add(counter, ahead));
        let exists = b.and(is_inside, is_near);
        b.begin_if();
        let frame = self.frame_ahead(steps, later)?;
        for &(operand, array) in &steps.rings {
            let operand = operand.in_frame(frame);
            let (start, copies) = (self.stage_start(operand, array, stage), self.copies(operand)?);
            self.start_copies(operand, start, copies.expect("every step's counter is known as well as the trial's"));
        }
        self.b.end_if(exists);
        self.pool.leave_scopes(&self.b);
        self.b.group_copies();
        Ok(())
    }

    fn stage_start(&mut self, operand: Operand, array: Array, stage: Reg) -> Address {
        Address { array, index: self.b.binary_with(Binary::Mul, stage, operand.words() as i64), offset: 0 }
    }

    /// A frame of the body for the step with `counter`, which has no carries but the inductions.
    fn frame_ahead(&mut self, steps: &Steps<'a>, counter: Reg) -> Result<usize, Obstacle> {
        let argument = |(at, &tile)| if steps.body.keeps(at) { Argument::Outer(tile) } else { Argument::Absent };
        let mut state = steps.operands.iter().enumerate().map(argument).collect_vec();
        self.set_inductions(steps, counter, &mut state)?;
        Ok(self.enter(steps.body, state))
    }

    /// Computes the inductions from a `counter` that the current scope knows to be short of the end.
    fn set_inductions(&mut self, steps: &Steps, counter: Reg, state: &mut [Argument]) -> Result<(), Obstacle> {
        // A register of this scope's own, since the range does not hold outside.
        let own = self.b.variable(counter);
        let (own, [start, end]) =
            (self.b.get(own), [steps.start, steps.end].map(|reg| self.integers.facts(&mut self.b, reg).range));
        let counter =
            self.integers.bounded(&mut self.b, own, Interval::new(start.least, start.least.max(end.greatest - 1)));
        for &(position, step) in &steps.counted.inductions {
            let (first, b, integers) = (self.scalar(steps.operands[position])?, &mut self.b, &mut self.integers);
            let taken = integers.subtract(b, counter, steps.start);
            let change = integers.times(b, taken, step);
            let value = if position == steps.counted.counter { counter } else { integers.add(b, first, change) };
            state[position] = Argument::Held(Spread::whole(self.shape, 1), vec![value]);
        }
        Ok(())
    }

    fn state(&mut self, operands: &[Tile], carries: &[Option<Carry>]) -> Vec<Argument> {
        let argument = |(position, &operand): (usize, &Tile)| match carries.get(position) {
            Some(Some(carry)) => self.contents(carry),
            _ => Argument::Outer(operand),
        };
        operands.iter().enumerate().map(argument).collect()
    }

    fn contents(&mut self, (home, variables): &Carry) -> Argument {
        Argument::Held(home.clone(), variables.iter().map(|&variable| self.b.get(variable)).collect())
    }

    /// Gives each carry the frame's result. What the frame has read of them are snapshots, so the order does not matter.
    fn assign(&mut self, frame: usize, carries: &[Option<Carry>]) -> Result<(), Obstacle> {
        for (&value, carry) in izip!(self.frames[frame].graph.results(), carries) {
            let Some((home, variables)) = carry else { continue };
            let registers = self.evaluate(Tile { frame, value }, home)?;
            izip!(variables, registers).for_each(|(&variable, register)| self.b.set(variable, register));
        }
        Ok(())
    }

    /// Follows a scope that may not have run, and so may not have passed its barriers.
    fn leave(&mut self, before: &[Touched]) {
        self.pool.leave_scopes(&self.b);
        izip!(&mut self.touched, before).for_each(|(touched, &before)| *touched = touched.or(before));
    }
}

/// For each value of a loop's body, whether it can be evaluated for a step before the steps in between have run.
fn known_ahead(body: &Graph, counted: &Counted) -> Vec<bool> {
    let mut known: Vec<bool> = Vec::with_capacity(body.value_count());
    for (_, node) in body.nodes() {
        let is_known = match &node.op {
            &Op::Parameter(at, _) => body.keeps(at) || counted.inductions.iter().any(|&(position, _)| position == at),
            op if op.has_effects() || op.is_matmul() || !op.regions().is_empty() => false,
            _ => node.operands.iter().all(|operand| known[operand.as_u32() as usize]),
        };
        known.extend(node.results().map(|_| is_known));
    }
    known
}
