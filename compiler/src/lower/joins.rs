//! Lets a product write its result straight into the tensor that joins it with others, such as the channels of an
//! inception block.

use std::ops::Range;

use super::{BufferView, Life, Lowering};
use crate::Optimisation;
use crate::graph::{Node, Value};

/// Where a tensor lies in the one that is its only reader.
#[derive(Clone)]
pub(super) struct JoinedPart {
    joined: Value,
    axis: usize,
    range: Range<usize>,
}

impl Lowering<'_> {
    /// Notes the parts that are only joined. The body of a loop has its own way of doing that.
    pub(super) fn find_joined_parts(&mut self, nodes: &[Node]) {
        self.joined_parts.clear();
        if self.partition.is_some() || self.finds_nan || self.skipped.contains(&Optimisation::Fusion) {
            return;
        }
        for node in nodes {
            let Some(axis) = node.op.joins() else { continue };
            let mut start = 0;
            for &part in &node.inputs {
                let range = start..start + self.graph.shape(part)[axis];
                start = range.end;
                if self.is_read_once(part) {
                    self.joined_parts.insert(part, JoinedPart { joined: node.outputs[0], axis, range });
                }
            }
        }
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
            let life = &mut self.storage[buffer.0].life;
            if *life == Life::Temporary {
                *life = Life::Shared;
            }
        }
        let view = self.view_of(joined).sliced(axis, &range);
        self.views[value.0].insert(view).clone()
    }
}
