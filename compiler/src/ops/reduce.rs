//! Sums, extremes and the positions of extremes.

use crate::ops::Primitive;
use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Binary, Comparison};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use super::{Operator, without};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::Lowering;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Reduce {
    reduction: Reduction,
    /// In rising order.
    axes: Vec<usize>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ArgExtreme {
    smallest: bool,
    axis: usize,
}

impl Graph {
    /// Reduces and drops `axes`. The result is `i64` for integers and `f32` for floats, unless they have 64 bits.
    pub fn reduce(&mut self, reduction: Reduction, value: Value, axes: &[usize]) -> Result<Value> {
        let value =
            if self.dtype(value) == DType::Bool { self.cast(value, DType::F32)? } else { self.without_fp8(value)? };
        let mut sorted = axes.to_vec();
        sorted.sort_unstable();
        for (position, &axis) in sorted.iter().enumerate() {
            if self.check_axis(value, axis)? == 0 && reduction != Reduction::Sum {
                fail!(Graph, "axis {axis} of {:?} is empty, so it has no extreme", self.shape(value));
            }
            if sorted[..position].contains(&axis) {
                fail!(Graph, "{axes:?} names axis {axis} twice");
            }
        }
        let Type { dtype, shape } = self.ty(value);
        let shape: Vec<usize> = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
        let dtype = accumulator(*dtype);
        self.apply(Reduce { reduction, axes: sorted }, &[value], Type { dtype, shape })
    }

    /// The mean over `axes`, as `dtype`.
    pub fn mean(&mut self, value: Value, axes: &[usize], dtype: DType) -> Result<Value> {
        self.check_float(value)?;
        let sum = self.reduce(Reduction::Sum, value, axes)?;
        let count: usize = axes.iter().map(|&axis| self.shape(value)[axis]).product();
        self.divided(sum, count, dtype)
    }

    pub(crate) fn divided(&mut self, sum: Value, count: usize, dtype: DType) -> Result<Value> {
        self.map_one(&[sum], dtype, |builder, sum| {
            let count = builder.constant(count as f32);
            builder.binary(Binary::Div, sum[0], count)
        })
    }

    /// The position, as `u32`, of the first largest or smallest element along `axis`.
    pub fn arg_extreme(&mut self, value: Value, axis: usize, smallest: bool) -> Result<Value> {
        let size = self.check_axis(value, axis)?;
        let value = self.without_fp8(value)?;
        if size == 0 || size > u32::MAX as usize {
            fail!(Graph, "axis {axis} of {:?} must have from 1 to {} elements", self.shape(value), u32::MAX);
        }
        self.apply(ArgExtreme { smallest, axis }, &[value], Type::new(DType::U32, &without(self.shape(value), axis)))
    }
}

/// The type in which elements of `dtype` are combined.
pub(super) fn accumulator(dtype: DType) -> DType {
    match dtype {
        DType::U64 | DType::F64 => dtype,
        _ if dtype.is_integer() => DType::I64,
        _ => DType::F32,
    }
}

/// The order of the axes that remain when `axes` are dropped, as they are numbered then.
fn remaining(order: &[usize], axes: &[usize]) -> Vec<usize> {
    let kept = order.iter().filter(|axis| !axes.contains(axis));
    kept.map(|&axis| axis - axes.iter().filter(|&&dropped| dropped < axis).count()).collect()
}

impl Operator for Reduce {
    fn name(&self) -> String {
        format!("{:?}", self.reduction).to_lowercase()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Reduce(self.reduction, &self.axes))
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let shape = backward.graph.shape(backward.node.inputs[0]).to_vec();
        let seed = backward.graph.unsqueeze(backward.seed(), &self.axes)?;
        if self.reduction == Reduction::Sum {
            return Ok(vec![Some(backward.graph.broadcast(seed, &shape)?)]);
        }
        // Ties share the gradient. A NaN extreme equals nothing, so every share is NaN.
        let input = backward.input(0)?;
        let graph = &mut *backward.graph;
        let extreme = graph.unsqueeze(backward.node.outputs[0], &self.axes)?;
        let tied = graph
            .map_one(&[input, extreme], DType::Bool, |builder, x| builder.compare(Comparison::Equal, x[0], x[1]))?;
        let ties = graph.reduce(Reduction::Sum, tied, &self.axes)?;
        let ties = graph.unsqueeze(ties, &self.axes)?;
        let gradient = graph.map_one(&[tied, seed, ties], graph.dtype(input), |builder, x| {
            let share = builder.binary(Binary::Div, x[1], x[2]);
            builder.binary(Binary::Mul, x[0], share)
        })?;
        Ok(vec![Some(gradient)])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let input = lowering.view_of(node.inputs[0]);
        let shape = input.shape.clone();
        let is_reduced = |axis: &usize| self.axes.contains(axis);
        let (mut order, units): (Vec<usize>, Vec<usize>) =
            input.order().into_iter().partition(|&axis| shape[axis] != 1);
        let runs = order.chunk_by(|a, b| is_reduced(a) == is_reduced(b)).filter(|run| is_reduced(&run[0])).count();
        if runs > 1 {
            let ends_reduced = order.last().is_some_and(is_reduced);
            order.sort_by_cached_key(|axis| is_reduced(axis) == ends_reduced);
        }
        let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
        let first = order.iter().position(is_reduced).unwrap_or(0);
        let end = first + order.iter().filter(|axis| is_reduced(axis)).count();
        let sizes = [size(&order[..first]), size(&order[first..end]), size(&order[end..])];
        order.extend(units);
        let input = lowering.dense(node.inputs[0], &order);
        let output = lowering.output(node.outputs[0], &remaining(&order, &self.axes));
        lowering.reduce(self.reduction, &input, sizes, &output);
        Ok(())
    }
}

impl Operator for ArgExtreme {
    fn name(&self) -> String {
        if self.smallest { "argmin" } else { "argmax" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::ArgExtreme { axis: self.axis, smallest: self.smallest })
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = lowering.view_of(node.inputs[0]).order();
        let input = lowering.dense(node.inputs[0], &order);
        let output = lowering.output(node.outputs[0], &remaining(&order, &[self.axis]));
        let sizes = input.permuted(&order).shape;
        let position = order.iter().take_while(|&&axis| axis != self.axis).count();
        let length = sizes[position];
        let inner = sizes[position + 1..].iter().product::<usize>();
        let has_vectors = inner == 1 && length >= 2 * lowering.machine.lanes();
        let codelet = match input.dtype {
            DType::F32 | DType::F16 | DType::Bf16 if has_vectors => {
                built_in::arg_extreme_of_rows(input.dtype, self.smallest)
            }
            _ => built_in::arg_extreme(input.dtype, self.smallest),
        };
        let mut calls = lowering.tile_calls(self.name());
        for (tile, outer) in lowering.machine.partition(&sizes[..position], 2 * input.elements()) {
            calls.add(tile, &codelet, &[input.matrix_rows(&outer, length * inner), output.matrix_rows(&outer, inner)]);
        }
        lowering.push(calls.task);
        Ok(())
    }
}
