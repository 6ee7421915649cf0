//! Rounds activations to bytes at run time, with scales that come from the activations themselves.
//!
//! An infinity or a NaN makes its scale NaN, and so reaches the results.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Bytes, MAX_LANES, Simd, max_lanes};
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

use super::rotation::rotate_into;

/// The terms of a row that share a scale in [`RoundChunks`].
pub const CHUNK_TERMS: usize = 32;
/// A chunk's codes, its scale, and the negated sum of its codes as an `f32`.
pub const CHUNK_BYTES: usize = CHUNK_TERMS + 2 * size_of::<f32>();

/// The least and the greatest of `values` and zero. Both are NaN unless all values are finite.
#[inline(always)]
fn range<S: Simd>(simd: S, values: &[f32]) -> [f32; 2] {
    const CHAINS: usize = 4;
    let zero = simd.splat(0.0);
    let [mut least, mut most, mut probe] = [[zero; CHAINS]; 3];
    macro_rules! take {
        ($chain:expr, $values:expr) => {{
            let vector = simd.load($values);
            least[$chain] = simd.min(least[$chain], vector);
            most[$chain] = simd.max(most[$chain], vector);
            probe[$chain] = simd.mul_add(vector, zero, probe[$chain]);
        }};
    }
    let blocks = values.chunks_exact(CHAINS * S::LANES);
    for values in blocks.remainder().chunks(S::LANES) {
        take!(0, values);
    }
    for block in blocks {
        for chain in 0..CHAINS {
            take!(chain, &block[chain * S::LANES..]);
        }
    }
    for chain in 1..CHAINS {
        least[0] = simd.min(least[0], least[chain]);
        most[0] = simd.max(most[0], most[chain]);
        probe[0] = simd.add(probe[0], probe[chain]);
    }
    if simd.any(simd.not(simd.equal(probe[0], zero))) {
        return [f32::NAN; 2];
    }
    [-simd.first(max_lanes(simd, simd.sub(zero, least[0]))), simd.first(max_lanes(simd, most[0]))]
}

/// The codes of the first `values`.
#[inline(always)]
fn rounded<S: Simd>(simd: S, values: &[f32], scale: f32, zero: u8) -> S::Vector {
    let steps = simd.div(simd.load(values), simd.splat(scale));
    let steps = simd.min(simd.max(steps, simd.splat(-f32::from(zero))), simd.splat(f32::from(u8::MAX - zero)));
    simd.bits_add(simd.float_to_int(steps), simd.splat_bits(zero.into()))
}

/// Finds the range of part of a row that several tiles share. Operands: the values, and their least and greatest.
#[derive(Debug, Serialize, Deserialize)]
pub struct FindRanges;

impl Kernel for FindRanges {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let values = operands.read(0);
        operands.write(1).copy_from_slice(&with_simd!(cpu, |simd| range(simd, values)));
        Ok(())
    }
}

/// Rounds each row to `u8`, with a scale and a zero point that cover its range and zero, as ONNX's
/// `DynamicQuantizeLinear` does for a whole tensor.
///
/// Operands: the rows, their codes, their scales, their zero points, and the results of [`FindRanges`]. With any of the
/// latter, it has part of one row, and only one part has room for the scale and the zero point. If there
/// is a sixth operand, it is scratch for one row, and rows are [rotated](super::ROTATED_TERMS) first.
#[derive(Debug, Serialize, Deserialize)]
pub struct RoundRows {
    /// The elements that it has of a row.
    pub length: usize,
}

impl Kernel for RoundRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        with_simd!(cpu, |simd| self.round(simd, operands));
        Ok(())
    }
}

