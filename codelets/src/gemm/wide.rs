//! Products of `f64` and of integers, which the `f32` micro-kernels cannot do.
//!
//! It takes the same [`Job`]s as a [`Gemm`](super::Gemm), and needs no memory beyond its operands and its stack.
//!
//! ```text
//! for each block of rows
//!     for each panel and depth block      pack A: BLOCK_TILES × [terms][TILE_ROWS]
//!         for each strip of columns       pack B: [terms][TILE_COLUMNS]
//!             for each micro-tile         sum in registers, then add to the result
//! ```
//!
//! Multiplications and additions are not fused, so every instruction set gives the same bits.

use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Output, Result, with_simd, with_stored};

use super::{Job, Panel, Segment};

/// The most terms in a depth block of a job.
pub const BLOCK_DEPTH: usize = 128;
/// The rows of a micro-tile.
pub const TILE_ROWS: usize = 4;
/// The columns of a micro-tile.
pub const TILE_COLUMNS: usize = 8;
/// The micro-tiles that share one packed strip of B.
const BLOCK_TILES: usize = 16;
const BLOCK_ROWS: usize = BLOCK_TILES * TILE_ROWS;

/// Operands, all of one type: A, B, and the result as rows. Offsets count elements, and a panel has any width.
#[derive(Debug, Serialize, Deserialize)]
pub struct WideProduct {
    /// `f64`, or an integer type of 32 or 64 bits. Integers wrap around.
    pub dtype: DType,
    /// Their depth blocks have at most [`BLOCK_DEPTH`] terms.
    pub jobs: Vec<Job>,
    /// From one column of B to the next.
    pub column_step: usize,
}

impl Kernel for WideProduct {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        // Wrapping sums and products have the same bits with and without a sign.
        with_stored!(@match self.dtype, T, self.run_jobs::<T>(cpu, operands),
            F64 => f64, I32 | U32 => u32, I64 | U64 => u64);
        Ok(())
    }
}

trait Number: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($type:ty: $plus:path, $times:path;)*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

numbers! {
    f64: std::ops::Add::add, std::ops::Mul::mul;
    u32: u32::wrapping_add, u32::wrapping_mul;
    u64: u64::wrapping_add, u64::wrapping_mul;
}

/// A row of the result.
#[derive(Clone, Copy, Default)]
struct Row {
    /// Where its terms start in A.
    source: isize,
    /// Its number in the result.
    target: usize,
}

/// The operands of a running product, and its packed blocks.
struct Workspace<'a, T> {
    cpu: Cpu,
    a: &'a [T],
    b: &'a [T],
    column_step: usize,
    result: Output<'a>,
    packed_a: [[[T; TILE_ROWS]; BLOCK_DEPTH]; BLOCK_TILES],
    packed_b: [[T; TILE_COLUMNS]; BLOCK_DEPTH],
}

impl WideProduct {
    fn run_jobs<T: Number>(&self, cpu: Cpu, operands: &Operands<'_>) {
        let mut workspace = Workspace::<T> {
            cpu,
            a: operands.read(0),
            b: operands.read(1),
            column_step: self.column_step,
            result: operands.output(2),
            packed_a: [[[T::zeroed(); TILE_ROWS]; BLOCK_DEPTH]; BLOCK_TILES],
            packed_b: [[T::zeroed(); TILE_COLUMNS]; BLOCK_DEPTH],
        };
        let mut block = [Row::default(); BLOCK_ROWS];
        for job in &self.jobs {
            let mut count = 0;
            for (source, target) in job.runs().iter().flat_map(|run| run.rows()) {
                if count == BLOCK_ROWS {
                    workspace.multiply_block(job, &block);
                    count = 0;
                }
                block[count] = Row { source, target };
                count += 1;
            }
            workspace.multiply_block(job, &block[..count]);
        }
    }
}

impl<T: Number> Workspace<'_, T> {
    fn multiply_block(&mut self, job: &Job, rows: &[Row]) {
        for panel in job.panels() {
            for row in rows {
                self.result.row::<T>(row.target)[panel.column..][..panel.width].fill(T::zeroed());
            }
            for segments in job.depth_blocks() {
                let depth = segments.iter().map(|segment| segment.length).sum();
                self.pack_a(rows, panel, segments);
                for first in (0..panel.width).step_by(TILE_COLUMNS) {
                    let strip = Panel {
                        a: panel.a,
                        b: panel.b + first * self.column_step,
                        column: panel.column + first,
                        width: TILE_COLUMNS.min(panel.width - first),
                    };
                    self.pack_b(&strip, segments);
                    self.add_strip(rows, &strip, depth);
                }
            }
        }
    }

    /// The unused rows of the last micro-tile keep old terms, whose sums are dropped.
    fn pack_a(&mut self, rows: &[Row], panel: &Panel, segments: &[Segment]) {
        for (index, row) in rows.iter().enumerate() {
            let mut steps = self.packed_a[index / TILE_ROWS].iter_mut();
            for segment in segments {
                let start = panel.a as isize + row.source + segment.a;
                for (term, step) in (0..segment.length as isize).zip(&mut steps) {
                    step[index % TILE_ROWS] = self.a[(start + term * segment.a_step) as usize];
                }
            }
        }
    }

    /// Likewise, the unused columns of a narrow strip keep old terms.
    fn pack_b(&mut self, strip: &Panel, segments: &[Segment]) {
        let mut steps = self.packed_b.iter_mut();
        for segment in segments {
            for (term, step) in (0..segment.length).zip(&mut steps) {
                let start = strip.b + segment.b + term * segment.b_step;
                for (column, element) in step[..strip.width].iter_mut().enumerate() {
                    *element = self.b[start + column * self.column_step];
                }
            }
        }
    }

    /// Adds the product of the packed blocks to the result.
    fn add_strip(&mut self, rows: &[Row], strip: &Panel, depth: usize) {
        for (rows, packed_a) in rows.chunks(TILE_ROWS).zip(&self.packed_a) {
            let a = &packed_a[..depth];
            let b = &self.packed_b[..depth];
            let sums = with_simd!(self.cpu, |simd| micro_tile(a, b));
            for (row, sums) in rows.iter().zip(sums) {
                let totals = &mut self.result.row::<T>(row.target)[strip.column..][..strip.width];
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total = total.plus(sum));
            }
        }
    }
}

/// The compiler vectorises this along the columns, with the instructions of the function that it is inlined into.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
fn micro_tile<T: Number>(a: &[[T; TILE_ROWS]], b: &[[T; TILE_COLUMNS]]) -> [[T; TILE_COLUMNS]; TILE_ROWS] {
    let mut sums = [[T::zeroed(); TILE_COLUMNS]; TILE_ROWS];
    for (a, b) in a.iter().zip(b) {
        for row in 0..TILE_ROWS {
            for column in 0..TILE_COLUMNS {
                sums[row][column] = sums[row][column].plus(a[row].times(b[column]));
            }
        }
    }
    sums
}
