//! Evaluates library calls and collectives.
//!
//! The interpreter is the first of a program's devices, and takes every other device to hold the same arrays. That is
//! enough to compare a program with what a pass has made of it.

use ferrox_ir::{BinaryOp, Callee, Collective, Correlation, ElementType, Exchange, Fft, FftKind};
use ferrox_ir::{ComputedArray, Literal, Op, Solver, TensorType, Transfer};
use itertools::{Itertools, iproduct};

use crate::{EvalError, elementwise, fft, matmul};

pub(crate) fn call(callee: &Callee, operands: &[Literal], results: &[TensorType]) -> Result<Vec<Literal>, EvalError> {
    Ok(match callee {
        Callee::Gemm(gemm) => vec![matmul::gemm(gemm, operands, &results[0])],
        Callee::Solver(solver) => solve(solver, operands, results),
        Callee::Fft(fft) => vec![transform(fft, &operands[0], &results[0])],
        Callee::Convolution(correlation) => {
            let sums = correlate(correlation, &numbers(&operands[0]), &numbers(&operands[1]));
            vec![Literal::from_f64(results[0].clone(), sums)]
        }
        Callee::Collective(collective) => {
            operands.iter().zip(results).map(|(operand, ty)| exchange(collective, operand, ty)).collect()
        }
        Callee::Transfer(transfer) => vec![copy(transfer, operands, &results[0])],
        Callee::DeviceIndex => vec![Literal::integer(ElementType::U32, 0)],
        Callee::Foreign(_) => return Err(EvalError::External(callee.name())),
    })
}

fn copy(transfer: &Transfer, operands: &[Literal], ty: &TensorType) -> Literal {
    let mut bytes = if let Transfer::Write(_) = transfer { operands[0].bytes().to_vec() } else { vec![0; ty.bytes()] };
    let [from, to] = transfer.ranges(operands.get(transfer.source() + 1).map(|index| index.integer_at(0)));
    if let Some(source) = operands.get(transfer.source()) {
        bytes[to].copy_from_slice(&source.bytes()[from]);
    }
    Literal::new(ty.clone(), bytes)
}

fn numbers(array: &Literal) -> Vec<f64> {
    (0..array.ty().count()).map(|index| array.f64_at(index)).collect()
}

fn solve(solver: &Solver, operands: &[Literal], types: &[TensorType]) -> Vec<Literal> {
    let (operands, mut results) = (operands.iter().map(numbers).collect_vec(), vec![Vec::new(); types.len()]);
    for problem in 0..solver.batch {
        let own = |all: &Vec<f64>| all[problem * (all.len() / solver.batch)..][..all.len() / solver.batch].to_vec();
        let arrays = ferrox_host_solver::solve(solver, operands.iter().map(own).collect());
        results.iter_mut().zip(arrays).for_each(|(all, own)| all.extend(own));
    }
    types.iter().zip(results).map(|(ty, numbers)| Literal::from_f64(ty.clone(), numbers)).collect()
}

/// The library takes complex numbers as pairs, and does not divide an inverse by the number of points.
fn transform(Fft { kind, lengths, .. }: &Fft, operand: &Literal, result: &TensorType) -> Literal {
    let unpaired = |ty: &TensorType| match ty.element.complex().filter(|_| ty.rank() > 1 + lengths.len()) {
        Some(complex) => TensorType::new(complex, &ty.dims[..ty.rank() - 1]),
        None => ty.clone(),
    };
    let transformed = fft::fft(*kind, lengths, &operand.reinterpreted(unpaired(operand.ty())), &unpaired(result));
    let points = if matches!(kind, FftKind::Inverse | FftKind::RealInverse) { lengths.iter().product() } else { 1 };
    let numbers = numbers(&transformed.reinterpreted(result.clone()));
    Literal::from_f64(result.clone(), numbers.into_iter().map(|number| number * points as f64))
}

fn exchange(collective: &Collective, operand: &Literal, result: &TensorType) -> Literal {
    let (size, rank) = (collective.group_size(), collective.groups.iter().flatten().position(|&device| device == 0));
    let rank = rank.expect("every device is in a group") % size;
    let piece = match collective.exchange.has_all_pieces() {
        [true, _] => operand.bytes().chunks(operand.bytes().len() / size).nth(rank).expect("each rank has a piece"),
        [false, _] => operand.bytes(),
    };
    let filled = |bytes: &[u8]| Literal::new(result.clone(), bytes.repeat(result.bytes() / bytes.len()));
    let combined = |op: BinaryOp, total: Literal| elementwise::map(&Op::Binary(op), &[total, filled(piece)], result);
    match &collective.exchange {
        Exchange::AllReduce(op) | Exchange::ReduceScatter(op) => {
            (1..size).fold(filled(piece), |total, _| combined(*op, total))
        }
        Exchange::Fetch(sources) if sources[rank].is_none() => filled(&[0]),
        Exchange::Fetch(_) | Exchange::AllGather | Exchange::AllToAll => filled(piece),
    }
}

/// The elements of the result of a library convolution, from those of its two operands.
pub fn correlate(correlation: &Correlation, first: &[f64], second: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; correlation.dims()[correlation.computed as usize].iter().product()];
    match correlation.computed {
        ComputedArray::Input => for_each_term(correlation, |i, k, o| sums[i] += first[k] * second[o]),
        ComputedArray::Kernel => for_each_term(correlation, |i, k, o| sums[k] += first[i] * second[o]),
        ComputedArray::Output => for_each_term(correlation, |i, k, o| sums[o] += first[i] * second[k]),
    }
    sums
}

/// Calls `visit` with the offsets of an input, a kernel and an output element, for each term of the convolution.
fn for_each_term(correlation: &Correlation, mut visit: impl FnMut(usize, usize, usize)) {
    let &Correlation { batch, groups, inputs, outputs, .. } = correlation;
    let mut places: Vec<_> = (0..batch).map(|image| [image, 0, image]).collect();
    for (axis, &size) in correlation.window.iter().zip(&correlation.sizes) {
        let (positions, outer) = (axis.positions(size), std::mem::take(&mut places));
        for (position, tap) in iproduct!(0..positions, 0..axis.size) {
            let source = (position * axis.stride + tap * axis.dilation).checked_sub(axis.padding.low as usize);
            let Some(source) = source.filter(|&source| source < size) else { continue };
            places.extend(
                outer.iter().map(|[i, k, o]| [i * size + source, k * axis.size + tap, o * positions + position]),
            );
        }
    }
    let taps: usize = correlation.window.iter().map(|axis| axis.size).product();
    for [source, tap, position] in places {
        for output in 0..groups * outputs {
            let (input, kernel) = ((source * groups + output / outputs) * inputs, (output * taps + tap) * inputs);
            (0..inputs)
                .for_each(|feature| visit(input + feature, kernel + feature, position * groups * outputs + output));
        }
    }
}
