use std::cmp::Ordering;

use ferrox_interp::evaluate;
use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{FftKind, Literal, Op, Precision, Transposition, TriangularSolve};
use itertools::iproduct;

use crate::harness::*;

fn tolerance(element: ElementType) -> f64 {
    match element.real() {
        F64 => 4e-15,
        F32 => 2e-6,
        _ => 1e-2,
    }
}

/// Matrices with a dominant diagonal, whose unused triangle is NaN.
fn triangles(random: &mut Random, element: ElementType, batch: &[usize], n: usize, lower: bool) -> Literal {
    array(element, &[batch, &[n, n]].concat(), |number| {
        let (at, part) = if element.is_complex() { (number / 2, number % 2) } else { (number, 0) };
        let (row, column, noise) = (at / n % n, at % n, (random.size(0, 200) as f64 / 100.0 - 1.0) / n as f64);
        match row == column {
            true => noise + if part == 0 { 3.0 } else { 0.0 },
            false if (row > column) == lower => noise,
            false => f64::NAN,
        }
    })
}

#[test]
fn cholesky_factors() {
    let mut random = Random::new(0);
    for (n, lower) in iproduct!([0, 1, 3, 9], [false, true]).chain([(32, true), (33, false), (67, true)]) {
        for element in if n < 30 { &[F32, F16, F64, C64][..] } else { &[C128] }.iter().copied() {
            let batch = if n < 40 { &[2, 1][..] } else { &[] };
            check(Op::Cholesky { lower }, &[triangles(&mut random, element, batch, n, lower)], tolerance(element));
        }
    }
}

/// A Hilbert matrix, with just enough on its diagonal to stay definite, and each row and column half the last.
#[test]
fn graded_and_nearly_singular_matrices_have_accurate_factors() {
    for n in [32, 33, 70] {
        let entry = |row: usize, column: usize| {
            let extra = if row == column { 1e-13 } else { 0.0 };
            (1.0 + extra) / (row + column + 1) as f64 * 0.5f64.powi((row + column) as i32)
        };
        let arguments = [array(F64, &[n, n], |at| entry(at / n, at % n))];
        let core = decomposed(&single(Op::Cholesky { lower: true }, &arguments), false);
        let factor = &evaluate(&core, &arguments).unwrap()[0];
        for (row, column) in iproduct!(0..n, 0..n) {
            let product: f64 = (0..n).map(|at| factor.f64_at(row * n + at) * factor.f64_at(column * n + at)).sum();
            let error = product / entry(row, column) - 1.0;
            assert!(error.abs() <= tolerance(F64), "entry ({row}, {column}) of {n} is off by {error:e}");
        }
    }
}

#[test]
fn only_the_indefinite_matrix_gives_nans() {
    let matrices = [array(F32, &[2, 2, 2], |at| [4.0, 0.0, 2.0, 10.0, 1.0, 0.0, 2.0, 1.0][at])];
    let factors = &evaluate(&check(Op::Cholesky { lower: true }, &matrices, 0.0), &matrices).unwrap()[0];
    assert_eq!(format!("{factors:?}"), "[2.0, 0.0, 1.0, 3.0, NaN, 0.0, NaN, NaN]");
}

#[test]
fn triangular_solves() {
    let (mut random, both) = (Random::new(0), [false, true]);
    for (n, left_side, lower, &transposition) in iproduct!([1, 4, 11, 35], both, both, Transposition::ALL) {
        let (element, unit_diagonal) = (random.pick(&[F32, Bf16, F64, C64, C128]), random.coin());
        let sides = if left_side { [2, n, 3] } else { [2, 3, n] };
        let arguments = [triangles(&mut random, element, &[2], n, lower), random.floats(element, &sides)];
        let solve = TriangularSolve { left_side, lower, unit_diagonal, transposition };
        check(Op::TriangularSolve(solve), &arguments, tolerance(element));
    }
}

/// The inverses of these blocks have huge entries. A matmul with one would leave a residual of that size.
#[test]
fn ill_conditioned_blocks_leave_small_residuals() {
    for n in [32, 33, 70] {
        let mut random = Random::new(0);
        let matrix = array(F64, &[n, n], |at| match (at / n).cmp(&(at % n)) {
            Ordering::Less => 0.0,
            Ordering::Equal => 1.0,
            Ordering::Greater => random.size(1, 100) as f64 / -97.0,
        });
        let terms =
            |row: usize, x: &Literal| Vec::from_iter((0..n).map(|at| matrix.f64_at(row * n + at) * x.f64_at(at)));
        let exact = random.floats(F64, &[n, 1]);
        let arguments = [matrix.clone(), array(F64, &[n, 1], |row| terms(row, &exact).iter().sum())];
        let solve =
            TriangularSolve { left_side: true, lower: true, unit_diagonal: false, transposition: Transposition::None };
        let core = decomposed(&single(Op::TriangularSolve(solve), &arguments), false);
        let solution = &evaluate(&core, &arguments).unwrap()[0];
        for row in 0..n {
            let terms = terms(row, solution);
            let residual = arguments[1].f64_at(row) - terms.iter().sum::<f64>();
            let size: f64 = terms.iter().map(|term| term.abs()).sum();
            assert!(residual.abs() <= tolerance(F64) * size, "row {row} of {n} is off by {residual:e} in {size:e}");
        }
    }
}

#[test]
fn transforms_of_any_length() {
    let mut random = Random::new(0);
    let lengths = [&[0][..], &[1], &[2], &[3], &[7], &[64], &[105], &[38], &[131], &[2 * 137], &[6, 1, 5], &[20, 18]];
    for (lengths, &kind) in iproduct!(lengths, FftKind::ALL) {
        let (complex, mut dims) = (random.pick(&[C64, C128]), [&[2], lengths].concat());
        if kind == FftKind::RealInverse && lengths != [0] {
            dims[lengths.len()] = dims[lengths.len()] / 2 + 1;
        }
        let operand = random.floats(if kind == FftKind::RealForward { complex.real() } else { complex }, &dims);
        check(Op::Fft { kind, lengths: lengths.into() }, &[operand], tolerance(complex));
    }
}

#[test]
fn long_transforms_have_short_tables() {
    let n = 16 * 1080;
    let core =
        check(Op::Fft { kind: FftKind::Forward, lengths: [n][..].into() }, &[Random::new(0).floats(C64, &[n])], 2e-6);
    assert!(core.nodes().all(|(_, node)| node.op.name() != "constant" || core.ty(node.result()).count() < n / 10));
}

#[test]
fn gemms_become_dots() {
    let (mut random, both) = (Random::new(0), [false, true]);
    for (transpose_lhs, transpose_rhs) in iproduct!(both, both) {
        let arguments = [(); 2].map(|()| random.integers(C64, &[2, 3, 3], -9, 9));
        let gemm = ferrox_ir::Gemm::of([arguments[0].ty(); 2], [transpose_lhs, transpose_rhs], Precision::Highest, C64);
        check(Op::Fusion(single(gemm.into(), &arguments).into()), &arguments, 0.0);
    }
}
