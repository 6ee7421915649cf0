//! Operators on each element.

use std::f64::consts::LN_2;

use tilewright_codelets::expr::{Binary, BitOp};

use super::prelude::*;

table! {
    n;
    "Abs" => number(n)?.map(|x| x.abs()),
    "Neg" => number(n)?.map(|x| -x),
    "Sign" => number(n)?.map(sign),
    "Erf" => number(n)?.map(|x| x.erf()),
    "Floor" => float(n)?.map(|x| x.floor()),
    "Ceil" => float(n)?.map(|x| -(-x).floor()),
    "Round" => float(n)?.map(|x| x.round()),
    "Sqrt" => float(n)?.map(|x| x.sqrt()),
    "Reciprocal" => float(n)?.map(|x| 1.0 / x),
    "Exp" => float(n)?.map(|x| x.exp()),
    "Expm1" => float(n)?.map(|x| x.exp_m1()),
    "Log" => float(n)?.map(|x| x.ln()),
    "Log1p" => float(n)?.map(|x| x.ln_1p()),
    "Sin" => float(n)?.map(|x| x.sin()),
    "Cos" => float(n)?.map(|x| x.cos()),
    "Tan" => float(n)?.map(|x| x.sin() / x.cos()),
    "Atan" => float(n)?.map(|x| x.atan()),
    "Asin" => float(n)?.map(|x| (x / (((1.0 - x) * (1.0 + x)).sqrt() + 1.0)).atan() * 2.0),
    "Acos" => float(n)?.map(|x| ((1.0 - x) / (1.0 + x)).sqrt().atan() * 2.0),
    "Sinh" => float(n)?.map(sinh),
    "Cosh" => float(n)?.map(|x| (x - LN_2).exp() + (-x - LN_2).exp()),
    "Asinh" => float(n)?.map(|x| x.lt(0.0).select(-asinh(-x), asinh(x))),
    "Acosh" => float(n)?.map(acosh),
    "Atanh" => float(n)?.map(|x| (x.ln_1p() - (-x).ln_1p()) * 0.5),
    "Relu" | "Tanh" | "Sigmoid" | "Softplus" | "Softsign" => activation(n),
    "LeakyRelu" | "ThresholdedRelu" | "Elu" | "HardSigmoid" => activation(n),
    "Selu" | "Celu" | "HardSwish" => activation(n),
    "Mish" => float(n)?.map(|x| x * x.softplus().tanh()),
    "Swish" => n.float("alpha", 1.0).and_then(|alpha| float(n)?.map(|x| x.swish(alpha))),
    "Gelu" => by_tanh(n).and_then(|by_tanh| float(n)?.map(|x| x.gelu(by_tanh))),
    "SwiGLU" => n.float("alpha", 1.0).and_then(|alpha| gated(n, |gate| gate.swish(alpha))),
    "GeGLU" => by_tanh(n).and_then(|by_tanh| gated(n, |gate| gate.gelu(by_tanh))),
    "PRelu" => pair(n, |x, slope| x.gt(0.0).select(x, x * slope)),
    "Shrink" => shrink(n),
    "Clip" => clip(n),
    "Add" => pair(n, |a, b| a + b),
    "Sub" => pair(n, |a, b| a - b),
    "Mul" => pair(n, |a, b| a * b),
    "Div" => pair(n, |a, b| a / b),
    "Mod" => modulo(n),
    "Pow" => power(n),
    "Sum" => fold(n, Binary::Add)?.cast(n.input(0)?.dtype()),
    "Mean" => map([fold(n, Binary::Add)?], n.input(0)?.dtype(), |[sum]| sum / n.inputs.len() as f64),
    "Max" => fold(n, Binary::Maximum)?.cast(n.input(0)?.dtype()),
    "Min" => fold(n, Binary::Minimum)?.cast(n.input(0)?.dtype()),
    "Equal" => map(n.alike()?, DType::Bool, |[a, b]| a.eq(b)),
    "Less" => map(n.alike()?, DType::Bool, |[a, b]| a.lt(b)),
    "LessOrEqual" => map(n.alike()?, DType::Bool, |[a, b]| a.le(b)),
    "Greater" => map(n.alike()?, DType::Bool, |[a, b]| a.gt(b)),
    "GreaterOrEqual" => map(n.alike()?, DType::Bool, |[a, b]| a.ge(b)),
    "IsNaN" => map([float(n)?], DType::Bool, |[x]| x.is_nan()),
    "IsInf" => is_infinite(n),
    "Not" => n.input(0)?.boolean()?.map(|x| !x),
    "And" => n.input(0)?.boolean()?.zip(n.input(1)?.boolean()?, |a, b| a & b),
    "Or" => n.input(0)?.boolean()?.zip(n.input(1)?.boolean()?, |a, b| a | b),
    "Xor" => n.input(0)?.boolean()?.zip(n.input(1)?.boolean()?, |a, b| !a.eq(b)),
    "Where" => n.input(0)?.select(n.input(1)?, n.input(2)?),
    "BitwiseNot" => n.input(0)?.integer()?.map(|x| -x - 1.0),
    "BitwiseAnd" => bits(n, BitOp::And),
    "BitwiseOr" => bits(n, BitOp::Or),
    "BitwiseXor" => bits(n, BitOp::Xor),
    "BitShift" => bit_shift(n),
    "Cast" => cast_to_attribute(n),
    "CastLike" => n.input(1).and_then(|like| cast(n, like.dtype(), like.bits())),
    "BitCast" => bit_cast(n),
}

