//! The nodes of an arm or of a loop's body, as a graph of their own.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tilewright_runtime::Result;

use super::Mark;
use crate::graph::{Graph, InnerGraph, Origin, Role, Type, Value};
use crate::lower::{Body, BufferView, Lowering, Partition, Work};
use crate::ops::scan::expand_scans;
use crate::passes::{fuse::fuse, prune::prune_body};

/// A function of tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subgraph {
    /// Its nodes, in one block.
    pub graph: Graph,
    /// The leaves that stand for its arguments.
    pub parameters: Vec<Value>,
    /// What it gives.
    pub results: Vec<Value>,
}

impl Graph {
    /// The nodes since `start` that `results` need. Random numbers are drawn outside, where their counters advance.
    fn traced_nodes(&self, start: Mark, results: &[Value]) -> BTreeSet<usize> {
        let is_counter = |value: &Value| self.values()[value.0].role == Role::Random;
        let is_drawn = |value: Value| self.producer(value).is_some_and(|node| node.inputs.iter().any(is_counter));
        self.ancestors(results, |value| value.0 < start.values || is_drawn(value))
    }

    /// The values that `results` need, and that the nodes since `start` do not compute.
    pub(super) fn captured(&self, start: Mark, results: &[Value]) -> Vec<Value> {
        let nodes = self.traced_nodes(start, results);
        let read = nodes.iter().flat_map(|&index| &self.nodes[index].inputs).chain(results).copied();
        let is_outer = |value: &Value| self.producer_index(*value).is_none_or(|index| !nodes.contains(&index));
        let distinct: BTreeSet<Value> = read.filter(is_outer).collect();
        distinct.into_iter().collect()
    }

    /// The function from `arguments`, which include all that is [captured](Self::captured), to `results`.
    pub(super) fn subgraph(&self, start: Mark, arguments: &[Value], results: &[Value]) -> Result<Subgraph> {
        let mut graph = Self::default();
        graph.open_block()?;
        graph.step = self.step;
        let mut copies = FxHashMap::default();
        for &argument in arguments {
            let info = &self.values()[argument.0];
            graph.location = info.location;
            copies.insert(argument, graph.leaf(info.name.as_deref(), info.ty.clone(), Origin::Input)?);
        }
        let parameters = arguments.iter().map(|argument| copies[argument]).collect();
        let results = graph.copy_nodes(self, &self.traced_nodes(start, results), copies, results)?;
        Ok(Subgraph { graph, parameters, results })
    }

    /// Adds some nodes of another graph, and gives the copies of `results`. `copies` has every leaf but the constants.
    fn copy_nodes(
        &mut self,
        from: &Self,
        nodes: &BTreeSet<usize>,
        mut copies: FxHashMap<Value, Value>,
        results: &[Value],
    ) -> Result<Vec<Value>> {
        let copy_of = |graph: &mut Self, copies: &FxHashMap<Value, Value>, value: &Value| match copies.get(value) {
            Some(&copy) => Ok(copy),
            None => graph.leaf(None, from.ty(*value).clone(), from.values()[value.0].origin.clone()),
        };
        for node in nodes.iter().map(|&index| &from.nodes[index]) {
            let inputs = node.inputs.iter().map(|input| copy_of(self, &copies, input)).collect::<Result<Vec<_>>>()?;
            let outputs = self.import(from, node, &inputs)?;
            copies.extend(node.outputs.iter().copied().zip(outputs));
        }
        results.iter().map(|result| copy_of(self, &copies, result)).collect()
    }
}

impl Subgraph {
    pub(super) fn result_types(&self) -> Vec<Type> {
        self.results.iter().map(|&result| self.graph.ty(result).clone()).collect()
    }

