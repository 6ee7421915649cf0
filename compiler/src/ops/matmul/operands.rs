//! The two sides of a product, as words that the kernels read: in place, staged or packed.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tilewright_codelets::{gemm::pack::Piece, rows::Run};
use tilewright_runtime::{BufferId, DType, Region, SetKind};

use crate::lower::{BufferView, Lowering, Task, read, row_major, write};
use crate::plan::{Arithmetic, Columns, PanelLayout, Part, WORD, Workload};

/// The rows of a transposed left side that are staged side by side: whole micro-tiles, and whole vectors.
pub const STAGED_WIDTH: usize = 48;
/// Up to so many rows, packing the right side costs more than it saves.
const FEW_ROWS: usize = 12;

/// The offset of each matrix, and the strides of its rows and columns.
pub fn matrices(view: &BufferView) -> (Vec<usize>, [usize; 2]) {
    let batch = view.permuted(&row_major(view.shape.len() - 2));
    let offsets = (0..batch.elements()).map(|matrix| batch.offset_of(matrix)).collect();
    (offsets, [view.strides[view.shape.len() - 2], view.strides[view.shape.len() - 1]])
}

/// Some rows of the left side, as words.
pub struct LeftWords {
    pub words: Region,
    /// From one step of a sum to the next.
    pub term_step: isize,
    pub matrices: Vec<MatrixRows>,
}

/// The rows that belong to one matrix of the batch.
pub struct MatrixRows {
    pub matrix: usize,
    pub runs: Vec<Run>,
}

/// Some panels of the right side, as words.
pub struct RightWords {
    pub words: Region,
    /// From one step of a sum to the next.
    pub term_step: usize,
    /// The [offset](Right::offset) of the first word.
    pub origin: usize,
}

/// The left side. It is read in place if its rows are words, and otherwise *staged*: converted a block at a time.
pub struct Left {
    pub view: BufferView,
    arithmetic: Arithmetic,
    offsets: Vec<usize>,
    strides: [usize; 2],
    rows: usize,
    depth: usize,
    is_transposed: bool,
    pub is_in_place: bool,
}

impl Left {
    pub fn new(lowering: &mut Lowering<'_>, mut view: BufferView, shares_right: bool, arithmetic: Arithmetic) -> Self {
        let rank = view.shape.len();
        let terms = arithmetic.terms_per_word();
        let depth = view.shape[rank - 1];
        let is_transposed = depth > 1 && view.strides[rank - 1] > 1 && view.strides[rank - 2] == 1;
        let is_aligned = view.strides[..rank - 1].iter().chain([&view.offset]).all(|step| step.is_multiple_of(terms));
        let has_whole_words = terms == 1 || arithmetic.reads_in_place(view.dtype) && is_aligned;
        if depth > 1 && !is_transposed && (view.strides[rank - 1] != 1 || !has_whole_words) {
            view = lowering.copy(&view, &row_major(rank), arithmetic.round);
        }
        if shares_right && depth > 0 {
            let rows = [view.elements() / depth, depth];
            // Many small matrices, such as the steps of a batch-first sequence, would each be a job of its own.
            if view.reshaped(&rows).is_none() && !is_transposed && view.shape[rank - 2] < STAGED_WIDTH {
                view = lowering.copy(&view, &row_major(rank), view.dtype);
            }
            view = view.reshaped(&rows).unwrap_or(view);
        }
        let (offsets, strides) = matrices(&view);
        let rows = view.shape[view.shape.len() - 2];
        let is_in_place = !is_transposed && arithmetic.reads_in_place(view.dtype);
        Self { view, arithmetic, offsets, strides, rows, depth, is_transposed, is_in_place }
    }

