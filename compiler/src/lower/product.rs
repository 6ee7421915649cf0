//! The vertices that matmul and convolution have in common.

use std::ops::Range;

use tilewright_codelets::gemm::{Gemm, pack::Convert};
use tilewright_runtime::{BufferId, Operand, Region};

use super::{BufferView, Task, read, write};
use crate::plan::Arithmetic;

/// Converts some elements of `source` to words at the start of `scratch`.
pub fn stage_flat(
    task: &mut Task,
    tile: usize,
    source: &BufferView,
    elements: &Range<usize>,
    arithmetic: Arithmetic,
    scratch: BufferId,
) -> Region {
    let length = elements.len() / arithmetic.terms_per_word();
    let words = Region::contiguous(scratch, 0..length * size_of::<f32>());
    let operands = vec![read(source.rows(elements, 1)), write(words)];
    task.add(tile, Convert { from: source.dtype, round: arithmetic.round, format: arithmetic.kernel.format }, operands);
    words
}

impl Task {
    /// Adds a product of the words `a` and `b`. `rest` are the operands of its epilogue.
    pub fn multiply(&mut self, tile: usize, gemm: Gemm, scratch: BufferId, [a, b]: [Region; 2], rest: Vec<Operand>) {
        let sums = Region::contiguous(scratch, 0..gemm.scratch_bytes());
        self.add(tile, gemm, [&[write(sums), read(a), read(b)], &rest[..]].concat());
    }
}
