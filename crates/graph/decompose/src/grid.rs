//! Writes a [`Grid`] as ordinary ops.
//!
//! The cells run in **waves**. A wave is the body, batched over some cells as `jax.vmap` would batch it, with a gather for
//! each read and a scatter for each write. The members of a wave that have left a loop, or have not taken a branch, are
//! **inactive**: they compute as the others do, and write nothing.

use ferrox_ir::Batching::{self, Shared, Stacked};
use ferrox_ir::{Access, AccessKind, AccessOperands, BinaryOp, Builder, Direction, ElementType, Graph, Grid, Indexing};
use ferrox_ir::{Literal, Monoid, Op, TensorType, Value, Values, region, row_major_strides};
use itertools::{Itertools, chain, izip};
use smallvec::smallvec;

/// The same grid without its `ordered` axes, along which each cell that is left loops.
pub fn with_loops(grid: &Grid, ordered: &[usize]) -> Grid {
    let position = TensorType::scalar(ElementType::I32);
    let mut grid = grid.clone();
    for &axis in ordered.iter().rev() {
        let types = vec![position.clone(); grid.counts.len()];
        let count = grid.counts.remove(axis) as f64;
        grid.launch_order.retain(|own| *own != axis);
        grid.launch_order.iter_mut().for_each(|own| *own -= usize::from(*own > axis));
        let condition = region(types.clone(), |b, state| smallvec![b.compare_with(Direction::Lt, state[0], count)]);
        let body = region(types.clone(), |b, state| {
            b.inline(&grid.body, &[&state[1..=axis], &state[..1], &state[axis + 1..]].concat());
            smallvec![b.binary_with(BinaryOp::Add, state[0], 1.0)]
        });
        grid.body = region(types[1..].to_vec(), |b, others| {
            let first = b.constant(Literal::integer(ElementType::I32, 0));
            b.push(Op::While { condition, body }, &[&[first], others].concat());
            Values::new()
        });
    }
    grid
}

/// The results of `grid`, whose cells run `size` at a time. Those must not depend on one another.
pub fn in_waves(b: &mut Builder, grid: &Grid, operands: &[Value], size: usize) -> Values {
    let (cells, flat) = (grid.cells(), operands.iter().map(|&array| b.reshape(array, &[b.ty(array).count()])));
    let mut state = flat.collect_vec();
    state.push(b.constant(Literal::integer(ElementType::U32, 0)));
    let body = region(b.types(&state), |b, state| {
        let (&first, arrays) = state.split_last().expect("the state has a counter");
        let (member, firsts) = (b.iota(ElementType::U32, &[size], 0), b.broadcast(first, &[size], &[]));
        let cell = b.binary(BinaryOp::Add, firsts, member);
        let active = match cells.is_multiple_of(size) {
            true => b.filled(Literal::integer(ElementType::Bool, 1), &[size]),
            false => b.compare_with(Direction::Lt, cell, cells as f64),
        };
        let position = |(&count, stride): (&usize, usize)| {
            let quotient = b.binary_with(BinaryOp::Div, cell, stride as f64);
            let remainder = b.binary_with(BinaryOp::Rem, quotient, count as f64);
            Stacked(b.convert(remainder, ElementType::I32))
        };
        let positions = grid.counts.iter().zip(row_major_strides(&grid.counts)).map(position).collect_vec();
        let mut wave = Wave { arrays: arrays.to_vec(), active };
        wave.run(b, &grid.body, &positions);
        chain!(wave.arrays, [b.binary_with(BinaryOp::Add, first, size as f64)]).collect()
    });
    let state = match cells.div_ceil(size) {
        1 => b.inline(&body, &state),
        count => b.push(Op::Repeat { count: count as u64, body }, &state),
    };
    grid.written.iter().map(|&array| b.reshape(state[array], &b.dims(operands[array]))).collect()
}

struct Wave {
    /// What each of the grid's arrays holds now, flattened.
    arrays: Vec<Value>,
    /// A boolean for each member.
    active: Value,
}

impl Wave {
    fn run(&mut self, b: &mut Builder, graph: &Graph, arguments: &[Batching]) -> Vec<Batching> {
        let mut translated: Vec<Batching> = Vec::with_capacity(graph.value_count());
        for (_, node) in graph.nodes() {
            let operands = node.operands.iter().map(|operand| translated[operand.as_u32() as usize]).collect_vec();
            b.locate(node.location.clone());
            translated.extend(match &node.op {
                Op::Parameter(position, _) => vec![arguments[*position]],
                Op::Access(access) => self.access(b, access, &graph.types(&node.operands), &operands),
                Op::While { condition, body } => self.repeat(b, condition, body, operands),
                Op::Case(branches) => self.branch(b, &branches.iter().map(|branch| &**branch).collect_vec(), &operands),
                op => self.apply(b, graph.types(&node.operands), &operands, |b, operands| b.push(op.clone(), operands)),
            });
        }
        graph.results().iter().map(|result| translated[result.as_u32() as usize]).collect()
    }

