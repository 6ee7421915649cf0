//! Products of quantised tensors. Their sums are exact.

use std::ops::Range;

use tilewright_compiler::ops::conv::{ConvShape, Method, Window};
use tilewright_compiler::ops::quantised::Codes;

use super::conv::{convolve, windows};
use super::prelude::*;
use super::product::matmul;
use super::quantise::{rounded, scaled_sums};
use crate::import::quantised::{Affine, Sharing};

table! {
    n;
    "MatMulInteger" => integer_matmul(side(n, 0, 2)?, side(n, 1, 3)?),
    "QLinearMatMul" => quantised_matmul(n),
    "ConvInteger" => integer_conv(n, side(n, 0, 2)?, side(n, 1, 3)?),
    "QLinearConv" => quantised_conv(n),
}

/// The most products of two centred bytes whose sum an `f32` always holds exactly.
const EXACT_TERMS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

/// Bytes, and their zero point.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub codes: Tensor<'a>,
    pub zero: Option<Tensor<'a>>,
}

pub(super) fn bytes(x: Tensor<'_>) -> Result<Tensor<'_>> {
    match x.dtype() {
        DType::U8 | DType::I8 => Ok(x),
        _ => fail!(Graph, "it needs i8 or u8, not {}", x.ty()),
    }
}

/// The side whose codes and zero point are these inputs.
pub(super) fn side<'a>(n: &Node<'a>, codes: usize, zero: usize) -> Result<Side<'a>> {
    let codes = bytes(n.input(codes)?)?;
    let zero = n.optional(zero)?.map(|zero| if zero.elements() == 1 { zero.scalar() } else { Ok(zero) }?.like(codes));
    Ok(Side { codes, zero: zero.transpose()? })
}

impl<'a> Side<'a> {
    /// As `f32`, less the zero point, which must broadcast to it.
    fn centred(self) -> Result<Tensor<'a>> {
        let Some(zero) = self.zero else { return self.codes.cast(DType::F32) };
        map([self.codes, zero], DType::F32, |[x, zero]| x.to(DType::F32) - zero)?.shaped(&self.codes.shape())
    }
}

/// The compiler's product. The weights have a row for each output, and a zero point for all or for each.
fn sums<'a>(conv: Option<ConvShape>, x: Side<'a>, weights: Side<'a>) -> Result<Tensor<'a>> {
    let importer = x.codes.importer;
    let zero = match (x.zero, x.codes.dtype()) {
        (None, DType::I8) => Some(importer.table(&[], |_| 128u8)?),
        (zero, _) => zero.map(Tensor::unsigned).transpose()?.filter(|zero| zero.only_code() != Some(0.0)),
    };
    let weights_zero = match (weights.zero, weights.codes.dtype()) {
        (None, DType::U8) => Some(importer.table(&[], |_| 0u8)?),
        (zero, DType::U8) => zero.filter(|zero| zero.only_code() != Some(128.0)),
        (zero, _) => zero.filter(|zero| zero.only_code() != Some(0.0)),
    };
    importer.notes.is_after_product.set(true);
    let x = Codes { codes: x.codes.unsigned()?.value, zero: zero.map(|zero| zero.value) };
    let weights = Codes { codes: weights.codes.value, zero: weights_zero.map(|zero| zero.value) };
    importer.build(|graph| graph.integer_product(conv, x, weights))
}

/// Shapes a scale or a zero point of a product's left side: a vector has one number for each row.
pub(super) fn per_row(parameter: Tensor<'_>) -> Result<Tensor<'_>> {
    if parameter.elements() == 1 { parameter.scalar() } else { parameter.along(0, 2) }
}

/// `a b` as `i32`. The zero points are for all, or for each row of `a` and each column of `b`.
pub(super) fn integer_matmul<'a>(a: Side<'a>, b: Side<'a>) -> Result<Tensor<'a>> {
    let a = Side { zero: a.zero.map(per_row).transpose()?, ..a };
    let are_usual = |[a, b]: [Side<'a>; 2]| {
        let is_for_rows = a.zero.is_none_or(|zero| zero.rank() == 0 || zero.size(zero.rank() - 1) == 1);
        let is_for_columns = b.zero.is_none_or(|zero| zero.rank() == 0 || zero.shape() == [b.codes.size(1)]);
        is_for_rows && is_for_columns && a.codes.elements() > 0 && b.codes.size(0) == a.codes.size(a.codes.rank() - 1)
    };
    let has_matrix = a.codes.rank() > 0 && b.codes.rank() == 2 && b.codes.elements() > 0;
    if a.codes.importer.settings.keeps_integers && has_matrix && are_usual([a, b]) {
        a.zero.map(|zero| zero.broadcast(&a.codes.shape())).transpose()?;
        return sums(None, a, Side { codes: b.codes.transpose()?, ..b });
    }
    matmul(a.centred()?, b.centred()?, |a, b| {
        let columns = a.at_least(2)?.rank() - 1;
        let rows = b.at_least(2)?.rank() - 2;
        in_parts(a, a.size(columns).max(b.size(rows)), EXACT_TERMS, |terms| {
            let right = b.slice(rows, terms.clone())?.value;
            a.slice(columns, terms)?.then(|graph, left| graph.matmul(left, right, DType::F32, DType::F32))
        })
    })
}

fn integer_conv<'a>(n: &Node<'a>, x: Side<'a>, weights: Side<'a>) -> Result<Tensor<'a>> {
    let groups = n.count("group", Some(1))?;
    let windows = windows(n, x.codes, weights.codes)?;
    let x = Side { zero: x.zero.map(Tensor::scalar).transpose()?, ..x };
    if let Some(shape) = integer_shape(x.codes, weights.codes, groups, &windows)? {
        return sums(Some(shape), x, weights);
    }
    let x = x.centred()?.divide(1, groups)?;
    let rank = weights.codes.rank();
    let weights = Side { zero: weights.zero.map(|zero| zero.along(0, rank)).transpose()?, ..weights }.centred()?;
    let taps = limits::product(&weights.shape()[2..]);
    if taps > EXACT_TERMS {
        fail!(Graph, "the kernel has {taps} elements, and the limit for integers is {EXACT_TERMS}");
    }
    in_parts(x, x.size(2).max(weights.size(1)), EXACT_TERMS / taps, |channels| {
        // Winograd's method would round.
        let method = (taps > 1 && weights.size(1) > 1).then_some(Method::Direct);
        let part = x.slice(2, channels.clone())?.merge(1..3)?;
        convolve(part, weights.slice(1, channels)?, groups, &windows, DType::F32, method)
    })
}

