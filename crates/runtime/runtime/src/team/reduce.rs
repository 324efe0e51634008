//! Does the arithmetic of a reducing collective on the host, by combining the ranks' arrays in a fixed order.

use std::convert::identity;

use bytemuck::Pod;
use ferrox_ir::{BinaryOp, ElementType};
use half::{bf16, f16};

use crate::{Error, Result};

/// Combines `pieces` in their order, so that every device gets the same bits. 16-bit floats are rounded once, from f32.
pub(super) fn reduce(op: BinaryOp, element: ElementType, pieces: &[&[u8]]) -> Result<Vec<u8>> {
    macro_rules! integers {
        ($ty:ty) => {
            match op {
                BinaryOp::Add => Some(combine(pieces, identity, <$ty>::wrapping_add, identity)),
                BinaryOp::Mul => Some(combine(pieces, identity, <$ty>::wrapping_mul, identity)),
                BinaryOp::Min => Some(combine(pieces, identity, <$ty>::min, identity)),
                BinaryOp::Max => Some(combine(pieces, identity, <$ty>::max, identity)),
                _ => None,
            }
        };
    }
    macro_rules! floats {
        ($widen:expr, $narrow:expr) => {
            match op {
                BinaryOp::Add => Some(combine(pieces, $widen, |total, next| total + next, $narrow)),
                BinaryOp::Mul => Some(combine(pieces, $widen, |total, next| total * next, $narrow)),
                _ => None,
            }
        };
    }
    let reduced = match element {
        ElementType::I8 => integers!(i8),
        ElementType::U8 => integers!(u8),
        ElementType::I32 => integers!(i32),
        ElementType::U32 => integers!(u32),
        ElementType::I64 => integers!(i64),
        ElementType::U64 => integers!(u64),
        ElementType::F16 => floats!(|bits| f16::from_bits(bits).to_f32(), |wide| f16::from_f32(wide).to_bits()),
        ElementType::Bf16 => floats!(|bits| bf16::from_bits(bits).to_f32(), |wide| bf16::from_f32(wide).to_bits()),
        ElementType::F32 => floats!(identity::<f32>, identity),
        ElementType::F64 => floats!(identity::<f64>, identity),
        _ => None,
    };
    reduced.ok_or_else(|| Error::internal(format!("no collective reduces {element} by {op:?}")))
}

fn combine<T: Pod, Wide: Copy>(
    pieces: &[&[u8]],
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    narrow: impl Fn(Wide) -> T,
) -> Vec<u8> {
    let elements =
        |rank: usize| pieces[rank].chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).map(&widen);
    let mut totals: Vec<_> = elements(0).collect();
    for rank in 1..pieces.len() {
        totals.iter_mut().zip(elements(rank)).for_each(|(total, next)| *total = combine(*total, next));
    }
    let mut bytes = vec![0; pieces[0].len()];
    for (room, total) in bytes.chunks_exact_mut(size_of::<T>()).zip(totals) {
        room.copy_from_slice(bytemuck::bytes_of(&narrow(total)));
    }
    bytes
}
