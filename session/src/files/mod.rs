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

use std::{fs::File, path::Path};

pub(crate) use cache::Cache;
pub use identify::FileKind;
pub use mismatch::Mismatch;
pub use replace::replace_file;
use tilewright_runtime::{Error, Result};
pub use weights::{BATCH_COUNT, WeightsFrom, read_weights};

/// Gives the open file to `load`, and names it in any error.
fn read<R>(path: &Path, load: impl FnOnce(File) -> Result<R>) -> Result<R> {
    let loaded = File::open(path).map_err(Error::from).and_then(load);
    loaded.map_err(|error| error.about(format_args!("cannot load {}", path.display())))
}

/// The last part of the name of an accumulator's marks, which tell the rows of a sum that may be in use.
pub const ROW_MARKS: &str = "marked_rows";
