//! A warp's matmuls on the tensor cores.

use ferrox_kernel_ir::Mma;

use crate::fragment::unpack;
use crate::registers::Registers;

/// Runs `mma` in the warp whose first thread is `first`.
pub(crate) fn multiply(registers: &Registers, mma: &Mma, first: usize) {
    let line = |words: [_; 2], quad: usize| -> [[f32; 2]; 8] {
        std::array::from_fn(|i| unpack(mma.input, registers.lanes(words[i / 4])[first + 4 * quad + i % 4].get() as u32))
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
