//! Hand-built kernels must give the same bits in the simulator, which shares no code with this crate, and in native
//! code for each kind of vector that this processor has.

#![expect(unsafe_code, reason = "runs generated code")]

use ferrox_kernel_ir::{Access, Address, Array, Binary, Builder, Comparison, Kernel, Reg, Storage, Type, Unary};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Code, Error, Processor, x86};

const INTEGERS: [Type; 2] = [Type::I32, Type::I64];
const FLOATS: [Type; 2] = [Type::F32, Type::F64];
const NUMBERS: [Type; 4] = [Type::I32, Type::I64, Type::F32, Type::F64];

fn at(array: Array, index: Reg, offset: i32) -> Address {
    Address { array, index, offset }
}

fn processors() -> impl Iterator<Item = Processor> {
    let widths = [None, Some(32), Some(64)].into_iter().filter(|&width| width <= x86::widest_vectors());
    widths.map(|width| Processor::new(cranelift_native::builder().unwrap(), width).unwrap())
}

/// The index of the thread in the launch.
fn position(b: &mut Builder, threads: u32) -> Reg {
    let (block, thread) = (b.block(), b.thread());
    let first = b.binary_with(Binary::Mul, block, threads.into());
    b.add(first, thread)
}

/// The buffers after a launch, on which all agree.
fn agree(kernel: &Kernel, blocks: u32, buffers: &[Vec<u64>], scalars: &[i64]) -> Vec<Vec<u64>> {
    let mut bytes =
        buffers.iter().map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect_vec()).collect_vec();
    ferrox_sim::launch(kernel, blocks, &mut bytes.iter_mut().map(Vec::as_mut_slice).collect_vec(), scalars).unwrap();
    let words = |bytes: &Vec<u8>| bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect_vec();
    let (expected, kernel) =
        (bytes.iter().map(words).collect_vec(), &Kernel { is_short_running: false, ..kernel.clone() });
    for processor in processors() {
        let (code, mut actual) = (Code::compile(&processor, &[kernel]).unwrap(), buffers.to_vec());
        let addresses = actual.iter_mut().map(|words| words.as_mut_ptr().expose_provenance() as u64);
        let arguments = addresses.chain(scalars.iter().map(|&scalar| scalar as u64)).collect_vec();
        // SAFETY: the simulator has just run this launch without a fault.
        (0..blocks).for_each(|block| unsafe { code.entry(0).run(&arguments, block) });
        for (index, (actual, expected)) in actual.concat().iter().zip(expected.concat()).enumerate() {
            let width = processor.wide_vectors;
            assert!(*actual == expected, "word {index} is {actual:#x}, not {expected:#x}, with {width:?}:\n{kernel}");
        }
    }
    expected
}

fn special(ty: Type) -> Vec<u64> {
    let floats = [0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 65504.0, 65519.99, 65520.0, 1e-40, 5e-324, 1e300, f64::INFINITY];
    let powers = [-126, -25, -24, -14, 23, 31, 32, 52, 63, 64].map(|exponent| 2f64.powi(exponent));
    let floats = floats.into_iter().chain(powers).chain([f32::MAX.into()]).flat_map(|x| [x, -x]);
    let integers = [0, 1, 2, 3, 7, 31, 63, 1 << 31, (1 << 24) + 1, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1, i64::MIN];
    match ty {
        Type::Pred => vec![0, 1],
        Type::F32 => floats.map(|x| (x as f32).to_bits().into()).chain([0x7f80_0001, 0xffff_ffff]).collect(),
        Type::F64 => floats.map(f64::to_bits).chain([0x7ff0_0000_0000_0001, u64::MAX]).collect(),
        _ => integers.into_iter().flat_map(|x| [x, !x]).map(|x| x as u64 & u64::MAX >> (64 - ty.bits())).collect(),
    }
}

/// Every pair of special values, and then random bits and random values of a moderate size.
fn operands(ty: Type) -> Vec<[u64; 3]> {
    let (special, mut rng) = (special(ty), SmallRng::seed_from_u64(1));
    let pairs = iproduct!(&special, &special).zip(special.iter().cycle().step_by(7)).map(|((&x, &y), &z)| [x, y, z]);
    let mut random = |moderate: bool| match ty {
        Type::F32 if moderate => rng.random_range(-70000f32..70000.0).to_bits().into(),
        Type::F64 if moderate => rng.random_range(-1e10..1e10f64).to_bits(),
        _ => rng.random::<u64>() >> if moderate { 54 } else { 64 - ty.bits() },
    };
    pairs.chain((0..2000).map(|case| [(); 3].map(|()| random(case % 2 == 0)))).collect()
}

