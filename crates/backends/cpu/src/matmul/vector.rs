//! The few vector operations that matmuls need, for each family of processors.

use std::ops::{Add, Mul};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A float in memory, or a quantised weight that is read as one.
pub trait Element: Copy + Default + Send + Sync + 'static {
    /// The type in which a matmul of these accumulates.
    type Accumulator: Element<Accumulator = Self::Accumulator>
        + Add<Output = Self::Accumulator>
        + Mul<Output = Self::Accumulator>;
    const IS_ACCUMULATOR: bool = size_of::<Self>() == size_of::<Self::Accumulator>();

    fn widen(self) -> Self::Accumulator;
    fn narrow(accumulators: &[Self::Accumulator], elements: &mut [Self]);
}

/// # Safety
///
/// Its methods may be called only within `enabled`, and that only on a processor that has the instructions.
pub trait Vector: Copy {
    type Lane: Element<Accumulator = Self::Lane>;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Lane>();
    const REGISTERS: usize;

    /// Compiles `work`, which must be inlined, for these vectors.
    unsafe fn enabled(work: impl FnOnce());
    unsafe fn splat(lane: Self::Lane) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The lanes of both in turn.
    unsafe fn zip(self, other: Self) -> [Self; 2];
}

pub trait Load<E>: Vector {
    /// Reads an element for each lane, at any alignment.
    unsafe fn load(source: *const E) -> Self;
}

macro_rules! element {
    ($element:ty, $accumulator:ty, $narrow:ident) => {
        impl Element for $element {
            type Accumulator = $accumulator;

            #[inline(always)]
            fn widen(self) -> $accumulator {
                self.into()
            }

            fn narrow(accumulators: &[$accumulator], elements: &mut [Self]) {
                elements.$narrow(accumulators)
            }
        }
    };
}

element!(f64, f64, copy_from_slice);
element!(f32, f32, copy_from_slice);
element!(bf16, f32, convert_from_f32_slice);
element!(f16, f32, convert_from_f32_slice);

impl Element for i8 {
    type Accumulator = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    fn narrow(accumulators: &[f32], elements: &mut [Self]) {
        elements.iter_mut().zip(accumulators).for_each(|(element, &sum)| *element = sum as i8)
    }
}

/// Arrays of 128 bits, which the Rust compiler keeps in the vectors that every processor has: NEON's, or SSE2's.
macro_rules! baseline {
    ($lane:ty, $lanes:literal) => {
        impl Vector for [$lane; $lanes] {
            type Lane = $lane;
            const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };

            #[inline(never)]
            unsafe fn enabled(work: impl FnOnce()) {
                work()
            }

            #[inline(always)]
            unsafe fn splat(lane: $lane) -> Self {
                [lane; $lanes]
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                std::array::from_fn(|i| self[i] + other[i])
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                std::array::from_fn(|i| match cfg!(target_arch = "aarch64") {
                    true => self[i].mul_add(factor[i], addend[i]),
                    false => self[i] * factor[i] + addend[i],
                })
            }

            #[inline(always)]
            unsafe fn zip(self, other: Self) -> [Self; 2] {
                [0, $lanes / 2].map(|half| std::array::from_fn(|i| [self, other][i % 2][half + i / 2]))
            }
        }

        impl<E: Element<Accumulator = $lane>> Load<E> for [$lane; $lanes] {
            #[inline(always)]
            unsafe fn load(source: *const E) -> Self {
                // SAFETY: the caller has an element for each lane there.
                unsafe { source.cast::<[E; $lanes]>().read() }.map(E::widen)
            }
        }
    };
}

baseline!(f32, 4);
baseline!(f64, 2);

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::{Load, Vector, bf16, f16};

    pub fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    }

    pub fn has_avx512() -> bool {
        has_avx2() && is_x86_feature_detected!("avx512f")
    }

    macro_rules! vector {
        (
            $vector:ty, $lane:ty, $features:literal, $registers:literal, $splat:ident, $add:ident, $mul_add:ident,
            zip($x:ident, $y:ident) $zip:block
            $(load($source:ident: $element:ty) $load:block)*
        ) => {
            impl Vector for $vector {
                type Lane = $lane;
                const REGISTERS: usize = $registers;

                #[target_feature(enable = $features)]
                unsafe fn enabled(work: impl FnOnce()) {
                    work()
                }

                #[inline(always)]
                unsafe fn splat(lane: $lane) -> Self {
                    // SAFETY: the caller has found the instructions.
                    unsafe { $splat(lane) }
                }

                #[inline(always)]
                unsafe fn add(self, other: Self) -> Self {
                    // SAFETY: as above.
                    unsafe { $add(self, other) }
                }

                #[inline(always)]
                unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                    // SAFETY: as above.
                    unsafe { $mul_add(self, factor, addend) }
                }

                #[inline(always)]
                unsafe fn zip(self, $y: Self) -> [Self; 2] {
                    let $x = self;
                    // SAFETY: as above.
                    unsafe { $zip }
                }
            }

            $(impl Load<$element> for $vector {
                #[inline(always)]
                unsafe fn load($source: *const $element) -> Self {
                    // SAFETY: the caller has found the instructions, and has an element for each lane there.
                    unsafe { $load }
                }
            })*
        };
    }

    vector! {
        __m512, f32, "avx512f", 32, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps,
        zip(x, y) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(x, low, y), _mm512_permutex2var_ps(x, high, y)]
        }
        load(source: f32) { _mm512_loadu_ps(source) }
        load(source: i8) { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source.cast()))) }
        load(source: f16) { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) }
        load(source: bf16) {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))))
        }
    }

    vector! {
        __m512d, f64, "avx512f", 32, _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd,
        zip(x, y) {
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            [_mm512_permutex2var_pd(x, low, y), _mm512_permutex2var_pd(x, high, y)]
        }
        load(source: f64) { _mm512_loadu_pd(source) }
    }

    vector! {
        __m256, f32, "avx2,fma,f16c", 16, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps,
        zip(x, y) {
            let (low, high) = (_mm256_unpacklo_ps(x, y), _mm256_unpackhi_ps(x, y));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
        load(source: f32) { _mm256_loadu_ps(source) }
        load(source: i8) { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source.cast()))) }
        load(source: f16) { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) }
        load(source: bf16) {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()))))
        }
    }

    vector! {
        __m256d, f64, "avx2,fma,f16c", 16, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd,
        zip(x, y) {
            let (low, high) = (_mm256_unpacklo_pd(x, y), _mm256_unpackhi_pd(x, y));
            [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
        }
        load(source: f64) { _mm256_loadu_pd(source) }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: neither instruction faults or changes anything.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
