//! The weights that a model runs with: its own, or those of a weights file.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use tilewright_compiler::{Contents, Graph, Initial, Role, Type};
use tilewright_runtime::Result;

use crate::tensor::Data;
use crate::{Model, proto};

/// The weights that replace a model's own, by name.
#[derive(Default)]
pub struct Weights(HashMap<String, (Type, Contents)>);

impl Weights {
    /// Without a file, none is replaced.
    pub fn read(model: &Model, path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let mut graph = Graph::default();
        graph.stored_names = model.stored_names();
        let names: HashSet<&str> = model.weights().collect();
        for tensor in model.graph().initializers.iter().filter(|tensor| names.contains(&*tensor.name)) {
            graph.variable(&tensor.name, Data::of(tensor)?.ty, Initial::Missing, Role::Weight)?;
        }
        let weights = tilewright_session::read_weights(&graph, path)?.into_iter();
        Ok(Self(weights.map(|(value, bytes)| (graph.name(value).into(), (graph.ty(value).clone(), bytes))).collect()))
    }

    /// Without those that `model` does not have.
    pub fn only_of(mut self, model: &Model) -> Self {
        let names: HashSet<&str> = model.weights().collect();
        self.0.retain(|name, _| names.contains(&**name));
        self
    }

    /// The type and the elements of one of the model's weights.
    pub fn of(&self, tensor: &proto::Tensor) -> Result<(Type, Contents)> {
        if let Some(replaced) = self.0.get(&tensor.name) {
            return Ok(replaced.clone());
        }
        Data::of(tensor).map(|Data { ty, contents }| (ty, contents))
    }
}
