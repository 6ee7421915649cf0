//! The memory that belongs to one session: the variables that change, and what is hoisted from those.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tilewright_compiler::Key;
use tilewright_runtime::{Blob, Result};

/// Keeps the slot of a hoisted result from being reused.
pub(super) type Lease = Arc<usize>;

/// Blobs in numbered slots, each with the time of its last change.
#[derive(Default)]
pub(crate) struct OwnMemory {
    pub blobs: Vec<Blob>,
    /// For each slot, the value of `clock` after its last change, or 0.
    versions: Vec<u64>,
    clock: u64,
    /// The slot of each hoisted result, which all programs and sizes share.
    results: HashMap<Key, (usize, Weak<usize>)>,
    free: Vec<usize>,
}

impl OwnMemory {
    /// With so many empty slots for variables. Results go after them.
    pub fn new(variables: usize) -> Self {
        let blobs = std::iter::repeat_with(Blob::default).take(variables).collect();
        Self { blobs, versions: vec![0; variables], ..Self::default() }
    }

    /// How many changes there have been.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    pub fn note_change(&mut self, slot: usize) {
        self.clock += 1;
        self.versions[slot] = self.clock;
    }

    pub(super) fn version(&self, slot: usize) -> u64 {
        self.versions[slot]
    }

    /// The slot of each of these results, by its key and its size. Those that are new have the version 0.
    pub(super) fn lease(&mut self, results: &[(Key, usize)]) -> Result<Vec<Lease>> {
        self.free_unused();
        let mut new: Vec<_> = results.iter().filter(|(key, _)| !self.results.contains_key(key)).collect();
        new.sort_unstable();
        new.dedup();
        let blobs = Blob::side_by_side(&Vec::from_iter(new.iter().map(|(_, bytes)| *bytes)))?;
        let mut leases = Vec::new();
        for (&(key, _), blob) in new.into_iter().zip(blobs) {
            let slot = self.free.pop().unwrap_or_else(|| {
                self.blobs.push(Blob::default());
                self.versions.push(0);
                self.blobs.len() - 1
            });
            self.blobs[slot] = blob;
            leases.push(Lease::new(slot));
            self.results.insert(key, (slot, leases.last().map(Arc::downgrade).unwrap_or_default()));
        }
        Ok(results.iter().filter_map(|(key, _)| self.results[key].1.upgrade()).collect())
    }

    /// Frees the results that no executable is linked to any more.
    pub fn free_unused(&mut self) {
        for (_, (slot, _)) in self.results.extract_if(|_, (_, lease)| lease.strong_count() == 0) {
            self.blobs[slot] = Blob::default();
            self.versions[slot] = 0;
            self.free.push(slot);
        }
    }
}
