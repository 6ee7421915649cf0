//! The formats of quantised weights. A *row* holds the weights of one output.

use bytemuck::cast_slice_mut;
use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_simd};

use super::rotation::{rotate_into, rotated};
use super::{CHUNK_TERMS, ROTATED_TERMS};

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
    /// A byte, for a row that has been [rotated](super::ROTATED_TERMS). Its scale also keeps the sum of each two
    /// neighbours within a byte, so that no instruction saturates on them.
    Rotated,
}

/// How Tilewright itself rounds weights. It is part of the format of weights files.
impl Bits {
    /// The type of the codes.
    pub fn dtype(self) -> DType {
        if self == Self::Four { DType::U8 } else { DType::I8 }
    }

    /// The weights of a row of so many `terms` that share a scale.
    pub fn group(self, terms: usize) -> usize {
        if self == Self::Four { CHUNK_TERMS } else { terms.max(1) }
    }

    /// The bytes of a row's codes. Nibbles fill whole groups.
    pub fn row_bytes(self, terms: usize) -> usize {
        if self == Self::Four { terms.next_multiple_of(CHUNK_TERMS) / 2 } else { terms }
    }

    /// Rounds rows of so many `terms`. The scale of a group with an infinity or a NaN is NaN.
    pub fn round(self, cpu: Cpu, weights: &[f32], terms: usize, codes: &mut [u8], scales: &mut [f32]) {
        let group = self.group(terms);
        let groups = weights.chunks(terms).flat_map(|row| row.chunks(group));
        let targets = codes.chunks_mut(self.row_bytes(group)).zip(scales);
        with_simd!(cpu, |simd| for (weights, (codes, scale)) in groups.zip(targets) {
            *scale = if self == Self::Rotated {
                round_rotated(simd, weights, codes)
            } else {
                self.round_group(weights, codes)
            };
        });
    }

    #[inline(always)]
    fn round_group(self, weights: &[f32], codes: &mut [u8]) -> f32 {
        let largest = largest_size(weights.iter().copied());
        let scale = match self {
            _ if !largest.is_finite() => f32::NAN,
            Self::Eight | Self::Rotated => largest / 127.0,
            // The codes reach one step further below zero than above, so the extreme weight gets that end.
            Self::Four if weights.contains(&-largest) => largest / NIBBLE_ZERO,
            Self::Four => -largest / NIBBLE_ZERO,
        };
        if self != Self::Four {
            round_bytes(weights, scale, codes);
            return scale;
        }
        let mut nibbles = [NIBBLE_ZERO as u8; CHUNK_TERMS];
        for (nibble, &weight) in nibbles.iter_mut().zip(weights) {
            *nibble = nibble.wrapping_add(steps(weight, scale, -8.0, 7.0));
        }
        codes.iter_mut().zip(nibbles.as_chunks().0).for_each(|(code, [low, high])| *code = low | high << 4);
        scale
    }
}

/// It is NaN if any of them is: the bits of magnitudes are ordered as their numbers, with NaN last.
#[inline(always)]
fn largest_size(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).fold(0, u32::max))
}

#[inline(always)]
fn steps(weight: f32, scale: f32, least: f32, most: f32) -> u8 {
    let divisor = if scale == 0.0 { 1.0 } else { scale };
    ((weight / divisor).max(least).min(most) + WHOLE).to_bits() as u8
}

#[inline(always)]
fn round_bytes(weights: &[f32], scale: f32, codes: &mut [u8]) {
    codes.iter_mut().zip(weights).for_each(|(code, &weight)| *code = steps(weight, scale, -127.0, 127.0));
}

/// Gives the scale. A kernel may not allocate, so each block is rotated twice.
#[inline(always)]
fn round_rotated<S: Simd>(simd: S, row: &[f32], codes: &mut [u8]) -> f32 {
    let mut buffer = [0.0; ROTATED_TERMS];
    let mut largest = 0.0;
    for block in row.chunks(ROTATED_TERMS) {
        let block = rotate_into(simd, block, &mut buffer[..block.len()]);
        let pairs = block.as_chunks().0.iter().map(|[a, b]| a + b);
        largest = largest_size([largest, largest_size(pairs), largest_size(block.iter().copied())].into_iter());
    }
    let scale = if largest.is_finite() { largest / 127.0 } else { f32::NAN };
    for (block, codes) in row.chunks(ROTATED_TERMS).zip(codes.chunks_mut(ROTATED_TERMS)) {
        round_bytes(rotate_into(simd, block, &mut buffer[..block.len()]), scale, codes);
    }
    scale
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
                    let (pairs, odd) = results.as_chunks_mut();
                    for (pair, code) in pairs.iter_mut().zip(codes) {
                        *pair = [widened(f32::from(code & 0x0F)), widened(f32::from(code >> 4))];
                    }
                    if let [last] = odd {
                        *last = widened(f32::from(codes[pairs.len()] & 0x0F));
                    }
                }
                (_, true) => {
                    results.iter_mut().zip(codes).for_each(|(result, &code)| *result = widened((code as i8).into()))
                }
                (_, false) => results.iter_mut().zip(codes).for_each(|(result, &code)| *result = widened(code.into())),
            }
            if self.bits == Bits::Rotated {
                for block in results.as_chunks_mut().0 {
                    *block = rotated(simd, block);
                }
            }
        });
        Ok(())
    }
}
