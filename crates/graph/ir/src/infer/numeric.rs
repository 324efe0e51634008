//! Infers the result types of matmuls, convolutions, Fourier transforms and factorisations.

use smallvec::smallvec;

use super::movement::window_positions;
use super::{Rule, Types, check_axes, check_one_per_axis, exactly};
use crate::{Convolution, Dims, Dot, ElementKind, ElementType, FftKind, Op, RaggedDot, TensorType, other_axes};

pub(super) fn results(op: &Op, operands: &[&TensorType]) -> Rule<Types> {
    Ok(match op {
        Op::TopK(k) => {
            let [operand] = exactly(operands)?;
            let mut values = operand.clone();
            ensure!(values.dims.pop().is_some_and(|size| size >= *k), "the last axis has fewer than {k} elements");
            ensure!(!operand.element.is_complex(), "complex numbers have no order");
            values.dims.push(*k);
            smallvec![values.clone(), values.with_element(ElementType::I32)]
        }
        Op::Dot(spec) => smallvec![dot(spec, exactly(operands)?)?],
        Op::RaggedDot(spec) => smallvec![ragged_dot(spec, exactly(operands)?)?],
        Op::Convolution(spec) => smallvec![convolution(spec, exactly(operands)?)?],
        Op::Fft { kind, lengths } => smallvec![fft(*kind, lengths, exactly::<1>(operands)?[0])?],
        Op::Dft(radices) => {
            let [real, imaginary, twiddles @ ..] = operands else { return Err("it takes two parts".into()) };
            let length: usize = radices.iter().product();
            ensure!(
                real == imaginary && real.rank() == 3 && real.dims[1] == length,
                "the radices do not fit the parts"
            );
            let table = radices.get(1).map(|_| TensorType::new(real.element, &[length - radices[0], 2]));
            ensure!(twiddles.iter().copied().eq(&table), "the twiddle factors do not fit the radices");
            smallvec![(*real).clone(); 2]
        }
        Op::Cholesky { .. } => {
            let [matrix] = exactly(operands)?;
            square_size(matrix).map(|_| smallvec![matrix.clone()])?
        }
        Op::TriangularSolve(solve) => {
            let [matrix, sides] = exactly(operands)?;
            let (size, batch) = (square_size(matrix)?, matrix.rank() - 2);
            let alike = sides.element == matrix.element && sides.rank() == matrix.rank();
            ensure!(alike && sides.dims[..batch] == matrix.dims[..batch], "the operands differ in type or batch");
            ensure!(sides.dims[batch + usize::from(!solve.left_side)] == size, "the sizes do not match");
            smallvec![sides.clone()]
        }
        Op::RngBits { ty, .. } => {
            let [state] = exactly(operands)?;
            let known = state.element == ElementType::U64 && matches!(state.dims[..], [2] | [3]);
            ensure!(known, "the state must be u64[2] or u64[3]");
            ensure!(ty.element.is_integer() || ty.element.is_float(), "it cannot make {}", ty.element);
            smallvec![state.clone(), ty.clone()]
        }
        _ => unreachable!("{} is typed elsewhere", op.name()),
    })
}

fn dot(spec: &Dot, [lhs, rhs]: [&TensorType; 2]) -> Rule<TensorType> {
    let (lhs_axes, rhs_axes) =
        ([&spec.lhs_batch[..], &spec.lhs_contracting], [&spec.rhs_batch[..], &spec.rhs_contracting]);
    check_axes(&lhs_axes, lhs.rank())?;
    check_axes(&rhs_axes, rhs.rank())?;
    ensure!(lhs.sizes_of(&spec.lhs_batch) == rhs.sizes_of(&spec.rhs_batch), "the batch sizes differ");
    ensure!(lhs.sizes_of(&spec.lhs_contracting) == rhs.sizes_of(&spec.rhs_contracting), "the contracted sizes differ");
    let mut dims = lhs.sizes_of(&spec.lhs_batch);
    dims.extend(lhs.sizes_of(&other_axes(lhs.rank(), &lhs_axes)));
    dims.extend(rhs.sizes_of(&other_axes(rhs.rank(), &rhs_axes)));
    Ok(TensorType { element: spec.result, dims })
}

