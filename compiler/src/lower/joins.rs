//! Lets a product write its result straight into the tensor that joins it with others, such as the channels of an
//! inception block. And where each join extends the one before, as in a dense block, all share the last one's memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{BufferView, Lowering};
use crate::Optimisation;
use crate::graph::{Graph, Node, Value};

/// Where a tensor lies in the one that is its only reader.
#[derive(Clone)]
pub(super) struct JoinedPart {
    joined: Value,
    axis: usize,
    range: Range<usize>,
}

/// A join whose parts are the first ones of another, or that extends such a join.
#[derive(Clone, Copy)]
pub(super) struct GrowingJoin {
    /// The result of the last and longest.
    whole: Value,
    /// The number of the parts of the one that it extends, or 0.
    earlier_parts: usize,
}

/// Each input of `join`, with where it lies along the result's `axis`.
pub(crate) fn parts_of(graph: &Graph, join: &Node, axis: usize) -> impl Iterator<Item = (Value, Range<usize>)> {
    let mut end = 0;
    join.inputs.iter().map(move |&part| {
        let start = end;
        end += graph.shape(part)[axis];
        (part, start..end)
    })
}

impl Lowering<'_> {
    /// Notes the parts that are only joined. The body of a loop has its own way of doing that.
    pub(super) fn find_joined_parts(&mut self, nodes: &[Node]) {
        self.joined_parts.clear();
        self.growing_joins.clear();
        if self.partition.is_some() || self.finds_nan || self.skipped.contains(&Optimisation::Fusion) {
            return;
        }
        self.find_growing_joins(nodes);
        for node in nodes {
            let Some(axis) = node.op.joins() else { continue };
            if self.growing_joins.contains_key(&node.outputs[0]) {
                continue;
            }
            for (part, range) in parts_of(self.graph, node, axis) {
                if self.is_read_once(part) {
                    self.joined_parts.insert(part, JoinedPart { joined: node.outputs[0], axis, range });
                }
            }
        }
    }

    fn find_growing_joins(&mut self, nodes: &[Node]) {
        // A part that is computed here stays as it is. One that is or views a variable might be assigned between two joins.
        let stays = |&part: &Value| self.graph.producer(part).is_some_and(|node| !node.op.is_view());
        let mut chains: FxHashMap<(Value, usize), Vec<&Node>> = FxHashMap::default();
        for node in nodes.iter().filter(|_| self.placements.is_empty()) {
            let Some(axis) = node.op.joins() else { continue };
            if !node.inputs.iter().all(stays) || self.blocks.exported.contains(&node.outputs[0]) {
                continue;
            }
            let chain = chains.entry((node.inputs[0], axis)).or_default();
            if chain.last().is_none_or(|last| node.inputs.starts_with(&last.inputs)) {
                chain.push(node);
            }
        }
        for chain in chains.values().filter(|chain| chain.len() > 1) {
            let whole = chain[chain.len() - 1].outputs[0];
            let mut earlier_parts = 0;
            for node in chain {
                self.growing_joins.insert(node.outputs[0], GrowingJoin { whole, earlier_parts });
                earlier_parts = node.inputs.len();
            }
        }
    }

    /// Places the result of `join` at the start of the longest join that extends it, if their axis is innermost. It gives the
    /// number of the parts that are there already.
    pub fn place_growing_join(&mut self, join: &Node, axis: usize) -> Option<usize> {
        let result = join.outputs[0];
        let GrowingJoin { whole, earlier_parts } = *self.growing_joins.get(&result)?;
        if earlier_parts == 0 {
            let order = self.orders[whole.0].clone().filter(|order| order.last() == Some(&axis))?;
            // Work on weights alone is better hoisted.
            (!self.is_invariant(self.view_of(join.inputs[0])) && !self.destinations.contains_key(&whole))
                .then_some(())?;
            let buffer = self.output(whole, &order).buffer;
            self.allow_several_writers(buffer);
        }
        let view = self.views[whole.0].as_ref()?.sliced(axis, &(0..self.graph.shape(result)[axis]));
        self.alias(result, view);
        Some(earlier_parts)
    }

    /// Gives a result of `product` memory in `order`, with whole rows that may have gaps between them.
    pub(super) fn output_of_product(&mut self, product: &Node, value: Value, order: &[usize]) -> BufferView {
        // A task that shares its result's memory with others cannot be hoisted.
        let varies = !self.is_invariant(self.view_of(product.inputs[0]));
        let is_in_order = |part: &JoinedPart| match (&self.views[part.joined.0], &self.orders[part.joined.0]) {
            (Some(view), _) => view.is_dense(order),
            (None, own) => own.as_ref().is_none_or(|own| own == order),
        };
        let part = self.joined_parts.get(&value).filter(|part| order.last() == Some(&part.axis) && is_in_order(part));
        let Some(JoinedPart { joined, axis, range }) = part.filter(|_| varies).cloned() else {
            return self.output(value, order);
        };
        if self.views[joined.0].is_none() {
            let buffer = self.output(joined, order).buffer;
            self.allow_several_writers(buffer);
        }
        let view = self.view_of(joined).sliced(axis, &range);
        self.views[value.0].insert(view).clone()
    }
}
