//! Calling an element codelet on plain numbers, inside another codelet, or (in the `dsl` crate) on tensors.

use std::{cell::RefCell, marker::PhantomData};

use tilewright_runtime::simd::{MAX_LANES, Portable, Simd};
use tilewright_runtime::{Cpu, with_lanes};

use super::real::{Lanes, Tracer};
use super::{Lift, Number, Real};
use crate::expr::{Builder, Function, Native, Op};
use crate::strip::{Registers, STRIP};

/// The body of an element codelet with `I` inputs and `O` outputs.
pub trait Codelet<const I: usize, const O: usize> {
    /// The user's name for it.
    const NAME: &'static str;
    /// See [`Function::native`].
    const NATIVE: Option<Native>;
    /// See [`Function::derivative`].
    const DERIVATIVE: Option<fn() -> Function> = None;
    /// See [`Function::generated`].
    const GENERATED: Option<fn() -> Function> = None;
    /// See [`Function::is_generated`].
    const IS_GENERATED: bool = false;

    /// Evaluates the body on vectors or on symbols, as `R` decides.
    fn evaluate<R: Real>(real: R, inputs: [Number<R>; I]) -> [Number<R>; O];
}

/// Traces the codelet's body into an expression.
pub fn trace<C: Codelet<I, O>, const I: usize, const O: usize>() -> Function {
    let builder = RefCell::new(Builder::default());
    let real = Tracer(&builder);
    let inputs = std::array::from_fn(|index| Number { real, value: builder.borrow_mut().push(Op::Input(index), &[]) });
    let outputs = C::evaluate(real, inputs).map(|output| output.value);
    let body = builder.borrow().finish(&outputs);
    // The compiled code has floats only, and knows nothing of the derivatives that other codelets name.
    let has_integers = body.has(&|op| matches!(op, Op::Integer(_)));
    let names_derivative = body.has(&|op| matches!(op, Op::Call(callee) if callee.0.derivative.is_some()));
    Function {
        name: C::NAME,
        body,
        native: C::NATIVE.filter(|_| !has_integers),
        derivative: C::DERIVATIVE,
        generated: C::GENERATED.filter(|_| !has_integers && !names_derivative),
        is_generated: C::IS_GENERATED,
    }
}

/// Runs the codelet on the interpreter's registers. This is its [`Native`] code.
#[inline(always)]
pub fn run_native<C: Codelet<I, O>, const I: usize, const O: usize>(
    cpu: Cpu,
    registers: &mut Registers<'_>,
    inputs: &[usize],
    outputs: &[usize],
) {
    with_lanes!(cpu, |simd| registers.map(
        simd,
        inputs,
        outputs,
        #[inline(always)]
        |vectors| on_lanes::<_, C, I, O>(simd, vectors)
    ))
}

#[inline(always)]
fn on_lanes<S: Simd, C: Codelet<I, O>, const I: usize, const O: usize>(
    simd: S,
    vectors: [S::Vector; I],
) -> [S::Vector; O] {
    let real = Lanes(simd);
    let mut numbers = [0f32.lift(real); I];
    for index in 0..I {
        numbers[index].value = vectors[index];
    }
    let results = C::evaluate(real, numbers);
    let mut vectors = [simd.splat(0.0); O];
    for index in 0..O {
        vectors[index] = results[index].value;
    }
    vectors
}

/// An argument of a call in which plain `f32` numbers may be mixed with vectors or tensors.
#[derive(Clone, Copy)]
pub enum Argument<T> {
    /// The same for every element.
    Plain(f32),
    /// One that differs between elements.
    Varying(T),
}

/// The type of a codelet's results: an `f32`, a [`Number`] inside another codelet, or a tensor.
pub trait Value: Copy {
    /// The type that each varying argument is passed as.
    type Handle: Copy;
    /// Runs or records `C`.
    #[track_caller]
    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Self::Handle>; I]) -> [Self; O];
}

/// What can be passed to a codelet whose results are `V`.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot take `{Self}` here",
    note = "pass `f32` numbers, or float tensors of one element type"
)]
pub trait Operand<V: Value> {
    /// Converts it to the form that all arguments of the call share.
    fn into_argument(self) -> Argument<V::Handle>;
}

