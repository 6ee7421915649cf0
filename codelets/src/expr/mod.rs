//! Elementwise expressions, which can be fused, differentiated, and run by the strip interpreter.
//!
//! A value is an `f32` or an `i64`, whatever type it is stored in. A truth value is the float 0 or 1, and
//! an `f64` or a `u64` is the `i64` with its bits.

mod builder;
mod derivative;
mod operation;
pub(crate) mod ops;
mod saved;
mod typed;

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

pub use builder::Builder;
pub use derivative::{generated_gradient, gradient};
pub use operation::{BitOp, DoubleOp, IntegerOp, Op};
pub use ops::{Binary, Comparison, Unary};
pub use saved::LinkedElement;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tilewright_runtime::{Cpu, DType};

use crate::register::Registers;

/// The index of a node in its expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub usize);

/// A codelet's compiled code. It takes all registers, and the indices of its inputs and outputs among them.
pub type Native = fn(Cpu, &mut Registers<'_>, inputs: &[usize], outputs: &[usize]);

/// An element codelet.
#[derive(Debug)]
pub struct Function {
    /// The user's name for it.
    pub name: &'static str,
    /// What it computes.
    pub body: Expr,
    /// The body compiled to vector code. `None` if its crate was built without optimisation.
    pub native: Option<Native>,
    /// Makes the codelet that takes the inputs and the outputs' gradients, and gives the inputs' gradients.
    pub derivative: Option<fn() -> Function>,
    /// As `derivative`, where the user has named none and the macro has generated one.
    pub generated: Option<fn() -> Function>,
    /// Whether it is another's generated gradient.
    pub is_generated: bool,
}

/// A function that compares by identity.
#[derive(Clone, Debug)]
pub struct Callee(pub Arc<Function>);

impl PartialEq for Callee {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Callee {}

impl Hash for Callee {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// The nodes that an operation reads. Only a call can have more than three.
pub type Arguments = SmallVec<[Id; 3]>;

/// An operation with its arguments, which are earlier nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// The nodes that it reads.
    pub arguments: Arguments,
}

/// A function of scalars, in which every node leads to an output.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "saved::Unchecked")]
pub struct Expr {
    /// In order of evaluation.
    pub nodes: Vec<Node>,
    /// The results.
    pub outputs: Vec<Id>,
}

/// A closure that builds the outputs of an expression from its inputs.
pub type Body<'a> = Box<dyn FnOnce(&mut Builder, &[Id]) -> Vec<Id> + 'a>;

impl Expr {
    /// The expression that `body` builds from inputs of these types.
    pub fn new(inputs: &[DType], body: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>) -> Self {
        Self::of_body(inputs, Box::new(body))
    }

    /// The part of [`Self::new`] that is not generic, so that it is compiled once.
    pub fn of_body(inputs: &[DType], body: Body<'_>) -> Self {
        let mut builder = Builder::default();
        let inputs: Vec<Id> = inputs.iter().enumerate().map(|(index, &dtype)| builder.input(index, dtype)).collect();
        let outputs = body(&mut builder, &inputs);
        builder.finish(&outputs)
    }

    /// The expression whose one output is its one input.
    pub fn identity(dtype: DType) -> Self {
        Self::new(&[dtype], |_, inputs| inputs.to_vec())
    }

    /// The node that gives this output.
    pub fn output(&self, index: usize) -> &Node {
        &self.nodes[self.outputs[index].0]
    }

    /// Whether any output depends on this input.
    pub fn reads(&self, input: usize) -> bool {
        self.nodes.iter().any(|node| node.op.input() == Some(input))
    }

    /// Whether `accepts` takes one of its operations, or one of those of the codelets that it calls.
    pub fn has(&self, accepts: &dyn Fn(&Op) -> bool) -> bool {
        self.nodes
            .iter()
            .any(|Node { op, .. }| accepts(op) || matches!(op, Op::Call(callee) if callee.0.body.has(accepts)))
    }

    /// Whether it can fail at run time, as an integer division by zero does.
    pub fn is_fallible(&self) -> bool {
        use IntegerOp::{Index, Remainder, Scale};
        self.has(&|op| matches!(op, Op::Integer(IntegerOp::Binary(Binary::Div, _) | Scale | Remainder(_) | Index(_))))
    }

    /// For each node, whether a gradient can flow from it to the marked inputs.
    pub fn varying(&self, inputs: &[bool]) -> Vec<bool> {
        let mut varies = Vec::<bool>::new();
        for node in &self.nodes {
            let inherited = node.arguments.iter().any(|argument| varies[argument.0]);
            varies.push(match node.op {
                Op::Input(input) | Op::Integer(IntegerOp::Input(input)) => inputs[input],
                Op::Integer(IntegerOp::Double(DoubleOp::Compare(_))) => false,
                Op::Integer(IntegerOp::Double(DoubleOp::To(dtype))) => inherited && dtype.is_float(),
                Op::Integer(IntegerOp::Double(_) | IntegerOp::Select) => inherited,
                Op::Integer(_) | Op::Compare(_) | Op::Detach => false,
                _ => inherited,
            });
        }
        varies
    }

    /// Roughly the cycles that one vector takes.
    pub fn cost(&self) -> usize {
        let cost = |node: &Node| match &node.op {
            Op::Constant(_) | Op::Result(_) => 0,
            Op::Call(Callee(function)) => function.body.cost(),
            Op::Unary(op) => op.cost().cycles(),
            Op::Binary(Binary::Pow) => 40,
            Op::Binary(Binary::Div) | Op::Integer(_) => 10,
            _ => 1,
        };
        self.nodes.iter().map(cost).sum::<usize>() + self.outputs.len()
    }
}

/// Names the operations, in order.
impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |node: &Node| match &node.op {
            Op::Call(Callee(function)) => Some(function.name.to_string()),
            Op::Unary(op) | Op::Integer(IntegerOp::Double(DoubleOp::Unary(op))) => Some(format!("{op:?}")),
            Op::Integer(IntegerOp::Bits(op, _)) => Some(format!("{op:?}")),
            Op::Binary(op)
            | Op::Integer(IntegerOp::Double(DoubleOp::Binary(op)))
            | Op::Integer(IntegerOp::Binary(op, _)) => Some(format!("{op:?}")),
            Op::Compare(op) | Op::Integer(IntegerOp::Compare(op)) => Some(format!("{op:?}")),
            Op::MulAdd => Some("mul_add".into()),
            Op::Select | Op::Integer(IntegerOp::Select) => Some("select".into()),
            _ => None,
        };
        let names: Vec<String> = self.nodes.iter().filter_map(name).collect();
        match names.len() {
            0 => f.write_str("copy"),
            1..=4 => f.write_str(&names.join(", ").to_lowercase()),
            count => write!(f, "{} and {} more", names[..3].join(", ").to_lowercase(), count - 3),
        }
    }
}
