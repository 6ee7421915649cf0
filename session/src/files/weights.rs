//! Weights files.

use std::io::{Read, Write};
use std::path::Path;

use tilewright_compiler::{Graph, Role, Value};
use tilewright_runtime::{DType, Result, fail};

use super::matching::{Matched, match_variables};
use super::tensor_file::{Source, TensorFile};
use super::{Mismatch, checkpoint, replace_file, shards};
use crate::{Session, files};

/// The last part of the name of a batch norm's count of batches, as in PyTorch. Nothing is computed from that count, so
/// a file may lack it or hold it rounded.
pub const BATCH_COUNT: &str = "num_batches_tracked";

impl Session {
    /// Writes the weights as safetensors. A tied weight is written under each of its names, as in PyTorch's state dicts.
    ///
    /// With `floats`, those of 16 or 32 bits are rounded to that type, and one that overflows is an error.
    pub fn save_weights(&mut self, path: &Path, floats: Option<DType>) -> Result {
        replace_file(path, |writer| self.save_weights_to(writer, floats))
    }

    /// The same, to a writer.
    pub fn save_weights_to(&mut self, writer: &mut dyn Write, floats: Option<DType>) -> Result {
        let graph = self.compiled().graph().clone();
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
        self.write_tensors(writer, entries, floats, metadata.into())
    }

    /// Sets every weight from safetensors of any float type, from the JSON index of sharded ones, or from a checkpoint.
    ///
    /// If any name is missing, extra or misshapen, the error lists them all, and no variable changes.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result {
        self.read_weights(WeightsFrom::File(path.as_ref()), Mismatch::require_empty).map(drop)
    }

    /// The same, from a reader.
    pub fn load_weights_from(&mut self, reader: &mut dyn Read) -> Result {
        self.read_weights(WeightsFrom::Reader(reader), Mismatch::require_empty).map(drop)
    }

    /// Sets those weights that the file has with the right shape, and reports the rest.
    pub fn load_matching_weights(&mut self, path: impl AsRef<Path>) -> Result<Mismatch> {
        self.read_weights(WeightsFrom::File(path.as_ref()), |_| Ok(()))
    }

    fn read_weights(&mut self, from: WeightsFrom<'_>, accept: impl FnOnce(&Mismatch) -> Result) -> Result<Mismatch> {
        from.read(|file| {
            let (matched, mismatch) = match_file(self.compiled().graph(), file)?;
            accept(&mismatch)?;
            self.write_all(matched)?;
            Ok(mismatch)
        })
    }
}

/// Where a weights file is.
pub enum WeightsFrom<'a> {
    /// At this path. It may be the index of shards.
    File(&'a Path),
    /// In a stream.
    Reader(&'a mut dyn Read),
}

impl WeightsFrom<'_> {
    /// Gives the tensors to `load`, and names their source in any error.
    fn read<R>(self, load: impl FnOnce(TensorFile) -> Result<R>) -> Result<R> {
        let tensors = |source: Source<'_>, path: Option<&Path>| match path {
            _ if !shards::is_index(&source.start) => TensorFile::read(source),
            Some(path) => shards::read(path, source),
            None => fail!(File, "it is JSON, and an index of shards must be loaded by its path"),
        };
        match self {
            Self::File(path) => files::read(path, |file| load(tensors(Source::of_file(file)?, Some(path))?)),
            Self::Reader(reader) => {
                let loaded = Source::of_reader(reader).and_then(|source| load(tensors(source, None)?));
                loaded.map_err(|error| error.about("cannot load the weights"))
            }
        }
    }
}

/// The contents of every weight of `graph`, from any file that [`Session::load_weights`] takes.
pub fn read_weights(graph: &Graph, from: WeightsFrom<'_>) -> Result<Matched> {
    from.read(|file| {
        let (matched, mismatch) = match_file(graph, file)?;
        mismatch.require_empty().map(|()| matched)
    })
}

fn match_file(graph: &Graph, file: TensorFile) -> Result<(Matched, Mismatch)> {
    let (mut matched, mut mismatch) = match_variables(graph, &file, |role| role == Role::Weight);
    if checkpoint::verify(&file)?.is_some() {
        // A checkpoint also holds state that is not a weight.
        mismatch.extra.clear();
    }
    // Nothing is computed from these counts, and older files have none.
    for name in mismatch.missing.extract_if(.., |name| name.ends_with(BATCH_COUNT)) {
        if let Some(count) = graph.variable_named(&name) {
            matched.push((count, vec![0; graph.ty(count).bytes()].into()));
        }
    }
    Ok((matched, mismatch))
}
