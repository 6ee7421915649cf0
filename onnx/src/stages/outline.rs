//! What is known of a model at every size: its nodes in order, with functions expanded and names resolved to slots.

use std::collections::HashSet;

use rustc_hash::FxHashMap;
use tilewright_compiler::SourceLocation;
use tilewright_runtime::{Error, Result, fail};

use super::host::{Attributes, Control, Host, Loop, Operator, Scan};
use crate::import::stage::{Callees, Context};
use crate::order::{Initializer, describe, initializers, needed, reads};
use crate::{Model, Port, import, limits, proto};

/// The number of a named tensor or sequence. All graphs and calls of a model share one numbering, so a subgraph reads
/// the names around it without any copy. Nothing is recursive, so a slot holds one thing at a time.
pub type Slot = usize;
/// The slot of every input that is left out.
pub const ABSENT: Slot = 0;
/// The number of the main graph among the bodies.
pub const MAIN: usize = 0;

/// Where a slot's contents come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// The caller, a step of a body, or a node that drives a body from the host.
    Run,
    /// As `Run`, for the counter of a loop.
    Counter,
    Initializer {
        initializer: Initializer<'a>,
        is_weight: bool,
        /// Whether the caller may give a tensor in its place.
        is_input: bool,
    },
    /// This one of [`Outline::fixed`].
    Fixed(usize),
}

impl Source<'_> {
    /// Whether each stage imports it for itself, so that it is not passed on.
    pub fn is_fixed(self) -> bool {
        matches!(self, Self::Initializer { .. } | Self::Fixed(_))
    }
}

/// One use of a node.
pub struct Step<'a> {
    pub node: &'a proto::Node,
    pub operator: import::Operator,
    /// Which of the calls it belongs to.
    call: usize,
    pub location: SourceLocation,
    pub inputs: Vec<Slot>,
    /// What its graphs take from around them.
    pub around: Vec<(&'a str, Slot)>,
    pub outputs: Vec<Slot>,
    /// How the host can run it.
    pub host: Option<Host>,
    /// Whether its graphs hold an operator whose size may come from data.
    pub holds_host_operator: bool,
}

impl Step<'_> {
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().copied().chain(self.around.iter().map(|&(_, slot)| slot))
    }
}

/// The main graph, or a subgraph.
#[derive(Default)]
pub struct Body<'a> {
    pub arguments: Vec<Slot>,
    /// Each comes after those that it needs.
    pub steps: Vec<Step<'a>>,
    pub results: Vec<Slot>,
}

/// The model itself, or one call of a function.
struct Call<'a> {
    context: Context<'a>,
    /// The calling node, and the call that it belongs to.
    caller: Option<(SourceLocation, usize)>,
}

pub struct Outline<'a> {
    pub names: Vec<&'a str>,
    pub sources: Vec<Source<'a>>,
    /// The steps that depend on initializers alone, each after those that it needs.
    pub fixed: Vec<Step<'a>>,
    /// A faulty subgraph is an error only once it has to run.
    bodies: Vec<Result<Body<'a>>>,
    calls: Vec<Call<'a>>,
}

impl<'a> Outline<'a> {
    /// The main body takes `inputs` and gives `outputs`.
    pub fn new(model: &'a Model, inputs: &[&str], outputs: &[&str]) -> Result<Self> {
        let outline = Self {
            names: vec![""],
            sources: vec![Source::Run],
            fixed: Vec::new(),
            bodies: vec![Ok(Body::default())],
            calls: vec![Call { context: Context::new(model), caller: None }],
        };
        let mut builder = Builder { outline, callees: Callees::new(model), nodes: 0, host_operators: 0 };
        let graph = model.graph();
        let weights: HashSet<&str> = model.weights().collect();
        let declared: HashSet<&str> = graph.inputs.iter().map(|input| &*input.name).collect();
        let mut names = Names::default();
        for (name, initializer) in initializers(graph) {
            let (is_weight, is_input) = (weights.contains(name), declared.contains(name));
            names.slots.insert(name, builder.slot(name, Source::Initializer { initializer, is_weight, is_input }));
        }
        for input in &graph.inputs {
            names.slots.entry(&input.name).or_insert_with(|| builder.slot(&input.name, Source::Run));
        }
        let arguments = inputs.iter().map(|name| names.find(name)).collect::<Result<_>>()?;
        let mut steps = Vec::new();
        let nodes = needed(&graph.nodes, outputs, |name| declared.contains(name) || weights.contains(name))?;
        let results = builder.add_nodes(nodes, outputs, names, Place { call: 0, depth: 0 }, &mut steps)?;
        builder.outline.bodies[MAIN] = Ok(Body { arguments, steps, results });
        Ok(builder.outline)
    }

