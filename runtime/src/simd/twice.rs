//! Two vectors as one, which interleaves two chains of dependent instructions and hides their latency.

use super::{Simd, sealed};

/// Each lane gets the bits that `S` gives. What passes the lanes through memory, such as a sine, needs `S` to have at most
/// half of [`MAX_LANES`](super::MAX_LANES).
#[derive(Clone, Copy, Debug)]
pub struct Twice<S>(pub S);

impl<S: Simd> sealed::Sealed for Twice<S> {}

macro_rules! halves {
    ($($name:ident($($argument:ident: $kind:ident),* $(; $count:ident)?) -> $result:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::$kind),* $(, $count: u32)?) -> Self::$result {
            [self.0.$name($($argument[0]),* $(, $count)?), self.0.$name($($argument[1]),* $(, $count)?)]
        }
    )*};
}

macro_rules! transfers {
    ($($load:ident $store:ident $element:ty;)*) => {$(
        #[inline(always)]
        fn $load(self, source: &[$element]) -> Self::Vector {
            [self.0.$load(source), self.0.$load(&source[S::LANES.min(source.len())..])]
        }

        #[inline(always)]
        fn $store(self, vector: Self::Vector, target: &mut [$element]) {
            let (low, high) = target.split_at_mut(S::LANES.min(target.len()));
            self.0.$store(vector[0], low);
            self.0.$store(vector[1], high);
        }
    )*};
}

impl<S: Simd> Simd for Twice<S> {
    type Vector = [S::Vector; 2];
    type Mask = [S::Mask; 2];
    const LANES: usize = 2 * S::LANES;
    const FUSED: bool = S::FUSED;

    halves! {
        add(a: Vector, b: Vector) -> Vector;
        sub(a: Vector, b: Vector) -> Vector;
        mul(a: Vector, b: Vector) -> Vector;
        div(a: Vector, b: Vector) -> Vector;
        max(a: Vector, b: Vector) -> Vector;
        min(a: Vector, b: Vector) -> Vector;
        bits_and(a: Vector, b: Vector) -> Vector;
        bits_or(a: Vector, b: Vector) -> Vector;
        bits_xor(a: Vector, b: Vector) -> Vector;
        bits_add(a: Vector, b: Vector) -> Vector;
        bits_sub(a: Vector, b: Vector) -> Vector;
        bits_mul(a: Vector, b: Vector) -> Vector;
        bits_less(a: Vector, b: Vector) -> Mask;
        bits_equal(a: Vector, b: Vector) -> Mask;
        shift_right_signed(a: Vector; count) -> Vector;
        scale(a: Vector, b: Vector) -> Vector;
        sqrt(a: Vector) -> Vector;
        round(a: Vector) -> Vector;
        floor(a: Vector) -> Vector;
        float_to_int(a: Vector) -> Vector;
        int_to_float(a: Vector) -> Vector;
        less(a: Vector, b: Vector) -> Mask;
        less_equal(a: Vector, b: Vector) -> Mask;
        equal(a: Vector, b: Vector) -> Mask;
        both(a: Mask, b: Mask) -> Mask;
        either(a: Mask, b: Mask) -> Mask;
        not(a: Mask) -> Mask;
        mul_add(a: Vector, b: Vector, c: Vector) -> Vector;
        select(mask: Mask, a: Vector, b: Vector) -> Vector;
        shift_left(a: Vector; count) -> Vector;
        shift_right(a: Vector; count) -> Vector;
    }

    transfers! {
        load store f32;
        load_u16 store_u16 u16;
        load_u8 store_u8 u8;
        load_f16 store_f16 u16;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [self.0.splat(value); 2]
    }

    #[inline(always)]
    fn any(self, a: Self::Mask) -> bool {
        self.0.any(self.0.either(a[0], a[1]))
    }

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enable(work)
    }

    #[inline(always)]
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> (Self::Vector, Self::Vector) {
        (self.0.interleave(a[0], b[0]).into(), self.0.interleave(a[1], b[1]).into())
    }
}

/// As [`with_simd`](crate::with_simd), for work on each lane alone. AVX2 takes two vectors at a time.
#[macro_export]
macro_rules! with_lanes {
    ($cpu:expr, |$simd:ident| $body:expr) => {
        match $cpu {
            #[cfg(target_arch = "x86_64")]
            $crate::Cpu::Avx512($simd, _) => $crate::with_simd!(@enable $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Cpu::Avx2(simd) => {
                let $simd = $crate::simd::Twice(simd);
                $crate::with_simd!(@enable $simd, $body)
            }
            $crate::Cpu::Neon($simd) | $crate::Cpu::Simd128($simd) | $crate::Cpu::Portable($simd) => {
                $crate::with_simd!(@enable $simd, $body)
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Portable, Stored};

    #[test]
    fn lanes_keep_their_order() {
        let simd = Twice(Portable);
        let ramp = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
        let mut bytes = [0u8; 7];
        let mut halves = [half::f16::ZERO; 7];
        let mut mixed = [0.0; 8];
        u8::store(simd, simd.load(&ramp), &mut bytes);
        Stored::store(simd, u8::load(simd, &bytes), &mut halves);
        simd.store(simd.interleave(Stored::load(simd, &halves), simd.splat(9.0)).1, &mut mixed);
        assert_eq!(mixed, [5.0, 9.0, 6.0, 9.0, 7.0, 9.0, 0.0, 9.0]);
    }
}
