//! Gives each node of an expression a register, and steps through them.

use bytemuck::cast_slice_mut;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tilewright_runtime::{Cpu, DType, Result};

use super::{IntegerRegister, Register, float, integer};
use crate::expr::{Arguments, Builder, Callee, Expr, Function, Id, IntegerOp, Node, Op, ops::Cost};

#[derive(Debug, Serialize, Deserialize)]
struct Instruction {
    #[serde(deserialize_with = "runnable")]
    op: Op,
    arguments: Registers,
    results: Registers,
}

/// Indices of registers. Most instructions have at most two.
type Registers = SmallVec<[usize; 2]>;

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
    setup: Box<[Instruction]>,
    body: Box<[Instruction]>,
    outputs: Box<[Output]>,
    /// How many registers of each kind it needs.
    floats: usize,
    integers: usize,
}

/// The register that holds an output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Output {
    register: usize,
    is_integer: bool,
}

/// One register.
pub enum Slot<'a> {
    /// Of floats or truth values.
    Float(&'a mut Register),
    /// Of integers.
    Integer(&'a mut IntegerRegister),
}

#[derive(Default)]
struct RegisterFile {
    count: usize,
    free: Vec<usize>,
}

impl RegisterFile {
    /// Allocates a register. A fresh one has not been used before.
    fn take(&mut self, is_fresh: bool) -> usize {
        let reused = if is_fresh { None } else { self.free.pop() };
        reused.unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl Program {
    /// Allocates registers for `expr`. Each input is given as its type, and whether it is the same in every strip.
    pub fn new(expr: &Expr, inputs: &[(DType, bool)], outputs: &[DType]) -> Self {
        let expr = simplified(expr, inputs, outputs);
        let mut last_use = vec![0; expr.nodes.len()];
        for (index, node) in expr.nodes.iter().enumerate() {
            node.arguments.iter().for_each(|argument| last_use[argument.0] = index);
        }
        expr.outputs.iter().for_each(|output| last_use[output.0] = usize::MAX);

        let mut files = [RegisterFile::default(), RegisterFile::default()];
        let mut setup = Vec::new();
        let mut body = Vec::new();
        let mut registers = Vec::<Registers>::with_capacity(expr.nodes.len());
        let mut uniform = Vec::<bool>::with_capacity(expr.nodes.len());
        for (index, node) in expr.nodes.iter().enumerate() {
            let from_arguments = || node.arguments.iter().all(|argument| uniform[argument.0]);
            uniform.push(node.op.input().map_or_else(from_arguments, |input| inputs[input].1));
            if let Op::Result(output) = node.op {
                registers.push(Registers::from_slice(&[registers[node.arguments[0].0][output]]));
                continue;
            }
            // The setup runs first, so its registers cannot be ones that an earlier instruction of the body uses.
            let file = &mut files[usize::from(node.op.gives_integer())];
            let count = if let Op::Call(Callee(function)) = &node.op { function.body.outputs.len() } else { 1 };
            let results: Registers = (0..count).map(|_| file.take(uniform[index])).collect();
            let arguments = node.arguments.iter().map(|argument| registers[argument.0][0]).collect();
            registers.push(results.clone());
            if uniform[index] { &mut setup } else { &mut body }.push(Instruction {
                op: node.op.clone(),
                arguments,
                results,
            });
            for argument in &node.arguments {
                if last_use[argument.0] == index && !uniform[argument.0] {
                    last_use[argument.0] = 0;
                    files[usize::from(expr.nodes[argument.0].op.gives_integer())].free.push(registers[argument.0][0]);
                }
            }
        }
        let output = |output: &Id| Output {
            register: registers[output.0][0],
            is_integer: expr.nodes[output.0].op.gives_integer(),
        };
        Self {
            setup: setup.into(),
            body: body.into(),
            outputs: expr.outputs.iter().map(output).collect(),
            floats: files[0].count,
            integers: files[1].count,
        }
    }

    /// The memory that its registers take.
    pub fn scratch_bytes(&self) -> usize {
        self.floats * size_of::<Register>() + self.integers * size_of::<IntegerRegister>()
    }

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

/// Whether one long function waits for another. A CPU cannot look far enough ahead to overlap such vectors, as it does
/// those of one operation over a strip.
fn has_long_chain(expr: &Expr) -> bool {
    let mut lengths: Vec<usize> = Vec::new();
    for node in &expr.nodes {
        let is_long = matches!(node.op, Op::Unary(op) if op.cost() == Cost::Long);
        lengths
            .push(node.arguments.iter().map(|argument| lengths[argument.0]).max().unwrap_or(0) + usize::from(is_long));
    }
    lengths.into_iter().any(|length| length > 1)
}

/// Expands the codelets that have no compiled code or are faster without, and drops what loading and storing do anyway.
fn simplified(expr: &Expr, inputs: &[(DType, bool)], outputs: &[DType]) -> Expr {
    let dtypes: Vec<DType> = inputs.iter().map(|(dtype, _)| *dtype).collect();
    let flat = Expr::new(&dtypes, |builder, inputs| {
        // A gradient has so many short operations between the long ones that strips would cost more than they gain.
        let is_slow = |function: &Function| !function.is_generated && has_long_chain(&function.body);
        builder.inline_calls(expr, inputs, &|function| function.native.is_none() || is_slow(function))
    });
    // A float holds any byte, and registers of floats are much faster.
    let is_byte = |dtype: &DType| matches!(dtype, DType::U8 | DType::I8);
    let may_drop = |node: &Node| match node.op {
        Op::Detach | Op::Round(_) => true,
        Op::Integer(IntegerOp::ToFloat(_)) => dtypes.iter().any(is_byte),
        Op::Integer(IntegerOp::FromFloat(dtype)) => is_byte(&dtype),
        _ => false,
    };
    if !flat.nodes.iter().any(may_drop) {
        return flat;
    }
    let mut builder = Builder::default();
    let mut copies = Vec::<Id>::new();
    for node in &flat.nodes {
        let arguments: Arguments = node.arguments.iter().map(|argument| copies[argument.0]).collect();
        let first = node.arguments.first().map(|argument| &flat.nodes[argument.0]);
        let loaded = first.and_then(|first| first.op.input());
        copies.push(match (&node.op, loaded) {
            (Op::Detach, _) => arguments[0],
            (Op::Round(dtype), Some(input)) if dtypes[input] == *dtype => arguments[0],
            (Op::Integer(IntegerOp::ToFloat(_)), Some(input)) if is_byte(&dtypes[input]) => {
                builder.push(Op::Input(input), &[])
            }
            (op @ Op::Integer(IntegerOp::ToFloat(_)), _) => match first {
                Some(Node { op: Op::Integer(IntegerOp::FromFloat(dtype)), arguments }) if is_byte(dtype) => {
                    builder.push(Op::Round(*dtype), &[copies[arguments[0].0]])
                }
                _ => builder.push(op.clone(), &arguments),
            },
            (op, _) => builder.push(op.clone(), &arguments),
        });
    }
    let stored = |(index, dtype): (usize, &DType)| match flat.output(index) {
        node if node.op == Op::Round(*dtype) => copies[node.arguments[0].0],
        node if node.op == Op::Integer(IntegerOp::FromFloat(*dtype)) && is_byte(dtype) => copies[node.arguments[0].0],
        _ => copies[flat.outputs[index].0],
    };
    builder.finish(&outputs.iter().enumerate().map(stored).collect::<Vec<_>>())
}

/// A program with its registers.
pub struct Interpreter<'a> {
    cpu: Cpu,
    program: &'a Program,
    floats: &'a mut [Register],
    integers: &'a mut [IntegerRegister],
}

impl Interpreter<'_> {
    /// Computes what all strips of up to `length` share. `load` fills that many elements of a register with an input.
    pub fn set_up(&mut self, length: usize, load: &mut dyn FnMut(usize, Slot<'_>)) -> Result {
        self.execute(&self.program.setup, length, load)
    }

    /// Computes one strip. `load` fills a register with that many elements of an input.
    pub fn run(&mut self, length: usize, load: &mut dyn FnMut(usize, Slot<'_>)) -> Result {
        self.execute(&self.program.body, length, load)
    }

    /// A result of the last strip.
    pub fn output(&mut self, index: usize) -> Slot<'_> {
        let Output { register, is_integer } = self.program.outputs[index];
        self.slot(register, is_integer)
    }

    fn slot(&mut self, register: usize, is_integer: bool) -> Slot<'_> {
        if is_integer { Slot::Integer(&mut self.integers[register]) } else { Slot::Float(&mut self.floats[register]) }
    }

    fn execute(
        &mut self,
        instructions: &[Instruction],
        length: usize,
        load: &mut dyn FnMut(usize, Slot<'_>),
    ) -> Result {
        for Instruction { op, arguments, results } in instructions {
            match op {
                Op::Input(input) | Op::Integer(IntegerOp::Input(input)) => {
                    load(*input, self.slot(results[0], op.gives_integer()))
                }
                Op::Call(Callee(function)) => {
                    let native = function.native.expect("the other codelets have been expanded");
                    native(self.cpu, self.floats, arguments, results, length);
                }
                Op::Integer(op) => {
                    integer::execute(self.cpu, *op, self.floats, self.integers, arguments, results[0], length)?
                }
                op => float::execute(self.cpu, op, self.floats, arguments, results[0], length),
            }
        }
        Ok(())
    }
}
