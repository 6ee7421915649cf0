//! The typed front: it checks shapes and element types in Rust's type system, and records the compiler's untyped graph.
//!
//! | Module | Its job |
//! |---|---|
//! | `shape` | Shapes as types, and the shape of each operation's result |
//! | `tensor` | Typed handles, and the operations on them |
//! | `layers` | Modules, and the layers that come with the library |
//! | `losses`, `signal` | Losses with settings, and spectrograms |
//! | `train` | Parameters, gradients, optimisers, accumulation and loss scaling |
//! | `testing` | Checking and timing a user's codelet |
//! | `program` | Graphs, steps and programs, and typed wrappers around `tilewright_session` |
//!
//! [`interop`] is for crates that add their own modules, as the ONNX importer does.
//!
//! This crate is internal: programs depend on `tilewright`.

pub mod interop;
pub mod layers;
pub mod losses;
mod program;
mod quantisation;
pub mod shape;
pub mod signal;
mod tensor;
pub mod testing;
mod train;

pub use layers::module::{DefaultModule, Frozen, Module, Parameter};
pub use program::{
    AnySize, CallbackResult, Compiled, ComputeSet, Elements, Feed, Fetch, Function, Graph, HostData, HostFunction,
    Offset, Program, Programs, RemoteBuffer, Runnable, Session, Step, Streams, Vertex, call, download, if_else, repeat,
    upload, while_loop,
};
#[cfg(feature = "ndarray")]
pub use program::{ArrayShape, FetchArrays};
pub use quantisation::Quantisation;
pub use tensor::{
    Branch, Convolution, Factor, InferredDim, Init, Mapping, Operand, Reduce, Scaled, Scan, Sequences, Tensor, Tensors,
    Window, plan, scan,
};
pub use tilewright_compiler::Optimisation;
pub use tilewright_compiler::ops::Interpolation;
use tilewright_session::{
    Memory, Mismatch, Options, Profile, ProgramInfo, Progress, RandomState, Snapshot, TensorInfo,
};
pub use train::{Accumulator, Gradients, LossScale, Parameters, optimisers, recompute};

/// Tile codelets: the types of their arguments, and the blocks of tensors that they are called on.
pub mod tile {
    pub use tilewright_codelets::tile::{Destination, Left, Multiplier, Packed, Point, Right, Scratch};
    pub use tilewright_runtime::{Transposed, View, ViewMut};

    pub use crate::tensor::blocks::{
        AxisRange, Block, Blocks, NewTensor, ResultBlocks, chunk, result, result_like, result_with_shape,
    };
}

/// What the macros' output refers to.
#[doc(hidden)]
pub mod __private {
    pub use tilewright_codelets::__private::*;

    pub use crate::layers::module::{ParameterList, Scope};
    pub use crate::program::step::{BindDim, BindNothing, program};
    pub use crate::program::vertex::{map_rows, span, typed, untyped, vertex};
    pub use crate::shape::check::{LinkNothing, LinkShapes, Marker, NoConstant, Probe};
    pub use crate::shape::dim::{SealedDim, Sizes, Term};
    pub use crate::tensor::blocks::call_tiles;
    pub use crate::train::gradients::BackwardOfOtherShapes;
    pub use crate::with_graphs as in_graphs;
}
