//! Copies matrices into panels of words, as the micro-kernels read them.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, is_common, pair_bf16, prefetch};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_any_float, with_simd};

use super::Format;
use crate::strip::{gather, transposed_square};

/// One matrix of those that a [`Pack`] copies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Piece {
    /// Its first element.
    pub source: usize,
    /// Its first word.
    pub target: usize,
    /// Its rows of words.
    pub rows: usize,
    /// Its columns.
    pub columns: usize,
}

/// Operands: the source, then the words. A panel's last vector is padded with zeros, as far as its width allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pack {
    /// The source's type.
    pub dtype: DType,
    /// The type that values are rounded to.
    pub round: DType,
    /// What the words hold.
    pub format: Format,
    /// The distance in the source between the terms of one word, if it has several.
    pub term_step: usize,
    /// The distance in the source between rows of words.
    pub row_step: usize,
    /// The distance in the source between columns.
    pub column_step: usize,
    /// The words in a row of a panel.
    pub width: usize,
    /// From one panel to the next, in words.
    pub panel_pitch: usize,
    /// What is copied.
    pub pieces: Vec<Piece>,
}

impl Kernel for Pack {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        self.copy(cpu, &self.pieces, operands.read(0), operands.write(1));
        Ok(())
    }
}

impl Pack {
    /// The distance between the two terms of a word, if it has two.
    #[inline(always)]
    fn pair_step(&self) -> Option<usize> {
        match self.format {
            Format::F32 => None,
            Format::Bf16Pairs => Some(self.term_step),
        }
    }

    /// Copies `pieces`, and ignores [`Self::pieces`].
    pub(crate) fn copy(&self, cpu: Cpu, pieces: &[Piece], source: &[u8], words: &mut [f32]) {
        with_any_float!(self.dtype, |T| {
            for piece in pieces.iter().filter(|piece| piece.rows > 0 && piece.columns > 0) {
                let source: &[T] = cast_slice(source);
                let source = &source[piece.source..];
                let words = &mut words[piece.target..];
                let transposes_pairs = cpu.target().lanes() == MAX_LANES;
                let mut done = 0;
                if self.column_step != 1
                    && matches!((self.row_step, self.pair_step(), transposes_pairs), (1, None, _) | (2, Some(1), true))
                {
                    let words = &mut *words;
                    done = with_simd!(cpu, |simd| self.by_columns(simd, piece, source, words));
                }
                if done < piece.rows {
                    with_simd!(cpu, |simd| self.by_rows(simd, piece, done, source, words));
                }
            }
        });
    }

    #[inline(always)]
    fn rounded<S: Simd, T: Stored>(&self, simd: S, vector: S::Vector) -> S::Vector {
        rounded::<S, T>(simd, vector, self.dtype, self.round)
    }

    #[inline(always)]
    fn is_exact<T>(&self) -> bool {
        size_of::<T>() == 1 || self.round == self.dtype || self.round == DType::F32
    }

    /// Copies the rows from `first_row` on, a few at a time across all panels, so that the source is read in order.
    #[inline(always)]
    fn by_rows<S: Simd, T: Stored>(&self, simd: S, piece: &Piece, first_row: usize, source: &[T], words: &mut [f32]) {
        const ROWS_AT_ONCE: usize = 8;
        let is_copy = self.pair_step().is_none() && self.column_step == 1;
        for block in (first_row..piece.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(piece.rows - block);
            let mut first = 0;
            let mut start = block * self.width;
            while first < piece.columns {
                let source = &source[block * self.row_step + first * self.column_step..];
                let words = &mut words[start..];
                let columns = self.width.min(piece.columns - first);
                let whole = if is_copy { columns / S::LANES * S::LANES } else { 0 };
                match self.is_exact::<T>() {
                    true => self.whole_vectors::<S, T, false>(simd, rows, whole, source, words),
                    false => self.whole_vectors::<S, T, true>(simd, rows, whole, source, words),
                }
                for row in 0..if whole < columns { rows } else { 0 } {
                    let end = words.len().min((row + 1) * self.width);
                    for column in (whole..columns).step_by(S::LANES) {
                        let source = &source[row * self.row_step + column * self.column_step..];
                        let lower = gather(simd, source, self.column_step, columns - column);
                        let vector = match self.pair_step() {
                            Some(pair) => pair_bf16(
                                simd,
                                lower,
                                gather(simd, &source[pair..], self.column_step, columns - column),
                            ),
                            None => self.rounded::<S, T>(simd, lower),
                        };
                        simd.store(vector, &mut words[row * self.width + column..end]);
                    }
                }
                first += self.width;
                start += self.panel_pitch;
            }
        }
    }

