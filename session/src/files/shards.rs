//! Weights in several safetensors files, with a JSON index that says which file holds each tensor.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path};

use serde::Deserialize;
use tilewright_runtime::{Error, ErrorKind, Result, fail};

use super::tensor_file::TensorFile;

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// An index, and the contents of the files that it names.
pub(super) struct Shards {
    index: Index,
    contents: BTreeMap<String, Vec<u8>>,
}

/// The text of a file that starts as a JSON object. Safetensors never do: their first 8 bytes hold a zero.
pub(super) fn index_text(bytes: &[u8]) -> Option<&[u8]> {
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    let is_binary = text.iter().take(8).any(|&byte| byte == 0);
    (!is_binary && text.trim_ascii_start().starts_with(b"{")).then_some(text)
}

fn about_shard(error: Error, shard: &str) -> Error {
    error.about(format_args!("its shard {shard:?}"))
}

impl Shards {
    /// Reads the files that the index at `path` names in its `text`.
    pub fn read(path: &Path, text: &[u8]) -> Result<Self> {
        let index: Index = serde_json::from_slice(text).map_err(|error| {
            Error::new(ErrorKind::File, format!("it is JSON, but not an index of sharded safetensors ({error})"))
        })?;
        let mut contents = BTreeMap::new();
        for shard in index.weight_map.values() {
            if contents.contains_key(shard) {
                continue;
            }
            if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                fail!(File, "its shard {shard:?} must lie inside the index's folder");
            }
            let bytes = fs::read(path.with_file_name(shard)).map_err(|error| about_shard(error.into(), shard))?;
            contents.insert(shard.clone(), bytes);
        }
        Ok(Self { index, contents })
    }

    /// The tensors of all shards. Where several hold one name, the index decides.
    pub fn joined(&self) -> Result<TensorFile<'_>> {
        let mut joined = TensorFile::default();
        for (shard, bytes) in &self.contents {
            let file = TensorFile::parse(bytes).map_err(|error| about_shard(error, shard))?;
            let is_here = |name: &String| self.index.weight_map.get(name).is_none_or(|listed| listed == shard);
            for (name, tensor) in file.tensors {
                if is_here(&name) {
                    joined.tensors.insert(name, tensor);
                }
            }
            joined.metadata.extend(file.metadata);
        }
        if let Some((name, shard)) = self.index.weight_map.iter().find(|(name, _)| joined.resolve(name).is_none()) {
            fail!(File, "it places `{}` in {shard:?}, which has no such tensor", name.escape_debug());
        }
        Ok(joined)
    }
}