/// The result type of a call with arguments of both types.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot take `{Self}` together with `{Other}`",
    note = "pass `f32` numbers, or float tensors of one element type whose trailing dimensions agree"
)]
pub trait Join<Other> {
    /// `f32` if both are, and otherwise the type that varies between elements.
    type Output: Value;
}

/// The argument types of a call, as nested pairs.
pub trait Arguments {
    /// The type of each result.
    type Value: Value;
}

impl Arguments for () {
    type Value = f32;
}

impl<First: Join<Rest::Value>, Rest: Arguments> Arguments for (First, Rest) {
    type Value = First::Output;
}

impl<V: Value> Join<V> for f32 {
    type Output = V;
}

impl<R: Real> Join<f32> for Number<R> {
    type Output = Self;
}

impl<R: Real> Join<Self> for Number<R> {
    type Output = Self;
}

impl<V: Value> Operand<V> for f32 {
    #[inline(always)]
    fn into_argument(self) -> Argument<V::Handle> {
        Argument::Plain(self)
    }
}

impl<R: Real> Operand<Self> for Number<R> {
    #[inline(always)]
    fn into_argument(self) -> Argument<Self> {
        Argument::Varying(self)
    }
}

impl Value for f32 {
    type Handle = Self;

    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Self>; I]) -> [Self; O] {
        let real = Lanes(Portable);
        let inputs = arguments.map(|(Argument::Plain(value) | Argument::Varying(value))| value.lift(real));
        C::evaluate(real, inputs).map(|output| Portable.first(output.value))
    }
}

impl<R: Real> Value for Number<R> {
    type Handle = Self;

    #[inline(always)]
    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Self>; I]) -> [Self; O] {
        let mut varying = None;
        for argument in arguments {
            if let Argument::Varying(number) = argument {
                varying = Some(number);
            }
        }
        let Some(varying) = varying else { unreachable!("`Join` gives `f32` when every argument is plain") };
        let mut inputs = [varying; I];
        for index in 0..I {
            inputs[index] = match arguments[index] {
                Argument::Plain(value) => value.lift(varying.real),
                Argument::Varying(number) => number,
            };
        }
        varying.real.call::<C, I, O>(inputs)
    }
}

/// A number that a function's parameter of type `Taken` can take.
#[diagnostic::on_unimplemented(
    message = "a codelet can pass its numbers only to another codelet",
    label = "this is a plain function of `{Taken}`",
    note = "put `#[codelet]` on the function, or use a method such as `x.exp()`"
)]
pub trait PassesAs<Taken> {
    /// Returns the number unchanged.
    fn pass(self) -> Taken;
}

#[diagnostic::do_not_recommend]
impl<T> PassesAs<T> for T {
    #[inline(always)]
    fn pass(self) -> T {
        self
    }
}

/// A function's parameter. Its type is inferred before the argument's is compared, which allows a message of our own.
pub struct Parameter<Taken>(PhantomData<Taken>);

impl<Taken> Parameter<Taken> {
    /// Checks an argument. The call itself stays direct, so that it is surely inlined.
    #[inline(always)]
    pub fn take(self, argument: impl PassesAs<Taken>) -> Taken {
        argument.pass()
    }
}

/// A function whose parameters are the tuple `Taken`.
pub trait Callable<Taken> {
    /// A [`Parameter`] for each.
    type Parameters;
    /// The value of that tuple.
    const PARAMETERS: Self::Parameters;
}

macro_rules! callables {
    ($first:ident $($rest:ident)*) => {
        impl<Callee: Fn($first, $($rest),*) -> Out, Out, $first, $($rest),*> Callable<($first, $($rest),*)> for Callee {
            type Parameters = (Parameter<$first>, $(Parameter<$rest>),*);
            const PARAMETERS: Self::Parameters = (Parameter(PhantomData), $(Parameter::<$rest>(PhantomData)),*);
        }
        callables!($($rest)*);
    };
    () => {};
}
callables!(A B C D E F G H I J K L M N O P);

/// The parameters of a function that a codelet calls.
#[inline(always)]
pub fn parameters<Taken, Callee: Callable<Taken>>(_: Callee) -> Callee::Parameters {
    Callee::PARAMETERS
}

const _: () = assert!(STRIP.is_multiple_of(MAX_LANES));
