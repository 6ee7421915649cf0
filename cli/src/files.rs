//! Tensors in safetensors, `.npy` and `.npz` files.

use std::cmp::Reverse;
use std::io::{self, Cursor, Read, Write};
use std::{collections::BTreeMap, fmt::Display, fs, path::Path};

use safetensors::SafeTensors;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use tilewright::{FileKind, replace_file};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use crate::data::{Array, FloatType};
use crate::failure::{Failure, Outcome};
use crate::{npy, raw::Raw};

/// No member of an archive may unpack to more.
const MAX_MEMBER_BYTES: u64 = 4 << 30;

fn text(error: impl Display) -> String {
    error.to_string()
}

fn unreadable(path: &Path, flag: &str, cause: String) -> Failure {
    Failure::bad_flags(format!("--{flag}: cannot read {}: {cause}", path.display()))
}

/// The tensors of a file by name. That of a `.npy` file has the empty name. An archive may hold arrays that cannot be
/// read, such as labels as strings. Each has the cause in its place, which matters only if it is needed.
pub type Contents = BTreeMap<String, Result<Raw, String>>;

pub fn read_all(path: &Path, flag: &str) -> Outcome<Contents> {
    let parse = |bytes: Vec<u8>| match (FileKind::of(&bytes), &bytes[..]) {
        _ if bytes.starts_with(npy::MAGIC) => Ok([(String::new(), Ok(npy::decode(&bytes)?))].into()),
        (None | Some(FileKind::NumPy), [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]) => from_archive(&bytes),
        (kind, _) => from_safetensors(&bytes).map_err(|error| match kind {
            None | Some(FileKind::Safetensors) => format!("it is neither .npy, .npz nor safetensors ({error})"),
            Some(kind) => format!("it is neither .npy, .npz nor safetensors, but {kind}"),
        }),
    };
    fs::read(path).map_err(text).and_then(parse).map_err(|cause| unreadable(path, flag, cause))
}

fn from_safetensors(bytes: &[u8]) -> Result<Contents, String> {
    let raw = |tensor: TensorView<'_>| Raw {
        dtype: tensor.dtype(),
        shape: tensor.shape().into(),
        bytes: tensor.data().into(),
    };
    let file = SafeTensors::deserialize(bytes).map_err(text)?;
    Ok(file.tensors().into_iter().map(|(name, tensor)| (name, Ok(raw(tensor)))).collect())
}

fn from_archive(bytes: &[u8]) -> Result<Contents, String> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(text)?;
    let mut contents = Contents::new();
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(text)?;
        let name = member.name().strip_suffix(".npy").unwrap_or(member.name()).to_string();
        let mut bytes = Vec::new();
        member.take(MAX_MEMBER_BYTES).read_to_end(&mut bytes).map_err(text)?;
        contents.insert(name, npy::decode(&bytes));
    }
    Ok(contents)
}

/// Reads the floats of this name, or a file's only tensor.
pub fn read(path: &Path, name: &str, flag: &str) -> Outcome<(Array, FloatType)> {
    let mut all = read_all(path, flag)?;
    let count = all.len();
    let found = if count == 1 { all.into_values().next() } else { all.remove(name) };
    let found = found.unwrap_or_else(|| Err(format!("it has {count} tensors, and none is `{name}`")));
    found.and_then(|raw| raw.layer_floats()).map_err(|cause| unreadable(path, flag, cause))
}

/// Writes `.npy` or `.npz` if the path ends so, and otherwise safetensors. The file is replaced in one step.
pub fn write(path: &Path, tensors: &[(&str, Raw<impl AsRef<[u8]>>)]) -> Outcome {
    let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
    match (extension.as_deref(), tensors) {
        (Some("npy"), [(_, only)]) => Ok(replace_file(path, |writer| Ok(npy::write(only, writer)?))?),
        (Some("npy"), _) => Err(Failure::failed(format!(
            "cannot write {}: a .npy file holds one tensor, but there are {}: write .npz or .safetensors",
            path.display(),
            tensors.len()
        ))),
        (Some("npz"), _) => Ok(replace_file(path, |writer| Ok(write_archive(tensors, writer)?))?),
        _ => Ok(replace_file(path, |writer| Ok(write_safetensors(tensors, writer)?))?),
    }
}

fn write_archive(tensors: &[(&str, Raw<impl AsRef<[u8]>>)], writer: &mut dyn Write) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(writer);
    for (name, raw) in tensors {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(raw, &mut archive)?;
    }
    archive.finish()?;
    Ok(())
}

/// The crate's own writers either copy the whole file in memory, or need a path.
fn write_safetensors(tensors: &[(&str, Raw<impl AsRef<[u8]>>)], writer: &mut dyn Write) -> io::Result<()> {
    // The widest types come first, so that every tensor is aligned.
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by_key(|(name, raw)| (Reverse(raw.dtype), *name));
    let mut end = 0;
    let infos = sorted.iter().map(|(name, raw)| {
        let start = end;
        end += raw.bytes.as_ref().len();
        (name.to_string(), TensorInfo { dtype: raw.dtype, shape: raw.shape.clone(), data_offsets: (start, end) })
    });
    let mut header = serde_json::to_vec(&Metadata::new(None, infos.collect()).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    sorted.iter().try_for_each(|(_, raw)| writer.write_all(raw.bytes.as_ref()))
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Outcome {
    Ok(replace_file(path, |writer| Ok(writer.write_all(bytes)?))?)
}
