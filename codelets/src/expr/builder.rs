//! Building expressions.

use std::{collections::HashMap, sync::Arc};

use tilewright_runtime::DType;

use super::{Arguments, Binary, Callee, Comparison, Expr, Function, Id, IntegerOp, Node, Op, Unary};

/// So many nodes are searched one by one, which is quicker than hashing. Few expressions have more.
const SEARCHED_NODES: usize = 24;

/// Builds an expression. Adding a node that exists already returns the existing one.
#[derive(Debug, Default)]
pub struct Builder {
    nodes: Vec<Node>,
    /// Those after the first [`SEARCHED_NODES`].
    known: HashMap<Node, Id>,
}

impl Builder {
    /// Adds a node that applies `op` to earlier nodes.
    pub fn push(&mut self, op: Op, arguments: &[Id]) -> Id {
        let mut searched = self.nodes.iter().take(SEARCHED_NODES);
        if let Some(index) = searched.position(|node| node.arguments[..] == *arguments && node.op == op) {
            return Id(index);
        }
        let node = Node { op, arguments: Arguments::from_slice(arguments) };
        let next = Id(self.nodes.len());
        let id = if next.0 < SEARCHED_NODES { next } else { *self.known.entry(node.clone()).or_insert(next) };
        if id == next {
            self.nodes.push(node);
        }
        id
    }

    /// An input that is stored as `dtype`.
    pub fn input(&mut self, index: usize, dtype: DType) -> Id {
        self.push(if dtype.is_wide() { Op::Integer(IntegerOp::Input(index)) } else { Op::Input(index) }, &[])
    }

    /// A constant float.
    pub fn constant(&mut self, value: f32) -> Id {
        self.push(Op::Constant(value.to_bits()), &[])
    }

    /// A function of one float.
    pub fn unary(&mut self, op: Unary, a: Id) -> Id {
        self.push(Op::Unary(op), &[a])
    }

    /// A function of two floats.
    pub fn binary(&mut self, op: Binary, a: Id, b: Id) -> Id {
        self.push(Op::Binary(op), &[a, b])
    }

    /// Compares two floats or two integers.
    pub fn compare(&mut self, op: Comparison, a: Id, b: Id) -> Id {
        self.push(if self.is_integer(a) { Op::Integer(IntegerOp::Compare(op)) } else { Op::Compare(op) }, &[a, b])
    }

    /// Picks one of two floats or two integers by a condition.
    pub fn select(&mut self, condition: Id, a: Id, b: Id) -> Id {
        self.push(if self.is_integer(a) { Op::Integer(IntegerOp::Select) } else { Op::Select }, &[condition, a, b])
    }

    /// Adds 1 to an `i64`.
    pub fn successor(&mut self, a: Id) -> Id {
        let one = self.push(Op::Integer(IntegerOp::Constant(1)), &[]);
        self.push(Op::Integer(IntegerOp::Binary(Binary::Add, DType::I64)), &[a, one])
    }

    /// Clamps a float between two bounds. NaN stays NaN.
    pub fn clamp(&mut self, a: Id, least: f32, most: f32) -> Id {
        let [least, most] = [least, most].map(|bound| self.constant(bound));
        let is_low = self.compare(Comparison::Less, a, least);
        let raised = self.select(is_low, least, a);
        let is_high = self.compare(Comparison::Less, most, raised);
        self.select(is_high, most, raised)
    }

    /// The logical and.
    pub fn both(&mut self, a: Id, b: Id) -> Id {
        self.binary(Binary::Min, a, b)
    }

    /// The logical or.
    pub fn either(&mut self, a: Id, b: Id) -> Id {
        self.binary(Binary::Max, a, b)
    }

    /// True where `a` is zero.
    pub fn not(&mut self, a: Id) -> Id {
        let zero =
            if self.is_integer(a) { self.push(Op::Integer(IntegerOp::Constant(0)), &[]) } else { self.constant(0.0) };
        self.compare(Comparison::Equal, a, zero)
    }