    /// Copies the first `columns`, which follow one another and fill whole vectors, of so many rows.
    #[inline(always)]
    fn whole_vectors<S: Simd, T: Stored, const ROUNDS: bool>(
        &self,
        simd: S,
        rows: usize,
        columns: usize,
        source: &[T],
        words: &mut [f32],
    ) {
        /// Hardware prefetchers miss short pieces of long rows.
        const ROWS_AHEAD: usize = 16;
        let row_step = self.row_step;
        let width = self.width;
        for row in 0..rows {
            let source = &source[row * row_step..][..columns];
            let target = &mut words[row * width..][..columns];
            for (target, source) in target.chunks_exact_mut(S::LANES).zip(source.chunks_exact(S::LANES)) {
                prefetch(source.as_ptr().wrapping_add(ROWS_AHEAD * row_step));
                let vector = T::load(simd, source);
                simd.store(if ROUNDS { self.rounded::<S, T>(simd, vector) } else { vector }, target);
            }
        }
    }

    /// For a source whose columns are contiguous. It transposes whole squares, and returns how many rows it has done.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn by_columns<S: Simd, T: Stored>(&self, simd: S, piece: &Piece, source: &[T], words: &mut [f32]) -> usize {
        if const { !is_common::<S>() } {
            return 0;
        }
        let square_rows = S::LANES / self.row_step;
        for (panel, first) in (0..piece.columns).step_by(self.width).enumerate() {
            let columns = self.width.min(piece.columns - first);
            for first_row in (0..piece.rows / square_rows).map(|square| square * square_rows) {
                for column in (0..columns).step_by(S::LANES) {
                    let source = &source[(first + column) * self.column_step + first_row * self.row_step..];
                    let mut square = transposed_square(simd, source, self.column_step, columns - column);
                    if const { S::LANES == MAX_LANES } && self.pair_step().is_some() {
                        for row in 0..S::LANES / 2 {
                            square[row] = pair_bf16(simd, square[2 * row], square[2 * row + 1]);
                        }
                    }
                    let target = &mut words[panel * self.panel_pitch + first_row * self.width..];
                    if self.pair_step().is_none() && self.is_exact::<T>() && column + S::LANES <= self.width {
                        for row in 0..S::LANES {
                            simd.store(square[row], &mut target[row * self.width + column..][..S::LANES]);
                        }
                        continue;
                    }
                    // The next loop indexes at run time. Giving it a copy lets the code above keep the square in registers.
                    let spilled = square;
                    for (row, &vector) in spilled[..square_rows].iter().enumerate() {
                        let vector =
                            if self.pair_step().is_some() { vector } else { self.rounded::<S, T>(simd, vector) };
                        simd.store(vector, &mut target[row * self.width + column..(row + 1) * self.width]);
                    }
                }
            }
        }
        piece.rows / square_rows * square_rows
    }
}

/// Converts consecutive elements to words, in the same order. Operands: the elements, then the words.
#[derive(Debug, Serialize, Deserialize)]
pub struct Convert {
    /// The elements' type.
    pub from: DType,
    /// The type that they are rounded to.
    pub round: DType,
    /// What the words hold.
    pub format: Format,
}

impl Kernel for Convert {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        self.apply(cpu, operands.read(0), operands.write(1));
        Ok(())
    }
}

impl Convert {
    /// `words` must have room for just the elements of `source`.
    pub(crate) fn apply(&self, cpu: Cpu, source: &[u8], words: &mut [f32]) {
        // An empty operand need not be aligned for its type.
        if source.is_empty() {
            return;
        }
        with_any_float!(self.from, |T| with_simd!(cpu, |simd| match self.format {
            Format::F32 => self.convert::<_, T, f32>(simd, self.round, cast_slice(source), words),
            Format::Bf16Pairs =>
                self.convert::<_, T, bf16>(simd, DType::F32, cast_slice(source), cast_slice_mut(words)),
        }));
    }

    #[inline(always)]
    fn convert<S: Simd, T: Stored, W: Stored>(&self, simd: S, round: DType, source: &[T], target: &mut [W]) {
        let (source, source_tail) = source.split_at(source.len() / S::LANES * S::LANES);
        let (target, target_tail) = target.split_at_mut(source.len());
        for (source, target) in source.chunks_exact(S::LANES).zip(target.chunks_exact_mut(S::LANES)) {
            W::store(simd, rounded::<S, T>(simd, T::load(simd, source), self.from, round), target);
        }
        W::store(simd, rounded::<S, T>(simd, T::load(simd, source_tail), self.from, round), target_tail);
    }
}

/// Rounds to `round` a vector that was loaded from `T`, whose type is `from`. 8-bit floats never need rounding.
#[inline(always)]
pub(crate) fn rounded<S: Simd, T: Stored>(simd: S, vector: S::Vector, from: DType, round: DType) -> S::Vector {
    match round {
        _ if size_of::<T>() == 1 || round == from => vector,
        DType::Bf16 => bf16::round(simd, vector),
        DType::F16 => f16::round(simd, vector),
        _ => vector,
    }
}
