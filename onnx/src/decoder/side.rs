//! The nodes of a decoder that depend on the length of its past, but not on what that holds.

use std::collections::{BTreeMap, HashMap, HashSet};

use tilewright_compiler::{Contents, Folder, Graph, Initial, Origin, Type};
use tilewright_runtime::{DType, Result, fail};
use tilewright_session::serving::Inputs;

use super::Shared;
use super::plan::Signature;
use super::probe::{Growth, Probes};
use crate::import::{self, Item, Settings};
use crate::order::{describe, needed, reads};
use crate::{Model, proto};

/// What a tensor is computed from. A node's results have the last kind that any of its inputs has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Constant,
    Weights,
    /// Integer inputs, such as tokens and positions, and sizes that do not grow.
    Integers,
    /// The length of the past.
    Side,
    /// A past, floats that the caller gives, or the meeting of weights and integers.
    Bulk,
}

/// A tensor that the side computes and the bulk reads.
pub struct Crossing {
    /// Layers often compute the same one, each under a name of its own.
    pub names: Vec<String>,
    pub growth: Growth,
    /// A node of the bulk that takes it as more than the shape of a view, if there is one.
    pub reader: Option<String>,
}

pub struct Side {
    /// It has only the side's nodes, and each of those that are equal only once.
    model: Model,
    /// The lists of sizes that it starts from, and the weights that it reads.
    sizes: Vec<(String, Growth)>,
    weights: Vec<(String, Type, Contents)>,
    /// By their names in `model`.
    pub crossings: BTreeMap<String, Crossing>,
}

fn reads_only_shape(node: &proto::Node) -> bool {
    proto::is_default(&node.domain) && matches!(&*node.op, "Shape" | "Size")
}

/// The kind of each input and of each result of `nodes`, which are in order. Any other tensor is constant.
fn kinds<'a>(
    shared: &'a Shared,
    given: &Signature,
    nodes: &[&'a proto::Node],
    probes: &mut Probes,
) -> HashMap<&'a str, Kind> {
    let mut kinds: HashMap<&str, Kind> = shared.model.weights().map(|name| (name, Kind::Weights)).collect();
    kinds.extend(shared.ties.pasts.keys().map(|name| (&**name, Kind::Bulk)));
    kinds.extend(shared.ports.iter().map(|port| match given.get(port.name()) {
        _ if shared.ties.grows(port.name()) => (port.name(), Kind::Side),
        Some(ty) if !ty.dtype.is_float() => (port.name(), Kind::Integers),
        _ => (port.name(), Kind::Bulk),
    }));
    let mut shapes = HashSet::new();
    for node in nodes {
        let read = Vec::from_iter(reads(node).into_iter().filter_map(|name| kinds.get(name).copied()));
        if reads_only_shape(node) {
            let grows = node.inputs.iter().any(|name| probes.shape(name).is_some_and(|shape| shape.grows()));
            kinds.extend(node.outputs.iter().map(|name| (&**name, if grows { Kind::Side } else { Kind::Constant })));
            shapes.extend(&node.outputs);
            continue;
        }
        // Such as the width of a head, from the shape of its keys.
        let mut picks_fixed_sizes = || match (&*node.op, &node.inputs[..], &node.outputs[..]) {
            ("Gather" | "Slice", [shape, picks @ ..], [sizes]) if shapes.contains(shape) => {
                picks.iter().all(|name| kinds.get(&**name).is_none_or(|&kind| kind == Kind::Constant))
                    && probes.growth(sizes).and_then(|growth| growth.elements).is_some_and(|sizes| !sizes.grows())
            }
            _ => false,
        };
        let kind = match read.iter().copied().max().unwrap_or(Kind::Constant) {
            Kind::Side if picks_fixed_sizes() => Kind::Constant,
            Kind::Integers if read.contains(&Kind::Weights) => Kind::Bulk,
            last => last,
        };
        kinds.extend(node.outputs.iter().map(|name| (&**name, kind)));
    }
    kinds
}

/// The side's nodes so far, each of them once.
#[derive(Default)]
struct Distinct<'a> {
    nodes: Vec<proto::Node>,
    /// The positions of the nodes that have these inputs.
    readers: HashMap<Vec<String>, Vec<usize>>,
    sizes: HashMap<Growth, &'a str>,
    /// The names that stand for earlier ones.
    earlier: HashMap<&'a str, String>,
}

impl<'a> Distinct<'a> {
    fn name(&self, name: &str) -> String {
        self.earlier.get(name).cloned().unwrap_or_else(|| name.into())
    }

    fn add_sizes(&mut self, name: &'a str, growth: Growth) {
        self.earlier.insert(name, (*self.sizes.entry(growth).or_insert(name)).into());
    }

    fn add(&mut self, node: &'a proto::Node) {
        let inputs = Vec::from_iter(node.inputs.iter().map(|name| self.name(name)));
        // A graph inside it reads the names as they were.
        for name in reads(node)
            .into_iter()
            .skip(inputs.len())
            .filter(|name| self.earlier.get(name).is_some_and(|other| other != name))
        {
            let (inputs, outputs) = (vec![self.name(name)], vec![name.to_string()]);
            if self.nodes.iter().all(|other| other.outputs != outputs) {
                self.nodes.push(proto::Node { op: "Identity".into(), inputs, outputs, ..proto::Node::default() });
            }
        }
        let is_same = |other: &&proto::Node| {
            (&other.op, &other.domain, other.outputs.len()) == (&node.op, &node.domain, node.outputs.len())
                && other.attributes == node.attributes
                && other.outputs.iter().all(|name| !name.is_empty())
        };
        let readers = self.readers.entry(inputs.clone()).or_default();
        match readers.iter().map(|&position| &self.nodes[position]).find(is_same) {
            Some(twin) => {
                self.earlier.extend(node.outputs.iter().map(String::as_str).zip(twin.outputs.iter().cloned()))
            }
            None => {
                readers.push(self.nodes.len());
                self.nodes.push(proto::Node { inputs, ..node.clone() });
            }
        }
    }
}

