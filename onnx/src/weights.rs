//! The weights that a model runs with: its own, or those of a weights file.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use tilewright_compiler::{Contents, Graph, Initial, Role, Type};
use tilewright_runtime::Result;
use tilewright_session::{WeightsFrom, read_weights};

use crate::tensor::Data;
use crate::{Model, proto};

/// A weights file.
#[derive(Clone, Debug)]
pub enum WeightsFile {
    Path(PathBuf),
    Bytes(Contents),
}

/// The weights that replace a model's own, by name.
#[derive(Default)]
pub struct Weights(HashMap<String, (Type, Contents)>);

impl Weights {
    /// Without a file, none is replaced.
    pub fn read(model: &Model, file: Option<&WeightsFile>) -> Result<Self> {
        let Some(file) = file else { return Ok(Self::default()) };
        let mut graph = Graph::default();
        graph.stored_names = model.stored_names();
        let names: HashSet<&str> = model.weights().collect();
        for tensor in model.graph().initializers.iter().filter(|tensor| names.contains(&*tensor.name)) {
            graph.variable(&tensor.name, Data::of(tensor)?.ty, Initial::Missing, Role::Weight)?;
        }
        let weights = match file {
            WeightsFile::Path(path) => read_weights(&graph, WeightsFrom::File(path)),
            WeightsFile::Bytes(bytes) => read_weights(&graph, WeightsFrom::Reader(&mut &bytes[..])),
        };
        let weights = weights?.into_iter();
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
