//! One operation on strips of floats.

use tilewright_runtime::simd::{Simd, Stored, math};
use tilewright_runtime::{Cpu, with_lanes, with_stored};

use super::{Register, STRIP};
use crate::expr::ops::{Grid, binary_table, comparison_table, round_at_random, unary_table};
use crate::expr::{Binary, Comparison, Op, Unary};

/// Applies `op` to registers. The result's register must differ from those of the arguments.
pub(super) fn execute(
    cpu: Cpu,
    op: &Op,
    registers: &mut [Register],
    arguments: &[usize],
    result: usize,
    length: usize,
) {
    let (below, rest) = registers.split_at_mut(result);
    let ([target], above) = rest.split_at_mut(1) else { unreachable!("one register was split off") };
    let below = &*below;
    let above = &*above;
    let argument = |index: usize| match arguments[index].checked_sub(result + 1) {
        Some(register) => &above[register],
        None => &below[arguments[index]],
    };
    macro_rules! each {
        ($simd:ident, $($name:ident $index:literal),* => $value:expr) => {{
            $(let $name = argument($index);)*
            with_lanes!(cpu, |$simd| {
                let lanes = lanes($simd);
                for vector in 0..length.min(STRIP).div_ceil(lanes) {
                    let at = vector * lanes;
                    $(let $name = $simd.load(&$name[at..at + lanes]);)*
                    $simd.store($value, &mut target[at..at + lanes]);
                }
            })
        }};
    }
    macro_rules! unary {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Unary(Unary::$variant) => return each!(simd, a 0 => $code(simd, a)),)*
                _ => {}
            }
        };
    }
    macro_rules! binary {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Binary(Binary::$variant) => return each!(simd, a 0, b 1 => $code(simd, a, b)),)*
                _ => {}
            }
        };
    }
    macro_rules! comparison {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Compare(Comparison::$variant) => {
                    return each!(simd, a 0, b 1 => simd.select($code(simd, a, b), simd.splat(1.0), simd.splat(0.0)));
                })*
                _ => {}
            }
        };
    }
    unary_table!(unary);
    binary_table!(binary);
    comparison_table!(comparison);
    match *op {
        Op::Constant(bits) => each!(simd, => simd.splat_bits(bits)),
        Op::MulAdd => each!(simd, a 0, b 1, c 2 => simd.mul_add(a, b, c)),
        Op::Select => each!(simd, test 0, a 1, b 2 => simd.select(simd.equal(test, simd.splat(0.0)), b, a)),
        Op::Round(dtype) => with_stored!(dtype, |T| each!(simd, a 0 => <T as Stored>::round(simd, a))),
        Op::RoundAtRandom(dtype) => {
            let grid = Grid::of(dtype);
            each!(simd, a 0, chance 1 => round_at_random(simd, a, chance, grid))
        }
        _ => unreachable!("{op:?} is not an operation on floats"),
    }
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}
