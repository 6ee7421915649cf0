//! The instructions that multiply narrow integers, and add neighbouring products into lanes of 32 bits.

use super::Simd;
use crate::ByteProduct;

/// Operations on the bytes and the 16-bit *halves* of each lane.
pub trait Bytes: Simd {
    /// The sum of the products of a lane's two signed halves.
    fn multiply_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Bytes 0 and 2 of each lane as halves, and then bytes 1 and 3.
    fn split_unsigned(self, a: Self::Vector) -> [Self::Vector; 2];
    /// As [`split_unsigned`](Self::split_unsigned), keeping the signs.
    fn split_signed(self, a: Self::Vector) -> [Self::Vector; 2];

    /// `vector`, which is then computed before any later load. The optimiser otherwise starts all
    /// loads of a micro-kernel's step at once, and spills sums to make room for them.
    #[inline(always)]
    fn settled(self, vector: Self::Vector) -> Self::Vector {
        vector
    }

    /// Stores two vectors as bytes. Each lane must be from 0 to 255, and `target` must have room for all.
    #[inline(always)]
    fn store_two_u8(self, [first, second]: [Self::Vector; 2], target: &mut [u8]) {
        self.store_u8(first, &mut target[..Self::LANES]);
        self.store_u8(second, &mut target[Self::LANES..2 * Self::LANES]);
    }

    /// Adds the four products of a lane's unsigned and signed bytes to `sum`, exactly.
    #[inline(always)]
    fn dot_by_halves(self, unsigned: Self::Vector, signed: Self::Vector, sum: Self::Vector) -> Self::Vector {
        let [even, odd] = self.split_unsigned(unsigned);
        let [signed_even, signed_odd] = self.split_signed(signed);
        let products = self.bits_add(self.multiply_halves(even, signed_even), self.multiply_halves(odd, signed_odd));
        self.bits_add(sum, products)
    }
}

/// The vector of a [`Dot`].
pub type DotVector<D> = <<D as Dot>::Simd as Simd>::Vector;

/// The fastest way in which an instruction set multiplies narrow integers. A value proves that the CPU has it.
pub trait Dot: Copy {
    /// The rest of the instruction set.
    type Simd: Bytes;
    /// Its instruction for bytes. With [`ByteProduct::Pairs`], [`dot_bytes`](Self::dot_bytes) is wrong where the products
    /// of bytes 0 and 1, or of 2 and 3, add up to more than an `i16` holds.
    const PRODUCT: ByteProduct = ByteProduct::Widened;
    /// As [`Target::registers`](crate::Target::registers).
    const REGISTERS: usize = if Self::Simd::LANES == 16 { 32 } else { 16 };

    /// The handle for the rest.
    fn simd(self) -> Self::Simd;

    /// As [`Simd::enable`], with any extension that the instruction needs.
    #[inline(always)]
    fn enable_dot<R>(self, work: impl FnOnce() -> R) -> R {
        self.simd().enable(work)
    }

    /// Adds the four products of a lane's unsigned and signed bytes to `sum`.
    #[inline(always)]
    fn dot_bytes(self, unsigned: DotVector<Self>, signed: DotVector<Self>, sum: DotVector<Self>) -> DotVector<Self> {
        self.simd().dot_by_halves(unsigned, signed, sum)
    }

    /// Adds the two products of a lane's signed halves to `sum`.
    #[inline(always)]
    fn dot_halves(self, a: DotVector<Self>, b: DotVector<Self>, sum: DotVector<Self>) -> DotVector<Self> {
        self.simd().bits_add(sum, self.simd().multiply_halves(a, b))
    }

    /// As [`dot_bytes`](Self::dot_bytes), for unsigned bytes below 16. `partial` starts as zero, takes at most eight
    /// steps, and is then read with [`total`](Self::total).
    #[inline(always)]
    fn dot_nibbles(
        self,
        nibbles: DotVector<Self>,
        signed: DotVector<Self>,
        partial: DotVector<Self>,
    ) -> DotVector<Self> {
        self.dot_bytes(nibbles, signed, partial)
    }

    /// The sums that [`dot_nibbles`](Self::dot_nibbles) has taken.
    #[inline(always)]
    fn total(self, partial: DotVector<Self>) -> DotVector<Self> {
        partial
    }
}

/// An instruction set with `pmaddubsw`.
#[cfg(target_arch = "x86_64")]
pub trait PairSums: Bytes {
    /// For each half, the sum of the products of its unsigned and signed bytes. It saturates.
    fn multiply_bytes(self, unsigned: Self::Vector, signed: Self::Vector) -> Self::Vector;
    /// The sum of each half.
    fn add_halves(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

#[cfg(target_arch = "x86_64")]
impl<S: PairSums> Dot for S {
    type Simd = S;
    const PRODUCT: ByteProduct = ByteProduct::Pairs;

    #[inline(always)]
    fn simd(self) -> S {
        self
    }

    #[inline(always)]
    fn dot_bytes(self, unsigned: S::Vector, signed: S::Vector, sum: S::Vector) -> S::Vector {
        self.bits_add(sum, self.total(self.multiply_bytes(unsigned, signed)))
    }

    // Sixteen products of at most 15 × 128 fit a half.
    #[inline(always)]
    fn dot_nibbles(self, nibbles: S::Vector, signed: S::Vector, partial: S::Vector) -> S::Vector {
        self.add_halves(partial, self.multiply_bytes(nibbles, signed))
    }

    #[inline(always)]
    fn total(self, partial: S::Vector) -> S::Vector {
        self.multiply_halves(partial, self.splat_bits(0x0001_0001))
    }
}
