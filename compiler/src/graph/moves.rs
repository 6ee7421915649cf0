//! Where a copy has taken a tensor's elements, so that it can be undone.

use std::any::Any;

use serde::{Deserialize, Serialize};
use tilewright_codelets::boxes::{BoxCopy, CopyBoxes};
use tilewright_codelets::gemm::Format;
use tilewright_codelets::gemm::pack::Pack;
use tilewright_runtime::{DType, Kernel};

use crate::BufferView;

/// A box of elements, with its place in two buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move(pub(crate) BoxCopy);

impl Move {
    fn new(dtype: DType, starts: [usize; 2], axes: impl IntoIterator<Item = [usize; 3]>) -> Self {
        Self(BoxCopy::new(dtype.bytes(), starts, axes))
    }

    /// The copy from one view to another of the same shape and type.
    pub fn between(source: &BufferView, target: &BufferView) -> Self {
        let axes = (0..source.shape.len()).map(|axis| [source.shape[axis], source.strides[axis], target.strides[axis]]);
        Self::new(source.dtype, [source.offset, target.offset], axes)
    }

    /// What `kernel` does to operands that start at these bytes, or nothing unless it only moves their elements.
    pub(crate) fn of_kernel(kernel: &dyn Kernel, starts: [usize; 2]) -> Vec<Self> {
        let kernel = kernel as &dyn Any;
        match (kernel.downcast_ref(), kernel.downcast_ref()) {
            (Some(pack), _) => Self::of_pack(pack, starts),
            (_, Some(CopyBoxes(boxes))) => boxes.iter().map(|copy| Self(copy.shifted(starts))).collect(),
            _ => Vec::new(),
        }
    }

    fn of_pack(pack: &Pack, starts: [usize; 2]) -> Vec<Self> {
        if (pack.dtype, pack.round, pack.format) != (DType::F32, DType::F32, Format::F32) {
            return Vec::new();
        }
        let [source, target] = starts.map(|start| start / size_of::<f32>());
        let &Pack { row_step, column_step, width, panel_pitch, .. } = pack;
        let mut moves = Vec::new();
        for piece in &pack.pieces {
            let whole = piece.columns / width;
            // The whole panels, and then the last one if that is narrower.
            for (first, panels, columns) in [(0, whole, width), (whole, 1, piece.columns % width)] {
                let starts =
                    [source + piece.source + first * width * column_step, target + piece.target + first * panel_pitch];
                let axes = [
                    [panels, width * column_step, panel_pitch],
                    [piece.rows, row_step, width],
                    [columns, column_step, 1],
                ];
                moves.push(Self::new(DType::F32, starts, axes));
            }
        }
        moves.retain(|own| own.0.bytes() > 0);
        moves
    }

    /// Whether `moves`, of which no two share an element, take every byte of a source of this size.
    pub(crate) fn cover(moves: &[Self], bytes: usize) -> bool {
        !moves.iter().any(|own| own.0.repeats()) && moves.iter().map(|own| own.0.bytes()).sum::<usize>() == bytes
    }

    /// Copies the elements from `target` back to `source`.
    pub(super) fn undo(&self, source: &mut [u8], target: &[u8]) {
        self.0.undo(source, target);
    }
}
