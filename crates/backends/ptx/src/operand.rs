//! Registers and immediates, as PTX spells them.

use std::fmt;

use ferrox_kernel_ir::Type;

/// Registers are declared by width alone; each instruction says how it reads them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    Pred,
    B16,
    B32,
    B64,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Pred, Self::B16, Self::B32, Self::B64];

    pub fn of(ty: Type) -> Self {
        match ty {
            Type::Pred => Self::Pred,
            Type::I32 | Type::F32 => Self::B32,
            Type::I64 | Type::F64 => Self::B64,
        }
    }

    pub fn name(self) -> &'static str {
        ["pred", "b16", "b32", "b64"][self as usize]
    }

    pub fn prefix(self) -> &'static str {
        ["%p", "%h", "%r", "%d"][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operand {
    Register(Class, u32),
    /// Never a predicate, which few instructions take as an immediate.
    Immediate(Type, u64),
}

impl Operand {
    pub fn single(value: f32) -> Self {
        Self::Immediate(Type::F32, value.to_bits().into())
    }

    /// The same bits, for an instruction that takes integers.
    pub fn bits(self) -> Self {
        match self {
            Self::Immediate(Type::F32, bits) => Self::Immediate(Type::I32, bits),
            Self::Immediate(Type::F64, bits) => Self::Immediate(Type::I64, bits),
            _ => self,
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Register(class, number) => write!(f, "{}{number}", class.prefix()),
            Self::Immediate(Type::F32, bits) => write!(f, "0f{bits:08X}"),
            Self::Immediate(Type::F64, bits) => write!(f, "0d{bits:016X}"),
            Self::Immediate(Type::I32, bits) => write!(f, "{}", bits as i32),
            Self::Immediate(_, bits) => write!(f, "{}", bits as i64),
        }
    }
}

/// The suffix of an instruction that works on numbers of type `ty`.
pub(crate) fn suffix(ty: Type, signed: bool) -> &'static str {
    match (ty, signed) {
        (Type::Pred, _) => "pred",
        (Type::I32, true) => "s32",
        (Type::I32, false) => "u32",
        (Type::I64, true) => "s64",
        (Type::I64, false) => "u64",
        (Type::F32, _) => "f32",
        (Type::F64, _) => "f64",
    }
}
