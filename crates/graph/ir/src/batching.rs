//! Applies an op or a graph to each member of a batch at once, as `jax.vmap` does. The batch is a new first axis.

use itertools::{Itertools, chain};
use smallvec::smallvec;

use crate::{BinaryOp, Builder, Dims, Direction, Dot, ElementType, Graph, Indexing, Literal, Node, Op, PadAxis};
use crate::{SliceAxis, TensorType, UnaryOp, Value, Values, WindowAxis, region};

/// An operand of a batched op.
#[derive(Clone, Copy)]
pub enum Batching {
    /// One array that every member of the batch uses.
    Shared(Value),
    /// Each member's array, along the first axis.
    Stacked(Value),
}

use Batching::{Shared, Stacked};

impl Batching {
    pub fn value(self) -> Value {
        let (Shared(value) | Stacked(value)) = self;
        value
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Shared(_))
    }

    /// `value`, batched as this is.
    pub fn like(self, value: Value) -> Self {
        if self.is_shared() { Shared(value) } else { Stacked(value) }
    }
}

/// Where `axes` lie once there is a batch axis before them.
pub fn after_batch_axis(axes: &[usize]) -> Dims {
    axes.iter().map(|axis| axis + 1).collect()
}

/// The same, with the batch axis itself.
pub fn with_batch_axis(axes: &[usize]) -> Dims {
    chain!([0], after_batch_axis(axes)).collect()
}

impl Builder {
    /// The operand with a first axis of `size`.
    pub fn stacked(&mut self, operand: Batching, size: usize) -> Value {
        let Shared(value) = operand else { return operand.value() };
        let dims = self.dims(value);
        self.broadcast(value, &[&[size], &dims[..]].concat(), &Dims::from_iter(1..=dims.len()))
    }

    /// The stacked results of `op` for a batch of `size`, or `None` if no rule batches it.
    pub fn batched_op(&mut self, op: &Op, operands: &[Batching], size: usize) -> Option<Values> {
        let with_size = |dims: &[usize]| chain!([size], dims.iter().copied()).collect::<Dims>();
        // A padding value or an initial value stays a scalar.
        let scalars = match op {
            Op::Pad(_) => 1,
            Op::Reduce { .. } | Op::ReduceWindow { .. } => operands.len() / 2,
            _ => 0,
        };
        let (arrays, scalars) = operands.split_at(operands.len() - scalars);
        let op = match op {
            _ if !scalars.iter().all(Batching::is_shared) => return None,
            Op::Dot(dot) => return Some(smallvec![self.batched_dot(dot, [operands[0], operands[1]], size)]),
            Op::Gather { indexing, sizes } => {
                return Some(smallvec![self.batched_gather(indexing, sizes, [operands[0], operands[1]], size)]);
            }
            Op::DynamicSlice(sizes) if !sizes.is_empty() => {
                return Some(smallvec![self.batched_dynamic_slice(sizes, operands, size)]);
            }
            Op::Broadcast { dims, axes } => Op::Broadcast { dims: with_size(dims), axes: with_batch_axis(axes) },
            Op::Reshape(dims) => Op::Reshape(with_size(dims)),
            Op::Transpose(order) => Op::Transpose(with_batch_axis(order)),
            Op::Slice(axes) => Op::Slice([&[SliceAxis::range(0, size)], &axes[..]].concat()),
            Op::Reverse(axes) => Op::Reverse(after_batch_axis(axes)),
            Op::Pad(axes) => Op::Pad([&[PadAxis::default()], &axes[..]].concat()),
            Op::Concatenate(axis) => Op::Concatenate(axis + 1),
            Op::Reduce { axes, body } => Op::Reduce { axes: after_batch_axis(axes), body: body.clone() },
            Op::ReduceWindow { window, body } => {
                let member = WindowAxis { size: 1, stride: 1, dilation: 1, padding: PadAxis::default() };
                Op::ReduceWindow { window: [&[member], &window[..]].concat(), body: body.clone() }
            }
            Op::Sort { axis, comparator } => Op::Sort { axis: axis + 1, comparator: comparator.clone() },
            // These take leading axes as a batch already.
            Op::TopK(_) | Op::Fft { .. } | Op::Cholesky { .. } | Op::TriangularSolve(_) | Op::Linalg(_) => op.clone(),
            _ if op.is_elementwise() => op.clone(),
            _ => return None,
        };
        let mut operands: Values = arrays.iter().map(|&array| self.stacked(array, size)).collect();
        operands.extend(scalars.iter().map(|scalar| scalar.value()));
        Some(self.push(op, &operands))
    }

