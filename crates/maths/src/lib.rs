//! Elementwise ops and maths functions, written once in the kernel IR.

use ferrox_ir::{ElementType, Graph, Op};
use ferrox_kernel::{Builder, Reg, Regs, Storage};

pub fn storage(_: ElementType) -> Storage {
    unimplemented!()
}

pub fn from_storage(_: &mut Builder, _: ElementType, _: Reg) -> Reg {
    unimplemented!()
}

pub fn to_storage(_: &mut Builder, _: ElementType, _: Reg) -> Reg {
    unimplemented!()
}

pub fn constant(_: &mut Builder, _: ElementType, _bits: u64) -> Reg {
    unimplemented!()
}

pub fn lower(_: &mut Builder, _: &Op, _operands: &[(ElementType, Reg)]) -> Reg {
    unimplemented!()
}

pub fn apply(_: &mut Builder, _region: &Graph, _arguments: &[Reg]) -> Regs {
    unimplemented!()
}
