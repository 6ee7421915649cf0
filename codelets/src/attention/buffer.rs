//! The matrices that attention keeps in scratch memory, as operands and results of its products.

use std::ops::Range;

use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{Cpu, DType, Output, with_float, with_simd};

use crate::gemm::pack::{Convert, Pack, Piece};
use crate::gemm::{DenseProduct, Format, Matrix};

/// A matrix of floats whose rows are contiguous.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// In elements.
    pub row_stride: usize,
}

impl Source<'_> {
    /// Packs a right side into one panel of `width`. Its terms and its columns are so many elements apart.
    fn packer(self, format: Format, term_step: usize, column_step: usize, width: usize) -> Pack {
        let dtype = self.dtype;
        let row_step = term_step * format.terms_per_word();
        Pack {
            dtype,
            round: dtype,
            format,
            term_step,
            row_step,
            column_step,
            width,
            panel_pitch: 0,
            pieces: Vec::new(),
        }
    }
}

/// Rows of words.
pub(super) struct Buffer<'a> {
    pub words: &'a mut [f32],
    /// From one row to the next, in whole vectors.
    pub pitch: usize,
}

impl Buffer<'_> {
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix { words: self.words, row_step: self.pitch, column_step: 1 }
    }

    pub fn transposed(&self) -> Matrix<'_> {
        Matrix { words: self.words, row_step: 1, column_step: self.pitch }
    }

    /// Its first rows and columns, which hold `f32`.
    pub fn as_source(&self, rows: usize, columns: usize) -> Source<'_> {
        Source { bytes: bytemuck::cast_slice(self.words), dtype: DType::F32, rows, columns, row_stride: self.pitch }
    }

    /// Loads the left side of a product, whose sums run along the rows of `source`. Those must fill whole words.
    pub fn load_left(&mut self, cpu: Cpu, format: Format, source: Source<'_>) {
        if format == Format::F32 {
            // With one term in a word, the two sides are packed alike.
            return self.load_right(cpu, format, source);
        }
        let convert = Convert { from: source.dtype, round: format.dtype(), format };
        let size = source.dtype.bytes();
        for (row, words) in self.words.chunks_mut(self.pitch).take(source.rows).enumerate() {
            let elements = &source.bytes[row * source.row_stride * size..][..source.columns * size];
            convert.apply(cpu, elements, &mut words[..source.columns / format.terms_per_word()]);
        }
    }

    /// Loads the right side of a product, whose sums run down the columns of `source`. Zeros fill the last words.
    pub fn load_right(&mut self, cpu: Cpu, format: Format, source: Source<'_>) {
        let terms = format.terms_per_word();
        let whole = Piece { source: 0, target: 0, rows: source.rows / terms, columns: source.columns };
        source.packer(format, source.row_stride, 1, self.pitch).copy(cpu, &[whole], source.bytes, self.words);
        if format == Format::Bf16Pairs && !source.rows.is_multiple_of(terms) {
            // The last row is paired with itself, and then loses its upper halves.
            let words = &mut self.words[whole.rows * self.pitch..][..self.pitch];
            let last = Piece { source: (source.rows - 1) * source.row_stride, rows: 1, ..whole };
            source.packer(format, 0, 1, self.pitch).copy(cpu, &[last], source.bytes, words);
            words.iter_mut().for_each(|word| *word = f32::from_bits(word.to_bits() & 0xFFFF));
        }
    }

    /// Loads the transpose of `source` as the right side of a product. The rows of `source` must fill whole words.
    pub fn load_right_transposed(&mut self, cpu: Cpu, format: Format, source: Source<'_>) {
        let piece =
            Piece { source: 0, target: 0, rows: source.columns / format.terms_per_word(), columns: source.rows };
        source.packer(format, 1, source.row_stride, self.pitch).copy(cpu, &[piece], source.bytes, self.words);
    }

    /// Describes `self = a × b`.
    pub fn product<'a>(
        &'a mut self,
        a: Matrix<'a>,
        b: &'a Buffer<'_>,
        rows: usize,
        steps: usize,
        columns: usize,
    ) -> DenseProduct<'a> {
        DenseProduct {
            a,
            b: b.words,
            b_pitch: b.pitch,
            sums: self.words,
            sums_pitch: self.pitch,
            rows,
            steps,
            columns,
            accumulates: false,
            upcoming: &b.words[..0],
        }
    }

    /// Describes `self += a × b`.
    pub fn add_product<'a>(
        &'a mut self,
        a: Matrix<'a>,
        b: &'a Buffer<'_>,
        rows: usize,
        steps: usize,
        columns: usize,
    ) -> DenseProduct<'a> {
        DenseProduct { accumulates: true, ..self.product(a, b, rows, steps, columns) }
    }

    /// Multiplies the first `width` elements of the first rows, each by its factor.
    pub fn scale_rows(&mut self, cpu: Cpu, factors: &[f32], width: usize) {
        with_simd!(cpu, |simd| for (row, &factor) in self.words.chunks_mut(self.pitch).zip(factors) {
            scale_row(simd, row, factor, width);
        });
    }

    /// Writes its first rows to a block of `output`.
    pub fn store(&self, cpu: Cpu, dtype: DType, output: &mut Output<'_>, rows: Range<usize>, columns: Range<usize>) {
        with_float!(dtype, |T| with_simd!(cpu, |simd| for (own, row) in rows.enumerate() {
            store_row::<_, T>(simd, &self.words[own * self.pitch..], &mut output.row(row)[columns.clone()]);
        }));
    }
}

#[inline(always)]
fn scale_row<S: Simd>(simd: S, row: &mut [f32], factor: f32, width: usize) {
    for part in row[..width.next_multiple_of(S::LANES)].chunks_exact_mut(S::LANES) {
        simd.store(simd.mul(simd.load(part), simd.splat(factor)), part);
    }
}

#[inline(always)]
fn store_row<S: Simd, T: Stored>(simd: S, source: &[f32], target: &mut [T]) {
    for (source, target) in source.chunks_exact(S::LANES).zip(target.chunks_mut(S::LANES)) {
        T::store(simd, simd.load(source), target);
    }
}
