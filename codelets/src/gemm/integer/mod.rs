//! Products of narrow integers, under quantised matmuls and convolutions.
//!
//! As in a [`Gemm`](super::Gemm), a word has 32 bits, A is read through an offset for each row, and B is packed into
//! panels with a word for each column and step. But padding is stored, since it holds the zero point, so all rows have
//! the same steps. Sums are exact, and so their order is free.
//!
//! ```text
//! for each block of rows
//!   for each group of open panels
//!     for each panel                                        tile::sweep
//!       for each micro-tile of rows
//!         for each step: sums[rows][vectors] += A · B       in registers
//!         the epilogue's stages, and a store                in registers
//!     the epilogue's tail, if it has one                    in strips
//! ```
//!
//! # Without VNNI
//!
//! `pmaddubsw` saturates if two neighbouring weights add up to more than 128. Widening every operand instead costs a
//! fifth of the speed, although most steps of real weights have no such pair. So [`OrderSteps`] sorts the steps of each
//! panel once, and only those that could saturate are widened.

mod epilogue;
mod prepare;
#[allow(unsafe_code)]
mod tile;

use std::sync::Arc;

use epilogue::Finisher;
pub use epilogue::{Correction, IntegerEpilogue, MAX_INPUTS, Side, Stage, Store};
pub use prepare::{OrderSteps, PadPixels, PairTaps};
use serde::{Deserialize, Serialize};
use tile::Sweep;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::{Avx512Vnni, AvxVnni};
use tilewright_runtime::{Cpu, Isa, Kernel, Operands, Result, Target};

use super::epilogue::ExpressionWriter;
use super::{FIRST_OUTPUT, MAX_BLOCK_ROWS, Panel};
use crate::rows::Run;

/// What a planner needs to know of the integer micro-kernels of a target. Their tiles are as wide as those of `f32`.
#[derive(Clone, Copy, Debug)]
pub struct IntegerKernel {
    /// Whether a product of [`Terms::Bytes`] needs the result of [`OrderSteps`].
    pub saturates: bool,
    /// About how many steps of `f32` take as long as one of its own.
    pub step_cost: f64,
    lanes: usize,
}

impl IntegerKernel {
    /// The kernel of a target.
    pub fn of(target: Target) -> Self {
        let saturates = target.isa != Isa::Portable && !target.vnni;
        Self { saturates, step_cost: if target.vnni { 1.0 } else { 2.2 }, lanes: target.lanes() }
    }

    /// The rows of a whole micro-tile. What is left over takes tiles of two rows and of one.
    pub fn tile_rows(self, terms: &Terms) -> usize {
        tallest(self.lanes, self.saturates, matches!(terms, Terms::Nibbles { .. }))
    }
}

/// Without VNNI, a product needs two more registers on its way to the sums. Unpacking nibbles needs more still.
const fn tallest(lanes: usize, saturates: bool, has_nibbles: bool) -> usize {
    match (has_nibbles, saturates && lanes < 16) {
        (true, _) => 4,
        (_, true) => 5,
        _ => 6,
    }
}

/// The vectors of the widest micro-tile: 4 with 32 registers, and 2 with 16.
const fn widest(lanes: usize) -> usize {
    if lanes == 16 { 4 } else { 2 }
}

/// What the words of A and B hold. Offsets are in bytes, from the source of a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Terms {
    /// Four `u8` times four `i8`, with the offset in A of each step.
    Bytes(Arc<[u32]>),
    /// Two `i16` times two `i16`, where each column has its own word of A. This is a depthwise convolution.
    Channels(Arc<[u32]>),
    /// Eight weights of four bits, times a row of [chunks](crate::quantise::RoundChunks). Each chunk is summed
    /// exactly, and then scaled and added as a float.
    Nibbles {
        /// In a row.
        chunks: usize,
        /// The chunks that share the weights' scale and zero point.
        chunks_per_group: usize,
        /// Whether the zero points are an operand. Otherwise they are 8.
        has_zeros: bool,
    },
}

