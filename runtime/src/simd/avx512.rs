//! Sixteen lanes with AVX-512.

use std::arch::x86_64::*;

use bytemuck::cast;
use once_cell::sync::Lazy;

use super::dot::PairSums;
use super::{Bytes, Simd, intrinsics, sealed::Sealed};

/// Proof that the CPU has AVX-512 F, BW, DQ and VL.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = super::Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }
}

/// Proof that the CPU also has `dpbf16`.
#[derive(Clone, Copy, Debug)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// Whether `dpbf16` issues as often as an `f32` multiply-add. It does on AMD's cores, and a quarter as often on Intel's.
    pub(crate) fn has_full_rate(self) -> bool {
        // `cpuid` traps in a virtual machine, so it is asked once. The vendor's name starts in EBX.
        static IS_AMD: Lazy<bool> = Lazy::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
        *IS_AMD
    }

    /// The plain AVX-512 handle.
    #[inline(always)]
    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// As [`Simd::enable`], with `dpbf16` too.
    #[inline(always)]
    pub fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(work) }
    }

    /// Adds to each lane of `sum` the two products of the pairs of bf16 in that lane of `a` and `b`.
    #[inline(always)]
    pub fn dot_pairs(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_dpbf16_ps(sum, cast(a), cast(b)) }
    }
}

/// The lanes that a slice of this length covers.
#[inline(always)]
fn lanes(length: usize) -> __mmask16 {
    ((1u32 << length.min(16)) - 1) as __mmask16
}

/// Defines a load and a store of up to 16 elements. Whole vectors go without a mask, which is cheaper.
macro_rules! memory_access {
    ($load:ident, $store:ident, $element:ty, $register:ty, $masked_load:ident, $masked_store:ident) => {
        #[inline(always)]
        fn $load(self, source: &[$element]) -> $register {
            match source.first_chunk::<16>() {
                Some(whole) => cast(*whole),
                // SAFETY: `self` proves the instruction, and the mask keeps it inside the slice.
                None => unsafe { $masked_load(lanes(source.len()), source.as_ptr().cast()) },
            }
        }

        #[inline(always)]
        fn $store(self, register: $register, target: &mut [$element]) {
            match target.first_chunk_mut::<16>() {
                Some(whole) => *whole = cast(register),
                // SAFETY: `self` proves the instruction, and the mask keeps it inside the slice.
                None => unsafe { $masked_store(target.as_mut_ptr().cast(), lanes(target.len()), register) },
            }
        }
    };
}

impl Avx512 {
    memory_access!(read_16, write_16, u16, __m256i, _mm256_maskz_loadu_epi16, _mm256_mask_storeu_epi16);
    memory_access!(read_8, write_8, u8, __m128i, _mm_maskz_loadu_epi8, _mm_mask_storeu_epi8);

    intrinsics! {
        fn widen_16(a: __m256i) -> __m512 = cast(_mm512_cvtepu16_epi32(a));
        fn narrow_16(a: __m512) -> __m256i = _mm512_cvtepi32_epi16(cast(a));
        fn widen_8(a: __m128i) -> __m512 = cast(_mm512_cvtepu8_epi32(a));
        fn narrow_8(a: __m512) -> __m128i = _mm512_cvtepi32_epi8(cast(a));
        fn widen_f16(a: __m256i) -> __m512 = _mm512_cvtph_ps(a);
        fn narrow_f16(a: __m512) -> __m256i = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
    }
}

