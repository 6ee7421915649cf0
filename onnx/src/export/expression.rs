//! Element codelets and other expressions, as ONNX's operators.

use std::f32::consts::LOG2_E;

use tilewright_codelets::expr::{Binary, BitOp, Comparison, Expr, IntegerOp, Op, Unary};
use tilewright_runtime::{DType, Result, fail};

use super::writer::{Wire, Writer, carrier, int};

/// A tensor in the exported graph, with what an expression needs to know about it.
#[derive(Clone, Copy)]
pub struct TypedWire {
    pub wire: Wire,
    /// `f32`, `i64` or `bool`.
    pub carrier: DType,
    /// Whether it has the result's shape, and not just one that broadcasts to that.
    pub is_whole: bool,
}

/// Writes the nodes of `expr`, and returns its outputs, rounded to `dtypes`.
pub fn write_expression(
    writer: &Writer,
    expr: &Expr,
    inputs: &[TypedWire],
    dtypes: &[DType],
) -> Result<Vec<TypedWire>> {
    let carriers: Vec<DType> = inputs.iter().map(|input| input.carrier).collect();
    let flat = Expr::new(&carriers, |builder, inputs| builder.inline_calls(expr, inputs, &|_| true));
    let mut operands: Vec<TypedWire> = Vec::new();
    for node in &flat.nodes {
        let arguments: Vec<TypedWire> = node.arguments.iter().map(|argument| operands[argument.0]).collect();
        operands.push(match node.op.input() {
            Some(input) => inputs[input],
            None => {
                let (wire, carrier) = operation(writer, &node.op, &arguments)?;
                TypedWire { wire, carrier, is_whole: arguments.iter().any(|argument| argument.is_whole) }
            }
        });
    }
    let stored = |(index, &dtype): (usize, &DType)| {
        let own = operands[flat.outputs[index].0];
        let carrier = carrier(dtype)?;
        let wire = writer.cast(own.wire, own.carrier, carrier);
        Ok(TypedWire { wire: if dtype.is_float() { writer.round(wire, carrier, dtype) } else { wire }, carrier, ..own })
    };
    dtypes.iter().enumerate().map(stored).collect()
}

fn operation(w: &Writer, op: &Op, arguments: &[TypedWire]) -> Result<(Wire, DType)> {
    use DType::{Bool, F32, I64};
    let argument = |index: usize, dtype: DType| w.cast(arguments[index].wire, arguments[index].carrier, dtype);
    let pair = |dtype: DType| [argument(0, dtype), argument(1, dtype)];
    let are_truths = arguments.iter().all(|argument| argument.carrier == Bool);
    Ok(match *op {
        Op::Constant(bits) => (w.scalar(f32::from_bits(bits)), F32),
        Op::Unary(op) => (unary(w, op, argument(0, F32)), F32),
        Op::Binary(op @ (Binary::Min | Binary::Max)) if are_truths => {
            (w.op(if op == Binary::Min { "And" } else { "Or" }, &pair(Bool)), Bool)
        }
        Op::Binary(op @ (Binary::Min | Binary::Max)) => {
            let [a, b] = pair(F32);
            let keeps_first = w.op(if op == Binary::Min { "Less" } else { "Greater" }, &[a, b]);
            (w.op("Where", &[w.op("Or", &[keeps_first, w.op("IsNaN", &[b])]), a, b]), F32)
        }
        Op::Binary(op) => (w.op(binary(op), &pair(F32)), F32),
        Op::Compare(op) => (w.op(comparison(op), &pair(F32)), Bool),
        Op::MulAdd => (w.op("Add", &[w.op("Mul", &pair(F32)), argument(2, F32)]), F32),
        Op::Select => (w.op("Where", &[argument(0, Bool), argument(1, F32), argument(2, F32)]), F32),
        Op::Round(dtype) => (w.round(argument(0, F32), F32, dtype), F32),
        Op::Detach => (arguments[0].wire, arguments[0].carrier),
        Op::Integer(IntegerOp::Constant(number)) => (w.scalar(number), I64),
        Op::Integer(IntegerOp::Binary(op, dtype)) => (w.round(w.op(binary(op), &pair(I64)), I64, dtype), I64),
        Op::Integer(IntegerOp::Remainder(_)) => {
            (w.op("Sub", &[argument(0, I64), w.op("Mul", &[w.op("Div", &pair(I64)), argument(1, I64)])]), I64)
        }
        Op::Integer(IntegerOp::Bits(op @ (BitOp::And | BitOp::Or | BitOp::Xor), _)) => {
            (w.op(&format!("Bitwise{op:?}"), &pair(I64)), I64)
        }
        Op::Integer(IntegerOp::Compare(op)) => (w.op(comparison(op), &pair(I64)), Bool),
        Op::Integer(IntegerOp::Select) => {
            (w.op("Where", &[argument(0, Bool), argument(1, I64), argument(2, I64)]), I64)
        }
        Op::Integer(IntegerOp::Wrap(dtype)) => (w.round(argument(0, I64), I64, dtype), I64),
        Op::Integer(IntegerOp::Index(size)) => {
            (w.op_with("Mod", &[argument(0, I64), w.scalar(size as i64)], [int("fmod", 0)]), I64)
        }
        Op::Integer(IntegerOp::FromFloat(_)) if are_truths => (argument(0, I64), I64),
        Op::Integer(IntegerOp::FromFloat(dtype)) => (saturating_cast(w, argument(0, F32), dtype), I64),
        Op::Integer(IntegerOp::ToFloat(_)) => (argument(0, F32), F32),
        Op::Integer(IntegerOp::Scale) => (w.op("Pow", &[w.scalar(2f32), argument(0, F32)]), F32),
        _ => fail!(Graph, "shifts, random rounding and arithmetic in f64 cannot be exported"),
    })
}

