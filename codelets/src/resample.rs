//! Weighted sums of pixels, with channels last: resizing, adaptive pooling, and folding the gradient of padding.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, is_common, load, store};
use tilewright_runtime::{Float, View, ViewMut};

/// One term of a weighted sum along an axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Term {
    /// Where its source is.
    pub offset: usize,
    /// Its factor.
    pub weight: f32,
}

/// Some lines of a result. A pixel sums each pair of a term of its line and a term of its column, whose offsets add up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lines {
    /// The terms of each line.
    pub lines: Vec<Vec<Term>>,
    /// The terms of each column.
    pub columns: Arc<[Vec<Term>]>,
}

/// `source` is one row of all elements that the offsets reach, and `pixels` has a row of channels for each result.
#[codelet(overwrites)]
pub(crate) fn resample<S: Simd, T: Float>(simd: S, source: View<T>, mut pixels: ViewMut<T>, terms: &Lines) {
    let source = source.as_slice().expect("it is one row");
    let mut pixels = pixels.iter_mut();
    for line in &terms.lines {
        for (column, pixel) in terms.columns.iter().zip(&mut pixels) {
            let mut first = 0;
            while is_common::<S>() && first + 4 * S::LANES <= pixel.len() {
                blend::<S, T, 4>(simd, source, first, [line, column], &mut pixel[first..][..4 * S::LANES]);
                first += 4 * S::LANES;
            }
            for channels in pixel[first..].chunks_mut(S::LANES) {
                blend::<S, T, 1>(simd, source, first, [line, column], channels);
                first += S::LANES;
            }
        }
    }
}

/// Up to `VECTORS` vectors of one pixel, from channel `first` on. Summing each line apart keeps large windows precise.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
fn blend<S: Simd, T: Float, const VECTORS: usize>(
    simd: S,
    source: &[T],
    first: usize,
    [line, column]: [&[Term]; 2],
    channels: &mut [T],
) {
    let mut sums = [simd.splat(0.0); VECTORS];
    for outer in line {
        let mut line_sums = [simd.splat(0.0); VECTORS];
        for inner in column {
            let pixel = &source[outer.offset + inner.offset + first..][..channels.len()];
            for vector in 0..VECTORS {
                let value = load(simd, &pixel[vector * S::LANES..]);
                line_sums[vector] = simd.mul_add(simd.splat(inner.weight), value, line_sums[vector]);
            }
        }
        for vector in 0..VECTORS {
            sums[vector] = simd.mul_add(simd.splat(outer.weight), line_sums[vector], sums[vector]);
        }
    }
    for vector in 0..VECTORS {
        store(simd, sums[vector], &mut channels[vector * S::LANES..]);
    }
}

/// One padded axis.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PaddedAxis {
    /// Its size, with the padding.
    pub size: usize,
    /// Each position of the padding, with the position that it is a copy of.
    pub copies: Vec<[usize; 2]>,
}

/// The spatial axes of a padded image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PaddedAxes(pub Vec<PaddedAxis>);

/// Adds the gradient of each padding pixel to that of the pixel which it copies, in place. Each row is an image.
///
/// With `overwrites`, the view is not cleared first.
#[codelet(overwrites)]
pub(crate) fn fold_padding<S: Simd, T: Float>(simd: S, mut images: ViewMut<T>, axes: &PaddedAxes) {
    for image in images.iter_mut() {
        let mut pitch = image.len();
        for PaddedAxis { size, copies } in &axes.0 {
            let slab_length = pitch;
            pitch /= size;
            for slab in image.chunks_mut(slab_length) {
                for &[from, to] in copies {
                    for first in (0..pitch).step_by(S::LANES) {
                        let part = |position: usize| position * pitch + first..(position + 1) * pitch;
                        let sum = simd.add(load(simd, &slab[part(to)]), load(simd, &slab[part(from)]));
                        store(simd, sum, &mut slab[part(to)]);
                    }
                }
            }
        }
    }
}
