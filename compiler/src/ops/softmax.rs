//! Softmax and cross-entropy.

use crate::ops::Primitive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Binary, Comparison, Op, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use super::index::IndexCheck;
use super::{Operator, Stacked};
use crate::gradient::Backward;
use crate::graph::{Graph, Initial, Node, Origin, Type, Value, is_equal};
use crate::lower::{Lowering, row_major};

/// The classes that an `f32` can count exactly.
const MAX_CLASSES: usize = 1 << f32::MANTISSA_DIGITS;
/// Roughly the cycles that one vector of logits takes.
const CYCLES_PER_VECTOR: usize = 16;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Softmax {
    axis: usize,
    logarithm: bool,
}

/// Gives each row's loss, its largest logit, and the logarithm of the sum of exponentials below that.
///
/// It takes the logits, the labels and perhaps a mask of the rows that count. The others get a gradient of zero.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CrossEntropy(IndexCheck);

impl Graph {
    /// The softmax along `axis`, or its logarithm.
    pub fn softmax(&mut self, value: Value, axis: usize, logarithm: bool) -> Result<Value> {
        self.check_float(value)?;
        self.check_axis(value, axis)?;
        self.apply(Softmax { axis, logarithm }, &[value], self.ty(value).clone())
    }

    pub(super) fn softmax_gradient(
        &mut self,
        output: Value,
        seed: Value,
        axis: usize,
        logarithm: bool,
    ) -> Result<Value> {
        let terms = match logarithm {
            true => seed,
            false => self.map_one(&[seed, output], DType::F32, |builder, x| builder.binary(Binary::Mul, x[0], x[1]))?,
        };
        let sum = self.reduce(Reduction::Sum, terms, &[axis])?;
        let sum = self.unsqueeze(sum, &[axis])?;
        self.map_one(&[seed, output, sum], self.dtype(output), |builder, x| {
            if logarithm {
                let probability = builder.unary(Unary::Exp, x[1]);
                let share = builder.binary(Binary::Mul, probability, x[2]);
                return builder.binary(Binary::Sub, x[0], share);
            }
            let centred = builder.binary(Binary::Sub, x[0], x[2]);
            builder.binary(Binary::Mul, x[1], centred)
        })
    }

    /// The `f32` loss of each row of `logits`, whose last axis is the classes.
    pub fn cross_entropy(&mut self, logits: Value, labels: Value) -> Result<Value> {
        self.check_float(logits)?;
        let shape = self.shape(logits);
        let rows = self.shape(labels);
        let Some((&classes, _)) = shape.split_last().filter(|(_, leading)| *leading == rows) else {
            fail!(
                Graph,
                "the logits {shape:?} need a label for each row of their last axis, but the labels are {rows:?}"
            );
        };
        if classes > MAX_CLASSES {
            fail!(Graph, "there are {classes} classes, and the limit is {MAX_CLASSES}");
        }
        let op = CrossEntropy(self.index_check("cross_entropy", labels, "classes")?);
        let ty = Type::new(DType::F32, rows);
        Ok(self.add(Arc::new(op), &[logits, labels], vec![ty; 3], &[])?[0])
    }
}

impl Operator for Softmax {
    fn name(&self) -> String {
        if self.logarithm { "log_softmax" } else { "softmax" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Softmax { axis: self.axis, logarithm: self.logarithm })
    }

    fn for_all_steps(&self, _: &Node, _: &Graph, _: &[bool]) -> Option<Stacked> {
        Stacked::new(Self { axis: self.axis + 1, ..*self }, None)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let gradient =
            backward.graph.softmax_gradient(backward.node.outputs[0], backward.seed(), self.axis, self.logarithm)?;
        Ok(vec![Some(gradient)])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut order = lowering.view_of(node.inputs[0]).order();
        order.sort_by_cached_key(|&axis| axis == self.axis);
        let input = lowering.dense(node.inputs[0], &order);
        let output = lowering.output(node.outputs[0], &order);
        let sizes = input.permuted(&order).shape;
        let length = input.shape[self.axis];
        let lanes = lowering.machine.lanes();
        let cycles = input.elements() / length * (length.div_ceil(lanes) + 2) * CYCLES_PER_VECTOR;
        let codelet = built_in::softmax(input.dtype, self.logarithm);
        let mut calls = lowering.tile_calls(self.name());
        for (tile, rows) in lowering.machine.partition(&sizes[..sizes.len() - 1], cycles) {
            calls.add(tile, &codelet, &[input.matrix_rows(&rows, length), output.matrix_rows(&rows, length)]);
        }
        lowering.push(calls.task);
        Ok(())
    }
}

