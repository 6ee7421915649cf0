//! Tensors in safetensors, `.npy` and `.npz` files.

use std::io::{Cursor, Read, Write};
use std::{collections::BTreeMap, fmt::Display, fs, path::Path};

use safetensors::{SafeTensors, tensor::TensorView};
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
pub fn write(path: &Path, tensors: &[(&str, Raw)]) -> Outcome {
    let bytes = match (
        path.extension()
            .map(|extension| extension.to_ascii_lowercase())
            .as_ref()
            .and_then(|extension| extension.to_str()),
        tensors,
    ) {
        (Some("npy"), [(_, only)]) => npy::encode(only),
        (Some("npy"), _) => {
            Err(format!("a .npy file holds one tensor, but there are {}: write .npz or .safetensors", tensors.len()))
        }
        (Some("npz"), _) => archive(tensors),
        _ => {
            let views = tensors
                .iter()
                .map(|(name, raw)| Ok((*name, TensorView::new(raw.dtype, raw.shape.clone(), &raw.bytes)?)));
            views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None)).map_err(text)
        }
    };
    let bytes = bytes.map_err(|cause| Failure::failed(format!("cannot write {}: {cause}", path.display())))?;
    write_bytes(path, &bytes)
}

fn archive(tensors: &[(&str, Raw)]) -> Result<Vec<u8>, String> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, raw) in tensors {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        writer.start_file(format!("{name}.npy"), options).map_err(text)?;
        writer.write_all(&npy::encode(raw)?).map_err(text)?;
    }
    writer.finish().map(Cursor::into_inner).map_err(text)
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Outcome {
    Ok(replace_file(path, |writer| Ok(writer.write_all(bytes)?))?)
}
