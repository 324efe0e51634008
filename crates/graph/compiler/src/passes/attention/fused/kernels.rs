//! Builds a [`Problem`] as attention ops, with their operands in the layouts that the kernels need.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, AttentionOutput, Builder, ElementType, Graph, Literal, Matrix, Op, Role};
use ferrox_ir::{Scale, Value, Values, row_major_strides};
use itertools::Itertools;

use super::super::axes::{Array, Axis, Order, sizes};
use super::skipping::LiveTiles;
use super::{Part, Problem, Statistics, Wanted, masks};

/// A block takes about as long for a column as the ordinary kernels, on the whole device, take for this many scores.
const SCORES_PER_COLUMN: usize = 2048;
/// This many columns take as long as the launches that fusion saves.
const FREE_COLUMNS: usize = 2048;

type Operand = (Value, AttentionInput);

pub fn suit(graph: &Graph, problem: &Problem, gradients: &[Wanted], target: &Target) -> bool {
    let output = Wanted { part: Part::Matrix { gradient_of: None, row_axis: 0 }, element: problem.element, scale: 1.0 };
    let ops = [vec![op(problem, &[&output])], divide(problem, gradients, target)].concat();
    let longest = ops.iter().map(|op| op.rows_and_columns()[1]).max().unwrap_or(0);
    let (heads, most) = (sizes(&problem.batch).iter().product::<usize>(), i32::MAX as usize / 2);
    let features = [ops[0].key_features, ops[0].value_features];
    let bits = |term| sizes(&problem.batch_of(term)).iter().product::<usize>() * problem.query.size * problem.key.size;
    ops.iter().all(|op| ferrox_attention::attention_fits(op, target))
        && longest <= FREE_COLUMNS + problem.scores() / SCORES_PER_COLUMN
        && features.iter().all(|size| size % 8 == 0 && heads * problem.query.size.max(problem.key.size) * size <= most)
        && problem.matrices.values().chain(&problem.terms).all(|array| graph.ty(array.value).count() <= most)
        && problem.terms.iter().all(|term| bits(term) / 32 <= most)
}

pub fn forward(b: &mut Builder, problem: &Problem, wanted: &Wanted, target: &Target) -> (Array, Statistics) {
    let op = op(problem, &[wanted]);
    let results = Emitter { site: problem, target }.results(b, &op, &[]);
    let [row_max, log_sum] = [1, 2].map(|at| Array { value: results[at], order: problem.batch_and(&[problem.query]) });
    (named(problem, &op.outputs[0], results[0]), Statistics { row_max, log_sum })
}

pub fn gradients(
    b: &mut Builder,
    problem: &Problem,
    statistics: &Statistics,
    correction: &Array,
    wanted: &[Wanted],
    target: &Target,
) -> Vec<Array> {
    let mut all = Vec::new();
    for op in divide(problem, wanted, target) {
        let of_rows = [&statistics.row_max, &statistics.log_sum, correction];
        let results = Emitter { site: problem, target }.results(b, &op, &of_rows);
        all.extend(op.outputs.iter().zip(results).map(|(own, value)| (own.gradient_of, named(problem, own, value))));
    }
    let all: rustc_hash::FxHashMap<_, _> = all.into_iter().collect();
    wanted.iter().map(|wanted| all[&wanted.gradient_of()].clone()).collect()
}

fn named(problem: &Problem, output: &AttentionOutput, value: Value) -> Array {
    let mut order = problem.batch_and(&[problem.features(output.summed())]);
    order.insert(output.row_axis, problem.length_of(output.gradient_of.unwrap_or(Matrix::Query)));
    Array { value, order }
}

fn op(problem: &Problem, wanted: &[&Wanted]) -> Attention {
    let output = |wanted: &&Wanted| {
        let Part::Matrix { gradient_of, row_axis } = wanted.part else { unreachable!("no kernel sums scores") };
        AttentionOutput { gradient_of, element: wanted.element, scale: Scale(wanted.scale), row_axis }
    };
    Attention {
        batch: sizes(&problem.batch),
        queries: problem.query.size,
        keys: problem.key.size,
        key_features: problem.features(Matrix::Key).size,
        value_features: problem.features(Matrix::Value).size,
        element: problem.element,
        scale: Scale(problem.scale),
        logits: problem.logits.clone(),
        weights: problem.weights.clone(),
        gradient: problem.gradient.clone(),
        inputs: Vec::new(),
        outputs: wanted.iter().map(output).collect(),
    }
}