    /// It captures all its parameters but the first `skipped`.
    pub(super) fn as_inner_graph(&self, skipped: usize) -> InnerGraph<'_> {
        InnerGraph {
            graph: &self.graph,
            results: self.results.clone(),
            captured: &self.parameters[skipped..],
            hoists: true,
        }
    }

    pub(super) fn with_graph(&self, graph: Graph) -> Self {
        Self { graph, parameters: self.parameters.clone(), results: self.results.clone() }
    }

    pub(super) fn is_fallible(&self) -> bool {
        self.graph.nodes.iter().any(|node| node.op.is_fallible())
    }

    /// Which results change smoothly with the marked parameters.
    pub(super) fn varies(&self, parameters: &[bool]) -> Vec<bool> {
        let marked = self.parameters.iter().zip(parameters).filter(|(_, varies)| **varies);
        let mut varying: FxHashSet<Value> = marked.map(|(parameter, _)| *parameter).collect();
        for node in &self.graph.nodes {
            let inputs: Vec<bool> = node.inputs.iter().map(|input| varying.contains(input)).collect();
            let outputs = node.outputs.iter().zip(node.op.varies(&inputs, node.outputs.len()));
            let smooth = outputs.filter(|(output, varies)| *varies && self.graph.dtype(**output).is_float());
            varying.extend(smooth.map(|(output, _)| *output));
        }
        self.results.iter().map(|result| varying.contains(result)).collect()
    }

    /// Adds the gradients of the `wanted` arguments to `outer`, with the forward nodes that those need.
    pub(super) fn trace_gradients(
        &self,
        outer: &mut Graph,
        arguments: &[Value],
        wanted: &[bool],
        seeds: &[Option<Value>],
    ) -> Result<Vec<Option<Value>>> {
        let mut graph = self.graph.clone();
        let mut copies: FxHashMap<Value, Value> =
            self.parameters.iter().copied().zip(arguments.iter().copied()).collect();
        let mut inner_seeds = Vec::new();
        for (&result, &seed) in self.results.iter().zip(seeds) {
            let Some(seed) = seed else { continue };
            let leaf = graph.leaf(None, outer.ty(seed).clone(), Origin::Input)?;
            copies.insert(leaf, seed);
            inner_seeds.push((result, leaf));
        }
        let positions: Vec<usize> = (0..arguments.len()).filter(|&position| wanted[position]).collect();
        let leaves: Vec<Value> = positions.iter().map(|&position| self.parameters[position]).collect();
        let sums = graph.sweep(&inner_seeds, &leaves, None)?;

        let found = positions.into_iter().zip(sums).filter_map(|(position, sum)| Some((position, sum?)));
        let (positions, sums): (Vec<usize>, Vec<Value>) = found.unzip();
        let copied = outer.copy_nodes(&graph, &graph.ancestors(&sums, |_| false), copies, &sums)?;
        let mut gradients = vec![None; arguments.len()];
        for (position, gradient) in positions.into_iter().zip(copied) {
            gradients[position] = Some(gradient);
        }
        Ok(gradients)
    }

    /// The work that reads `arguments` and fills `targets`. What reads only `invariant` arguments is hoisted out of it.
    pub(super) fn lower(
        &self,
        lowering: &mut Lowering<'_>,
        arguments: &[BufferView],
        invariant: &[bool],
        targets: &[BufferView],
    ) -> Result<Vec<Work>> {
        let results: FxHashSet<Value> = self.results.iter().copied().collect();
        let live = prune_body(&self.graph, results.clone())?.live;
        let expanded = expand_scans(&self.graph, &live, &lowering.machine)?;
        let graph = expanded.as_ref().unwrap_or(&self.graph);
        let mut blocks = fuse(graph, prune_body(graph, results)?, lowering.skipped);
        // Results are written to the targets, so none needs lasting memory of its own.
        blocks.exported.clear();

        let mut destinations = FxHashMap::<Value, Vec<BufferView>>::default();
        for (&result, target) in self.results.iter().zip(targets) {
            destinations.entry(result).or_default().push(target.clone());
        }
        let marked = self.parameters.iter().zip(invariant).filter(|(_, is_invariant)| **is_invariant);
        let body = Body {
            graph,
            blocks: &blocks,
            leaves: self.parameters.iter().copied().zip(arguments.iter().cloned()).collect(),
            invariant: marked.map(|(parameter, _)| *parameter).collect(),
            destinations,
        };
        lowering.nested(body, Partition::PerOperation)
    }
}
