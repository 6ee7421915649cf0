//! Reductions along the middle axis of a dense `[outer, length, inner]` tensor.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, load, load_or, math};
use tilewright_runtime::{DType, Element, Float, View, ViewMut};

use crate::expr::Binary;
use crate::long_sum::SPAN_STEPS;
use crate::strip::double::{binary, from_bits, to_bits};

/// How elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

/// The middle axis, cut into chunks that are reduced apart. An item is one chunk of one outer index.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Chunks {
    /// The size of the axis.
    pub length: usize,
    /// How many chunks it has.
    pub count: usize,
}

impl Chunks {
    /// The rows of `inner` elements that an item covers.
    pub fn rows(self, item: usize) -> Range<usize> {
        let outer = item / self.count;
        let chunk = item % self.count;
        let start = |chunk| outer * self.length + chunk * self.length / self.count;
        start(chunk)..start(chunk + 1)
    }
}

/// The items from `first` on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Items {
    /// How the axis is cut.
    pub chunks: Chunks,
    /// The first item.
    pub first: usize,
}

impl Items {
    /// The rows of the item at this position, counted from the first item's.
    #[inline]
    pub(crate) fn rows(self, position: usize) -> Range<usize> {
        let origin = self.chunks.rows(self.first).start;
        let rows = self.chunks.rows(self.first + position);
        rows.start - origin..rows.end - origin
    }
}

/// Runs `$body` with `$R` standing for the [`Combine`] of a [`Reduction`].
macro_rules! with_combine {
    ($reduction:expr, |$R:ident| $body:expr) => {
        with_combine!($reduction, $R, $body, Sum Max Min)
    };
    ($reduction:expr, $R:ident, $body:expr, $($variant:ident)*) => {
        match $reduction {
            $($crate::reduce::Reduction::$variant => {
                type $R = $crate::reduce::$variant;
                $body
            })*
        }
    };
}
pub(crate) use with_combine;

/// A [`Reduction`] as a type, so that a kernel holds the code of no other.
pub(crate) trait Combine {
    const IDENTITY: f32;

    fn combine<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;

    /// Combines contiguous elements, into every lane.
    #[inline(always)]
    fn of_slice<S: Simd, T: Float>(simd: S, elements: &[T]) -> S::Vector {
        let mut total = simd.splat(Self::IDENTITY);
        for span in elements.chunks(SPAN_STEPS * VECTORS * S::LANES) {
            total = Self::combine(simd, total, Self::by_lane(simd, span));
        }
        for _ in 0..S::LANES.ilog2() {
            let (low, high) = simd.interleave(total, total);
            total = Self::combine(simd, low, high);
        }
        total
    }

    /// Combines the elements that fall into each lane.
    #[inline(always)]
    fn by_lane<S: Simd, T: Float>(simd: S, elements: &[T]) -> S::Vector {
        let mut totals = [simd.splat(Self::IDENTITY); VECTORS];
        let blocks = elements.chunks_exact(VECTORS * S::LANES);
        let tail = blocks.remainder();
        for block in blocks {
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = Self::combine(simd, *total, load(simd, &block[vector * S::LANES..]));
            }
        }
        for part in tail.chunks(S::LANES) {
            totals[0] = Self::combine(simd, totals[0], load_or(simd, part, Self::IDENTITY));
        }
        let halves = [Self::combine(simd, totals[0], totals[1]), Self::combine(simd, totals[2], totals[3])];
        Self::combine(simd, halves[0], halves[1])
    }
}

pub(crate) struct Sum;
pub(crate) struct Max;
pub(crate) struct Min;

impl Combine for Sum {
    const IDENTITY: f32 = 0.0;

    #[inline(always)]
    fn combine<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.add(a, b)
    }
}

impl Combine for Max {
    const IDENTITY: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn combine<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        math::maximum(simd, a, b)
    }
}

impl Combine for Min {
    const IDENTITY: f32 = f32::INFINITY;

    #[inline(always)]
    fn combine<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        math::minimum(simd, a, b)
    }
}

/// Independent accumulators, which hide the latency of an addition.
const VECTORS: usize = 4;

/// Reduces the innermost axis. `elements` is one row, and `totals` one column.
#[codelet(overwrites)]
pub(crate) fn reduce_runs<T: Float>(
    simd: impl Simd,
    elements: View<T>,
    mut totals: ViewMut<f32>,
    reduction: Reduction,
    items: Items,
) {
    let elements = elements.row(0);
    with_combine!(reduction, |R| for position in 0..totals.rows() {
        totals[[position, 0]] = simd.first(R::of_slice(simd, &elements[items.rows(position)]));
    });
}

/// Reduces the rows of each item to one row of `totals`.
#[codelet(overwrites)]
pub(crate) fn reduce_columns<T: Float>(
    simd: impl Simd,
    rows: View<T>,
    mut totals: ViewMut<f32>,
    reduction: Reduction,
    items: Items,
) {
    for (position, totals) in totals.iter_mut().enumerate() {
        let rows = rows.block(items.rows(position), ..);
        with_combine!(reduction, |R| reduce_item::<_, T, R>(simd, rows, totals));
    }
}

