//! The barrier between phases. It counts finished tiles, not threads. Waiting threads spin first, and then sleep.
//!
//! Its state is one counter. The low bits count *arrivals*, and the high bits are the *epoch*:
//!
//! ```text
//! counter = epoch × arrivals_per_epoch + arrivals so far
//! ```
//!
//! The last arrival of an epoch carries into the high bits. So one atomic addition ends a phase and starts the next,
//! and nothing is ever reset.
//!
//! # Invariant
//!
//! The arrivals of an epoch add up to exactly `arrivals_per_epoch`, and a tile's arrival is added only after the tile
//! has finished: by the one thread that claimed it, or by one that has seen its [group](super::gather) finish. Therefore:
//!
//! - The epoch cannot advance while any of its tiles is unclaimed or running, so phases never overlap.
//! - A thread that holds a claim is in the current epoch, so no arrival is counted for another epoch.
//! - Every addition is a sequentially consistent read-modify-write, so a thread that reads an epoch also sees all that
//!   the tiles of earlier epochs wrote.
//!
//! An epoch between two schedules has no tiles. The calling thread ends it alone, with [`Barrier::advance`].

use std::{
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// Long enough to bridge a phase's imbalance or the host's work between two runs.
const SPIN: Duration = Duration::from_micros(500);
/// A waiting thread offers its core this often, in case the thread that it waits for has none.
const SPINS_PER_YIELD: usize = 128;

#[repr(C, align(128))]
pub(super) struct Barrier {
    counter: AtomicU64,
    /// How many low bits of the counter hold the arrivals.
    arrival_bits: u32,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Barrier {
    /// A barrier whose epochs have more arrivals than `max_tiles`.
    pub(super) fn new(max_tiles: usize) -> Self {
        Self {
            counter: AtomicU64::new(0),
            arrival_bits: max_tiles.max(1).ilog2() + 1,
            sleepers: AtomicUsize::new(0),
            lock: Mutex::new(()),
            wake: Condvar::new(),
        }
    }

    pub(super) fn arrivals_per_epoch(&self) -> u64 {
        1 << self.arrival_bits
    }

    /// Adds arrivals to the current epoch, and returns how many are still missing.
    pub(super) fn arrive(&self, arrivals: u64) -> u64 {
        let earlier = self.counter.fetch_add(arrivals, SeqCst) & (self.arrivals_per_epoch() - 1);
        let missing = self.arrivals_per_epoch() - earlier - arrivals;
        if missing == 0 {
            self.wake_sleepers();
        }
        missing
    }

    /// Makes the sleeping threads look again at the epoch, and at whether they should give up.
    pub(super) fn wake_sleepers(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper holds the lock from its last look until it waits, so it cannot miss this call.
            drop(self.lock.lock().unwrap_or_else(PoisonError::into_inner));
            self.wake.notify_all();
        }
    }

    /// Ends an epoch that has no tiles.
    pub(super) fn advance(&self) {
        self.arrive(self.arrivals_per_epoch());
    }

    pub(super) fn epoch(&self) -> u64 {
        self.counter.load(SeqCst) >> self.arrival_bits
    }

    /// Spins briefly, and returns whether `epoch` is over.
    pub(super) fn ends_soon(&self, epoch: u64) -> bool {
        (0..SPINS_PER_YIELD).any(|_| {
            let has_ended = self.epoch() != epoch;
            if !has_ended {
                std::hint::spin_loop();
            }
            has_ended
        })
    }

    /// Waits until `epoch` is over, or until it `gives_up`.
    pub(super) fn wait_past(&self, epoch: u64, gives_up: impl Fn() -> bool) {
        let mut spinning_since = None;
        loop {
            if self.ends_soon(epoch) || gives_up() {
                return;
            }
            if spinning_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                break;
            }
            std::thread::yield_now();
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let _guard = self.wake.wait_while(guard, |()| self.epoch() == epoch && !gives_up());
        self.sleepers.fetch_sub(1, SeqCst);
    }
}
