//! The loss of connectionist temporal classification.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::ctc::Settings;
use tilewright_codelets::expr::Binary;
use tilewright_runtime::{DType, Result, fail};

use super::Operator;
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::Lowering;

/// The steps of each sample lie together.
const BY_SAMPLE: [usize; 3] = [1, 0, 2];
const CYCLES_PER_STATE: usize = 30;

/// Takes the log-probabilities, the labels and the two lengths. It gives each sample's loss, and the gradient of that.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ctc {
    blank: usize,
    location: Arc<str>,
}

impl Graph {
    /// The `f32` loss of each sample, for logits of `[steps, batch, classes]` and labels of `[batch, room]`. `lengths` has
    /// the number of steps and the number of labels that each sample uses.
    pub fn ctc(&mut self, logits: Value, labels: Value, lengths: [Value; 2], blank: usize) -> Result<Value> {
        self.check_float(logits)?;
        let shapes = [logits, labels, lengths[0], lengths[1]].map(|value| self.shape(value).to_vec());
        let (batch, classes) = match shapes.each_ref().map(Vec::as_slice) {
            [&[_, batch, classes], &[rows, _], steps, counts] if rows == batch && [steps, counts] == [[batch]; 2] => {
                (batch, classes)
            }
            _ => fail!(
                Graph,
                "it needs logits of [steps, batch, classes], labels of [batch, room] and two lengths of [batch], but \
                 the shapes are {shapes:?}"
            ),
        };
        if blank >= classes {
            fail!(Graph, "the blank is class {blank}, but there are {classes} classes");
        }
        let wide = self.cast(logits, DType::F32)?;
        let mut inputs = vec![self.softmax(wide, 2, true)?];
        for integers in [labels, lengths[0], lengths[1]] {
            inputs.push(self.cast(integers, DType::I64)?);
        }
        let op = Ctc { blank, location: format!("ctc at {}", self.location).into() };
        let outputs = vec![Type::new(DType::F32, &[batch]), self.ty(wide).clone()];
        Ok(self.add(Arc::new(op), &inputs, outputs, &[])?[0])
    }
}

impl Operator for Ctc {
    fn name(&self) -> String {
        "ctc".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if backward.seeds[1].is_some() {
            return backward.no_second_derivative("ctc");
        }
        let seed = backward.graph.unsqueeze(backward.seed(), &[1])?;
        Ok(vec![Some(backward.graph.binary(Binary::Mul, backward.node.outputs[1], seed)?)])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let logarithms = lowering.dense(node.inputs[0], &BY_SAMPLE);
        let [labels, step_counts, label_counts] = [1, 2, 3].map(|index| lowering.dense_row_major(node.inputs[index]));
        let losses = lowering.output_row_major(node.outputs[0]);
        let gradient = lowering.is_used(node.outputs[1]).then(|| lowering.output(node.outputs[1], &BY_SAMPLE));
        let [steps, batch, classes] = [0, 1, 2].map(|axis| logarithms.shape[axis]);
        let room = labels.shape[1];
        let mut calls = lowering.tile_calls(self.name());
        for (tile, samples) in lowering.machine.partition(&[batch], batch * steps * (2 * room + 1) * CYCLES_PER_STATE) {
            let rows = samples.start * steps..samples.end * steps;
            let views = [
                logarithms.matrix_rows(&rows, classes),
                labels.matrix_rows(&samples, room),
                step_counts.one_row(&samples),
                label_counts.one_row(&samples),
                losses.one_row(&samples),
                gradient.as_ref().map_or(losses.no_rows(), |gradient| gradient.matrix_rows(&rows, classes)),
            ];
            let settings = Settings { blank: self.blank, first: samples.start, location: self.location.clone() };
            calls.add(tile, &built_in::ctc(settings), &views);
        }
        lowering.push(calls.task.fallible());
        Ok(())
    }
}
