//! Elementary functions on vectors. Each lane's result depends on that lane alone.
//!
//! The polynomials are minimax fits, highest power first. `tests/math.rs` holds each function to the bound that its
//! doc states, in units in the last place (ulp) of the exact result, on every instruction set.

use std::f32::consts::{FRAC_2_PI, FRAC_PI_2, FRAC_PI_4, LOG2_E, SQRT_2};

use super::{MAX_LANES, Simd, WHOLE};

const SIGN: u32 = 1 << 31;
/// ln 2, split so that the high part times any exponent is exact.
const LN_2: [f32; 2] = [0.693_145_75, 1.428_606_8e-6];

/// `(e^x - 1 - x) / x²`, within ln 2 / 2 of zero.
const EXP_TAIL: [f32; 5] = [1.381_455_9e-3, 8.368_735e-3, 4.166_839e-2, 1.666_652_1e-1, 4.999_999_4e-1];

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

/// `-x`.
#[inline(always)]
pub fn neg<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.bits_xor(x, simd.splat_bits(SIGN))
}

/// `|x|`.
#[inline(always)]
pub fn abs<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.bits_and(x, simd.splat_bits(!SIGN))
}

/// `x`, negated where the sign bit of `by` is set.
#[inline(always)]
fn flip_sign<S: Simd>(simd: S, x: S::Vector, by: S::Vector) -> S::Vector {
    simd.bits_xor(x, simd.bits_and(by, simd.splat_bits(SIGN)))
}

/// The larger of the two, or NaN if either is.
#[inline(always)]
pub fn maximum<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(a, a), simd.max(a, b), a)
}

/// The smaller of the two, or NaN if either is.
#[inline(always)]
pub fn minimum<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(a, a), simd.min(a, b), a)
}

/// e to the power `x + correction`, where the correction is tiny.
#[inline(always)]
fn exp_of_sum<S: Simd>(simd: S, x: S::Vector, correction: Option<S::Vector>) -> S::Vector {
    // The order of the operands keeps NaN.
    let x = simd.min(simd.splat(89.0), simd.max(simd.splat(-105.0), x));
    let power = simd.round(simd.mul(x, simd.splat(LOG2_E)));
    let mut rest = simd.mul_add(power, simd.splat(-LN_2[1]), simd.mul_add(power, simd.splat(-LN_2[0]), x));
    if let Some(correction) = correction {
        rest = simd.add(rest, correction);
    }
    let tail = polynomial(simd, rest, EXP_TAIL);
    simd.scale(simd.add(simd.mul_add(tail, simd.mul(rest, rest), rest), simd.splat(1.0)), power)
}

/// `e^x`, within 1.5 ulp.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    exp_of_sum(simd, x, None)
}

/// `e^x` for `x` up to 0, within 1.5 ulp. Below -60 it is 0: such a weight changes no sum, and its products would be
/// subnormal and slow.
#[inline(always)]
pub fn decay<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let is_tiny = simd.less(x, simd.splat(-60.0));
    let bias = simd.splat(WHOLE + 127.0);
    let x = simd.max(simd.splat(-60.0), x);
    let exponent = simd.mul_add(x, simd.splat(LOG2_E), bias);
    let power = simd.sub(exponent, bias);
    let rest = simd.mul_add(power, simd.splat(-LN_2[1]), simd.mul_add(power, simd.splat(-LN_2[0]), x));
    let less_one = simd.mul_add(polynomial(simd, rest, EXP_TAIL), simd.mul(rest, rest), rest);
    let scale = simd.select(is_tiny, simd.splat(0.0), simd.shift_left(exponent, 23));
    simd.mul_add(less_one, scale, scale)
}

/// `2^-shift (e^x + 1)`, in fewer steps than [`exp`] takes. The first term must be normal, or else from 2^127.5 to
/// 2^128.5, which gives infinity.
#[inline(always)]
fn one_plus_exp<S: Simd>(simd: S, x: S::Vector, shift: u32) -> S::Vector {
    let bias = simd.splat(WHOLE + (127 - shift) as f32);
    let exponent = simd.mul_add(x, simd.splat(LOG2_E), bias);
    let power = simd.sub(exponent, bias);
    let rest = simd.mul_add(power, simd.splat(-LN_2[1]), simd.mul_add(power, simd.splat(-LN_2[0]), x));
    let one = simd.splat(1.0);
    let mantissa = simd.mul_add(simd.mul_add(polynomial(simd, rest, EXP_TAIL), rest, one), rest, one);
    simd.mul_add(mantissa, simd.shift_left(exponent, 23), simd.splat_bits((127 - shift) << 23))
}