impl Side {
    /// The side of the nodes that `wanted` need.
    pub fn new(shared: &Shared, given: &Signature, wanted: &[&str], probes: &mut Probes) -> Result<Self> {
        let graph = shared.model.graph();
        let nodes = needed(&graph.nodes, wanted, |_| false)?;
        let kinds = kinds(shared, given, &nodes, probes);
        let kind = |name: &str| kinds.get(name).copied().unwrap_or(Kind::Constant);
        let kind_of = |node: &proto::Node| node.outputs.iter().map(|name| kind(name)).max().unwrap_or(Kind::Constant);

        let mut crossing = BTreeMap::<&str, Option<String>>::new();
        for node in nodes.iter().filter(|node| kind_of(node) == Kind::Bulk) {
            for name in reads(node).into_iter().filter(|name| kind(name) == Kind::Side) {
                let reader = crossing.entry(name).or_default();
                if !matches!(&*node.op, "Reshape" | "Expand") {
                    reader.get_or_insert_with(|| describe(node));
                }
            }
        }
        if let Some(name) = wanted.iter().find(|name| kind(name) == Kind::Side) {
            fail!(
                Graph,
                "the output `{}` follows from the length of the past alone: leave it out",
                name.escape_debug()
            );
        }

        // The side starts at each `Shape`, whose result is known without its input.
        let shapes: HashSet<&str> = nodes
            .iter()
            .filter(|node| reads_only_shape(node))
            .flat_map(|node| &node.outputs)
            .map(String::as_str)
            .collect();
        let roots = Vec::from_iter(crossing.keys().copied());
        let own = needed(&graph.nodes, &roots, |name| shapes.contains(name))?;
        let mut distinct = Distinct::default();
        for name in own.iter().flat_map(|node| reads(node)).chain(roots) {
            let is_exact = shapes.contains(name) || kind(name) == Kind::Constant;
            if let Some(growth) =
                is_exact.then(|| probes.growth(name)).flatten().filter(|growth| growth.elements.is_some())
            {
                distinct.add_sizes(name, growth);
            }
        }
        own.iter()
            .filter(|node| !matches!(&node.outputs[..], [only] if distinct.earlier.contains_key(&**only)))
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|node| distinct.add(node));

        let mut crossings = BTreeMap::<String, Crossing>::new();
        for (name, reader) in crossing {
            let Some(growth) = probes.growth(name) else {
                fail!(
                    Graph,
                    "`{}` depends on the length of the past, and is no tensor of one rank",
                    name.escape_debug()
                );
            };
            let crossing =
                crossings.entry(distinct.name(name)).or_insert(Crossing { names: Vec::new(), growth, reader: None });
            crossing.names.push(name.into());
            crossing.reader = crossing.reader.take().or(reader);
        }
        let read: HashSet<&str> = distinct.nodes.iter().flat_map(reads).collect();
        let initializers =
            Vec::from_iter(graph.initializers.iter().filter(|tensor| read.contains(&*tensor.name)).cloned());
        let weights = initializers.iter().filter(|tensor| kind(&tensor.name) == Kind::Weights);
        let weights =
            weights.map(|tensor| shared.weights.of(tensor).map(|(ty, contents)| (tensor.name.clone(), ty, contents)));
        Ok(Self {
            weights: weights.collect::<Result<_>>()?,
            sizes: distinct.sizes.into_iter().map(|(growth, name)| (name.into(), growth)).collect(),
            model: shared.model.with_graph(proto::Graph {
                nodes: distinct.nodes,
                initializers,
                ..proto::Graph::default()
            }),
            crossings,
        })
    }

    /// The elements of the crossings that are `wanted`, after a past of this length.
    pub fn evaluate(
        &self,
        shared: &Shared,
        inputs: &Inputs<'_>,
        past: usize,
        wanted: &[&str],
    ) -> Result<Vec<(Type, Contents)>> {
        let mut graph = Graph::default();
        graph.open_block()?;
        let mut known = HashMap::new();
        let mut constant = |name: &str, ty: Type, contents: Contents| {
            let value = graph.leaf(None, ty, Origin::Constant(Initial::Bytes(contents)));
            value.map(|value| _ = known.insert(name.to_string(), Item::Tensor(value)))
        };
        for input in inputs.all().iter().filter(|input| !input.ty.dtype.is_float() || shared.ties.grows(input.name)) {
            constant(input.name, input.ty.clone(), input.bytes.into())?;
        }
        for (name, growth) in &self.sizes {
            constant(name, growth.ty(past)?, growth.contents(past).unwrap_or_else(|| Vec::new().into()))?;
        }
        self.weights.iter().try_for_each(|(name, ty, contents)| constant(name, ty.clone(), contents.clone()))?;
        let settings = Settings::for_inference(DType::F32, &shared.options);
        let results = import::import(&mut graph, &self.model, settings, &mut known, wanted)?;
        let mut folder = Folder::default();
        let fold = |(value, name): (_, &&str)| match folder.is_constant(&graph, value) {
            true => Ok((graph.ty(value).clone(), folder.fold(&graph, value)?)),
            false => fail!(Graph, "`{}` depends on the length of the past and on random numbers", name.escape_debug()),
        };
        results.into_iter().zip(wanted).map(fold).collect()
    }
}
