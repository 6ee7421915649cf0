//! Dimensions: constants, names, and expressions of them.

use std::{any::TypeId, collections::HashMap, marker::PhantomData};

use tilewright_runtime::{Error, ErrorKind, Result, fail};
use tilewright_session::DimSizes;

use super::Shape;

/// Only this crate and `dim!` implement it.
pub trait SealedDim {}

/// The size of one axis: a [`Const`], a name that `dim!` declares, or an expression of those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dimension",
    note = "declare it with `dim!({Self})`, or write a constant in braces, as in `Tensor![f32; {{N}}]`"
)]
pub trait Dim: SealedDim + 'static {
    #[doc(hidden)]
    const TERM: Term;
    /// Whether it is [`AnyDim`], or an expression of that.
    #[doc(hidden)]
    const IS_ANY: bool = false;
    #[doc(hidden)]
    fn size(sizes: &Sizes) -> Result<usize, String>;
}

/// A dimension that `dim!` declares, whose size is known only at run time.
pub trait NamedDim: Dim + Copy {
    /// The size that this value carries.
    fn value(self) -> usize;

    #[doc(hidden)]
    fn __with_value(size: usize) -> Self;
}

mod sealed {
    pub trait NamedDims {}
}

/// A [`NamedDim`], or a tuple of up to six.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a dimension that `dim!` declares nor a tuple of them",
    note = "write the first sizes as `Batch(1)`, or as `(Batch(1), Time(1))`"
)]
pub trait NamedDims: sealed::NamedDims + Copy + 'static {
    #[doc(hidden)]
    const __TERMS: &'static [Term];
    #[doc(hidden)]
    fn __sizes(self) -> DimSizes;
    #[doc(hidden)]
    fn __with_sizes(sizes: DimSizes) -> Self;
}

impl<D: NamedDim> sealed::NamedDims for D {}

#[diagnostic::do_not_recommend]
impl<D: NamedDim> NamedDims for D {
    const __TERMS: &'static [Term] = &[D::TERM];

    fn __sizes(self) -> DimSizes {
        (self,).__sizes()
    }

    fn __with_sizes(sizes: DimSizes) -> Self {
        D::__with_value(sizes[0])
    }
}

macro_rules! named_dims {
    ($([$($dim:ident $index:tt)*])*) => {$(
        impl<$($dim: NamedDim),*> sealed::NamedDims for ($($dim,)*) {}

        impl<$($dim: NamedDim),*> NamedDims for ($($dim,)*) {
            const __TERMS: &'static [Term] = &[$($dim::TERM),*];

            fn __sizes(self) -> DimSizes {
                let mut sizes = DimSizes::default();
                $(sizes[$index] = self.$index.value();)*
                sizes
            }

            fn __with_sizes(sizes: DimSizes) -> Self {
                ($($dim::__with_value(sizes[$index]),)*)
            }
        }
    )*};
}
named_dims!([A 0] [A 0 B 1] [A 0 B 1 C 2] [A 0 B 1 C 2 D 3] [A 0 B 1 C 2 D 3 E 4] [A 0 B 1 C 2 D 3 E 4 F 5]);

/// The sizes that named dimensions have.
#[derive(Clone, Debug, Default)]
pub struct Sizes(HashMap<TypeId, usize>);

impl Sizes {
    pub(crate) fn bind<D: NamedDim>(&mut self, dim: D) {
        self.0.insert(TypeId::of::<D>(), dim.value());
    }

    /// The size of a named dimension.
    pub fn of<D: Dim>(&self, name: &str) -> Result<usize, String> {
        self.0.get(&TypeId::of::<D>()).copied().ok_or_else(|| {
            format!("the dimension `{name}` has no size: pass `{name}(n)` to the `#[program]`, or to `graph.bind`")
        })
    }

    /// Fails unless a result of `shape` can have the type `S`.
    pub(crate) fn check<S: Shape>(&self, shape: &[usize]) -> Result {
        let Some(pattern) = S::pattern(self) else { return Ok(()) };
        let pattern = pattern.map_err(|message| Error::new(ErrorKind::Graph, message))?;
        let fits = |(expected, &size): (&Option<usize>, &usize)| expected.is_none_or(|expected| expected == size);
        if pattern.len() != shape.len() || !pattern.iter().zip(shape).all(fits) {
            let text = |size: &Option<usize>| size.map_or("_".into(), |size| size.to_string());
            let expected: Vec<String> = pattern.iter().map(text).collect();
            fail!(Graph, "the result is {shape:?}, but its type says [{}]", expected.join(", "));
        }
        Ok(())
    }

    pub(crate) fn required<S: Shape>(&self) -> Result<Vec<usize>> {
        let message = "`AnyShape` has no sizes: name the shape, or use the method that takes one as a slice";
        S::sizes(self).unwrap_or_else(|| Err(message.into())).map_err(|message| Error::new(ErrorKind::Graph, message))
    }
}

/// What is known of a size at compile time: a factor, times a product of unknowns.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub(super) factor: usize,
    /// The product of a hash of each unknown. It is 1 for a constant, and 0 for a term that cannot be compared.
    pub(super) unknowns: u64,
    pub(super) name: &'static str,
}

impl Term {
    pub(super) const fn constant(factor: usize) -> Self {
        Self { factor, unknowns: 1, name: "" }
    }

    /// The term of a named dimension. Its hash is FNV-1a, made odd so that no product of hashes is 0.
    pub const fn named(name: &'static str) -> Self {
        let mut hash = 0xCBF2_9CE4_8422_2325_u64;
        let mut index = 0;
        while index < name.len() {
            hash = (hash ^ name.as_bytes()[index] as u64).wrapping_mul(0x100_0000_01B3);
            index += 1;
        }
        Self { factor: 1, unknowns: hash | 1, name }
    }

