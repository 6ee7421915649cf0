//! Stride and padding as types, so that a convolution's result has a known shape.

use crate::shape::{Dim, Padded, Spread, Strided, Times, Trimmed};

mod sealed {
    pub trait Sealed {}
}

/// The stride of a convolution: [`Unit`] or [`Stride`].
pub trait Striding: sealed::Sealed + 'static {
    #[doc(hidden)]
    const STEP: usize;
    /// A dimension after the stride.
    type Down<D: Dim>: Dim;
    /// A dimension times the stride.
    type Up<D: Dim>: Dim;
    /// A dimension after a transposed convolution whose result loses `BEFORE` and `AFTER` elements.
    type Spread<const K: usize, const DILATION: usize, const BEFORE: usize, const AFTER: usize, D: Dim>: Dim;
}

/// A stride of 1, which leaves a dimension's type as it is.
#[derive(Clone, Copy, Debug)]
pub enum Unit {}

/// A stride of `N`.
#[derive(Clone, Copy, Debug)]
pub enum Stride<const N: usize> {}

impl sealed::Sealed for Unit {}

impl Striding for Unit {
    const STEP: usize = 1;
    type Down<D: Dim> = D;
    type Up<D: Dim> = D;
    type Spread<const K: usize, const L: usize, const B: usize, const A: usize, D: Dim> = Spread<K, L, 1, B, A, D>;
}

impl<const N: usize> sealed::Sealed for Stride<N> {}

impl<const N: usize> Striding for Stride<N> {
    const STEP: usize = N;
    type Down<D: Dim> = Strided<N, D>;
    type Up<D: Dim> = Times<N, D>;
    type Spread<const K: usize, const L: usize, const B: usize, const A: usize, D: Dim> = Spread<K, L, N, B, A, D>;
}

/// The padding of a convolution: [`Same`], [`Valid`], [`Causal`] or [`Pad`].
pub trait Padding: sealed::Sealed + 'static {
    /// A dimension after a convolution with a stride of 1.
    type Down<const K: usize, const DILATION: usize, D: Dim>: Dim;
    /// A dimension after a transposed convolution.
    type Up<const K: usize, const DILATION: usize, S: Striding, D: Dim>: Dim;

    /// The zeros at each end, for a kernel that reaches `overhang` beyond its first element.
    #[doc(hidden)]
    fn ends(overhang: usize) -> [usize; 2];
    /// The size that a transposed convolution makes of `size`.
    #[doc(hidden)]
    fn transposed_size(size: usize, overhang: usize, stride: usize) -> usize;
}

/// Padding that keeps the size, before any stride. If it is odd, the extra zero goes at the end.
#[derive(Clone, Copy, Debug)]
pub enum Same {}

/// Padding at the start only that keeps the size, so that no result depends on a later position.
#[derive(Clone, Copy, Debug)]
pub enum Causal {}

/// No padding.
#[derive(Clone, Copy, Debug)]
pub enum Valid {}

/// So many zeros before and after, along every spatial axis.
#[derive(Clone, Copy, Debug)]
pub enum Pad<const BEFORE: usize, const AFTER: usize> {}

macro_rules! size_keeping {
    ($($name:ident |$overhang:ident| $before:expr),*) => {$(
        impl sealed::Sealed for $name {}

        impl Padding for $name {
            type Down<const K: usize, const L: usize, D: Dim> = D;
            type Up<const K: usize, const L: usize, S: Striding, D: Dim> = S::Up<D>;

            fn ends($overhang: usize) -> [usize; 2] {
                [$before, $overhang - $before]
            }

            fn transposed_size(size: usize, _: usize, stride: usize) -> usize {
                size.saturating_mul(stride)
            }
        }
    )*};
}
size_keeping!(Same | overhang | overhang / 2, Causal | overhang | overhang);

impl sealed::Sealed for Valid {}

impl Padding for Valid {
    type Down<const K: usize, const L: usize, D: Dim> = Trimmed<K, L, D>;
    type Up<const K: usize, const L: usize, S: Striding, D: Dim> = S::Spread<K, L, 0, 0, D>;

    fn ends(_: usize) -> [usize; 2] {
        [0, 0]
    }

    fn transposed_size(size: usize, overhang: usize, stride: usize) -> usize {
        Pad::<0, 0>::transposed_size(size, overhang, stride)
    }
}

impl<const BEFORE: usize, const AFTER: usize> sealed::Sealed for Pad<BEFORE, AFTER> {}

impl<const BEFORE: usize, const AFTER: usize> Padding for Pad<BEFORE, AFTER> {
    type Down<const K: usize, const L: usize, D: Dim> = Trimmed<K, L, Padded<BEFORE, AFTER, D>>;
    type Up<const K: usize, const L: usize, S: Striding, D: Dim> = S::Spread<K, L, BEFORE, AFTER, D>;

    fn ends(_: usize) -> [usize; 2] {
        [BEFORE, AFTER]
    }

    fn transposed_size(size: usize, overhang: usize, stride: usize) -> usize {
        let last = size.saturating_sub(1).saturating_mul(stride).saturating_add(overhang);
        last.saturating_add(1).saturating_sub(BEFORE).saturating_sub(AFTER)
    }
}
