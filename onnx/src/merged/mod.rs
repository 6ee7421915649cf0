//! Separating the initializers that an exporter merged because they were equal.
//!
//! In an untrained network every norm has the same ones and zeros, and copied layers have the same weights. Exporters
//! store such tensors once. That is harmless until the network learns, or gets other weights. What tells a merged
//! tensor from one that is really shared depends on the exporter:
//!
//! - PyTorch's TorchScript exporter writes `Identity(first) -> second` for each tensor that it merged.
//! - Its newer exporter lets all nodes read the first, but notes on each node which parameters it had. See [`notes`].
//! - Without either, a tensor that is filled with one value counts as merged where it is a norm's.

mod notes;
mod owners;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::notes::Signature;
use self::owners::{Owner, Owners};
use crate::model::is_float;
use crate::tensor::Data;
use crate::{order, proto};

/// A model in which each parameter has an initializer of its own.
pub struct Separated {
    pub model: proto::Model,
    /// Each new initializer's name, with that of the one that it is a copy of.
    pub split_from: BTreeMap<String, String>,
}

/// Gives `None` if nothing was merged.
pub fn separate(model: &proto::Model) -> Option<Separated> {
    let graph = model.graph.as_ref()?;
    let owners = Owners::new(model, graph);
    let mut copies = Copies { taken: defined_names(graph), split_from: BTreeMap::new() };

    let mut removed = HashSet::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        if owners.is_merging_identity(node) {
            copies.split_from.insert(node.outputs[0].clone(), node.inputs[0].clone());
            removed.insert(position);
        }
    }
    let mut renamed = HashMap::new();
    for (initializer, uses) in owners.uses() {
        // The initializer stays with the uses that may be its own, or else with the first.
        let keeper = uses.iter().map(|own| &own.owner).find(|owner| **owner == Owner::Same).unwrap_or(&uses[0].owner);
        let mut names = HashMap::new();
        for own in uses.iter().filter(|own| own.owner != *keeper) {
            let name =
                names.entry(&own.owner).or_insert_with(|| copies.add(initializer, owners.copy_name(initializer, own)));
            renamed.insert((own.node, own.input), name.clone());
        }
    }
    if copies.split_from.is_empty() {
        return None;
    }

    let mut model = model.clone();
    let graph = model.graph.as_mut()?;
    rename_inputs(graph, &mut 0, &renamed);
    let nodes = std::mem::take(&mut graph.nodes).into_iter().enumerate();
    graph.nodes = nodes.filter(|(position, _)| !removed.contains(position)).map(|(_, node)| node).collect();
    add_initializers(graph, &copies.split_from)?;
    Some(Separated { model, split_from: copies.split_from })
}

/// The initializers of a separated model that PyTorch does not train: its buffers, and constants of the exporter's.
pub fn constants(model: &proto::Model) -> HashSet<&str> {
    let Some(graph) = &model.graph else { return HashSet::new() };
    let signature = Signature::of(graph);
    let buffers = graph.initializers.iter().map(|tensor| &*tensor.name).filter(|name| signature.is_buffer(name));
    let is_constant = |owner: &Owner| match owner {
        Owner::State(name) => signature.is_buffer(name),
        other => *other == Owner::Constant,
    };
    let uses = Owners::new(model, graph).uses().into_iter();
    let constants = uses.filter(|(_, uses)| uses.iter().all(|own| is_constant(&own.owner))).map(|(name, _)| name);
    buffers.chain(constants).collect()
}

/// The names of the new initializers.
struct Copies {
    taken: HashSet<String>,
    split_from: BTreeMap<String, String>,
}

impl Copies {
    /// Adds a copy of `initializer`, and gives its name: `wanted`, with a number if that is taken.
    fn add(&mut self, initializer: &str, wanted: String) -> String {
        let mut name = wanted;
        while !self.taken.insert(name.clone()) {
            name = format!("{name}_{}", self.split_from.len());
        }
        self.split_from.insert(name.clone(), initializer.into());
        name
    }
}

/// The nodes of a graph, each followed by those of the graphs within it.
pub fn nested_nodes(graph: &proto::Graph) -> Vec<&proto::Node> {
    let with_inner = |node| std::iter::once(node).chain(proto::Node::graphs(node).flat_map(nested_nodes));
    graph.nodes.iter().flat_map(with_inner).collect()
}

/// Every name that a graph or one within it gives to a tensor.
fn defined_names(graph: &proto::Graph) -> HashSet<String> {
    let mut names: HashSet<String> = graph.inputs.iter().map(|input| input.name.clone()).collect();
    names.extend(order::initializers(graph).map(|(name, _)| name.to_string()));
    for node in &graph.nodes {
        names.extend(node.outputs.iter().cloned());
        names.extend(node.graphs().flat_map(defined_names));
    }
    names
}

/// Nodes are counted in the order of [`nested_nodes`].
fn rename_inputs(graph: &mut proto::Graph, count: &mut usize, renamed: &HashMap<(usize, usize), String>) {
    for node in &mut graph.nodes {
        for (position, input) in node.inputs.iter_mut().enumerate() {
            if let Some(name) = renamed.get(&(*count, position)) {
                input.clone_from(name);
            }
        }
        *count += 1;
        for inner in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_deref_mut()) {
            rename_inputs(inner, count, renamed);
        }
    }
}

/// Copies share their bytes. It gives `None` for a damaged initializer, which the import then reports.
fn add_initializers(graph: &mut proto::Graph, split_from: &BTreeMap<String, String>) -> Option<()> {
    let origins: HashSet<&String> = split_from.values().collect();
    let mut data = HashMap::new();
    for tensor in graph.initializers.iter().filter(|tensor| is_float(tensor) && origins.contains(&tensor.name)) {
        data.insert(tensor.name.clone(), Data::of(tensor).ok()?);
    }
    graph.initializers.extend(split_from.iter().map(|(name, origin)| data[origin].clone().into_proto(name)));
    Some(())
}
