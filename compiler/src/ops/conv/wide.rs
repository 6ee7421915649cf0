//! Convolutions of `f64` and of integers. They have one method, and no gradient.

use serde::{Deserialize, Serialize};
use tilewright_codelets::gemm::wide::{BLOCK_DEPTH, TILE_COLUMNS, WideProduct};
use tilewright_codelets::gemm::{Job, Panel, Segment};
use tilewright_runtime::{Result, SetKind};

use super::direct::in_words;
use super::geometry::Class;
use super::{ConvShape, Geometry, Pass, channels_last};
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Lowering, read, write};
use crate::ops::Operator;
use crate::passes::layout::Layouts;

/// The forward pass, or the input's gradient, which is the transposed convolution.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::ops) struct WideConv {
    shape: ConvShape,
    is_transposed: bool,
}

impl Graph {
    /// A convolution of `f64`, or of integers of 32 or 64 bits, which wrap around. If it `is_transposed`, it takes
    /// `source` from the output of `shape` to the input.
    pub fn wide_conv(&mut self, shape: ConvShape, is_transposed: bool, source: Value, weights: Value) -> Result<Value> {
        let dtype = self.wide_type(source, weights)?;
        let op = WideConv { shape, is_transposed };
        self.check_conv_operands(&op.shape, op.pass(), [source, weights])?;
        let shape = op.shape.result(op.pass());
        self.apply(op, &[source, weights], Type { dtype, shape })
    }
}

impl WideConv {
    fn pass(&self) -> Pass {
        if self.is_transposed { Pass::Input } else { Pass::Forward }
    }
}

impl Operator for WideConv {
    fn name(&self) -> String {
        if self.is_transposed { "wide transposed conv" } else { "wide conv" }.into()
    }

    fn flops(&self, _: &Node, _: &Graph) -> f64 {
        self.shape.flops()
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        let rank = self.shape.axes.len() + 2;
        layouts.prefer(node.inputs[0], channels_last(rank));
        layouts.prefer(node.inputs[1], Pass::Weights.order(rank));
        layouts.prefer(node.outputs[0], channels_last(rank));
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let &ConvShape { batch, groups, input_channels, output_channels, ref axes } = &self.shape;
        let order = channels_last(axes.len() + 2);
        if node.inputs.iter().any(|&input| lowering.graph.ty(input).elements() == 0) {
            lowering.zeros(node.outputs[0], &order);
            return Ok(());
        }
        let source = lowering.dense(node.inputs[0], &order);
        let weights = lowering.dense(node.inputs[1], &Pass::Weights.order(order.len()));
        let result = lowering.output(node.outputs[0], &order);

        // The weights are a matrix for each tap, with a row for each input channel of a group.
        let row = groups * output_channels;
        let geometry = if self.is_transposed { Geometry::backward(axes) } else { Geometry::forward(axes) };
        let summed = if self.is_transposed { output_channels } else { input_channels };
        let produced = if self.is_transposed { input_channels } else { output_channels };
        let (b_step, column_step) = if self.is_transposed { (1, row) } else { (row, 1) };
        let pixel_step = groups * summed;
        let panel =
            |group| Panel { a: group * summed, b: group * output_channels, column: group * produced, width: produced };
        let job = |class: &Class| {
            let segments = class.taps().map(|tap| Segment {
                a: tap.offset * pixel_step as isize,
                a_step: 1,
                b: tap.index * input_channels * row,
                b_step,
                length: summed,
            });
            let panels = (0..groups).map(panel).collect();
            Job::new(in_words(&class.runs, pixel_step), &Vec::from_iter(segments), panels, BLOCK_DEPTH)
        };

        let strips = result.elements() / produced * produced.div_ceil(TILE_COLUMNS);
        let cycles = strips.saturating_mul(summed).saturating_mul(geometry.mean_taps().ceil() as usize);
        let channels = groups * produced;
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, pixels) in lowering.machine.partition(&[&[batch], &result.shape[2..]].concat(), cycles) {
            let (classes, sources) = geometry.classes(&pixels);
            let kernel = WideProduct { dtype: result.dtype, jobs: classes.iter().map(job).collect(), column_step };
            let operands = vec![
                read(source.rows(&sources, pixel_step)),
                read(weights.whole()),
                write(result.block(&pixels, &(0..channels), channels)),
            ];
            task.add(tile, kernel, operands);
        }
        lowering.push(task);
        Ok(())
    }
}