/// Operands: scratch, A, B, those of the [`IntegerEpilogue`], and what else is packed for each panel. That is the order
/// of the steps if the kernel [saturates](IntegerKernel::saturates), or the scales and zero points of nibbles.
#[derive(Debug, Serialize, Deserialize)]
pub struct IntegerProduct {
    /// Whether it was planned for VNNI.
    pub has_vnni: bool,
    /// What is multiplied.
    pub terms: Terms,
    /// The source of each row in A, in bytes. The rows follow one another in the outputs.
    pub rows: Vec<Run>,
    /// Each one's `a` counts bytes, and its `b` counts panels.
    pub panels: Vec<Panel>,
    /// The words in a step of a packed panel, in whole vectors.
    pub panel_width: usize,
    /// At most [`MAX_BLOCK_ROWS`].
    pub block_rows: usize,
    /// How many panels the epilogue's tail takes at once.
    pub open_panels: usize,
    /// What becomes of the sums.
    pub epilogue: Arc<IntegerEpilogue>,
}

impl IntegerProduct {
    /// From one row of the tail's input to the next.
    fn pitch(&self) -> usize {
        self.open_panels * self.panel_width
    }

    /// The size of the first operand.
    pub fn scratch_bytes(&self) -> usize {
        let has_tail = matches!(self.epilogue.store, Store::Tail(_));
        if has_tail { self.block_rows * self.pitch() * size_of::<f32>() } else { 0 }
    }

    /// The micro-kernels' entry for this CPU.
    fn sweep(&self, cpu: Cpu, sweep: &Sweep<'_>, finisher: &mut Finisher<'_>) {
        #[cfg(target_arch = "x86_64")]
        const CHECKED: &str = "the verifier checks that the CPU has the target's instructions";
        match (cpu, self.has_vnni) {
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), true) => sweep.run(Avx512Vnni::detect(simd).expect(CHECKED), finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), false) => sweep.run(simd, finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), true) => sweep.run(AvxVnni::detect(simd).expect(CHECKED), finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), false) => sweep.run(simd, finisher),
            (Cpu::Portable(simd), _) => sweep.run(simd, finisher),
        }
    }
}

impl Kernel for IntegerProduct {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let IntegerEpilogue { inputs, outputs, store, .. } = &*self.epilogue;
        let mut finisher = Finisher::new(&self.epilogue, operands, self.pitch());
        let mut tail = match store {
            Store::Tail(program) => Some(ExpressionWriter::new(cpu, operands, program, inputs, outputs)?),
            _ => None,
        };
        let packed = tile::Packed::new(self, operands, FIRST_OUTPUT + outputs.len() + inputs.len() + 1);
        let mut sources = [0; MAX_BLOCK_ROWS];
        let mut targets = [0; MAX_BLOCK_ROWS];
        let mut runs = self.rows.iter().copied();
        let mut run = runs.next();
        while run.is_some() {
            let mut count = 0;
            while let Some(own) = run.as_mut().filter(|_| count < self.block_rows) {
                let taken = own.count.min(self.block_rows - count);
                for (source, target) in sources[count..count + taken].iter_mut().zip(&mut targets[count..]) {
                    (*source, *target) = (own.source as usize, own.row);
                    own.source += own.source_step;
                    own.row += 1;
                }
                count += taken;
                own.count -= taken;
                if own.count == 0 {
                    run = runs.next();
                }
            }
            let block = packed.block(&sources[..count], targets[0]);
            for open in self.panels.chunks(self.open_panels) {
                finisher.open(targets[0], open[0].column);
                open.iter().for_each(|panel| self.sweep(cpu, &block.sweep(panel), &mut finisher));
                if let Some(tail) = &mut tail {
                    let joined = Panel { width: open.iter().map(|panel| panel.width).sum(), ..open[0] };
                    tail.write(finisher.open_sums(), self.pitch(), &targets[..count], &joined)?;
                }
            }
        }
        Ok(())
    }
}
