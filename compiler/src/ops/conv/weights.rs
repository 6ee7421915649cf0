//! The weights' gradient: each tap and input channel is a row, and the sums run over pixels.
//!
//! The pixels are cut into chunks that are summed apart, and those into blocks that fit the cache. Only the shape
//! decides both, so the result is the same on any number of tiles.

use std::{collections::BTreeMap, ops::Range};

use tilewright_codelets::gemm::{Finish, Gemm, Job, MAX_BLOCK_ROWS, Product, Segment};
use tilewright_codelets::pack::Piece;
use tilewright_codelets::reduce::Reduction;
use tilewright_codelets::rows::{Class, Run, push_row};
use tilewright_runtime::{BufferId, DType, Region, Result, SetKind};

use super::{Conv, ConvShape, Geometry, Pass};
use crate::graph::Node;
use crate::lower::{Arithmetic, Columns, Lowering, Strided, Task, read, write};
use crate::machine::{blocks, evenly, split};
use crate::ops::Operator;

/// With fewer pixels, a chunk's sums cost too much to store and add.
const MIN_CHUNK_PIXELS: usize = 384;
const MAX_CHUNKS: usize = 16;
/// Roughly the words of both operands in a block.
const BLOCK_WORDS: usize = 64 << 10;
const MIN_BLOCK_PIXELS: usize = 192;
/// Below so many input channels, several taps share a micro-tile.
const FEW_CHANNELS: usize = 12;
/// Wider pixels are staged in strips of this many channels, so that a walk down the pixels uses every cache set.
const STRIP_CHANNELS: usize = 48;
const MAX_PIXEL_CHANNELS: usize = 96;

pub(super) fn lower(conv: &Conv, node: &Node, [input, seed]: [Strided; 2], lowering: &mut Lowering<'_>) -> Result {
    let (shape, machine) = (&*conv.shape, lowering.machine);
    // A pair is the same pixel of two images.
    let arithmetic = Arithmetic::new(machine.target, conv.round, if shape.is_depthwise() { 1 } else { shape.batch });
    let (columns, product) = match shape.is_depthwise() {
        true => (Columns::new(machine.target, 1, shape.groups), Product::Lanewise),
        false => (Columns::new(machine.target, shape.groups, shape.output_channels), arithmetic.product()),
    };
    let mut sizes = shape.result(Pass::Forward);
    let width = sizes.remove(1);
    sizes[0] /= arithmetic.terms_per_word();
    let (pixels, rows) = (sizes.iter().product::<usize>(), shape.pixels(Pass::Weights) * shape.input_channels);
    let chunks = 1 << (pixels / MIN_CHUNK_PIXELS).clamp(1, MAX_CHUNKS).ilog2();
    let pixel_words =
        width + shape.groups * shape.input_channels * shape.pixels(Pass::Input) / shape.pixels(Pass::Forward);
    let block_pixels = (BLOCK_WORDS / pixel_words).max(MIN_BLOCK_PIXELS);

    // Each column part stages the input again, so there are only enough to occupy the threads.
    let cycles = pixels.saturating_mul(rows * columns.panels() * columns.width / machine.lanes()) / 2;
    let parts = machine.parts(cycles);
    let column_parts = (parts.min(2 * machine.threads) / chunks).clamp(1, columns.panels());

    let output = lowering.output(node.outputs[0], &Pass::Weights.order(sizes.len() + 1));
    let sums = if chunks == 1 {
        output.clone()
    } else {
        lowering.temporary("partial gradients", DType::F32, &[chunks, rows, width])
    };
    let (geometry, [scratch, staged_input, staged_seed]) =
        (Geometry::forward(&shape.axes), [(); 3].map(|()| lowering.scratch()));
    let mut task = lowering.task(conv.name(), SetKind::Compute);
    for (chunk, pixels) in split(&sizes, chunks).enumerate() {
        for (column_part, panels) in evenly(0..columns.panels(), column_parts).enumerate() {
            let tile = machine.tile((chunk * column_parts + column_part) * parts / (chunks * column_parts), parts);
            let target = sums.block(&(chunk * rows..(chunk + 1) * rows), &columns.of(&panels), width);
            for (block, pixels) in blocks(pixels.clone(), block_pixels).enumerate() {
                let (classes, sources) = geometry.classes(&pixels);
                let mut stage = Stage { task: &mut task, tile, arithmetic, shape, columns, panels: &panels };
                let (a, b) = (stage.input(&input, &sources, staged_input), stage.seed(&seed, &pixels, staged_seed));
                let list = columns.list(&panels, |panel| [a.offset(panel), b.offset(panel)]);
                let job = |(runs, segments): (Vec<Run>, Vec<Segment>)| {
                    Job::new(
                        runs,
                        &segments,
                        list.clone(),
                        machine.cache_bytes[0] / 2 / (columns.width * size_of::<f32>()),
                    )
                };
                let jobs = sums_of(&classes, shape.input_channels, &a, b.pixel_step).into_iter().map(job).collect();
                let finish = Finish::Add { clear_rows: if block == 0 { rows } else { 0 } };
                let kernel = Gemm { jobs, product, block_rows: MAX_BLOCK_ROWS, panel_width: columns.width, finish };
                task.multiply(tile, kernel, scratch, [a.words, b.words], vec![write(target)]);
            }
        }
    }
    lowering.push(task);
    if chunks > 1 {
        lowering.reduce(Reduction::Sum, &sums, [1, chunks, rows * width], &output);
    }
    Ok(())
}

