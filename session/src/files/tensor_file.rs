//! Variables in safetensors files, which are written one tensor at a time so that none is held twice.

use std::collections::BTreeMap;
use std::{cmp::Reverse, io::Write};

use safetensors::{SafeTensors, tensor::TensorView};
use serde_json::{Map, json};
use tilewright_compiler::Value;
use tilewright_runtime::{DType, Error, ErrorKind, Result, fail};

use super::conversion::{converted, stored_type};
use super::{FileKind, checkpoint};
use crate::Session;

/// The tensors of a file by name, and its metadata.
#[derive(Default)]
pub(super) struct TensorFile<'a> {
    pub tensors: BTreeMap<String, TensorView<'a>>,
    pub metadata: BTreeMap<String, String>,
}

/// Safetensors start with a length of 8 bytes, of which the last are zero.
fn is_text(bytes: &[u8]) -> bool {
    bytes.first_chunk::<8>().is_some_and(|start| !start.contains(&0)) && str::from_utf8(bytes).is_ok()
}

impl<'a> TensorFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let refusal = |error| {
            let message = match FileKind::of(bytes) {
                None if is_text(bytes) => "it is text, and not safetensors".into(),
                None | Some(FileKind::Safetensors) => format!("it is truncated, damaged or not safetensors ({error})"),
                Some(kind) => format!("it is {kind}"),
            };
            Error::new(ErrorKind::File, message)
        };
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(refusal)?;
        let mut file = Self::default();
        file.metadata.extend(header.metadata().clone().unwrap_or_default());
        file.tensors.extend(SafeTensors::deserialize(bytes).map_err(refusal)?.tensors());
        Ok(file)
    }

    /// The key of the tensor that `name` stands for. Of a tied weight's names, `safetensors.torch.save_model` stores
    /// one, and maps the others to that in the metadata.
    pub fn resolve(&self, name: &str) -> Option<&str> {
        let stored = |name: &str| self.tensors.get_key_value(name).map(|(key, _)| key.as_str());
        stored(name).or_else(|| stored(self.metadata.get(name)?))
    }

    pub fn is_checkpoint(&self) -> bool {
        self.metadata.contains_key(checkpoint::VERSION_KEY)
    }
}

impl Session {
    /// Writes variables under the given names. With `floats`, those of 16 or 32 bits become that type.
    pub(super) fn write_tensors(
        &mut self,
        writer: &mut dyn Write,
        mut entries: Vec<(&str, Value)>,
        floats: Option<DType>,
        metadata: serde_json::Value,
    ) -> Result {
        let graph = self.compiled().graph().clone();
        let dtype = |value: Value| match (graph.dtype(value), floats) {
            (DType::F32 | DType::F16 | DType::Bf16, Some(floats)) => floats,
            (dtype, _) => dtype,
        };
        // The widest come first, so that every tensor is aligned.
        entries.sort_by_key(|&(_, value)| Reverse(dtype(value).bytes()));
        let mut header = Map::from_iter([("__metadata__".into(), metadata)]);
        let mut end = 0;
        for &(name, value) in &entries {
            let start = end;
            end += graph.ty(value).elements() * dtype(value).bytes();
            let entry = json!({
                "dtype": stored_type(dtype(value)).to_string(),
                "shape": graph.shape(value),
                "data_offsets": [start, end],
            });
            if header.insert(name.into(), entry).is_some() {
                fail!(Input, "safetensors reserves the name `{name}`");
            }
        }
        let mut header = serde_json::Value::from(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        writer.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        for (name, value) in entries {
            self.visit_contents(value, |piece| {
                let bytes = converted(piece, stored_type(graph.dtype(value)), dtype(value))
                    .map_err(|problem| Error::new(ErrorKind::Input, format!("`{name}` {problem}")))?;
                Ok(writer.write_all(&bytes)?)
            })?;
        }
        Ok(())
    }
}
