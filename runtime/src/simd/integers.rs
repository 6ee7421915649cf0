//! Vectors of 32-bit integers.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{MAX_LANES, Simd};

/// [`Simd::LANES`] values of `i32`, with `+`, `-`, `*`, `&`, `|`, `^`, `<<` and `>>`. Arithmetic wraps around, and a
/// shift takes its count modulo 32.
#[derive(Clone, Copy)]
pub struct Integers<S: Simd> {
    simd: S,
    bits: S::Vector,
}

impl<S: Simd> Integers<S> {
    #[inline(always)]
    fn with(self, bits: S::Vector) -> Self {
        Self { simd: self.simd, bits }
    }

    /// `value` in every lane.
    #[inline(always)]
    pub fn splat(simd: S, value: i32) -> Self {
        Self { simd, bits: simd.splat_bits(value as u32) }
    }

    /// The number of each lane: 0, 1, 2 and so on.
    #[inline(always)]
    pub fn lane_numbers(simd: S) -> Self {
        const NUMBERS: [i32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        Self::load(simd, &NUMBERS)
    }

    /// The first elements of `source`, with zeros in the lanes that a short slice does not fill.
    #[inline(always)]
    pub fn load(simd: S, source: &[i32]) -> Self {
        Self { simd, bits: simd.load(cast_slice(source)) }
    }

    /// As [`load`](Self::load), from bytes.
    #[inline(always)]
    pub fn load_bytes(simd: S, source: &[u8]) -> Self {
        Self { simd, bits: simd.load_u8(source) }
    }

    /// Writes as many lanes as fit to the start of `target`.
    #[inline(always)]
    pub fn store(self, target: &mut [i32]) {
        self.simd.store(self.bits, cast_slice_mut(target));
    }

    /// As [`store`](Self::store), for the lowest byte of each lane.
    #[inline(always)]
    pub fn store_bytes(self, target: &mut [u8]) {
        self.simd.store_u8((self & Self::splat(self.simd, 0xFF)).bits, target);
    }

    /// The integer nearest to each float, with ties to even. Outside the range of `i32` it is unspecified.
    #[inline(always)]
    pub fn from_floats(simd: S, floats: S::Vector) -> Self {
        Self { simd, bits: simd.float_to_int(floats) }
    }

    /// The float nearest to each lane.
    #[inline(always)]
    pub fn to_floats(self) -> S::Vector {
        self.simd.int_to_float(self.bits)
    }

    /// The bits of each float.
    #[inline(always)]
    pub fn from_bits(simd: S, floats: S::Vector) -> Self {
        Self { simd, bits: floats }
    }

    /// The floats that have these bits.
    #[inline(always)]
    pub fn to_bits(self) -> S::Vector {
        self.bits
    }

    /// `self < other`.
    #[inline(always)]
    pub fn less(self, other: Self) -> S::Mask {
        self.simd.bits_less(self.bits, other.bits)
    }

    /// `self == other`.
    #[inline(always)]
    pub fn equal(self, other: Self) -> S::Mask {
        self.simd.bits_equal(self.bits, other.bits)
    }

    /// `if mask { a } else { b }`.
    #[inline(always)]
    pub fn select(mask: S::Mask, a: Self, b: Self) -> Self {
        a.with(a.simd.select(mask, a.bits, b.bits))
    }

    /// `>>` as on a `u32`, which shifts zeros in.
    #[inline(always)]
    pub fn shift_right_unsigned(self, count: u32) -> Self {
        self.with(self.simd.shift_right(self.bits, count % 32))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $primitive:ident),*; $($shift_trait:ident $shift:ident $shifter:ident),*) => {
        $(impl<S: Simd> $trait for Integers<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(self.simd.$primitive(self.bits, other.bits))
            }
        })*
        $(impl<S: Simd> $shift_trait<u32> for Integers<S> {
            type Output = Self;

            #[inline(always)]
            fn $shift(self, count: u32) -> Self {
                self.with(self.simd.$shifter(self.bits, count.rem_euclid(32)))
            }
        })*
    };
}
operators! {
    Add add bits_add, Sub sub bits_sub, Mul mul bits_mul, BitAnd bitand bits_and, BitOr bitor bits_or, BitXor bitxor bits_xor;
    Shl shl shift_left, Shr shr shift_right_signed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{first_lanes, load_mask, load_or, max_lanes};
    use crate::{Cpu, with_lanes, with_simd};

    const A: [i32; 16] = [0, 1, -1, i32::MAX, i32::MIN, 7, -300, 0x7FC0_0001, 5, 5, 1 << 30, -9, 255, 256, 3, -77];
    const B: [i32; 16] = [0, -1, -1, 2, -1, 9, 12, 0x7FC0_0001, 5, 6, 4, -10, 1, i32::MIN, 3, 78];

    #[inline(always)]
    fn check<S: Simd>(simd: S) {
        // One lane short, so that the last vector is partial.
        for (a, b) in A[1..].chunks(S::LANES).zip(B[1..].chunks(S::LANES)) {
            let [x, y] = [a, b].map(|lanes| Integers::load(simd, lanes));
            let expect = |got: Integers<S>, formula: fn(i32, i32) -> i32| {
                let mut lanes = vec![0; a.len()];
                got.store(&mut lanes);
                assert_eq!(lanes, Vec::from_iter(a.iter().zip(b).map(|(&a, &b)| formula(a, b))));
            };
            expect(x + y, i32::wrapping_add);
            expect(x - y, i32::wrapping_sub);
            expect(x * y, i32::wrapping_mul);
            expect((x & y) ^ (x | y) << 35, |a, b| (a & b) ^ (a | b) << 3);
            expect(x >> 5, |a, _| a >> 5);
            expect(x.shift_right_unsigned(5), |a, _| (a as u32 >> 5) as i32);
            expect(Integers::select(x.less(y), x, y), i32::min);
            expect(Integers::select(x.equal(y), x, Integers::splat(simd, -4)), |a, b| if a == b { a } else { -4 });
            expect(Integers::from_bits(simd, x.to_floats()), |a, _| (a as f32).to_bits() as i32);
            expect(Integers::from_floats(simd, (x >> 8).to_floats()), |a, _| a >> 8);
            let mut bytes = vec![0; a.len()];
            x.store_bytes(&mut bytes);
            expect(Integers::load_bytes(simd, &bytes), |a, _| a & 0xFF);
        }
        let numbers = Integers::lane_numbers(simd).to_floats();
        let total = |mask| simd.first(simd.sum_lanes(simd.select(mask, numbers, simd.splat(0.0))));
        assert_eq!(total(first_lanes(simd, 3)), 3.0);
        assert_eq!(total(load_mask(simd, &[true, false, true])), 2.0);
        assert_eq!(simd.first(max_lanes(simd, load_or(simd, &[-3.0, -2.0].map(half::bf16::from_f32), -5.0))), -2.0);
    }

    #[test]
    fn every_instruction_set_agrees_with_scalar_code() {
        for cpu in Cpu::all() {
            with_simd!(cpu, |simd| check(simd));
            with_lanes!(cpu, |simd| check(simd));
        }
    }
}
