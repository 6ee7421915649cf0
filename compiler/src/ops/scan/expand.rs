//! Replaces each scan and its gradient by their shards.
//!
//! With one shard, the forward loop keeps what the backward one needs. With more, it keeps only the state at the start
//! of each, and the backward pass runs each again. Sums over steps go on from shard to shard, so no bit changes.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_codelets::expr::Binary;
use tilewright_runtime::{DType, Result};

use super::gradient::{ScanGradient, Term};
use super::split::Shard;
use super::step_sum::StepSum;
use super::{Body, Scan, Settings};
use crate::Machine;
use crate::graph::{Graph, Node, Value};
use crate::machine::evenly;

/// What a scan leaves for its gradient.
#[derive(Clone, Default)]
struct Trace {
    /// The states at the start of each shard.
    starts: Vec<Vec<Value>>,
    residuals: FxHashMap<Value, Value>,
}

/// The graph without live scans, if it has any.
pub(crate) fn expand_scans(graph: &Graph, live: &FxHashSet<Value>, machine: &Machine) -> Result<Option<Graph>> {
    let is_live = |node: &Node| node.outputs.iter().any(|output| live.contains(output));
    let live_nodes = || graph.nodes.iter().filter(|node| is_live(node));
    if !live_nodes().any(|node| node.op::<Scan>().is_some() || node.op::<ScanGradient>().is_some()) {
        return Ok(None);
    }
    // A gradient takes its scan's first result as an input, which tells which scan it belongs to.
    let link = |node: &Node, op: &ScanGradient| node.inputs[op.forward.body.parts(&node.inputs).concat().len()];
    let mut requests = FxHashMap::<Value, BTreeSet<Value>>::default();
    for (node, op) in live_nodes().filter_map(|node| Some((node, node.op::<ScanGradient>()?))) {
        requests.entry(link(node, op)).or_default().extend(&op.residuals);
    }
    let mut traces = FxHashMap::default();
    let expanded = graph.rewritten(|graph, node| {
        let mut expansion = Expansion { graph, machine, inputs: &node.inputs };
        if let Some(scan) = node.op::<Scan>().filter(|_| is_live(node)) {
            let used: Vec<bool> = node.outputs.iter().map(|output| live.contains(output)).collect();
            let (results, trace) = expansion.forward(scan, &used, requests.get(&node.outputs[0]))?;
            traces.insert(node.outputs[0], trace);
            return Ok(Some(results));
        }
        let op = node.op::<ScanGradient>().filter(|_| is_live(node));
        op.map(|op| expansion.backward(op, traces.get(&link(node, op)).cloned())).transpose()
    })?;
    // A scan of one step has no loop, so the scans in its body are now in this graph.
    let live = live.iter().copied().chain((graph.values().len()..expanded.values().len()).map(Value)).collect();
    Ok(expand_scans(&expanded, &live, machine)?.or(Some(expanded)))
}

struct Expansion<'a> {
    graph: &'a mut Graph,
    machine: &'a Machine,
    inputs: &'a [Value],
}

