//! `variable = concat(variable[..a], part, variable[b..])` writes only the part.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_runtime::Result;

use super::State;
use crate::graph::{Graph, Node, Value};
use crate::ops::Primitive;
use crate::ops::assign::AssignSlice;

pub(super) fn assign_in_place(state: &mut State<'_>, block: usize) -> Result {
    let mut replacements = FxHashMap::default();
    let nodes = &state.blocks.nodes[block];
    for (position, node) in nodes.iter().enumerate() {
        replacements.extend(changed_part(&state.graph, &nodes[..position], node).map(|found| (position, found)));
    }
    if replacements.is_empty() {
        return Ok(());
    }
    let mut nodes = std::mem::take(&mut state.blocks.nodes[block]);
    for (position, node) in nodes.iter_mut().enumerate() {
        if let Some((op, part)) = replacements.remove(&position) {
            *node = state.new_node(node, Arc::new(op), &[part], Vec::new(), &node.writes)?;
            state.note_rewrite("slice in place");
        }
    }
    state.set_block(block, nodes);
    Ok(())
}

/// If `node` assigns a variable its own contents with one other part in them: where that goes, and the part.
fn changed_part(graph: &Graph, earlier: &[Node], node: &Node) -> Option<(AssignSlice, Value)> {
    let (&[variable], &[joined], Primitive::Map(expr)) = (&node.writes[..], &node.inputs[..], node.op.primitive()?)
    else {
        return None;
    };
    let concat = graph.producer(joined).filter(|_| expr.nodes.len() == 1 && graph.ty(joined) == graph.ty(variable))?;
    let axis = concat.op.joins()?;
    // Only what has been read since the variable's last assignment is still in it.
    let current = earlier.rsplit(|other| other.writes.contains(&variable)).next()?;
    current.iter().any(|other| other.outputs.contains(&joined)).then_some(())?;
    let is_in_place = |part: Value, start: usize| {
        let slice = current.iter().rfind(|other| other.outputs.contains(&part) && other.inputs[..] == [variable]);
        matches!(slice.and_then(|slice| slice.op.primitive()), Some(Primitive::Slice { axis: own, start: first }) if (own, first) == (axis, start))
    };
    let mut changed = Vec::new();
    let mut start = 0;
    for &part in &concat.inputs {
        if !is_in_place(part, start) {
            changed.push((AssignSlice { axis, start }, part));
        }
        start += graph.shape(part)[axis];
    }
    // A part that is a variable itself is read later than the concatenation read it.
    let is_unchanged = |part: Value| earlier.iter().all(|other| !other.writes.contains(&part));
    changed.pop().filter(|&(_, part)| changed.is_empty() && is_unchanged(part))
}
