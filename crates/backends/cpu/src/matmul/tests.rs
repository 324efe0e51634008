//! Every set of microkernels that this processor can run, against plain loops. The operands are whole numbers.

use ferrox_ir::ElementType::{self, F32, I8, I32, U8};
use ferrox_ir::{ComputedArray, Correlation, Gemm, Literal, PadAxis, Precision, Ragged, TensorType, WindowAxis};
use ferrox_runtime::host::HostSlice;
use half::{bf16, f16};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::bytes;
use super::microkernels::Dispatch;
use super::vector::Element;

fn slice<E>(elements: &mut [E]) -> HostSlice<'static, ()> {
    HostSlice { pointer: elements.as_mut_ptr().cast(), bytes: size_of_val(elements), shadow: &(), offset: 0 }
}

fn integers(rng: &mut SmallRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-7i8..8).into()).collect()
}

fn narrowed<E: Element<Accumulator: From<f32>>>(numbers: &[f32]) -> Vec<E> {
    let mut elements = vec![E::default(); numbers.len()];
    E::narrow(&numbers.iter().map(|&number| number.into()).collect_vec(), &mut elements);
    elements
}

fn check<
    L: Dispatch<Accumulator = E::Accumulator>,
    E: Dispatch<Accumulator: From<f32>>,
    R: Element<Accumulator = E::Accumulator> + PartialEq,
>(
    gemm: &Gemm,
    arrays: &[Vec<f32>; 3],
) {
    let (mut lhs, mut rhs, expected) =
        (narrowed::<L>(&arrays[0]), narrowed::<E>(&arrays[1]), narrowed::<R>(&arrays[2]));
    for (of_lhs, of_rhs) in L::microkernels().zip(E::microkernels()) {
        let mut result = narrowed::<R>(&vec![f32::NAN; expected.len()]);
        let operands = [slice(&mut lhs), slice(&mut rhs)];
        super::multiply_with::<L, E, R>(gemm, &operands, slice(&mut result), of_lhs, of_rhs).unwrap();
        assert!(result == expected, "{gemm} of {} in {} lanes", std::any::type_name::<(L, E, R)>(), of_rhs.lanes);
    }
}

#[test]
fn matmuls_of_any_shape() {
    let mut rng = SmallRng::seed_from_u64(5);
    let small = (0..40).map(|_| [2, 1, 1, 1].map(|batch| if batch > 1 { 2 } else { rng.random_range(1..50) }));
    let large = [
        [1, 16, 70, 400],
        [1, 800, 3, 9],
        [1, 4, 8, 4200],
        [1, 1, 20, 70],
        [1, 5, 1104, 40],
        [1, 13, 1100, 17],
        [2, 7, 16, 5000],
        [1, 55, 80, 390],
    ];
    let shapes = small.chain(large).collect_vec();
    for (shape, layout) in iproduct!(shapes, 0..4) {
        let gemm = gemm(shape, layout, [F32; 2], F32);
        let operands = random_operands(&gemm, &mut rng);
        let arrays = [&operands[0], &operands[1], &exact(&gemm, &operands, &[])]
            .map(|array| (0..array.ty().count()).map(|at| array.f64_at(at) as f32).collect());
        for check in [
            check::<f32, f32, f32>,
            check::<f64, f64, f64>,
            check::<bf16, bf16, bf16>,
            check::<f16, f16, f32>,
            check::<f32, i8, f32>,
            check::<i8, f32, f32>,
        ] {
            check(&gemm, &arrays);
        }
    }
}

fn gemm([batch, m, n, k]: [usize; 4], layout: usize, operands: [ElementType; 2], result: ElementType) -> Gemm {
    let (transpose_lhs, transpose_rhs, precision) = (layout & 1 == 1, layout & 2 == 2, Precision::Default);
    Gemm { batch, m, n, k, transpose_lhs, transpose_rhs, operands, result, precision, ragged: None }
}

/// The result by plain loops, wrapped to 32 bits.
fn exact(gemm: &Gemm, operands: &[Literal], offsets: &[i32]) -> Literal {
    let Gemm { batch, m, n, k, .. } = *gemm;
    let [lhs, rhs] =
        [0, 1].map(|side| (0..operands[side].ty().count()).map(|at| operands[side].f64_at(at)).collect_vec());
    let ty = gemm.matrices()[2].clone();
    let sums = iproduct!(0..ty.dims[0], 0..m, 0..n).map(|(matrix, i, j)| {
        let (left, right, terms) = match gemm.ragged {
            None => (matrix, matrix, 0..k),
            Some(Ragged::Contraction) => (0, 0, offsets[matrix] as usize..offsets[matrix + 1] as usize),
            Some(Ragged::Rows) => {
                (0..batch).find(|g| i < offsets[g + 1] as usize).map_or((0, 0, 0..0), |g| (0, g, 0..k))
            }
        };
        let x = |p| lhs[left * m * k + if gemm.transpose_lhs { p * m + i } else { i * k + p }];
        let y = |p| rhs[right * k * n + if gemm.transpose_rhs { j * k + p } else { p * n + j }];
        f64::from(terms.map(|p| x(p) * y(p)).sum::<f64>() as i64 as i32)
    });
    Literal::from_f64(ty.clone(), sums)
}

