//! The two sides of a product of views, and how they become the words that a micro-kernel reads.

use std::ops::{Range, RangeBounds};

use half::bf16;
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{DType, Float, Transposed, View, ViewMut, positions, with_float};

use super::Multiplier;
use crate::gemm::pack::{Pack, Piece};
use crate::gemm::{Format, Matrix};

/// The left side of a product. A [`View`] of floats, its transpose, and a reference to a [`ViewMut`] convert to it.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub(super) bytes: View<'a, u8>,
    pub(super) dtype: DType,
    is_transposed: bool,
}

/// The right side of a product. What converts to a [`Left`] converts to it, and so does a reference to a [`Packed`].
#[derive(Clone, Copy)]
pub struct Right<'a>(Side<'a>);

#[derive(Clone, Copy)]
enum Side<'a> {
    View(Left<'a>),
    Packed(PackedBlock<'a>),
}

/// Some rows and columns of what a [`Packed`] holds.
#[derive(Clone, Copy)]
struct PackedBlock<'a> {
    /// All rows of words, in the block's columns.
    words: View<'a, f32>,
    contents: Contents,
    first_row: usize,
    rows: usize,
}

/// Scratch memory for the right side of several products, in the layout that the product reads fastest.
///
/// Its `#[size(rows, columns)]` is that of the largest matrix that [`Multiplier::pack`] may put into it.
pub struct Packed<'a> {
    words: ViewMut<'a, f32>,
    contents: Contents,
}

#[derive(Clone, Copy)]
struct Contents {
    rows: usize,
    columns: usize,
    format: Format,
    /// The type that the elements were rounded to.
    round: DType,
}

impl<'a, T: Float> From<View<'a, T>> for Left<'a> {
    #[inline]
    fn from(view: View<'a, T>) -> Self {
        Self { bytes: view.cast(), dtype: T::DTYPE, is_transposed: false }
    }
}

impl<'a, T: Float> From<Transposed<'a, T>> for Left<'a> {
    #[inline]
    fn from(transposed: Transposed<'a, T>) -> Self {
        Self::from(transposed.transposed()).transposed()
    }
}

impl<'a, T: Float> From<&'a ViewMut<'_, T>> for Left<'a> {
    #[inline]
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.view().into()
    }
}

impl<'a, T: Float> From<View<'a, T>> for Right<'a> {
    #[inline]
    fn from(view: View<'a, T>) -> Self {
        Left::from(view).into_right()
    }
}

impl<'a, T: Float> From<Transposed<'a, T>> for Right<'a> {
    #[inline]
    fn from(transposed: Transposed<'a, T>) -> Self {
        Left::from(transposed).into_right()
    }
}

impl<'a, T: Float> From<&'a ViewMut<'_, T>> for Right<'a> {
    #[inline]
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.view().into()
    }
}

impl<'a> From<&'a Packed<'_>> for Right<'a> {
    fn from(packed: &'a Packed<'_>) -> Self {
        packed.block(.., ..)
    }
}