    /// Makes some rows readable, and adds to `task` the vertex that stages them if one is needed.
    pub fn fetch(&self, task: &mut Task, tile: usize, rows: &Range<usize>, scratch: BufferId) -> LeftWords {
        let [row_step, term_step] = self.strides;
        let terms = self.arithmetic.terms_per_word();
        let hull = self.view.hull(&(rows.start * self.depth..rows.end * self.depth));
        // The hull of a row-major tensor is exact, and any other starts at a row too.
        let source = self.view.rows(&hull, 1);
        let words = self.depth / terms;
        let mut matrices = Vec::new();
        let mut pieces = Vec::new();
        let mut target = 0;
        for matrix in rows.start / self.rows..rows.end.div_ceil(self.rows) {
            let own = rows.start.max(matrix * self.rows)..rows.end.min((matrix + 1) * self.rows);
            let start =
                if words == 0 { 0 } else { self.offsets[matrix] + own.start % self.rows * row_step - hull.start };
            let run = |source: usize, step: usize, own: Range<usize>| Run {
                source: source as isize,
                source_step: step as isize,
                row: own.start - rows.start,
                row_step: 1,
                count: own.len(),
            };
            let mut runs = Vec::new();
            if self.is_in_place {
                runs.push(run(start / terms, row_step / terms, own));
            } else if self.is_transposed {
                pieces.push(Piece { source: start, target, rows: words, columns: own.len() });
                for first in own.clone().step_by(STAGED_WIDTH) {
                    runs.push(run(target, 1, first..own.end.min(first + STAGED_WIDTH)));
                    target += words * STAGED_WIDTH;
                }
            } else {
                pieces.push(Piece { source: start, target, rows: own.len(), columns: words });
                runs.push(run(target, words, own.clone()));
                target += own.len() * words;
            }
            matrices.push(MatrixRows { matrix, runs });
        }
        if self.is_in_place {
            return LeftWords { words: source, term_step: 1, matrices };
        }
        let (steps, panel) = match self.is_transposed {
            true => ([term_step, 1], PanelLayout { width: STAGED_WIDTH, pitch: words * STAGED_WIDTH }),
            false => ([row_step, 1], PanelLayout { width: words, pitch: 0 }),
        };
        let staged = Region::contiguous(scratch, 0..target * size_of::<f32>());
        task.add(tile, self.arithmetic.pack(self.view.dtype, steps, panel, pieces), vec![read(source), write(staged)]);
        LeftWords { words: staged, term_step: if self.is_transposed { STAGED_WIDTH as isize } else { 1 }, matrices }
    }
}

/// Words from which the panels of each matrix are read.
pub struct Right {
    words: BufferView,
    /// For each matrix; or one for all.
    offsets: Vec<usize>,
    /// The panels that the product takes, and those that the words are in.
    taken: Columns,
    pub packed: Columns,
    pub panel_pitch: usize,
    term_step: usize,
    /// From a panel's first word to past its last.
    reach: usize,
}

