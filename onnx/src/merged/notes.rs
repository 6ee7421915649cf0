//! The metadata that PyTorch's `torch.export`-based exporter leaves in a model.
//!
//! The graph's signature lists the parameters and buffers, each with its placeholder in PyTorch's own graph:
//!
//! ```text
//! p_norm_weight: PARAMETER target='norm.weight'
//! ```
//!
//! Each node has the call that it came from, and the modules around that:
//!
//! ```text
//! %y : [num_users=1] = call_function[target=torch.ops.aten.mul.Tensor](args = (%x, %p_norm_weight), kwargs = {})
//! ['', 'norm', 'mul']
//! ```

use std::collections::{HashMap, HashSet};

use prost::Message;
use prost::bytes::Bytes;

use crate::proto;

fn note(metadata: &[Bytes], key: &str) -> Option<String> {
    let mut entries = metadata.iter().filter_map(|bytes| proto::Entry::decode(&bytes[..]).ok());
    entries.find(|entry| entry.key == key).map(|entry| entry.value)
}

/// The parameters and buffers of the exported module. It is empty for a model from elsewhere.
#[derive(Default)]
pub struct Signature {
    /// The name for each placeholder.
    names: HashMap<String, String>,
    parameters: HashSet<String>,
    buffers: HashSet<String>,
    /// The modules that hold a parameter themselves.
    modules: HashSet<String>,
}

impl Signature {
    pub fn of(graph: &proto::Graph) -> Self {
        let text = note(&graph.metadata, "pkg.torch.export.ExportedProgram.graph_signature").unwrap_or_default();
        let mut signature = Self::default();
        for line in text.lines() {
            let Some((placeholder, rest)) = line.split_once(": ") else { continue };
            let Some((kind, rest)) = rest.split_once(" target='") else { continue };
            let Some((name, _)) = rest.split_once('\'') else { continue };
            match kind {
                "PARAMETER" => {
                    signature.parameters.insert(name.into());
                    signature.modules.insert(name.rsplit_once('.').map_or("", |(module, _)| module).into());
                }
                "BUFFER" | "CONSTANT_TENSOR" => _ = signature.buffers.insert(name.into()),
                _ => continue,
            }
            signature.names.insert(format!("%{placeholder}"), name.into());
        }
        signature
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// The parameter or buffer that an argument of a [`Call`] is.
    pub fn name_of(&self, argument: &str) -> Option<&str> {
        self.names.get(argument).map(String::as_str)
    }

    /// The parameters and buffers among the arguments of a call, and in its lists.
    pub fn names_in(&self, call: &Call) -> Vec<&str> {
        let words = call.arguments.iter().flat_map(|argument| argument.split(['[', ']', ',', ' ']));
        words.filter_map(|word| self.name_of(word)).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.parameters.contains(name) || self.is_buffer(name)
    }

    pub fn is_buffer(&self, name: &str) -> bool {
        self.buffers.contains(name)
    }

    pub fn has_parameters_in(&self, module: &str) -> bool {
        self.modules.contains(module)
    }
}

/// The call of one of PyTorch's operators, which became one node or several.
pub struct Call {
    /// Such as `layer_norm`.
    pub operator: String,
    /// The positional arguments, as Python prints them. A tensor's starts with `%`.
    pub arguments: Vec<String>,
    /// The path of the innermost module.
    pub module: String,
}

impl Call {
    pub fn of(node: &proto::Node) -> Option<Self> {
        let text = note(&node.metadata, "pkg.torch.onnx.fx_node")?;
        let (_, rest) = text.split_once("[target=")?;
        let (target, rest) = rest.split_once("](args = (")?;
        let (arguments, _) = rest.rsplit_once("), kwargs = ")?;
        // A target reads `torch.ops.NAMESPACE.OPERATOR.OVERLOAD`.
        let operator = target.split('.').nth(3).unwrap_or(target);
        // The last scope is the call's own name. Splitting at quotes gives "]", that name, ", " and then the module.
        let scopes = note(&node.metadata, "pkg.torch.onnx.name_scopes").unwrap_or_default();
        let module = scopes.rsplit('\'').nth(3).unwrap_or_default();
        Some(Self { operator: operator.into(), arguments: split_arguments(arguments), module: module.into() })
    }

    /// The argument that an input of `node` stands for, where the operator's layout is known.
    pub fn argument_for(&self, node: &proto::Node, input: usize) -> Option<&str> {
        let operator = self.operator.as_str();
        let position = match (operator, node.op.as_str(), input) {
            ("linear", "Gemm", _) => input,
            ("linear", "MatMul", 1) | ("linear", "Transpose", 0) => 1,
            ("linear", "Add", 1) => 2,
            ("addmm", "Gemm", _) => (input + 1) % 3,
            (_, "Conv" | "ConvTranspose", _) if operator.starts_with("conv") => input,
            (_, "BatchNormalization", _) if operator.contains("batch_norm") => input,
            ("instance_norm", "InstanceNormalization" | "BatchNormalization", _) => input,
            ("group_norm", "Mul", 1) | ("group_norm", "GroupNormalization", 1) => 2,
            ("group_norm", "Add", 1) | ("group_norm", "GroupNormalization", 2) => 3,
            ("layer_norm" | "native_layer_norm" | "rms_norm", "LayerNormalization" | "RMSNormalization", 1 | 2) => {
                input + 1
            }
            _ => return None,
        };
        // Trailing arguments that have their default are left out.
        Some(self.arguments.get(position).map_or("None", String::as_str))
    }
}

/// Splits at the commas that are not within a list.
fn split_arguments(text: &str) -> Vec<String> {
    let mut depth = 0isize;
    let is_separator = |character: char| {
        depth += isize::from(matches!(character, '[' | '(')) - isize::from(matches!(character, ']' | ')'));
        character == ',' && depth == 0
    };
    text.split(is_separator).map(|argument| argument.trim().to_string()).collect()
}
