//! An expression over the elements of strided tensors. With no operations in it, it is a copy or a cast.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result};

use crate::strip::{self, Block, Interpreter, Program, STRIP, Slot, Source, Tensors};

/// The most rows in a strip.
const MAX_ROWS: usize = 128;
/// So many inputs are looked up once for all strips, and so many outputs are written in place. Few maps have more.
const KEPT_INPUTS: usize = 16;
const BLOCKS: usize = 8;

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
    #[inline(always)]
    fn bytes<'a>(&self, operands: &Operands<'a>) -> &'a [u8] {
        self.operand.map_or(&[], |operand| operands.read(operand))
    }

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

    /// The offset of a row of a strided input, and how many rows from it on are evenly spaced.
    #[inline(always)]
    fn locate(&self, strides: &[usize], row: usize) -> (usize, usize) {
        let inner = self.shape.len() - 2;
        if inner == 0 {
            return (row * strides[0], usize::MAX);
        }
        let mut rest = row;
        let mut offset = 0;
        for axis in (0..=inner).rev() {
            offset += rest % self.shape[axis] * strides[axis];
            rest /= self.shape[axis];
        }
        (offset, self.shape[inner] - row % self.shape[inner])
    }
}

/// The memory of a running vertex, and the strip that it has come to.
struct Strip<'a> {
    cpu: Cpu,
    map: &'a Map,
    operands: &'a Operands<'a>,
    /// The bytes of the first inputs.
    inputs: [&'a [u8]; KEPT_INPUTS],
    /// The first outputs, if they are `f32`.
    outputs: [Option<Block<'a>>; BLOCKS],
    row: usize,
    column: usize,
    /// Its rows and their width.
    size: [usize; 2],
    offsets: &'a mut [usize; MAX_ROWS],
}

impl<'a> Strip<'a> {
    /// The bytes of an input's operand. There are none if it is updated in place.
    #[inline(always)]
    fn bytes(&self, index: usize) -> &'a [u8] {
        self.inputs.get(index).copied().unwrap_or_else(|| self.map.plan.inputs[index].bytes(self.operands))
    }

    #[inline(always)]
    fn block(&self, output: usize) -> Option<Block<'a>> {
        *self.outputs.get(output)?
    }

    /// The row-major position of its first element.
    fn start(&self) -> usize {
        self.row * self.map.plan.columns() + self.column
    }

    /// How many runs it makes in a dense tensor, and their length. Whole rows follow one another.
    fn runs(&self) -> [usize; 2] {
        let [rows, width] = self.size;
        if width == self.map.plan.columns() { [1, rows * width] } else { self.size }
    }

    /// Loads an input that is the same in every row.
    fn load_repeating(&mut self, index: usize, slot: Slot<'_>) {
        let MapInput { dtype, ref strides, .. } = self.map.plan.inputs[index];
        let step = strides[strides.len() - 1];
        let [rows, width] = if step == 0 { [1, self.size[0] * self.size[1]] } else { self.size };
        self.offsets[..rows].fill(self.column * step - self.map.origins[index]);
        Source { bytes: self.bytes(index), dtype, step }.load(self.cpu, &self.offsets[..rows], width, slot);
    }

    fn load_strided(&mut self, index: usize, slot: Slot<'_>) {
        let plan = &*self.map.plan;
        let MapInput { dtype, ref strides, .. } = plan.inputs[index];
        let [pitch, step] = [strides[strides.len() - 2], strides[strides.len() - 1]];
        let source = Source { bytes: self.bytes(index), dtype, step };
        let [rows, width] = self.size;
        let mut done = 0;
        while done < rows {
            let (offset, even_rows) = plan.locate(strides, self.row + done);
            let first = offset + self.column * step - self.map.origins[index];
            if even_rows >= rows && done == 0 {
                // Rows that follow one another are one run.
                if pitch == width * step {
                    return source.load(self.cpu, &[first], rows * width, slot);
                }
                if let (1, true) = (pitch, source.has_few_planes(width)) {
                    return source.load_planes(self.cpu, first, self.size, slot);
                }
            }
            let count = even_rows.min(rows - done);
            self.offsets[done..done + count].iter_mut().enumerate().for_each(|(row, own)| *own = first + row * pitch);
            done += count;
        }
        source.load(self.cpu, &self.offsets[..rows], width, slot);
    }

    /// Stores the outputs that are no blocks.
    fn store(&mut self, interpreter: &mut Interpreter<'_>) {
        let plan = &*self.map.plan;
        let [rows, width] = self.size;
        for (index, &dtype) in plan.outputs.iter().enumerate() {
            if self.block(index).is_some() {
                continue;
            }
            let slot = interpreter.output(index);
            let mut output = self.operands.output(1 + index);
            if plan.writes_rows {
                self.offsets[..rows].iter_mut().zip(self.row..).for_each(|(target, row)| *target = row);
                let columns = self.column..self.column + width;
                strip::store_rows(self.cpu, &slot, dtype, &mut output, &self.offsets[..rows], columns);
                continue;
            }
            let [runs, length] = self.runs();
            for run in 0..runs {
                let first = (self.start() + run * plan.columns() - self.map.elements.start) * dtype.bytes();
                let target = &mut output.row(0)[first..][..length * dtype.bytes()];
                strip::store(self.cpu, &slot, run * width, dtype, target);
            }
        }
    }
}

