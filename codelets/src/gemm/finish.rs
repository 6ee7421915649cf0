//! What happens to the sums of a few rows of a panel, while they are still in the L1 cache.

use std::sync::Arc;

use tilewright_runtime::simd::{Simd, Stored};
use tilewright_runtime::{Cpu, DType, Operands, Output, Result, with_float, with_simd};

use super::{MAX_BLOCK_ROWS, Panel, TILE_ROWS};
use crate::expr::ops::relu;
use crate::strip::{self, Machine, Program, STRIP, Source};

/// The index of the first output among the operands.
const OUTPUTS: usize = 3;

/// What becomes of the sums.
#[derive(Clone, Debug)]
pub enum Finish {
    /// They are stored. The common epilogues need no strips.
    Store {
        /// The output's type.
        dtype: DType,
        /// Whether an `f32` for each column is added first.
        bias: bool,
        /// Whether negative results become zero.
        relu: bool,
    },
    /// They are added to an `f32` output.
    Add {
        /// How many of the output's rows are set to zero first.
        clear_rows: usize,
    },
    /// They are input 0 of an expression.
    Strips(Arc<Epilogue>),
}

/// An expression of the sums and of other tensors.
#[derive(Debug)]
pub struct Epilogue {
    /// The arithmetic.
    pub program: Program,
    /// Its inputs after the first.
    pub inputs: Vec<EpilogueInput>,
    /// The types of its outputs.
    pub outputs: Vec<DType>,
}

/// A tensor whose operand starts at the outputs' first row and column.
#[derive(Clone, Copy, Debug)]
pub struct EpilogueInput {
    /// Its type.
    pub dtype: DType,
    /// In elements.
    pub row_stride: usize,
    /// In elements.
    pub column_stride: usize,
}

impl Finish {
    pub(super) fn scratch_bytes(&self) -> usize {
        if let Self::Strips(epilogue) = self { epilogue.program.scratch_bytes() } else { 0 }
    }
}

pub(super) struct Finisher<'a> {
    cpu: Cpu,
    operands: &'a Operands<'a>,
    /// Between the rows of the sums.
    pitch: usize,
    method: Method<'a>,
}

enum Method<'a> {
    Store { output: Output<'a>, dtype: DType, bias: Option<&'a [f32]>, relu: bool },
    Add(Output<'a>),
    Strips(&'a Epilogue, Machine<'a>),
}

impl Epilogue {
    fn source<'a>(&self, operands: &Operands<'a>, input: usize) -> Source<'a> {
        let EpilogueInput { dtype, column_stride, .. } = self.inputs[input];
        Source { bytes: operands.read(OUTPUTS + self.outputs.len() + input), dtype, step: column_stride }
    }
}

impl<'a> Finisher<'a> {
    pub(super) fn new(
        cpu: Cpu,
        finish: &'a Finish,
        operands: &'a Operands<'a>,
        scratch: &'a mut [u8],
        pitch: usize,
    ) -> Result<Self> {
        let method = match finish {
            &Finish::Store { dtype, bias, relu } => Method::Store {
                output: operands.output(OUTPUTS),
                dtype,
                bias: bias.then(|| operands.read(OUTPUTS + 1)),
                relu,
            },
            Finish::Add { clear_rows } => {
                let mut output = operands.output(OUTPUTS);
                (0..*clear_rows).for_each(|row| output.row::<f32>(row).fill(0.0));
                Method::Add(output)
            }
            Finish::Strips(epilogue) => {
                let mut load = |input: usize, slot: strip::Slot<'_>| {
                    epilogue.source(operands, input - 1).load(cpu, &[0], STRIP, slot)
                };
                Method::Strips(epilogue, epilogue.program.start(cpu, scratch, &mut load)?)
            }
        };
        Ok(Self { cpu, operands, pitch, method })
    }

    /// The most rows that [`Self::finish`] should get.
    pub(super) fn rows_at_once(&self) -> usize {
        if matches!(self.method, Method::Strips(..)) { (STRIP / self.pitch).min(MAX_BLOCK_ROWS) } else { TILE_ROWS }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, sums: &[f32], rows: &[usize], panel: &Panel) -> Result {
        let block = Block { sums, pitch: self.pitch, rows, column: panel.column, width: panel.width };
        match &mut self.method {
            Method::Store { output, dtype, bias, relu } => {
                let (bias, relu) = (*bias, *relu);
                with_float!(*dtype, |T| with_simd!(self.cpu, |simd| block.store::<_, T>(simd, output, bias, relu)));
            }
            Method::Add(output) => with_simd!(self.cpu, |simd| block.add(simd, output)),
            Method::Strips(epilogue, machine) => block.run_strips(self.cpu, self.operands, epilogue, machine)?,
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Block<'a> {
    sums: &'a [f32],
    pitch: usize,
    rows: &'a [usize],
    column: usize,
    width: usize,
}

impl Block<'_> {
    #[inline(always)]
    fn store<S: Simd, T: Stored>(self, simd: S, output: &mut Output<'_>, bias: Option<&[f32]>, rectify: bool) {
        for first in (0..self.width).step_by(S::LANES) {
            // Adding -0 changes nothing, not even the sign of a zero.
            let bias = if let Some(bias) = bias { simd.load(&bias[self.column + first..]) } else { simd.splat(-0.0) };
            let (column, count) = (self.column + first, S::LANES.min(self.width - first));
            for (&row, sums) in self.rows.iter().zip(self.sums.chunks_exact(self.pitch)) {
                let value = simd.add(simd.load(&sums[first..first + S::LANES]), bias);
                let value = if rectify { relu(simd, value) } else { value };
                T::store(simd, value, &mut output.row(row)[column..column + count]);
            }
        }
    }

    #[inline(always)]
    fn add<S: Simd>(self, simd: S, output: &mut Output<'_>) {
        for (&row, sums) in self.rows.iter().zip(self.sums.chunks_exact(self.pitch)) {
            let target = &mut output.row::<f32>(row)[self.column..self.column + self.width];
            for (target, sums) in target.chunks_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
                simd.store(simd.add(simd.load(target), simd.load(sums)), target);
            }
        }
    }

    #[inline(never)]
    fn run_strips(self, cpu: Cpu, operands: &Operands<'_>, epilogue: &Epilogue, machine: &mut Machine<'_>) -> Result {
        let mut offsets = [0; STRIP / 4];
        let offsets = &mut offsets[..self.rows.len()];
        machine.run(self.rows.len() * self.width, &mut |input, slot| {
            let Some(input) = input.checked_sub(1) else {
                offsets.iter_mut().enumerate().for_each(|(index, offset)| *offset = index * self.pitch);
                let sums = Source { bytes: bytemuck::cast_slice(self.sums), dtype: DType::F32, step: 1 };
                return sums.load(cpu, offsets, self.width, slot);
            };
            let EpilogueInput { row_stride, column_stride, .. } = epilogue.inputs[input];
            offsets
                .iter_mut()
                .zip(self.rows)
                .for_each(|(offset, row)| *offset = row * row_stride + self.column * column_stride);
            epilogue.source(operands, input).load(cpu, offsets, self.width, slot);
        })?;
        for (index, &dtype) in epilogue.outputs.iter().enumerate() {
            let (slot, mut output) = (machine.output(index), operands.output(OUTPUTS + index));
            for (position, &row) in self.rows.iter().enumerate() {
                let target = &mut output.row(row)[self.column * dtype.bytes()..][..self.width * dtype.bytes()];
                strip::store(cpu, &slot, position * self.width, dtype, target);
            }
        }
        Ok(())
    }
}
