//! Every set of microkernels that this processor can run, against plain loops. The operands are small whole numbers.

use ferrox_ir::{ComputedArray, Correlation, ElementType, Gemm, PadAxis, Precision, WindowAxis};
use ferrox_runtime::host::HostSlice;
use half::{bf16, f16};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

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

fn check<E: Dispatch<Accumulator: From<f32>>, R: Element<Accumulator = E::Accumulator> + PartialEq>(
    gemm: &Gemm,
    arrays: &[Vec<f32>; 3],
) {
    let [mut lhs, mut rhs] = [&arrays[0], &arrays[1]].map(|numbers| narrowed::<E>(numbers));
    let expected = narrowed::<R>(&arrays[2]);
    for microkernels in E::microkernels() {
        let mut result = narrowed::<R>(&vec![f32::NAN; expected.len()]);
        super::multiply_with::<E, R>(gemm, &[slice(&mut lhs), slice(&mut rhs)], slice(&mut result), microkernels)
            .unwrap();
        assert!(result == expected, "{gemm} of {} in {} lanes", std::any::type_name::<(E, R)>(), microkernels.lanes);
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
    for ([batch, m, n, k], transpose_lhs, transpose_rhs) in iproduct!(shapes, [false, true], [false, true]) {
        let (lhs, rhs) = (integers(&mut rng, batch * m * k), integers(&mut rng, batch * k * n));
        let sums = iproduct!(0..batch, 0..m, 0..n).map(|(b, i, j)| {
            let x = |p| lhs[b * m * k + if transpose_lhs { p * m + i } else { i * k + p }];
            let y = |p| rhs[b * k * n + if transpose_rhs { j * k + p } else { p * n + j }];
            (0..k).map(|p| x(p) * y(p)).sum()
        });
        let (sums, element, precision) = (sums.collect(), ElementType::F32, Precision::Default);
        let gemm = Gemm {
            batch,
            m,
            n,
            k,
            transpose_lhs,
            transpose_rhs,
            operands: [element; 2],
            result: element,
            precision,
            ragged: None,
        };
        for check in [check::<f32, f32>, check::<f64, f64>, check::<bf16, bf16>, check::<f16, f32>] {
            check(&gemm, &[&lhs, &rhs, &sums].map(Vec::clone));
        }
    }
}

fn correlation(
    batch: usize,
    groups: usize,
    [inputs, outputs]: [usize; 2],
    axes: &[(usize, WindowAxis)],
) -> Correlation {
    let (sizes, window) = axes.iter().copied().unzip();
    let (computed, element, precision) = (ComputedArray::Output, ElementType::F32, Precision::Default);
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
