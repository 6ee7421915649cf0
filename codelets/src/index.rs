//! Kernels that pick rows: by indices from data, or from several tensors in turn.

use crate::expr::Binary;
use crate::strip::integer::combine;
use std::{ops::Range, sync::Arc};

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored, prefetch};
use tilewright_runtime::text::{self, Text};
use tilewright_runtime::{Cpu, DType, Error, ErrorKind, Kernel, Operands, Result, fail, with_simd, with_stored};

use crate::strip::with_integer;

/// Indices that come from data, and so are checked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Indices {
    /// Their type.
    pub dtype: DType,
    /// Each must be below this.
    pub limit: usize,
    /// The position in the tensor of the operand's first element.
    pub first: usize,
    /// The operation and the tensor, for the error.
    pub location: Arc<str>,
    /// What the indices count, such as rows, for the error.
    #[serde(deserialize_with = "text::read")]
    pub counted: Text,
    /// Whether negative indices count from the end.
    pub wraps: bool,
}

impl Indices {
    #[inline]
    #[allow(clippy::useless_conversion)]
    fn value(&self, bytes: &[u8], position: usize) -> i64 {
        with_integer!(self.dtype, |T| cast_slice::<u8, T>(bytes)[position].into())
    }

    #[inline]
    pub(crate) fn get(&self, bytes: &[u8], position: usize) -> Result<usize> {
        let value = self.value(bytes, position);
        let Self { limit, first, location, counted, .. } = self;
        match usize::try_from(if self.wraps && value < 0 { value + *limit as i64 } else { value }) {
            Ok(index) if index < *limit => Ok(index),
            _ => {
                let position = first + position;
                let message =
                    format!("{location} holds {value} at position {position}, but there are {limit} {counted}");
                Err(Error::naming_location(ErrorKind::Input, message))
            }
        }
    }
}

/// Marks the steps that lie within each row's length.
///
/// Operands: a length for each row, from 0 to the limit inclusive, and the mask `[steps, rows]`.
#[derive(Debug, Serialize, Deserialize)]
pub struct LiveSteps(pub Indices);

impl Kernel for LiveSteps {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let Indices { dtype, limit, location, .. } = &self.0;
        let lengths = operands.read::<u8>(0);
        let live = operands.write::<u8>(1);
        let rows = lengths.len() / dtype.bytes();
        for row in 0..rows {
            let value = self.0.value(lengths, row);
            let Some(length) = usize::try_from(value).ok().filter(|length| length <= limit) else {
                let message =
                    format!("{location} gives row {row} the length {value}, but the sequence has {limit} steps");
                return Err(Error::naming_location(ErrorKind::Input, message));
            };
            (0..*limit).for_each(|step| live[step * rows + row] = u8::from(step < length));
        }
        Ok(())
    }
}

/// Copies the rows of a table that indices name.
///
/// Operands: the table, the indices, and a row of the result for each index.
#[derive(Debug, Serialize, Deserialize)]
pub struct Gather {
    /// Which rows.
    pub indices: Indices,
    /// The size of a row.
    pub row_bytes: usize,
    /// How the table is packed for a product, if it is.
    pub panels: Option<Panels>,
}

/// A table whose rows are the columns of panels. Each step of a panel has a word of each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Panels {
    /// The rows in a panel.
    pub width: usize,
    /// The size of a word.
    pub word_bytes: usize,
    /// From one panel to the next.
    pub panel_bytes: usize,
}

impl Panels {
    fn copy_row(self, table: &[u8], row: usize, target: &mut [u8]) {
        let steps = table[row / self.width * self.panel_bytes..].chunks(self.width * self.word_bytes);
        let column = row % self.width * self.word_bytes;
        for (word, step) in target.chunks_mut(self.word_bytes).zip(steps) {
            word.iter_mut().zip(&step[column..]).for_each(|(byte, packed)| *byte = *packed);
        }
    }
}

