//! The micro-kernel as a value: all that a planner needs to know of an instruction set.
//!
//! # How tile shapes are chosen
//!
//! A micro-tile of R rows by V vectors keeps R × V sums in registers. Each step loads V vectors of B, broadcasts R
//! words of A, and does R × V multiply-adds. So:
//!
//! - R × V + V + 1 registers must exist, or sums spill to memory.
//! - R × V must be at least the multiply-adds in flight (per cycle × latency, usually 8), or steps wait for each other.
//! - Within those limits, the most multiply-adds for each load win.
//! - Each row has its own offset in A, in a general register. x86-64 has about six to spare.
//!
//! That gives 6 × 4 with 32 vector registers, and 6 × 2 with 16. One or two rows need a wider tile to hide the latency.
//!
//! Arm can multiply by one lane of a register, and broadcasts nothing. It loads four words of each row at once, and one
//! vector of B at a time, so 6 × 4 takes R × V + R + 1 = 31 registers.
//!
//! # Adding a micro-kernel
//!
//! Write a file in `isa/` that implements [`MultiplyAdd`] and describes it in a [`MicroKernel`], and list that in
//! `isa/mod.rs`. A new kind of operand for sums of floats is also a [`Format`] with its case in `pack.rs`. A word
//! stays 32 bits, and a job steps through A and B separately, so the two need not be equally dense.

use std::hash::{Hash, Hasher};
use std::{fmt, ptr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use tilewright_runtime::simd::{MAX_LANES, Simd};
use tilewright_runtime::{Cpu, DType, Operands, Target};

use super::isa::ALL;
use super::micro::{self, DenseProduct, Sweep};
use super::row::{self, RowProduct};

/// What a micro-kernel multiplies, and so what each 32-bit *word* of its packed operands holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// One `f32`.
    F32,
    /// Two consecutive terms of a sum in bf16, with the first in the lower half.
    Bf16Pairs,
}

impl Format {
    /// The type of a term.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16Pairs => DType::Bf16,
        }
    }

    /// How many terms of a sum a word holds.
    pub const fn terms_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16Pairs => 2,
        }
    }

    /// Whether it holds so many terms of the float type `round` exactly, in whole words.
    fn holds(self, round: DType, terms: usize) -> bool {
        (self == Self::F32 || self.dtype() == round) && terms.is_multiple_of(self.terms_per_word())
    }
}

/// The part of a result that is summed in registers.
#[derive(Clone, Copy, Debug)]
pub struct TileShape {
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub vectors: usize,
}

/// The speed of a micro-kernel's multiply-add instruction.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    /// How many start in a cycle. Loads are taken to be as fast.
    pub per_cycle: f64,
    /// The cycles until its result can be used.
    pub latency: f64,
}

/// How well a target runs a micro-kernel.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Support {
    Missing,
    /// It has the instructions, but they are slower than the kernel's [`Cost`] says.
    Slow,
    Full,
}

impl Support {
    pub(super) fn full_if(condition: bool) -> Self {
        if condition { Self::Full } else { Self::Missing }
    }
}

/// The innermost loops of a product, for one instruction set and one format.
pub struct MicroKernel {
    /// Unique. A stored executable refers to the kernel by it.
    pub name: &'static str,
    /// What it multiplies, and how operands are packed for it.
    pub format: Format,
    /// The sums in a vector.
    pub lanes: usize,
    /// The largest micro-tile.
    pub tile: TileShape,
    /// The micro-tile for a product of very few rows. It exists only along [`VectorAxis::Columns`]. If it is wider
    /// than `tile`, it reads two packed panels, so that one packed copy serves any number of rows.
    pub flat_tile: TileShape,
    /// The vectors that a [`RowProduct`] sums at once, if it has a routine for one row.
    pub row_vectors: Option<usize>,
    pub(super) cost: Cost,
    pub(super) support: fn(Target) -> Support,
    /// None on another architecture, where a program can still be planned for this kernel, or without its type's feature.
    pub(super) routines: Option<Routines>,
}

/// Which axis of a product the lanes of a vector run along.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VectorAxis {
    /// Columns of B, which are all multiplied by one word of A.
    Columns,
    /// Columns of both A and B. This is a depthwise convolution, and needs [`Format::F32`].
    Channels,
    /// Terms of one sum, which suits a result with few columns. A step takes a vector of A, and one of each column.
    Terms,
}

