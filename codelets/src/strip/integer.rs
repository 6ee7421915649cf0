//! One operation on strips of integers or of `f64`. What has no vector code runs here, element by element.

use tilewright_runtime::{Cpu, DType, Result, fail};

use super::double::{self, from_bits, to_bits};
use super::{IntegerRegister, Register, integer_vectors};
use crate::expr::{Binary, BitOp, DoubleOp, IntegerOp, Op, ops::power_of_two};

/// The result's register must differ from those of the arguments.
pub(super) fn execute(
    cpu: Cpu,
    op: IntegerOp,
    floats: &mut [Register],
    integers: &mut [IntegerRegister],
    arguments: &[usize],
    result: usize,
    length: usize,
) -> Result {
    if integer_vectors::execute(cpu, op, floats, integers, arguments, result, length) {
        return Ok(());
    }
    if let IntegerOp::Constant(value) = op {
        integers[result].fill(value);
        return Ok(());
    }
    let gives_integer = Op::Integer(op).gives_integer();
    let takes_float = match op {
        IntegerOp::FromFloat(_) => true,
        IntegerOp::Double(DoubleOp::From(dtype)) => !dtype.is_wide(),
        _ => false,
    };
    for at in 0..length {
        let mut values = [0; 2];
        for (value, &register) in values.iter_mut().zip(arguments) {
            *value = if takes_float { of_float(floats[register][at]) } else { integers[register][at] };
        }
        match (apply(op, &values)?, gives_integer) {
            (value, true) => integers[result][at] = value,
            (value, false) => floats[result][at] = to_float(value),
        }
    }
    Ok(())
}

/// A float as [`apply`] takes it.
#[inline(always)]
pub(super) fn of_float(value: f32) -> i64 {
    value.to_bits().into()
}

/// A float that [`apply`] has given.
#[inline(always)]
pub(super) fn to_float(bits: i64) -> f32 {
    f32::from_bits(bits as u32)
}

/// Applies `op` to one element. A float or a truth value is passed as its bits.
#[inline(always)]
pub fn apply(op: IntegerOp, arguments: &[i64]) -> Result<i64> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or_default();
    let (a, b) = (argument(0), argument(1));
    Ok(match op {
        IntegerOp::Input(_) => unreachable!("an input is loaded"),
        IntegerOp::Constant(value) => value,
        IntegerOp::Binary(..) | IntegerOp::Remainder(_) | IntegerOp::Bits(..) => of_pair(op, a, b)?,
        IntegerOp::Compare(op) => of_float(double::compare(op, a, b).into()),
        IntegerOp::Select => argument(if to_float(a) == 0.0 { 2 } else { 1 }),
        IntegerOp::Wrap(dtype) => wrap(a, dtype),
        IntegerOp::Index(size) => match size as i64 {
            size if (-size..size).contains(&a) => a.rem_euclid(size),
            _ => fail!(Input, "the index {a} is outside an axis of {size} elements"),
        },
        IntegerOp::Double(op) => match op {
            DoubleOp::Unary(op) => to_bits(op.of_double(from_bits(a))),
            DoubleOp::Binary(op) => to_bits(double::binary(op, from_bits(a), from_bits(b))),
            DoubleOp::Remainder => to_bits(from_bits(a) % from_bits(b)),
            DoubleOp::Compare(op) => of_float(double::compare(op, from_bits(a), from_bits(b)).into()),
            DoubleOp::From(dtype) if dtype.is_wide() => to_bits(exact(a, dtype) as f64),
            DoubleOp::From(_) => to_bits(to_float(a).into()),
            DoubleOp::To(dtype) if dtype.is_wide() => truncate(from_bits(a), dtype),
            DoubleOp::To(DType::F32) => of_float(from_bits(a) as f32),
            DoubleOp::To(_) => of_float(double::round_to_odd(from_bits(a))),
        },
        IntegerOp::FromFloat(dtype) => truncate(to_float(a).into(), dtype),
        IntegerOp::ToFloat(DType::F32) => of_float(a as f32),
        IntegerOp::ToFloat(_) => of_float(round_to_odd(a)),
        IntegerOp::Scale => match a {
            -32..32 => of_float(power_of_two(a as i32)),
            _ => fail!(Input, "the scale of an 8-bit tensor is {a}, but must be from -32 to 31"),
        },
    })
}