/// `multiply` must give the `expected` 32-bit results, whatever was in their place.
fn check_exact(
    gemm: &Gemm,
    operands: &[Literal],
    offsets: &[i32],
    expected: &Literal,
    multiply: impl Fn(&[HostSlice<()>], HostSlice<()>) -> ferrox_runtime::Result<()>,
) {
    let (mut lhs, mut rhs, mut offsets) =
        (operands[0].bytes().to_vec(), operands[1].bytes().to_vec(), offsets.to_vec());
    let mut result = vec![u32::MAX; expected.ty().count()];
    multiply(&[slice(&mut lhs), slice(&mut rhs), slice(&mut offsets)], slice(&mut result)).unwrap();
    assert!(result.iter().flat_map(|word| word.to_le_bytes()).eq(expected.bytes().iter().copied()), "{gemm}");
}

fn check_byte_kernels(gemm: &Gemm, operands: &[Literal]) {
    let expected = exact(gemm, operands, &[]);
    for kernel in bytes::kernels() {
        check_exact(gemm, operands, &[], &expected, |operands, result| bytes::multiply(gemm, operands, result, kernel));
    }
}

fn random_operands(gemm: &Gemm, rng: &mut SmallRng) -> Vec<Literal> {
    let random = |ty: &TensorType| match ty.element.is_float() {
        true => Literal::from_f64(ty.clone(), integers(rng, ty.count()).into_iter().map(f64::from)),
        false => Literal::new(ty.clone(), (0..ty.count()).map(|_| rng.random::<u8>()).collect_vec()),
    };
    gemm.matrices()[..2].iter().map(random).collect()
}

#[test]
fn matmuls_of_bytes_are_exact() {
    let mut rng = SmallRng::seed_from_u64(7);
    let small = (0..12).map(|_| [2, rng.random_range(1..30), rng.random_range(1..80), rng.random_range(1..70)]);
    let large = [[1, 1, 1, 1], [1, 3, 300, 5], [1, 790, 3, 6], [1, 7, 65, 1027], [1, 50, 17, 2049]];
    for (shape, layout, lhs, rhs) in iproduct!(small.chain(large).collect_vec(), 0..4, [I8, U8], [I8, U8]) {
        let gemm = gemm(shape, layout, [lhs, rhs], I32);
        check_byte_kernels(&gemm, &random_operands(&gemm, &mut rng));
    }
}

#[test]
fn sums_of_bytes_wrap_and_never_saturate() {
    for (lhs, rhs, byte) in iproduct!([I8, U8], [I8, U8], [0x7f, 0x80, 0xff]) {
        let gemm = gemm([1, 1, 2, 140_000], 0, [lhs, rhs], I32);
        check_byte_kernels(&gemm, &gemm.matrices().map(|ty| Literal::new(ty.clone(), vec![byte; ty.bytes()])));
    }
}

#[test]
fn ragged_matmuls_in_any_layout() {
    let mut rng = SmallRng::seed_from_u64(8);
    let (offsets, types) = ([0, 0, 1, 4, 4, 17, 190], [([F32; 2], F32), ([U8, I8], I32)]);
    let shapes = [(Ragged::Rows, [6, 200, 130, 150]), (Ragged::Contraction, [6, 130, 120, 200])];
    for ((ragged, shape), layout, (operands, result)) in iproduct!(shapes, 0..4, types) {
        let gemm = Gemm { ragged: Some(ragged), ..gemm(shape, layout, operands, result) };
        let operands = random_operands(&gemm, &mut rng);
        let expected = exact(&gemm, &operands, &offsets);
        check_exact(&gemm, &operands, &offsets, &expected, |operands, result| super::multiply(&gemm, operands, result));
    }
}

#[test]
fn offsets_that_leave_the_arrays_are_refused() {
    let gemm = Gemm { ragged: Some(Ragged::Rows), ..gemm([2, 4, 1, 1], 0, [F32; 2], F32) };
    for mut offsets in [[1, 2, 3], [0, 3, 2], [0, 2, 5], [0, 2, -1]] {
        let (mut lhs, mut rhs, mut result) = ([0f32; 4], [0f32; 2], [0f32; 4]);
        let outcome =
            super::multiply(&gemm, &[slice(&mut lhs), slice(&mut rhs), slice(&mut offsets)], slice(&mut result));
        assert!(outcome.unwrap_err().to_string().contains("its offsets"));
    }
}

