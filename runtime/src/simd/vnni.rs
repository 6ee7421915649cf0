//! `vpdpbusd` and `vpdpwssd`, for vectors of both widths.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Avx2, Avx512, Dot, intrinsics};

macro_rules! vnni {
    ($(#[$doc:meta])* $name:ident($simd:ident, $vector:ty): $feature:tt in $features:tt, $bytes:ident, $halves:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name($simd);

        impl $name {
            /// The proof, if this CPU has the extension too.
            pub fn detect(simd: $simd) -> Option<Self> {
                is_x86_feature_detected!($feature).then_some(Self(simd))
            }
        }

        impl Dot for $name {
            type Simd = $simd;
            const PRODUCT: crate::ByteProduct = crate::ByteProduct::Quads;

            #[inline(always)]
            fn simd(self) -> $simd {
                self.0
            }

            #[inline(always)]
            fn enable_dot<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn enabled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` proves that the CPU has these features.
                unsafe { enabled(work) }
            }

            intrinsics! {
                fn dot_bytes(unsigned: $vector, signed: $vector, sum: $vector) -> $vector =
                    cast($bytes(cast(sum), cast(unsigned), cast(signed)));
                fn dot_halves(a: $vector, b: $vector, sum: $vector) -> $vector =
                    cast($halves(cast(sum), cast(a), cast(b)));
            }
        }
    };
}

vnni! {
    /// Proof that the CPU has AVX2 with AVX-VNNI.
    AvxVnni(Avx2, __m256): "avxvnni" in "avx2,fma,f16c,avxvnni", _mm256_dpbusd_avx_epi32, _mm256_dpwssd_avx_epi32
}

vnni! {
    /// Proof that the CPU has AVX-512 with VNNI.
    Avx512Vnni(Avx512, __m512): "avx512vnni" in "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
    _mm512_dpbusd_epi32, _mm512_dpwssd_epi32
}
