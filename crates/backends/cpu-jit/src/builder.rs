//! Builds a function from structured control flow. A pure op is made once, outside every loop that it can be.

use cranelift_entity::{PrimaryMap, SecondaryMap};
use ferrox_kernel_ir::{Comparison, Type};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::ir::{Block, BlockData, Exit, Function, Node, Op, Value, Values, Words, signed};
use crate::prune::prune;

struct Scope {
    /// Where its next op goes.
    block: Block,
    /// The depth of the innermost branch around it. Nothing is hoisted out of a branch.
    floor: usize,
    is_cold: bool,
    computed: Vec<Value>,
}

pub struct Builder {
    function: Function,
    scopes: Vec<Scope>,
    depths: SecondaryMap<Value, usize>,
    computed: FxHashMap<Node, Value>,
    patterns: FxHashMap<Words, Value>,
}

/// A predicate as a comparison, which can then be fused with its use.
struct Condition {
    comparison: Comparison,
    ty: Type,
    operands: [Value; 2],
    is_inverted: bool,
}

/// A branch that is being built.
pub struct Fork {
    from: Block,
    condition: Value,
    first_blocks: Vec<Block>,
    ends: Vec<(Block, Vec<Value>)>,
}

/// A loop that is being built.
pub struct Loop {
    head: Block,
    ends: Vec<(Block, Vec<Value>)>,
}

impl Builder {
    /// Returns the builder and the function's parameters.
    pub fn new(vector_bytes: usize) -> (Self, [Value; 3]) {
        let (nodes, mut blocks) = (PrimaryMap::new(), PrimaryMap::new());
        let block = blocks.push(BlockData::default());
        let function = Function { vector_bytes, nodes, blocks, patterns: Vec::new(), scratch_bytes: 0 };
        let scopes = vec![Scope { block, floor: 0, is_cold: false, computed: Vec::new() }];
        let (depths, computed, patterns) = Default::default();
        let mut b = Self { function, scopes, depths, computed, patterns };
        let parameters = [Type::I64, Type::I64, Type::I32].map(|ty| b.parameter(ty, false));
        (b, parameters)
    }

    pub fn finish(mut self) -> Function {
        prune(&mut self.function);
        self.function
    }

    pub fn vector_bytes(&self) -> usize {
        self.function.vector_bytes
    }

    pub fn node(&self, value: Value) -> &Node {
        &self.function.nodes[value]
    }

    pub fn is_vector(&self, value: Value) -> bool {
        self.node(value).is_vector
    }

