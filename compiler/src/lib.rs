//! The untyped graph, its gradients, and the passes that turn it into an executable.
//!
//! This crate is internal: programs depend on `tilewright`.

mod backend;
mod compile;
mod encoding;
mod fold;
mod gradient;
mod graph;
mod groups;
mod lower;
mod machine;
mod memory;
pub mod nn;
pub mod ops;
mod passes;
mod plan;
pub mod report;
mod use_analysis;

pub use compile::{Compiled, Optimisation, PASSES, PlanUse, Settings, compile, graph_after};
pub use encoding::BUILD;
pub use fold::Folder;
pub use graph::{Contents, Graph, Info, Initial, Origin, Role, SourceLocation, Step, StoredNames, Type, Value};
pub use lower::BufferView;
pub use machine::Machine;
pub use memory::Memory;
pub use passes::simplify;
pub use plan::{Limits, Tiling};
pub use use_analysis::{CallInfo, InputState, ProgramInfo};