/// ONNX leaves open what becomes of NaN and of a float that is out of range.
fn saturating_cast(w: &Writer, x: Wire, dtype: DType) -> Wire {
    let [least, most] = dtype.bounds().map(|bound| bound as i64);
    let beyond = (dtype.bounds()[1] + 1) as f32;
    let raised = w.op("Max", &[w.op("Where", &[w.op("IsNaN", &[x]), w.scalar(0f32), x]), w.scalar(least as f32)]);
    w.op(
        "Where",
        &[w.op("GreaterOrEqual", &[x, w.scalar(beyond)]), w.scalar(most), w.cast(raised, DType::F32, DType::I64)],
    )
}

fn unary(w: &Writer, op: Unary, x: Wire) -> Wire {
    match op {
        Unary::RoundEven => w.op("Round", &[x]),
        Unary::Ln => w.op("Log", &[x]),
        Unary::Log2 => w.op("Mul", &[w.op("Log", &[x]), w.scalar(LOG2_E)]),
        // Near zero, adding 1 would lose the digits, and two terms of the series have them all.
        Unary::Ln1p => {
            let series = w.op("Sub", &[x, w.op("Mul", &[w.op("Mul", &[x, x]), w.scalar(0.5f32)])]);
            let is_small = w.op("Less", &[w.op("Abs", &[x]), w.scalar(4e-3f32)]);
            w.op("Where", &[is_small, series, w.op("Log", &[w.op("Add", &[x, w.scalar(1f32)])])])
        }
        Unary::Neg
        | Unary::Abs
        | Unary::Sqrt
        | Unary::Floor
        | Unary::Exp
        | Unary::Tanh
        | Unary::Sigmoid
        | Unary::Erf
        | Unary::Sin
        | Unary::Cos
        | Unary::Relu
        | Unary::Atan => w.op(&format!("{op:?}"), &[x]),
    }
}

fn binary(op: Binary) -> &'static str {
    match op {
        Binary::Add => "Add",
        Binary::Sub => "Sub",
        Binary::Mul => "Mul",
        Binary::Div => "Div",
        Binary::Pow => "Pow",
        Binary::Maximum | Binary::Max => "Max",
        Binary::Minimum | Binary::Min => "Min",
    }
}

fn comparison(op: Comparison) -> &'static str {
    match op {
        Comparison::Less => "Less",
        Comparison::LessEqual => "LessOrEqual",
        Comparison::Equal => "Equal",
    }
}
