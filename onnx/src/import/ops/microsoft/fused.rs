//! Activations, and products with what follows them. The compiler fuses the pieces again.

use crate::import::ops::conv::conv;
use crate::import::ops::element::Activation;
use crate::import::ops::prelude::*;
use crate::import::ops::product::{gemm, matmul, product, scaled};

table! {
    n;
    "Gelu" => n.input(0)?.float()?.map(|x| x.gelu(false)),
    "BiasGelu" => gelu(n, Some(n.input(1)?), false),
    "FastGelu" => gelu(n, n.optional(1)?, true),
    "QuickGelu" => n.float("alpha", 1.702).and_then(|alpha| n.input(0)?.float()?.map(|x| x.swish(alpha))),
    "BiasSplitGelu" => split_gelu(n),
    "BiasAdd" => bias_add(n),
    "FusedMatMul" => fused_matmul(n),
    "FusedGemm" => fused_gemm(n),
    "FusedConv" => fused_conv(n),
}

/// `x` with a bias for each position of its last axis, in the type that `x` is computed in.
pub(super) fn biased<'a>(x: Tensor<'a>, bias: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
    let Some(bias) = bias else { return x.float()?.widened() };
    let columns = x.float()?.at_least(1)?.size(x.rank() - 1);
    map([x, bias.float()?.shaped(&[columns])?.widened()?], computed(x.dtype()), |[x, bias]| x + bias)
}

fn gelu<'a>(n: &Node<'a>, bias: Option<Tensor<'a>>, by_tanh: bool) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    map([biased(x, bias)?], x.dtype(), |[x]| x.gelu(by_tanh))
}

/// The second half of each row gates the first.
fn split_gelu<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, bias] = n.alike()?;
    let sums = biased(x, Some(bias))?;
    let last = x.rank() - 1;
    let halves = sums.divide(last, 2)?;
    map([halves.at(last, 0)?, halves.at(last, 1)?], x.dtype(), |[value, gate]| value * gate.gelu(false))
}

fn bias_add<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, bias, skip] = n.alike()?;
    map([biased(x, Some(bias))?, skip.shaped(&x.shape())?], x.dtype(), |[sum, skip]| sum + skip)
}

fn fused_matmul<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [a, b] = n.alike()?;
    let arranged = |mut x: Tensor<'a>, side: &str| {
        // The rows come first then, and the batch lies between them and the columns.
        if n.int(&format!("transBatch{side}"), 0)? != 0 {
            x = x.at_least(3)?.move_axis(0, x.rank() - 2)?;
        }
        if n.int(&format!("trans{side}"), 0)? != 0 && x.rank() > 1 { x.transpose() } else { Ok(x) }
    };
    let alpha = n.float("alpha", 1.0)?;
    map([matmul(arranged(a.float()?, "A")?, arranged(b, "B")?, product)?], a.dtype(), |[sum]| scaled(sum, alpha))
}

fn fused_gemm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sums = gemm(n)?.float()?;
    let Some(name) = n.text("activation")? else { return Ok(sums) };
    // Only Selu has a gamma, and it has no beta.
    let second = n.maybe_float(if name == "Selu" { "activation_gamma" } else { "activation_beta" })?;
    let activation = Activation::fused(&name, n.maybe_float("activation_alpha")?, second)?;
    sums.map(|sum| activation.apply(sum))
}

/// The activation comes after the fourth input has been added.
fn fused_conv<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mut sums = conv(n)?.float()?;
    if let Some(residual) = n.optional(3)? {
        sums = sums.zip(residual.like(sums)?.shaped(&sums.shape())?, |sum, residual| sum + residual)?;
    }
    let Some(name) = n.text("activation")? else { return Ok(sums) };
    let parameters = n.floats("activation_params")?.unwrap_or_default();
    let activation = Activation::fused(&name, parameters.first().copied(), parameters.get(1).copied())?;
    if parameters.len() != activation.parameter_count {
        fail!(Graph, "`activation_params` is {parameters:?}, but {name} takes {}", activation.parameter_count);
    }
    sums.map(|sum| activation.apply(sum))
}
