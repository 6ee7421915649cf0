//! Weights of two, four or eight bits, in blocks that each have a scale.

use tilewright_codelets::expr::BitOp;
use tilewright_compiler::ops::quantised::{Bits, StoredWeights, WeightsFormat};

use super::fused::biased;
use crate::import::ops::prelude::*;
use crate::import::ops::product::matmul;
use crate::import::quantised::{Affine, Sharing};

table! {
    n;
    "MatMulNBits" => matmul_of_blocks(n),
    "GatherBlockQuantized" => gather_blocks(n),
}

/// The `accuracy_level` that lets the left side be rounded to bytes.
const BYTES_SUFFICE: i64 = 4;

fn bits_of(n: &Node<'_>) -> Result<usize> {
    match n.int("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits as usize),
        bits => fail!(Graph, "`bits` is {bits}, but must be 2, 4 or 8"),
    }
}

/// The first `count` codes along the last axis of `packed`, each in a byte of its own. The lowest bits come first.
fn unpacked(packed: Tensor<'_>, bits: usize, count: usize) -> Result<Tensor<'_>> {
    let rank = packed.at_least(1)?.rank();
    if packed.dtype() != DType::U8 || packed.size(rank - 1) != (count * bits).div_ceil(8) {
        fail!(Graph, "rows of {count} codes of {bits} bits cannot be {}", packed.ty());
    }
    if bits == 8 {
        return Ok(packed);
    }
    let shifts = packed.importer.table(&[8 / bits], |place| (place * bits) as u8)?;
    let mask = f64::from((1 << bits) - 1);
    let codes = packed
        .unsqueeze(rank)?
        .zip(shifts, |byte, shift| byte.bits(BitOp::ShiftRight, shift).bits(BitOp::And, mask))?;
    codes.merge(rank - 1..rank + 1)?.slice(rank - 1, 0..count)
}

/// `x` as a matrix of so many `rows`.
fn in_rows(x: Tensor<'_>, rows: usize) -> Result<Tensor<'_>> {
    x.reshape(&[rows, x.elements() / rows])
}

fn matmul_of_blocks<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let importer = n.importer;
    let a = n.input(0)?.float()?;
    let terms = n.count("K", None)?;
    let rows = n.count("N", None)?;
    let bits = bits_of(n)?;
    let group = n.count("block_size", None)?;
    limits::check_shape(&[rows, terms.max(group)])?;
    if !group.is_power_of_two() || group < 16 {
        fail!(Graph, "`block_size` is {group}, but must be a power of two from 16 on");
    }
    if n.int("weight_prepacked", 0)? != 0 {
        fail!(Graph, "its weights have been packed for a GPU: quantise the model without `weight_prepacked`");
    }
    let groups = terms.div_ceil(group);
    let per_group = |x: Tensor<'a>| in_rows(x, rows)?.shaped(&[rows, groups])?.cast(DType::F32);
    let scales = per_group(n.input(2)?.float()?)?;
    let middle = || importer.full(DType::F32, &[rows, groups], f64::from(1 << (bits - 1)));
    let zeros = match n.optional(3)? {
        Some(packed) if packed.dtype() == DType::U8 => {
            Some(per_group(unpacked(in_rows(packed, rows)?, bits, groups)?)?)
        }
        Some(floats) => Some(per_group(floats.float()?)?),
        None if bits == 4 => None,
        None => Some(middle()?),
    };
    let packed = in_rows(n.input(1)?, rows)?;
    let bytes = || unpacked(packed, bits, groups * group)?.slice(1, 0..terms);

    let weights = if let Some(group_of_term) = n.optional(4)? {
        let picked = |parameters: Tensor<'a>| parameters.gather(1, group_of_term.at_least(1)?.slice(0, 0..terms)?);
        let operands = [bytes()?, picked(zeros.map_or_else(middle, Ok)?)?, picked(scales)?];
        map(operands, DType::F32, |[code, zero, scale]| (code.to(DType::F32) - zero) * scale)?
    } else {
        let (bits, codes) = if bits == 4 { (Bits::Four, packed) } else { (Bits::Eight, bytes()?) };
        let format = WeightsFormat { bits, group, rounds_inputs: n.int("accuracy_level", 0)? == BYTES_SUFFICE };
        let stored =
            StoredWeights { format, codes: codes.value, scales: scales.value, zeros: zeros.map(|zeros| zeros.value) };
        importer.build(|graph| graph.widen(stored, &[rows, terms]))?
    };
    let sums =
        matmul(a, weights.transpose()?, |a, b| a.then(|graph, a| graph.matmul(a, b.value, DType::F32, DType::F32)))?;
    biased(sums, n.optional(5)?)?.cast(a.dtype())
}

/// It widens only what it has picked.
fn gather_blocks<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let data = n.input(0)?.integer()?.at_least(1)?;
    let indices = n.input(1)?.integer()?;
    let gather_axis = data.axis(n.int("gather_axis", 0)?)?;
    let block_axis = data.axis(n.int("quantize_axis", 1)?)?;
    let size = n.count("block_size", Some(128))?;
    let last = data.rank() - 1;
    let is_packed = data.bits().is_none();
    let bits = if is_packed { bits_of(n)? } else { 8 };
    if is_packed && (data.dtype() != DType::U8 || gather_axis == last || block_axis != last) {
        fail!(Graph, "{} must hold 4-bit integers, or `u8` with blocks along the last axis", data.ty());
    }
    let mut shape = data.shape();
    shape[last] *= 8 / bits;
    let length = shape[block_axis];
    shape[block_axis] = length.div_ceil(size);

    let is_within_block = gather_axis == block_axis;
    let picked = |parameters: Tensor<'a>| match is_within_block {
        true => parameters
            .repeat_each(block_axis, size.min(length))?
            .slice(block_axis, 0..length)?
            .gather(gather_axis, indices),
        false => parameters.gather(gather_axis, indices),
    };
    let widened = |x: Tensor<'a>, count: usize| if is_packed { unpacked(x, bits, count) } else { Ok(x) };
    let codes = widened(data.gather(gather_axis, indices)?, length)?;
    let scale = picked(n.input(2)?.float()?.shaped(&shape)?)?;
    let zero = match n.optional(3)? {
        Some(zeros) if is_packed => Some(widened(picked(zeros.at_least(last + 1)?)?, shape[last])?),
        Some(zeros) => Some(picked(zeros.shaped(&shape)?)?),
        None => is_packed.then(|| n.importer.table(&[], |_| 1u8 << (bits - 1))).transpose()?,
    };
    let sharing = match block_axis {
        _ if codes.rank() == 0 => Sharing::All,
        _ if is_within_block => Sharing::Blocks { axis: 0, size: 1 },
        axis if axis < gather_axis => Sharing::Blocks { axis, size },
        axis => Sharing::Blocks { axis: axis + indices.rank() - 1, size },
    };
    Affine { codes, scale, zero, sharing }.floats(scale.dtype())
}
