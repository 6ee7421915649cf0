//! The threads of one engine, walking through phases together.
//!
//! A phase ends when its tiles are done, not when every thread has arrived. Each thread runs its own tiles and then
//! claims unstarted ones, and whichever finishes the last tile opens the next phase. So workers can come and go, and a
//! thread without a core delays nobody, unless it loses the core inside a tile. The [barrier](super::barrier) states
//! the invariant.
//!
//! Little of a phase's cost grows with the square of the threads. A thread looks for unstarted tiles only among a few
//! neighbours', unless it finds some there. The calling thread looks at all, which is enough for every tile to be run.
//! With many threads, arrivals are [gathered](super::gather) in groups before they reach the barrier.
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
use super::gather::Gatherer;
use super::schedule::{Schedule, Slot};
use crate::{DefaultFloatMode, Error, Executable, Phase, Result, Verified};

/// How long a pinned tile waits for its own thread. After that the thread is taken to have lost its core.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Default)]
#[repr(align(128))]
pub(super) struct OwnCacheLine<T>(pub T);

/// What came of a thread's attempt to run some tiles.
struct Outcome {
    has_run: bool,
    /// Whether it ended the phase.
    is_last: bool,
}

pub(super) struct Team {
    /// Each phase that the threads share is one epoch of it, and so is the time between two schedules.
    barrier: Barrier,
    gatherer: Gatherer,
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
            gatherer: Gatherer::new(seats),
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
        let tiles_of = |thread: usize| first_of(thread)..first_of(thread + 1);
        let own = tiles_of(thread);
        let goes_down = self.next_goes_down(thread, tiles.len());
        let claim = |index: &usize| self.claim(*index, epoch);
        if self.run_claimed(thread, epoch, slot, tiles.len(), in_order(own.clone(), goes_down).filter(claim)).is_last {
            return;
        }
        // In a loop the others are nearly always about to finish, and looking at their claims would slow them down.
        if *iterations > 1 && self.barrier.ends_soon(epoch) {
            return;
        }
        if *is_pinned && self.owners_come(epoch, tiles.len()) {
            return;
        }
        // Others' tiles are taken from the far end, which their owners reach last. If a neighbour's first and last have both
        // been claimed, so have those between, or whoever took the last will take them.
        let neighbours = (0..threads.next_power_of_two().ilog2()).map(|bit| thread ^ (1 << bit));
        let from_both_ends = |neighbour: usize| {
            [!goes_down, goes_down].map(|down| in_order(tiles_of(neighbour), down).take_while(claim))
        };
        let nearby = neighbours.filter(|&neighbour| neighbour < threads).flat_map(from_both_ends).flatten();
        let outcome = self.run_claimed(thread, epoch, slot, tiles.len(), nearby);
        if !outcome.is_last && (outcome.has_run || thread == 0) {
            let others = in_order(0..own.start, !goes_down).chain(in_order(own.end..tiles.len(), !goes_down));
            self.run_claimed(thread, epoch, slot, tiles.len(), others.filter(claim));
        }
    }

    /// Claims the tile at this position of a phase's list, unless another thread has.
    fn claim(&self, index: usize, epoch: u64) -> bool {
        let claim = &self.claims[index].0;
        claim.load(Relaxed) < epoch && claim.fetch_max(epoch, Relaxed) < epoch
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

    /// Runs the tiles that `claimed` claims for this thread, of the phase's `count`, and adds their arrivals.
    fn run_claimed(
        &self,
        thread: usize,
        epoch: u64,
        slot: Slot,
        count: usize,
        claimed: impl Iterator<Item = usize>,
    ) -> Outcome {
        let mut claimed = claimed.peekable();
        if claimed.peek().is_none() {
            return Outcome { has_run: false, is_last: false };
        }
        // SAFETY: the claim keeps the epoch open until its arrival is added, and the caller's frame lives until then.
        let context = unsafe { &*self.context.load(Acquire).cast::<Context<'_>>() };
        let clocks = context.clocks;
        // With clocks, one arrival is held back until the phase's time has been recorded.
        let held_back = u64::from(clocks.is_some());
        let mut tally = self.gatherer.tally(count, self.barrier.arrivals_per_epoch() - held_back);
        for index in claimed {
            // SAFETY: only this thread has claimed the tile, and only it has this seat.
            unsafe { self.run_tile(context, slot, index, thread) };
            // This comes before the tile's arrival, after which the epoch may end.
            if self.failed.load(Relaxed) {
                self.schedule.stop_after(epoch);
            }
            tally.add(index);
        }
        let arrivals = tally.close();
        let is_last = arrivals > 0 && self.barrier.arrive(arrivals) == held_back;
        if is_last && let Some(clocks) = clocks {
            clocks.end_phase(slot.phase);
            self.barrier.arrive(held_back);
        }
        Outcome { has_run: true, is_last }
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