/// The rows and segments of each job.
fn sums_of(classes: &[Class], channels: usize, a: &Words, b_step: usize) -> Vec<(Vec<Run>, Vec<Segment>)> {
    let a_step = a.pixel_step as isize;
    let segment = |run: &Run, offset: isize| Segment {
        a: (run.source + offset) * a_step,
        a_step: run.source_step * a_step,
        b: run.row * b_step,
        b_step: run.row_step * b_step,
        length: run.count,
    };
    let push_tap = |runs: &mut Vec<Run>, tap: usize, offset: isize| {
        (0..channels).for_each(|channel| {
            push_row(runs, offset * a_step + a.channel(channel) as isize, tap * channels + channel)
        });
    };
    if channels < FEW_CHANNELS {
        let of_class = |class: &Class| {
            let mut runs = Vec::new();
            class.taps.iter().for_each(|tap| push_tap(&mut runs, tap.index, tap.offset));
            (runs, class.runs.iter().map(|run| segment(run, 0)).collect())
        };
        return classes.iter().map(of_class).collect();
    }
    let mut taps = BTreeMap::<usize, Vec<Segment>>::new();
    for class in classes {
        for tap in &class.taps {
            taps.entry(tap.index).or_default().extend(class.runs.iter().map(|run| segment(run, tap.offset)));
        }
    }
    let of_tap = |(tap, segments)| {
        let mut runs = Vec::new();
        push_tap(&mut runs, tap, 0);
        (runs, segments)
    };
    taps.into_iter().map(of_tap).collect()
}

/// One block's pixels of an operand.
struct Words {
    words: Region,
    pixel_step: usize,
    /// Where each of the vertex's panels starts, after the first panel's index.
    panels: (usize, Vec<usize>),
    /// From one strip of channels to the next.
    strip_pitch: usize,
}

impl Words {
    fn offset(&self, panel: usize) -> usize {
        self.panels.1[panel - self.panels.0]
    }

    fn channel(&self, channel: usize) -> usize {
        channel / STRIP_CHANNELS * self.strip_pitch + channel % STRIP_CHANNELS
    }
}

/// Makes the operands of one block readable.
struct Stage<'a> {
    task: &'a mut Task,
    tile: usize,
    arithmetic: Arithmetic,
    shape: &'a ConvShape,
    columns: Columns,
    panels: &'a Range<usize>,
}

