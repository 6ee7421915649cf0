//! Pooling of boxes whose places come from data.

use serde::{Deserialize, Serialize};
use tilewright_codelets::roi_align;
pub use tilewright_codelets::roi_align::Sampling;
use tilewright_runtime::{DType, Region, Result, SetKind, fail};

use super::conv::channels_last;
use super::index::IndexCheck;
use super::{Operator, Primitive};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Lowering, read, write};
use crate::passes::layout::Layouts;

/// Roughly the cycles that one vector of a bin takes.
const CYCLES_PER_VECTOR: usize = 30;

/// Takes the images, the boxes and the image of each box, and gives the bins. As a gradient, it takes that of the bins
/// first, and gives that of the images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RoiAlign {
    sampling: Sampling,
    check: IndexCheck,
    is_gradient: bool,
}

impl Graph {
    /// Pools each of `boxes`, `[left, top, right, bottom]`, from the image that `indices` names, into
    /// `[boxes, channels, rows, columns]`.
    pub fn roi_align(&mut self, images: Value, boxes: Value, indices: Value, sampling: Sampling) -> Result<Value> {
        self.check_float(images)?;
        self.check_float(boxes)?;
        let check = self.index_check("roi_align", indices, "images")?;
        let shapes = [images, boxes, indices].map(|value| self.shape(value));
        let shape = match shapes {
            [&[_, channels, height, width], &[count, 4], &[own]] if own == count && height * width > 0 => {
                [count, channels, sampling.bins[0], sampling.bins[1]]
            }
            _ => fail!(
                Graph,
                "it needs images of rank 4 with a pixel, boxes of [n, 4] and n indices, but the shapes are {shapes:?}"
            ),
        };
        if !sampling.scale.is_finite() {
            fail!(Graph, "the scale is {}, but must be finite", sampling.scale);
        }
        let inputs = [self.cast(images, DType::F32)?, self.cast(boxes, DType::F32)?, indices];
        let op = RoiAlign { sampling, check, is_gradient: false };
        let bins = self.apply(op, &inputs, Type::new(DType::F32, &shape))?;
        self.cast(bins, self.dtype(images))
    }
}

impl Operator for RoiAlign {
    fn name(&self) -> String {
        if self.is_gradient { "roi_align gradient" } else { "roi_align" }.into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        (!self.is_gradient).then_some(Primitive::RoiAlign(self.sampling))
    }

    fn is_fallible(&self) -> bool {
        true
    }

    /// A mean is linear in the images, so each of the two directions is the gradient of the other.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let location = backward.node.location;
        if backward.wanted[1] {
            fail!(Graph, "roi_align at {location} has no derivative by its boxes: `.detach()` them");
        }
        if self.sampling.takes_maximum {
            fail!(Graph, "roi_align at {location} has no derivative where it takes maxima");
        }
        let seed = backward.graph.cast(backward.seed(), DType::F32)?;
        let inputs = [seed, backward.input(1)?, backward.input(2)?];
        let ty = backward.graph.ty(backward.node.inputs[0]).clone();
        let op = Self { is_gradient: !self.is_gradient, ..self.clone() };
        Ok(vec![Some(backward.graph.apply(op, &inputs, ty)?), None, None])
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.prefer(node.inputs[0], channels_last(4));
        layouts.prefer(node.outputs[0], channels_last(4));
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let source = lowering.dense(node.inputs[0], &channels_last(4));
        let [boxes, indices] = [1, 2].map(|index| lowering.dense_row_major(node.inputs[index]));
        let target = lowering.output(node.outputs[0], &channels_last(4));
        if target.elements() == 0 {
            return Ok(());
        }
        let (images, bins) = if self.is_gradient { (&target, &source) } else { (&source, &target) };
        let channels = images.shape[1];
        let kernel = |first_box: usize, gradient_channels| roi_align::RoiAlign {
            sampling: self.sampling,
            images: self.check.indices(images.shape[0], first_box),
            field: [images.shape[2], images.shape[3]],
            channels,
            gradient_channels,
        };
        let scratch = Region::contiguous(lowering.scratch(), 0..kernel(0, None).scratch_bytes());
        let lanes = lowering.machine.lanes();
        let vectors = channels.div_ceil(lanes);
        let cycles = bins.elements() / channels * (vectors + 2) * CYCLES_PER_VECTOR;
        let mut task = lowering.task(self.name(), SetKind::Compute).fallible();
        if self.is_gradient {
            // Boxes overlap, so tiles share out the channels. Each sum then keeps the order of the boxes.
            for (tile, part) in lowering.machine.partition(&[vectors], cycles) {
                let part = part.start * lanes..channels.min(part.end * lanes);
                let sums = target.block(&(0..target.elements() / channels), &part, channels);
                let operands =
                    vec![write(scratch), read(source.whole()), read(boxes.whole()), read(indices.whole()), write(sums)];
                task.add(tile, kernel(0, Some(part)), operands);
            }
        } else {
            for (tile, part) in lowering.machine.partition(&indices.shape, cycles) {
                let operands = vec![
                    write(scratch),
                    read(source.whole()),
                    read(boxes.rows(&part, 4)),
                    read(indices.rows(&part, 1)),
                    write(target.rows(&part, target.shape[1..].iter().product())),
                ];
                task.add(tile, kernel(part.start, None), operands);
            }
        }
        lowering.push(task);
        Ok(())
    }
}
