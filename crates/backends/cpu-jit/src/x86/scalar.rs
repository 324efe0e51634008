//! Instructions on general registers, and jumps.

use ferrox_kernel_ir::{Comparison, Storage, Type};

use super::allocate::immediate;
use super::encode::{Map, Memory, Opcode, Place, Prefix};
use super::registers::{ARGUMENTS, FRAME, PRESERVED, SPARE};
use super::{Emitter, address};
use crate::ir::{Block, Node, Op};

pub const LOAD: u8 = 0x8b;
pub const STORE: u8 = 0x89;
const PUSH: u8 = 0x50;
const POP: u8 = 0x58;
const RAX: u8 = 0;
const RDX: u8 = 2;

/// The ops that share a row of opcodes, in its order.
#[derive(Clone, Copy)]
enum Arithmetic {
    Add,
    Or,
    And = 4,
    Sub,
    Xor,
    Compare,
}

/// x86's condition code for a comparison. Flipping its lowest bit gives the opposite condition.
fn condition_code(comparison: Comparison) -> u8 {
    match comparison {
        Comparison::LtUnsigned => 0x2,
        Comparison::Eq => 0x4,
        Comparison::Ne => 0x5,
        Comparison::LeUnsigned => 0x6,
        Comparison::Lt => 0xc,
        Comparison::Le => 0xe,
    }
}

