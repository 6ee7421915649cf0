//! One operation on strips of integers.

use tilewright_runtime::{DType, Result, fail};

use super::{IntegerRegister, Register};
use crate::expr::{Binary, Comparison, IntegerOp};

pub(super) fn execute(
    op: IntegerOp,
    floats: &mut [Register],
    integers: &mut [IntegerRegister],
    arguments: &[usize],
    result: usize,
    length: usize,
) -> Result {
    macro_rules! each {
        ($target:ident, $($name:ident in $file:ident $index:literal),* => $value:expr) => {
            for at in 0..length {
                $(let $name = $file[arguments[$index]][at];)*
                $target[result][at] = $value;
            }
        };
    }
    macro_rules! pairs {
        ($target:ident, |$a:ident, $b:ident| $value:expr) => { each!($target, $a in integers 0, $b in integers 1 => $value) };
    }
    match op {
        IntegerOp::Constant(value) => integers[result].fill(value),
        IntegerOp::Binary(op, dtype) => match op {
            Binary::Add => pairs!(integers, |a, b| wrap(a.wrapping_add(b), dtype)),
            Binary::Sub => pairs!(integers, |a, b| wrap(a.wrapping_sub(b), dtype)),
            Binary::Mul => pairs!(integers, |a, b| wrap(a.wrapping_mul(b), dtype)),
            Binary::Div => pairs!(integers, |a, b| match b {
                0 => fail!(Input, "an integer division of {a} has the divisor 0"),
                _ => wrap(a.wrapping_div(b), dtype),
            }),
            Binary::Maximum | Binary::Max => pairs!(integers, |a, b| a.max(b)),
            Binary::Minimum | Binary::Min => pairs!(integers, |a, b| a.min(b)),
            Binary::Pow => unreachable!("integers have no power"),
        },
        IntegerOp::Compare(Comparison::Less) => pairs!(floats, |a, b| f32::from(a < b)),
        IntegerOp::Compare(Comparison::LessEqual) => pairs!(floats, |a, b| f32::from(a <= b)),
        IntegerOp::Compare(Comparison::Equal) => pairs!(floats, |a, b| f32::from(a == b)),
        IntegerOp::Select => {
            each!(integers, test in floats 0, a in integers 1, b in integers 2 => if test == 0.0 { b } else { a })
        }
        IntegerOp::Wrap(dtype) => each!(integers, a in integers 0 => wrap(a, dtype)),
        IntegerOp::FromFloat(dtype) => each!(integers, a in floats 0 => match dtype {
            DType::I32 => i64::from(a as i32),
            DType::U32 => i64::from(a as u32),
            DType::U8 => i64::from(a as u8),
            _ => a as i64,
        }),
        IntegerOp::ToFloat(DType::F32) => each!(floats, a in integers 0 => a as f32),
        IntegerOp::ToFloat(_) => each!(floats, a in integers 0 => round_to_odd(a)),
        IntegerOp::Scale => each!(floats, scale in integers 0 => match scale {
            -32..32 => f32::from_bits(((127 + scale) as u32) << 23),
            _ => fail!(Input, "the scale of an 8-bit tensor is {scale}, but must be from -32 to 31"),
        }),
        IntegerOp::Input(_) => unreachable!("inputs are loaded"),
    }
    Ok(())
}

#[inline(always)]
fn wrap(value: i64, dtype: DType) -> i64 {
    match dtype {
        DType::I32 => i64::from(value as i32),
        DType::U32 => i64::from(value as u32),
        DType::U8 => i64::from(value as u8),
        _ => value,
    }
}

/// An `f32` whose last bit remembers any lost bits, so that rounding it again equals rounding `value` once.
fn round_to_odd(value: i64) -> f32 {
    let magnitude = value.unsigned_abs();
    let lost = (u64::BITS - magnitude.leading_zeros()).saturating_sub(f32::MANTISSA_DIGITS);
    let sticky = u64::from(magnitude.trailing_zeros() < lost);
    (((magnitude >> lost | sticky) << lost) as f32).copysign(value as f32)
}
