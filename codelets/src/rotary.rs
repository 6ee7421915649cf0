//! The rotary embedding of heads that lie side by side.

use tilewright_macros::codelet;
use tilewright_runtime::simd::{self, Simd};
use tilewright_runtime::{Float, View, ViewMut};

/// With `n` angles in a row, columns `i` and `i + n` of each head of `width` turn together, and any others stay.
/// A `direction` of -1 turns them back.
#[codelet(overwrites)]
pub(crate) fn rotary<S: Simd, T: Float>(
    simd: S,
    heads: View<T>,
    cosines: View<f32>,
    sines: View<f32>,
    mut result: ViewMut<T>,
    width: usize,
    direction: f32,
) {
    let pairs = cosines.columns();
    for (index, (row, result)) in heads.iter().zip(result.iter_mut()).enumerate() {
        let (cosines, sines) = (cosines.row(index), sines.row(index));
        for (head, result) in row.chunks_exact(width).zip(result.chunks_exact_mut(width)) {
            let (firsts, rest) = result.split_at_mut(pairs);
            let (seconds, rest) = rest.split_at_mut(pairs);
            for pair in (0..pairs).step_by(S::LANES) {
                let first = simd::load(simd, &head[pair..pairs]);
                let second = simd::load(simd, &head[pairs + pair..2 * pairs]);
                let cosine = simd.load(&cosines[pair..]);
                let sine = simd.mul(simd.load(&sines[pair..]), simd.splat(direction));
                let lost = simd.mul(second, simd::math::neg(simd, sine));
                simd::store(simd, simd.mul_add(first, cosine, lost), &mut firsts[pair..]);
                simd::store(simd, simd.mul_add(second, cosine, simd.mul(first, sine)), &mut seconds[pair..]);
            }
            if !rest.is_empty() {
                rest.copy_from_slice(&head[2 * pairs..]);
            }
        }
    }
}
