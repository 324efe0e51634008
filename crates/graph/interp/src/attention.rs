//! Evaluates attention and its gradients by the formulas of [`Attention`], one row of scores at a time and in f64.

use ferrox_ir::{Attention, AttentionInput, AttentionOutput, ElementType, Literal, Matrix, Role, TensorType};
use itertools::{Itertools, izip};

use crate::array::{for_each_index, offset};
use crate::number::{Bits, Number};
use crate::regions::Function;

pub(crate) fn attention(op: &Attention, operands: &[Literal], types: &[TensorType]) -> Vec<Literal> {
    let mut results = types.iter().map(|ty| vec![0.0; ty.count()]).collect_vec();
    for_each_index(&op.batch, |batch| {
        let head = Head::new(op, operands, batch);
        for row in 0..op.rows_and_columns()[0] {
            let (scores, statistics) = head.scores(row);
            for (output, ty, values) in izip!(&op.outputs, types, &mut results) {
                let index = [&batch[..output.row_axis], &[row], &batch[output.row_axis..], &[0]].concat();
                let features = head.output_row(output, &scores);
                values[offset(&ty.dims, |axis| index[axis])..][..features.len()].copy_from_slice(&features);
            }
            for (values, statistic) in results[op.outputs.len()..].iter_mut().zip(statistics) {
                values[offset(&op.batch, |axis| batch[axis]) * op.queries + row] = statistic;
            }
        }
    });
    types.iter().zip(results).map(|(ty, values)| Literal::from_f64(ty.clone(), values)).collect()
}

/// The operands at one index of the batch.
struct Head<'a> {
    op: &'a Attention,
    arrays: Vec<Array<'a>>,
}

/// An input at one index of the batch.
struct Array<'a> {
    role: Role,
    operand: &'a Literal,
    first: usize,
    strides: &'a [usize],
}

/// One element of the matrix of scores.
struct Score {
    column: usize,
    /// What the regions take after their first argument: the score itself, then the terms.
    arguments: Vec<Bits>,
    probability: f64,
    /// `ds`, if the op needs it.
    cotangent: f64,
}

impl Array<'_> {
    fn offset(&self, index: &[usize]) -> usize {
        self.first + izip!(index, self.strides).map(|(i, stride)| i * stride).sum::<usize>()
    }

    fn at(&self, index: &[usize]) -> f64 {
        Number::at(self.operand, self.offset(index)).real()
    }

    /// An element of a matrix, in whichever form it is given.
    fn feature(&self, position: usize, feature: usize) -> f64 {
        match self.role {
            Role::Transposed(_) => self.at(&[feature, position / 8 * 8 + position % 2 * 4 + position % 8 / 2]),
            _ => self.at(&[position, feature]),
        }
    }

    fn term(&self, element: ElementType, row: usize, column: usize) -> Bits {
        match element {
            ElementType::Bool => self.operand.bits_at(self.offset(&[row, column / 32])) >> (column % 32) & 1,
            _ => self.operand.bits_at(self.offset(&[row, column])),
        }
    }
}

impl<'a> Head<'a> {
    fn new(op: &'a Attention, operands: &'a [Literal], batch: &[usize]) -> Self {
        let array = |(input, operand): (&'a AttentionInput, _)| {
            let whole = Array { role: input.role, operand, first: input.offset, strides: &input.strides };
            Array { first: whole.offset(batch), strides: &input.strides[batch.len()..], ..whole }
        };
        Self { op, arrays: op.inputs.iter().zip(operands).map(array).collect() }
    }

    fn find(&self, role: Role) -> Option<&Array<'a>> {
        self.arrays.iter().find(|array| array.role == role)
    }

    fn get(&self, role: Role) -> &Array<'a> {
        self.find(role).expect("the op has the inputs that it needs")
    }

    /// The scores of the columns that are not skipped, and for the forward op the row's two statistics.
    fn scores(&self, row: usize) -> (Vec<Score>, [f64; 2]) {
        let (op, factors) = (self.op, self.op.factors());
        let [mut logits, mut weights, mut gradient] = [&op.logits, &op.weights, &op.gradient].map(|f| Function::new(f));
        let bound = |role| Some(self.find(role)?.at(&[row / Attention::SPAN]) as usize * Attention::SPAN);
        let columns =
            bound(Role::Start).unwrap_or(0)..bound(Role::End).unwrap_or(usize::MAX).min(op.rows_and_columns()[1]);
        let terms = self.arrays.iter().filter(|array| array.role == Role::Term).zip(op.terms()).collect_vec();
        let logit = |column| {
            let score = self.dot(factors[0], row, column);
            let terms = terms.iter().map(|(array, element)| array.term(*element, row, column));
            let arguments = [f32_bits(score)].into_iter().chain(terms).collect_vec();
            (column, apply(&mut logits, score, &arguments), arguments)
        };
        let logits = columns.map(logit).collect_vec();

        let exponential = |logit: f64, row_max: f64| (op.scale.0 * (logit - row_max)).exp();
        let row_max = logits.iter().map(|&(_, logit, _)| logit).fold(f64::NEG_INFINITY, f64::max);
        let statistics = [row_max, logits.iter().map(|&(_, logit, _)| exponential(logit, row_max)).sum::<f64>().log2()];
        let score = |(column, logit, arguments): (_, _, Vec<Bits>)| {
            let of_query = |role| self.get(role).at(&[if op.rows_are_keys() { column } else { row }]);
            let [row_max, log_sum] =
                if op.is_forward() { statistics } else { [Role::RowMax, Role::LogSum].map(of_query) };
            let probability = exponential(logit, row_max) / log_sum.exp2();
            let cotangent = factors.get(1).map_or(0.0, |&pair| {
                let weighted = apply(&mut weights, self.dot(pair, row, column), &arguments);
                apply(&mut gradient, probability * (weighted - of_query(Role::Correction)), &arguments)
            });
            Score { column, arguments, probability, cotangent }
        };
        (logits.into_iter().map(score).collect(), statistics)
    }

    fn dot(&self, matrices: [Matrix; 2], row: usize, column: usize) -> f64 {
        let [rows, columns] = matrices.map(|matrix| self.get(Role::Matrix(matrix)));
        (0..self.op.features(matrices[0]))
            .map(|feature| rows.feature(row, feature) * columns.feature(column, feature))
            .sum()
    }

    fn output_row(&self, output: &AttentionOutput, scores: &[Score]) -> Vec<f64> {
        let (summed, mut weights) = (self.get(self.op.summed_role(output.summed())), Function::new(&self.op.weights));
        let mut totals = vec![0.0; self.op.features(output.summed())];
        for score in scores {
            let factor = match output.gradient_of {
                Some(Matrix::Query | Matrix::Key) => score.cotangent,
                _ => apply(&mut weights, score.probability, &score.arguments),
            };
            for (feature, total) in totals.iter_mut().enumerate() {
                *total += output.scale.0 * factor * summed.feature(score.column, feature);
            }
        }
        totals
    }
}

fn f32_bits(value: f64) -> Bits {
    Number::Float(value).encode(ElementType::F32)
}

fn apply(region: &mut Function, first: f64, others: &[Bits]) -> f64 {
    region.call(|index| index.checked_sub(1).map_or(f32_bits(first), |index| others[index]));
    Number::decode(ElementType::F32, region.result(0)).real()
}