    pub(super) const fn times(self, other: Self) -> Self {
        Self {
            factor: self.factor.saturating_mul(other.factor),
            unknowns: self.unknowns.wrapping_mul(other.unknowns),
            name: self.name,
        }
    }

    /// The term of an expression of this one, whose value is `size` if this is a constant. For any other, or without a
    /// value, the result cannot be compared.
    const fn derived(self, size: Option<usize>) -> Self {
        match size {
            Some(size) if self.unknowns == 1 => Self::constant(size),
            _ => Self { factor: 1, unknowns: 0, name: "?" },
        }
    }

    /// The size, if it is a constant.
    pub(crate) fn known(self) -> Option<usize> {
        (self.unknowns == 1).then_some(self.factor)
    }

    /// The name of a named dimension.
    pub(crate) fn name(self) -> &'static str {
        self.name
    }

    /// Its factor, if it is a multiple of a named dimension.
    pub(crate) fn multiple_of(self, named: Self) -> Option<usize> {
        self.is_like(named).then_some(self.factor)
    }

    /// Whether it is a product of constants and named dimensions.
    pub(crate) fn is_comparable(self) -> bool {
        self.unknowns != 0
    }

    /// Whether the two can be compared by their factors alone.
    pub(super) const fn is_like(self, other: Self) -> bool {
        self.unknowns == other.unknowns && self.unknowns != 0
    }
}

/// A size that is known at compile time.
#[derive(Clone, Copy, Debug)]
pub struct Const<const N: usize>;

impl<const N: usize> SealedDim for Const<N> {}

impl<const N: usize> Dim for Const<N> {
    const TERM: Term = Term::constant(N);

    fn size(_: &Sizes) -> Result<usize, String> {
        Ok(N)
    }
}

/// An axis of any size, which only the graph checks.
///
/// It gives an [`AnyShape`](super::AnyShape) a rank, as in `x.fit::<Shape![AnyDim, AnyDim, 40]>()`.
#[derive(Clone, Copy, Debug)]
pub enum AnyDim {}

impl SealedDim for AnyDim {}

impl Dim for AnyDim {
    const TERM: Term = Term::named("AnyDim").derived(None);
    const IS_ANY: bool = true;

    fn size(_: &Sizes) -> Result<usize, String> {
        Err("`AnyDim` has no size: name the dimension, or use the method that takes a shape as a slice".into())
    }
}

/// `N` times `D`.
#[derive(Debug)]
pub struct Times<const N: usize, D>(PhantomData<D>);

impl<const N: usize, D: Dim> SealedDim for Times<N, D> {}

impl<const N: usize, D: Dim> Dim for Times<N, D> {
    const TERM: Term = D::TERM.times(Term::constant(N));
    const IS_ANY: bool = D::IS_ANY;

    fn size(sizes: &Sizes) -> Result<usize, String> {
        Ok(D::size(sizes)?.saturating_mul(N))
    }
}

/// The number of windows of `span` in `size`, if there is one.
const fn windows(size: usize, padding: usize, span: usize, stride: usize) -> Option<usize> {
    match size.saturating_add(padding).checked_sub(span) {
        Some(room) if stride > 0 => Some(room / stride + 1),
        _ => None,
    }
}

const fn span(kernel: usize, dilation: usize) -> usize {
    kernel.saturating_sub(1).saturating_mul(dilation).saturating_add(1)
}

macro_rules! expressions {
    ($($(#[$doc:meta])* $name:ident<$($number:ident),*> = |$size:ident| $value:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<$(const $number: usize,)* D>(PhantomData<D>);

        impl<$(const $number: usize,)* D: Dim> $name<$($number,)* D> {
            const fn of($size: usize) -> Option<usize> {
                $value
            }
        }

        impl<$(const $number: usize,)* D: Dim> SealedDim for $name<$($number,)* D> {}

        impl<$(const $number: usize,)* D: Dim> Dim for $name<$($number,)* D> {
            const TERM: Term = D::TERM.derived(Self::of(D::TERM.factor));
            const IS_ANY: bool = D::IS_ANY;

            fn size(sizes: &Sizes) -> Result<usize, String> {
                let size = D::size(sizes)?;
                Self::of(size).ok_or_else(|| format!("{}{:?} of {size} has no size", stringify!($name), [$($number),*]))
            }
        }
    )*};
}

expressions! {
    /// `D` with `BEFORE` and `AFTER` added.
    Padded<BEFORE, AFTER> = |size| Some(size.saturating_add(BEFORE).saturating_add(AFTER));
    /// `D` divided by `STRIDE`, rounded up.
    Strided<STRIDE> = |size| if STRIDE == 0 { None } else { Some(size.div_ceil(STRIDE)) };
    /// The positions in `D` at which a whole kernel fits.
    Trimmed<KERNEL, DILATION> = |size| windows(size, 0, span(KERNEL, DILATION), 1);
    /// The pooling windows in `D`, with `PADDING` at each end.
    Pooled<KERNEL, STRIDE, PADDING> = |size| windows(size, PADDING.saturating_mul(2), KERNEL, STRIDE);
    /// What a transposed convolution makes of `D`, with `BEFORE` and `AFTER` cut off.
    Spread<KERNEL, DILATION, STRIDE, BEFORE, AFTER> = |size| match size {
        0 => None,
        _ => (span(size, STRIDE) - 1).saturating_add(span(KERNEL, DILATION)).checked_sub(BEFORE.saturating_add(AFTER)),
    };
}
