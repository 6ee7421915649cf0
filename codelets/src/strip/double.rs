//! Scalar code for `f64`, which registers hold as integers.

use crate::expr::{Binary, Comparison};

pub(crate) fn from_bits(bits: i64) -> f64 {
    f64::from_bits(bits as u64)
}

pub(crate) fn to_bits(value: f64) -> i64 {
    value.to_bits() as i64
}

pub(crate) fn binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => a.powf(b),
        Binary::Maximum | Binary::Minimum if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Maximum | Binary::Max => a.max(b),
        Binary::Minimum | Binary::Min => a.min(b),
    }
}

#[inline(always)]
pub(super) fn compare<T: PartialOrd>(op: Comparison, a: T, b: T) -> bool {
    match op {
        Comparison::Less => a < b,
        Comparison::LessEqual => a <= b,
        Comparison::Equal => a == b,
    }
}

/// Rounds to odd: the last bit of the `f32` is set if any bits were lost. Rounding that to a narrower type then gives
/// the same as rounding `value` once.
pub(super) fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs())) | 1)
}
