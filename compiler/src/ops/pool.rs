//! Max and mean pooling.

use crate::ops::Primitive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::expr::Op;
use tilewright_codelets::rows::{Class, Windows};
use tilewright_runtime::{DType, Result, fail};

use super::Operator;
use super::conv::{Axis, Conv, ConvShape, Geometry, Pass, Window, channels_last};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::Lowering;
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

    /// The largest element of each window, of floats or of `u8`. Padding never wins.
    pub fn max_pool(&mut self, value: Value, kernel: &[usize], windows: &[Window]) -> Result<Value> {
        if self.dtype(value) != DType::U8 {
            self.check_float(value)?;
        }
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
        self.check_float(value)?;
        let shape = self.pool_shape(value, kernel, windows)?;
        let dtype = self.dtype(value);
        let ones = self.fill(Op::Constant(1f32.to_bits()), DType::F32, &shape.result(Pass::Weights))?;
        let sums = self.conv(Conv::new(shape, Pass::Forward, DType::F32), [value, ones], DType::F32)?;
        self.divided(sums, kernel.iter().product(), dtype)
    }
}

impl MaxPool {
    /// The element of `field` at the winning tap of each window.
    fn at_winners(&self, graph: &mut Graph, field: Value, winners: Value) -> Result<Value> {
        // For each result and tap, the position that it reads in a channel.
        let mut sources = vec![vec![0]];
        for axis in &self.axes {
            let extended = |outer: &Vec<usize>, output: usize| {
                let mut own = vec![0; axis.kernel];
                axis.taps(output).for_each(|(tap, input)| own[tap] = input);
                outer.iter().flat_map(|start| own.iter().map(move |input| start * axis.input + input)).collect()
            };
            sources = sources.iter().flat_map(|outer| (0..axis.output).map(|output| extended(outer, output))).collect();
        }
        let taps: usize = self.axes.iter().map(|axis| axis.kernel).product();
        let shape = graph.shape(winners).to_vec();
        let starts = graph.table(sources.len(), |result| result * taps)?;
        let table = graph.table(sources.len() * taps, |entry| sources[entry / taps][entry % taps])?;
        let winners = graph.cast(winners, DType::U32)?;
        let winners = graph.reshape(winners, &[shape[0], shape[1], sources.len()])?;
        let entries = graph.add_positions(starts, winners)?;
        let positions = graph.gather(table, 0, entries)?;
        let channels =
            graph.reshape(field, &[shape[0], shape[1], self.axes.iter().map(|axis| axis.input).product()])?;
        let picked = graph.gather_within_rows(channels, positions)?;
        graph.reshape(picked, &shape)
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
            let winners = backward.input(1)?;
            let seed = backward.seed();
            return Ok(vec![Some(self.at_winners(backward.graph, seed, winners)?)]);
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
        let (geometry, winners) = if self.is_gradient {
            (Geometry::backward(&self.axes), Some(lowering.dense(node.inputs[1], &order)))
        } else {
            let winners = lowering.is_used(node.outputs[1]).then(|| lowering.output(node.outputs[1], &order));
            (Geometry::forward(&self.axes), winners)
        };
        let channels = target.shape[1];
        let sizes = super::without(&target.shape, 1);
        let vectors = target.elements() / channels * channels.div_ceil(lowering.machine.lanes());
        let winner_dtype = winners.as_ref().map_or(DType::U8, |winners| winners.dtype);
        let mut calls = lowering.tile_calls(self.name());
        for (tile, pixels) in lowering.machine.partition(&sizes, vectors * (4 + 3 * geometry.mean_taps() as usize)) {
            let (classes, sources) = geometry.classes(&pixels);
            let classes =
                classes.into_iter().map(|class| Class { taps: class.taps().collect(), runs: class.runs }).collect();
            let (read, written) = (source.matrix_rows(&sources, channels), target.matrix_rows(&pixels, channels));
            let winners =
                |rows| winners.as_ref().map_or(target.no_rows(), |winners| winners.matrix_rows(rows, channels));
            if self.is_gradient {
                let codelet = built_in::max_pool_gradient(target.dtype, winner_dtype, Windows(classes));
                calls.add(tile, &codelet, &[read, winners(&sources), written]);
            } else if target.dtype == DType::U8 {
                calls.add(tile, &built_in::max_pool_codes(Windows(classes)), &[read, written]);
            } else {
                let codelet = built_in::max_pool(target.dtype, winner_dtype, Windows(classes));
                calls.add(tile, &codelet, &[read, written, winners(&pixels)]);
            }
        }
        lowering.push(calls.task);
        Ok(())
    }
}
