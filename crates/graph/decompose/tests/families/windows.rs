use ferrox_ir::ElementType::*;
use ferrox_ir::{BinaryOp, Convolution, Dims, Direction, Literal, Monoid, Op, PadAxis, Precision, WindowAxis};

use crate::harness::*;

fn random_window(random: &mut Random, rank: usize) -> Vec<WindowAxis> {
    let mut axis = |_| WindowAxis {
        size: random.size(1, 3),
        stride: random.size(1, 3),
        dilation: random.size(1, 2),
        padding: PadAxis {
            low: random.pick(&[-1, 0, 0, 1, 3]),
            high: random.pick(&[-2, 0, 0, 1, 2]),
            interior: random.pick(&[0, 0, 1, 2]),
        },
    };
    (0..rank).map(&mut axis).collect()
}

fn random_dims(random: &mut Random, rank: usize) -> Dims {
    (0..rank).map(|_| random.pick(&[0, 1, 3, 4, 5, 6, 7, 8])).collect()
}

#[test]
fn reductions_over_any_window() {
    for seed in 0..200 {
        let (mut random, rank) = (Random::new(seed), seed as usize % 4);
        let (window, dims) = (random_window(&mut random, rank), random_dims(&mut random, rank));
        let (op, element) = random.pick(&[(BinaryOp::Add, Bf16), (BinaryOp::Add, C64), (BinaryOp::Max, I8)]);
        let monoid = Monoid { op, element };
        let arguments = [random.integers(element, &dims, -99, 99), monoid.identity()];
        check(Op::ReduceWindow { window, body: monoid.region() }, &arguments, 0.0);
    }
}

#[test]
fn narrow_reductions_accumulate_in_f32() {
    let arguments = [array(F16, &[5000], |_| 1.0), Literal::scalar(F16, 0.0)];
    let body = Monoid { op: BinaryOp::Add, element: F16 }.region();
    let core = check(Op::Reduce { axes: [0][..].into(), body }, &arguments, 0.0);
    assert!(core.nodes().any(|(_, node)| node.op.name() == "reduce" && core.ty(node.result()).element == F32));
}

#[test]
fn cumulative_windows_take_linear_time() {
    // The composition of affine maps is associative, but depends on order.
    let body = region(&[I32; 4], |b, p| {
        let shift = b.mul(p[1], p[2]);
        vec![b.mul(p[0], p[2]), b.add(shift, p[3])]
    });
    let mut random = Random::new(0);
    for (dims, axis) in [(&[2, 5][..], 1), (&[33, 2], 0), (&[2, 100, 3], 1), (&[1100], 0)] {
        for reverse in [false, true] {
            let (mut window, reach) = (vec![WindowAxis::sliding(1); dims.len()], dims[axis] as i64 - 1);
            let (low, high) = if reverse { (0, reach) } else { (reach, 0) };
            window[axis] =
                WindowAxis { padding: PadAxis { low, high, interior: 0 }, ..WindowAxis::sliding(dims[axis]) };
            let factors = array(I32, dims, |_| random.pick(&[-1.0, 3.0, 5.0]));
            let arguments = [factors, random.bits(I32, dims), Literal::integer(I32, 1), Literal::integer(I32, 0)];
            let core = check(Op::ReduceWindow { window, body: body.clone() }, &arguments, 0.0);
            assert!(core.nodes().all(|(_, node)| core.ty(node.result()).count() <= 16 * arguments[0].ty().count()));
        }
    }
}

#[test]
fn select_and_scatter_over_any_window() {
    for seed in 0..300 {
        let (mut random, rank) = (Random::new(seed), seed as usize % 4);
        let (window, dims) = (random_window(&mut random, rank), random_dims(&mut random, rank));
        let positions: Dims = window.iter().zip(&dims).map(|(axis, &size)| axis.positions(size)).collect();
        let direction = random.pick(&[Direction::Ge, Direction::Le, Direction::Gt]);
        let select = region(&[F32; 2], |b, p| vec![b.compare(direction, p[0], p[1])]);
        let scatter = Monoid { op: BinaryOp::Add, element: F32 }.region();
        let arguments =
            [random.integers(F32, &dims, -2, 2), random.integers(F32, &positions, 1, 99), Literal::scalar(F32, 0.0)];
        check(Op::SelectAndScatter { window, select, scatter }, &arguments, 0.0);
    }
}

#[test]
fn convolutions_of_any_layout_and_groups() {
    for seed in 0..300 {
        let (mut random, spatial) = (Random::new(seed), seed as usize % 3);
        let (feature_groups, batch_groups) = random.pick(&[(1, 1), (3, 1), (1, 2)]);
        let (element, result) = random.pick(&[(F32, F32), (Bf16, F32), (I8, I32), (C64, C64)]);
        let [input_layout, kernel_layout, output_layout] = [(); 3].map(|()| random.permutation(2 + spatial));
        let (window, features) = (random_window(&mut random, spatial), random.pick(&[0, 1, 2, 2, 3]));
        let input =
            [&[random.size(1, 2) * batch_groups, features * feature_groups], &random_dims(&mut random, spatial)[..]]
                .concat();
        let mut kernel = vec![random.size(1, 2) * batch_groups * feature_groups, features];
        kernel.extend(window.iter().map(|axis| axis.size));
        let arguments = [(input, &input_layout), (kernel, &kernel_layout)].map(|(sizes, layout)| {
            let mut dims = sizes.clone();
            layout.iter().zip(sizes).for_each(|(&axis, size)| dims[axis] = size);
            random.integers(element, &dims, -99, 99)
        });
        let precision = Precision::Default;
        let spec = Convolution {
            input_layout,
            kernel_layout,
            output_layout,
            window,
            feature_groups,
            batch_groups,
            precision,
            result,
        };
        check(Op::Convolution(Box::new(spec)), &arguments, 0.0);
    }
}

#[test]
fn top_k_keeps_the_earliest_of_equals() {
    let mut random = Random::new(0);
    for (dims, k, sorts) in [(&[3, 9][..], 9, 1), (&[2, 7], 0, 0), (&[2, 2500], 5, 2), (&[2048], 1, 2)] {
        for operand in [random.bits(F16, dims), random.integers(I8, dims, -128, -120)] {
            assert_eq!(count_of(&check(Op::TopK(k), &[operand], 0.0), "sort"), sorts);
        }
    }
    // A long row of 16 bits or more is thinned, and what is left is ranked by counting.
    for (operand, k, sorts) in
        [(random.integers(I8, &[17_000], -128, -120), 128, 3), (random.bits(F16, &[17_000]), 9, 0)]
    {
        assert_eq!(count_of(&check(Op::TopK(k), &[operand], 0.0), "sort"), sorts);
    }
}

#[test]
fn a_cpu_selects_the_top_k_without_sorting_its_rows() {
    let mut random = Random::new(1);
    for (dims, k) in [(&[2, 3, 2801][..], 9), (&[16_384], 40), (&[2100, 8], 4), (&[2, 8200], 2)] {
        let least = random.integers(I32, dims, i32::MIN.into(), i64::from(i32::MIN) + 1);
        for operand in [random.bits(F16, dims), least] {
            let arguments = [operand];
            let graph = single(Op::TopK(k), &arguments);
            let core = decomposed(&graph, true);
            let sorts = core.nodes().filter(|(_, node)| node.op.name() == "sort");
            assert!(sorts.map(|(_, node)| core.ty(node.operands[0]).count()).sum::<usize>() < 4000);
            check_against(&graph, &core, &arguments, 0.0);
        }
    }
}
