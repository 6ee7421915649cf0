//! The operations of an expression, and their vector code.

use tilewright_runtime::simd::Simd;

/// Calls `$then!` with the name, variant and vector code of each function of one float.
macro_rules! unary_table {
    ($then:ident) => {
        $then! {
            neg Neg math::neg, abs Abs math::abs, sqrt Sqrt Simd::sqrt, floor Floor Simd::floor,
            round_ties_even RoundEven Simd::round, exp Exp math::exp, ln Ln math::ln, ln_1p Ln1p math::ln_1p,
            tanh Tanh math::tanh, sigmoid Sigmoid math::sigmoid, erf Erf math::erf, sin Sin math::sin,
            cos Cos math::cos, relu Relu $crate::expr::ops::relu
        }
    };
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
                #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
                pub enum $name {
                    $dollar(#[doc = concat!("`", stringify!($dollar method), "`.")] $dollar variant),*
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
