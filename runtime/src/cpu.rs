//! Instruction sets, and the one point where code is chosen for them.

use std::{fmt, str::FromStr};

use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
#[cfg(target_arch = "aarch64")]
use crate::simd::{NeonBf16, NeonDot, NeonI8mm};
use crate::{Error, Result, fail};
use serde::{Deserialize, Serialize};

/// A family of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 F, BW, DQ and VL, with `dpbf16` and VNNI where the CPU has them.
    Avx512,
    /// AVX2 with FMA and F16C, and with AVX-VNNI where the CPU has it.
    Avx2,
    /// Four lanes on any CPU, with products that are tuned for none.
    Portable,
    /// 64-bit Arm, with `sdot`, i8mm and bf16 where the CPU has them.
    Neon,
    /// WebAssembly's SIMD, in a build with the target feature `simd128`. It uses `relaxed-simd` if the build has that too.
    Simd128,
}

impl Isa {
    /// The fastest first.
    #[doc(hidden)]
    pub const ALL: [Self; 5] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Simd128, Self::Portable];

    /// The instruction sets that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&isa| Cpu::detect(isa).is_some())
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_ascii_lowercase())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|isa| isa.to_string().eq_ignore_ascii_case(text.trim())) {
            Some(isa) => Ok(isa),
            None => fail!(Options, "`{text}` is not an instruction set: write avx512, avx2, neon, simd128 or portable"),
        }
    }
}

/// What an executable is planned for. Unlike a [`Cpu`], it proves nothing about this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The vector instructions.
    pub isa: Isa,
    /// Whether there is `dpbf16` or `bfdot`, which multiply pairs of bf16.
    pub bf16_pairs: bool,
    /// Whether that issues as often as an `f32` multiply-add, and so doubles the speed of a product.
    pub full_rate_bf16: bool,
    /// The fastest way to multiply bytes.
    pub bytes: ByteProduct,
}

/// How unsigned bytes are multiplied by signed ones, and summed in lanes of 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ByteProduct {
    /// Both are widened to 16 bits first.
    Widened,
    /// `pmaddubsw`, which adds pairs of products in 16 bits, and saturates.
    Pairs,
    /// VNNI's `vpdpbusd`, which adds four products.
    Quads,
    /// Arm's `sdot`, which adds four products of two signed bytes.
    SignedQuads,
    /// Arm's `usmmla`, which multiplies 2 × 8 bytes by 8 × 2.
    Matrices,
}

impl ByteProduct {
    /// Those that CPUs with an instruction set may have, slowest first. A CPU that has one has all before it.
    pub const fn of(isa: Isa) -> &'static [Self] {
        match isa {
            Isa::Avx512 | Isa::Avx2 => &[Self::Pairs, Self::Quads],
            Isa::Neon => &[Self::Widened, Self::SignedQuads, Self::Matrices],
            Isa::Simd128 | Isa::Portable => &[Self::Widened],
        }
    }
}

impl Target {
    /// An instruction set without its optional extensions.
    pub const fn baseline(isa: Isa) -> Self {
        Self { isa, bf16_pairs: false, full_rate_bf16: false, bytes: ByteProduct::of(isa)[0] }
    }

    /// Whether this CPU has all that the target assumes.
    pub fn runs_here(self) -> bool {
        let Some(own) = Cpu::detect(self.isa).map(Cpu::target) else { return false };
        let mut fastest_first = ByteProduct::of(self.isa).iter().rev().skip_while(|&&bytes| bytes != own.bytes);
        (own.bf16_pairs || !self.bf16_pairs) && fastest_first.any(|&bytes| bytes == self.bytes)
    }

    /// The f32 lanes in one vector.
    pub const fn lanes(self) -> usize {
        match self.isa {
            Isa::Avx512 => 16,
            Isa::Avx2 => 8,
            Isa::Neon | Isa::Simd128 | Isa::Portable => 4,
        }
    }

    /// The vector registers that a kernel can count on.
    pub const fn registers(self) -> usize {
        if matches!(self.isa, Isa::Avx512 | Isa::Neon) { 32 } else { 16 }
    }
}

