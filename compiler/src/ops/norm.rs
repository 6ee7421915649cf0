//! Layer norm and RMS norm, over the last axis.

use crate::ops::Primitive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::expr::Binary;
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use super::Operator;
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, row_major};

/// Its node's inputs and then its results are the views of the codelet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Norm {
    centres: bool,
    epsilon: f32,
    is_gradient: bool,
}

impl Graph {
    /// As [`Self::norm`], with a weight and a bias of any float type that broadcast to one row of `value`.
    pub fn norm_with_rows(&mut self, value: Value, weight: Value, bias: Option<Value>, epsilon: f32) -> Result<Value> {
        let Some((&columns, leading)) = self.shape(value).split_last() else { fail!(Graph, "a scalar has no rows") };
        let shape = [vec![1; leading.len()], vec![columns]].concat();
        let mut as_row = |parameter: Value| {
            let wide = self.cast(parameter, DType::F32)?;
            let row = self.broadcast(wide, &shape)?;
            self.reshape(row, &[columns])
        };
        let weight = as_row(weight)?;
        let bias = bias.map(as_row).transpose()?;
        self.norm(value, weight, bias, epsilon)
    }

    /// Normalises each row of the last axis, then scales and shifts each column. Without a bias, it is RMS norm.
    pub fn norm(&mut self, value: Value, weight: Value, bias: Option<Value>, epsilon: f32) -> Result<Value> {
        self.check_float(value)?;
        let ty = self.ty(value).clone();
        let columns = self.ty(weight).clone();
        if ty.shape.is_empty() || columns != Type::new(DType::F32, &ty.shape[ty.shape.len() - 1..]) {
            fail!(Graph, "the weight is {columns}, but there must be one f32 for each column of {:?}", ty.shape);
        }
        if !(epsilon >= 0.0 && epsilon.is_finite()) {
            fail!(Graph, "epsilon is {epsilon}, but must be finite and at least 0");
        }
        if ty.elements() == 0 {
            return self.map_one(&[value, weight], ty.dtype, |builder, x| builder.binary(Binary::Mul, x[0], x[1]));
        }
        let op = Norm { centres: bias.is_some(), epsilon, is_gradient: false };
        let rows = Type::new(DType::F32, &ty.shape[..ty.shape.len() - 1]);
        let bias = bias.map_or_else(|| self.zeros(DType::F32, &columns.shape), Ok)?;
        Ok(self.add(Arc::new(op), &[value, weight, bias], vec![ty, rows.clone(), rows], &[])?[0])
    }
}

