//! Plans Winograd's method, for all three passes. The grid of patches is anchored to the tensor.

mod lower;
mod patches;

use std::ops::Range;

pub(super) use lower::lower;
use patches::Patches;
use tilewright_codelets::gemm::winograd::{Form, OutputTransform, PlaneProducts, Planes};
use tilewright_codelets::gemm::{MicroKernel, VectorAxis};
use tilewright_codelets::long_sum::MAX_UNCUT_STEPS;
use tilewright_runtime::Target;
use tilewright_runtime::simd::MAX_LANES;

use super::{Axis, Method, Pass, Request};
use crate::Machine;
use crate::machine::{blocks, evenly, split};
use crate::plan::{
    Columns, FAR_BANDWIDTH, Footprint, Limits, Model, Tiling, VERTEX_CYCLES, WORD, most_chunks, parallel_cycles,
};

/// The weights' gradient has chunks of at least so many pixels.
const MIN_CHUNK_PIXELS: usize = 768;
/// Up to so many patches, large weights are transformed as they are used.
const FEW_PATCHES: usize = 32;
/// Along one axis, so are planes of more bytes than this. Their transform is slight, and they would triple the memory.
const LARGE_LINE_BYTES: usize = 1 << 20;
/// The cycles that one vector of one plane takes to be transformed.
const TRANSFORM_CYCLES: f64 = 2.8;

/// Whether the planner may choose the method by itself.
///
/// Every sum must have enough terms of its own to cover the rounding errors of its neighbours'. And no bit of a causal
/// layer's result may depend on a later step. F(2, 3) reads only each result's own window, but the wide forms round
/// with all pixels of a patch. A window that is not centred may be causal, even without padding, since the padding or
/// a stream's history may have been joined on before. So the wide forms take only centred windows.
pub(crate) fn is_suitable(Request { shape, pass, .. }: &Request, method: Method) -> bool {
    let suits = |axis: &Axis| {
        let window = axis.window;
        let span = window.kernel.dilation.saturating_mul(axis.kernel.saturating_sub(1));
        let needs_centre = method == Method::WideWinograd && *pass != Pass::Weights;
        let allowed = if needs_centre { span / 2..=span / 2 } else { 0..=span };
        let is_padded_well = axis.layer_padding().iter().all(|padding| allowed.contains(padding));
        axis.input.min(axis.output) / window.kernel.dilation >= 6 && is_padded_well && window.kernel.padding == [0; 2]
    };
    shape.input_channels.min(shape.output_channels) >= 16 && shape.axes.iter().rev().take(2).all(suits)
}

/// One pass by Winograd's method.
pub(crate) struct Scheme<'a> {
    request: &'a Request,
    form: Form,
    patches: Patches,
    /// The channels in a group that are summed; for the weights' gradient, those of the input.
    summed: usize,
    columns: Columns,
    kernel: &'static MicroKernel,
    /// For the weights' gradient, the chunks of patches that are summed apart.
    chunks: Option<usize>,
}

/// Where the planes of a block of patches lie in scratch memory.
struct BlockPlanes {
    sources: Planes,
    /// The results, or their gradient.
    results: Planes,
    /// The sums of the weights' gradient.
    weights: Planes,
}

/// The bands, and the panels of one group, that one tile takes in turn.
struct Part {
    tile: usize,
    chunk: usize,
    bands: Range<usize>,
    panels: Range<usize>,
}

impl<'a> Scheme<'a> {
    pub fn new(request: &'a Request, method: Method, target: Target) -> Option<Self> {
        let shape = &*request.shape;
        let pass = request.pass;
        let forms: &[Form] =
            if method == Method::Winograd { &[Form::Square2] } else { &[Form::Square4, Form::Line3, Form::Line5] };
        let (form, patches) = forms.iter().find_map(|&form| Some((form, Patches::new(shape, pass, form)?)))?;
        let summed = shape.summed_channels(pass);
        let produced = shape.produced_channels(pass);
        let pixels = patches.count() * form.results().iter().product::<usize>();
        let for_precision = patches.count().div_ceil(MAX_UNCUT_STEPS).next_power_of_two();
        let weights = shape.result(Pass::Weights).iter().product();
        let for_cores = most_chunks(pixels, MIN_CHUNK_PIXELS, weights);
        let count = for_cores.max(for_precision).min(patches.bands().iter().product()).max(1);
        // The planes stay in `f32` whatever the operands are rounded to. Transformed values need more bits than their
        // sources, and in bf16 the results would be off by up to a hundred times the tolerance of a convolution.
        let kernel = MicroKernel::for_f32(target);
        let columns = Columns::new(kernel, VectorAxis::Columns, shape.groups, produced);
        let chunks = (pass == Pass::Weights).then(|| 1 << count.ilog2());
        Some(Self { request, form, patches, summed, columns, kernel, chunks })
    }

