//! The operators on bytes. Most dequantise their inputs and apply an operator for floats, which finds the codes again.

use super::attention::attention;
use super::fused::biased;
use super::norm::embed_norm;
use crate::import::ops::integer::{Side, bytes, integer_matmul, per_row, quantised_conv, side};
use crate::import::ops::prelude::*;
use crate::import::ops::quantise::{dequantise_linear, quantise_dynamically, quantise_linear, quantised, zero_of};
use crate::import::ops::{Outputs, standard};
use crate::import::quantised::{Affine, Note};

table! {
    n;
    "QuantizeLinear" => quantise_linear(n),
    "DequantizeLinear" => dequantise_linear(n),
    "QLinearAdd" => result(n, 6, dequantised(n, 0)?.zip(dequantised(n, 3)?, |a, b| a + b)?),
    "QLinearMul" => result(n, 6, dequantised(n, 0)?.zip(dequantised(n, 3)?, |a, b| a * b)?),
    "QLinearSigmoid" => result(n, 3, dequantised(n, 0)?.map(|x| x.sigmoid())?),
    "QLinearLeakyRelu" => leaky_relu(n),
    "QLinearSoftmax" => softmax(n),
    "QLinearReduceMean" => result(n, 3, as_floats(n, "ReduceMean")?),
    "QLinearAveragePool" => with_channels_second(n, |n| result(n, 3, as_floats(n, "AveragePool")?)),
    "QLinearGlobalAveragePool" => with_channels_second(n, |n| result(n, 3, as_floats(n, "GlobalAveragePool")?)),
    "QLinearConv" => with_channels_second(n, quantised_conv),
    "QLinearConcat" => concat(n),
    "QLinearWhere" => choose(n),
    "QGemm" => gemm(n),
    "MatMulIntegerToFloat" => to_floats(side(n, 0, 4)?, side(n, 1, 5)?, [n.input(2)?, n.input(3)?], n.optional(6)?),
    "DynamicQuantizeMatMul" => dynamic_matmul(n),
    "DynamicQuantizeLSTM" => lstm(n),
    "QAttention" => quantised_attention(n),
    "QEmbedLayerNormalization" => quantised_embed_norm(n),
}

/// The floats of the codes, the scale and the zero point that are the inputs from `first` on.
fn dequantised<'a>(n: &Node<'a>, first: usize) -> Result<Tensor<'a>> {
    Affine::whole(bytes(n.input(first)?)?, n.input(first + 1)?, n.optional(first + 2)?)?.floats(DType::F32)
}

/// The codes of `y`, for the scale and the zero point that are the inputs from `first` on.
fn result<'a>(n: &Node<'a>, first: usize, y: Tensor<'a>) -> Result<Tensor<'a>> {
    let zero = n.optional(first + 1)?.map_or_else(|| zero_of(n, bytes(n.input(0)?)?.dtype()), bytes)?;
    quantised(y, n.input(first)?.float()?.cast(DType::F32)?, zero)
}

/// One of ONNX's own operators, with the node's attributes, on its dequantised first input.
fn as_floats<'a>(n: &Node<'a>, op: &str) -> Result<Tensor<'a>> {
    let results = standard(op, &n.with_inputs(dequantised(n, 0)?.items()))?;
    n.with_inputs(results).input(0)
}

/// Applies `lowering` with the channels of the first input and of the result as axis 1, even if the node has them last.
fn with_channels_second<'a>(n: &Node<'a>, lowering: fn(&Node<'a>) -> Result<Tensor<'a>>) -> Result<Tensor<'a>> {
    if !n.flag("channels_last", false)? {
        return lowering(n);
    }
    let x = n.input(0)?.at_least(3)?;
    let mut inputs = n.inputs.clone();
    inputs[0] = Item::Tensor(x.move_axis(x.rank() - 1, 1)?.value);
    lowering(&n.with_inputs(inputs))?.move_axis(1, x.rank() - 1)
}

fn leaky_relu<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let alpha = n.float("alpha", 0.01)?;
    result(n, 3, dequantised(n, 0)?.map(|x| x.lt(0.0).select(x * alpha, x))?)
}

/// It names the opset of the softmax that it has replaced.
fn softmax<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = dequantised(n, 0)?;
    let axis = x.axis(n.int("axis", -1)?)?;
    let rows = if n.int("opset", 13)? < 13 { x.merge(axis..x.rank())? } else { x };
    result(n, 3, rows.then(|graph, rows| graph.softmax(rows, axis, false))?.reshape(&x.shape())?)
}

fn concat<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let parts: Vec<Tensor<'a>> =
        (2..n.inputs.len().max(3)).step_by(3).map(|first| dequantised(n, first)).collect::<Result<_>>()?;
    let axis = parts[0].axis(n.maybe_int("axis")?.ok_or_else(|| missing("axis"))?)?;
    let joined = n.importer.concat(&parts, axis)?.noted(Note::Joined(values(&parts), axis));
    quantised(joined, n.input(0)?.float()?.cast(DType::F32)?, bytes(n.input(1)?)?)
}

