//! What runs in place of a branch that cannot be computed.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Kernel, Operands, Result, fail};

/// Ends the run with this message. It has no operands.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal(pub String);

impl Kernel for Refusal {
    fn run(&self, _: Cpu, _: &Operands<'_>) -> Result {
        fail!(Input, "{}", self.0);
    }
}
