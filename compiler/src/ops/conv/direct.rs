//! The forward pass and the input's gradient: each pixel is a row, and each tap adds a segment to its sum.

use std::ops::Range;

use tilewright_codelets::gemm::pack::Piece;
use tilewright_codelets::gemm::{self, Epilogue, Job, MicroKernel, Segment, VectorAxis};
use tilewright_codelets::long_sum::{self, Spans};
use tilewright_codelets::rows::Run;
use tilewright_runtime::{DType, SetKind, Target};

use super::geometry::Class;
use super::{ConvShape, Geometry, Method, Pass, Plan, Request, channels_last};
use crate::Machine;
use crate::graph::Node;
use crate::lower::{BufferView, Lowering, ProductResults, Task, read, stage_flat, write};
use crate::machine::blocks;
use crate::plan::{
    Arithmetic, Columns, Footprint, Limits, Model, PanelLayout, Part, Tiling, WORD, Workload, open_panels,
};

/// Sums of up to so many steps are bound by memory.
const SHALLOW_DEPTH: usize = 160;

/// One of the direct methods, as a product.
pub(crate) struct Scheme<'a> {
    shape: &'a ConvShape,
    pass: Pass,
    geometry: &'a Geometry,
    arithmetic: Arithmetic,
    workload: Workload,
    /// The words of a source pixel that one sum takes.
    tap_words: usize,
    /// All words of a source pixel.
    pixel_words: usize,
    /// The words of A in one step of a sum.
    step_words: usize,
}

impl<'a> Scheme<'a> {
    /// `None` if the method's vectors do not fit the channels.
    pub fn new(request: &'a Request, method: Method, geometry: &'a Geometry, target: Target) -> Option<Self> {
        let shape = &*request.shape;
        let kernel = Arithmetic::new(target, request.round, shape.summed_channels(request.pass)).kernel;
        let produced = shape.produced_channels(request.pass);
        let columns = match method {
            Method::Depthwise => Columns::new(kernel, VectorAxis::Channels, 1, shape.groups),
            Method::FewChannels => Columns::without_lone_vector(kernel, VectorAxis::Terms, shape.groups, produced),
            _ => Columns::without_lone_vector(kernel, VectorAxis::Columns, shape.groups, produced),
        };
        Self::with_panels(request, geometry, kernel, columns)
    }

    /// As [`new`](Self::new), for these panels and a micro-kernel whose words the summed channels fill.
    pub fn with_panels(
        request: &'a Request,
        geometry: &'a Geometry,
        kernel: &'static MicroKernel,
        columns: Columns,
    ) -> Option<Self> {
        let shape = &*request.shape;
        let pass = request.pass;
        let arithmetic = Arithmetic { round: request.round, kernel };
        let step_words = if columns.axis == VectorAxis::Terms { kernel.lanes } else { 1 };
        let tap_words = shape.summed_channels(pass) / arithmetic.terms_per_word();
        let result = shape.result(pass);
        let pixel_words = shape.groups * tap_words;
        let workload = Workload {
            kernel,
            rows: [&result[..1], &result[2..]].concat(),
            columns,
            depth: shape.pixels(Pass::Weights) * tap_words / step_words,
            steps: geometry.mean_taps() * (tap_words / step_words) as f64,
            row_words: (pixel_words * shape.pixels(pass.operands()[0])).div_ceil(shape.pixels(pass)),
            is_staged: !arithmetic.reads_in_place(request.dtypes[0]),
        };
        let scheme = Self { shape, pass, geometry, arithmetic, workload, tap_words, pixel_words, step_words };
        tap_words.is_multiple_of(step_words).then_some(scheme)
    }