impl<'a> Left<'a> {
    pub(crate) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    #[inline]
    pub(crate) fn into_right(self) -> Right<'a> {
        Right(Side::View(self))
    }

    /// Exchanges the two if it is transposed, which converts between its own axes and those of its memory.
    fn oriented<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.is_transposed { [second, first] } else { [first, second] }
    }

    /// Its rows and columns.
    pub(crate) fn size(&self) -> [usize; 2] {
        self.oriented([self.bytes.rows(), self.bytes.columns() / self.dtype.bytes()])
    }

    /// From one row to the next, and from one column to the next, in elements.
    fn steps(&self) -> [usize; 2] {
        self.oriented([self.bytes.stride() / self.dtype.bytes(), 1])
    }

    /// Its elements, if they are rows of `f32`.
    pub(super) fn wide_rows(&self) -> Option<View<'a, f32>> {
        (self.dtype == DType::F32 && !self.is_transposed).then(|| self.bytes.cast())
    }

    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let [rows, columns] = self.oriented([rows, columns]);
        let size = self.dtype.bytes();
        Self { bytes: self.bytes.block(rows, columns.start * size..columns.end * size), ..self }
    }

    fn element(&self, row: usize, column: usize) -> f32 {
        with_float!(self.dtype, |T| self.bytes.cast::<T>()[self.oriented([row, column])].to_f32())
    }

    /// Its memory, if the micro-kernel can read that as it is. A last column that does not fill a word is left out.
    pub(super) fn words(&self, multiplier: Multiplier) -> Option<Matrix<'a>> {
        let format = multiplier.format();
        let terms = format.terms_per_word();
        let [row_step, column_step] = self.steps();
        let has_whole_words = terms == 1 || !self.is_transposed && row_step.is_multiple_of(terms);
        let is_exact = self.dtype == format.dtype() && self.dtype == multiplier.round();
        let bytes = self.bytes.hull().filter(|_| is_exact && has_whole_words)?;
        let words = bytemuck::try_cast_slice(&bytes[..bytes.len() / size_of::<f32>() * size_of::<f32>()]).ok()?;
        Some(Matrix { words, row_step: row_step / terms, column_step })
    }

    /// Packs it as a right side, with the vector code of the product's own packing. `bytes` is its hull.
    fn pack(&self, multiplier: Multiplier, bytes: &[u8], words: &mut [f32], pitch: usize) {
        let format = multiplier.format();
        let terms = format.terms_per_word();
        let [rows, columns] = self.size();
        let [term_step, column_step] = self.steps();
        let pack = Pack {
            dtype: self.dtype,
            round: multiplier.round(),
            format,
            term_step,
            row_step: term_step * terms,
            column_step,
            width: pitch,
            panel_pitch: 0,
            pieces: Vec::new(),
        };
        let whole = Piece { source: 0, target: 0, rows: rows / terms, columns };
        pack.copy(multiplier.cpu(), &[whole], bytes, words);
        if !rows.is_multiple_of(terms) {
            // The last row is paired with itself, and then loses its upper halves.
            let words = &mut words[whole.rows * pitch..];
            let last = Piece { source: (rows - 1) * term_step, rows: 1, ..whole };
            Pack { term_step: 0, row_step: 0, ..pack }.copy(multiplier.cpu(), &[last], bytes, words);
            words[..columns].iter_mut().for_each(|word| *word = f32::from_bits(word.to_bits() & 0xFFFF));
        }
    }
}

impl PackedBlock<'_> {
    fn element(&self, row: usize, column: usize) -> f32 {
        let row = self.first_row + row;
        match self.contents.format {
            Format::F32 => self.words[[row, column]],
            Format::Bf16Pairs => bytemuck::cast::<_, [bf16; 2]>(self.words[[row / 2, column]])[row % 2].to_f32(),
        }
    }
}

impl<'a> Right<'a> {
    /// Its rows and columns.
    pub(super) fn size(&self) -> [usize; 2] {
        match &self.0 {
            Side::View(view) => view.size(),
            Side::Packed(block) => [block.rows, block.words.columns()],
        }
    }