impl Expansion<'_> {
    /// The steps of each shard, in the order in which the scan takes them.
    fn shards(&self, Scan { steps, settings, .. }: &Scan) -> Vec<Range<usize>> {
        let count = settings.shards.unwrap_or(self.machine.shards).min(*steps).max(1);
        let mut shards: Vec<_> = evenly(0..*steps, count).collect();
        if settings.is_reversed {
            shards.reverse();
        }
        shards
    }

    /// Some steps of `body`, with the leaves of the forward body bound.
    fn shard<'a>(
        &'a mut self,
        forward: &Body,
        body: &'a Body,
        steps: &Range<usize>,
        settings: Settings,
    ) -> Result<Shard<'a>> {
        let [_, sequences, captured] = forward.parts(self.inputs);
        let once = forward.captured.iter().copied().zip(captured.iter().copied()).collect();
        let is_single = self.graph.shape(sequences[0])[0] == 1;
        let mut shard = Shard {
            graph: self.graph,
            machine: self.machine,
            body,
            steps: steps.len(),
            is_single,
            settings,
            once,
            all: FxHashMap::default(),
        };
        shard.bind(&forward.sequences, sequences, steps).map(|()| shard)
    }

    fn forward(
        &mut self,
        scan: &Scan,
        used: &[bool],
        residuals: Option<&BTreeSet<Value>>,
    ) -> Result<(Vec<Option<Value>>, Trace)> {
        let body = &*scan.body;
        let shards = self.shards(scan);
        let mut trace = Trace::default();
        let (used_states, used_outputs) = used.split_at(body.states.len());
        let outputs: Vec<Value> =
            body.outputs.iter().zip(used_outputs).filter(|(_, used)| **used).map(|(output, _)| *output).collect();
        let residuals: Vec<Value> = residuals.into_iter().flatten().copied().filter(|_| shards.len() == 1).collect();
        let kept: Vec<bool> = used_states.iter().map(|&used| used || shards.len() > 1).collect();
        let mut states = body.parts(self.inputs)[0].to_vec();
        let mut parts = Vec::new();
        for steps in &shards {
            trace.starts.push(states.clone());
            let mut all = self.shard(body, body, steps, scan.settings)?.finish(
                &mut states,
                &kept,
                &[&outputs[..], &residuals].concat(),
            )?;
            trace.residuals.extend(residuals.iter().copied().zip(all.split_off(outputs.len())));
            parts.push((steps.start, all));
        }
        let mut joined = self.join(parts)?.into_iter();
        let outputs = used_outputs.iter().map(|&used| used.then(|| joined.next()).flatten());
        Ok((states.into_iter().map(Some).chain(outputs).collect(), trace))
    }

    /// Joins each result of the shards, which are given with their first steps.
    fn join(&mut self, mut parts: Vec<(usize, Vec<Value>)>) -> Result<Vec<Value>> {
        parts.sort_unstable();
        let of_all = |index: usize| parts.iter().map(|(_, results)| results[index]).collect::<Vec<_>>();
        (0..parts[0].1.len()).map(|index| self.graph.concat(&of_all(index), 0)).collect()
    }

    fn backward(&mut self, op: &ScanGradient, trace: Option<Trace>) -> Result<Vec<Option<Value>>> {
        let ScanGradient { forward: scan, backward: body, carried, sums, residuals } = op;
        let forward = &*scan.body;
        let shards = self.shards(scan);
        // Inside another scan's gradient, the forward loop is not at hand.
        let Trace { starts, residuals: stored } = match trace {
            Some(trace) => trace,
            None => self.forward(scan, &vec![false; forward.states.len() + forward.outputs.len()], None)?.1,
        };
        let inputs = self.inputs;
        let settings = Settings { is_reversed: !scan.settings.is_reversed, ..scan.settings };
        let [first, seeds, _] = body.parts(&inputs[inputs.len() - body.states.len() - body.sequences.len()..]);
        let captured = |position: usize| forward.parts(inputs)[2][position];
        let mut states = first.to_vec();
        let mut parts = Vec::new();
        let mut products = FxHashMap::default();
        for (steps, mut start) in shards.iter().zip(starts).rev() {
            let computed = match residuals.iter().map(|residual| stored.get(residual).copied()).collect() {
                Some(stored) => stored,
                None => self.shard(forward, forward, steps, scan.settings)?.finish(&mut start, &[], residuals)?,
            };
            let mut shard = self.shard(forward, body, steps, settings)?;
            shard.all.extend(residuals.iter().copied().zip(computed));
            shard.bind(&body.sequences, seeds, steps)?;
            let mut all = shard.finish(&mut states, &vec![true; body.states.len()], &op.wanted())?;
            let mut sides = all.split_off(body.outputs.len()).into_iter();
            parts.push((steps.start, all));
            for (position, index, round) in sums.iter().flat_map(products_of) {
                let mut pair = [(); 2].map(|()| sides.next().expect("each product has asked for two sides"));
                // The gradient of transposed weights comes out in the weights' own layout.
                if self.graph.is_transposed(captured(position)) {
                    pair.reverse();
                }
                let new_sum = || StepSum::new(round, scan.steps, settings.is_reversed);
                products.entry((position, index)).or_insert_with(new_sum).add(self.graph, pair)?;
            }
        }
        let mut results = [&states[..*carried], &self.join(parts)?].concat();
        for (position, terms) in sums {
            let mut total = None;
            for (index, term) in terms.iter().enumerate() {
                let value = match *term {
                    Term::State(state) => states[state],
                    _ if self.graph.is_transposed(captured(*position)) => {
                        self.graph.transpose(products[&(*position, index)].total())?
                    }
                    _ => products[&(*position, index)].total(),
                };
                total = Some(total.map_or(Ok(value), |total| self.graph.binary(Binary::Add, total, value))?);
            }
            results.extend(total);
        }
        Ok(results.into_iter().map(Some).collect())
    }
}

/// The captured value, the index and the rounding of each product in a sum.
fn products_of((position, terms): &(usize, Vec<Term>)) -> impl Iterator<Item = (usize, usize, DType)> {
    terms.iter().enumerate().filter_map(|(index, term)| match *term {
        Term::Product { round, .. } => Some((*position, index, round)),
        Term::State(_) => None,
    })
}
