//! Infers the result types of the ops that have regions, and checks those regions' signatures.

use itertools::Itertools;

use super::movement::{gathered_dims, window_positions};
use super::{Rule, Types, check_axes, exactly};
use crate::{Dims, ElementType, Graph, Op, Sharding, TensorType, Value, other_axes};

pub(super) fn results(op: &Op, operands: &[&TensorType]) -> Rule<Types> {
    let boolean = [TensorType::scalar(ElementType::Bool)];
    let owned = |types: &[&TensorType]| -> Types { types.iter().copied().cloned().collect() };
    let shaped =
        |types: &[&TensorType], dims: &[usize]| types.iter().map(|ty| TensorType::new(ty.element, dims)).collect();
    Ok(match op {
        Op::Reduce { axes, body } => {
            let inputs = reduction_inputs(operands, body)?;
            check_axes(&[axes], inputs[0].rank())?;
            shaped(inputs, &inputs[0].sizes_of(&other_axes(inputs[0].rank(), &[axes])))
        }
        Op::ReduceWindow { window, body } => {
            let inputs = reduction_inputs(operands, body)?;
            shaped(inputs, &window_positions(window, &inputs[0].dims)?)
        }
        Op::SelectAndScatter { window, select, scatter } => {
            let [operand, source, initial] = exactly(operands)?;
            let scalar = TensorType::scalar(operand.element);
            let positions = TensorType::new(operand.element, &window_positions(window, &operand.dims)?);
            ensure!(*source == positions && *initial == scalar, "the source must be {positions}, with a like scalar");
            check_signature(select, &[scalar.clone(), scalar], &boolean)?;
            check_combiner(scatter, &[operand], &[source])?;
            owned(&[operand])
        }
        Op::Scatter { indexing, body, .. } => {
            let (targets, indices, updates) = scatter_operands(operands, body)?;
            let kept = other_axes(targets[0].rank(), &[&indexing.collapsed_axes, &indexing.operand_batch_axes]);
            check_axes(&[&indexing.window_axes], updates[0].rank())?;
            let mut sizes: Dims = targets[0].dims.iter().map(|&size| size.min(1)).collect();
            for (&axis, &source) in kept.iter().zip(&indexing.window_axes) {
                sizes[axis] = updates[0].dims[source];
            }
            let dims = gathered_dims(indexing, targets[0], indices, &sizes)?;
            ensure!(dims == updates[0].dims, "the updates must have the shape {dims:?}");
            owned(targets)
        }
        Op::Update(body) => {
            let (targets, offsets, values) = scatter_operands(operands, body)?;
            let wide = matches!(offsets.element, ElementType::I32 | ElementType::I64);
            ensure!(wide && offsets.rank() == 2 && offsets.dims == values[0].dims, "the offsets do not fit the values");
            owned(targets)
        }
        Op::SegmentedReduce(body) => {
            let [arrays @ .., starts, ends] = operands else { return Err("it needs starts and ends".into()) };
            let (initial, inputs) = arrays.split_at(arrays.len() / 2);
            check_combiner(body, initial, inputs)?;
            let (&[segments, width], &[_, input_width]) = (&initial[0].dims[..], &inputs[0].dims[..]) else {
                return Err("it reduces matrices".into());
            };
            let bounds = TensorType::new(ElementType::I32, &[segments]);
            ensure!(width == input_width && **starts == bounds && **ends == bounds, "the shapes do not match");
            owned(initial)
        }
        Op::Sort { axis, comparator } => {
            check_one_shape(operands)?;
            check_axes(&[&[*axis]], operands[0].rank())?;
            let pairs = operands.iter().flat_map(|ty| [ty.element; 2]).map(TensorType::scalar).collect_vec();
            check_signature(comparator, &pairs, &boolean)?;
            check_scalar(comparator)?;
            owned(operands)
        }
        Op::While { body, .. } | Op::Repeat { body, .. } | Op::Stencil { body, .. } => {
            let state = owned(operands);
            let carries = state.get(..body.results().len()).ok_or("the body returns more than it takes")?;
            if let Op::While { condition, .. } = op {
                check_signature(condition, &state, &boolean)?;
            }
            check_signature(body, &state, carries)?;
            carries.into()
        }
        Op::Case(branches) => {
            let first = branches.first().ok_or("it needs a branch")?;
            ensure!(operands.first() == Some(&&TensorType::scalar(ElementType::I32)), "the index must be s32[]");
            let (arguments, results) = (owned(&operands[1..]), first.types(first.results()));
            branches.iter().try_for_each(|branch| check_signature(branch, &arguments, &results))?;
            results.into()
        }
        Op::Slices { slicing, body } => {
            let wholes = |values: &[Value], axes: &[Vec<Option<usize>>]| -> Types {
                values.iter().zip_eq(axes).map(|(&value, axes)| slicing.whole(body.ty(value), axes)).collect()
            };
            ensure!(wholes(body.parameters(), &slicing.operand_axes) == owned(operands), "the slices do not fit");
            wholes(body.results(), &slicing.result_axes)
        }
        Op::Manual { manual, body } => {
            let wholes = |values: &[Value], shardings: &[Sharding]| -> Rule<Types> {
                let ranks = shardings.iter().map(|sharding| sharding.spec.0.len());
                ensure!(ranks.eq(values.iter().map(|&value| body.ty(value).rank())), "the shardings do not fit");
                Ok(values.iter().zip(shardings).map(|(&value, by)| manual.cuts(by).whole(body.ty(value))).collect())
            };
            ensure!(wholes(body.parameters(), &manual.operands)? == owned(operands), "the parts do not fit");
            wholes(body.results(), &manual.results)?
        }
        Op::Fusion(body) => {
            let results = body.types(body.results());
            check_signature(body, &owned(operands), &results)?;
            results.into()
        }
        Op::Batch { count, body } => {
            let repeated = |values: &[Value]| -> Types { body.types(&values.repeat(*count)).into() };
            ensure!(repeated(body.parameters()) == owned(operands), "the operands do not fit {count} of its region");
            repeated(body.results())
        }
        _ => unreachable!("{} has no regions", op.name()),
    })
}

