//! The float operators of the domain `com.microsoft`, which ONNX Runtime's optimisers write.
//!
//! Their descriptions leave much open. Where they do, these compute what ONNX Runtime does on a CPU.

mod attention;
mod fused;
mod norm;

use super::{Lowering, Outputs};

pub(super) fn lowering(op: &str) -> Option<Lowering> {
    attention::lowering(op).or_else(|| fused::lowering(op)).or_else(|| norm::lowering(op))
}
