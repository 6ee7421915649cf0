//! The Hadamard transform of each block of a row, which spreads a large element over its whole block.
//!
//! It is orthonormal and its own inverse. So two rows keep their product if both are rotated, and then suffer far less
//! from sharing one scale. Every instruction set adds in the same order, and gets the same bits.
#![allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.

use tilewright_runtime::simd::Simd;

/// The elements that are rotated together. Those after a row's last whole block stay as they are.
pub const ROTATED_TERMS: usize = 64;
/// The most vectors that a block takes.
const VECTORS: usize = ROTATED_TERMS / 4;

#[inline(always)]
pub(super) fn rotated<S: Simd>(simd: S, source: &[f32; ROTATED_TERMS]) -> [f32; ROTATED_TERMS] {
    let count = ROTATED_TERMS / S::LANES;
    let factor = simd.splat(1.0 / ROTATED_TERMS.isqrt() as f32);
    let mut vectors = [factor; VECTORS];
    for index in 0..count {
        vectors[index] = simd.mul(simd.load(&source[index * S::LANES..]), factor);
    }
    // Each stage pairs the elements whose positions differ in one bit, from the highest down.
    for stage in (1..count.ilog2()).rev() {
        for index in 0..count {
            if index >> stage & 1 == 0 {
                let (a, b) = (vectors[index], vectors[index + (1 << stage)]);
                vectors[index] = simd.add(a, b);
                vectors[index + (1 << stage)] = simd.sub(a, b);
            }
        }
    }
    // Within two vectors, interleaving makes the next bit the highest, and in the end restores the order.
    let mut target = [0.0; ROTATED_TERMS];
    for pair in 0..count / 2 {
        let (mut a, mut b) = (vectors[2 * pair], vectors[2 * pair + 1]);
        for _ in 0..=S::LANES.ilog2() {
            (a, b) = simd.interleave(simd.add(a, b), simd.sub(a, b));
        }
        simd.store(a, &mut target[2 * pair * S::LANES..]);
        simd.store(b, &mut target[(2 * pair + 1) * S::LANES..]);
    }
    target
}

/// Fills `target`, which has the length of `row`, and gives it.
#[inline(always)]
pub(super) fn rotate_into<'a, S: Simd>(simd: S, row: &[f32], target: &'a mut [f32]) -> &'a [f32] {
    let ((blocks, rest), (targets, target_rest)) = (row.as_chunks(), target.as_chunks_mut());
    for (block, target) in blocks.iter().zip(targets) {
        *target = rotated(simd, block);
    }
    target_rest.copy_from_slice(rest);
    target
}
