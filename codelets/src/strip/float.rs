//! One operation on strips of floats.

use tilewright_runtime::simd::{Simd, Stored, math};
use tilewright_runtime::{Cpu, with_lanes, with_stored};

use super::Registers;
use crate::expr::ops::{Grid, binary_table, comparison_table, round_at_random, unary_table};
use crate::expr::{Binary, Comparison, Op, Unary};

/// Applies `op` to registers. The result's register must differ from those of the arguments.
pub(super) fn execute(cpu: Cpu, op: &Op, registers: &mut Registers<'_>, arguments: &[usize], results: &[usize]) {
    macro_rules! each {
        ($simd:ident, $($name:ident),* => $value:expr) => {
            with_lanes!(cpu, |$simd| registers.map($simd, arguments, results, #[inline(always)] |[$($name),*]| [$value]))
        };
    }
    macro_rules! unary {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Unary(Unary::$variant) => return each!(simd, a => $code(simd, a)),)*
                _ => {}
            }
        };
    }
    macro_rules! binary {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Binary(Binary::$variant) => return each!(simd, a, b => $code(simd, a, b)),)*
                _ => {}
            }
        };
    }
    macro_rules! comparison {
        ($($method:ident $variant:ident $code:expr),*) => {
            match op {
                $(Op::Compare(Comparison::$variant) => {
                    return each!(simd, a, b => simd.select($code(simd, a, b), simd.splat(1.0), simd.splat(0.0)));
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
        Op::MulAdd => each!(simd, a, b, c => simd.mul_add(a, b, c)),
        Op::Select => each!(simd, test, a, b => simd.select(simd.equal(test, simd.splat(0.0)), b, a)),
        Op::Round(dtype) => with_stored!(dtype, |T| each!(simd, a => <T as Stored>::round(simd, a))),
        Op::RoundAtRandom(dtype) => {
            let grid = Grid::of(dtype);
            each!(simd, a, chance => round_at_random(simd, a, chance, grid))
        }
        _ => unreachable!("{op:?} is not an operation on floats"),
    }
}
