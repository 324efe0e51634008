//! Evaluates `Op::Slices`, by running its region on each slice of its arrays in turn.

use ferrox_ir::{Graph, Literal, Slicing, TensorType};
use itertools::{Itertools, izip};

use crate::array::{for_each_index, offset};
use crate::{EvalError, evaluate};

pub(crate) fn slices(
    slicing: &Slicing,
    body: &Graph,
    operands: &[Literal],
    types: &[TensorType],
) -> Result<Vec<Literal>, EvalError> {
    let (mut results, mut grid) = (types.iter().map(|ty| vec![0; ty.count()]).collect_vec(), Vec::new());
    for_each_index(&slicing.counts, |slice| grid.push(slice.to_vec()));
    for slice in grid {
        let argument = |(operand, axes, &parameter): (&Literal, &Vec<_>, _)| {
            let part = body.ty(parameter);
            Literal::from_bits(
                part.clone(),
                offsets(operand.ty(), part, axes, &slice).into_iter().map(|at| operand.bits_at(at)),
            )
        };
        let arguments = izip!(operands, &slicing.operand_axes, body.parameters()).map(argument).collect_vec();
        for (part, whole, axes, elements) in
            izip!(evaluate(body, &arguments)?, types, &slicing.result_axes, &mut results)
        {
            for (index, at) in offsets(whole, part.ty(), axes, &slice).into_iter().enumerate() {
                elements[at] = part.bits_at(index);
            }
        }
    }
    Ok(types.iter().zip(results).map(|(ty, elements)| Literal::from_bits(ty.clone(), elements)).collect())
}

/// Where in `whole` the elements of one slice's `part` lie. `axes` gives the array's axis for each of the grid's.
fn offsets(whole: &TensorType, part: &TensorType, axes: &[Option<usize>], slice: &[usize]) -> Vec<usize> {
    let start = |axis: usize| axes.iter().position(|&cut| cut == Some(axis)).map_or(0, |along| slice[along]);
    let mut offsets = Vec::with_capacity(part.count());
    for_each_index(&part.dims, |index| offsets.push(offset(&whole.dims, |axis| start(axis) + index[axis])));
    offsets
}
