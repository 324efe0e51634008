//! A warp's products on the tensor cores.

use ferrox_kernel_ir::{Mma, MmaInput};
use half::{bf16, f16};

use crate::registers::Registers;

/// The word that `Expr::Fragment` gives.
pub(crate) fn fragment(input: MmaInput, low: u32, high: u32) -> u32 {
    let rounded = |bits| u32::from(bf16::from_f32(f32::from_bits(bits)).to_bits());
    match input {
        MmaInput::Tf32 if f32::from_bits(low).is_nan() => f32::NAN.to_bits(),
        MmaInput::Tf32 => (low + 0xfff + (low >> 13 & 1)) & !0x1fff,
        MmaInput::Bf16 => rounded(low) | rounded(high) << 16,
        MmaInput::F16 => low & 0xffff | high << 16,
    }
}

pub(crate) fn values(input: MmaInput, word: u32) -> [f32; 2] {
    let halves = [word as u16, (word >> 16) as u16];
    match input {
        MmaInput::Tf32 => [f32::from_bits(word & !0x1fff), 0.0],
        MmaInput::Bf16 => halves.map(|half| bf16::from_bits(half).to_f32()),
        MmaInput::F16 => halves.map(|half| f16::from_bits(half).to_f32()),
    }
}

/// For the warp whose first thread is `first`.
pub(crate) fn multiply(registers: &Registers, mma: &Mma, first: usize) {
    let line = |words: [_; 2], quad: usize| -> [[f32; 2]; 8] {
        std::array::from_fn(|i| values(mma.input, registers.lanes(words[i / 4])[first + 4 * quad + i % 4].get() as u32))
    };
    let rows: [_; 16] = std::array::from_fn(|row| line([mma.lhs[row / 8], mma.lhs[2 + row / 8]], row % 8));
    let columns: [_; 8] = std::array::from_fn(|column| line(mma.rhs, column));
    for (position, (&result, &addend)) in mma.result.iter().zip(&mma.addend).enumerate() {
        let [result, addend] = [result, addend].map(|reg| &registers.lanes(reg)[first..]);
        for lane in 0..32 {
            let (row, column) = (&rows[lane / 4 + position / 2 * 8], &columns[lane % 4 * 2 + position % 2]);
            let sum: f32 = row.as_flattened().iter().zip(column.as_flattened()).map(|(a, b)| a * b).sum();
            result[lane].set((f32::from_bits(addend[lane].get() as u32) + sum).to_bits().into());
        }
    }
}
