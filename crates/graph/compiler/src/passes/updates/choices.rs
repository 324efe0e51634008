//! Turns a choice between two versions of an array into updates that leave their windows as they are where the other
//! version is chosen.

use ferrox_ir::{Builder, Dims, Graph, Op, UnaryOp, Value};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::SPARSITY;
use super::update::{Combiner, Update, exact_identity};

/// Takes the operands of a select. Its predicate must be the same for all the places where a window could be.
pub fn as_updates(b: &mut Builder, operands: &[Value]) -> Option<Value> {
    let &[predicate, on_true, on_false] = operands else { unreachable!("a select has three operands") };
    let node = b.producer(predicate);
    let (source, axes) = match &node.op {
        Op::Broadcast { axes, .. } => (node.operands[0], axes.clone()),
        _ => return None,
    };
    let ancestors: FxHashSet<Value> = versions(b, on_false).collect();
    let common = versions(b, on_true).find(|version| ancestors.contains(version))?;
    let chains = [on_true, on_false]
        .map(|side| Update::chain(b, side).take_while(|update| update.result != common).collect_vec());
    let changed: usize = chains.iter().flatten().map(|update| b.ty(update.values).count()).sum();
    if changed * SPARSITY > b.ty(common).count() {
        return None;
    }

    let mut array = common;
    for (chain, holds) in chains.iter().zip([source, b.unary(UnaryOp::Not, source)]) {
        for update in chain.iter().rev() {
            let axes: Dims = axes.iter().map(|&axis| update.parallel_axis(b, axis)).collect::<Option<_>>()?;
            let holds = b.broadcast(holds, &b.dims(update.values), &axes);
            let idle = idle_values(b, update, array)?;
            let values = b.select(holds, update.values, idle);
            array = update.apply(b, array, values);
        }
    }
    Some(array)
}

/// `value`, and then each earlier version of it.
fn versions(graph: &Graph, value: Value) -> impl Iterator<Item = Value> {
    std::iter::once(value).chain(Update::chain(graph, value).map(|update| update.target))
}

/// The values with which `update` leaves `array` as it is.
fn idle_values(b: &mut Builder, update: &Update, array: Value) -> Option<Value> {
    match update.combiner()? {
        Combiner::Overwrite => Some(update.read(b, array)),
        Combiner::Monoid(monoid) => Some(b.filled(exact_identity(monoid)?, &b.dims(update.values))),
    }
}
