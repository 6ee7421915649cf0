//! The host's copies of tensors.

use std::collections::BTreeSet;

use tilewright_compiler::{ProgramInfo, Value};
use tilewright_runtime::{Result, fail, machine, zeroed_vec};

use crate::Compiled;

/// The host's copy of a tensor, aligned for any element.
#[derive(Clone, Debug, Default)]
pub(super) struct Staging {
    words: Vec<u64>,
    bytes: usize,
    pub is_filled: bool,
}

impl Staging {
    /// Returns the bytes to be written. It allocates only if the size changes, and they are then zeros.
    pub fn resize(&mut self, bytes: usize) -> Result<&mut [u8]> {
        if self.bytes != bytes {
            self.words = zeroed_vec(bytes.div_ceil(size_of::<u64>()))?;
            self.bytes = bytes;
        }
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
        let graph = compiled.graph();
        let code = compiled.code();
        let allocate = |copies: &mut [Staging], value: Value| match copies[value.0].resize(graph.ty(value).bytes()) {
            Ok(_) => Ok(()),
            Err(error) => Err(error.about(format_args!("the host's copy of {}", graph.describe(value)))),
        };
        let mut uploads = vec![Staging::default(); code.views.len()];
        let mut downloads = uploads.clone();
        for info in &code.programs {
            for value in copied_to_host(info) {
                allocate(&mut downloads, value)?;
            }
            for &value in info.calls.values().flat_map(|call| &call.results) {
                allocate(&mut uploads, value)?;
            }
        }
        Ok(Self { uploads, downloads })
    }
}

/// What a program copies to the host: its outputs, and the arguments of its host functions.
fn copied_to_host(info: &ProgramInfo) -> impl Iterator<Item = Value> {
    info.downloads.iter().chain(info.calls.values().flat_map(|call| &call.arguments)).copied()
}

/// The tensors and the copies may each fit a cgroup's limit while their sum does not. No allocation would fail then,
/// and the process would be killed in its first run.
fn check_room(compiled: &Compiled) -> Result {
    let graph = compiled.graph();
    let code = compiled.code();
    let Some(limit) = machine::memory_bytes() else { return Ok(()) };
    let tensors = code.executable.shared_bytes;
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
