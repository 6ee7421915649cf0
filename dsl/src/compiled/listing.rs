//! The tensors and programs of a compiled graph, and handles of them by name.

use std::collections::{HashMap, HashSet};
use std::fmt;

use tilewright_compiler::{self as compiler, Initial, Origin, Role, Step, Type, Value, report};
use tilewright_runtime::{DType, Element, Result, fail};

use super::Compiled;
use crate::shape::Shape;
use crate::{Program, RemoteBuffer, Tensor, Tensors};

/// A tensor's name, type and shape. It prints as those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: String,
    ty: Type,
    role: Option<Role>,
    pub(crate) value: Value,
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
    transfers: [Vec<TensorInfo>; 2],
}

impl ProgramInfo {
    /// Its name. Programs that were given the same one are numbered from the second on, as in `train_1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it uploads, in order.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.transfers[0]
    }

    /// What it downloads, in order. Those without a name are `output`, `output_1` and so on.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.transfers[1]
    }
}

fn info(graph: &compiler::Graph, value: Value, unnamed: impl FnOnce() -> String) -> TensorInfo {
    let own = &graph.values()[value.0];
    TensorInfo {
        name: own.name.clone().unwrap_or_else(unnamed),
        ty: own.ty.clone(),
        role: graph.is_variable(value).then_some(own.role),
        value,
    }
}

/// `names`, for a message.
pub(crate) fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// The inputs and outputs of all programs, by name.
#[derive(Default)]
pub(super) struct Names {
    /// By `program.name`.
    qualified: HashMap<String, Value>,
    /// The distinct tensors of each name, with their qualified names.
    bare: HashMap<String, Vec<(Value, String)>>,
}

impl Names {
    fn new(programs: Vec<ProgramInfo>) -> Self {
        let mut names = Self::default();
        for ProgramInfo { name: program, transfers } in programs {
            for tensor in transfers.into_iter().flatten() {
                let full = format!("{program}.{}", tensor.name);
                names.qualified.entry(full.clone()).or_insert(tensor.value);
                let namesakes = names.bare.entry(tensor.name).or_default();
                if namesakes.iter().all(|(value, _)| *value != tensor.value) {
                    namesakes.push((tensor.value, full));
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
            .map(|value| info(&self.graph, value, || self.graph.describe(value)))
            .collect()
    }

    /// The inputs of an imported model that became constants because they decide a shape or a setting, each with the
    /// bytes of its elements.
    pub fn constant_inputs(&self) -> impl Iterator<Item = (TensorInfo, &[u8])> {
        // Any other constant with a name was a weight.
        self.graph.values().iter().enumerate().filter_map(|(index, own)| match &own.origin {
            Origin::Constant(Initial::Bytes(bytes)) if own.name.is_some() && own.role != Role::Weight => {
                Some((info(&self.graph, Value(index), String::new), &bytes[..]))
            }
            _ => None,
        })
    }

    /// Every program.
    pub fn programs(&self) -> Vec<ProgramInfo> {
        let describe = |(name, body): &(String, Step)| {
            let mut transfers: [Vec<TensorInfo>; 2] = Default::default();
            let mut seen = HashSet::new();
            body.visit(&mut |step| {
                let (side, value) = match *step {
                    Step::Upload(value) => (0, value),
                    Step::Download(value, _) => (1, value),
                    _ => return,
                };
                let list = &mut transfers[side];
                let unnamed = || if list.is_empty() { "output".into() } else { format!("output_{}", list.len()) };
                let new = seen.insert((side, value)).then(|| info(&self.graph, value, unnamed));
                list.extend(new);
            });
            ProgramInfo { name: name.clone(), transfers }
        };
        self.graph.programs().iter().map(describe).collect()
    }

    /// The program of this name. With `()` for `In` or `Out`, those tensors go through `write` and `read`, or streams.
    pub fn program<In: Tensors, Out: Tensors>(&self, name: &str) -> Result<Program<In, Out>> {
        let programs = self.programs();
        let Some(index) = programs.iter().position(|program| program.name == name) else {
            fail!(Input, "there is no program `{name}`, only {}", listed(programs.iter().map(ProgramInfo::name)));
        };
        let mut values = [Vec::new(), Vec::new()];
        for (side, declared) in
            [In::declared(), Out::declared()].into_iter().enumerate().filter(|(_, declared)| !declared.is_empty())
        {
            let tensors = &programs[index].transfers[side];
            if declared.len() != tensors.len() {
                let (verb, names) = (["takes", "gives"][side], listed(tensors.iter().map(TensorInfo::name)));
                fail!(
                    Input,
                    "`{name}` {verb} {} tensors ({names}), but its type here has {}",
                    tensors.len(),
                    declared.len()
                );
            }
            declared.iter().zip(tensors).try_for_each(|(declared, tensor)| declared.check(&tensor.name, &tensor.ty))?;
            values[side] = tensors.iter().map(|tensor| tensor.value).collect();
        }
        let [inputs, outputs] = values;
        Ok(Program::new(self.id, name, index, inputs, outputs))
    }

    /// A variable, an input or an output by its name. Where programs share a name, write `program.name`.
    pub fn tensor<T: Element, S: Shape>(&self, name: &str) -> Result<Tensor<T, S>> {
        let names = self.names.get_or_init(|| Names::new(self.programs()));
        let qualified = names.qualified.get(name).copied();
        let bare = names.bare.get(name).map_or(&[][..], Vec::as_slice);
        let value = match (self.graph.variable_named(name).or(qualified), bare) {
            (Some(value), _) | (None, &[(value, _)]) => value,
            (None, []) => fail!(Input, "there is no variable, input or output named `{name}`"),
            _ => fail!(
                Input,
                "several tensors are named `{name}`: write one of {}",
                listed(bare.iter().map(|(_, full)| &**full))
            ),
        };
        Tensor::<T, S>::declared()[0].check(name, self.graph.ty(value))?;
        Ok(self.id.tensors([value]))
    }

    /// The remote buffer of this name.
    pub fn remote_buffer<T: Element, S: Shape>(&self, name: &str) -> Result<RemoteBuffer<T, S>> {
        let is_remote =
            |value: &Value| self.graph.values()[value.0].role == Role::Remote && !self.graph.shape(*value).is_empty();
        let Some(value) = self.graph.variable_named(name).filter(is_remote) else {
            fail!(Input, "there is no remote buffer `{name}`")
        };
        Tensor::<T, S>::declared()[0]
            .check(name, &Type::new(self.graph.dtype(value), &self.graph.shape(value)[1..]))?;
        Ok(RemoteBuffer::new(self.id.handle(Some(value))))
    }
}
