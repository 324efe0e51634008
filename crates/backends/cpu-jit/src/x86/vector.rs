//! Instructions on vectors. AVX2 and AVX-512 share their opcodes, and differ in how they hold masks.

use ferrox_kernel_ir::{Comparison, Storage, Type};

use super::encode::Map::{M0F, M3A, M38};
use super::encode::{MASK, Map, Memory, Opcode, Place, Prefix};
use super::registers::SPARE_VECTOR;
use super::{Emitter, address};
use crate::ir::{Access, Addressing, Node, Op, Rounding};

pub const LOAD: Opcode = Opcode::new(Prefix::None, M0F, 0x10);
pub const STORE: Opcode = Opcode::new(Prefix::None, M0F, 0x11);
/// The moves between a vector's first lane and a general register or memory.
const TO_LANE: Opcode = packed(M0F, 0x6e);
const FROM_LANE: Opcode = packed(M0F, 0x7e);
const XOR: Opcode = packed(M0F, 0xef);

/// Most instructions on integers and on doubles have this prefix.
const fn packed(map: Map, byte: u8) -> Opcode {
    Opcode::new(Prefix::P66, map, byte)
}

fn on_floats(ty: Type, byte: u8) -> Opcode {
    Opcode::new(if ty == Type::F64 { Prefix::P66 } else { Prefix::None }, M0F, byte)
}

/// The opcode of an op on two vectors, of which the second may be in memory.
fn binary_opcode(op: Op, ty: Type) -> Option<Opcode> {
    Some(match (op, ty) {
        (Op::Add, Type::I32) => packed(M0F, 0xfe),
        (Op::Add, Type::I64) => packed(M0F, 0xd4),
        (Op::Sub, Type::I32) => packed(M0F, 0xfa),
        (Op::Sub, Type::I64) => packed(M0F, 0xfb),
        (Op::Mul, Type::I32) => packed(M38, 0x40),
        (Op::MulWide, _) => packed(M0F, 0xf4),
        (Op::And, _) => packed(M0F, 0xdb),
        (Op::Or, _) => packed(M0F, 0xeb),
        (Op::Xor, _) => XOR,
        (Op::ShiftLeft, _) => packed(M38, 0x47),
        (Op::ShiftRight { signed }, _) => packed(M38, if signed { 0x46 } else { 0x45 }),
        (Op::Min { signed }, Type::I32) => packed(M38, if signed { 0x39 } else { 0x3b }),
        (Op::Max { signed }, Type::I32) => packed(M38, if signed { 0x3d } else { 0x3f }),
        (Op::Add, _) => on_floats(ty, 0x58),
        (Op::Mul, _) => on_floats(ty, 0x59),
        (Op::Sub, _) => on_floats(ty, 0x5c),
        (Op::Min { .. }, _) => on_floats(ty, 0x5d),
        (Op::Div { .. }, _) => on_floats(ty, 0x5e),
        (Op::Max { .. }, _) => on_floats(ty, 0x5f),
        _ => return None,
    })
}

/// The opcode of an op on one vector.
fn unary_opcode(op: Op, ty: Type) -> Option<Opcode> {
    const WITHOUT_EXCEPTIONS: u8 = 8;
    let is_wide = ty.bits() == 64;
    Some(match op {
        Op::Sqrt => on_floats(ty, 0x51).wide(is_wide),
        Op::Round(rounding) => {
            let mode = match rounding {
                Rounding::Nearest => 0,
                Rounding::Down => 1,
                Rounding::Up => 2,
                Rounding::TowardZero => 3,
            };
            packed(M3A, 0x08 + u8::from(is_wide)).wide(is_wide).with(mode | WITHOUT_EXCEPTIONS)
        }
        Op::ToFloat => Opcode::new(Prefix::None, M0F, 0x5b),
        Op::ToInteger => Opcode::new(Prefix::F3, M0F, 0x5b),
        Op::Widen { .. } if ty == Type::F64 => on_floats(Type::F32, 0x5a),
        Op::Widen { signed } => packed(M38, if signed { 0x25 } else { 0x35 }),
        Op::Demote => on_floats(Type::F64, 0x5a).wide(true),
        _ => return None,
    })
}

