//! Dots and broadcasts of arrays whose axes are named by letters.

use ferrox_ir::{Builder, Dims, Dot, ElementType, Op, Precision, Value};

/// As NumPy's `einsum("ik,kj->ij", x, y)`, written `einsum(b, ("ik", x), ("kj", y), ("ij", element))`.
pub fn einsum(b: &mut Builder, lhs: (&str, Value), rhs: (&str, Value), (wanted, result): (&str, ElementType)) -> Value {
    let (batch, contracted): (String, String) =
        lhs.0.chars().filter(|&axis| rhs.0.contains(axis)).partition(|&axis| wanted.contains(axis));
    let dot = Dot {
        lhs_batch: positions(&batch, lhs.0),
        rhs_batch: positions(&batch, rhs.0),
        lhs_contracting: positions(&contracted, lhs.0),
        rhs_contracting: positions(&contracted, rhs.0),
        precision: Precision::Default,
        result,
    };
    let free = |own: &str, other: &str| own.replace(|axis| other.contains(axis), "");
    let axes = [batch, free(lhs.0, rhs.0), free(rhs.0, lhs.0)].concat();
    let dot = b.op(Op::Dot(Box::new(dot)), &[lhs.1, rhs.1]);
    b.transpose(dot, &positions(wanted, &axes))
}

/// Repeats `value` along the axes of `model` that it lacks.
pub fn broadcast_like(b: &mut Builder, (own, value): (&str, Value), (all, model): (&str, Value)) -> Value {
    b.broadcast(value, &b.dims(model), &positions(own, all))
}

/// Where each of `axes` is in `all`.
fn positions(axes: &str, all: &str) -> Dims {
    axes.chars().map(|axis| all.find(axis).unwrap()).collect()
}
