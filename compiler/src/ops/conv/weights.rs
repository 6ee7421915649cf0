//! The weights' gradient: each tap and input channel is a row, and the sums run over pixels.
//!
//! The pixels are cut into chunks that are summed apart, and those into blocks that fit the cache. Only the shape
//! decides both, so the result is the same on any number of tiles.

use std::collections::BTreeMap;
use std::ops::Range;

use tilewright_codelets::gemm::{self, Epilogue, Job, MAX_BLOCK_ROWS, Segment, VectorAxis};
use tilewright_codelets::long_sum::{SPAN_STEPS, Spans};
use tilewright_codelets::rows::{Run, push_row};
use tilewright_runtime::{SetKind, Target};

use super::geometry::Class;
use super::partial::PartialGradients;
use super::staging::{STRIP_CHANNELS, Staging};
use super::{ConvShape, Geometry, Method, Pass, Plan, Request};
use crate::Machine;
use crate::graph::Node;
use crate::lower::{BufferView, Lowering, write};
use crate::machine::{blocks, evenly, split};
use crate::plan::{
    Arithmetic, Columns, FAR_BANDWIDTH, Footprint, Limits, Model, Tiling, VERTEX_CYCLES, WORD, most_chunks,
    parallel_cycles,
};

/// With fewer pixels, a chunk's sums cost too much to store and add.
pub(super) const MIN_CHUNK_PIXELS: usize = 384;
/// Roughly the words of both operands in a block.
const BLOCK_WORDS: usize = 64 << 10;
const MIN_BLOCK_PIXELS: usize = 256;
/// Wider pixels are staged in strips, so that a walk down the pixels uses every cache set.
const MAX_PIXEL_CHANNELS: usize = 96;
/// With no more rows than this, packing the output's gradient does not pay.
const FEW_ROWS: usize = 24;

/// One of the direct methods for the weights' gradient, as a product.
pub(crate) struct Scheme<'a> {
    shape: &'a ConvShape,
    geometry: &'a Geometry,
    arithmetic: Arithmetic,
    columns: Columns,
    /// Whether a job is a class of pixels with all its taps. Otherwise it is a tap with all its pixels.
    by_class: bool,
    input_staging: Staging,
    /// For the output's gradient.
    seed_staging: Staging,
    /// The axes of the pixels that are summed. Images that share words count as one.
    pixels: Vec<usize>,
    rows: usize,
    chunks: usize,
    block_pixels: usize,
}

/// The scratch words that one pixel of each operand takes.
struct StagedWords {
    input: usize,
    seed: usize,
}

/// The work of one vertex.
struct Block {
    tile: usize,
    chunk: usize,
    is_first: bool,
    pixels: Range<usize>,
    panels: Range<usize>,
    /// The panels that share its staged input.
    part: Range<usize>,
}

impl<'a> Scheme<'a> {
    pub fn new(request: &'a Request, method: Method, geometry: &'a Geometry, target: Target) -> Self {
        let shape = &*request.shape;
        let is_depthwise = method == Method::Depthwise;
        let arithmetic = Arithmetic::new(target, request.round, if is_depthwise { 1 } else { shape.batch });
        let columns = match is_depthwise {
            true => Columns::new(arithmetic.kernel, VectorAxis::Channels, 1, shape.groups),
            false => Columns::new(arithmetic.kernel, VectorAxis::Columns, shape.groups, shape.output_channels),
        };
        let by_class = is_depthwise || method == Method::FewChannels;
        let mut pixels = shape.result(Pass::Forward);
        let inputs = shape.groups * shape.input_channels;
        let outputs = pixels.remove(1);
        pixels[0] /= arithmetic.terms_per_word();
        let rows = shape.pixels(Pass::Weights) * shape.input_channels;

        let is_readable = request.dtypes.map(|dtype| arithmetic.reads_strided(dtype));
        let input_staging = match is_readable[0] {
            _ if inputs > MAX_PIXEL_CHANNELS && !by_class => Staging::Panels(STRIP_CHANNELS),
            true => Staging::InPlace,
            false => Staging::Pixels,
        };
        let has_whole_panels = columns.per_group.is_multiple_of(columns.width);
        let seed_staging = match is_readable[1] {
            _ if !is_depthwise && !(has_whole_panels && (rows <= FEW_ROWS || columns.panels() == 1)) => {
                Staging::Panels(columns.width)
            }
            true => Staging::InPlace,
            false => Staging::Pixels,
        };
        let pixel_count: usize = pixels.iter().product();
        let chunks = most_chunks(pixel_count, MIN_CHUNK_PIXELS, rows * outputs);
        let chunks: usize = 1 << chunks.ilog2();
        let pixel_words = outputs + inputs * shape.pixels(Pass::Input) / shape.pixels(Pass::Forward);
        let block_pixels = (BLOCK_WORDS / pixel_words).max(MIN_BLOCK_PIXELS);
        let chunks = chunks.max(pixel_count.div_ceil(block_pixels * SPAN_STEPS).next_power_of_two());
        Self {
            shape,
            geometry,
            arithmetic,
            columns,
            by_class,
            input_staging,
            seed_staging,
            pixels,
            rows,
            chunks,
            block_pixels,
        }
    }

