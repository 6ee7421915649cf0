//! Maps the barrier's epoch to the phase that the threads run in it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The work of one epoch.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub phase: usize,
    /// The counter of the innermost loop.
    pub iteration: usize,
}

/// Some iterations of consecutive phases, one phase in each epoch.
///
/// A worker that is late may read the fields while the calling thread writes the next schedule. `first_epoch` is
/// written first and read last, so a worker that has seen any new field also sees the new `first_epoch`. That is
/// beyond the worker's own epoch, so it finds no work, and never uses a mixture of two schedules.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Schedule {
    first_epoch: AtomicU64,
    end_epoch: AtomicU64,
    first_phase: AtomicU64,
    phases: AtomicU64,
    first_iteration: AtomicU64,
}

impl Schedule {
    /// Replaces the schedule. The previous one must have ended before `first_epoch`.
    pub(super) fn set(&self, first_epoch: u64, phases: Range<usize>, iterations: Range<usize>) {
        let count = phases.len() as u64;
        self.first_epoch.store(first_epoch, Release);
        self.end_epoch.store(first_epoch.saturating_add(count.saturating_mul(iterations.len() as u64)), Release);
        self.first_phase.store(phases.start as u64, Release);
        self.phases.store(count, Release);
        self.first_iteration.store(iterations.start as u64, Release);
    }

    /// Makes `epoch`, which has not ended yet, the last one.
    pub(super) fn stop_after(&self, epoch: u64) {
        self.end_epoch.store(epoch + 1, Release);
    }

    /// The work of `epoch`, or `None` if that is outside the schedule.
    pub(super) fn at(&self, epoch: u64) -> Option<Slot> {
        let end_epoch = self.end_epoch.load(Acquire);
        let first_phase = self.first_phase.load(Acquire);
        let phases = self.phases.load(Acquire);
        let first_iteration = self.first_iteration.load(Acquire);
        let first_epoch = self.first_epoch.load(Acquire);
        if !(first_epoch..end_epoch).contains(&epoch) {
            return None;
        }
        let step = epoch - first_epoch;
        Some(Slot {
            phase: (first_phase + step % phases) as usize,
            iteration: (first_iteration + step / phases) as usize,
        })
    }
}
