//! Machine code for x86-64 with AVX2 or AVX-512, whose vectors Cranelift does not have.
//!
//! A function calls nothing and keeps no frame on the stack: it spills to scratch memory. Its constant vectors follow
//! its code.

mod allocate;
mod encode;
mod registers;
mod scalar;
mod vector;

use cranelift_entity::{EntityRef, SecondaryMap};
use itertools::Itertools;
use regalloc2::{Allocation, Edit, InstOrEdit, Output, RegClass};
use smallvec::SmallVec;

use self::allocate::{SLOT_BYTES, Selection, Task, immediate};
use self::encode::{Assembler, Memory, Place};
use self::registers::FRAME;
use crate::error::Error;
use crate::ir::{Access, Block, Exit, Function, Op, Value};
use crate::machine::{ALIGNMENT, MachineCode};

struct Emitter<'a> {
    function: &'a Function,
    a: Assembler,
    /// For each jump, where in the code its displacement must be patched, and its target.
    jumps: Vec<(usize, Block)>,
}

/// The size of the widest vectors for which this processor can run the code, if it can run any.
pub fn widest_vectors() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("bmi1") && has!("bmi2") {
            return Some(if has!("avx512f") && has!("avx512dq") && has!("avx512vl") { 64 } else { 32 });
        }
    }
    None
}

pub fn generate(function: &Function) -> Result<MachineCode, Error> {
    let (selection, mut e) =
        (Selection::new(function), Emitter { function, a: Assembler::default(), jumps: Vec::new() });
    let output = selection.allocate(if e.is_evex() { 32 } else { 16 }).map_err(Error::internal)?;

    let is_empty =
        |block: Block| output.block_insts_and_edits(&selection, regalloc2::Block::new(block.index())).count() == 1;
    let destination = |mut block: Block| {
        while let (Exit::Jump(next, _), true) = (&function.blocks[block].exit, is_empty(block)) {
            block = *next;
        }
        block
    };
    let reached = function.blocks.keys().filter(|&block| destination(block) == block);
    let order = reached.sorted_by_key(|&block| function.blocks[block].is_cold).collect_vec();
    let mut starts = SecondaryMap::<Block, usize>::new();
    for (position, &block) in order.iter().enumerate() {
        starts[block] = e.a.bytes.len();
        let compared = e.block(&selection, &output, block);
        let next = order.get(position + 1).copied();
        match function.blocks[block].exit {
            Exit::Return => e.leave(),
            Exit::Jump(target, _) => e.jump(destination(target), next),
            Exit::Branch(comparison, [x, _], targets) => {
                e.compare(function.nodes[x].ty, compared[0], compared[1]);
                e.branch(comparison, targets.map(destination), next);
            }
        }
    }

    let Emitter { mut a, jumps, .. } = e;
    jumps.into_iter().for_each(|(at, target)| a.link(at, 0, starts[target]));
    a.bytes.resize(a.bytes.len().next_multiple_of(ALIGNMENT), 0);
    let mut places = vec![None; function.patterns.len()];
    for (at, trailing, pattern) in std::mem::take(&mut a.pattern_uses) {
        let place = *places[pattern].get_or_insert_with(|| {
            function.patterns[pattern][..function.vector_bytes / 4].iter().for_each(|word| a.raw(&word.to_le_bytes()));
            a.bytes.len() - function.vector_bytes
        });
        a.link(at, trailing, place);
    }
    Ok(MachineCode { bytes: a.bytes, scratch_bytes: function.scratch_bytes + output.num_spillslots * SLOT_BYTES })
}

impl Emitter<'_> {
    fn is_evex(&self) -> bool {
        self.function.vector_bytes == 64
    }

    /// Emits all of a block but its exit, and returns where the exit's operands are.
    fn block(&mut self, selection: &Selection, output: &Output, block: Block) -> SmallVec<[Place; 4]> {
        for step in output.block_insts_and_edits(selection, regalloc2::Block::new(block.index())) {
            let at = match step {
                InstOrEdit::Inst(at) => at,
                InstOrEdit::Edit(&Edit::Move { from, to }) => {
                    self.copy(from, to);
                    continue;
                }
            };
            let (instruction, mut allocations) = (&selection.instructions[at.index()], output.inst_allocs(at).iter());
            let mut allocated = || allocations.next().map(|&allocation| self.place(allocation));
            let place = |constant: &Option<Value>| constant.map(|value| self.constant(value)).or_else(&mut allocated);
            let operands: SmallVec<[Place; 4]> = instruction.constants.iter().filter_map(place).collect();
            match instruction.task {
                Task::Enter => self.enter(),
                Task::Leave => return operands,
                Task::Compute(value) => {
                    let (node, result) = (&self.function.nodes[value], allocated().map_or(0, Place::register));
                    match node.is_vector || matches!(node.op, Op::First | Op::Test(..)) {
                        true => self.vector_op(node, result, &operands),
                        false => self.scalar_op(node, result, &operands),
                    }
                }
            }
        }
        unreachable!("every block has an exit")
    }

    fn place(&self, allocation: Allocation) -> Place {
        match (allocation.as_reg(), allocation.as_stack()) {
            (Some(register), _) => Place::Register(register.hw_enc() as u8),
            (_, slot) => {
                let offset = (slot.expect("an operand has a place").index() * SLOT_BYTES) as i32;
                Place::Memory(Memory { base: FRAME, index: None, scale: 0, offset, bytes: self.function.vector_bytes })
            }
        }
    }

    fn constant(&self, value: Value) -> Place {
        match &self.function.nodes[value] {
            node if let Op::Pattern(pattern) = node.op => Place::Pattern(pattern),
            node => Place::Immediate(immediate(node).expect("a longer constant is given a register")),
        }
    }

    fn copy(&mut self, from: Allocation, to: Allocation) {
        let class = from.as_reg().or(to.as_reg()).expect("the allocator goes through a register").class();
        let (is_load, from, to) = (to.is_reg(), self.place(from), self.place(to));
        let (register, place) = if is_load { (to.register(), from) } else { (from.register(), to) };
        match class {
            RegClass::Int => {
                self.a.legacy(&[if is_load { scalar::LOAD } else { scalar::STORE }], true, register, place)
            }
            _ => self.vector(if is_load { vector::LOAD } else { vector::STORE }, register, 0, place),
        }
    }
}

/// Where an access of `bytes` goes, given the places of its pointer and its index.
fn address(access: Access, operands: &[Place], bytes: usize) -> Memory {
    let index = (operands[1] != Place::Immediate(0)).then(|| operands[1].register());
    let scale = access.storage.bytes().ilog2() as u8;
    Memory { base: operands[0].register(), index, scale, offset: access.offset, bytes }
}
