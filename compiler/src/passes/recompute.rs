//! Computes marked parts of the forward pass again for their gradients, so that their tensors need not be kept.
//!
//! It runs after the rules and the choice of layouts, and the copies take the layouts of their originals. So every
//! result has the bits that it has without the marks.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_runtime::Result;

use super::State;
use crate::graph::{Node, Value};
use crate::ops::identity;

pub(super) fn recompute(state: &mut State<'_>, block: usize) -> Result {
    if state.blocks.nodes[block].iter().all(|node| node.recomputed.is_none()) {
        return Ok(());
    }
    let nodes = std::mem::take(&mut state.blocks.nodes[block]);
    let kept = kept_tensors(state, &nodes);
    // The variables that change before the last gradient, such as the counter of a dropout.
    let last_gradient = nodes.iter().rposition(Node::is_gradient).unwrap_or(0);
    let changing: FxHashSet<Value> = nodes[..last_gradient].iter().flat_map(|node| &node.writes).copied().collect();

    let mut pass = Recomputation::default();
    for mut node in nodes {
        if node.is_gradient() {
            pass.read_copies(state, &mut node)?;
        }
        if node.recomputed.is_some() {
            let mut recipe = node.clone();
            for input in recipe.inputs.iter_mut().filter(|input| changing.contains(input)) {
                let snapshot =
                    state.new_node(&node, identity(), &[*input], vec![state.graph.ty(*input).clone()], &[])?;
                *input = snapshot.outputs[0];
                pass.nodes.push(snapshot);
            }
            let dropped = node.outputs.iter().filter(|output| !kept.contains(output));
            pass.dropped.extend(dropped.map(|&output| (output, pass.recipes.len())));
            pass.recipes.push(recipe);
        }
        pass.nodes.push(node);
    }
    state.set_block(block, pass.nodes);
    Ok(())
}

/// The tensors that stay: those that leave their marked part other than for a gradient, and those that cannot be
/// computed twice.
fn kept_tensors(state: &State<'_>, nodes: &[Node]) -> FxHashSet<Value> {
    let mut parts = FxHashMap::default();
    let mut kept = state.blocks.exported.clone();
    for node in nodes {
        if !node.is_gradient() {
            kept.extend(node.inputs.iter().filter(|input| parts.get(input) != Some(&node.recomputed)));
        }
        if node.has_effect() || node.op.communicates() {
            kept.extend(&node.outputs);
        }
        parts.extend(node.outputs.iter().map(|output| (output, node.recomputed)));
    }
    let roots = Vec::from_iter(kept.iter().map(|&value| state.graph.root(value)));
    kept.extend(roots);
    kept
}

#[derive(Default)]
struct Recomputation {
    /// The block so far.
    nodes: Vec<Node>,
    /// The marked nodes, with inputs that still hold later what they held then.
    recipes: Vec<Node>,
    /// Each tensor that is not kept, with the index of its recipe.
    dropped: FxHashMap<Value, usize>,
    /// The copy of each that has been computed again.
    copies: FxHashMap<Value, Value>,
}

impl Recomputation {
    /// Makes `user` read copies of the dropped tensors of other parts, and adds the nodes of those that are new.
    fn read_copies(&mut self, state: &mut State<'_>, user: &mut Node) -> Result {
        let is_foreign = |input: &Value| {
            self.dropped.get(input).is_some_and(|&recipe| self.recipes[recipe].recomputed != user.recomputed)
        };
        let wanted = Vec::from_iter(user.inputs.iter().copied().filter(is_foreign));
        let mut missing = BTreeSet::new();
        let mut pending = wanted.clone();
        while let Some(value) = pending.pop() {
            if let Some(&recipe) = self.dropped.get(&value)
                && !self.copies.contains_key(&value)
                && missing.insert(recipe)
            {
                pending.extend(&self.recipes[recipe].inputs);
            }
        }
        for recipe in missing.into_iter().map(|index| &self.recipes[index]) {
            let inputs = Vec::from_iter(recipe.inputs.iter().map(|input| *self.copies.get(input).unwrap_or(input)));
            let types = recipe.outputs.iter().map(|&output| state.graph.ty(output).clone()).collect();
            let like = Node { step: "recompute", ..recipe.clone() };
            let copy = state.new_node(&like, recipe.op.clone(), &inputs, types, &[])?;
            for (&original, &new) in recipe.outputs.iter().zip(&copy.outputs) {
                state.layouts[new.0] = state.layouts[original.0].clone();
                if self.dropped.contains_key(&original) {
                    self.copies.insert(original, new);
                }
            }
            self.nodes.push(copy);
        }
        user.inputs.iter_mut().filter(|input| wanted.contains(input)).for_each(|input| *input = self.copies[input]);
        Ok(())
    }
}