impl MicroKernel {
    /// The kernel that multiplies `f32`, which every target has.
    pub fn for_f32(target: Target) -> &'static Self {
        Self::densest(target, DType::F32, 1)
    }

    /// The kernel whose packed operands are smallest. Operands are rounded to `round`, and a sum has runs of `terms`.
    pub fn densest(target: Target, round: DType, terms: usize) -> &'static Self {
        Self::select(target, round, terms, Support::Slow)
    }

    /// As [`densest`](Self::densest), among those that run at full speed. It suits operands that stay in the cache.
    pub fn fastest(target: Target, round: DType, terms: usize) -> &'static Self {
        Self::select(target, round, terms, Support::Full)
    }

    fn select(target: Target, round: DType, terms: usize, least: Support) -> &'static Self {
        let usable = ALL.iter().filter(|kernel| (kernel.support)(target) >= least && kernel.format.holds(round, terms));
        usable.max_by_key(|kernel| kernel.format.terms_per_word()).expect("every target has a kernel for f32")
    }

    /// The cycles that so many independent multiply-adds or loads take.
    pub fn issue_cycles(&self, instructions: usize) -> f64 {
        instructions as f64 / self.cost.per_cycle
    }

    /// The estimated cycles for `rows` sums of `steps` each, over a panel that is `vectors` wide.
    pub fn panel_cycles(&self, axis: VectorAxis, vectors: usize, rows: f64, steps: f64) -> f64 {
        const LOOP_OVERHEAD: f64 = 1.06;
        const TILE_SETUP_CYCLES: f64 = 25.0;
        let height = micro::full_height(self.tile.rows, vectors, self.tile.vectors);
        let vectors = vectors as f64;
        let tiles = (rows / height as f64).ceil().max(1.0);
        let extra_loads = if axis == VectorAxis::Channels { vectors } else { 0.0 };
        let step = ((rows / tiles * vectors + extra_loads) / self.cost.per_cycle).max(self.cost.latency);
        // Along the terms, the lanes of each sum have to be added first.
        let epilogue = if axis == VectorAxis::Terms { 20.0 + 4.0 * vectors } else { 4.0 + 2.0 * vectors };
        tiles * (steps * step * LOOP_OVERHEAD + TILE_SETUP_CYCLES) + rows * epilogue
    }

    pub(super) fn routines(&self) -> &Routines {
        self.routines.as_ref().expect(UNSUPPORTED)
    }
}

const UNSUPPORTED: &str = "the verifier checks that the CPU has the target's instructions";

/// A multiply-add instruction. A value proves that the CPU has it.
pub(super) trait MultiplyAdd: Copy {
    type Simd: Simd;
    const FORMAT: Format;
    /// Whether it has an instruction for [`multiply_lane`](Self::multiply_lane).
    const BY_LANE: bool = false;

    fn detect(cpu: Cpu) -> Option<Self>;

    fn simd(self) -> Self::Simd;

    #[inline(always)]
    fn of(cpu: Cpu) -> Self {
        Self::detect(cpu).expect(UNSUPPORTED)
    }

    /// As [`Simd::enable`], with any extension that the instruction needs.
    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        self.simd().enable(work);
    }

    /// Adds to each lane of `sum` the products of the terms in that lane of `a` and `b`.
    #[inline(always)]
    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add(a, b, sum)
    }

    /// The same, with the one word `a` for all lanes.
    #[inline(always)]
    fn multiply_word(self, a: f32, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.multiply_add(self.simd().splat(a), b, sum)
    }

    /// The same, with one lane of `a` for all.
    #[inline(always)]
    fn multiply_lane<const LANE: usize>(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        let mut words = [0.0; MAX_LANES];
        self.simd().store(a, &mut words);
        self.multiply_word(words[LANE], b, sum)
    }
}

pub(super) type Vector<M> = <<M as MultiplyAdd>::Simd as Simd>::Vector;

