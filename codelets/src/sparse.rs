//! Kernels for tensors that are zero except in some rows, such as the gradient of an embedding.
//!
//! A *row list* is a vector of `u32`: a count, and then so many distinct rows in rising order. The *compact* form of a
//! tensor holds the listed rows in that order. Both have room for the most rows that there can be, and only the part
//! in use is ever touched.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_float, with_simd};

use crate::index::{Indices, add_row_to, prefetch_bytes};
use crate::reduce::{Combine, Reduction, with_combine};
use crate::strip::{self, Program, STRIP, Slot, Source};

/// The most rows in a strip.
const MAX_ROWS: usize = 64;

fn listed(list: &[u32]) -> &[u32] {
    &list[1..][..list[0] as usize]
}

/// An operand that names rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RowNames {
    /// Indices from data, in any order and with repeats.
    Indices(Indices),
    /// A row list.
    List,
    /// A `bool` for each row.
    Marks,
}

impl RowNames {
    /// Calls `visit` with each row that `bytes` name, in their order.
    #[inline]
    fn visit(&self, bytes: &[u8], mut visit: impl FnMut(u32)) -> Result {
        match self {
            Self::Indices(indices) => {
                for position in 0..bytes.len() / indices.dtype.bytes() {
                    visit(indices.get(bytes, position)? as u32);
                }
            }
            Self::List => listed(bytemuck::cast_slice(bytes)).iter().copied().for_each(visit),
            Self::Marks => {
                // Most marks are off, so a whole cache line of them is tested at once.
                const LINE: usize = 64;
                let mut visit_run = |first: usize, marks: &[u8]| {
                    marks.iter().zip(first..).filter(|(mark, _)| **mark != 0).for_each(|(_, row)| visit(row as u32));
                };
                let (lines, rest) = bytes.as_chunks::<LINE>();
                for (index, line) in lines.iter().enumerate() {
                    if bytemuck::cast::<_, [u64; LINE / 8]>(*line).into_iter().fold(0, |all, word| all | word) != 0 {
                        visit_run(index * LINE, line);
                    }
                }
                visit_run(lines.len() * LINE, rest);
            }
        }
        Ok(())
    }
}

/// Lists the rows that any of its inputs name.
///
/// Operands: the list, with room for every name; and then the inputs.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListRows(pub Vec<RowNames>);

impl Kernel for ListRows {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let (count, rows) = operands.write::<u32>(0).split_at_mut(1);
        let mut named = 0;
        for (input, names) in self.0.iter().enumerate() {
            names.visit(operands.read(1 + input), |row| {
                rows[named] = row;
                named += 1;
            })?;
        }
        rows[..named].sort_unstable();
        let mut distinct = 0;
        for position in 0..named {
            if distinct == 0 || rows[position] != rows[distinct - 1] {
                rows[distinct] = rows[position];
                distinct += 1;
            }
        }
        count[0] = distinct as u32;
        Ok(())
    }
}

/// Adds each update to its row of a compact tensor, in the order of the updates.
///
/// Operands: the list, what names the updates' rows, the updates, and this vertex's sums as `f32` or `i64`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SumRows {
    /// The row of each update. The list has all of them.
    pub names: RowNames,
    /// The type of the updates.
    pub dtype: DType,
    /// The elements in a row.
    pub width: usize,
    /// The positions in the list that this vertex sums.
    pub positions: Range<usize>,
}

impl Kernel for SumRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let all = listed(operands.read(0));
        let own = &all[self.positions.start.min(all.len())..self.positions.end.min(all.len())];
        let (Some(&first), Some(&last)) = (own.first(), own.last()) else { return Ok(()) };
        let updates = operands.read::<u8>(2);
        let sums = operands.write::<u8>(3);
        let sum_bytes = sums.len() / self.positions.len();
        let update_bytes = self.width * self.dtype.bytes();
        sums[..own.len() * sum_bytes].fill(0);
        let mut start = 0;
        self.names.visit(operands.read(1), |row| {
            if (first..=last).contains(&row) {
                let position = own.partition_point(|&other| other < row);
                let sums = &mut sums[position * sum_bytes..][..sum_bytes];
                add_row_to(cpu, self.dtype, &updates[start..][..update_bytes], sums);
            }
            start += update_bytes;
        })
    }
}

/// How [`MapRows`] reads an input.
#[derive(Debug, Serialize, Deserialize)]
pub struct RowInput {
    /// Its type.
    pub dtype: DType,
    /// Whether it holds only the listed rows.
    pub is_compact: bool,
    /// The elements from one row to the next.
    pub row_stride: usize,
    /// The elements from one column to the next.
    pub column_stride: usize,
    /// Its operand. If that is an output's, the input is updated in place.
    pub operand: usize,
}

/// What all vertices of a [`MapRows`] share.
#[derive(Debug, Serialize, Deserialize)]
pub struct RowPlan {
    /// The arithmetic.
    pub program: Program,
    /// The elements in a row, at least 1.
    pub width: usize,
    /// The expression's inputs.
    pub inputs: Vec<RowInput>,
    /// The types of its outputs.
    pub outputs: Vec<DType>,
    /// Whether the outputs are compact. Otherwise they are whole tensors, whose other rows stay as they are.
    pub writes_compact: bool,
}

