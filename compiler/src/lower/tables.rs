//! A table that is also a product's weights, as a language model's embedding and its head are, is kept once: gathers
//! read its rows from the packed panels.

use std::any::Any;
use std::sync::Arc;

use tilewright_codelets::index::{Gather, Panels};

use super::{BufferView, Lowering, Work, read};

/// A matrix whose rows have become the columns of panels, with their bits unchanged.
pub(super) struct PackedTable {
    source: BufferView,
    packed: BufferView,
    panels: Panels,
}

impl Lowering<'_> {
    /// Notes that `packed` has a panel for each `width` rows of `source`. A step of a panel has `word_bytes` of each.
    pub fn note_panels(&mut self, source: &BufferView, packed: &BufferView, width: usize, word_bytes: usize) {
        if source.shape.len() == 2 && source.is_row_major() && packed.elements() > 0 && self.is_invariant(packed) {
            let panel_bytes = packed.elements() * packed.dtype.bytes() / source.shape[0].div_ceil(width);
            let panels = Panels { width, word_bytes, panel_bytes };
            self.packed_tables.push(PackedTable { source: source.clone(), packed: packed.clone(), panels });
        }
    }

    /// Makes the block's gathers read the panels. They are packed ahead of the runs, so the order does not matter.
    pub(super) fn gather_from_panels(&mut self) {
        let tables = std::mem::take(&mut self.packed_tables);
        for work in &mut self.tasks.each_run {
            let Work::Task(task) = work else { continue };
            for (_, vertex) in &mut task.vertices {
                let Some(Gather { indices, row_bytes, .. }) = (&*vertex.kernel as &dyn Any).downcast_ref() else {
                    break;
                };
                let is_read = |PackedTable { source, .. }: &&PackedTable| {
                    source.whole() == vertex.operands[0].region && source.shape[1] * source.dtype.bytes() == *row_bytes
                };
                if let Some(PackedTable { packed, panels, .. }) = tables.iter().find(is_read) {
                    vertex.kernel =
                        Arc::new(Gather { indices: indices.clone(), row_bytes: *row_bytes, panels: Some(*panels) });
                    vertex.operands[0] = read(packed.whole());
                }
            }
        }
    }
}
