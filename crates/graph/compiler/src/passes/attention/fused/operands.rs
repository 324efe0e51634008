//! An attention op's operands: arrays where they lie if the kernels can read them there, and otherwise copies.

use ferrox_device_model::Target;
use ferrox_ir::{Attention, AttentionInput, BinaryOp, Builder, ElementType, Graph, Literal, Matrix, Role, TermSource};
use ferrox_ir::{Value, row_major_strides};

use super::super::axes::{Array, Axis, Order, sizes};
use super::Problem;
use super::diagonals::{diagonals, is_constant_along_diagonals};
use super::pages::Paged;
use super::terms::{FEWEST_UNSTORED, counted_axes};

/// A term is interleaved if the kernel reads each element this many times, and has enough scores to repay a launch.
const INTERLEAVED_READS: usize = 4;
const FEWEST_INTERLEAVED_SCORES: usize = 1 << 22;

pub type Operand = (Value, AttentionInput);

/// How the kernels can read a matrix with no copy.
pub enum Placement {
    Strided(Operand),
    Paged(Box<Paged>),
}

impl Placement {
    /// `array` is the problem's `matrix`. `None` unless its rows are dense and aligned.
    pub fn find(graph: &Graph, problem: &Problem, matrix: Matrix, array: &Array, has_one_page: bool) -> Option<Self> {
        let bytes = graph.ty(array.value).element.bytes();
        let is_aligned = |input: &AttentionInput| {
            let [others @ .., 1] = &input.strides[..] else { return false };
            others.iter().chain([&input.offset]).all(|distance| (distance * bytes).is_multiple_of(Attention::PAGE_UNIT))
        };
        if let Some(paged) =
            Paged::find(graph, problem, matrix, array, has_one_page).filter(|own| is_aligned(own.matrix()))
        {
            return Some(Self::Paged(Box::new(paged)));
        }
        let axes = [problem.length_of(matrix), array.features()?];
        Some(located(graph, problem, Role::Matrix(matrix), array, &axes))
            .filter(|(_, input)| is_aligned(input))
            .map(Self::Strided)
    }
}

pub struct Operands<'a> {
    pub problem: &'a Problem,
    pub op: &'a Attention,
    pub target: &'a Target,
}

