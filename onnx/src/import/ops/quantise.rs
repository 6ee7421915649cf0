//! Quantised tensors. Their products are exact, and are taken by the kernels for floats.

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::conv::Method;

use super::conv::{convolve, windows};
use super::element::saturated;
use super::prelude::*;
use super::product::matmul;
use super::reduce::extreme;

table! {
    n;
    "QuantizeLinear" => quantise_linear(n),
    "DequantizeLinear" => dequantise_linear(n),
    "DynamicQuantizeLinear" => quantise_dynamically(n),
    "MatMulInteger" => integer_product(n, [0, 1], [2, 3]),
    "QLinearMatMul" => quantised_matmul(n),
    "ConvInteger" => integer_conv(n, [0, 1], [2, 3]),
    "QLinearConv" => quantised_conv(n),
    "Pack" => pack(n),
    "Unpack" => unpack(n),
}

/// The most products of two centred bytes whose sum an `f32` always holds exactly.
const EXACT_TERMS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

fn dequantise_linear<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.numeric()?;
    let scale = n.input(1)?.float()?;
    let steps = centred(x, n.optional(2)?.map(|zero| aligned_parameter(n, zero, x)).transpose()?)?;
    let dtype = n.dtype("output_dtype")?.unwrap_or(scale.dtype());
    map([steps, aligned_parameter(n, scale, x)?], dtype, |[steps, scale]| steps * scale)
}

/// Quantises to `u8`, with a scale and a zero point that cover the range of the data and zero.
fn quantise_dynamically<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let x = n.input(0)?.float()?.widened()?;
    let [low, high] =
        [Reduction::Min, Reduction::Max].map(|end| extreme(x, end, &Vec::from_iter(0..x.rank()))?.scalar());
    let low = low?.map(|low| low.min(0.0))?;
    let high = high?.map(|high| high.max(0.0))?;
    let scale = high.zip(low, |high, low| high.eq(low).select(high.number(1.0), (high - low) / 255.0))?;
    let zero = map([low, scale], DType::U8, |[low, scale]| (-low / scale).round())?;
    map([x, scale, zero], DType::U8, |[x, scale, zero]| (x / scale).round() + zero).map(|y| vec![y, scale, zero])
}

fn quantised_matmul<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sums = integer_product(n, [0, 3], [2, 5])?;
    requantised(n, sums, [per_row(n.input(1)?)?, n.input(4)?])
}

fn quantised_conv<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let sums = integer_conv(n, [0, 3], [2, 5])?;
    let sums = n.optional(8)?.map_or(Ok(sums), |bias| sums.zip(bias.along(1, sums.rank())?, |sum, bias| sum + bias))?;
    requantised(n, sums, [n.input(1)?.scalar()?, n.input(4)?.along(1, sums.rank())?])
}

/// Shapes a scale or a zero point so that it broadcasts to `x`. It may be for the whole tensor, an axis or blocks.
fn aligned_parameter<'a>(n: &Node<'a>, parameter: Tensor<'a>, x: Tensor<'a>) -> Result<Tensor<'a>> {
    let block = limits::size(n.int("block_size", 0)?)?;
    if parameter.elements() == 1 {
        return parameter.scalar();
    }
    let axis = x.axis(n.int("axis", 1)?)?;
    if block == 0 {
        return parameter.shaped(&[x.size(axis)])?.along(axis, x.rank());
    }
    let mut shape = x.shape();
    shape[axis] = x.size(axis).div_ceil(block);
    parameter.shaped(&shape)?.repeat_each(axis, block.min(x.size(axis)))?.slice(axis, 0..x.size(axis))
}

/// Subtracts the zero point, and returns `f32`.
fn centred<'a>(x: Tensor<'a>, zero: Option<Tensor<'a>>) -> Result<Tensor<'a>> {
    let Some(zero) = zero else { return x.cast(DType::F32) };
    let difference =
        map(
            [x, zero.like(x)?],
            DType::F32,
            |[x, zero]| if x.dtype.is_integer() { x.to(DType::I64) - zero } else { x - zero },
        );
    difference?.shaped(&x.shape())
}

