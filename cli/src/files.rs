//! Tensors in `.npy` and safetensors files.

use std::{fmt::Display, io::Write, path::Path};

use atomic_write_file::AtomicWriteFile;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tilewright::{bf16, f16};

use crate::data::{Array, FloatType, narrowed};
use crate::failure::{Failure, Outcome};
use crate::npy;

/// Reads a `.npy` file, or a safetensors file's tensor of this name or only tensor.
pub fn read(path: &Path, name: &str, flag: &str) -> Outcome<(Array, FloatType)> {
    let parse = |bytes: Vec<u8>| {
        if bytes.starts_with(npy::MAGIC) { npy::decode(&bytes) } else { from_safetensors(&bytes, name) }
    };
    let read = std::fs::read(path).map_err(|error| error.to_string()).and_then(parse);
    read.map_err(|cause| Failure::bad_flags(format!("--{flag}: cannot read {}: {cause}", path.display())))
}

fn text(error: impl Display) -> String {
    error.to_string()
}

fn from_safetensors(bytes: &[u8], name: &str) -> Result<(Array, FloatType), String> {
    let file =
        SafeTensors::deserialize(bytes).map_err(|error| format!("it is neither .npy nor safetensors ({error})"))?;
    let name = if let [only] = file.names()[..] { only } else { name };
    let tensor = file.tensor(name).map_err(|_| format!("it has {} tensors, and none is `{name}`", file.len()))?;
    let halves = || tensor.data().as_chunks().0.iter();
    let (values, kind) = match tensor.dtype() {
        Dtype::F32 => {
            (tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(), FloatType::Float)
        }
        Dtype::F16 => (halves().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(), FloatType::Half),
        Dtype::BF16 => (halves().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(), FloatType::Bfloat16),
        other => return Err(format!("`{name}` holds {other}, not F32, F16 or BF16")),
    };
    Ok((Array { shape: tensor.shape().to_vec(), values }, kind))
}

/// Writes `.npy` if the path ends so, and otherwise safetensors.
pub fn write_one(path: &Path, name: &str, array: &Array, kind: FloatType) -> Outcome {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
        return write_safetensors(path, [(name, array)], kind);
    }
    write(path, Ok(npy::encode(array, kind)))
}

pub fn write_safetensors<'a>(
    path: &Path,
    arrays: impl IntoIterator<Item = (&'a str, &'a Array)>,
    kind: FloatType,
) -> Outcome {
    let encode = |values: &[f32]| -> (Dtype, Vec<u8>) {
        match kind {
            FloatType::Float => (Dtype::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect()),
            FloatType::Half => (Dtype::F16, narrowed(values).into_iter().flat_map(f16::to_le_bytes).collect()),
            FloatType::Bfloat16 => (Dtype::BF16, narrowed(values).into_iter().flat_map(bf16::to_le_bytes).collect()),
        }
    };
    let encoded: Vec<_> = arrays.into_iter().map(|(name, array)| (name, &array.shape, encode(&array.values))).collect();
    let views = encoded
        .iter()
        .map(|(name, shape, (dtype, bytes))| Ok((*name, TensorView::new(*dtype, shape.to_vec(), bytes)?)));
    write(
        path,
        views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None)).map_err(text),
    )
}

/// Replaces the file in one step.
pub fn write(path: &Path, bytes: Result<Vec<u8>, String>) -> Outcome {
    let store = |bytes: Vec<u8>| {
        AtomicWriteFile::open(path)
            .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.commit()))
            .map_err(text)
    };
    bytes.and_then(store).map_err(|cause| Failure::failed(format!("cannot write {}: {cause}", path.display())))
}