impl Kernel for Gather {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let table = operands.read::<u8>(0);
        let indices = operands.read::<u8>(1);
        let output = operands.write::<u8>(2);
        let count = indices.len() / self.indices.dtype.bytes();
        if let Some(panels) = self.panels {
            for (position, target) in output.chunks_mut(self.row_bytes).enumerate() {
                panels.copy_row(table, self.indices.get(indices, position)?, target);
            }
            return Ok(());
        }
        if self.row_bytes == WORD {
            // A copy of a known size is one move, and not a call.
            let words = table.as_chunks::<WORD>().0;
            for (position, target) in output.as_chunks_mut().0.iter_mut().enumerate() {
                *target = words[self.indices.get(indices, position)?];
            }
            return Ok(());
        }
        let row =
            |position| self.indices.get(indices, position).map(|row| &table[row * self.row_bytes..][..self.row_bytes]);
        let prefetches = table.len() >= LARGE_TABLE_BYTES;
        for position in 0..count {
            if prefetches && position + ROWS_AHEAD < count {
                // A bad index is reported in its turn.
                prefetch_bytes(row(position + ROWS_AHEAD).unwrap_or_default());
            }
            output[position * self.row_bytes..][..self.row_bytes].copy_from_slice(row(position)?);
        }
        Ok(())
    }
}

const WORD: usize = size_of::<f32>();
/// A table of this size is beyond the nearer caches, so its rows are asked for ahead of their use.
const LARGE_TABLE_BYTES: usize = 1 << 20;
const ROWS_AHEAD: usize = 8;

/// Asks for the start of a row. The CPU fetches the rest of a long one by itself.
#[inline]
pub(crate) fn prefetch_bytes(row: &[u8]) {
    const CACHE_LINE: usize = 64;
    row.chunks(CACHE_LINE).take(8).for_each(|line| prefetch(line.as_ptr()));
}

/// Copies between some positions of an axis, from a start that comes from data, and a tensor of just those.
///
/// Operands: the start, the source and the target. Each row of those two is one index of the axes before.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyAt {
    /// The start's type.
    pub dtype: DType,
    /// The size of the axis.
    pub size: usize,
    /// The positions that are copied.
    pub length: usize,
    /// The size of one position.
    pub position_bytes: usize,
    /// Whether the target is the whole axis. Otherwise the source is.
    pub stores: bool,
}

impl Kernel for CopyAt {
    #[allow(clippy::useless_conversion)]
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let Self { size, length, position_bytes, .. } = *self;
        let given: i64 = with_integer!(self.dtype, |T| operands.read::<T>(0)[0].into());
        let Some(start) = usize::try_from(given).ok().filter(|&start| start <= size - length) else {
            fail!(Input, "{length} positions from {given} on do not fit an axis of {size}");
        };
        let (source, target) = (operands.read::<u8>(1), operands.write::<u8>(2));
        let (whole, part) = (size * position_bytes, length * position_bytes);
        let own = start * position_bytes..start * position_bytes + part;
        if part == 0 {
            return Ok(());
        }
        if self.stores {
            let rows = target.chunks_exact_mut(whole).zip(source.chunks_exact(part));
            rows.for_each(|(target, source)| target[own.clone()].copy_from_slice(source));
        } else {
            let rows = target.chunks_exact_mut(part).zip(source.chunks_exact(whole));
            rows.for_each(|(target, source)| target.copy_from_slice(&source[own.clone()]));
        }
        Ok(())
    }
}

/// Loads or stores some columns of one entry of a remote buffer.
///
/// Operands: the index, those columns of every entry, and those columns of the tensor.
///
/// A read operand is contiguous, so for a load it covers the whole entries.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Which entry.
    pub index: Indices,
    /// To load: the first byte of the columns in an entry, and the size of an entry.
    pub loads: Option<[usize; 2]>,
}

impl Kernel for Entry {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let entry = self.index.get(operands.read(0), 0)?;
        match self.loads {
            Some([start, pitch]) => operands.copy_from(1, entry * pitch + start, operands.write(2)),
            None => operands.copy_to_row(1, entry, operands.read(2)),
        }
    }
}

/// Adds each update to the row that its index names, in the order of the updates.
///
/// Operands: all updates, all indices, and this vertex's rows of the sums as `f32` or `i64`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ScatterSum {
    /// The row that each update goes to.
    pub indices: Indices,
    /// The type of the updates.
    pub dtype: DType,
    /// The elements in a row.
    pub width: usize,
    /// The rows of this vertex.
    pub rows: Range<usize>,
}

