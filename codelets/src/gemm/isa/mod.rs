//! The micro-kernels, with a file for each instruction set.

mod avx2;
mod avx512;
mod avx512_bf16;
mod neon;
mod neon_bf16;
mod portable;
mod simd128;

use super::MicroKernel;

/// Every micro-kernel, also those of other architectures.
pub(super) static ALL: &[&MicroKernel] = &[
    &avx512_bf16::KERNEL,
    &avx512::KERNEL,
    &avx2::KERNEL,
    &neon_bf16::KERNEL,
    &neon::KERNEL,
    &simd128::KERNEL,
    &portable::KERNEL,
];
