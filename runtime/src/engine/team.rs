//! The threads of one engine, walking through phases together.
//!
//! A phase ends when its tiles are done, not when every thread has arrived. Each thread runs its own tiles and then
//! claims unstarted ones, and whichever finishes the last tile opens the next phase. So workers can come and go, and a
//! thread without a core delays nobody, unless it loses the core inside a tile. The [barrier](super::barrier) states
//! the invariant.
//!
//! A run returns without waiting for its workers. So a worker touches the run's [`Context`] only while it holds a
//! claim, which keeps the phase, and with it the run, from ending.

use std::{
    ops::Range,
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool, AtomicPtr, AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use super::barrier::Barrier;
use super::clocks::{Clocks, defaults};
use super::context::Context;
use super::schedule::{Schedule, Slot};
use crate::{DefaultFloatMode, Error, Executable, Phase, Result, Verified};

/// How long a pinned tile waits for its own thread. After that the thread is taken to have lost its core.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

pub(super) struct Team {
    /// Each phase that the threads share is one epoch of it, and so is the time between two schedules.
    barrier: Barrier,
    schedule: Schedule,
    /// The executable of the latest run, and its address. Both change only between schedules.
    code: Mutex<Option<Arc<Verified>>>,
    code_address: AtomicUsize,
    /// The [`Context`] of the latest schedule.
    context: AtomicPtr<()>,
    /// How many threads the pool has granted, with the caller. It only guides which tiles a thread takes first.
    threads: AtomicUsize,
    /// A worker holds the lock of its thread number, since one that has been moved may still be in a tile.
    seats: Vec<Mutex<()>>,
    /// For each position in a phase's tile list, the epoch in which it was last claimed. It only rises, so each tile
    /// has one owner in an epoch, and a thread that still works on an epoch that has ended can claim nothing.
    claims: Vec<OwnCacheLine<AtomicU64>>,
    /// For each thread, whether it last took its tiles from the highest down.
    went_down: Vec<OwnCacheLine<AtomicBool>>,
    failed: AtomicBool,
    /// The error of the lowest tile that failed, so that it does not depend on timing.
    fault: Mutex<Option<(usize, Error)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Team {
    pub(super) fn new(seats: usize, max_tiles: usize) -> Self {
        Self {
            barrier: Barrier::new(max_tiles),
            schedule: Schedule::default(),
            code: Mutex::new(None),
            code_address: AtomicUsize::new(0),
            context: AtomicPtr::default(),
            threads: AtomicUsize::new(1),
            seats: defaults(seats),
            claims: defaults(max_tiles),
            went_down: defaults(seats),
            failed: AtomicBool::new(false),
            fault: Mutex::new(None),
        }
    }

    /// The most threads that it can have, with the caller.
    pub(super) fn seats(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn max_tiles(&self) -> usize {
        self.claims.len()
    }

    pub(super) fn threads_for(&self, code: &Verified) -> usize {
        self.seats().min(code.widest_phase()).max(1)
    }

    pub(super) fn threads(&self) -> usize {
        self.threads.load(Relaxed)
    }

    pub(super) fn set_threads(&self, threads: usize) {
        // Workers read this cache line in every phase, so it is written only if it changes.
        if self.threads() != threads {
            self.threads.store(threads, Relaxed);
        }
    }

    /// Tells the workers what the next schedules are part of. None may be under way.
    pub(super) fn set_code(&self, code: &Arc<Verified>) {
        let address = Arc::as_ptr(code).addr();
        if self.code_address.load(Relaxed) != address {
            *lock(&self.code) = Some(code.clone());
            self.code_address.store(address, Release);
        }
    }

    pub(super) fn wake_workers(&self) {
        self.barrier.wake_sleepers();
    }

    /// Works as the thread of this number, until the pool moves the worker.
    pub(super) fn serve(&self, thread: usize, is_moved: &AtomicBool) {
        let _seat = lock(&self.seats[thread]);
        let mut code: Option<Arc<Verified>> = None;
        while !is_moved.load(SeqCst) {
            let epoch = self.barrier.epoch();
            if let Some(slot) = self.schedule.at(epoch) {
                // The worker's own reference keeps another executable from getting the same address.
                if code.as_ref().map(|code| Arc::as_ptr(code).addr()) != Some(self.code_address.load(Acquire)) {
                    code = lock(&self.code).clone();
                }
                // If the epoch has ended meanwhile, the executable may be a later run's.
                if let Some(code) = &code
                    && self.barrier.epoch() == epoch
                    && thread < self.threads_for(code)
                {
                    self.work(code.executable(), thread, epoch, slot);
                }
            }
            self.barrier.wait_past(epoch, || is_moved.load(SeqCst));
        }
    }

    /// Runs `phases` once for each value of the counter, as thread 0, and returns when they have ended.
    ///
    /// # Safety
    /// No other thread may call this, and no slice of the arenas may be in use, until it returns. The context must have
    /// been checked for the phases' program, and the verifier must have allowed the phases these iterations. If its
    /// executable can have several threads, that must have been [set](Self::set_code).
    pub(super) unsafe fn run_phases(
        &self,
        context: &Context<'_>,
        phases: &Range<usize>,
        iterations: Range<usize>,
    ) -> Result {
        // Callbacks run between two calls of this, and so in the caller's own mode.
        let _mode = DefaultFloatMode::enter();
        let is_shared = |phase: usize| self.seats() > 1 && context.code.executable().phases[phase].tiles.len() > 1;
        context.clocks.into_iter().for_each(Clocks::start_phase);
        if iterations.len() > 1 && phases.clone().any(is_shared) {
            self.run_with_workers(context, phases.clone(), iterations);
        } else {
            for iteration in iterations.take_while(|_| !self.failed.load(Relaxed)) {
                let mut phase = phases.start;
                while phase < phases.end && !self.failed.load(Relaxed) {
                    let shared = (phase..phases.end).take_while(|&phase| is_shared(phase)).count();
                    if shared == 0 {
                        self.run_alone(context, Slot { phase, iteration });
                    } else {
                        self.run_with_workers(context, phase..phase + shared, iteration..iteration + 1);
                    }
                    phase += shared.max(1);
                }
            }
        }
        if !self.failed.load(Relaxed) {
            return Ok(());
        }
        self.failed.store(false, Relaxed);
        lock(&self.fault).take().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Runs a phase on the calling thread, without the barrier.
    fn run_alone(&self, context: &Context<'_>, slot: Slot) {
        let tiles = context.code.executable().phases[slot.phase].tiles.len();
        for index in in_order(0..tiles, self.next_goes_down(0, tiles)) {
            // SAFETY: no schedule is under way, so this is the only thread.
            unsafe { self.run_tile(context, slot, index, 0) };
        }
        if let Some(clocks) = context.clocks {
            clocks.end_phase(slot.phase);
        }
    }

    /// Publishes the phases as a schedule, and walks through it with the workers.
    fn run_with_workers(&self, context: &Context<'_>, phases: Range<usize>, iterations: Range<usize>) {
        let address = ptr::from_ref(context).cast_mut().cast();
        self.context.store(address, Release);
        let mut epoch = self.barrier.epoch() + 1;
        self.schedule.set(epoch, phases, iterations);
        self.barrier.advance();
        while let Some(slot) = self.schedule.at(epoch) {
            self.work(context.code.executable(), 0, epoch, slot);
            self.barrier.wait_past(epoch, || false);
            epoch = self.barrier.epoch();
        }
    }

    /// Whether a thread now takes its tiles from the highest down. It starts with those that it took last, since
    /// their results and their weights are still in its cache.
    fn next_goes_down(&self, thread: usize, tiles: usize) -> bool {
        let went_down = &self.went_down[thread].0;
        let goes_down = went_down.load(Relaxed) != (tiles > self.threads());
        went_down.store(goes_down, Relaxed);
        goes_down
    }

    /// Runs a thread's own tiles of a phase, and then those that no other thread has started.
    fn work(&self, executable: &Executable, thread: usize, epoch: u64, slot: Slot) {
        let Phase { tiles, iterations, is_pinned, .. } = &executable.phases[slot.phase];
        let threads = self.threads();
        let first_of = |thread| tiles.partition_point(|work| work.tile * threads < thread * executable.tiles);
        let own = first_of(thread)..first_of(thread + 1);
        let goes_down = self.next_goes_down(thread, tiles.len());
        if self.run_unclaimed(thread, epoch, slot, tiles.len(), in_order(own.clone(), goes_down)) {
            return;
        }
        // In a loop the others are nearly always about to finish, and looking at their claims would slow them down.
        if *iterations > 1 && self.barrier.ends_soon(epoch) {
            return;
        }
        if *is_pinned && self.owners_come(epoch, tiles.len()) {
            return;
        }
        // Others' tiles are taken from the far end, which their owners reach last.
        let others = in_order(0..own.start, !goes_down).chain(in_order(own.end..tiles.len(), !goes_down));
        self.run_unclaimed(thread, epoch, slot, tiles.len(), others);
    }

    /// Waits a while for the other threads to claim all of a phase's `count` tiles, and returns whether they have.
    fn owners_come(&self, epoch: u64, count: usize) -> bool {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if self.barrier.ends_soon(epoch) || self.claims[..count].iter().all(|claim| claim.0.load(Relaxed) >= epoch)
            {
                return true;
            }
            std::thread::yield_now();
        }
        false
    }

    /// Runs those of `tiles` that this thread can claim, of the phase's `count`, and adds their arrivals. Returns
    /// whether that ended the phase.
    fn run_unclaimed(
        &self,
        thread: usize,
        epoch: u64,
        slot: Slot,
        count: usize,
        tiles: impl Iterator<Item = usize>,
    ) -> bool {
        let is_claimed = |index: &usize| {
            let claim = &self.claims[*index].0;
            claim.load(Relaxed) < epoch && claim.fetch_max(epoch, Relaxed) < epoch
        };
        let mut claimed = tiles.filter(is_claimed).peekable();
        if claimed.peek().is_none() {
            return false;
        }
        // SAFETY: the claim keeps the epoch open until its arrival is added, and the caller's frame lives until then.
        let context = unsafe { &*self.context.load(Acquire).cast::<Context<'_>>() };
        let clocks = context.clocks;
        // With clocks, one arrival is held back until the phase's time has been recorded.
        let held_back = u64::from(clocks.is_some());
        // Each tile is one arrival, except the first, which makes up the rest of the epoch.
        let first_tile_arrivals = self.barrier.arrivals_per_epoch() - held_back - (count as u64 - 1);
        let mut arrivals = 0;
        for index in claimed {
            // SAFETY: only this thread has claimed the tile, and only it has this seat.
            unsafe { self.run_tile(context, slot, index, thread) };
            arrivals += if index == 0 { first_tile_arrivals } else { 1 };
        }
        if self.failed.load(Relaxed) {
            self.schedule.stop_after(epoch);
        }
        let is_last = self.barrier.arrive(arrivals) == held_back;
        if is_last && let Some(clocks) = clocks {
            clocks.end_phase(slot.phase);
            self.barrier.arrive(held_back);
        }
        is_last
    }

    /// # Safety
    /// As for [`Context::run_vertices`].
    unsafe fn run_tile(&self, context: &Context<'_>, slot: Slot, index: usize, thread: usize) {
        let phase = &context.code.executable().phases[slot.phase];
        let work = &phase.tiles[index];
        let mut iterations = if phase.runs_freely { 0..phase.iterations } else { slot.iteration..slot.iteration + 1 };
        // SAFETY: the caller promises the same.
        let outcome = iterations.try_for_each(|iteration| unsafe { context.run_vertices(work, iteration, thread) });
        if let Err(error) = outcome {
            let mut fault = lock(&self.fault);
            if fault.as_ref().is_none_or(|(tile, _)| work.tile < *tile) {
                *fault = Some((work.tile, error));
            }
            self.failed.store(true, Relaxed);
        }
    }
}

fn in_order(indices: Range<usize>, goes_down: bool) -> impl Iterator<Item = usize> {
    indices.clone().map(move |index| if goes_down { indices.end - 1 - (index - indices.start) } else { index })
}