    /// The terms of one plane's sum; for the weights' gradient, its rows.
    fn depth(&self) -> usize {
        self.patches.layers() * self.summed
    }

    fn parts(&self, machine: &Machine, tiling: &Tiling) -> Vec<Part> {
        let count = self.chunks.unwrap_or(tiling.row_parts);
        let mut parts = Vec::new();
        for (chunk, bands) in split(&self.patches.bands(), count).enumerate().filter(|(_, bands)| !bands.is_empty()) {
            for (column_part, panels) in evenly(0..self.columns.panels(), tiling.column_parts).enumerate() {
                let tile = machine.tile(
                    chunk * tiling.row_parts / count * tiling.column_parts + column_part,
                    tiling.row_parts * tiling.column_parts,
                );
                let runs = self.columns.by_group(&panels).flat_map(|panels| blocks(panels, tiling.vertex_panels));
                parts.extend(runs.map(|panels| Part { tile, chunk, bands: bands.clone(), panels }));
            }
        }
        parts
    }

    /// The patches of some bands, numbered line by line, in the runs that one vertex takes.
    fn blocks(&self, bands: &Range<usize>, tiling: &Tiling) -> impl Iterator<Item = Range<usize>> {
        let patches = self.patches.of_bands(bands);
        // Partial micro-tiles are slower, so a run has whole ones if it can.
        let length = patches
            .len()
            .div_ceil(patches.len().div_ceil(tiling.vertex_rows))
            .next_multiple_of(self.kernel.tile.rows)
            .min(tiling.vertex_rows);
        patches.clone().step_by(length).map(move |first| first..patches.end.min(first + length))
    }

    /// Where so many rows of so many elements lie in each plane.
    fn planes(&self, rows: usize, elements: usize) -> Planes {
        // Odd numbers of rows, and of cache lines in a long row, keep the planes out of each other's cache sets.
        let row_pitch = match elements >= 4 * MAX_LANES {
            true => (elements.div_ceil(MAX_LANES) | 1) * MAX_LANES,
            false => elements.next_multiple_of(self.kernel.lanes),
        };
        Planes { row_pitch, pitch: (rows | 1) * row_pitch }
    }

    fn block_planes(&self, patches: usize, panels: &Range<usize>) -> BlockPlanes {
        let columns = self.columns.of(panels).len();
        BlockPlanes {
            sources: self.planes(patches * self.patches.layers(), self.summed),
            results: self.planes(patches, columns),
            weights: self.planes(self.depth(), columns),
        }
    }

    fn bytes_of(&self, planes: Planes) -> usize {
        self.form.planes() * planes.pitch * WORD
    }

    /// The words that one patch takes in the planes of the sources and of the results.
    fn patch_words(&self, panels: usize) -> usize {
        let panels = panels.min(self.columns.panels_per_group());
        self.form.planes()
            * (self.patches.layers() * self.summed.next_multiple_of(self.kernel.lanes) + panels * self.columns.words)
    }

    fn weight_bytes(&self, panels: usize) -> usize {
        self.form.planes() * self.depth() * panels * self.columns.words * WORD
    }

    /// Whether the weights are transformed as they are used. For few patches, that is cheaper than reading their larger
    /// planes from beyond the cache.
    fn transforms_filter_late(&self, machine: &Machine) -> bool {
        let bytes = self.weight_bytes(self.columns.panels());
        let has_few_patches = bytes > 2 * machine.l2_bytes && self.patches.count() <= FEW_PATCHES;
        let is_large_line = bytes > LARGE_LINE_BYTES && matches!(self.form, Form::Line3 | Form::Line5);
        self.chunks.is_none() && (has_few_patches || is_large_line)
    }

    /// The scratch memory for weights that are transformed as they are used.
    fn late_bytes(&self, tiling: &Tiling) -> usize {
        self.form.planes() * PlaneProducts::block_pitch(tiling.block_depth.min(self.summed), self.columns.words) * WORD
    }

    fn patches_at_once(&self, machine: &Machine, panels: usize) -> usize {
        let bytes = self.patch_words(panels) * WORD;
        let cache = machine.l2_bytes;
        // Every block reads the weights, or the sums of their gradient, anew.
        let least = match self.chunks {
            None if self.weight_bytes(panels) <= 2 * cache && !self.transforms_filter_late(machine) => 4,
            _ => 10,
        };
        ((cache / 3 / bytes / self.kernel.tile.rows).clamp(least, 16) * self.kernel.tile.rows)
            .min(machine.scratch_bytes / 2 / bytes)
            .max(1)
    }

