//! Evaluates the generators Threefry and Philox (Salmon et al., 2011), with their words laid out as in XLA.

use ferrox_ir::{Literal, RngAlgorithm, TensorType};
use itertools::Itertools;

use crate::array::{all_bits, for_each_index, offset};
use crate::number::Bits;

/// The state is a key and then a counter. Types narrower than 32 bits take the low bits of a word each.
pub(crate) fn bits(algorithm: RngAlgorithm, state: &Literal, ty: &TensorType) -> Vec<Literal> {
    let mut words = all_bits(state);
    let (key, wide) = (words[0] as u64, ty.element.bits() == 64);
    let elements = match algorithm {
        RngAlgorithm::ThreeFry => {
            let block = |index: usize| Bits::from(three_fry(key, (words[1] + index as Bits) as u64));
            let (elements, blocks) =
                if wide { ((0..ty.count()).map(block).collect(), ty.count()) } else { paired_words(&ty.dims, block) };
            words[1] += blocks as Bits;
            elements
        }
        RngAlgorithm::Philox => {
            // A state of two words borrows its key for the counter's high half.
            let counter = words[1] | words[2 % words.len()] << 64;
            let per_block = if wide { 2 } else { 4 };
            let element = |i: usize| {
                philox(key, counter.wrapping_add((i / per_block) as Bits)) >> (i % per_block * 128 / per_block)
            };
            let next = counter.wrapping_add(ty.count().div_ceil(per_block) as Bits);
            words.iter_mut().skip(1).zip([next, next >> 64]).for_each(|(word, half)| *word = half);
            (0..ty.count()).map(element).collect_vec()
        }
    };
    vec![Literal::from_bits(state.ty().clone(), words), Literal::from_bits(ty.clone(), elements)]
}

/// The two words of a block are neighbours along the first even axis, or else the first of the longest.
fn paired_words(dims: &[usize], block: impl Fn(usize) -> Bits) -> (Vec<Bits>, usize) {
    let dims = if dims.is_empty() { &[1] } else { dims };
    let longest = dims.iter().position_min_by_key(|&&size| std::cmp::Reverse(size));
    let paired = dims.iter().position(|size| size % 2 == 0).or(longest).unwrap_or(0);
    let (mut blocks, mut words) = (dims.to_vec(), Vec::new());
    blocks[paired] = dims[paired].div_ceil(2);
    for_each_index(dims, |index| {
        let block = block(offset(&blocks, |axis| if axis == paired { index[axis] / 2 } else { index[axis] }));
        words.push(block >> (index[paired] % 2 * 32));
    });
    (words, blocks.iter().product())
}

fn three_fry(key: u64, counter: u64) -> u64 {
    let keys = [key as u32, (key >> 32) as u32, key as u32 ^ (key >> 32) as u32 ^ 0x1BD1_1BDA];
    let (mut low, mut high) = ((counter as u32).wrapping_add(keys[0]), ((counter >> 32) as u32).wrapping_add(keys[1]));
    for group in 1..=5 {
        for rotation in if group % 2 == 1 { [13, 15, 26, 6] } else { [17, 29, 16, 24] } {
            low = low.wrapping_add(high);
            high = high.rotate_left(rotation) ^ low;
        }
        low = low.wrapping_add(keys[group % 3]);
        high = high.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    u64::from(low) | u64::from(high) << 32
}

fn philox(key: u64, counter: u128) -> u128 {
    let (mut x, mut key) = ([0, 32, 64, 96].map(|shift| (counter >> shift) as u32), [key as u32, (key >> 32) as u32]);
    for _ in 0..10 {
        let (p, q) = (u64::from(x[0]) * 0xD251_1F53, u64::from(x[2]) * 0xCD9E_8D57);
        x = [(q >> 32) as u32 ^ x[1] ^ key[0], q as u32, (p >> 32) as u32 ^ x[3] ^ key[1], p as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    x.iter().rev().fold(0, |block, &word| block << 32 | u128::from(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_the_published_known_answers() {
        assert_eq!(three_fry(0, 0), 0x99ba4efe_6b200159);
        assert_eq!(three_fry(0x03707344_13198a2e, 0x85a308d3_243f6a88), 0x483df7a0_c4923a9c);
        assert_eq!(philox(0, 0), 0x9b00dbd8_bc57ac4c_e169c58d_6627e8d5);
    }
}
