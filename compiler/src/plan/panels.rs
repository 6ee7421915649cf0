//! Cuts the columns of a product into panels that its micro-kernel can take.

use std::ops::Range;

use tilewright_codelets::gemm::{MicroKernel, Panel, VectorAxis};

use crate::machine::in_groups;

/// The columns of a result, cut into panels that do not straddle groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Columns {
    pub groups: usize,
    pub per_group: usize,
    pub axis: VectorAxis,
    /// The columns of a panel.
    pub width: usize,
    /// The words of one step of a panel, in whole vectors.
    pub words: usize,
    /// How many [packed](Self::packed) panels a panel is made of. With few rows, a kernel reads several side by side.
    pub joined: usize,
}

impl Columns {
    /// Panels as wide as the registers allow, and as even as can be.
    pub fn new(kernel: &MicroKernel, axis: VectorAxis, groups: usize, per_group: usize) -> Self {
        let in_vector = if axis == VectorAxis::Terms { 1 } else { kernel.lanes };
        let vectors = per_group.div_ceil(in_vector).max(1);
        let vectors = vectors.div_ceil(vectors.div_ceil(kernel.tile.vectors));
        Self { groups, per_group, axis, width: vectors * in_vector, words: vectors * kernel.lanes, joined: 1 }
    }

    /// As [`new`](Self::new), but with panels of three vectors where panels of two would leave one over. A micro-tile of
    /// one vector is half as fast. Such a panel is not made of two packed ones, so a matmul cannot share it.
    pub fn without_lone_vector(kernel: &MicroKernel, axis: VectorAxis, groups: usize, per_group: usize) -> Self {
        let even = Self::new(kernel, axis, groups, per_group);
        let vectors = per_group.div_ceil(if axis == VectorAxis::Terms { 1 } else { kernel.lanes });
        match kernel.tile.vectors == 2 && vectors % 2 == 1 && vectors % 3 != 1 {
            true => Self { width: even.width / 2 * 3, words: even.words / 2 * 3, ..even },
            false => even,
        }
    }

    /// The panels of a matrix product of which each tile takes so many rows.
    pub fn for_rows(kernel: &MicroKernel, rows: usize, columns: usize) -> Self {
        let tile = if rows <= kernel.flat_tile.rows { kernel.flat_tile } else { kernel.tile };
        Self::new(kernel, VectorAxis::Columns, 1, columns).join(tile.vectors / kernel.tile.vectors)
    }

    /// The panels of the kernel's routine for one row, if it has one.
    pub fn for_one_row(kernel: &MicroKernel, columns: usize) -> Option<Self> {
        let packed = Self::new(kernel, VectorAxis::Columns, 1, columns);
        Some(packed.join(kernel.row_vectors?.div_ceil(packed.words / kernel.lanes)))
    }

    fn join(self, most: usize) -> Self {
        let joined = most.min(self.panels_per_group()).max(1);
        Self { width: self.width * joined, words: self.words * joined, joined, ..self }
    }

    /// The panels in which the matrix is packed. They do not depend on the number of rows.
    pub fn packed(self) -> Self {
        Self { width: self.width / self.joined, words: self.words / self.joined, joined: 1, ..self }
    }

    /// The panels that cover some columns, of which the first must start one.
    pub fn covering(self, columns: &Range<usize>) -> Range<usize> {
        let per_group = self.per_group.max(1);
        let panel =
            |column: usize| column / per_group * self.panels_per_group() + (column % per_group).div_ceil(self.width);
        panel(columns.start)..panel(columns.end)
    }

    /// The cycles that `kernel` takes over one panel, for `rows` sums of `steps` each.
    pub fn panel_cycles(self, kernel: &MicroKernel, rows: f64, steps: f64) -> f64 {
        kernel.panel_cycles(self.axis, self.words / kernel.lanes, rows, steps)
    }

    /// Whether the sums of neighbouring panels make one row without gaps.
    pub fn are_adjacent(self) -> bool {
        self.width == self.words && (self.groups == 1 || self.per_group.is_multiple_of(self.width))
    }

    pub fn panels_per_group(self) -> usize {
        self.per_group.div_ceil(self.width)
    }

    pub fn panels(self) -> usize {
        self.groups * self.panels_per_group()
    }

    pub fn group(self, panel: usize) -> usize {
        panel / self.panels_per_group()
    }

    /// The columns that some panels cover.
    pub fn of(self, panels: &Range<usize>) -> Range<usize> {
        let start = |panel: usize| self.group(panel) * self.per_group + panel % self.panels_per_group() * self.width;
        start(panels.start)..start(panels.end)
    }

    /// The parts of `panels` that lie in one group each.
    pub fn by_group(self, panels: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        in_groups(panels.clone(), self.panels_per_group()).map(|(_, own)| own)
    }

    /// The panels for a vertex whose outputs start at the first of them. `offsets` gives each one's offsets in A and B.
    pub fn list(self, panels: &Range<usize>, offsets: impl Fn(usize) -> [usize; 2]) -> Vec<Panel> {
        let first = self.of(panels).start;
        let panel = |index: usize| {
            let columns = self.of(&(index..index + 1));
            let [a, b] = offsets(index);
            Panel { a, b, column: columns.start - first, width: columns.len() }
        };
        panels.clone().map(panel).collect()
    }
}
