//! A loop over time with carried state.
//!
//! A scan and its gradient stay single nodes until the graph is compiled. Then `expand` cuts them into shards, and
//! `split` makes of each a loop, the work before it and the work after it.

mod expand;
mod gradient;
mod lengths;
mod looped;
mod padding;
mod partition;
mod split;
mod step_sum;

use rustc_hash::FxHashMap;

use crate::ops::Primitive;
use std::sync::Arc;

pub(crate) use expand::expand_scans;
use padding::Padding;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};
pub(super) use {gradient::ScanGradient, lengths::LiveSteps};

use super::Operator;
use crate::gradient::Backward;
use crate::graph::{Graph, InnerGraph, Node, OpenScan, Origin, Type, Value};
use crate::lower::Lowering;

/// How the tiles share the steps of a scan. It never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Split {
    /// Each takes some rows of the batch through all steps, with no barrier.
    Batch,
    /// Each takes some hidden units, whose weights stay in its cache. They meet at a barrier in each step.
    Hidden,
}

/// What the user may set of a scan.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// Whether it starts at the last step.
    pub is_reversed: bool,
    /// Into how many runs of steps it is cut. Only one run keeps its intermediate results at a time.
    pub shards: Option<usize>,
    /// What the planner must choose.
    pub split: Option<Split>,
}

/// One step, as a graph of one block.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Body {
    graph: Graph,
    /// Each leaf, with the value that it has in the next step.
    states: Vec<[Value; 2]>,
    /// The leaves that are steps of sequences.
    sequences: Vec<Value>,
    /// The leaves that are the same in every step.
    captured: Vec<Value>,
    outputs: Vec<Value>,
}

impl Body {
    fn new() -> Self {
        let mut graph = Graph::default();
        graph.open_block().expect("a new graph has no open block");
        Self { graph, states: Vec::new(), sequences: Vec::new(), captured: Vec::new(), outputs: Vec::new() }
    }

    /// A leaf like `value` of another graph.
    fn leaf(&mut self, from: &Graph, value: Value) -> Result<Value> {
        let info = &from.values()[value.0];
        self.graph.location = info.location;
        self.graph.leaf(info.name.as_deref(), info.ty.clone(), Origin::Input)
    }

    /// A node's inputs as its first states, its sequences and what it captures.
    fn parts<'a, T>(&self, inputs: &'a [T]) -> [&'a [T]; 3] {
        let (states, rest) = inputs.split_at(self.states.len());
        let (sequences, rest) = rest.split_at(self.sequences.len());
        [states, sequences, &rest[..self.captured.len()]]
    }

    /// Those of the last states, and then of the outputs of all steps.
    fn result_types(&self, steps: usize) -> Vec<Type> {
        let states = self.states.iter().map(|&[state, _]| self.graph.ty(state).clone());
        states.chain(self.outputs.iter().map(|&output| stacked(steps, self.graph.ty(output)))).collect()
    }

    /// The planner of a loop partitions its products as they are written, so rules leave their weights alone.
    fn as_inner_graph(&self) -> InnerGraph<'_> {
        let results = self.states.iter().map(|[_, next]| next).chain(&self.outputs).copied().collect();
        InnerGraph { graph: &self.graph, results, captured: &self.captured, hoists: false }
    }

    fn is_fallible(&self) -> bool {
        self.graph.nodes.iter().any(|node| node.op.is_fallible())
    }
}

fn stacked(steps: usize, ty: &Type) -> Type {
    Type::new(ty.dtype, &[&[steps], &ty.shape[..]].concat())
}

/// Its inputs are the first states, the sequences and what the body captures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Scan {
    body: Arc<Body>,
    steps: usize,
    settings: Settings,
    /// Whether the first sequence tells the live rows from the padding. Only taking a gradient needs to know.
    #[serde(skip)]
    has_lengths: bool,
}

impl Graph {
    /// Starts the body of a scan. It gives the states, and a step of each sequence.
    ///
    /// With `lengths`, the first axis of each is the batch.
    pub fn open_scan(
        &mut self,
        initial: &[Value],
        sequences: &[Value],
        lengths: Option<Value>,
    ) -> Result<[Vec<Value>; 2]> {
        let shapes: Vec<&[usize]> = sequences.iter().map(|&sequence| self.shape(sequence)).collect();
        let steps = shapes.first().and_then(|shape| shape.first().copied());
        let Some(steps) = steps.filter(|steps| shapes.iter().all(|shape| shape.first() == Some(steps))) else {
            fail!(Graph, "it needs sequences whose first axes, the steps, are equal, but their shapes are {shapes:?}");
        };
        let live = lengths.map(|lengths| self.live_steps(lengths, steps)).transpose()?;
        let states = initial.iter().map(|&state| Ok([state, self.leaf(None, self.ty(state).clone(), Origin::Step)?]));
        let states: Vec<[Value; 2]> = states.collect::<Result<_>>()?;
        self.scans.push(OpenScan { steps, states: states.clone(), sequences: Vec::new(), live: None });
        let all_live = live;
        let live = live.map(|live| self.step_of(live)).transpose()?;
        if let Some(scan) = self.scans.last_mut() {
            scan.live = live;
        }
        let step = |&sequence: &Value| {
            let step = self.step_of(sequence)?;
            let stand_in = all_live.filter(|_| steps > 0).map(|live| self.stand_in(live, sequence));
            self.where_live(live, step, stand_in.transpose()?)
        };
        let steps = sequences.iter().map(step).collect::<Result<_>>()?;
        Ok([states.into_iter().map(|[_, state]| state).collect(), steps])
    }

