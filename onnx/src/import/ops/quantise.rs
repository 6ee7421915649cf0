//! From floats to codes, and back.

use tilewright_codelets::expr::Op;
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::quantised::{Bits, RoundedRows, StoredWeights, WeightsFormat};

use super::element::saturated;
use super::prelude::*;
use super::reduce::extreme;
use crate::import::quantised::{Affine, Note, Sharing};

table! {
    n;
    "QuantizeLinear" => quantise_linear(n),
    "DequantizeLinear" => dequantise_linear(n),
    "DynamicQuantizeLinear" => quantise_dynamically(n.input(0)?).map(Vec::from),
}

/// Which elements of `x` share a scale and a zero point, which are inputs 1 and 2.
fn sharing(n: &Node<'_>, x: Tensor<'_>) -> Result<Sharing> {
    let size = limits::size(n.int("block_size", 0)?)?;
    if n.input(1)?.elements() == 1 && n.optional(2)?.is_none_or(|zero| zero.elements() == 1) {
        return Ok(Sharing::All);
    }
    let axis = x.axis(n.int("axis", 1)?)?;
    Ok(if size == 0 { Sharing::Axis(axis) } else { Sharing::Blocks { axis, size } })
}

pub(super) fn dequantise_linear<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let codes = n.input(0)?.numeric()?;
    let scale = n.input(1)?.float()?;
    let zero = n.optional(2)?;
    let affine = match sharing(n, codes)? {
        Sharing::All => Affine::whole(codes, scale, zero)?,
        sharing => Affine { codes, scale, zero, sharing },
    };
    affine.floats(n.dtype("output_dtype")?.unwrap_or(scale.dtype()))
}

/// Codes of `u8`, with a scale and a zero point that cover the range of the data and zero.
pub(super) fn quantise_dynamically(x: Tensor<'_>) -> Result<[Tensor<'_>; 3]> {
    let x = x.float()?.widened()?;
    let importer = x.importer;
    if importer.settings.keeps_integers && x.dtype() == DType::F32 && x.elements() > 0 {
        let RoundedRows { codes, scales, zeros } = importer.graph.borrow_mut().round_rows(x.value, 0)?;
        return Ok([codes, scales, zeros].map(|value| importer.tensor(value)));
    }
    let [low, high] =
        [Reduction::Min, Reduction::Max].map(|end| extreme(x, end, &Vec::from_iter(0..x.rank()))?.scalar());
    let low = low?.map(|low| low.min(0.0))?;
    let high = high?.map(|high| high.max(0.0))?;
    let scale = high.zip(low, |high, low| high.eq(low).select(high.number(1.0), (high - low) / 255.0))?;
    let zero = map([low, scale], DType::U8, |[low, scale]| (-low / scale).round())?;
    map([x, scale, zero], DType::U8, |[x, scale, zero]| (x / scale).round() + zero).map(|y| [y, scale, zero])
}

/// `steps`, rounded and moved by the zero point, in the type of that. It is one byte.
pub(super) fn rounded<'a>(steps: Tensor<'a>, zero: Tensor<'a>) -> Result<Tensor<'a>> {
    let codes = map([steps, zero.unsigned()?.code_as_float()?], DType::U8, |[steps, zero]| steps.round() + zero)?;
    if zero.dtype() == DType::I8 { codes.signed() } else { Ok(codes) }
}

/// The codes of `x`, for one `f32` scale and one zero point, which is a byte.
pub(super) fn quantised<'a>(x: Tensor<'a>, scale: Tensor<'a>, zero: Tensor<'a>) -> Result<Tensor<'a>> {
    let importer = x.importer;
    let [scale, zero] = [scale.scalar()?, zero.scalar()?];
    if zero.dtype() == DType::I8 {
        return quantised(x, scale, zero.unsigned()?)?.signed();
    }
    let has_these = |affine: &Affine<Tensor<'a>>| {
        let own_zero = affine.zero.map_or(Some(0.0), Tensor::only_code);
        let is_same_scale =
            scale.literal().is_some_and(|scale| scale > 0.0) && affine.scale.literal() == scale.literal();
        affine.codes.dtype() == DType::U8 && is_same_scale && own_zero.is_some() && own_zero == zero.only_code()
    };
    if let Some(affine) = x.affine().filter(has_these) {
        return Ok(affine.codes);
    }
    let steps = match x.note() {
        Some(Note::Joined(parts, axis)) => {
            let codes = parts.into_iter().map(|part| quantised(importer.tensor(part), scale, zero));
            return importer.concat(&codes.collect::<Result<Vec<_>>>()?, axis);
        }
        Some(Note::Scaled { sums, scales, biases }) => {
            let [scales, biases] =
                [scales, biases].map(|own| importer.tensor(own).zip(scale, |own, scale| own / scale));
            scaled_sums(importer.tensor(sums), scales?, biases?)?
        }
        // A division would take as long as all the rest of an epilogue. Those sums were rounded differently anyway.
        _ if importer.notes.is_after_product.get() => match scale.literal() {
            Some(scale) => x.map(|x| x * scale.recip())?,
            None => x.zip(scale.map(|scale| 1.0 / scale)?, |x, inverse| x * inverse)?,
        },
        _ => x.zip(scale, |x, scale| x / scale)?,
    };
    rounded(steps, zero)
}