/// For a positive finite `x`, the `(f, e)` with `x = (1 + f) * 2^e` and `1 + f` between √½ and √2.
#[inline(always)]
fn split_exponent<S: Simd>(simd: S, x: S::Vector) -> (S::Vector, S::Vector) {
    let subnormal = simd.less(x, simd.splat(f32::MIN_POSITIVE));
    let x = simd.select(subnormal, simd.mul(x, simd.splat(16_777_216.0)), x);
    let bias = simd.select(subnormal, simd.splat(127.0 + 24.0), simd.splat(127.0));
    // Adding the distance from √½ to 1 carries into the exponent just where the mantissa reaches √2.
    let root_half = (SQRT_2 / 2.0).to_bits();
    let shifted = simd.bits_add(x, simd.splat_bits(1f32.to_bits() - root_half));
    let mantissa = simd.bits_add(simd.bits_and(shifted, simd.splat_bits(0x7F_FFFF)), simd.splat_bits(root_half));
    (simd.sub(mantissa, simd.splat(1.0)), simd.sub(simd.int_to_float(simd.shift_right(shifted, 23)), bias))
}

/// `finite` where `x` is positive and finite, and elsewhere what its logarithm is.
#[inline(always)]
fn ln_special_cases<S: Simd>(simd: S, x: S::Vector, finite: S::Vector) -> S::Vector {
    let zero = simd.splat(0.0);
    let not_positive = simd.select(simd.equal(x, zero), simd.splat(f32::NEG_INFINITY), simd.splat(f32::NAN));
    simd.select(simd.less(zero, x), simd.select(simd.less(x, simd.splat(f32::INFINITY)), finite, x), not_positive)
}

/// `ln(x) + correction`, where the correction is tiny.
#[inline(always)]
fn ln_plus<S: Simd>(simd: S, x: S::Vector, correction: S::Vector) -> S::Vector {
    const TAIL: [f32; 9] = [
        -7.632_272e-2,
        1.276_085_5e-1,
        -1.316_063_6e-1,
        1.420_188_2e-1,
        -1.662_332_7e-1,
        2.000_122e-1,
        -2.500_082_3e-1,
        3.333_333e-1,
        -0.5,
    ];
    let (fraction, exponent) = split_exponent(simd, x);
    let small = simd.mul_add(exponent, simd.splat(LN_2[1]), correction);
    let small = simd.mul_add(polynomial(simd, fraction, TAIL), simd.mul(fraction, fraction), small);
    ln_special_cases(simd, x, simd.mul_add(exponent, simd.splat(LN_2[0]), simd.add(fraction, small)))
}

/// The natural logarithm, within 1.5 ulp.
#[inline(always)]
pub fn ln<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    ln_plus(simd, x, simd.splat(0.0))
}

/// The logarithm to the base 2, within 3 ulp, and exact at powers of two.
#[inline(always)]
pub fn log2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (fraction, exponent) = split_exponent(simd, x);
    let of_mantissa = ln(simd, simd.add(fraction, simd.splat(1.0)));
    ln_special_cases(simd, x, simd.mul_add(of_mantissa, simd.splat(LOG2_E), exponent))
}

/// `ln(1 + x)`, within 2 ulp.
#[inline(always)]
pub fn ln_1p<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let one = simd.splat(1.0);
    let sum = simd.add(x, one);
    let lost = simd.sub(x, simd.sub(sum, one));
    simd.select(simd.equal(sum, one), x, ln_plus(simd, sum, simd.div(lost, sum)))
}

/// The hyperbolic tangent, within 2 ulp.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const NEAR_ZERO: [f32; 5] = [-5.717_044_7e-3, 2.065_058_6e-2, -5.374_349_7e-2, 1.333_149_1e-1, -3.333_328_4e-1];
    let size = abs(simd, x);
    let square = simd.mul(x, x);
    let one = simd.splat(1.0);
    let near = simd.mul_add(simd.mul(polynomial(simd, square, NEAR_ZERO), square), size, size);
    // Beyond 10 the result is 1, and stopping there keeps subnormals out of the division.
    let growth = one_plus_exp(simd, simd.min(simd.splat(20.0), simd.add(size, size)), 0);
    let far = simd.sub(one, simd.div(simd.splat(2.0), growth));
    flip_sign(simd, simd.select(simd.less(size, simd.splat(0.625)), near, far), x)
}

