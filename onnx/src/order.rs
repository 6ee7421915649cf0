//! Which nodes some tensors need, and in which order.

use std::collections::{HashMap, HashSet};

use tilewright_runtime::{Result, fail};

use crate::proto;

#[derive(Clone, Copy)]
pub enum Initializer<'a> {
    Dense(&'a proto::Tensor),
    Sparse(&'a proto::SparseTensor),
}

pub fn initializers(graph: &proto::Graph) -> impl Iterator<Item = (&str, Initializer<'_>)> {
    let sparse = graph
        .sparse_initializers
        .iter()
        .filter_map(|tensor| Some((&*tensor.values.as_ref()?.name, Initializer::Sparse(tensor))));
    graph.initializers.iter().map(|tensor| (&*tensor.name, Initializer::Dense(tensor))).chain(sparse)
}

/// A node, for a message.
pub fn describe(node: &proto::Node) -> String {
    let name = node.outputs.first().filter(|_| node.name.is_empty()).unwrap_or(&node.name);
    format!("the {} node `{}`", node.op.escape_debug(), name.escape_debug())
}

/// The names that a node reads, with those that its graphs take from around them.
pub fn reads(node: &proto::Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
    for graph in node.graphs() {
        let declared = graph.inputs.iter().map(|input| &*input.name).chain(initializers(graph).map(|(name, _)| name));
        let own: HashSet<&str> =
            graph.nodes.iter().flat_map(|node| &node.outputs).map(String::as_str).chain(declared).collect();
        let read = graph.nodes.iter().flat_map(reads).chain(graph.outputs.iter().map(|output| &*output.name));
        names.extend(read.filter(|name| !own.contains(name)));
    }
    names
}

/// The nodes that compute `wanted` from what `is_known`, each after those that it needs. Any order in the file will do.
pub fn needed<'a>(
    nodes: &'a [proto::Node],
    wanted: &[&str],
    is_known: impl Fn(&str) -> bool,
) -> Result<Vec<&'a proto::Node>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        if let Some(name) =
            node.outputs.iter().find(|name| !name.is_empty() && producers.insert(name.as_str(), index).is_some())
        {
            fail!(Graph, "`{}` is computed twice", name.escape_debug());
        }
    }
    let producer = |name: &&str| producers.get(*name).filter(|_| !is_known(name)).map(|&index| (index, false));
    let mut pending = Vec::from_iter(wanted.iter().rev().filter_map(producer));
    let mut is_done = HashMap::new();
    let mut order = Vec::new();
    while let Some((index, is_ready)) = pending.pop() {
        match is_done.get(&index) {
            _ if is_ready => order.push(&nodes[index]),
            Some(true) => continue,
            Some(false) => fail!(Graph, "{} depends on its own result", describe(&nodes[index])),
            None => pending
                .extend([(index, true)].into_iter().chain(reads(&nodes[index]).iter().rev().filter_map(producer))),
        }
        is_done.insert(index, is_ready);
    }
    Ok(order)
}
