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
//!
//! # On Arm
//!
//! `sdot` takes two signed sides, and `usmmla` two rows at once, so each block of rows is first copied into that form.
//! [`SumColumns`] computes once what making the bytes signed leaves out.

mod epilogue;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon;
mod prepare;
mod staging;
#[allow(unsafe_code)]
mod tile;

use std::sync::Arc;

use epilogue::Finisher;
pub use epilogue::{Correction, IntegerEpilogue, MAX_INPUTS, Side, Stage, Store};
pub use prepare::{OrderSteps, PadPixels, PairTaps, SumColumns};
use serde::{Deserialize, Serialize};
use staging::{StagedRows, Staging};
use tile::Sweep;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::{Avx512Vnni, AvxVnni};
#[cfg(target_arch = "aarch64")]
use tilewright_runtime::simd::{Neon, NeonDot, NeonI8mm};
use tilewright_runtime::{ByteProduct, Cpu, Kernel, Operands, Result, Target};

use super::epilogue::ExpressionWriter;
use super::{FIRST_OUTPUT, MAX_BLOCK_ROWS, Panel};
use crate::rows::Run;

/// What a planner needs to know of the integer micro-kernels of a target. Their tiles are as wide as those of `f32`.
#[derive(Clone, Copy, Debug)]
pub struct IntegerKernel(pub Target);

impl IntegerKernel {
    /// About how many steps of `f32` take as long as one of its own.
    pub fn step_cost(self) -> f64 {
        if matches!(self.0.bytes, ByteProduct::Widened | ByteProduct::Pairs) { 2.2 } else { 1.0 }
    }

    /// The bytes that a row or a column has in one step of [`Terms::Bytes`].
    pub fn step_bytes(self) -> usize {
        step_bytes(self.0.bytes)
    }

    /// The rows of a whole micro-tile. What is left over takes tiles of two rows and of one.
    pub fn tile_rows(self, terms: &Terms) -> usize {
        tallest(self.0.bytes, self.0.registers(), matches!(terms, Terms::Nibbles { .. }))
    }
}

const fn step_bytes(product: ByteProduct) -> usize {
    if matches!(product, ByteProduct::Matrices) { 8 } else { 4 }
}

/// Without an instruction that takes the bytes as they are, a product needs more registers on its way to the sums.
/// Unpacking nibbles needs more still.
const fn tallest(product: ByteProduct, registers: usize, has_nibbles: bool) -> usize {
    match product {
        _ if has_nibbles => 4,
        ByteProduct::Widened => 4,
        ByteProduct::Pairs if registers < 32 => 5,
        _ => 6,
    }
}

/// The vectors of the widest micro-tile.
const fn widest(registers: usize) -> usize {
    registers / 8
}

/// What the words of A and B hold. Offsets are in bytes, from the source of a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Terms {
    /// [Some](IntegerKernel::step_bytes) `u8` times as many `i8`, with the offset in A of each step.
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

/// Operands: scratch, A, B, those of the [`IntegerEpilogue`], and what else is packed for each panel. For bytes, that is
/// the result of [`OrderSteps`] with [`ByteProduct::Pairs`], or of [`SumColumns`] with [`ByteProduct::SignedQuads`].
/// For nibbles, it is the scales and zero points.
#[derive(Debug, Serialize, Deserialize)]
pub struct IntegerProduct {
    /// The instruction that it was planned for.
    pub instruction: ByteProduct,
    /// What is multiplied.
    pub terms: Terms,
    /// The source of each row in A, in bytes. The rows follow one another in the outputs.
    pub rows: Vec<Run>,
    /// Each one's `a` counts bytes, and its `b` counts panels.
    pub panels: Vec<Panel>,
    /// The columns of a packed panel, in whole vectors.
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

    /// The size of the tail's input, which starts the first operand.
    fn open_bytes(&self) -> usize {
        let has_tail = matches!(self.epilogue.store, Store::Tail(_));
        if has_tail { self.block_rows * self.pitch() * size_of::<f32>() } else { 0 }
    }

    fn staging(&self) -> Option<Staging<'_>> {
        if let Terms::Bytes(offsets) = &self.terms { Staging::new(self.instruction, offsets) } else { None }
    }

    /// The size of the first operand.
    pub fn scratch_bytes(&self) -> usize {
        self.open_bytes() + self.staging().map_or(0, |staging| staging.bytes(self.block_rows))
    }

    /// The micro-kernels' entry for this CPU.
    fn sweep(&self, cpu: Cpu, sweep: &Sweep<'_>, finisher: &mut Finisher<'_>) {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        const CHECKED: &str = "the verifier checks that the CPU has the target's instructions";
        match (cpu, self.instruction) {
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), ByteProduct::Quads) => sweep.run(Avx512Vnni::detect(simd).expect(CHECKED), finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx512(simd, _), _) => sweep.run(simd, finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), ByteProduct::Quads) => sweep.run(AvxVnni::detect(simd).expect(CHECKED), finisher),
            #[cfg(target_arch = "x86_64")]
            (Cpu::Avx2(simd), _) => sweep.run(simd, finisher),
            #[cfg(target_arch = "aarch64")]
            (Cpu::Neon(_), ByteProduct::Matrices) => sweep.run(NeonI8mm::detect().expect(CHECKED), finisher),
            #[cfg(target_arch = "aarch64")]
            (Cpu::Neon(_), ByteProduct::SignedQuads) => sweep.run(NeonDot::detect().expect(CHECKED), finisher),
            #[cfg(target_arch = "aarch64")]
            (Cpu::Neon(_), _) => sweep.run(Neon, finisher),
            #[cfg(all(target_family = "wasm", target_feature = "simd128"))]
            (Cpu::Simd128(_), _) => sweep.run(tilewright_runtime::simd::Simd128, finisher),
            _ => sweep.run(tilewright_runtime::simd::Portable, finisher),
        }
    }
}

impl Kernel for IntegerProduct {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let IntegerEpilogue { inputs, outputs, store, .. } = &*self.epilogue;
        let (open, rest) = operands.write::<f32>(0).split_at_mut(self.open_bytes() / size_of::<f32>());
        let mut finisher = Finisher::new(&self.epilogue, operands, open, self.pitch());
        let mut staged = self.staging().map(|staging| StagedRows::new(staging, bytemuck::cast_slice_mut(rest)));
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
                for panel in open {
                    let sweep = match &mut staged {
                        Some(staged) => block.staged_sweep(panel, staged),
                        None => block.sweep(panel),
                    };
                    self.sweep(cpu, &sweep, &mut finisher);
                }
                if let Some(tail) = &mut tail {
                    let joined = Panel { width: open.iter().map(|panel| panel.width).sum(), ..open[0] };
                    tail.write(finisher.open_sums(), self.pitch(), &targets[..count], &joined)?;
                }
            }
        }
        Ok(())
    }
}
