//! How the tensor cores' operands are packed in 32-bit words.

use std::array::from_fn;

use ferrox_ir::ElementType;
use ferrox_kernel_ir::MmaInput;
use half::{bf16, f16};

/// The word that `Expr::Fragment` gives.
pub(crate) fn pack(input: MmaInput, low: u32, high: u32) -> u32 {
    let rounded = |bits| u32::from(bf16::from_f32(f32::from_bits(bits)).to_bits());
    match input {
        MmaInput::Tf32 if f32::from_bits(low).is_nan() => f32::NAN.to_bits(),
        MmaInput::Tf32 => (low + 0xfff + (low >> 13 & 1)) & !0x1fff,
        MmaInput::Bf16 => rounded(low) | rounded(high) << 16,
        MmaInput::F16 => low & 0xffff | high << 16,
        _ => unreachable!("a verified fragment has 16 or 32 bits"),
    }
}

/// The values in a word. TF32 has only one, so the second is zero.
pub(crate) fn unpack(input: MmaInput, word: u32) -> [f32; 2] {
    let halves = [word as u16, (word >> 16) as u16];
    match input {
        MmaInput::Tf32 => [f32::from_bits(word & !0x1fff), 0.0],
        MmaInput::Bf16 => halves.map(|half| bf16::from_bits(half).to_f32()),
        MmaInput::F16 => halves.map(|half| f16::from_bits(half).to_f32()),
        _ => unreachable!("a verified fragment has 16 or 32 bits"),
    }
}

/// The values in `words`, of any format.
pub(crate) fn unpack_all(input: MmaInput, words: &[u32]) -> Vec<f32> {
    let float = |element: ElementType, byte: usize| element.float_format().expect("it is a float").decode(byte as u64);
    let values: [f32; 256] = match input {
        MmaInput::Tf32 => return words.iter().map(|&word| unpack(input, word)[0]).collect(),
        MmaInput::Bf16 | MmaInput::F16 => {
            return words.iter().map(|&word| unpack(input, word)).collect::<Vec<_>>().into_flattened();
        }
        MmaInput::E4m3 => from_fn(|byte| float(ElementType::F8E4M3Fn, byte) as f32),
        MmaInput::E5m2 => from_fn(|byte| float(ElementType::F8E5M2, byte) as f32),
        MmaInput::S8 => from_fn(|byte| (byte as i8).into()),
        MmaInput::U8 => from_fn(|byte| byte as f32),
    };
    let unpack = |word: &u32| word.to_le_bytes().map(|byte| values[byte as usize]);
    words.iter().map(unpack).collect::<Vec<_>>().into_flattened()
}