/// Beyond this, adding 1 to a square changes nothing.
const HUGE: f64 = 1e9;

/// `floor` keeps a zero or a NaN as it is, and has no gradient.
fn sign(x: Term<'_>) -> Term<'_> {
    x.gt(0.0).select(x.number(1.0), x.lt(0.0).select(x.number(-1.0), x.floor()))
}

/// Near zero, `exp_m1` avoids cancellation. Elsewhere the halving is in the exponent, so nothing overflows early.
fn sinh(x: Term<'_>) -> Term<'_> {
    let near_zero = (x.exp_m1() - (-x).exp_m1()) * 0.5;
    x.abs().lt(1.0).select(near_zero, (x - LN_2).exp() - (-x - LN_2).exp())
}

/// `ln(x + sqrt(x² - 1))`, in a form that is precise near 1 and does not overflow.
fn acosh(x: Term<'_>) -> Term<'_> {
    x.gt(HUGE).select(x.ln() + LN_2, (x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()).ln_1p())
}

fn activation<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let second = n.maybe_float(if n.proto.op == "Selu" { "gamma" } else { "beta" })?;
    let activation = Activation::fused(&n.proto.op, n.maybe_float("alpha")?, second)?;
    let x = if n.proto.op == "Relu" { number(n)? } else { float(n)? };
    x.map(|x| activation.apply(x))
}

fn shrink<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = number(n)?;
    let bias = n.float("bias", 0.0)?;
    let bound = n.float("lambd", 0.5)?;
    let floats = if x.dtype().is_float() { x } else { x.cast(DType::F64)? };
    map([floats], x.dtype(), |[x]| x.lt(-bound).select(x + bias, x.gt(bound).select(x - bias, 0.0)))
}

fn modulo<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let truncates = n.flag("fmod", false)?;
    pair(n, |a, b| if truncates { a.remainder(b) } else { a.modulo(b) })
}

/// An infinity that is not sought is replaced by NaN, which equals nothing.
fn is_infinite<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sought =
        |name: &str, infinity: f64| n.flag(name, true).map(|detects| if detects { infinity } else { f64::NAN });
    let low = sought("detect_negative", f64::NEG_INFINITY)?;
    let high = sought("detect_positive", f64::INFINITY)?;
    map([float(n)?], DType::Bool, |[x]| x.eq(low) | x.eq(high))
}

fn bit_shift<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let is_left = n.choice("direction", &["LEFT", "RIGHT"])? == "LEFT";
    bits(n, if is_left { BitOp::ShiftLeft } else { BitOp::ShiftRight })
}