    /// Each run of rows that is staged at once, with its tile and panels.
    fn row_blocks(
        &self,
        machine: &Machine,
        tiling: &Tiling,
        bands: Option<&[Range<usize>]>,
    ) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let whole_rows = |(tile, rows): (usize, &Range<usize>)| Part {
            tile,
            rows: rows.clone(),
            panels: 0..self.workload.columns.panels(),
        };
        let parts = match bands {
            Some(bands) => bands.iter().enumerate().map(whole_rows).collect(),
            None => tiling.parts(&self.workload, machine),
        };
        parts.into_iter().flat_map(|part| {
            blocks(part.rows, tiling.vertex_rows).map(move |rows| (part.tile, rows, part.panels.clone()))
        })
    }

    /// A segment for each tap, or for each row of taps that follow one another, which matters with few channels.
    fn segments(&self, class: &Class) -> Vec<Segment> {
        let length = self.tap_words / self.step_words;
        let b_step = self.workload.columns.words;
        let mut segments: Vec<Segment> = Vec::new();
        for tap in class.taps() {
            let a = tap.offset * self.pixel_words as isize;
            let b = tap.index * length * b_step;
            match segments.last_mut().filter(|last| last.b + last.length * b_step == b) {
                Some(last) if last.length == 1 => (last.a_step, last.length) = (a - last.a, 2),
                Some(last) if last.a + last.length as isize * last.a_step == a => last.length += length,
                _ => segments.push(Segment { a, a_step: self.step_words as isize, b, b_step, length }),
            }
        }
        segments
    }

    /// Packs weights that are dense as `[taps, input channels, output channels]` into panels of steps.
    pub fn pack_weights(&self, weights: &BufferView, lowering: &mut Lowering<'_>) -> BufferView {
        let shape = self.shape;
        let &Workload { columns, depth, .. } = &self.workload;
        let row = shape.groups * shape.output_channels;
        let pitch = depth * columns.words;
        let packed = lowering.temporary("packed weights", DType::F32, &[columns.panels(), pitch]);
        let is_transposed = self.pass == Pass::Input && columns.axis != VectorAxis::Channels;
        let (matrices, steps) = if is_transposed { (shape.pixels(Pass::Weights), [1, row]) } else { (1, [row, 1]) };
        let mut task = lowering.task("pack".into(), SetKind::Exchange);
        for (tile, share) in lowering.packing_shares(weights, columns.panels(), packed.elements()) {
            let runs: Vec<Range<usize>> = match columns.axis {
                VectorAxis::Terms => share.clone().map(|panel| panel..panel + 1).collect(),
                _ => columns.by_group(&share).collect(),
            };
            let mut pieces = Vec::new();
            for panels in runs {
                let group = columns.group(panels.start);
                let own = columns.of(&panels);
                let first = group * shape.output_channels + (own.start - group * columns.per_group) * steps[1];
                pieces.extend((0..matrices).map(|tap| Piece {
                    source: first + tap * shape.input_channels * row,
                    target: (panels.start - share.start) * pitch + tap * pitch / matrices,
                    rows: depth * self.step_words / matrices,
                    columns: own.len(),
                }));
            }
            let mut kernel =
                self.arithmetic.pack(weights.dtype, steps, PanelLayout { width: columns.words, pitch }, pieces);
            if columns.axis == VectorAxis::Terms {
                // Each step holds a vector of terms for each column, which is a panel of the transposed matrix.
                (kernel.row_step, kernel.column_step) = (kernel.column_step, kernel.row_step);
                kernel.width = self.step_words;
                kernel.panel_pitch = columns.words;
                kernel.pieces.iter_mut().for_each(|piece| (piece.rows, piece.columns) = (piece.columns, piece.rows));
            }
            task.add(tile, kernel, vec![read(weights.whole()), write(packed.rows(&share, pitch))]);
        }
        lowering.push(task);
        packed
    }
}