const LOW_HALVES: [i32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
const HIGH_HALVES: [i32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];

impl Sealed for Avx512 {}

impl Simd for Avx512 {
    type Vector = __m512;
    type Mask = __mmask16;
    const LANES: usize = 16;
    const FUSED: bool = true;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(work) }
    }

    memory_access!(load, store, f32, __m512, _mm512_maskz_loadu_ps, _mm512_mask_storeu_ps);

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn sqrt(a: __m512) -> __m512 = _mm512_sqrt_ps(a);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn round(a: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        fn floor(a: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a);
        fn scale(a: __m512, power: __m512) -> __m512 = _mm512_scalef_ps(a, power);
        fn less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn less_equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b);
        fn equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        fn both(a: __mmask16, b: __mmask16) -> __mmask16 = _kand_mask16(a, b);
        fn either(a: __mmask16, b: __mmask16) -> __mmask16 = _kor_mask16(a, b);
        fn not(a: __mmask16) -> __mmask16 = _knot_mask16(a);
        fn select(mask: __mmask16, a: __m512, b: __m512) -> __m512 = _mm512_mask_blend_ps(mask, b, a);
        fn interleave(a: __m512, b: __m512) -> (__m512, __m512) =
            (_mm512_permutex2var_ps(a, cast(LOW_HALVES), b), _mm512_permutex2var_ps(a, cast(HIGH_HALVES), b));
        fn bits_and(a: __m512, b: __m512) -> __m512 = _mm512_and_ps(a, b);
        fn bits_or(a: __m512, b: __m512) -> __m512 = _mm512_or_ps(a, b);
        fn bits_xor(a: __m512, b: __m512) -> __m512 = _mm512_xor_ps(a, b);
        fn bits_add(a: __m512, b: __m512) -> __m512 = cast(_mm512_add_epi32(cast(a), cast(b)));
        fn bits_sub(a: __m512, b: __m512) -> __m512 = cast(_mm512_sub_epi32(cast(a), cast(b)));
        fn bits_mul(a: __m512, b: __m512) -> __m512 = cast(_mm512_mullo_epi32(cast(a), cast(b)));
        fn bits_less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmplt_epi32_mask(cast(a), cast(b));
        fn bits_equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmpeq_epi32_mask(cast(a), cast(b));
        fn shift_right_signed(a: __m512, count: u32) -> __m512 = cast(_mm512_srav_epi32(cast(a), cast([count; 16])));
        fn shift_left(a: __m512, count: u32) -> __m512 = cast(_mm512_sllv_epi32(cast(a), cast([count; 16])));
        fn shift_right(a: __m512, count: u32) -> __m512 = cast(_mm512_srlv_epi32(cast(a), cast([count; 16])));
        fn float_to_int(a: __m512) -> __m512 = cast(_mm512_cvtps_epi32(a));
        fn int_to_float(a: __m512) -> __m512 = _mm512_cvtepi32_ps(cast(a));
    }

    #[inline(always)]
    fn any(self, a: __mmask16) -> bool {
        a != 0
    }
    #[inline(always)]
    fn load_u16(self, source: &[u16]) -> __m512 {
        self.widen_16(self.read_16(source))
    }
    #[inline(always)]
    fn store_u16(self, vector: __m512, target: &mut [u16]) {
        self.write_16(self.narrow_16(vector), target);
    }
    #[inline(always)]
    fn load_u8(self, source: &[u8]) -> __m512 {
        self.widen_8(self.read_8(source))
    }
    #[inline(always)]
    fn store_u8(self, vector: __m512, target: &mut [u8]) {
        self.write_8(self.narrow_8(vector), target);
    }
    #[inline(always)]
    fn load_f16(self, source: &[u16]) -> __m512 {
        self.widen_f16(self.read_16(source))
    }
    #[inline(always)]
    fn store_f16(self, vector: __m512, target: &mut [u16]) {
        self.write_16(self.narrow_f16(vector), target);
    }
}

impl Bytes for Avx512 {
    intrinsics! {
        fn multiply_halves(a: __m512, b: __m512) -> __m512 = cast(_mm512_madd_epi16(cast(a), cast(b)));
        fn split_unsigned(a: __m512) -> [__m512; 2] =
            [cast(_mm512_and_si512(cast(a), _mm512_set1_epi16(0xFF))), cast(_mm512_srli_epi16::<8>(cast(a)))];
        fn split_signed(a: __m512) -> [__m512; 2] =
            [cast(_mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(cast(a)))), cast(_mm512_srai_epi16::<8>(cast(a)))];
    }

    #[inline(always)]
    fn settled(self, vector: __m512) -> __m512 {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn settled(mut vector: __m512) -> __m512 {
            // SAFETY: it has no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) vector, options(nostack, preserves_flags)) };
            vector
        }
        // SAFETY: `self` proves that the CPU has the feature.
        unsafe { settled(vector) }
    }
}

impl PairSums for Avx512 {
    intrinsics! {
        fn multiply_bytes(unsigned: __m512, signed: __m512) -> __m512 = cast(_mm512_maddubs_epi16(cast(unsigned), cast(signed)));
        fn add_halves(a: __m512, b: __m512) -> __m512 = cast(_mm512_add_epi16(cast(a), cast(b)));
    }
}
