//! Calling an element codelet that takes or gives integers or `bool`.
//!
//! Its arguments differ in type, so a call is typed by its *carrier*: what all of them have in common. That is `f32` for
//! plain values, a [`Number`] inside another codelet, and (in the `dsl` crate) a shape for tensors.

use std::cell::RefCell;

use tilewright_runtime::simd::{Portable, Simd};
use tilewright_runtime::{DType, Element};

use super::real::{Lanes, Tracer};
use super::{Lift, Mask, Number, Real, Whole, WholeType};
use crate::expr::{Builder, Expr};

/// The body of such a codelet, with `I` inputs and `O` outputs.
pub trait Mixed<const I: usize, const O: usize> {
    /// The user's name for it.
    const NAME: &'static str;
    /// The types of the inputs, with `f32` for any float.
    const INPUTS: [DType; I];
    /// Those of the outputs.
    const OUTPUTS: [DType; O];

    /// Evaluates the body on plain values or on symbols, as `R` decides.
    fn evaluate<R: Real>(real: R, inputs: [Untyped<R>; I]) -> [Untyped<R>; O];
}

/// Traces the codelet's body into an expression.
pub fn trace_mixed<C: Mixed<I, O>, const I: usize, const O: usize>() -> Expr {
    let builder = RefCell::new(Builder::default());
    let real = Tracer(&builder);
    let inputs = std::array::from_fn(|index| {
        let id = builder.borrow_mut().input(index, C::INPUTS[index]);
        match C::INPUTS[index] {
            DType::F32 => Untyped::Number(Number { real, value: id }),
            DType::Bool => Untyped::Mask(Mask { real, truth: id }),
            _ => Untyped::Whole(real, id),
        }
    });
    let outputs = C::evaluate(real, inputs).map(|output| match output {
        Untyped::Number(Number { value: id, .. }) | Untyped::Mask(Mask { truth: id, .. }) | Untyped::Whole(_, id) => id,
    });
    builder.borrow().finish(&outputs)
}

/// A value inside a codelet, of any type.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Untyped<R: Real> {
    Number(Number<R>),
    Mask(Mask<R>),
    Whole(R, R::Whole),
}

impl<R: Real> Untyped<R> {
    fn real(self) -> R {
        let (Self::Number(Number { real, .. }) | Self::Mask(Mask { real, .. }) | Self::Whole(real, _)) = self;
        real
    }
}

/// An argument of a call.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Passed<Handle> {
    Float(f32),
    Truth(bool),
    Whole(i64),
    /// One that differs between elements.
    Varying(Handle),
}

impl<R: Real> Passed<Untyped<R>> {
    fn lift(self, real: R) -> Untyped<R> {
        match self {
            Self::Float(value) => Untyped::Number(value.lift(real)),
            Self::Truth(value) => Untyped::Mask(value.lift(real)),
            Self::Whole(value) => Untyped::Whole(real, real.whole(value)),
            Self::Varying(value) => value,
        }
    }
}

type Plain = Lanes<Portable>;

/// A type in such a codelet's signature.
pub trait Kind: Element {
    /// What it is inside the codelet.
    type Lifted<R: Real>;
    /// Restores the type. The signature guarantees that it is the right one.
    fn typed<R: Real>(value: Untyped<R>) -> Self::Lifted<R>;
    /// Forgets the type.
    fn untyped<R: Real>(value: Self::Lifted<R>) -> Untyped<R>;
    /// A plain value as an argument.
    fn passed<Handle>(self) -> Passed<Handle>;
    /// The result of a call on plain values.
    fn plain(value: Self::Lifted<Plain>) -> Self;
}

macro_rules! kinds {
    ($([$($generic:ident)?] $kind:ty => $lifted:ty {
        $pattern:pat => $typed:expr, |$value:ident| $untyped:expr, $plain:expr, |$this:ident| $passed:expr
    })*) => {$(
        impl$(<$generic: WholeType>)? Kind for $kind {
            type Lifted<R: Real> = $lifted;

            fn typed<R: Real>(value: Untyped<R>) -> $lifted {
                let $pattern = value else { unreachable!("the signature gives each value its type") };
                $typed
            }

            fn untyped<R: Real>($value: $lifted) -> Untyped<R> {
                $untyped
            }

            fn passed<Handle>($this) -> Passed<Handle> {
                $passed
            }

            fn plain($value: Self::Lifted<Plain>) -> Self {
                $plain
            }
        }
    )*};
}
kinds! {
    [] f32 => Number<R> {
        Untyped::Number(number) => number,
        |number| Untyped::Number(number), Portable.first(number.value),
        |self| Passed::Float(self)
    }
    [] bool => Mask<R> {
        Untyped::Mask(mask) => mask,
        |mask| Untyped::Mask(mask), Portable.any(mask.truth),
        |self| Passed::Truth(self)
    }
    [T] T => Whole<R, T> {
        Untyped::Whole(real, value) => Whole::new(real, value),
        |whole| Untyped::Whole(whole.real, whole.value), T::narrow(whole.value),
        |self| Passed::Whole(self.widen())
    }
}

