//! Gradients for computed tensors.
//!
//! While a graph is traced, some later work reads a copy of a tensor, or goes round it through a rewrite. The gradient
//! of a leaf is the same either way, but that of the tensor itself would miss those paths. So the graph notes them.

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_runtime::{Result, fail};

use crate::graph::{Graph, Origin, Value};

/// Where the paths of gradients differ from what the nodes read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Detours {
    /// Each copy, with the tensor that it stands for, in the order in which they were made.
    pub copies: Vec<[Value; 2]>,
    /// Each result of a rewrite, with the tensor that it replaced.
    pub rewrites: Vec<[Value; 2]>,
    /// Each tensor whose gradient goes to an earlier one with the same value and a cheaper rule, with that one.
    pub stand_ins: Vec<[Value; 2]>,
}

impl Graph {
    /// `target` and its copies. Its gradient is the sum of theirs.
    pub(super) fn with_copies(&self, target: Value) -> Result<Vec<Value>> {
        let mut all = vec![target];
        if self.producer(target).is_none() {
            return Ok(all);
        }
        let ancestors = self.ancestors(&all, |_| false).into_iter();
        let mut read = ancestors.flat_map(|index| &self.nodes[index].inputs);
        if self.scans.is_empty() && read.any(|input| matches!(self.values()[input.0].origin, Origin::Step)) {
            let target = self.describe(target);
            fail!(Graph, "{target} is inside a scan, and has no gradient outside it: add a sequence of zeros to it");
        }
        for &[copy, original] in &self.detours.copies {
            if all.contains(&original) {
                all.push(copy);
            }
        }
        Ok(all)
    }

    /// The rewrites that go round one of `targets`: each result, with the tensor that it replaced.
    pub(super) fn rewrites_around(&self, targets: &[Value]) -> FxHashMap<Value, Value> {
        let producers: FxHashSet<usize> = targets.iter().filter_map(|&target| self.producer_index(target)).collect();
        let goes_round = |&&[result, replaced]: &&[Value; 2]| {
            let (Some(last), Some(old)) = (self.producer_index(result), self.producer_index(replaced)) else {
                return false;
            };
            let new_nodes = self.nodes.get(old + 1..=last).unwrap_or_default();
            let kept: FxHashSet<Value> = new_nodes.iter().flat_map(|node| node.inputs.iter().copied()).collect();
            !new_nodes.is_empty()
                && self
                    .ancestors(&[replaced], |value| kept.contains(&value))
                    .iter()
                    .any(|node| producers.contains(node))
        };
        let rewrites = self.detours.rewrites.iter().filter(|_| !producers.is_empty());
        rewrites.filter(goes_round).map(|&[result, replaced]| (result, replaced)).collect()
    }
}