impl Norm {
    fn through_result(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, index| {
            let x = backward.input(0)?;
            let seed = backward.seed();
            let statistics = &backward.node.outputs[1..];
            let rows = row_major(backward.graph.shape(x).len() - 1);
            if index == 0 {
                let weight = backward.input(1)?;
                let graph = &mut *backward.graph;
                let inputs = [x, weight, graph.cast(seed, graph.dtype(x))?, statistics[0], statistics[1]];
                return graph.apply(Self { is_gradient: true, ..*self }, &inputs, graph.ty(x).clone());
            }
            let graph = &mut *backward.graph;
            if index == 2 {
                return graph.reduce(Reduction::Sum, seed, &rows);
            }
            let inputs = [
                x,
                graph.unsqueeze(statistics[0], &[rows.len()])?,
                graph.unsqueeze(statistics[1], &[rows.len()])?,
                seed,
            ];
            let terms = graph.map_one(&inputs, DType::F32, |builder, x| {
                let deviation = builder.binary(Binary::Sub, x[0], x[1]);
                let normal = builder.binary(Binary::Mul, deviation, x[2]);
                builder.binary(Binary::Mul, normal, x[3])
            })?;
            graph.reduce(Reduction::Sum, terms, &rows)
        })
    }

    /// The gradient of the rows, from those of their means and their factors. Only a second derivative has those.
    fn through_statistics(&self, backward: &mut Backward<'_>) -> Result<Value> {
        let x = backward.input(0)?;
        let graph = &mut *backward.graph;
        let last = graph.shape(x).len() - 1;
        let length = graph.shape(x)[last] as f32;
        let mut inputs = vec![x];
        let statistics = backward.node.outputs[1..].iter().copied().map(Some);
        // The mean of an RMS norm is the constant 0.
        for row in statistics.chain([backward.seeds[1].filter(|_| self.centres), backward.seeds[2]]) {
            inputs.push(match row {
                Some(row) => graph.unsqueeze(row, &[last])?,
                None => graph.zeros(DType::F32, &[])?,
            });
        }
        // `(mean_seed - factor_seed · factor³ · (x - mean)) / length`.
        graph.map_one(&inputs, DType::F32, |builder, inputs| {
            let [x, mean, factor, mean_seed, factor_seed] = std::array::from_fn(|index| inputs[index]);
            let deviation = builder.binary(Binary::Sub, x, mean);
            let slope = [factor, factor, factor, factor_seed]
                .into_iter()
                .fold(deviation, |product, other| builder.binary(Binary::Mul, product, other));
            let total = builder.binary(Binary::Sub, mean_seed, slope);
            let length = builder.constant(length);
            builder.binary(Binary::Div, total, length)
        })
    }

    /// What the gradient's kernel computes: `factor · (h - mean(h) - n · mean(h · n))`, where `h` is `seed · weight` and
    /// `n` the normalised row. An RMS norm lacks `mean(h)`.
    fn gradient_formula(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Value> {
        let &[x, weight, seed, mean, factor] = inputs else { fail!(Internal, "a norm's gradient has five inputs") };
        let last = [graph.shape(x).len() - 1];
        let row_mean = |graph: &mut Graph, rows: Value| {
            graph.mean(rows, &last, DType::F32).and_then(|mean| graph.unsqueeze(mean, &last))
        };
        let mean = graph.unsqueeze(mean, &last)?;
        let factor = graph.unsqueeze(factor, &last)?;
        let deviation = graph.binary(Binary::Sub, x, mean)?;
        let normal = graph.binary(Binary::Mul, deviation, factor)?;
        let weighted = graph.binary(Binary::Mul, seed, weight)?;
        let products = graph.binary(Binary::Mul, weighted, normal)?;
        let projection = row_mean(graph, products)?;
        let along = graph.binary(Binary::Mul, normal, projection)?;
        let mut rest = graph.binary(Binary::Sub, weighted, along)?;
        if self.centres {
            let offset = row_mean(graph, weighted)?;
            rest = graph.binary(Binary::Sub, rest, offset)?;
        }
        graph.binary(Binary::Mul, rest, factor)
    }
}

impl Operator for Norm {
    fn name(&self) -> String {
        format!(
            "{}{}",
            if self.centres { "layer_norm" } else { "rms_norm" },
            if self.is_gradient { " gradient" } else { "" }
        )
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        (!self.is_gradient).then_some(Primitive::Norm { centres: self.centres, epsilon: self.epsilon })
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if self.is_gradient {
            return backward.of_formula(|graph, inputs| Ok(vec![self.gradient_formula(graph, inputs)?]));
        }
        let mut gradients = vec![None; backward.wanted.len()];
        if backward.seeds[0].is_some() {
            gradients = self.through_result(backward)?;
        }
        if backward.wanted[0] && backward.seeds[1..].iter().any(Option::is_some) {
            let own = self.through_statistics(backward)?;
            gradients[0] = Some(gradients[0].map_or(Ok(own), |other| backward.graph.add_gradients(other, own))?);
        }
        Ok(gradients)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut views = Vec::from_iter(node.inputs.iter().map(|&input| lowering.dense_row_major(input)));
        views.extend(node.outputs.iter().map(|&output| lowering.output_row_major(output)));
        let [x, weights, third, fourth, fifth, sixth] = &views[..] else { fail!(Internal, "a norm has six operands") };
        let leading = &x.shape[..x.shape.len() - 1];
        let length = x.shape[x.shape.len() - 1];
        let cycles = x.elements() / length * (60 + 8 * length.div_ceil(lowering.machine.lanes()));
        let codelet = match self.is_gradient {
            true => built_in::norm_gradient(x.dtype, self.centres),
            false => built_in::norm(x.dtype, self.centres, self.epsilon),
        };
        let mut calls = lowering.tile_calls(self.name());
        for (tile, rows) in lowering.machine.partition(leading, cycles) {
            let matrix = |view: &BufferView| view.matrix_rows(&rows, length);
            let per_column = |view: &BufferView| view.one_row(&(0..length));
            let per_row = |view: &BufferView| view.one_row(&rows);
            let views = match self.is_gradient {
                true => [matrix(x), per_column(weights), matrix(third), per_row(fourth), per_row(fifth), matrix(sixth)],
                false => {
                    [matrix(x), per_column(weights), per_column(third), matrix(fourth), per_row(fifth), per_row(sixth)]
                }
            };
            calls.add(tile, &codelet, &views);
        }
        lowering.push(calls.task);
        Ok(())
    }
}
