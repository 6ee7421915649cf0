//! Reductions along the middle axis of a dense `[outer, length, inner]` tensor.

use std::ops::Range;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, math};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Output, Result, with_float, with_simd, with_stored};

use crate::expr::Binary;
use crate::long_sum::SPAN_STEPS;
use crate::strip::double::{binary, from_bits, to_bits};
use crate::strip::with_integer;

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

/// Operands: the input from the first item's first row, and a row of `f32` or of 64-bit numbers for each item.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reduce {
    /// What is computed.
    pub reduction: Reduction,
    /// The input's type.
    pub dtype: DType,
    /// How the axis is cut.
    pub chunks: Chunks,
    /// The size of the inner axis.
    pub inner: usize,
    /// The items of this vertex.
    pub items: Range<usize>,
    /// Its part of the inner axis.
    pub columns: Range<usize>,
}

impl Kernel for Reduce {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let output = &mut operands.output(1);
        if self.dtype.is_wide() {
            with_integer!(self.dtype, |T| self.integers::<T>(operands.read(0), output));
        } else {
            with_float!(self.dtype, |T| {
                let input = operands.read::<T>(0);
                match self.reduction {
                    Reduction::Sum => with_simd!(cpu, |simd| self.floats(simd, Reduction::Sum, input, output)),
                    Reduction::Max => with_simd!(cpu, |simd| self.floats(simd, Reduction::Max, input, output)),
                    Reduction::Min => with_simd!(cpu, |simd| self.floats(simd, Reduction::Min, input, output)),
                }
            });
        }
        Ok(())
    }
}

impl Reduction {
    #[inline(always)]
    fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }

    #[inline(always)]
    fn combine<S: Simd>(self, simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        match self {
            Self::Sum => simd.add(a, b),
            Self::Max => math::maximum(simd, a, b),
            Self::Min => math::minimum(simd, a, b),
        }
    }

    /// Combines the lanes, into every lane.
    #[inline(always)]
    pub(crate) fn across<S: Simd>(self, simd: S, mut vector: S::Vector) -> S::Vector {
        for _ in 0..S::LANES.ilog2() {
            let (low, high) = simd.interleave(vector, vector);
            vector = self.combine(simd, low, high);
        }
        vector
    }

    /// Combines contiguous elements, into every lane.
    #[inline(always)]
    pub(crate) fn of_slice<S: Simd, T: Stored>(self, simd: S, elements: &[T]) -> S::Vector {
        let mut total = simd.splat(self.identity());
        for span in elements.chunks(SPAN_STEPS * VECTORS * S::LANES) {
            total = self.combine(simd, total, self.by_lane(simd, span));
        }
        self.across(simd, total)
    }

    /// Combines the elements that fall into each lane.
    #[inline(always)]
    fn by_lane<S: Simd, T: Stored>(self, simd: S, elements: &[T]) -> S::Vector {
        let mut totals = [simd.splat(self.identity()); VECTORS];
        let blocks = elements.chunks_exact(VECTORS * S::LANES);
        let tail = blocks.remainder();
        for block in blocks {
            for (vector, total) in totals.iter_mut().enumerate() {
                *total = self.combine(simd, *total, T::load(simd, &block[vector * S::LANES..]));
            }
        }
        for part in tail.chunks(S::LANES) {
            totals[0] = self.combine(simd, totals[0], load_or(simd, part, self.identity()));
        }
        let halves = [self.combine(simd, totals[0], totals[1]), self.combine(simd, totals[2], totals[3])];
        self.combine(simd, halves[0], halves[1])
    }
}

/// Independent accumulators, which hide the latency of an addition.
const VECTORS: usize = 4;

/// The first elements, with `filler` in the lanes that a short slice does not fill.
#[inline(always)]
pub(crate) fn load_or<S: Simd, T: Stored>(simd: S, elements: &[T], filler: f32) -> S::Vector {
    const LANE: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let vector = T::load(simd, elements);
    if elements.len() >= S::LANES {
        return vector;
    }
    simd.select(simd.less(simd.load(&LANE), simd.splat(elements.len() as i32 as f32)), vector, simd.splat(filler))
}

