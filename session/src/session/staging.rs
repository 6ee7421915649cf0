//! The host's copies of tensors.

use std::collections::BTreeSet;

use tilewright_compiler::{ProgramInfo, Value};
use tilewright_runtime::{Error, Result, fail, machine, zeroed_vec};

use super::sizes::Renaming;
use crate::Compiled;

/// The host's copy of a tensor, aligned for any element.
#[derive(Clone, Debug, Default)]
pub(super) struct Staging {
    words: Vec<u64>,
    bytes: usize,
    /// The shape of the latest download, which may be of another size than the graph's.
    pub shape: Vec<usize>,
    pub is_filled: bool,
}

impl Staging {
    /// Makes room for so many bytes, and keeps those that it has.
    fn reserve(&mut self, bytes: usize) -> Result {
        let words = bytes.div_ceil(size_of::<u64>());
        if words > self.words.len() {
            let mut larger = zeroed_vec(words)?;
            let used = if self.is_filled { self.words.len() } else { 0 };
            larger[..used].copy_from_slice(&self.words[..used]);
            self.words = larger;
        }
        Ok(())
    }

    /// Returns the bytes to be written. It allocates only if there have never been so many.
    pub fn resize(&mut self, bytes: usize) -> Result<&mut [u8]> {
        self.reserve(bytes)?;
        self.bytes = bytes;
        Ok(&mut bytemuck::cast_slice_mut(&mut self.words)[..bytes])
    }

    pub fn fill(&mut self, bytes: &[u8]) -> Result {
        self.resize(bytes.len())?.copy_from_slice(bytes);
        self.is_filled = true;
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.bytes]
    }
}

/// A session's copies, indexed by value. Those that a run fills are allocated beforehand.
pub(super) struct HostCopies {
    /// What the host has written, or a host function has returned, for later uploads.
    pub uploads: Vec<Staging>,
    /// What the host last received.
    pub downloads: Vec<Staging>,
}

impl HostCopies {
    pub fn new(compiled: &Compiled) -> Result<Self> {
        check_room(compiled)?;
        let uploads = vec![Staging::default(); compiled.graph().values().len()];
        let mut copies = Self { downloads: uploads.clone(), uploads };
        copies.reserve(compiled, &Renaming::default())?;
        Ok(copies)
    }

    /// Makes room for all that the programs of `compiled` copy.
    pub fn reserve(&mut self, compiled: &Compiled, renaming: &Renaming) -> Result {
        let graph = compiled.graph();
        let reserve = |copies: &mut [Staging], value: Value| {
            let copy = &mut copies[renaming.in_session(value).0];
            copy.shape.reserve(graph.shape(value).len().saturating_sub(copy.shape.len()));
            let about = |error: Error| error.about(format_args!("the host's copy of {}", graph.describe(value)));
            copy.reserve(graph.ty(value).bytes()).map_err(about)
        };
        for info in &compiled.code().programs {
            copied_to_host(info).try_for_each(|value| reserve(&mut self.downloads, value))?;
            let mut results = info.calls.values().flat_map(|call| &call.results);
            results.try_for_each(|&value| reserve(&mut self.uploads, value))?;
        }
        Ok(())
    }
}

/// What a program copies to the host: its outputs, and the arguments of its host functions.
fn copied_to_host(info: &ProgramInfo) -> impl Iterator<Item = Value> {
    info.downloads.iter().chain(info.calls.values().flat_map(|call| &call.arguments)).copied()
}

/// The tensors and the copies may each fit a cgroup's limit while their sum does not. No allocation would fail then,
/// and the process would be killed in its first run.
pub(crate) fn check_room(compiled: &Compiled) -> Result {
    let graph = compiled.graph();
    let code = compiled.code();
    let Some(limit) = machine::memory_bytes() else { return Ok(()) };
    let tensors = code.executable.tensor_bytes();
    for (info, (name, _)) in code.programs.iter().zip(graph.programs()) {
        let outputs: BTreeSet<Value> = copied_to_host(info).collect();
        let copies = outputs.into_iter().map(|value| graph.ty(value).bytes()).fold(0, usize::saturating_add);
        if tensors.saturating_add(copies) > limit {
            fail!(
                OutOfMemory,
                "`{name}` needs {tensors} bytes for tensors and {copies} for the host's copies of its outputs, but this \
                 machine has {limit} for the process"
            );
        }
    }
    Ok(())
}