    /// Batches what `build` makes of one member's operands, which have `types`.
    fn apply(
        &self,
        b: &mut Builder,
        types: Vec<TensorType>,
        operands: &[Batching],
        build: impl FnOnce(&mut Builder, &[Value]) -> Values,
    ) -> Vec<Batching> {
        match operands.iter().all(Batching::is_shared) {
            true => build(b, &values(operands)).into_iter().map(Shared).collect(),
            false => b.vmap(&region(types, build), operands, self.active).into_iter().map(Stacked).collect(),
        }
    }

    fn access(
        &mut self,
        b: &mut Builder,
        access: &Access,
        types: &[TensorType],
        operands: &[Batching],
    ) -> Vec<Batching> {
        let located = self.apply(b, types.to_vec(), operands, |b, operands| locate(b, access, operands));
        let (array, given) = (self.arrays[access.array], access.operands(operands).values);
        if !access.kind.writes() {
            let offsets = types[1].with_element(b.element(located[1].value()));
            let types = vec![b.ty(array).clone(), types[0].clone(), offsets, types[1].clone()];
            return self.apply(b, types, &[Shared(array), located[0], located[1], given], |b, operands| {
                let loaded = b.take(operands[0], operands[2]);
                smallvec![b.select(operands[1], loaded, operands[3])]
            });
        }
        let [valid, offsets, given] = [located[0], located[1], given].map(|operand| self.stacked(b, operand));
        let (active, outside) = (b.broadcast(self.active, &b.dims(valid), &[0]), b.like(offsets, -1.0));
        let writes = b.and(valid, active);
        let offsets = b.select(writes, offsets, outside);
        let indexing = Box::new(Indexing {
            collapsed_axes: smallvec![0],
            indexed_axes: smallvec![0],
            index_vector_axis: b.ty(offsets).rank(),
            ..Indexing::default()
        });
        let body = match access.kind {
            AccessKind::Combine(op) => Monoid::new(op, access.ty.element).expect("its type was checked").region(),
            _ => region(vec![TensorType::scalar(access.ty.element); 2], |_, pair| smallvec![pair[1]]),
        };
        let scatter = Op::Scatter { indexing, unique: access.kind == AccessKind::Store, body };
        self.arrays[access.array] = b.op(scatter, &[array, offsets, given]);
        Vec::new()
    }

    /// A carry stays shared if every member would give it the same values.
    fn repeat(&mut self, b: &mut Builder, condition: &Graph, body: &Graph, mut state: Vec<Batching>) -> Vec<Batching> {
        let is_in_step = loop {
            let is_in_step = !condition.has_effects() && self.rehearse(b, condition, &state)[0].is_shared();
            let (next, mut is_settled) = (self.rehearse(b, body, &state), true);
            for (position, next) in next.into_iter().enumerate() {
                if state[position].is_shared() && !body.keeps(position) && !(is_in_step && next.is_shared()) {
                    (state[position], is_settled) = (Stacked(self.stacked(b, state[position])), false);
                }
            }
            if is_settled {
                break is_in_step;
            }
        };
        let outer_active = self.active;
        if !is_in_step {
            self.test(b, condition, &state);
        }
        let operands = self.packed(&state);
        let tested = region(b.types(&operands), |b, packed| {
            let (mut wave, state) = self.unpacked(packed, &state);
            smallvec![if is_in_step { wave.run(b, condition, &state)[0].value() } else { wave.is_any_active(b) }]
        });
        let stepped = region(b.types(&operands), |b, packed| {
            let (mut wave, mut state) = self.unpacked(packed, &state);
            for (position, next) in wave.run(b, body, &state).into_iter().enumerate() {
                state[position] = match state[position] {
                    _ if body.keeps(position) => continue,
                    Shared(_) => next,
                    Stacked(_) if is_in_step => Stacked(wave.stacked(b, next)),
                    Stacked(old) => wave.where_active(b, next, old),
                };
            }
            if !is_in_step {
                wave.test(b, condition, &state);
            }
            wave.packed(&state)
        });
        let (wave, state) = self.unpacked(&b.push(Op::While { condition: tested, body: stepped }, &operands), &state);
        *self = Self { active: outer_active, ..wave };
        state[..body.results().len()].to_vec()
    }

