//! The memory for the tensors of a predictor's running programs.
//!
//! A large program has work for several cores, and running others beside it would only add their memory to its own. So
//! it counts as several calls.

use std::time::Duration;

use tilewright_runtime::{Blob, Result, Stop, fail, machine};

use super::PATIENCE;
use super::lender::Lender;

/// A program takes one core's turn for so many bytes of tensors.
const BYTES_PER_CORE: usize = 16 << 20;

#[derive(Default)]
struct Arena {
    memory: Blob,
    /// The most that has been used. The rest is not resident.
    used: usize,
}

/// The lender has `cores × runs` shares, so that both a core and one of the runs are a whole number of them.
pub(super) struct Arenas {
    cores: usize,
    runs: usize,
    lender: Lender<Arena>,
}

impl Arenas {
    /// A limit of the user's on the runs at one time is never exceeded.
    pub fn new(limit: Option<usize>) -> Result<Self> {
        if limit == Some(0) {
            fail!(Options, "there must be at least one concurrent run");
        }
        let cores = machine::cores();
        let runs = limit.unwrap_or(cores).min(cores);
        let patience = if limit.is_some() { Duration::MAX } else { PATIENCE };
        Ok(Self { cores, runs, lender: Lender::new(cores * runs, patience, |arena| arena.used) })
    }

    /// Waits for the turn of a program with so many `bytes` and `threads`, and gives `work` the largest idle arena.
    pub fn lend<R>(
        &self,
        bytes: usize,
        threads: usize,
        stop: Stop<'_>,
        work: impl FnOnce(&mut Blob) -> Result<R>,
    ) -> Result<R> {
        let cores = bytes.div_ceil(BYTES_PER_CORE).min(threads).min(self.cores);
        self.lender.lend(
            self.cores.max(cores * self.runs),
            stop,
            || Ok(Arena::default()),
            |arena| {
                let outcome = work(&mut arena.memory);
                arena.used = arena.used.max(bytes).min(arena.memory.len());
                outcome
            },
        )
    }
}
