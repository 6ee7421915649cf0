//! Vector code for strips of integers. Each loop is free of branches, and is compiled for each instruction set.

use tilewright_runtime::{Cpu, DType, with_simd};

use super::{IntegerRegister, Register};
use crate::expr::{Binary, BitOp, Comparison, IntegerOp};

/// 1.5 × 2⁵². Adding it to a whole `f64` of up to 32 bits leaves that number in the low bits of the sum. Only AVX-512 has
/// instructions that convert between `f64` and `i64`.
const WHOLE: f64 = 6_755_399_441_055_744.0;

#[inline(always)]
fn to_double(small: i64) -> f64 {
    f64::from_bits(WHOLE.to_bits().wrapping_add_signed(small)) - WHOLE
}

/// Rounds towards zero.
#[inline(always)]
fn from_double(small: f64) -> i64 {
    (small.trunc() + WHOLE).to_bits().wrapping_sub(WHOLE.to_bits()) as i64
}

/// The quotient of two integers of up to 32 bits. An `f64` has enough digits to truncate to the right one.
#[inline(always)]
fn quotient(a: i64, b: i64) -> i64 {
    from_double(to_double(a) / to_double(b))
}

/// The bits of an integer type.
#[derive(Clone, Copy)]
struct Width {
    mask: i64,
    /// The sign bit, or 0.
    sign: i64,
}

impl Width {
    fn of(dtype: DType) -> Self {
        let [least, most] = dtype.bounds();
        Self { mask: (most - least) as i64, sign: -least as i64 }
    }

    #[inline(always)]
    fn wrap(self, value: i64) -> i64 {
        ((value & self.mask) ^ self.sign).wrapping_sub(self.sign)
    }
}

/// Applies `op` to registers and returns true, if it has vector code for these arguments.
pub(super) fn execute(
    cpu: Cpu,
    op: IntegerOp,
    floats: &mut [Register],
    integers: &mut [IntegerRegister],
    arguments: &[usize],
    result: usize,
    length: usize,
) -> bool {
    match op {
        IntegerOp::Compare(_) | IntegerOp::ToFloat(DType::F32) => {
            let argument = |index: usize| &integers[arguments[index]][..length];
            to_floats(cpu, op, &argument, &mut floats[result][..length]);
            true
        }
        IntegerOp::Binary(_, DType::F64) | IntegerOp::Double(_) | IntegerOp::ToFloat(_) | IntegerOp::Scale => false,
        _ => {
            let (below, rest) = integers.split_at_mut(result);
            let ([target], above) = rest.split_at_mut(1) else { unreachable!("one register was split off") };
            let (below, above) = (&*below, &*above);
            let argument = |index: usize| match arguments[index].checked_sub(result + 1) {
                Some(register) => &above[register][..length],
                None => &below[arguments[index]][..length],
            };
            to_integers(cpu, op, &argument, &|| &floats[arguments[0]][..length], &mut target[..length])
        }
    }
}

macro_rules! each {
    ($cpu:ident, $target:ident, $($name:ident in $source:expr),* => $value:expr) => {{
        $(let $name = &$source[..$target.len()];)*
        with_simd!($cpu, |simd| for (at, target) in $target.iter_mut().enumerate() {
            $(let $name = $name[at];)*
            *target = $value;
        })
    }};
}

fn to_floats<'a>(cpu: Cpu, op: IntegerOp, argument: &dyn Fn(usize) -> &'a [i64], target: &mut [f32]) {
    macro_rules! test {
        (|$a:ident, $b:ident| $holds:expr) => {
            each!(cpu, target, $a in argument(0), $b in argument(1) => if $holds { 1.0 } else { 0.0 })
        };
    }
    match op {
        IntegerOp::Compare(Comparison::Less) => test!(|a, b| a < b),
        IntegerOp::Compare(Comparison::LessEqual) => test!(|a, b| a <= b),
        IntegerOp::Compare(Comparison::Equal) => test!(|a, b| a == b),
        _ => each!(cpu, target, a in argument(0) => a as f32),
    }
}

