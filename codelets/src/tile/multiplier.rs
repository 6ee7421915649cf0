//! The tuned product on views.
//!
//! The micro-kernel needs words in its format, and whole vectors of `f32` to sum into. Whatever does not lie in memory
//! like that passes through a buffer on the stack, a piece at a time. Each sum takes its terms in rising order either
//! way, so its bits do not depend on how the operands lie.
//!
//! ```text
//! product       the destination, in place or through a buffer
//!   sum_into      the right side, in place or packed in pieces. A few rows widen it in registers
//!     by_words      the left side, in place or packed in pieces
//! ```

use std::{ops::Range, ptr};

use tilewright_runtime::simd::{self, Simd};
use tilewright_runtime::{Cpu, DType, Element, Float, Target, View, ViewMut, with_float, with_simd};

use super::{FEW_ROWS, Left, Packed, Right, few_rows};
use crate::gemm::{DenseProduct, Format, Matrix, MicroKernel};

/// The size of a piece on the stack: whole micro-tiles and vectors, and together about an L1 cache.
const PIECE_ROWS: usize = 48;
const PIECE_COLUMNS: usize = 64;
const PIECE_STEPS: usize = 64;

/// Multiplies matrices with the library's own micro-kernels. A tile codelet gets it as an argument.
///
/// Operands may hold `f32`, `f16` or `bf16`, and sums are always in `f32`. Sizes that do not agree panic.
#[derive(Clone, Copy, Debug)]
pub struct Multiplier {
    cpu: Cpu,
    target: Target,
    kernel: &'static MicroKernel,
    round: DType,
    /// The address and the bytes of what products prefetch.
    upcoming: (usize, usize),
}

/// Where a product goes. A [`ViewMut`] of floats converts to it, and so does a mutable reference to one.
pub struct Destination<'a> {
    bytes: ViewMut<'a, u8>,
    dtype: DType,
}

impl<'a, T: Float> From<ViewMut<'a, T>> for Destination<'a> {
    #[inline]
    fn from(view: ViewMut<'a, T>) -> Self {
        Self { bytes: view.cast(), dtype: T::DTYPE }
    }
}

impl<'a, T: Float> From<&'a mut ViewMut<'_, T>> for Destination<'a> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        view.block_mut(.., ..).into()
    }
}

impl Destination<'_> {
    pub(crate) fn size(&self) -> [usize; 2] {
        [self.bytes.rows(), self.bytes.columns() / self.dtype.bytes()]
    }

    pub(crate) fn block(&mut self, rows: Range<usize>, columns: Range<usize>) -> Destination<'_> {
        let size = self.dtype.bytes();
        Destination { bytes: self.bytes.block_mut(rows, columns.start * size..columns.end * size), dtype: self.dtype }
    }
}

/// Rows of `f32` in whole vectors, which a product sets or adds to.
pub(super) struct Sums<'a> {
    pub words: &'a mut [f32],
    pub pitch: usize,
    pub accumulates: bool,
}

impl Sums<'_> {
    /// The sums from a row and a column on, for the terms from `first_term` on.
    fn rest(&mut self, row: usize, column: usize, first_term: usize) -> Sums<'_> {
        let words = &mut self.words[row * self.pitch + column..];
        Sums { words, pitch: self.pitch, accumulates: self.accumulates || first_term > 0 }
    }
}

/// `range` in pieces of at most `length`.
fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

impl Multiplier {
    pub(super) fn new(cpu: Cpu, target: Target) -> Self {
        Self { cpu, target, kernel: MicroKernel::for_f32(target), round: DType::F32, upcoming: (0, 0) }
    }

    /// A multiplier that first rounds both sides to `bf16`. Where the CPU has fast instructions for that type, it is
    /// up to twice as fast.
    #[must_use]
    pub fn in_bf16(self) -> Self {
        Self { kernel: MicroKernel::fastest(self.target, DType::Bf16, 2), round: DType::Bf16, ..self }
    }

    /// A multiplier whose products also fetch `view` into the cache, where their arithmetic hides the wait. It suits rows
    /// that follow one another, such as the next block of a loop, and changes no result.
    #[inline]
    #[must_use]
    pub fn prefetching<T: Element>(self, view: View<'_, T>) -> Self {
        let elements = view.as_slice().unwrap_or_default();
        Self { upcoming: (elements.as_ptr().addr(), size_of_val(elements)), ..self }
    }

    /// As [`Self::prefetching`], for floats of any type.
    pub(crate) fn prefetching_floats(self, floats: Left<'_>) -> Self {
        self.prefetching(floats.bytes)
    }

