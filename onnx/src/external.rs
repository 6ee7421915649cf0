//! Tensors whose data lie in other files.

use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use tilewright_compiler::Contents;
use tilewright_runtime::{Blob, Error, ErrorKind, Result, fail, machine};
use tilewright_session::FileKind;

use crate::file::Pieces;
use crate::{limits, proto, tensor};

/// Smaller tensors, such as shapes, stay in the model, where other tools need them.
const LEAST_BYTES: usize = 1024;
/// Other tools map the data, so each tensor starts at a page.
const ALIGNMENT: usize = 4096;

/// The path of `location`, which must lead down from the folder of `model`.
pub fn beside(model: &Path, location: &Path) -> Result<PathBuf> {
    let leads_down = location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if !leads_down || location.file_name().is_none() {
        fail!(File, "external data must lie inside the model's folder, but their place is {location:?}");
    }
    Ok(model.with_file_name(location))
}

fn folder(file: &Path) -> Result<PathBuf> {
    Ok(file.with_file_name(".").canonicalize()?)
}

/// Where the files are that a model names.
#[derive(Clone, Copy)]
pub enum Beside<'a> {
    /// In the folder of the model at this path.
    Path(&'a Path),
    /// In memory, by name.
    Memory(&'a [(&'a str, &'a [u8])]),
}

/// Brings all external data in, and says whether there were any.
pub fn read(model: &mut proto::Model, beside: Beside<'_>) -> Result<bool> {
    let mut room = machine::memory_bytes().map_or(u64::MAX, |bytes| bytes as u64 / 2);
    let mut has_any = false;
    for tensor in model.tensors().into_iter().filter(|tensor| tensor.location == proto::EXTERNAL) {
        let entry = |key: &str| tensor.external.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key: &str| {
            let wrong =
                |text: &str| Error::new(ErrorKind::File, format!("the {key} {text:?} is not a number of bytes"));
            entry(key).map(|text| text.parse::<u64>().map_err(|_| wrong(text))).transpose()
        };
        let location = entry("location").unwrap_or_default();
        let mut bytes = || {
            let offset = number("offset")?.unwrap_or(0);
            // Writers that leave the length out, or at 0, mean the tensor's own.
            let length = number("length")?.filter(|&length| length > 0).or_else(|| stored_bytes(tensor));
            match beside {
                Beside::Path(model) => read_range(open(model, location.as_ref())?, offset, length, &mut room),
                Beside::Memory(files) => {
                    match files.iter().find(|(name, _)| Path::new(name) == Path::new(location.trim_start_matches("./")))
                    {
                        Some((_, bytes)) => read_range(Cursor::new(bytes), offset, length, &mut room),
                        None => fail!(
                            File,
                            "a model from bytes has no folder: open it by its path, or use `from_bytes_with_data`"
                        ),
                    }
                }
            }
        };
        let bytes = bytes().map_err(|error| {
            error.about(format_args!("the data file {location:?} of `{}`", tensor.name.escape_debug()))
        })?;
        tensor.raw = Some(Contents::from(bytes).shared().into());
        tensor.location = 0;
        tensor.external = Vec::new();
        has_any = true;
    }
    Ok(has_any)
}

/// The bytes that a tensor's shape and type need, if those are valid.
fn stored_bytes(tensor: &proto::Tensor) -> Option<u64> {
    let code = tensor.data_type.into();
    let bits = match tensor::packed(code) {
        Some((bits, _)) => bits,
        None => 8 * tensor::dtype(code).ok()?.bytes(),
    };
    let elements = limits::product(&limits::sizes(&tensor.dims).ok()?);
    Some((elements as u64).saturating_mul(bits as u64).div_ceil(8))
}

fn open(model: &Path, location: &Path) -> Result<File> {
    let path = beside(model, location)?.canonicalize()?;
    // A cache of models links the model and its data alike into one other folder.
    if !path.starts_with(folder(model)?) && path.parent() != Some(&folder(&model.canonicalize()?)?) {
        fail!(File, "it is a link to {}, outside the model's folder", path.display());
    }
    if !path.metadata()?.is_file() {
        fail!(File, "it is not a plain file");
    }
    Ok(File::open(path)?)
}

fn read_range(mut file: impl Read + Seek, offset: u64, length: Option<u64>, room: &mut u64) -> Result<Blob> {
    let size = file.seek(SeekFrom::End(0))?;
    let length = length.unwrap_or(size.saturating_sub(offset));
    // A pointer is short, but may still be long enough for a small tensor.
    if size <= FileKind::PREFIX_BYTES as u64 {
        let mut whole = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut whole))?;
        if let Some(kind @ FileKind::GitLfsPointer) = FileKind::of(&whole) {
            fail!(File, "it is {kind}");
        }
    }
    if offset.saturating_add(length) > size {
        fail!(File, "it has {size} bytes, but the tensor has {length} from {offset} on");
    }
    let Some(rest) = room.checked_sub(length) else {
        fail!(OutOfMemory, "the external data are more than half of this machine's memory");
    };
    let mut bytes = Blob::sparse(length as usize)?;
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes))?;
    *room = rest;
    Ok(bytes)
}

/// Takes the large tensors' data out, and gives the file at `location`.
pub fn take(model: &mut proto::Model, location: &str) -> Pieces {
    let mut pieces = Pieces::default();
    for tensor in model.tensors() {
        let Some(bytes) = tensor.raw.take_if(|bytes| bytes.len() >= LEAST_BYTES) else { continue };
        let offset = pieces.len().next_multiple_of(ALIGNMENT);
        let entries =
            [("location", location.into()), ("offset", offset.to_string()), ("length", bytes.len().to_string())];
        tensor.external = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
        tensor.location = proto::EXTERNAL;
        pieces.push_bytes(&vec![0; offset - pieces.len()]);
        pieces.push_payload(bytes);
    }
    pieces
}