fn ragged_dot(spec: &RaggedDot, [lhs, rhs, offsets]: [&TensorType; 3]) -> Rule<TensorType> {
    let (&[1, m, k], &[matrices, rhs_k, n]) = (&lhs.dims[..], &rhs.dims[..]) else {
        return Err("it takes a batch of one matrix, and a batch of matrices".into());
    };
    ensure!(k == rhs_k, "the contracted sizes differ");
    let is_vector = offsets.element == ElementType::I32 && offsets.rank() == 1 && offsets.dims[0] > 0;
    ensure!(is_vector, "the offsets must be a vector of s32, with one more than there are groups");
    ensure!(lhs.dims[spec.ragged.lhs_axis()] <= i32::MAX as usize, "its offsets do not fit s32");
    let [expected, results] = spec.ragged.matrices(offsets.dims[0] - 1);
    ensure!(matrices == expected, "the right operand must have {expected} matrices");
    Ok(TensorType::new(spec.result, &[results, m, n]))
}

fn convolution(spec: &Convolution, [input, kernel]: [&TensorType; 2]) -> Rule<TensorType> {
    ensure!(input.rank() >= 2 && kernel.rank() == input.rank(), "the operands need one rank, of at least 2");
    for layout in [&spec.input_layout, &spec.kernel_layout, &spec.output_layout] {
        check_one_per_axis(layout.len(), input)?;
        check_axes(&[layout], input.rank())?;
    }
    let (input, kernel) = (input.sizes_of(&spec.input_layout), kernel.sizes_of(&spec.kernel_layout));
    let (features, batches) = (spec.feature_groups, spec.batch_groups);
    ensure!(features.min(batches) == 1, "one group count must be 1, and neither 0");
    let divides = input[0] % batches == 0 && kernel[0] % batches == 0 && kernel[0] % features == 0;
    ensure!(
        divides && kernel[1].checked_mul(features) == Some(input[1]),
        "the features or batch do not fit the groups"
    );
    ensure!(spec.window.iter().map(|axis| &axis.size).eq(&kernel[2..]), "the window is not the kernel's size");
    let sizes = [input[0] / batches, kernel[0]].into_iter().chain(window_positions(&spec.window, &input[2..])?);
    let mut dims = input.clone();
    for (&axis, size) in spec.output_layout.iter().zip(sizes) {
        dims[axis] = size;
    }
    Ok(TensorType { element: spec.result, dims })
}

fn fft(kind: FftKind, lengths: &Dims, operand: &TensorType) -> Rule<TensorType> {
    ensure!((1..=operand.rank()).contains(&lengths.len()), "{} axes cannot be transformed", lengths.len());
    let real = operand.element.real();
    let complex = ElementType::with_kind_and_bits(ElementKind::Complex, 2 * real.bits()).filter(|_| real.is_float());
    let complex = complex.ok_or("it takes f32, f64 or complex numbers")?;
    let full: Dims = operand.dims[..operand.rank() - lengths.len()].iter().chain(lengths).copied().collect();
    let mut half = full.clone();
    half[full.len() - 1] = full[full.len() - 1].checked_sub(1).map_or(0, |last| last.div_ceil(2) + 1);
    let (from, to) = match kind {
        FftKind::Forward | FftKind::Inverse => (TensorType::new(complex, &full), TensorType::new(complex, &full)),
        FftKind::RealForward => (TensorType::new(real, &full), TensorType::new(complex, &half)),
        FftKind::RealInverse => (TensorType::new(complex, &half), TensorType::new(real, &full)),
    };
    ensure!(*operand == from, "these lengths need {from}");
    Ok(to)
}

fn square_size(matrix: &TensorType) -> Rule<usize> {
    ensure!(matrix.element.real().is_float(), "it takes floats or complex numbers");
    match matrix.dims[..] {
        [.., rows, columns] if rows == columns => Ok(rows),
        _ => Err("the matrices must be square".into()),
    }
}