impl Model for Scheme<'_> {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling {
        self.workload.plan(machine, limits)
    }

    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64 {
        self.workload.cycles(machine, tiling.row_parts, tiling.column_parts)
    }

    fn footprint(&self, machine: &Machine, tiling: &Tiling) -> Footprint {
        let Workload { columns, is_staged, depth, .. } = self.workload;
        let pixels = |(_, rows, _)| self.geometry.classes(&rows).1.len();
        let staged = if is_staged { self.row_blocks(machine, tiling, None).map(pixels).max().unwrap_or(0) } else { 0 };
        let sums = gemm::scratch_bytes(tiling.block_rows, columns.words, long_sum::is_long(depth));
        Footprint {
            tile_bytes: sums + staged * self.pixel_words * WORD,
            shared_bytes: columns.panels() * self.workload.panel_bytes(),
        }
    }
}

/// The task of the product, on the plan's tiles or else in `bands`.
pub(super) fn lower<'a>(
    plan: &Plan,
    node: &'a Node,
    [mut source, weights]: [BufferView; 2],
    bands: Option<&[Range<usize>]>,
    lowering: &mut Lowering<'_>,
) -> (Task, ProductResults<'a>) {
    let machine = lowering.machine;
    let tiling = &plan.tiling;
    let order = channels_last(source.shape.len());
    let scheme = Scheme::new(&plan.request, plan.method, &plan.geometry, machine.target).expect("the planner tried it");
    let Scheme { arithmetic, pixel_words, workload: Workload { columns, is_staged, .. }, .. } = scheme;
    let terms = arithmetic.terms_per_word();
    if !is_staged && !source.offset.is_multiple_of(terms) {
        source = lowering.copy(&source, &order, source.dtype);
    }
    let packed = scheme.pack_weights(&weights, lowering);
    let panel_pitch = packed.shape[1];
    let results = ProductResults::new(lowering, node, &order, false);
    let sums = lowering.scratch();
    let staged = lowering.scratch();
    let mut task = lowering.task(node.op.name(), SetKind::Compute);
    for (tile, rows, panels) in scheme.row_blocks(&machine, tiling, bands) {
        let (classes, pixels) = plan.geometry.classes(&rows);
        let elements = pixels.start * pixel_words * terms..pixels.end * pixel_words * terms;
        let a = if is_staged {
            stage_flat(&mut task, tile, &source, &elements, arithmetic, staged)
        } else {
            source.rows(&elements, 1)
        };
        for panels in blocks(panels, tiling.vertex_panels) {
            let list = columns.list(&panels, |panel| {
                let a = if columns.axis == VectorAxis::Channels {
                    panel * columns.width
                } else {
                    columns.group(panel) * scheme.tap_words
                };
                [a, (panel - panels.start) * panel_pitch]
            });
            let job = |class: &Class| {
                let mut job = Job::in_spans(
                    in_words(&class.runs, pixel_words),
                    &scheme.segments(class),
                    list.clone(),
                    tiling.block_depth,
                    Spans::of(scheme.workload.depth),
                );
                job.prefetches = scheme.workload.depth <= SHALLOW_DEPTH;
                job.panel_pitch = arithmetic.kernel.tile.vectors * arithmetic.kernel.lanes;
                job
            };
            let mut gemm =
                tiling.gemm(classes.iter().map(job).collect(), arithmetic.kernel, columns, results.epilogue.clone());
            if matches!(results.epilogue, Epilogue::Expression { .. }) && columns.are_adjacent() {
                open_panels(&mut gemm, &machine, 0, panels.len());
            }
            task.multiply(
                tile,
                gemm,
                sums,
                [a, packed.rows(&panels, panel_pitch)],
                results.operands(&rows, &columns.of(&panels)),
            );
        }
    }
    lowering.attribute(&mut task, vec![sums, staged], Some(packed.buffer));
    (task, results)
}

/// The runs of pixels, with sources that count words.
pub(super) fn in_words(runs: &[Run], pixel_words: usize) -> Vec<Run> {
    let words = pixel_words as isize;
    runs.iter().map(|run| Run { source: run.source * words, source_step: run.source_step * words, ..*run }).collect()
}
