//! Prints an expression as a function.

use tilewright_codelets::expr::{DoubleOp, Expr, Id, IntegerOp, Node, Op};

use super::element_type;

pub fn name(index: usize) -> String {
    format!("codelet_{index}")
}

/// `body` has only operations on floats, or only those on integers.
pub fn function(index: usize, body: &Expr) -> String {
    let nodes = || (0..).map(Id).zip(&body.nodes);
    let inputs = Vec::from_iter(nodes().filter(|(_, node)| node.op.input().is_some()).map(|(id, _)| id));
    let is_of_integers = body.has(&|op| matches!(op, Op::Integer(_)));
    let head = if is_of_integers {
        let kinds = |ids: &[Id]| {
            list(ids, |id| if body.nodes[id.0].op.gives_integer() { "Kind::Integer" } else { "Kind::Float" }.into())
        };
        format!(
            "on_elements!(call, ([{}], [{}]), |[{}]|",
            kinds(&inputs),
            kinds(&body.outputs),
            list(&inputs, variable)
        )
    } else {
        format!("on_vectors!(call, |v, [{}]|", list(&inputs, variable))
    };
    let mut text = format!("/// {body}\nfn {}(call: &mut Call<'_, '_>) -> Result {{\n    {head} {{\n", name(index));
    for (id, node) in nodes().filter(|(_, node)| node.op.input().is_none()) {
        text += &format!(
            "        let {} = {};\n",
            variable(id),
            if is_of_integers { on_elements(node) } else { on_vectors(node) }
        );
    }
    text + &format!("        [{}]\n    }})\n}}\n", list(&body.outputs, variable))
}

fn variable(id: Id) -> String {
    format!("x{}", id.0)
}

fn list(ids: &[Id], text: impl Fn(Id) -> String) -> String {
    Vec::from_iter(ids.iter().copied().map(text)).join(", ")
}

fn on_vectors(Node { op, arguments }: &Node) -> String {
    let arguments = list(arguments, variable);
    let method = match *op {
        // The shortest decimal that Rust prints reads back as the same bits.
        Op::Constant(bits) if f32::from_bits(bits).is_finite() => {
            return format!("v.constant({:?})", f32::from_bits(bits));
        }
        Op::Constant(bits) => return format!("v.constant(f32::from_bits({bits:#x}))"),
        Op::Round(dtype) => return format!("v.round_to::<{}>({arguments})", element_type(dtype)),
        Op::RoundAtRandom(dtype) => return format!("v.round_at_random(DType::{dtype:?}, {arguments})"),
        Op::Unary(op) => op.method(),
        Op::Binary(op) => op.method(),
        Op::Compare(op) => op.method(),
        Op::MulAdd => "mul_add",
        Op::Select => "select",
        Op::Input(_) | Op::Detach | Op::Call(_) | Op::Result(_) | Op::Integer(_) => {
            unreachable!("{op:?} is in no printed body")
        }
    };
    format!("v.{method}({arguments})")
}

fn on_elements(Node { op, arguments }: &Node) -> String {
    let op = match *op {
        Op::Constant(bits) => return format!("{bits:#x}"),
        Op::Integer(op) => op,
        _ => unreachable!("{op:?} is in no body of integers"),
    };
    let variant = match op {
        IntegerOp::Constant(value) => return value.to_string(),
        IntegerOp::Binary(op, dtype) => format!("Binary(Binary::{op:?}, DType::{dtype:?})"),
        IntegerOp::Bits(op, dtype) => format!("Bits(BitOp::{op:?}, DType::{dtype:?})"),
        IntegerOp::Compare(op) => format!("Compare(Comparison::{op:?})"),
        IntegerOp::Wrap(dtype) => format!("Wrap(DType::{dtype:?})"),
        IntegerOp::FromFloat(dtype) => format!("FromFloat(DType::{dtype:?})"),
        IntegerOp::ToFloat(dtype) => format!("ToFloat(DType::{dtype:?})"),
        IntegerOp::Remainder(dtype) => format!("Remainder(DType::{dtype:?})"),
        IntegerOp::Input(_) | IntegerOp::Select | IntegerOp::Scale | IntegerOp::Index(_) => format!("{op:?}"),
        IntegerOp::Double(DoubleOp::Unary(op)) => format!("Double(DoubleOp::Unary(Unary::{op:?}))"),
        IntegerOp::Double(DoubleOp::Binary(op)) => format!("Double(DoubleOp::Binary(Binary::{op:?}))"),
        IntegerOp::Double(DoubleOp::Compare(op)) => format!("Double(DoubleOp::Compare(Comparison::{op:?}))"),
        IntegerOp::Double(DoubleOp::From(dtype)) => format!("Double(DoubleOp::From(DType::{dtype:?}))"),
        IntegerOp::Double(DoubleOp::To(dtype)) => format!("Double(DoubleOp::To(DType::{dtype:?}))"),
        IntegerOp::Double(DoubleOp::Remainder) => "Double(DoubleOp::Remainder)".into(),
    };
    format!("apply(IntegerOp::{variant}, &[{}])?", list(arguments, variable))
}