impl Stage<'_> {
    fn words(&self, words: Region, pixel_step: usize, strip_pitch: usize, offset: impl Fn(usize) -> usize) -> Words {
        Words { words, pixel_step, panels: (self.panels.start, self.panels.clone().map(offset).collect()), strip_pitch }
    }

    fn is_plain(&self, tensor: &Strided) -> bool {
        !self.arithmetic.pairs && self.arithmetic.reads_in_place(tensor.dtype)
    }

    fn input(&mut self, input: &Strided, pixels: &Range<usize>, scratch: BufferId) -> Words {
        let (channels, own, columns) = (input.shape[1], self.shape.input_channels, self.columns);
        if channels <= MAX_PIXEL_CHANNELS || own < FEW_CHANNELS {
            let words = match self.is_plain(input) {
                true => input.rows(pixels, channels),
                false => self.pack(input, pixels, &[0..channels], channels, scratch),
            };
            let is_depthwise = self.shape.is_depthwise();
            let first = |panel| if is_depthwise { panel * columns.width } else { columns.group(panel) * own };
            return self.words(words, channels, STRIP_CHANNELS, first);
        }
        let groups = columns.group(self.panels.start)..columns.group(self.panels.end - 1) + 1;
        let ranges: Vec<_> = groups.clone().map(|group| group * own..(group + 1) * own).collect();
        let (words, pitch) =
            (self.pack(input, pixels, &ranges, STRIP_CHANNELS, scratch), pixels.len() * STRIP_CHANNELS);
        let first = |panel| (columns.group(panel) - groups.start) * own.div_ceil(STRIP_CHANNELS) * pitch;
        self.words(words, STRIP_CHANNELS, pitch, first)
    }

    fn seed(&mut self, seed: &Strided, pixels: &Range<usize>, scratch: BufferId) -> Words {
        let (channels, columns, first) = (seed.shape[1], self.columns, self.panels.start);
        // Packing pays only if the rows of several micro-tiles read each panel.
        let is_read_once = self.shape.input_channels * self.shape.pixels(Pass::Weights) <= 2 * FEW_CHANNELS;
        let has_whole_panels = columns.per_group.is_multiple_of(columns.width);
        if self.is_plain(seed)
            && (self.shape.is_depthwise() || has_whole_panels && (is_read_once || columns.panels() == 1))
        {
            return self.words(seed.rows(pixels, channels), channels, 0, |panel| panel * columns.width);
        }
        let ranges: Vec<_> = columns.by_group(self.panels).map(|panels| columns.of(&panels)).collect();
        let words = self.pack(seed, pixels, &ranges, columns.width, scratch);
        self.words(words, columns.width, 0, |panel| (panel - first) * pixels.len() * columns.width)
    }

    /// Packs ranges of channels into consecutive panels of `width`, each with a row for each pixel.
    fn pack(
        &mut self,
        tensor: &Strided,
        pixels: &Range<usize>,
        ranges: &[Range<usize>],
        width: usize,
        scratch: BufferId,
    ) -> Region {
        let (channels, terms, pitch) = (tensor.shape[1], self.arithmetic.terms_per_word(), pixels.len() * width);
        if pixels.is_empty() {
            return Region::contiguous(scratch, 0..0);
        }
        // Without pairs, the images follow one another as if they were one.
        let image = if terms == 1 { tensor.elements() / channels } else { tensor.shape[2..].iter().product() };
        let source = |pixel: usize| (pixel / image * terms * image + pixel % image) * channels;
        let hull = source(pixels.start)..source(pixels.end - 1) + ((terms - 1) * image + 1) * channels;
        let (mut pieces, mut target) = (Vec::new(), 0);
        for range in ranges {
            for index in pixels.start / image..pixels.end.div_ceil(image) {
                let own = pixels.start.max(index * image)..pixels.end.min((index + 1) * image);
                let (source, target) =
                    (source(own.start) - hull.start + range.start, target + (own.start - pixels.start) * width);
                pieces.push(Piece { source, target, rows: own.len(), columns: range.len() });
            }
            target += range.len().div_ceil(width) * pitch;
        }
        let mut kernel = self.arithmetic.pack(tensor.dtype, [image * channels, 1], [width, pitch], pieces);
        kernel.row_step = channels;
        if width == channels && ranges[0].len() == channels {
            // Whole pixels are one long row, which fills the vectors however few the channels are.
            kernel.pieces.iter_mut().for_each(|piece| (piece.columns, piece.rows) = (piece.rows * channels, 1));
            kernel.width = pitch;
        }
        let words = Region::contiguous(scratch, 0..target * size_of::<f32>());
        self.task.add(self.tile, kernel, vec![read(tensor.rows(&hull, 1)), write(words)]);
        words
    }
}
