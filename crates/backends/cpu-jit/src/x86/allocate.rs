//! Says where each instruction can take its operands from, and has regalloc2 find them places.

use cranelift_entity::EntityRef;
use ferrox_kernel_ir::Type;
use regalloc2::{InstRange, MachineEnv, Operand, Output, PReg, PRegSet, RegAllocError, RegClass, VReg};
use smallvec::{SmallVec, smallvec};

use super::registers::{ARGUMENTS, FRAME, SPARE, SPARE_VECTOR, STACK};
use crate::ir::{Access, Addressing, Block, Exit, Function, Node, Op, Value, signed};

/// The unit in which spill slots are counted.
pub const SLOT_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub enum Task {
    /// Defines the function's parameters.
    Enter,
    /// Any op, or a constant that one needs in a register.
    Compute(Value),
    Leave,
}

pub struct Instruction {
    pub task: Task,
    /// For each of the op's operands, its value if it is a constant, or `None` if it takes the next of `operands`.
    pub constants: SmallVec<[Option<Value>; 4]>,
    /// If the instruction has a result, that is the last of them.
    operands: SmallVec<[Operand; 4]>,
}

/// Where an instruction can take an operand from.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Register,
    /// The register that the result then takes.
    Overwritten,
    /// A register that the result does not take.
    Kept,
    /// A register, or no operand at all for a constant.
    Immediate,
    /// A register, memory or a constant.
    Any,
}

#[derive(Default)]
struct Links {
    predecessors: Vec<regalloc2::Block>,
    successors: Vec<regalloc2::Block>,
    parameters: Vec<VReg>,
    passed: Vec<VReg>,
    instructions: std::ops::Range<usize>,
}

pub struct Selection<'a> {
    function: &'a Function,
    pub instructions: Vec<Instruction>,
    blocks: Vec<Links>,
    registers: usize,
}

fn needs(function: &Function, node: &Node) -> SmallVec<[Need; 4]> {
    use Need::*;
    let is_constant = |position: usize| function.nodes[node.operands[position]].op.is_constant();
    // Integers have only "greater than", so their operands change places.
    let compared = |ty: Type| if ty.is_float() { [Register, Any] } else { [Any, Register] };
    match node.op {
        Op::Load(Access { addressing: Addressing::Gathered, .. }) => smallvec![Kept, Kept, Any],
        Op::Load(_) | Op::Store(_) => smallvec![Register, Immediate, Register, Register],
        Op::Choose(_) if node.is_vector => compared(node.ty).into_iter().chain([Any, Register]).collect(),
        Op::Choose(_) => smallvec![Register, Any, Register, Overwritten],
        Op::Compare(_) => compared(node.ty)[..].into(),
        Op::Test(_, ty) => compared(ty)[..].into(),
        Op::Fma if is_constant(2) => smallvec![Overwritten, Register, Any],
        Op::Fma => smallvec![Register, Any, Overwritten],
        Op::ShiftLeft | Op::ShiftRight { .. } if !node.is_vector && is_constant(1) => smallvec![Overwritten, Immediate],
        Op::Add | Op::Sub | Op::Mul | Op::And | Op::Or | Op::Xor if !node.is_vector => smallvec![Overwritten, Any],
        Op::Permute => smallvec![Register, Register],
        _ if node.is_vector => smallvec![Register, Any],
        _ => smallvec![Register, Register],
    }
}

/// A scalar constant as an instruction can hold it.
pub fn immediate(node: &Node) -> Option<i32> {
    if let Op::Constant(bits) = node.op { signed(bits, node.ty).try_into().ok() } else { None }
}

impl<'a> Selection<'a> {
    pub fn new(function: &'a Function) -> Self {
        let blocks = function.blocks.keys().map(|_| Links::default()).collect();
        let mut selection = Self { function, instructions: Vec::new(), blocks, registers: function.nodes.len() };
        function.blocks.keys().for_each(|block| selection.select(block));
        selection
    }

    pub fn allocate(&self, vector_registers: usize) -> Result<Output, RegAllocError> {
        let set = |count: usize, class, reserved: &[u8]| {
            let free = (0..count).filter(|&number| !reserved.contains(&(number as u8)));
            free.fold(PRegSet::empty(), |set, number| set.with(PReg::new(number, class)))
        };
        let spare = |number: u8, class| Some(PReg::new(number.into(), class));
        let machine = MachineEnv {
            preferred_regs_by_class: [
                set(16, RegClass::Int, &[STACK, FRAME, SPARE]),
                set(vector_registers, RegClass::Float, &[SPARE_VECTOR]),
                PRegSet::empty(),
            ],
            non_preferred_regs_by_class: [PRegSet::empty(); 3],
            scratch_by_class: [spare(SPARE, RegClass::Int), spare(SPARE_VECTOR, RegClass::Float), None],
            fixed_stack_slots: Vec::new(),
        };
        let options = regalloc2::RegallocOptions { validate_ssa: cfg!(debug_assertions), ..Default::default() };
        regalloc2::run(self, &machine, &options)
    }

