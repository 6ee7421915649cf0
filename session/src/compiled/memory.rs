//! How much memory a compiled graph takes.

use std::fmt;

/// The memory of a compiled graph. It prints with its largest tensors.
///
/// A tile's memory is its parts of mapped variables with their halos, an equal share of the other tensors, and the
/// scratch memory of its own vertices.
#[derive(Clone, Debug)]
pub struct Memory(pub(crate) tilewright_compiler::Memory);

impl Memory {
    /// The bytes of all tensors, where those whose lifetimes do not overlap share memory.
    pub fn tensor_bytes(&self) -> usize {
        self.0.tensor_bytes()
    }

    /// The bytes that the fullest tile needs.
    pub fn bytes_per_tile(&self) -> usize {
        self.0.bytes_per_tile()
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
