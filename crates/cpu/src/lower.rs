//! A kernel as a Cranelift function: its arguments, control flow and memory accesses.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use ferrox_kernel::{Address, Array, Kernel, Reg, Statement, Storage, Type};
use ferrox_runtime::{Error, Result};

use crate::expr::machine_type;

const TRUSTED: MemFlagsData = MemFlagsData::trusted();

/// `fn(buffers, scalars, first_block, end_block)`, which runs at least one block.
pub(crate) fn lower(kernel: &Kernel, isa: &dyn TargetIsa) -> Result<Function> {
    if kernel.threads != 1 {
        return Err(gpu_only(format_args!("a block of {} threads", kernel.threads)));
    }
    let (mut function, mut scratch) = (Function::new(), FunctionBuilderContext::new());
    function.signature.call_conv = isa.default_call_conv();
    function.signature.params.extend([I64, I64, I32, I32].map(AbiParam::new));
    let mut b = FunctionBuilder::new(&mut function, &mut scratch);
    let [entry, head, exit] = [(); 3].map(|()| b.create_block());
    b.append_block_params_for_function_params(entry);
    b.switch_to_block(entry);
    b.seal_block(entry);
    let [buffers, scalars, first_block, end_block] = std::array::from_fn(|index| b.block_params(entry)[index]);
    let mut words = |at, count| (0..count as i32).map(|index| b.ins().load(I64, TRUSTED, at, 8 * index)).collect();
    let (buffers, scalars) = (words(buffers, kernel.buffers.len()), words(scalars, kernel.scalars as usize));
    let shared = kernel.shared.iter().map(|array| {
        let bytes = array.length * array.storage.bytes() as u32;
        let slot = b.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, bytes, 4));
        b.ins().stack_addr(I64, slot, 0)
    });
    let shared = shared.collect();
    let block = b.append_block_param(head, I32);
    b.ins().jump(head, &[first_block.into()]);
    b.switch_to_block(head);

    let homes = vec![Home::Undefined; kernel.registers.len()];
    let mut lowering = Lowering { kernel, b, block, scalars, buffers, shared, homes };
    lowering.declare_variables(&kernel.body);
    lowering.statements(&kernel.body, None)?;

    let mut b = lowering.b;
    let next = b.ins().iadd_imm_u(block, 1);
    let more = b.ins().icmp(IntCC::UnsignedLessThan, next, end_block);
    b.ins().brif(more, head, &[next.into()], exit, &[]);
    b.switch_to_block(exit);
    b.ins().return_(&[]);
    b.seal_all_blocks();
    b.finalize(isa.frontend_config());
    Ok(function)
}

pub(crate) fn gpu_only(what: impl std::fmt::Display) -> Error {
    Error::invalid_argument(format!("{what} needs a GPU"))
}

/// Only assigned registers go through SSA construction, whose cost grows with their number.
#[derive(Clone, Copy)]
enum Home {
    Undefined,
    Value(Value),
    Variable(Variable),
}

pub(crate) struct Lowering<'a> {
    pub kernel: &'a Kernel,
    pub b: FunctionBuilder<'a>,
    /// The index of the kernel's current block.
    pub block: Value,
    pub scalars: Vec<Value>,
    buffers: Vec<Value>,
    shared: Vec<Value>,
    homes: Vec<Home>,
}

