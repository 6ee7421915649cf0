//! Calling element codelets inside an expression that is being built.

use std::cell::RefCell;

use super::{Argument, Codelet, Join, Operand, Value, trace};
use crate::expr::{Builder, Id};

/// A node of an expression that is being built, so that the library's codelets can be called inside one.
#[derive(Clone, Copy)]
pub struct Traced<'a, 'b>(&'a RefCell<&'b mut Builder>, Id);

impl Traced<'_, '_> {
    /// Adds the nodes that `body` computes from `inputs`, and returns its outputs.
    pub fn run<const I: usize, const O: usize>(
        builder: &mut Builder,
        inputs: [Id; I],
        body: impl for<'a, 'b> FnOnce([Traced<'a, 'b>; I]) -> [Traced<'a, 'b>; O],
    ) -> Vec<Id> {
        let builder = RefCell::new(builder);
        body(inputs.map(|id| Traced(&builder, id))).map(|output| output.1).into()
    }
}

impl Value for Traced<'_, '_> {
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
