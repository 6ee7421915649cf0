//! Finds the `NonZero` and `Compress` nodes whose mask comes from data, without importing the model.
//!
//! The size of their result is known only if the mask is computed from constants and shapes. So this follows which
//! tensors hold data: the inputs, the weights, random numbers, and all that is computed from their elements.

use std::collections::{HashMap, HashSet};

use super::{Functions, ops};
use crate::order::{initializers, needed, reads};
use crate::{Model, limits, proto};

/// Those of `nodes`, and of the nodes within them, whose size depends on data. Each node comes after its inputs.
pub fn sized_by_data<'a>(model: &'a Model, nodes: &[&'a proto::Node]) -> Vec<&'a proto::Node> {
    let computed = nodes.iter().flat_map(|node| &node.outputs).map(String::as_str);
    let not_given: HashSet<&str> = computed.chain(initializers(model.graph()).map(|(name, _)| name)).collect();
    let given = nodes.iter().flat_map(|node| reads(node)).filter(|name| !not_given.contains(name));
    let mut data = given.chain(model.weights()).collect();
    let mut search = Search { functions: Functions::new(model), calls: HashMap::new(), found: HashMap::new() };
    search.follow(nodes, &mut data, 0);
    search.found.into_values().collect()
}

/// How many of a node's first inputs pass their elements on. The others give only a shape, a type or a setting, and
/// an input of the model that decides a setting becomes a constant.
fn data_inputs(node: &proto::Node) -> usize {
    match node.op.as_str() {
        "ConstantOfShape" | "EyeLike" | "NonZero" | "Range" | "Shape" | "Size" => 0,
        "CastLike" | "Compress" | "Expand" | "Reshape" | "Resize" | "Slice" | "Split" | "Squeeze" | "Tile" | "TopK"
        | "Unsqueeze" => 1,
        op if op.starts_with("Reduce") => 1,
        _ => usize::MAX,
    }
}

struct Search<'a> {
    functions: Functions<'a>,
    /// Which results of a function hold data, by which of its arguments do.
    calls: HashMap<(*const proto::Function, Vec<bool>), Vec<bool>>,
    found: HashMap<*const proto::Node, &'a proto::Node>,
}

impl<'a> Search<'a> {
    /// Adds the results of `nodes` that hold data to `data`.
    fn follow(&mut self, nodes: &[&'a proto::Node], data: &mut HashSet<&'a str>, depth: usize) {
        for &node in nodes {
            let arguments: Vec<bool> = node.inputs.iter().map(|name| data.contains(name.as_str())).collect();
            let results = match self.functions.of(node).filter(|_| ops::lowering(node).is_none()) {
                Some(function) => self.call(function, arguments, depth),
                None => vec![self.operator(node, &arguments, data, depth); node.outputs.len()],
            };
            let outputs = node.outputs.iter().zip(results);
            data.extend(outputs.filter(|(name, is_data)| *is_data && !name.is_empty()).map(|(name, _)| name.as_str()));
        }
    }

    /// Whether the results of an operator hold data.
    fn operator(&mut self, node: &'a proto::Node, arguments: &[bool], data: &HashSet<&'a str>, depth: usize) -> bool {
        let mask = match node.op.as_str() {
            "NonZero" => arguments.first(),
            "Compress" => arguments.get(1),
            _ => None,
        };
        if mask == Some(&true) && proto::is_default(&node.domain) {
            self.found.insert(node, node);
        }
        let takes_data = arguments.iter().take(data_inputs(node)).any(|&is_data| is_data);
        let mut gives_data = takes_data || node.op.starts_with("Random") || node.op == "Bernoulli";
        for graph in node.graphs() {
            let mut inner: HashSet<&str> = reads(node).into_iter().filter(|name| data.contains(name)).collect();
            // Any data that a loop reads may reach its state.
            if !inner.is_empty() {
                inner.extend(graph.inputs.iter().map(|input| &*input.name));
            }
            let outputs: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
            gives_data |= self.body(&graph.nodes, &outputs, inner, depth).contains(&true);
        }
        gives_data
    }

    fn call(&mut self, function: &'a proto::Function, arguments: Vec<bool>, depth: usize) -> Vec<bool> {
        let inputs = function.inputs.iter().zip(&arguments);
        let data = inputs.filter(|(_, is_data)| **is_data).map(|(name, _)| name.as_str()).collect();
        let key = (std::ptr::from_ref(function), arguments);
        if let Some(results) = self.calls.get(&key) {
            return results.clone();
        }
        // A model that expands beyond the limit is refused when it is imported.
        if self.calls.len() > limits::NODES {
            return Vec::new();
        }
        let outputs: Vec<&str> = function.outputs.iter().map(String::as_str).collect();
        let results = self.body(&function.nodes, &outputs, data, depth);
        self.calls.insert(key, results.clone());
        results
    }

    /// Which `outputs` hold data. A body that nests too deeply or has a cycle is left for the import to refuse.
    fn body(
        &mut self,
        nodes: &'a [proto::Node],
        outputs: &[&str],
        mut data: HashSet<&'a str>,
        depth: usize,
    ) -> Vec<bool> {
        if depth < limits::NESTING {
            self.follow(&needed(nodes, outputs, |_| false).unwrap_or_default(), &mut data, depth + 1);
        }
        outputs.iter().map(|name| data.contains(name)).collect()
    }
}
