//! Builds a task as attention ops, and combines what their segments and runs give.

use std::f64::consts::{LN_2, LOG2_E};

use ferrox_device_model::Target;
use ferrox_ir::formula::formula;
use ferrox_ir::{Attention, AttentionOutput, AttentionPart, BinaryOp, Builder, Dims, ElementType, Graph, Matrix, Op};
use ferrox_ir::{Role, Term, TermSource, Value, Values};
use itertools::{Itertools, izip};

use super::super::axes::{Array, Axis, Order, sizes};
use super::division::{Division, Plan};
use super::operands::{Operands, Placement, has_only_diagonals};
use super::regrouping::Regrouping;
use super::skipping::LiveTiles;
use super::{Part, Problem, Task, terms};

/// The kernels count the elements of a term in 32 bits.
const MOST_ELEMENTS: usize = i32::MAX as usize;

/// Whether there are kernels for the task.
pub fn fit(graph: &Graph, task: &Task, target: &Target) -> bool {
    let division = Division { task, terms: &|_, _| Vec::new(), target };
    let problem = &task.problem;
    let mut vectors = problem.matrices.values().map(|array| graph.ty(array.value).bytes() / Attention::PAGE_UNIT);
    division.plans().is_some()
        && vectors.all(|count| count <= MOST_ELEMENTS)
        && problem.scores() / problem.query.size.min(problem.key.size) <= MOST_ELEMENTS
}

/// Whether the kernels would read the keys and the values from arrays that are stored anyway.
pub fn read_in_place(graph: &Graph, problem: &Problem) -> bool {
    let problem = &problem.without_repeats(graph);
    [Matrix::Key, Matrix::Value].into_iter().all(|matrix| {
        let array = &problem.matrices[&matrix];
        let is_stored = match Placement::find(graph, problem, matrix, array, false) {
            Some(Placement::Strided((holder, _))) => {
                let op = &graph.producer(holder).op;
                !op.is_elementwise()
                    && !matches!(op, Op::Gather { .. } | Op::Broadcast { .. } | Op::DynamicSlice(_) | Op::Transpose(_))
            }
            placement => placement.is_some(),
        };
        is_stored && graph.ty(array.value).element == problem.element && problem.element != ElementType::F32
    })
}

/// Each of the task's results. The forward task's is followed by the two statistics. `None` if its terms are too large.
///
/// `learns_bias` says that a sum of the scores' gradients is wanted, by this task or another. Such a bias hides no key.
pub fn build(b: &mut Builder, original: &Task, learns_bias: bool, target: &Target) -> Option<Vec<Array>> {
    let mut task = original.clone();
    let regrouping = Regrouping::apply(b, &mut task);
    terms::expand_biases(b, &mut task);
    let masks = terms::masks(&task.problem.logits);
    let live = (!learns_bias || !masks.is_empty()).then(|| LiveTiles::find(b, &task.problem, &masks, target)).flatten();
    let masks = if live.is_some() { masks } else { Vec::new() };
    let is_of_mask = terms::expand(b, &mut task, &masks);
    let words =
        |term: &Array| b.ty(term.value).count() / if b.element(term.value) == ElementType::Bool { 16 } else { 1 };
    if task.problem.terms.iter().any(|term| words(term) > MOST_ELEMENTS && !has_only_diagonals(b, &task.problem, term))
    {
        return None;
    }
    let terms = |problem: &Problem, op: &Attention| {
        let source = |term, is_of_mask| Operands { problem, op, target }.source(b, term, is_of_mask);
        let own = izip!(&problem.terms, &is_of_mask)
            .map(|(term, &is_of_mask)| Term { source: source(term, is_of_mask), is_of_mask });
        own.chain((!masks.is_empty()).then_some(Term { source: TermSource::IsUnmasked, is_of_mask: true })).collect()
    };
    let mut results = Vec::new();
    for mut plan in (Division { task: &task, terms: &terms, target }).plans()? {
        let values = push(b, &mut plan, &task, live.as_ref(), target);
        if plan.op.is_forward() {
            results.extend(merge_segments(b, &plan, &values).into_iter().enumerate());
            continue;
        }
        for (output, value, &at) in izip!(&plan.op.outputs, values, &plan.results) {
            results.push((at, gradient(b, &plan, output, value, &task.wanted[at].part)));
        }
    }
    let undo = |(at, result): (usize, Array)| {
        let matrix = result.features().and_then(|_| original.wanted[at].gradient_of().or(Some(Matrix::Value)));
        regrouping.undo(b, result, matrix.map(|matrix| original.problem.features(matrix)))
    };
    Some(results.into_iter().sorted_by_key(|(at, _)| *at).map(undo).collect())
}

