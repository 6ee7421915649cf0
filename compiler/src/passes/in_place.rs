//! `variable = concat(variable[..a], part, variable[b..])` writes only the part, and so does the same with a start
//! that comes from data.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_runtime::Result;

use super::State;
use crate::graph::{Graph, Node, Operator, Value};
use crate::ops::Primitive;
use crate::ops::assign::AssignSlice;
use crate::ops::live::AssignSliceAt;

pub(super) fn assign_in_place(state: &mut State<'_>, block: usize) -> Result {
    let mut replacements = FxHashMap::default();
    let nodes = &state.blocks.nodes[block];
    for (position, node) in nodes.iter().enumerate() {
        let found = changed_part(&state.graph, &nodes[..position], node)
            .or_else(|| changed_live_part(&state.graph, &nodes[..position], node));
        replacements.extend(found.map(|found| (position, found)));
    }
    if replacements.is_empty() {
        return Ok(());
    }
    let mut nodes = std::mem::take(&mut state.blocks.nodes[block]);
    for (position, node) in nodes.iter_mut().enumerate() {
        if let Some((op, inputs)) = replacements.remove(&position) {
            *node = state.new_node(node, op, &inputs, Vec::new(), &node.writes)?;
            state.note_rewrite("slice in place");
        }
    }
    state.set_block(block, nodes);
    Ok(())
}

/// An assignment of a part, with its inputs.
type Partial = (Arc<dyn Operator>, Vec<Value>);

/// If `node` only copies to a variable: that variable, the node that makes what is copied, and the nodes since the
/// variable's last assignment. Only what those have read of it is still in it.
fn assignment<'a>(graph: &Graph, earlier: &'a [Node], node: &Node) -> Option<(Value, &'a Node, &'a [Node])> {
    let (&[variable], &[new], Primitive::Map(expr)) = (&node.writes[..], &node.inputs[..], node.op.primitive()?) else {
        return None;
    };
    (expr.nodes.len() == 1 && graph.ty(new) == graph.ty(variable)).then_some(())?;
    let current = earlier.rsplit(|other| other.writes.contains(&variable)).next()?;
    Some((variable, current.iter().rfind(|other| other.outputs.contains(&new))?, current))
}

/// An input that is a variable itself is read later than it was, so it must not have been assigned.
fn is_unchanged(earlier: &[Node], input: Value) -> bool {
    earlier.iter().all(|other| !other.writes.contains(&input))
}

/// If `node` assigns a variable its own `with_slice_at`.
fn changed_live_part(graph: &Graph, earlier: &[Node], node: &Node) -> Option<Partial> {
    let (variable, maker, current) = assignment(graph, earlier, node)?;
    let (Primitive::WithSliceAt { axis }, [base, inputs @ ..]) = (maker.op.primitive()?, &maker.inputs[..]) else {
        return None;
    };
    let since = current.rsplit(|other| other.outputs == maker.outputs).next()?;
    // The start is checked where the assignment is, so no other variable may have been assigned by then.
    let is_first = since.iter().all(|other| other.writes.is_empty());
    (*base == variable && is_first).then(|| (Arc::new(AssignSliceAt(axis)) as _, inputs.to_vec()))
}

/// If `node` assigns a variable its own contents with one other part in them.
fn changed_part(graph: &Graph, earlier: &[Node], node: &Node) -> Option<Partial> {
    let (variable, concat, current) = assignment(graph, earlier, node)?;
    let axis = concat.op.joins()?;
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
    let (op, part) = changed.pop().filter(|&(_, part)| changed.is_empty() && is_unchanged(earlier, part))?;
    Some((Arc::new(op), vec![part]))
}
