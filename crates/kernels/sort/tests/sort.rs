//! Runs sorts on the simulator, which also finds races and accesses out of bounds.

use ferrox_device_model::Target;
use ferrox_ir::ElementType::{self, Bf16, Bool, F16, F32, F64, I4, I32, I64, U8};
use ferrox_ir::{Builder, Direction, Graph, Literal, Op, TensorType, Value};
use ferrox_kernel_ir::{Sequence, Slot};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn run(sequence: &Sequence, operands: &[Literal]) -> Vec<Literal> {
    let count = operands.len();
    let mut memory: Vec<Vec<u8>> = operands.iter().map(|operand| operand.bytes().to_vec()).collect();
    let sizes = operands.iter().map(|operand| operand.ty().bytes()).chain(sequence.scratch_bytes.iter().copied());
    memory.extend(sizes.map(|size| vec![0xa5; size]));
    let place = |slot: &Slot| match *slot {
        Slot::Input(index) => index,
        Slot::Output(index) => count + index,
        Slot::Scratch(index) => 2 * count + index,
    };
    for step in &sequence.steps {
        let shared = step.kernel.shared.iter().map(|a| (a.length as usize * a.storage.bytes()).next_multiple_of(16));
        assert!(shared.sum::<usize>() <= 48 << 10);
        let mut taken: Vec<_> = step.buffers.iter().map(|slot| std::mem::take(&mut memory[place(slot)])).collect();
        let mut buffers: Vec<_> = taken.iter_mut().map(Vec::as_mut_slice).collect();
        ferrox_sim::launch(&step.kernel, step.blocks, &mut buffers, &step.scalars).unwrap();
        step.buffers.iter().zip(taken).for_each(|(slot, bytes)| memory[place(slot)] = bytes);
    }
    operands.iter().zip(memory.drain(count..)).map(|(like, bytes)| Literal::new(like.ty().clone(), bytes)).collect()
}

fn comparator(elements: &[ElementType], body: impl FnOnce(&mut Builder, &[Value]) -> Value) -> Graph {
    let (mut b, sides) = Builder::with_parameters(elements.iter().flat_map(|&e| [e, e]).map(TensorType::scalar));
    let precedes = body(&mut b, &sides);
    b.finish(&[precedes])
}

/// Orders by the first `keys` operands, of which the first matters most.
fn lexicographic(elements: &[ElementType], keys: usize) -> Graph {
    comparator(elements, |b, sides| {
        let never = b.constant(Literal::integer(Bool, 0));
        sides[..2 * keys].chunks(2).rev().fold(never, |by_later_keys, pair| {
            let [less, equal] = [Direction::Lt, Direction::Eq]
                .map(|direction| b.op(Op::Compare { direction, total_order: true }, pair));
            b.select(equal, by_later_keys, less)
        })
    })
}

fn types_of(operands: &[Literal]) -> Vec<TensorType> {
    operands.iter().map(|operand| operand.ty().clone()).collect()
}

/// Keys are drawn from few values, so that stability matters.
fn check(elements: &[ElementType], keys: usize, dims: &[usize], axis: usize) {
    let rng = &mut SmallRng::seed_from_u64(dims[axis] as u64);
    let mut random = |(operand, &element): (usize, &ElementType)| {
        let ty = TensorType::new(element, dims);
        let variety = if operand < keys { dims[axis] / 4 / keys + 2 } else { ty.count() };
        let values: Vec<u128> = (0..variety).map(|_| rng.random()).collect();
        Literal::from_bits(ty.clone(), (0..ty.count()).map(|_| values[rng.random_range(0..variety)]))
    };
    let operands: Vec<_> = elements.iter().enumerate().map(&mut random).collect();
    let (types, comparator) = (types_of(&operands), lexicographic(elements, keys));
    let op = Op::Sort { axis, comparator: comparator.clone().into() };
    let expected = ferrox_interp::evaluate_op(&op, &operands, &types).unwrap();
    for target in [Target::h100(), Target::cpu()] {
        let sorted = run(&ferrox_sort::sort(&types, axis, &comparator, &target).sequence, &operands);
        assert!(sorted == expected, "{elements:?} {dims:?} along {axis} on {}", target.name);
    }
}

#[test]
fn short_rows_are_packed() {
    for (rows, length) in [(3, 1), (300, 2), (131, 9), (70, 10), (9, 64), (5, 289), (3, 1000), (2, 2305), (1, 3328)] {
        check(&[F32, I32], 1, &[rows, length], 1);
    }
}