    pub fn body(&self, body: usize) -> Result<&Body<'a>> {
        self.bodies[body].as_ref().map_err(Error::clone)
    }

    pub fn context(&self, step: &Step<'_>) -> &Context<'a> {
        &self.calls[step.call].context
    }

    /// The error, after the step's node and the calls that lead to it.
    pub fn explain(&self, step: &Step<'_>, error: Error) -> Error {
        let callers = std::iter::successors(Some((step.location, step.call)), |&(_, call)| self.calls[call].caller);
        callers.fold(error, |error, (location, _)| error.about(location))
    }
}

#[derive(Default)]
struct Names<'a, 'o> {
    slots: FxHashMap<&'a str, Slot>,
    outer: Option<&'o Names<'a, 'o>>,
}

impl Names<'_, '_> {
    fn find(&self, name: &str) -> Result<Slot> {
        match (self.slots.get(name), self.outer) {
            _ if name.is_empty() => Ok(ABSENT),
            (Some(&slot), _) => Ok(slot),
            (_, Some(outer)) => outer.find(name),
            _ => fail!(Graph, "`{}` is neither given nor computed by any node", name.escape_debug()),
        }
    }
}

/// Where nodes stand.
#[derive(Clone, Copy)]
struct Place {
    call: usize,
    /// How many graphs and functions are around them.
    depth: usize,
}

struct Builder<'a> {
    outline: Outline<'a>,
    callees: Callees<'a>,
    nodes: usize,
    /// How many operators have been met whose size may come from data.
    host_operators: usize,
}

impl<'a> Builder<'a> {
    fn slot(&mut self, name: &'a str, source: Source<'a>) -> Slot {
        self.outline.names.push(name);
        self.outline.sources.push(source);
        self.outline.sources.len() - 1
    }

    /// Gives the slots of `wanted`.
    fn add_nodes(
        &mut self,
        nodes: Vec<&'a proto::Node>,
        wanted: &[&str],
        mut names: Names<'a, '_>,
        place: Place,
        steps: &mut Vec<Step<'a>>,
    ) -> Result<Vec<Slot>> {
        if place.depth > limits::NESTING {
            fail!(Graph, "its functions and graphs nest more deeply than the limit of {}", limits::NESTING);
        }
        self.nodes += 1 + nodes.len();
        if self.nodes > limits::NODES {
            let limit = limits::NODES;
            fail!(OutOfMemory, "with its functions expanded, the model has more than the limit of {limit} nodes");
        }
        for node in nodes {
            let location = SourceLocation::named(&describe(node));
            let outputs = self.add_node(node, location, &names, place, steps).map_err(|error| error.about(location))?;
            names.slots.extend(node.outputs.iter().map(String::as_str).zip(outputs));
        }
        wanted.iter().map(|name| names.find(name)).collect()
    }

    fn add_node(
        &mut self,
        node: &'a proto::Node,
        location: SourceLocation,
        names: &Names<'a, '_>,
        place: Place,
        steps: &mut Vec<Step<'a>>,
    ) -> Result<Vec<Slot>> {
        let inputs: Vec<Slot> = node.inputs.iter().map(|name| names.find(name)).collect::<Result<_>>()?;
        let context = &self.outline.calls[place.call].context;
        if let Some(function) = self.callees.of(node) {
            let call = Call { context: context.call(node, function)?, caller: Some((location, place.call)) };
            self.outline.calls.push(call);
            let place = Place { call: self.outline.calls.len() - 1, depth: place.depth + 1 };
            return self.expand(function, node, inputs, place, steps);
        }

        let operator = context.check(node)?;
        let host_operators = self.host_operators;
        let host = self.host(node, operator.opset, names, place)?;
        let mut around = Vec::new();
        if node.graphs().next().is_some() {
            // A name that is missing is an error only in a branch that is imported.
            around.extend(reads(node).into_iter().filter_map(|name| Some((name, names.find(name).ok()?))));
            around.sort_unstable();
            around.dedup();
        }
        let is_fixed = matches!(host, None | Some(Host::Sequence(_)))
            && node.graphs().next().is_none()
            && !draws_numbers(node)
            && inputs.iter().all(|&slot| slot == ABSENT || self.outline.sources[slot].is_fixed());
        let source = if is_fixed { Source::Fixed(self.outline.fixed.len()) } else { Source::Run };
        let outputs = Vec::from_iter(node.outputs.iter().map(|name| self.slot(name, source)));
        let holds_host_operator = self.host_operators > host_operators;
        let step = Step {
            node,
            operator,
            call: place.call,
            location,
            inputs,
            around,
            outputs: outputs.clone(),
            host,
            holds_host_operator,
        };
        if is_fixed { &mut self.outline.fixed } else { steps }.push(step);
        Ok(outputs)
    }