/// Shares the gradients among ops that fit the device.
fn divide(problem: &Problem, wanted: &[Wanted], target: &Target) -> Vec<Attention> {
    let with = |parts: &[Matrix]| {
        let own = parts.iter().filter_map(|&part| wanted.iter().find(|wanted| wanted.gradient_of() == Some(part)));
        op(problem, &own.collect_vec())
    };
    let mut ops = vec![with(&[Matrix::Query]), with(&[Matrix::Key, Matrix::Value])];
    if !ops[1].outputs.is_empty() && !ferrox_attention::attention_fits(&ops[1], target) {
        ops.splice(1.., [Matrix::Key, Matrix::Value].map(|matrix| with(&[matrix])));
    }
    ops.retain(|op| !op.outputs.is_empty());
    ops
}

struct Emitter<'a> {
    site: &'a Problem,
    target: &'a Target,
}

impl Emitter<'_> {
    fn results(&self, b: &mut Builder, op: &Attention, of_rows: &[&Array]) -> Values {
        let (site, mut lengths) = (self.site, [self.site.query, self.site.key]);
        let operand = |role| match role {
            Role::Matrix(matrix) => self.rows(b, op, matrix),
            Role::Transposed(matrix) => self.columns(b, op, matrix),
            _ => {
                let array = of_rows[op.statistics().iter().position(|&own| own == role).expect("it is a statistic")];
                let order = site.batch_and(&[site.query]);
                let array = Array { value: array.spread(b, &order), order };
                self.located(b, role, &array, &[site.query])
            }
        };
        let mut operands: Vec<Operand> = op.roles().into_iter().map(operand).collect();
        let live = LiveTiles::find(b, site, op, &site.terms);
        lengths.rotate_left(usize::from(op.rows_are_keys()));
        for term in &site.terms {
            let (array, axes) = match b.element(term.value) {
                ElementType::Bool => masks::packed(b, term, &site.batch_of(term), lengths),
                _ => (term.clone(), lengths),
            };
            operands.push(self.located(b, Role::Term, &array, &axes));
        }
        if let Some(live) = live {
            let (bounds, rows) = live.ranges(b, op.rows_are_keys());
            let bounds = [Role::Start, Role::End].into_iter().zip(bounds);
            operands.extend(bounds.map(|(role, array)| self.located(b, role, &array, &[rows])));
        }
        let (values, inputs): (Vec<_>, _) = operands.into_iter().unzip();
        b.push(Op::Attention(Box::new(Attention { inputs, ..op.clone() })), &values)
    }

    /// The matrix where it lies, if its rows are dense and aligned, and otherwise a copy.
    fn rows(&self, b: &mut Builder, op: &Attention, matrix: Matrix) -> Operand {
        let array = self.site.rounded(b, matrix, self.target);
        let axes = [self.site.length_of(matrix), Axis::features(op.features(matrix))];
        let (value, input) = self.located(b, Role::Matrix(matrix), &array, &axes);
        if let [others @ .., 1] = &input.strides[..]
            && others.iter().chain([&input.offset]).all(|distance| (distance * op.element.bytes()).is_multiple_of(16))
        {
            return (value, input);
        }
        let order: Order = self.site.batch_of(&array).into_iter().chain(axes).collect();
        let copy = Array { value: array.spread(b, &order), order };
        self.dense(Role::Matrix(matrix), &copy, &axes)
    }

    fn columns(&self, b: &mut Builder, op: &Attention, matrix: Matrix) -> Operand {
        let (array, length) = (self.site.rounded(b, matrix, self.target), self.site.length_of(matrix));
        let (batch, features) = (self.site.batch_of(&array), Axis::features(op.features(matrix)));
        let padded = Axis { size: length.size.next_multiple_of(Attention::PADDING), ..length };
        let (arranged, zero) = (
            array.spread(b, &[&batch[..], &[length, features]].concat()),
            b.constant(Literal::scalar(op.element, 0.0)),
        );
        let whole = b.pad_axis(arranged, zero, batch.len(), 0, padded.size - length.size);
        let eights = b.reshape(whole, &[sizes(&batch).iter().product(), padded.size / 8, 4, 2, features.size]);
        let value = b.transpose(eights, &[0, 4, 1, 3, 2]);
        let order = batch.into_iter().chain([features, padded]).collect();
        self.dense(Role::Transposed(matrix), &Array { value, order }, &[features, padded])
    }

    fn located(&self, b: &Builder, role: Role, array: &Array, axes: &[Axis]) -> Operand {
        let (value, offset, strides) = array.located(b, &[&self.site.batch[..], axes].concat());
        (value, AttentionInput { role, offset, strides })
    }

    fn dense(&self, role: Role, array: &Array, axes: &[Axis]) -> Operand {
        let own = row_major_strides(&sizes(&array.order));
        let strides = array.strides(&own, &[&self.site.batch[..], axes].concat());
        (array.value, AttentionInput { role, offset: 0, strides })
    }
}