/// `1 / (1 + e^-x)`, within 3 ulp.
#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Both sides of the fraction are scaled down, so that the divisor overflows only where the result rounds to zero.
    const SHIFT: u32 = 24;
    let exponent = simd.min(simd.splat(105.3), simd.max(simd.splat(-20.0), neg(simd, x)));
    simd.div(simd.splat_bits((127 - SHIFT) << 23), one_plus_exp(simd, exponent, SHIFT))
}

/// The error function, within 2 ulp.
#[inline(always)]
pub fn erf<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const NEAR_ZERO: [f32; 7] =
        [7.889_123e-5, -8.020_842e-4, 5.189_535_7e-3, -2.685_444_4e-2, 1.128_36e-1, -3.761_262_6e-1, 1.283_791_7e-1];
    // ln(erfc(1 + t)) for t up to 3, where erf has reached 1.
    const LN_ERFC: [f32; 8] = [
        -1.940_242_9e-5,
        2.773_855_8e-4,
        -1.988_318_3e-3,
        1.002_514_6e-2,
        -4.155_431e-2,
        -8.431_088_3e-1,
        -2.638_967_5,
        -1.849_605_6,
    ];
    let size = abs(simd, x);
    let one = simd.splat(1.0);
    let near = simd.mul_add(polynomial(simd, simd.mul(x, x), NEAR_ZERO), size, size);
    let far = simd.sub(one, exp(simd, polynomial(simd, simd.min(simd.splat(3.0), simd.sub(size, one)), LN_ERFC)));
    flip_sign(simd, simd.select(simd.less(size, one), near, far), x)
}

/// The sine of `x` plus so many quarter turns. `exact` serves the lanes that are too large to reduce in `f32`.
#[inline(always)]
fn shifted_sin<S: Simd>(simd: S, x: S::Vector, quarter_turns: u32, exact: fn(f64) -> f64) -> S::Vector {
    // π/2 in parts of 11 bits, whose products with the number of quarter turns are exact up to the limit.
    const HALF_PI: [f32; 4] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_283e-12];
    const LIMIT: f32 = 8192.0;
    let turns = simd.round(simd.mul(x, simd.splat(FRAC_2_PI)));
    let mut rest = x;
    for part in HALF_PI {
        rest = simd.mul_add(turns, simd.splat(-part), rest);
    }
    let square = simd.mul(rest, rest);
    let sine = polynomial(simd, square, [-1.951_044_8e-4, 8.332_129e-3, -1.666_665_4e-1]);
    let sine = simd.mul_add(simd.mul(sine, square), rest, rest);
    let sine = simd.select(simd.equal(x, simd.splat(0.0)), x, sine);
    let cosine = polynomial(simd, square, [2.443_076_7e-5, -1.388_730_2e-3, 4.166_664_6e-2, -0.5, 1.0]);
    let quadrant = simd.bits_add(simd.float_to_int(turns), simd.splat_bits(quarter_turns));
    let even = simd.equal(simd.int_to_float(simd.bits_and(quadrant, simd.splat_bits(1))), simd.splat(0.0));
    let result = flip_sign(simd, simd.select(even, sine, cosine), simd.shift_left(quadrant, 30));

    let large = simd.less(simd.splat(LIMIT), abs(simd, x));
    if !simd.any(large) {
        return result;
    }
    let mut lanes = [0.0; MAX_LANES];
    simd.store(x, &mut lanes);
    lanes[..S::LANES].iter_mut().for_each(|lane| *lane = exact(f64::from(*lane)) as f32);
    simd.select(large, simd.load(&lanes), result)
}

/// The sine, within 3 ulp or 2⁻⁴⁰, whichever is more.
#[inline(always)]
pub fn sin<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    shifted_sin(simd, x, 0, f64::sin)
}

/// The cosine, within 3 ulp or 2⁻⁴⁰, whichever is more.
#[inline(always)]
pub fn cos<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    shifted_sin(simd, x, 1, f64::cos)
}