impl Lowering<'_> {
    pub fn get(&mut self, reg: Reg) -> Value {
        match self.homes[reg.as_u32() as usize] {
            Home::Value(value) => value,
            Home::Variable(variable) => self.b.use_var(variable),
            Home::Undefined => panic!("{reg} is used before it is written"),
        }
    }

    fn set(&mut self, reg: Reg, value: Value) {
        match &mut self.homes[reg.as_u32() as usize] {
            Home::Variable(variable) => self.b.def_var(*variable, value),
            home => *home = Home::Value(value),
        }
    }

    fn declare_variables(&mut self, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Assign(reg, _) => {
                    if let home @ Home::Undefined = &mut self.homes[reg.as_u32() as usize] {
                        *home = Home::Variable(self.b.declare_var(machine_type(self.kernel.registers[*reg])));
                    }
                }
                Statement::If { then, otherwise, .. } => {
                    self.declare_variables(then);
                    self.declare_variables(otherwise);
                }
                Statement::Loop(body) => self.declare_variables(body),
                _ => {}
            }
        }
    }

    /// `exit` follows the loop whose body this is.
    fn statements(&mut self, statements: &[Statement], exit: Option<Block>) -> Result<()> {
        for statement in statements {
            match statement {
                Statement::Let(result, expr) => {
                    let value = self.expr(self.kernel.registers[*result], *expr)?;
                    self.set(*result, value);
                }
                Statement::Assign(variable, value) => {
                    let value = self.get(*value);
                    self.set(*variable, value);
                }
                Statement::Load(results, address) => self.load(results, *address),
                Statement::Store(address, values) => self.store(*address, values),
                Statement::Tally(_) => return Err(gpu_only("a tally")),
                Statement::Prefetch(_) => {}
                Statement::Ballot { .. } => return Err(gpu_only("a ballot")),
                Statement::Shuffle { .. } | Statement::ShuffleFrom { .. } => return Err(gpu_only("a shuffle")),
                Statement::Mma(_) => return Err(gpu_only("a tensor-core product")),
                Statement::Tile(_) => return Err(gpu_only("a statement on tiles")),
                Statement::Barrier => {}
                Statement::If { condition, then, otherwise } => {
                    let [taken, skipped, join] = [(); 3].map(|()| self.b.create_block());
                    self.branch(*condition, taken, skipped);
                    for (block, arm) in [(taken, then), (skipped, otherwise)] {
                        self.enter(block);
                        self.statements(arm, None)?;
                        self.b.ins().jump(join, &[]);
                    }
                    self.enter(join);
                }
                Statement::Loop(body) => {
                    let [head, exit] = [(); 2].map(|()| self.b.create_block());
                    self.b.ins().jump(head, &[]);
                    self.b.switch_to_block(head);
                    self.statements(body, Some(exit))?;
                    self.b.ins().jump(head, &[]);
                    self.b.seal_block(head);
                    self.enter(exit);
                }
                Statement::BreakIf(condition) => {
                    let rest = self.b.create_block();
                    self.branch(*condition, exit.expect("a break is a direct part of a loop"), rest);
                    self.enter(rest);
                }
            }
        }
        Ok(())
    }

    fn branch(&mut self, condition: Reg, on_true: Block, on_false: Block) {
        let condition = self.get(condition);
        self.b.ins().brif(condition, on_true, &[], on_false, &[]);
    }

    /// Continues in a block whose predecessors have all been written.
    fn enter(&mut self, block: Block) {
        self.b.switch_to_block(block);
        self.b.seal_block(block);
    }

    fn load(&mut self, results: &[Reg], address: Address) {
        let storage = self.kernel.storage(address.array);
        for (position, &result) in results.iter().enumerate() {
            let (base, offset) = self.locate(address, position);
            let value = match storage {
                Storage::U8 => self.b.ins().uload8(I32, TRUSTED, base, offset),
                Storage::S8 => self.b.ins().sload8(I32, TRUSTED, base, offset),
                Storage::U16 => self.b.ins().uload16(I32, TRUSTED, base, offset),
                Storage::S16 => self.b.ins().sload16(I32, TRUSTED, base, offset),
                Storage::Bf16 => {
                    let half = self.b.ins().uload16(I32, TRUSTED, base, offset);
                    let bits = self.b.ins().ishl_imm_u(half, 16);
                    self.bitcast(Type::F32, bits)
                }
                _ => self.b.ins().load(machine_type(storage.register()), TRUSTED, base, offset),
            };
            self.set(result, value);
        }
    }

    fn store(&mut self, address: Address, values: &[Reg]) {
        for (position, &value) in values.iter().enumerate() {
            let ((base, offset), value) = (self.locate(address, position), self.get(value));
            match self.kernel.storage(address.array) {
                Storage::U8 | Storage::S8 => self.b.ins().istore8(TRUSTED, value, base, offset),
                Storage::U16 | Storage::S16 => self.b.ins().istore16(TRUSTED, value, base, offset),
                Storage::Bf16 => {
                    let bits = self.bitcast(Type::I32, value);
                    let half = self.b.ins().ushr_imm_u(bits, 16);
                    self.b.ins().istore16(TRUSTED, half, base, offset)
                }
                _ => self.b.ins().store(TRUSTED, value, base, offset),
            };
        }
    }

    /// A pointer and a distance in bytes, for the element `position` places after `address`.
    fn locate(&mut self, address: Address, position: usize) -> (Value, i32) {
        let size = self.kernel.storage(address.array).bytes() as i64;
        let start = match address.array {
            Array::Global(index) => self.buffers[index as usize],
            Array::Shared(index) => self.shared[index as usize],
        };
        let index = self.get(address.index);
        let index =
            if self.kernel.registers[address.index] == Type::I32 { self.b.ins().uextend(I64, index) } else { index };
        let distance = self.b.ins().ishl_imm_u(index, i64::from(size.ilog2()));
        let (pointer, offset) =
            (self.b.ins().iadd(start, distance), (i64::from(address.offset) + position as i64) * size);
        match i32::try_from(offset) {
            Ok(offset) => (pointer, offset),
            Err(_) => (self.b.ins().iadd_imm_s(pointer, offset), 0),
        }
    }
}
