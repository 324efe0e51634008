//! Infers the result types of the ops that move elements without computing any.

use super::{Rule, check_axes, check_one_per_axis, exactly};
use crate::{Dims, Indexing, MAX_ELEMENTS, Op, PadAxis, TensorType, WindowAxis, other_axes};

pub(super) fn result(op: &Op, operands: &[&TensorType]) -> Rule<TensorType> {
    let (&operand, rest) = operands.split_first().ok_or("it needs an operand")?;
    ensure!(!op.is_view() || rest.is_empty(), "it takes one operand");
    let dims = match op {
        Op::Broadcast { dims, axes } => {
            check_one_per_axis(axes.len(), operand)?;
            check_axes(&[axes], dims.len())?;
            let fits = axes.iter().zip(&operand.dims).all(|(&axis, &size)| size == 1 || size == dims[axis]);
            ensure!(fits, "it does not fit axes {axes:?} of {dims:?}");
            dims.clone()
        }
        Op::Reshape(dims) => {
            let ty = TensorType::new(operand.element, dims);
            ensure!(ty.is_within_limits() && ty.count() == operand.count(), "{ty} has another number of elements");
            ty.dims
        }
        Op::Transpose(permutation) => {
            check_one_per_axis(permutation.len(), operand)?;
            check_axes(&[permutation], operand.rank())?;
            operand.sizes_of(permutation)
        }
        Op::Slice(axes) => {
            check_one_per_axis(axes.len(), operand)?;
            let inside = axes.iter().zip(&operand.dims).all(|(a, &size)| a.start <= a.limit && a.limit <= size);
            ensure!(inside && axes.iter().all(|a| a.stride > 0), "the bounds or strides are out of range");
            axes.iter().map(|a| (a.limit - a.start).div_ceil(a.stride)).collect()
        }
        Op::Reverse(axes) => check_axes(&[axes], operand.rank()).map(|()| operand.dims.clone())?,
        Op::Windows(window) => {
            ensure!(window.iter().all(|axis| axis.padding == PadAxis::default()), "a view cannot pad");
            window_positions(window, &operand.dims)?.into_iter().chain(window.iter().map(|axis| axis.size)).collect()
        }
        Op::Pad(axes) => {
            let [_, filler] = exactly(operands)?;
            ensure!(*filler == TensorType::scalar(operand.element), "the filler must be a scalar of the same type");
            check_one_per_axis(axes.len(), operand)?;
            axes.iter().zip(&operand.dims).try_for_each(|(axis, &size)| check_reach(axis, size))?;
            let sizes = axes.iter().zip(&operand.dims).map(|(axis, &size)| usize::try_from(axis.padded(size)));
            sizes.collect::<Result<_, _>>().map_err(|_| "a padded size is out of range")?
        }
        Op::Concatenate(axis) => {
            check_axes(&[&[*axis]], operand.rank())?;
            let others = other_axes(operand.rank(), &[&[*axis]]);
            let mut dims = operand.dims.clone();
            for ty in rest {
                let alike = ty.element == operand.element && ty.rank() == operand.rank();
                ensure!(alike && ty.sizes_of(&others) == operand.sizes_of(&others), "{ty} does not fit {operand}");
                dims[*axis] = dims[*axis].saturating_add(ty.dims[*axis]);
            }
            dims
        }
        Op::DynamicSlice(sizes) => check_dynamic_window(operand, sizes, rest).map(|()| sizes.clone())?,
        Op::DynamicUpdateSlice => {
            let (update, starts) = rest.split_first().ok_or("it needs an update")?;
            ensure!(update.element == operand.element, "the update has another element type");
            check_dynamic_window(operand, &update.dims, starts).map(|()| operand.dims.clone())?
        }
        Op::Gather { indexing, sizes } => gathered_dims(indexing, operand, exactly::<2>(operands)?[1], sizes)?,
        _ => unreachable!("{} does not move elements", op.name()),
    };
    Ok(TensorType { element: operand.element, dims })
}

