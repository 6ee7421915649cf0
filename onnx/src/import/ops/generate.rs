//! Constants, ranges and random numbers.

use std::f64::consts::TAU;

use super::prelude::*;
use crate::order::Initializer;

table! {
    n;
    "Constant" => constant(n),
    "ConstantOfShape" => constant_of_shape(n),
    "Range" => range(n),
    "EyeLike" => eye_like(n),
    "RandomUniform" | "RandomUniformLike" => random_uniform(n),
    "RandomNormal" | "RandomNormalLike" => random_normal(n),
    "Bernoulli" => bernoulli(n),
    "Dropout" => dropout(n),
}

fn constant_of_shape<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let shape = limits::sizes(&n.input(0)?.integers()?)?;
    limits::check_shape(&shape)?;
    let element = match n.attribute("value").and_then(|value| value.tensor.as_deref()) {
        Some(tensor) => n.importer.initializer(Initializer::Dense(tensor))?,
        None => n.importer.full(DType::F32, &[], 0.0)?,
    };
    Ok(element.scalar()?.broadcast(&shape)?.with_bits(element.bits()))
}

fn eye_like<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [rows, columns] = n.input(0)?.dims()?;
    let offset = n.int("k", 0)?;
    map([n.importer.iota(rows, 1)?, n.importer.iota(columns, 0)?], like_input(n)?, |[row, column]| {
        (column - row).eq(offset as f64)
    })
}

fn random_uniform<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let low = n.float("low", 0.0)?;
    let high = n.float("high", 1.0)?;
    map([draw(n)?], like_input(n)?, |[share]| share * (high - low) + low)
}

/// By the Box-Muller transform.
fn random_normal<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let mean = n.float("mean", 0.0)?;
    let scale = n.float("scale", 1.0)?;
    map([draw(n)?, draw(n)?], like_input(n)?, |[radius, angle]| {
        ((-radius).ln_1p() * -2.0).sqrt() * (angle * TAU).cos() * scale + mean
    })
}

fn bernoulli<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    map([draw(n)?, n.input(0)?.float()?], like_input(n)?, |[share, chance]| share.lt(chance))
}

fn constant<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let importer = n.importer;
    let attribute = n.attribute("value").or(n.attribute("sparse_value"));
    if let Some(tensor) = attribute.and_then(|attribute| attribute.tensor.as_deref()) {
        importer.initializer(Initializer::Dense(tensor))
    } else if let Some(tensor) = attribute.and_then(|attribute| attribute.sparse_tensor.as_deref()) {
        importer.initializer(Initializer::Sparse(tensor))
    } else if let Some(float) = n.maybe_float("value_float")? {
        importer.table(&[], |_| float as f32)
    } else if let Some(int) = n.maybe_int("value_int")? {
        importer.table(&[], |_| int)
    } else if let Some(floats) = n.floats("value_floats")? {
        importer.table(&[floats.len()], |index| floats[index] as f32)
    } else if let Some(ints) = n.ints("value_ints")? {
        importer.table(&[ints.len()], |index| ints[index])
    } else {
        fail!(Graph, "it has no value, or a string, which is not supported")
    }
}

fn range<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [start, limit, step] = n.alike()?.map(Tensor::scalar);
    let start = start?.numeric()?;
    let limit = limit?;
    let step = step?;
    let count = if start.dtype().is_integer() {
        let length = i128::from(limit.one_integer()?) - i128::from(start.one_integer()?);
        let step = i128::from(step.one_integer()?);
        (length + step - step.signum()).checked_div(step).map_or(f64::NAN, |count| count as f64)
    } else {
        ((limit.numbers()?[0] - start.numbers()?[0]) / step.numbers()?[0]).ceil()
    };
    if !count.is_finite() {
        fail!(Graph, "it has no end: its step is 0, or a bound is not finite");
    }
    map([start, step, n.importer.iota(count as usize, 0)?], start.dtype(), |[start, step, position]| {
        start + step * position
    })
}

fn like_input(n: &Node<'_>) -> Result<DType> {
    Ok(n.dtype("dtype")?.or(n.optional(0)?.map(Tensor::dtype)).unwrap_or(DType::F32))
}

/// Numbers from 0 to below 1, in the shape of the input or of the attribute. The session's seed decides them.
fn draw<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let shape = match n.optional(0)? {
        Some(x) => x.shape(),
        None => limits::sizes(&n.ints("shape")?.ok_or_else(|| missing("shape"))?)?,
    };
    limits::check_shape(&shape)?;
    n.importer.build(|graph| graph.uniform(&shape, false))
}

fn dropout<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.float()?;
    let importer = n.importer;
    let mask_type = if n.opset < 10 { x.dtype() } else { DType::Bool };
    let Some(is_training) = n.optional(2)?.filter(|mode| mode.known() != Some(0.0)) else {
        return Ok(vec![x, importer.full(mask_type, &x.shape(), 1.0)?]);
    };
    let ratio =
        n.optional(1)?.map_or_else(|| importer.full(DType::F32, &[], 0.5), |ratio| ratio.scalar()?.cast(DType::F32))?;
    let ratio = ratio.zip(is_training.boolean()?.scalar()?, |ratio, is_training| is_training.select(ratio, 0.0))?;
    let is_kept = map([draw(n)?, ratio], DType::Bool, |[share, ratio]| share.ge(ratio))?;
    Ok(vec![
        map([x, is_kept, ratio], x.dtype(), |[x, is_kept, ratio]| is_kept.select(x / (1.0 - ratio), 0.0))?,
        is_kept,
    ])
}
