//! The functions of floats, and their code.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{DType, simd::Simd};

/// How much work a function of one float is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cost {
    /// A fast instruction.
    Fast,
    /// A slow instruction.
    Slow,
    /// Many instructions, each of which waits for the last.
    Long,
}

impl Cost {
    /// The approximate cycles for one vector.
    pub fn cycles(self) -> usize {
        if self == Self::Fast { 1 } else { 10 }
    }
}

macro_rules! unary_functions {
    ($($method:ident $variant:ident $cost:ident $vector:expr, $double:expr;)*) => {
        /// Calls `$then!` with the name, variant and vector code of each function of one float.
        macro_rules! unary_table {
            ($then:ident) => { $then! { $($method $variant $vector),* } };
        }

        impl Unary {
            pub(crate) fn cost(self) -> Cost {
                match self { $(Self::$variant => Cost::$cost),* }
            }

            pub(crate) fn of_double(self, x: f64) -> f64 {
                match self { $(Self::$variant => $double(x)),* }
            }
        }
    };
}

// The name, variant, cost, vector code and `f64` code. The derivative is in derivative.rs.
unary_functions! {
    neg Neg Fast math::neg, std::ops::Neg::neg;
    abs Abs Fast math::abs, f64::abs;
    sqrt Sqrt Slow Simd::sqrt, f64::sqrt;
    floor Floor Fast Simd::floor, f64::floor;
    round_ties_even RoundEven Fast Simd::round, f64::round_ties_even;
    exp Exp Long math::exp, f64::exp;
    ln Ln Long math::ln, f64::ln;
    ln_1p Ln1p Long math::ln_1p, f64::ln_1p;
    log2 Log2 Long math::log2, f64::log2;
    tanh Tanh Long math::tanh, f64::tanh;
    sigmoid Sigmoid Long math::sigmoid, |x: f64| 1.0 / (1.0 + (-x).exp());
    erf Erf Long math::erf, libm::erf;
    sin Sin Long math::sin, f64::sin;
    cos Cos Long math::cos, f64::cos;
    relu Relu Fast crate::expr::ops::relu, |x: f64| if x.is_nan() { f64::NAN } else { x.max(0.0) };
    atan Atan Long math::atan, f64::atan;
}

/// As `unary_table`, for functions of two floats.
macro_rules! binary_table {
    ($then:ident) => {
        $then! {
            add Add Simd::add, sub Sub Simd::sub, mul Mul Simd::mul, div Div Simd::div, powf Pow math::pow,
            maximum Maximum math::maximum, minimum Minimum math::minimum,
            max Max $crate::expr::ops::max, min Min $crate::expr::ops::min
        }
    };
}

/// As `unary_table`, for comparisons.
macro_rules! comparison_table {
    ($then:ident) => {
        $then! { less Less Simd::less, less_equal LessEqual Simd::less_equal, equal Equal Simd::equal }
    };
}
pub(crate) use {binary_table, comparison_table, unary_table};

macro_rules! enums {
    ($($table:ident $define:ident $name:ident $doc:literal $dollar:tt;)*) => {$(
        macro_rules! $define {
            ($dollar($dollar method:ident $dollar variant:ident $dollar code:expr),*) => {
                #[doc = $doc]
                #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
                pub enum $name {
                    $dollar(#[doc = concat!("`", stringify!($dollar method), "`.")] $dollar variant),*
                }

                impl $name {
                    /// The name of its method in a codelet.
                    pub fn method(self) -> &'static str {
                        match self { $dollar(Self::$dollar variant => stringify!($dollar method)),* }
                    }
                }
            };
        }
        $table!($define);
    )*};
}
enums! {
    unary_table define_unary Unary "A function of one float." $;
    binary_table define_binary Binary "A function of two floats. `Max` and `Min` skip a NaN, as Rust's do." $;
    comparison_table define_comparison Comparison "A test of two numbers." $;
}

/// `x` where it is positive or NaN, and otherwise zero.
#[inline(always)]
pub fn relu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.max(simd.splat(0.0), x)
}

#[inline(always)]
pub(crate) fn max<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(b, b), simd.max(a, b), a)
}

#[inline(always)]
pub(crate) fn min<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select(simd.equal(b, b), simd.min(a, b), a)
}

/// The spacing of the values that a float type can represent.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    least_normal: f32,
    /// The distance from 1 to the next value.
    epsilon: f32,
}

impl Grid {
    pub fn of(dtype: DType) -> Self {
        let (least_exponent, mantissa) = match (dtype, dtype.fp8_format()) {
            (_, Some(format)) => (1 - format.bias, format.mantissa as i32),
            (DType::F16, _) => (-14, 10),
            (DType::Bf16, _) => (-126, 7),
            _ => (-126, 23),
        };
        Self { least_normal: power_of_two(least_exponent), epsilon: power_of_two(-mantissa) }
    }
}

/// `2^exponent`, for an exponent from -126 to 127.
#[inline(always)]
pub(crate) fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// Stochastic rounding to one of the two values of `grid` around `x`. It rounds up if `chance` is less than the distance
/// from the lower one, as a fraction of their spacing.
#[inline(always)]
pub(crate) fn round_at_random<S: Simd>(simd: S, x: S::Vector, chance: S::Vector, grid: Grid) -> S::Vector {
    let binade = simd.min(simd.bits_and(x, simd.splat(f32::INFINITY)), simd.splat_bits(254 << 23));
    let spacing = simd.mul(simd.max(binade, simd.splat(grid.least_normal)), simd.splat(grid.epsilon));
    let steps = simd.div(x, spacing);
    let below = simd.floor(steps);
    let goes_up = simd.less(chance, simd.sub(steps, below));
    simd.mul(simd.select(goes_up, simd.add(below, simd.splat(1.0)), below), spacing)
}