/// The generic loops, compiled for one instruction and one tile shape.
pub(super) struct Routines {
    pub sweep: fn(Cpu, Sweep<'_, '_>),
    pub dense: fn(Cpu, DenseProduct<'_>),
    pub row: Option<fn(Cpu, &RowProduct, &Operands<'_>)>,
}

impl Routines {
    pub(super) const fn new<M: MultiplyAdd, const ROWS: usize, const VECTORS: usize>() -> Self {
        assert!(4 <= ROWS && ROWS <= micro::MAX_TILE_ROWS && matches!(VECTORS, 2 | 4), "no loops have this shape");
        Self {
            sweep: micro::sweep::<M, ROWS, VECTORS>,
            dense: micro::dense::<M, ROWS, VECTORS>,
            row: if matches!(M::FORMAT, Format::F32) { Some(row::multiply::<M, VECTORS>) } else { None },
        }
    }
}

// Every kernel is a static, so its address or its name identifies it.
impl PartialEq for MicroKernel {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for MicroKernel {}

impl Hash for MicroKernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for MicroKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Serialize for MicroKernel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for &'static MicroKernel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let known = ALL.iter().copied().find(|kernel| kernel.name == name);
        known.ok_or_else(|| D::Error::custom(format!("`{name}` is not a micro-kernel")))
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use tilewright_runtime::Isa;

    use super::*;
    use crate::gemm::Matrix;

    #[test]
    fn pairs_need_the_instruction_the_type_and_an_even_length() {
        let plain = Target::baseline(Isa::Avx512);
        let slow = Target { bf16_pairs: true, ..plain };
        let fast = Target { full_rate_bf16: true, ..slow };
        assert_eq!(MicroKernel::densest(plain, DType::Bf16, 8).format, Format::F32);
        assert_eq!(MicroKernel::densest(slow, DType::Bf16, 8).format, Format::Bf16Pairs);
        assert_eq!(MicroKernel::fastest(slow, DType::Bf16, 8).format, Format::F32);
        assert_eq!(MicroKernel::fastest(fast, DType::Bf16, 8).format, Format::Bf16Pairs);
        assert_eq!(MicroKernel::densest(fast, DType::Bf16, 7).format, Format::F32);
        assert_eq!(MicroKernel::densest(fast, DType::F16, 8).format, Format::F32);
    }

    #[test]
    fn a_stored_kernel_is_read_back() {
        for &kernel in ALL {
            let bytes = postcard::to_allocvec(kernel).unwrap();
            assert_eq!(postcard::from_bytes::<&MicroKernel>(&bytes).unwrap(), kernel);
        }
    }

    /// The word whose terms are `term(0)`, `term(1)` and so on.
    fn word(format: Format, term: impl Fn(usize) -> f32) -> f32 {
        match format {
            Format::F32 => term(0),
            Format::Bf16Pairs => bytemuck::cast([0, 1].map(|index| bf16::from_f32(term(index)))),
        }
    }

    #[test]
    fn every_kernel_is_exact_on_small_integers_for_every_tile_shape() {
        let left = |row: usize, term: usize| ((3 * row + 5 * term) % 7) as f32 - 3.0;
        let right = |term: usize, column: usize| ((term + 2 * column) % 11) as f32 - 5.0;
        for cpu in Cpu::all() {
            for kernel in ALL.iter().filter(|kernel| (kernel.support)(cpu.target()) != Support::Missing) {
                assert_eq!(kernel.lanes, cpu.target().lanes());
                assert_eq!(kernel.row_vectors.is_some(), kernel.routines().row.is_some());
                let terms = kernel.format.terms_per_word();
                let steps = 5;
                let columns = 7 * kernel.lanes;
                let b = Vec::from_iter(
                    (0..steps * columns)
                        .map(|at| word(kernel.format, |term| right(at / columns * terms + term, at % columns))),
                );
                for rows in 1..=2 * kernel.tile.rows + 1 {
                    let a = Vec::from_iter(
                        (0..rows * steps)
                            .map(|at| word(kernel.format, |term| left(at / steps, at % steps * terms + term))),
                    );
                    let mut sums = vec![1.0; rows * columns];
                    let product = DenseProduct {
                        a: Matrix { words: &a, row_step: steps, column_step: 1 },
                        b: &b,
                        b_pitch: columns,
                        sums: &mut sums,
                        sums_pitch: columns,
                        rows,
                        steps,
                        columns,
                        accumulates: true,
                        upcoming: &b[..],
                    };
                    kernel.multiply(cpu, product);
                    for (at, &sum) in sums.iter().enumerate() {
                        let products =
                            (0..steps * terms).map(|term| left(at / columns, term) * right(term, at % columns));
                        assert_eq!(sum, 1.0 + products.sum::<f32>(), "{kernel:?}, {rows} rows, element {at}");
                    }
                }
            }
        }
    }
}
