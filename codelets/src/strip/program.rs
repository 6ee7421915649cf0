//! An expression as instructions on registers.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::printed::Printed;
use super::{IntegerRegister, Register};
use crate::expr::{Callee, Op};

/// Indices of registers. Most instructions have at most two.
pub(super) type Indices = SmallVec<[usize; 2]>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Instruction {
    pub action: Action,
    pub arguments: Indices,
    pub results: Indices,
    /// For each result, the first of the program's outputs that it is.
    pub outputs: SmallVec<[Option<usize>; 1]>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Action {
    /// Takes the input of this index, which holds floats.
    Load(usize),
    LoadInteger(usize),
    Printed(Printed),
    /// It comes last, so that the others have the same encoding without it.
    #[cfg(feature = "dynamic")]
    Apply(#[serde(deserialize_with = "runnable")] Op),
}

/// Deserialises an operation, and refuses a call of a codelet whose compiled code this process lacks.
fn runnable<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Op, D::Error> {
    match Op::deserialize(deserializer)? {
        Op::Call(Callee(function)) if function.native.is_none() => {
            Err(serde::de::Error::custom("a codelet has no compiled code"))
        }
        op => Ok(op),
    }
}

/// An expression, ready to run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    /// The instructions whose results are the same for every strip. They run once.
    pub(super) setup: Box<[Instruction]>,
    pub(super) body: Box<[Instruction]>,
    pub(super) outputs: Box<[Output]>,
    /// Whether the body has one instruction besides its inputs, and no input is an output.
    pub(super) is_one_step: bool,
    /// How many registers of each kind it needs.
    pub(super) floats: usize,
    pub(super) integers: usize,
}

/// The register that holds an output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Output {
    pub register: usize,
    pub is_integer: bool,
}

impl Program {
    /// The memory that its registers take.
    pub fn scratch_bytes(&self) -> usize {
        self.floats * size_of::<Register>() + self.integers * size_of::<IntegerRegister>()
    }
}