pub(super) fn window_positions(window: &[WindowAxis], dims: &[usize]) -> Rule<Dims> {
    ensure!(window.len() == dims.len(), "the window has {} axes, not {}", window.len(), dims.len());
    ensure!(window.iter().all(|axis| axis.stride > 0 && axis.dilation > 0), "strides and dilations must be positive");
    for (axis, &size) in window.iter().zip(dims) {
        check_reach(&axis.padding, size)?;
        check_extent("a window or its stride", axis.size.saturating_mul(axis.dilation).max(axis.stride))?;
    }
    Ok(window.iter().zip(dims).map(|(axis, &size)| axis.positions(size)).collect())
}

/// Indices run over what negative padding cuts off too, so a small result does not bound them.
fn check_reach(axis: &PadAxis, size: usize) -> Rule<()> {
    let dilated = size.max(1).saturating_mul(axis.interior.saturating_add(1));
    let margins = axis.low.unsigned_abs().saturating_add(axis.high.unsigned_abs());
    check_extent("a padded axis", dilated.saturating_add(margins as usize))
}

fn check_extent(what: &str, extent: usize) -> Rule<()> {
    ensure!(extent <= MAX_ELEMENTS, "{what} spans more than the limit of 2^{} elements", MAX_ELEMENTS.ilog2());
    Ok(())
}

fn check_fits(operand: &TensorType, sizes: &[usize]) -> Rule<()> {
    check_one_per_axis(sizes.len(), operand)?;
    ensure!(sizes.iter().zip(&operand.dims).all(|(size, limit)| size <= limit), "a window of {sizes:?} does not fit");
    Ok(())
}

fn check_dynamic_window(operand: &TensorType, sizes: &[usize], starts: &[&TensorType]) -> Rule<()> {
    check_one_per_axis(starts.len(), operand)?;
    ensure!(starts.iter().all(|ty| ty.rank() == 0 && ty.element.is_integer()), "starts must be integer scalars");
    check_fits(operand, sizes)
}

/// The shape of the windows of `sizes` that `indices` picks from `operand`.
pub(super) fn gathered_dims(
    indexing: &Indexing,
    operand: &TensorType,
    indices: &TensorType,
    sizes: &[usize],
) -> Rule<Dims> {
    let Indexing { window_axes, collapsed_axes, operand_batch_axes, index_batch_axes, indexed_axes, .. } = indexing;
    let vector_axis = indexing.index_vector_axis;
    ensure!(indices.element.is_integer(), "indices must be integers");
    ensure!(vector_axis <= indices.rank(), "the index vector's axis is out of range");
    let components = indices.dims.get(vector_axis).copied().unwrap_or(1);
    ensure!(components == indexed_axes.len(), "an index has {components} components for {} axes", indexed_axes.len());
    check_fits(operand, sizes)?;
    check_axes(&[collapsed_axes, operand_batch_axes], operand.rank())?;
    check_axes(&[indexed_axes, operand_batch_axes], operand.rank())?;
    check_axes(&[index_batch_axes], indices.rank())?;
    let batches_agree = operand.sizes_of(operand_batch_axes) == indices.sizes_of(index_batch_axes);
    ensure!(batches_agree && !index_batch_axes.contains(&vector_axis), "the batch axes do not match");
    ensure!(collapsed_axes.iter().chain(operand_batch_axes).all(|&axis| sizes[axis] <= 1), "a collapsed axis is not 1");

    let kept = other_axes(operand.rank(), &[collapsed_axes, operand_batch_axes]);
    let batch = other_axes(indices.rank(), &[&[vector_axis]]);
    ensure!(kept.len() == window_axes.len() && window_axes.is_sorted(), "the window's axes do not match the operand's");
    check_axes(&[window_axes], kept.len() + batch.len())?;
    let mut dims = indices.sizes_of(&batch);
    for (&axis, &source) in window_axes.iter().zip(&kept) {
        dims.insert(axis, sizes[source]);
    }
    Ok(dims)
}
