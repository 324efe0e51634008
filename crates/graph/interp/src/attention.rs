//! Evaluates attention and its gradients by the formulas of [`Attention`], one row of scores at a time and in f64.

use ferrox_ir::{Attention, AttentionInput, AttentionOutput, AttentionPart, ElementType, Literal, Matrix, Op, Role};
use ferrox_ir::{TensorType, TermSource};
use itertools::{Itertools, iproduct, izip};

use crate::array::{for_each_index, offset};
use crate::number::{Bits, Number};
use crate::regions::Function;

pub(crate) fn attention(op: &Attention, operands: &[Literal], types: &[TensorType]) -> Vec<Literal> {
    let mut results = types.iter().map(|ty| vec![0.0; ty.count()]).collect_vec();
    for_each_index(&op.batch, |batch| {
        let head = Head::new(op, operands, batch);
        for (segment, row) in iproduct!(0..op.segments(), 0..op.rows_and_columns()[0]) {
            let (scores, statistics) = head.scores(segment, row);
            for (output, ty, values) in izip!(&op.outputs, types, &mut results) {
                head.add_row(output, [segment, row], &scores, |index, addend| {
                    values[offset(&ty.dims, |axis| index[axis])] += output.scale.0 * addend;
                });
            }
            for (values, statistic) in results[op.outputs.len()..].iter_mut().zip(statistics) {
                values[(segment * op.heads() + head.number) * op.queries + row] = statistic;
            }
        }
    });
    types.iter().zip(results).map(|(ty, values)| Literal::from_f64(ty.clone(), values)).collect()
}

/// The operands at one index of the batch.
struct Head<'a> {
    op: &'a Attention,
    batch: &'a [usize],
    number: usize,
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
    /// `dl`, if the op needs it.
    gradient: f64,
}

impl Array<'_> {
    fn offset(&self, index: &[usize]) -> usize {
        self.first + izip!(index, self.strides).map(|(i, stride)| i * stride).sum::<usize>()
    }

    fn at(&self, index: &[usize]) -> f64 {
        Number::at(self.operand, self.offset(index)).real()
    }

    fn bits(&self, index: &[usize]) -> Bits {
        self.operand.bits_at(self.offset(index))
    }
}

impl<'a> Head<'a> {
    fn new(op: &'a Attention, operands: &'a [Literal], batch: &'a [usize]) -> Self {
        let array = |(input, operand): (&'a AttentionInput, _)| {
            let whole = Array { role: input.role, operand, first: input.offset, strides: &input.strides };
            Array { first: whole.offset(batch), strides: &input.strides[batch.len()..], ..whole }
        };
        let number = offset(&op.batch, |axis| batch[axis]);
        Self { op, batch, number, arrays: op.inputs.iter().zip(operands).map(array).collect() }
    }

