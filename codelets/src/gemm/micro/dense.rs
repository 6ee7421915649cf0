//! A product of strided matrices without a job or an epilogue, for kernels that make their own operands.

use tilewright_runtime::Cpu;
use tilewright_runtime::simd::Simd;

use super::tile::{COLUMNS, Tile};
use crate::gemm::kernel::MultiplyAdd;
use crate::gemm::prefetch::PanelPrefetcher;
use crate::gemm::{MicroKernel, Segment};

/// Words of A with any strides.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub words: &'a [f32],
    pub row_step: usize,
    pub column_step: usize,
}

/// `sums = a × b`, or `sums += a × b`. The rows of `b` and of `sums` have whole vectors, and no size is 0.
pub(crate) struct DenseProduct<'a> {
    pub a: Matrix<'a>,
    pub b: &'a [f32],
    pub b_pitch: usize,
    pub sums: &'a mut [f32],
    pub sums_pitch: usize,
    pub rows: usize,
    /// The words in a row of A.
    pub steps: usize,
    pub columns: usize,
    pub accumulates: bool,
    /// Memory that is prefetched meanwhile. It need not exist.
    pub upcoming: *const [f32],
}

impl MicroKernel {
    /// Runs `product`, whose words are in this kernel's format.
    pub(crate) fn multiply(&self, cpu: Cpu, product: DenseProduct<'_>) {
        (self.routines().dense)(cpu, product);
    }
}

/// Runs `product` in micro-tiles of up to `ROWS` by `WIDEST` vectors.
pub fn dense<M: MultiplyAdd, const ROWS: usize, const WIDEST: usize>(cpu: Cpu, product: DenseProduct<'_>) {
    let instruction = M::of(cpu);
    instruction.enable(
        #[inline(always)]
        move || multiply_panels::<M, ROWS, WIDEST>(instruction, product),
    );
}

#[inline(always)]
fn multiply_panels<M: MultiplyAdd, const ROWS: usize, const WIDEST: usize>(instruction: M, product: DenseProduct<'_>) {
    let DenseProduct {
        a,
        b,
        b_pitch,
        sums,
        sums_pitch: pitch,
        rows,
        steps: length,
        columns,
        accumulates: resume,
        upcoming,
    } = product;
    let lanes = M::Simd::LANES;
    let last = |count: usize, step: usize| (count - 1).saturating_mul(step);
    let vectors = columns.div_ceil(lanes);
    assert!(
        rows > 0 && length > 0 && last(rows, a.row_step).saturating_add(last(length, a.column_step)) < a.words.len()
    );
    assert!(last(length, b_pitch).saturating_add(vectors.saturating_mul(lanes)) <= b.len());
    let segments = &[Segment { a: 0, a_step: a.column_step as isize, b: 0, b_step: b_pitch, length }];
    let mut prefetcher =
        PanelPrefetcher::new(upcoming.cast(), upcoming.len(), length * rows.div_ceil(ROWS) * vectors.div_ceil(WIDEST));
    // If the optimiser saw that these are equally spaced, it would compute each row's address anew in every step.
    let offsets: [isize; ROWS] = std::hint::black_box(std::array::from_fn(|row| row.wrapping_mul(a.row_step) as isize));
    let mut vector = 0;
    while vector < vectors {
        let column = vector * lanes;
        let count = 1 << (vectors - vector).min(WIDEST).ilog2();
        let tile = Tile {
            a: a.words.as_ptr(),
            b: b[column..].as_ptr(),
            second_half: 0,
            segments,
            width: count * lanes,
            resume,
            pitch,
        };
        let mut row = 0;
        macro_rules! tiles {
            ($rows:tt, $vectors:literal) => {{
                let sources = offsets.first_chunk().expect("no tile is taller");
                let tile = Tile { a: tile.a.wrapping_add(row * a.row_step), ..tile };
                let memory = &mut sums[row * pitch + column..];
                let prefetcher = Some(&mut prefetcher);
                // SAFETY: the assertions above cover the last row, term and vector.
                let sums = unsafe { tile.run::<_, COLUMNS, $rows, $vectors, $vectors>(instruction, sources, memory, prefetcher) };
                tile.store(instruction.simd(), sums, memory);
            }};
            ($($rows:tt)*) => {$(
                // Two tiles of middling height are faster than a full one and a thin one.
                while rows - row >= $rows && ($rows != ROWS || rows - row != ROWS + 2) {
                    match count {
                        1 => tiles!($rows, 1),
                        4 if const { WIDEST == 4 } => tiles!($rows, 4),
                        _ => tiles!($rows, 2),
                    }
                    row += $rows;
                }
            )*};
        }
        tiles!(ROWS 4 2 1);
        vector += count;
    }
}
