//! What a crate that Tilewright has generated runs on: the runtime and the kernels, without the compiler.
//!
//! Such a crate re-exports the items that its users need. It works only with the release that generated it.

mod embedded;
mod instance;
mod memory;
mod options;
mod plan;
mod tensor;
#[doc(hidden)]
pub mod testing;

pub use half::{bf16, f16};
pub use options::Options;
pub use plan::Variable;
pub use tensor::{Tensor, flat, shaped};
pub use tilewright_runtime::{DType, E4M3, E5M2, Element, Error, ErrorKind, F143, F152, Isa, Result};

/// What generated code and the generator refer to.
#[doc(hidden)]
pub mod __private {
    pub use tilewright_codelets::built_in::{Family, families};
    pub use tilewright_codelets::expr::{Binary, BitOp, Comparison, DoubleOp, IntegerOp, Unary};
    pub use tilewright_codelets::registry::{Reader, readers};
    pub use tilewright_codelets::strip::printed::{Call, Codelet, Kind, Vectors, apply};
    pub use tilewright_runtime::{ByteProduct, Target, with_lanes, with_simd};

    pub use crate::embedded::{Aligned, Embedded, Loaded};
    pub use crate::instance::Instance;
    pub use crate::plan::{Description, Output, Program, Source, Task, encode};
    pub use crate::tensor::bytes;
    pub use crate::{on_elements, on_vectors};

    /// The release that this is.
    pub const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// The body of a codelet of floats, which is compiled for each instruction set.
#[doc(hidden)]
#[macro_export]
macro_rules! on_vectors {
    ($call:ident, |$vectors:ident, $arguments:pat_param| $body:expr) => {{
        $crate::__private::with_lanes!($call.cpu, |simd| {
            let $vectors = $crate::__private::Vectors(simd);
            $call.on_vectors(
                simd,
                #[inline(always)]
                |$arguments| $body,
            )
        });
        Ok(())
    }};
}

/// The body of a codelet of integers, which is compiled for each instruction set.
#[doc(hidden)]
#[macro_export]
macro_rules! on_elements {
    ($call:ident, $kinds:expr, |$arguments:pat_param| $body:expr) => {
        $crate::__private::with_simd!($call.cpu, |_simd| $call.on_elements(
            $kinds,
            #[inline(always)]
            |$arguments| Ok($body)
        ))
    };
}
