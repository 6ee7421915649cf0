//! Calling element codelets that take or give integers or `bool` on tensors.

use std::marker::PhantomData;

use tilewright_codelets::element::{Carrier, Gives, Merge, Mixed, Pass, Passed, Takes, trace_mixed};
use tilewright_runtime::{DType, Element, Float};

use super::Tensor;
use super::elementwise::check_broadcast;
use super::handle::{GraphId, Handle};
use crate::shape::{Broadcast, Shape};

/// The carrier of a call on tensors, which broadcast to `S`. `F` is the type of those that hold floats.
pub struct OnTensors<F, S>(PhantomData<(F, S)>);

/// Stands for the type of floats in a call that has no tensor of them.
pub struct NoFloats;

/// What the tensors of a call say of its floats.
pub trait Floats {
    /// The type of the float results.
    type Float: Float;
}

impl Floats for NoFloats {
    type Float = f32;
}

impl<T: Float> Floats for T {
    type Float = T;
}

/// What two sets of tensors say together.
#[diagnostic::on_unimplemented(
    message = "a codelet cannot take tensors of `{Self}` and of `{Other}` together",
    note = "convert one with `.cast()`"
)]
pub trait Agrees<Other> {
    /// The one that has floats, if either has.
    type Output: Floats;
}

impl<F: Floats> Agrees<F> for NoFloats {
    type Output = F;
}

impl<T: Float> Agrees<NoFloats> for T {
    type Output = T;
}

impl<T: Float> Agrees<T> for T {
    type Output = T;
}

impl<F: Floats, S: Shape> Carrier for OnTensors<F, S> {
    type Handle = Handle;

    #[track_caller]
    fn apply<C: Mixed<I, O>, const I: usize, const O: usize>(arguments: [Passed<Handle>; I]) -> [Handle; O] {
        let tensor =
            |argument: &Passed<Handle>| if let Passed::Varying(handle) = argument { Some(*handle) } else { None };
        let handles: Vec<Handle> = arguments.iter().filter_map(tensor).collect();
        let body = trace_mixed::<C, I, O>();
        let dtypes = C::OUTPUTS.map(|dtype| if dtype == DType::F32 { F::Float::DTYPE } else { dtype });
        let graph = GraphId::of(&handles);
        let outputs = graph.record(C::NAME, &handles, |state, values| {
            check_broadcast::<S>(&state.graph, values)?;
            state.graph.map(values, &dtypes, |builder, mut tensors| {
                let ids = arguments.map(|argument| match argument {
                    Passed::Float(value) => builder.constant(value),
                    Passed::Truth(value) => builder.constant(value.into()),
                    Passed::Whole(value) => builder.integer(value),
                    Passed::Varying(_) => *tensors.split_off_first().expect("there is an input for each tensor"),
                });
                builder.inline(&body, &ids)
            })
        });
        std::array::from_fn(|index| graph.handle(outputs.as_ref().map(|outputs| outputs[index])))
    }
}

impl<F: Floats, S: Shape> Merge<f32> for OnTensors<F, S> {
    type Output = Self;
}

impl<F: Agrees<G>, G, S: Broadcast<R>, R: Shape> Merge<OnTensors<G, R>> for OnTensors<F, S> {
    type Output = OnTensors<F::Output, S::Output>;
}

impl<T, S> Pass<Handle> for Tensor<T, S> {
    fn pass(self) -> Passed<Handle> {
        Passed::Varying(self.handle)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Float, S: Shape> Takes<f32> for Tensor<T, S> {
    type Carrier = OnTensors<T, S>;
}

impl<F: Floats, S: Shape> Gives<f32> for OnTensors<F, S> {
    type Value = Tensor<F::Float, S>;

    fn give(handle: Handle) -> Self::Value {
        Tensor::new(handle)
    }
}

macro_rules! exact_types {
    ($($exact:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape> Takes<$exact> for Tensor<$exact, S> {
            type Carrier = OnTensors<NoFloats, S>;
        }

        impl<F: Floats, S: Shape> Gives<$exact> for OnTensors<F, S> {
            type Value = Tensor<$exact, S>;

            fn give(handle: Handle) -> Self::Value {
                Tensor::new(handle)
            }
        }
    )*};
}
exact_types!(bool, i8, i16, i32, i64, u8, u16, u32, u64);
