//! All three passes with the sliding kernels, whose vectors run along the groups.

use std::ops::Range;

use tilewright_codelets::expr::Expr;
use tilewright_codelets::gemm::sliding::{DEPTHWISE, Lines, PIXELS, Slide, Sliding, SlidingWeights};
use tilewright_codelets::gemm::{MicroKernel, VectorAxis};
use tilewright_codelets::rows::{Class, Windows};
use tilewright_codelets::strip::STRIP;
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{BufferId, DType, Operand, Region, SetKind, Target};

use super::partial::PartialGradients;
use super::weights::MIN_CHUNK_PIXELS;
use super::window::Relation;
use super::{Axis, ConvShape, Geometry, Method, PaddingMode, Pass, Plan, Request, channels_last};
use crate::Machine;
use crate::graph::Node;
use crate::lower::{BufferView, Lowering, ProductResults, Task, read, row_major, stage_flat, write};
use crate::machine::{blocks, evenly, split};
use crate::plan::{
    Arithmetic, Columns, FAR_BANDWIDTH, Footprint, Limits, Model, Tiling, VERTEX_CYCLES, WORD, parallel_cycles,
};

/// A chunk of the weights' gradient has at least so many pixels for each row of that gradient.
const CHUNK_PIXELS_PER_ROW: usize = 16;
const MAX_CHUNKS: usize = 1024;
/// The cycles that a block takes to start, and those that each vector of it takes to end.
const BLOCK_CYCLES: f64 = 50.0;
const VECTOR_CYCLES: f64 = 16.0;

/// One pass by a sliding kernel.
pub(crate) struct Scheme<'a> {
    request: &'a Request,
    geometry: &'a Geometry,
    /// Of all axes but the last.
    outer: Geometry,
    slide: Slide,
    arithmetic: Arithmetic,
    /// The axes of the pixels that are computed, or that the weights' gradient sums over.
    pixels: Vec<usize>,
    /// Their channels.
    width: usize,
    /// Those in panels of a cache line. The last panel also takes what is left over.
    panels: Columns,
}

/// The work of one vertex.
struct Share {
    tile: usize,
    /// Of the weights' gradient.
    chunk: usize,
    pixels: Range<usize>,
    channels: Range<usize>,
}

/// The slide of a pass along `axis`, if its window is plain. It has the channels of a depthwise layer.
fn slide_along(axis: &Axis, pass: Pass) -> Option<Slide> {
    let Relation { inputs, outputs, taps, input_step, shift, stride, tap_step } = axis.relation();
    let is_whole = [inputs, outputs, taps] == [0..axis.input, 0..axis.output, 0..axis.kernel];
    if !is_whole || input_step != 1 || tap_step.abs() != 1 || axis.window.input.mode != PaddingMode::Zeros {
        return None;
    }
    let ([sources, results], shift, tap_step) = match pass {
        Pass::Input if stride != 1 => return None,
        Pass::Input => ([axis.output, axis.input], -shift, -tap_step),
        _ => ([axis.input, axis.output], shift, tap_step),
    };
    let is_reversed = tap_step < 0;
    let first = if is_reversed { shift + 1 - axis.kernel as isize } else { shift };
    let stride = stride as usize;
    Some(Slide { taps: axis.kernel, stride, first, is_reversed, sources, results, summed: 1, groups: DEPTHWISE })
}

impl<'a> Scheme<'a> {
    /// `None` if no sliding kernel fits the window and the channels.
    pub fn new(request: &'a Request, geometry: &'a Geometry, target: Target) -> Option<Self> {
        let Request { shape, pass, round, .. } = request;
        // Exporters write a sequence as a picture that is one pixel wide.
        let is_trivial = |axis: &Axis| [axis.input, axis.kernel, axis.output] == [1; 3] && axis.taps(0).count() == 1;
        let (last, outer) = shape.axes[..=shape.axes.iter().rposition(|axis| !is_trivial(axis))?].split_last()?;
        let kernel = MicroKernel::for_f32(target);
        let [summed, produced] = [shape.summed_channels(*pass), shape.produced_channels(*pass)];
        let groups = match [summed, produced] {
            [1, 1] => DEPTHWISE,
            _ if shape.groups > 1 && summed <= MAX_LANES && kernel.lanes.is_multiple_of(produced) => {
                kernel.lanes / produced
            }
            _ => return None,
        };
        let slide = Slide { summed, groups, ..slide_along(last, *pass)? };
        let mut pixels = shape.result(if *pass == Pass::Input { Pass::Input } else { Pass::Forward });
        let width = pixels.remove(1);
        let per_group = (width / MAX_LANES).max(1) * MAX_LANES;
        let panels =
            Columns { groups: 1, per_group, axis: VectorAxis::Channels, width: MAX_LANES, words: MAX_LANES, joined: 1 };
        (slide.is_supported() && width >= kernel.lanes).then(|| Self {
            request,
            geometry,
            outer: if *pass == Pass::Input { Geometry::backward(outer) } else { Geometry::forward(outer) },
            slide,
            arithmetic: Arithmetic { round: *round, kernel },
            pixels,
            width,
            panels,
        })
    }

