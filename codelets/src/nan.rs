//! The check that ends a run at its first NaN.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Error, ErrorKind, Kernel, Operands, Result};

/// Fails if its one operand, of `f32`, holds a NaN. The message starts with this text, and ends with the position.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindNan(pub String);

impl Kernel for FindNan {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        match operands.read::<f32>(0).iter().position(|element| element.is_nan()) {
            Some(position) => {
                Err(Error::naming_location(ErrorKind::Input, format!("{}, at position {position}", self.0)))
            }
            None => Ok(()),
        }
    }
}
