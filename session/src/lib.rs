//! Runs untyped programs. A tensor here is a [`Value`](tilewright_compiler::Value) of the compiler's graph, and its
//! data are bytes in row-major order.
//!
//! [`Compiled::new`] compiles a graph under some [`Options`]. [`Compiled::start`] gives it memory and threads, as a
//! [`Session`], and [`Session::run`] runs one of its programs.
//!
//! | Module | Its job |
//! |---|---|
//! | `options` | The user's settings, and the compiler's settings that follow from them |
//! | `compiled`, `plan` | A graph with its executable, and what can be asked of it |
//! | `link` | Finds an executable's weights, packed once for the process |
//! | `session` | Runs, variables, streams, remote buffers, and programs of any size |
//! | `serving`, `plan_cache` | One model for many threads, and the plans for its sizes |
//! | `files` | Weights, checkpoints, saved programs and the cache of executables |
//! | `replica` | The other processes of a job, and the messages between them |
//! | `profile` | Where the time went |
//!
//! Callers must pass only values of the graph at hand, and data of their element types.
//!
//! This crate is internal: programs depend on `tilewright`, which re-exports the items that mention no value.

mod compiled;
mod files;
mod link;
mod options;
pub mod plan;
mod plan_cache;
mod profile;
mod replica;
pub mod serving;
mod session;

pub use compiled::{Compiled, Memory, Port, Program, ProgramInfo, Signature, TensorInfo};
pub use files::{BATCH_COUNT, FileKind, Mismatch, ROW_MARKS, WeightsFrom, read_weights, replace_file};
pub use options::{Options, Progress, allows_rewrites};
pub use profile::Profile;
pub use replica::{DataParallel, Replica};
pub use session::{
    Data, DataList, DimSizes, Elements, Extent, HostCall, RandomState, Resizable, Session, Snapshot, Streams,
};

/// `names` in backticks and with commas between them, for a message.
pub fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
