//! The host's side of remote buffers, which are in host memory or in files.

use std::ops::Range;

use tilewright_compiler::{Initial, Origin, Role, Type, Value};
use tilewright_runtime::{Blob, Error, RemoteFile, Result, fail};

use super::{Data, Session};
use crate::link::{self, Place};

/// A remote buffer may be too big for a copy, so it is initialised and saved in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
/// An entry of this size fills most of the huge pages that it touches.
const LARGE_ENTRY_BYTES: usize = 8 << 20;

impl Session {
    /// An entry of a remote buffer, aligned for its elements.
    pub fn read_entry(&mut self, remote: Value, index: usize) -> Result<&[u8]> {
        let range = self.locate_entry(remote, index)?;
        if let Place::File(file) = &self.common.places[remote.0] {
            file.read(range.start, self.entry.resize(range.len())?)?;
            Ok(self.entry.bytes())
        } else {
            Ok(&self.common.own.blobs[remote.0][range])
        }
    }

    /// Replaces an entry of a remote buffer.
    pub fn write_entry(&mut self, remote: Value, index: usize, data: &dyn Data) -> Result {
        let graph = self.plan.compiled.graph();
        let entry = Type::new(graph.dtype(remote), &graph.shape(remote)[1..]);
        data.extent().check(|| format!("an entry of {}", graph.describe(remote)), &entry)?;
        let range = self.locate_entry(remote, index)?;
        self.write_remote(remote, range.start, &data.bytes())
    }

    /// The bytes of an entry in its buffer.
    fn locate_entry(&self, value: Value, index: usize) -> Result<Range<usize>> {
        let graph = self.plan.compiled.graph();
        let entries = graph.shape(value)[0];
        if !self.is_remote(value) || index >= entries {
            fail!(Input, "the index is {index}, but {} has {entries} entries", graph.describe(value));
        }
        let bytes = graph.ty(value).bytes() / entries;
        Ok(index * bytes..(index + 1) * bytes)
    }

    pub(super) fn is_remote(&self, value: Value) -> bool {
        self.plan.compiled.graph().values()[value.0].role == Role::Remote
    }

    /// Replaces the bytes of a remote buffer from `start` on.
    pub(super) fn write_remote(&mut self, remote: Value, start: usize, bytes: &[u8]) -> Result {
        match &self.common.places[remote.0] {
            Place::File(file) => file.write(start, bytes)?,
            _ => self.common.own.blobs[remote.0].write_sparsely(start, bytes),
        }
        Ok(())
    }

    /// Gives a remote buffer its file or its memory. Returns whether that is a file which had contents before.
    pub(super) fn place_remote(&mut self, remote: Value) -> Result<bool> {
        let graph = self.plan.compiled.graph();
        let (name, bytes) = (graph.name(remote), graph.ty(remote).bytes());
        if let Some((_, path)) = self.plan.compiled.options().remote_files.iter().find(|(buffer, _)| buffer == name) {
            let file = RemoteFile::open(path, bytes).map_err(|error| {
                Error::from(error).about(format_args!("cannot open {} for `{name}`", path.display()))
            })?;
            let is_kept = file.is_kept;
            self.common.places[remote.0] = Place::File(file.into());
            return Ok(is_kept);
        }
        // Huge pages would be wasted on a buffer that may get only a few small, scattered writes.
        let starts_untouched = matches!(graph.values()[remote.0].origin, Origin::Variable(Initial::Zeros));
        let is_sparse =
            starts_untouched && self.locate_entry(remote, 0).is_ok_and(|entry| entry.len() < LARGE_ENTRY_BYTES);
        self.make_own(remote, if is_sparse { Blob::sparse(bytes)? } else { Blob::zeroed(bytes)? });
        Ok(false)
    }

    /// Shows `visit` a variable in row-major order: in pieces of whole elements if it is in a file, and otherwise at once.
    pub(crate) fn visit_contents(&self, value: Value, mut visit: impl FnMut(&[u8]) -> Result) -> Result {
        let (Place::File(file), false) = (&self.common.places[value.0], self.missing.contains(&value)) else {
            return visit(&self.contents(value)?);
        };
        let bytes = self.plan.compiled.graph().ty(value).bytes();
        let mut piece = vec![0; bytes.min(PIECE_BYTES)];
        for start in (0..bytes).step_by(PIECE_BYTES) {
            piece.truncate(bytes - start);
            file.read(start, &mut piece)?;
            visit(&piece)?;
        }
        Ok(())
    }

    pub(super) fn initialise_remote(&mut self, value: Value, initial: &Initial) -> Result {
        let name = link::seed_name(self.plan.compiled.graph(), value);
        let dtype = self.plan.compiled.graph().dtype(value);
        let bytes = self.plan.compiled.graph().ty(value).bytes();
        let mut piece = vec![0; bytes.min(PIECE_BYTES)];
        for start in (0..bytes).step_by(PIECE_BYTES) {
            piece.truncate(bytes - start);
            initial.write_part(dtype, self.seed, &name, start / dtype.bytes(), &mut piece);
            self.write_remote(value, start, &piece)?;
        }
        Ok(())
    }
}
