//! Whose tensor a node reads, when it reads an initializer.
//!
//! Where the model does not tell, the answer is [`Owner::Same`]: untying a weight is as wrong as merging two.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::notes::{Call, Signature};
use super::{defined_names, nested_nodes};
use crate::model::is_float;
use crate::proto;
use crate::tensor::Data;

/// Uses of one initializer share a tensor if their owners are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// The initializer is what its name says, as far as is known.
    Same,
    /// The parameter or buffer of this name.
    State(String),
    /// Some parameter of this module, which the exporter folded into a tensor without a name.
    Module(String),
    /// None: the exporter made the tensor, as it does for a norm without a weight.
    Constant,
    /// One that only this input has, by the name of the node's result and the input's position.
    Input(String, usize),
}

/// An input of a node that reads an initializer.
pub struct Use {
    /// The node's position in [`nested_nodes`].
    pub node: usize,
    pub input: usize,
    pub owner: Owner,
    /// Whether the node takes its owner's transpose.
    is_transposed: bool,
}

/// What a model's producer does with equal tensors.
#[derive(Clone, Copy, PartialEq)]
enum Exporter {
    /// It never merges them.
    Tilewright,
    /// It marks each with an `Identity` node.
    TorchScript,
    /// It merges them without a trace in the graph.
    TorchExport,
    Unknown,
}

struct Initializer<'a> {
    tensor: &'a proto::Tensor,
    /// Whether all its elements are equal, as those of an untrained norm are.
    is_filled: bool,
}

pub struct Owners<'a> {
    graph: &'a proto::Graph,
    exporter: Exporter,
    signature: Signature,
    /// The initializers that may be separated.
    candidates: HashMap<&'a str, Initializer<'a>>,
}

fn is_filled(tensor: &proto::Tensor) -> bool {
    Data::of(tensor).is_ok_and(|Data { ty, contents }| {
        let Ok(bytes) = contents.bytes() else { return false };
        let mut elements = bytes.chunks(ty.dtype.bytes());
        let first = elements.next();
        elements.all(|element| Some(element) == first)
    })
}

/// Whether the inputs after the first are a norm's weight, bias and statistics.
fn is_norm(node: &proto::Node) -> bool {
    let kind = node.op.strip_suffix("Normalization");
    matches!(kind, Some("Batch" | "Group" | "Instance" | "Layer" | "RMS"))
}

/// The prefix of the names that the newer exporter gives to nodes.
const TORCH_EXPORT_NODE: &str = "node_";
/// It merges no larger tensor.
const MAX_MERGED_ELEMENTS: i64 = 1024;

impl<'a> Owners<'a> {
    pub fn new(model: &proto::Model, graph: &'a proto::Graph) -> Self {
        let exporter = match model.producer_name.as_str() {
            "tilewright" => Exporter::Tilewright,
            "pytorch" if graph.nodes.iter().any(|node| node.name.starts_with(TORCH_EXPORT_NODE)) => {
                Exporter::TorchExport
            }
            "pytorch" => Exporter::TorchScript,
            _ => Exporter::Unknown,
        };
        // What a caller gives for an input must reach all its uses, and an inner graph's name hides an outer one.
        let inner: HashSet<String> = graph.nodes.iter().flat_map(proto::Node::graphs).flat_map(defined_names).collect();
        let inputs: HashSet<&str> = graph.inputs.iter().map(|input| &*input.name).collect();
        let mut candidates = HashMap::new();
        for tensor in graph.initializers.iter().filter(|tensor| is_float(tensor)) {
            if !inputs.contains(&*tensor.name) && !inner.contains(&tensor.name) {
                candidates.insert(&*tensor.name, Initializer { tensor, is_filled: is_filled(tensor) });
            }
        }
        Self { graph, exporter, signature: Signature::of(graph), candidates }
    }

    /// Whether `node` stands for an initializer that was equal to its input.
    pub fn is_merging_identity(&self, node: &proto::Node) -> bool {
        let ("Identity", [input], [output]) = (node.op.as_str(), &node.inputs[..], &node.outputs[..]) else {
            return false;
        };
        let Some(initializer) = self.candidates.get(input.as_str()) else { return false };
        // An `Identity` that the network itself has, as for `clone`, is named after its module or its call.
        let is_traced = output.starts_with('/') || node.name.starts_with(TORCH_EXPORT_NODE);
        let is_merging = match self.exporter {
            Exporter::TorchScript => true,
            Exporter::Unknown => initializer.is_filled || node.name.starts_with("Identity_"),
            Exporter::Tilewright | Exporter::TorchExport => false,
        };
        is_merging && !is_traced && !output.is_empty() && self.graph.outputs.iter().all(|own| own.name != *output)
    }

