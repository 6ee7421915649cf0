//! The registers through which the strip interpreter passes values to compiled codelets.

use tilewright_runtime::simd::MAX_LANES;

/// The most elements in a strip.
pub const STRIP: usize = 512;

/// A strip of floats, and one spare vector. That lets the last row be stored in whole vectors, and keeps registers from
/// mapping to the same cache sets.
pub type Register = [f32; STRIP + MAX_LANES];
