//! Adds to a loop's carry only within the windows where the other term is not zero.
//!
//! Every element gets the sum that it would have got: values that meet in an element are combined with each other
//! before they are added to the total. Only a total's -0 differs, which stays -0 where nothing is added to it.

use ferrox_device_model::Target;
use ferrox_ir::{BinaryOp, Builder, Graph, Op, Value};
use itertools::Itertools;

use super::SPARSITY;
use super::update::{Combiner, Update};

/// The passes over the total that are saved: zeros are written, and the sum reads two arrays and writes one.
const PASSES_SAVED: f64 = 4.0;
/// What [`add`] launches for an update that may meet another, besides the update itself: two reads and two writes.
const EXTRA_LAUNCHES: f64 = 4.0;
/// A bound on the nodes of a term, which also keeps one that shares its parts from being walked without end.
const MOST_TERM_NODES: usize = 32;

/// An array that is zero outside the windows of its updates.
enum Sparse {
    Zeros,
    Updated(Box<Sparse>, Box<Update>),
    Sum(Box<[Sparse; 2]>),
}

/// Takes the operands of an add, in a graph whose first `carries` parameters are carries.
pub fn as_updates(b: &mut Builder, operands: &[Value], carries: usize, target: &Target) -> Option<Value> {
    let is_carried = |value: Value| {
        let first = Update::chain(b, value).last().map_or(value, |update| update.target);
        b.parameter_position(first).is_some_and(|position| position < carries)
    };
    let side = operands.iter().position(|&operand| is_carried(operand))?;
    let (total, term) = (operands[side], Sparse::of(b, operands[1 - side], &mut { MOST_TERM_NODES })?);
    let updates = term.updates();
    let changed: usize = updates.iter().map(|update| b.ty(update.values).count()).sum();
    let launches = if term.lone_addend(b).is_some() { 0.0 } else { EXTRA_LAUNCHES * updates.len() as f64 };
    let is_faster = launches * target.launch_seconds < PASSES_SAVED * b.ty(total).bytes() as f64 / target.bandwidth;
    (changed > 0 && changed * SPARSITY <= b.ty(total).count() && is_faster).then(|| add(b, total, &term))
}

/// `total + term`. Where values may meet, the windows of the total are set aside, and the term is built in their place.
fn add(b: &mut Builder, total: Value, term: &Sparse) -> Value {
    if let Some(update) = term.lone_addend(b) {
        return update.add_to(b, total);
    }
    let updates = term.updates();
    let olds = updates.iter().map(|update| update.read(b, total)).collect_vec();
    let cleared = updates.iter().fold(total, |array, update| {
        let zeros = b.like(update.values, 0.0);
        update.overwrite(b, array, zeros)
    });
    let built = term.build_in(b, cleared);
    let parts = updates.iter().map(|update| update.read(b, built)).collect_vec();
    itertools::izip!(updates, olds, parts).fold(built, |array, (update, old, part)| {
        let sums = b.add(old, part);
        update.overwrite(b, array, sums)
    })
}

impl Sparse {
    /// Looks at no more than `budget` nodes.
    fn of(graph: &Graph, value: Value, budget: &mut usize) -> Option<Self> {
        *budget = budget.checked_sub(1)?;
        if graph.splat(value).is_some_and(|scalar| scalar.bytes().iter().all(|&byte| byte == 0)) {
            return Some(Self::Zeros);
        }
        if let Some(&[lhs, rhs]) = graph.operands_of(value, &Op::Binary(BinaryOp::Add)) {
            return Some(Self::Sum(Box::new([Self::of(graph, lhs, budget)?, Self::of(graph, rhs, budget)?])));
        }
        let update = Update::of(graph, value)?;
        Some(Self::Updated(Box::new(Self::of(graph, update.target, budget)?), Box::new(update)))
    }

    fn updates(&self) -> Vec<&Update> {
        match self {
            Self::Zeros => Vec::new(),
            Self::Updated(earlier, update) => earlier.updates().into_iter().chain([&**update]).collect(),
            Self::Sum(terms) => terms.iter().flat_map(Self::updates).collect(),
        }
    }

    /// The only update, if the array holds just its values. They can then be added to a total one by one.
    fn lone_addend(&self, graph: &Graph) -> Option<&Update> {
        let Self::Updated(earlier, update) = self else { return None };
        let keeps_values = match update.combiner()? {
            Combiner::Overwrite => true,
            Combiner::Monoid(monoid) => monoid.op == BinaryOp::Add,
        };
        (matches!(**earlier, Self::Zeros) && keeps_values && !update.may_collide(graph)).then_some(update)
    }

    /// `base`, which is zero in all the windows, with this array's elements there.
    fn build_in(&self, b: &mut Builder, base: Value) -> Value {
        match self {
            Self::Zeros => base,
            Self::Updated(earlier, update) => {
                let array = earlier.build_in(b, base);
                update.apply(b, array, update.values)
            }
            Self::Sum(terms) => {
                let array = terms[0].build_in(b, base);
                add(b, array, &terms[1])
            }
        }
    }
}
