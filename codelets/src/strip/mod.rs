//! Runs an expression over strips of elements, one operation at a time, in registers that stay in the L1 cache.
//!
//! In a generated crate, the operations are [printed] codelets, each of which does many.

#[cfg(feature = "dynamic")]
mod allocate;
#[cfg(feature = "dynamic")]
mod cut;
pub(crate) mod double;
mod float;
pub(crate) mod integer;
mod integer_vectors;
mod interpreter;
pub mod printed;
mod program;
mod simplify;
mod transfer;

pub use interpreter::{Interpreter, Slot, Tensors};
pub use program::Program;
pub use transfer::{Source, store, store_rows};
pub(crate) use transfer::{gather, transposed_square, with_integer};

pub use crate::register::{Block, Register, Registers, STRIP};

/// A strip of integers.
pub type IntegerRegister = [i64; STRIP];
