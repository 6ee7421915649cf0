//! The untyped graph, its gradients, and the passes that turn it into an executable.
//!
//! This crate is internal: programs depend on `tilewright`.

mod compile;
mod gradient;
mod graph;
mod lower;
mod machine;
pub mod ops;
mod passes;

pub use compile::{Compiled, ProgramInfo, compile};
pub use graph::{Graph, Info, Initial, Origin, Place, Step, Type, Value};
pub use lower::Strided;
pub use machine::Machine;