    /// The stacked results of a graph without effects, for each member of a batch.
    ///
    /// `active` is a boolean for each member. The others' results are unspecified, and they take no step of any loop,
    /// so a loop that would never end on their data does no harm.
    pub fn vmap(&mut self, graph: &Graph, arguments: &[Batching], active: Value) -> Values {
        let size = self.ty(active).dims[0];
        let mut translated: Vec<Batching> = Vec::with_capacity(graph.value_count());
        for (_, node) in graph.nodes() {
            let operands = node.operands.iter().map(|operand| translated[operand.as_u32() as usize]).collect_vec();
            let stacked = match &node.op {
                Op::Parameter(position, _) => {
                    translated.push(arguments[*position]);
                    continue;
                }
                Op::While { condition, body } => self.batched_while(condition, body, &operands, active),
                Op::Case(branches) => {
                    self.batched_case(&branches.iter().map(|branch| &**branch).collect_vec(), &operands, active)
                }
                op if operands.iter().all(Batching::is_shared) => {
                    let operands: Values = operands.iter().map(|operand| operand.value()).collect();
                    translated.extend(self.push(op.clone(), &operands).into_iter().map(Shared));
                    continue;
                }
                op => match self.batched_op(op, &operands, size) {
                    Some(results) => results,
                    None => self.one_member_at_a_time(graph, node, &operands, size),
                },
            };
            translated.extend(stacked.into_iter().map(Stacked));
        }
        graph.results().iter().map(|result| self.stacked(translated[result.as_u32() as usize], size)).collect()
    }