#[test]
fn ragged_matmuls_do_not_depend_on_the_number_of_threads() {
    let mut rng = SmallRng::seed_from_u64(9);
    for (ragged, shape) in [(Ragged::Rows, [3, 5000, 70, 60]), (Ragged::Contraction, [3, 70, 60, 5000])] {
        let gemm = Gemm { ragged: Some(ragged), ..gemm(shape, 0, [F32; 2], F32) };
        let arrays = gemm.matrices().map(|ty| (0..ty.count()).map(|_| rng.random::<f32>()).collect_vec());
        let product = || {
            let ([mut lhs, mut rhs, mut result], mut offsets) = (arrays.clone(), [0, 3, 4700, 5000]);
            super::multiply(&gemm, &[slice(&mut lhs), slice(&mut rhs), slice(&mut offsets)], slice(&mut result))
                .unwrap();
            result
        };
        let pools = [1, 2, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
        assert!(pools.iter().map(|pool| pool.install(product)).all_equal());
    }
}

fn correlation(
    batch: usize,
    groups: usize,
    [inputs, outputs]: [usize; 2],
    axes: &[(usize, WindowAxis)],
) -> Correlation {
    let (sizes, window) = axes.iter().copied().unzip();
    let (computed, element, precision) = (ComputedArray::Output, F32, Precision::Default);
    Correlation { computed, element, precision, batch, groups, inputs, outputs, sizes, window }
}

/// Each of the three arrays, as `convolve` computes it from the other two.
fn convolved(correlation: &Correlation, arrays: &[Vec<f32>; 3]) -> [Vec<f32>; 3] {
    [ComputedArray::Input, ComputedArray::Kernel, ComputedArray::Output].map(|computed| {
        let mut operands = arrays.to_vec();
        let mut result = vec![f32::NAN; operands.remove(computed as usize).len()];
        let operands = operands.iter_mut().map(|operand| slice(operand)).collect_vec();
        super::convolve(&Correlation { computed, ..correlation.clone() }, &operands, &[slice(&mut result)]).unwrap();
        result
    })
}

#[test]
fn convolutions_of_any_window() {
    for seed in 0..200 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let features = [(); 2].map(|()| *[1, 2, 3, 7, 16, 18].choose(&mut rng).unwrap());
        let mut up_to = |most: usize| rng.random_range(1..=most);
        let rank = up_to(3);
        let axes = (0..rank).map(|_| {
            let padding = PadAxis { low: up_to(4) as i64 - 1, high: up_to(4) as i64 - 1, interior: 0 };
            (up_to(12 / rank), WindowAxis { size: up_to(6 / rank), stride: up_to(3), dilation: up_to(3), padding })
        });
        let axes = axes.collect_vec();
        let correlation @ Correlation { batch, groups, inputs, outputs, .. } =
            &correlation(up_to(2), up_to(2), features, &axes);
        let counts = correlation.dims().map(|dims| dims.iter().product());
        if counts.contains(&0) {
            continue;
        }
        let (arrays, mut expected) =
            (counts.map(|count| integers(&mut rng, count)), counts.map(|count| vec![0.0; count]));
        let mut ties = (0..*batch).map(|image| [image, 0, image]).collect_vec();
        for &(size, axis) in &axes {
            let tie = |([place, taps, positions], tap, position): ([usize; 3], usize, usize)| {
                let index = (position * axis.stride + tap * axis.dilation).checked_sub(axis.padding.low as usize)?;
                (index < size).then(|| {
                    [place * size + index, taps * axis.size + tap, positions * axis.positions(size) + position]
                })
            };
            ties = iproduct!(ties, 0..axis.size, 0..axis.positions(size)).filter_map(tie).collect();
        }
        let filter = counts[1] / (groups * outputs);
        for ([place, tap, position], g, i, o) in iproduct!(ties, 0..*groups, 0..*inputs, 0..*outputs) {
            let at = [
                (place * groups + g) * inputs + i,
                (g * outputs + o) * filter + tap * inputs + i,
                (position * groups + g) * outputs + o,
            ];
            for [computed, x, y] in [[0, 1, 2], [1, 0, 2], [2, 0, 1]] {
                expected[computed][at[computed]] += arrays[x][at[x]] * arrays[y][at[y]];
            }
        }
        assert!(convolved(correlation, &arrays) == expected, "{correlation}");
    }
}

#[test]
fn convolutions_do_not_depend_on_the_number_of_threads() {
    let mut rng = SmallRng::seed_from_u64(6);
    let axis = WindowAxis { padding: PadAxis { low: 1, high: 1, interior: 0 }, ..WindowAxis::sliding(3) };
    let correlation = correlation(3, 1, [16, 24], &[(42, axis); 2]);
    let arrays = correlation.dims().map(|dims| (0..dims.iter().product()).map(|_| rng.random()).collect_vec());
    let pools = [1, 2, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    assert!(pools.iter().map(|pool| pool.install(|| convolved(&correlation, &arrays))).all_equal());
}
