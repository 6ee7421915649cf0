//! Moves assignments behind the last operation that can fail, so that a run on bad data changes no variable.

use rustc_hash::FxHashSet;

use crate::graph::{Graph, Node, Value};

/// An assignment stays where it is if something on the way reads its target or changes its inputs.
pub fn defer_assignments(graph: &Graph, nodes: &mut Vec<Node>) {
    let Some(last) = nodes.iter().rposition(|node| node.op.is_fallible()) else { return };
    let later = nodes.split_off(last + 1);
    let mut read = FxHashSet::<Value>::default();
    let mut written = FxHashSet::<Value>::default();
    let mut kept = Vec::new();
    let mut deferred = Vec::new();
    for node in nodes.drain(..).rev() {
        let roots: Vec<Value> = node.inputs.iter().map(|&input| graph.root(input)).collect();
        let is_free = node.writes.iter().all(|target| !read.contains(target))
            && roots.iter().chain(&node.writes).all(|value| !written.contains(value));
        if !node.writes.is_empty() && is_free && !node.op.is_fallible() {
            deferred.push(node);
        } else {
            read.extend(roots);
            written.extend(&node.writes);
            kept.push(node);
        }
    }
    nodes.extend(kept.into_iter().rev().chain(deferred.into_iter().rev()).chain(later));
}