    /// Adds a function's nodes in place of the node that calls it.
    fn expand(
        &mut self,
        function: &'a proto::Function,
        node: &proto::Node,
        inputs: Vec<Slot>,
        place: Place,
        steps: &mut Vec<Step<'a>>,
    ) -> Result<Vec<Slot>> {
        check_outputs(node, function.outputs.len())?;
        let arguments = inputs.into_iter().chain(std::iter::repeat(ABSENT));
        let names = Names { slots: function.inputs.iter().map(String::as_str).zip(arguments).collect(), outer: None };
        let outputs = Vec::from_iter(function.outputs.iter().take(node.outputs.len()).map(String::as_str));
        let nodes = needed(&function.nodes, &outputs, |name| names.slots.contains_key(name))?;
        self.add_nodes(nodes, &outputs, names, place, steps)
    }

    fn host(&mut self, node: &'a proto::Node, opset: i64, names: &Names<'a, '_>, place: Place) -> Result<Option<Host>> {
        let attributes = Attributes { node, context: &self.outline.calls[place.call].context };
        let control = match &*node.op {
            _ if !proto::is_default(&node.domain) => return Ok(None),
            "If" => {
                let graphs = [attributes.graph("then_branch")?, attributes.graph("else_branch")?];
                Control::If(graphs.map(|graph| self.add_body(graph, names, place)))
            }
            "Loop" => {
                let graph = attributes.graph("body")?;
                let body = self.add_body(graph, names, place);
                if let Some(&counter) = self.outline.body(body).ok().and_then(|body| body.arguments.first()) {
                    self.outline.sources[counter] = Source::Counter;
                }
                Control::Loop(Loop {
                    body,
                    declared: declared(graph),
                    has_fixed_condition: self.is_unconditional(body),
                })
            }
            "Scan" if opset >= 9 => {
                let graph = attributes.graph("body")?;
                let axes = attributes.scan_axes()?;
                Control::Scan(Scan { body: self.add_body(graph, names, place), declared: declared(graph), axes })
            }
            _ => {
                let host = attributes.host()?;
                if let Some(Host::Operator(operator)) = &host {
                    check_outputs(node, if matches!(operator, Operator::Unique { .. }) { 4 } else { 1 })?;
                    self.host_operators += 1;
                }
                return Ok(host);
            }
        };
        Ok(Some(Host::Control(control)))
    }

    fn add_body(&mut self, graph: &'a proto::Graph, outer: &Names<'a, '_>, place: Place) -> usize {
        let mut names = Names { slots: FxHashMap::default(), outer: Some(outer) };
        for (name, initializer) in initializers(graph) {
            let source = Source::Initializer { initializer, is_weight: false, is_input: false };
            names.slots.insert(name, self.slot(name, source));
        }
        let inputs = Vec::from_iter(graph.inputs.iter().map(|input| &*input.name));
        let arguments = Vec::from_iter(inputs.iter().map(|name| self.slot(name, Source::Run)));
        names.slots.extend(inputs.iter().copied().zip(arguments.iter().copied()));
        let outputs = Vec::from_iter(graph.outputs.iter().map(|output| &*output.name));
        let place = Place { depth: place.depth + 1, ..place };
        let mut steps = Vec::new();
        let results = needed(&graph.nodes, &outputs, |name| inputs.contains(&name))
            .and_then(|nodes| self.add_nodes(nodes, &outputs, names, place, &mut steps));
        self.outline.bodies.push(results.map(|results| Body { arguments, steps, results }));
        self.outline.bodies.len() - 1
    }

    /// Whether the body of a loop gives the same condition in every step: a constant, or the one that it was given.
    fn is_unconditional(&self, body: usize) -> bool {
        let Ok(Body { arguments, steps, results }) = self.outline.body(body) else { return false };
        let Some(mut slot) = results.first().copied() else { return false };
        for step in steps.iter().rev().filter(|step| step.node.op == "Identity") {
            if let ([output], [input]) = (&step.outputs[..], &step.inputs[..])
                && *output == slot
            {
                slot = *input;
            }
        }
        self.outline.sources[slot].is_fixed() || arguments.get(1) == Some(&slot)
    }
}

fn declared(graph: &proto::Graph) -> Vec<Port> {
    graph.outputs.iter().map(Port::new).collect()
}

fn draws_numbers(node: &proto::Node) -> bool {
    node.op.starts_with("Random") || matches!(&*node.op, "Bernoulli" | "Dropout" | "Multinomial")
}

pub fn check_outputs(node: &proto::Node, most: usize) -> Result {
    if node.outputs.iter().skip(most).any(|name| !name.is_empty()) {
        fail!(Graph, "it has {} outputs, but can have only {most}", node.outputs.len());
    }
    Ok(())
}
