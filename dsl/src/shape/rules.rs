//! The shape of each operation's result.

use super::{AnyShape, Const, Dim, Pooled, Shape, Times};

/// A `dim!` is its user's type, so sealing the shape alone would not stop an implementation for it.
mod sealed {
    pub trait EndsWith<D> {}
}

/// Shapes that can meet element by element: one is the other's trailing dimensions.
#[diagnostic::on_unimplemented(
    message = "the shapes `{Self}` and `{Other}` do not broadcast",
    label = "if their sizes are equal and only written differently, as after pooling and upsampling, write `.fit::<Shape![…]>()`",
    note = "otherwise one shape must equal the trailing dimensions of the other",
    note = "to repeat along another axis, write `.insert_axis::<AXIS>()` or `.broadcast::<Shape![…]>()`",
    note = "beside a generic shape `S`, write a scalar on the right, or add the bound `(): Broadcast<S, Output = S>`"
)]
pub trait Broadcast<Other>: super::sealed::Sealed {
    /// The longer of the two.
    type Output: Shape;
}

#[diagnostic::do_not_recommend]
impl<S: Shape> Broadcast<S> for S {
    type Output = S;
}

/// Shapes that can be multiplied as matrices.
#[diagnostic::on_unimplemented(
    message = "matmul cannot multiply `{Self}` by `{Right}`",
    label = "the left side's last dimension must be the right side's last but one",
    note = "the right side is one matrix, or has the same leading dimensions as the left"
)]
pub trait Matmul<Right>: Shape {
    /// The product's shape.
    type Output: Shape;
}

/// Shapes that have an axis of this number.
#[diagnostic::on_unimplemented(message = "the shape `{Self}` has no axis {AXIS}", label = "axes count from 0")]
pub trait HasAxis<const AXIS: usize>: Shape {
    /// Its size.
    type Dim: Dim;
    /// The shape without it.
    type Without: Shape;
    /// The shape with `D` in its place.
    type With<D: Dim>: Shape;
    /// The shape with two dimensions in its place.
    type Split<D: Dim, E: Dim>: Shape;
    /// The shape with `D` in place of it and the next.
    type Merged<D: Dim>: Shape;
}

/// Shapes that can gain an axis at this position.
#[diagnostic::on_unimplemented(
    message = "the shape `{Self}` cannot gain an axis {AXIS}",
    label = "axes count from 0, and a shape has up to 6"
)]
pub trait Insert<const AXIS: usize>: Shape {
    /// The longer shape.
    type With<D: Dim>: Shape;
}

/// Shapes of at least one axis.
#[diagnostic::on_unimplemented(message = "this operation needs at least one axis, but the shape is `{Self}`")]
pub trait Rows: Shape {
    /// The first dimension, and then `D`.
    #[rustfmt::skip] // The compiler quotes the next line when it cannot infer `D`.
    type Flat<D: Dim>: Shape; // Write the size, `flatten::<Const<N>>()`, or the type, `let y: Tensor![…] = …;`
    /// The shape without its last dimension.
    type Leading: Shape;
}

/// Shapes whose first axis can count the steps of a scan.
#[diagnostic::on_unimplemented(message = "a sequence needs an axis of steps, but the shape is `{Self}`")]
pub trait Steps: Shape {
    /// The shape of one step.
    type Step: Shape;
    /// The shape of as many steps of `S`.
    type Of<S: Shape>: Shape;
}

/// Shapes whose last dimension is `D`.
#[diagnostic::on_unimplemented(
    message = "this layer takes a last dimension of `{D}`, but the tensor's shape is `{Self}`",
    label = "the dimensions differ",
    note = "if their sizes are equal, pass `x.fit_axis::<AXIS>()`"
)]
pub trait EndsWith<D>: Shape + sealed::EndsWith<D> {
    /// The shape with `E` as its last dimension.
    type With<E: Dim>: Shape;
}

/// Shapes that can gain a last dimension. Beyond six, the result is [`AnyShape`].
pub trait Append: Shape {
    /// The longer shape.
    type With<D: Dim>: Shape;
}

/// Shapes of at least two axes.
#[diagnostic::on_unimplemented(message = "this operation needs at least two axes, but the shape is `{Self}`")]
pub trait Matrices: Shape {
    /// The shape with its last two dimensions swapped.
    type Transposed: Shape;
}