/// Runs `f` on each triple, in scalars and in lanes, and gives all its results, zero-extended.
fn apply(ty: Type, triples: &[[u64; 3]], f: impl Fn(&mut Builder, [Reg; 3]) -> Vec<Reg>) -> Vec<u64> {
    let results = [1, 16].map(|threads| apply_in_blocks(threads, ty, triples, &f));
    results.into_iter().all_equal_value().expect("lanes give what scalars do")
}

/// Every value travels as an I64.
fn apply_in_blocks(
    threads: u32,
    ty: Type,
    triples: &[[u64; 3]],
    f: impl Fn(&mut Builder, [Reg; 3]) -> Vec<Reg>,
) -> Vec<u64> {
    let integer = |ty: Type| if ty.bits() == 64 { Type::I64 } else { Type::I32 };
    let mut b = Builder::new("apply", threads, false);
    let (input, output) = (b.buffer(Storage::I64, Access::Read), b.buffer(Storage::I64, Access::ReadWrite));
    let (case, zero, one) = (position(&mut b, threads), b.int(Type::I64, 0), b.int(Type::I64, 1));
    let exists = b.compare_with(Comparison::Lt, case, triples.len() as i64);
    b.begin_if();
    let first = b.binary_with(Binary::Mul, case, 3);
    let operands = [0, 1, 2].map(|offset| {
        let word = b.load(at(input, first, offset), 1)[0];
        let bits = b.convert(word, integer(ty), false);
        if ty == Type::Pred { b.compare_with(Comparison::Ne, bits, 0) } else { b.bitcast(bits, ty) }
    });
    let results = f(&mut b, operands);
    let first = b.binary_with(Binary::Mul, case, results.len() as i64);
    for (offset, &result) in (0..).zip(&results) {
        let bits = match b.ty(result) {
            Type::Pred => b.select(result, one, zero),
            ty => b.bitcast(result, integer(ty)),
        };
        let word = b.convert(bits, Type::I64, false);
        b.store(at(output, first, offset), &[word]);
    }
    b.end_if(exists);
    let buffers = [triples.concat(), vec![0; triples.len() * results.len()]];
    agree(&b.finish(), (triples.len() as u32).div_ceil(threads), &buffers, &[]).swap_remove(1)
}

/// Arithmetic may give any NaN.
fn one_nan(b: &mut Builder, x: Reg) -> Reg {
    if !b.ty(x).is_float() {
        return x;
    }
    let (is_nan, nan) = (b.compare(Comparison::Ne, x, x), b.float(b.ty(x), f64::NAN));
    b.select(is_nan, nan, x)
}

fn arithmetic(ty: Type, f: impl Fn(&mut Builder, [Reg; 3]) -> Vec<Reg>) {
    apply(ty, &operands(ty), |b, operands| f(b, operands).into_iter().map(|x| one_nan(b, x)).collect());
}

/// Every op on two numbers, with the second one changed where the op would be undefined.
fn binaries(b: &mut Builder, x: Reg, y: Reg) -> Vec<Reg> {
    use {Binary::*, Comparison::*};
    let ty = b.ty(x);
    let mut results = Vec::from([Add, Sub, Mul, Min, Max].map(|op| b.binary(op, x, y)));
    results.extend([Eq, Ne, Lt, Le].map(|comparison| b.compare(comparison, x, y)));
    if ty.is_float() {
        results.push(b.binary(Div, x, y));
        return results;
    }
    results.extend([MulHighUnsigned, MinUnsigned, MaxUnsigned, And, Or, Xor].map(|op| b.binary(op, x, y)));
    results.extend([LtUnsigned, LeUnsigned].map(|comparison| b.compare(comparison, x, y)));
    let (low, one) = (b.convert(y, Type::I32, false), b.int(ty, 1));
    let count = b.binary_with(And, low, i64::from(ty.bits()) - 1);
    results.extend([ShiftLeft, ShiftRight, ShiftRightUnsigned].map(|op| b.binary(op, x, count)));
    let (is_zero, is_minus_one) = (b.compare_with(Eq, y, 0), b.compare_with(Eq, y, -1));
    let (is_least, divisor) = (b.compare_with(Eq, x, -1 << (ty.bits() - 1)), b.select(is_zero, one, y));
    results.extend([DivUnsigned, RemUnsigned].map(|op| b.binary(op, x, divisor)));
    let overflows = b.and(is_least, is_minus_one);
    let divisor = b.select(overflows, one, divisor);
    results.extend([Div, Rem].map(|op| b.binary(op, x, divisor)));
    results
}

