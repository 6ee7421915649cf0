//! The kernels that change a cache. They touch only the positions in use.
//!
//! A head's values are rows. Its keys are in panels of [`PANEL`] positions, each transposed, so that a product reads
//! both as they lie. Either way, the positions of one panel are one run of bytes.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{self, MAX_LANES, Simd};
use tilewright_runtime::{Cpu, DType, Float, Kernel, Operands, Result, fail, with_float, with_simd};

use super::PANEL;
use crate::index::Indices;

/// Rounds and writes new rows of some heads of one sequence.
///
/// Operands: the rows, the first and the end of their positions as `i64`, and those heads of the cache.
#[derive(Debug, Serialize, Deserialize)]
pub struct Append {
    /// The floats of the rows, and those of the cache.
    pub dtypes: [DType; 2],
    /// Whether the cache is in panels.
    pub has_panels: bool,
    /// How many heads there are.
    pub heads: usize,
    /// How many new rows each has. Those that get no position are padding.
    pub rows: usize,
    /// The elements of a row.
    pub width: usize,
    /// Among the new rows, from one head and from one row to the next.
    pub strides: [usize; 2],
    /// The positions that there is room for.
    pub capacity: usize,
    /// The sequence's index, for errors.
    pub sequence: usize,
    /// The cache's name, for errors.
    pub name: Arc<str>,
}

impl Kernel for Append {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let Self { rows, capacity, sequence, name, .. } = self;
        let [start, end] = [0, 1].map(|index| operands.read::<i64>(1)[index]);
        let count = end.wrapping_sub(start);
        if start < 0 || !(0..=*rows as i64).contains(&count) {
            fail!(
                Input,
                "sequence {sequence} of {name} is to get {count} positions after {start}, but there are {rows} new ones"
            );
        }
        if end > *capacity as i64 {
            fail!(
                Input,
                "{name} is full: sequence {sequence} holds {start} positions and is to get {count} more, but there is \
                 room for {capacity}. Cut it back, or give it a larger capacity"
            );
        }
        let positions = start as usize..end as usize;
        with_float!(self.dtypes[0], |T| with_float!(self.dtypes[1], |C| {
            with_simd!(cpu, |simd| self.write::<_, T, C>(simd, operands, positions));
        }));
        Ok(())
    }
}

impl Append {
    #[inline(always)]
    fn write<S: Simd, T: Float + Pod, C: Float + Pod>(
        &self,
        simd: S,
        operands: &Operands<'_>,
        positions: Range<usize>,
    ) {
        let (new, cache) = (operands.read::<T>(0), operands.write::<C>(2));
        let width = self.width;
        for (head, cache) in cache.chunks_exact_mut(cache.len() / self.heads).enumerate() {
            for (row, position) in positions.clone().enumerate() {
                let row = &new[head * self.strides[0] + row * self.strides[1]..][..width];
                for (column, part) in (0..).step_by(S::LANES).zip(row.chunks(S::LANES)) {
                    let vector = simd::load(simd, part);
                    if !self.has_panels {
                        simd::store(simd, vector, &mut cache[position * width + column..][..part.len()]);
                        continue;
                    }
                    let mut rounded = [C::from_f32(0.0); MAX_LANES];
                    simd::store(simd, vector, &mut rounded);
                    let lines = cache[(position / PANEL * width + column) * PANEL..].as_chunks_mut::<PANEL>().0;
                    lines[..part.len()]
                        .iter_mut()
                        .zip(rounded)
                        .for_each(|(line, element)| line[position % PANEL] = element);
                }
            }
        }
    }
}

/// Makes each sequence of one head a copy of the one that its index names.
///
/// Operands: scratch with a panel for each sequence, the indices, the new lengths as `u32`, and a row for each sequence.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reorder {
    /// Where each sequence comes from.
    pub sources: Indices,
    /// The size of a panel.
    pub panel_bytes: usize,
}

impl Kernel for Reorder {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let scratch = operands.write::<u8>(0);
        let (sources, lengths) = (operands.read::<u8>(1), operands.read::<u32>(2));
        let mut sequences = operands.output(3);
        let bytes = sequences.row::<u8>(0).len();
        let panels = |length: u32| (length as usize).div_ceil(PANEL).min(bytes.div_ceil(self.panel_bytes));
        for panel in 0..lengths.iter().copied().map(panels).max().unwrap_or(0) {
            let own = panel * self.panel_bytes..bytes.min((panel + 1) * self.panel_bytes);
            // A sequence may be both a source and a target, so all are read before any is written.
            for is_reading in [true, false] {
                for (target, held) in scratch.chunks_exact_mut(self.panel_bytes).enumerate() {
                    let source = self.sources.get(sources, target)?;
                    match (source != target && panel < panels(lengths[target]), is_reading) {
                        (true, true) => held[..own.len()].copy_from_slice(&sequences.row(source)[own.clone()]),
                        (true, false) => sequences.row(target)[own.clone()].copy_from_slice(&held[..own.len()]),
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}