impl Operator for CrossEntropy {
    fn name(&self) -> String {
        "cross_entropy".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::CrossEntropy)
    }

    fn is_fallible(&self) -> bool {
        true
    }

    /// The largest logit is a shift that cancels, so it counts as a constant.
    fn varies(&self, inputs: &[bool], _: usize) -> Vec<bool> {
        vec![inputs[0], false, inputs[0]]
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let operands = (0..backward.wanted.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let logits = operands[0];
        let labels = operands[1];
        let mask = operands.get(2).copied();
        let graph = &mut *backward.graph;
        let outputs = &backward.node.outputs;
        let rows = graph.shape(labels).to_vec();
        let count = graph.shape(logits)[rows.len()];
        let classes = Initial::Bytes(Vec::from_iter((0..count).flat_map(|class| (class as f32).to_ne_bytes())).into());
        let mut inputs = vec![logits, graph.leaf(None, Type::new(DType::F32, &[count]), Origin::Constant(classes))?];
        let loss_seed = backward.seeds[0].map_or_else(|| graph.zeros(DType::F32, &rows), Ok)?;
        // Only a second derivative reaches the logarithm of the sum.
        let sum_seed = backward.seeds[2];
        let labels = graph.cast(labels, DType::F32)?;
        for row in [labels, outputs[1], outputs[2], loss_seed].into_iter().chain(sum_seed).chain(mask) {
            inputs.push(graph.unsqueeze(row, &[rows.len()])?);
        }
        let gradient = graph.map_one(&inputs, graph.dtype(logits), |builder, x| {
            let [logit, class, label, largest, log_sum, loss_seed] = std::array::from_fn(|index| x[index]);
            let below = builder.binary(Binary::Sub, logit, largest);
            let logarithm = builder.binary(Binary::Sub, below, log_sum);
            let probability = builder.unary(Unary::Exp, logarithm);
            let truth = builder.compare(Comparison::Equal, class, label);
            let error = builder.binary(Binary::Sub, probability, truth);
            let mut gradient = builder.binary(Binary::Mul, error, loss_seed);
            if sum_seed.is_some() {
                gradient = builder.push(Op::MulAdd, &[probability, x[6], gradient]);
            }
            if mask.is_some() {
                let zero = builder.constant(0.0);
                gradient = builder.select(x[x.len() - 1], gradient, zero);
            }
            gradient
        })?;
        Ok(vec![Some(gradient)])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let rank = lowering.graph.shape(node.inputs[1]).len();
        let logits = lowering.dense(node.inputs[0], &row_major(rank + 1));
        let labels = lowering.dense(node.inputs[1], &row_major(rank));
        let outputs: Vec<_> = node.outputs.iter().map(|&output| lowering.output(output, &row_major(rank))).collect();
        let classes = logits.shape[rank];
        let cycles = labels.elements() * (classes.div_ceil(lowering.machine.lanes()) + 4) * CYCLES_PER_VECTOR;
        let mut calls = lowering.tile_calls(self.name());
        for (tile, rows) in lowering.machine.partition(&labels.shape, cycles) {
            let mut views = vec![logits.matrix_rows(&rows, classes), labels.one_row(&rows)];
            views.extend(outputs.iter().map(|output| output.one_row(&rows)));
            calls.add(tile, &built_in::cross_entropy(logits.dtype, self.0.indices(classes, rows.start)), &views);
        }
        lowering.push(calls.task.fallible());
        Ok(())
    }
}