fn choose<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let chosen = n.input(0)?.select(dequantised(n, 1)?, dequantised(n, 4)?)?;
    quantised(chosen, n.input(7)?.float()?.cast(DType::F32)?, bytes(n.input(8)?)?)
}

/// Without a scale for its result, it gives floats.
fn gemm<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let arranged = |side: Side<'a>, flag: &str| -> Result<Side<'a>> {
        side.codes.dims::<2>()?;
        Ok(if n.int(flag, 0)? != 0 { Side { codes: side.codes.transpose()?, ..side } } else { side })
    };
    let mut sums = integer_matmul(arranged(side(n, 0, 2)?, "transA")?, arranged(side(n, 3, 5)?, "transB")?)?;
    if let Some(bias) = n.optional(6)? {
        sums = sums.zip(bias.like(sums)?.broadcast(&sums.shape())?, |sum, bias| sum + bias)?;
    }
    let alpha = n.float("alpha", 1.0)?;
    let factor = map([n.input(1)?.float()?.scalar()?, n.input(4)?.float()?], DType::F32, |[a, b]| a * b * alpha)?;
    let y = factor.zip(sums, |factor, sum| factor * sum)?.shaped(&sums.shape())?;
    if n.optional(7)?.is_some() { result(n, 7, y) } else { Ok(y) }
}

/// The product of two sides with their scales, plus a bias.
fn to_floats<'a>(a: Side<'a>, b: Side<'a>, scales: [Tensor<'a>; 2], bias: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
    let sums = integer_matmul(a, b)?;
    let factor = map([per_row(scales[0].float()?)?, scales[1].float()?], DType::F32, |[a, b]| a * b)?;
    let y = factor.zip(sums, |factor, sum| factor * sum)?.shaped(&sums.shape())?;
    biased(y, bias)?.cast(scales[1].dtype())
}

fn dynamic_matmul<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [codes, scale, zero] = quantise_dynamically(n.input(0)?)?;
    to_floats(Side { codes, zero: Some(zero) }, side(n, 1, 3)?, [scale, n.input(2)?], n.optional(4)?)
}

/// An LSTM with the dequantised weights. Its states are not rounded, which is nearer to the float model, and a loop over
/// floats is also faster than one that rounds in every step.
fn lstm(n: &Node<'_>) -> Result<Vec<Item>> {
    const FLOAT_INPUTS: usize = 8;
    let mut inputs = n.inputs.clone();
    inputs.resize(FLOAT_INPUTS, Item::Absent);
    for (weights, scale) in [(1, FLOAT_INPUTS), (2, FLOAT_INPUTS + 2)] {
        let codes = bytes(n.input(weights)?)?;
        codes.dims::<3>()?;
        // Each direction has one number, or one for each row of its gates.
        let [scale, zero] = [scale, scale + 1].map(|index| n.input(index)?.at_least(1)?.along(0, 3));
        let rows = codes.transpose()?;
        let floats = map([rows, zero?.like(codes)?, scale?.float()?], DType::F32, |[code, zero, scale]| {
            (code.to(DType::F32) - zero) * scale
        });
        inputs[weights] = Item::Tensor(floats?.shaped(&rows.shape())?.value);
    }
    standard("LSTM", &n.with_inputs(inputs))
}

fn quantised_attention(n: &Node<'_>) -> Result<Vec<Item>> {
    let x = Affine::whole(bytes(n.input(0)?)?, n.input(3)?, n.optional(6)?)?;
    let weights = Affine::along(1, bytes(n.input(1)?)?, n.input(4)?, n.optional(7)?)?;
    let floats = [x.floats(DType::F32)?, weights.floats(DType::F32)?].map(|side| Item::Tensor(side.value));
    let [bias, mask, past] = [2, 5, 8].map(|index| n.inputs.get(index).cloned().unwrap_or(Item::Absent));
    attention(&n.with_inputs([&floats[..], &[bias, mask, past]].concat()))
}

/// Inputs 2 to 6 are codes. Their scales follow the mask, and then come their zero points.
fn quantised_embed_norm<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let mut inputs = n.inputs.clone();
    inputs.resize(8, Item::Absent);
    for (index, input) in inputs.iter_mut().enumerate().take(7).skip(2) {
        if let Some(codes) = n.optional(index)? {
            let floats =
                Affine::whole(bytes(codes)?, n.input(index + 6)?, n.optional(index + 11)?)?.floats(DType::F32)?;
            *input = Item::Tensor(floats.as_stored_rows()?.value);
        }
    }
    embed_norm(&n.with_inputs(inputs))
}
