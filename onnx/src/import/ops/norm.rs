//! Normalisations. Statistics are taken in `f32`, or in `f64` for that type.

use super::prelude::*;
use super::reduce::p_norm;

table! {
    n;
    "BatchNormalization" => batch_norm(n),
    "InstanceNormalization" => n.input(0)?.at_least(2).and_then(|x| group_norm(n, x.size(1), true)),
    "GroupNormalization" => group_norm(n, n.count("num_groups", None)?, n.opset >= 21),
    "LayerNormalization" => layer_norm(n, true),
    "RMSNormalization" => layer_norm(n, false),
    "MeanVarianceNormalization" => {
        let (x, epsilon) = (n.input(0)?.float()?, n.float("epsilon", 1e-9)?);
        let axes = distinct_axes(&n.ints("axes")?.unwrap_or(vec![0, 2, 3]), x.rank())?;
        let [mean, variance] = moments(x, &if axes.is_empty() { (0..x.rank()).collect() } else { axes })?;
        map([x, mean, variance], x.dtype(), |[x, mean, variance]| (x - mean) / (variance.sqrt() + epsilon))
    },
    "LpNormalization" => {
        let x = n.input(0)?.float()?;
        let axis = x.axis(n.int("axis", -1)?)?;
        x.zip(p_norm(x.widened()?, n.count("p", Some(2))?, |powers| powers.sum(&[axis]))?, |x, norm| (!norm).select(x.number(0.0), x / norm))
    },
    "LRN" => {
        let (x, size) = (n.input(0)?.float()?.at_least(2)?, n.count("size", None)?);
        let (alpha, beta, bias) = (n.float("alpha", 1e-4)?, n.float("beta", 0.75)?, n.float("bias", 1.0)?);
        n.spend(size)?;
        let (squares, channels) = (x.widened()?.map(|x| x * x)?.pad_with(1, [(size - 1) / 2, size / 2], 0.0)?, x.size(1));
        let sums = (1..size).try_fold(squares.slice(1, 0..channels)?, |sums, tap| sums.zip(squares.slice(1, tap..tap + channels)?, |a, b| a + b))?;
        x.zip(sums, |x, sum| x / (sum * (alpha / size as f64) + bias).pow(beta))
    },
}

/// The mean and the biased variance.
fn moments<'a>(x: Tensor<'a>, axes: &[usize]) -> Result<[Tensor<'a>; 2]> {
    let mean = x.mean(axes)?;
    // For any constant `c`, the variance is `mean((x - c)²) - (mean - c)²`. With the mean's own value as `c`, the
    // backward pass sums nothing for it. The last term and its slope are then zero, but its second derivative is not.
    let centre = mean.then(|graph, mean| graph.detach(mean))?;
    let mean_square = centre.zip(x, |centre, x| (x - centre) * (x - centre))?.mean(axes)?;
    let excess = mean.zip(centre, |mean, centre| (mean - centre) * (mean - centre))?;
    Ok([mean, mean_square.zip(excess, |mean_square, excess| mean_square - excess)?])
}

/// `(x - mean) / sqrt(variance + epsilon) * scale + bias`, where all but `x` are small.
fn normalised<'a>(
    n: &Node<'a>,
    x: Tensor<'a>,
    [mean, variance]: [Tensor<'a>; 2],
    [scale, bias]: [Tensor<'a>; 2],
) -> Result<Tensor<'a>> {
    let epsilon = n.float("epsilon", 1e-5)?;
    let gain = map([variance.float()?, scale], computed(x.dtype()), |[variance, scale]| {
        scale.to(variance.dtype) / (variance + epsilon).sqrt()
    })?;
    map([x, mean, gain, bias], x.dtype(), |[x, mean, gain, bias]| (x - mean) * gain + bias)?.shaped(&x.shape())
}

fn batch_norm<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.float()?.at_least(1)?;
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|index| n.input(index)?.float()?.along(1, x.rank()));
    let (running, affine) = ([mean?, variance?], [scale?, bias?]);
    if !n.flag("training_mode", false)? {
        return Ok(vec![normalised(n, x, running, affine)?]);
    }
    let (seen, momentum) =
        (moments(x, &Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)))?, n.float("momentum", 0.9)?);
    let blended = |index: usize| {
        running[index]
            .zip(seen[index], |old, new| old * momentum + new * (1.0 - momentum))?
            .reshape(&n.input(3 + index)?.shape())
    };
    Ok(vec![normalised(n, x, seen, affine)?, blended(0)?, blended(1)?])
}

fn group_norm<'a>(n: &Node<'a>, groups: usize, has_all_channels: bool) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    let each = x.divide(1, groups)?.size(2);
    // Each channel's statistics come first, since those are taken without moving the channels.
    let [means, variances] = moments(x, &Vec::from_iter(2..x.rank()))?.map(|statistic| statistic.divide(1, groups));
    let [mean, between] = moments(means?, &[2])?;
    let variance = between.zip(variances?.mean(&[2])?, |between, within| between + within)?;
    let [mean, variance] = [mean, variance].map(|statistic| statistic.spread(2, each)?.merge(1..3));
    let [scale, bias] = [1, 2].map(|index| {
        let own = if has_all_channels {
            n.input(index)?.shaped(&[x.size(1)])
        } else {
            n.input(index)?.shaped(&[groups])?.repeat_each(0, each)
        };
        own?.float()?.along(1, x.rank())
    });
    normalised(n, x, [mean?, variance?], [scale?, bias?])
}

fn layer_norm<'a>(n: &Node<'a>, centres: bool) -> Result<Vec<Tensor<'a>>> {
    let (x, scale, epsilon, importer) =
        (n.input(0)?.float()?, n.input(1)?.float()?, n.float("epsilon", 1e-5)?, n.importer);
    let (axis, bias) =
        (x.axis(n.int("axis", -1)?)?, n.optional(2)?.map_or_else(|| importer.full(scale.dtype(), &[], 0.0), Ok)?);
    let axes = Vec::from_iter(axis..x.rank());
    let statistics = match centres {
        true => moments(x, &axes)?,
        false => [importer.full(DType::F32, &[], 0.0)?, x.widened()?.map(|x| x * x)?.mean(&axes)?],
    };
    let y = if is_common_float(x.dtype()) && scale.rank().max(bias.rank()) <= axes.len() {
        let [scale, bias] = [scale, bias].map(|own| own.broadcast(&x.shape()[axis..])?.merge(0..axes.len()));
        let (scale, bias) = (scale?.value, centres.then_some(bias?.value));
        let rows = x.merge(axis..x.rank())?;
        rows.then(|graph, rows| graph.norm_with_rows(rows, scale, bias, epsilon as f32))?.reshape(&x.shape())?
    } else {
        normalised(n, x, statistics, [scale, bias])?
    };
    let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let inverse = map([statistics[1]], stash, |[variance]| 1.0 / (variance + epsilon).sqrt())?;
    Ok(if centres { vec![y, statistics[0].cast(stash)?, inverse] } else { vec![y.cast(scale.dtype())?] })
}
