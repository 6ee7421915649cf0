//! An expression over the elements of strided tensors. With no operations in it, it is a copy or a cast.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result};

use crate::strip::{self, Program, STRIP, Slot, Source};

/// The most rows in a strip.
const MAX_ROWS: usize = 128;

/// How an input is read.
#[derive(Debug, Serialize, Deserialize)]
pub struct MapInput {
    /// Its type.
    pub dtype: DType,
    /// In elements, for each of the plan's dimensions.
    pub strides: Vec<usize>,
    /// The index of the output that overwrites it in place, if one does. It then has no operand of its own.
    pub in_place: Option<usize>,
    /// The index of its operand, unless it is updated in place.
    pub operand: Option<usize>,
    /// Whether its elements follow one another as the outputs' do.
    pub is_dense: bool,
}

impl MapInput {
    fn is_transposed(&self) -> bool {
        matches!(self.strides[..], [.., 1, step] if step > 1)
    }
}

/// What all vertices of a map share.
#[derive(Debug, Serialize, Deserialize)]
pub struct MapPlan {
    /// The arithmetic.
    pub program: Program,
    /// At least two dimensions. Outputs are dense in this order.
    pub shape: Vec<usize>,
    /// The expression's inputs.
    pub inputs: Vec<MapInput>,
    /// The types of its outputs.
    pub outputs: Vec<DType>,
    /// Whether the outputs are operands of whole rows, which may have gaps between them.
    pub writes_rows: bool,
    /// Whether an input that [repeats](Self::repeats) is more than one number.
    pub varies_by_column: bool,
}

/// Evaluates a range of the outputs' elements, strip by strip.
///
/// Operands: scratch, the outputs, then the inputs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Map {
    /// What is computed.
    pub plan: Arc<MapPlan>,
    /// The elements of the outputs that this vertex computes.
    pub elements: Range<usize>,
    /// For each input, the offset of its operand from its first element.
    pub origins: Vec<usize>,
}

impl MapPlan {
    /// Whether an input is the same in every strip that starts in the same column. It is then loaded only once, and so
    /// is all that is computed from such inputs alone.
    pub fn repeats(shape: &[usize], inputs: &[MapInput], input: &MapInput) -> bool {
        let Some((&step, outer)) = input.strides.split_last() else { return false };
        let has_whole_rows = shape[outer.len()] <= STRIP && !inputs.iter().any(MapInput::is_transposed);
        input.in_place.is_none() && outer.iter().all(|&stride| stride == 0) && (step == 0 || has_whole_rows)
    }

    fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Fills `offsets` with the offsets of consecutive rows of a strided input, from row `first` on, each plus `start`.
    fn row_offsets(&self, strides: &[usize], first: usize, start: isize, offsets: &mut [usize]) {
        let inner = self.shape.len() - 2;
        let mut done = 0;
        while done < offsets.len() {
            let mut rest = first + done;
            let mut offset = 0;
            let count = (self.shape[inner] - rest % self.shape[inner]).min(offsets.len() - done);
            for axis in (0..=inner).rev() {
                offset += rest % self.shape[axis] * strides[axis];
                rest /= self.shape[axis];
            }
            for (row, target) in offsets[done..done + count].iter_mut().enumerate() {
                *target = (offset + row * strides[inner]).wrapping_add_signed(start);
            }
            done += count;
        }
    }
}

impl Kernel for Map {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let plan = &*self.plan;
        let columns = self.plan.columns();
        let bytes = |input: usize| plan.inputs[input].operand.map_or(&[][..], |operand| operands.read::<u8>(operand));
        let transposed = plan.inputs.iter().any(MapInput::is_transposed);
        let mut interpreter = plan.program.interpreter(cpu, operands.write(0));
        // The column that the repeating inputs have been loaded from, and how many of their elements.
        let mut loaded = None;

        // A transposed input is read in squares, so that whole cache lines are used.
        let block_rows =
            if transposed { (STRIP / columns / MAX_LANES).max(1) * MAX_LANES } else { (STRIP / columns).max(1) };
        let block_rows = block_rows.min(MAX_ROWS);
        let mut offsets = [0; MAX_ROWS];
        let mut at = self.elements.start;
        while at < self.elements.end {
            let row = at / columns;
            let first_column = at % columns;
            let left = self.elements.end - at;
            let rows = if first_column == 0 { block_rows.min(left / columns).max(1) } else { 1 };
            let end_column = columns.min(first_column + left);
            for column in (first_column..end_column).step_by(STRIP / rows) {
                let width = (STRIP / rows).min(end_column - column);
                // Whole rows follow one another in the outputs, and in dense inputs.
                let (runs, run_length) = if width == columns { (1, rows * width) } else { (rows, width) };
                let start = row * columns + column;
                let phase = if plan.varies_by_column { column } else { 0 };
                if loaded.is_none_or(|(own, length)| own != phase || length < rows * width) {
                    interpreter.set_up(rows * width, &mut |index, slot| {
                        let MapInput { dtype, ref strides, .. } = plan.inputs[index];
                        let source = Source { bytes: bytes(index), dtype, step: strides[strides.len() - 1] };
                        let (rows, width) = if source.step == 0 { (1, rows * width) } else { (rows, width) };
                        offsets[..rows].fill(column * source.step - self.origins[index]);
                        source.load(cpu, &offsets[..rows], width, slot);
                    })?;
                    loaded = Some((phase, rows * width));
                }
                interpreter.run(rows * width, &mut |index, slot: Slot<'_>| {
                    let input = &plan.inputs[index];
                    let origin = self.origins[index];
                    let source = Source { bytes: bytes(index), dtype: input.dtype, step: 1 };
                    if !input.is_dense {
                        let step = input.strides[input.strides.len() - 1];
                        // Rows that follow one another are one run.
                        let inner = plan.shape.len() - 2;
                        let is_run = runs == 1
                            && input.strides[inner] == columns * step
                            && row % plan.shape[inner] + rows <= plan.shape[inner];
                        let (rows, width) = if is_run { (1, run_length) } else { (rows, width) };
                        plan.row_offsets(
                            &input.strides,
                            row,
                            (column * step) as isize - origin as isize,
                            &mut offsets[..rows],
                        );
                        return Source { step, ..source }.load(cpu, &offsets[..rows], width, slot);
                    }
                    offsets[..runs]
                        .iter_mut()
                        .enumerate()
                        .for_each(|(run, offset)| *offset = start + run * columns - origin);
                    match input.in_place {
                        Some(output) => Source { bytes: operands.output(1 + output).row(0), ..source }.load(
                            cpu,
                            &offsets[..runs],
                            run_length,
                            slot,
                        ),
                        None => source.load(cpu, &offsets[..runs], run_length, slot),
                    }
                })?;
                if plan.writes_rows {
                    offsets[..rows].iter_mut().zip(row..).for_each(|(target, row)| *target = row);
                }
                for (index, &dtype) in plan.outputs.iter().enumerate() {
                    let slot = interpreter.output(index);
                    let mut output = operands.output(1 + index);
                    if plan.writes_rows {
                        strip::store_rows(cpu, &slot, dtype, &mut output, &offsets[..rows], column..column + width);
                        continue;
                    }
                    for run in 0..runs {
                        let first = (start + run * columns - self.elements.start) * dtype.bytes();
                        strip::store(
                            cpu,
                            &slot,
                            run * width,
                            dtype,
                            &mut output.row(0)[first..][..run_length * dtype.bytes()],
                        );
                    }
                }
            }
            at += rows * (end_column - first_column);
        }
        Ok(())
    }
}
