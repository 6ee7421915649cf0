//! Codes of a few bits, packed into words.

use super::integer::bytes;
use super::prelude::*;

table! {
    n;
    "Pack" => pack(n),
    "Unpack" => unpack(n),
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
    let x = bytes(n.input(0)?)?;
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
