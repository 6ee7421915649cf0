//! Turns an expression into instructions, and gives each value a register.

use tilewright_runtime::DType;

use super::Program;
use super::program::{Action, Indices, Instruction, Output};
use super::simplify::{is_better_interpreted, simplified};
use crate::expr::{Callee, Expr, IntegerOp, Op};

/// Instructions on values that have no registers yet. Each value is the result of at most one.
#[derive(Default)]
pub(super) struct Listing {
    pub steps: Vec<Step>,
    pub values: Vec<Value>,
    pub outputs: Vec<usize>,
}

pub(super) struct Step {
    pub action: Action,
    pub arguments: Indices,
    /// At least one, and all or none are uniform.
    pub results: Indices,
}

#[derive(Clone, Copy)]
pub(super) struct Value {
    pub is_integer: bool,
    /// Whether it is the same in every strip.
    pub is_uniform: bool,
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

impl Action {
    /// The one that reads an input, if that is what `op` does.
    pub(super) fn loading(op: &Op) -> Option<Self> {
        match *op {
            Op::Input(input) => Some(Self::Load(input)),
            Op::Integer(IntegerOp::Input(input)) => Some(Self::LoadInteger(input)),
            _ => None,
        }
    }

    fn loads(&self) -> bool {
        matches!(self, Self::Load(_) | Self::LoadInteger(_))
    }
}

impl Program {
    /// The program that interprets `expr`. Each input is given as its type, and whether it is the same in every strip.
    pub fn new(expr: &Expr, inputs: &[(DType, bool)], outputs: &[DType]) -> Self {
        let expr = simplified(expr, inputs, outputs, is_better_interpreted);
        let mut listing = Listing::default();
        // The value of each node. A call has several, of which this is the first.
        let mut values = Vec::<usize>::with_capacity(expr.nodes.len());
        for node in &expr.nodes {
            let arguments: Indices = node.arguments.iter().map(|argument| values[argument.0]).collect();
            if let Op::Result(output) = node.op {
                values.push(arguments[0] + output);
                continue;
            }
            let from_arguments = || arguments.iter().all(|&argument| listing.values[argument].is_uniform);
            let is_uniform = node.op.input().map_or_else(from_arguments, |input| inputs[input].1);
            let count = if let Op::Call(Callee(function)) = &node.op { function.body.outputs.len() } else { 1 };
            let first = listing.values.len();
            values.push(first);
            listing.values.resize(first + count, Value { is_integer: node.op.gives_integer(), is_uniform });
            let action = Action::loading(&node.op).unwrap_or_else(|| Action::Apply(node.op.clone()));
            listing.steps.push(Step { action, arguments, results: (first..first + count).collect() });
        }
        listing.outputs = expr.outputs.iter().map(|output| values[output.0]).collect();
        listing.allocate()
    }
}

impl Listing {
    pub fn allocate(self) -> Program {
        let Self { steps, values, outputs } = self;
        let mut last_use = vec![None; values.len()];
        for (index, step) in steps.iter().enumerate() {
            step.arguments.iter().for_each(|&argument| last_use[argument] = Some(index));
        }
        outputs.iter().for_each(|&output| last_use[output] = None);
        let copies_input = steps.iter().any(|step| step.action.loads() && outputs.contains(&step.results[0]));

        let mut files = [RegisterFile::default(), RegisterFile::default()];
        let mut registers = vec![0; values.len()];
        let mut setup = Vec::new();
        let mut body = Vec::new();
        for (index, Step { action, arguments, results }) in steps.into_iter().enumerate() {
            // The setup runs first, so its registers cannot be ones that an earlier instruction of the body uses.
            let is_uniform = values[results[0]].is_uniform;
            for &result in &results {
                registers[result] = files[usize::from(values[result].is_integer)].take(is_uniform);
            }
            let list = if is_uniform { &mut setup } else { &mut body };
            list.push(Instruction {
                action,
                arguments: arguments.iter().map(|&argument| registers[argument]).collect(),
                results: results.iter().map(|&result| registers[result]).collect(),
                outputs: results.iter().map(|result| outputs.iter().position(|output| output == result)).collect(),
            });
            for argument in arguments {
                if last_use[argument].take_if(|last| *last == index).is_some() && !values[argument].is_uniform {
                    files[usize::from(values[argument].is_integer)].free.push(registers[argument]);
                }
            }
        }
        let output = |&output: &usize| Output { register: registers[output], is_integer: values[output].is_integer };
        Program {
            is_one_step: body.iter().filter(|instruction| !instruction.action.loads()).count() == 1 && !copies_input,
            setup: setup.into(),
            body: body.into(),
            outputs: outputs.iter().map(output).collect(),
            floats: files[0].count,
            integers: files[1].count,
        }
    }
}
