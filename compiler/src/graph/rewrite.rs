//! Copying nodes between graphs, for the passes that build a new graph from an old one.

use std::collections::BTreeSet;
use std::sync::Arc;

use tilewright_runtime::Result;

use super::{Graph, Node, Operator, Origin, Type, Value};

impl Graph {
    /// The nodes that compute `values` from those that are `given`.
    pub(crate) fn ancestors(&self, values: &[Value], given: impl Fn(Value) -> bool) -> BTreeSet<usize> {
        let mut nodes = BTreeSet::new();
        let mut pending = values.to_vec();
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
        let location = std::mem::replace(&mut self.location, like.location);
        let outputs = self.add(op, inputs, outputs, &[]);
        self.location = location;
        outputs
    }

    /// The same values and programs, for a pass to add nodes to. A computed value has no producer until it is pushed.
    pub(crate) fn without_nodes(&self) -> Self {
        let copy = Self {
            values: self.values.clone(),
            nodes: Vec::with_capacity(self.nodes.len()),
            programs: self.programs.clone(),
            blocks: self.blocks,
            rereads: self.rereads.clone(),
            open_block: self.open_block,
            names: self.names.clone(),
            stored_names: self.stored_names.clone(),
            fired: self.fired.clone(),
            location: self.location,
            ..Self::default()
        };
        copy.into_without_nodes()
    }

    /// As [`Self::without_nodes`], with nothing to copy.
    pub(crate) fn into_without_nodes(mut self) -> Self {
        let computed = self.values.iter_mut().filter(|info| matches!(info.origin, Origin::Node(_)));
        computed.for_each(|info| info.origin = Origin::Step);
        self.nodes.clear();
        self.roots.clear();
        self.adopted.clear();
        self.detours = Default::default();
        self
    }

    /// Gives the nodes that are added next the block, the step, the marked part and the source line of `node`.
    pub(crate) fn continue_as(&mut self, node: &Node) {
        self.open_block = node.block;
        self.step = node.step;
        self.recomputed = node.recomputed;
        self.location = node.location;
    }

    /// Adds a node whose results have their numbers already.
    pub(crate) fn push_as_it_is(&mut self, node: Node) {
        node.outputs.iter().for_each(|&output| self.set_origin(output, Origin::Node(self.nodes.len())));
        self.nodes.push(node);
        self.note_root(self.nodes.len() - 1);
    }

    /// Takes `result` from its producer, if it has one. That gets a new result in its place, which nothing reads.
    pub(crate) fn disown(&mut self, result: Value) {
        let Some(producer) = self.producer_index(result) else { return };
        let unread = Value(self.values.len());
        self.values.push(self.values[result.0].clone());
        self.nodes[producer].outputs.iter_mut().filter(|output| **output == result).for_each(|output| *output = unread);
        self.set_origin(result, Origin::Step);
    }

    pub(crate) fn set_origin(&mut self, value: Value, origin: Origin) {
        self.values[value.0].origin = origin;
    }
}
