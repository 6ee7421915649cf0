//! Eight lanes with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::dot::PairSums;
use super::{Bytes, Simd, intrinsics, padded, sealed::Sealed, truncated};

/// Proof that the CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    intrinsics! {
        fn lanes_below(length: usize) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32(length as i32), cast([0, 1, 2, 3, 4, 5, 6, 7]));
        fn widen_16(a: [u16; 8]) -> __m256 = cast(_mm256_cvtepu16_epi32(cast(a)));
        fn narrow_16(a: __m256) -> [u16; 8] =
            cast(_mm_packus_epi32(_mm256_castsi256_si128(cast(a)), _mm256_extracti128_si256::<1>(cast(a))));
        fn widen_8(a: [u8; 8]) -> __m256 = cast(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(cast(a))));
        fn narrow_8(a: [u16; 8]) -> [u8; 8] = cast(_mm_cvtsi128_si64(_mm_packus_epi16(cast(a), cast(a))));
        fn narrow_two(a: __m256, b: __m256) -> [u8; 16] = {
            // Packing works within each half of a register, so the groups of four bytes must be put back in order.
            let halves = _mm256_packus_epi32(cast(a), cast(b));
            let bytes = _mm256_packus_epi16(halves, halves);
            cast(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, cast([0, 4, 1, 5, 0, 0, 0, 0]))))
        };
        fn widen_f16(a: [u16; 8]) -> __m256 = _mm256_cvtph_ps(cast(a));
        fn narrow_f16(a: __m256) -> [u16; 8] = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
    }
}

impl Sealed for Avx2 {}

impl Simd for Avx2 {
    type Vector = __m256;
    type Mask = __m256;
    const LANES: usize = 8;
    const FUSED: bool = true;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load(self, source: &[f32]) -> __m256 {
        match source.first_chunk::<8>() {
            Some(whole) => cast(*whole),
            // SAFETY: `self` proves the instruction, and the mask keeps it inside the slice.
            None => unsafe { _mm256_maskload_ps(source.as_ptr(), self.lanes_below(source.len())) },
        }
    }

