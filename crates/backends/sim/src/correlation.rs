//! Library convolutions, by the interpreter.

use std::cell::Cell;

use ferrox_ir::Correlation;
use ferrox_ir::ElementType::{Bf16, F16, F32};
use half::{bf16, f16};

use crate::memory::{Region, overlap};
use crate::{Cause, Fault};

/// `regions` are the two operands and the result.
pub(crate) fn run(correlation: &Correlation, regions: &[Region<'_>]) -> Result<(), Fault> {
    match correlation.element {
        Bf16 => run_as(correlation, regions, |x| bf16::from_le_bytes(x).into(), |x| bf16::from_f64(x).to_le_bytes()),
        F16 => run_as(correlation, regions, |x| f16::from_le_bytes(x).into(), |x| f16::from_f64(x).to_le_bytes()),
        F32 => run_as(correlation, regions, |x| f32::from_le_bytes(x).into(), |x| (x as f32).to_le_bytes()),
        _ => run_as(correlation, regions, f64::from_le_bytes, f64::to_le_bytes),
    }
}

fn run_as<const N: usize>(
    correlation: &Correlation,
    regions: &[Region<'_>],
    decode: impl Fn([u8; N]) -> f64,
    encode: impl Fn(f64) -> [u8; N],
) -> Result<(), Fault> {
    let read = |index: usize| {
        let operand = regions[index];
        if overlap(&operand.addresses(), &regions[2].addresses()) {
            return Err(Fault::new(Cause::Race, "the result overlaps an operand"));
        }
        if let Some(byte) = operand.initialised.into_iter().flatten().position(|flag| !flag.get()) {
            let text = format!("element {} of operand {index} is uninitialised", byte / N);
            return Err(Fault::new(Cause::Uninitialised, text));
        }
        let elements = operand.bytes.as_chunks::<N>().0.iter();
        Ok(elements.map(|bytes| decode(bytes.each_ref().map(Cell::get))).collect::<Vec<_>>())
    };
    let (first, second, result) = (read(0)?, read(1)?, regions[2]);
    let sums = ferrox_interp::correlate(correlation, &first, &second);
    result.bytes.iter().zip(sums.into_iter().flat_map(encode)).for_each(|(cell, byte)| cell.set(byte));
    result.initialised.into_iter().flatten().for_each(|flag| flag.set(true));
    Ok(())
}
