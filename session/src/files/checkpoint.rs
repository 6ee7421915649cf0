//! Checkpoints: safetensors that hold every variable, with the seed and a checksum in their metadata.

use std::io::{Read, Write};
use std::path::Path;

use tilewright_compiler::{Role, Value};
use tilewright_runtime::{Result, fail};

use super::matching::match_variables;
use super::tensor_file::{Source, TensorFile};
use crate::replica::Channel;
use crate::{Replica, Session, files};

const VERSION: &str = "1";
pub(super) const VERSION_KEY: &str = "tilewright_checkpoint";

/// The argument of a function is set by each call, so no file needs it.
pub(super) fn is_saved(role: Role) -> bool {
    role != Role::Argument
}

/// Hashes the seed, and then each name and its bytes in the order of the names.
struct Checksum(blake3::Hasher);

impl Checksum {
    fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).clone())
    }

    fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn text(&self) -> String {
        self.0.finalize().to_string()
    }
}

/// If the file is a checkpoint, checks its version and its checksum, and returns its seed.
pub(super) fn verify(file: &TensorFile) -> Result<Option<u64>> {
    let Some(version) = file.metadata.get(VERSION_KEY) else { return Ok(None) };
    if version != VERSION {
        fail!(
            File,
            "its format version is {version}, but this release reads version {VERSION}: it needs a newer Tilewright"
        );
    }
    let seed = file.metadata.get("seed").and_then(|seed| seed.parse().ok()).unwrap_or(0);
    let mut checksum = Checksum::new(seed);
    for (name, tensor) in &file.tensors {
        checksum.add(name.as_bytes());
        checksum.add(&tensor.bytes);
    }
    if file.metadata.get("checksum") != Some(&checksum.text()) {
        fail!(File, "it is damaged: its checksum does not match");
    }
    Ok(Some(seed))
}

impl Session {
    /// Writes every variable and the seed. Among data-parallel replicas, only the root writes.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        if self.root().is_some_and(|root| root != Replica::current().index()) {
            return Ok(());
        }
        files::replace_file(path, |writer| self.save_checkpoint_to(writer))
    }

    /// Writes a checkpoint to a writer, on any replica.
    pub fn save_checkpoint_to(&mut self, writer: &mut dyn Write) -> Result {
        let graph = self.compiled().graph().clone();
        let mut entries: Vec<(&str, Value)> =
            graph.variables(is_saved).map(|value| (graph.name(value), value)).collect();
        entries.sort_by_key(|&(name, _)| name);
        let mut checksum = Checksum::new(self.seed());
        for &(name, value) in &entries {
            checksum.add(name.as_bytes());
            self.visit_contents(value, |piece| {
                checksum.add(piece);
                Ok(())
            })?;
        }
        let metadata = serde_json::json!({
            "format": "pt",
            VERSION_KEY: VERSION,
            "seed": self.seed().to_string(),
            "checksum": checksum.text(),
        });
        self.write_tensors(writer, entries, None, metadata)
    }

    /// Sets every variable from a checkpoint of the same graph, or else changes none.
    ///
    /// Data-parallel replicas must all call it. Only the root reads the file.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result {
        const PURPOSE: &str = "the loading of a checkpoint";
        let path = path.as_ref();
        let Some(root) = self.root() else { return files::read(path, |file| self.restore(Source::of_file(file)?)) };
        // The root broadcasts the file, or nothing if it cannot load it.
        if root == Replica::current().index() {
            let loaded = files::read(path, |mut file| {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes)?;
                self.restore(Source::of_bytes(&bytes)?)?;
                Ok(bytes)
            });
            Channel::broadcast(root, loaded.as_deref().unwrap_or_default(), PURPOSE)?;
            return loaded.map(drop);
        }
        let bytes = Channel::broadcast(root, &[], PURPOSE)?;
        if bytes.is_empty() {
            fail!(Replica, "replica {root} cannot load {}", path.display());
        }
        self.restore(Source::of_bytes(&bytes)?)
    }

    /// Loads a checkpoint from a reader, into this replica alone.
    pub fn load_checkpoint_from(&mut self, reader: &mut dyn Read) -> Result {
        let restored = Source::of_reader(reader).and_then(|source| self.restore(source));
        restored.map_err(|error| error.about("cannot load the checkpoint"))
    }

    fn restore(&mut self, source: Source<'_>) -> Result {
        let file = TensorFile::read(source)?;
        let Some(seed) = verify(&file)? else {
            fail!(File, "it is not a checkpoint: for weights alone, use `load_weights`")
        };
        let (matched, mismatch) = match_variables(self.compiled().graph(), &file, is_saved);
        mismatch.require_empty()?;
        // It would keep the bytes of weights that have been packed.
        drop(file);
        self.write_all(matched)?;
        self.restore_seed(seed);
        Ok(())
    }
}
