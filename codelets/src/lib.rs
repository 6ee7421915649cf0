//! The kernels, and the machinery behind `#[codelet]`.
//!
//! This crate is internal: programs depend on `tilewright`.

// The compiler is the only user of some code.
#![cfg_attr(not(feature = "dynamic"), allow(dead_code, unused_imports))]

// `#[codelet]` names `::tilewright`, and the built-in codelets use it as everyone does.
extern crate self as tilewright;

pub mod attention;
pub mod boxes;
pub mod built_in;
pub mod ctc;
mod cumulative;
pub mod element;
pub mod expr;
pub mod gemm;
pub mod index;
pub mod library;
pub mod linked;
pub mod long_sum;
pub mod map;
mod max_pool;
pub mod nan;
mod norm;
pub mod quantise;
pub mod random;
pub mod rank;
pub mod reduce;
pub mod refusal;
#[allow(unsafe_code)]
mod register;
pub mod registry;
pub mod resample;
pub mod roi_align;
mod rotary;
pub mod rows;
pub mod slice;
mod softmax;
pub mod sparse;
pub mod strip;
pub mod tile;

/// Whether the kernels were compiled without optimisation, which makes them hundreds of times slower.
pub const IS_UNOPTIMISED: bool = matches!(env!("KERNEL_OPT_LEVEL").as_bytes(), b"0");

/// What the code that `#[codelet]` generates refers to.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "dynamic")]
    pub use inventory;
    /// Whatever is submitted gets linked, even if nothing else refers to it.
    #[cfg(not(feature = "dynamic"))]
    pub mod inventory {
        pub use crate::without_graphs as submit;
    }
    pub use tilewright_runtime::{Cpu, DType, Element, Result, with_simd};

    pub use crate::element::*;
    pub use crate::expr::{Function, LinkedElement, Native};

    pub use crate::linked::{Identity, Linked, Scalar, Storable, Unstorable, all_stored};
    pub use crate::slice::{SliceCodelet, SliceParameter, Slices};
    pub use crate::strip::Registers;
    pub use crate::tile::{Call, Extent, ScratchSize, TileCodelet, TileDefinition};
    pub use crate::without_graphs as in_graphs;
}