/// Proof that this CPU has an instruction set.
#[derive(Clone, Copy, Debug)]
pub enum Cpu {
    /// AVX-512, and `dpbf16` if there is a second proof.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Option<Avx512Bf16>),
    /// AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// 64-bit Arm. The portable lanes are its own, so only its products have other code.
    Neon(Portable),
    /// WebAssembly with SIMD, of which the same holds.
    Simd128(Portable),
    /// Any CPU.
    Portable(Portable),
}

impl Cpu {
    fn detect(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512::detect().map(|simd| Self::Avx512(simd, Avx512Bf16::detect())),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::detect().map(Self::Avx2),
            #[cfg(not(target_arch = "x86_64"))]
            Isa::Avx512 | Isa::Avx2 => None,
            Isa::Neon => cfg!(target_arch = "aarch64").then_some(Self::Neon(Portable)),
            Isa::Simd128 => {
                cfg!(all(target_family = "wasm", target_feature = "simd128")).then_some(Self::Simd128(Portable))
            }
            Isa::Portable => Some(Self::Portable(Portable)),
        }
    }

    /// The proof for `isa`, or an error that lists what the CPU has.
    pub fn new(isa: Isa) -> Result<Self> {
        let Some(cpu) = Self::detect(isa) else {
            let available: Vec<_> = Isa::available().map(|isa| isa.to_string()).collect();
            fail!(Options, "this CPU does not have {isa}; it has {}", available.join(", "));
        };
        Ok(cpu)
    }

    /// A proof for each instruction set of this CPU, fastest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Isa::ALL.into_iter().filter_map(Self::detect)
    }

    /// The most that a plan may assume of this CPU.
    #[inline]
    pub fn target(self) -> Target {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd, bf16) => Target {
                isa: Isa::Avx512,
                bf16_pairs: bf16.is_some(),
                full_rate_bf16: bf16.is_some_and(Avx512Bf16::has_full_rate),
                bytes: Avx512Vnni::detect(simd).map_or(ByteProduct::Pairs, |_| ByteProduct::Quads),
            },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => Target {
                bytes: AvxVnni::detect(simd).map_or(ByteProduct::Pairs, |_| ByteProduct::Quads),
                ..Target::baseline(Isa::Avx2)
            },
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => Target {
                isa: Isa::Neon,
                bf16_pairs: NeonBf16::detect().is_some(),
                // Apple's cores issue `bfdot` less often than `fmla`.
                full_rate_bf16: NeonBf16::detect().is_some() && !cfg!(target_vendor = "apple"),
                bytes: match (NeonDot::detect(), NeonI8mm::detect()) {
                    (None, _) => ByteProduct::Widened,
                    (Some(_), None) => ByteProduct::SignedQuads,
                    (Some(_), Some(_)) => ByteProduct::Matrices,
                },
            },
            #[cfg(not(target_arch = "aarch64"))]
            Self::Neon(_) => Target::baseline(Isa::Neon),
            Self::Simd128(_) => Target::baseline(Isa::Simd128),
            Self::Portable(_) => Target::baseline(Isa::Portable),
        }
    }
}

/// Compiles `$body` once for each instruction set, and runs the one that `$cpu` proves.
///
/// Whatever the body calls with the handle must be `#[inline(always)]`, or it is compiled without the instructions.
#[macro_export]
macro_rules! with_simd {
    ($cpu:expr, |$simd:ident| $body:expr) => {
        match $cpu {
            #[cfg(target_arch = "x86_64")]
            $crate::Cpu::Avx512($simd, _) => $crate::with_simd!(@enable $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Cpu::Avx2($simd) => $crate::with_simd!(@enable $simd, $body),
            $crate::Cpu::Neon($simd) | $crate::Cpu::Simd128($simd) | $crate::Cpu::Portable($simd) => {
                $crate::with_simd!(@enable $simd, $body)
            }
        }
    };
    (@enable $simd:ident, $body:expr) => {
        $crate::simd::Simd::enable($simd, #[inline(always)] move || $body)
    };
}