impl Reduce {
    #[inline(always)]
    fn item<'a, T>(&self, input: &'a [T], item: usize) -> &'a [T] {
        let origin = self.chunks.rows(self.items.start).start;
        let rows = self.chunks.rows(item);
        &input[(rows.start - origin) * self.inner..(rows.end - origin) * self.inner]
    }

    fn integers<T: Pod + Into<i64>>(&self, input: &[T], output: &mut Output<'_>) {
        let (identity, combine): (i64, fn(i64, i64) -> i64) = match (self.reduction, self.dtype) {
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
        for item in self.items.clone() {
            let totals = output.row::<i64>(item - self.items.start);
            totals.fill(identity);
            for row in self.item(input, item).chunks(self.inner) {
                totals
                    .iter_mut()
                    .zip(&row[self.columns.clone()])
                    .for_each(|(total, &value)| *total = combine(*total, value.into()));
            }
        }
    }

    #[inline(always)]
    fn floats<S: Simd, T: Stored>(&self, simd: S, reduction: Reduction, input: &[T], output: &mut Output<'_>) {
        // Few enough rows to stay in the cache while each block of columns walks down them.
        const ROWS_AT_ONCE: usize = 32;
        for item in self.items.clone() {
            let input = self.item(input, item);
            let totals = output.row::<f32>(item - self.items.start);
            if self.inner == 1 {
                totals[0] = simd.first(reduction.of_slice(simd, input));
                continue;
            }
            totals.fill(reduction.identity());
            for rows in input.chunks(ROWS_AT_ONCE * self.inner) {
                let whole = totals.len() / (VECTORS * S::LANES) * (VECTORS * S::LANES);
                for first in (0..whole).step_by(VECTORS * S::LANES) {
                    self.columns::<S, T, VECTORS>(
                        simd,
                        reduction,
                        rows,
                        first,
                        &mut totals[first..][..VECTORS * S::LANES],
                    );
                }
                for (vector, totals) in totals[whole..].chunks_mut(S::LANES).enumerate() {
                    self.columns::<S, T, 1>(simd, reduction, rows, whole + vector * S::LANES, totals);
                }
            }
        }
    }

    #[inline(always)]
    fn columns<S: Simd, T: Stored, const V: usize>(
        &self,
        simd: S,
        reduction: Reduction,
        rows: &[T],
        first: usize,
        totals: &mut [f32],
    ) {
        let mut partial = [simd.splat(reduction.identity()); V];
        for row in rows.chunks_exact(self.inner) {
            let row = &row[self.columns.start + first..][..totals.len()];
            for (vector, partial) in partial.iter_mut().enumerate() {
                *partial = reduction.combine(simd, *partial, T::load(simd, &row[vector * S::LANES..]));
            }
        }
        for (partial, totals) in partial.into_iter().zip(totals.chunks_mut(S::LANES)) {
            simd.store(reduction.combine(simd, simd.load(totals), partial), totals);
        }
    }
}

/// Operands: whole outer slices of the input, and a `u32` for each of their columns. The first extreme or NaN wins.
#[derive(Debug, Serialize, Deserialize)]
pub struct ArgExtreme {
    /// Whether the smallest is sought.
    pub smallest: bool,
    /// The input's type.
    pub dtype: DType,
    /// The size of the middle axis: at least 1.
    pub length: usize,
    /// The size of the inner axis.
    pub inner: usize,
}

impl Kernel for ArgExtreme {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        with_stored!(@match self.dtype, T, self.search::<T>(operands.read(0), operands.write(1)), F32 => f32,
            F16 => half::f16, Bf16 => half::bf16, I32 => i32, U32 => u32, I64 => i64, U8 => u8, Bool => u8,
            I8 => i8, I16 => i16, U16 => u16, U64 => u64, F64 => f64);
        Ok(())
    }
}

impl ArgExtreme {
    fn search<T: PartialOrd + Copy>(&self, input: &[T], output: &mut [u32]) {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        for (slice, winners) in input.chunks(self.length * self.inner).zip(output.chunks_mut(self.inner)) {
            for (column, winner) in winners.iter_mut().enumerate() {
                let mut best = (0, slice[column]);
                for (index, &value) in (0..).zip(slice[column..].iter().step_by(self.inner)) {
                    if if self.smallest { value < best.1 } else { value > best.1 } || is_nan(value) && !is_nan(best.1) {
                        best = (index, value);
                    }
                }
                *winner = best.0;
            }
        }
    }
}
