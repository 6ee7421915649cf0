//! The vertices of Winograd's method: transform a block of patches, multiply its planes, and transform back.

use std::ops::Range;
use std::sync::Arc;

use tilewright_codelets::gemm::winograd::{Collect, Expand, Fallback, Multiply, Narrow, Planes, Right, Square, Widen};

use tilewright_runtime::{BufferId, DType, Region, Result, SetKind, Target};

use super::patches::Side;
use super::{Part, Scheme};
use crate::graph::Node;
use crate::lower::{Lowering, Sink, Strided, Task, Tiling, WORD, read, write};
use crate::ops::conv::{Method, Pass, Plan, channels_last, direct, partial::PartialGradients};

pub(crate) fn lower(plan: &Plan, node: &Node, operands: [Strided; 2], lowering: &mut Lowering<'_>) -> Result {
    let scheme = Scheme::new(&plan.request, plan.method, lowering.machine.target).expect("the planner tried it");
    // Several patches read each pixel, and decoding 8-bit floats each time costs more than a wider copy.
    let mut widened = |pixels: Strided| match pixels.dtype.is_fp8() {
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
struct Expanded {
    planes: Region,
    /// What it has read, and where each patch is in that.
    pixels: Region,
    squares: Arc<[Square]>,
}

/// The weights of the forward pass or the input's gradient. Both tensors have a row for each panel.
struct Weights {
    /// Not transformed, for the direct sums that replace lost results.
    packed: Strided,
    /// What the products read, which `right` describes.
    factors: Strided,
    right: Right,
}

impl Scheme<'_> {
    fn region(&self, scratch: BufferId, planes: Planes) -> Region {
        Region::contiguous(scratch, 0..self.bytes_of(planes))
    }

    /// Adds the vertex that transforms some channels of patches into `planes`.
    fn expand(
        &self,
        (task, tile, scratch): (&mut Task, usize, BufferId),
        (tensor, side): (&Strided, Side),
        patches: &Range<usize>,
        channels: Range<usize>,
        planes: Planes,
    ) -> Expanded {
        let (squares, pixels) = self.patches.squares(patches, side);
        let pixel_step = tensor.shape[1];
        let expanded = Expanded {
            planes: self.region(scratch, planes),
            pixels: tensor.rows(&pixels, pixel_step),
            squares: squares.into(),
        };
        let kernel = Expand {
            form: self.form,
            is_gradient: side == Side::Results,
            squares: expanded.squares.clone(),
            dtype: tensor.dtype,
            round: self.request.round,
            pixel_step,
            channels,
            planes,
        };
        task.add(tile, kernel, vec![read(expanded.pixels), write(expanded.planes)]);
        expanded
    }

    /// The summed channels that some panels need.
    fn channels(&self, panels: &Range<usize>) -> Range<usize> {
        let first = self.columns.group(panels.start) * self.summed;
        first..first + self.summed
    }

    fn prepare_weights(&self, plan: &Plan, weights: &Strided, lowering: &mut Lowering<'_>) -> Weights {
        let target = Target { bf16_pairs: false, ..lowering.machine.target };
        let direct = direct::Scheme::new(self.request, Method::Direct, &plan.geometry, target);
        let packed = direct.expect("the direct method suits any layer").pack_weights(weights, lowering);
        let (form, layers, words) = (self.form, self.patches.layers(), self.columns.words);
        if self.widens_late(&lowering.machine) {
            let right = Right::Taps { words, block: plan.tiling.block_depth.min(self.summed) };
            return Weights { factors: packed.clone(), packed, right };
        }
        let (panels, pitch) = (self.columns.panels(), self.weight_bytes(1) / WORD);
        let planes = lowering.temporary("transformed weights", DType::F32, &[panels, pitch]);
        let mut task = lowering.task("transform weights".into(), SetKind::Exchange);
        for (tile, share) in lowering.machine.deal(&[panels], packed.elements() / 2) {
            let operands = vec![read(packed.rows(&share, packed.shape[1])), write(planes.rows(&share, pitch))];
            task.add(tile, Widen { form, layers, length: self.summed * words }, operands);
        }
        lowering.push(task);
        Weights { packed, factors: planes, right: Right::Planes { words } }
    }

    fn lower_pixels(
        &self,
        plan: &Plan,
        node: &Node,
        [source, weights]: [Strided; 2],
        lowering: &mut Lowering<'_>,
    ) -> Result {
        let (form, tiling) = (self.form, &plan.tiling);
        let Weights { packed, factors, right } = self.prepare_weights(plan, &weights, lowering);
        let sink = Sink::new(lowering, node, &self.request.pass.order(source.shape.len()), false);
        let (scratch, mut task) =
            ([(); 4].map(|()| lowering.scratch()), lowering.task(node.op.name(), SetKind::Compute));
        let late =
            matches!(right, Right::Taps { .. }).then(|| Region::contiguous(scratch[3], 0..self.late_bytes(tiling)));
        for Part { tile, bands, panels, .. } in self.parts(&lowering.machine, tiling) {
            let (own, b) = (self.columns.of(&panels), factors.rows(&panels, factors.shape[1]));
            for patches in self.blocks(&bands, tiling) {
                let [sources, sums, _] = self.scratch(patches.len(), &panels);
                let a = self.expand(
                    (&mut task, tile, scratch[0]),
                    (&source, Side::Sources),
                    &patches,
                    self.channels(&panels),
                    sources,
                );
                let (sizes, products) =
                    ([patches.len(), self.patches.layers(), self.summed, own.len()], self.region(scratch[1], sums));
                let operands = [read(a.planes), read(b), write(products)].into_iter().chain(late.map(write)).collect();
                task.add(tile, Multiply { form, sizes, sources, right, sums }, operands);

                let (squares, pixels) = self.patches.squares(&patches, Side::Results);
                let results = Region::contiguous(scratch[2], 0..Collect::SCRATCH_BYTES);
                let mut operands = vec![write(results), read(products), read(packed.rows(&panels, packed.shape[1]))];
                operands.extend(sink.operands(&pixels, &own));
                let fallback = Fallback {
                    squares: a.squares,
                    layers: self.patches.layers(),
                    dtype: source.dtype,
                    round: self.request.round,
                    pixel_step: source.shape[1],
                    channels: self.channels(&panels),
                    panel_width: self.columns.words,
                };
                let kernel = Collect {
                    form,
                    squares,
                    width: own.len(),
                    planes: sums,
                    finish: sink.finish.clone(),
                    fallback,
                    pixels_operand: operands.len(),
                };
                operands.push(read(a.pixels));
                task.add(tile, kernel, operands);
            }
        }
        lowering.attribute(&mut task, scratch.into(), Some(factors.buffer));
        sink.close(lowering, task)
    }

    fn lower_weights(
        &self,
        chunks: usize,
        tiling: &Tiling,
        node: &Node,
        [input, seed]: [Strided; 2],
        lowering: &mut Lowering<'_>,
    ) -> Result {
        let (form, layers) = (self.form, self.patches.layers());
        let output = lowering.output(node.outputs[0], &Pass::Weights.order(input.shape.len()));
        let (width, rows) = (output.shape[0], output.elements() / output.shape[0]);
        let gradients = PartialGradients::new(lowering, output, [chunks, rows, width]);
        let (scratch, mut task) =
            ([(); 3].map(|()| lowering.scratch()), lowering.task(node.op.name(), SetKind::Compute));
        for Part { tile, chunk, bands, panels } in self.parts(&lowering.machine, tiling) {
            let (own, [.., sums]) = (self.columns.of(&panels), self.scratch(0, &panels));
            let products = self.region(scratch[2], sums);
            for (block, patches) in self.blocks(&bands, tiling).enumerate() {
                let [sources, planes, _] = self.scratch(patches.len(), &panels);
                let a = self.expand(
                    (&mut task, tile, scratch[0]),
                    (&input, Side::Sources),
                    &patches,
                    self.channels(&panels),
                    sources,
                );
                let b =
                    self.expand((&mut task, tile, scratch[1]), (&seed, Side::Results), &patches, own.clone(), planes);
                let (sizes, right) =
                    ([patches.len(), layers, self.summed, own.len()], Right::Gradient { planes, resumes: block > 0 });
                task.add(
                    tile,
                    Multiply { form, sizes, sources, right, sums },
                    vec![read(a.planes), read(b.planes), write(products)],
                );
            }
            let target = gradients.region(chunk, &own);
            task.add(
                tile,
                Narrow { form, sizes: [layers, self.summed, own.len()], sums },
                vec![read(products), write(target)],
            );
        }
        gradients.close(lowering, task, scratch.into());
        Ok(())
    }
}