    // A masked store is microcoded on AMD, and slower than this copy.
    #[inline(always)]
    fn store(self, vector: __m256, target: &mut [f32]) {
        truncated::<f32, 8>(cast(vector), target);
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn sqrt(a: __m256) -> __m256 = _mm256_sqrt_ps(a);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn round(a: __m256) -> __m256 = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        fn floor(a: __m256) -> __m256 = _mm256_floor_ps(a);
        fn less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn less_equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        fn equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        fn both(a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn either(a: __m256, b: __m256) -> __m256 = _mm256_or_ps(a, b);
        fn not(a: __m256) -> __m256 = _mm256_xor_ps(a, cast([u32::MAX; 8]));
        fn any(a: __m256) -> bool = _mm256_movemask_ps(a) != 0;
        fn select(mask: __m256, a: __m256, b: __m256) -> __m256 = _mm256_blendv_ps(b, a, mask);
        fn interleave(a: __m256, b: __m256) -> (__m256, __m256) = {
            let low = _mm256_unpacklo_ps(a, b);
            let high = _mm256_unpackhi_ps(a, b);
            (_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high))
        };
        fn bits_and(a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn bits_or(a: __m256, b: __m256) -> __m256 = _mm256_or_ps(a, b);
        fn bits_xor(a: __m256, b: __m256) -> __m256 = _mm256_xor_ps(a, b);
        fn bits_add(a: __m256, b: __m256) -> __m256 = cast(_mm256_add_epi32(cast(a), cast(b)));
        fn bits_sub(a: __m256, b: __m256) -> __m256 = cast(_mm256_sub_epi32(cast(a), cast(b)));
        fn bits_mul(a: __m256, b: __m256) -> __m256 = cast(_mm256_mullo_epi32(cast(a), cast(b)));
        fn bits_less(a: __m256, b: __m256) -> __m256 = cast(_mm256_cmpgt_epi32(cast(b), cast(a)));
        fn bits_equal(a: __m256, b: __m256) -> __m256 = cast(_mm256_cmpeq_epi32(cast(a), cast(b)));
        fn shift_right_signed(a: __m256, count: u32) -> __m256 = cast(_mm256_srav_epi32(cast(a), cast([count; 8])));
        fn shift_left(a: __m256, count: u32) -> __m256 = cast(_mm256_sllv_epi32(cast(a), cast([count; 8])));
        fn shift_right(a: __m256, count: u32) -> __m256 = cast(_mm256_srlv_epi32(cast(a), cast([count; 8])));
        fn float_to_int(a: __m256) -> __m256 = cast(_mm256_cvtps_epi32(a));
        fn int_to_float(a: __m256) -> __m256 = _mm256_cvtepi32_ps(cast(a));
    }

    #[inline(always)]
    fn load_u16(self, source: &[u16]) -> __m256 {
        self.widen_16(padded(source))
    }
    #[inline(always)]
    fn store_u16(self, vector: __m256, target: &mut [u16]) {
        truncated(self.narrow_16(vector), target);
    }
    #[inline(always)]
    fn load_u8(self, source: &[u8]) -> __m256 {
        self.widen_8(padded(source))
    }
    #[inline(always)]
    fn store_u8(self, vector: __m256, target: &mut [u8]) {
        truncated(self.narrow_8(self.narrow_16(vector)), target);
    }
    #[inline(always)]
    fn load_f16(self, source: &[u16]) -> __m256 {
        self.widen_f16(padded(source))
    }
    #[inline(always)]
    fn store_f16(self, vector: __m256, target: &mut [u16]) {
        truncated(self.narrow_f16(vector), target);
    }
}

impl Avx2 {
    /// Replaces each byte from 0 to 127 by the exclusive or of some entries of `rows`: those in the column that its
    /// lower four bits name, from the first row to the one that its upper bits name. Other bytes become 0.
    #[inline(always)]
    pub fn fold_rows(self, rows: &[[u8; 16]; 8], bytes: __m256) -> __m256 {
        let mut indices = bytes;
        let mut result = self.splat(0.0);
        for &row in rows {
            result = self.bits_xor(result, self.pick_bytes(row, indices));
            indices = self.sub_bytes(indices, self.splat_bits(0x1010_1010));
        }
        result
    }

    intrinsics! {
        fn pick_bytes(row: [u8; 16], indices: __m256) -> __m256 =
            cast(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(row)), cast(indices)));
        fn sub_bytes(a: __m256, b: __m256) -> __m256 = cast(_mm256_subs_epi8(cast(a), cast(b)));
    }
}

impl Bytes for Avx2 {
    intrinsics! {
        fn multiply_halves(a: __m256, b: __m256) -> __m256 = cast(_mm256_madd_epi16(cast(a), cast(b)));
        fn split_unsigned(a: __m256) -> [__m256; 2] =
            [cast(_mm256_and_si256(cast(a), _mm256_set1_epi16(0xFF))), cast(_mm256_srli_epi16::<8>(cast(a)))];
        fn split_signed(a: __m256) -> [__m256; 2] =
            [cast(_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(cast(a)))), cast(_mm256_srai_epi16::<8>(cast(a)))];
    }

    #[inline(always)]
    fn settled(self, vector: __m256) -> __m256 {
        #[inline]
        #[target_feature(enable = "avx")]
        fn settled(mut vector: __m256) -> __m256 {
            // SAFETY: it has no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
            vector
        }
        // SAFETY: `self` proves that the CPU has the feature.
        unsafe { settled(vector) }
    }

    #[inline(always)]
    fn store_two_u8(self, [first, second]: [__m256; 2], target: &mut [u8]) {
        target[..16].copy_from_slice(&self.narrow_two(first, second));
    }
}

impl PairSums for Avx2 {
    intrinsics! {
        fn multiply_bytes(unsigned: __m256, signed: __m256) -> __m256 = cast(_mm256_maddubs_epi16(cast(unsigned), cast(signed)));
        fn add_halves(a: __m256, b: __m256) -> __m256 = cast(_mm256_add_epi16(cast(a), cast(b)));
    }
}