impl RoundRows {
    #[inline(always)]
    fn round<S: Bytes>(&self, simd: S, operands: &Operands<'_>) {
        let rows = operands.read::<f32>(0).chunks(self.length).zip(operands.write::<u8>(1).chunks_mut(self.length));
        let mut parameters = operands.write::<f32>(2).iter_mut().zip(operands.write::<u8>(3));
        let ranges = operands.read::<f32>(4);
        let mut scratch = (operands.count() > 5).then(|| operands.write::<f32>(5));
        for (mut row, codes) in rows {
            if let Some(scratch) = &mut scratch {
                row = rotate_into(simd, row, scratch);
            }
            let [least, most] = range(simd, if ranges.is_empty() { row } else { ranges });
            let scale = if least == most { 1.0 } else { (most - least) / 255.0 };
            let zero = (-least / scale).round_ties_even() as u8;
            if let Some((own_scale, own_zero)) = parameters.next() {
                *own_scale = scale;
                *own_zero = zero;
            }
            let mut pairs = row.chunks_exact(2 * S::LANES);
            let mut targets = codes.chunks_exact_mut(2 * S::LANES);
            for (values, codes) in pairs.by_ref().zip(&mut targets) {
                simd.store_two_u8(
                    [rounded(simd, values, scale, zero), rounded(simd, &values[S::LANES..], scale, zero)],
                    codes,
                );
            }
            for (values, codes) in pairs.remainder().chunks(S::LANES).zip(targets.into_remainder().chunks_mut(S::LANES))
            {
                simd.store_u8(rounded(simd, values, scale, zero), codes);
            }
        }
    }
}

/// Rounds each [`CHUNK_TERMS`] of a row to `i8` with a scale of their own, for a product with nibbles.
///
/// A word of nibbles has eight terms, of which the even ones are the lower halves of its bytes. So of each eight codes,
/// the even ones come first. Operands: the rows, and their chunks.
#[derive(Debug, Serialize, Deserialize)]
pub struct RoundChunks {
    /// The terms of a row. Zeros fill its last chunk.
    pub terms: usize,
}

impl Kernel for RoundChunks {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let rows = operands.read::<f32>(0).chunks(self.terms);
        let targets = operands.write::<u8>(1).as_chunks_mut().0.chunks_mut(self.terms.div_ceil(CHUNK_TERMS));
        with_simd!(cpu, |simd| for (row, chunks) in rows.zip(targets) {
            let (whole, rest) = row.as_chunks();
            let mut last = [0.0; CHUNK_TERMS];
            last[..rest.len()].copy_from_slice(rest);
            for (index, chunk) in chunks.iter_mut().enumerate() {
                round_chunk(simd, whole.get(index).unwrap_or(&last), chunk);
            }
        });
        Ok(())
    }
}

#[inline(always)]
fn round_chunk<S: Bytes>(simd: S, values: &[f32; CHUNK_TERMS], chunk: &mut [u8; CHUNK_BYTES]) {
    // The bits of magnitudes are ordered as their numbers, with NaN last.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let scale = if largest.is_finite() { largest / 127.0 } else { f32::NAN };
    let inverse = simd.splat(if scale.is_normal() { scale.recip() } else { 0.0 });
    let mut codes = [0u64; CHUNK_TERMS / 8];
    let mut sums = simd.splat(0.0);
    for (values, codes) in values.chunks_exact(2 * S::LANES).zip(codes.chunks_exact_mut(2 * S::LANES / 8)) {
        let mut vectors = [simd.load(values), simd.load(&values[S::LANES..])];
        for vector in &mut vectors {
            let steps = simd.float_to_int(simd.mul(*vector, inverse));
            sums = simd.bits_add(sums, steps);
            *vector = simd.bits_and(steps, simd.splat_bits(0xFF));
        }
        simd.store_two_u8(vectors, bytemuck::cast_slice_mut(codes));
    }
    let mut lanes = [0.0; MAX_LANES];
    simd.store(sums, &mut lanes);
    let sum = lanes[..S::LANES].iter().map(|lane| lane.to_bits() as i32).fold(0, i32::wrapping_sub);
    for (target, eight) in chunk.as_chunks_mut().0.iter_mut().zip(codes) {
        *target = evens_first(eight).to_le_bytes();
    }
    chunk[CHUNK_TERMS..].copy_from_slice(bytemuck::cast_slice(&[scale, sum as f32]));
}

/// Eight bytes in the order 0, 2, 4, 6, 1, 3, 5, 7.
#[inline(always)]
fn evens_first(bytes: u64) -> u64 {
    // Swaps the bits of `mask` with those that are `distance` higher.
    let swap = |bytes: u64, mask: u64, distance: u32| {
        let differences = (bytes ^ bytes >> distance) & mask;
        bytes ^ differences ^ differences << distance
    };
    swap(swap(bytes, 0x0000_FF00_0000_FF00, 8), 0x0000_0000_FFFF_0000, 16)
}
