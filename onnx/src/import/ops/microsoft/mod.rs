//! The operators of the domain `com.microsoft`, which ONNX Runtime's optimisers write.
//!
//! Their descriptions leave much open. Where they do, these compute what ONNX Runtime does on a CPU.

mod attention;
mod blocks;
mod fused;
mod grouped;
mod norm;
mod quantised;

use super::{Lowering, Outputs};

pub(super) fn lowering(op: &str) -> Option<Lowering> {
    let tables = [
        attention::lowering,
        blocks::lowering,
        fused::lowering,
        grouped::lowering,
        norm::lowering,
        quantised::lowering,
    ];
    tables.iter().find_map(|table| table(op))
}
