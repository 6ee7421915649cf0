//! From a graph to a running program: a [`Graph`] collects steps into programs, builds them into a [`Compiled`], and
//! that starts a [`Session`].

mod any_size;
mod compiled;
mod function;
mod graph;
mod lookup;
mod remote;
mod session;
mod sizes;
pub(crate) mod step;
pub(crate) mod vertex;

pub use any_size::AnySize;
pub use compiled::Compiled;
pub use function::{Function, HostFunction};
pub use graph::Graph;
pub use remote::{Offset, RemoteBuffer};
#[cfg(feature = "ndarray")]
pub use session::{ArrayShape, FetchArrays};
pub use session::{CallbackResult, Feed, Fetch, HostData, Session, Streams};
pub use sizes::{Programs, Runnable};
pub use step::{Program, Step, call, download, if_else, repeat, upload, while_loop};
pub use vertex::{ComputeSet, Elements, Vertex};
