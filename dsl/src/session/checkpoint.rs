//! Files that hold every variable: checkpoints, and saved programs.

use crate::replica::{Channel, Replica};
use std::{io::Write, path::Path, sync::Arc};

use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{Result, fail, sorting};

use super::Session;
use super::matching::matched;
use super::tensor_file::TensorFile;
use crate::{Compiled, files};

const VERSION: &str = "1";
pub(super) const VERSION_KEY: &str = "tilewright_checkpoint";

fn is_kept(role: Role) -> bool {
    role != Role::Argument
}

/// Takes the seed, and then each name and its bytes in the order of the names.
struct Checksum(blake3::Hasher);

impl Checksum {
    fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).clone())
    }

    fn add(&mut self, name: &str, bytes: &[u8]) {
        self.0.update(name.as_bytes()).update(bytes);
    }

    fn text(&self) -> String {
        self.0.finalize().to_string()
    }
}

/// The seed, if the file is a checkpoint.
pub(super) fn verify(file: &TensorFile<'_>) -> Result<Option<u64>> {
    let Some(version) = file.metadata.get(VERSION_KEY) else { return Ok(None) };
    if version != VERSION {
        fail!(
            File,
            "its format version is {version}, but this release reads version {VERSION}: it needs a newer Tilewright"
        );
    }
    let seed = file.metadata.get("seed").and_then(|seed| seed.parse().ok()).unwrap_or(0);
    let mut checksum = Checksum::new(seed);
    file.tensors.iter().for_each(|(name, tensor)| checksum.add(name, tensor.data()));
    if file.metadata.get("checksum") != Some(&checksum.text()) {
        fail!(File, "it is damaged: its checksum does not match");
    }
    Ok(Some(seed))
}

impl Session {
    /// Writes every variable as safetensors: weights, running statistics, the optimisers' state, settings and step
    /// counts, remote buffers and the random state. The file is replaced in one step.
    ///
    /// Among data-parallel replicas, only the root writes.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        if self.root().is_some_and(|root| root != Replica::current().index()) {
            return Ok(());
        }
        let (graph, mut checksum) = (self.compiled.graph.clone(), Checksum::new(self.seed));
        let mut values: Vec<Value> = graph.variables(is_kept).collect();
        sorting::sort_by_key(&mut values, |&value| graph.name(value));
        for &value in &values {
            checksum.add(graph.name(value), &[]);
            self.visit_contents(value, |piece| {
                checksum.0.update(piece);
                Ok(())
            })?;
        }
        let metadata = serde_json::json!({"format": "pt", VERSION_KEY: VERSION, "seed": self.seed.to_string(), "checksum": checksum.text()});
        let entries = values.into_iter().map(|value| (graph.name(value), value)).collect();
        files::replace_file(path, |writer| self.write_tensors(writer, entries, None, metadata))
    }

    /// Sets every variable from a checkpoint of the same graph, or else changes none.
    ///
    /// Data-parallel replicas must all call it. Only the root reads the file.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        let Some(root) = self.root() else { return files::read(path.as_ref(), |bytes| self.restore(bytes)) };
        let own = if root == Replica::current().index() {
            files::read(path.as_ref(), |bytes| self.restore(bytes).map(|()| bytes.to_vec()))
        } else {
            Ok(Vec::new())
        };
        let bytes = Channel::broadcast(root, own.as_deref().unwrap_or_default(), "the loading of a checkpoint")?;
        match own? {
            _ if bytes.is_empty() => fail!(Replica, "replica {root} cannot load {}", path.as_ref().display()),
            own if own.is_empty() => self.restore(&bytes),
            _ => Ok(()),
        }
    }

    fn restore(&mut self, bytes: &[u8]) -> Result {
        let file = TensorFile::parse(bytes)?;
        let Some(seed) = verify(&file)? else {
            fail!(File, "it is not a checkpoint: for weights alone, use `load_weights`")
        };
        let (matched, mismatch) = matched(&self.compiled.graph, &file, is_kept);
        mismatch.refuse()?;
        self.store_all(matched).map(|()| self.seed = seed)
    }

    /// Writes a saved program, whose variables start as they are now. [`Compiled::load`] reads it.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result {
        self.as_it_is()?.save(path)
    }

    /// As [`save`](Self::save), to a writer.
    pub fn save_to(&mut self, writer: impl Write) -> Result {
        self.as_it_is()?.save_to(writer)
    }

    fn as_it_is(&mut self) -> Result<Compiled> {
        let (mut compiled, values): (_, Vec<Value>) =
            (self.compiled.clone(), self.compiled.graph.variables(is_kept).collect());
        compiled.options.saved.seed = Some(self.seed);
        let graph = Arc::make_mut(&mut compiled.graph);
        for value in values {
            let (bytes, was_zero) =
                (self.contents(value)?, matches!(graph.values()[value.0].origin, Origin::Variable(Initial::Zeros)));
            if !was_zero || bytes.iter().any(|&byte| byte != 0) {
                graph.set_initial(value, Initial::Bytes(bytes.into_owned().into()))?;
            }
        }
        Ok(compiled)
    }
}
