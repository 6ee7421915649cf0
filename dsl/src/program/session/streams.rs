//! Typed buffers and callbacks for uploads, downloads and calls.

use std::{error, fmt};

use bytemuck::checked::{cast_slice, cast_slice_mut};
use tilewright_compiler::Value;
use tilewright_runtime::{DType, Element, Error, Result, fail};
use tilewright_session::{self as untyped, HostCall};

use crate::shape::Shape;
use crate::tensor::handle::Handle;
use crate::tensor::nested::Declared;
use crate::{Compiled, Feed, Fetch, HostFunction, Tensor};

/// What a callback gives. Its error ends the run, and is the [source](error::Error::source) of the run's.
pub type CallbackResult<T = ()> = Result<T, Box<dyn error::Error + Send + Sync>>;

/// Buffers and callbacks for [`Session::run_with`](crate::Session::run_with). Each upload or download takes the next batch.
///
/// Callbacks run on the caller's thread. An error or a panic in one ends the run.
#[derive(Default)]
#[must_use]
pub struct Streams<'a> {
    pub(super) untyped: untyped::Streams<'a>,
    pub(super) connections: Connections,
}

impl<'a> Streams<'a> {
    /// Nothing connected.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds an input from consecutive batches. A later run goes on where the last one stopped.
    pub fn input<T: Element, S: Shape>(mut self, tensor: Tensor<T, S>, batches: &'a [T]) -> Self {
        let mut taken = 0;
        let source = move |bytes: &mut [u8]| {
            let count = bytes.len() / size_of::<T>();
            let total = batches.len();
            let Some(batch) = batches.get(taken..taken + count).filter(|_| total.is_multiple_of(count)) else {
                fail!(Input, "a batch has {count} elements, but its buffer has {total}, of which {taken} are used");
            };
            bytes.copy_from_slice(bytemuck::cast_slice(batch));
            taken += count;
            Ok(())
        };
        self.untyped.add_input(self.connections.add_tensor(tensor.handle), Box::new(source));
        self
    }

    /// Feeds an input from a callback, which must fill every element.
    pub fn input_with<T: Element, S: Shape>(
        mut self,
        tensor: Tensor<T, S>,
        mut fill: impl FnMut(&mut [T]) -> CallbackResult + 'a,
    ) -> Self {
        let source = move |bytes: &mut [u8]| {
            // The memory may hold anything, and not every byte is a `bool`.
            if T::DTYPE == DType::Bool {
                bytes.fill(0);
            }
            fill(cast_slice_mut(bytes)).map_err(Error::callback)
        };
        self.untyped.add_input(self.connections.add_tensor(tensor.handle), Box::new(source));
        self
    }

    /// Appends each download of a tensor to `batches`.
    pub fn output<T: Element, S: Shape>(mut self, tensor: Tensor<T, S>, batches: &'a mut Vec<T>) -> Self {
        let sink = move |bytes: &[u8]| {
            let batch: &[T] = cast_slice(bytes);
            if batches.try_reserve(batch.len()).is_err() {
                fail!(OutOfMemory, "the system refused room for {} elements after {}", batch.len(), batches.len());
            }
            batches.extend_from_slice(batch);
            Ok(())
        };
        self.untyped.add_output(self.connections.add_tensor(tensor.handle), Box::new(sink));
        self
    }

    /// Gives each download of a tensor to a callback.
    pub fn output_with<T: Element, S: Shape>(
        mut self,
        tensor: Tensor<T, S>,
        mut take: impl FnMut(&[T]) -> CallbackResult + 'a,
    ) -> Self {
        let sink = move |bytes: &[u8]| take(cast_slice(bytes)).map_err(Error::callback);
        self.untyped.add_output(self.connections.add_tensor(tensor.handle), Box::new(sink));
        self
    }

    /// Gives a host function its code. It takes its arguments as [`Session::run`](crate::Session::run) gives results,
    /// and returns its results as that takes data.
    pub fn function<In: Fetch, Out: Feed<D>, D>(
        mut self,
        function: &HostFunction<In, Out>,
        mut code: impl FnMut(In::Host<'_>) -> CallbackResult<D> + 'a,
    ) -> Self {
        let untyped_code = move |call: &mut HostCall<'_>| {
            let mut arguments = call.arguments();
            let results = code(In::fetch(&mut || arguments.next().unwrap_or_default())).map_err(Error::callback)?;
            call.set_results(&|visit| Out::__visit(&results, visit))
        };
        self.untyped.add_function(&function.name, Box::new(untyped_code));
        let ty = FunctionType { name: function.name.clone(), arguments: In::declared(), results: Out::declared() };
        self.connections.functions.push(ty);
        self
    }
}

impl fmt::Debug for Streams<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.untyped.fmt(f)
    }
}

/// The handles and types that were connected. They can be checked only when a run tells which graph they are for.
#[derive(Default)]
pub(super) struct Connections {
    tensors: Vec<Handle>,
    functions: Vec<FunctionType>,
}

struct FunctionType {
    name: String,
    arguments: Vec<Declared>,
    results: Vec<Declared>,
}

impl Connections {
    /// Returns the handle's value, which means something only if [`check`](Self::check) passes.
    fn add_tensor(&mut self, handle: Handle) -> Value {
        self.tensors.push(handle);
        handle.unchecked_value()
    }

    /// Fails unless every tensor is one of this graph's, and the program calls each function with the types given here.
    pub fn check(&self, compiled: &Compiled, program: &untyped::Program) -> Result {
        for &handle in &self.tensors {
            compiled.value(handle)?;
        }
        for call in compiled.untyped.host_calls(program.index()) {
            if let Some(function) = self.functions.iter().rfind(|function| function.name == call.name) {
                // The first argument is empty, and only identifies the call.
                check_types(compiled, &call.name, &function.arguments, &call.arguments[1..])?;
                check_types(compiled, &call.name, &function.results, &call.results)?;
            }
        }
        Ok(())
    }
}

fn check_types(compiled: &Compiled, function: &str, declared: &[Declared], values: &[Value]) -> Result {
    if declared.len() != values.len() {
        fail!(Input, "`{function}` is called with {} tensors where its type here has {}", values.len(), declared.len());
    }
    let graph = compiled.untyped.graph();
    declared.iter().zip(values).try_for_each(|(declared, &value)| declared.check(function, graph.ty(value)))
}
