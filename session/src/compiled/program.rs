//! The programs of a compiled graph, and the tensors that they take and give.

use std::collections::HashSet;

use tilewright_compiler::{CallInfo, Step, Value};
use tilewright_runtime::{Result, fail};

use super::Compiled;
use crate::listed;

/// One of a graph's programs, with the tensors that its caller passes and takes in each run.
///
/// Those may be fewer than it transfers. The others go through streams, or through `write` and `read`.
#[derive(Clone, Debug)]
pub struct Program {
    name: String,
    index: usize,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
}

impl Program {
    /// The program at `index` among the graph's. `name` is for messages.
    pub fn new(name: &str, index: usize, inputs: Vec<Value>, outputs: Vec<Value>) -> Self {
        Self { name: name.into(), index, inputs, outputs }
    }

    /// Its name in messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its position among the graph's programs.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The tensors whose data a run is given.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The tensors that the caller reads after a run.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }
}

/// An input or an output of a program.
#[derive(Clone, Debug)]
pub struct Port {
    /// The tensor's name, or else `output`, `output_1` and so on.
    pub name: String,
    /// The tensor.
    pub value: Value,
}

/// All that a program transfers. Each tensor is listed once, in the order of the first transfers.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// What it uploads.
    pub inputs: Vec<Port>,
    /// What it downloads.
    pub outputs: Vec<Port>,
}

impl Compiled {
    /// The index of the program of this name.
    pub fn find_program(&self, name: &str) -> Result<usize> {
        let names = self.graph.programs().iter().map(|(name, _)| name.as_str());
        match names.clone().position(|other| other == name) {
            Some(index) => Ok(index),
            None => fail!(Input, "there is no program `{name}`, only {}", listed(names)),
        }
    }

    /// What the program at `index` transfers.
    pub fn signature(&self, index: usize) -> Signature {
        let (_, body) = &self.graph.programs()[index];
        let mut signature = Signature::default();
        let mut uploaded = HashSet::new();
        let mut downloaded = HashSet::new();
        body.visit(&mut |step| {
            let (ports, value) = match *step {
                Step::Upload(value) if uploaded.insert(value) => (&mut signature.inputs, value),
                Step::Download(value, _) if downloaded.insert(value) => (&mut signature.outputs, value),
                _ => return,
            };
            let name = match &self.graph.values()[value.0].name {
                Some(name) => name.clone(),
                None if ports.is_empty() => "output".into(),
                None => format!("output_{}", ports.len()),
            };
            ports.push(Port { name, value });
        });
        signature
    }

    /// What running the program at `index` involves.
    pub fn program_info(&self, index: usize) -> &tilewright_compiler::ProgramInfo {
        &self.code.programs[index]
    }

    /// The variables that the program at `index` assigns.
    pub fn assigned_variables(&self, index: usize) -> impl Iterator<Item = Value> {
        self.code.programs[index].assigns.iter().copied()
    }

    /// The calls of host functions in the program at `index`.
    pub fn host_calls(&self, index: usize) -> impl Iterator<Item = &CallInfo> {
        self.code.programs[index].calls.values()
    }
}
