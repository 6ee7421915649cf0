//! Where a copy has taken a tensor's elements, so that it can be undone.

use serde::{Deserialize, Serialize};
use tilewright_codelets::gemm::Format;
use tilewright_codelets::gemm::pack::Pack;
use tilewright_runtime::DType;

use crate::BufferView;

/// A box of elements, with its place in two buffers. All distances are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    /// The bytes that follow one another in both.
    run: usize,
    source: usize,
    target: usize,
    /// From the outermost.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Axis {
    size: usize,
    source_step: usize,
    target_step: usize,
}

impl Move {
    /// Each axis is its size, and then its stride in the source and in the target. All count elements.
    fn new(dtype: DType, [source, target]: [usize; 2], axes: impl IntoIterator<Item = [usize; 3]>) -> Self {
        let element = dtype.bytes();
        let axis = |[size, source, target]: [usize; 3]| Axis {
            size,
            source_step: source * element,
            target_step: target * element,
        };
        let mut axes: Vec<Axis> = axes.into_iter().map(axis).filter(|axis| axis.size != 1).collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.source_step));
        let mut run = element;
        while let Some(inner) = axes.pop_if(|inner| (inner.source_step, inner.target_step) == (run, run)) {
            run *= inner.size;
        }
        Self { run, source: source * element, target: target * element, axes }
    }

    /// The copy from one view to another of the same shape and type.
    pub fn between(source: &BufferView, target: &BufferView) -> Self {
        let axes = (0..source.shape.len()).map(|axis| [source.shape[axis], source.strides[axis], target.strides[axis]]);
        Self::new(source.dtype, [source.offset, target.offset], axes)
    }

    /// What `pack` does to operands that start at these bytes, or nothing if it changes the elements.
    pub(crate) fn of_pack(pack: &Pack, starts: [usize; 2]) -> Vec<Self> {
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
        moves.retain(|own| own.bytes() > 0);
        moves
    }

    /// Whether `moves`, of which no two share an element, take every byte of a source of this size.
    pub(crate) fn cover(moves: &[Self], bytes: usize) -> bool {
        let repeats = moves.iter().flat_map(|own| &own.axes).any(|axis| axis.source_step == 0);
        !repeats && moves.iter().map(Self::bytes).sum::<usize>() == bytes
    }

    fn bytes(&self) -> usize {
        self.run * self.axes.iter().map(|axis| axis.size).product::<usize>()
    }

    /// Copies the elements from `target` back to `source`.
    pub(super) fn undo(&self, source: &mut [u8], target: &[u8]) {
        if self.bytes() > 0 {
            copy_back(self.run, &self.axes, &mut source[self.source..], &target[self.target..]);
        }
    }
}

fn copy_back(run: usize, axes: &[Axis], source: &mut [u8], target: &[u8]) {
    let Some((&Axis { size, source_step, target_step }, inner)) = axes.split_first() else {
        return source[..run].copy_from_slice(&target[..run]);
    };
    for index in 0..size {
        let source = &mut source[index * source_step..];
        let target = &target[index * target_step..];
        match (inner, run) {
            // A transposition moves single floats, and a copy of a known length needs no call.
            ([], 4) => source[..4].copy_from_slice(&target[..4]),
            _ => copy_back(run, inner, source, target),
        }
    }
}
