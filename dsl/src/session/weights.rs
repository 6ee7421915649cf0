//! Weights files.

use std::{fmt, path::Path};

use tilewright_compiler::{Role, Value};
use tilewright_runtime::{DType, Error, ErrorKind, Float, Result};

use super::matching::{Matched, matched};
use super::shards::{self, Shards};
use super::tensor_file::TensorFile;
use super::{Session, checkpoint};
use crate::compiled::listed;
use crate::files::{self, replace_file};
use crate::layers::BATCH_COUNT;

/// How a file differs from a graph. It prints as all of that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mismatch {
    pub(super) missing: Vec<String>,
    pub(super) extra: Vec<String>,
    /// Each with what is wrong.
    pub(super) misshapen: Vec<(String, String)>,
    /// Pairs of the file's names that are one weight in the graph, but whose tensors differ.
    pub(super) untied: Vec<(String, String)>,
}

impl Mismatch {
    /// The graph's names that the file lacks.
    pub fn missing(&self) -> impl Iterator<Item = &str> {
        self.missing.iter().map(String::as_str)
    }

    /// The file's names that the graph lacks.
    pub fn extra(&self) -> impl Iterator<Item = &str> {
        self.extra.iter().map(String::as_str)
    }

    /// The names whose shape or type does not fit.
    pub fn misshapen(&self) -> impl Iterator<Item = &str> {
        self.misshapen.iter().map(|(name, _)| name.as_str())
    }

    /// Whether there is no difference.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn refuse(&self) -> Result {
        if self.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::File, format!("it does not fit the graph: {self}")))
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        parts.extend((!self.missing.is_empty()).then(|| format!("missing: {}", listed(self.missing()))));
        parts.extend((!self.extra.is_empty()).then(|| format!("extra: {}", listed(self.extra()))));
        parts.extend(self.misshapen.iter().map(|(name, problem)| format!("`{name}` {problem}")));
        for (alias, name) in &self.untied {
            parts.push(format!("`{alias}` and `{name}` differ in the file, but are one tied weight here"));
        }
        f.write_str(if parts.is_empty() { "no difference" } else { "" }).and(f.write_str(&parts.join("; ")))
    }
}

impl Session {
    /// Writes the modules' variables and those of [`Graph::variable`](crate::Graph::variable) as safetensors, with
    /// PyTorch's names and layouts. The file is replaced in one step, so a failure leaves the old one whole.
    ///
    /// A layer that was added under several names is written under each, as in PyTorch's state dicts.
    pub fn save_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.write_weights(path.as_ref(), None)
    }

    /// As [`save_weights`](Self::save_weights), with floats rounded to `T`. One that overflows is an error.
    pub fn save_weights_as<T: Float>(&mut self, path: impl AsRef<Path>) -> Result {
        self.write_weights(path.as_ref(), Some(T::DTYPE))
    }

    fn write_weights(&mut self, path: &Path, floats: Option<DType>) -> Result {
        let graph = self.compiled.graph.clone();
        let weights = graph.variables(|role| role == Role::Weight);
        let mut entries: Vec<(&str, Value)> = weights.map(|value| (graph.name(value), value)).collect();
        let mut metadata = serde_json::Map::new();
        for (alias, name) in &graph.stored_names.aliases {
            if let (None, Some(value)) = (graph.variable_named(alias), graph.variable_named(name)) {
                entries.push((alias, value));
                // This lets a graph that has the weight under one name only load the file.
                metadata.insert(alias.clone(), name.as_str().into());
            }
        }
        metadata.insert("format".into(), "pt".into());
        replace_file(path, |writer| self.write_tensors(writer, entries, floats, metadata.into()))
    }

    /// Sets every weight from safetensors of any float type, from the JSON index of sharded ones, or from a checkpoint.
    ///
    /// If any name is missing, extra or misshapen, the error lists them all, and no variable changes.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.read_weights(path.as_ref(), Mismatch::refuse).map(drop)
    }

    /// Sets those weights that the file has with the right shape, and tells of the rest.
    pub fn load_matching_weights(&mut self, path: impl AsRef<Path>) -> Result<Mismatch> {
        self.read_weights(path.as_ref(), |_| Ok(()))
    }

    fn read_weights(&mut self, path: &Path, accept: impl FnOnce(&Mismatch) -> Result) -> Result<Mismatch> {
        files::read(path, |bytes| match shards::index_text(bytes) {
            Some(index) => self.store_weights(&Shards::read(path, index)?.joined()?, accept),
            None => self.store_weights(&TensorFile::parse(bytes)?, accept),
        })
    }

    fn store_weights(&mut self, file: &TensorFile<'_>, accept: impl FnOnce(&Mismatch) -> Result) -> Result<Mismatch> {
        let graph = &self.compiled.graph;
        let (mut matched, mut mismatch) = matched(graph, file, |role| role == Role::Weight);
        if checkpoint::verify(file)?.is_some() {
            mismatch.extra.clear();
        }
        // Nothing is computed from these counts, and older files have none.
        for name in mismatch.missing.extract_if(.., |name| name.ends_with(BATCH_COUNT)) {
            let count = graph.variable_named(&name);
            matched.extend(count.map(|count| (count, vec![0; graph.ty(count).bytes()].into())));
        }
        accept(&mismatch)?;
        self.store_all(matched)?;
        Ok(mismatch)
    }

    /// Stores all or none.
    pub(crate) fn store_all(&mut self, matched: Matched<'_>) -> Result {
        matched.iter().try_for_each(|(value, _)| self.check_writable(*value))?;
        matched.into_iter().try_for_each(|(value, bytes)| self.store(value, &bytes))
    }
}
