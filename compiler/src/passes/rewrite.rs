//! Replacing nodes, while the tensors that they gave keep their numbers. Hosts and other blocks know them by those.

use smallvec::smallvec;
use tilewright_runtime::Result;

use crate::graph::{Graph, Node, Value};
use crate::ops::identity;

impl Graph {
    /// The graph in which `replace` has added other nodes for some, and has given the values that stand for theirs.
    /// A result that nothing stands for must be unused.
    pub(crate) fn rewritten(
        &self,
        mut replace: impl FnMut(&mut Self, &Node) -> Result<Option<Vec<Option<Value>>>>,
    ) -> Result<Self> {
        let mut graph = self.without_nodes();
        for node in &self.nodes {
            graph.continue_as(node);
            let Some(values) = replace(&mut graph, node)? else {
                graph.push_as_it_is(node.clone());
                continue;
            };
            for (&result, value) in node.outputs.iter().zip(values) {
                if let Some(value) = value {
                    graph.redefine(result, value);
                }
            }
        }
        Ok(graph)
    }

    /// Makes `result` a view of `value`.
    pub(crate) fn redefine(&mut self, result: Value, value: Value) {
        self.disown(result);
        self.push_as_it_is(Node { outputs: smallvec![result], ..self.new_node(identity(), smallvec![value]) });
    }
}
