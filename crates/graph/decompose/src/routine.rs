//! Builds calls to library routines, which take and return complex numbers with their two parts interleaved.

use ferrox_ir::{BinaryOp, Builder, Callee, Op, UnaryOp, Value, Values};

/// The operands may be complex, and of any shape with the right number of elements. The results are left interleaved.
pub(crate) fn call(b: &mut Builder, routine: Callee, operands: &[Value]) -> Values {
    let signature = routine.signature().expect("the routine is sound");
    let operands = operands.iter().zip(&signature.operands).map(|(&operand, ty)| {
        let array = if b.element(operand).is_complex() { interleaved(b, operand) } else { operand };
        b.reshape(array, &ty.dims)
    });
    let operands: Values = operands.collect();
    b.push(Op::Call(Box::new(routine)), &operands)
}

/// The complex numbers that lie interleaved in `array`.
pub(crate) fn joined(b: &mut Builder, array: Value) -> Value {
    let mut dims = b.dims(array);
    dims.pop();
    let [re, im] = [0, 1].map(|part| {
        let column = b.slice_axis(array, dims.len(), part, part + 1);
        b.reshape(column, &dims)
    });
    b.binary(BinaryOp::Complex, re, im)
}

fn interleaved(b: &mut Builder, array: Value) -> Value {
    let dims = [&b.dims(array)[..], &[1]].concat();
    let columns = [UnaryOp::Real, UnaryOp::Imag].map(|part| {
        let part = b.unary(part, array);
        b.reshape(part, &dims)
    });
    b.concatenate(&columns, dims.len() - 1)
}