impl Emitter<'_> {
    pub(super) fn enter(&mut self) {
        const LEA: u8 = 0x8d;
        PRESERVED.into_iter().for_each(|register| self.in_opcode(PUSH, false, register));
        let offset = self.function.scratch_bytes as i32;
        self.a.legacy(
            &[LEA],
            true,
            FRAME,
            Place::Memory(Memory { base: ARGUMENTS[1], index: None, scale: 0, offset, bytes: 1 }),
        );
    }

    pub(super) fn leave(&mut self) {
        const VZEROUPPER_AND_RETURN: [u8; 4] = [0xc5, 0xf8, 0x77, 0xc3];
        PRESERVED.into_iter().rev().for_each(|register| self.in_opcode(POP, false, register));
        self.a.raw(&VZEROUPPER_AND_RETURN);
    }

    /// `next` is the block that follows in memory.
    pub(super) fn jump(&mut self, target: Block, next: Option<Block>) {
        if next != Some(target) {
            self.jump_by(&[0xe9], target);
        }
    }

    pub(super) fn branch(&mut self, comparison: Comparison, [yes, no]: [Block; 2], next: Option<Block>) {
        let (inversion, taken, other) = if next == Some(yes) { (1, no, yes) } else { (0, yes, no) };
        self.jump_by(&[0x0f, 0x80 | (condition_code(comparison) ^ inversion)], taken);
        self.jump(other, next);
    }

    fn jump_by(&mut self, opcode: &[u8], target: Block) {
        self.a.raw(opcode);
        self.jumps.push((self.a.bytes.len(), target));
        self.a.raw(&[0; 4]);
    }

    pub(super) fn compare(&mut self, ty: Type, x: Place, y: Place) {
        self.arithmetic(Arithmetic::Compare, ty == Type::I64, x.register(), y);
    }

    pub(super) fn scalar_op(&mut self, node: &Node, result: u8, x: &[Place]) {
        let is_wide = node.ty == Type::I64;
        match node.op {
            Op::Constant(bits) => self.load_constant(result, bits, immediate(node)),
            Op::Add => self.arithmetic(Arithmetic::Add, is_wide, result, x[1]),
            Op::Sub => self.arithmetic(Arithmetic::Sub, is_wide, result, x[1]),
            Op::And => self.arithmetic(Arithmetic::And, is_wide, result, x[1]),
            Op::Or => self.arithmetic(Arithmetic::Or, is_wide, result, x[1]),
            Op::Xor => self.arithmetic(Arithmetic::Xor, is_wide, result, x[1]),
            Op::Mul if let Place::Immediate(factor) = x[1] => {
                self.a.legacy(&[0x69], is_wide, result, x[0]);
                self.a.raw(&factor.to_le_bytes());
            }
            Op::Mul => self.a.legacy(&[0x0f, 0xaf], is_wide, result, x[1]),
            Op::ShiftLeft => self.shift((4, Prefix::P66), is_wide, result, x),
            Op::ShiftRight { signed: false } => self.shift((5, Prefix::F2), is_wide, result, x),
            Op::ShiftRight { signed: true } => self.shift((7, Prefix::F3), is_wide, result, x),
            Op::MulHigh | Op::Div { .. } | Op::Rem { .. } => self.double_width(node.op, is_wide, result, x),
            Op::TrailingZeros => {
                self.a.raw(&[0xf3]);
                self.a.legacy(&[0x0f, 0xbc], is_wide, result, x[0]);
            }
            Op::Resize { signed: true } if is_wide => self.a.legacy(&[0x63], true, result, x[0]),
            Op::Resize { .. } => self.a.legacy(&[LOAD], false, result, x[0]),
            Op::Choose(comparison) => {
                self.compare(self.function.nodes[node.operands[0]].ty, x[0], x[1]);
                self.a.legacy(&[0x0f, 0x40 | condition_code(comparison)], is_wide, result, x[2]);
            }
            Op::Load(access) => {
                let opcode: &[u8] = match access.storage {
                    Storage::U8 => &[0x0f, 0xb6],
                    Storage::U16 => &[0x0f, 0xb7],
                    Storage::S8 => &[0x0f, 0xbe],
                    Storage::S16 => &[0x0f, 0xbf],
                    _ => &[LOAD],
                };
                self.a.legacy(opcode, is_wide, result, Place::Memory(address(access, x, 1)));
            }
            Op::Store(access) => {
                let bytes = access.storage.bytes();
                self.a.raw(if bytes == 2 { &[0x66] } else { &[] });
                let opcode = if bytes == 1 { 0x88 } else { STORE };
                self.a.legacy(&[opcode], is_wide, x[2].register(), Place::Memory(address(access, x, 1)));
            }
            op => unreachable!("{op:?} is not for scalars"),
        }
    }

    fn load_constant(&mut self, register: u8, bits: u64, short: Option<i32>) {
        const MOVE: u8 = 0xb8;
        match (u32::try_from(bits), short) {
            (Ok(low), _) => {
                self.in_opcode(MOVE, false, register);
                self.a.raw(&low.to_le_bytes());
            }
            (_, Some(negative)) => {
                self.a.legacy(&[0xc7], true, 0, Place::Register(register));
                self.a.raw(&negative.to_le_bytes());
            }
            _ => {
                self.in_opcode(MOVE, true, register);
                self.a.raw(&bits.to_le_bytes());
            }
        }
    }

    /// An instruction whose opcode holds its register.
    fn in_opcode(&mut self, opcode: u8, is_wide: bool, register: u8) {
        self.a.raw(&[0x40 | u8::from(is_wide) << 3 | register >> 3, opcode | register & 7]);
    }

    fn arithmetic(&mut self, op: Arithmetic, is_wide: bool, register: u8, other: Place) {
        let Place::Immediate(constant) = other else {
            return self.a.legacy(&[op as u8 * 8 + 3], is_wide, register, other);
        };
        let (opcode, length) = if i8::try_from(constant).is_ok() { (0x83, 1) } else { (0x81, 4) };
        self.a.legacy(&[opcode], is_wide, op as u8, Place::Register(register));
        self.a.raw(&constant.to_le_bytes()[..length]);
    }

    /// A shift has an opcode extension for a constant count, and a prefix for any other.
    fn shift(&mut self, (extension, prefix): (u8, Prefix), is_wide: bool, result: u8, x: &[Place]) {
        let Place::Immediate(count) = x[1] else {
            return self.a.vex(Opcode::new(prefix, Map::M38, 0xf7).wide(is_wide), 16, result, x[1].register(), x[0]);
        };
        self.a.legacy(&[0xc1], is_wide, extension, x[0]);
        self.a.raw(&[count as u8]);
    }

    /// Division and the high half of a product work in rax and rdx. They are rare and slow, so they save and restore
    /// those two, and do not ask the allocator for them.
    fn double_width(&mut self, op: Op, is_wide: bool, result: u8, x: &[Place]) {
        self.a.legacy(&[LOAD], true, SPARE, x[1]);
        [RAX, RDX].into_iter().for_each(|register| self.in_opcode(PUSH, false, register));
        self.a.legacy(&[LOAD], true, RAX, x[0]);
        let is_signed = matches!(op, Op::Div { signed: true } | Op::Rem { signed: true });
        match is_signed {
            true => self.in_opcode(0x99, is_wide, 0),
            false => self.load_constant(RDX, 0, None),
        }
        let extension = if op == Op::MulHigh { 4 } else { 6 + u8::from(is_signed) };
        self.a.legacy(&[0xf7], is_wide, extension, Place::Register(SPARE));
        self.a.legacy(&[LOAD], true, SPARE, Place::Register(if matches!(op, Op::Div { .. }) { RAX } else { RDX }));
        [RDX, RAX].into_iter().for_each(|register| self.in_opcode(POP, false, register));
        self.a.legacy(&[LOAD], true, result, Place::Register(SPARE));
    }
}
