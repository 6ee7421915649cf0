//! The vector functions and conversions against `f64` and the `half` crate, on every instruction set.

use half::{bf16, f16};
use tilewright_runtime::simd::{Simd, Stored, math};
use tilewright_runtime::{Cpu, with_simd};

const SPECIAL: [f32; 17] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    1e-45,
    f32::MIN_POSITIVE,
    f32::MAX,
    f32::MIN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

/// Every 4,099th bit pattern, a dense sweep of the range where the functions bend, and the special values.
fn arguments() -> Vec<f32> {
    let patterns = (0..=u32::MAX).step_by(4099).map(f32::from_bits);
    let sweep = (-300_000..300_000).map(|step| step as f32 * 3.7e-5);
    let near_zeros = (1..5300).map(|turns| (f64::from(turns) * std::f64::consts::FRAC_PI_2) as f32);
    patterns.chain(sweep).chain(near_zeros).chain(SPECIAL).collect()
}

fn assert_close(what: impl Fn() -> String, got: f32, exact: f64, ulps: f64, floor: f64) {
    let nearest = exact as f32;
    let close = if exact.is_nan() {
        got.is_nan()
    } else if nearest.is_infinite() || exact == 0.0 {
        got.to_bits() == nearest.to_bits()
    } else {
        let ulp = f64::from(nearest.abs()) - f64::from(nearest.abs().next_down().max(0.0));
        let ulp = ulp.max(f64::from(nearest.abs().next_up().min(f32::MAX)) - f64::from(nearest.abs()));
        (f64::from(got) - exact).abs() <= (ulps * ulp).max(floor)
    };
    assert!(close, "{} is {got:e}, not {exact:e}", what());
}

fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
    terms.take_while(|term| term.is_nan() || term.abs() >= x.abs() * 1e-18).sum::<f64>()
        * (-x * x).exp()
        * std::f64::consts::FRAC_2_SQRT_PI
}

macro_rules! bounds {
    ($($test:ident: $function:path, $exact:expr, $ulps:expr, $floor:expr;)*) => {$(
        #[test]
        fn $test() {
            let arguments = arguments();
            let exact: Vec<f64> = arguments.iter().map(|&x| $exact(f64::from(x))).collect();
            for cpu in Cpu::all() {
                let mut results = arguments.clone();
                let values = &mut results[..];
                with_simd!(cpu, |simd| for lanes in values.chunks_mut(lanes(simd)) {
                    simd.store($function(simd, simd.load(lanes)), lanes);
                });
                for ((x, &got), &exact) in arguments.iter().zip(&results).zip(&exact) {
                    assert_close(|| format!("{cpu:?} at {x:e}"), got, exact, $ulps, $floor);
                }
            }
        }
    )*};
}

#[inline(always)]
fn decay_of_size<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    math::decay(simd, math::neg(simd, math::abs(simd, x)))
}

fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

bounds! {
    exp_is_within_its_bound: math::exp, f64::exp, 1.5, 0.0;
    decay_is_within_its_bound: decay_of_size, |x: f64| if x.abs() > 60.0 { 0.0 } else { (-x.abs()).exp() }, 1.5, 0.0;
    ln_is_within_its_bound: math::ln, f64::ln, 1.5, 0.0;
    log2_is_within_its_bound: math::log2, f64::log2, 3.0, 0.0;
    ln_1p_is_within_its_bound: math::ln_1p, f64::ln_1p, 2.0, 0.0;
    tanh_is_within_its_bound: math::tanh, f64::tanh, 2.0, 0.0;
    sigmoid_is_within_its_bound: math::sigmoid, |x: f64| 1.0 / (1.0 + (-x).exp()), 3.0, 0.0;
    erf_is_within_its_bound: math::erf, erf, 2.0, 0.0;
    atan_is_within_its_bound: math::atan, f64::atan, 3.0, 0.0;
    sin_is_within_its_bound: math::sin, f64::sin, 3.0, 2f64.powi(-40);
    cos_is_within_its_bound: math::cos, f64::cos, 3.0, 2f64.powi(-40);
    sqrt_is_correctly_rounded: Simd::sqrt, f64::sqrt, 0.5, 0.0;
    floor_is_exact: Simd::floor, f64::floor, 0.0, 0.0;
    round_is_exact: Simd::round, f64::round_ties_even, 0.0, 0.0;
}

#[test]
fn pow_is_within_its_bound() {
    let mut pairs: Vec<(f32, f32)> = SPECIAL.iter().flat_map(|&x| SPECIAL.map(|y| (x, y))).collect();
    for (index, x) in arguments().into_iter().step_by(7).enumerate() {
        // The last exponent spreads the results over the whole range of f32, where errors in ln x count most.
        let spread = ((index % 1900) as f32 * 0.1 - 102.0) / x.abs().ln();
        pairs.extend([(x, 2.0), (x, -3.0), (x, 0.37), (x.abs(), spread)]);
    }
    let (bases, exponents): (Vec<f32>, Vec<f32>) = pairs.iter().copied().unzip();
    for cpu in Cpu::all() {
        let mut results = bases.clone();
        let values = &mut results[..];
        let exponents = &exponents[..];
        with_simd!(cpu, |simd| for (x, y) in values.chunks_mut(lanes(simd)).zip(exponents.chunks(lanes(simd))) {
            simd.store(math::pow(simd, simd.load(x), simd.load(y)), x);
        });
        for (&(x, y), got) in pairs.iter().zip(results) {
            assert_close(|| format!("{cpu:?} at {x:e}^{y:e}"), got, f64::from(x).powf(f64::from(y)), 4.0, 0.0);
        }
    }
}

/// Rounds each code and both sides of each boundary, in whole vectors and in tails.
fn check_rounding<T: Stored>(widen: fn(u16) -> f32, round: fn(f32) -> f32) {
    let middles = (0..u16::MAX).map(|code| (f64::from(widen(code)) / 2.0 + f64::from(widen(code + 1)) / 2.0) as f32);
    let values: Vec<f32> =
        middles.flat_map(|x| [x.next_down(), x, x.next_up()]).chain((0..=u16::MAX).map(widen)).collect();
    for (cpu, length) in Cpu::all().flat_map(|cpu| [(cpu, cpu.target().lanes()), (cpu, 3)]) {
        let mut results = values.clone();
        let rounded = &mut results[..];
        with_simd!(cpu, |simd| for lanes in rounded.chunks_mut(length) {
            let stored = &mut [T::zeroed(); 16][..lanes.len()];
            T::store(simd, simd.load(lanes), stored);
            simd.store(T::load(simd, stored), lanes);
        });
        for (x, got) in values.iter().zip(results) {
            assert!(got.to_bits() == round(*x).to_bits() || x.is_nan() && got.is_nan(), "{cpu:?}: {x:e} gave {got:e}");
        }
    }
}

#[test]
fn sixteen_bit_floats_round_to_nearest_even() {
    check_rounding::<f16>(|code| f16::from_bits(code).to_f32_const(), |x| f16::from_f32_const(x).to_f32_const());
    check_rounding::<bf16>(|code| bf16::from_bits(code).to_f32(), |x| bf16::from_f32(x).to_f32());
}