/// A batch, channels, and one to three spatial axes.
#[diagnostic::on_unimplemented(
    message = "this operation needs a batch, channels and 1 to 3 more axes, but the shape is `{Self}`"
)]
pub trait Image: Shape {
    /// The shape after pooling.
    type Pooled<const KERNEL: usize, const STRIDE: usize, const PADDING: usize>: Shape;
    /// The shape with each spatial axis `N` times as long.
    type Enlarged<const N: usize>: Shape;
}

/// An [`Image`] with its spatial axes as a shape of their own.
pub trait HasField: Image {
    /// The axes after the batch and the channels.
    type Field: Shape;
}

/// An [`Image`] whose spatial axes can become `F`.
#[diagnostic::on_unimplemented(
    message = "the spatial axes of `{Self}` cannot become `{F}`",
    label = "give one size for each axis after the batch and the channels, as in `Shape![7, 7]`"
)]
pub trait WithField<F: Shape>: Image {
    /// The shape with those axes.
    type Output: Shape;
}

/// The tuple of the dimensions, if there is one.
macro_rules! shape {
    ($a:ident $b:ident $c:ident $d:ident $e:ident $f:ident $($more:ident)+) => { AnyShape };
    ($($dim:ident)*) => { ($($dim,)*) };
}

pub(super) use shape;

macro_rules! axes {
    ([$($before:ident)*] [] $($numbers:literal)*) => {};
    ([$($before:ident)*] [$own:ident $($next:ident $($after:ident)*)?] $number:literal $($numbers:literal)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $own: Dim, $($next: Dim, $($after: Dim),*)?> HasAxis<$number> for ($($before,)* $own, $($next, $($after),*)?) {
            type Dim = $own;
            type Without = shape!($($before)* $($next $($after)*)?);
            type With<X: Dim> = shape!($($before)* X $($next $($after)*)?);
            type Split<X: Dim, Y: Dim> = shape!($($before)* X Y $($next $($after)*)?);
            type Merged<X: Dim> = shape!($($before)* X $($($after)*)?);
        }

        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $($next: Dim, $($after: Dim),*)?> Insert<$number> for shape!($($before)* $($next $($after)*)?) {
            type With<X: Dim> = shape!($($before)* X $($next $($after)*)?);
        }

        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $own: Dim, $($next: Dim, $($after: Dim),*)?> Broadcast<shape!($($next $($after)*)?)>
            for ($($before,)* $own, $($next, $($after),*)?)
        {
            type Output = Self;
        }

        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $own: Dim, $($next: Dim, $($after: Dim),*)?> Broadcast<($($before,)* $own, $($next, $($after),*)?)>
            for shape!($($next $($after)*)?)
        {
            type Output = ($($before,)* $own, $($next, $($after),*)?);
        }

        axes!([$($before)* $own] [$($next $($after)*)?] $($numbers)*);
    };
}

macro_rules! any_rank {
    ($([$($dim:ident)*])*) => {$(
        axes!([] [$($dim)*] 0 1 2 3 4 5);

        #[diagnostic::do_not_recommend]
        impl<$($dim: Dim),*> Broadcast<AnyShape> for ($($dim,)*) {
            type Output = AnyShape;
        }

        #[diagnostic::do_not_recommend]
        impl<$($dim: Dim),*> Broadcast<($($dim,)*)> for AnyShape {
            type Output = AnyShape;
        }

        #[diagnostic::do_not_recommend]
        impl<$($dim: Dim),*> Matmul<AnyShape> for ($($dim,)*) {
            type Output = AnyShape;
        }

        impl<$($dim: Dim),*> Append for ($($dim,)*) {
            type With<X: Dim> = shape!($($dim)* X);
        }
    )*};
}
any_rank!([] [A] [A B] [A B C] [A B C D] [A B C D E] [A B C D E F]);