/// What the arguments of a call have in common.
pub trait Carrier {
    /// The type that each varying argument is passed as, and that each result comes as.
    type Handle: Copy;
    /// Runs or records `C`.
    #[track_caller]
    fn apply<C: Mixed<I, O>, const I: usize, const O: usize>(arguments: [Passed<Self::Handle>; I])
    -> [Self::Handle; O];
}

/// What can be passed for a parameter of type `K`.
#[diagnostic::on_unimplemented(
    message = "this codelet takes `{K}` here, not `{Self}`",
    note = "pass a value or a tensor of that type; convert a tensor with `.cast()`"
)]
pub trait Takes<K> {
    /// The carrier of a call that has only this argument.
    type Carrier: Carrier;
}

/// An argument of a call whose carrier has this handle.
pub trait Pass<Handle> {
    /// Converts it to the form that all arguments of the call share.
    fn pass(self) -> Passed<Handle>;
}

/// A carrier that can give a result of type `K`.
pub trait Gives<K>: Carrier {
    /// The type of that result.
    type Value;
    /// Restores that type.
    fn give(handle: Self::Handle) -> Self::Value;
}

/// The carrier of a call that has arguments of both carriers.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot take these arguments together",
    note = "pass plain values, or tensors whose trailing dimensions agree and whose floats have one type"
)]
pub trait Merge<Other> {
    /// `f32` if both are, and otherwise the one that varies between elements.
    type Output: Carrier;
}

/// The carriers of a call's arguments, as nested pairs.
pub trait Carriers {
    /// That of the call.
    type Carrier: Carrier;
}

impl Carriers for () {
    type Carrier = f32;
}

impl<First: Merge<Rest::Carrier>, Rest: Carriers> Carriers for (First, Rest) {
    type Carrier = First::Output;
}

impl Carrier for f32 {
    type Handle = Untyped<Plain>;

    fn apply<C: Mixed<I, O>, const I: usize, const O: usize>(
        arguments: [Passed<Self::Handle>; I],
    ) -> [Self::Handle; O] {
        let real = Lanes(Portable);
        C::evaluate(real, arguments.map(|argument| argument.lift(real)))
    }
}

impl<C: Carrier> Merge<C> for f32 {
    type Output = C;
}

#[diagnostic::do_not_recommend]
impl<K: Kind> Takes<K> for K {
    type Carrier = f32;
}

impl<K: Kind, Handle> Pass<Handle> for K {
    fn pass(self) -> Passed<Handle> {
        self.passed()
    }
}

impl<K: Kind> Gives<K> for f32 {
    type Value = K;

    fn give(handle: Self::Handle) -> K {
        K::plain(K::typed(handle))
    }
}

impl<R: Real> Carrier for Number<R> {
    type Handle = Untyped<R>;

    fn apply<C: Mixed<I, O>, const I: usize, const O: usize>(
        arguments: [Passed<Self::Handle>; I],
    ) -> [Self::Handle; O] {
        let varying = |argument: &Passed<Untyped<R>>| {
            if let Passed::Varying(value) = argument { Some(value.real()) } else { None }
        };
        let real = arguments.iter().find_map(varying).expect("`Merge` gives `f32` when every argument is plain");
        C::evaluate(real, arguments.map(|argument| argument.lift(real)))
    }
}

impl<R: Real> Merge<f32> for Number<R> {
    type Output = Self;
}

impl<R: Real> Merge<Self> for Number<R> {
    type Output = Self;
}

impl<R: Real, K: Kind> Gives<K> for Number<R> {
    type Value = K::Lifted<R>;

    fn give(handle: Untyped<R>) -> K::Lifted<R> {
        K::typed(handle)
    }
}

macro_rules! lifted_arguments {
    ($([$($generic:ident)?] $kind:ty => $lifted:ty),*) => {$(
        impl<R: Real $(, $generic: WholeType)?> Takes<$kind> for $lifted {
            type Carrier = Number<R>;
        }

        impl<R: Real $(, $generic: WholeType)?> Pass<Untyped<R>> for $lifted {
            fn pass(self) -> Passed<Untyped<R>> {
                Passed::Varying(<$kind as Kind>::untyped(self))
            }
        }
    )*};
}
lifted_arguments!([] f32 => Number<R>, [] bool => Mask<R>, [T] T => Whole<R, T>);
