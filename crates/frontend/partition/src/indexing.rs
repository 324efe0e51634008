//! Gathers and scatters whose operand is cut along an axis that they index.

use ferrox_ir::{
    BinaryOp, Builder, Direction, ElementType, Indexing, Literal, MeshAxis, Monoid, Op, PartitionSpec, Value, Values,
    other_axes,
};

use crate::reshard::{counted_once, start_of_part};

/// A device gives what lies in its part, and for the rest a number that adding leaves no trace of.
pub fn gather(
    b: &mut Builder,
    indexing: &Indexing,
    sizes: &[usize],
    [operand, indices]: [Value; 2],
    spec: &PartitionSpec,
) -> Value {
    let dims = b.dims(operand);
    let sizes = sizes.iter().zip(&dims).map(|(&size, &part)| size.min(part)).collect();
    let op = Op::Gather { indexing: Box::new(indexing.clone()), sizes };
    let Some((indices, is_inside)) = local_indices(b, indexing, indices, &dims, spec, true) else {
        return b.op(op, &[operand, indices]);
    };
    let gathered = b.op(op, &[operand, indices]);
    let (dims, nothing) = (b.dims(gathered), b.like(gathered, -0.0));
    let is_inside = b.broadcast(is_inside, &dims, &other_axes(dims.len(), &[&indexing.window_axes]));
    b.select(is_inside, gathered, nothing)
}

/// A device applies the updates that fall in its part. Where devices along `partial` share the updates out, only the
/// first starts from the target.
pub fn scatter(b: &mut Builder, op: &Op, operands: &[Value], spec: &PartitionSpec, partial: &[MeshAxis]) -> Values {
    let Op::Scatter { indexing, body, .. } = op else { unreachable!("it is a scatter") };
    let (mut operands, dims) = (Values::from(operands), b.dims(operands[0]));
    let middle = operands.len() / 2;
    if let Some((indices, _)) = local_indices(b, indexing, operands[middle], &dims, spec, false) {
        operands[middle] = indices;
    }
    if let Some(monoid) = Monoid::of(body).filter(|_| !partial.is_empty()) {
        operands[0] = counted_once(b, operands[0], monoid, partial);
    }
    b.push(op.clone(), &operands)
}

/// The indices counted from the start of a part of `dims`, and whether each vector of them is inside it. `None` if no
/// indexed axis is cut.
fn local_indices(
    b: &mut Builder,
    indexing: &Indexing,
    indices: Value,
    dims: &[usize],
    spec: &PartitionSpec,
    clamps: bool,
) -> Option<(Value, Value)> {
    if indexing.indexed_axes.iter().all(|&axis| spec.0[axis].is_empty()) {
        return None;
    }
    let (given, along) = (b.dims(indices), indexing.index_vector_axis);
    let mut indices = indices;
    if b.element(indices) == ElementType::U64 {
        indices = b.binary_with(BinaryOp::Min, indices, 2f64.powi(62));
    }
    let indices = b.convert(indices, ElementType::I64);
    let vectors = b.reshape(indices, &[&given[..], &[1][..usize::from(along == given.len())]].concat());
    let (mut components, mut is_inside) = (Vec::new(), None);
    for (position, &axis) in indexing.indexed_axes.iter().enumerate() {
        let (mut component, cuts) = (b.slice_axis(vectors, along, position, position + 1), &spec.0[axis]);
        if !cuts.is_empty() {
            let (shape, last) = (b.dims(component), dims[axis] * MeshAxis::parts(cuts) - 1);
            if clamps {
                component = b.binary_with(BinaryOp::Max, component, 0.0);
                component = b.binary_with(BinaryOp::Min, component, last as f64);
            }
            let start = start_of_part(b, cuts, dims[axis], ElementType::I64);
            let start = b.broadcast(start, &shape, &[]);
            component = b.binary(BinaryOp::Sub, component, start);
            let distance = b.bitcast(component, ElementType::U64);
            let size = b.filled(Literal::integer(ElementType::U64, dims[axis] as i128), &shape);
            let holds = b.compare(Direction::Lt, distance, size);
            is_inside = Some(is_inside.map_or(holds, |others| b.binary(BinaryOp::And, others, holds)));
        }
        components.push(component);
    }
    let vectors = b.concatenate(&components, along);
    let batch = b.ty(vectors).sizes_of(&other_axes(b.ty(vectors).rank(), &[&[along]]));
    Some((b.reshape(vectors, &given), b.reshape(is_inside?, &batch)))
}
