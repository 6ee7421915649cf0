//! Whether all the nodes that some tensors need can be imported.

use std::collections::{BTreeMap, HashSet};

use tilewright_runtime::{Result, fail};

use super::{Functions, ops, signature};
use crate::order::needed;
use crate::{Model, proto};

/// The operators without a lowering among `nodes` and within them, each with its number of nodes.
fn lacking<'a>(model: &'a Model, mut pending: Vec<&'a proto::Node>) -> BTreeMap<String, usize> {
    let functions = Functions::new(model);
    let mut expanded = HashSet::new();
    let mut counts = BTreeMap::new();
    while let Some(node) = pending.pop() {
        pending.extend(node.graphs().flat_map(|graph| &graph.nodes));
        match functions.of(node) {
            _ if ops::lowering(node).is_some() => {}
            Some(function) if expanded.insert(std::ptr::from_ref(function)) => pending.extend(&function.nodes),
            Some(_) => {}
            None => {
                let name = if proto::is_default(&node.domain) {
                    node.op.clone()
                } else {
                    format!("{}.{}", node.domain, node.op)
                };
                *counts.entry(name).or_default() += 1;
            }
        }
    }
    counts
}

/// What even a predictor refuses.
pub fn unsupported(model: &Model, wanted: &[&str]) -> Result<BTreeMap<String, usize>> {
    let nodes = needed(&model.graph().nodes, wanted, |_| false)?;
    let mut counts = lacking(model, nodes.clone());
    for node in nodes.into_iter().filter(|node| ops::lowering(node).is_some()) {
        let problem = match ops::opset(node, model.opset()) {
            Err(_) => "of this opset",
            Ok(opset) if signature::check_operator(node, opset).is_err() => "with these attributes or inputs",
            Ok(_) => continue,
        };
        *counts.entry(format!("{} {problem}", node.op)).or_default() += 1;
    }
    Ok(counts)
}

/// Fails unless every operator that `wanted` need can be imported.
pub fn check_supported(model: &Model, wanted: &[&str]) -> Result {
    check_nodes(model, &needed(&model.graph().nodes, wanted, |_| false)?)
}

/// The error lists every operator that is lacking.
pub fn check_nodes(model: &Model, nodes: &[&proto::Node]) -> Result {
    let counts = lacking(model, nodes.into());
    if counts.is_empty() {
        return Ok(());
    }
    let describe = |(name, count): (String, usize)| {
        format!("{} ({count} node{})", name.escape_debug(), if count == 1 { "" } else { "s" })
    };
    fail!(Graph, "these operators are not supported: {}", Vec::from_iter(counts.into_iter().map(describe)).join(", "));
}
