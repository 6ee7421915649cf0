//! Applies an epilogue that is any expression, with the strip interpreter.

use tilewright_runtime::{Cpu, DType, Operands, Result};

use super::{EpilogueInput, FIRST_OUTPUT};
use crate::gemm::Panel;
use crate::gemm::prefetch::{EpiloguePrefetcher, Stream};
use crate::strip::{self, Interpreter, Program, STRIP, Source};

/// An [`Epilogue::Expression`](super::Epilogue::Expression) with its operands.
pub struct ExpressionWriter<'a> {
    cpu: Cpu,
    tensors: Tensors<'a>,
    interpreter: Interpreter<'a>,
}

/// The inputs, other than the sums, and the outputs.
#[derive(Clone, Copy)]
struct Tensors<'a> {
    operands: &'a Operands<'a>,
    inputs: &'a [EpilogueInput],
    outputs: &'a [DType],
}

impl<'a> Tensors<'a> {
    fn source(&self, input: usize) -> Source<'a> {
        let EpilogueInput { dtype, column_stride, .. } = self.inputs[input];
        Source { bytes: self.operands.read(FIRST_OUTPUT + self.outputs.len() + input), dtype, step: column_stride }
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
        let tensors = Tensors { operands, inputs, outputs };
        let scratch = operands.write(FIRST_OUTPUT + outputs.len() + inputs.len());
        let mut load = |input: usize, slot: strip::Slot<'_>| tensors.source(input - 1).load(cpu, &[0], STRIP, slot);
        Ok(Self { cpu, tensors, interpreter: program.start(cpu, scratch, STRIP, &mut load)? })
    }

    /// Adds the inputs that are whole matrices, and the outputs.
    pub(super) fn add_streams(&self, prefetcher: &mut EpiloguePrefetcher) {
        for (index, input) in self.tensors.inputs.iter().enumerate() {
            if input.column_stride == 1 && input.row_stride > 0 {
                let start = self.tensors.source(index).bytes.as_ptr();
                prefetcher.add(Stream::new(start, input.row_stride * input.dtype.bytes(), input.dtype));
            }
        }
        for (index, &dtype) in self.tensors.outputs.iter().enumerate() {
            let (start, pitch) = self.tensors.operands.output(FIRST_OUTPUT + index).grid::<u8>(0, 0);
            prefetcher.add(Stream::new(start, pitch, dtype));
        }
    }

    /// Writes the panel's columns of `rows`. Each strip takes as many whole rows as fit.
    pub fn write(&mut self, sums: &[f32], pitch: usize, rows: &[usize], panel: &Panel) -> Result {
        const MAX_ROWS: usize = 64;
        let Self { cpu, tensors, .. } = *self;
        let Panel { column, width, .. } = *panel;
        let count = (STRIP / width).min(MAX_ROWS);
        let mut offsets = [0; MAX_ROWS];
        for (rows, sums) in rows.chunks(count).zip(sums.chunks(count * pitch)) {
            let offsets = &mut offsets[..rows.len()];
            self.interpreter.run(rows.len() * width, &mut |input, slot| {
                let Some(input) = input.checked_sub(1) else {
                    let sums = Source { bytes: bytemuck::cast_slice(sums), dtype: DType::F32, step: 1 };
                    if width == pitch {
                        return sums.load(cpu, &[0], rows.len() * width, slot);
                    }
                    offsets.iter_mut().enumerate().for_each(|(index, offset)| *offset = index * pitch);
                    return sums.load(cpu, offsets, width, slot);
                };
                let EpilogueInput { row_stride, column_stride, .. } = tensors.inputs[input];
                offsets
                    .iter_mut()
                    .zip(rows)
                    .for_each(|(offset, row)| *offset = row * row_stride + column * column_stride);
                tensors.source(input).load(cpu, offsets, width, slot);
            })?;
            for (index, &dtype) in tensors.outputs.iter().enumerate() {
                let mut output = tensors.operands.output(FIRST_OUTPUT + index);
                strip::store_rows(
                    cpu,
                    &self.interpreter.output(index),
                    dtype,
                    &mut output,
                    rows,
                    column..column + width,
                );
            }
        }
        Ok(())
    }
}
