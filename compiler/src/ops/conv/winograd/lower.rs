//! The vertices of Winograd's method: transform a block of patches, multiply its planes, and transform back.

use std::ops::Range;
use std::sync::Arc;

use tilewright_codelets::gemm::winograd::{
    Fallback, FilterGradientTransform, FilterTransform, InputTransform, OutputTransform, PlaneProducts, Planes,
    RightSide, Square,
};

use tilewright_runtime::{BufferId, DType, Region, Result, SetKind};

use super::patches::Side;
use super::{BlockPlanes, Part, Scheme};
use crate::graph::Node;
use crate::lower::{BufferView, Lowering, ProductResults, Task, read, write};
use crate::ops::conv::{Method, Pass, Plan, channels_last, direct, partial::PartialGradients};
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

/// Patches that a vertex has transformed.
struct TransformedPatches {
    planes: Region,
    /// What it has read, and where each patch is in that.
    pixels: Region,
    squares: Arc<[Square]>,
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

    /// Adds the vertex that transforms some channels of patches into `planes`.
    fn transform_input(
        &self,
        (task, tile, scratch): (&mut Task, usize, BufferId),
        (tensor, side): (&BufferView, Side),
        patches: &Range<usize>,
        channels: Range<usize>,
        planes: Planes,
    ) -> TransformedPatches {
        let (squares, pixels) = self.patches.squares(patches, side);
        let pixel_step = tensor.shape[1];
        let transformed = TransformedPatches {
            planes: self.region(scratch, planes),
            pixels: tensor.rows(&pixels, pixel_step),
            squares: squares.into(),
        };
        let kernel = InputTransform {
            form: self.form,
            is_gradient: side == Side::Results,
            squares: transformed.squares.clone(),
            dtype: tensor.dtype,
            round: self.request.round,
            pixel_step,
            channels,
            planes,
        };
        task.add(tile, kernel, vec![read(transformed.pixels), write(transformed.planes)]);
        transformed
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
        let direct = direct::Scheme::with_kernel(self.request, Method::Direct, &plan.geometry, self.kernel);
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
        for (tile, share) in lowering.machine.partition(&[panels], packed.elements() / 2) {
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
        let form = self.form;
        let tiling = &plan.tiling;
        let Weights { packed, factors, right } = self.prepare_weights(plan, &weights, lowering);
        let outputs = ProductResults::new(lowering, node, &self.request.pass.order(source.shape.len()), false);
        let scratch @ [source_scratch, product_scratch, result_scratch, filter_scratch] =
            [(); 4].map(|()| lowering.scratch());
        let mut task = lowering.task(node.op.name(), SetKind::Compute);
        let late = matches!(right, RightSide::Taps { .. })
            .then(|| Region::contiguous(filter_scratch, 0..self.late_bytes(tiling)));
        for Part { tile, bands, panels, .. } in self.parts(&lowering.machine, tiling) {
            let own = self.columns.of(&panels);
            let b = factors.rows(&panels, factors.shape[1]);
            for patches in self.blocks(&bands, tiling) {
                let BlockPlanes { sources, results: sums, .. } = self.block_planes(patches.len(), &panels);
                let a = self.transform_input(
                    (&mut task, tile, source_scratch),
                    (&source, Side::Sources),
                    &patches,
                    self.channels(&panels),
                    sources,
                );
                let products = self.region(product_scratch, sums);
                let operands = [read(a.planes), read(b), write(products)].into_iter().chain(late.map(write)).collect();
                task.add(tile, self.plane_products(patches.len(), own.len(), sources, right, sums), operands);

                let (squares, pixels) = self.patches.squares(&patches, Side::Results);
                let results = Region::contiguous(result_scratch, 0..OutputTransform::SCRATCH_BYTES);
                let mut operands = vec![write(results), read(products), read(packed.rows(&panels, packed.shape[1]))];
                operands.extend(outputs.operands(&pixels, &own));
                let fallback = Fallback {
                    squares: a.squares,
                    layers: self.patches.layers(),
                    dtype: source.dtype,
                    round: self.request.round,
                    pixel_step: source.shape[1],
                    channels: self.channels(&panels),
                    panel_width: self.columns.words,
                };
                let kernel = OutputTransform {
                    form,
                    squares,
                    width: own.len(),
                    planes: sums,
                    epilogue: outputs.epilogue.clone(),
                    fallback,
                    pixels_operand: operands.len(),
                };
                operands.push(read(a.pixels));
                task.add(tile, kernel, operands);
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
                let a = self.transform_input(
                    (&mut task, tile, source_scratch),
                    (&input, Side::Sources),
                    &patches,
                    self.channels(&panels),
                    sources,
                );
                let b = self.transform_input(
                    (&mut task, tile, seed_scratch),
                    (&seed, Side::Results),
                    &patches,
                    own.clone(),
                    planes,
                );
                let right = RightSide::Gradient { planes, resumes: block > 0 };
                task.add(
                    tile,
                    self.plane_products(patches.len(), own.len(), sources, right, sums),
                    vec![read(a.planes), read(b.planes), write(products)],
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
