//! Plans Winograd's F(2×2, 3×3), for all three passes. The grid of patches is anchored to the tensor.

mod lower;
mod patches;

use std::ops::Range;

pub(super) use lower::lower;
use patches::{Patch, Patches};
use tilewright_codelets::gemm::winograd::{Collect, PLANES, Square};
use tilewright_codelets::gemm::{self, MAX_BLOCK_ROWS, Spread, TILE_ROWS};
use tilewright_runtime::Target;

use super::plan::Model;
use super::{Axis, ConvShape, Pass, Request};
use crate::Machine;
use crate::lower::{
    Arithmetic, Columns, FAR_BANDWIDTH, Limits, Tiling, VERTEX_CYCLES, WORD, panel_cycles, parallel_cycles,
};
use crate::machine::{blocks, evenly, split};

/// The weights' gradient sums so many patches at a time, in chunks of at least so many.
const SUMMED_PATCHES: usize = 64;
const MIN_CHUNK_PATCHES: usize = 192;
const MAX_CHUNKS: usize = 16;
/// The cycles that one vector of one patch takes to be transformed.
const TRANSFORM_CYCLES: f64 = 45.0;

/// Whether the direct method would multiply pairs of bf16, which gains more than this one saves.
pub(super) fn loses_pairs(request: &Request, target: Target) -> bool {
    let ConvShape { batch, input_channels, output_channels, .. } = *request.shape;
    Arithmetic::new(target, request.round, [input_channels, output_channels, batch][request.pass as usize]).pairs
}

/// Whether every sum has enough terms of its own to cover the rounding errors of its neighbours'.
pub(super) fn is_accurate(shape: &ConvShape) -> bool {
    let is_full = |axis: &Axis| {
        let (dilation, window) = (axis.window.kernel.dilation, axis.window);
        let padding = window.input.padding.iter().all(|&padding| padding <= dilation.saturating_mul(2));
        axis.input.min(axis.output) / dilation >= 6 && padding && window.kernel.padding == [0; 2]
    };
    shape.input_channels.min(shape.output_channels) >= 16 && shape.axes.iter().all(is_full)
}

pub(super) struct Scheme<'a> {
    request: &'a Request,
    axes: [Patches; 2],
    /// The images, and the bands of each.
    bands: [usize; 2],
    /// The channels in a group that are summed; for the weights' gradient, those of the input.
    summed: usize,
    columns: Columns,
    lanes: usize,
    /// Only the weights' gradient has some.
    chunks: Option<usize>,
}

/// The bands and panels that one tile takes in turn.
struct Part {
    tile: usize,
    chunk: usize,
    bands: Range<usize>,
    panels: Range<usize>,
}

/// Where some channels of so many patches lie in scratch memory.
#[derive(Clone, Copy)]
struct Planes {
    row_pitch: usize,
    /// An odd number of rows keeps the planes out of each other's cache sets.
    rows: usize,
}

impl Planes {
    fn pitch(self) -> usize {
        self.rows * self.row_pitch
    }

    /// One more row lets a last panel read a whole vector.
    fn bytes(self) -> usize {
        (PLANES * self.rows + 1) * self.row_pitch * WORD
    }
}

impl<'a> Scheme<'a> {
    pub fn new(request: &'a Request, target: Target) -> Option<Self> {
        let (shape, pass) = (&*request.shape, request.pass);
        let [lines, columns] = &shape.axes[..] else { return None };
        let axes = [Patches::new(lines, pass)?, Patches::new(columns, pass)?];
        let channels = [shape.input_channels, shape.output_channels];
        let [summed, produced] = if pass == Pass::Input { [channels[1], channels[0]] } else { channels };
        let patches = shape.batch * axes[0].all.len() * axes[1].all.len();
        let bands = [shape.batch, axes[0].all.len().div_ceil(axes[0].band)];
        let most_chunks = (patches / MIN_CHUNK_PATCHES).clamp(1, MAX_CHUNKS).min(bands[0] * bands[1]);
        let columns = Columns::new(target, Spread::Columns, shape.groups, produced);
        Some(Self {
            request,
            axes,
            bands,
            summed,
            columns,
            lanes: target.lanes(),
            chunks: (pass == Pass::Weights).then(|| 1 << most_chunks.ilog2()),
        })
    }