fn push(b: &mut Builder, plan: &mut Plan, task: &Task, live: Option<&LiveTiles>, target: &Target) -> Values {
    // What is still to be summed is not rounded.
    for (position, &at) in plan.results.iter().enumerate() {
        let (op, output) = (&plan.op, &plan.op.outputs[position]);
        let is_partial = match (&output.part, &task.wanted[at].part) {
            (AttentionPart::RunSums(_), Part::ScoreSum { kept, .. }) => runs_in_each_sum(plan, kept) > 1,
            (AttentionPart::RowSums(_), _) => true,
            _ if op.is_across(output) => op.is_summed_by_turns(output),
            _ => op.segments() > 1,
        };
        if is_partial {
            plan.op.outputs[position].element = ElementType::F32;
        }
    }
    let (Plan { problem, op, .. }, mut all) = (&*plan, Vec::new());
    let operands = Operands { problem, op, target };
    for role in op.roles() {
        match role {
            Role::Matrix(matrix) => all.extend(operands.matrix(b, matrix)),
            Role::Transposed(matrix) => all.push(operands.transposed(b, matrix)),
            _ => {
                let position = op.statistics().iter().position(|&own| own == role).expect("it is a statistic");
                all.push(operands.statistic(b, role, &task.of_queries[position]));
            }
        }
    }
    all.extend(izip!(&problem.terms, &op.terms).filter_map(|(array, term)| operands.term(b, array, term.source)));
    all.extend(live.into_iter().flat_map(|live| live.operands(b, &operands)));
    let (values, inputs): (Vec<_>, _) = all.into_iter().unzip();
    b.push(Op::Attention(Box::new(Attention { inputs, ..op.clone() })), &values)
}

fn runs_in_each_sum(Plan { problem, op, .. }: &Plan, kept: &[Axis]) -> usize {
    problem.batch.iter().filter(|axis| !kept.contains(axis)).map(|axis| axis.size).product::<usize>() / op.tiling.run
}

/// The axes of an output that is a matrix, after its segments.
fn matrix_order(problem: &Problem, output: &AttentionOutput, matrix: Matrix) -> Order {
    let rows = problem.length_of(matrix);
    output.index(rows, &problem.batch, rows).skip(1).chain([problem.features(matrix)]).collect()
}

