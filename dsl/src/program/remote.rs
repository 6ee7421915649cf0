//! Buffers outside the tiles' memory.

use std::{fmt, marker::PhantomData};

use tilewright_codelets::expr::{IntegerOp, Op};
use tilewright_compiler::{self as compiler, Role, Type, Value};
use tilewright_runtime::{DType, Element, Integer, Result, fail};

use crate::shape::Shape;
use crate::tensor::handle::{GraphId, Handle};
use crate::{Graph, Init, Tensor};

/// Entries of one shape and type, in host memory or in [a file](crate::Options::remote_file).
///
/// Loads and stores keep the order in which they are written. They have no gradient.
pub struct RemoteBuffer<T, S> {
    pub(crate) handle: Handle,
    types: PhantomData<fn() -> (T, S)>,
}

mod sealed {
    pub enum Index {
        Constant(usize),
        Tensor(super::Handle),
    }

    pub trait Sealed {
        fn into_index(self) -> Index;
    }
}
use sealed::Index;

/// The index of an entry: a `usize`, or a tensor with one integer. One out of range makes the run fail.
pub trait Offset: sealed::Sealed {}

impl Offset for usize {}
impl sealed::Sealed for usize {
    fn into_index(self) -> Index {
        Index::Constant(self)
    }
}

impl<T: Integer, S: Shape> Offset for Tensor<T, S> {}
impl<T, S> sealed::Sealed for Tensor<T, S> {
    fn into_index(self) -> Index {
        Index::Tensor(self.handle)
    }
}

impl Graph {
    /// A remote buffer of so many entries. `init` gives the first contents of all of them.
    #[track_caller]
    pub fn remote_buffer<T: Element, S: Shape>(
        &self,
        name: &str,
        entries: usize,
        init: impl Into<Init<T>>,
    ) -> RemoteBuffer<T, S> {
        RemoteBuffer::new(self.id.handle(self.id.record("remote_buffer", &[], |state, _| {
            let shape = [vec![entries], state.sizes.required::<S>()?].concat();
            let initial = init.into().0.for_shape(&shape)?;
            state.graph.variable(name, Type { dtype: T::DTYPE, shape }, initial, Role::Remote)
        })))
    }
}

impl<T: Element, S: Shape> RemoteBuffer<T, S> {
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, types: PhantomData }
    }

    /// Copies an entry to the tiles.
    #[track_caller]
    pub fn remote_load(self, offset: impl Offset) -> Tensor<T, S> {
        Tensor::new(
            self.transfer("remote_load", offset.into_index(), &[], |graph, x, offset| graph.remote_load(x[0], offset)),
        )
    }

    /// Replaces an entry.
    #[track_caller]
    pub fn remote_store(self, offset: impl Offset, value: Tensor<T, S>) {
        self.transfer("remote_store", offset.into_index(), &[value.handle], |graph, x, offset| {
            graph.remote_store(x[0], offset, x[1]).map(|()| x[1])
        });
    }

    /// Records a load or a store. `work` takes the values of the buffer and of `others`, and the offset as a tensor.
    #[track_caller]
    fn transfer(
        self,
        name: &str,
        offset: Index,
        others: &[Handle],
        work: impl FnOnce(&mut compiler::Graph, &[Value], Value) -> Result<Value>,
    ) -> Handle {
        let mut handles = [&[self.handle], others].concat();
        if let Index::Tensor(offset) = offset {
            handles.push(offset);
        }
        let graph = GraphId::of(&handles);
        graph.handle(graph.record(name, &handles, |state, values| {
            let entries = state.graph.shape(values[0])[0];
            let graph = &mut state.graph;
            let offset = match offset {
                Index::Tensor(_) => values[values.len() - 1],
                Index::Constant(offset) if offset < entries => {
                    graph.fill(Op::Integer(IntegerOp::Constant(offset as i64)), DType::I64, &[])?
                }
                Index::Constant(offset) => {
                    fail!(Graph, "the offset is {offset}, but {} has {entries} entries", graph.describe(values[0]))
                }
            };
            work(graph, values, offset)
        }))
    }
}

impl<T, S> Clone for RemoteBuffer<T, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, S> Copy for RemoteBuffer<T, S> {}

impl<T, S> fmt::Debug for RemoteBuffer<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteBuffer").field(&Tensor::<T, S>::new(self.handle)).finish()
    }
}
