//! Runs an expression over strips of elements, one operation at a time, in registers that stay in the L1 cache.

pub(crate) mod double;
mod float;
pub(crate) mod integer;
mod integer_vectors;
mod program;
mod transfer;

pub use program::{Interpreter, Program, Slot};
pub use transfer::{Source, store, store_rows};
pub(crate) use transfer::{gather, transposed_square, with_integer};

pub use crate::register::{Register, STRIP};

/// A strip of integers.
pub type IntegerRegister = [i64; STRIP];
