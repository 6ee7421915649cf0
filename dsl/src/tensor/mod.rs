//! Typed handles of tensors, and the operations on them.

mod bits;
pub(crate) mod blocks;
pub(crate) mod codelet;
mod collectives;
pub(crate) mod convolution;
mod elementwise;
pub(crate) mod handle;
mod index;
mod inferred;
pub(crate) mod init;
mod layout;
mod loss;
mod mapping;
mod mixed_codelet;
mod narrow;
pub(crate) mod nested;
mod network;
pub mod plan;
pub(crate) mod product;
pub(crate) mod random;
mod reduce;
mod resize;
mod scan;
mod triangle;

use std::{fmt, marker::PhantomData};

pub use collectives::Reduce;
pub use convolution::{Convolution, Window};
pub use elementwise::{Branch, Operand};
pub use inferred::InferredDim;
pub use init::Init;
pub use mapping::Mapping;
pub use narrow::Scaled;
pub(crate) use narrow::scale_factor;
pub use nested::{Sequences, Tensors};
pub use product::Factor;
pub use scan::{Scan, scan};
use tilewright_codelets::expr::Op;
use tilewright_compiler::{self as compiler, Origin, Type, Value};
use tilewright_runtime::{DType, Element, Float, Result};

use self::handle::{GraphId, Handle};
use crate::shape::{AnyShape, Shape};

/// A tensor in a graph, with elements `T` and shape `S`. Write its type with `Tensor![f32; B, 784]`.
///
/// It is a `Copy` handle and holds no data. Operations on it add to its graph, and run when a program does.
#[must_use = "an operation on a tensor gives a new tensor"]
pub struct Tensor<T, S> {
    pub(crate) handle: Handle,
    types: PhantomData<fn() -> (T, S)>,
}

impl<T, S> Clone for Tensor<T, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, S> Copy for Tensor<T, S> {}

impl<T, S> fmt::Debug for Tensor<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.handle.inspect(|graph, value| format!("{}, {}", graph.ty(value), graph.describe(value)));
        write!(f, "Tensor({})", text.as_deref().unwrap_or("in no graph"))
    }
}

impl<T, S> Tensor<T, S> {
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, types: PhantomData }
    }

    /// The same tensor under a shape that nothing has checked.
    pub(crate) fn retyped<R>(self) -> Tensor<T, R> {
        Tensor::new(self.handle)
    }

    /// Records an operation whose result has these types by construction.
    #[track_caller]
    pub(crate) fn build(
        name: &str,
        handles: &[Handle],
        work: impl FnOnce(&mut compiler::Graph, &[Value]) -> Result<Value>,
    ) -> Self {
        Self::new(Handle::build(name, handles, |state, values| work(&mut state.graph, values)))
    }

    /// Records an operation on this tensor alone.
    #[track_caller]
    fn then<U, R>(self, name: &str, work: impl FnOnce(&mut compiler::Graph, Value) -> Result<Value>) -> Tensor<U, R> {
        Tensor::build(name, &[self.handle], |graph, values| work(graph, values[0]))
    }
}

impl Tensor<f32, AnyShape> {
    /// A tensor of any type. If it is an `f32` variable, this is the variable itself, which can be assigned.
    #[track_caller]
    pub(crate) fn as_f32(handle: Handle) -> Self {
        let graph = GraphId::of(&[handle]);
        graph.tensors(graph.record("cast", &[handle], |state, x| state.graph.cast(x[0], DType::F32)))
    }
}

impl GraphId {
    /// A number or a scalar tensor, as a tensor of this graph.
    #[track_caller]
    pub(crate) fn scalar(self, value: impl Operand<f32, (), Shape = ()>) -> Tensor<f32, ()> {
        let one = Op::Constant(1f32.to_bits());
        Tensor::<f32, ()>::build("scalar", &[self.handle(None)], |graph, _| graph.fill(one, DType::F32, &[])) * value
    }
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// Zeros, in the graph of the program or step that is being built.
    #[track_caller]
    pub fn zeros() -> Self {
        Self::new(Handle::build("zeros", &[], |state, _| state.graph.zeros(T::DTYPE, &state.sizes.required::<S>()?)))
    }

    /// A constant, in the graph of the program or step that is being built.
    #[track_caller]
    pub fn constant(init: impl Into<Init<T>>) -> Self {
        let recipe = init.into().0;
        Self::new(Handle::build("constant", &[], |state, _| {
            let shape = state.sizes.required::<S>()?;
            let origin = Origin::Constant(recipe.for_shape(&shape)?);
            state.graph.leaf(None, Type { dtype: T::DTYPE, shape }, origin)
        }))
    }

    /// Its sizes. They are empty if its graph is gone, or failed before the tensor was made.
    pub fn shape(self) -> Vec<usize> {
        self.handle.inspect(|graph, value| graph.shape(value).to_vec()).unwrap_or_default()
    }

    /// Replaces the contents of a variable. Later operations of the step see the new contents.
    #[track_caller]
    pub fn assign(self, value: Self) {
        let _ = Self::build("assign", &[self.handle, value.handle], |graph, x| graph.assign(x[0], x[1]).map(|()| x[0]));
    }

    /// The same tensor with a name, by which listings show it and a loaded program gives it.
    #[track_caller]
    pub fn named(self, name: &str) -> Self {
        self.then("named", |graph, x| graph.named(x, name))
    }

    /// The same elements, through which no gradient passes.
    #[track_caller]
    pub fn detach(self) -> Self {
        self.then("detach", compiler::Graph::detach)
    }

    /// Converts each element. Floats round to the nearest, with ties to even; the rest is as Rust's `as`.
    ///
    /// For an 8-bit float, use [`to_fp8`](Self::to_fp8).
    #[track_caller]
    pub fn cast<U: Element>(self) -> Tensor<U, S> {
        self.then("cast", |graph, x| graph.cast(x, U::DTYPE))
    }
}

impl<T: Float, S: Shape> Tensor<T, S> {
    /// A tensor of the same shape, with `value` in every element.
    #[track_caller]
    pub fn full_like(self, value: f32) -> Self {
        self.then("full_like", |graph, x| {
            graph.fill(Op::Constant(value.to_bits()), T::DTYPE, &graph.ty(x).shape.clone())
        })
    }
}
