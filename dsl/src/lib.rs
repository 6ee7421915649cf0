//! Typed tensors, layers, optimisers, programs and sessions.
//!
//! This crate is internal: programs depend on `tilewright`.

mod accumulator;
mod compiled;
mod convolution;
#[doc(hidden)]
pub mod extension;
mod files;
mod function;
mod gradients;
mod graph;
mod handle;
mod init;
pub mod layers;
mod loss_scale;
mod module;
pub mod optimisers;
mod options;
pub mod plan;
mod product;
mod profile;
mod program;
mod remote;
mod replica;
mod scan;
mod session;
pub mod shape;
mod sizes;
mod state;
mod tensor;
mod tensors;
mod vertex;

pub use accumulator::Accumulator;
pub use compiled::{Compiled, Memory, ProgramInfo, TensorInfo};
pub use convolution::{Convolution, Window};
pub use files::{FileKind, replace_file};
pub use function::{Function, HostFunction};
pub use gradients::Gradients;
pub use graph::Graph;
pub use init::Init;
pub use loss_scale::LossScale;
pub use module::{DefaultModule, Frozen, Module, Parameter};
pub use options::{Options, Progress};
pub use product::Factor;
pub use profile::Profile;
pub use program::{Program, Step, call, download, if_else, repeat, upload, while_loop};
pub use remote::{Offset, RemoteBuffer};
pub use replica::{DataParallel, Reduce, Replica};
pub use scan::{Scan, scan};
#[cfg(feature = "ndarray")]
pub use session::{ArrayShape, FetchArrays};
pub use session::{CallbackResult, Feed, Fetch, HostData, Mismatch, RandomState, Session, Streams};
pub use sizes::{Programs, Runnable};
pub use tensor::{Branch, InferredDim, Operand, Scaled, Tensor};
pub use tensors::{Sequences, Tensors};
pub use tilewright_compiler::Optimisation;
pub use vertex::{ComputeSet, Elements, Vertex};

/// What the macros' output refers to.
#[doc(hidden)]
pub mod __private {
    pub use tilewright_codelets::__private::*;

    pub use crate::module::{ParameterList, Scope};
    pub use crate::program::{BindDim, BindNothing, program};
    pub use crate::shape::check::{LinkNothing, LinkShapes, Marker, Probe};
    pub use crate::shape::dim::{SealedDim, Sizes, Term};
    pub use crate::vertex::{map_rows, span, typed, untyped, vertex};
}
