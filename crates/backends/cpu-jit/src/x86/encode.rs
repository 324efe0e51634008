//! The bytes of x86-64 instructions: legacy, VEX and EVEX.

/// The operand that may be in memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Register(u8),
    Memory(Memory),
    /// A vector among the function's patterns.
    Pattern(usize),
    /// Only where an instruction has a form for it.
    Immediate(i32),
}

/// `base + (index << scale) + offset`. A gather's index is a vector.
#[derive(Clone, Copy, PartialEq)]
pub struct Memory {
    pub base: u8,
    pub index: Option<u8>,
    pub scale: u8,
    pub offset: i32,
    /// Of the access. EVEX counts a short offset in these.
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub enum Prefix {
    None,
    P66,
    F3,
    F2,
}

/// The escape bytes in front of an opcode.
#[derive(Clone, Copy)]
pub enum Map {
    M0F = 1,
    M38,
    M3A,
}

#[derive(Clone, Copy)]
pub struct Opcode {
    prefix: Prefix,
    map: Map,
    byte: u8,
    is_wide: bool,
    immediate: Option<u8>,
    /// EVEX's bits for a mask register, and for zeroing.
    masking: u8,
}

/// The one mask register that is used.
pub const MASK: u8 = 1;

impl Opcode {
    pub const fn new(prefix: Prefix, map: Map, byte: u8) -> Self {
        Self { prefix, map, byte, is_wide: false, immediate: None, masking: 0 }
    }

    pub fn wide(self, is_wide: bool) -> Self {
        Self { is_wide, ..self }
    }

    pub fn with(self, immediate: u8) -> Self {
        Self { immediate: Some(immediate), ..self }
    }

    pub fn masked(self, zeroes_others: bool) -> Self {
        Self { masking: MASK | u8::from(zeroes_others) << 7, ..self }
    }
}

impl Place {
    #[track_caller]
    pub fn register(self) -> u8 {
        let Self::Register(number) = self else { panic!("the operand was constrained to a register") };
        number
    }

    /// The numbers whose high bits go in a prefix: the index's, and the base's.
    fn registers(self) -> (u8, u8) {
        match self {
            Self::Register(number) => (number >> 4 << 3, number),
            Self::Memory(Memory { base, index, .. }) => (index.unwrap_or(0), base),
            Self::Pattern(_) | Self::Immediate(_) => (0, 0),
        }
    }
}

#[derive(Default)]
pub struct Assembler {
    pub bytes: Vec<u8>,
    /// Where each distance to a pattern stands, how many bytes of its instruction follow it, and which pattern it is.
    pub pattern_uses: Vec<(usize, usize, usize)>,
}

fn bit(number: u8, position: u8) -> u8 {
    number >> position & 1
}

impl Assembler {
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// `reg` is a register, or an extension of the opcode.
    pub fn legacy(&mut self, opcode: &[u8], is_wide: bool, reg: u8, place: Place) {
        let (index, base) = place.registers();
        self.bytes.push(0x40 | u8::from(is_wide) << 3 | bit(reg, 3) << 2 | bit(index, 3) << 1 | bit(base, 3));
        self.raw(opcode);
        self.operand(reg, place, 1, 0);
    }

    /// `source` is 0 in an instruction that has none.
    pub fn vex(&mut self, opcode: Opcode, bytes: usize, reg: u8, source: u8, place: Place) {
        let (index, base) = place.registers();
        let extensions = !(bit(reg, 3) << 2 | bit(index, 3) << 1 | bit(base, 3)) << 5 | opcode.map as u8;
        let length = u8::from(bytes == 32) << 2;
        let second = u8::from(opcode.is_wide) << 7 | (!source & 15) << 3 | length | opcode.prefix as u8;
        self.raw(&[0xc4, extensions, second, opcode.byte]);
        self.operand(reg, place, 1, opcode.immediate.as_slice().len());
        self.raw(opcode.immediate.as_slice());
    }

    pub fn evex(&mut self, opcode: Opcode, bytes: usize, reg: u8, source: u8, place: Place) {
        let (index, base) = place.registers();
        let extensions = !(bit(reg, 3) << 3 | bit(index, 3) << 2 | bit(base, 3) << 1 | bit(reg, 4)) << 4;
        let second = u8::from(opcode.is_wide) << 7 | (!source & 15) << 3 | 1 << 2 | opcode.prefix as u8;
        let third = opcode.masking | (bytes as u8 / 32) << 5 | (1 ^ bit(source | index, 4)) << 3;
        self.raw(&[0x62, extensions | opcode.map as u8, second, third, opcode.byte]);
        let unit = if let Place::Memory(memory) = place { memory.bytes as i32 } else { 1 };
        self.operand(reg, place, unit, opcode.immediate.as_slice().len());
        self.raw(opcode.immediate.as_slice());
    }

    /// The ModRM byte and what belongs to it.
    fn operand(&mut self, reg: u8, place: Place, unit: i32, trailing: usize) {
        const HAS_SIB: u8 = 4;
        const NO_INDEX: u8 = 4;
        const RELATIVE: u8 = 5;
        let reg = (reg & 7) << 3;
        match place {
            Place::Register(number) => self.bytes.push(0xc0 | reg | number & 7),
            Place::Memory(Memory { base, index, scale, offset, .. }) => {
                let short = i8::try_from(offset / unit).ok().filter(|_| offset % unit == 0);
                let mode = reg | if short.is_some() { 0x40 } else { 0x80 };
                match index {
                    None if base & 7 != HAS_SIB => self.bytes.push(mode | base & 7),
                    _ => self.raw(&[mode | HAS_SIB, scale << 6 | (index.unwrap_or(NO_INDEX) & 7) << 3 | base & 7]),
                }
                match short {
                    Some(short) => self.raw(&short.to_le_bytes()),
                    None => self.raw(&offset.to_le_bytes()),
                }
            }
            Place::Pattern(pattern) => {
                self.bytes.push(reg | RELATIVE);
                self.pattern_uses.push((self.bytes.len(), trailing, pattern));
                self.raw(&[0; 4]);
            }
            Place::Immediate(_) => unreachable!("an immediate has its own opcode"),
        }
    }

    /// Fills in the distance at `at`, which counts from `trailing` bytes after its own end.
    pub fn link(&mut self, at: usize, trailing: usize, target: usize) {
        let distance = target as i32 - (at + 4 + trailing) as i32;
        self.bytes[at..at + 4].copy_from_slice(&distance.to_le_bytes());
    }
}
