//! Slice codelets: any safe Rust over slices, as a vertex.

use std::{fmt, sync::Arc};

use bytemuck::checked::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, DType, Element, Kernel, Operands, Result};

/// The most slices that a codelet may take.
pub const MAX_SLICES: usize = 16;

/// A slice or a view that a codelet takes.
#[derive(Clone, Copy, Debug)]
pub struct SliceParameter {
    /// The user's name for it.
    pub name: &'static str,
    /// The type of its elements.
    pub dtype: DType,
    /// Whether the codelet writes it.
    pub writes: bool,
}

/// Which function a slice or tile codelet is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) name: String,
    /// The types of its arguments.
    pub(crate) signature: String,
    /// Its module, which counts only if several codelets have the name and the signature.
    module: String,
}

impl Identity {
    /// The types are those of the slices' elements and of the scalars, in order.
    pub fn new(name: &str, types: &[String], module: &str) -> Self {
        // The crate's name differs between the program that saves and the one that loads.
        Self {
            name: name.into(),
            signature: types.join(", "),
            module: module.split_once("::").unwrap_or_default().1.into(),
        }
    }
}

type Body = dyn Fn(Cpu, &mut Slices<'_>) + Send + Sync;

/// A slice codelet with its scalar arguments.
#[derive(Clone)]
pub struct SliceCodelet {
    /// The user's name for it.
    pub name: &'static str,
    /// Its slices, in order.
    pub parameters: Vec<SliceParameter>,
    /// Takes each slice once, and calls the user's function.
    pub body: Arc<Body>,
    /// Takes the inputs and the outputs' gradients, and writes the gradient of each float input.
    pub derivative: Option<Box<SliceCodelet>>,
    /// What a saved program knows it by.
    pub identity: Identity,
    /// Its scalar arguments, unless one cannot be stored.
    pub scalars: Option<Vec<Vec<u8>>>,
}

impl fmt::Debug for SliceCodelet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// The rows that a vertex has yet to pass to its codelet.
pub struct Slices<'a> {
    inputs: [&'a [u8]; MAX_SLICES],
    outputs: [&'a mut [u8]; MAX_SLICES],
    row_bytes: &'a [usize],
}

impl<'a> Slices<'a> {
    /// The next row of a `&` parameter.
    #[inline]
    pub fn read<T: Element>(&mut self, index: usize) -> &'a [T] {
        let row = self.inputs[index].split_off(..self.row_bytes[index]).unwrap_or_default();
        if row.is_empty() { &[] } else { cast_slice(row) }
    }

    /// The next row of a `&mut` parameter.
    #[inline]
    pub fn write<T: Element>(&mut self, index: usize) -> &'a mut [T] {
        let row = self.outputs[index].split_off_mut(..self.row_bytes[index]).unwrap_or_default();
        if row.is_empty() { &mut [] } else { cast_slice_mut(row) }
    }
}

/// Operands: one for each of the codelet's slices, holding `rows` rows.
#[derive(Debug, Serialize, Deserialize)]
pub struct SliceVertex {
    /// What is called on each row.
    pub codelet: SliceCodelet,
    /// How many calls there are.
    pub rows: usize,
    /// The size of a row of each operand.
    pub row_bytes: Vec<usize>,
    /// Whether outputs start as zeros. Otherwise they keep their contents.
    pub clear: bool,
}

impl Kernel for SliceVertex {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let mut slices = Slices { inputs: [&[]; _], outputs: Default::default(), row_bytes: &self.row_bytes };
        for (index, parameter) in self.codelet.parameters.iter().enumerate() {
            if parameter.writes {
                slices.outputs[index] = operands.write(index);
            } else {
                slices.inputs[index] = operands.read(index);
            }
        }
        if self.clear {
            slices.outputs.iter_mut().for_each(|output| output.fill(0));
        }
        (0..self.rows).for_each(|_| (self.codelet.body)(cpu, &mut slices));
        Ok(())
    }
}