    /// The scheme of `plan`, if that has chosen a sliding kernel.
    pub fn of(plan: &'a Plan) -> Option<Self> {
        (plan.method == Method::Depthwise).then(|| Self::new(&plan.request, &plan.geometry, plan.machine.target))?
    }

    fn pixel_count(&self) -> usize {
        self.pixels.iter().product()
    }

    fn weight_rows(&self) -> usize {
        self.request.shape.pixels(Pass::Weights) * self.slide.summed
    }

    fn source_channels(&self, channels: usize) -> usize {
        self.slide.source_channels(channels, self.arithmetic.kernel.lanes)
    }

    /// The words of the sources that one more pixel brings in.
    fn source_words(&self) -> usize {
        let Request { shape, pass, .. } = self.request;
        let pixels = shape.pixels(pass.operands()[0]) * shape.batch;
        (self.source_channels(self.width) * pixels).div_ceil(self.pixel_count())
    }

    /// Whether an operand is converted before the kernel reads it.
    fn is_staged(&self, operand: usize) -> bool {
        !self.arithmetic.reads_in_place(self.request.dtypes[operand])
    }

    /// For the weights' gradient, the chunks of pixels that are summed apart.
    fn chunks(&self) -> Option<usize> {
        let least = MIN_CHUNK_PIXELS.max(CHUNK_PIXELS_PER_ROW * self.weight_rows());
        (self.request.pass == Pass::Weights).then(|| 1 << (self.pixel_count() / least).clamp(1, MAX_CHUNKS).ilog2())
    }

    fn shares(&self, machine: &Machine, tiling: &Tiling, bands: Option<&[Range<usize>]>) -> Vec<Share> {
        let Tiling { row_parts, column_parts, .. } = *tiling;
        let count = self.chunks().unwrap_or(row_parts);
        let rows = bands.map_or_else(|| split(&self.pixels, count).collect(), <[_]>::to_vec);
        let all = self.panels.panels();
        let channel = |panel: usize| if panel == all { self.width } else { panel * self.panels.width };
        let mut shares = Vec::new();
        for (chunk, pixels) in rows.into_iter().enumerate() {
            for (column_part, panels) in evenly(0..all, if bands.is_some() { 1 } else { column_parts }).enumerate() {
                // Neighbouring tiles share a thread, which then keeps its channels from the layer before.
                let position = column_part * row_parts + chunk * row_parts / count;
                let tile = if bands.is_some() { chunk } else { machine.tile(position, row_parts * column_parts) };
                for pixels in blocks(pixels.clone(), self.chunks().map_or(tiling.vertex_rows, |_| usize::MAX)) {
                    let channels =
                        blocks(panels.clone(), tiling.vertex_panels).map(|own| channel(own.start)..channel(own.end));
                    shares.extend(channels.map(|channels| Share { tile, chunk, pixels: pixels.clone(), channels }));
                }
            }
        }
        shares
    }

    /// The lines of some pixels, and the source pixels that they read.
    fn lines(&self, pixels: &Range<usize>) -> (Lines, Range<usize>) {
        let length = self.slide.results;
        let lines = pixels.start / length..pixels.end.div_ceil(length);
        let (classes, source_lines) = self.outer.classes(&lines);
        let classes = classes.into_iter().map(|class| Class { taps: class.taps().collect(), runs: class.runs });
        let sources = self.geometry.classes(pixels).1;
        let lines = Lines {
            slide: self.slide,
            windows: Windows(classes.collect()),
            pixels: pixels.start - lines.start * length..pixels.end - lines.start * length,
            skipped: sources.start.saturating_sub(source_lines.start * self.slide.sources),
        };
        (lines, sources)
    }