macro_rules! rows {
    ($($first:ident [$($leading:ident)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($leading: Dim,)* K: Dim> Rows for ($($leading,)* K,) {
            type Flat<X: Dim> = ($first, X);
            type Leading = ($($leading,)*);
        }

        impl<$($leading,)* K> sealed::EndsWith<K> for ($($leading,)* K,) {}

        #[diagnostic::do_not_recommend]
        impl<$($leading: Dim,)* K: Dim> EndsWith<K> for ($($leading,)* K,) {
            type With<X: Dim> = ($($leading,)* X,);
        }

        #[diagnostic::do_not_recommend]
        impl<$($leading: Dim,)* K: Dim, N: Dim> Matmul<(K, N)> for ($($leading,)* K,) {
            type Output = ($($leading,)* N,);
        }
    )*};
}
rows!(K [] A [A] A [A B] A [A B C] A [A B C D] A [A B C D E]);

macro_rules! batches {
    ($([$($batch:ident)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($batch: Dim,)* M: Dim, K: Dim, N: Dim> Matmul<($($batch,)* K, N)> for ($($batch,)* M, K) {
            type Output = ($($batch,)* M, N);
        }

        #[diagnostic::do_not_recommend]
        impl<$($batch: Dim,)* M: Dim, N: Dim> Matrices for ($($batch,)* M, N) {
            type Transposed = ($($batch,)* N, M);
        }
    )*};
}
batches!([A] [A B] [A B C] [A B C D]);

impl<M: Dim, N: Dim> Matrices for (M, N) {
    type Transposed = (N, M);
}

macro_rules! images {
    ($([$($field:ident $other:ident),*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<B: Dim, C: Dim, $($field: Dim),*> Image for (B, C, $($field),*) {
            type Pooled<const K: usize, const S: usize, const P: usize> = (B, C, $(Pooled<K, S, P, $field>),*);
            type Enlarged<const N: usize> = (B, C, $(Times<N, $field>),*);
        }

        impl<B: Dim, C: Dim, $($field: Dim),*> HasField for (B, C, $($field),*) {
            type Field = ($($field,)*);
        }

        #[diagnostic::do_not_recommend]
        impl<B: Dim, C: Dim, $($field: Dim, $other: Dim),*> WithField<($($other,)*)> for (B, C, $($field),*) {
            type Output = (B, C, $($other),*);
        }

        #[diagnostic::do_not_recommend]
        impl<B: Dim, C: Dim, $($field: Dim),*> WithField<AnyShape> for (B, C, $($field),*) {
            type Output = AnyShape;
        }
    )*};
}
images!([W X] [H Y, W X] [D Z, H Y, W X]);

// `AnyShape` passes every rule, and leaves the checks to the graph.

#[diagnostic::do_not_recommend]
impl<Right: Shape> Matmul<Right> for AnyShape {
    type Output = Self;
}

impl<const AXIS: usize> HasAxis<AXIS> for AnyShape {
    type Dim = Const<0>;
    type Without = Self;
    type With<D: Dim> = Self;
    type Split<D: Dim, E: Dim> = Self;
    type Merged<D: Dim> = Self;
}

impl<D> sealed::EndsWith<D> for AnyShape {}

#[diagnostic::do_not_recommend]
impl<D: Dim> EndsWith<D> for AnyShape {
    type With<E: Dim> = Self;
}

impl<const AXIS: usize> Insert<AXIS> for AnyShape {
    type With<D: Dim> = Self;
}

impl Rows for AnyShape {
    type Flat<D: Dim> = Self;
    type Leading = Self;
}

impl Append for AnyShape {
    type With<D: Dim> = Self;
}

impl Matrices for AnyShape {
    type Transposed = Self;
}

impl Image for AnyShape {
    type Pooled<const K: usize, const S: usize, const P: usize> = Self;
    type Enlarged<const N: usize> = Self;
}

impl HasField for AnyShape {
    type Field = Self;
}

#[diagnostic::do_not_recommend]
impl<F: Shape> WithField<F> for AnyShape {
    type Output = Self;
}

impl Steps for AnyShape {
    type Step = Self;
    type Of<S: Shape> = Self;
}

macro_rules! steps {
    ($([$($dim:ident)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<L: Dim, $($dim: Dim),*> Steps for (L, $($dim,)*) {
            type Step = ($($dim,)*);
            type Of<S: Shape> = S::After<L>;
        }
    )*};
}
steps!([] [A] [A B] [A B C] [A B C D] [A B C D E]);