#[test]
fn long_rows_are_merged() {
    for (rows, length) in [(2, 3329), (1, 8192), (1, 14_001)] {
        check(&[I32, I32], 1, &[rows, length], 1);
    }
}

#[test]
fn any_axis_is_sorted() {
    check(&[F32, I32], 1, &[3, 20, 50], 1);
    check(&[I32], 1, &[3500, 2], 0);
}

#[test]
fn any_types_are_keys_or_follow_them() {
    check(&[Bool, I4, Bf16, F16, F64, U8], 4, &[2, 300], 1);
    check(&[I64, F64, U8], 2, &[4000], 0);
    check(&[U8], 0, &[2, 50], 1);
}

#[test]
fn wide_keys_get_smaller_tiles_or_none() {
    check(&[I64; 20], 20, &[500], 0);
    check(&[I64; 40], 40, &[2, 30], 1);
}

#[test]
fn a_long_sort_has_two_kernels_and_a_short_one_has_one_launch() {
    let sequence = |length| {
        let types = [TensorType::new(F32, &[64, length]), TensorType::new(I32, &[64, length])];
        ferrox_sort::sort(&types, 1, &lexicographic(&[F32, I32], 1), &Target::h100()).sequence
    };
    assert_eq!((sequence(3000).steps.len(), sequence(3000).scratch_bytes.len()), (1, 0));
    let steps = sequence(50_257).steps;
    assert_eq!(steps.len(), 5);
    assert!(steps[1..].iter().all(|step| step.kernel == steps[1].kernel));
}

/// Sorts by `<`, with a share `nans` of NaNs in the even rows. Each row must be permuted, and sorted if it has none.
fn check_with_nans(rows: usize, length: usize, nans: f64, target: &Target) {
    let rng = &mut SmallRng::seed_from_u64(7);
    let mut key =
        |at: usize| if (at / length).is_multiple_of(2) && rng.random_bool(nans) { f64::NAN } else { rng.random() };
    let operands = [
        Literal::from_f64(TensorType::new(F32, &[rows, length]), (0..rows * length).map(&mut key)),
        Literal::from_bits(TensorType::new(I32, &[rows, length]), 0..(rows * length) as u128),
    ];
    let less = comparator(&[F32, I32], |b, sides| b.compare(Direction::Lt, sides[0], sides[1]));
    let sorted = run(&ferrox_sort::sort(&types_of(&operands), 1, &less, target).sequence, &operands);
    for row in 0..rows {
        let places = row * length..(row + 1) * length;
        let mut origins: Vec<_> = places.clone().map(|at| sorted[1].integer_at(at) as usize).collect();
        assert!(places.clone().zip(&origins).all(|(at, &from)| sorted[0].bits_at(at) == operands[0].bits_at(from)));
        if row % 2 == 1 || nans == 0.0 {
            assert!(origins.iter().map(|&from| (operands[0].f64_at(from), from)).is_sorted(), "row {row} of {length}");
        }
        origins.sort_unstable();
        assert!(origins.into_iter().eq(places), "row {row} of {length} on {}", target.name);
    }
}

#[test]
fn an_inconsistent_comparator_gives_a_permutation_and_spares_other_rows() {
    for target in [Target::h100(), Target::cpu()] {
        for (rows, length, nans) in [(40, 30, 0.2), (4, 500, 0.1), (2, 12_000, 0.3), (2, 7000, 0.001)] {
            check_with_nans(rows, length, nans, &target);
        }
    }
}

#[test]
fn merges_of_over_32_tiles_are_cut_twice() {
    check_with_nans(1, 110_000, 0.0, &Target::h100());
    check_with_nans(1, 110_000, 0.1, &Target::h100());
}

/// Sorts random bits by `key` of the first operand, which must go by radix in so many launches.
fn check_radix(
    elements: &[ElementType],
    dims: [usize; 2],
    direction: Direction,
    key: impl Fn(&mut Builder, Value) -> Value,
    launches: usize,
) {
    let rng = &mut SmallRng::seed_from_u64(dims[1] as u64);
    let random = |&element: &ElementType| {
        let values: Vec<u128> = (0..dims[1] / 3).map(|_| rng.random()).collect();
        let ty = TensorType::new(element, &dims);
        Literal::from_bits(ty.clone(), (0..ty.count()).map(|_| values[rng.random_range(0..values.len())]))
    };
    let operands: Vec<_> = elements.iter().map(random).collect();
    let comparator = comparator(elements, |b, sides| {
        let keys = [key(b, sides[0]), key(b, sides[1])];
        b.op(Op::Compare { direction, total_order: b.element(keys[0]).is_float() }, &keys)
    });
    let types = types_of(&operands);
    let sequence = ferrox_sort::sort(&types, 1, &comparator, &Target::h100()).sequence;
    assert_eq!((&*sequence.steps[0].kernel.name, sequence.steps.len()), ("sort_count", launches), "{elements:?}");
    let expected = ferrox_interp::evaluate_op(&Op::Sort { axis: 1, comparator: comparator.into() }, &operands, &types);
    assert!(run(&sequence, &operands) == expected.unwrap(), "{elements:?} {dims:?} {direction:?}");
}

