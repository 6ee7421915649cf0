//! Vectors of any float type, and vectors that a slice does not fill.

use super::{MAX_LANES, Simd, Stored, math};
use crate::Float;

/// [`Simd::LANES`], for a handle whose type has no name.
#[inline(always)]
pub fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

/// True in the first `count` lanes.
#[inline(always)]
pub fn first_lanes<S: Simd>(simd: S, count: usize) -> S::Mask {
    const LANE: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    simd.less(simd.load(&LANE), simd.splat(count.min(MAX_LANES) as i32 as f32))
}

/// As [`Simd::load`], from `f32`, `f16` or `bf16`.
#[inline(always)]
pub fn load<S: Simd, T: Float>(simd: S, source: &[T]) -> S::Vector {
    T::__load(simd, source)
}

/// As [`load`], with `filler` in the lanes that a short slice does not fill.
#[inline(always)]
pub fn load_or<S: Simd, T: Float>(simd: S, source: &[T], filler: f32) -> S::Vector {
    let vector = load(simd, source);
    if source.len() >= S::LANES {
        return vector;
    }
    simd.select(first_lanes(simd, source.len()), vector, simd.splat(filler))
}

/// The first truth values of `source`, with false in the lanes that a short slice does not fill.
#[inline(always)]
pub fn load_mask<S: Simd>(simd: S, source: &[bool]) -> S::Mask {
    simd.less(simd.splat(0.0), u8::load(simd, bytemuck::cast_slice(source)))
}

/// As [`Simd::store`], to `f32`, `f16` or `bf16`. It rounds to the nearest, with ties to even.
#[inline(always)]
pub fn store<S: Simd, T: Float>(simd: S, vector: S::Vector, target: &mut [T]) {
    T::__store(simd, vector, target);
}

/// The largest lane, or NaN if one is, in every lane.
#[inline(always)]
pub fn max_lanes<S: Simd>(simd: S, mut vector: S::Vector) -> S::Vector {
    for _ in 0..S::LANES.ilog2() {
        let (low, high) = simd.interleave(vector, vector);
        vector = math::maximum(simd, low, high);
    }
    vector
}
