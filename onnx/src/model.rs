//! A model in memory.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fmt, sync::Arc};

use tilewright_compiler::StoredNames;
use tilewright_runtime::Result;

use crate::external::Beside;
use crate::file::{self, Pieces};
use crate::tensor::{self, is_common_float};
use crate::{Port, external, import, merged, order, proto, save};

/// From this size on, weights go to an external file unless the user says otherwise.
const LARGE_BYTES: usize = 1 << 30;

/// An ONNX model, with all its data in memory. Clones share that, and so do the programs that are built from it.
#[derive(Clone)]
pub struct Model {
    /// With the initializers separated that an exporter had merged.
    pub(crate) proto: Arc<proto::Model>,
    merged: Option<Arc<Merged>>,
    storage: Storage,
}

/// A model as its file has it, where that differs.
struct Merged {
    proto: proto::Model,
    /// Each initializer that the file lacks, with the one that stands for it there.
    split_from: BTreeMap<String, String>,
}

#[derive(Clone)]
enum Storage {
    BySize,
    Embedded,
    /// Where, unless that follows from the model's name.
    External(Option<PathBuf>),
}

impl Model {
    pub(crate) fn new(proto: proto::Model) -> Self {
        Self { proto: proto.into(), merged: None, storage: Storage::BySize }
    }

    /// A model that is stored as this one is.
    pub(crate) fn with_proto(&self, proto: proto::Model) -> Self {
        Self { proto: proto.into(), merged: None, storage: self.storage.clone() }
    }

    /// The same, with another main graph.
    pub(crate) fn with_graph(&self, graph: proto::Graph) -> Self {
        self.with_proto(proto::Model { graph: Some(graph), ..proto::Model::clone(&self.proto) })
    }