fn quantise_linear<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.numeric()?;
    let scale = n.input(1)?.numeric()?;
    let zero = n.optional(2)?;
    let packed = n.maybe_int("output_dtype")?.and_then(crate::tensor::packed);
    let named = if packed.is_some() { packed.map(|(_, dtype)| dtype) } else { n.dtype("output_dtype")? };
    let dtype = zero.map(Tensor::dtype).or(named).unwrap_or(DType::U8);
    let bits = packed.map(|(bits, _)| bits).or(zero.and_then(Tensor::bits));
    let precision =
        n.dtype("precision")?.or(Some(scale.dtype())).filter(|&dtype| is_common_float(dtype)).unwrap_or(DType::F32);
    let steps = map([x.cast(DType::F32)?, aligned_parameter(n, scale, x)?], precision, |[x, scale]| x / scale)?;
    let zero = zero.map_or_else(|| n.importer.full(DType::F32, &[], 0.0), |zero| aligned_parameter(n, zero, x))?;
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

/// The result of `QLinearMatMul` or `QLinearConv`, from its sums and its operands' scales.
fn requantised<'a>(n: &Node<'a>, sums: Tensor<'a>, [first, second]: [Tensor<'a>; 2]) -> Result<Tensor<'a>> {
    let scale = n.input(6)?.float()?.scalar()?;
    let zero = n.input(7)?.integer()?.scalar()?;
    let factor = map([first.float()?, second, scale], DType::F32, |[first, second, scale]| first * second / scale)?;
    map([factor, sums, zero], zero.dtype(), |[factor, sum, zero]| (factor * sum).round() + zero)?.shaped(&sums.shape())
}

/// Shapes a scale or a zero point of a product's left side: a vector has one number for each row.
fn per_row(parameter: Tensor<'_>) -> Result<Tensor<'_>> {
    if parameter.elements() == 1 { parameter.scalar() } else { parameter.along(0, 2) }
}

fn bytes<'a>(n: &Node<'a>, index: usize) -> Result<Tensor<'a>> {
    match n.input(index)? {
        x if matches!(x.dtype(), DType::U8 | DType::I8) => Ok(x),
        x => fail!(Graph, "it needs i8 or u8, not {}", x.ty()),
    }
}

/// Cuts a sum of `terms` into ranges of at most `each`, and adds what `part` gives for them in `i32`.
fn in_parts<'a>(
    n: &Node<'a>,
    terms: usize,
    each: usize,
    part: impl Fn(std::ops::Range<usize>) -> Result<Tensor<'a>>,
) -> Result<Tensor<'a>> {
    n.spend(terms / each)?;
    let first = part(0..each.min(terms))?.cast(DType::I32)?;
    (each..terms)
        .step_by(each)
        .try_fold(first, |total, start| total.zip(part(start..terms.min(start + each))?, |total, sum| total + sum))
}

fn integer_product<'a>(n: &Node<'a>, sides: [usize; 2], zeros: [usize; 2]) -> Result<Tensor<'a>> {
    let a = centred(bytes(n, sides[0])?, n.optional(zeros[0])?.map(per_row).transpose()?)?;
    matmul(a, centred(bytes(n, sides[1])?, n.optional(zeros[1])?)?, |a, b| {
        let columns = a.at_least(2)?.rank() - 1;
        let rows = b.at_least(2)?.rank() - 2;
        in_parts(n, a.size(columns).max(b.size(rows)), EXACT_TERMS, |terms| {
            let right = b.slice(rows, terms.clone())?.value;
            a.slice(columns, terms)?.then(|graph, left| graph.matmul(left, right, DType::F32, DType::F32))
        })
    })
}

