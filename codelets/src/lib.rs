//! The kernels, and the machinery behind `#[codelet]`.
//!
//! This crate is internal: programs depend on `tilewright`.

// `#[codelet]` names `::tilewright`, and the built-in codelets use it as everyone does.
extern crate self as tilewright;

pub mod attention;
pub mod element;
pub mod expr;
pub mod gemm;
pub mod index;
pub mod library;
pub mod linked;
pub mod long_sum;
pub mod map;
pub mod max_pool;
pub mod norm;
pub mod random;
pub mod rank;
pub mod reduce;
pub mod refusal;
mod register;
pub mod registry;
pub mod roi_align;
pub mod rows;
pub mod slice;
pub mod softmax;
pub mod strip;

/// Whether the kernels were compiled without optimisation, which makes them hundreds of times slower.
pub const IS_UNOPTIMISED: bool = matches!(env!("KERNEL_OPT_LEVEL").as_bytes(), b"0");

/// What the code that `#[codelet]` generates refers to.
#[doc(hidden)]
pub mod __private {
    pub use inventory;
    pub use tilewright_runtime::{Cpu, with_simd};

    pub use crate::element::*;
    pub use crate::expr::{Function, LinkedElement, Native};

    pub use crate::linked::{Identity, LinkedSlice, Scalar, Storable, Unstorable, all_stored};
    pub use crate::slice::{SliceCodelet, SliceParameter, Slices};
    pub use crate::strip::Register;
}