#[test]
fn unary_ops() {
    use Unary::*;
    for ty in INTEGERS {
        arithmetic(ty, |b, [x, ..]| [Neg, Abs, Not, Popcount, LeadingZeros].map(|op| b.unary(op, x)).into());
    }
    for ty in FLOATS {
        arithmetic(ty, |b, [x, ..]| [Sqrt, Floor, Ceil, Trunc, RoundEven].map(|op| b.unary(op, x)).into());
    }
}

#[test]
fn binary_ops() {
    NUMBERS.into_iter().for_each(|ty| arithmetic(ty, |b, [x, y, _]| binaries(b, x, y)));
}

/// The code generator folds constants, and divides by them in other ways.
#[test]
fn binary_ops_with_constants() {
    for ty in NUMBERS {
        apply(ty, &special(ty).into_iter().map(|x| [x; 3]).collect_vec(), |b, [x, ..]| {
            let constants = special(ty)
                .into_iter()
                .step_by(if ty.is_float() { 3 } else { 1 })
                .map(|bits| b.constant(ty, bits))
                .collect_vec();
            let pairs = constants.iter().zip(constants.iter().rev()).flat_map(|(&c, &d)| [(x, c), (c, d)]);
            let results = pairs.flat_map(|(x, y)| binaries(b, x, y)).collect_vec();
            results.into_iter().map(|result| one_nan(b, result)).collect()
        });
    }
}

#[test]
fn only_fma_is_fused() {
    for ty in FLOATS {
        arithmetic(ty, |b, [x, y, z]| {
            let product = b.mul(x, y);
            let minus_product = b.unary(Unary::Neg, product);
            vec![b.fma(x, y, z), b.add(product, z), b.fma(x, y, minus_product)]
        });
    }
}

#[test]
fn moves_and_sign_ops_keep_every_bit() {
    for ty in FLOATS {
        apply(ty, &operands(ty), |b, [x, y, z]| {
            let (less, signed) = (b.compare(Comparison::Lt, x, z), b.binary(Binary::CopySign, x, y));
            vec![b.unary(Unary::Neg, x), b.unary(Unary::Abs, x), signed, b.select(less, x, y), b.select(less, z, x)]
        });
    }
}

#[test]
fn predicates() {
    arithmetic(Type::Pred, |b, [x, y, z]| {
        vec![b.unary(Unary::Not, x), b.and(x, y), b.or(x, y), b.xor(x, y), b.select(x, y, z), b.truth(true)]
    });
}

#[test]
fn conversions() {
    for from in NUMBERS {
        arithmetic(from, |b, [x, ..]| iproduct!(NUMBERS, [true, false]).map(|(to, s)| b.convert(x, to, s)).collect());
    }
}

#[test]
fn narrow_floats() {
    let halves = (0..1 << 16).map(|bits| [bits; 3]).collect_vec();
    apply(Type::I32, &halves, |b, [x, ..]| {
        let decoded = b.unary(Unary::DecodeF16, x);
        vec![one_nan(b, decoded)]
    });
    // Each exponent, at and beside the ties of every place where either format may round.
    let ties =
        iproduct!(0..512, 12..23, [0, 2, 0x7ff], 0..3).map(|(high, place, above, nudge): (u64, u64, u64, u64)| {
            (high << 23 | (above | 1) << place & 0x7f_ffff) + nudge - 1
        });
    apply(Type::F32, &ties.map(|bits| [bits; 3]).chain(operands(Type::F32)).collect_vec(), |b, [x, ..]| {
        let (rounded, encoded) = (b.unary(Unary::RoundToBf16, x), b.unary(Unary::EncodeF16, x));
        let (decoded, above) =
            (b.unary(Unary::DecodeF16, encoded), b.binary_with(Binary::ShiftRightUnsigned, encoded, 16));
        vec![one_nan(b, rounded), one_nan(b, decoded), above]
    });
}

