//! The host's side of uploads, downloads and calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{error, fmt};

use bytemuck::checked::{cast_slice, cast_slice_mut};
use tilewright_compiler::{self as compiler, CallInfo, Value};
use tilewright_runtime::{DType, Element, Error, ErrorKind, Host, Result, fail};

use super::{host::Arguments, staging::Staging};
use crate::handle::{GraphId, Handle};
use crate::replica::Channel;
use crate::shape::Shape;
use crate::tensors::Declared;
use crate::{Feed, Fetch, HostFunction, Tensor};

/// What a callback gives. Its error ends the run, and is the [source](error::Error::source) of the run's.
pub type CallbackResult<T = ()> = Result<T, Box<dyn error::Error + Send + Sync>>;

type Input<'a> = Box<dyn FnMut(&mut [u8]) -> Result + 'a>;
type Output<'a> = Box<dyn FnMut(&[u8]) -> Result + 'a>;
/// Takes the graph, the call, all downloads and all uploads.
type Code<'a> = Box<dyn FnMut(&compiler::Graph, &CallInfo, &[Staging], &mut [Staging]) -> Result + 'a>;

/// Buffers and callbacks for [`Session::run_with`](crate::Session::run_with). Each upload or download takes the next batch.
///
/// Callbacks run on the caller's thread. An error or a panic in one ends the run.
#[derive(Default)]
#[must_use]
pub struct Streams<'a> {
    inputs: Vec<(Handle, Input<'a>)>,
    outputs: Vec<(Handle, Output<'a>)>,
    functions: Vec<(String, [Vec<Declared>; 2], Code<'a>)>,
}

impl<'a> Streams<'a> {
    /// Nothing connected.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds an input from consecutive batches. A later run goes on where the last one stopped.
    pub fn input<T: Element, S: Shape>(mut self, tensor: Tensor<T, S>, batches: &'a [T]) -> Self {
        let mut taken = 0;
        let feed = move |bytes: &mut [u8]| {
            let count = bytes.len() / size_of::<T>();
            let Some(batch) = batches.get(taken..taken + count).filter(|_| batches.len().is_multiple_of(count)) else {
                fail!(
                    Input,
                    "a batch has {count} elements, but its buffer has {}, of which {taken} are used",
                    batches.len()
                );
            };
            bytes.copy_from_slice(bytemuck::cast_slice(batch));
            taken += count;
            Ok(())
        };
        self.inputs.push((tensor.handle, Box::new(feed)));
        self
    }

    /// Feeds an input from a callback, which must fill every element.
    pub fn input_with<T: Element, S: Shape>(
        mut self,
        tensor: Tensor<T, S>,
        mut fill: impl FnMut(&mut [T]) -> CallbackResult + 'a,
    ) -> Self {
        let feed = move |bytes: &mut [u8]| {
            // Not every byte is a `bool`.
            if T::DTYPE == DType::Bool {
                bytes.fill(0);
            }
            fill(cast_slice_mut(bytes)).map_err(Error::callback)
        };
        self.inputs.push((tensor.handle, Box::new(feed)));
        self
    }

    /// Appends each download of a tensor to `batches`.
    pub fn output<T: Element, S: Shape>(mut self, tensor: Tensor<T, S>, batches: &'a mut Vec<T>) -> Self {
        let append = move |bytes: &[u8]| {
            let batch: &[T] = cast_slice(bytes);
            if batches.try_reserve(batch.len()).is_err() {
                fail!(OutOfMemory, "the system refused room for {} elements after {}", batch.len(), batches.len());
            }
            batches.extend_from_slice(batch);
            Ok(())
        };
        self.outputs.push((tensor.handle, Box::new(append)));
        self
    }

    /// Gives each download of a tensor to a callback.
    pub fn output_with<T: Element, S: Shape>(
        mut self,
        tensor: Tensor<T, S>,
        mut take: impl FnMut(&[T]) -> CallbackResult + 'a,
    ) -> Self {
        self.outputs.push((tensor.handle, Box::new(move |bytes| take(cast_slice(bytes)).map_err(Error::callback))));
        self
    }

    /// Gives a host function its code. Arguments and results are as those of [`Session::run`](crate::Session::run), reversed.
    pub fn function<In: Fetch, Out: Feed<D>, D>(
        mut self,
        function: &HostFunction<In, Out>,
        mut code: impl FnMut(In::Host<'_>) -> CallbackResult<D> + 'a,
    ) -> Self {
        let call = move |graph: &compiler::Graph, call: &CallInfo, downloaded: &[Staging], written: &mut [Staging]| {
            let mut arguments = call.arguments[1..].iter().map(|argument| downloaded[argument.0].bytes());
            let data = code(In::fetch(&mut || arguments.next().unwrap_or_default())).map_err(Error::callback)?;
            let results = Arguments { values: &call.results, visit: &|visit| Out::__visit(&data, visit) };
            results.try_for_each(|result, given| {
                let name = || format!("result {}", call.results.iter().take_while(|&&other| other != result).count());
                given.extent().check(name, graph.ty(result)).and_then(|()| written[result.0].fill(&given.bytes()))
            })
        };
        self.functions.push((function.name.clone(), [In::declared(), Out::declared()], Box::new(call)));
        self
    }

    pub(super) fn feeds(&self, handle: Handle) -> bool {
        self.inputs.iter().any(|(own, _)| *own == handle)
    }

    /// Fails unless every stream is one of the program's, and every function that it calls is here.
    pub(super) fn check(
        &self,
        name: &str,
        info: &compiler::ProgramInfo,
        graph: &compiler::Graph,
        value: impl Fn(Handle) -> Result<Value>,
    ) -> Result {
        let inputs = self.inputs.iter().map(|(handle, _)| (handle, &info.uploads, "upload"));
        for (&handle, own, verb) in
            inputs.chain(self.outputs.iter().map(|(handle, _)| (handle, &info.downloads, "download")))
        {
            if !own.contains(&value(handle)?) {
                fail!(Input, "{} is connected, but `{name}` does not {verb} it", graph.describe(value(handle)?));
            }
        }
        for call in info.calls.values() {
            let Some((_, sides, _)) = self.functions.iter().rfind(|(own, ..)| *own == call.name) else {
                fail!(Input, "`{name}` calls the host function `{}`: connect it with `Streams::function`", call.name);
            };
            for (declared, values) in sides.iter().zip([&call.arguments[1..], &call.results]) {
                if declared.len() != values.len() {
                    fail!(
                        Input,
                        "`{}` is called with {} tensors where its type here has {}",
                        call.name,
                        values.len(),
                        declared.len()
                    );
                }
                declared
                    .iter()
                    .zip(values)
                    .try_for_each(|(declared, &value)| declared.check(&call.name, graph.ty(value)))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Streams<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams")
            .field("inputs", &self.inputs.len())
            .field("outputs", &self.outputs.len())
            .finish_non_exhaustive()
    }
}

/// The host of one run. Each value has a stream of its own number.
pub(super) struct Run<'a, 'b> {
    pub id: GraphId,
    pub graph: &'a compiler::Graph,
    pub info: &'a compiler::ProgramInfo,
    pub arguments: Arguments<'a>,
    pub streams: &'a mut Streams<'b>,
    pub written: &'a mut [Staging],
    pub downloaded: &'a mut [Staging],
    pub channels: &'a [Channel],
}

fn guarded(subject: impl FnOnce() -> String, callback: impl FnOnce() -> Result) -> Result {
    let outcome = catch_unwind(AssertUnwindSafe(callback))
        .unwrap_or_else(|panic| Err(Error::of_panic(ErrorKind::Callback, "it panicked", panic)));
    outcome.map_err(|error| error.about(subject()))
}

impl Host for Run<'_, '_> {
    fn upload(&mut self, stream: usize, bytes: &mut [u8]) -> Result {
        let handle = self.id.handle(Some(Value(stream)));
        if let Some((_, feed)) = self.streams.inputs.iter_mut().rfind(|(own, _)| *own == handle && !bytes.is_empty()) {
            return guarded(|| format!("the stream of {}", self.graph.describe(Value(stream))), || feed(bytes));
        }
        if !self.arguments.values.contains(&Value(stream)) {
            bytes.copy_from_slice(self.written[stream].bytes());
        }
        self.arguments.for_each(|value, given| {
            if value.0 == stream {
                bytes.copy_from_slice(&given.bytes());
            }
        });
        Ok(())
    }

    fn download(&mut self, stream: usize, bytes: &[u8]) -> Result {
        self.downloaded[stream].fill(bytes)?;
        let handle = self.id.handle(Some(Value(stream)));
        let mut takers = self.streams.outputs.iter_mut().filter(|(own, _)| *own == handle);
        takers.try_for_each(|(_, take)| {
            guarded(
                || format!("the stream of {}", self.graph.describe(Value(stream))),
                || take(self.downloaded[stream].bytes()),
            )
        })
    }

    fn start(&mut self, collective: usize, bytes: &[u8]) -> Result {
        self.channels[collective].start(bytes)
    }

    fn finish(&mut self, collective: usize, bytes: &mut [u8]) -> Result {
        self.channels[collective].finish(|received| bytes.copy_from_slice(received))
    }

    fn call(&mut self, function: usize) -> Result {
        let call = self.info.calls.get(&function);
        let code = call.and_then(|call| self.streams.functions.iter_mut().rfind(|(name, ..)| *name == call.name));
        let Some((call, (name, _, code))) = call.zip(code) else {
            fail!(Internal, "host function {function} is not connected")
        };
        guarded(|| format!("the host function `{name}`"), || code(self.graph, call, self.downloaded, self.written))
    }
}
