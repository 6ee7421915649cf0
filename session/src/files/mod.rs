//! The files of the library. `docs/files.md` has their formats.
//!
//! | File | Module | Built on |
//! |---|---|---|
//! | Weights | `weights`, `shards` | `tensor_file`, `matching`, `conversion` |
//! | Checkpoint | `checkpoint` | The same |
//! | Saved program | `saved_program` | `container` |
//! | Cached executable | `cache` | `container` |
//!
//! All are written through `replace`, and `identify` explains a file of the wrong kind.

mod cache;
mod checkpoint;
mod container;
mod conversion;
mod identify;
mod matching;
mod mismatch;
mod replace;
mod saved_program;
mod shards;
mod tensor_file;
mod weights;

use std::{fs, path::Path};

pub(crate) use cache::Cache;
pub use identify::FileKind;
pub use mismatch::Mismatch;
pub use replace::replace_file;
use tilewright_runtime::{Error, Result};
pub use weights::BATCH_COUNT;

/// Gives the file's bytes to `parse`, and names the file in any error.
fn read<R>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
    let parsed = fs::read(path).map_err(Error::from).and_then(|bytes| parse(&bytes));
    parsed.map_err(|error| error.about(format_args!("cannot load {}", path.display())))
}
