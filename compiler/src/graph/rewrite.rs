//! Copying nodes between graphs, and replacing them.

use std::collections::BTreeSet;
use std::sync::Arc;

use tilewright_runtime::Result;

use super::{Graph, Node, Origin, Type, Value};
use crate::ops::Operator;

impl Graph {
    /// The nodes that compute `values` from those that are `given`.
    pub(crate) fn ancestors(&self, values: &[Value], given: impl Fn(Value) -> bool) -> BTreeSet<usize> {
        let (mut nodes, mut pending) = (BTreeSet::new(), values.to_vec());
        while let Some(value) = pending.pop() {
            if let Some(index) = self.producer_index(value).filter(|&index| !given(value) && nodes.insert(index)) {
                pending.extend(&self.nodes[index].inputs);
            }
        }
        nodes
    }

    /// Adds a node of another graph, on other inputs.
    pub(crate) fn import(&mut self, from: &Self, node: &Node, inputs: &[Value]) -> Result<Vec<Value>> {
        let types = node.outputs.iter().map(|&output| from.ty(output).clone()).collect();
        self.add_as(node, node.op.clone(), inputs, types)
    }

    /// Adds a node that is reported as `like` is.
    pub(crate) fn add_as(
        &mut self,
        like: &Node,
        op: Arc<dyn Operator>,
        inputs: &[Value],
        outputs: Vec<Type>,
    ) -> Result<Vec<Value>> {
        let place = std::mem::replace(&mut self.place, like.place);
        let outputs = self.add(op, inputs, outputs, &[]);
        self.place = place;
        outputs
    }

    /// The graph in which `replace` has added other nodes for some, and has given the values that stand for theirs.
    pub(crate) fn rewritten(
        &self,
        mut replace: impl FnMut(&mut Self, &Node) -> Result<Option<Vec<Option<Value>>>>,
    ) -> Result<Self> {
        let mut graph = Self { nodes: Vec::new(), roots: Default::default(), ..self.clone() };
        for node in &self.nodes {
            (graph.open_block, graph.step, graph.place) = (node.block, node.step, node.place);
            let alias = |(&output, value): (_, Option<Value>)| {
                Some(Node { op: crate::ops::identity(), inputs: vec![value?], outputs: vec![output], ..node.clone() })
            };
            let kept = match replace(&mut graph, node)? {
                Some(values) => node.outputs.iter().zip(values).filter_map(alias).collect(),
                None => vec![node.clone()],
            };
            // A result that nothing replaces is dead, and has no node.
            node.outputs.iter().for_each(|output| graph.values[output.0].origin = Origin::Step);
            for node in kept {
                node.outputs.iter().for_each(|output| graph.values[output.0].origin = Origin::Node(graph.nodes.len()));
                graph.nodes.push(node);
                graph.note_root(graph.nodes.len() - 1);
            }
        }
        Ok(graph)
    }
}
