//! Gives a task the axes that suit the kernels, and its results those that the caller knows.
//!
//! - Heads whose keys are repeats of one another become two axes, so that the repeats are never stored.
//! - A few queries are joined with the heads that share their keys, so that those keys are read once.
//! - Features are padded with zeros to whole vectors.

use ferrox_ir::{Builder, Graph, Literal, Matrix, Op};
use itertools::Itertools;

use super::super::axes::{Array, Axis, Order, sizes};
use super::{Part, Problem, Task};

/// A row of a matrix is a whole number of 16-byte vectors.
pub const FEATURE_STEP: usize = 8;
/// Fewer queries than this leave a warpgroup's rows partly empty.
pub const FEW_QUERIES: usize = 64;
/// New axes take their names from here on. The scores' own have small numbers.
const FIRST_NEW_NAME: usize = 1 << 16;

/// One axis that counts through several others.
#[derive(Clone)]
struct Joined {
    whole: Axis,
    parts: Order,
}

/// What was changed.
pub struct Regrouping {
    heads: Option<Joined>,
    queries: Option<Joined>,
}

impl Joined {
    fn apart(&self, order: &[Axis]) -> Order {
        order.iter().flat_map(|&axis| if axis == self.whole { self.parts.clone() } else { [axis][..].into() }).collect()
    }

    /// Repeats the array along any parts that it lacks, unless it has none.
    fn together(&self, b: &mut Builder, array: &Array) -> Array {
        let Some(position) = array.order.iter().position(|axis| self.parts.contains(axis)) else {
            return array.clone();
        };
        let mut order: Order = array.order.iter().copied().filter(|axis| !self.parts.contains(axis)).collect();
        order.insert(position, self.whole);
        Array { value: array.spread(b, &self.apart(&order)), order }
    }
}

impl Problem {
    /// The same problem with a separate axis for the heads along which the keys are repeated, as by `jnp.repeat`.
    pub(super) fn without_repeats(&self, graph: &Graph) -> Self {
        let Some(heads) = self.repeated_heads(graph) else { return self.clone() };
        let mut problem = Self { batch: heads.apart(&self.batch), ..self.clone() };
        for array in problem.matrices.values_mut().chain(&mut problem.terms) {
            array.order = heads.apart(&array.order);
            // A matrix keeps its length and its features, even if it is constant along them.
            let origin = array.origin(graph);
            if array.features().is_none()
                || array.order.iter().all(|axis| origin.has(*axis) || problem.batch.contains(axis))
            {
                *array = origin;
            }
        }
        problem
    }

    fn repeated_heads(&self, graph: &Graph) -> Option<Joined> {
        let keys = &self.matrices[&Matrix::Key];
        let Op::Broadcast { dims, .. } = &graph.producer(keys.value).op else { return None };
        let (mut before, ends) = (1, (0..dims.len()).map(|axis| dims[..axis].iter().product::<usize>()).collect_vec());
        keys.order.iter().find_map(|&whole| {
            let (start, end) = (before, before * whole.size);
            before = end;
            let &cut = ends.iter().find(|&&cut| start < cut && cut < end && cut % start == 0 && end % cut == 0)?;
            let parts =
                [cut / start, end / cut].into_iter().zip(FIRST_NEW_NAME..).map(|(size, name)| Axis { name, size });
            self.batch.contains(&whole).then(|| Joined { whole, parts: parts.collect() })
        })
    }

    /// The axes of the batch along which the keys and the values stay the same.
    pub(super) fn sharing_heads(&self) -> Order {
        let shares = |axis: &Axis| [Matrix::Key, Matrix::Value].iter().all(|matrix| !self.matrices[matrix].has(*axis));
        self.batch.iter().copied().filter(shares).collect()
    }
}

impl Regrouping {
    pub fn apply(b: &mut Builder, task: &mut Task) -> Self {
        let heads = task.problem.repeated_heads(b);
        task.problem = task.problem.without_repeats(b);
        if let Some(heads) = &heads {
            task.of_queries.iter_mut().for_each(|array| array.order = heads.apart(&array.order));
            let position = task.problem.batch.iter().position(|&axis| axis == heads.parts[0]).unwrap_or(0);
            for wanted in &mut task.wanted {
                match &mut wanted.part {
                    Part::Matrix { row_axis, .. } => *row_axis += usize::from(*row_axis > position),
                    Part::ScoreSum { kept, .. } => *kept = heads.apart(kept),
                }
            }
        }
        for array in task.problem.matrices.values_mut() {
            let features = array.features().expect("a matrix has features").size;
            *array = with_features(b, array, features.next_multiple_of(FEATURE_STEP));
        }
        let is_few = task.of_queries.is_empty() && task.problem.query.size < FEW_QUERIES;
        Self { heads, queries: is_few.then(|| join_queries(b, task)) }
    }

    /// `features` are those that the result should have, if it has any.
    pub fn undo(&self, b: &mut Builder, mut result: Array, features: Option<Axis>) -> Array {
        self.queries.iter().for_each(|queries| result.order = queries.apart(&result.order));
        self.heads.iter().for_each(|heads| result = heads.together(b, &result));
        features.map_or(result.clone(), |features| with_features(b, &result, features.size))
    }
}

fn join_queries(b: &mut Builder, Task { problem, wanted, .. }: &mut Task) -> Joined {
    let mut parts = problem.sharing_heads();
    parts.push(problem.query);
    let whole = Axis { name: FIRST_NEW_NAME + 2, size: sizes(&parts).iter().product() };
    let joined = Joined { whole, parts };
    problem.batch.retain(|axis| !joined.parts.contains(axis));
    problem.query = whole;
    problem.matrices.values_mut().chain(&mut problem.terms).for_each(|array| *array = joined.together(b, array));
    wanted[0].part = Part::Matrix { gradient_of: None, row_axis: problem.batch.len() };
    joined
}

/// Pads a matrix with zeros, or cuts it.
fn with_features(b: &mut Builder, array: &Array, size: usize) -> Array {
    let (axis, own) = array.order.iter().copied().find_position(Axis::is_features).expect("a matrix has features");
    if own.size == size {
        return array.clone();
    }
    let (mut order, value) = (array.order.clone(), array.spread(b, &array.order));
    order[axis].size = size;
    let zero = b.constant(Literal::scalar(b.element(value), 0.0));
    let value = match size.checked_sub(own.size) {
        Some(more) => b.pad_axis(value, zero, axis, 0, more),
        None => b.slice_axis(value, axis, 0, size),
    };
    Array { value, order }
}
