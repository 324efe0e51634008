//! Prepares reductions for kernels, which combine elements in any order. Narrow floats get an f32 accumulator, and a
//! reducer is adjusted if its result would depend on that order, or on how often the initial value is used.

use ferrox_ir::formula::formulas;
use ferrox_ir::{BinaryOp, Builder, Direction, ElementType, Graph, Monoid, Op, Region, Value, Values};
use itertools::Itertools;

use crate::shorthand::scalar_region;

/// Narrow floats are summed and multiplied in f32: in their own type, a long sum stops growing.
pub(crate) fn wider_monoid(body: &Graph) -> Option<Monoid> {
    let Monoid { op, element } = Monoid::of(body)?;
    let narrow = element.is_float() && element.bits() < 32 && matches!(op, BinaryOp::Add | BinaryOp::Mul);
    narrow.then_some(Monoid { op, element: ElementType::F32 })
}

/// Runs `reduction` on `body` and `operands`, both widened if the body needs it, and rounds its results once.
pub(crate) fn accumulating(
    b: &mut Builder,
    body: &Region,
    operands: &[Value],
    reduction: impl FnOnce(&mut Builder, &Region, &[Value]) -> Values,
) -> Values {
    let Some(wider) = wider_monoid(body) else { return reduction(b, body, operands) };
    let widened: Values = operands.iter().map(|&operand| b.convert(operand, wider.element)).collect();
    reduction(b, &wider.region(), &widened)
        .into_iter()
        .map(|result| b.convert(result, b.element(operands[0])))
        .collect()
}

pub(crate) fn reduce(b: &mut Builder, axes: &[usize], body: &Region, operands: &[Value]) -> Values {
    accumulating(b, body, operands, |b, body, operands| {
        b.push(Op::Reduce { axes: axes.into(), body: body.clone() }, operands)
    })
}

/// A reduction as a program states it, made safe for kernels, which combine elements in any order and start each of
/// their lanes from the initial values.
pub(crate) fn expand(b: &mut Builder, axes: &[usize], body: &Region, operands: &[Value]) -> Values {
    if Monoid::of(body).is_some() {
        reduce(b, axes, body, operands)
    } else if let Some(body) = commutative_arg_extremum(body) {
        reduce(b, axes, &body, operands)
    } else {
        with_initial_values_once(b, axes, body, operands)
    }
}

/// JAX's reducer for argmax and argmin takes its left side whenever that is NaN, so which of several NaNs wins would
/// depend on the order. This is the same reducer, but for taking the NaN of the lowest index.
fn commutative_arg_extremum(body: &Graph) -> Option<Region> {
    let &[x, i, y, j] = body.parameters() else { return None };
    let (value, index) = (body.ty(x).element, body.ty(i).element);
    let compares = |direction, lhs, rhs| {
        let op = Op::Compare { direction, total_order: false };
        body.nodes().any(|(_, node)| node.op == op && node.operands[..] == [lhs, rhs])
    };
    let better = [Direction::Gt, Direction::Lt].into_iter().find(|&direction| compares(direction, x, y))?;
    if !compares(Direction::Lt, i, j) || value.is_complex() || index.is_complex() {
        return None;
    }
    let not_worse = if better == Direction::Gt { Direction::Ge } else { Direction::Le };
    let reducer = |order_free: bool, tests_nan: bool| {
        scalar_region(&[value, index, value, index], |b, pairs| {
            let results = formulas(b, [pairs[0], pairs[1], pairs[2], pairs[3]], |[x, i, y, j]| {
                if order_free {
                    // Each negated comparison is one instruction, and holds if either side is NaN.
                    let [wins, loses] =
                        [(x, y), (y, x)].map(|(own, other)| !other.compare(not_worse, own) & other.eq(other));
                    let is_kept = wins | !loses & i.lt(j);
                    return [is_kept.select(x, y), is_kept.select(i, j)];
                }
                let wins = if tests_nan { x.compare(better, y) | x.ne(x) } else { x.compare(better, y) };
                [wins.select(x, y), (wins | (x.eq(y) & i.lt(j))).select(i, j)]
            });
            results[..].into()
        })
    };
    // Integers lose their test for NaN when they are simplified.
    let tests_nan = compares(Direction::Ne, x, x);
    same_function(body, &reducer(false, tests_nan)).then(|| reducer(tests_nan && value.is_float(), tests_nan))
}

/// Whether two regions compute their results by the same expressions, in whatever order their nodes stand.
fn same_function(first: &Graph, second: &Graph) -> bool {
    fn same((first, x): (&Graph, Value), (second, y): (&Graph, Value)) -> bool {
        let (x, y) = (first.producer(x), second.producer(y));
        let same_operands = |others: &mut dyn Iterator<Item = &Value>| {
            x.operands.iter().zip(others).all(|(&x, &y)| same((first, x), (second, y)))
        };
        let commutes = matches!(x.op, Op::Binary(BinaryOp::And | BinaryOp::Or));
        x.op == y.op
            && (same_operands(&mut y.operands.iter()) || (commutes && same_operands(&mut y.operands.iter().rev())))
    }
    first.results().iter().zip(second.results()).all(|(&x, &y)| same((first, x), (second, y)))
}

/// Nothing says that the initial values are an identity of `body`, so they are combined only with the total.
fn with_initial_values_once(b: &mut Builder, axes: &[usize], body: &Region, operands: &[Value]) -> Values {
    if b.ty(operands[0]).count() == 0 {
        return reduce(b, axes, body, operands);
    }
    let (totals, initial) = (b.reduce_without_initial_values(axes, body, operands), &operands[operands.len() / 2..]);
    let starts = initial.iter().map(|&start| b.broadcast(start, &b.dims(totals[0]), &[])).collect_vec();
    b.map(body, &[&starts[..], &totals[..]].concat())
}