fn cast_to_attribute<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    match n.maybe_int("to")?.and_then(crate::tensor::packed) {
        Some((bits, dtype)) => cast(n, dtype, Some(bits)),
        None => cast(n, n.dtype("to")?.ok_or_else(|| missing("to"))?, None),
    }
}

fn bit_cast<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let dtype = n.dtype("to")?.ok_or_else(|| missing("to"))?;
    if x.bits().is_some() {
        fail!(Graph, "the bits of integers of less than a byte cannot be reinterpreted");
    }
    match dtype {
        DType::Bool => x.then(|graph, x| graph.reinterpret(x, DType::U8))?.cast(DType::Bool),
        _ => x.then(|graph, x| graph.reinterpret(x, dtype)),
    }
}

fn float<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    n.input(0)?.float()
}

fn number<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    n.input(0)?.numeric()
}

fn pair<'a>(n: &Node<'a>, formula: impl for<'b> FnOnce(Term<'b>, Term<'b>) -> Term<'b>) -> Result<Tensor<'a>> {
    let [a, b] = n.alike()?;
    a.numeric()?.zip(b, formula)
}

fn bits<'a>(n: &Node<'a>, op: BitOp) -> Result<Tensor<'a>> {
    n.input(0)?.integer().and_then(|_| pair(n, |a, b| a.bits(op, b)))
}

fn fold<'a>(n: &Node<'a>, op: Binary) -> Result<Tensor<'a>> {
    let first = number(n)?;
    n.inputs_from(0)?[1..]
        .iter()
        .try_fold(first.widened()?, |total, next| total.zip(next.like(first)?, |a, b| a.binary(op, b)))
}

fn by_tanh(n: &Node<'_>) -> Result<bool> {
    Ok(n.choice("approximate", &["none", "tanh"])? == "tanh")
}

fn gated<'a>(n: &Node<'a>, activation: impl for<'b> FnOnce(Term<'b>) -> Term<'b>) -> Result<Tensor<'a>> {
    n.input(1)?.shaped(&float(n)?.shape()).and_then(|_| pair(n, |gate, value| activation(gate) * value))
}

/// The inverse hyperbolic sine, for `x` of at least zero.
fn asinh(x: Term<'_>) -> Term<'_> {
    x.gt(HUGE).select(x.ln() + LN_2, (x + x * x / ((x * x + 1.0).sqrt() + 1.0)).ln_1p())
}

fn clip<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mut x = number(n)?;
    for (index, name, op) in [(1, "min", Binary::Maximum), (2, "max", Binary::Minimum)] {
        x = match (n.optional(index)?, n.maybe_float(name)?) {
            (Some(bound), _) if index == 1 && bound.literal() == Some(0.0) => x.map(|x| x.relu())?,
            (Some(bound), _) => match bound.literal() {
                Some(bound) => x.map(|x| x.binary(op, bound))?,
                None => x.zip(bound.like(x)?.scalar()?, |x, bound| x.binary(op, bound))?,
            },
            (_, Some(bound)) => x.map(|x| x.binary(op, bound))?,
            _ => x,
        };
    }
    Ok(x)
}

fn power<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let base = number(n)?;
    let exponent = n.input(1)?.numeric()?;
    let known = exponent.known();
    base.zip(exponent, |x, y| match known {
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        _ if x.dtype.is_integer() && !y.dtype.is_integer() => x.to(DType::F64).pow(y),
        _ => x.pow(y),
    })
}

/// Casts the input to `dtype`. With `bits`, it casts to integers of that width, which are held in `dtype`.
fn cast<'a>(n: &Node<'a>, dtype: DType, bits: Option<usize>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    if let Some(bits) = bits {
        return x.narrowed(bits, dtype);
    }
    if x.bits().is_some() && x.dtype() == dtype {
        // The same bytes, as a tensor that is not narrow.
        return x.map(|x| x);
    }
    if !dtype.is_fp8() || !n.flag("saturate", true)? {
        return x.cast(dtype);
    }
    // Before opset 24, an infinity became NaN in the formats that have one code for both.
    let keeps_infinity = n.opset < 24 && matches!(dtype, DType::F143 | DType::F152);
    let floats = if x.dtype().is_float() { x } else { x.cast(DType::F32)? };
    map([floats], dtype, |[x]| {
        if keeps_infinity { x.is_finite().select(saturated(x, dtype), x) } else { saturated(x, dtype) }
    })
}

