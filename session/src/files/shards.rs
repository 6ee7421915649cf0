//! Weights in several safetensors files, with a JSON index that says which file holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use serde::Deserialize;
use tilewright_runtime::{Error, ErrorKind, Result, fail};

use super::tensor_file::{Source, TensorFile};

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text)
}

/// Whether a file starts as a JSON object. Safetensors never do: their first 8 bytes hold a zero.
pub(super) fn is_index(start: &[u8]) -> bool {
    let text = without_byte_order_mark(start);
    let is_binary = text.iter().take(8).any(|&byte| byte == 0);
    !is_binary && text.trim_ascii_start().starts_with(b"{")
}

/// The tensors of all shards that the index at `path` names. Where several hold one name, the index decides.
pub(super) fn read(path: &Path, Source { start: mut text, mut rest, .. }: Source<'_>) -> Result<TensorFile> {
    rest.read_to_end(&mut text)?;
    let Index { weight_map } = serde_json::from_slice(without_byte_order_mark(&text)).map_err(|error| {
        Error::new(ErrorKind::File, format!("it is JSON, but not an index of sharded safetensors ({error})"))
    })?;
    let mut joined = TensorFile::default();
    for shard in BTreeSet::from_iter(weight_map.values()) {
        if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            fail!(File, "its shard {shard:?} must lie inside the index's folder");
        }
        let read = || TensorFile::read(Source::of_file(File::open(path.with_file_name(shard))?)?);
        let file = read().map_err(|error| error.about(format_args!("its shard {shard:?}")))?;
        let is_here = |name: &String| weight_map.get(name).is_none_or(|listed| listed == shard);
        joined.tensors.extend(file.tensors.into_iter().filter(|(name, _)| is_here(name)));
        joined.metadata.extend(file.metadata);
    }
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| joined.resolve(name).is_none()) {
        fail!(File, "it places `{}` in {shard:?}, which has no such tensor", name.escape_debug());
    }
    Ok(joined)
}
