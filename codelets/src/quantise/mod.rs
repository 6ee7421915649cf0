//! Rounding floats to narrow integers, and back.

mod activations;
mod rotation;
mod table;
mod weights;

pub use activations::{CHUNK_BYTES, CHUNK_TERMS, FindRanges, RoundChunks, RoundRows};
pub use rotation::ROTATED_TERMS;
pub use table::LookUp;
pub use weights::{Bits, NIBBLE_ZERO, RoundWeights, WidenRows};