impl Right {
    pub fn new(
        lowering: &mut Lowering<'_>,
        view: BufferView,
        left: &Left,
        workload: &Workload,
        parts: &[Part],
    ) -> Self {
        let machine = lowering.machine;
        let arithmetic = left.arithmetic;
        let &Workload { columns: taken, depth, .. } = workload;
        let mut columns = taken.packed();
        // Gates of whole panels are packed like any other matrix, so that the two can be one copy.
        if columns.per_group.is_multiple_of(columns.width) {
            columns = Columns { groups: 1, per_group: columns.groups * columns.per_group, ..columns };
        }
        let (offsets, strides) = matrices(&view);
        let has_whole_panels = strides[1] == 1 && columns.per_group.is_multiple_of(columns.width) && depth > 0;
        let is_readable = has_whole_panels && arithmetic.reads_strided(view.dtype);
        if is_readable && (strides[0] == columns.width || left.rows <= FEW_ROWS && !lowering.is_invariant(&view)) {
            let reach = (depth - 1) * strides[0] + columns.width;
            return Self {
                words: view,
                offsets,
                taken,
                packed: columns,
                panel_pitch: columns.width,
                term_step: strides[0],
                reach,
            };
        }

        let mut distinct = Vec::new();
        let mut slots = FxHashMap::default();
        let panel_pitch = depth * columns.width;
        let panels = columns.panels();
        let mut packed_offset = |&offset: &usize| {
            let slot = slots.entry(offset).or_insert_with(|| {
                distinct.push(offset);
                distinct.len() - 1
            });
            *slot * panels * panel_pitch
        };
        let offsets: Vec<usize> = offsets.iter().map(&mut packed_offset).collect();
        let words = lowering.temporary("packed panels", DType::F32, &[distinct.len(), panels, panel_pitch]);
        // A tile that is the only reader of some panels packs them itself, and needs no barrier.
        let shares = match distinct.len() == 1 && parts.iter().all(|part| part.rows == parts[0].rows) {
            _ if lowering.is_invariant(&view) => {
                lowering.packing_shares(&view, distinct.len() * panels, words.elements())
            }
            true => parts.iter().map(|part| (part.tile, columns.covering(&taken.of(&part.panels)))).collect(),
            false => machine.partition(&words.shape[..2], words.elements() / 2),
        };
        let mut task = lowering.task("pack".into(), SetKind::Exchange);
        for (tile, share) in shares.into_iter().filter(|_| depth > 0) {
            let all = Columns { groups: distinct.len() * columns.groups, ..columns };
            let width = columns.groups * columns.per_group;
            let piece = |own: Range<usize>| Piece {
                source: distinct[own.start / panels] + all.of(&own).start % width * strides[1],
                target: (own.start - share.start) * panel_pitch,
                rows: depth,
                columns: all.of(&own).len(),
            };
            let mut pieces: Vec<Piece> = all.by_group(&share).map(piece).collect();
            let end =
                |piece: &Piece| piece.source + (left.depth - 1) * strides[0] + (piece.columns - 1) * strides[1] + 1;
            let hull =
                pieces.iter().map(|piece| piece.source).min().unwrap_or(0)..pieces.iter().map(end).max().unwrap_or(0);
            pieces.iter_mut().for_each(|piece| piece.source -= hull.start);
            let kernel =
                arithmetic.pack(view.dtype, strides, PanelLayout { width: columns.width, pitch: panel_pitch }, pieces);
            task.add(tile, kernel, vec![read(view.rows(&hull, 1)), write(words.rows(&share, panel_pitch))]);
        }
        lowering.push(task);
        if view.shape.len() == 2 && columns.groups == 1 && arithmetic.reads_in_place(view.dtype) {
            lowering.note_panels(&view.permuted(&[1, 0]), &words, columns.width, WORD);
        }
        Self { words, offsets, taken, packed: columns, panel_pitch, term_step: columns.width, reach: panel_pitch }
    }

    /// Where one of the product's panels starts.
    pub fn offset(&self, matrix: usize, panel: usize) -> usize {
        self.packed_offset(matrix, self.packed_panels(&(panel..panel + 1)).start)
    }

    fn packed_panels(&self, panels: &Range<usize>) -> Range<usize> {
        self.packed.covering(&self.taken.of(panels))
    }

    fn packed_offset(&self, matrix: usize, panel: usize) -> usize {
        self.offsets[matrix % self.offsets.len()] + panel * self.panel_pitch
    }

    /// The words of some panels of some matrices.
    pub fn region(&self, matrices: impl Iterator<Item = usize> + Clone, panels: &Range<usize>) -> RightWords {
        let panels = self.packed_panels(panels);
        let origin = matrices.clone().map(|matrix| self.packed_offset(matrix, panels.start)).min().unwrap_or(0);
        let last = matrices.map(|matrix| self.packed_offset(matrix, panels.end - 1)).max().unwrap_or(0);
        RightWords { words: self.words.rows(&(origin..last + self.reach), 1), term_step: self.term_step, origin }
    }
}
