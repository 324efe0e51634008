//! Builds kernels. Each pure expression is computed once, outside every loop that it does not depend on.

mod control;
mod tiles;

use cranelift_entity::{PrimaryMap, SecondaryMap};
use rustc_hash::FxHashMap;

use crate::prune::prune;
use crate::{Access, Address, Array, Binary, Buffer, Comparison, Expr, Kernel, Reg, Regs, SharedArray};
use crate::{Mma, MmaInput, Statement, Storage, Type, Unary};

/// A register that may be assigned. Reading it takes a snapshot, so that every [`Reg`] a client holds is a value.
#[derive(Clone, Copy, Debug)]
pub struct Variable(Reg);

/// Identifies an open or closed scope: how deep it is, and which of the scopes ever opened.
#[derive(Clone, Copy, Default, PartialEq)]
struct ScopeId {
    depth: usize,
    serial: usize,
}

#[derive(Clone)]
struct Scope {
    id: ScopeId,
    /// The depth of the innermost branch around this scope. Nothing is hoisted out of a branch.
    floor: usize,
    statements: Vec<Statement>,
}

#[derive(Clone)]
pub struct Builder {
    kernel: Kernel,
    special_functions: bool,
    scopes: Vec<Scope>,
    opened: usize,
    /// The scope in which each register is defined.
    defined_in: SecondaryMap<Reg, ScopeId>,
    constants: SecondaryMap<Reg, Option<u64>>,
    computed: FxHashMap<(Type, Expr), Reg>,
}

macro_rules! binary {
    ($($method:ident $op:ident),*) => {$(
        pub fn $method(&mut self, lhs: Reg, rhs: Reg) -> Reg {
            self.binary(Binary::$op, lhs, rhs)
        }
    )*};
}

impl Builder {
    /// `special_functions` says whether the target has the `Approx` ops.
    pub fn new(name: impl Into<String>, threads: u32, special_functions: bool) -> Self {
        let (buffers, shared, body) = Default::default();
        Self {
            kernel: Kernel {
                name: name.into(),
                threads,
                starts_early: true,
                is_short_running: true,
                buffers,
                streamed: Vec::new(),
                evicts_streamed: false,
                reread: Vec::new(),
                prefetches: false,
                segments: None,
                scalars: 0,
                shared,
                resident_blocks: None,
                specialisation: None,
                registers: PrimaryMap::new(),
                body,
            },
            special_functions,
            scopes: vec![Scope { id: ScopeId::default(), floor: 0, statements: Vec::new() }],
            opened: 0,
            defined_in: SecondaryMap::new(),
            constants: SecondaryMap::new(),
            computed: FxHashMap::default(),
        }
    }

    pub fn finish(mut self) -> Kernel {
        self.kernel.body = self.close();
        prune(&mut self.kernel);
        self.kernel
    }

    pub fn has_special_functions(&self) -> bool {
        self.special_functions
    }

    /// Those of a block.
    pub fn threads(&self) -> usize {
        self.kernel.threads as usize
    }

    /// How many registers have been made, which is about the number of instructions.
    pub fn register_count(&self) -> usize {
        self.kernel.registers.len()
    }

    pub fn ty(&self, reg: Reg) -> Type {
        self.kernel.registers[reg]
    }

    /// The bits of `reg`, if it is a constant.
    pub fn constant_bits(&self, reg: Reg) -> Option<u64> {
        self.constants[reg]
    }

    /// Whether `reg` may still be used: it was not defined in a loop or a branch that has ended.
    pub fn is_visible(&self, reg: Reg) -> bool {
        let id = self.defined_in[reg];
        self.scopes.get(id.depth).is_some_and(|scope| scope.id == id)
    }

    pub fn buffer(&mut self, storage: Storage, access: Access) -> Array {
        self.kernel.buffers.push(Buffer { storage, access });
        Array::Global(self.kernel.buffers.len() as u32 - 1)
    }

    pub fn shared(&mut self, storage: Storage, length: u32) -> Array {
        self.kernel.shared.push(SharedArray { storage, length });
        Array::Shared(self.kernel.shared.len() as u32 - 1)
    }

    /// Declares the next scalar argument.
    pub fn scalar(&mut self) -> Reg {
        self.kernel.scalars += 1;
        self.compute(Type::I64, Expr::Scalar(self.kernel.scalars - 1))
    }