    fn width(&self) -> usize {
        self.shape.groups * self.shape.output_channels
    }

    /// With very few channels, a block may have too many pixels for one accumulator.
    fn spans(&self) -> Option<Spans> {
        Spans::of(self.block_pixels.min(self.pixels.iter().product::<usize>() / self.chunks))
    }

    fn blocks(&self, machine: &Machine, tiling: &Tiling) -> Vec<Block> {
        let mut all = Vec::new();
        for (chunk, pixels) in split(&self.pixels, self.chunks).enumerate() {
            for (column_part, part) in evenly(0..self.columns.panels(), tiling.column_parts).enumerate() {
                let position = chunk * tiling.row_parts / self.chunks * tiling.column_parts + column_part;
                let tile = machine.tile(position, tiling.row_parts * tiling.column_parts);
                for (block, pixels) in blocks(pixels.clone(), self.block_pixels).enumerate() {
                    let block = |panels| Block {
                        tile,
                        chunk,
                        is_first: block == 0,
                        pixels: pixels.clone(),
                        panels,
                        part: part.clone(),
                    };
                    all.extend(blocks(part.clone(), tiling.vertex_panels).map(block));
                }
            }
        }
        all
    }

    /// The channels of the input that some panels need, group by group.
    fn input_channels(&self, panels: &Range<usize>) -> Vec<Range<usize>> {
        let groups = self.columns.group(panels.start)..=self.columns.group(panels.end - 1);
        let own = self.shape.input_channels;
        groups.map(|group| group * own..(group + 1) * own).collect()
    }

    fn seed_channels(&self, panels: &Range<usize>) -> Vec<Range<usize>> {
        self.columns.by_group(panels).map(|panels| self.columns.of(&panels)).collect()
    }

    /// The words that a pixel of each operand takes when it is staged for some panels.
    fn staged_words(&self, part: &Range<usize>, panels: &Range<usize>) -> StagedWords {
        let inputs = self.shape.groups * self.shape.input_channels;
        StagedWords {
            input: self.input_staging.words(inputs, &self.input_channels(part)),
            seed: self.seed_staging.words(self.width(), &self.seed_channels(panels)),
        }
    }

    fn split_cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let shape = self.shape;
        let panels = self.columns.panels().div_ceil(column_parts);
        let pixels = (self.pixels.iter().product::<usize>() / self.chunks * self.chunks.div_ceil(row_parts)) as f64;
        let blocks = (pixels / self.block_pixels as f64).ceil();
        let taps = self.geometry.mean_taps();
        let block = pixels / blocks;
        let channels = shape.input_channels as f64;
        let panel_cycles = |rows, steps| self.columns.panel_cycles(self.arithmetic.kernel, rows, steps);
        let panel = match self.by_class {
            true => {
                panel_cycles(taps * channels, block)
                    + self.geometry.class_count().min(block) * panel_cycles(taps * channels, 0.0)
            }
            false => taps * (panel_cycles(channels, block) + VERTEX_CYCLES / 4.0),
        };
        let sources = shape.pixels(Pass::Input) as f64 / shape.pixels(Pass::Forward) as f64;
        let staged = self.staged_words(&(0..panels), &(0..panels));
        let inputs = (shape.input_channels * shape.groups.div_ceil(column_parts)) as f64 * sources;
        let traffic = (inputs + (panels * self.columns.width) as f64) * WORD as f64 / FAR_BANDWIDTH;
        let staging = 2.0 * (staged.input as f64 * sources + staged.seed as f64) / machine.lanes() as f64;
        let part = blocks * (panels as f64 * panel + VERTEX_CYCLES) + pixels * (traffic + staging);
        let partial_bytes = (self.chunks * self.rows * self.width() * WORD) as f64;
        parallel_cycles(machine, part, row_parts * column_parts)
            + 2.0 * partial_bytes / FAR_BANDWIDTH / machine.threads as f64
    }

    /// The rows and segments of each job. `channel` gives the offset of an input channel from its pixel's first.
    fn sums(
        &self,
        classes: &[Class],
        [a_step, b_step]: [usize; 2],
        channel: impl Fn(usize) -> usize,
    ) -> Vec<(Vec<Run>, Vec<Segment>)> {
        let channels = self.shape.input_channels;
        let a_step = a_step as isize;
        let segment = |run: &Run, offset: isize| Segment {
            a: (run.source + offset) * a_step,
            a_step: run.source_step * a_step,
            b: run.row * b_step,
            b_step: run.row_step * b_step,
            length: run.count,
        };
        let rows = |taps: &mut dyn Iterator<Item = (usize, isize)>| {
            let mut runs = Vec::new();
            for (tap, offset) in taps {
                (0..channels)
                    .for_each(|own| push_row(&mut runs, offset * a_step + channel(own) as isize, tap * channels + own));
            }
            runs
        };
        if self.by_class {
            let of_class = |class: &Class| {
                (
                    rows(&mut class.taps().map(|tap| (tap.index, tap.offset))),
                    class.runs.iter().map(|run| segment(run, 0)).collect(),
                )
            };
            return classes.iter().map(of_class).collect();
        }
        let mut taps = BTreeMap::<usize, Vec<Segment>>::new();
        for class in classes {
            for tap in class.taps() {
                taps.entry(tap.index).or_default().extend(class.runs.iter().map(|run| segment(run, tap.offset)));
            }
        }
        taps.into_iter().map(|(tap, segments)| (rows(&mut [(tap, 0)].into_iter()), segments)).collect()
    }
}