impl Operands<'_> {
    /// The op's rows and columns.
    pub fn lengths(&self) -> [Axis; 2] {
        let Problem { query, key, .. } = *self.problem;
        if self.op.rows_are_keys { [key, query] } else { [query, key] }
    }

    pub fn matrix(&self, b: &mut Builder, matrix: Matrix) -> Vec<Operand> {
        let (problem, array) = (self.problem, self.problem.rounded(b, matrix, self.target));
        let axes = [problem.length_of(matrix), problem.features(matrix)];
        let mut operands = match Placement::find(b, problem, matrix, &array, axes[0] != self.lengths()[1]) {
            Some(Placement::Strided(operand)) => vec![operand],
            Some(Placement::Paged(paged)) => paged.operands(b),
            None => {
                let order: Order = problem.batch_of(&array).into_iter().chain(axes).collect();
                vec![self.dense(Role::Matrix(matrix), &Array { value: array.spread(b, &order), order }, &axes)]
            }
        };
        if axes[0].size == 1 {
            // The TMA wants a stride even for a single row.
            operands[0].1.strides[problem.batch.len()] = axes[1].size;
        }
        operands
    }

    pub fn transposed(&self, b: &mut Builder, matrix: Matrix) -> Operand {
        let (array, features) = (self.problem.rounded(b, matrix, self.target), self.problem.features(matrix));
        let (rows, padded) = self.padded(b, &array, &[features], 1);
        let eights = b.reshape(rows.value, &[b.ty(rows.value).count() / 8, 4, 2]);
        let value = b.transpose(eights, &[0, 2, 1]);
        self.dense(Role::Transposed(matrix), &Array { value, ..rows }, &[features, padded])
    }

    pub fn statistic(&self, b: &mut Builder, role: Role, array: &Array) -> Operand {
        located(b, self.problem, role, array, &[self.problem.query])
    }

    /// How the kernel reads a term. It can be asked before the op has a tiling, and then never interleaves.
    pub fn source(&self, graph: &Graph, term: &Array, is_of_mask: bool) -> TermSource {
        let ([rows, columns], ty) = (self.lengths(), graph.ty(term.value));
        let is_reread = self.problem.scores() >= FEWEST_INTERLEAVED_SCORES.max(INTERLEAVED_READS * ty.count());
        let interleaves = is_reread && !is_of_mask && self.op.tiling.tile[1] >= Attention::INTERLEAVED;
        match counted_axes(graph, term).as_deref() {
            Some(&[axis]) if axis == rows => TermSource::Row,
            Some(&[axis]) if axis == columns => TermSource::Column,
            _ if !term.has(columns) => TermSource::Elements,
            _ if has_only_diagonals(graph, self.problem, term) => TermSource::Diagonals,
            _ if ty.element == ElementType::Bool => TermSource::Bits,
            _ if interleaves => TermSource::Interleaved,
            _ => TermSource::Elements,
        }
    }

    pub fn term(&self, b: &mut Builder, term: &Array, source: TermSource) -> Option<Operand> {
        let [rows, columns] = self.lengths();
        match source {
            TermSource::Elements => return Some(located(b, self.problem, Role::Term, term, &self.lengths())),
            TermSource::Row | TermSource::Column | TermSource::IsUnmasked => return None,
            TermSource::Diagonals => {
                let order: Order = self.problem.batch_of(term).into_iter().chain([rows, columns]).collect();
                let whole = Array { value: term.spread(b, &order), order };
                let lines = diagonals(b, &whole);
                return Some(self.dense(Role::Term, &lines, &lines.order[lines.order.len() - 1..]));
            }
            TermSource::Bits | TermSource::Interleaved => {}
        }
        let (Array { value, mut order }, mut columns) =
            self.padded(b, term, &[rows][..usize::from(term.has(rows))], 32);
        let groups = b.ty(value).count() / 32;
        let value = if source == TermSource::Bits {
            let (booleans, places) = (b.reshape(value, &[groups, 32]), b.iota(ElementType::U32, &[groups, 32], 1));
            let ones = b.convert(booleans, ElementType::U32);
            let bits = b.binary(BinaryOp::ShiftLeft, ones, places);
            columns.size /= 32;
            *order.last_mut().expect("it has columns") = columns;
            b.reduce(BinaryOp::Or, bits, &[1])
        } else {
            let pairs = b.reshape(value, &[groups, 4, 4, 2]);
            b.transpose(pairs, &[0, 2, 1, 3])
        };
        Some(self.dense(Role::Term, &Array { value, order }, &[rows, columns]))
    }

    /// `array` as it is stored, with the strides of `axes`.
    pub fn dense(&self, role: Role, array: &Array, axes: &[Axis]) -> Operand {
        let own = row_major_strides(&sizes(&array.order));
        (array.value, AttentionInput { role, offset: 0, strides: array.strides(&own, &self.problem.batch_and(axes)) })
    }

    /// `array` with its axes of the batch, then `middle`, and last the columns. Those are padded with zeros to whole
    /// tiles and to a multiple of `step`, and their new axis is given too.
    fn padded(&self, b: &mut Builder, array: &Array, middle: &[Axis], step: usize) -> (Array, Axis) {
        let (mut order, [_, columns]) = (self.problem.batch_of(array), self.lengths());
        order.extend(middle.iter().copied().chain([columns]));
        let (value, zero) = (array.spread(b, &order), b.constant(Literal::integer(b.element(array.value), 0)));
        let (size, axis) = (columns.size.next_multiple_of(self.op.tiling.tile[1].max(step)), order.len() - 1);
        order[axis].size = size;
        let padded = order[axis];
        (Array { value: b.pad_axis(value, zero, axis, 0, size - columns.size), order }, padded)
    }
}

/// Whether only the diagonals of a term are stored.
pub fn has_only_diagonals(graph: &Graph, problem: &Problem, term: &Array) -> bool {
    problem.query.size * problem.key.size >= FEWEST_UNSTORED
        && graph.ty(term.value).element != ElementType::Bool
        && is_constant_along_diagonals(graph, term, [problem.query, problem.key])
}

fn located(graph: &Graph, problem: &Problem, role: Role, array: &Array, axes: &[Axis]) -> Operand {
    let (value, offset, strides) = array.located(graph, &problem.batch_and(axes));
    (value, AttentionInput { role, offset, strides })
}