#[test]
fn loops_and_branches() {
    let starts = (1..100).map(|start| [start; 3]).collect_vec();
    let steps = apply(Type::I64, &starts, |b, [start, ..]| {
        let zero = b.int(Type::I64, 0);
        let (value, steps, work) = (b.variable(start), b.variable(zero), b.variable(zero));
        b.begin_loop();
        let (x, count) = (b.get(value), b.get(steps));
        let (is_done, parity) = (b.compare_with(Comparison::Eq, x, 1), b.binary_with(Binary::And, x, 1));
        b.break_if(is_done);
        let is_even = b.compare_with(Comparison::Eq, parity, 0);
        let odd = |b: &mut Builder| {
            b.for_range(zero, count, 5, |b, index| {
                let before = b.get(work);
                let after = b.add(before, index);
                b.set(work, after);
            });
            let tripled = b.binary_with(Binary::Mul, x, 3);
            [b.binary_with(Binary::Add, tripled, 1)][..].into()
        };
        let next = b.choose(is_even, |b| [b.binary_with(Binary::Div, x, 2)][..].into(), odd)[0];
        let count = b.binary_with(Binary::Add, count, 1);
        b.set(value, next);
        b.set(steps, count);
        b.end_loop();
        vec![b.get(steps), b.get(work)]
    });
    assert_eq!(steps[2 * 26], 111, "the Collatz steps from 27");
}

#[test]
fn every_storage_and_width() {
    use Storage::*;
    let mut rng = SmallRng::seed_from_u64(2);
    for (storage, index_type) in iproduct!([U8, S8, U16, S16, Bf16, I32, I64, F32, F64], INTEGERS) {
        let wide = [I32, I64, F32, F64].into_iter().find(|wide| wide.register() == storage.register()).unwrap();
        for count in [1, 2, 4, 8, 16].into_iter().filter(|count| count * storage.bytes() <= 16) {
            let mut b = Builder::new("copy", 1, false);
            let [narrow, wide] = [storage, wide].map(|storage| b.buffer(storage, Access::ReadWrite));
            let (shared, block, shift) = (b.shared(storage, 4096), b.block(), b.scalar());
            let (block, shift) = (b.convert(block, index_type, false), b.convert(shift, index_type, true));
            let first = b.binary_with(Binary::Mul, block, count as i64);
            let shifted = b.add(first, shift);
            let values = b.load(at(narrow, shifted, -32), count);
            b.store(at(shared, first, 4000), &values);
            b.barrier();
            let mut values = b.load(at(shared, first, 4000), count);
            for (offset, value) in (0..).zip(&mut values) {
                let other = b.load(at(wide, first, offset), 1)[0];
                b.store(at(wide, first, offset), &[std::mem::replace(value, other)]);
            }
            b.store(at(narrow, first, 16), &values);
            let buffers = [(); 2].map(|()| (0..64).map(|_| rng.random()).collect_vec());
            assert_ne!(agree(&b.finish(), 5, &buffers, &[48]), buffers);
        }
    }
}

/// Each index is made of a thread's position, and is in `0..256` for the first 200.
fn indices(b: &mut Builder, position: Reg) -> [Reg; 5] {
    let (ty, shifted) = (b.ty(position), b.binary_with(Binary::Sub, position, 5));
    let (last, doubled) = (b.int(ty, 255), b.binary_with(Binary::Mul, position, 37));
    let clamped = b.binary_with(Binary::Max, shifted, 0);
    let row = b.binary_with(Binary::DivUnsigned, position, 75);
    [position, clamped, row, b.sub(last, position), b.binary_with(Binary::And, doubled, 255)]
}

