//! Variables in safetensors files, which are read and written one tensor at a time so that none is held twice.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::Metadata};
use serde_json::{Map, json};
use tilewright_compiler::{Contents, Value};
use tilewright_runtime::{Blob, DType, Error, ErrorKind, Result, fail};

use super::conversion::{converted, stored_type};
use super::{FileKind, checkpoint};
use crate::Session;

/// A file starts with the length of its header, in so many bytes.
const LENGTH_BYTES: usize = 8;
/// The format's limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of a file by name, and its metadata.
#[derive(Default)]
pub(super) struct TensorFile {
    pub tensors: BTreeMap<String, StoredTensor>,
    pub metadata: BTreeMap<String, String>,
}

/// A tensor of a file, in memory of its own that a variable can take over.
pub(super) struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub contents: Contents,
    /// Those of `contents`.
    pub bytes: Arc<Blob>,
}

impl PartialEq for StoredTensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes[..] == other.bytes[..]
    }
}

/// A file whose first bytes have been read, to tell what it is.
pub(super) struct Source<'a> {
    pub start: Vec<u8>,
    pub rest: Box<dyn Read + 'a>,
    /// A pipe has none.
    size: Option<u64>,
}

impl<'a> Source<'a> {
    pub fn of_file(file: File) -> Result<Self> {
        let metadata = file.metadata()?;
        Self::new(Box::new(BufReader::new(file)), metadata.is_file().then_some(metadata.len()))
    }

    pub fn of_bytes(bytes: &'a [u8]) -> Result<Self> {
        Self::new(Box::new(bytes), Some(bytes.len() as u64))
    }

    pub fn of_reader(reader: &'a mut dyn Read) -> Result<Self> {
        Self::new(Box::new(reader), None)
    }

    fn new(mut rest: Box<dyn Read + 'a>, size: Option<u64>) -> Result<Self> {
        let mut start = Vec::new();
        rest.by_ref().take(FileKind::PREFIX_BYTES as u64).read_to_end(&mut start)?;
        Ok(Self { start, rest, size })
    }
}

/// Safetensors start with a length of 8 bytes, of which the last are zero. `start` may end within a character.
fn is_text(start: &[u8]) -> bool {
    start.first_chunk::<LENGTH_BYTES>().is_some_and(|length| !length.contains(&0))
        && str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none())
}

/// Checks and parses the start of a file: the length of its header, and that header.
fn parse_header(bytes: &[u8]) -> Result<Metadata, SafeTensorError> {
    match SafeTensors::read_metadata(bytes) {
        // All is well, except that the tensors have not been read yet.
        Err(SafeTensorError::MetadataIncompleteBuffer) => {
            serde_json::from_slice(&bytes[LENGTH_BYTES..]).map_err(SafeTensorError::InvalidHeaderDeserialization)
        }
        parsed => parsed.map(|(_, header)| header),
    }
}

impl TensorFile {
    pub fn read(Source { start, rest, size }: Source<'_>) -> Result<Self> {
        let refusal = |error: SafeTensorError| {
            let message = match FileKind::of(&start) {
                None if is_text(&start) => "it is text, and not safetensors".into(),
                None | Some(FileKind::Safetensors) => format!("it is truncated, damaged or not safetensors ({error})"),
                Some(kind) => format!("it is {kind}"),
            };
            Error::new(ErrorKind::File, message)
        };
        let misfit = || refusal(SafeTensorError::MetadataIncompleteBuffer);
        let mut reader = start.chain(rest);
        let length = start.first_chunk().map(|&length| u64::from_le_bytes(length));
        let header_bytes = LENGTH_BYTES as u64 + length.filter(|&length| length <= MAX_HEADER_BYTES).unwrap_or(0);
        let mut header = Vec::new();
        reader.by_ref().take(header_bytes).read_to_end(&mut header)?;
        let header = parse_header(&header).map_err(refusal)?;
        if size.is_some_and(|size| size.checked_sub(header_bytes) != Some(header.data_len() as u64)) {
            return Err(misfit());
        }

        let mut file = Self::default();
        file.metadata.extend(header.metadata().clone().unwrap_or_default());
        let mut entries = Vec::from_iter(header.tensors());
        // The header has been checked to leave no gaps between them.
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        for (name, entry) in entries {
            let mut bytes = Blob::zeroed(entry.data_offsets.1 - entry.data_offsets.0)?;
            match reader.read_exact(&mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Err(misfit()),
                filled => filled?,
            }
            let contents = Contents::from(bytes);
            let bytes = contents.bytes()?;
            file.tensors.insert(name, StoredTensor { dtype: entry.dtype, shape: entry.shape.clone(), contents, bytes });
        }
        if reader.take(1).read_to_end(&mut Vec::new())? > 0 {
            return Err(misfit());
        }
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