/// The convolution, if it is to be one of integers.
fn integer_shape(x: Tensor<'_>, weights: Tensor<'_>, groups: usize, windows: &[Window]) -> Result<Option<ConvShape>> {
    let shape = ConvShape::new(&x.shape(), &weights.shape(), groups, windows)?;
    Ok(Some(shape).filter(|shape| x.importer.settings.keeps_integers && shape.suits_integers()))
}

/// For the kernels of floats: cuts a sum of `terms` of `x` into ranges of at most `each`, and adds what `part` gives for
/// them in `i32`.
fn in_parts<'a>(
    x: Tensor<'a>,
    terms: usize,
    each: usize,
    part: impl Fn(Range<usize>) -> Result<Tensor<'a>>,
) -> Result<Tensor<'a>> {
    x.importer.spend(terms / each)?;
    let first = part(0..each.min(terms))?.cast(DType::I32)?;
    (each..terms)
        .step_by(each)
        .try_fold(first, |total, start| total.zip(part(start..terms.min(start + each))?, |total, sum| total + sum))
}

fn quantised_matmul<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sums = integer_matmul(side(n, 0, 2)?, side(n, 3, 5)?)?;
    requantised(n, sums, [per_row(n.input(1)?)?, n.input(4)?])
}

pub(super) fn quantised_conv<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sums = integer_conv(n, side(n, 0, 2)?, side(n, 3, 5)?)?;
    let sums = n.optional(8)?.map_or(Ok(sums), |bias| sums.zip(bias.along(1, sums.rank())?, |sum, bias| sum + bias))?;
    requantised(n, sums, [n.input(1)?.scalar()?, n.input(4)?.along(1, sums.rank())?])
}

/// The result of `QLinearMatMul` or `QLinearConv`, from its sums and its operands' scales.
fn requantised<'a>(n: &Node<'a>, sums: Tensor<'a>, [first, second]: [Tensor<'a>; 2]) -> Result<Tensor<'a>> {
    let scale = n.input(6)?.float()?.scalar()?;
    let zero = n.input(7)?.integer()?.scalar()?;
    let factor = map([first.float()?, second, scale], DType::F32, |[first, second, scale]| first * second / scale)?;
    let steps = factor.zip(sums, |factor, sum| factor * sum)?.shaped(&sums.shape())?;
    match bytes(zero) {
        Ok(zero) => rounded(steps, zero),
        Err(_) => map([steps, zero], zero.dtype(), |[steps, zero]| steps.round() + zero),
    }
}

/// If `x` and `weights` have been dequantised so that their product is one of integers: its two sides, and the scale of
/// each output. The weights have a row for each of those.
fn dequantised_sides<'a>(x: Tensor<'a>, weights: Tensor<'a>) -> Result<Option<([Side<'a>; 2], Tensor<'a>)>> {
    let (Some(x), Some(weights)) = (x.affine(), weights.affine()) else { return Ok(None) };
    // Sums wrap around where floats would not.
    let is_short = limits::product(&weights.codes.shape()[1..]) <= i32::MAX as usize / (255 * 255);
    if x.sharing != Sharing::All || !matches!(weights.sharing, Sharing::All | Sharing::Axis(0)) || !is_short {
        return Ok(None);
    }
    let scales = weights.scale.broadcast(&[weights.codes.size(0)])?.zip(x.scale, |own, other| own * other)?;
    Ok(Some(([x, weights].map(|Affine { codes, zero, .. }| Side { codes, zero }), scales)))
}

/// `a b`, if both have been dequantised and `b` is a matrix.
pub(super) fn dequantised_matmul<'a>(a: Tensor<'a>, b: Tensor<'a>) -> Result<Option<Tensor<'a>>> {
    let Some(([a, rows], scales)) = dequantised_sides(a, b.transpose()?)? else { return Ok(None) };
    let sums = integer_matmul(a, Side { codes: rows.codes.transpose()?, ..rows })?;
    map([sums, scales], DType::F32, |[sum, scale]| sum.to(DType::F32) * scale).map(Some)
}

/// A convolution with its bias, if `x` and `weights` have been dequantised.
pub(super) fn dequantised_conv<'a>(
    [x, weights]: [Tensor<'a>; 2],
    bias: Option<Tensor<'a>>,
    groups: usize,
    windows: &[Window],
) -> Result<Option<Tensor<'a>>> {
    let Some(([x, weights], scales)) = dequantised_sides(x, weights)? else { return Ok(None) };
    let Some(shape) = integer_shape(x.codes, weights.codes, groups, windows)? else { return Ok(None) };
    let sums = sums(Some(shape), x, weights)?;
    let biases =
        bias.map_or_else(|| scales.map(|scale| scale * 0.0), |bias| bias.like(scales)?.shaped(&scales.shape()))?;
    scaled_sums(sums, scales.along(1, sums.rank())?, biases.along(1, sums.rank())?).map(Some)
}