    /// Gives up the body that is being built. Its nodes stay, and nothing may use them.
    pub fn abandon_scan(&mut self) {
        self.scans.pop();
    }

    pub(crate) fn has_scans(&self) -> bool {
        self.nodes.iter().any(|node| node.op::<Scan>().is_some())
    }

    /// The open scan's step of a sequence.
    pub(super) fn step_of(&mut self, sequence: Value) -> Result<Value> {
        let step = self.leaf(None, Type::new(self.dtype(sequence), &self.shape(sequence)[1..]), Origin::Step)?;
        if let Some(scan) = self.scans.last_mut() {
            scan.sequences.push([sequence, step]);
        }
        Ok(step)
    }

    /// Ends the body. It gives the last states, and the outputs of all steps.
    pub fn close_scan(&mut self, next: &[Value], outputs: &[Value], settings: Settings) -> Result<[Vec<Value>; 2]> {
        let Some(open) = self.scans.pop() else { fail!(Graph, "no scan is open") };
        if settings.shards == Some(0) {
            fail!(Graph, "there must be at least one shard");
        }
        let mut results = Vec::new();
        for (&[_, state], &next) in open.states.iter().zip(next) {
            if self.ty(state) != self.ty(next) {
                fail!(Graph, "a state is {}, but the body makes it {}", self.ty(state), self.ty(next));
            }
            results.push(self.where_live(open.live, next, Some(state))?);
        }
        for &output in outputs {
            results.push(self.where_live(open.live, output, None)?);
        }
        let (mut body, captured) = self.extract(&open, &results)?;
        let has_lengths = open.live.is_some();
        if has_lengths && body.is_fallible() {
            body.graph = Padding::of(&body).without_failures(&body.graph)?;
        }
        let inputs: Vec<Value> =
            open.states.iter().chain(&open.sequences).map(|[outer, _]| *outer).chain(captured).collect();
        let types = body.result_types(open.steps);
        let scan = Scan { body: Arc::new(body), steps: open.steps, settings, has_lengths };
        let mut states = self.add(Arc::new(scan), &inputs, types, &[])?;
        let outputs = states.split_off(open.states.len());
        Ok([states, outputs])
    }

    /// The nodes from a step's values to `results`, and what they capture. Nodes that read only captured
    /// values are the same in every step, and stay outside.
    fn extract(&self, open: &OpenScan, results: &[Value]) -> Result<(Body, Vec<Value>)> {
        let mut body = Body::new();
        let mut inner = FxHashMap::default();
        for &[_, step] in open.states.iter().chain(&open.sequences) {
            inner.insert(step, body.leaf(self, step)?);
        }
        let first = inner.keys().min().copied();
        let nodes = self.ancestors(results, |value| Some(value) <= first);
        let mut captured = Vec::new();
        let mut capture = |body: &mut Body, inner: &FxHashMap<Value, Value>, value: Value| {
            let known = || captured.iter().position(|&other| other == value).map(|index| body.captured[index]);
            match inner.get(&value).copied().or_else(known) {
                Some(known) => Ok(known),
                None => body.leaf(self, value).inspect(|&leaf| {
                    captured.push(value);
                    body.captured.push(leaf);
                }),
            }
        };
        for node in nodes.into_iter().map(|index| &self.nodes[index]) {
            if node.inputs.iter().any(|input| inner.contains_key(input)) {
                let inputs: Vec<Value> =
                    node.inputs.iter().map(|&input| capture(&mut body, &inner, input)).collect::<Result<_>>()?;
                inner.extend(node.outputs.iter().copied().zip(body.graph.import(self, node, &inputs)?));
            }
        }
        let results: Vec<Value> =
            results.iter().map(|&result| capture(&mut body, &inner, result)).collect::<Result<_>>()?;
        body.states = open.states.iter().zip(&results).map(|([_, state], &next)| [inner[state], next]).collect();
        body.sequences = open.sequences.iter().map(|[_, step]| inner[step]).collect();
        body.outputs = results[open.states.len()..].to_vec();
        Ok((body, captured))
    }
}

impl Operator for Scan {
    fn name(&self) -> String {
        "scan".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        let Body { graph, states, sequences, captured, outputs } = &*self.body;
        Some(Primitive::Scan {
            body: graph,
            states,
            sequences,
            captured,
            outputs,
            is_reversed: self.settings.is_reversed,
        })
    }

    fn is_fallible(&self) -> bool {
        self.body.is_fallible()
    }

    fn inner_graphs(&self) -> Vec<InnerGraph<'_>> {
        vec![self.body.as_inner_graph()]
    }

    fn with_inner_graphs(&self, mut graphs: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        let body = Body { graph: graphs.pop()?, ..(*self.body).clone() };
        Some(Arc::new(Self { body: Arc::new(body), ..*self }))
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        gradient::differentiate(self, backward)
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Internal, "a scan was not expanded");
    }
}