    fn parts(&self, machine: &Machine, tiling: &Tiling) -> Vec<Part> {
        let (count, mut parts) = (self.chunks.unwrap_or(tiling.row_parts), Vec::new());
        for (chunk, bands) in split(&self.bands, count).enumerate().filter(|(_, bands)| !bands.is_empty()) {
            for (column_part, panels) in evenly(0..self.columns.panels(), tiling.column_parts).enumerate() {
                let tile = machine.tile(
                    chunk * tiling.row_parts / count * tiling.column_parts + column_part,
                    tiling.row_parts * tiling.column_parts,
                );
                parts.extend(blocks(panels, tiling.vertex_panels).map(|panels| Part {
                    tile,
                    chunk,
                    bands: bands.clone(),
                    panels,
                }));
            }
        }
        parts
    }

    /// The patches of some bands, numbered line by line, in the runs that one vertex takes.
    fn blocks(&self, bands: &Range<usize>, tiling: &Tiling) -> impl Iterator<Item = Range<usize>> {
        let [lines, columns] = &self.axes;
        let start = |band: usize| {
            (band / self.bands[1] * lines.all.len() + band % self.bands[1] * lines.band) * columns.all.len()
        };
        let patches = start(bands.start)..start(bands.end);
        // Whole micro-tiles waste nothing.
        let length = patches
            .len()
            .div_ceil(patches.len().div_ceil(tiling.vertex_rows))
            .next_multiple_of(TILE_ROWS)
            .min(tiling.vertex_rows);
        patches.clone().step_by(length).map(move |first| first..patches.end.min(first + length))
    }

    /// The results (side 0) or the sources (side 1) of some patches, and the pixels that they cover and count from.
    fn squares<const N: usize>(&self, patches: &Range<usize>, side: usize) -> (Vec<Square<N>>, Range<usize>) {
        let [lines, columns] = &self.axes;
        let own = |(results, sources): &Patch| -> [Option<usize>; N] {
            std::array::from_fn(|index| if side == 0 { results[index] } else { sources[index] })
        };
        let square = |patch: usize| {
            let (line, width) = (patch / columns.all.len(), columns.sizes[side]);
            let start = |own: usize| (line / lines.all.len() * lines.sizes[side] + own) * width;
            Square {
                lines: own(&lines.all[line % lines.all.len()]).map(|line| line.map(start)),
                columns: own(&columns.all[patch % columns.all.len()]),
            }
        };
        let mut squares: Vec<Square<N>> = patches.clone().map(square).collect();
        let starts = || squares.iter().flat_map(|square| square.lines).flatten();
        let pixels = starts().min().zip(starts().max()).map_or(0..0, |(first, last)| first..last + columns.sizes[side]);
        squares.iter_mut().flat_map(|square| &mut square.lines).flatten().for_each(|line| *line -= pixels.start);
        (squares, pixels)
    }

    /// The summed channels that some panels need.
    fn source_channels(&self, panels: &Range<usize>) -> Range<usize> {
        self.columns.group(panels.start) * self.summed..(self.columns.group(panels.end - 1) + 1) * self.summed
    }

    /// For the source, and for the products or the output's gradient.
    fn planes(&self, patches: usize, panels: &Range<usize>) -> [Planes; 2] {
        [self.source_channels(panels), self.columns.of(panels)]
            .map(|channels| Planes { row_pitch: channels.len().next_multiple_of(self.lanes), rows: patches | 1 })
    }

    fn weight_bytes(&self, panels: usize) -> usize {
        PLANES * self.summed * panels * self.columns.words * WORD
    }

