//! Instruction sets, and the one point where code is chosen for them.

use std::{fmt, str::FromStr};

use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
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
    /// Four lanes on any CPU: SSE2 or NEON where there is one.
    Portable,
}

impl Isa {
    const ALL: [Self; 3] = [Self::Avx512, Self::Avx2, Self::Portable];

    /// The instruction sets that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&isa| Cpu::detect(isa).is_some())
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|isa| isa.to_string().eq_ignore_ascii_case(text.trim())) {
            Some(isa) => Ok(isa),
            None => fail!(Options, "`{text}` is not an instruction set: write avx512, avx2 or portable"),
        }
    }
}

/// What an executable is planned for. Unlike a [`Cpu`], it proves nothing about this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The vector instructions.
    pub isa: Isa,
    /// Whether there is `dpbf16`, which multiplies pairs of bf16.
    pub bf16_pairs: bool,
    /// Whether `dpbf16` issues as often as an `f32` multiply-add, and so doubles the speed of a product.
    pub full_rate_bf16: bool,
    /// Whether there is `vpdpbusd` for vectors of this width, which multiplies quads of bytes.
    pub vnni: bool,
}

impl Target {
    /// An instruction set without its optional extensions.
    pub const fn baseline(isa: Isa) -> Self {
        Self { isa, bf16_pairs: false, full_rate_bf16: false, vnni: false }
    }

    /// Whether this CPU has all that the target assumes.
    pub fn runs_here(self) -> bool {
        let own = Cpu::detect(self.isa).map(Cpu::target);
        own.is_some_and(|own| (own.bf16_pairs || !self.bf16_pairs) && (own.vnni || !self.vnni))
    }

    /// The f32 lanes in one vector.
    pub const fn lanes(self) -> usize {
        match self.isa {
            Isa::Avx512 => 16,
            Isa::Avx2 => 8,
            Isa::Portable => 4,
        }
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
                vnni: Avx512Vnni::detect(simd).is_some(),
            },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => Target { vnni: AvxVnni::detect(simd).is_some(), ..Target::baseline(Isa::Avx2) },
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
            $crate::Cpu::Portable($simd) => $crate::with_simd!(@enable $simd, $body),
        }
    };
    (@enable $simd:ident, $body:expr) => {
        $crate::simd::Simd::enable($simd, #[inline(always)] move || $body)
    };
}