fn integer_conv<'a>(n: &Node<'a>, sides: [usize; 2], zeros: [usize; 2]) -> Result<Tensor<'a>> {
    let x = bytes(n, sides[0])?;
    let weights = bytes(n, sides[1])?;
    let groups = n.count("group", Some(1))?;
    let windows = windows(n, x, weights)?;
    let x = centred(x, n.optional(zeros[0])?.map(Tensor::scalar).transpose()?)?.divide(1, groups)?;
    let weights = centred(weights, n.optional(zeros[1])?.map(|zero| zero.along(0, weights.rank())).transpose()?)?;
    let taps = limits::product(&weights.shape()[2..]);
    if taps > EXACT_TERMS {
        fail!(Graph, "the kernel has {taps} elements, and the limit for integers is {EXACT_TERMS}");
    }
    in_parts(n, x.size(2).max(weights.size(1)), EXACT_TERMS / taps, |channels| {
        // Winograd's method would round.
        let method = (taps > 1 && weights.size(1) > 1).then_some(Method::Direct);
        convolve(
            x.slice(2, channels.clone())?.merge(1..3)?,
            weights.slice(1, channels)?,
            groups,
            &windows,
            DType::F32,
            method,
        )
    })
}

/// How `Pack` and `Unpack` store codes: a group of them is one number, whose digits they are.
struct Packing {
    /// Each code is below this.
    radix: i64,
    /// The codes in a group.
    count: usize,
    /// The bits that a group takes.
    bits: usize,
}

fn packing(n: &Node<'_>) -> Result<Packing> {
    let (radix, count) = match n.maybe_int("bits")? {
        Some(bits) => (1 << bits.clamp(0, 9), 1),
        None => (n.int("radix", 0)?, n.count("group_size", None)?),
    };
    match radix.checked_pow(count as u32) {
        Some(codes) if (2..=256).contains(&radix) => {
            Ok(Packing { radix, count, bits: (codes - 1).ilog2() as usize + 1 })
        }
        _ => fail!(Graph, "groups of {count} codes below {radix} cannot be packed"),
    }
}

/// Combines each `count` digits along the last axis into a number. The least significant digit comes first.
fn from_digits(digits: Tensor<'_>, radix: i64, count: usize) -> Result<Tensor<'_>> {
    let last = digits.rank() - 1;
    let numbers = digits.size(digits.rank() - 1).div_ceil(count);
    let digits = digits
        .pad_with(last, [0, numbers * count - digits.size(last)], 0.0)?
        .regroup(last..last + 1, &[numbers, count])?;
    let values = digits.importer.table(&[count], |place| radix.pow(place as u32))?;
    values.zip(digits, |value, digit| value * digit)?.sum(&[last + 1])?.at(last + 1, 0)
}

/// The reverse of [`from_digits`].
fn to_digits(numbers: Tensor<'_>, radix: i64, count: usize) -> Result<Tensor<'_>> {
    let rank = numbers.rank();
    let values = numbers.importer.table(&[count], |place| radix.pow(place as u32))?;
    let digits = map([numbers.unsqueeze(rank)?, values], DType::I64, |[number, value]| {
        (number.to(DType::I64) / value).remainder(radix as f64)
    });
    digits?.merge(rank - 1..rank + 1)
}

fn pack<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = bytes(n, 0)?;
    let Packing { radix, count, bits } = packing(n)?;
    let word = n.dtype("output_type")?.unwrap_or(DType::U8);
    if !matches!(word, DType::U8 | DType::U32) {
        fail!(Graph, "it packs into u8 or u32, not {word}");
    }
    let axis = x.axis(n.int("axis", -1)?)?;
    let last = x.rank() - 1;
    let groups = from_digits(x.move_axis(axis, last)?, radix, count)?;
    let stream = to_digits(groups, 2, bits)?;
    from_digits(stream, 2, 8 * word.bytes())?.cast(word)?.move_axis(last, axis)
}

fn unpack<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.integer()?;
    let Packing { radix, count, bits } = packing(n)?;
    let length = limits::size(n.input(1)?.one_integer()?)?;
    let axis = x.axis(n.int("axis", -1)?)?;
    let last = x.rank() - 1;
    let stream = to_digits(x.move_axis(axis, last)?, 2, 8 * x.dtype().bytes().min(4))?
        .slice(last, 0..length.div_ceil(count) * bits)?;
    let groups = from_digits(stream, 2, bits)?;
    to_digits(groups, radix, count)?.slice(last, 0..length)?.cast(DType::U8)?.move_axis(last, axis)
}
