//! Steps through the instructions of a program.

use bytemuck::cast_slice_mut;
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{Cpu, Result};

use super::printed::Call;
use super::program::{Action, Instruction, Output, Program};
use super::{Block, IntegerRegister, Register, Registers, float, integer};
use crate::expr::{Callee, Op};

/// One register.
pub enum Slot<'a> {
    /// Of floats or truth values.
    Float(&'a mut Register),
    /// Of integers.
    Integer(&'a mut IntegerRegister),
}

/// Where the inputs and the outputs of one strip are.
pub trait Tensors<'a> {
    /// An input as a block, if it is one. Otherwise the interpreter calls [`Self::load`].
    fn input(&self, _index: usize) -> Option<Block<'a>> {
        None
    }

    /// Fills a register with an input.
    fn load(&mut self, index: usize, slot: Slot<'_>);

    /// An output as a block, which the interpreter then fills. Any other is left in [`Interpreter::output`].
    fn output(&self, _index: usize) -> Option<Block<'a>> {
        None
    }
}

/// A closure loads every input.
impl<F: FnMut(usize, Slot<'_>)> Tensors<'_> for F {
    fn load(&mut self, index: usize, slot: Slot<'_>) {
        self(index, slot);
    }
}

/// A program with its registers.
pub struct Interpreter<'a> {
    cpu: Cpu,
    program: &'a Program,
    floats: &'a mut [Register],
    integers: &'a mut [IntegerRegister],
}

impl Program {
    /// Runs the setup for strips of up to `length`. `load` fills that many elements of a register with a broadcast input.
    pub fn start<'a>(
        &'a self,
        cpu: Cpu,
        scratch: &'a mut [u8],
        length: usize,
        load: &mut dyn FnMut(usize, Slot<'_>),
    ) -> Result<Interpreter<'a>> {
        let mut interpreter = self.interpreter(cpu, scratch);
        interpreter.set_up(length, load)?;
        Ok(interpreter)
    }

    /// An interpreter that has yet to run its setup.
    pub fn interpreter<'a>(&'a self, cpu: Cpu, scratch: &'a mut [u8]) -> Interpreter<'a> {
        let (floats, integers) = scratch[..self.scratch_bytes()].split_at_mut(self.floats * size_of::<Register>());
        let floats = cast_slice_mut::<u8, f32>(floats).as_chunks_mut().0;
        let integers = cast_slice_mut::<u8, i64>(integers).as_chunks_mut().0;
        Interpreter { cpu, program: self, floats, integers }
    }
}

impl Interpreter<'_> {
    /// Computes what all strips of up to `length` share. `load` fills that many elements of a register with an input.
    pub fn set_up(&mut self, length: usize, mut load: &mut dyn FnMut(usize, Slot<'_>)) -> Result {
        self.execute(&self.program.setup, &[], [1, length], &mut load)
    }

    /// Computes one strip. `load` fills a register with that many elements of an input.
    pub fn run(&mut self, length: usize, mut load: &mut dyn FnMut(usize, Slot<'_>)) -> Result {
        self.run_on([1, length], &mut load)
    }

    /// Computes a strip of so many rows and columns.
    pub fn run_on<'t>(&mut self, size: [usize; 2], tensors: &mut impl Tensors<'t>) -> Result {
        self.execute(&self.program.body, &self.program.outputs, size, tensors)
    }

    /// A result of the last strip, unless that went to a block.
    pub fn output(&mut self, index: usize) -> Slot<'_> {
        match self.program.outputs[index] {
            Output { register, is_integer: true } => Slot::Integer(&mut self.integers[register]),
            Output { register, .. } => Slot::Float(&mut self.floats[register]),
        }
    }

    fn execute<'t>(
        &mut self,
        instructions: &[Instruction],
        outputs: &[Output],
        size: [usize; 2],
        tensors: &mut impl Tensors<'t>,
    ) -> Result {
        let cpu = self.cpu;
        let mut registers = Registers::new(self.floats, size);
        // Operations on integers know only the registers' own memory.
        let lends = self.integers.is_empty();
        // An input that an output overwrites is copied first, unless one instruction reads each vector before it writes it.
        let lends_overwritten = self.program.is_one_step && size[1].is_multiple_of(MAX_LANES);
        for Instruction { action, arguments, results, outputs } in instructions {
            if let &Action::Load(input) = action {
                let block = tensors.input(input);
                let lent = block.filter(|block| lends && (lends_overwritten || !block.is_writable()));
                match (registers.lend(results[0], lent), block) {
                    (true, _) => {}
                    (false, Some(block)) => registers.load(results[0], block),
                    (false, None) => tensors.load(input, Slot::Float(&mut registers.own()[results[0]])),
                }
                continue;
            }
            if lends {
                for (&register, output) in results.iter().zip(outputs) {
                    registers.lend(register, output.and_then(|output| tensors.output(output)));
                }
            }
            match action {
                Action::Load(_) => {}
                Action::LoadInteger(input) => tensors.load(*input, Slot::Integer(&mut self.integers[results[0]])),
                Action::Printed(codelet) => {
                    codelet.run(&mut Call {
                        cpu,
                        registers: &mut registers,
                        integers: self.integers,
                        arguments,
                        results,
                    })?;
                }
                #[cfg(feature = "dynamic")]
                Action::Apply(Op::Call(Callee(function))) => {
                    let native = function.native.expect("the other codelets have been expanded");
                    native(cpu, &mut registers, arguments, results);
                }
                #[cfg(feature = "dynamic")]
                Action::Apply(Op::Integer(op)) => {
                    let length = registers.length();
                    integer::execute(cpu, *op, registers.own(), self.integers, arguments, results[0], length)?;
                }
                #[cfg(feature = "dynamic")]
                Action::Apply(op) => float::execute(cpu, op, &mut registers, arguments, results),
            }
        }
        for (index, output) in outputs.iter().enumerate().filter(|(_, output)| !output.is_integer) {
            registers.store(output.register, tensors.output(index));
        }
        Ok(())
    }
}
