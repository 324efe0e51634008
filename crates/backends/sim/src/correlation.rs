//! Library convolutions, as plain loops.

use std::cell::Cell;

use ferrox_ir::ElementType::{Bf16, F16, F32};
use ferrox_ir::{Correlation, Sought};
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
    let mut sums = vec![0.0; result.bytes.len() / N];
    match correlation.sought {
        Sought::Input => for_each_tie(correlation, |i, k, o| sums[i] += first[k] * second[o]),
        Sought::Kernel => for_each_tie(correlation, |i, k, o| sums[k] += first[i] * second[o]),
        Sought::Output => for_each_tie(correlation, |i, k, o| sums[o] += first[i] * second[k]),
    }
    result.bytes.iter().zip(sums.into_iter().flat_map(encode)).for_each(|(cell, byte)| cell.set(byte));
    result.initialised.into_iter().flatten().for_each(|flag| flag.set(true));
    Ok(())
}

/// Calls `visit` with the offsets of an input, a kernel and an output element, for all that are tied together.
fn for_each_tie(correlation: &Correlation, mut visit: impl FnMut(usize, usize, usize)) {
    let &Correlation { batch, groups, inputs, outputs, .. } = correlation;
    let mut places: Vec<_> = (0..batch).map(|image| [image, 0, image]).collect();
    for (axis, &size) in correlation.window.iter().zip(&correlation.sizes) {
        let (positions, outer) = (axis.positions(size), std::mem::take(&mut places));
        for (position, tap) in (0..positions).flat_map(|position| (0..axis.size).map(move |tap| (position, tap))) {
            let source = (position * axis.stride + tap * axis.dilation).checked_sub(axis.padding.low as usize);
            let Some(source) = source.filter(|&source| source < size) else { continue };
            places.extend(
                outer.iter().map(|[i, k, o]| [i * size + source, k * axis.size + tap, o * positions + position]),
            );
        }
    }
    let taps: usize = correlation.window.iter().map(|axis| axis.size).product();
    for [source, tap, position] in places {
        for output in 0..groups * outputs {
            let (input, kernel) = ((source * groups + output / outputs) * inputs, (output * taps + tap) * inputs);
            (0..inputs)
                .for_each(|feature| visit(input + feature, kernel + feature, position * groups * outputs + output));
        }
    }
}
