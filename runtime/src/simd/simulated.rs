//! Sixteen lanes and `dpbf16` made of AVX2, so that the kernels' AVX-512 shapes can be tested on any x86 machine.

use super::dot::PairSums;
use super::{Avx2, Bytes, Simd, Twice};

type Vector = <Avx512 as Simd>::Vector;

/// Stands in for AVX-512.
pub type Avx512 = Twice<Avx2>;

/// Stands in for `dpbf16`.
#[derive(Clone, Copy, Debug)]
pub struct Avx512Bf16(Avx512);

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        Avx2::detect().map(Self)
    }
}

impl Avx512Bf16 {
    pub(crate) fn detect() -> Option<Self> {
        Avx512::detect().map(Self)
    }

    /// True, so that the tests reach every use of the instruction.
    pub(crate) fn has_full_rate(self) -> bool {
        true
    }

    /// The rest of the instruction set.
    pub fn simd(self) -> Avx512 {
        self.0
    }

    /// As [`Simd::enable`].
    #[inline(always)]
    pub fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enable(work)
    }

    /// `sum` plus the products of the upper halves, and then of the lower.
    #[inline(always)]
    pub fn dot_pairs(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        let simd = self.0;
        let upper = self.0.splat_bits(0xFFFF_0000);
        let sum = simd.mul_add(simd.bits_and(a, upper), simd.bits_and(b, upper), sum);
        simd.mul_add(simd.shift_left(a, 16), simd.shift_left(b, 16), sum)
    }
}

macro_rules! both_halves {
    ($($name:ident)*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            [self.0.$name(a[0], b[0]), self.0.$name(a[1], b[1])]
        }
    )*};
}

macro_rules! splits {
    ($($name:ident)*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector) -> [Vector; 2] {
            let [low, high] = [self.0.$name(a[0]), self.0.$name(a[1])];
            [[low[0], high[0]], [low[1], high[1]]]
        }
    )*};
}

impl Bytes for Avx512 {
    both_halves!(multiply_halves);
    splits!(split_unsigned split_signed);
}

impl PairSums for Avx512 {
    both_halves!(multiply_bytes add_halves);
}
