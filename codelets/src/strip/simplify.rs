//! Prepares an expression for strips.

use tilewright_runtime::DType;

use crate::expr::{Arguments, Builder, Expr, Function, Id, IntegerOp, Node, Op, ops::Cost};

/// Whether a codelet has no compiled code, or is faster one operation at a time.
pub(super) fn is_better_interpreted(function: &Function) -> bool {
    // A gradient has so many short operations between the long ones that strips would cost more than they gain.
    function.native.is_none() || !function.is_generated && has_long_chain(&function.body)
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

/// Expands the codelets that `expands` picks, and drops what loading and storing do anyway.
pub(super) fn simplified(
    expr: &Expr,
    inputs: &[(DType, bool)],
    outputs: &[DType],
    expands: fn(&Function) -> bool,
) -> Expr {
    let dtypes: Vec<DType> = inputs.iter().map(|(dtype, _)| *dtype).collect();
    let flat = Expr::new(&dtypes, |builder, inputs| builder.inline_calls(expr, inputs, &expands));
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
