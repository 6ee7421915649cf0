//! A slice codelet, called on each row of the last axis.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::slice::{SliceCodelet, SliceVertex};
use tilewright_runtime::{DType, Operand, Result, SetKind, fail};

use super::Operator;
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value};
use crate::lower::Lowering;

/// A guess at the cost of an element, since the body is opaque.
const CYCLES_PER_ELEMENT: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Rows(SliceCodelet);

fn dtypes(codelet: &SliceCodelet, writes: bool) -> Vec<DType> {
    codelet.parameters.iter().filter(|parameter| parameter.writes == writes).map(|parameter| parameter.dtype).collect()
}

impl Graph {
    /// Calls `codelet` on each row, for results of `shape`. Every row gets the whole of an input of rank 1.
    pub fn map_rows(&mut self, codelet: SliceCodelet, inputs: &[Value], shape: &[usize]) -> Result<Vec<Value>> {
        let Some((_, leading)) = shape.split_last() else { fail!(Graph, "a scalar has no rows") };
        let mut broadcast = Vec::new();
        for (&input, parameter) in inputs.iter().zip(codelet.parameters.iter().filter(|parameter| !parameter.writes)) {
            let own = self.shape(input);
            match own.split_last() {
                Some((&width, rows)) if rows.is_empty() || rows == leading => {
                    broadcast.push(self.broadcast(input, &[leading, &[width]].concat())?);
                }
                _ => {
                    fail!(Graph, "the results {shape:?} have the rows {leading:?}, but `{}` is {own:?}", parameter.name)
                }
            }
        }
        let outputs = dtypes(&codelet, true).into_iter().map(|dtype| Type::new(dtype, shape)).collect();
        self.add(Arc::new(Rows(codelet)), &broadcast, outputs, &[])
    }
}

impl Operator for Rows {
    fn name(&self) -> String {
        self.0.name.into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let node = backward.node;
        let name = self.0.name;
        let Some(derivative) = &self.0.derivative else {
            fail!(
                Graph,
                "the codelet `{name}` at {} has no derivative: name one with `#[codelet(derivative = …)]`, or \
                 `.detach()` its inputs",
                node.location
            );
        };
        let mut inputs = (0..node.inputs.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let graph = &mut *backward.graph;
        for (&output, &seed) in node.outputs.iter().zip(&backward.seeds) {
            match (graph.ty(output).clone(), seed) {
                (ty, Some(seed)) => inputs.push(graph.cast(seed, ty.dtype)?),
                (ty, None) if ty.dtype.is_float() => inputs.push(graph.zeros(ty.dtype, &ty.shape)?),
                _ => {}
            }
        }
        let floats = node.inputs.iter().map(|&input| graph.ty(input).clone()).filter(|ty| ty.dtype.is_float());
        let outputs: Vec<Type> = floats.collect();
        let needed = [
            inputs.iter().map(|&input| graph.dtype(input)).collect::<Vec<_>>(),
            outputs.iter().map(|ty| ty.dtype).collect(),
        ];
        let has = [dtypes(derivative, false), dtypes(derivative, true)];
        if needed != has {
            fail!(
                Graph,
                "the derivative of `{name}` must read its inputs and its float results' gradients, {:?}, and write its \
                 float inputs' gradients, {:?}; but `{}` reads {:?} and writes {:?}",
                needed[0],
                needed[1],
                derivative.name,
                has[0],
                has[1]
            );
        }
        let mut gradients = graph.add(Arc::new(Rows((**derivative).clone())), &inputs, outputs, &[])?.into_iter();
        let mut of_input = |(&input, &wanted): (&Value, &bool)| {
            graph.dtype(input).is_float().then(|| gradients.next()).flatten().filter(|_| wanted)
        };
        Ok(node.inputs.iter().zip(&backward.wanted).map(&mut of_input).collect())
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let mut inputs = node.inputs.iter();
        let mut outputs = node.outputs.iter();
        let mut slices = Vec::new();
        for parameter in &self.0.parameters {
            let view = match parameter.writes {
                true => outputs.next().map(|&output| lowering.output_row_major(output)),
                false => inputs.next().map(|&input| lowering.dense_row_major(input)),
            };
            slices.extend(view.map(|view| (view.shape[view.shape.len() - 1], view, parameter.writes)));
        }
        let leading = &slices[0].1.shape[..slices[0].1.shape.len() - 1];
        let cycles = slices.iter().map(|(_, view, _)| view.elements() * CYCLES_PER_ELEMENT).sum();
        let row_bytes: Vec<usize> = slices.iter().map(|(width, view, _)| width * view.dtype.bytes()).collect();
        let mut task = lowering.task(self.name(), SetKind::Compute).fallible();
        for (tile, rows) in lowering.machine.partition(leading, cycles) {
            let operands = slices
                .iter()
                .map(|(width, view, writes)| Operand { region: view.rows(&rows, *width), writes: *writes });
            let kernel =
                SliceVertex { codelet: self.0.clone(), rows: rows.len(), row_bytes: row_bytes.clone(), clear: true };
            task.add(tile, kernel, operands.collect());
        }
        lowering.push(task);
        Ok(())
    }
}
