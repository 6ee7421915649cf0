//! Sixteen lanes and `dpbf16` made of AVX2, so that the kernels' AVX-512 shapes can be tested on any x86 machine.

use super::{Avx2, Simd, sealed::Sealed};

type Pair = [<Avx2 as Simd>::Vector; 2];

/// Stands in for AVX-512.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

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
    pub fn dot_pairs(self, a: Pair, b: Pair, sum: Pair) -> Pair {
        let (simd, upper) = (self.0, self.0.splat_bits(0xFFFF_0000));
        let sum = simd.mul_add(simd.bits_and(a, upper), simd.bits_and(b, upper), sum);
        simd.mul_add(simd.shift_left(a, 16), simd.shift_left(b, 16), sum)
    }
}

macro_rules! halves {
    (lanes: $($name:ident($($argument:ident),*)),*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Pair),*) -> Pair {
            [self.0.$name($($argument[0]),*), self.0.$name($($argument[1]),*)]
        }
    )*};
    (memory: $($load:ident $store:ident $type:ty),*) => {$(
        #[inline(always)]
        fn $load(self, source: &[$type]) -> Pair {
            [self.0.$load(source), self.0.$load(&source[source.len().min(8)..])]
        }
        #[inline(always)]
        fn $store(self, vector: Pair, target: &mut [$type]) {
            let (low, high) = target.split_at_mut(target.len().min(8));
            self.0.$store(vector[0], low);
            self.0.$store(vector[1], high);
        }
    )*};
}

impl Sealed for Avx512 {}

impl Simd for Avx512 {
    type Vector = Pair;
    type Mask = Pair;
    const LANES: usize = 16;
    const FUSED: bool = true;

    halves!(lanes: add(a, b), sub(a, b), mul(a, b), div(a, b), mul_add(a, b, c), sqrt(a), max(a, b), min(a, b),
        round(a), floor(a), less(a, b), less_equal(a, b), equal(a, b), both(a, b), either(a, b), not(a),
        select(mask, a, b), bits_and(a, b), bits_or(a, b), bits_xor(a, b), bits_add(a, b), float_to_int(a),
        int_to_float(a));
    halves!(memory: load store f32, load_u16 store_u16 u16, load_u8 store_u8 u8, load_f16 store_f16 u16);

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enable(work)
    }
    #[inline(always)]
    fn splat(self, value: f32) -> Pair {
        [self.0.splat(value); 2]
    }
    #[inline(always)]
    fn any(self, a: Pair) -> bool {
        self.0.any(self.0.either(a[0], a[1]))
    }
    #[inline(always)]
    fn interleave(self, a: Pair, b: Pair) -> (Pair, Pair) {
        (self.0.interleave(a[0], b[0]).into(), self.0.interleave(a[1], b[1]).into())
    }
    #[inline(always)]
    fn shift_left(self, a: Pair, count: u32) -> Pair {
        [self.0.shift_left(a[0], count), self.0.shift_left(a[1], count)]
    }
    #[inline(always)]
    fn shift_right(self, a: Pair, count: u32) -> Pair {
        [self.0.shift_right(a[0], count), self.0.shift_right(a[1], count)]
    }
}
