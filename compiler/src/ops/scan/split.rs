//! Splits a body in three: work that does not wait for the state, the loop, and work that no later step waits for.
//!
//! The first and the last are done for all steps at once.

use std::collections::BTreeSet;
use std::{ops::Range, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_runtime::Result;

use super::looped::Loop;
use super::{Body, Settings, expand_scans, stacked};
use crate::Machine;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::{Stacked, map::Map, view::View};

/// Some steps of a body, as they are added to the graph around it.
pub(super) struct Shard<'a> {
    pub graph: &'a mut Graph,
    pub machine: &'a Machine,
    pub body: &'a Body,
    pub steps: usize,
    /// Whether the whole scan has one step. A shard of one step is a loop, so that its layouts are those of any other.
    pub is_single: bool,
    pub settings: Settings,
    /// The graph's value for each of the body's that is the same in every step.
    pub once: FxHashMap<Value, Value>,
    /// The graph's value that holds all steps of one of the body's.
    pub all: FxHashMap<Value, Value>,
}

impl Shard<'_> {
    /// Binds `leaves` to some steps of `sequences`.
    pub fn bind(&mut self, leaves: &[Value], sequences: &[Value], steps: &Range<usize>) -> Result {
        for (&leaf, &sequence) in leaves.iter().zip(sequences) {
            self.all.insert(leaf, self.graph.slice(sequence, 0, steps.clone())?);
        }
        Ok(())
    }

    /// Adds the nodes, and gives all steps of `wanted`. The `states` that are `kept` become the last ones.
    pub fn finish(mut self, states: &mut [Value], kept: &[bool], wanted: &[Value]) -> Result<Vec<Value>> {
        let body = &self.body.graph;
        if self.steps == 0 {
            return wanted
                .iter()
                .map(|&value| stacked(0, body.ty(value)))
                .map(|ty| self.graph.zeros(ty.dtype, &ty.shape))
                .collect();
        }
        let (carried, nodes) = self.needed(kept, wanted);
        for input in nodes.iter().flat_map(|&index| &body.nodes[index].inputs) {
            let info = &body.values()[input.0];
            if let (Origin::Constant(_), false) = (&info.origin, self.once.contains_key(input)) {
                self.once.insert(*input, self.graph.leaf(None, info.ty.clone(), info.origin.clone())?);
            }
        }
        let mut late = Vec::new();
        for node in nodes.into_iter().map(|index| &body.nodes[index]) {
            if let Some(inputs) =
                node.inputs.iter().map(|input| self.once.get(input).copied()).collect::<Option<Vec<_>>>()
            {
                self.once.extend(node.outputs.iter().copied().zip(self.graph.import(body, node, &inputs)?));
            } else if !(node.inputs.iter().all(|&input| self.is_bound(input)) && self.stack(node)?) {
                late.push(node);
            }
        }

        let looped = self.looped(&late, &carried);
        // A view of what the loop stores needs no storing of its own.
        let mut read = BTreeSet::<Value>::new();
        let mut after = Vec::new();
        read.extend(wanted);
        for (&node, &is_looped) in late.iter().zip(&looped).rev() {
            if (!is_looped || node.op.is_view()) && node.outputs.iter().any(|output| read.contains(output)) {
                node.outputs.iter().for_each(|output| _ = read.remove(output));
                read.extend(&node.inputs);
                after.push(node);
            }
        }
        let stored: Vec<Value> = read.into_iter().filter(|&value| !self.is_bound(value)).collect();
        let nodes: Vec<&Node> =
            late.iter().zip(looped).filter(|(_, is_looped)| *is_looped).map(|(node, _)| *node).collect();
        let initial: Vec<Value> = carried.iter().map(|&index| states[index]).collect();
        let results = self.add_loop(&nodes, &carried, &initial, &stored)?;
        carried.iter().zip(&results).for_each(|(&index, &last)| states[index] = last);
        self.all.extend(stored.into_iter().zip(results[carried.len()..].iter().copied()));
        after.into_iter().rev().try_for_each(|node| self.stack(node).map(drop))?;
        wanted.iter().map(|&value| self.all_steps(value)).collect()
    }

    fn is_bound(&self, value: Value) -> bool {
        self.once.contains_key(&value) || self.all.contains_key(&value)
    }

    /// The states and the nodes that the results depend on.
    fn needed(&self, kept: &[bool], wanted: &[Value]) -> (Vec<usize>, BTreeSet<usize>) {
        let Body { graph, states, .. } = self.body;
        let mut carried = Vec::<usize>::new();
        loop {
            let roots: Vec<Value> =
                carried.iter().map(|&index| states[index][1]).chain(wanted.iter().copied()).collect();
            let nodes = graph.ancestors(&roots, |value| self.is_bound(value));
            let read: FxHashSet<&Value> =
                nodes.iter().flat_map(|&index| &graph.nodes[index].inputs).chain(&roots).collect();
            let is_needed = |&index: &usize| kept.get(index) == Some(&true) || read.contains(&states[index][0]);
            let needed: Vec<usize> = (0..states.len()).filter(is_needed).collect();
            if needed == carried {
                return (carried, nodes);
            }
            carried = needed;
        }
    }

    /// Which of the `late` nodes are in the loop.
    fn looped(&self, late: &[&Node], carried: &[usize]) -> Vec<bool> {
        let states = || carried.iter().map(|&index| self.body.states[index]);
        let close = |looped: &mut Vec<bool>| {
            let mut read: FxHashSet<Value> = states().map(|[_, next]| next).collect();
            for (node, is_looped) in late.iter().zip(looped).rev() {
                *is_looped |= node.outputs.iter().any(|output| read.contains(output));
                read.extend(node.inputs.iter().filter(|_| *is_looped));
            }
        };
        let mut looped: Vec<bool> = late.iter().map(|node| self.stacking(node).is_none()).collect();
        close(&mut looped);
        // Element-wise work on what a step has just made is cheaper now, while that is in the cache.
        let mut near: FxHashSet<Value> = states().map(|[state, _]| state).collect();
        for (node, is_looped) in late.iter().zip(&mut looped) {
            let follows = node.inputs.iter().all(|input| near.contains(input) || self.is_bound(*input));
            *is_looped |= follows && (node.op::<Map>().is_some() || node.op.joins().is_some());
            near.extend(node.outputs.iter().filter(|_| *is_looped || follows && node.op.is_view()));
        }
        close(&mut looped);
        looped
    }

    fn stacking(&self, node: &Node) -> Option<Stacked> {
        let differs: Vec<bool> = node.inputs.iter().map(|input| !self.once.contains_key(input)).collect();
        node.op.for_all_steps(node, &self.body.graph, &differs)
    }

    fn all_steps(&mut self, value: Value) -> Result<Value> {
        match self.once.get(&value) {
            Some(&once) => self.graph.broadcast(once, &stacked(self.steps, self.body.graph.ty(value)).shape),
            None => Ok(self.all[&value]),
        }
    }

    /// Adds `node` for all steps at once, if that can be done.
    fn stack(&mut self, node: &Node) -> Result<bool> {
        let Some(Stacked { op, shared }) = self.stacking(node) else { return Ok(false) };
        let input = |(index, input): (usize, &Value)| {
            if shared == Some(index) { Ok(self.once[input]) } else { self.all_steps(*input) }
        };
        let mut inputs: Vec<Value> = node.inputs.iter().enumerate().map(input).collect::<Result<_>>()?;
        let types: Vec<_> =
            node.outputs.iter().map(|&output| stacked(self.steps, self.body.graph.ty(output))).collect();
        if node.op() == Some(&View::Broadcast) {
            let added = types[0].shape.len() - self.graph.shape(inputs[0]).len();
            inputs[0] = self.graph.unsqueeze(inputs[0], &(1..=added).collect::<Vec<_>>())?;
        }
        self.all.extend(node.outputs.iter().copied().zip(self.graph.add_as(node, op, &inputs, types)?));
        Ok(true)
    }

    /// Gives the last states, and then all steps of `stored`.
    fn add_loop(
        &mut self,
        nodes: &[&Node],
        carried: &[usize],
        initial: &[Value],
        stored: &[Value],
    ) -> Result<Vec<Value>> {
        let old = &self.body.graph;
        let states = carried.iter().map(|&index| self.body.states[index]);
        let results: Vec<Value> = states.clone().map(|[_, next]| next).chain(stored.iter().copied()).collect();
        let mut read = BTreeSet::<Value>::new();
        read.extend(nodes.iter().flat_map(|node| &node.inputs).chain(&results));
        let bound = |values: &FxHashMap<Value, Value>| {
            read.iter().filter_map(|value| Some((*value, *values.get(value)?))).collect::<Vec<_>>()
        };
        let leaves = [
            states.map(|[state, _]| state).zip(initial.iter().copied()).collect(),
            bound(&self.all),
            bound(&self.once),
        ];

        let (mut body, mut new, mut states) = (Body::new(), FxHashMap::default(), Vec::new());
        body.graph.step = self.graph.step;
        for (kind, (leaf, outer)) in (0..3).flat_map(|kind| leaves[kind].iter().map(move |&pair| (kind, pair))) {
            // A single step needs no loop.
            let value =
                if self.is_single { self.graph.reshape(outer, old.shape(leaf))? } else { body.leaf(old, leaf)? };
            [&mut states, &mut body.sequences, &mut body.captured][kind].push(value);
            new.insert(leaf, value);
        }
        let target = if self.is_single { &mut *self.graph } else { &mut body.graph };
        for node in nodes {
            let inputs: Vec<Value> = node.inputs.iter().map(|input| new[input]).collect();
            new.extend(node.outputs.iter().copied().zip(target.import(old, node, &inputs)?));
        }
        let results: Vec<Value> = results.iter().map(|result| new[result]).collect();
        let (next, outputs) = results.split_at(carried.len());
        if self.is_single || results.is_empty() {
            let outputs = outputs.iter().map(|&output| self.graph.unsqueeze(output, &[0]));
            return next.iter().copied().map(Ok).chain(outputs).collect();
        }
        body.states = states.iter().zip(next).map(|(&state, &next)| [state, next]).collect();
        body.outputs = outputs.to_vec();
        let live = (0..body.graph.values().len()).map(Value).collect();
        body.graph = expand_scans(&body.graph, &live, self.machine)?.unwrap_or(body.graph);
        let types = body.result_types(self.steps);
        let inputs = leaves.concat().into_iter().map(|(_, outer)| outer).collect::<Vec<_>>();
        self.graph.add(Arc::new(Loop { body, steps: self.steps, settings: self.settings }), &inputs, types, &[])
    }
}
