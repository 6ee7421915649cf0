//! VNNI made of AVX2, so that the kernels for it can be tested on any x86 machine.

use super::{Avx2, Avx512, Bytes, Dot};

/// Stands in for VNNI on vectors of `S`.
#[derive(Clone, Copy, Debug)]
pub struct Simulated<S>(S);

/// Stands in for AVX-VNNI.
pub type AvxVnni = Simulated<Avx2>;
/// Stands in for AVX-512 VNNI.
pub type Avx512Vnni = Simulated<Avx512>;

impl<S> Simulated<S> {
    /// Every CPU has it.
    pub fn detect(simd: S) -> Option<Self> {
        Some(Self(simd))
    }
}

impl<S: Bytes> Dot for Simulated<S> {
    type Simd = S;
    const PRODUCT: crate::ByteProduct = crate::ByteProduct::Quads;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }
}