    /// `destination = left × right`.
    #[inline]
    #[track_caller]
    pub fn multiply<'l, 'r, 'd>(
        self,
        left: impl Into<Left<'l>>,
        right: impl Into<Right<'r>>,
        destination: impl Into<Destination<'d>>,
    ) {
        self.product(left.into(), right.into(), destination.into(), false);
    }

    /// `destination += left × right`.
    #[inline]
    #[track_caller]
    pub fn multiply_add<'l, 'r, 'd>(
        self,
        left: impl Into<Left<'l>>,
        right: impl Into<Right<'r>>,
        destination: impl Into<Destination<'d>>,
    ) {
        self.product(left.into(), right.into(), destination.into(), true);
    }

    /// Packs a right side for several products of this multiplier. It replaces what `packed` held.
    #[inline]
    #[track_caller]
    pub fn pack<'r>(self, right: impl Into<Right<'r>>, packed: &mut Packed<'_>) {
        packed.fill(self, right.into());
    }

    /// Copies a matrix of floats to one of the same size, and rounds it to that one's type.
    #[inline]
    #[track_caller]
    pub fn copy<'d, T: Float>(self, source: View<'_, T>, destination: impl Into<Destination<'d>>) {
        self.convert(source.into(), destination.into());
    }

    pub(super) fn cpu(self) -> Cpu {
        self.cpu
    }

    pub(super) fn format(self) -> Format {
        self.kernel.format
    }

    pub(super) fn lanes(self) -> usize {
        self.kernel.lanes
    }

    /// The type that operands are rounded to.
    pub(super) fn round(self) -> DType {
        self.round
    }

    #[track_caller]
    pub(crate) fn convert(self, source: Left<'_>, destination: Destination<'_>) {
        let [from, to] = [source.size(), destination.size()];
        assert!(from == to, "a matrix of {from:?} cannot be copied to one of {to:?}");
        with_float!(source.dtype, |T| with_float!(destination.dtype, |U| {
            let (source, target) = (source.bytes.cast::<T>(), destination.bytes.cast::<U>());
            with_simd!(self.cpu, |simd| convert_rows(simd, source, target));
        }));
    }

    #[track_caller]
    fn product(self, left: Left<'_>, right: Right<'_>, mut destination: Destination<'_>, accumulates: bool) {
        let sizes @ [[rows, terms], [_, columns], _] = [left.size(), right.size(), destination.size()];
        let [a, b, c] = sizes;
        assert!(
            [b, c] == [[terms, columns], [rows, columns]],
            "the product of {a:?} and {b:?} is not a matrix of {c:?}"
        );
        if rows == 0 || columns == 0 || terms == 0 {
            if !accumulates {
                destination.bytes.fill(0);
            }
            return;
        }
        if let Some(packed) = right.packed_as().filter(|&packed| packed != self.round) {
            panic!("the right side was packed for a product in {packed}, but this one is in {}", self.round);
        }
        let mut done = 0;
        if destination.dtype == DType::F32 {
            let mut sums = destination.bytes.block_mut(.., ..).cast::<f32>();
            let pitch = sums.view().stride();
            let in_whole_vectors = columns.min(sums.view().padded_columns() / self.lanes() * self.lanes());
            if let Some(words) = sums.hull_mut().filter(|_| in_whole_vectors > 0) {
                done = in_whole_vectors;
                let right = if done < columns { right.block(0..terms, 0..done) } else { right };
                self.sum_into(left, right, Sums { words, pitch, accumulates });
            }
        }
        if done < columns {
            let rest = destination.block(0..rows, done..columns);
            self.through_buffer(left, right.block(0..terms, done..columns), rest, accumulates);
        }
    }

    #[inline(never)]
    fn through_buffer(self, left: Left<'_>, right: Right<'_>, mut destination: Destination<'_>, accumulates: bool) {
        let mut words = [0.0; PIECE_ROWS * PIECE_COLUMNS];
        let [height, terms] = left.size();
        for rows in pieces(0..height, PIECE_ROWS) {
            for columns in pieces(0..right.size()[1], PIECE_COLUMNS) {
                let size = [rows.len(), columns.len()];
                let piece = destination.block(rows.clone(), columns.clone());
                if accumulates {
                    let sums = ViewMut::<f32>::padded(&mut words, size, PIECE_COLUMNS, 0);
                    with_float!(piece.dtype, |T| self.copy(piece.bytes.view().cast::<T>(), sums));
                }
                let sums = Sums { words: &mut words, pitch: PIECE_COLUMNS, accumulates };
                self.sum_into(left.block(rows.clone(), 0..terms), right.block(0..terms, columns), sums);
                self.copy(View::strided(&words, size, PIECE_COLUMNS), piece);
            }
        }
    }

    fn sum_into(self, left: Left<'_>, right: Right<'_>, sums: Sums<'_>) {
        if let (Some(left), Some(right), DType::F32) = (left.wide_rows(), right.plain(), self.round)
            && left.rows() <= FEW_ROWS
        {
            return few_rows::multiply(self.cpu, left, right, sums, self.upcoming);
        }
        match right.words(self) {
            Some((words, pitch)) => self.by_words(left, (words, pitch), right.size()[1], sums),
            None => self.packing_right(left, right, sums),
        }
    }

    #[inline(never)]
    fn packing_right(self, left: Left<'_>, right: Right<'_>, mut sums: Sums<'_>) {
        let mut words = [0.0; PIECE_STEPS * PIECE_COLUMNS];
        let [rows, depth] = left.size();
        for columns in pieces(0..right.size()[1], PIECE_COLUMNS) {
            for terms in pieces(0..depth, PIECE_STEPS * self.format().terms_per_word()) {
                right.block(terms.clone(), columns.clone()).pack(self, &mut words, PIECE_COLUMNS);
                let sums = sums.rest(0, columns.start, terms.start);
                self.by_words(left.block(0..rows, terms), (&words, PIECE_COLUMNS), columns.len(), sums);
            }
        }
    }

    /// The right side is given as its words and their pitch.
    fn by_words(self, left: Left<'_>, right: (&[f32], usize), columns: usize, mut sums: Sums<'_>) {
        let [rows, depth] = left.size();
        let terms_per_word = self.format().terms_per_word();
        let mut done = 0;
        if let Some(words) = left.words(self).filter(|_| depth >= terms_per_word) {
            self.dense(words, right, [rows, depth / terms_per_word, columns], sums.rest(0, 0, 0));
            done = depth / terms_per_word * terms_per_word;
        }
        match depth - done {
            0 => {}
            1 => self.packing_left::<1>(left, done, right, columns, sums),
            _ => self.packing_left::<PIECE_STEPS>(left, done, right, columns, sums),
        }
    }

    /// Adds the terms from `first_term` on, in pieces of so many steps.
    #[inline(never)]
    fn packing_left<const STEPS: usize>(
        self,
        left: Left<'_>,
        first_term: usize,
        (right, pitch): (&[f32], usize),
        columns: usize,
        mut sums: Sums<'_>,
    ) {
        let mut words = [[0.0; PIECE_ROWS]; STEPS];
        let words = words.as_flattened_mut();
        let [height, depth] = left.size();
        let terms_per_word = self.format().terms_per_word();
        for rows in pieces(0..height, PIECE_ROWS) {
            for terms in pieces(first_term..depth, STEPS * terms_per_word) {
                // The transpose of a left side is packed as a right side is.
                left.block(rows.clone(), terms.clone()).transposed().into_right().pack(self, words, PIECE_ROWS);
                let piece = Matrix { words, row_step: 1, column_step: PIECE_ROWS };
                let right = (&right[terms.start / terms_per_word * pitch..], pitch);
                let size = [rows.len(), terms.len().div_ceil(terms_per_word), columns];
                self.dense(piece, right, size, sums.rest(rows.start, 0, terms.start));
            }
        }
    }

    fn dense(self, a: Matrix<'_>, (b, b_pitch): (&[f32], usize), [rows, steps, columns]: [usize; 3], sums: Sums<'_>) {
        let (address, bytes) = self.upcoming;
        let upcoming = ptr::slice_from_raw_parts(ptr::without_provenance(address), bytes / size_of::<f32>());
        let Sums { words: sums, pitch: sums_pitch, accumulates } = sums;
        let product = DenseProduct { a, b, b_pitch, sums, sums_pitch, rows, steps, columns, accumulates, upcoming };
        self.kernel.multiply(self.cpu, product);
    }
}

#[inline(always)]
fn convert_rows<S: Simd, T: Float, U: Float>(simd: S, source: View<'_, T>, mut target: ViewMut<'_, U>) {
    /// Hardware prefetchers miss short pieces of long rows.
    const ROWS_AHEAD: usize = 16;
    let ahead = ROWS_AHEAD * source.stride();
    let whole = source.columns() / S::LANES * S::LANES;
    for (source, target) in source.iter().zip(target.iter_mut()) {
        for (source, target) in source.chunks_exact(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
            simd::prefetch(source.as_ptr().wrapping_add(ahead));
            simd::store(simd, simd::load(simd, source), target);
        }
        if whole < source.len() {
            simd::store(simd, simd::load(simd, &source[whole..]), &mut target[whole..]);
        }
    }
}
