//! The vertices of Winograd's method: transform a block of patches, multiply its planes, and transform back.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_codelets::gemm::FIRST_OUTPUT;
use tilewright_codelets::gemm::winograd::{
    Fallback, FilterGradientTransform, FilterTransform, InputTransform, OutputTransform, PlaneProducts, Planes,
    RightSide,
};
use tilewright_runtime::{BufferId, DType, Kernel, Region, Result, SetKind};

use super::patches::Side;
use super::{BlockPlanes, Part, Scheme};
use crate::graph::Node;
use crate::lower::{BufferView, Lowering, ProductResults, read, write};
use crate::ops::conv::{Pass, Plan, channels_last, direct, partial::PartialGradients};
use crate::plan::{Tiling, WORD};

pub(crate) fn lower(plan: &Plan, node: &Node, operands: [BufferView; 2], lowering: &mut Lowering<'_>) -> Result {
    let scheme = Scheme::new(&plan.request, plan.method, lowering.machine.target).expect("the planner tried it");
    // Several patches read each pixel, and decoding 8-bit floats each time costs more than a wider copy.
    let mut widened = |pixels: BufferView| match pixels.dtype.is_fp8() {
        true => lowering.copy(&pixels, &channels_last(pixels.shape.len()), DType::Bf16),
        false => pixels,
    };
    let [first, second] = operands;
    let operands = [widened(first), if scheme.chunks.is_some() { widened(second) } else { second }];
    match scheme.chunks {
        Some(chunks) => scheme.lower_weights(chunks, &plan.tiling, node, operands, lowering),
        None => scheme.lower_pixels(plan, node, operands, lowering),
    }
}

/// The kernels for a run of patches, which other runs of the same pattern share.
#[derive(Clone)]
struct BlockKernels {
    input: Arc<dyn Kernel>,
    products: Arc<dyn Kernel>,
    output: Arc<dyn Kernel>,
    /// The pixels that the first such run reads and writes, and where those of its first patch start.
    pixels: [(Range<usize>, usize); 2],
}

/// The weights of the forward pass or the input's gradient. Both tensors have a row for each panel.
struct Weights {
    /// Not transformed, for the direct sums that replace results which come out infinite or NaN.
    packed: BufferView,
    /// What the products read, which `right` describes.
    factors: BufferView,
    right: RightSide,
}

