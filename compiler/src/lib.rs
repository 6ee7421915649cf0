//! The untyped graph, its gradients, and the passes that turn it into an executable.
//!
//! This crate is internal: programs depend on `tilewright`.

mod backend;
mod compile;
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
mod stored;
mod survey;

pub use compile::{Compiled, Optimisation, PASSES, PlanUse, Settings, compile, graph_after};
pub use fold::Folder;
pub use graph::{Contents, Graph, Info, Initial, Origin, Place, Role, Step, StoredNames, Type, Value};
pub use lower::Strided;
pub use machine::Machine;
pub use memory::Memory;
pub use passes::simplify;
pub use plan::{Limits, Tiling};
pub use stored::BUILD;
pub use survey::{CallInfo, ProgramInfo, Use};
