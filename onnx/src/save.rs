//! Saving a model and its external data, so that the old model or the new one is there after any failure.
//!
//! One rename cannot replace two files. So while data of the same name exist, which the old model may need, the new
//! model is first saved with its data under a spare name:
//!
//! | Step | Afterwards `m.onnx` is |
//! |---|---|
//! | Write `m.onnx.saving-0` | The old model, on the old `m.onnx.data` |
//! | Replace `m.onnx` | The new model, on `m.onnx.saving-0` |
//! | Replace `m.onnx.data` | The same |
//! | Replace `m.onnx`, and remove the spare data | The new model, on the new `m.onnx.data` |

use std::fs;
use std::path::{self, Path, PathBuf};

use tilewright_runtime::{Result, fail};
use tilewright_session::replace_file;

use crate::file::Pieces;
use crate::folder_lock::FolderLock;
use crate::{external, limits, proto};

/// The longest file name on the common file systems.
const MAX_NAME_BYTES: usize = 255;
const SPARE_INFIX: &str = ".saving-";
/// Leaves room for the infix and any number.
const SPARE_SUFFIX_BYTES: usize = 32;

/// The model's file name, or a stand-in for one that is not Unicode or has no room for so many more bytes.
fn stem(path: &Path, more_bytes: usize) -> String {
    let name = path.file_name().unwrap_or_default();
    match name.to_str() {
        Some(name) if name.len() + more_bytes <= MAX_NAME_BYTES => name.into(),
        _ => blake3::hash(name.as_encoded_bytes()).to_hex()[..32].into(),
    }
}

/// Where the data of the model at `path` go by default.
pub fn default_location(path: &Path) -> PathBuf {
    const SUFFIX: &str = ".data";
    (stem(path, SUFFIX.len()) + SUFFIX).into()
}

pub fn embedded(model: &proto::Model, path: &Path) -> Result {
    // While another save holds the lock, spare data may be its own.
    let lock = FolderLock::if_free(path);
    write(path, &embedded_pieces(model.clone())?)?;
    if lock.is_some() {
        remove_spare_data(path, None);
    }
    Ok(())
}

pub fn with_external_data(model: &proto::Model, path: &Path, location: &Path) -> Result {
    let data_path = external::beside(path, location)?;
    let is_models_name = path::absolute(&data_path)? == path::absolute(path)?;
    let Some(location) = location.to_str().filter(|_| !is_models_name) else {
        fail!(Options, "the external data cannot go to {location:?}: that is the model's own name, or not Unicode");
    };
    let (own, data) = split(model, location)?;
    // The folder must exist to be locked. If it cannot be made, the first write says why.
    let _ = fs::create_dir_all(path.with_file_name("."));
    let _lock = FolderLock::wait(path);

    if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
        // A pipe or a device takes the model only once, and if it refuses, the old data must stay.
        write(path, &own)?;
        return write(&data_path, &data);
    }
    if data_path.exists() {
        save_on_spare_data(model, path)?;
    }
    write(&data_path, &data)?;
    write(path, &own)?;
    remove_spare_data(path, Some(&data_path));
    Ok(())
}

fn save_on_spare_data(model: &proto::Model, path: &Path) -> Result {
    // After a save that failed, the model at `path` may itself rest on spare data.
    let prefix = spare_prefix(path);
    let mut names = (0u64..).map(|number| format!("{prefix}{number}"));
    let name = names.find(|name| !path.with_file_name(name).exists()).expect("a folder has an end");
    let spare_path = path.with_file_name(&name);
    let (own, data) = split(model, &name)?;
    write(&spare_path, &data)?;
    write(path, &own).inspect_err(|_| _ = fs::remove_file(&spare_path))
}

fn spare_prefix(path: &Path) -> String {
    stem(path, SPARE_SUFFIX_BYTES) + SPARE_INFIX
}

/// Removes the spare data of this save, and of earlier ones that failed or were killed.
fn remove_spare_data(path: &Path, in_use: Option<&Path>) {
    let Ok(entries) = path.with_file_name(".").read_dir() else { return };
    let prefix = spare_prefix(path);
    for entry in entries.flatten() {
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix(&prefix));
        let is_in_use = in_use.and_then(Path::file_name) == Some(&name);
        if number.is_some_and(|number| number.parse::<u64>().is_ok()) && !is_in_use {
            // The model is whole even if this fails.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The file of a model, with the tensors that it has not given away.
pub fn embedded_pieces(model: proto::Model) -> Result<Pieces> {
    let pieces = Pieces::of(model);
    limits::check_file(pieces.len() as u64).map(|()| pieces)
}

/// The file of the model with its large tensors at `location`, and the file of those.
fn split(model: &proto::Model, location: &str) -> Result<(Pieces, Pieces)> {
    let mut model = model.clone();
    let data = external::take(&mut model, location);
    Ok((embedded_pieces(model)?, data))
}

fn write(path: &Path, pieces: &Pieces) -> Result {
    replace_file(path, |writer| pieces.write_to(writer))
}