/// Clamps `x` to the finite range of an 8-bit float type.
pub(super) fn saturated(x: Term<'_>, dtype: DType) -> Term<'_> {
    let most = f64::from(dtype.fp8_format().expect("only 8-bit floats saturate").max);
    x.max(-most).min(most)
}

/// A function that is an operator, and that a recurrent layer can name too.
#[derive(Clone, Copy)]
pub(super) struct Activation {
    formula: Formula,
    alpha: f64,
    beta: f64,
    /// How many of `alpha` and `beta` the formula uses.
    pub parameter_count: usize,
}

type Formula = for<'b> fn(Term<'b>, f64, f64) -> Term<'b>;

impl Activation {
    fn with_defaults(formula: Formula, defaults: &[f64], alpha: Option<f64>, beta: Option<f64>) -> Self {
        let alpha = alpha.or(defaults.first().copied()).unwrap_or(0.0);
        let beta = beta.or(defaults.get(1).copied()).unwrap_or(0.0);
        Self { formula, alpha, beta, parameter_count: defaults.len() }
    }

    /// As [`Self::new`], with those too that a fused product can name and a recurrent layer cannot.
    pub fn fused(name: &str, alpha: Option<f64>, beta: Option<f64>) -> Result<Self> {
        let new = |defaults: &[f64], formula: Formula| Ok(Self::with_defaults(formula, defaults, alpha, beta));
        match name {
            "Selu" => new(&[1.673_263_2f32.into(), 1.050_701f32.into()], |x, alpha, gamma| {
                x.gt(0.0).select(x, x.exp_m1() * alpha) * gamma
            }),
            "Celu" => new(&[1.0], |x, alpha, _| x.gt(0.0).select(x, (x / alpha).exp_m1() * alpha)),
            "HardSwish" => new(&[], |x, _, _| x * (x * (1.0 / 6.0) + 0.5).relu().min(1.0)),
            "ParametricSoftplus" => new(&[1.0, 1.0], |x, alpha, beta| (x * beta).softplus() * alpha),
            "Clip" => new(&[f64::NEG_INFINITY, f64::INFINITY], |x, least, most| {
                if least == 0.0 { x.relu() } else { x.max(least) }.min(most)
            }),
            _ => Self::new(name, alpha, beta),
        }
    }

    pub fn new(name: &str, alpha: Option<f64>, beta: Option<f64>) -> Result<Self> {
        let new = |defaults: &[f64], formula: Formula| Ok(Self::with_defaults(formula, defaults, alpha, beta));
        match &*name.to_ascii_lowercase() {
            "relu" => new(&[], |x, _, _| x.relu()),
            "tanh" => new(&[], |x, _, _| x.tanh()),
            "sigmoid" => new(&[], |x, _, _| x.sigmoid()),
            "softplus" => new(&[], |x, _, _| x.softplus()),
            "softsign" => new(&[], |x, _, _| x / (x.abs() + 1.0)),
            "leakyrelu" => new(&[0.01], |x, alpha, _| x.gt(0.0).select(x, x * alpha)),
            "thresholdedrelu" => new(&[1.0], |x, alpha, _| x.gt(alpha).select(x, 0.0)),
            "elu" => new(&[1.0], |x, alpha, _| x.gt(0.0).select(x, x.exp_m1() * alpha)),
            "hardsigmoid" => new(&[0.2, 0.5], |x, alpha, beta| (x * alpha + beta).relu().min(1.0)),
            "affine" => new(&[1.0, 0.0], |x, alpha, beta| x * alpha + beta),
            "scaledtanh" => new(&[1.0, 1.0], |x, alpha, beta| (x * beta).tanh() * alpha),
            _ => fail!(Graph, "there is no activation {name:?}"),
        }
    }

    pub fn apply(self, x: Term<'_>) -> Term<'_> {
        (self.formula)(x, self.alpha, self.beta)
    }
}
