//! Counter-based random numbers: each depends only on a key and on its position.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

/// The finaliser of SplitMix64.
pub fn mix(state: u64) -> u64 {
    let state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}

/// The finaliser of MurmurHash3, whose 32-bit products vectorise.
#[inline(always)]
fn scramble(state: u32) -> u32 {
    let state = (state ^ state >> 16).wrapping_mul(0x85EB_CA6B);
    let state = (state ^ state >> 13).wrapping_mul(0xC2B2_AE35);
    state ^ state >> 16
}

/// How many consecutive positions share one derived key.
const SPAN: usize = 1 << 16;

/// Operands: `f32` results, which are multiples of 2⁻²⁴ from 0 to below 1, and an `i64` key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Uniform {
    /// The position in the tensor of the first result.
    pub first: usize,
    /// Whether a third operand holds the replica's index as a `u32`, so that each replica draws different numbers.
    pub has_replica: bool,
}

impl Kernel for Uniform {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let replica = if self.has_replica { u64::from(operands.read::<u32>(2)[0]) } else { 0 };
        let key = mix(operands.read::<u64>(1)[0]) ^ replica << 32;
        let mut results = operands.write::<f32>(0);
        let mut position = self.first;
        while !results.is_empty() {
            let (span, rest) = results.split_at_mut(results.len().min(SPAN - position % SPAN));
            let key = mix(key ^ (position / SPAN) as u64);
            let start = (position % SPAN) as u32;
            position += span.len();
            with_simd!(cpu, |_simd| {
                for (offset, result) in span.iter_mut().enumerate() {
                    let bits =
                        scramble(scramble((start + offset as u32) ^ key as u32).wrapping_add((key >> 32) as u32));
                    *result = (bits >> 8) as i32 as f32 / (1 << 24) as f32;
                }
            });
            results = rest;
        }
        Ok(())
    }
}