    /// With a shared operand, the batch becomes more rows of the other, so that the shared one is read once.
    fn batched_dot(&mut self, dot: &Dot, operands: [Batching; 2], size: usize) -> Value {
        let sides = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)];
        let Ok(shared) = operands.iter().positions(Batching::is_shared).exactly_one() else {
            let [(lhs_batch, lhs_contracting), (rhs_batch, rhs_contracting)] =
                sides.map(|(batch, contracting)| (with_batch_axis(batch), after_batch_axis(contracting)));
            let dot = Dot { lhs_batch, lhs_contracting, rhs_batch, rhs_contracting, ..*dot };
            let operands = operands.map(|operand| self.stacked(operand, size));
            return self.op(Op::Dot(Box::new(dot)), &operands);
        };
        let (varying, fixed) = (sides[1 - shared], sides[shared]);
        let operands = [operands[1 - shared].value(), operands[shared].value()];
        let batched = Dot {
            lhs_batch: after_batch_axis(varying.0),
            lhs_contracting: after_batch_axis(varying.1),
            rhs_batch: fixed.0.clone(),
            rhs_contracting: fixed.1.clone(),
            ..*dot
        };
        let matmul = self.op(Op::Dot(Box::new(batched)), &operands);
        let members = varying.0.len();
        let end_of_rows = self.ty(operands[0]).rank() - varying.1.len();
        let (rows, columns) = (members + 1..end_of_rows, end_of_rows..self.ty(matmul).rank());
        let (first, second) = if shared == 1 { (rows, columns) } else { (columns, rows) };
        self.transpose(matmul, &chain!([members], 0..members, first, second).collect::<Dims>())
    }

    fn batched_gather(&mut self, indexing: &Indexing, sizes: &[usize], operands: [Batching; 2], size: usize) -> Value {
        let (mut indexing, mut sizes) = (Box::new(indexing.clone()), Dims::from(sizes));
        indexing.window_axes = after_batch_axis(&indexing.window_axes);
        indexing.index_batch_axes = after_batch_axis(&indexing.index_batch_axes);
        indexing.index_vector_axis += 1;
        if !operands[0].is_shared() {
            sizes.insert(0, 1);
            indexing.index_batch_axes.insert(0, 0);
            indexing.operand_batch_axes = with_batch_axis(&indexing.operand_batch_axes);
            indexing.collapsed_axes = after_batch_axis(&indexing.collapsed_axes);
            indexing.indexed_axes = after_batch_axis(&indexing.indexed_axes);
        }
        let indices = self.stacked(operands[1], size);
        self.op(Op::Gather { indexing, sizes }, &[operands[0].value(), indices])
    }

    /// A dynamic slice is a gather of one window.
    fn batched_dynamic_slice(&mut self, sizes: &[usize], operands: &[Batching], size: usize) -> Value {
        let columns = operands[1..].iter().map(|&start| {
            let starts = self.stacked(start, size);
            self.reshape(starts, &[size, 1])
        });
        let (columns, axes) = (columns.collect_vec(), Dims::from_iter(0..sizes.len()));
        let indices = Stacked(self.concatenate(&columns, 1));
        let indexing = Indexing { window_axes: axes.clone(), indexed_axes: axes, ..Indexing::default() };
        self.batched_gather(&indexing, sizes, [operands[0], indices], size)
    }

    /// The loop goes on while any member's condition holds, and the others keep their state.
    fn batched_while(&mut self, condition: &Graph, body: &Graph, operands: &[Batching], active: Value) -> Values {
        let (size, carries) = (self.ty(active).dims[0], body.results().len());
        let mut operands = operands.to_vec();
        operands[..carries].iter_mut().for_each(|carry| *carry = Stacked(self.stacked(*carry, size)));
        let values = chain!(operands.iter().map(|operand| operand.value()), [active]).collect_vec();
        let test = |b: &mut Builder, state: &[Value]| {
            let arguments = operands.iter().zip(state).map(|(operand, &value)| operand.like(value)).collect_vec();
            let (active, holds) = (state[operands.len()], b.vmap(condition, &arguments, state[operands.len()])[0]);
            (b.and(holds, active), arguments)
        };
        let condition = region(self.types(&values), |b, state| {
            let goes_on = test(b, state).0;
            smallvec![b.reduce(BinaryOp::Or, goes_on, &[0])]
        });
        let body = region(self.types(&values), |b, state| {
            let (goes_on, arguments) = test(b, state);
            let next = b.vmap(body, &arguments, goes_on);
            b.select_members(goes_on, &next, state)
        });
        self.push(Op::While { condition, body }, &values)
    }

    /// Every branch is computed, each with only the members that take it active.
    fn batched_case(&mut self, branches: &[&Graph], operands: &[Batching], active: Value) -> Values {
        let [branch, others @ ..] = branches else { unreachable!("a conditional has a branch") };
        if others.is_empty() {
            return self.vmap(branch, &operands[1..], active);
        }
        let index = self.stacked(operands[0], self.ty(active).dims[0]);
        let is_first = self.compare_with(Direction::Eq, index, 0.0);
        let is_later = self.unary(UnaryOp::Not, is_first);
        let [first_active, later_active] = [is_first, is_later].map(|is_taken| self.and(is_taken, active));
        let first = self.vmap(branch, &operands[1..], first_active);
        // A negative index stays out of range, and so picks the last branch.
        let later_index = Stacked(self.binary_with(BinaryOp::Sub, index, 1.0));
        let later = self.batched_case(others, &[&[later_index], &operands[1..]].concat(), later_active);
        self.select_members(is_first, &first, &later)
    }

    /// For each member, its part of `on_true` if its `condition` holds, and otherwise of `on_false`.
    pub fn select_members(&mut self, condition: Value, on_true: &[Value], on_false: &[Value]) -> Values {
        let select = |(&on_true, &on_false): (&Value, &Value)| {
            let condition = self.broadcast(condition, &self.dims(on_true), &[0]);
            self.select(condition, on_true, on_false)
        };
        on_true.iter().zip(on_false).map(select).collect()
    }

    /// A loop over the batch, for an op that has no rule.
    fn one_member_at_a_time(&mut self, graph: &Graph, node: &Node, operands: &[Batching], size: usize) -> Values {
        let mut state = vec![self.constant(Literal::integer(ElementType::I64, 0))];
        for TensorType { element, dims } in graph.types(&node.results().collect_vec()) {
            state.push(self.filled(Literal::integer(element, 0), &[&[size], &dims[..]].concat()));
        }
        let carries = state.len();
        state.extend(operands.iter().map(|operand| operand.value()));
        let body = region(self.types(&state), |b, state| {
            let (member, zero) = (state[0], b.like(state[0], 0.0));
            let starts =
                |b: &Builder, stack: Value| chain!([member], std::iter::repeat_n(zero, b.ty(stack).rank() - 1));
            let one = |b: &Builder, stack: Value| chain!([1], b.dims(stack).into_iter().skip(1)).collect::<Dims>();
            let own = operands.iter().zip(&state[carries..]).map(|(operand, &array)| {
                if operand.is_shared() {
                    return array;
                }
                let part = b.op(Op::DynamicSlice(one(b, array)), &chain!([array], starts(b, array)).collect_vec());
                b.reshape(part, &b.dims(array)[1..])
            });
            let own: Values = own.collect();
            let mut next: Values = smallvec![b.binary_with(BinaryOp::Add, member, 1.0)];
            for (result, &stack) in b.push(node.op.clone(), &own).into_iter().zip(&state[1..]) {
                let part = b.reshape(result, &one(b, stack));
                next.push(b.op(Op::DynamicUpdateSlice, &chain!([stack, part], starts(b, stack)).collect_vec()));
            }
            next
        });
        self.push(Op::Repeat { count: size as u64, body }, &state)[1..].into()
    }
}