    /// The uses of each initializer, in the order of the nodes.
    pub fn uses(&self) -> BTreeMap<&'a str, Vec<Use>> {
        let mut uses = BTreeMap::<&str, Vec<Use>>::new();
        for (position, node) in nested_nodes(self.graph).into_iter().enumerate() {
            let inputs: Vec<usize> =
                (0..node.inputs.len()).filter(|&input| self.may_be_state(&node.inputs[input])).collect();
            if inputs.is_empty() || self.is_merging_identity(node) {
                continue;
            }
            let call = Call::of(node).filter(|_| !self.signature.is_empty());
            for (rank, &input) in inputs.iter().enumerate() {
                let name = node.inputs[input].as_str();
                let owner = match &call {
                    Some(call) => self.noted_owner(call, node, input, rank, inputs.len()),
                    None => self.guessed_owner(node, input),
                };
                let owner = if matches!(&owner, Owner::State(own) if own == name) { Owner::Same } else { owner };
                let is_transposed = node.op == "MatMul" && call.as_ref().is_some_and(|call| call.operator == "linear");
                uses.entry(name).or_default().push(Use { node: position, input, owner, is_transposed });
            }
        }
        uses
    }

    /// Scalars are settings, unless they have a parameter's name.
    fn may_be_state(&self, name: &str) -> bool {
        self.candidates.get(name).is_some_and(|own| !own.tensor.dims.is_empty() || self.signature.has(name))
    }

    /// The owner by PyTorch's notes. The input is number `rank` of the `count` initializers that the node reads.
    fn noted_owner(&self, call: &Call, node: &proto::Node, input: usize, rank: usize, count: usize) -> Owner {
        let name = node.inputs[input].as_str();
        let Initializer { tensor, is_filled } = &self.candidates[name];
        let is_single = tensor.dims.iter().all(|&size| size == 1);
        let is_number = |argument: &String| argument.parse::<f64>().is_ok();
        let is_constant = match (call.operator.as_str(), node.op.as_str()) {
            // A group norm becomes an instance norm with ones and zeros, and then its own weight and bias.
            ("group_norm", "InstanceNormalization") => true,
            ("scaled_dot_product_attention", "Mul") => is_single,
            _ => tensor.dims.is_empty() && call.arguments.get(input).is_some_and(is_number),
        };
        let mentioned = self.signature.names_in(call);
        let state = match call.argument_for(node, input) {
            _ if is_constant => return Owner::Constant,
            Some("None") => return Owner::Constant,
            Some(argument) => self.signature.name_of(argument),
            // A batch norm that was folded into the product before it leaves its note on that product.
            None if call.operator.contains("batch_norm") => None,
            None if mentioned.contains(&name) && count == 1 => Some(name),
            // Any other operator is taken to keep the order of its arguments.
            None => (mentioned.len() == count).then(|| mentioned[rank]),
        };
        if let Some(state) = state {
            return Owner::State(state.into());
        }

        // The argument was computed from a parameter, as by `view`, and only the module is left to tell from which.
        let module = call.module.as_str();
        let is_own = self.signature.has(name) && (module.is_empty() || name.starts_with(&format!("{module}.")));
        if is_own || mentioned.contains(&name) || !is_filled || !self.signature.has_parameters_in(module) {
            return Owner::Same;
        }
        let namesake = format!("{module}.{}", name.rsplit('.').next().unwrap_or(name));
        if self.signature.has(&namesake) { Owner::State(namesake) } else { Owner::Module(module.into()) }
    }

    /// The owner for a node without notes.
    fn guessed_owner(&self, node: &proto::Node, input: usize) -> Owner {
        let Initializer { tensor, is_filled } = self.candidates[node.inputs[input].as_str()];
        let elements = tensor.dims.iter().fold(1i64, |count, &size| count.saturating_mul(size));
        // With its notes removed, a model of the newer exporter's may have merged any small tensor.
        let may_be_merged = self.signature.is_empty() && elements <= MAX_MERGED_ELEMENTS;
        let is_statistic = node.op == "BatchNormalization" && input >= 3;
        let is_own = match self.exporter {
            // No network uses one tensor as a norm's weight and as its statistics.
            _ if is_statistic && node.inputs[1..3].contains(&node.inputs[input]) => true,
            Exporter::Tilewright | Exporter::TorchScript => false,
            Exporter::TorchExport => is_filled && (is_norm(node) && input > 0 || may_be_merged),
            Exporter::Unknown => is_filled && is_norm(node) && input > 0,
        };
        if is_own { Owner::Input(node.outputs.first().cloned().unwrap_or_default(), input) } else { Owner::Same }
    }

    /// The name for a copy of `initializer`. It is a parameter's own only if the copy has the parameter's layout, so
    /// that a state dict cannot load into a transposed weight.
    pub fn copy_name(&self, initializer: &str, own: &Use) -> String {
        match &own.owner {
            Owner::State(name) if self.signature.has(initializer) && !own.is_transposed => name.clone(),
            Owner::State(name) | Owner::Module(name) => format!("{initializer}.{name}"),
            Owner::Input(result, input) => format!("{result}.input_{input}"),
            Owner::Constant | Owner::Same => format!("{initializer}.constant"),
        }
    }
}
