//! What an expression gives where some of its inputs are zero.

use tilewright_codelets::expr::{Binary, Builder, Comparison, Expr, IntegerOp, Op, Unary};
use tilewright_runtime::DType;

/// What is known of a number in the rows that are not listed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Known {
    /// This constant.
    Number(f32),
    /// The same in every element.
    Scalar,
    /// The element of the input at this position.
    Input(usize),
    Nothing,
}

pub(super) const ZERO: Known = Known::Number(0.0);

/// What is known of each output of `expr`, given each input's type and what is known of it.
///
/// Zero times a scalar counts as zero, as in any sparse library. So a rate that is NaN spoils only the listed rows.
pub(super) fn evaluate(expr: &Expr, inputs: &[(DType, Known)]) -> Vec<Known> {
    let dtypes = Vec::from_iter(inputs.iter().map(|(dtype, _)| *dtype));
    let flat = Expr::new(&dtypes, |builder: &mut Builder, ids| builder.inline_calls(expr, ids, &|_| true));
    let mut known: Vec<Known> = Vec::with_capacity(flat.nodes.len());
    for node in &flat.nodes {
        let arguments = Vec::from_iter(node.arguments.iter().map(|argument| known[argument.0]));
        known.push(match (&node.op, &arguments[..]) {
            (Op::Input(input) | Op::Integer(IntegerOp::Input(input)), _) => inputs[*input].1,
            // An input already has the precision of its own type.
            (Op::Round(dtype) | Op::Integer(IntegerOp::Wrap(dtype)), &[Known::Input(input)])
                if dtypes[input] == *dtype =>
            {
                Known::Input(input)
            }
            (op, arguments) => apply(op, arguments),
        });
    }
    flat.outputs.iter().map(|output| known[output.0]).collect()
}

fn apply(op: &Op, arguments: &[Known]) -> Known {
    use Known::{Nothing, Number, Scalar};
    let is_scalar = |known: Known| matches!(known, Number(_) | Scalar);
    let product = |a: Known, b: Known| match (is_scalar(a) && is_scalar(b), a == ZERO || b == ZERO) {
        (true, true) => ZERO,
        (true, false) => Scalar,
        (false, _) => Nothing,
    };
    match (op, arguments) {
        (Op::Constant(bits), _) => Number(f32::from_bits(*bits)),
        (Op::Detach, &[a]) => a,
        (Op::Round(_) | Op::Integer(IntegerOp::Wrap(_)), &[a]) if a == ZERO => ZERO,
        (Op::Unary(Unary::Neg | Unary::Abs | Unary::Sqrt | Unary::Relu | Unary::Tanh), &[a]) if a == ZERO => ZERO,
        (Op::Binary(op) | Op::Integer(IntegerOp::Binary(op, _)), &[a, b]) => match (op, a, b) {
            (Binary::Add | Binary::Sub, a, b) if b == ZERO => a,
            (Binary::Add, a, b) if a == ZERO => b,
            (Binary::Mul, a, b) => product(a, b),
            (Binary::Div, a, b) if a == ZERO && b != ZERO => product(a, b),
            (Binary::Max | Binary::Maximum, Number(a), Number(b)) if !(a + b).is_nan() => Number(a.max(b)),
            (Binary::Min | Binary::Minimum, Number(a), Number(b)) if !(a + b).is_nan() => Number(a.min(b)),
            (_, a, b) if is_scalar(a) && is_scalar(b) => Scalar,
            _ => Nothing,
        },
        (Op::MulAdd, &[a, b, c]) => apply(&Op::Binary(Binary::Add), &[product(a, b), c]),
        (Op::Compare(comparison), &[Number(a), Number(b)]) => Number(f32::from(match comparison {
            Comparison::Less => a < b,
            Comparison::LessEqual => a <= b,
            Comparison::Equal => a == b,
        })),
        (Op::Select | Op::Integer(IntegerOp::Select), &[Number(test), a, b]) => {
            if test == 0.0 {
                b
            } else {
                a
            }
        }
        (Op::Select | Op::Integer(IntegerOp::Select), &[_, a, b]) if a == b && a != Scalar => a,
        _ if arguments.iter().copied().all(is_scalar) => Scalar,
        _ => Nothing,
    }
}