    fn find(&self, role: Role) -> Option<&Array<'a>> {
        self.arrays.iter().find(|array| array.role == role)
    }

    fn get(&self, role: Role) -> &Array<'a> {
        self.find(role).expect("the op has the inputs that it needs")
    }

    /// An element of a matrix, in whichever form it is given.
    fn feature(&self, role: Role, position: usize, feature: usize) -> f64 {
        let (array, Role::Matrix(matrix)) = (self.get(role), role) else {
            return self.get(role).at(&[feature, position / 8 * 8 + position % 2 * 4 + position % 8 / 2]);
        };
        let paged = self.arrays.iter().find_map(|pages| match pages.role {
            Role::Pages(own, rows) if own == matrix => Some((pages.at(&[position / rows]) as usize, position % rows)),
            _ => None,
        });
        let (distance, row) = paged.unwrap_or((0, position));
        let moved = distance * Attention::PAGE_UNIT / self.op.element.bytes();
        Number::at(array.operand, moved + array.offset(&[row, feature])).real()
    }

    fn is_live(&self, row: usize, column: usize) -> bool {
        let [row, column] = [row / self.op.tiling.tile[0], column / self.op.tiling.tile[1]];
        let skips = self.find(Role::SkipsTiles).is_none_or(|flag| flag.at(&[]) != 0.0);
        self.find(Role::Tiles).filter(|_| skips).is_none_or(|tiles| tiles.at(&[row, column + 1]) >= 2.0 * column as f64)
    }

    fn terms(&self, row: usize, column: usize) -> impl Iterator<Item = Bits> {
        self.op.typed_terms().map(move |(term, _, input)| match (term.source, input.map(|at| &self.arrays[at])) {
            (TermSource::Bits, Some(words)) => words.bits(&[row, column / 32]) >> (column % 32) & 1,
            (TermSource::Interleaved, Some(array)) => array.bits(&[row, Attention::interleaved(column)]),
            (TermSource::Diagonals, Some(array)) => array.bits(&[column + self.op.rows_and_columns()[0] - 1 - row]),
            (_, Some(array)) => array.bits(&[row, column]),
            (TermSource::Row, _) => row as Bits,
            (TermSource::Column, _) => column as Bits,
            // No tile is taken to be unmasked, so that a comparison with a kernel checks that claim.
            _ => 0,
        })
    }

    /// The scores of a segment's live columns, and for the forward op the row's two statistics.
    fn scores(&self, segment: usize, row: usize) -> (Vec<Score>, [f64; 2]) {
        let (op, factors, width) = (self.op, self.op.factors(), self.op.tiling.segment * self.op.tiling.tile[1]);
        let [mut logits, mut weights] = [&op.logits, &op.weights].map(|region| Function::new(region));
        let columns = segment * width..op.rows_and_columns()[1].min((segment + 1) * width);
        let logit = |column| {
            let score = self.dot(factors[0], row, column);
            let arguments = [f32_bits(score)].into_iter().chain(self.terms(row, column)).collect_vec();
            (column, apply(&mut logits, score, &arguments), arguments)
        };
        let logits = columns.filter(|&column| self.is_live(row, column)).map(logit).collect_vec();

        let exponential = |logit: f64, row_max: f64| (op.scale.0 * (logit - row_max)).exp();
        let row_max = logits.iter().map(|&(_, logit, _)| logit).fold(f32::MIN.into(), f64::max);
        let statistics = [row_max, logits.iter().map(|&(_, logit, _)| exponential(logit, row_max)).sum::<f64>().log2()];
        let is_empty = op.is_forward() && statistics[1] == f64::NEG_INFINITY;
        let is_zero = is_empty && (op.segments() > 1 || op.weights.any_node(&|_, node| node.op == Op::Select));
        let score = |(column, logit, arguments): (_, _, Vec<Bits>)| {
            let of_query = |role| self.get(role).at(&[if op.rows_are_keys { column } else { row }]);
            let [row_max, log_sum] =
                if op.is_forward() { statistics } else { [Role::RowMax, Role::LogSum].map(of_query) };
            let probability = if is_zero { 0.0 } else { exponential(logit, row_max) / log_sum.exp2() };
            let gradient = factors.get(1).map_or(0.0, |&pair| {
                let weighted = apply(&mut weights, self.dot(pair, row, column), &arguments);
                probability * (weighted - of_query(Role::Correction))
            });
            Score { column, arguments, probability, gradient }
        };
        (logits.into_iter().map(score).collect(), statistics)
    }

    fn dot(&self, matrices: [Matrix; 2], row: usize, column: usize) -> f64 {
        let [rows, columns] = matrices.map(Role::Matrix);
        let product = |feature| self.feature(rows, row, feature) * self.feature(columns, column, feature);
        (0..self.op.features(matrices[0])).map(product).sum()
    }

    /// Gives `add` what a row of scores adds to each element of `output`, with that element's index.
    fn add_row(
        &self,
        output: &AttentionOutput,
        [segment, row]: [usize; 2],
        scores: &[Score],
        mut add: impl FnMut(&[usize], f64),
    ) {
        let (op, [height, width]) = (self.op, Attention::PIECE);
        let mut region = Function::new(match &output.part {
            AttentionPart::RowSums(factor) | AttentionPart::RunSums(factor) => factor,
            part if part.reads_logit_gradients() => &op.gradient,
            _ => &op.weights,
        });
        for &Score { column, ref arguments, probability, gradient } in scores {
            let number = if output.part.reads_logit_gradients() { gradient } else { probability };
            let factor = apply(&mut region, number, arguments);
            let Some((matrix, role)) = output.part.summed().zip(op.summed_role(output)) else {
                match output.part {
                    AttentionPart::RunSums(_) => add(&[self.number / op.tiling.run, row, column], factor),
                    _ => add(&[&[segment], self.batch, &[row]].concat(), factor),
                }
                continue;
            };
            let [segment, own, summed] = if op.is_across(output) { [0, column, row] } else { [segment, row, column] };
            for feature in 0..op.features(matrix) {
                let index = match op.is_summed_by_turns(output) {
                    true => vec![self.number, own / height, feature / width, own % height, feature % width],
                    false => output.index(segment, self.batch, own).chain([feature]).collect(),
                };
                add(&index, factor * self.feature(role, summed, feature));
            }
        }
    }
}

fn f32_bits(value: f64) -> Bits {
    Number::Float(value).encode(ElementType::F32)
}

fn apply(region: &mut Function, first: f64, others: &[Bits]) -> f64 {
    region.call(|index| index.checked_sub(1).map_or(f32_bits(first), |index| others[index]));
    Number::decode(ElementType::F32, region.result(0)).real()
}
