//! Normalisations. This file reads their attributes and operands, and the compiler's `nn` builds most of them.

use tilewright_compiler::Value;
use tilewright_compiler::nn::norm::{Moments, Parameters, Replicas};

use super::prelude::*;
use super::reduce::p_norm;

table! {
    n;
    "BatchNormalization" => batch_norm(n),
    "InstanceNormalization" => instance_norm(n),
    "GroupNormalization" => group_norm(n),
    "LayerNormalization" => layer_norm(n, true),
    "RMSNormalization" => layer_norm(n, false),
    // ONNX Runtime's name for it, which it writes in ONNX's own domain.
    "SimplifiedLayerNormalization" => layer_norm(n, false),
    "MeanVarianceNormalization" => mean_variance_norm(n),
    "LpNormalization" => lp_norm(n),
    "LRN" => local_response_norm(n),
}

fn mean_variance_norm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?;
    let epsilon = n.float("epsilon", 1e-9)?;
    let mut axes = distinct_axes(&n.ints("axes")?.unwrap_or(vec![0, 2, 3]), x.rank())?;
    if axes.is_empty() {
        axes = (0..x.rank()).collect();
    }
    let moments = moments_keeping_axes(x, &axes)?;
    let operands = [x, n.importer.tensor(moments.mean), n.importer.tensor(moments.variance)];
    map(operands, x.dtype(), |[x, mean, variance]| (x - mean) / (variance.sqrt() + epsilon))
}

fn lp_norm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?;
    let axis = x.axis(n.int("axis", -1)?)?;
    let norms = p_norm(x.widened()?, n.count("p", Some(2))?, |powers| powers.sum(&[axis]))?;
    x.zip(norms, |x, norm| (!norm).select(x.number(0.0), x / norm))
}

fn local_response_norm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    let size = n.count("size", None)?;
    let alpha = n.float("alpha", 1e-4)?;
    let beta = n.float("beta", 0.75)?;
    let bias = n.float("bias", 1.0)?;
    n.spend(size)?;
    let squares = x.widened()?.map(|x| x * x)?.pad_with(1, [(size - 1) / 2, size / 2], 0.0)?;
    let channels = x.size(1);
    let sums = (1..size).try_fold(squares.slice(1, 0..channels)?, |sums, tap| {
        sums.zip(squares.slice(1, tap..tap + channels)?, |a, b| a + b)
    })?;
    x.zip(sums, |x, sum| x / (sum * (alpha / size as f64) + bias).pow(beta))
}

/// The moments of `x` over `axes`, which stay as axes of size 1.
fn moments_keeping_axes(x: Tensor<'_>, axes: &[usize]) -> Result<Moments> {
    let mut shape = x.shape();
    axes.iter().for_each(|&axis| shape[axis] = 1);
    let mut graph = x.importer.graph.borrow_mut();
    let Moments { mean, variance } = graph.moments(x.value, axes, Replicas::Own)?;
    Ok(Moments { mean: graph.reshape(mean, &shape)?, variance: graph.reshape(variance, &shape)? })
}

fn parameters(n: &Node<'_>, weight: Tensor<'_>, bias: Tensor<'_>) -> Result<Parameters> {
    Ok(Parameters {
        weight: weight.float()?.value,
        bias: bias.float()?.value,
        epsilon: n.float("epsilon", 1e-5)? as f32,
    })
}

fn batch_norm<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.float()?.at_least(1)?;
    let parameters = parameters(n, n.input(1)?, n.input(2)?)?;
    let running_mean = n.input(3)?.float()?;
    let running_variance = n.input(4)?.float()?;
    let normalised = |moments: Moments| x.then(|graph, x| graph.batch_norm(x, moments, parameters))?.shaped(&x.shape());
    if !n.flag("training_mode", false)? {
        return Ok(vec![normalised(Moments { mean: running_mean.value, variance: running_variance.value })?]);
    }
    let seen = n.graph.borrow_mut().batch_moments(x.value, Replicas::Own)?;
    let momentum = n.float("momentum", 0.9)?;
    let blended = |running: Tensor<'a>, seen: Value| {
        let next = running.zip(n.importer.tensor(seen), |old, new| old * momentum + new * (1.0 - momentum))?;
        next.reshape(&running.shape())
    };
    Ok(vec![normalised(seen)?, blended(running_mean, seen.mean)?, blended(running_variance, seen.variance)?])
}

fn instance_norm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    let parameters = parameters(n, n.input(1)?, n.input(2)?)?;
    x.then(|graph, x| graph.instance_norm(x, parameters))
}

fn group_norm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let groups = n.count("num_groups", None)?;
    let x = n.input(0)?.float()?.at_least(2)?;
    // Before opset 21, the scale and the bias have a value for each group, and not for each channel.
    let per_channel = |parameter: Tensor<'a>| match n.opset {
        ..21 => parameter.shaped(&[groups])?.repeat_each(0, x.divide(1, groups)?.size(2)),
        _ => Ok(parameter),
    };
    let parameters = parameters(n, per_channel(n.input(1)?)?, per_channel(n.input(2)?)?)?;
    x.then(|graph, x| graph.group_norm(x, groups, parameters))
}

/// Layer norm if it `centres`, and otherwise RMS norm.
fn layer_norm<'a>(n: &Node<'a>, centres: bool) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.float()?;
    let scale = n.input(1)?.float()?;
    let epsilon = n.float("epsilon", 1e-5)?;
    let importer = n.importer;
    let axis = x.axis(n.int("axis", -1)?)?;
    let bias = n.optional(2)?.map_or_else(|| importer.full(scale.dtype(), &[], 0.0), Ok)?;
    let axes = Vec::from_iter(axis..x.rank());
    let moments = if centres {
        moments_keeping_axes(x, &axes)?
    } else {
        let mean_square = x.widened()?.map(|x| x * x)?.mean(&axes)?;
        Moments { mean: importer.full(DType::F32, &[], 0.0)?.value, variance: mean_square.value }
    };
    // The kernel takes floats of up to 32 bits, and one scale and bias for all rows.
    let y = if is_common_float(x.dtype()) && scale.rank().max(bias.rank()) <= axes.len() {
        let [scale, bias] = [scale, bias].map(|own| own.broadcast(&x.shape()[axis..])?.merge(0..axes.len()));
        let scale = scale?.value;
        let bias = centres.then_some(bias?.value);
        let rows = x.merge(axis..x.rank())?;
        rows.then(|graph, rows| graph.norm_with_rows(rows, scale, bias, epsilon as f32))?.reshape(&x.shape())?
    } else {
        let parameters = parameters(n, scale, bias)?;
        x.then(|graph, x| graph.normalise(x, moments, parameters))?.shaped(&x.shape())?
    };
    let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let inverse = map([importer.tensor(moments.variance)], stash, |[variance]| 1.0 / (variance + epsilon).sqrt())?;
    Ok(if centres {
        vec![y, importer.tensor(moments.mean).cast(stash)?, inverse]
    } else if n.proto.op == "SimplifiedLayerNormalization" {
        vec![y.cast(scale.dtype())?, inverse]
    } else {
        vec![y.cast(scale.dtype())?]
    })
}
