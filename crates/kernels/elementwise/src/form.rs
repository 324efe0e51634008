//! How elements lie in memory and in registers.

use ferrox_ir::{ElementKind, ElementType};
use ferrox_kernel_ir::{Builder, Reg, Storage, Type};

use crate::integer::{sign_extended, zero_extended};
use crate::term::{Term, emit};

/// # Panics
/// If `element` is complex, or a token.
pub fn storage(element: ElementType) -> Storage {
    match element {
        ElementType::I8 => Storage::S8,
        ElementType::I16 => Storage::S16,
        ElementType::U16 | ElementType::F16 => Storage::U16,
        ElementType::I32 | ElementType::U32 => Storage::I32,
        ElementType::I64 | ElementType::U64 => Storage::I64,
        ElementType::Bf16 => Storage::Bf16,
        ElementType::F32 => Storage::F32,
        ElementType::F64 => Storage::F64,
        _ if element.bytes() == 1 => Storage::U8,
        _ => panic!("{element} has no register form"),
    }
}

/// The register form of an element that was loaded from its [`storage`].
pub fn from_storage(b: &mut Builder, element: ElementType, loaded: Reg) -> Reg {
    if element.bits() < 8 { emit(b, loaded, |bits| from_bits(element, bits)) } else { loaded }
}

/// What to store, to its [`storage`], for an element in register form.
pub fn to_storage(b: &mut Builder, element: ElementType, value: Reg) -> Reg {
    if element.bits() < 8 { emit(b, value, |value| to_bits(element, value)) } else { value }
}

/// The register form of the element that `bits` encodes.
pub fn constant(b: &mut Builder, element: ElementType, bits: u64) -> Reg {
    let unused = 64 - element.bits();
    let bits = match element {
        ElementType::Bf16 => bits << 16,
        _ if element.is_signed() => ((bits as i64) << unused >> unused) as u64,
        _ => bits,
    };
    b.constant(register(element), bits)
}

pub(crate) fn register(element: ElementType) -> Type {
    if element == ElementType::Bool { Type::Pred } else { storage(element).register() }
}

/// An element's encoding, zero-extended to an I32 or an I64.
pub(crate) fn to_bits(element: ElementType, value: Term) -> Term {
    match element.kind() {
        ElementKind::Bool => value.constant(Type::I32, 0).unless(value, 1),
        ElementKind::Signed => zero_extended(value, element.bits()),
        _ if element == ElementType::Bf16 => value.bits() >> 16,
        _ => value.bits(),
    }
}

/// The reverse of [`to_bits`].
pub(crate) fn from_bits(element: ElementType, bits: Term) -> Term {
    match element {
        ElementType::Bool => bits.ne(0),
        ElementType::Bf16 => (bits << 16).as_float(),
        ElementType::F32 | ElementType::F64 => bits.as_float(),
        _ if element.is_signed() => sign_extended(bits, element.bits()),
        _ => bits,
    }
}
