//! Packs narrow weights into panels without changing them, so that the panels can be their only copy.

use tilewright_codelets::boxes::{BoxCopy, CopyBoxes};
use tilewright_runtime::SetKind;

use super::{BufferView, Lowering, read, write};
use crate::plan::Columns;

/// Where the weights are, and how a panel takes them. A column's terms come in *segments*, each of which starts a step.
#[derive(Clone, Copy)]
pub struct Packing {
    pub columns: Columns,
    pub segments: usize,
    /// In a segment. Zeros fill its last step.
    pub terms: usize,
    /// The terms that a column has in one step.
    pub step_terms: usize,
    /// In the source, from one column, one segment and one term to the next.
    pub strides: [usize; 3],
    /// Whether each `u8` becomes the `i8` that is 128 less.
    pub makes_signed: bool,
}

impl Packing {
    /// For the first `terms` of each row of a matrix that has a row for each column of the product.
    pub fn of_rows(matrix: &BufferView, columns: Columns, terms: usize, step_terms: usize) -> Self {
        let strides = [matrix.strides[0], 0, matrix.strides[1]];
        Self { columns, segments: 1, terms, step_terms, strides, makes_signed: false }
    }

    /// The steps of a panel.
    pub fn steps(&self) -> usize {
        self.segments * self.terms.div_ceil(self.step_terms)
    }
}

impl Lowering<'_> {
    /// The panels, as a matrix with a row for each.
    pub fn pack_unchanged(&mut self, source: &BufferView, packing: Packing) -> BufferView {
        let Packing { columns, segments, terms, step_terms, strides, makes_signed } = packing;
        let [column_stride, segment_stride, term_stride] = strides;
        let step = columns.width * step_terms;
        let pitch = packing.steps() * step;
        let packed = self.temporary("packed weights", source.dtype, &[columns.panels(), pitch]);
        // So many units of a size, and then one that has the rest: for each, the first, their count and their size.
        let cut = |total: usize, size: usize| [[0, total / size, size], [total / size, 1, total % size]];
        let mut task = self.task("pack".into(), SetKind::Exchange);
        for (tile, share) in self.packing_shares(source, columns.panels(), packed.elements() / step_terms) {
            let mut boxes = Vec::new();
            for panels in columns.by_group(&share) {
                let own = columns.of(&panels);
                for [first_panel, panel_count, width] in cut(own.len(), columns.width) {
                    for [first_step, step_count, length] in cut(terms, step_terms) {
                        let from = (own.start + first_panel * columns.width) * column_stride
                            + first_step * step_terms * term_stride;
                        let to = (panels.start - share.start + first_panel) * pitch + first_step * step;
                        let axes = [
                            [panel_count, columns.width * column_stride, pitch],
                            [segments, segment_stride, pitch / segments],
                            [step_count, step_terms * term_stride, step],
                            [width, column_stride, step_terms],
                            [length, term_stride, 1],
                        ];
                        let copy = BoxCopy::new(source.dtype.bytes(), [from, to], axes);
                        boxes.push(if makes_signed { copy.signed() } else { copy });
                    }
                }
            }
            boxes.retain(|copy| copy.bytes() > 0);
            task.add(tile, CopyBoxes(boxes), vec![read(source.whole()), write(packed.rows(&share, pitch))]);
        }
        self.push(task);
        let is_whole_rows = segments == 1 && source.strides == [column_stride, term_stride] && source.shape[1] == terms;
        if is_whole_rows && columns.groups == 1 && !makes_signed {
            self.note_panels(source, &packed, columns.width, step_terms * source.dtype.bytes());
        }
        packed
    }
}
