use ferrox_interp::evaluate;
use ferrox_ir::ElementType::{self, *};
use ferrox_ir::{BinaryOp, Dims, Indexing, Literal, Monoid, Op, Region, other_axes};

use crate::harness::*;

fn sum(element: ElementType) -> Region {
    Monoid { op: BinaryOp::Add, element }.region()
}

/// Bodies in which order is free, matters, or picks the winner.
fn random_body(random: &mut Random) -> (Vec<ElementType>, Region) {
    match random.size(0, 4) {
        0 => (vec![F32], sum(F32)),
        1 => (vec![C64], sum(C64)),
        2 => (vec![I8], Monoid { op: BinaryOp::Max, element: I8 }.region()),
        3 => (vec![Bf16], region(&[Bf16; 2], |_, p| vec![p[1]])),
        _ => {
            let body = region(&[I32, U8, I32, U8], |b, p| {
                let tripled = b.binary_with(BinaryOp::Mul, p[0], 3.0);
                vec![b.add(tripled, p[2]), b.sub(p[3], p[1])]
            });
            (vec![I32, U8], body)
        }
    }
}

fn random_scatter(random: &mut Random) -> (Op, Vec<Literal>) {
    let mut dims: Dims = (0..random.size(0, 3)).map(|_| random.size(1, 5)).collect();
    let long = !dims.is_empty() && random.coin();
    let axes = random.permutation(dims.len());
    let (batch, rest) = axes.split_at(random.size(0, dims.len().saturating_sub(1)));
    let indexed = &rest[..random.size(usize::from(long), rest.len())];
    if long {
        dims[indexed[0]] = 300;
    }
    let collapsed: Dims = (0..dims.len()).filter(|axis| rest.contains(axis) && random.coin()).collect();
    let kept = other_axes(dims.len(), &[&collapsed, batch]);
    let window =
        kept.iter().map(|&axis| if random.coin() { dims[axis].min(5) } else { random.size(1, dims[axis].min(5)) });
    let window: Dims = window.collect();

    let mut sizes: Dims = batch.iter().map(|&axis| dims[axis]).collect();
    sizes.extend_from_slice(random.pick(&[&[][..], &[1], &[0], &[3], &[2, 3], &[37], &[5, 8]]));
    let (places, mut update_dims) = (random.permutation(sizes.len()), sizes.clone());
    places.iter().zip(&sizes).for_each(|(&place, &size)| update_dims[place] = size);
    let (mut index_dims, vector_axis) = (update_dims.clone(), random.size(0, sizes.len()));
    if indexed.len() != 1 || vector_axis < sizes.len() || random.coin() {
        index_dims.insert(vector_axis, indexed.len());
    }
    let mut window_axes: Dims = random.permutation(sizes.len() + kept.len())[..kept.len()].into();
    window_axes.sort();
    window_axes.iter().zip(&window).for_each(|(&axis, &size)| update_dims.insert(axis, size));
    let indexing = Indexing {
        window_axes,
        collapsed_axes: collapsed,
        operand_batch_axes: batch.into(),
        index_batch_axes: places[..batch.len()].iter().map(|&axis| axis + usize::from(axis >= vector_axis)).collect(),
        indexed_axes: indexed.into(),
        index_vector_axis: vector_axis,
    };

    let ((elements, body), index_type) = (random_body(random), random.pick(&[I8, U4, U8, I32, U32, I64, U64]));
    let (least, greatest) = random.pick(&[(0, 0), (0, 2), (-1, 5)]);
    let mut arguments: Vec<_> = elements.iter().map(|&element| random.integers(element, &dims, -9, 9)).collect();
    let wild = random.size(0, 9) == 0;
    arguments.push(if wild {
        random.bits(index_type, &index_dims)
    } else {
        random.integers(index_type, &index_dims, least, greatest)
    });
    arguments.extend(elements.iter().map(|&element| random.integers(element, &update_dims, -9, 9)));
    (Op::Scatter { indexing: Box::new(indexing), unique: false, body }, arguments)
}

/// `target.at[indices]`, by rows.
fn by_rows(unique: bool, body: Region) -> Op {
    let (first, second) = (Dims::from_slice(&[0]), Dims::from_slice(&[1]));
    let indexing = Indexing {
        window_axes: second,
        collapsed_axes: first.clone(),
        indexed_axes: first,
        index_vector_axis: 1,
        ..Indexing::default()
    };
    Op::Scatter { indexing: Box::new(indexing), unique, body }
}

