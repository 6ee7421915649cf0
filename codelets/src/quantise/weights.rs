//! The formats of quantised weights. A *row* holds the weights of one output.

use bytemuck::cast_slice_mut;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_simd};

use super::CHUNK_TERMS;

/// The code of four bits that stands for zero, unless another is given.
pub const NIBBLE_ZERO: f32 = 8.0;

/// Adding this rounds a small float to a whole number, which then sits in the low bits of the sum.
const WHOLE: f32 = 12_582_912.0;

/// The width of a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Bits {
    /// A byte.
    Eight,
    /// Half of a `u8`, of which the lower comes first.
    Four,
}

/// How Tilewright itself rounds weights. It is part of the format of weights files.
impl Bits {
    /// The type of the codes.
    pub fn dtype(self) -> DType {
        if self == Self::Eight { DType::I8 } else { DType::U8 }
    }

    /// The weights of a row of so many `terms` that share a scale.
    pub fn group(self, terms: usize) -> usize {
        if self == Self::Eight { terms.max(1) } else { CHUNK_TERMS }
    }

    /// The bytes of a row's codes. Nibbles fill whole groups.
    pub fn row_bytes(self, terms: usize) -> usize {
        if self == Self::Eight { terms } else { terms.next_multiple_of(CHUNK_TERMS) / 2 }
    }

    /// Rounds rows of so many `terms`. The scale of a group with an infinity or a NaN is NaN.
    pub fn round(self, cpu: Cpu, weights: &[f32], terms: usize, codes: &mut [u8], scales: &mut [f32]) {
        let group = self.group(terms);
        let groups = weights.chunks(terms).flat_map(|row| row.chunks(group));
        let targets = codes.chunks_mut(self.row_bytes(group)).zip(scales);
        with_simd!(cpu, |simd| for (weights, (codes, scale)) in groups.zip(targets) {
            *scale = self.round_group(weights, codes);
        });
    }

    #[inline(always)]
    fn round_group(self, weights: &[f32], codes: &mut [u8]) -> f32 {
        // The bits of magnitudes are ordered as their numbers, with NaN last.
        let largest = f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).fold(0, u32::max));
        let scale = match self {
            _ if !largest.is_finite() => f32::NAN,
            Self::Eight => largest / 127.0,
            // The codes reach one step further below zero than above, so the extreme weight gets that end.
            Self::Four if weights.contains(&-largest) => largest / NIBBLE_ZERO,
            Self::Four => -largest / NIBBLE_ZERO,
        };
        let divisor = if scale == 0.0 { 1.0 } else { scale };
        let steps =
            |weight: f32, least: f32, most: f32| ((weight / divisor).max(least).min(most) + WHOLE).to_bits() as u8;
        if self == Self::Eight {
            codes.iter_mut().zip(weights).for_each(|(code, &weight)| *code = steps(weight, -127.0, 127.0));
            return scale;
        }
        let mut nibbles = [NIBBLE_ZERO as u8; CHUNK_TERMS];
        for (nibble, &weight) in nibbles.iter_mut().zip(weights) {
            *nibble = nibble.wrapping_add(steps(weight, -8.0, 7.0));
        }
        codes.iter_mut().zip(nibbles.as_chunks().0).for_each(|(code, [low, high])| *code = low | high << 4);
        scale
    }
}

/// Operands: rows of `f32`, their codes and their scales.
#[derive(Debug, Serialize, Deserialize)]
pub struct RoundWeights {
    /// The format.
    pub bits: Bits,
    /// In a row.
    pub terms: usize,
}

impl Kernel for RoundWeights {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        self.bits.round(cpu, operands.read(0), self.terms, operands.write(1), operands.write(2));
        Ok(())
    }
}

/// `(code - zero) × scale`. Operands: rows of `f32`, their codes, their scales and perhaps their zero points.
#[derive(Debug, Serialize, Deserialize)]
pub struct WidenRows {
    /// The width of a code.
    pub bits: Bits,
    /// Whether bytes are `i8`.
    pub is_signed: bool,
    /// In a row.
    pub terms: usize,
    /// The bytes of a row's codes.
    pub row_bytes: usize,
    /// The terms that share a scale. With nibbles it is even.
    pub group: usize,
    /// Whether zero points are given. Otherwise they are 8 for nibbles, and 0 for bytes.
    pub has_zeros: bool,
}

impl Kernel for WidenRows {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let scales = operands.read::<f32>(2);
        let zeros = if self.has_zeros { operands.read::<f32>(3) } else { &[] };
        let usual_zero = if self.bits == Bits::Four { NIBBLE_ZERO } else { 0.0 };
        let group_bytes = if self.bits == Bits::Four { self.group / 2 } else { self.group };
        let results: &mut [f32] = cast_slice_mut(operands.write::<u8>(0));
        let rows = results.chunks_mut(self.terms).zip(operands.read::<u8>(1).chunks(self.row_bytes));
        let groups = rows.flat_map(|(results, codes)| results.chunks_mut(self.group).zip(codes.chunks(group_bytes)));
        with_simd!(cpu, |simd| for (index, (results, codes)) in groups.enumerate() {
            let zero = zeros.get(index).copied().unwrap_or(usual_zero);
            let scale = scales[index];
            let widened = |code: f32| (code - zero) * scale;
            match (self.bits, self.is_signed) {
                (Bits::Four, _) => {
                    for (term, result) in results.iter_mut().enumerate() {
                        *result = widened(f32::from(codes[term / 2] >> (4 * (term % 2)) & 0x0F));
                    }
                }
                (_, true) => {
                    results.iter_mut().zip(codes).for_each(|(result, &code)| *result = widened((code as i8).into()))
                }
                (_, false) => results.iter_mut().zip(codes).for_each(|(result, &code)| *result = widened(code.into())),
            }
        });
        Ok(())
    }
}
