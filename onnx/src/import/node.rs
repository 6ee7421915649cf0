//! A node's inputs and attributes, as an operator's lowering asks for them.

use std::ops::Deref;

use tilewright_runtime::{DType, Error, ErrorKind, Result, fail};

use super::{Frame, Importer, Item, Scope, Tensor};
use crate::proto::{self, kind};
use crate::{limits, tensor};

pub(super) struct Node<'a> {
    pub importer: &'a Importer,
    pub proto: &'a proto::Node,
    pub inputs: Vec<Item>,
    pub scope: &'a Scope<'a>,
    pub frame: &'a Frame<'a>,
    pub opset: i64,
}

impl Deref for Node<'_> {
    type Target = Importer;

    fn deref(&self) -> &Importer {
        self.importer
    }
}

pub fn missing(name: &str) -> Error {
    Error::new(ErrorKind::Graph, format!("it lacks `{name}`"))
}

impl<'a> Node<'a> {
    /// The same node on other inputs.
    pub fn with_inputs(&self, inputs: Vec<Item>) -> Self {
        Self { inputs, ..*self }
    }

    pub fn optional(&self, index: usize) -> Result<Option<Tensor<'a>>> {
        match self.inputs.get(index) {
            Some(&Item::Tensor(value)) => Ok(Some(self.importer.tensor(value))),
            Some(Item::Sequence(_)) => fail!(Graph, "input {index} is a sequence, but must be a tensor"),
            _ => Ok(None),
        }
    }

    pub fn input(&self, index: usize) -> Result<Tensor<'a>> {
        self.optional(index)?.ok_or_else(|| Error::new(ErrorKind::Graph, format!("input {index} is missing")))
    }

    /// The inputs from `first` on. There must be at least one.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<Tensor<'a>>> {
        (first..self.inputs.len().max(first + 1)).map(|index| self.input(index)).collect()
    }

    /// The first inputs, which must have one element type.
    pub fn alike<const N: usize>(&self) -> Result<[Tensor<'a>; N]> {
        let mut inputs = [self.input(0)?; N];
        for index in 1..N {
            inputs[index] = self.input(index)?.like(inputs[0])?;
        }
        Ok(inputs)
    }

    /// Whether the model asks for the output at this position.
    pub fn gives(&self, index: usize) -> bool {
        self.proto.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        self.frame.resolve(self.proto.attributes.iter().find(|attribute| attribute.name == name)?)
    }

    fn typed(&self, name: &str, kind: i32, what: &str) -> Result<Option<&'a proto::Attribute>> {
        match self.attribute(name) {
            Some(attribute) if attribute.kind != kind => fail!(Graph, "the attribute `{name}` must be {what}"),
            attribute => Ok(attribute),
        }
    }

    pub fn maybe_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.typed(name, kind::INT, "an integer")?.map(proto::Attribute::int))
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.maybe_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        match self.int(name, default.into())? {
            flag @ (0 | 1) => Ok(flag == 1),
            other => fail!(Graph, "`{name}` is {other}, but must be 0 or 1"),
        }
    }

    /// An integer attribute that must be at least 1.
    pub fn count(&self, name: &str, default: Option<i64>) -> Result<usize> {
        match self.maybe_int(name)?.or(default).ok_or_else(|| missing(name))? {
            count @ ..1 => fail!(Graph, "`{name}` is {count}, but must be at least 1"),
            count => limits::size(count),
        }
    }

    /// An attribute that names an element type. The code 0 counts as absent.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.maybe_int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()
    }

    pub fn maybe_float(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.typed(name, kind::FLOAT, "a float")?.map(|attribute| attribute.float().into()))
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.maybe_float(name)?.unwrap_or(default.into()))
    }

    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.typed(name, kind::INTS, "a list of integers")?.map(|attribute| attribute.ints.clone()))
    }

    pub fn floats(&self, name: &str) -> Result<Option<Vec<f64>>> {
        Ok(self
            .typed(name, kind::FLOATS, "a list of floats")?
            .map(|attribute| attribute.floats.iter().map(|&float| float.into()).collect()))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        Ok(self.typed(name, kind::TEXT, "a string")?.map(|attribute| String::from_utf8_lossy(attribute.text()).into()))
    }

    pub fn texts(&self, name: &str) -> Result<Option<Vec<String>>> {
        let all = |attribute: &proto::Attribute| {
            attribute.texts.iter().map(|text| String::from_utf8_lossy(text).into()).collect()
        };
        Ok(self.typed(name, kind::TEXTS, "a list of strings")?.map(all))
    }

    /// A string attribute that must be one of `choices`. The first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.text(name)?.unwrap_or(choices[0].into());
        match choices.iter().find(|choice| **choice == text) {
            Some(choice) => Ok(choice),
            None => fail!(Graph, "`{name}` is {text:?}, but must be one of {}", choices.join(", ")),
        }
    }

    /// A list of integers that is the attribute `name` in early opsets, and the input `index` in later ones.
    pub fn setting(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match (self.optional(index)?, self.ints(name)?) {
            (Some(_), Some(_)) => fail!(Graph, "it has `{name}` both as an attribute and as input {index}"),
            (Some(input), None) => input.integers().map(Some),
            (None, attribute) => Ok(attribute),
        }
    }

    pub fn graph(&self, name: &str) -> Result<&'a proto::Graph> {
        self.typed(name, kind::GRAPH, "a graph")?
            .and_then(|attribute| attribute.graph.as_deref())
            .ok_or_else(|| missing(name))
    }

    /// Imports one of the node's subgraphs with these arguments, and returns its outputs.
    pub fn enter(&self, graph: &'a proto::Graph, arguments: Vec<Item>) -> Result<Vec<Item>> {
        if arguments.len() != graph.inputs.len() {
            fail!(Graph, "its graph takes {} inputs, but must take {}", graph.inputs.len(), arguments.len());
        }
        let items = graph.inputs.iter().map(|input| input.name.clone()).zip(arguments).collect();
        let outputs: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
        self.run(&graph.nodes, &mut Scope::new(graph, Some(self.scope), items), self.frame, &outputs)
    }
}
