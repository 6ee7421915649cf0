//! Chooses the micro-kernel of a product, and the chunks in which its weights' gradient is summed.

use tilewright_codelets::gemm::MicroKernel;
use tilewright_codelets::gemm::pack::{Pack, Piece};
use tilewright_runtime::{DType, Target};

/// How operands are rounded and multiplied. Only shapes, types and the target decide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    pub round: DType,
    pub kernel: &'static MicroKernel,
}

/// Where packed panels lie, in words.
#[derive(Clone, Copy)]
pub struct PanelLayout {
    /// One step of a panel.
    pub width: usize,
    /// From one panel to the next.
    pub pitch: usize,
}

impl Arithmetic {
    /// For sums whose terms can share a word along an axis of `length`.
    pub fn new(target: Target, round: DType, length: usize) -> Self {
        Self { round, kernel: MicroKernel::densest(target, round, length) }
    }

    pub fn terms_per_word(self) -> usize {
        self.kernel.format.terms_per_word()
    }

    /// Whether consecutive terms of `dtype` are words as they stand.
    pub fn reads_in_place(self, dtype: DType) -> bool {
        dtype == self.round && dtype == self.kernel.format.dtype()
    }

    /// Whether each element of `dtype` is a word as it stands, however far apart the terms are.
    pub fn reads_strided(self, dtype: DType) -> bool {
        self.terms_per_word() == 1 && self.reads_in_place(dtype)
    }

    /// The kernel that packs matrices whose terms and columns are so many elements apart.
    pub fn pack(
        self,
        dtype: DType,
        [term_step, column_step]: [usize; 2],
        panels: PanelLayout,
        pieces: Vec<Piece>,
    ) -> Pack {
        Pack {
            dtype,
            round: self.round,
            format: self.kernel.format,
            term_step,
            row_step: term_step * self.terms_per_word(),
            column_step,
            width: panels.width,
            panel_pitch: panels.pitch,
            pieces,
        }
    }
}

/// Into how many chunks of at least `least` terms a gradient of so many `weights` is cut, where each is a sum of `terms`.
///
/// Chunks let more cores share the sum, but each one's results must be stored and added. Beyond the first few, a chunk
/// is therefore so long that this costs next to nothing, unless the weights are few. Tiles also split each chunk's columns.
pub fn most_chunks(terms: usize, least: usize, weights: usize) -> usize {
    const LONG_CHUNK_TERMS: usize = 2048;
    const FEW_WEIGHTS: usize = 4096;
    const MAX_CHUNKS: usize = 64;
    const FIRST_CHUNKS: usize = 16;
    let cheap = if weights <= FEW_WEIGHTS { MAX_CHUNKS } else { FIRST_CHUNKS.max(terms / LONG_CHUNK_TERMS) };
    (terms / least).min(cheap).clamp(1, MAX_CHUNKS)
}