impl Emitter<'_> {
    pub(super) fn vector(&mut self, opcode: Opcode, reg: u8, source: u8, place: Place) {
        self.sized(opcode, self.function.vector_bytes, reg, source, place);
    }

    fn sized(&mut self, opcode: Opcode, bytes: usize, reg: u8, source: u8, place: Place) {
        match self.is_evex() {
            true => self.a.evex(opcode, bytes, reg, source, place),
            false => self.a.vex(opcode, bytes, reg, source, place),
        }
    }

    pub(super) fn vector_op(&mut self, node: &Node, result: u8, x: &[Place]) {
        let (ty, is_wide) = (node.ty, node.ty.bits() == 64);
        match node.op {
            op if let Some(opcode) = binary_opcode(op, ty) => {
                self.vector(opcode.wide(is_wide), result, x[0].register(), x[1])
            }
            op if let Some(opcode) = unary_opcode(op, ty) => self.vector(opcode, result, 0, x[0]),
            Op::Pattern(pattern) if self.function.patterns[pattern] == [0; 16] => self.clear(result),
            Op::Pattern(pattern) => self.vector(LOAD, result, 0, Place::Pattern(pattern)),
            Op::Fma if let Place::Pattern(_) = x[2] => {
                self.vector(packed(M38, 0xa8).wide(is_wide), result, x[1].register(), x[2])
            }
            Op::Fma => self.vector(packed(M38, 0xb8).wide(is_wide), result, x[0].register(), x[1]),
            Op::Permute if self.function.vector_bytes == 16 => {
                self.vector(packed(M38, 0x0c), result, x[0].register(), x[1])
            }
            Op::Permute => self.vector(packed(M38, 0x36), result, x[1].register(), x[0]),
            Op::Splat if self.is_evex() => self.vector(packed(M38, 0x7c).wide(is_wide), result, 0, x[0]),
            Op::Splat => {
                self.sized(TO_LANE.wide(is_wide), 16, result, 0, x[0]);
                self.broadcast(is_wide, result, Place::Register(result));
            }
            Op::First => self.sized(FROM_LANE.wide(is_wide), 16, x[0].register(), 0, Place::Register(result)),
            Op::Compare(comparison) if self.is_evex() => {
                self.compare_lanes(comparison, ty, MASK, x);
                self.vector(Opcode::new(Prefix::F3, M38, 0x38).wide(is_wide), result, 0, Place::Register(MASK));
            }
            Op::Compare(comparison) => self.compare_lanes(comparison, ty, result, x),
            Op::Choose(comparison) => {
                let blend = match self.is_evex() {
                    true => packed(M38, 0x64).wide(is_wide).masked(false),
                    false => packed(M3A, 0x4a).with(SPARE_VECTOR << 4),
                };
                self.compare_lanes(comparison, ty, self.spare_mask(), x);
                self.vector(blend, result, x[3].register(), x[2]);
            }
            Op::Test(comparison, ty) => {
                let (byte, bytes) = if self.is_evex() { (0x93, 16) } else { (0x50, self.function.vector_bytes) };
                self.compare_lanes(comparison, ty, self.spare_mask(), x);
                self.a.vex(Opcode::new(Prefix::None, M0F, byte), bytes, result, 0, Place::Register(self.spare_mask()));
            }
            Op::Load(access) => self.load(access, result, x),
            Op::Store(access) => self.store(access, x),
            op => unreachable!("{op:?} is not for vectors"),
        }
    }

    fn spare_mask(&self) -> u8 {
        if self.is_evex() { MASK } else { SPARE_VECTOR }
    }

    fn clear(&mut self, register: u8) {
        self.sized(XOR, 16, register, register, Place::Register(register));
    }

    fn broadcast(&mut self, is_wide: bool, result: u8, source: Place) {
        self.vector(packed(M38, 0x58 + u8::from(is_wide)).wide(is_wide && self.is_evex()), result, 0, source);
    }

    fn compare_lanes(&mut self, comparison: Comparison, ty: Type, result: u8, x: &[Place]) {
        let (opcode, first, second) = match (comparison, ty) {
            (Comparison::Eq, Type::I32) => (packed(M0F, 0x76), x[1], x[0]),
            (Comparison::Eq, Type::I64) => (packed(M38, 0x29), x[1], x[0]),
            (_, Type::I32) => (packed(M0F, 0x66), x[1], x[0]),
            (_, Type::I64) => (packed(M38, 0x37), x[1], x[0]),
            (Comparison::Eq, _) => (on_floats(ty, 0xc2).with(0), x[0], x[1]),
            (Comparison::Lt | Comparison::LtUnsigned, _) => (on_floats(ty, 0xc2).with(1), x[0], x[1]),
            (Comparison::Le | Comparison::LeUnsigned, _) => (on_floats(ty, 0xc2).with(2), x[0], x[1]),
            (Comparison::Ne, _) => (on_floats(ty, 0xc2).with(4), x[0], x[1]),
        };
        self.vector(opcode.wide(ty.bits() == 64), result, first.register(), second);
    }

    /// Puts a vector of predicates in the spare mask, which the instruction that uses it may change.
    fn set_mask(&mut self, is_wide: bool, mask: Place) {
        let register = match mask {
            Place::Pattern(pattern) if self.is_evex() && self.function.patterns[pattern] == [u32::MAX; 16] => {
                return self.a.vex(Opcode::new(Prefix::None, M0F, 0x46), 32, MASK, 0, Place::Register(0));
            }
            Place::Register(register) if self.is_evex() => register,
            _ => {
                self.vector(LOAD, SPARE_VECTOR, 0, mask);
                SPARE_VECTOR
            }
        };
        if self.is_evex() {
            self.vector(Opcode::new(Prefix::F3, M38, 0x39).wide(is_wide), MASK, 0, Place::Register(register));
        }
    }

    fn memory(&self, access: Access, x: &[Place]) -> Memory {
        let bytes = match access.addressing {
            Addressing::One | Addressing::Gathered => access.storage.bytes(),
            Addressing::Contiguous | Addressing::Masked => {
                self.function.vector_bytes * access.storage.bytes().min(4) / 4
            }
        };
        address(access, x, bytes)
    }

    fn load(&mut self, access: Access, result: u8, x: &[Place]) {
        let (memory, is_wide) = (Place::Memory(self.memory(access, x)), access.storage == Storage::I64);
        match (access.addressing, access.storage) {
            (Addressing::One, _) => self.broadcast(is_wide, result, memory),
            (Addressing::Contiguous, Storage::U8) => self.vector(packed(M38, 0x31), result, 0, memory),
            (Addressing::Contiguous, Storage::S8) => self.vector(packed(M38, 0x21), result, 0, memory),
            (Addressing::Contiguous, Storage::U16) => self.vector(packed(M38, 0x33), result, 0, memory),
            (Addressing::Contiguous, Storage::S16) => self.vector(packed(M38, 0x23), result, 0, memory),
            (Addressing::Contiguous, _) => self.vector(LOAD, result, 0, memory),
            (Addressing::Masked, _) if self.is_evex() => {
                self.set_mask(false, x[2]);
                self.vector(LOAD.masked(true), result, 0, memory);
            }
            (Addressing::Masked, _) => self.vector(packed(M38, 0x8c), result, x[2].register(), memory),
            (Addressing::Gathered, _) => {
                let gather = packed(M38, 0x90 + u8::from(is_wide)).wide(is_wide).masked(false);
                self.set_mask(is_wide, x[2]);
                // A gather keeps the lanes that it skips, and so would wait for whatever wrote them.
                self.clear(result);
                self.vector(gather, result, if self.is_evex() { 0 } else { SPARE_VECTOR }, memory);
            }
        }
    }

    fn store(&mut self, access: Access, x: &[Place]) {
        let (memory, value, bytes) = (self.memory(access, x), x[x.len() - 1].register(), access.storage.bytes());
        let place = Place::Memory(memory);
        match access.addressing {
            Addressing::One => self.sized(FROM_LANE.wide(bytes == 8), 16, value, 0, place),
            Addressing::Masked if self.is_evex() => {
                self.set_mask(false, x[2]);
                self.vector(STORE.masked(false), value, 0, place);
            }
            Addressing::Masked => self.vector(packed(M38, 0x8e), value, x[2].register(), place),
            _ if bytes >= 4 => self.vector(STORE, value, 0, place),
            _ if self.is_evex() => {
                self.vector(Opcode::new(Prefix::F3, M38, if bytes == 1 { 0x31 } else { 0x33 }), value, 0, place)
            }
            _ => self.store_narrow_halves(bytes, value, memory),
        }
    }

    /// AVX2 packs within each half of a vector, and saturates, so the bits to be dropped are cleared first.
    fn store_narrow_halves(&mut self, bytes: usize, value: u8, memory: Memory) {
        let (spare, dropped) = (Place::Register(SPARE_VECTOR), 32 - 8 * bytes as u8);
        let [shift_left, shift_right] = [6, 2];
        self.vector(packed(M0F, 0x72).with(dropped), shift_left, SPARE_VECTOR, Place::Register(value));
        self.vector(packed(M0F, 0x72).with(dropped), shift_right, SPARE_VECTOR, spare);
        self.vector(packed(M38, 0x2b), SPARE_VECTOR, SPARE_VECTOR, spare);
        if bytes == 1 {
            self.vector(packed(M0F, 0x67), SPARE_VECTOR, SPARE_VECTOR, spare);
        }
        let upper = Memory { offset: memory.offset + 4 * bytes as i32, ..memory };
        self.sized(FROM_LANE.wide(bytes == 2), 16, SPARE_VECTOR, 0, Place::Memory(memory));
        self.vector(packed(M3A, 0x39).with(1), SPARE_VECTOR, 0, spare);
        self.sized(FROM_LANE.wide(bytes == 2), 16, SPARE_VECTOR, 0, Place::Memory(upper));
    }
}
