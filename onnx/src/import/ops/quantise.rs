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
    "DequantizeLinear" => {
        let (x, scale) = (n.input(0)?.numeric()?, n.input(1)?.float()?);
        let steps = centred(x, n.optional(2)?.map(|zero| placed(n, zero, x)).transpose()?)?;
        map([steps, placed(n, scale, x)?], n.dtype("output_dtype")?.unwrap_or(scale.dtype()), |[steps, scale]| steps * scale)
    },
    "DynamicQuantizeLinear" => {
        let x = n.input(0)?.float()?.widened()?;
        let [low, high] = [Reduction::Min, Reduction::Max].map(|end| extreme(x, end, &Vec::from_iter(0..x.rank()))?.scalar());
        let (low, high) = (low?.map(|low| low.min(0.0))?, high?.map(|high| high.max(0.0))?);
        let scale = high.zip(low, |high, low| high.eq(low).select(high.number(1.0), (high - low) / 255.0))?;
        let zero = map([low, scale], DType::U8, |[low, scale]| (-low / scale).round())?;
        map([x, scale, zero], DType::U8, |[x, scale, zero]| (x / scale).round() + zero).map(|y| vec![y, scale, zero])
    },
    "MatMulInteger" => integer_product(n, [0, 1], [2, 3]),
    "QLinearMatMul" => {
        let sums = integer_product(n, [0, 3], [2, 5])?;
        requantised(n, sums, [by_rows(n.input(1)?)?, n.input(4)?])
    },
    "ConvInteger" => integer_conv(n, [0, 1], [2, 3]),
    "QLinearConv" => {
        let sums = integer_conv(n, [0, 3], [2, 5])?;
        let sums = n.optional(8)?.map_or(Ok(sums), |bias| sums.zip(bias.along(1, sums.rank())?, |sum, bias| sum + bias))?;
        requantised(n, sums, [n.input(1)?.scalar()?, n.input(4)?.along(1, sums.rank())?])
    },
    "Pack" => pack(n),
    "Unpack" => unpack(n),
}

/// So many products of two differences of bytes have a sum that an `f32` holds exactly.
const EXACT_TERMS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

/// A scale or a zero point for the whole tensor, for an axis or for blocks, shaped so that it meets `x`.
fn placed<'a>(n: &Node<'a>, parameter: Tensor<'a>, x: Tensor<'a>) -> Result<Tensor<'a>> {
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

/// As `f32`, less the zero point.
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
    let (x, scale, zero) = (n.input(0)?.numeric()?, n.input(1)?.numeric()?, n.optional(2)?);
    let packed = n.maybe_int("output_dtype")?.and_then(crate::tensor::packed);
    let named = if packed.is_some() { packed.map(|(_, dtype)| dtype) } else { n.dtype("output_dtype")? };
    let dtype = zero.map(Tensor::dtype).or(named).unwrap_or(DType::U8);
    let bits = packed.map(|(bits, _)| bits).or(zero.and_then(Tensor::bits));
    let precision =
        n.dtype("precision")?.or(Some(scale.dtype())).filter(|&dtype| is_common_float(dtype)).unwrap_or(DType::F32);
    let steps = map([x.cast(DType::F32)?, placed(n, scale, x)?], precision, |[x, scale]| x / scale)?;
    let zero = zero.map_or_else(|| n.importer.full(DType::F32, &[], 0.0), |zero| placed(n, zero, x))?;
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
    let (scale, zero) = (n.input(6)?.float()?.scalar()?, n.input(7)?.integer()?.scalar()?);
    let factor = map([first.float()?, second, scale], DType::F32, |[first, second, scale]| first * second / scale)?;
    map([factor, sums, zero], zero.dtype(), |[factor, sum, zero]| (factor * sum).round() + zero)?.shaped(&sums.shape())
}

/// A vector of the left side's has a number for each row.
fn by_rows(parameter: Tensor<'_>) -> Result<Tensor<'_>> {
    if parameter.elements() == 1 { parameter.scalar() } else { parameter.along(0, 2) }
}

fn bytes<'a>(n: &Node<'a>, index: usize) -> Result<Tensor<'a>> {
    match n.input(index)? {
        x if matches!(x.dtype(), DType::U8 | DType::I8) => Ok(x),
        x => fail!(Graph, "it needs i8 or u8, not {}", x.ty()),
    }
}