    /// Its view, unless it is packed or transposed.
    pub(super) fn plain(&self) -> Option<Left<'a>> {
        if let Side::View(view @ Left { is_transposed: false, .. }) = self.0 { Some(view) } else { None }
    }

    /// The type that it was rounded to, if it is packed.
    pub(super) fn packed_as(&self) -> Option<DType> {
        if let Side::Packed(block) = &self.0 { Some(block.contents.round) } else { None }
    }

    pub(super) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self(match self.0 {
            Side::View(view) => Side::View(view.block(rows, columns)),
            Side::Packed(block) => Side::Packed(PackedBlock {
                words: block.words.block_with_padding(columns),
                first_row: block.first_row + rows.start,
                rows: rows.len(),
                ..block
            }),
        })
    }

    /// Its words and their pitch, if the micro-kernel can read whole vectors of its memory as it is.
    pub(super) fn words(&self, multiplier: Multiplier) -> Option<(&'a [f32], usize)> {
        let width = self.size()[1].next_multiple_of(multiplier.lanes());
        let words = match self.0 {
            Side::View(Left { bytes, dtype: DType::F32, is_transposed: false }) if multiplier.round() == DType::F32 => {
                bytes.cast()
            }
            Side::View(_) => return None,
            Side::Packed(PackedBlock { words, contents, first_row, rows }) => {
                let terms = contents.format.terms_per_word();
                let end = first_row + rows;
                // A row outside the block must not share a word with one inside, in case it holds NaN.
                if !first_row.is_multiple_of(terms) || !end.is_multiple_of(terms) && end != contents.rows {
                    return None;
                }
                words.block(first_row / terms..end.div_ceil(terms), ..)
            }
        };
        words.hull().filter(|_| words.padded_columns() >= width).map(|hull| (hull, words.stride()))
    }

    /// Writes it as rows of words that are `pitch` apart, in whole vectors.
    pub(super) fn pack(&self, multiplier: Multiplier, words: &mut [f32], pitch: usize) {
        let [rows, columns] = self.size();
        if rows == 0 || columns == 0 {
            return;
        }
        if let Side::View(view) = &self.0
            && let Some(bytes) = view.bytes.hull()
        {
            return view.pack(multiplier, bytes, words, pitch);
        }
        // What is left is rare: a block of a result's columns, or a block of packed words that splits them.
        let term = |row: usize, column: usize| match &self.0 {
            _ if row >= rows => 0.0,
            Side::View(view) => view.element(row, column),
            Side::Packed(block) => block.element(row, column),
        };
        let format = multiplier.format();
        for (step, words) in words.chunks_mut(pitch).take(rows.div_ceil(format.terms_per_word())).enumerate() {
            for (column, word) in words[..columns].iter_mut().enumerate() {
                *word = match (format, multiplier.round()) {
                    (Format::F32, DType::F32) => term(step, column),
                    (Format::F32, _) => bf16::from_f32(term(step, column)).to_f32(),
                    (Format::Bf16Pairs, _) => {
                        bytemuck::cast([0, 1].map(|half| bf16::from_f32(term(2 * step + half, column))))
                    }
                };
            }
        }
    }
}

impl<'a> Packed<'a> {
    pub(super) fn new(words: ViewMut<'a, f32>) -> Self {
        Self { words, contents: Contents { rows: 0, columns: 0, format: Format::F32, round: DType::F32 } }
    }

    /// The rows of the matrix that it holds.
    pub fn rows(&self) -> usize {
        self.contents.rows
    }

    /// The columns of the matrix that it holds.
    pub fn columns(&self) -> usize {
        self.contents.columns
    }

    /// Some rows and columns of that matrix. A product is fastest if the columns start at a multiple of 16, and in bf16
    /// if the rows start and end at an even one or at the end.
    #[track_caller]
    pub fn block(&self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Right<'_> {
        self.checked_block(positions(rows, self.rows()), positions(columns, self.columns()))
    }

    #[track_caller]
    fn checked_block(&self, rows: Range<usize>, columns: Range<usize>) -> Right<'_> {
        let contents @ Contents { rows: height, columns: width, .. } = self.contents;
        let is_inside = |range: &Range<usize>, size: usize| range.start <= range.end && range.end <= size;
        assert!(
            is_inside(&rows, height) && is_inside(&columns, width),
            "the block {:?} is outside a packed matrix of {height} rows and {width} columns",
            [&rows, &columns]
        );
        // Any word after the block may serve as its padding, since it reaches only the padding of the sums.
        let words = self.words.view().block_with_padding(columns);
        Right(Side::Packed(PackedBlock { words, contents, first_row: rows.start, rows: rows.len() }))
    }

    #[track_caller]
    pub(super) fn fill(&mut self, multiplier: Multiplier, source: Right<'_>) {
        let [rows, columns] = source.size();
        let [height, width] = [self.words.rows(), self.words.columns()];
        assert!(
            rows <= height && columns <= width,
            "a matrix of {rows} rows and {columns} columns does not fit packed memory of {height} and {width}"
        );
        let pitch = self.words.view().stride().max(MAX_LANES);
        source.pack(multiplier, self.words.hull_mut().unwrap_or_default(), pitch);
        self.contents = Contents { rows, columns, format: multiplier.format(), round: multiplier.round() };
    }
}