    pub fn thread(&mut self) -> Reg {
        if self.kernel.threads == 1 { self.int(Type::I32, 0) } else { self.compute(Type::I32, Expr::Thread) }
    }

    pub fn block(&mut self) -> Reg {
        self.compute(Type::I32, Expr::Block)
    }

    pub fn constant(&mut self, ty: Type, bits: u64) -> Reg {
        let bits = bits & u64::MAX >> (64 - ty.bits());
        let reg = self.compute(ty, Expr::Constant(bits));
        self.constants[reg] = Some(bits);
        reg
    }

    pub fn int(&mut self, ty: Type, value: i64) -> Reg {
        self.constant(ty, value as u64)
    }

    pub fn float(&mut self, ty: Type, value: f64) -> Reg {
        self.constant(ty, if ty == Type::F32 { (value as f32).to_bits().into() } else { value.to_bits() })
    }

    pub fn truth(&mut self, value: bool) -> Reg {
        self.constant(Type::Pred, value.into())
    }

    pub fn unary(&mut self, op: Unary, operand: Reg) -> Reg {
        self.compute(op.result(self.ty(operand)), Expr::Unary(op, operand))
    }

    binary!(add Add, sub Sub, mul Mul, min Min, max Max, and And, or Or, xor Xor);

    #[track_caller]
    pub fn binary(&mut self, op: Binary, lhs: Reg, rhs: Reg) -> Reg {
        let ty = self.ty(lhs);
        assert_eq!(self.ty(rhs), op.second_operand(ty), "the second operand of {op:?}");
        match (op, self.constants[lhs], self.constants[rhs]) {
            _ if ty.is_float() => self.compute(ty, Expr::Binary(op, lhs, rhs)),
            (Binary::Add | Binary::Or | Binary::Xor, Some(0), _) | (Binary::Mul, Some(1), _) => rhs,
            (Binary::Add | Binary::Sub | Binary::Or | Binary::Xor, _, Some(0)) | (Binary::Mul, _, Some(1)) => lhs,
            (Binary::Add, Some(a), Some(b)) => self.constant(ty, a.wrapping_add(b)),
            (Binary::Mul, Some(a), Some(b)) => self.constant(ty, a.wrapping_mul(b)),
            (Binary::And, Some(1), _) if ty == Type::Pred => rhs,
            (Binary::And, _, Some(1)) if ty == Type::Pred => lhs,
            _ => self.compute(ty, Expr::Binary(op, lhs, rhs)),
        }
    }

    /// `lhs op rhs`, for an integer `lhs` and a constant `rhs`.
    pub fn binary_with(&mut self, op: Binary, lhs: Reg, rhs: i64) -> Reg {
        let rhs = self.int(op.second_operand(self.ty(lhs)), rhs);
        self.binary(op, lhs, rhs)
    }

    #[track_caller]
    pub fn compare(&mut self, comparison: Comparison, lhs: Reg, rhs: Reg) -> Reg {
        assert!(self.ty(lhs) == self.ty(rhs) && self.ty(lhs) != Type::Pred, "the operands of {comparison:?}");
        self.compute(Type::Pred, Expr::Compare(comparison, lhs, rhs))
    }

    /// Compares an integer with a constant.
    pub fn compare_with(&mut self, comparison: Comparison, lhs: Reg, rhs: i64) -> Reg {
        let rhs = self.int(self.ty(lhs), rhs);
        self.compare(comparison, lhs, rhs)
    }

    #[track_caller]
    pub fn fma(&mut self, a: Reg, b: Reg, c: Reg) -> Reg {
        assert!(self.ty(a).is_float() && self.ty(a) == self.ty(b) && self.ty(a) == self.ty(c), "the operands of fma");
        self.compute(self.ty(a), Expr::Fma(a, b, c))
    }

    #[track_caller]
    pub fn select(&mut self, condition: Reg, on_true: Reg, on_false: Reg) -> Reg {
        assert!(self.ty(condition) == Type::Pred && self.ty(on_true) == self.ty(on_false), "the operands of select");
        match self.constants[condition] {
            Some(0) => on_false,
            None if on_true != on_false => self.compute(self.ty(on_true), Expr::Select(condition, on_true, on_false)),
            _ => on_true,
        }
    }

    pub fn convert(&mut self, value: Reg, to: Type, signed: bool) -> Reg {
        if self.ty(value) == to { value } else { self.compute(to, Expr::Convert { value, signed }) }
    }

