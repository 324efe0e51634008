//! The dot instruction of each family of processors, and the choice among them.

use super::block::{Block, compute};

/// [`compute`], for one instruction set.
pub type Kernel = unsafe fn(&Block, &mut [u32]);

/// A vector of 32-bit lanes, each of which holds four bytes or a sum.
///
/// # Safety
///
/// Its methods may be called only on a processor that has the instructions.
pub trait Words: Copy {
    const LANES: usize = size_of::<Self>() / 4;
    /// How `dot_add` reads the bytes of `lhs`. Those of `rhs` are signed.
    const LHS_IS_SIGNED: bool;

    unsafe fn splat(word: u32) -> Self;
    /// Adds to each lane the four products of its bytes in `lhs` and `rhs`. The sum wraps, and nothing saturates.
    unsafe fn dot_add(self, lhs: Self, rhs: Self) -> Self;
}

/// Those that this processor can run, from the fastest.
pub fn kernels() -> impl Iterator<Item = Kernel> {
    #[cfg(target_arch = "x86_64")]
    let special = x86::kernels();
    #[cfg(target_arch = "aarch64")]
    let special = [std::arch::is_aarch64_feature_detected!("dotprod").then_some(arm::Neon::kernel as Kernel)];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let special = [None];
    special.into_iter().flatten().chain([compute::<[u32; 4], 4, 2> as Kernel])
}

impl Words for [u32; 4] {
    const LHS_IS_SIGNED: bool = true;

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn dot_add(mut self, lhs: Self, rhs: Self) -> Self {
        let byte = |word: u32, at: u32| (word >> (8 * at)) as i8 as u32;
        for lane in 0..4 {
            for at in 0..4 {
                self[lane] = self[lane].wrapping_add(byte(lhs[lane], at).wrapping_mul(byte(rhs[lane], at)));
            }
        }
        self
    }
}

/// A tile of `$height` by `$vectors` accumulators must leave registers for a row of the right operand, and one more.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! words {
    (
        $name:ident($vector:ty), $features:literal, $height:literal by $vectors:literal, signed: $is_signed:literal,
        $splat:ident, dot_add($sums:ident, $lhs:ident, $rhs:ident) $dot_add:block
    ) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name($vector);

        impl $name {
            #[target_feature(enable = $features)]
            pub unsafe fn kernel(block: &Block, scratch: &mut [u32]) {
                // SAFETY: the caller's promises are passed on.
                unsafe { compute::<Self, $height, $vectors>(block, scratch) }
            }
        }

        impl Words for $name {
            const LHS_IS_SIGNED: bool = $is_signed;

            #[inline(always)]
            unsafe fn splat(word: u32) -> Self {
                // SAFETY: the caller has found the instructions.
                Self(unsafe { $splat(word.cast_signed()) })
            }

            #[inline(always)]
            unsafe fn dot_add(self, Self($lhs): Self, Self($rhs): Self) -> Self {
                let Self($sums) = self;
                // SAFETY: as above.
                Self(unsafe { $dot_add })
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Block, Kernel, Words, compute};

    pub fn kernels() -> [Option<Kernel>; 3] {
        let has_avx2 = is_x86_feature_detected!("avx2");
        let has_avx512_vnni = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw");
        [
            has_avx512_vnni.then_some(Avx512Vnni::kernel as Kernel),
            (has_avx2 && is_x86_feature_detected!("avxvnni")).then_some(AvxVnni::kernel as Kernel),
            has_avx2.then_some(Avx2::kernel as Kernel),
        ]
    }

    words! {
        Avx512Vnni(__m512i), "avx512vnni,avx512bw", 6 by 4, signed: false, _mm512_set1_epi32,
        dot_add(sums, lhs, rhs) { _mm512_dpbusd_epi32(sums, lhs, rhs) }
    }

    words! {
        AvxVnni(__m256i), "avx2,avxvnni", 6 by 2, signed: false, _mm256_set1_epi32,
        dot_add(sums, lhs, rhs) { _mm256_dpbusd_avx_epi32(sums, lhs, rhs) }
    }

    // AVX2's multiplication of bytes saturates, so the even and the odd bytes are multiplied as 16-bit numbers. The
    // Rust compiler widens each operand once for a whole tile.
    words! {
        Avx2(__m256i), "avx2", 4 by 2, signed: false, _mm256_set1_epi32,
        dot_add(sums, lhs, rhs) {
            let even_rhs = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(rhs));
            let even = _mm256_madd_epi16(_mm256_and_si256(lhs, _mm256_set1_epi16(0xff)), even_rhs);
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(lhs), _mm256_srai_epi16::<8>(rhs));
            _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::{int32x4_t, vdupq_n_s32};
    use std::arch::asm;

    use super::{Block, Words, compute};

    words! {
        Neon(int32x4_t), "neon,dotprod", 6 by 4, signed: true, vdupq_n_s32,
        dot_add(sums, lhs, rhs) { sdot(sums, lhs, rhs) }
    }

    /// Rust's intrinsic for this instruction is not stable.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    fn sdot(mut sums: int32x4_t, lhs: int32x4_t, rhs: int32x4_t) -> int32x4_t {
        // SAFETY: it touches only these registers.
        unsafe {
            asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums, in(vreg) lhs, in(vreg) rhs,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