    /// The branches run one after another, each only if some member takes it.
    fn branch(&mut self, b: &mut Builder, branches: &[&Graph], operands: &[Batching]) -> Vec<Batching> {
        let (index, size) = (self.stacked(b, operands[0]), b.ty(self.active).count());
        let index = b.bitcast(index, ElementType::U32);
        let index = b.binary_with(BinaryOp::Min, index, (branches.len() - 1) as f64);
        let zeros = |ty: TensorType| b.filled(Literal::integer(ty.element, 0), &[&[size], &ty.dims[..]].concat());
        let mut results = branches[0].types(branches[0].results()).into_iter().map(zeros).map(Stacked).collect_vec();
        for (number, branch) in branches.iter().enumerate() {
            if !branch.has_effects() && results.is_empty() {
                continue;
            }
            let is_taken = b.compare_with(Direction::Eq, index, number as f64);
            let takers = Self { arrays: self.arrays.clone(), active: b.and(self.active, is_taken) };
            let (state, kept) = ([&results[..], &operands[1..]].concat(), self.arrays.len() + 1 + results.len());
            let (packed, is_any_taken) = (takers.packed(&state), takers.is_any_active(b));
            let skipped = region(b.types(&packed), |_, packed| packed[..kept].into());
            let taken = region(b.types(&packed), |b, packed| {
                let (mut wave, state) = self.unpacked(packed, &state);
                let new = wave.run(b, branch, &state[results.len()..]);
                wave.packed(&izip!(new, state).map(|(new, old)| wave.where_active(b, new, old.value())).collect_vec())
            });
            let choice = b.convert(is_any_taken, ElementType::I32);
            let packed = b.push(Op::Case(vec![skipped, taken]), &[&[choice], &packed[..]].concat());
            let wave;
            (wave, results) = self.unpacked(&packed, &results);
            self.arrays = wave.arrays;
        }
        results
    }

    /// How the results of `graph` would be batched. Their values belong to no graph.
    fn rehearse(&self, b: &Builder, graph: &Graph, arguments: &[Batching]) -> Vec<Batching> {
        let (mut scratch, packed) = Builder::with_parameters(b.types(&self.packed(arguments)));
        let (mut wave, arguments) = self.unpacked(&packed, arguments);
        wave.run(&mut scratch, graph, &arguments)
    }

    /// Leaves active only the members for which `condition` holds.
    fn test(&mut self, b: &mut Builder, condition: &Graph, state: &[Batching]) {
        let holds = self.run(b, condition, state)[0];
        let holds = self.stacked(b, holds);
        self.active = b.and(self.active, holds);
    }

    fn is_any_active(&self, b: &mut Builder) -> Value {
        b.reduce(BinaryOp::Or, self.active, &[0])
    }

    fn where_active(&self, b: &mut Builder, new: Batching, old: Value) -> Batching {
        let new = self.stacked(b, new);
        Stacked(b.select_members(self.active, &[new], &[old])[0])
    }

    fn stacked(&self, b: &mut Builder, operand: Batching) -> Value {
        b.stacked(operand, b.ty(self.active).count())
    }

    /// The wave and `state` as the operands or the results of a region.
    fn packed(&self, state: &[Batching]) -> Values {
        chain!(self.arrays.iter().copied(), [self.active], values(state)).collect()
    }

    /// The reverse, for a state that is batched as `model` is.
    fn unpacked(&self, packed: &[Value], model: &[Batching]) -> (Self, Vec<Batching>) {
        let (arrays, rest) = packed.split_at(self.arrays.len());
        let state = model.iter().zip(&rest[1..]).map(|(model, &value)| model.like(value));
        (Self { arrays: arrays.to_vec(), active: rest[0] }, state.collect())
    }
}

fn values(operands: &[Batching]) -> Values {
    operands.iter().map(|operand| operand.value()).collect()
}

/// Which elements of a tile are accessed, and where they lie in the flattened array.
fn locate(b: &mut Builder, access: &Access, operands: &[Value]) -> Values {
    let (AccessOperands { mask, indices, .. }, ty) = (access.operands(operands), &access.ty);
    let element = ElementType::index_for(ty.count());
    let (mut valid, mut offsets) = (mask, b.filled(Literal::integer(element, 0), &b.dims(mask)));
    for (&index, &size, stride) in izip!(indices, &ty.dims, row_major_strides(&ty.dims)) {
        let (unsigned, wide) = (b.bitcast(index, ElementType::U32), b.convert(index, element));
        let is_inside = b.compare_with(Direction::Lt, unsigned, size.min(1 << 31) as f64);
        let distance = b.binary_with(BinaryOp::Mul, wide, stride as f64);
        (valid, offsets) = (b.and(valid, is_inside), b.binary(BinaryOp::Add, offsets, distance));
    }
    smallvec![valid, offsets]
}