impl Model for Scheme<'_> {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling {
        let cycles = |rows, columns| self.split_cycles(machine, rows, columns);
        let [row_parts, column_parts] = limits.best_split(machine, [self.chunks, self.columns.panels()], cycles);
        let pixels = self.block_pixels.min(self.pixels.iter().product());
        let vertex_panels = machine.scratch_bytes / 2 / (pixels * self.columns.words * WORD);
        let tiling = Tiling {
            row_parts,
            column_parts,
            vertex_rows: self.block_pixels,
            vertex_panels,
            block_rows: MAX_BLOCK_ROWS,
            block_depth: 0,
        };
        tiling.completed(machine, self.columns, &Limits { vertex_rows: None, ..*limits })
    }

    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64 {
        self.split_cycles(machine, tiling.row_parts, tiling.column_parts)
    }

    fn footprint(&self, machine: &Machine, tiling: &Tiling) -> Footprint {
        let mut input = 0;
        let mut seed = 0;
        for block in self.blocks(machine, tiling) {
            let words = self.staged_words(&block.part, &block.panels);
            if words.input > 0 && block.panels.start == block.part.start {
                input = input.max(words.input * self.geometry.classes(&block.pixels).1.len());
            }
            seed = seed.max(words.seed * block.pixels.len());
        }
        let partial = if self.chunks > 1 { self.chunks * self.rows * self.width() } else { 0 };
        let sums = gemm::scratch_bytes(tiling.block_rows, self.columns.words, self.spans().is_some());
        Footprint { tile_bytes: sums + (input + seed) * WORD, shared_bytes: partial * WORD }
    }
}

pub(super) fn lower(plan: &Plan, node: &Node, [input, seed]: [BufferView; 2], lowering: &mut Lowering<'_>) {
    let machine = lowering.machine;
    let tiling = &plan.tiling;
    let scheme = Scheme::new(&plan.request, plan.method, &plan.geometry, machine.target);
    let Scheme { arithmetic, columns, rows, chunks, input_staging, seed_staging, shape, .. } = &scheme;
    let width = scheme.width();
    let output = lowering.output(node.outputs[0], &Pass::Weights.order(input.shape.len()));
    let gradients = PartialGradients::new(lowering, output, *chunks, *rows, width);
    let [sums_scratch, input_scratch, seed_scratch] = [(); 3].map(|()| lowering.scratch());
    let mut task = lowering.task(node.op.name(), SetKind::Compute);
    let mut staged = None;
    for Block { tile, chunk, is_first, pixels, panels, part } in scheme.blocks(&machine, tiling) {
        if panels.start == part.start {
            staged = None;
        }
        let (classes, a) = staged.get_or_insert_with(|| {
            let (classes, sources) = plan.geometry.classes(&pixels);
            (
                classes,
                input_staging.fetch(
                    (&mut task, tile, input_scratch),
                    *arithmetic,
                    &input,
                    &sources,
                    &scheme.input_channels(&part),
                ),
            )
        });
        let b = seed_staging.fetch(
            (&mut task, tile, seed_scratch),
            *arithmetic,
            &seed,
            &pixels,
            &scheme.seed_channels(&panels),
        );
        let list = columns.list(&panels, |panel| {
            let group = columns.group(panel);
            let column = columns.of(&(panel..panel + 1)).start;
            [
                a.offset(if columns.axis == VectorAxis::Channels { column } else { group * shape.input_channels }),
                b.offset(column),
            ]
        });
        let first = columns.group(part.start) * shape.input_channels;
        let sums =
            scheme.sums(classes, [a.pixel_step, b.pixel_step], |channel| a.offset(first + channel) - a.offset(first));
        let jobs = sums
            .into_iter()
            .map(|(runs, segments)| Job::in_spans(runs, &segments, list.clone(), tiling.block_depth, scheme.spans()))
            .collect();
        let epilogue = Epilogue::Accumulate { clear_rows: if is_first { *rows } else { 0 } };
        let gemm = tiling.gemm(jobs, arithmetic.kernel, *columns, epilogue);
        let target = gradients.region(chunk, &columns.of(&panels));
        task.multiply(tile, gemm, sums_scratch, [a.words, b.words], vec![write(target)]);
    }
    gradients.close(lowering, task, vec![sums_scratch, input_scratch, seed_scratch]);
}