impl Kernel for ScatterSum {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let updates = operands.read::<u8>(0);
        let indices = operands.read::<u8>(1);
        let sums = operands.write::<u8>(2);
        sums.fill(0);
        let update_bytes = self.width * self.dtype.bytes();
        let sum_bytes = sums.len() / self.rows.len().max(1);
        for position in 0..indices.len() / self.indices.dtype.bytes() {
            let row = self.indices.get(indices, position)?;
            if self.rows.contains(&row) && self.width > 0 {
                let sums = &mut sums[(row - self.rows.start) * sum_bytes..][..sum_bytes];
                add_row_to(cpu, self.dtype, &updates[position * update_bytes..][..update_bytes], sums);
            }
        }
        Ok(())
    }
}

/// Adds a row of `dtype` to `sums`, which are `i64` for integers and otherwise `f32`.
#[inline]
#[allow(clippy::useless_conversion)]
pub(crate) fn add_row_to(cpu: Cpu, dtype: DType, update: &[u8], sums: &mut [u8]) {
    if dtype.is_integer() {
        let sums: &mut [i64] = cast_slice_mut(sums);
        with_integer!(dtype, |T| for (sum, &value) in sums.iter_mut().zip(cast_slice::<u8, T>(update)) {
            *sum = sum.wrapping_add(value.into());
        });
    } else {
        with_stored!(dtype, |T| with_simd!(cpu, |simd| add_row::<_, T>(
            simd,
            cast_slice(update),
            cast_slice_mut(sums)
        )));
    }
}

#[inline(always)]
fn add_row<S: Simd, T: Stored>(simd: S, update: &[T], sums: &mut [f32]) {
    for (update, sums) in update.chunks(S::LANES).zip(sums.chunks_mut(S::LANES)) {
        simd.store(simd.add(simd.load(sums), T::load(simd, update)), sums);
    }
}

/// Combines each update with the row that its index names, in the order of the updates.
///
/// Operands: the rows, the updates, the indices, and the result.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scatter {
    /// The row that each update goes to.
    pub indices: Indices,
    /// One of the types of 64 bits.
    pub dtype: DType,
    /// The elements in a row.
    pub width: usize,
    /// How a row and an update are combined.
    pub op: Binary,
}

impl Kernel for Scatter {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let updates = operands.read::<i64>(1);
        let indices = operands.read::<u8>(2);
        let output = operands.write::<i64>(3);
        output.copy_from_slice(operands.read(0));
        for position in 0..indices.len() / self.indices.dtype.bytes() {
            let row = &mut output[self.indices.get(indices, position)? * self.width..][..self.width];
            for (element, &update) in row.iter_mut().zip(&updates[position * self.width..]) {
                *element = combine(self.op, self.dtype, *element, update)?;
            }
        }
        Ok(())
    }
}

/// Concatenates: a row of the result is a row of each input in turn.
///
/// Operands: part of the result, then whole rows of each input.
#[derive(Debug, Serialize, Deserialize)]
pub struct Concat {
    /// The size of a row of each input.
    pub row_bytes: Vec<usize>,
    /// Where the part starts in its first row.
    pub skipped: usize,
}

impl Kernel for Concat {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let mut output = operands.write::<u8>(0);
        let mut skipped = self.skipped;
        let mut row = 0;
        while !output.is_empty() {
            for (input, &bytes) in self.row_bytes.iter().enumerate() {
                let source = &operands.read::<u8>(1 + input)[row * bytes..][skipped.min(bytes)..bytes];
                skipped = skipped.saturating_sub(bytes);
                let (piece, rest) = output.split_at_mut(source.len().min(output.len()));
                piece.copy_from_slice(&source[..piece.len()]);
                output = rest;
            }
            row += 1;
        }
        Ok(())
    }
}

/// Copies rows that may have gaps between them. Operands: the source, and a target of the same size.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyRows;

impl Kernel for CopyRows {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let mut target = operands.output(1);
        operands.view(0).iter().enumerate().for_each(|(index, row)| target.row(index).copy_from_slice(row));
        Ok(())
    }
}