    fn select(&mut self, block: Block) {
        let (function, start) = (self.function, self.instructions.len());
        let data = &function.blocks[block];
        let mut parameters: Vec<_> = data.parameters.iter().map(|&value| self.register(value)).collect();
        if block.index() == 0 {
            let given = |(register, number): (VReg, u8)| {
                Operand::reg_fixed_def(register, PReg::new(number.into(), RegClass::Int))
            };
            let operands = parameters.drain(..).zip(ARGUMENTS).map(given).collect();
            self.instructions.push(Instruction { task: Task::Enter, constants: SmallVec::new(), operands });
        }
        for &value in &data.body {
            let node = &function.nodes[value];
            let result = (!matches!(node.op, Op::Store(_))).then(|| self.register(value));
            self.push(Task::Compute(value), &node.operands, &needs(function, node), result);
        }
        let (compared, passed): (&[Value], &[Value]) = match &data.exit {
            Exit::Return => (&[], &[]),
            Exit::Jump(_, values) => (&[], values),
            Exit::Branch(_, operands, _) => (operands, &[]),
        };
        let passed = passed.iter().map(|&value| self.register(value)).collect();
        self.push(Task::Leave, compared, &[Need::Register, Need::Any], None);
        let successors = data.exit.successors().iter().map(|next| regalloc2::Block::new(next.index())).collect();
        for next in data.exit.successors() {
            self.blocks[next.index()].predecessors.push(regalloc2::Block::new(block.index()));
        }
        let (links, instructions) = (&mut self.blocks[block.index()], start..self.instructions.len());
        *links = Links { successors, parameters, passed, instructions, ..std::mem::take(links) };
    }

    fn push(&mut self, task: Task, values: &[Value], needs: &[Need], result: Option<VReg>) {
        let (mut constants, mut operands, mut overwritten) = (SmallVec::new(), SmallVec::new(), None);
        for (&value, &need) in values.iter().zip(needs) {
            let node = &self.function.nodes[value];
            let is_held = matches!(node.op, Op::Pattern(_)) || immediate(node).is_some();
            let constant = (is_held && matches!(need, Need::Any | Need::Immediate)).then_some(value);
            constants.push(constant);
            if constant.is_none() {
                overwritten = overwritten.or((need == Need::Overwritten).then_some(operands.len()));
                operands.push(match (need, self.register(value)) {
                    (Need::Any, register) => Operand::any_use(register),
                    (Need::Kept, register) => Operand::reg_use_at_end(register),
                    (_, register) => Operand::reg_use(register),
                });
            }
        }
        operands.extend(result.map(|result| match overwritten {
            Some(position) => Operand::reg_reuse_def(result, position),
            None => Operand::reg_def(result),
        }));
        self.instructions.push(Instruction { task, constants, operands });
    }

    /// A constant is loaded afresh for each use, so that it never takes a register from anything else.
    fn register(&mut self, value: Value) -> VReg {
        let node = &self.function.nodes[value];
        let class = if node.is_vector { RegClass::Float } else { RegClass::Int };
        if !node.op.is_constant() {
            return VReg::new(value.index(), class);
        }
        let fresh = VReg::new(self.registers, class);
        self.registers += 1;
        self.push(Task::Compute(value), &[], &[], Some(fresh));
        fresh
    }
}

impl regalloc2::Function for Selection<'_> {
    fn num_insts(&self) -> usize {
        self.instructions.len()
    }

    fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    fn entry_block(&self) -> regalloc2::Block {
        regalloc2::Block::new(0)
    }

    fn block_insns(&self, block: regalloc2::Block) -> InstRange {
        let range = &self.blocks[block.index()].instructions;
        InstRange::new(regalloc2::Inst::new(range.start), regalloc2::Inst::new(range.end))
    }

    fn block_succs(&self, block: regalloc2::Block) -> &[regalloc2::Block] {
        &self.blocks[block.index()].successors
    }

    fn block_preds(&self, block: regalloc2::Block) -> &[regalloc2::Block] {
        &self.blocks[block.index()].predecessors
    }

    fn block_params(&self, block: regalloc2::Block) -> &[VReg] {
        &self.blocks[block.index()].parameters
    }

    fn is_block_cold(&self, block: regalloc2::Block) -> bool {
        self.function.blocks[Block::new(block.index())].is_cold
    }

    /// The last block is the only one that returns.
    fn is_ret(&self, instruction: regalloc2::Inst) -> bool {
        instruction.index() + 1 == self.instructions.len()
    }

    fn is_branch(&self, instruction: regalloc2::Inst) -> bool {
        matches!(self.instructions[instruction.index()].task, Task::Leave) && !self.is_ret(instruction)
    }

    fn branch_blockparams(&self, block: regalloc2::Block, _: regalloc2::Inst, _: usize) -> &[VReg] {
        &self.blocks[block.index()].passed
    }

    fn inst_operands(&self, instruction: regalloc2::Inst) -> &[Operand] {
        &self.instructions[instruction.index()].operands
    }

    fn inst_clobbers(&self, _: regalloc2::Inst) -> PRegSet {
        PRegSet::empty()
    }

    fn num_vregs(&self) -> usize {
        self.registers
    }

    fn spillslot_size(&self, class: RegClass) -> usize {
        if class == RegClass::Int { 1 } else { self.function.vector_bytes / SLOT_BYTES }
    }
}
