//! Listing the tensors and programs of a compiled graph, and finding tensors by name.

use std::collections::HashMap;
use std::fmt;

use tilewright_compiler::{Graph, Initial, Origin, Role, Type, Value, report};
use tilewright_runtime::{DType, Result, fail};

use super::{Compiled, Port, Signature};
use crate::listed;

/// A tensor's name, type and shape. It prints as those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: String,
    ty: Type,
    /// `None` unless it is a variable.
    role: Option<Role>,
    /// Keeps two tensors of one name and type from comparing equal.
    value: Value,
}

impl TensorInfo {
    /// Its name, or else where it was made.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// Its sizes.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// Whether it keeps its contents between runs.
    pub fn is_variable(&self) -> bool {
        self.role.is_some()
    }

    /// Whether weights files hold it.
    pub fn is_weight(&self) -> bool {
        self.role == Some(Role::Weight)
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name.escape_debug(), self.ty)
    }
}

/// A program's name, and what it takes and gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProgramInfo {
    name: String,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
}

impl ProgramInfo {
    /// Its name. Programs that were given the same one are numbered from the second on, as in `train_1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it uploads, in order.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.inputs
    }

    /// What it downloads, in order. Those without a name are `output`, `output_1` and so on.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.outputs
    }
}

/// `default_name` is called for a tensor that has no name.
fn tensor_info(graph: &Graph, value: Value, default_name: impl FnOnce() -> String) -> TensorInfo {
    let info = &graph.values()[value.0];
    TensorInfo {
        name: info.name.clone().unwrap_or_else(default_name),
        ty: info.ty.clone(),
        role: graph.is_variable(value).then_some(info.role),
        value,
    }
}

/// The inputs and outputs of all programs, by name.
#[derive(Default)]
pub(super) struct PortNames {
    /// By `program.name`.
    qualified: HashMap<String, Value>,
    /// The distinct tensors of each name, under their qualified names.
    bare: HashMap<String, Vec<Port>>,
}

impl PortNames {
    fn new(compiled: &Compiled) -> Self {
        let mut names = Self::default();
        for (index, (program, _)) in compiled.graph.programs().iter().enumerate() {
            let Signature { inputs, outputs } = compiled.signature(index);
            for Port { name, value } in inputs.into_iter().chain(outputs) {
                let qualified = format!("{program}.{name}");
                names.qualified.entry(qualified.clone()).or_insert(value);
                let namesakes = names.bare.entry(name).or_default();
                if namesakes.iter().all(|other| other.value != value) {
                    namesakes.push(Port { name: qualified, value });
                }
            }
        }
        names
    }
}

impl Compiled {
    /// Every variable, and every tensor that a program uses.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        report::tensors(&self.graph)
            .into_iter()
            .map(|value| tensor_info(&self.graph, value, || self.graph.describe(value)))
            .collect()
    }

    /// The inputs of an imported model that became constants, each with the bytes of its elements.
    pub fn constant_inputs(&self) -> impl Iterator<Item = (TensorInfo, &[u8])> {
        // Any other constant with a name was a weight.
        self.graph.values().iter().enumerate().filter_map(|(index, info)| match &info.origin {
            Origin::Constant(Initial::Bytes(bytes)) if info.name.is_some() && info.role != Role::Weight => {
                Some((tensor_info(&self.graph, Value(index), String::new), &bytes[..]))
            }
            _ => None,
        })
    }

    /// Every program.
    pub fn programs(&self) -> Vec<ProgramInfo> {
        let describe = |ports: Vec<Port>| {
            ports.into_iter().map(|port| tensor_info(&self.graph, port.value, || port.name)).collect()
        };
        let mut programs = Vec::new();
        for (index, (name, _)) in self.graph.programs().iter().enumerate() {
            let Signature { inputs, outputs } = self.signature(index);
            programs.push(ProgramInfo { name: name.clone(), inputs: describe(inputs), outputs: describe(outputs) });
        }
        programs
    }

    /// A variable, an input or an output by its name. Where programs share a name, write `program.name`.
    pub fn find_tensor(&self, name: &str) -> Result<Value> {
        if let Some(variable) = self.graph.variable_named(name) {
            return Ok(variable);
        }
        let names = self.port_names.get_or_init(|| PortNames::new(self));
        if let Some(&value) = names.qualified.get(name) {
            return Ok(value);
        }
        match names.bare.get(name).map_or(&[][..], Vec::as_slice) {
            [only] => Ok(only.value),
            [] => fail!(Input, "there is no variable, input or output named `{name}`"),
            namesakes => {
                let names = listed(namesakes.iter().map(|port| port.name.as_str()));
                fail!(Input, "several tensors are named `{name}`: write one of {names}")
            }
        }
    }

    /// The remote buffer of this name. Its first axis counts the entries.
    pub fn find_remote_buffer(&self, name: &str) -> Result<Value> {
        let is_remote =
            |value: &Value| self.graph.values()[value.0].role == Role::Remote && !self.graph.shape(*value).is_empty();
        match self.graph.variable_named(name).filter(is_remote) {
            Some(buffer) => Ok(buffer),
            None => fail!(Input, "there is no remote buffer `{name}`"),
        }
    }
}