    /// Sets scratch memory aside, and gives its offset.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.function.scratch_bytes;
        self.function.scratch_bytes += bytes.next_multiple_of(size_of::<Words>());
        offset
    }

    pub fn scalar(&mut self, ty: Type, bits: u64) -> Value {
        let op = Op::Constant(bits & u64::MAX >> (64 - ty.bits()));
        self.pure(op, integer(ty), false, &[])
    }

    /// The vector that has `lane(i)` in its lane `i`.
    pub fn pattern(&mut self, ty: Type, lane: impl Fn(usize) -> u64) -> Value {
        let (count, is_wide) = (self.vector_bytes() / 4, ty.bits() == 64);
        let word = |at: usize| if is_wide { lane(at / 2) >> (at % 2 * 32) } else { lane(at) } as u32;
        let words = std::array::from_fn(|at| word(at % count));
        let Function { nodes, patterns, .. } = &mut self.function;
        *self.patterns.entry(words).or_insert_with(|| {
            patterns.push(words);
            nodes.push(Node { op: Op::Pattern(patterns.len() - 1), ty, is_vector: true, operands: smallvec![] })
        })
    }

    /// A constant in the same kind of register as `other`.
    pub fn like(&mut self, other: Value, ty: Type, bits: u64) -> Value {
        if self.is_vector(other) { self.pattern(ty, |_| bits) } else { self.scalar(ty, bits) }
    }

    /// The bits of a constant scalar, or those that every lane of a constant vector has.
    pub fn known(&self, value: Value, ty: Type) -> Option<u64> {
        match self.node(value).op {
            Op::Constant(bits) => Some(bits),
            Op::Pattern(index) => {
                let mut lanes = self.function.patterns[index].chunks(ty.bits() as usize / 32);
                let first = lanes.next()?;
                let bits = first.iter().rev().fold(0, |bits, &word| bits << 32 | u64::from(word));
                lanes.all(|lane| lane == first).then_some(bits)
            }
            _ => None,
        }
    }

    /// A pure op whose result is in the same kind of register as its first operand.
    pub fn op(&mut self, op: Op, ty: Type, operands: &[Value]) -> Value {
        let mut operands: Values = operands.into();
        if matches!(op, Op::Add | Op::Mul | Op::And | Op::Or | Op::Xor | Op::MulWide | Op::Fma) {
            // Instructions overwrite their first operand, and can take their second from memory.
            operands[..2].sort_by_key(|&value| (self.node(value).op.is_constant(), std::cmp::Reverse(value)));
        }
        let folded = if ty.is_float() { None } else { self.fold(op, ty, &operands) };
        folded.unwrap_or_else(|| self.pure(op, ty, self.is_vector(operands[0]), &operands))
    }

    /// `x op constant`.
    pub fn with(&mut self, op: Op, ty: Type, x: Value, constant: u64) -> Value {
        let constant = self.like(x, ty, constant);
        self.op(op, ty, &[x, constant])
    }

    fn fold(&mut self, op: Op, ty: Type, operands: &[Value]) -> Option<Value> {
        if let (Op::Resize { signed: is_signed }, &[x]) = (op, operands) {
            let bits = self.known(x, ty)?;
            return Some(self.scalar(ty, if is_signed { signed(bits, Type::I32) as u64 } else { bits }));
        }
        let &[x, y] = operands else { return None };
        let (constant, ones) = (self.known(y, ty)?, u64::MAX >> (64 - ty.bits()));
        Some(match (op, self.known(x, ty)) {
            (Op::Add | Op::Sub | Op::Or | Op::Xor | Op::ShiftLeft | Op::ShiftRight { .. }, _) if constant == 0 => x,
            (Op::And, _) if constant == ones => x,
            (Op::And | Op::Mul, _) if constant == 0 => y,
            (Op::Add, Some(other)) => self.like(x, ty, other.wrapping_add(constant)),
            (Op::Mul, Some(other)) => self.like(x, ty, other.wrapping_mul(constant)),
            (Op::Or, Some(other)) => self.like(x, ty, other | constant),
            (Op::Xor, Some(other)) => self.like(x, ty, other ^ constant),
            (Op::Mul, _) if constant.is_power_of_two() => self.with(Op::ShiftLeft, ty, x, constant.ilog2().into()),
            _ => return None,
        })
    }

    /// A scalar in every lane, or a vector as it is.
    pub fn splat(&mut self, value: Value) -> Value {
        match *self.node(value) {
            Node { is_vector: true, .. } => value,
            Node { op: Op::Constant(bits), ty, .. } => self.pattern(ty, |_| bits),
            Node { ty, .. } => self.pure(Op::Splat, ty, true, &[value]),
        }
    }

    /// The first lane of a vector, or a scalar as it is.
    pub fn first(&mut self, value: Value, ty: Type) -> Value {
        match self.known(value, ty) {
            _ if !self.is_vector(value) => value,
            Some(bits) => self.scalar(ty, bits),
            None => self.pure(Op::First, integer(ty), false, &[value]),
        }
    }

    /// `ty` is that of the operands. A vector's lanes stay as wide.
    pub fn compare(&mut self, comparison: Comparison, ty: Type, x: Value, y: Value) -> Value {
        use Comparison::*;
        if !self.is_vector(x) {
            let [yes, no] = [u64::MAX, 0].map(|bits| self.scalar(Type::I32, bits));
            return match (comparison, self.known(x, ty).zip(self.known(y, ty))) {
                (Eq | Ne, Some((x, y))) => [no, yes][usize::from((x == y) == (comparison == Eq))],
                _ => self.pure(Op::Choose(comparison), Type::I32, false, &[x, y, yes, no]),
            };
        }
        let opposite = match comparison {
            _ if ty.is_float() => return self.op(Op::Compare(comparison), ty, &[x, y]),
            Eq | Lt => return self.op(Op::Compare(comparison), ty, &[x, y]),
            LtUnsigned => {
                let [x, y] = [x, y].map(|value| self.with(Op::Xor, ty, value, 1 << (ty.bits() - 1)));
                return self.compare(Lt, ty, x, y);
            }
            Ne => self.compare(Eq, ty, x, y),
            Le => self.compare(Lt, ty, y, x),
            LeUnsigned => self.compare(LtUnsigned, ty, y, x),
        };
        self.not(opposite)
    }

    /// Negates a predicate.
    pub fn not(&mut self, predicate: Value) -> Value {
        self.with(Op::Xor, Type::I32, predicate, u64::MAX)
    }

    /// All three are scalars, or vectors whose lanes are equally wide.
    pub fn select(&mut self, predicate: Value, on_true: Value, on_false: Value) -> Value {
        match self.known(predicate, Type::I32) {
            Some(0) => return on_false,
            None if on_true != on_false => {}
            _ => return on_true,
        }
        let Condition { comparison, ty, operands: [x, y], is_inverted } = self.condition(predicate);
        let (ty, is_vector) = if self.is_vector(on_true) { (ty, true) } else { (self.node(on_true).ty, false) };
        let operands = if is_inverted { [x, y, on_false, on_true] } else { [x, y, on_true, on_false] };
        self.pure(Op::Choose(comparison), ty, is_vector, &operands)
    }

    /// A bit for each word of a vector of predicates.
    pub fn bits(&mut self, predicate: Value) -> Value {
        let Condition { comparison, ty, operands, is_inverted } = match self.condition(predicate) {
            condition if condition.ty.bits() == 32 => condition,
            _ => self.is_nonzero(predicate),
        };
        let bits = self.pure(Op::Test(comparison, ty), Type::I32, false, &operands);
        self.with(Op::Xor, Type::I32, bits, if is_inverted { self.all_bits() } else { 0 })
    }

    /// What [`Self::bits`] gives where the predicate holds in every lane.
    pub fn all_bits(&self) -> u64 {
        (1 << (self.vector_bytes() / 4)) - 1
    }

    fn condition(&mut self, predicate: Value) -> Condition {
        let Node { op, ty, is_vector, operands } = self.node(predicate).clone();
        let is = |position: usize, bits: u32| self.known(operands[position], Type::I32) == Some(bits.into());
        let of = |comparison, x, y| Condition { comparison, ty, operands: [x, y], is_inverted: false };
        match op {
            Op::Compare(comparison) => of(comparison, operands[0], operands[1]),
            Op::Choose(comparison) if !is_vector && is(2, u32::MAX) && is(3, 0) => {
                of(comparison, operands[0], operands[1])
            }
            Op::Xor if is(1, u32::MAX) => {
                let inner = self.condition(operands[0]);
                Condition { is_inverted: !inner.is_inverted, ..inner }
            }
            _ => self.is_nonzero(predicate),
        }
    }

    fn is_nonzero(&mut self, value: Value) -> Condition {
        let operands = [value, self.like(value, Type::I32, 0)];
        Condition { comparison: Comparison::Eq, ty: Type::I32, operands, is_inverted: true }
    }

    fn pure(&mut self, op: Op, ty: Type, is_vector: bool, operands: &[Value]) -> Value {
        let node = Node { op, ty, is_vector, operands: operands.into() };
        if let Some(&value) = self.computed.get(&node) {
            return value;
        }
        let value = self.function.nodes.push(node.clone());
        self.computed.insert(node, value);
        if !op.is_constant() {
            let depth = operands.iter().map(|&operand| self.depths[operand]).fold(self.scope().floor, usize::max);
            self.place(value, depth);
            self.scopes[depth].computed.push(value);
        }
        value
    }

    /// Appends an op that may be neither hoisted nor shared, because it touches memory or may trap.
    pub fn effect(&mut self, op: Op, ty: Type, is_vector: bool, operands: &[Value]) -> Value {
        let value = self.function.nodes.push(Node { op, ty, is_vector, operands: operands.into() });
        self.place(value, self.scopes.len() - 1);
        value
    }

    fn place(&mut self, value: Value, depth: usize) {
        self.depths[value] = depth;
        self.function.blocks[self.scopes[depth].block].body.push(value);
    }

    fn parameter(&mut self, ty: Type, is_vector: bool) -> Value {
        let value = self.function.nodes.push(Node { op: Op::Parameter, ty, is_vector, operands: smallvec![] });
        let block = self.scope().block;
        self.depths[value] = self.scopes.len() - 1;
        self.function.blocks[block].parameters.push(value);
        value
    }

    fn parameters_like(&mut self, values: &[Value]) -> Vec<Value> {
        values.iter().map(|&value| self.parameter(self.node(value).ty, self.is_vector(value))).collect()
    }

    fn scope(&self) -> &Scope {
        self.scopes.last().expect("a scope is open")
    }

    fn new_block(&mut self, is_cold: bool) -> Block {
        let is_cold = is_cold || self.scope().is_cold;
        self.function.blocks.push(BlockData { is_cold, ..BlockData::default() })
    }

    fn open(&mut self, is_branch: bool, is_cold: bool) -> Block {
        let (block, floor) = (self.new_block(is_cold), if is_branch { self.scopes.len() } else { self.scope().floor });
        self.scopes.push(Scope { block, floor, is_cold: self.function.blocks[block].is_cold, computed: Vec::new() });
        block
    }

    /// Closes the innermost scope, and returns its last block.
    fn close(&mut self) -> Block {
        let scope = self.scopes.pop().expect("a scope is open");
        scope.computed.into_iter().for_each(|value| _ = self.computed.remove(&self.function.nodes[value]));
        scope.block
    }

    fn continue_in_new_block(&mut self) -> Block {
        let block = self.new_block(false);
        self.scopes.last_mut().expect("a scope is open").block = block;
        block
    }

    fn branch(&mut self, from: Block, predicate: Value, [yes, no]: [Block; 2]) {
        let Condition { comparison, operands, is_inverted, .. } = self.condition(predicate);
        self.function.blocks[from].exit =
            Exit::Branch(comparison, operands, if is_inverted { [no, yes] } else { [yes, no] });
    }

    /// Continues in a new block to which all of `ends` jump, and returns its parameters, which take their values.
    fn join(&mut self, ends: Vec<(Block, Vec<Value>)>) -> Vec<Value> {
        let block = self.continue_in_new_block();
        let results = self.parameters_like(&ends[0].1);
        ends.into_iter().for_each(|(end, values)| self.function.blocks[end].exit = Exit::Jump(block, values));
        results
    }

    /// What follows runs only if the scalar `condition` holds.
    pub fn begin_if(&mut self, condition: Value) -> Fork {
        let from = self.scope().block;
        Fork { from, condition, first_blocks: vec![self.open(true, false)], ends: Vec::new() }
    }

    pub fn begin_else(&mut self, fork: &mut Fork, values: Vec<Value>, is_cold: bool) {
        fork.ends.push((self.close(), values));
        fork.first_blocks.push(self.open(true, is_cold));
    }

    /// Returns the values of whichever arm ran.
    pub fn end_if(&mut self, mut fork: Fork, values: Vec<Value>) -> Vec<Value> {
        fork.ends.push((self.close(), values));
        self.branch(fork.from, fork.condition, [fork.first_blocks[0], fork.first_blocks[1]]);
        self.join(fork.ends)
    }

    /// Returns the loop, and its carried values as they are at the start of each iteration.
    pub fn begin_loop(&mut self, initial: Vec<Value>) -> (Loop, Vec<Value>) {
        let (from, head) = (self.scope().block, self.open(false, false));
        let carried = self.parameters_like(&initial);
        self.function.blocks[from].exit = Exit::Jump(head, initial);
        (Loop { head, ends: Vec::new() }, carried)
    }

    pub fn break_if(&mut self, open_loop: &mut Loop, condition: Value, results: Vec<Value>) {
        let (from, leaves) = (self.scope().block, self.new_block(true));
        let stays = self.continue_in_new_block();
        self.branch(from, condition, [leaves, stays]);
        open_loop.ends.push((leaves, results));
    }

    /// Returns the results of whichever break was taken. There must be one.
    pub fn end_loop(&mut self, open_loop: Loop, carried: Vec<Value>) -> Vec<Value> {
        let last = self.close();
        self.function.blocks[last].exit = Exit::Jump(open_loop.head, carried);
        self.join(open_loop.ends)
    }
}

/// The integer type that has the same bits.
pub fn integer(ty: Type) -> Type {
    if ty.bits() == 64 { Type::I64 } else { Type::I32 }
}