    fn split_cycles(&self, machine: &Machine, row_parts: usize, column_parts: usize) -> f64 {
        let bands = self.patches.bands().iter().product::<usize>();
        let panels = self.columns.panels().div_ceil(column_parts);
        let patches = self.patches.count() as f64 * bands.div_ceil(row_parts) as f64 / bands as f64;
        let blocks = (patches / self.patches_at_once(machine, panels) as f64).ceil();
        let block = patches / blocks;
        let depth = self.depth() as f64;
        let groups = panels.div_ceil(self.columns.panels_per_group()) as f64;
        let [rows, steps] = if self.chunks.is_some() { [depth, block] } else { [block, depth] };
        let products =
            (self.form.planes() * panels) as f64 * (self.columns.panel_cycles(self.kernel, rows, steps) + 30.0);
        let weights = self.weight_bytes(panels) as f64;
        let word_cycles = TRANSFORM_CYCLES / self.kernel.lanes as f64 + WORD as f64 / FAR_BANDWIDTH;
        let all_weights = self.weight_bytes(self.columns.panels());
        // The products hide most of the wait for weights that are in some cache.
        let with_weights = match all_weights {
            _ if self.transforms_filter_late(machine) => products + weights / WORD as f64 * word_cycles / 2.0,
            _ if all_weights < machine.l2_bytes => products + weights / FAR_BANDWIDTH / 8.0,
            _ if all_weights < machine.l3_bytes => products + weights / FAR_BANDWIDTH / 2.0,
            _ => products + weights / machine.bandwidth(usize::MAX),
        };
        let transforms = patches * groups * self.patch_words(panels) as f64 * word_cycles;
        let sums = self.chunks.map_or(0.0, |chunks| 2.0 * weights * chunks.div_ceil(row_parts) as f64 / FAR_BANDWIDTH);
        let part = blocks * (with_weights + 3.0 * groups * VERTEX_CYCLES) + transforms + sums;
        parallel_cycles(machine, part, row_parts * column_parts)
    }
}

impl Model for Scheme<'_> {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling {
        let rows = self.chunks.unwrap_or(self.patches.bands().iter().product());
        let panels = self.columns.panels();
        let [row_parts, column_parts] =
            limits.best_split(machine, [rows, panels], |rows, columns| self.split_cycles(machine, rows, columns));
        let vertex_rows = self.patches_at_once(machine, panels.div_ceil(column_parts));
        let row_bytes = self.form.planes() * self.columns.words * WORD;
        let vertex_panels =
            machine.scratch_bytes / 2 / (row_bytes * (vertex_rows + self.chunks.map_or(0, |_| self.depth())));
        let depth = (machine.l2_bytes.min(machine.scratch_bytes) / 3 * 2 / row_bytes).max(1);
        let limits = Limits { block_depth: limits.block_depth.or(Some(1 << depth.ilog2())), ..*limits };
        Tiling { row_parts, column_parts, vertex_rows, vertex_panels, block_rows: vertex_rows, block_depth: 0 }
            .completed(machine, self.columns, &limits)
    }

    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64 {
        self.split_cycles(machine, tiling.row_parts, tiling.column_parts)
    }

    fn footprint(&self, machine: &Machine, tiling: &Tiling) -> Footprint {
        let mut sources = 0;
        let mut results = 0;
        let mut sums = 0;
        for Part { bands, panels, .. } in self.parts(machine, tiling) {
            let patches = self.blocks(&bands, tiling).map(|block| block.len()).max().unwrap_or(0);
            let own = self.block_planes(patches, &panels);
            sources = sources.max(self.bytes_of(own.sources));
            results = results.max(self.bytes_of(own.results));
            sums = sums.max(self.bytes_of(own.weights));
        }
        let weights = self.request.shape.result(Pass::Weights);
        let planes = self.weight_bytes(self.columns.panels());
        let [rest, shared] = match self.chunks {
            None if self.transforms_filter_late(machine) => [
                OutputTransform::SCRATCH_BYTES + self.late_bytes(tiling),
                planes / self.form.planes() * self.form.taps().iter().product::<usize>(),
            ],
            None => [OutputTransform::SCRATCH_BYTES, planes],
            Some(1) => [sums, 0],
            Some(chunks) => [sums, chunks * weights.iter().product::<usize>() * WORD],
        };
        Footprint { tile_bytes: sources + results + rest, shared_bytes: shared }
    }
}
