//! Carries the mask of a mean back to the cross-entropies that it is taken over.

use rustc_hash::FxHashMap;
use tilewright_runtime::Result;

use super::{map::Map, softmax::CrossEntropy, view::View};
use crate::graph::{Graph, Node, Value};

impl Graph {
    /// A value that equals `losses` where `is_counted`, which has its shape, is true.
    ///
    /// Each cross-entropy that leads to it element by element is replaced by one that skips the other rows, so their
    /// labels are not checked and their logits get no gradient. The original runs only if something else uses it.
    pub fn ignoring_labels(&mut self, losses: Value, is_counted: Value) -> Result<Value> {
        let keeps_positions = |node: &Node| node.op::<Map>().is_some() || node.op() == Some(&View::Reshape);
        let is_end = |value: Value| self.producer(value).is_none_or(|node| !keeps_positions(node));
        let mut path = self.ancestors(&[losses], is_end);
        let ends = path.iter().flat_map(|&index| &self.nodes[index].inputs).chain([&losses]);
        let sources: Vec<usize> = ends
            .filter_map(|&end| self.producer_index(end))
            .filter(|&index| self.nodes[index].op::<CrossEntropy>().is_some())
            .collect();
        path.extend(sources);

        let mut replaced = FxHashMap::<Value, Value>::default();
        for index in path {
            let node = self.nodes[index].clone();
            let is_source = !keeps_positions(&node);
            let is_affected = is_source || node.inputs.iter().any(|input| replaced.contains_key(input));
            if !is_affected || !self.can_repeat(index) {
                continue;
            }
            let outputs = if is_source {
                vec![self.masked_cross_entropy(&node, is_counted)?]
            } else {
                let inputs: Vec<Value> =
                    node.inputs.iter().map(|input| *replaced.get(input).unwrap_or(input)).collect();
                let types = node.outputs.iter().map(|&output| self.ty(output).clone()).collect();
                self.add_as(&node, node.op.clone(), &inputs, types)?
            };
            self.detours.copies.extend(outputs.iter().zip(&node.outputs).map(|(&copy, &original)| [copy, original]));
            replaced.extend(node.outputs.iter().copied().zip(outputs));
        }
        Ok(*replaced.get(&losses).unwrap_or(&losses))
    }

    /// Whether a copy of a node that is added now would read what the node reads.
    fn can_repeat(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        let changes_input = |later: &Node| later.writes.iter().any(|target| node.inputs.contains(target));
        node.block.is_none() || node.block == self.current_block() && !self.nodes[index..].iter().any(changes_input)
    }

    /// The losses of the cross-entropy `node` in the rows that are counted, and zeros elsewhere.
    fn masked_cross_entropy(&mut self, node: &Node, is_counted: Value) -> Result<Value> {
        let types: Vec<_> = node.outputs.iter().map(|&output| self.ty(output).clone()).collect();
        let is_counted = self.reshape(is_counted, &types[0].shape)?;
        let labels = self.zero_unless(is_counted, node.inputs[1])?;
        let losses = self.add_as(node, node.op.clone(), &[node.inputs[0], labels, is_counted], types)?[0];
        self.zero_unless(is_counted, losses)
    }
}