impl Scheme<'_> {
    fn region(&self, scratch: BufferId, planes: Planes) -> Region {
        Region::contiguous(scratch, 0..self.bytes_of(planes))
    }

    /// The kernel that transforms some channels of patches into `planes`, and the pixels that it reads.
    fn input_transform(
        &self,
        (tensor, side): (&BufferView, Side),
        patches: &Range<usize>,
        channels: Range<usize>,
        planes: Planes,
    ) -> (InputTransform, Range<usize>) {
        let (squares, pixels) = self.patches.squares(patches, side);
        let kernel = InputTransform {
            form: self.form,
            is_gradient: side == Side::Results,
            squares: squares.into(),
            dtype: tensor.dtype,
            round: self.request.round,
            pixel_step: tensor.shape[1],
            channels,
            planes,
        };
        (kernel, pixels)
    }

    /// Where the pixels of one patch start.
    fn origin(&self, patch: usize, side: Side) -> usize {
        self.patches.squares(&(patch..patch + 1), side).1.start
    }

    fn block_kernels(
        &self,
        source: &BufferView,
        patches: &Range<usize>,
        panels: &Range<usize>,
        right: RightSide,
        outputs: &ProductResults,
    ) -> BlockKernels {
        let own = self.columns.of(panels);
        let BlockPlanes { sources, results: sums, .. } = self.block_planes(patches.len(), panels);
        let (input, read) = self.input_transform((source, Side::Sources), patches, self.channels(panels), sources);
        let (squares, written) = self.patches.squares(patches, Side::Results);
        let fallback = Fallback {
            squares: input.squares.clone(),
            layers: self.patches.layers(),
            dtype: source.dtype,
            round: self.request.round,
            pixel_step: source.shape[1],
            channels: self.channels(panels),
            panel_width: self.columns.words,
        };
        let output = OutputTransform {
            form: self.form,
            squares,
            width: own.len(),
            planes: sums,
            epilogue: outputs.epilogue.clone(),
            fallback,
            pixels_operand: FIRST_OUTPUT + outputs.operands(&written, &own).len(),
        };
        BlockKernels {
            input: Arc::new(input),
            products: Arc::new(self.plane_products(patches.len(), own.len(), sources, right, sums)),
            output: Arc::new(output),
            pixels: [
                (read, self.origin(patches.start, Side::Sources)),
                (written, self.origin(patches.start, Side::Results)),
            ],
        }
    }

    fn plane_products(
        &self,
        patches: usize,
        columns: usize,
        sources: Planes,
        right: RightSide,
        sums: Planes,
    ) -> PlaneProducts {
        let Self { form, kernel, summed: channels, .. } = *self;
        PlaneProducts { form, kernel, patches, layers: self.patches.layers(), channels, columns, sources, right, sums }
    }

    /// The summed channels that some panels need.
    fn channels(&self, panels: &Range<usize>) -> Range<usize> {
        let first = self.columns.group(panels.start) * self.summed;
        first..first + self.summed
    }

    fn prepare_weights(&self, plan: &Plan, weights: &BufferView, lowering: &mut Lowering<'_>) -> Weights {
        let direct = direct::Scheme::with_panels(self.request, &plan.geometry, self.kernel, self.columns);
        let packed = direct.expect("the direct method suits any layer").pack_weights(weights, lowering);
        let form = self.form;
        let layers = self.patches.layers();
        let words = self.columns.words;
        if self.transforms_filter_late(&lowering.machine) {
            let right = RightSide::Taps { words, block: plan.tiling.block_depth.min(self.summed) };
            return Weights { factors: packed.clone(), packed, right };
        }
        let panels = self.columns.panels();
        let pitch = self.weight_bytes(1) / WORD;
        let planes = lowering.temporary("transformed weights", DType::F32, &[panels, pitch]);
        let mut task = lowering.task("transform weights".into(), SetKind::Exchange);
        for (tile, share) in lowering.packing_shares(&packed, panels, packed.elements()) {
            let operands = vec![read(packed.rows(&share, packed.shape[1])), write(planes.rows(&share, pitch))];
            task.add(tile, FilterTransform { form, layers, length: self.summed * words }, operands);
        }
        lowering.push(task);
        Weights { packed, factors: planes, right: RightSide::Planes { words } }
    }

    fn lower_pixels(
        &self,
        plan: &Plan,
        node: &Node,
        [source, weights]: [BufferView; 2],
        lowering: &mut Lowering<'_>,
    ) -> Result {
        let tiling = &plan.tiling;
        let Weights { packed, factors, right } = self.prepare_weights(plan, &weights, lowering);
        let outputs = ProductResults::new(lowering, node, &self.request.pass.order(source.shape.len()), false);
        let scratch @ [source_scratch, product_scratch, result_scratch, filter_scratch] =
            [(); 4].map(|()| lowering.scratch());
        let mut task = lowering.task(node.op.name(), SetKind::Compute);
        let late = matches!(right, RightSide::Taps { .. })
            .then(|| Region::contiguous(filter_scratch, 0..self.late_bytes(tiling)));
        // A long signal has thousands of runs, and only a few patterns.
        let mut known = FxHashMap::default();
        for Part { tile, bands, panels, .. } in self.parts(&lowering.machine, tiling) {
            let b = factors.rows(&panels, factors.shape[1]);
            for patches in self.blocks(&bands, tiling) {
                let make = || self.block_kernels(&source, &patches, &panels, right, &outputs);
                let kernels = match self.patches.pattern(&patches) {
                    Some(pattern) => known.entry((pattern, panels.clone())).or_insert_with(make).clone(),
                    None => make(),
                };
                let moved = |(pixels, origin): (Range<usize>, usize), side: Side| {
                    let start = pixels.start + self.origin(patches.start, side) - origin;
                    start..start + pixels.len()
                };
                let [read_pixels, written_pixels] = kernels.pixels;
                let pixels = source.rows(&moved(read_pixels, Side::Sources), source.shape[1]);
                let planes = self.block_planes(patches.len(), &panels);
                let a = self.region(source_scratch, planes.sources);
                task.add_shared(tile, kernels.input, vec![read(pixels), write(a)]);

                let products = self.region(product_scratch, planes.results);
                let operands = [read(a), read(b), write(products)].into_iter().chain(late.map(write)).collect();
                task.add_shared(tile, kernels.products, operands);

                let results = Region::contiguous(result_scratch, 0..OutputTransform::SCRATCH_BYTES);
                let mut operands = vec![write(results), read(products), read(packed.rows(&panels, packed.shape[1]))];
                operands.extend(outputs.operands(&moved(written_pixels, Side::Results), &self.columns.of(&panels)));
                operands.push(read(pixels));
                task.add_shared(tile, kernels.output, operands);
            }
        }
        lowering.attribute(&mut task, scratch.into(), Some(factors.buffer));
        outputs.close(lowering, task)
    }

    fn lower_weights(
        &self,
        chunks: usize,
        tiling: &Tiling,
        node: &Node,
        [input, seed]: [BufferView; 2],
        lowering: &mut Lowering<'_>,
    ) -> Result {
        let form = self.form;
        let layers = self.patches.layers();
        let output = lowering.output(node.outputs[0], &Pass::Weights.order(input.shape.len()));
        let width = output.shape[0];
        let rows = output.elements() / output.shape[0];
        let gradients = PartialGradients::new(lowering, output, chunks, rows, width);
        let scratch @ [source_scratch, seed_scratch, product_scratch] = [(); 3].map(|()| lowering.scratch());
        let mut task = lowering.task(node.op.name(), SetKind::Compute);
        for Part { tile, chunk, bands, panels } in self.parts(&lowering.machine, tiling) {
            let own = self.columns.of(&panels);
            let sums = self.block_planes(0, &panels).weights;
            let products = self.region(product_scratch, sums);
            for (block, patches) in self.blocks(&bands, tiling).enumerate() {
                let BlockPlanes { sources, results: planes, .. } = self.block_planes(patches.len(), &panels);
                let mut transform = |scratch, (tensor, side): (&BufferView, Side), channels, planes| {
                    let (kernel, pixels) = self.input_transform((tensor, side), &patches, channels, planes);
                    let transformed = self.region(scratch, planes);
                    task.add(tile, kernel, vec![read(tensor.rows(&pixels, tensor.shape[1])), write(transformed)]);
                    transformed
                };
                let a = transform(source_scratch, (&input, Side::Sources), self.channels(&panels), sources);
                let b = transform(seed_scratch, (&seed, Side::Results), own.clone(), planes);
                let right = RightSide::Gradient { planes, resumes: block > 0 };
                task.add(
                    tile,
                    self.plane_products(patches.len(), own.len(), sources, right, sums),
                    vec![read(a), read(b), write(products)],
                );
            }
            let target = gradients.region(chunk, &own);
            task.add(
                tile,
                FilterGradientTransform { form, layers, channels: self.summed, columns: own.len(), sums },
                vec![read(products), write(target)],
            );
        }
        gradients.close(lowering, task, scratch.into());
        Ok(())
    }
}
