//! The host's side of uploads, downloads and calls.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tilewright_compiler::{CallInfo, Graph, ProgramInfo, Value};
use tilewright_runtime::{Error, ErrorKind, Host, Result, fail};

use super::data::{Arguments, DataList};
use super::sizes::Renaming;
use super::staging::{HostCopies, Staging};
use crate::replica::Channel;

type Source<'a> = Box<dyn FnMut(&mut [u8]) -> Result + 'a>;
type Sink<'a> = Box<dyn FnMut(&[u8]) -> Result + 'a>;
type Function<'a> = Box<dyn FnMut(&mut HostCall<'_>) -> Result + 'a>;

/// The callbacks of a run. They are called on the caller's thread, with bytes that are aligned for their elements.
///
/// An error or a panic in one ends the run.
#[derive(Default)]
pub struct Streams<'a> {
    inputs: Vec<(Value, Source<'a>)>,
    outputs: Vec<(Value, Sink<'a>)>,
    functions: Vec<(String, Function<'a>)>,
}

impl<'a> Streams<'a> {
    /// Makes `source` fill each upload of `input`, in place of any earlier source.
    pub fn add_input(&mut self, input: Value, source: Source<'a>) {
        self.inputs.push((input, source));
    }

    /// Shows `sink` each download of `output`, after any earlier sinks.
    pub fn add_output(&mut self, output: Value, sink: Sink<'a>) {
        self.outputs.push((output, sink));
    }

    /// Gives the host function `name` its code, in place of any earlier code.
    pub fn add_function(&mut self, name: &str, function: Function<'a>) {
        self.functions.push((name.into(), function));
    }

    pub(super) fn feeds(&self, value: Value) -> bool {
        self.inputs.iter().any(|(input, _)| *input == value)
    }

    /// Fails unless every stream is one of the program's, and every function that it calls is here.
    pub(super) fn check(&self, program: &str, info: &ProgramInfo, graph: &Graph) -> Result {
        if let Some((input, _)) = self.inputs.iter().find(|(input, _)| !info.uploads.contains(input)) {
            fail!(Input, "{} is connected, but `{program}` does not upload it", graph.describe(*input));
        }
        if let Some((output, _)) = self.outputs.iter().find(|(output, _)| !info.downloads.contains(output)) {
            fail!(Input, "{} is connected, but `{program}` does not download it", graph.describe(*output));
        }
        for CallInfo { name, .. } in info.calls.values() {
            if self.functions.iter().all(|(connected, _)| connected != name) {
                fail!(Input, "`{program}` calls the host function `{name}`: connect it with `Streams::function`");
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

/// One call of a host function, as its code sees it.
pub struct HostCall<'a> {
    graph: &'a Graph,
    info: &'a CallInfo,
    renaming: &'a Renaming,
    downloads: &'a [Staging],
    uploads: &'a mut [Staging],
}

impl<'a> HostCall<'a> {
    /// The bytes of each argument.
    pub fn arguments(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let Self { downloads, renaming, .. } = *self;
        // The first download is empty, and only identifies the call.
        self.info.arguments[1..].iter().map(|&argument| downloads[renaming.in_session(argument).0].bytes())
    }

    /// Gives the call its results. It fails if one has the wrong size.
    pub fn set_results(&mut self, data: DataList<'_>) -> Result {
        let mut position = 0;
        Arguments { values: &self.info.results, data }.try_for_each(|result, data| {
            data.extent().check(|| format!("result {position}"), self.graph.ty(result))?;
            position += 1;
            self.uploads[self.renaming.in_session(result).0].fill(&data.bytes())
        })
    }
}

/// What the engine calls during one run. The engine's stream `n` transfers `Value(n)` of the plan's graph.
pub(super) struct RunHost<'a, 'b> {
    pub graph: &'a Graph,
    pub info: &'a ProgramInfo,
    /// The rest is in terms of the session's own graph.
    pub renaming: &'a Renaming,
    pub arguments: Arguments<'a>,
    pub streams: &'a mut Streams<'b>,
    pub copies: &'a mut HostCopies,
    /// One for each collective of the executable.
    pub channels: &'a [Channel],
}

/// Calls a user's callback, turns its panic into an error, and names `subject` in any error.
fn guarded(subject: impl FnOnce() -> String, callback: impl FnOnce() -> Result) -> Result {
    let outcome = catch_unwind(AssertUnwindSafe(callback))
        .unwrap_or_else(|panic| Err(Error::of_panic(ErrorKind::Callback, "it panicked", panic)));
    outcome.map_err(|error| error.about(subject()))
}

impl Host for RunHost<'_, '_> {
    fn upload(&mut self, stream: usize, bytes: &mut [u8]) -> Result {
        let value = self.renaming.in_session(Value(stream));
        if !bytes.is_empty()
            && let Some((_, source)) = self.streams.inputs.iter_mut().rfind(|(input, _)| *input == value)
        {
            return guarded(|| format!("the stream of {}", self.graph.describe(Value(stream))), || source(bytes));
        }
        if self.arguments.values.contains(&value) {
            self.arguments.for_each(|argument, data| {
                if argument == value {
                    bytes.copy_from_slice(&data.bytes());
                }
            });
        } else {
            bytes.copy_from_slice(self.copies.uploads[value.0].bytes());
        }
        Ok(())
    }

    fn download(&mut self, stream: usize, bytes: &[u8]) -> Result {
        let value = self.renaming.in_session(Value(stream));
        let copy = &mut self.copies.downloads[value.0];
        copy.fill(bytes)?;
        self.graph.shape(Value(stream)).clone_into(&mut copy.shape);
        for (_, sink) in self.streams.outputs.iter_mut().filter(|(output, _)| *output == value) {
            guarded(|| format!("the stream of {}", self.graph.describe(Value(stream))), || sink(copy.bytes()))?;
        }
        Ok(())
    }

    fn start(&mut self, collective: usize, bytes: &[u8]) -> Result {
        self.channels[self.renaming.collective(collective)].start(bytes)
    }

    fn finish(&mut self, collective: usize, bytes: &mut [u8]) -> Result {
        self.channels[self.renaming.collective(collective)].finish(|received| bytes.copy_from_slice(received))
    }

    fn call(&mut self, number: usize) -> Result {
        if let Some(info) = self.info.calls.get(&number)
            && let Some((name, function)) = self.streams.functions.iter_mut().rfind(|(name, _)| *name == info.name)
        {
            let HostCopies { uploads, downloads } = self.copies;
            let mut call = HostCall { graph: self.graph, info, renaming: self.renaming, downloads, uploads };
            return guarded(|| format!("the host function `{name}`"), || function(&mut call));
        }
        fail!(Internal, "host function {number} is not connected")
    }
}
