//! Applies one op to arrays, both ways.

use ferrox_elementwise::{constant, from_storage, lower, storage, to_storage};
use ferrox_ir::{ElementType, Literal, Op, TensorType};
use ferrox_kernel_ir::{Access, Address, Binary, Builder};

pub fn array(element: ElementType, bits: impl IntoIterator<Item = u64>) -> Literal {
    let bits: Vec<_> = bits.into_iter().map(u128::from).collect();
    Literal::from_bits(TensorType::new(element, &[bits.len()]), bits)
}

/// None if the op is not defined on these operands.
pub fn interpret(op: &Op, operands: &[Literal]) -> Option<Literal> {
    let (mut b, parameters) = ferrox_ir::Builder::with_parameters(operands.iter().map(|operand| operand.ty().clone()));
    let result = b.try_push(op.clone(), &parameters).ok()?[0];
    ferrox_interp::evaluate_op(op, operands, &[b.ty(result).clone()]).unwrap().pop()
}

/// An operand that has one value everywhere is given to the op as a constant.
pub fn simulate(op: &Op, operands: &[Literal], result: &TensorType, special_functions: bool) -> Literal {
    const THREADS: usize = 256;
    let mut builder = Builder::new("test", THREADS as u32, special_functions);
    let b = &mut builder;
    let (block, thread) = (b.block(), b.thread());
    let first = b.binary_with(Binary::Mul, block, THREADS as i64);
    let index = b.add(first, thread);
    let mut read = |operand: &Literal| {
        let element = operand.ty().element;
        let array = b.buffer(storage(element), Access::Read);
        let loaded = b.load(Address { array, index, offset: 0 }, 1)[0];
        match operand.splat() {
            Some(scalar) => (element, constant(b, element, scalar.bits_at(0) as u64)),
            None => (element, from_storage(b, element, loaded)),
        }
    };
    let registers: Vec<_> = operands.iter().map(&mut read).collect();
    let value = lower(b, op, &registers);
    let stored = to_storage(b, result.element, value);
    let array = b.buffer(storage(result.element), Access::ReadWrite);
    b.store(Address { array, index, offset: 0 }, &[stored]);

    let blocks = result.count().div_ceil(THREADS);
    let padded = |bytes: &[u8], element: ElementType| {
        let mut bytes = bytes.to_vec();
        bytes.resize(blocks * THREADS * element.bytes(), 0);
        bytes
    };
    let mut memory: Vec<_> = operands.iter().map(|operand| padded(operand.bytes(), operand.ty().element)).collect();
    memory.push(padded(&[], result.element));
    let mut buffers: Vec<_> = memory.iter_mut().map(Vec::as_mut_slice).collect();
    ferrox_sim::launch(&builder.finish(), blocks as u32, &mut buffers, &[]).unwrap();
    Literal::new(result.clone(), memory[operands.len()][..result.bytes()].to_vec())
}
