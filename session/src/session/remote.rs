//! The host's side of remote buffers, which are in host memory or in files.

use std::ops::Range;

use tilewright_compiler::{Initial, Origin, Role, Type, Value};
use tilewright_runtime::{BufferId, Result, fail};

use super::{Data, Session};

/// A remote buffer may be too big for a copy, so it is initialised and saved in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
/// An entry of this size fills most of the huge pages that it touches.
const LARGE_ENTRY_BYTES: usize = 8 << 20;

impl Session {
    /// An entry of a remote buffer, aligned for its elements.
    pub fn read_entry(&mut self, remote: Value, index: usize) -> Result<&[u8]> {
        let (buffer, range) = self.locate_entry(remote, index)?;
        if self.engine.is_in_file(buffer) {
            self.engine.read(buffer, range.start, self.entry.resize(range.len())?)?;
            Ok(self.entry.bytes())
        } else {
            Ok(&self.engine.buffer(buffer)[range])
        }
    }

    /// Replaces an entry of a remote buffer.
    pub fn write_entry(&mut self, remote: Value, index: usize, data: &dyn Data) -> Result {
        let graph = self.compiled.graph();
        let entry = Type::new(graph.dtype(remote), &graph.shape(remote)[1..]);
        data.extent().check(|| format!("an entry of {}", graph.describe(remote)), &entry)?;
        let (buffer, range) = self.locate_entry(remote, index)?;
        self.engine.write(buffer, range.start, &data.bytes())
    }

    /// The buffer that holds an entry, and the entry's bytes in it.
    fn locate_entry(&self, value: Value, index: usize) -> Result<(BufferId, Range<usize>)> {
        let graph = self.compiled.graph();
        let entries = graph.shape(value)[0];
        let Some(buffer) = self.remote_buffer(value).filter(|_| index < entries) else {
            fail!(Input, "the index is {index}, but {} has {entries} entries", graph.describe(value));
        };
        let bytes = graph.ty(value).bytes() / entries;
        Ok((buffer, index * bytes..(index + 1) * bytes))
    }

    /// The engine's buffer for a value, if that is a remote buffer.
    pub(super) fn remote_buffer(&self, value: Value) -> Option<BufferId> {
        let is_remote = self.compiled.graph().values()[value.0].role == Role::Remote;
        self.compiled.code().views[value.0].as_ref().filter(|_| is_remote).map(|view| view.buffer)
    }

    /// Gives huge pages to the buffers that would not waste them. Others may get a few small, scattered writes.
    pub(super) fn choose_remote_pages(&self) {
        let graph = self.compiled.graph();
        for value in graph.variables(|role| role == Role::Remote) {
            let starts_untouched = matches!(graph.values()[value.0].origin, Origin::Variable(Initial::Zeros));
            if let Ok((buffer, entry)) = self.locate_entry(value, 0)
                && (!starts_untouched || entry.len() >= LARGE_ENTRY_BYTES)
            {
                self.engine.prefer_huge_pages(buffer);
            }
        }
    }

    /// Shows `visit` a variable in row-major order: in pieces of whole elements if it is in a file, and otherwise at once.
    pub(crate) fn visit_contents(&mut self, value: Value, mut visit: impl FnMut(&[u8]) -> Result) -> Result {
        let in_file = self.remote_buffer(value).filter(|&buffer| self.engine.is_in_file(buffer));
        let Some(buffer) = in_file.filter(|_| !self.missing.contains(&value)) else {
            return visit(&self.contents(value)?);
        };
        let bytes = self.compiled.graph().ty(value).bytes();
        let mut piece = vec![0; bytes.min(PIECE_BYTES)];
        for start in (0..bytes).step_by(PIECE_BYTES) {
            piece.truncate(bytes - start);
            self.engine.read(buffer, start, &mut piece)?;
            visit(&piece)?;
        }
        Ok(())
    }

    pub(super) fn initialise_remote(&mut self, value: Value, initial: &Initial) -> Result {
        let Some(buffer) = self.remote_buffer(value) else { return Ok(()) };
        let name = self.seed_name(value);
        let dtype = self.compiled.graph().dtype(value);
        let bytes = self.compiled.graph().ty(value).bytes();
        let mut piece = vec![0; bytes.min(PIECE_BYTES)];
        for start in (0..bytes).step_by(PIECE_BYTES) {
            piece.truncate(bytes - start);
            initial.write_part(dtype, self.seed, &name, start / dtype.bytes(), &mut piece);
            self.engine.write(buffer, start, &piece)?;
        }
        Ok(())
    }
}
