//! The files of a model as Hugging Face's hub has them.

// Each example uses a part of it.
#![allow(dead_code)]

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

use crate::common::Outcome;

/// A UTF-8 text, without the byte order mark and the line ends that Windows gives it.
pub fn read_text(path: &Path) -> Outcome<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| format!("cannot read {} as UTF-8 text: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Outcome<T> {
    Ok(serde_json::from_str(&read_text(path)?).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

pub fn tokenizer(folder: &Path) -> Outcome<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let describe = |error| format!("cannot load {}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(describe)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(describe)?;
    Ok(tokenizer)
}

/// The tokens of a text, with the model's own at its start and end if it `is_framed`.
pub fn encode(tokenizer: &Tokenizer, text: &str, is_framed: bool) -> Outcome<Vec<u32>> {
    Ok(tokenizer
        .encode_fast(text, is_framed)
        .map_err(|error| format!("cannot encode the text: {error}"))?
        .get_ids()
        .into())
}

/// The weights, or the index of their shards.
pub fn weights_path(folder: &Path) -> PathBuf {
    let index = folder.join("model.safetensors.index.json");
    if index.exists() { index } else { folder.join("model.safetensors") }
}