    /// Reads a model, and the external data that it names. Those must lie inside its folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            // A pipe has no size, and some special files claim to be empty.
            let size = Some(metadata.len()).filter(|&size| metadata.is_file() && size > 0);
            Self::read(&mut &file, size, Beside::Path(path))
        };
        read().map_err(|error| error.about(format_args!("cannot load {}", path.display())))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::from_bytes_with_data(&bytes.into(), &[])
    }

    /// Reads a model whose external data are in memory too. Each of `files` has the name that the model gives it, such as
    /// `model.onnx.data`.
    pub fn from_bytes_with_data(bytes: &[u8], files: &[(&str, &[u8])]) -> Result<Self> {
        Self::read(&mut &*bytes, Some(bytes.len() as u64), Beside::Memory(files))
            .map_err(|error| error.about("cannot load the model"))
    }

    fn read(source: &mut dyn Read, size: Option<u64>, beside: Beside<'_>) -> Result<Self> {
        let mut proto = file::read(source, size)?;
        let storage = if external::read(&mut proto, beside)? { Storage::External(None) } else { Storage::BySize };
        Ok(match merged::separate(&proto) {
            Some(merged::Separated { model, split_from }) => {
                Self { proto: model.into(), merged: Some(Arc::new(Merged { proto, split_from })), storage }
            }
            None => Self { proto: proto.into(), merged: None, storage },
        })
    }

    /// What saving writes.
    fn stored_proto(&self) -> &proto::Model {
        self.merged.as_ref().map_or(&self.proto, |merged| &merged.proto)
    }

    /// The names under which files from before the separation hold the weights.
    pub(crate) fn stored_names(&self) -> StoredNames {
        let split_from = self.merged.as_ref().map(|merged| merged.split_from.clone()).unwrap_or_default();
        StoredNames { split_from, ..StoredNames::default() }
    }

    pub(crate) fn graph(&self) -> &proto::Graph {
        self.proto.graph.as_ref().expect("a model without a graph is refused")
    }

    /// The inputs that have no default among the initializers.
    pub fn inputs(&self) -> Vec<Port> {
        let known: HashSet<&str> = order::initializers(self.graph()).map(|(name, _)| name).collect();
        self.graph().inputs.iter().filter(|input| !known.contains(&*input.name)).map(Port::new).collect()
    }

    /// The inputs that have one.
    pub fn optional_inputs(&self) -> Vec<Port> {
        let known: HashSet<&str> = order::initializers(self.graph()).map(|(name, _)| name).collect();
        self.graph().inputs.iter().filter(|input| known.contains(&*input.name)).map(Port::new).collect()
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<Port> {
        self.graph().outputs.iter().map(Port::new).collect()
    }

    /// The version of ONNX's own operators.
    pub fn opset(&self) -> Option<i64> {
        proto::version(&self.proto.opsets)
    }

    /// Each tensor that a node of the main graph computes, in the file's order.
    pub fn tensors(&self) -> impl Iterator<Item = NodeOutput<'_>> {
        let nodes = self.graph().nodes.iter();
        let outputs = nodes.flat_map(|node| node.outputs.iter().map(|name| NodeOutput { name, operator: &node.op }));
        outputs.filter(|output| !output.name.is_empty())
    }

    /// The names of the weights: the initializers that hold floats of 16 or 32 bits and are not scalars.
    ///
    /// Where an exporter stored equal parameters once, as those of untrained norms, each is a weight of its own.
    pub fn weights(&self) -> impl Iterator<Item = &str> {
        let is_weight = |tensor: &&proto::Tensor| !tensor.dims.is_empty() && is_float(tensor);
        self.graph().initializers.iter().filter(is_weight).map(|tensor| &*tensor.name)
    }

    /// The operators that the outputs need and that even a predictor cannot run, each with its number of nodes.
    pub fn unsupported(&self) -> Result<BTreeMap<String, usize>> {
        import::unsupported(self, &self.graph().outputs.iter().map(|output| &*output.name).collect::<Vec<_>>())
    }

    /// The same model, whose large tensors [`save`](Self::save) writes to `location`, within the model's folder.
    #[must_use]
    pub fn with_external_data(self, location: impl Into<PathBuf>) -> Self {
        Self { storage: Storage::External(Some(location.into())), ..self }
    }

    /// The same model, which [`save`](Self::save) writes as one file.
    #[must_use]
    pub fn with_embedded_data(self) -> Self {
        Self { storage: Storage::Embedded, ..self }
    }

    /// The model as the bytes of one file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let pieces = save::embedded_pieces(self.stored_proto().clone())?;
        let mut bytes = Vec::with_capacity(pieces.len());
        pieces.write_to(&mut bytes).map(|()| bytes)
    }

    /// Writes the model. If it had external data or is over 1 GiB, its large tensors go to `path` with `.data` added.
    ///
    /// After a failure or a crash, `path` holds the old model or the new one, each with its own data. For that, data
    /// that replace older ones are written twice.
    pub fn save(&self, path: impl AsRef<Path>) -> Result {
        let path = path.as_ref();
        let proto = self.stored_proto();
        let location = match &self.storage {
            Storage::BySize => (Pieces::of(proto.clone()).len() > LARGE_BYTES).then(|| save::default_location(path)),
            Storage::Embedded => None,
            Storage::External(location) => Some(location.clone().unwrap_or_else(|| save::default_location(path))),
        };
        match location {
            Some(location) => save::with_external_data(proto, path, &location),
            None => save::embedded(proto, path),
        }
    }
}

pub(crate) fn is_float(tensor: &proto::Tensor) -> bool {
    tensor::dtype(tensor.data_type.into()).is_ok_and(is_common_float)
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}

/// A tensor that a node of a [`Model`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeOutput<'a> {
    name: &'a str,
    operator: &'a str,
}

impl<'a> NodeOutput<'a> {
    /// Its name.
    pub fn name(self) -> &'a str {
        self.name
    }

    /// The node's operator, such as `Conv`.
    pub fn operator(self) -> &'a str {
        self.operator
    }
}
