//! The transforms along one axis.
//!
//! Kernels and results are polynomials, known by their values at 0, at pairs of points ±p, and at infinity. With
//! Q(y) = ∏(y − p²), the polynomial that vanishes at all finite points is x Q(x²).

#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use tilewright_runtime::simd::Simd;

const MAX_PAIRS: usize = super::MAX_POINTS / 2 - 1;

/// The transforms for `N` points. With one point, they change nothing.
pub(super) struct Line<const N: usize>;

impl<const N: usize> Line<N> {
    const PAIRS: usize = (N - 1) / 2;
    /// Their powers are exact in `f32`. Points on both sides of 1 round much less than 1 and 2 do.
    const POINTS: [f32; MAX_PAIRS] = if N == 6 { [0.625, 1.5, 0.0] } else { [1.0, 0.5, 2.0] };
    /// The coefficients of Q without each pair's factor, and then of all of Q.
    const FACTORS: [[f32; MAX_PAIRS + 1]; MAX_PAIRS + 1] =
        [Self::without(0), Self::without(1), Self::without(2), Self::without(MAX_PAIRS)];

    const fn without(skipped: usize) -> [f32; MAX_PAIRS + 1] {
        let mut product = [1.0, 0.0, 0.0, 0.0];
        let mut pair = 0;
        while pair < Self::PAIRS {
            if pair != skipped {
                let [a, b, c, d] = product;
                let root = Self::POINTS[pair] * Self::POINTS[pair];
                product = [-root * a, a - root * b, b - root * c, c - root * d];
            }
            pair += 1;
        }
        product
    }

    /// The interpolation's factor for each point. The filter transform applies it, so that the other two need not.
    pub(super) const SCALES: [f64; N] = {
        let mut scales = [1.0; N];
        let mut index = 1;
        scales[0] /= Self::FACTORS[MAX_PAIRS][0] as f64;
        while index + 1 < N {
            let point = Self::POINTS[(index - 1) / 2] as f64;
            let [a, b, c, _] = Self::FACTORS[(index - 1) / 2];
            let square = point * point;
            scales[index] /= 2.0 * square * (a as f64 + square * (b as f64 + square * c as f64));
            index += 1;
        }
        scales
    };

    /// Bᵀ: transforms the sources of a patch.
    #[inline(always)]
    pub(super) fn input_transform<S: Simd>(simd: S, sources: [S::Vector; N]) -> [S::Vector; N] {
        let mut planes = sources;
        if N > 1 {
            let whole = &Self::FACTORS[MAX_PAIRS][..Self::PAIRS];
            [planes[0], planes[N - 1]] = [monic(simd, whole, &sources), monic(simd, whole, &sources[1..])];
        }
        for pair in 0..Self::PAIRS {
            let others = &Self::FACTORS[pair][..Self::PAIRS - 1];
            let [odd, even] = [monic(simd, others, &sources[1..]), monic(simd, others, &sources[2..])];
            Self::set_pair(simd, &mut planes, pair, even, odd);
        }
        planes
    }

    /// Evaluates at every point the polynomial with the first `terms` of these coefficients. For a filter this is G,
    /// without [`Self::SCALES`], and for the results' gradient it is A.
    #[inline(always)]
    pub(super) fn evaluate<S: Simd>(simd: S, coefficients: [S::Vector; N], terms: usize) -> [S::Vector; N] {
        let mut planes = coefficients;
        planes[N - 1] = coefficients[terms - 1];
        for pair in 0..Self::PAIRS {
            let mut parts = [coefficients[0], coefficients[1]];
            for term in 2..terms {
                parts[term % 2] =
                    add_scaled(simd, parts[term % 2], coefficients[term], Self::power(pair, term / 2 * 2));
            }
            Self::set_pair(simd, &mut planes, pair, parts[0], parts[1]);
        }
        planes
    }

    /// The transpose of [`Self::evaluate`].
    #[inline(always)]
    pub(super) fn evaluate_transposed<S: Simd>(simd: S, planes: [S::Vector; N], terms: usize) -> [S::Vector; N] {
        let mut moments = [simd.splat(-0.0); N];
        [moments[0], moments[terms - 1]] = [planes[0], planes[N - 1]];
        for pair in 0..Self::PAIRS {
            let above = planes[2 * pair + 1];
            let below = planes[2 * pair + 2];
            let parts = [simd.add(above, below), simd.sub(above, below)];
            for term in 0..terms {
                moments[term] = add_scaled(simd, moments[term], parts[term % 2], Self::power(pair, term));
            }
        }
        moments
    }

    #[inline(always)]
    fn power(pair: usize, exponent: usize) -> f32 {
        let point = Self::POINTS[pair];
        [1.0, point, point * point, point * point * point, point * point * point * point][exponent]
    }

    #[inline(always)]
    fn set_pair<S: Simd>(simd: S, planes: &mut [S::Vector], pair: usize, even: S::Vector, odd: S::Vector) {
        planes[2 * pair + 1] = add_scaled(simd, even, odd, Self::POINTS[pair]);
        planes[2 * pair + 2] = add_scaled(simd, even, odd, -Self::POINTS[pair]);
    }
}

/// The sum of every second source times the coefficients of a monic polynomial, whose `lower` ones are given.
#[inline(always)]
fn monic<S: Simd>(simd: S, lower: &[f32], sources: &[S::Vector]) -> S::Vector {
    let mut sum = sources[2 * lower.len()];
    for degree in 0..lower.len() {
        sum = add_scaled(simd, sum, sources[2 * degree], lower[degree]);
    }
    sum
}

/// `scale` is a constant, so only one arm is compiled.
#[inline(always)]
fn add_scaled<S: Simd>(simd: S, sum: S::Vector, term: S::Vector, scale: f32) -> S::Vector {
    match scale {
        1.0 => simd.add(sum, term),
        -1.0 => simd.sub(sum, term),
        _ => simd.mul_add(term, simd.splat(scale), sum),
    }
}