#[codelet(helper)]
fn reduce_item<S: Simd, T: Float, R: Combine>(simd: S, rows: View<T>, totals: &mut [f32]) {
    // Few enough rows to stay in the cache while each block of columns walks down them.
    const ROWS_AT_ONCE: usize = 32;
    totals.fill(R::IDENTITY);
    for first_row in (0..rows.rows()).step_by(ROWS_AT_ONCE) {
        let rows = rows.block(first_row..rows.rows().min(first_row + ROWS_AT_ONCE), ..);
        let whole = totals.len() / (VECTORS * S::LANES) * (VECTORS * S::LANES);
        for first in (0..whole).step_by(VECTORS * S::LANES) {
            combine_rows::<S, T, R, VECTORS>(simd, rows, first, &mut totals[first..][..VECTORS * S::LANES]);
        }
        for (vector, totals) in totals[whole..].chunks_mut(S::LANES).enumerate() {
            combine_rows::<S, T, R, 1>(simd, rows, whole + vector * S::LANES, totals);
        }
    }
}

/// Combines the columns from `first` on into `totals`, which has up to `V` vectors.
#[codelet(helper)]
fn combine_rows<S: Simd, T: Float, R: Combine, const V: usize>(
    simd: S,
    rows: View<T>,
    first: usize,
    totals: &mut [f32],
) {
    let mut partial = [simd.splat(R::IDENTITY); V];
    for row in rows.block(.., first..first + totals.len()).iter() {
        for (vector, partial) in partial.iter_mut().enumerate() {
            *partial = R::combine(simd, *partial, load(simd, &row[vector * S::LANES..]));
        }
    }
    for (partial, totals) in partial.into_iter().zip(totals.chunks_mut(S::LANES)) {
        simd.store(R::combine(simd, simd.load(totals), partial), totals);
    }
}

/// As [`reduce_columns()`], for integers and `f64`. A `dtype` of `u64` or `f64` is given as the `i64` with its bits.
#[codelet(overwrites)]
#[inline(never)]
pub(crate) fn reduce_wide<T: Element + Into<i64>>(
    rows: View<T>,
    mut totals: ViewMut<i64>,
    reduction: Reduction,
    items: Items,
    dtype: DType,
) {
    let (identity, combine): (i64, fn(i64, i64) -> i64) = match (reduction, dtype) {
        (Reduction::Sum, DType::F64) => (0, |a, b| to_bits(from_bits(a) + from_bits(b))),
        (Reduction::Max, DType::F64) => {
            (to_bits(f64::NEG_INFINITY), |a, b| to_bits(binary(Binary::Maximum, from_bits(a), from_bits(b))))
        }
        (Reduction::Min, DType::F64) => {
            (to_bits(f64::INFINITY), |a, b| to_bits(binary(Binary::Minimum, from_bits(a), from_bits(b))))
        }
        (Reduction::Max, DType::U64) => (0, |a, b| (a as u64).max(b as u64) as i64),
        (Reduction::Min, DType::U64) => (-1, |a, b| (a as u64).min(b as u64) as i64),
        (Reduction::Sum, _) => (0, i64::wrapping_add),
        (Reduction::Max, _) => (i64::MIN, i64::max),
        (Reduction::Min, _) => (i64::MAX, i64::min),
    };
    for (position, totals) in totals.iter_mut().enumerate() {
        totals.fill(identity);
        for row in rows.block(items.rows(position), ..).iter() {
            totals.iter_mut().zip(row).for_each(|(total, &value)| *total = combine(*total, value.into()));
        }
    }
}

/// The position of the first extreme or NaN. A row of `slices` is a `[length, inner]` matrix, and a row of `winners`
/// has a position for each of its columns.
#[codelet(overwrites)]
#[inline(never)]
pub(crate) fn arg_extreme<T: Element + PartialOrd>(slices: View<T>, mut winners: ViewMut<u32>, smallest: bool) {
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let inner = winners.columns();
    for (slice, winners) in slices.iter().zip(winners.iter_mut()) {
        for (column, winner) in winners.iter_mut().enumerate() {
            let mut best = (0, slice[column]);
            for (index, &value) in (0..).zip(slice[column..].iter().step_by(inner)) {
                if if smallest { value < best.1 } else { value > best.1 } || is_nan(value) && !is_nan(best.1) {
                    best = (index, value);
                }
            }
            *winner = best.0;
        }
    }
}

/// As [`arg_extreme()`], along rows of floats. It finds a row's extreme, and then the first vector that holds it.
#[codelet(overwrites)]
pub(crate) fn arg_extreme_of_rows<S: Simd, T: Float>(
    simd: S,
    rows: View<T>,
    mut winners: ViewMut<u32>,
    smallest: bool,
) {
    for (row, winner) in rows.iter().zip(winners.iter_mut()) {
        let extreme = if smallest { Min::of_slice(simd, row) } else { Max::of_slice(simd, row) };
        let mut start = 0;
        while start + S::LANES < row.len() {
            let values = load(simd, &row[start..start + S::LANES]);
            if simd.any(simd.either(simd.equal(values, extreme), simd.not(simd.equal(values, values)))) {
                break;
            }
            start += S::LANES;
        }
        let extreme = simd.first(extreme);
        let before = row[start..].iter().take_while(|value| value.to_f32() != extreme && !value.to_f32().is_nan());
        winner[0] = (start + before.count()) as u32;
    }
}
