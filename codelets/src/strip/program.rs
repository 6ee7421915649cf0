//! Turns an expression into instructions, and gives each node a register.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tilewright_runtime::DType;

use super::{IntegerRegister, Register};
use crate::expr::{Arguments, Builder, Callee, Expr, Function, Id, IntegerOp, Node, Op, ops::Cost};

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Instruction {
    #[serde(deserialize_with = "runnable")]
    pub op: Op,
    pub arguments: Indices,
    pub results: Indices,
    /// For each result, the first of the program's outputs that it is.
    pub outputs: SmallVec<[Option<usize>; 1]>,
}

/// Indices of registers. Most instructions have at most two.
type Indices = SmallVec<[usize; 2]>;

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
    integers: usize,
}

/// The register that holds an output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Output {
    pub register: usize,
    pub is_integer: bool,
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
        let mut registers = Vec::<Indices>::with_capacity(expr.nodes.len());
        let mut uniform = Vec::<bool>::with_capacity(expr.nodes.len());
        for (index, node) in expr.nodes.iter().enumerate() {
            let from_arguments = || node.arguments.iter().all(|argument| uniform[argument.0]);
            uniform.push(node.op.input().map_or_else(from_arguments, |input| inputs[input].1));
            if let Op::Result(output) = node.op {
                registers.push(Indices::from_slice(&[registers[node.arguments[0].0][output]]));
                continue;
            }
            // The setup runs first, so its registers cannot be ones that an earlier instruction of the body uses.
            let file = &mut files[usize::from(node.op.gives_integer())];
            let count = if let Op::Call(Callee(function)) = &node.op { function.body.outputs.len() } else { 1 };
            let results: Indices = (0..count).map(|_| file.take(uniform[index])).collect();
            let arguments = node.arguments.iter().map(|argument| registers[argument.0][0]).collect();
            registers.push(results.clone());
            let output = |result: usize| {
                let is_result = |id: &Id| match expr.nodes[id.0] {
                    Node { op: Op::Result(own), ref arguments } => (arguments[0].0, own) == (index, result),
                    _ => id.0 == index,
                };
                expr.outputs.iter().position(is_result)
            };
            let outputs = (0..count).map(output).collect();
            let list = if uniform[index] { &mut setup } else { &mut body };
            list.push(Instruction { op: node.op.clone(), arguments, results, outputs });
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
        let is_one_step = body.iter().filter(|instruction| instruction.op.input().is_none()).count() == 1
            && expr.outputs.iter().all(|output| expr.nodes[output.0].op.input().is_none());
        Self {
            is_one_step,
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