#[test]
fn long_rows_with_a_plain_key_are_sorted_by_radix() {
    let itself = |_: &mut Builder, value| value;
    check_radix(&[Bf16, I32], [2, 9001], Direction::Lt, itself, 4);
    check_radix(&[F16, F64, Bool], [1, 8192], Direction::Gt, itself, 4);
    check_radix(&[ElementType::I8], [3, 5000], Direction::Gt, itself, 2);
    check_radix(&[Bool, U8], [1, 4100], Direction::Lt, itself, 2);
    check_radix(&[F32], [1, 20_000], Direction::Lt, itself, 8);
}

#[test]
fn a_radix_sort_leaves_out_the_bits_that_a_mask_clears() {
    let masked = |b: &mut Builder, value| b.binary_with(ferrox_ir::BinaryOp::And, value, f64::from((1 << 17) - 1));
    check_radix(&[I32, I32], [1, 20_000], Direction::Lt, masked, 4);
    check_radix(&[I64], [1, 70_000], Direction::Gt, masked, 4);
    check_radix(&[I64], [2, 70_000], Direction::Gt, masked, 6);
}

/// As JAX writes it: by the first of `keys` operands, or where those are equal by the rest.
fn in_turn(elements: &[ElementType], keys: usize, direction: Direction) -> Graph {
    comparator(elements, |b, sides| {
        let compare = |b: &mut Builder, direction, key: usize| {
            b.op(Op::Compare { direction, total_order: elements[key].is_float() }, &sides[2 * key..][..2])
        };
        (0..keys - 1).rev().fold(compare(b, direction, keys - 1), |later, key| {
            let [first, equal] = [direction, Direction::Eq].map(|direction| compare(b, direction, key));
            let tied = b.and(equal, later);
            b.or(first, tied)
        })
    })
}

#[test]
fn a_cpu_sorts_by_its_keys_in_one_launch_or_in_pieces() {
    let cases = [
        (&[F32, I32][..], 1, &[1500, 7][..], 1, 1),
        (&[Bf16], 1, &[3, 1], 1, 1),
        (&[F32, I32], 1, &[2, 300, 3], 1, 1),
        (&[I32, F64], 1, &[3, 4100], 1, 1),
        (&[F64, U8], 1, &[2, 500], 1, 1),
        (&[Bool, I4], 1, &[200], 0, 1),
        (&[U8, I64, F16, I32], 3, &[900, 2], 0, 1),
        (&[U8], 1, &[131_075], 0, 4),
    ];
    for (index, (elements, keys, dims, axis, launches)) in cases.into_iter().enumerate() {
        let rng = &mut SmallRng::seed_from_u64(index as u64);
        // In every other case the keys agree in their high digits.
        let mask = if index % 2 == 0 { u128::MAX } else { 0xfff };
        let random = |&element: &ElementType| {
            let values: Vec<_> = (0..dims[axis] / 3 + 1).map(|_| rng.random::<u128>() & mask).collect();
            let ty = TensorType::new(element, dims);
            Literal::from_bits(ty.clone(), (0..ty.count()).map(|_| values[rng.random_range(0..values.len())]))
        };
        let operands: Vec<_> = elements.iter().map(random).collect();
        let direction = if index % 3 == 0 { Direction::Gt } else { Direction::Lt };
        let (types, comparator) = (types_of(&operands), in_turn(elements, keys, direction));
        let sequence = ferrox_sort::sort(&types, axis, &comparator, &Target::cpu()).sequence;
        assert_eq!(sequence.steps.len(), launches, "{elements:?} {dims:?}");
        let expected = ferrox_interp::evaluate_op(&Op::Sort { axis, comparator: comparator.into() }, &operands, &types);
        assert!(run(&sequence, &operands) == expected.unwrap(), "{elements:?} {dims:?} {direction:?}");
    }
}