/// `sums × scales + biases` as `f32`, for integer sums.
pub(super) fn scaled_sums<'a>(sums: Tensor<'a>, scales: Tensor<'a>, biases: Tensor<'a>) -> Result<Tensor<'a>> {
    let scaled = sums.then(|graph, sums| {
        graph.map_one(&[sums, scales.value, biases.value], DType::F32, |builder, x| {
            let sums = builder.cast(x[0], DType::F32);
            builder.push(Op::MulAdd, &[sums, x[1], x[2]])
        })
    });
    Ok(scaled?.noted(Note::Scaled { sums: sums.value, scales: scales.value, biases: biases.value }))
}

pub(super) fn quantise_linear<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.numeric()?;
    let scale = n.input(1)?.numeric()?;
    let zero = n.optional(2)?;
    let packed = n.maybe_int("output_dtype")?.and_then(crate::tensor::packed);
    let named = if packed.is_some() { packed.map(|(_, dtype)| dtype) } else { n.dtype("output_dtype")? };
    let dtype = zero.map(Tensor::dtype).or(named).unwrap_or(DType::U8);
    let bits = packed.map(|(bits, _)| bits).or(zero.and_then(Tensor::bits));
    let precision =
        n.dtype("precision")?.or(Some(scale.dtype())).filter(|&dtype| is_common_float(dtype)).unwrap_or(DType::F32);
    let sharing = sharing(n, x)?;
    let gives_bytes = matches!(dtype, DType::U8 | DType::I8) && bits.is_none();
    if gives_bytes && sharing == Sharing::All && [x.dtype(), scale.dtype(), precision] == [DType::F32; 3] {
        return quantised(x, scale, zero.map_or_else(|| zero_of(n, dtype), Ok)?);
    }
    let steps = map([x.cast(DType::F32)?, sharing.aligned(scale, x)?], precision, |[x, scale]| x / scale)?;
    let zero = zero.map_or_else(|| n.importer.full(DType::F32, &[], 0.0), |zero| sharing.aligned(zero, x))?;
    let saturates = n.flag("saturate", true)?;
    let quantised = map([steps, zero], dtype, |[steps, zero]| match bits {
        _ if dtype.is_fp8() && saturates => saturated(steps + zero, dtype),
        _ if !dtype.is_integer() => steps + zero,
        Some(bits) => {
            let [least, most] = dtype.bounds().map(|bound| (bound >> (8 - bits)) as f64);
            (steps.round() + zero).max(least).min(most)
        }
        None => steps.round() + zero,
    });
    Ok(quantised?.with_bits(bits))
}

/// The zero point that a node leaves out, for bytes of `dtype`.
pub(super) fn zero_of<'a>(n: &Node<'a>, dtype: DType) -> Result<Tensor<'a>> {
    n.importer.constant(tilewright_compiler::Type::new(dtype, &[]), vec![0])
}

/// The node that [`crate::quantise`] puts in place of an initializer.
pub(super) fn rounded_weights<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let shape = limits::sizes(&n.ints("shape")?.ok_or_else(|| missing("shape"))?)?;
    limits::check_shape(&shape)?;
    let bytes = if n.flag("rotated", false)? { Bits::Rotated } else { Bits::Eight };
    let bits = if n.int("bits", 8)? == 4 { Bits::Four } else { bytes };
    let format = WeightsFormat::own(bits, shape.iter().skip(1).product());
    let stored = StoredWeights { format, codes: n.input(0)?.value, scales: n.input(1)?.value, zeros: None };
    let weights = n.importer.build(|graph| graph.widen(stored, &shape))?.cast(n.dtype("to")?.unwrap_or(DType::F32))?;
    if n.flag("transposed", false)? { weights.transpose() } else { Ok(weights) }
}