/// Evaluates an expression in the listed rows.
///
/// Operands: scratch, the list, this vertex's rows of each output, and then the whole of the other inputs.
#[derive(Debug, Serialize, Deserialize)]
pub struct MapRows {
    /// What is computed.
    pub plan: Arc<RowPlan>,
    /// The rows of the outputs that this vertex has.
    pub rows: Range<usize>,
}

impl MapRows {
    /// The operand of the first output.
    pub const FIRST_OUTPUT: usize = 2;

    /// Calls `work` with the bytes of an input, and the row that those start with.
    fn with_input(&self, operands: &Operands<'_>, input: &RowInput, work: impl FnOnce(&[u8], usize)) {
        if input.operand < Self::FIRST_OUTPUT + self.plan.outputs.len() {
            work(operands.output(input.operand).row(0), self.rows.start);
        } else {
            work(operands.read(input.operand), 0);
        }
    }

    /// The rows of a table are far apart, so each would otherwise wait for memory in turn.
    fn prefetch(&self, operands: &Operands<'_>, rows: &[u32]) {
        for input in self.plan.inputs.iter().filter(|input| !input.is_compact && input.column_stride == 1) {
            let pitch = input.row_stride * input.dtype.bytes();
            self.with_input(operands, input, |bytes, first| {
                for &row in rows {
                    prefetch_bytes(&bytes[(row as usize - first) * pitch..][..self.plan.width * input.dtype.bytes()]);
                }
            });
        }
    }
}

impl Kernel for MapRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let RowPlan { program, width, inputs, outputs, writes_compact } = &*self.plan;
        let list = listed(operands.read(1));
        let [start, end] = [self.rows.start, self.rows.end].map(|bound| match writes_compact {
            true => bound.min(list.len()),
            false => list.partition_point(|&row| (row as usize) < bound),
        });
        if start == end {
            return Ok(());
        }
        let longest = STRIP.min((end - start) * width);
        let mut interpreter = program.start(cpu, operands.write(0), longest, &mut |index, slot| {
            let RowInput { dtype, operand, .. } = inputs[index];
            Source { bytes: operands.read(operand), dtype, step: 0 }.load(cpu, &[0], longest, slot);
        })?;

        let strip_rows = (STRIP / width).clamp(1, MAX_ROWS);
        let mut offsets = [0; MAX_ROWS];
        self.prefetch(operands, &list[start..end.min(start + strip_rows)]);
        for first in (start..end).step_by(strip_rows) {
            let positions = first..end.min(first + strip_rows);
            self.prefetch(operands, &list[positions.end..end.min(positions.end + strip_rows)]);
            let row_at = |position: usize, is_compact| if is_compact { position } else { list[position] as usize };
            for column in (0..*width).step_by(STRIP) {
                let columns = STRIP.min(width - column);
                interpreter.run(positions.len() * columns, &mut |index, slot: Slot<'_>| {
                    let input @ &RowInput { dtype, is_compact, row_stride, column_stride, .. } = &inputs[index];
                    self.with_input(operands, input, |bytes, first_row| {
                        for (offset, position) in offsets.iter_mut().zip(positions.clone()) {
                            *offset = (row_at(position, is_compact) - first_row) * row_stride + column * column_stride;
                        }
                        Source { bytes, dtype, step: column_stride }.load(
                            cpu,
                            &offsets[..positions.len()],
                            columns,
                            slot,
                        );
                    });
                })?;
                for (index, &dtype) in outputs.iter().enumerate() {
                    let slot = interpreter.output(index);
                    let mut output = operands.output(Self::FIRST_OUTPUT + index);
                    for (done, position) in positions.clone().enumerate() {
                        let element = (row_at(position, *writes_compact) - self.rows.start) * width + column;
                        let target = &mut output.row(0)[element * dtype.bytes()..][..columns * dtype.bytes()];
                        strip::store(cpu, &slot, done * columns, dtype, target);
                    }
                }
            }
        }
        Ok(())
    }
}

/// Reduces all elements of a tensor, given its compact form.
///
/// Operands: the list, the compact tensor, and one `f32`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReduceRows {
    /// How the elements are combined.
    pub reduction: Reduction,
    /// Their type.
    pub dtype: DType,
    /// The rows of the whole tensor.
    pub rows: usize,
    /// The elements in a row.
    pub width: usize,
}

impl Kernel for ReduceRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let count = listed(operands.read(0)).len();
        operands.write::<f32>(2)[0] = with_float!(self.dtype, |T| {
            let elements = &operands.read::<T>(1)[..count * self.width];
            with_combine!(self.reduction, |R| with_simd!(cpu, |simd| {
                let of_others = simd.splat(if count < self.rows { 0.0 } else { R::IDENTITY });
                simd.first(R::combine(simd, R::of_slice(simd, elements), of_others))
            }))
        });
        Ok(())
    }
}