#[test]
fn lanes_reach_memory_in_any_order_and_under_any_mask() {
    use Storage::*;
    let mut rng = SmallRng::seed_from_u64(3);
    for (storage, index_type, threads) in iproduct!([U8, S16, Bf16, F32, I64], INTEGERS, [16, 64]) {
        let mut b = Builder::new("move", threads, false);
        let (input, position) = (b.buffer(storage, Access::Read), position(&mut b, threads));
        let position = b.convert(position, index_type, true);
        let (indices, third) = (indices(&mut b, position), b.binary_with(Binary::RemUnsigned, position, 3));
        let limited = b.binary_with(Binary::Min, position, 185);
        let conditions =
            [b.truth(true), b.compare_with(Comparison::Lt, position, 40), b.compare_with(Comparison::Ne, third, 0)];
        for (condition, (order, source)) in iproduct!(conditions, indices.into_iter().enumerate()) {
            let output = b.buffer(storage, Access::ReadWrite);
            let (target, is_own) = match order % 3 {
                0 => (position, b.truth(true)),
                1 => (indices[4], b.truth(true)),
                _ => (limited, b.compare(Comparison::Eq, limited, position)),
            };
            b.when(condition, |b| {
                let values = b.load(at(input, source, 0), 1);
                b.when(is_own, |b| b.store(at(output, target, 0), &values));
            });
        }
        let buffers = (0..16).map(|_| (0..256).map(|_| rng.random()).collect_vec()).collect_vec();
        assert_ne!(agree(&b.finish(), 192 / threads, &buffers, &[]), buffers);
    }
}

#[test]
fn lanes_exchange_values() {
    for (storage, threads) in iproduct!([Storage::F32, Storage::I64], [32, 64]) {
        let mut b = Builder::new("exchange", threads, false);
        let (array, position) = (b.buffer(storage, Access::ReadWrite), position(&mut b, threads));
        let value = b.load(at(array, position, 0), 1)[0];
        for (mask, offset) in [1, 2, 4, 8, 16, 21].into_iter().zip((64..).step_by(64)) {
            let other = b.shuffle_xor(value, mask);
            b.store(at(array, position, offset), &[other]);
        }
        agree(&b.finish(), 1, &[(0..7 * 64).map(|word| word << 32 | (word + 1000)).collect()], &[]);
    }
}

#[test]
fn an_offset_may_exceed_32_bits_in_bytes() {
    let mut b = Builder::new("far", 1, false);
    let (array, index) = (b.buffer(Storage::I64, Access::ReadWrite), b.scalar());
    b.store(at(array, index, i32::MIN), &[index]);
    assert_eq!(agree(&b.finish(), 1, &[vec![0; 2]], &[(1 << 31) + 1]), [[0, (1 << 31) + 1]]);
}

#[test]
fn kernels_for_a_gpu_are_refused() {
    let mut b = Builder::new("approximate", 1, true);
    let (array, index, x) = (b.buffer(Storage::F32, Access::ReadWrite), b.block(), b.float(Type::F32, 2.0));
    let y = b.unary(Unary::Exp2Approx, x);
    b.store(at(array, index, 0), &[y]);
    for kernel in [b.finish(), Builder::new("wide", 128, false).finish()] {
        let error = Code::compile(&Processor::detect().unwrap(), &[&kernel]).err().unwrap();
        assert!(matches!(&error, Error::Unsupported(message) if message.contains(&kernel.name)), "{error}");
    }
}

#[test]
fn elements_that_lie_close_together_are_loaded_right_in_every_page() {
    const WORDS: usize = 4096;
    let data = (0..WORDS as u64).map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect_vec();
    for (storage, threads, [divisor, major, minor]) in iproduct!(
        [Storage::S8, Storage::U16, Storage::I32, Storage::I64],
        [16, 64],
        [[1, -1, 0], [1, 3, 0], [4, 1, 0], [3, 3, -1], [5, 2, 3], [61, -1, 1]]
    ) {
        let mut b = Builder::new("near", threads, false);
        let [source, result] = [Access::Read, Access::ReadWrite].map(|access| b.buffer(storage, access));
        let own = position(&mut b, threads);
        let [high, low] = [(Binary::DivUnsigned, major), (Binary::RemUnsigned, minor)].map(|(op, stride)| {
            let coordinate = b.binary_with(op, own, divisor);
            b.binary_with(Binary::Mul, coordinate, stride)
        });
        let index = b.add(high, low);
        let index = b.binary_with(Binary::Add, index, 1023);
        let element = b.load(at(source, index, 0), 1);
        b.store(at(result, own, 0), &element);
        agree(&b.finish(), 1024 / threads, &[data.clone(), vec![0; 1024]], &[]);
    }
}
