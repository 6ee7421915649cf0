//! Adds calls of a tile codelet to a task.

use std::ops::Range;

use tilewright_codelets::tile::{Block, TileCodelet, TileVertex};
use tilewright_runtime::{BufferId, Operand, Region, Target};

use super::{BufferView, Lowering, Task, write};

/// The memory of one view of a call.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    buffer: BufferId,
    /// Its first byte.
    offset: usize,
    block: Block,
}

impl Matrix {
    /// The same, where a vertex that repeats its call finds the next view so many elements of `view` further on.
    pub fn stepping(self, view: &BufferView, step: usize) -> Self {
        Self { block: Block { step: step * view.dtype.bytes(), ..self.block }, ..self }
    }

    fn operand(&self, writes: bool, repeats: usize) -> Operand {
        let Block { rows, row_bytes, pitch, step } = self.block;
        let row_bytes = row_bytes + (repeats - 1) * step;
        let region = Region { buffer: self.buffer, offset: self.offset, rows, row_bytes, pitch };
        let region = match (self.block.is_empty(), writes) {
            (true, _) => Region::contiguous(self.buffer, 0..0),
            (false, true) => region,
            (false, false) => Region::contiguous(self.buffer, region.hull()),
        };
        Operand { region, writes }
    }
}

impl BufferView {
    fn strided_matrix(&self, first: usize, [rows, columns]: [usize; 2], stride: usize) -> Matrix {
        let bytes = self.dtype.bytes();
        let pitch = if rows > 1 { stride } else { columns } * bytes;
        Matrix {
            buffer: self.buffer,
            offset: (self.offset + first) * bytes,
            block: Block { rows, row_bytes: columns * bytes, pitch, step: 0 },
        }
    }

    /// Part of a dense matrix with `width` columns.
    pub(crate) fn matrix_block(&self, rows: &Range<usize>, columns: &Range<usize>, width: usize) -> Matrix {
        self.strided_matrix(rows.start * width + columns.start, [rows.len(), columns.len()], width)
    }

    /// Some rows of a dense matrix with `width` columns.
    pub(crate) fn matrix_rows(&self, rows: &Range<usize>, width: usize) -> Matrix {
        self.matrix_block(rows, &(0..width), width)
    }

    /// Some elements of a dense tensor, as one row.
    pub(crate) fn one_row(&self, elements: &Range<usize>) -> Matrix {
        self.strided_matrix(elements.start, [1, elements.len()], 0)
    }

    /// Some heads and positions of a sample of `[batch, heads, positions, width]`, with a row for each position. Each
    /// head's columns must follow those of the one before.
    pub(crate) fn heads_side_by_side(&self, sample: usize, heads: &Range<usize>, positions: &Range<usize>) -> Matrix {
        let first = sample * self.strides[0] + heads.start * self.strides[1] + positions.start * self.strides[2];
        self.strided_matrix(first, [positions.len(), heads.len() * self.shape[3]], self.strides[2])
    }

    /// A matrix without rows, for a view that a call does not need.
    pub(crate) fn no_rows(&self) -> Matrix {
        self.strided_matrix(0, [0, 0], 0)
    }

    /// All of it, with the last axis as the columns, if those follow one another and the rows are evenly spaced.
    pub(crate) fn matrix(&self) -> Option<Matrix> {
        let Some((&columns, leading)) = self.shape.split_last() else { return Some(self.one_row(&(0..1))) };
        let size = [leading.iter().product(), columns];
        if self.elements() == 0 {
            return Some(self.strided_matrix(0, size, columns));
        }
        let stride = self.merged_stride(&super::row_major(leading.len()))?;
        (columns == 1 || self.strides[leading.len()] == 1).then(|| self.strided_matrix(0, size, stride))
    }
}

/// The vertices of one tile codelet.
pub(crate) struct TileCalls {
    pub task: Task,
    scratch: BufferId,
    target: Target,
}

impl Lowering<'_> {
    /// An empty compute set of the operation that is being lowered.
    pub fn tile_calls(&mut self, name: String) -> TileCalls {
        let task = self.task(name, tilewright_runtime::SetKind::Compute);
        TileCalls { task, scratch: self.scratch(), target: self.machine.target }
    }
}

impl TileCalls {
    /// Adds a call, with a matrix for each of the codelet's views.
    pub fn add(&mut self, tile: usize, codelet: &TileCodelet, views: &[Matrix]) {
        self.add_with(tile, codelet, views, |_| {});
    }

    /// As [`Self::add`], where `adjust` sets the vertex's other fields.
    pub fn add_with(
        &mut self,
        tile: usize,
        codelet: &TileCodelet,
        views: &[Matrix],
        adjust: impl FnOnce(&mut TileVertex),
    ) {
        let mut vertex = TileVertex::new(codelet, self.target, &Vec::from_iter(views.iter().map(|view| view.block)));
        adjust(&mut vertex);
        let scratch = write(Region::contiguous(self.scratch, 0..vertex.scratch_bytes()));
        let views =
            views.iter().zip(codelet.views()).map(|(view, parameter)| view.operand(parameter.writes, vertex.repeats));
        let operands = [scratch].into_iter().chain(views).collect();
        self.task.add(tile, vertex, operands);
    }
}