/// The arc tangent, within 3 ulp.
#[inline(always)]
pub fn atan<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let size = abs(simd, x);
    let one = simd.splat(1.0);
    // Turning back by an eighth or a quarter of a circle leaves a tangent of at most tan(π/8).
    let is_middle = simd.less(simd.splat(SQRT_2 - 1.0), size);
    let is_far = simd.less(simd.splat(SQRT_2 + 1.0), size);
    let rise = simd.select(is_far, simd.splat(-1.0), simd.select(is_middle, simd.sub(size, one), size));
    let rest = simd.div(rise, simd.select(is_far, size, simd.select(is_middle, simd.add(size, one), one)));
    let turned =
        simd.select(is_far, simd.splat(FRAC_PI_2), simd.select(is_middle, simd.splat(FRAC_PI_4), simd.splat(0.0)));
    let square = simd.mul(rest, rest);
    let tail = polynomial(simd, square, [8.060_23e-2, -1.387_982_7e-1, 1.997_792_4e-1, -3.333_295_6e-1]);
    flip_sign(simd, simd.add(turned, simd.mul_add(simd.mul(tail, square), rest, rest)), x)
}

/// The rounded product, and what rounding lost.
#[inline(always)]
fn exact_product<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> (S::Vector, S::Vector) {
    let product = simd.mul(a, b);
    if S::FUSED {
        return (product, simd.mul_add(a, b, neg(simd, product)));
    }
    let upper_bits = simd.splat_bits(0xFFFF_F000);
    let a_high = simd.bits_and(a, upper_bits);
    let b_high = simd.bits_and(b, upper_bits);
    let a_low = simd.sub(a, a_high);
    let b_low = simd.sub(b, b_high);
    let lost = simd.mul_add(a_high, b_low, simd.mul_add(a_high, b_high, neg(simd, product)));
    (product, simd.mul_add(a_low, b_low, simd.mul_add(a_low, b_high, lost)))
}

/// The rounded sum, and what rounding lost. `large` must be zero or have the higher exponent.
#[inline(always)]
fn exact_sum<S: Simd>(simd: S, large: S::Vector, small: S::Vector) -> (S::Vector, S::Vector) {
    let sum = simd.add(large, small);
    (sum, simd.sub(small, simd.sub(sum, large)))
}

/// The logarithm of a positive finite number as a sum of two `f32`, from `ln(1 + f) = 2 atanh(f / (2 + f))`.
#[inline(always)]
fn precise_ln<S: Simd>(simd: S, x: S::Vector) -> (S::Vector, S::Vector) {
    let (fraction, exponent) = split_exponent(simd, x);
    let (divisor, divisor_lost) = exact_sum(simd, simd.splat(2.0), fraction);
    let ratio = simd.div(fraction, divisor);
    let (back, back_lost) = exact_product(simd, ratio, divisor);
    let remainder = simd.sub(simd.sub(simd.sub(fraction, back), back_lost), simd.mul(ratio, divisor_lost));
    let ratio_lost = simd.div(remainder, divisor);

    let square = simd.mul(ratio, ratio);
    let series = polynomial(simd, square, [2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let (high, lost) = exact_sum(simd, simd.mul(exponent, simd.splat(LN_2[0])), simd.add(ratio, ratio));
    let low = simd.mul_add(ratio_lost, simd.mul_add(square, simd.splat(2.0), simd.splat(2.0)), lost);
    let low = simd.mul_add(simd.mul(series, square), ratio, simd.mul_add(exponent, simd.splat(LN_2[1]), low));
    exact_sum(simd, high, low)
}

/// `x` to the power `y`, within 4 ulp, with the special cases of [`f32::powf`].
#[inline(always)]
pub fn pow<S: Simd>(simd: S, x: S::Vector, y: S::Vector) -> S::Vector {
    let size = abs(simd, x);
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    let (high, low) = precise_ln(simd, size);
    let (product, lost) = exact_product(simd, y, ln_special_cases(simd, size, high));
    let in_range = simd.less(abs(simd, product), simd.splat(128.0));
    let result = exp_of_sum(simd, product, Some(simd.select(in_range, simd.mul_add(y, low, lost), zero)));
    let result = simd.select(simd.equal(size, one), one, result);

    let whole = simd.equal(simd.round(y), y);
    let half = simd.mul(y, simd.splat(0.5));
    let odd = simd.both(whole, simd.not(simd.equal(simd.round(half), half)));
    let result = simd.select(odd, flip_sign(simd, result, x), result);
    let negative = simd.both(simd.less(x, zero), simd.less(simd.splat(f32::NEG_INFINITY), x));
    let result = simd.select(simd.both(negative, simd.not(whole)), simd.splat(f32::NAN), result);
    simd.select(simd.equal(y, zero), one, result)
}
