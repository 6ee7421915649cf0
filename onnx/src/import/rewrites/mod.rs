//! Finds the norms, activations and attention that exporters have taken apart, since fusion cannot recover them.
//!
//! A match replaces only the last node's result. The pieces stay, and are pruned unless something else reads them.
//! A rewrite keeps the value and the gradient up to rounding, also for NaN, infinities and wholly masked rows.

mod attention;

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use half::{bf16, f16};
use tilewright_runtime::{DType, Result};

use self::attention::{attention, safe_softmax};
use super::ops::fused_norm;
use super::tensor::values;
use super::{Item, Node, Tensor};
use crate::tensor::is_common_float;

const NOTED: [&str; 14] = [
    "Add",
    "Div",
    "Erf",
    "IsNaN",
    "MatMul",
    "Mul",
    "Pow",
    "Reciprocal",
    "ReduceMean",
    "Sigmoid",
    "Softmax",
    "Sqrt",
    "Sub",
    "Where",
];

pub(super) fn improve(node: &Node<'_>, results: &mut [Item]) -> Result {
    let (Some(&op), [Item::Tensor(value)]) = (NOTED.iter().find(|op| **op == node.proto.op), results) else {
        return Ok(());
    };
    let result = node.tensor(*value);
    let inputs = Vec::from_iter((0..node.inputs.len()).map_while(|index| node.input(index).ok()));
    let is_along_last_axis =
        || Result::<_>::Ok(result.axis(node.int("axis", if node.opset < 13 { 1 } else { -1 })?)? + 1 == result.rank());
    if inputs.contains(&result) || op == "Softmax" && !is_along_last_axis()? {
        return Ok(());
    }
    let note = |value| node.made.borrow_mut().insert(value, (op, values(&inputs)));
    note(*value);
    if !is_common_float(result.dtype()) || result.elements() == 0 {
        return Ok(());
    }
    // This decides what the pieces mean, and so is not switched off with the rewrites.
    if node.settings.has_gradients
        && let Some(safe) = safe_softmax(result)
    {
        *value = safe?.value;
        note(*value);
        return Ok(());
    }
    let found = match op {
        _ if !node.settings.rewrites => None,
        "Mul" => gelu(result).or_else(|| silu(result)).or_else(|| rms_norm(result)),
        "Add" => layer_norm(result),
        "MatMul" => attention(result),
        _ => None,
    };
    // What a fused operator refuses, such as a negative epsilon, stays in pieces.
    if let Some(better) = found.and_then(Result::ok).filter(|better| better.ty() == result.ty()) {
        *value = better.value;
    }
    Ok(())
}

impl<'a> Tensor<'a> {
    /// The first inputs of the node that it comes from, if that has this operator.
    fn from<const N: usize>(self, op: &str) -> Option<[Self; N]> {
        let made = self.importer.made.borrow();
        let (_, inputs) = made.get(&self.value).filter(|(own, _)| *own == op)?;
        Some(inputs.first_chunk()?.map(|value| self.importer.tensor(value)))
    }

    /// What `find` makes of the two sides of a sum or a product, in either order.
    fn either<R>(self, op: &str, find: impl Fn(Self, Self) -> Option<R>) -> Option<R> {
        let [a, b] = self.from(op)?;
        find(a, b).or_else(|| find(b, a))
    }

    /// Whether it is the constant `number`, rounded to its type.
    fn is(self, number: f64) -> bool {
        let rounded = match self.dtype() {
            DType::F16 => f16::from_f64(number).to_f64(),
            DType::Bf16 => bf16::from_f64(number).to_f64(),
            _ => number,
        };
        // Exporters may have computed it in `f32`, or printed it with seven digits.
        self.known().is_some_and(|known| (known - rounded).abs() <= rounded.abs() * 4e-7)
    }

    /// What it is a constant multiple of, and that factor.
    fn unscaled(self) -> (Self, f64) {
        let quotient = || self.from("Div").and_then(|[x, divisor]| Some((x, 1.0 / divisor.known()?)));
        let found = self.either("Mul", |x, factor| Some((x, factor.known()?))).or_else(quotient);
        found.filter(|(x, _)| x.shape() == self.shape()).unwrap_or((self, 1.0))
    }

    /// What it is the mean of along the last axis.
    fn averaged(self) -> Option<Self> {
        let [x] = self.from("ReduceMean")?;
        (self.shape() == [x.shape().split_last()?.1, &[1]].concat()).then_some(x)
    }

    /// `x` and epsilon, if it is `x / sqrt(mean(x²) + epsilon)`.
    fn normalised(self) -> Option<(Self, f64)> {
        let root_of = |inverse: Self| {
            inverse
                .from("Reciprocal")
                .map(|[root]| root)
                .or_else(|| inverse.from("Div").filter(|[one, _]| one.is(1.0)).map(|[_, root]| root))
        };
        let [x, root] = self.from("Div").or_else(|| self.either("Mul", |x, inverse| Some([x, root_of(inverse)?])))?;
        let (squares, epsilon) =
            root.from::<1>("Sqrt")?[0].either("Add", |mean, epsilon| Some((mean.averaged()?, epsilon.known()?)))?;
        (squares.from("Pow").is_some_and(|[base, power]| base == x && power.is(2.0))
            || squares.from("Mul") == Some([x, x]))
        .then_some((x, epsilon))
    }
}

fn gelu(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    let factors = result.either("Mul", |pair, third| {
        pair.from("Mul").map(|[first, second]| [first, second, third]).and_then(find_gelu)
    })?;
    Some(factors.map(|x| x.gelu(false)))
}

/// `x`, if the factors are that, a half, and `1 + erf(x / √2)` in any order.
fn find_gelu(factors: [Tensor<'_>; 3]) -> Option<Tensor<'_>> {
    let x = factors.iter().find_map(|sum| {
        let [scaled] = sum.either("Add", |erf, one| erf.from("Erf").filter(|_| one.is(1.0)))?;
        let quotient = scaled.from("Div").filter(|[_, root]| root.is(SQRT_2)).map(|[x, _]| x);
        quotient.or_else(|| scaled.either("Mul", |x, factor| factor.is(FRAC_1_SQRT_2).then_some(x)))
    })?;
    (factors.contains(&x) && factors.iter().any(|half| *half != x && half.is(0.5)) && !x.is_constant()).then_some(x)
}

fn silu(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    result.either("Mul", |x, gate| (gate.from("Sigmoid")? == [x]).then(|| x.map(|x| x.swish(1.0))))
}

fn rms_norm(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    result.either("Mul", |normal, weight| {
        let (x, epsilon) = normal
            .normalised()
            .filter(|(x, _)| x.from::<2>("Sub").is_none_or(|[_, mean]| mean.averaged().is_none()))?;
        Some(fused_norm(x, weight, None, epsilon))
    })
}

fn layer_norm(result: Tensor<'_>) -> Option<Result<Tensor<'_>>> {
    result.either("Add", |scaled, bias| {
        let ((centred, epsilon), weight) =
            scaled.either("Mul", |normal, weight| Some((normal.normalised()?, weight)))?;
        let [x, mean] = centred.from("Sub")?;
        (mean.averaged()? == x).then(|| fused_norm(x, weight, Some(bias), epsilon))
    })
}