fn check_signature(region: &Graph, parameters: &[TensorType], results: &[TensorType]) -> Rule<()> {
    let matches = |values: &[Value], types: &[TensorType]| values.iter().map(|&value| region.ty(value)).eq(types);
    ensure!(
        matches(region.parameters(), parameters) && matches(region.results(), results),
        "a region must have the type ({}) -> ({})",
        parameters.iter().format(", "),
        results.iter().format(", ")
    );
    Ok(())
}

fn check_one_shape(types: &[&TensorType]) -> Rule<()> {
    ensure!(!types.is_empty() && types.iter().map(|ty| &ty.dims).all_equal(), "it needs arrays of one shape");
    Ok(())
}

/// A region that is applied to elements may itself only compute on scalars.
fn check_scalar(region: &Graph) -> Rule<()> {
    for (_, node) in region.nodes() {
        let plain = matches!(node.op, Op::Parameter(..) | Op::Constant(_) | Op::Broadcast { .. } | Op::Reshape(_));
        let scalar = node.results().all(|value| region.ty(value).rank() == 0);
        ensure!(
            scalar && (plain || node.op.is_elementwise()),
            "its region holds a {} that is not a scalar op",
            node.op.name()
        );
    }
    Ok(())
}

/// `body` must combine an element of each of `old` with one of each of `new`.
fn check_combiner(body: &Graph, old: &[&TensorType], new: &[&TensorType]) -> Rule<()> {
    check_one_shape(old)?;
    check_one_shape(new)?;
    ensure!(old.iter().map(|ty| ty.element).eq(new.iter().map(|ty| ty.element)), "the element types do not pair up");
    let scalars = old.iter().chain(new).map(|ty| TensorType::scalar(ty.element)).collect_vec();
    check_signature(body, &scalars, &scalars[..old.len()])?;
    check_scalar(body)
}

fn reduction_inputs<'a>(operands: &'a [&'a TensorType], body: &Graph) -> Rule<&'a [&'a TensorType]> {
    let (inputs, initial) = operands.split_at(operands.len() / 2);
    check_combiner(body, initial, inputs)?;
    ensure!(initial[0].rank() == 0, "the initial values must be scalars");
    Ok(inputs)
}

type Operands<'a> = &'a [&'a TensorType];

fn scatter_operands<'a>(operands: Operands<'a>, body: &Graph) -> Rule<(Operands<'a>, &'a TensorType, Operands<'a>)> {
    let (targets, rest) = operands.split_at(operands.len() / 2);
    let (indices, updates) = rest.split_first().ok_or("it needs indices")?;
    check_combiner(body, targets, updates)?;
    Ok((targets, indices, updates))
}
