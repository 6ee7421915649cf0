//! A weights' gradient whose chunks of pixels are summed apart, and then added.

use std::ops::Range;

use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{BufferId, DType, Region};

use crate::lower::{BufferView, Lowering, Task};

pub(super) struct PartialGradients {
    output: BufferView,
    /// A single chunk goes straight to the output.
    partial: Option<BufferView>,
    chunks: usize,
    /// The size of one chunk's sums.
    rows: usize,
    width: usize,
}

impl PartialGradients {
    pub fn new(lowering: &mut Lowering<'_>, output: BufferView, chunks: usize, rows: usize, width: usize) -> Self {
        let partial = (chunks > 1).then(|| lowering.temporary("partial gradients", DType::F32, &[chunks, rows, width]));
        Self { output, partial, chunks, rows, width }
    }

    /// Where some columns of a chunk's sums go.
    pub fn region(&self, chunk: usize, columns: &Range<usize>) -> Region {
        let Self { rows, width, .. } = *self;
        self.partial.as_ref().unwrap_or(&self.output).block(&(chunk * rows..(chunk + 1) * rows), columns, width)
    }

    /// Pushes the task that sums the chunks, and one that adds them.
    pub fn close(self, lowering: &mut Lowering<'_>, mut task: Task, scratch: Vec<BufferId>) {
        let Self { chunks, rows, width, .. } = self;
        lowering.attribute(&mut task, scratch, self.partial.as_ref().map(|partial| partial.buffer));
        lowering.push(task);
        if let Some(partial) = &self.partial {
            lowering.reduce(Reduction::Sum, partial, [1, chunks, rows * width], &self.output);
        }
    }
}
