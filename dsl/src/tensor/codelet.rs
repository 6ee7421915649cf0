//! Calling element codelets on tensors.

use tilewright_codelets::element::{self, Argument, Codelet, Join, Operand, trace};
use tilewright_runtime::Float;

use super::Tensor;
use super::elementwise::check_broadcast;
use crate::shape::{Broadcast, Shape};
use crate::tensor::handle::{GraphId, Handle};

impl<T: Float, S: Shape> element::Value for Tensor<T, S> {
    type Handle = Handle;

    #[track_caller]
    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Handle>; I]) -> [Self; O] {
        let tensor =
            |argument: &Argument<Handle>| if let Argument::Varying(handle) = argument { Some(*handle) } else { None };
        let handles: Vec<Handle> = arguments.iter().filter_map(tensor).collect();
        let function = trace::<C, I, O>();
        let graph = GraphId::of(&handles);
        let outputs = graph.record(C::NAME, &handles, |state, values| {
            check_broadcast::<S>(&state.graph, values)?;
            state.graph.map(values, &[T::DTYPE; O], |builder, mut tensors| {
                let ids = arguments.map(|argument| match argument {
                    Argument::Plain(number) => builder.constant(number),
                    Argument::Varying(_) => *tensors.split_off_first().expect("there is an input for each tensor"),
                });
                builder.call(function, &ids)
            })
        });
        std::array::from_fn(|index| Self::new(graph.handle(outputs.as_ref().map(|outputs| outputs[index]))))
    }
}

impl<T: Float, S: Shape, R: Shape> Operand<Tensor<T, R>> for Tensor<T, S> {
    fn into_argument(self) -> Argument<Handle> {
        Argument::Varying(self.handle)
    }
}

impl<T: Float, S: Shape> Join<f32> for Tensor<T, S> {
    type Output = Self;
}

impl<T: Float, S: Broadcast<R>, R: Shape> Join<Tensor<T, R>> for Tensor<T, S> {
    type Output = Tensor<T, S::Output>;
}
