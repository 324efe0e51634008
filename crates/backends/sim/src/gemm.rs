//! Library matrix products, as plain loops.

use std::cell::Cell;
use std::ops::{AddAssign, Mul};

use ferrox_ir::ElementType::{Bf16, F16, F32, F64};
use ferrox_ir::Gemm;
use half::{bf16, f16};

use crate::memory::{Region, overlap};
use crate::{Cause, Fault};

pub(crate) fn multiply(gemm: &Gemm, lhs: Region<'_>, rhs: Region<'_>, result: Region<'_>) -> Result<(), Fault> {
    if overlap(&lhs.addresses(), &result.addresses()) || overlap(&rhs.addresses(), &result.addresses()) {
        return Err(Fault::new(Cause::Race, "the result overlaps an operand"));
    }
    let (from_bf16, from_f16) =
        (|bytes| bf16::from_le_bytes(bytes).to_f32(), |bytes| f16::from_le_bytes(bytes).to_f32());
    let product = Product { gemm, lhs, rhs, result };
    match (gemm.operands, gemm.result, gemm.ragged) {
        ([Bf16, Bf16], Bf16, None) => product.run(from_bf16, |sum| bf16::from_f32(sum).to_le_bytes()),
        ([Bf16, Bf16], F32, None) => product.run(from_bf16, f32::to_le_bytes),
        ([F16, F16], F16, None) => product.run(from_f16, |sum| f16::from_f32(sum).to_le_bytes()),
        ([F16, F16], F32, None) => product.run(from_f16, f32::to_le_bytes),
        ([F32, F32], F32, None) => product.run(f32::from_le_bytes, f32::to_le_bytes),
        ([F64, F64], F64, None) => product.run(f64::from_le_bytes, f64::to_le_bytes),
        _ => Err(Fault::new(Cause::Malformed, "a GPU's library has no such matmul")),
    }
}

struct Product<'a> {
    gemm: &'a Gemm,
    lhs: Region<'a>,
    rhs: Region<'a>,
    result: Region<'a>,
}

impl Product<'_> {
    /// Keeps sums in `T`.
    fn run<T: Copy + Default + AddAssign + Mul<Output = T>, const IN: usize, const OUT: usize>(
        &self,
        decode: impl Fn([u8; IN]) -> T,
        encode: impl Fn(T) -> [u8; OUT],
    ) -> Result<(), Fault> {
        let Gemm { batch, m, n, k, transpose_lhs, transpose_rhs, .. } = *self.gemm;
        let lhs = matrices("left", self.lhs, [batch, m, k], transpose_lhs, &decode)?;
        let rhs = matrices("right", self.rhs, [batch, k, n], transpose_rhs, &decode)?;
        let mut sums = vec![T::default(); n];
        for (row, (factors, result)) in lhs.chunks(k).zip(self.result.bytes.chunks(n * OUT)).enumerate() {
            sums.fill(T::default());
            for (&factor, terms) in factors.iter().zip(rhs[row / m * k * n..].chunks(n)) {
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += factor * term);
            }
            result.iter().zip(sums.iter().flat_map(|&sum| encode(sum))).for_each(|(cell, byte)| cell.set(byte));
        }
        self.result.initialised.into_iter().flatten().take(batch * m * n * OUT).for_each(|flag| flag.set(true));
        Ok(())
    }
}

/// An operand's elements, in row-major order.
fn matrices<T, const N: usize>(
    side: &str,
    region: Region<'_>,
    [batch, rows, columns]: [usize; 3],
    transposed: bool,
    decode: impl Fn([u8; N]) -> T,
) -> Result<Vec<T>, Fault> {
    let size = rows * columns;
    if let Some(byte) = region.initialised.into_iter().flatten().take(batch * size * N).position(|flag| !flag.get()) {
        return Err(Fault::new(Cause::Uninitialised, format!("element {} on the {side} is uninitialised", byte / N)));
    }
    let elements = region.bytes.as_chunks::<N>().0;
    let place = |i: usize| if transposed { i / size * size + i % columns * rows + i % size / columns } else { i };
    Ok((0..batch * size).map(|i| decode(elements[place(i)].each_ref().map(Cell::get))).collect())
}