    fn split_cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let Slide { taps, stride, results, summed, groups, .. } = self.slide;
        let pixels = self.pixel_count().div_ceil(row_parts) as f64;
        let channels = (self.width / column_parts) as f64;
        let vectors = (channels / self.arithmetic.kernel.lanes as f64).ceil();
        // A part that ends within a line has one more block, and reads lines that its neighbour reads too.
        let blocks = pixels / results as f64 * results.div_ceil(PIXELS) as f64 + 1.0;
        let halo = ((self.outer.mean_taps() - 1.0).max(0.0) * results as f64 / pixels).min(1.0);
        let loads = ((PIXELS - 1) * stride + taps) * groups.max(1) + taps;
        let line = self.arithmetic.kernel.issue_cycles((PIXELS * taps).max(2 * loads));
        let compute =
            blocks * (BLOCK_CYCLES + vectors * (self.outer.mean_taps() * summed as f64 * line + VECTOR_CYCLES));
        let words = pixels * (channels + (1.0 + halo) * self.source_words() as f64 / column_parts as f64);
        let staged = if self.is_staged(0) { pixels * self.source_words() as f64 / machine.lanes() as f64 } else { 0.0 };
        let part = compute + staged + words * WORD as f64 / FAR_BANDWIDTH + VERTEX_CYCLES;
        parallel_cycles(machine, part, row_parts * column_parts)
    }

    /// The weights as `f32` after their rounding, with a row for each tap and each channel that is summed.
    fn weights(&self, weights: BufferView, lowering: &mut Lowering<'_>) -> BufferView {
        let ConvShape { groups, input_channels, output_channels, .. } = *self.request.shape;
        let shape = [self.request.shape.pixels(Pass::Weights), input_channels, groups, output_channels];
        let dense = BufferView::dense(weights.buffer, weights.dtype, &shape, &row_major(4));
        let mut weights = BufferView { offset: weights.offset, ..dense };
        if self.request.pass == Pass::Input {
            weights = weights.permuted(&[0, 3, 2, 1]);
        }
        if weights.is_row_major() && !self.is_staged(1) {
            return weights;
        }
        let packed = lowering.temporary("packed weights", DType::F32, &weights.shape);
        let rounded = Expr::new(&[weights.dtype], |builder, x| vec![builder.cast(x[0], self.arithmetic.round)]);
        lowering.map(&rounded, &[weights], std::slice::from_ref(&packed), &row_major(4));
        packed
    }
}

impl Model for Scheme<'_> {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling {
        let rows = self.chunks().unwrap_or(self.pixel_count());
        let cycles = |rows, columns| self.split_cycles(machine, rows, columns);
        let [row_parts, column_parts] = limits.best_split(machine, [rows, self.panels.panels()], cycles);
        let staged_rows = machine.l2_bytes.min(machine.scratch_bytes) / 2 / (self.source_words() * WORD);
        // An expression takes a row of at most a strip, and the last panel may be nearly two.
        let most_panels = STRIP / self.panels.width - 1;
        let vertex_rows = if self.is_staged(0) { staged_rows.max(PIXELS) } else { self.pixel_count() };
        let tiling = Tiling {
            row_parts,
            column_parts,
            vertex_rows,
            vertex_panels: most_panels,
            block_rows: PIXELS,
            block_depth: 0,
        };
        let tiling = tiling.completed(machine, self.panels, limits);
        Tiling { vertex_panels: tiling.vertex_panels.min(most_panels), ..tiling }
    }

    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64 {
        self.split_cycles(machine, tiling.row_parts, tiling.column_parts)
    }

    fn footprint(&self, machine: &Machine, tiling: &Tiling) -> Footprint {
        let [mut sums, mut sources, mut seeds] = [0; 3];
        for Share { pixels, channels, .. } in self.shares(machine, tiling, None) {
            sums = sums.max(self.scratch_bytes(&channels));
            if self.is_staged(0) {
                sources = sources.max(self.geometry.classes(&pixels).1.len() * self.source_channels(self.width));
            }
            if self.is_staged(1) && self.chunks().is_some() {
                seeds = seeds.max(pixels.len() * self.width);
            }
        }
        let copies = self.chunks().map_or(1, |chunks| if chunks > 1 { chunks } else { 0 });
        Footprint {
            tile_bytes: sums + (sources + seeds) * WORD,
            shared_bytes: copies * self.weight_rows() * self.width * WORD,
        }
    }
}

impl Scheme<'_> {
    fn scratch_bytes(&self, channels: &Range<usize>) -> usize {
        match self.request.pass {
            Pass::Weights => {
                SlidingWeights::scratch_bytes([self.weight_rows(), channels.len()], self.arithmetic.kernel.lanes)
            }
            _ => Sliding::scratch_bytes(channels.len()),
        }
    }
}