    fn patches_at_once(&self, machine: &Machine, panels: usize) -> usize {
        let bytes = self.planes(0, &(0..panels)).map(|planes| PLANES * planes.pitch() * WORD).iter().sum::<usize>();
        let fitting = (machine.cache_bytes[1] / 3 / bytes / TILE_ROWS).clamp(4, 16) * TILE_ROWS;
        if self.chunks.is_some() { SUMMED_PATCHES } else { fitting.min(machine.scratch_bytes / 2 / bytes).max(1) }
    }

    fn split_cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let (all_bands, panels) = (self.bands[0] * self.bands[1], self.columns.panels().div_ceil(column_parts));
        let patches = (self.bands[0] * self.axes[0].all.len() * self.axes[1].all.len()) as f64
            * all_bands.div_ceil(row_parts) as f64
            / all_bands as f64;
        let blocks = (patches / self.patches_at_once(machine, panels) as f64).ceil();
        let (rows, steps) = if self.chunks.is_some() {
            (self.summed as f64, patches / blocks)
        } else {
            (patches / blocks, self.summed as f64)
        };
        let products = (PLANES * panels) as f64 * (panel_cycles(machine, self.columns, rows, steps) + 60.0);
        let weights = self.weight_bytes(panels);
        let streamed = weights as f64 / FAR_BANDWIDTH / if weights <= machine.cache_bytes[1] / 2 { 8.0 } else { 1.0 };
        let words: usize = self.planes(0, &(0..panels)).iter().map(|planes| planes.row_pitch).sum();
        let transforms = words as f64 * (TRANSFORM_CYCLES / self.lanes as f64 + 4.0 * WORD as f64 / FAR_BANDWIDTH);
        let partial =
            self.chunks.map_or(0.0, |chunks| (2 * weights * chunks.div_ceil(row_parts)) as f64 / FAR_BANDWIDTH);
        parallel_cycles(
            machine,
            blocks * (products + streamed + 3.0 * VERTEX_CYCLES) + patches * transforms + partial,
            row_parts * column_parts,
        )
    }
}

impl Model for Scheme<'_> {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling {
        let (rows, panels) = (self.chunks.unwrap_or(self.bands[0] * self.bands[1]), self.columns.panels());
        let [row_parts, column_parts] =
            limits.best_split(machine, [rows, panels], |rows, columns| self.split_cycles(machine, rows, columns));
        let vertex_rows = self.patches_at_once(machine, panels.div_ceil(column_parts));
        let panel_bytes = PLANES * self.columns.words * WORD * (vertex_rows + self.chunks.map_or(0, |_| self.summed));
        let vertex_panels = machine.scratch_bytes / 2 / panel_bytes;
        let limits = Limits { vertex_rows: limits.vertex_rows.filter(|_| self.chunks.is_none()), ..*limits };
        Tiling { row_parts, column_parts, vertex_rows, vertex_panels, block_rows: MAX_BLOCK_ROWS / 2, block_depth: 0 }
            .completed(machine, self.columns, &limits)
    }

    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64 {
        self.split_cycles(machine, tiling.row_parts, tiling.column_parts)
    }

    fn bytes(&self, machine: &Machine, tiling: &Tiling) -> [usize; 2] {
        let mut largest = [0; 3];
        for Part { bands, panels, .. } in self.parts(machine, tiling) {
            let patches = self.blocks(&bands, tiling).map(|block| block.len()).max().unwrap_or(0);
            let [source, other] = self.planes(patches, &panels).map(Planes::bytes);
            let last = self
                .chunks
                .map_or(Collect::SCRATCH_BYTES, |_| PLANES * self.summed * self.columns.of(&panels).len() * WORD);
            largest = [largest[0].max(source), largest[1].max(other), largest[2].max(last)];
        }
        let shared = match self.chunks {
            None => self.weight_bytes(self.columns.panels()),
            Some(1) => 0,
            Some(chunks) => chunks * self.request.shape.result(Pass::Weights).iter().product::<usize>() * WORD,
        };
        [gemm::scratch_bytes(tiling.block_rows, self.columns.words) + largest.iter().sum::<usize>(), shared]
    }
}