/// The `i32` total of what `part` gives for each run of at most `each` of so many terms.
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
    let a = centred(bytes(n, sides[0])?, n.optional(zeros[0])?.map(by_rows).transpose()?)?;
    matmul(a, centred(bytes(n, sides[1])?, n.optional(zeros[1])?)?, |a, b| {
        let (columns, rows) = (a.at_least(2)?.rank() - 1, b.at_least(2)?.rank() - 2);
        in_parts(n, a.size(columns).max(b.size(rows)), EXACT_TERMS, |terms| {
            let right = b.slice(rows, terms.clone())?.value;
            a.slice(columns, terms)?.then(|graph, left| graph.matmul(left, right, DType::F32, DType::F32))
        })
    })
}

fn integer_conv<'a>(n: &Node<'a>, sides: [usize; 2], zeros: [usize; 2]) -> Result<Tensor<'a>> {
    let (x, weights, groups) = (bytes(n, sides[0])?, bytes(n, sides[1])?, n.count("group", Some(1))?);
    let (windows, x) = (
        windows(n, x, weights)?,
        centred(x, n.optional(zeros[0])?.map(Tensor::scalar).transpose()?)?.divide(1, groups)?,
    );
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

/// The radix of the codes, how many make a group, and the bits of a group.
fn packing(n: &Node<'_>) -> Result<(i64, usize, usize)> {
    let (radix, count) = match n.maybe_int("bits")? {
        Some(bits) => (1 << bits.clamp(0, 9), 1),
        None => (n.int("radix", 0)?, n.count("group_size", None)?),
    };
    match radix.checked_pow(count as u32) {
        Some(codes) if (2..=256).contains(&radix) => Ok((radix, count, (codes - 1).ilog2() as usize + 1)),
        _ => fail!(Graph, "groups of {count} codes below {radix} cannot be packed"),
    }
}

/// The numbers whose `count` digits follow one another in rows, from the lowest.
fn joined(digits: Tensor<'_>, radix: i64, count: usize) -> Result<Tensor<'_>> {
    let (last, numbers) = (digits.rank() - 1, digits.size(digits.rank() - 1).div_ceil(count));
    let digits = digits
        .pad_with(last, [0, numbers * count - digits.size(last)], 0.0)?
        .regroup(last..last + 1, &[numbers, count])?;
    let values = digits.importer.table(&[count], |place| radix.pow(place as u32))?;
    values.zip(digits, |value, digit| value * digit)?.sum(&[last + 1])?.at(last + 1, 0)
}

/// The reverse of [`joined`].
fn parted(numbers: Tensor<'_>, radix: i64, count: usize) -> Result<Tensor<'_>> {
    let (rank, values) = (numbers.rank(), numbers.importer.table(&[count], |place| radix.pow(place as u32))?);
    let digits = map([numbers.unsqueeze(rank)?, values], DType::I64, |[number, value]| {
        (number.to(DType::I64) / value).remainder(radix as f64)
    });
    digits?.merge(rank - 1..rank + 1)
}

fn pack<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let (x, (radix, count, bits), word) = (bytes(n, 0)?, packing(n)?, n.dtype("output_type")?.unwrap_or(DType::U8));
    if !matches!(word, DType::U8 | DType::U32) {
        fail!(Graph, "it packs into u8 or u32, not {word}");
    }
    let (axis, last) = (x.axis(n.int("axis", -1)?)?, x.rank() - 1);
    joined(parted(joined(x.move_axis(axis, last)?, radix, count)?, 2, bits)?, 2, 8 * word.bytes())?
        .cast(word)?
        .move_axis(last, axis)
}

fn unpack<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let (x, (radix, count, bits), length) =
        (n.input(0)?.integer()?, packing(n)?, limits::size(n.input(1)?.one_integer()?)?);
    let (axis, last) = (x.axis(n.int("axis", -1)?)?, x.rank() - 1);
    let stream = parted(x.move_axis(axis, last)?, 2, 8 * x.dtype().bytes().min(4))?
        .slice(last, 0..length.div_ceil(count) * bits)?;
    parted(joined(stream, 2, bits)?, radix, count)?.slice(last, 0..length)?.cast(DType::U8)?.move_axis(last, axis)
}