/// A tensor with its channels last, which a kernel reads as `f32`.
struct Pixels {
    view: BufferView,
    arithmetic: Arithmetic,
    scratch: BufferId,
    /// The tile and the pixels that the scratch memory was last filled for.
    staged: Option<(usize, Range<usize>)>,
}

impl Pixels {
    fn new(view: BufferView, arithmetic: Arithmetic, lowering: &mut Lowering<'_>) -> Self {
        Self { view, arithmetic, scratch: lowering.scratch(), staged: None }
    }

    /// Makes some channels of some pixels readable, and adds to `task` the vertex that converts them if one is needed.
    fn fetch(&mut self, task: &mut Task, tile: usize, pixels: &Range<usize>, channels: &Range<usize>) -> Region {
        let width = self.view.shape[1];
        if pixels.is_empty() {
            return Region { rows: 0, ..Region::contiguous(self.view.buffer, 0..0) };
        }
        if self.arithmetic.reads_in_place(self.view.dtype) {
            return self.view.block(pixels, channels, width);
        }
        if self.staged.replace((tile, pixels.clone())) != Some((tile, pixels.clone())) {
            let elements = pixels.start * width..pixels.end * width;
            stage_flat(task, tile, &self.view, &elements, self.arithmetic, self.scratch);
        }
        BufferView::dense(self.scratch, DType::F32, &[], &[]).block(&(0..pixels.len()), channels, width)
    }
}

impl Scheme<'_> {
    /// The lines of a share, and the two operands that both kernels start with.
    fn start(&self, task: &mut Task, share: &Share, sums: BufferId, sources: &mut Pixels) -> (Lines, Vec<Operand>) {
        let Share { tile, pixels, channels, .. } = share;
        let (lines, source_pixels) = self.lines(pixels);
        let own = self.source_channels(channels.start)..self.source_channels(channels.end);
        let sums = Region::contiguous(sums, 0..self.scratch_bytes(channels));
        (lines, vec![write(sums), read(sources.fetch(task, *tile, &source_pixels, &own))])
    }

    /// The task of the forward pass or of the input's gradient, on the plan's tiles or else in `bands`.
    pub(super) fn lower<'a>(
        &self,
        tiling: &Tiling,
        node: &'a Node,
        [sources, weights]: [BufferView; 2],
        bands: Option<&[Range<usize>]>,
        lowering: &mut Lowering<'_>,
    ) -> (Task, ProductResults<'a>) {
        let weights = self.weights(weights, lowering);
        let results = ProductResults::new(lowering, node, &channels_last(sources.shape.len()), false);
        let mut sources = Pixels::new(sources, self.arithmetic, lowering);
        let sums = lowering.scratch();
        let mut task = lowering.task(node.op.name(), SetKind::Compute);
        for share @ Share { tile, pixels, channels, .. } in &self.shares(&lowering.machine, tiling, bands) {
            let (lines, mut operands) = self.start(&mut task, share, sums, &mut sources);
            operands.push(read(weights.block(&(0..self.weight_rows()), channels, self.width)));
            operands.extend(results.operands(pixels, channels));
            task.add(*tile, Sliding { lines, epilogue: results.epilogue.clone() }, operands);
        }
        lowering.attribute(&mut task, vec![sums, sources.scratch], Some(weights.buffer));
        (task, results)
    }

    pub(super) fn lower_weights(
        &self,
        tiling: &Tiling,
        node: &Node,
        operands: [BufferView; 2],
        lowering: &mut Lowering<'_>,
    ) {
        let output = lowering.output(node.outputs[0], &Pass::Weights.order(operands[0].shape.len()));
        let gradients =
            PartialGradients::new(lowering, output, self.chunks().unwrap_or(1), self.weight_rows(), self.width);
        let [mut sources, mut seeds] = operands.map(|view| Pixels::new(view, self.arithmetic, lowering));
        let sums = lowering.scratch();
        let mut task = lowering.task(node.op.name(), SetKind::Compute);
        for share @ Share { tile, chunk, pixels, channels } in &self.shares(&lowering.machine, tiling, None) {
            let (lines, mut operands) = self.start(&mut task, share, sums, &mut sources);
            operands.push(read(seeds.fetch(&mut task, *tile, pixels, channels)));
            operands.push(write(gradients.region(*chunk, channels)));
            task.add(*tile, SlidingWeights { lines }, operands);
        }
        gradients.close(lowering, task, vec![sums, sources.scratch, seeds.scratch]);
    }
}