impl<'a> Tensors<'a> for Strip<'a> {
    #[inline(always)]
    fn input(&self, index: usize) -> Option<Block<'a>> {
        let plan = &*self.map.plan;
        let MapInput { dtype, ref strides, in_place, is_dense, .. } = plan.inputs[index];
        if let Some(output) = in_place {
            return self.output(output);
        }
        let (first, pitch) = match strides[..] {
            _ if dtype != DType::F32 => return None,
            _ if is_dense => (self.start(), plan.columns()),
            [.., pitch, 1] => {
                let (offset, even_rows) = plan.locate(strides, self.row);
                (even_rows >= self.size[0]).then_some((offset + self.column, pitch))?
            }
            _ => return None,
        };
        let elements: &[f32] = bytemuck::cast_slice(self.bytes(index));
        let block = Block::of_slice(&elements[first - self.map.origins[index]..], self.size, pitch);
        block.fills_vectors().then_some(block)
    }

    fn load(&mut self, index: usize, slot: Slot<'_>) {
        let MapInput { dtype, in_place, is_dense, .. } = self.map.plan.inputs[index];
        if !is_dense {
            return self.load_strided(index, slot);
        }
        let [runs, length] = self.runs();
        let (first, columns) = (self.start() - self.map.origins[index], self.map.plan.columns());
        self.offsets[..runs].iter_mut().enumerate().for_each(|(run, offset)| *offset = first + run * columns);
        let mut overwritten = in_place.map(|output| self.operands.output(1 + output));
        let bytes = overwritten.as_mut().map_or(self.bytes(index), |output| output.row(0));
        Source { bytes, dtype, step: 1 }.load(self.cpu, &self.offsets[..runs], length, slot);
    }

    #[inline(always)]
    fn output(&self, index: usize) -> Option<Block<'a>> {
        let plan = &*self.map.plan;
        self.block(index).map(|output| match plan.writes_rows {
            true => output.part([self.row, self.column], self.size, 1),
            false => output.folded(self.start() - self.map.elements.start, self.size, plan.columns()),
        })
    }
}

impl Kernel for Map {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let plan = &*self.plan;
        let columns = plan.columns();
        let mut interpreter = plan.program.interpreter(cpu, operands.write(0));
        let mut strip = Strip {
            cpu,
            map: self,
            operands,
            inputs: [&[]; _],
            outputs: [None; _],
            row: 0,
            column: 0,
            size: [0; 2],
            offsets: &mut [0; _],
        };
        strip.inputs.iter_mut().zip(&plan.inputs).for_each(|(bytes, input)| *bytes = input.bytes(operands));
        for (index, (block, &dtype)) in strip.outputs.iter_mut().zip(&plan.outputs).enumerate() {
            *block = (dtype == DType::F32).then(|| Block::of_output(operands, 1 + index));
        }
        // The column that the repeating inputs have been loaded from, and how many of their elements.
        let mut loaded = None;

        // A transposed input is read in squares, so that whole cache lines are used.
        let block_rows = match plan.inputs.iter().any(MapInput::is_transposed) {
            true => (STRIP / columns / MAX_LANES).max(1) * MAX_LANES,
            false => (STRIP / columns).max(1),
        };
        let block_rows = block_rows.min(MAX_ROWS);
        let mut at = self.elements.start;
        while at < self.elements.end {
            let first_column = at % columns;
            let left = self.elements.end - at;
            let rows = if first_column == 0 { block_rows.min(left / columns).max(1) } else { 1 };
            let end_column = columns.min(first_column + left);
            strip.row = at / columns;
            for column in (first_column..end_column).step_by(STRIP / rows) {
                let width = (STRIP / rows).min(end_column - column);
                strip.column = column;
                strip.size = [rows, width];
                let phase = if plan.varies_by_column { column } else { 0 };
                if loaded.is_none_or(|(own, length)| own != phase || length < rows * width) {
                    interpreter.set_up(rows * width, &mut |index, slot| strip.load_repeating(index, slot))?;
                    loaded = Some((phase, rows * width));
                }
                interpreter.run_on(strip.size, &mut strip)?;
                strip.store(&mut interpreter);
            }
            at += rows * (end_column - first_column);
        }
        Ok(())
    }
}
