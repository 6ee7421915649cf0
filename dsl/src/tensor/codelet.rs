//! Calling element codelets on tensors.

use std::cell::RefCell;

use tilewright_codelets::element::{self, Argument, Codelet, Join, Operand, trace};
use tilewright_codelets::expr::{Builder, Id};
use tilewright_runtime::Float;

use super::Tensor;
use super::elementwise::check_broadcast;
use crate::handle::{GraphId, Handle};
use crate::shape::{Broadcast, Shape};

impl<T: Float, S: Shape> element::Value for Tensor<T, S> {
    type Handle = Handle;

    #[track_caller]
    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Handle>; I]) -> [Self; O] {
        let tensor =
            |argument: &Argument<Handle>| if let Argument::Varying(handle) = argument { Some(*handle) } else { None };
        let (handles, function): (Vec<Handle>, _) = (arguments.iter().filter_map(tensor).collect(), trace::<C, I, O>());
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

/// A node of an expression that is being built, so that the library's codelets can be called inside one.
#[derive(Clone, Copy)]
pub(crate) struct Traced<'a, 'b>(&'a RefCell<&'b mut Builder>, Id);

impl Traced<'_, '_> {
    pub fn run<const I: usize, const O: usize>(
        builder: &mut Builder,
        inputs: [Id; I],
        body: impl for<'a, 'b> FnOnce([Traced<'a, 'b>; I]) -> [Traced<'a, 'b>; O],
    ) -> Vec<Id> {
        let builder = RefCell::new(builder);
        body(inputs.map(|id| Traced(&builder, id))).map(|output| output.1).into()
    }
}

impl element::Value for Traced<'_, '_> {
    type Handle = Self;

    fn apply<C: Codelet<I, O>, const I: usize, const O: usize>(arguments: [Argument<Self>; I]) -> [Self; O] {
        let mut builders = arguments
            .iter()
            .filter_map(|argument| if let Argument::Varying(node) = argument { Some(node.0) } else { None });
        let builder = builders.next().expect("`Join` gives `f32` when every argument is plain");
        let ids = arguments.map(|argument| match argument {
            Argument::Plain(number) => builder.borrow_mut().constant(number),
            Argument::Varying(node) => node.1,
        });
        let outputs = builder.borrow_mut().call(trace::<C, I, O>(), &ids);
        std::array::from_fn(|index| Self(builder, outputs[index]))
    }
}

impl Operand<Self> for Traced<'_, '_> {
    fn into_argument(self) -> Argument<Self> {
        Argument::Varying(self)
    }
}

impl Join<f32> for Traced<'_, '_> {
    type Output = Self;
}

impl Join<Self> for Traced<'_, '_> {
    type Output = Self;
}
