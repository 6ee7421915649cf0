#![doc = include_str!("../README.md")]

pub use half::{bf16, f16};
pub use tilewright_dsl::shape::{AnyShape, Const, Dim, NamedDim, Shape, Times};
pub use tilewright_dsl::{
    Accumulator, AnySize, Branch, CallbackResult, Compiled, ComputeSet, Convolution, DefaultModule, Elements, Factor,
    Feed, Fetch, Frozen, Function, Gradients, Graph, HostData, HostFunction, InferredDim, Init, Interpolation,
    LossScale, Mapping, Module, Offset, Operand, Optimisation, Parameter, Parameters, Program, Programs, Quantisation,
    Reduce, RemoteBuffer, Runnable, Scaled, Scan, Sequences, Session, Step, Streams, Tensor, Tensors, Vertex, Window,
    call, download, if_else, layers, optimisers, plan, recompute, repeat, scan, shape, upload, while_loop,
};
#[cfg(feature = "ndarray")]
pub use tilewright_dsl::{ArrayShape, FetchArrays};
#[doc(inline)]
pub use tilewright_dsl::{losses, signal, testing, tile};
pub use tilewright_macros::{Module, Shape, Tensor, codelet, dim, graph, program, sequence};
pub use tilewright_runtime::machine::memory_bytes as machine_memory;
pub use tilewright_runtime::{
    DType, E4M3, E5M2, Element, Error, ErrorKind, F143, F152, Float, Fp8, Integer, Isa, Number, Overflow, Result,
};
pub use tilewright_session::serving::{Cancel, Inputs, Output, Outputs, Predictor, RunOptions};
pub use tilewright_session::{
    DataParallel, FileKind, Memory, Mismatch, Options, Profile, ProgramInfo, Progress, RandomState, Replica, Snapshot,
    TensorInfo, replace_file,
};

#[cfg(feature = "generate")]
#[doc(inline)]
pub use tilewright_generate as generate;
#[cfg(feature = "onnx")]
#[doc(inline)]
pub use tilewright_onnx as onnx;

/// Vector instructions, for slice and tile codelets that take the [`Simd`](simd::Simd) handle.
pub mod simd {
    pub use tilewright_runtime::simd::{
        Integers, Simd, first_lanes, lanes, load, load_mask, load_or, max_lanes, store,
    };

    /// Functions of each lane. They give the same bits as those of element codelets.
    pub mod math {
        pub use tilewright_runtime::simd::math::{
            abs, atan, cos, decay, erf, exp, ln, ln_1p, log2, maximum, minimum, neg, pow, sigmoid, sin, tanh,
        };
    }
}

/// What most programs need: `use tilewright::prelude::*`.
///
/// No later release adds a name to it, since that could clash with a program's own.
pub mod prelude {
    // It adds no name, and only improves a compiler message.
    #[doc(hidden)]
    pub use crate::__private::BackwardOfOtherShapes as _;
    #[doc(no_inline)]
    pub use crate::layers::{
        Activation, Attention, BatchNorm, BatchNormOf, Bidirectional, Causal, Conv1d, Conv2d, Conv3d, ConvOf,
        ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTransposeOf, DepthwiseConv1d, DepthwiseConv2d,
        DepthwiseConv3d, Embedding, EmbeddingOf, Forward, GroupNorm, GroupNormOf, Gru, GruOf, LayerNorm, LayerNormOf,
        Linear, LinearOf, Lstm, LstmOf, Mode, MultiHeadAttention, MultiHeadAttentionOf, Pad, RecurrentState, Reverse,
        RmsNorm, RmsNormOf, Rnn, RnnOf, Same, Stride, Unit, Valid,
    };
    #[doc(no_inline)]
    pub use crate::optimisers::{Adam, AdamW, Schedule, Setting, Sgd};
    #[doc(no_inline)]
    pub use crate::simd::Simd;
    #[doc(no_inline)]
    pub use crate::{
        Accumulator, AnyShape, Compiled, Const, Convolution, DataParallel, Dim, E4M3, E5M2, Element, F143, F152,
        Factor, Float, Fp8, Frozen, Gradients, Graph, HostFunction, InferredDim, Init, LossScale, Module, Options,
        Overflow, Parameter, Program, Programs, Reduce, RemoteBuffer, Replica, Result, Scaled, Scan, Session, Shape,
        Step, Streams, Tensor, Times, Window, bf16, call, codelet, dim, download, f16, graph, if_else, program, repeat,
        scan, sequence, upload, while_loop,
    };
}

#[doc(hidden)]
pub use tilewright_dsl::__private;

/// Compiles and runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
#[doc = include_str!("../docs/shapes.md")]
#[doc = include_str!("../docs/training.md")]
#[doc = include_str!("../docs/coming-from.md")]
#[doc = include_str!("../docs/codelets.md")]
#[doc = include_str!("../docs/programs.md")]
#[doc = include_str!("../docs/sessions.md")]
#[doc = include_str!("../docs/serving.md")]
#[doc = include_str!("../docs/files.md")]
#[doc = include_str!("../docs/convolution.md")]
#[doc = include_str!("../docs/sequences.md")]
#[doc = include_str!("../docs/number-formats.md")]
#[doc = include_str!("../docs/quantisation.md")]
#[doc = include_str!("../docs/onnx.md")]
#[doc = include_str!("../docs/decoders.md")]
#[doc = include_str!("../docs/distributed.md")]
#[doc = include_str!("../docs/generated-crates.md")]
#[doc = include_str!("../docs/platforms.md")]
#[doc = include_str!("../docs/architecture.md")]
struct Manual;
