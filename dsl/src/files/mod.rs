//! Reading and writing whole files.

mod identify;
mod replace;

use std::{fs, path::Path};

pub use identify::FileKind;
pub use replace::replace_file;
use tilewright_runtime::{Error, Result};

/// Gives the file's bytes to `parse`, and names the file in any error.
pub(crate) fn read<R>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
    let parsed = fs::read(path).map_err(Error::from).and_then(|bytes| parse(&bytes));
    parsed.map_err(|error| error.about(format_args!("cannot load {}", path.display())))
}
