//! Applies an epilogue that is any expression, with the strip interpreter.

use tilewright_runtime::{Cpu, DType, Operands, Result};

use super::{EpilogueInput, FIRST_OUTPUT};
use crate::gemm::Panel;
use crate::gemm::prefetch::{EpiloguePrefetcher, Stream};
use crate::strip::{self, Block, Interpreter, Program, STRIP, Slot, Source, Tensors};

/// The most rows in a strip.
const MAX_ROWS: usize = 64;
/// So many outputs are written in place. Few epilogues have more.
const BLOCKS: usize = 3;

/// An [`Epilogue::Expression`](super::Epilogue::Expression) with its operands.
pub struct ExpressionWriter<'a> {
    memory: Memory<'a>,
    interpreter: Interpreter<'a>,
}

/// The inputs, other than the sums, and the outputs.
struct Memory<'a> {
    cpu: Cpu,
    operands: &'a Operands<'a>,
    inputs: &'a [EpilogueInput],
    outputs: &'a [DType],
    /// The first outputs, if they are `f32`.
    blocks: [Option<Block<'a>>; BLOCKS],
}

impl<'a> Memory<'a> {
    #[inline(always)]
    fn source(&self, input: usize) -> Source<'a> {
        let EpilogueInput { dtype, column_stride, .. } = self.inputs[input];
        Source { bytes: self.operands.read(FIRST_OUTPUT + self.outputs.len() + input), dtype, step: column_stride }
    }

    #[inline(always)]
    fn block(&self, output: usize) -> Option<Block<'a>> {
        *self.blocks.get(output)?
    }
}

/// Some evenly spaced rows of a panel.
struct Strip<'a> {
    memory: &'a Memory<'a>,
    sums: &'a [f32],
    pitch: usize,
    row: usize,
    row_step: usize,
    column: usize,
    size: [usize; 2],
}

impl<'a> Strip<'a> {
    /// An input of the expression, with the offset of its first element and the distance between its rows.
    #[inline(always)]
    fn source(&self, index: usize) -> (Source<'a>, usize, usize) {
        let Some(input) = index.checked_sub(1) else {
            return (Source { bytes: bytemuck::cast_slice(self.sums), dtype: DType::F32, step: 1 }, 0, self.pitch);
        };
        let EpilogueInput { row_stride, column_stride, .. } = self.memory.inputs[input];
        (self.memory.source(input), self.row * row_stride + self.column * column_stride, self.row_step * row_stride)
    }
}

impl<'a> Tensors<'a> for Strip<'a> {
    #[inline(always)]
    fn input(&self, index: usize) -> Option<Block<'a>> {
        let (Source { bytes, dtype: DType::F32, step: 1 }, first, pitch) = self.source(index) else { return None };
        let block = Block::of_slice(&bytemuck::cast_slice(bytes)[first..], self.size, pitch);
        block.fills_vectors().then_some(block)
    }

    fn load(&mut self, index: usize, slot: Slot<'_>) {
        let (source, first, pitch) = self.source(index);
        let [rows, width] = self.size;
        let mut offsets = [0; MAX_ROWS];
        offsets[..rows].iter_mut().enumerate().for_each(|(row, offset)| *offset = first + row * pitch);
        source.load(self.memory.cpu, &offsets[..rows], width, slot);
    }

    #[inline(always)]
    fn output(&self, index: usize) -> Option<Block<'a>> {
        self.memory.block(index).map(|output| output.part([self.row, self.column], self.size, self.row_step))
    }
}

impl<'a> ExpressionWriter<'a> {
    pub fn new(
        cpu: Cpu,
        operands: &'a Operands<'a>,
        program: &'a Program,
        inputs: &'a [EpilogueInput],
        outputs: &'a [DType],
    ) -> Result<Self> {
        let is_block = |index: usize| outputs.get(index) == Some(&DType::F32);
        let blocks =
            std::array::from_fn(|index| is_block(index).then(|| Block::of_output(operands, FIRST_OUTPUT + index)));
        let memory = Memory { cpu, operands, inputs, outputs, blocks };
        let scratch = operands.write(FIRST_OUTPUT + outputs.len() + inputs.len());
        let mut load = |input: usize, slot: Slot<'_>| memory.source(input - 1).load(cpu, &[0], STRIP, slot);
        Ok(Self { interpreter: program.start(cpu, scratch, STRIP, &mut load)?, memory })
    }

    /// Adds the inputs that are whole matrices, and the outputs.
    pub(super) fn add_streams(&self, prefetcher: &mut EpiloguePrefetcher) {
        let Memory { operands, inputs, outputs, .. } = self.memory;
        for (index, input) in inputs.iter().enumerate() {
            if input.column_stride == 1 && input.row_stride > 0 {
                let start = self.memory.source(index).bytes.as_ptr();
                prefetcher.add(Stream::new(start, input.row_stride * input.dtype.bytes(), input.dtype));
            }
        }
        for (index, &dtype) in outputs.iter().enumerate() {
            let (start, pitch) = self.memory.block(index).map(Block::address).unwrap_or_else(|| {
                let (start, pitch) = operands.output(FIRST_OUTPUT + index).grid::<u8>(0, 0);
                (start.cast_const(), pitch)
            });
            prefetcher.add(Stream::new(start, pitch, dtype));
        }
    }

    /// Writes the panel's columns of `rows`. Each strip takes as many evenly spaced rows as fit.
    pub fn write(&mut self, sums: &[f32], pitch: usize, rows: &[usize], panel: &Panel) -> Result {
        let memory = &self.memory;
        let Panel { column, width, .. } = *panel;
        let most = (STRIP / width).min(MAX_ROWS);
        let mut done = 0;
        while let Some(&row) = rows.get(done) {
            let next = &rows[done..rows.len().min(done + most)];
            let row_step = next.get(1).and_then(|second| second.checked_sub(row)).unwrap_or(1);
            let count = next.iter().zip(0..).take_while(|&(&own, index)| own == row + index * row_step).count();
            let size = [count, width];
            let sums = &sums[done * pitch..];
            self.interpreter.run_on(size, &mut Strip { memory, sums, pitch, row, row_step, column, size })?;
            for (index, &dtype) in memory.outputs.iter().enumerate().filter(|(index, _)| memory.block(*index).is_none())
            {
                let mut output = memory.operands.output(FIRST_OUTPUT + index);
                let slot = self.interpreter.output(index);
                strip::store_rows(memory.cpu, &slot, dtype, &mut output, &next[..count], column..column + width);
            }
            done += count;
        }
        Ok(())
    }
}