    /// Casts `a` to `dtype`. Use [`Self::convert`] if either type may be `f64` or `u64`.
    pub fn cast(&mut self, a: Id, dtype: DType) -> Id {
        match (self.is_integer(a), dtype) {
            (_, DType::Bool) => {
                let is_zero = self.not(a);
                self.not(is_zero)
            }
            (true, _) if dtype.is_integer() => self.push(Op::Integer(IntegerOp::Wrap(dtype)), &[a]),
            (false, _) if dtype.is_integer() => self.push(Op::Integer(IntegerOp::FromFloat(dtype)), &[a]),
            (true, _) => {
                let wide = self.push(Op::Integer(IntegerOp::ToFloat(dtype)), &[a]);
                self.cast(wide, dtype)
            }
            (false, DType::F32) => a,
            (false, _) => self.push(Op::Round(dtype), &[a]),
        }
    }

    /// Calls a codelet, and returns its outputs.
    pub fn call(&mut self, function: Function, arguments: &[Id]) -> Vec<Id> {
        // Integers are never compiled, and passes that guard their divisions must see them.
        if function.derivative.is_none() && function.body.nodes.iter().any(|node| matches!(node.op, Op::Integer(_))) {
            return self.inline(&function.body, arguments);
        }
        let outputs = function.body.outputs.len();
        let call = self.push(Op::Call(Callee(Arc::new(function))), arguments);
        (0..outputs).map(|output| self.push(Op::Result(output), &[call])).collect()
    }

    /// Copies `expr` in, with `inputs` in place of its own, and gives its outputs.
    pub fn inline(&mut self, expr: &Expr, inputs: &[Id]) -> Vec<Id> {
        self.inline_calls(expr, inputs, &|_| false)
    }

    /// As [`Self::inline`], also replacing the calls that `expands` picks by their bodies.
    pub fn inline_calls(&mut self, expr: &Expr, inputs: &[Id], expands: &dyn Fn(&Function) -> bool) -> Vec<Id> {
        let mut copies: Vec<Id> = Vec::with_capacity(expr.nodes.len());
        self.nodes.reserve(expr.nodes.len());
        let mut expanded: HashMap<usize, Vec<Id>> = HashMap::new();
        for (index, node) in expr.nodes.iter().enumerate() {
            let arguments: Arguments = node.arguments.iter().map(|argument| copies[argument.0]).collect();
            copies.push(match &node.op {
                Op::Input(input) | Op::Integer(IntegerOp::Input(input)) => inputs[*input],
                Op::Call(Callee(function)) if expands(function) => {
                    let results = self.inline_calls(&function.body, &arguments, expands);
                    expanded.entry(index).or_insert(results)[0]
                }
                Op::Result(output) if expanded.contains_key(&node.arguments[0].0) => {
                    expanded[&node.arguments[0].0][*output]
                }
                op => self.push(op.clone(), &arguments),
            });
        }
        expr.outputs.iter().map(|output| copies[output.0]).collect()
    }

    pub(super) fn is_integer(&self, id: Id) -> bool {
        self.nodes[id.0].op.gives_integer()
    }

    /// The expression with these outputs, without the nodes that they do not need.
    pub fn finish(&self, outputs: &[Id]) -> Expr {
        let mut needed = vec![false; self.nodes.len()];
        outputs.iter().for_each(|output| needed[output.0] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if needed[index] {
                node.arguments.iter().for_each(|argument| needed[argument.0] = true);
            }
        }
        let count = needed.iter().filter(|needed| **needed).count();
        if count == self.nodes.len() {
            return Expr { nodes: self.nodes.clone(), outputs: outputs.to_vec() };
        }
        let mut nodes = Vec::with_capacity(count);
        let mut renamed = Vec::with_capacity(self.nodes.len());
        for (node, needed) in self.nodes.iter().zip(needed) {
            renamed.push(Id(nodes.len()));
            if needed {
                let arguments = node.arguments.iter().map(|argument| renamed[argument.0]).collect();
                nodes.push(Node { op: node.op.clone(), arguments });
            }
        }
        Expr { nodes, outputs: outputs.iter().map(|output| renamed[output.0]).collect() }
    }
}
