//! Evaluates matmuls in all their forms: dot, gemm and convolution.

use ferrox_ir::{
    Convolution, Dot, ElementKind, ElementType, Gemm, Literal, Ragged, TensorType, other_axes, row_major_strides,
};
use itertools::{Itertools, iproduct};

use crate::array::{for_each_index, offsets_along, tabulate, under_window};
use crate::number::{Bits, Number};

/// Two arrays, decoded for arithmetic of the result's kind.
struct Factors {
    result: ElementType,
    lhs: Vec<Number>,
    rhs: Vec<Number>,
}

impl Factors {
    fn new(operands: &[Literal], result: &TensorType) -> Self {
        let result = result.element;
        let decode = |array: &Literal| {
            let numbers = (0..array.ty().count()).map(|offset| Number::at(array, offset));
            numbers
                .map(|n| if result.real().is_float() { n } else { Number::decode(result, n.encode(result)) })
                .collect()
        };
        Self { result, lhs: decode(&operands[0]), rhs: decode(&operands[1]) }
    }

    /// The sum of the products of the elements at each pair of offsets.
    fn sum(&self, pairs: impl Iterator<Item = (usize, usize)>) -> Bits {
        let pairs = pairs.map(|(lhs, rhs)| (self.lhs[lhs], self.rhs[rhs]));
        let sum = match self.result.kind() {
            ElementKind::Float => Number::Float(pairs.fold(0.0, |sum, (x, y)| sum + x.real() * y.real())),
            ElementKind::Complex => Number::Complex(pairs.map(|(x, y)| x.complex() * y.complex()).sum()),
            _ => Number::Integer(pairs.fold(0, |sum: i128, pair| match pair {
                (Number::Integer(x), Number::Integer(y)) => sum.wrapping_add(x.wrapping_mul(y)),
                _ => unreachable!("the factors were converted to the result's type"),
            })),
        };
        sum.encode(self.result)
    }
}

pub(crate) fn dot(spec: &Dot, operands: &[Literal], result: &TensorType) -> Literal {
    let offsets = |ty: &TensorType, batch: &[usize], contracting: &[usize]| {
        [batch, &other_axes(ty.rank(), &[batch, contracting]), contracting].map(|axes| offsets_along(ty, axes))
    };
    let [lhs_batch, rows, lhs_terms] = offsets(operands[0].ty(), &spec.lhs_batch, &spec.lhs_contracting);
    let [rhs_batch, columns, rhs_terms] = offsets(operands[1].ty(), &spec.rhs_batch, &spec.rhs_contracting);
    let factors = Factors::new(operands, result);
    let elements = iproduct!(lhs_batch.iter().zip(&rhs_batch), &rows, &columns).map(|((lhs, rhs), row, column)| {
        factors.sum(lhs_terms.iter().zip(&rhs_terms).map(|(i, j)| (lhs + row + i, rhs + column + j)))
    });
    Literal::from_bits(result.clone(), elements)
}

pub(crate) fn gemm(gemm: &Gemm, operands: &[Literal], result: &TensorType) -> Literal {
    let transposed = [gemm.transpose_lhs, gemm.transpose_rhs];
    match gemm.ragged {
        Some(ragged) => ragged_dot(ragged, transposed, operands, result),
        None => dot(&Dot::of_matrices(transposed, gemm.precision, result.element), operands, result),
    }
}

/// An operand that is `transposed` has its last two axes swapped.
pub(crate) fn ragged_dot(ragged: Ragged, transposed: [bool; 2], operands: &[Literal], result: &TensorType) -> Literal {
    let offsets = (0..operands[2].ty().count()).map(|at| operands[2].integer_at(at) as usize).collect_vec();
    let [lhs, rhs] = [0, 1].map(|side| {
        let (strides, is_swapped) = (row_major_strides(&operands[side].ty().dims), usize::from(transposed[side]));
        [0, 1 + is_swapped, 2 - is_swapped].map(|axis| strides[axis])
    });
    let k = operands[0].ty().dims[2 - usize::from(transposed[0])];
    let factors = Factors::new(operands, result);
    tabulate(result, |index| {
        let &[group, row, column] = index else { unreachable!("the result is a batch of matrices") };
        let (matrix, terms) = match ragged {
            Ragged::Rows => offsets[1..].iter().position(|&end| row < end).map_or((0, 0..0), |group| (group, 0..k)),
            Ragged::Contraction => (0, offsets[group]..offsets[group + 1]),
        };
        factors.sum(terms.map(|at| (row * lhs[1] + at * lhs[2], matrix * rhs[0] + at * rhs[1] + column * rhs[2])))
    })
}

pub(crate) fn convolution(spec: &Convolution, operands: &[Literal], result: &TensorType) -> Literal {
    let in_layout = |ty: &TensorType, layout: &[usize]| {
        let strides = row_major_strides(&ty.dims);
        (ty.sizes_of(layout), layout.iter().map(|&axis| strides[axis]).collect_vec())
    };
    let (input_sizes, input_strides) = in_layout(operands[0].ty(), &spec.input_layout);
    let (kernel_sizes, kernel_strides) = in_layout(operands[1].ty(), &spec.kernel_layout);
    let factors = Factors::new(operands, result);
    tabulate(result, |index| {
        let coordinate = |axis: usize| index[spec.output_layout[axis]];
        let group = |groups: usize| coordinate(1) / (kernel_sizes[0] / groups);
        let batch = group(spec.batch_groups) * (input_sizes[0] / spec.batch_groups) + coordinate(0);
        let first_feature = group(spec.feature_groups) * kernel_sizes[1];

        let mut pairs = Vec::new();
        for_each_index(&kernel_sizes[1..], |tap| {
            let first = batch * input_strides[0] + (first_feature + tap[0]) * input_strides[1];
            let input = spec.window.iter().zip(2..).try_fold(first, |offset, (window, axis)| {
                Some(
                    offset
                        + under_window(window, input_sizes[axis], coordinate(axis), tap[axis - 1])?
                            * input_strides[axis],
                )
            });
            let kernel: usize = tap.iter().zip(&kernel_strides[1..]).map(|(i, stride)| i * stride).sum();
            pairs.extend(input.map(|input| (input, coordinate(1) * kernel_strides[0] + kernel)));
        });
        factors.sum(pairs.into_iter())
    })
}