/// O and the statistics. Each segment's O is weighted by its share of the row's exponentials.
fn merge_segments(b: &mut Builder, Plan { problem, op, .. }: &Plan, values: &[Value]) -> [Array; 3] {
    let (of_output, of_rows) =
        (matrix_order(problem, &op.outputs[0], Matrix::Cotangent), problem.batch_and(&[problem.query]));
    let (&[mut output, mut row_max, mut log_sum], segments) =
        (values, Axis { name: usize::MAX - 1, size: op.segments() })
    else {
        unreachable!("the forward op has three results")
    };
    if segments.size > 1 {
        let statistics =
            [row_max, log_sum].map(|value| Array { value, order: [&[segments], &of_rows[..]].concat().into() });
        // Every element of O finds its row's weights again, so that one kernel with no shared work gives it.
        let of_elements = statistics.each_ref().map(|array| array.spread(b, &[&[segments], &of_output[..]].concat()));
        let (_, sums) = exponential_sums(b, problem, of_elements);
        let (parts, mut total) = (b.mul(output, sums), b.reduce(BinaryOp::Add, sums, &[0]));
        if op.weights.any_node(&|_, node| node.op == Op::Select) {
            // The program masks a row of minus infinity after its softmax, and so gets zeros.
            total = b.binary_with(BinaryOp::Max, total, f32::MIN_POSITIVE.into());
        }
        output = b.reduce(BinaryOp::Add, parts, &[0]);
        output = b.div(output, total);
        let sums;
        (row_max, sums) = exponential_sums(b, problem, [row_max, log_sum]);
        let total = b.reduce(BinaryOp::Add, sums, &[0]);
        log_sum = formula(b, [total], |[total]| total.log() * LOG2_E);
    }
    [(output, of_output), (row_max, of_rows.clone()), (log_sum, of_rows)].map(|(value, order)| Array { value, order })
}

/// The greatest of the segments' maxima, and each segment's sum of exponentials when they are shifted by that.
fn exponential_sums(b: &mut Builder, problem: &Problem, [maxima, log_sums]: [Value; 2]) -> (Value, Value) {
    let (dims, greatest) = (b.dims(maxima), b.reduce(BinaryOp::Max, maxima, &[0]));
    let shifts = b.broadcast(greatest, &dims, &Vec::from_iter(1..dims.len()));
    (
        greatest,
        formula(b, [maxima, shifts, log_sums], |[own, shift, log_sum]| {
            ((own - shift) * problem.scale + log_sum * LN_2).exp()
        }),
    )
}

fn gradient(b: &mut Builder, plan: &Plan, output: &AttentionOutput, value: Value, part: &Part) -> Array {
    let Plan { problem, op, .. } = plan;
    let [rows, columns] = if op.rows_are_keys { [problem.key, problem.query] } else { [problem.query, problem.key] };
    match (&output.part, part) {
        (AttentionPart::RunSums(_), Part::ScoreSum { kept, .. }) => {
            let (runs, value) = (runs_in_each_sum(plan, kept), b.slice_axis(value, 2, 0, columns.size));
            let order: Order =
                problem.batch_and(&[rows, columns]).into_iter().filter(|axis| kept.contains(axis)).collect();
            let value = b.reshape(value, &[b.dims(value)[0] / runs, runs, rows.size, columns.size]);
            Array { value: sum(b, value, &[1]), order }
        }
        (_, Part::ScoreSum { kept, .. }) => {
            let mut order = problem.batch_and(&[rows]);
            let summed: Dims = order.iter().positions(|axis| !kept.contains(axis)).map(|axis| axis + 1).collect();
            order.retain(|axis| kept.contains(axis));
            Array { value: sum(b, value, &[&[0], &summed[..]].concat()), order }
        }
        _ if op.is_summed_by_turns(output) => {
            let (order, pieces) = (problem.batch_and(&[columns, problem.features(Matrix::Query)]), b.dims(value));
            let value = b.transpose(value, &[0, 1, 3, 2, 4]);
            let value = b.reshape(value, &[pieces[0], pieces[1] * pieces[3], pieces[2] * pieces[4]]);
            let value = b.slice_axis(value, 1, 0, op.queries);
            let value = b.slice_axis(value, 2, 0, op.key_features);
            Array { value: b.reshape(value, &sizes(&order)), order }
        }
        (&AttentionPart::Gradient(matrix), _) => {
            Array { value: sum(b, value, &[0]), order: matrix_order(problem, output, matrix) }
        }
        _ => unreachable!("O is no gradient"),
    }
}

/// Leaves a value as it is if there is nothing to add up, so that a 16-bit one is not widened.
fn sum(b: &mut Builder, value: Value, axes: &[usize]) -> Value {
    if axes.iter().all(|&axis| b.dims(value)[axis] == 1) { value } else { b.reduce(BinaryOp::Add, value, axes) }
}