/// An operation that takes two integers and gives one.
#[inline(always)]
pub(crate) fn of_pair(op: IntegerOp, a: i64, b: i64) -> Result<i64> {
    match op {
        IntegerOp::Binary(op, dtype) => combine(op, dtype, a, b),
        IntegerOp::Remainder(dtype) => Ok((exact(a, dtype) % divisor(a, b, dtype)?) as i64),
        IntegerOp::Bits(op, dtype) => Ok(wrap(bits(op, exact(a, dtype), b), dtype)),
        _ => unreachable!("{op:?} is no function of two integers"),
    }
}

#[inline(always)]
fn wrap(value: i64, dtype: DType) -> i64 {
    match dtype {
        DType::I32 => i64::from(value as i32),
        DType::U32 => i64::from(value as u32),
        DType::U8 => i64::from(value as u8),
        DType::I8 => i64::from(value as i8),
        DType::I16 => i64::from(value as i16),
        DType::U16 => i64::from(value as u16),
        _ => value,
    }
}

#[inline(always)]
pub(crate) fn exact(value: i64, dtype: DType) -> i128 {
    if dtype == DType::U64 { (value as u64).into() } else { value.into() }
}

#[inline(always)]
pub(crate) fn truncate(value: f64, dtype: DType) -> i64 {
    let [least, most] = dtype.bounds();
    if dtype == DType::U64 { value as u64 as i64 } else { (value as i64).clamp(least as i64, most as i64) }
}

fn divisor(a: i64, b: i64, dtype: DType) -> Result<i128> {
    if b == 0 {
        fail!(Input, "an integer division of {} has the divisor 0", exact(a, dtype));
    }
    Ok(exact(b, dtype))
}

/// A function of two integers, or of the bits of two `f64`.
#[inline(always)]
pub(crate) fn combine(op: Binary, dtype: DType, a: i64, b: i64) -> Result<i64> {
    if dtype == DType::F64 {
        return Ok(to_bits(double::binary(op, from_bits(a), from_bits(b))));
    }
    let x = exact(a, dtype);
    let y = exact(b, dtype);
    let result = match op {
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x.wrapping_mul(y),
        Binary::Div => x / divisor(a, b, dtype)?,
        Binary::Maximum | Binary::Max => x.max(y),
        Binary::Minimum | Binary::Min => x.min(y),
        Binary::Pow if y < 0 && x.abs() != 1 => 0,
        Binary::Pow => (0..u64::BITS).rev().fold(1i128, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if y.abs() >> bit & 1 == 1 { x } else { 1 })
        }),
    };
    Ok(wrap(result as i64, dtype))
}

#[inline]
fn bits(op: BitOp, a: i128, b: i64) -> i64 {
    let count = (b as u64).min(u64::BITS.into());
    match op {
        BitOp::And => a as i64 & b,
        BitOp::Or => a as i64 | b,
        BitOp::Xor => a as i64 ^ b,
        BitOp::ShiftLeft => (a << count) as i64,
        BitOp::ShiftRight => (a >> count) as i64,
    }
}

/// Rounds to odd: the last bit of the `f32` is set if any bits were lost. Rounding that to a narrower type then gives
/// the same as rounding `value` once.
fn round_to_odd(value: i64) -> f32 {
    let magnitude = value.unsigned_abs();
    let lost = (u64::BITS - magnitude.leading_zeros()).saturating_sub(f32::MANTISSA_DIGITS);
    let sticky = u64::from(magnitude.trailing_zeros() < lost);
    (((magnitude >> lost | sticky) << lost) as f32).copysign(value as f32)
}
