//! Whether all the nodes that some tensors need can be imported.

use std::collections::{BTreeMap, HashSet};

use tilewright_runtime::{Result, fail};

use super::data_sizes::sized_by_data;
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

pub fn unsupported(model: &Model, wanted: &[&str]) -> Result<BTreeMap<String, usize>> {
    let nodes = needed(&model.graph().nodes, wanted, |_| false)?;
    let mut counts = lacking(model, nodes.clone());
    count(&mut counts, sized_by_data(model, &nodes));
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

fn count(counts: &mut BTreeMap<String, usize>, nodes: Vec<&proto::Node>) {
    for node in nodes {
        *counts.entry(node.op.clone()).or_default() += 1;
    }
}

pub fn check_supported(model: &Model, wanted: &[&str]) -> Result {
    check_nodes(model, &needed(&model.graph().nodes, wanted, |_| false)?)
}

/// The error lists every unsupported operator.
pub fn check_nodes(model: &Model, nodes: &[&proto::Node]) -> Result {
    let describe = |(name, count): (String, usize)| {
        let is_sized_by_data = matches!(&*name, "Compress" | "NonMaxSuppression" | "NonZero" | "Unique");
        let reason = if is_sized_by_data { ", its output size depends on the data" } else { "" };
        format!("{} ({count} node{}{reason})", name.escape_debug(), if count == 1 { "" } else { "s" })
    };
    let mut counts = lacking(model, nodes.into());
    if counts.is_empty() {
        return Ok(());
    }
    // Alone, these are left for the import to refuse, which knows exactly what is constant.
    count(&mut counts, sized_by_data(model, nodes));
    fail!(
        Graph,
        "these operators are not supported: {}",
        counts.into_iter().map(describe).collect::<Vec<_>>().join(", ")
    );
}