/// `float` gives the first argument, where that is in a register of floats.
fn to_integers<'a>(
    cpu: Cpu,
    op: IntegerOp,
    argument: &dyn Fn(usize) -> &'a [i64],
    float: &dyn Fn() -> &'a [f32],
    target: &mut [i64],
) -> bool {
    macro_rules! pairs {
        ($dtype:ident, |$a:ident, $b:ident| $value:expr) => {{
            let width = Width::of($dtype);
            each!(cpu, target, $a in argument(0), $b in argument(1) => width.wrap($value))
        }};
    }
    // The scalar code reports a divisor of zero.
    let can_divide = |dtype: DType| dtype.bytes() <= 4 && !argument(1).contains(&0);
    match op {
        IntegerOp::Binary(op, dtype) => {
            // This gives `u64` the order of `i64`.
            let flip = if dtype == DType::U64 { i64::MIN } else { 0 };
            match op {
                Binary::Add => pairs!(dtype, |a, b| a.wrapping_add(b)),
                Binary::Sub => pairs!(dtype, |a, b| a.wrapping_sub(b)),
                Binary::Mul => pairs!(dtype, |a, b| a.wrapping_mul(b)),
                Binary::Max | Binary::Maximum => pairs!(dtype, |a, b| (a ^ flip).max(b ^ flip) ^ flip),
                Binary::Min | Binary::Minimum => pairs!(dtype, |a, b| (a ^ flip).min(b ^ flip) ^ flip),
                Binary::Div if can_divide(dtype) => pairs!(dtype, |a, b| quotient(a, b)),
                Binary::Div | Binary::Pow => return false,
            }
        }
        IntegerOp::Remainder(dtype) if can_divide(dtype) => {
            pairs!(dtype, |a, b| a.wrapping_sub(quotient(a, b).wrapping_mul(b)))
        }
        IntegerOp::Bits(op, dtype) => match op {
            BitOp::And => pairs!(dtype, |a, b| a & b),
            BitOp::Or => pairs!(dtype, |a, b| a | b),
            BitOp::Xor => pairs!(dtype, |a, b| a ^ b),
            BitOp::ShiftLeft => pairs!(dtype, |a, b| if (b as u64) < 64 { a.wrapping_shl(b as u32) } else { 0 }),
            BitOp::ShiftRight if dtype == DType::U64 => {
                pairs!(dtype, |a, b| if (b as u64) < 64 { (a as u64).wrapping_shr(b as u32) as i64 } else { 0 })
            }
            BitOp::ShiftRight => pairs!(dtype, |a, b| a >> (b as u64).min(63)),
        },
        IntegerOp::Select => {
            each!(cpu, target, test in float(), a in argument(1), b in argument(2) => if test == 0.0 { b } else { a })
        }
        IntegerOp::Wrap(dtype) => {
            let width = Width::of(dtype);
            each!(cpu, target, a in argument(0) => width.wrap(a))
        }
        IntegerOp::FromFloat(dtype) if dtype.bytes() <= 4 => {
            let [least, most] = dtype.bounds().map(|bound| bound as f64);
            each!(cpu, target, a in float() => if a.is_nan() { 0 } else { from_double(f64::from(a).max(least).min(most)) })
        }
        _ => return false,
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strip::integer::{of_pair, truncate};

    const TYPES: [DType; 8] =
        [DType::I8, DType::U8, DType::I16, DType::U16, DType::I32, DType::U32, DType::I64, DType::U64];

    #[test]
    fn vector_code_agrees_with_scalar_code() {
        let edges = [
            1,
            -1,
            2,
            3,
            7,
            -7,
            8,
            31,
            32,
            63,
            64,
            127,
            -128,
            255,
            32_767,
            65_535,
            1 << 31,
            (1 << 31) - 1,
            i64::MIN,
            i64::MAX,
        ];
        for (cpu, dtype) in Cpu::all().flat_map(|cpu| TYPES.map(|dtype| (cpu, dtype))) {
            let values = edges.map(|edge| Width::of(dtype).wrap(edge));
            let pairs =
                values.iter().chain(&[0]).flat_map(|&a| values.iter().filter(|&&b| b != 0).map(move |&b| (a, b)));
            let (a, b): (Vec<i64>, Vec<i64>) = pairs.unzip();
            let binary = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min];
            let bits = [BitOp::And, BitOp::Or, BitOp::Xor, BitOp::ShiftLeft, BitOp::ShiftRight];
            let ops = [&binary.map(|op| IntegerOp::Binary(op, dtype))[..], &bits.map(|op| IntegerOp::Bits(op, dtype))];
            for op in ops.concat().into_iter().chain([IntegerOp::Remainder(dtype)]) {
                let mut got = vec![0; a.len()];
                if to_integers(cpu, op, &|index| [&a[..], &b][index], &|| &[], &mut got) {
                    assert_eq!(
                        got,
                        Vec::from_iter(a.iter().zip(&b).map(|(&a, &b)| of_pair(op, a, b).unwrap())),
                        "{op:?}"
                    );
                } else {
                    assert_eq!(dtype.bytes(), 8, "{op:?} has no vector code");
                }
            }
            let floats = [0.0, -0.9, 2.5, -129.5, 255.9, 3e9, -3e9, 5e9, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
            let mut got = [0; 11];
            if to_integers(cpu, IntegerOp::FromFloat(dtype), &|_| &[], &|| &floats, &mut got) {
                assert_eq!(got, floats.map(|value| truncate(value.into(), dtype)), "{dtype}");
            }
        }
    }
}