#[test]
fn any_dimension_numbers() {
    for seed in 0..600 {
        let (op, arguments) = random_scatter(&mut Random::new(seed));
        let graph = single(op, &arguments);
        for few_threads in [false, true] {
            let core = decomposed(&graph, few_threads);
            assert!(!few_threads || count_of(&core, "sort") == 0);
            check_against(&graph, &core, &arguments, 0.0);
        }
    }
}

#[test]
fn constant_indices_become_gathers() {
    let mut inverted = 0;
    for seed in 0..3000 {
        let (op, arguments) = random_scatter(&mut Random::new(seed));
        let graph = graph_of(&arguments, |b, parameters| {
            let (mut operands, indices) = (parameters.to_vec(), parameters.len() / 2);
            operands[indices] = b.constant(arguments[indices].clone());
            b.push(op, &operands).to_vec()
        });
        let core = decomposed(&graph, false);
        if count_of(&core, "gather") > 0 && count_of(&core, "sort") == 0 {
            check_against(&graph, &core, &arguments, 0.0);
            inverted += 1;
        }
    }
    assert!(inverted >= 50, "{inverted}");
}

#[test]
fn heavy_collisions_are_reduced_in_pieces_unless_atomics_sum_them_exactly() {
    let mut random = Random::new(1);
    for (rows, length, reductions) in [(50, 3000, 3), (20_000, 1025, 3), (7, 66_000, 5)] {
        let hot = [0, 3, 3, 3, 3, 3, 6, -1].map(f64::from);
        let indices =
            array(
                I32,
                &[length],
                |_| if random.size(0, 9) == 0 { random.size(0, rows) as f64 } else { random.pick(&hot) },
            );
        for (element, reductions) in [(F64, reductions), (F32, 0)] {
            let [target, updates] = [rows, length].map(|count| random.integers(element, &[count, 2], -9, 9));
            let core = check(by_rows(false, sum(element)), &[target, indices.clone(), updates], 0.0);
            assert_eq!(count_of(&core, "segmented-reduce"), reductions);
        }
    }
}

#[test]
fn unique_indices_need_no_sort() {
    let mut random = Random::new(2);
    let order = random.permutation(120);
    let arguments =
        [random.floats(F32, &[100, 3]), array(U8, &[90], |at| order[at] as f64), random.floats(F32, &[90, 3])];
    let core = check(by_rows(true, sum(F32)), &arguments, 0.0);
    assert_eq!((count_of(&core, "update"), count_of(&core, "sort")), (1, 0));
}

#[test]
fn one_index_for_each_row_of_a_splat_is_elementwise() {
    let mut random = Random::new(3);
    let arguments = [random.integers(I32, &[6], -1, 40), random.floats(F32, &[6])];
    let graph = graph_of(&arguments, |b, p| {
        let (first, second) = (Dims::from_slice(&[0]), Dims::from_slice(&[1]));
        let indexing = Indexing {
            collapsed_axes: second.clone(),
            operand_batch_axes: first.clone(),
            index_batch_axes: first,
            indexed_axes: second,
            index_vector_axis: 1,
            ..Indexing::default()
        };
        let zeros = b.filled(Literal::scalar(F32, 0.0), &[6, 40]);
        vec![b.op(Op::Scatter { indexing: Box::new(indexing), unique: false, body: sum(F32) }, &[zeros, p[0], p[1]])]
    });
    let core = decomposed(&graph, false);
    assert!(core.nodes().all(|(_, node)| node.operands.is_empty() || node.op.is_view() || node.op.is_elementwise()));
    check_against(&graph, &core, &arguments, 0.0);
}

#[test]
fn narrow_sums_keep_growing() {
    for (rows, few_threads) in [(2, false), (2, true), (9000, false), (9000, true)] {
        let arguments =
            [array(Bf16, &[rows, 1], |_| 0.0), array(I32, &[1000], |_| 1.0), array(Bf16, &[1000, 1], |_| 1.0)];
        let core = decomposed(&single(by_rows(false, sum(Bf16)), &arguments), few_threads);
        assert_eq!(evaluate(&core, &arguments).unwrap()[0].f64_at(1), 1000.0);
    }
}
