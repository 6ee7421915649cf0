//! The untyped graph, its gradients, and the passes that turn it into an executable.
//!
//! This crate is internal: programs depend on `tilewright`.

mod backend;
mod compile;
mod encoding;
mod evaluate;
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

pub use backend::{Hoisted, Source};
pub use compile::{
    Compiled, Optimisation, PASSES, PlanUse, Settings, compile, compile_for_printing, compile_with_layouts, graph_after,
};
pub use encoding::BUILD;
pub use fold::{Folder, run_once};
pub use graph::{
    Area, Contents, Graph, Info, Initial, Key, Mapping, Move, Origin, Role, SourceLocation, Step, StoredNames, Type,
    Value,
};
pub use lower::{BufferView, Layout, Placement};
pub use machine::Machine;
pub use memory::Memory;
pub use ops::quantised::Rounding;
pub use passes::simplify;
pub use plan::{Limits, Tiling};
pub use use_analysis::{CallInfo, InputState, ProgramInfo};
