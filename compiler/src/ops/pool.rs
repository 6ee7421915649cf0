//! Max and mean pooling.

use crate::ops::Primitive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::Op;
use tilewright_codelets::max_pool::{self, PoolPass};
use tilewright_codelets::rows::Class;
use tilewright_runtime::{DType, Result, SetKind, fail};

use super::Operator;
use super::conv::{Axis, Conv, ConvShape, Geometry, Pass, Window, channels_last};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Lowering, read, write};
use crate::passes::layout::Layouts;

/// Gives the maxima and the winning taps; or takes the maxima's gradient and those taps, and gives the input's.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MaxPool {
    axes: Vec<Axis>,
    is_gradient: bool,
}

impl Graph {
    /// The pooling as a depthwise convolution.
    fn pool_shape(&self, value: Value, kernel: &[usize], windows: &[Window]) -> Result<ConvShape> {
        self.check_float(value)?;
        let shape = self.shape(value);
        if shape.len() < 3 {
            fail!(Graph, "pooling needs a batch, channels and at least one more axis, but the shape is {shape:?}");
        }
        if shape.len() != kernel.len() + 2 || kernel.len() != windows.len() {
            fail!(
                Graph,
                "a window of {kernel:?} needs a batch, channels and {} more axes, not {shape:?}",
                kernel.len()
            );
        }
        ConvShape::new(shape, &[&[shape[1], 1], kernel].concat(), shape[1], windows)
    }

    /// The largest element of each window. Padding never wins.
    pub fn max_pool(&mut self, value: Value, kernel: &[usize], windows: &[Window]) -> Result<Value> {
        let shape = self.pool_shape(value, kernel, windows)?;
        let dtype = self.dtype(value);
        if let Some(axis) =
            shape.axes.iter().find(|axis| axis.window.input.padding.iter().any(|&padding| padding >= axis.kernel))
        {
            let padding = axis.window.input.padding;
            let kernel = axis.kernel;
            fail!(Graph, "the padding {padding:?} must be less than the window's size, {kernel}");
        }
        let winners = if kernel.iter().product::<usize>() <= 256 { DType::U8 } else { DType::F32 };
        let outputs = [dtype, winners].map(|dtype| Type::new(dtype, &shape.result(Pass::Forward)));
        Ok(self.add(Arc::new(MaxPool { axes: shape.axes, is_gradient: false }), &[value], outputs.into(), &[])?[0])
    }

    /// The mean of each window. Padding counts as zeros.
    pub fn mean_pool(&mut self, value: Value, kernel: &[usize], windows: &[Window]) -> Result<Value> {
        let shape = self.pool_shape(value, kernel, windows)?;
        let dtype = self.dtype(value);
        let ones = self.fill(Op::Constant(1f32.to_bits()), DType::F32, &shape.result(Pass::Weights))?;
        let sums = self.conv(Conv::new(shape, Pass::Forward, DType::F32), [value, ones], DType::F32)?;
        self.divided(sums, kernel.iter().product(), dtype)
    }
}

impl Operator for MaxPool {
    fn name(&self) -> String {
        if self.is_gradient { "max_pool gradient" } else { "max_pool" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        (!self.is_gradient).then_some(Primitive::MaxPool(&self.axes))
    }

    fn varies(&self, inputs: &[bool], results: usize) -> Vec<bool> {
        (0..results).map(|result| result == 0 && inputs[0]).collect()
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if self.is_gradient {
            return backward.no_second_derivative("max_pool");
        }
        let seed = backward.seed();
        let node = backward.node;
        let graph = &mut *backward.graph;
        let op = Self { axes: self.axes.clone(), is_gradient: true };
        let ty = Type::new(graph.dtype(seed), graph.shape(node.inputs[0]));
        Ok(vec![Some(graph.apply(op, &[seed, node.outputs[1]], ty)?)])
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        node.inputs
            .iter()
            .chain(&node.outputs)
            .for_each(|&value| layouts.prefer(value, channels_last(self.axes.len() + 2)));
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = channels_last(self.axes.len() + 2);
        let source = lowering.dense(node.inputs[0], &order);
        let target = lowering.output(node.outputs[0], &order);
        let (geometry, pass, winners) = if self.is_gradient {
            (Geometry::backward(&self.axes), PoolPass::Gradient, Some(lowering.dense(node.inputs[1], &order)))
        } else if lowering.is_used(node.outputs[1]) {
            (Geometry::forward(&self.axes), PoolPass::MaximaAndWinners, Some(lowering.output(node.outputs[1], &order)))
        } else {
            (Geometry::forward(&self.axes), PoolPass::Maxima, None)
        };
        let channels = target.shape[1];
        let sizes = super::without(&target.shape, 1);
        let vectors = target.elements() / channels * channels.div_ceil(lowering.machine.lanes());
        let winner_dtype = winners.as_ref().map_or(DType::U8, |winners| winners.dtype);
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, pixels) in lowering.machine.partition(&sizes, vectors * (4 + 3 * geometry.mean_taps() as usize)) {
            let (classes, sources) = geometry.classes(&pixels);
            let classes =
                classes.into_iter().map(|class| Class { taps: class.taps().collect(), runs: class.runs }).collect();
            let mut operands = vec![read(source.rows(&sources, channels)), write(target.rows(&pixels, channels))];
            operands.extend(winners.as_ref().map(|winners| match self.is_gradient {
                true => read(winners.rows(&sources, channels)),
                false => write(winners.rows(&pixels, channels)),
            }));
            task.add(tile, max_pool::MaxPool { classes, channels, dtype: target.dtype, winner_dtype, pass }, operands);
        }
        lowering.push(task);
        Ok(())
    }
}