    #[track_caller]
    pub fn bitcast(&mut self, value: Reg, to: Type) -> Reg {
        assert_eq!(self.ty(value).bits(), to.bits(), "the widths of a bitcast");
        match self.constants[value] {
            _ if self.ty(value) == to => value,
            Some(bits) => self.constant(to, bits),
            None => self.compute(to, Expr::Bitcast(value)),
        }
    }

    /// Loads `count` neighbouring elements at this point of the kernel. The load is never hoisted.
    pub fn load(&mut self, address: Address, count: usize) -> Regs {
        self.load_at(self.depth(), address, count)
    }

    /// As [`Builder::load`], but hoisted out of every loop that the address does not depend on. The address must be
    /// valid even if those loops never run, and the kernel must not store to the elements.
    pub fn load_hoisted(&mut self, address: Address, count: usize) -> Regs {
        self.load_at(self.depth_for(&[address.index]), address, count)
    }

    #[track_caller]
    pub fn store(&mut self, address: Address, values: &[Reg]) {
        let ty = self.kernel.storage(address.array).register();
        assert!(values.iter().all(|&value| self.ty(value) == ty), "the values of a store");
        self.emit(Statement::Store(address, values.into()));
    }

    pub fn atomic(&mut self, op: Binary, address: Address, value: Reg) {
        self.emit(Statement::Atomic(op, address, value));
    }

    pub fn prefetch(&mut self, address: Address) {
        self.emit(Statement::Prefetch(address));
    }

    pub fn ballot(&mut self, condition: Reg) -> Reg {
        let result = self.register(Type::I32, self.depth());
        self.emit(Statement::Ballot { result, condition });
        result
    }

    pub fn shuffle_xor(&mut self, value: Reg, mask: u32) -> Reg {
        let result = self.register(self.ty(value), self.depth());
        self.emit(Statement::Shuffle { result, value, mask });
        result
    }

    pub fn shuffle_from(&mut self, value: Reg, lane: Reg) -> Reg {
        let result = self.register(self.ty(value), self.depth());
        self.emit(Statement::ShuffleFrom { result, value, lane });
        result
    }

    /// `values` are as many as a fragment of that input holds.
    pub fn fragment(&mut self, input: MmaInput, values: &[Reg]) -> Reg {
        self.compute(Type::I32, Expr::Fragment(input, values[0], values[input.per_fragment() - 1]))
    }

    pub fn mma(&mut self, input: MmaInput, lhs: [Reg; 4], rhs: [Reg; 2], addend: [Reg; 4]) -> [Reg; 4] {
        let result = addend.map(|_| self.register(Type::F32, self.depth()));
        self.emit(Statement::Mma(Mma { input, result, lhs, rhs, addend }));
        result
    }

    pub fn barrier(&mut self) {
        self.emit(Statement::Barrier);
    }

    pub fn warp_barrier(&mut self) {
        self.emit(Statement::WarpBarrier);
    }

    fn compute(&mut self, ty: Type, expr: Expr) -> Reg {
        if let Some(&reg) = self.computed.get(&(ty, expr)).filter(|&&reg| self.is_visible(reg)) {
            return reg;
        }
        let operands = expr.operands();
        let depth = if operands.is_empty() { 0 } else { self.depth_for(&operands) };
        let reg = self.register(ty, depth);
        self.scopes[depth].statements.push(Statement::Let(reg, expr));
        self.computed.insert((ty, expr), reg);
        reg
    }

    fn load_at(&mut self, depth: usize, address: Address, count: usize) -> Regs {
        let ty = self.kernel.storage(address.array).register();
        let values: Regs = (0..count).map(|_| self.register(ty, depth)).collect();
        self.scopes[depth].statements.push(Statement::Load(values.clone(), address));
        values
    }

    /// How many loops and branches are open.
    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    /// The outermost scope in which something may be computed from `operands`.
    fn depth_for(&self, operands: &[Reg]) -> usize {
        assert!(operands.iter().all(|&reg| self.is_visible(reg)), "a register is used outside its scope");
        operands.iter().map(|&reg| self.defined_in[reg].depth).fold(self.scopes[self.depth()].floor, usize::max)
    }

    fn register(&mut self, ty: Type, depth: usize) -> Reg {
        let reg = self.kernel.registers.push(ty);
        self.defined_in[reg] = self.scopes[depth].id;
        reg
    }

    fn emit(&mut self, statement: Statement) {
        let depth = self.depth();
        self.scopes[depth].statements.push(statement);
    }
}
