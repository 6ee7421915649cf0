//! The threads of one engine, walking through phases together.
//!
//! A phase ends when its tiles are done, not when every thread has arrived. Each thread runs its own tiles and then
//! claims unstarted ones, and whichever finishes the last tile opens the next phase. So a thread without a core
//! delays nobody, unless it loses the core inside a tile. The [barrier](super::barrier) states the invariant.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use super::barrier::Barrier;
use super::clocks::{Clocks, defaults};
use super::schedule::{Schedule, Slot};
use crate::{
    ALIGNMENT, Cpu, DefaultFloatMode, Error, ErrorKind, Executable, Operands, Phase, Region, Result, Space, TileWork,
    memory::Memory, remote_file::RemoteFile, vertex::Locator,
};

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

/// Where a remote arena is kept.
pub(super) enum RemoteArena {
    Memory(Memory),
    File(RemoteFile),
}

pub(super) struct Team {
    pub(super) executable: Arc<Executable>,
    /// The shared arena, followed by the local arena of each thread.
    memory: Memory,
    pub(super) remote: Vec<RemoteArena>,
    cpu: Cpu,
    threads: usize,
    /// Each phase that the threads share is one epoch of it, and so is the time between two schedules.
    barrier: Barrier,
    schedule: Schedule,
    is_dismissed: AtomicBool,
    /// For each position in a phase's tile list, the epoch in which it was last claimed. It only rises, so each tile
    /// has one owner in an epoch, and a thread that still works on an epoch that has ended can claim nothing.
    claims: Vec<OwnCacheLine<AtomicU64>>,
    /// For each thread, whether it last took its tiles from the highest down.
    went_down: Vec<OwnCacheLine<AtomicBool>>,
    started_workers: AtomicUsize,
    failed: AtomicBool,
    /// The error of the lowest tile that failed, so that it does not depend on timing.
    fault: Mutex<Option<(usize, Error)>>,
    pub(super) clocks: Option<Clocks>,
}

impl Team {
    /// `executable` must have been verified. The caller adds the remote arenas.
    pub(super) fn new(executable: Arc<Executable>, cpu: Cpu, threads: usize, timed: bool) -> Result<Self> {
        let clocks = timed.then(|| Clocks::new(&executable, threads));
        let widest = executable.phases.iter().map(|phase| phase.tiles.len()).max().unwrap_or(0);
        let memory = Memory::zeroed(local_arena(&executable, threads))?;
        memory.prefer_huge_pages();
        Ok(Self {
            remote: Vec::new(),
            memory,
            cpu,
            threads,
            barrier: Barrier::new(widest),
            schedule: Schedule::default(),
            is_dismissed: AtomicBool::new(false),
            claims: defaults(widest),
            went_down: defaults(threads),
            started_workers: AtomicUsize::new(0),
            failed: AtomicBool::new(false),
            fault: Mutex::new(None),
            clocks,
            executable,
        })
    }

    /// A thread allocates while it starts, which must not happen during a run.
    pub(super) fn wait_for_workers(&self) {
        while self.started_workers.load(Acquire) + 1 < self.threads {
            std::thread::yield_now();
        }
    }

    /// The life of a worker.
    pub(super) fn serve(&self, thread: usize) {
        let _mode = DefaultFloatMode::enter();
        self.started_workers.fetch_add(1, Release);
        loop {
            let epoch = self.barrier.epoch();
            if self.is_dismissed.load(Relaxed) {
                return;
            }
            if let Some(slot) = self.schedule.at(epoch) {
                self.work(thread, epoch, slot);
            }
            self.barrier.wait_past(epoch);
        }
    }

    pub(super) fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        self.barrier.advance();
    }

    /// Runs `phases` once for each value of the counter, as thread 0, and returns when they have ended.
    ///
    /// # Safety
    /// No other thread may call this, and no slice of the arenas may be in use, until it returns. The verifier must
    /// have allowed the phases these iterations.
    pub(super) unsafe fn run_phases(&self, phases: &Range<usize>, iterations: Range<usize>) -> Result {
        // Callbacks run between two calls of this, and so in the caller's own mode.
        let _mode = DefaultFloatMode::enter();
        let is_shared = |phase: usize| self.threads > 1 && self.executable.phases[phase].tiles.len() > 1;
        self.clocks.iter().for_each(Clocks::start_phase);
        if iterations.len() > 1 && phases.clone().any(is_shared) {
            self.run_with_workers(phases.clone(), iterations);
        } else {
            for iteration in iterations.take_while(|_| !self.failed.load(Relaxed)) {
                let mut phase = phases.start;
                while phase < phases.end && !self.failed.load(Relaxed) {
                    let shared = (phase..phases.end).take_while(|&phase| is_shared(phase)).count();
                    if shared == 0 {
                        self.run_alone(Slot { phase, iteration });
                    } else {
                        self.run_with_workers(phase..phase + shared, iteration..iteration + 1);
                    }
                    phase += shared.max(1);
                }
            }
        }
        if !self.failed.load(Relaxed) {
            return Ok(());
        }
        self.failed.store(false, Relaxed);
        self.fault().take().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Runs a phase on the calling thread, without the barrier.
    fn run_alone(&self, slot: Slot) {
        let phase = &self.executable.phases[slot.phase];
        for index in in_order(0..phase.tiles.len(), self.next_goes_down(0, phase.tiles.len())) {
            self.run_tile(phase, &phase.tiles[index], slot.iteration, 0);
        }
        self.record_end(slot.phase);
    }

    /// Publishes the phases as a schedule, and walks through it with the workers.
    fn run_with_workers(&self, phases: Range<usize>, iterations: Range<usize>) {
        let mut epoch = self.barrier.epoch() + 1;
        self.schedule.set(epoch, phases, iterations);
        self.barrier.advance();
        while let Some(slot) = self.schedule.at(epoch) {
            self.work(0, epoch, slot);
            self.barrier.wait_past(epoch);
            epoch = self.barrier.epoch();
        }
    }

    fn record_end(&self, phase: usize) {
        if let Some(clocks) = &self.clocks {
            clocks.end_phase(phase);
        }
    }

    /// Whether a thread now takes its tiles from the highest down. It starts with those that it took last, since
    /// their results and their weights are still in its cache.
    fn next_goes_down(&self, thread: usize, tiles: usize) -> bool {
        let went_down = &self.went_down[thread].0;
        let goes_down = went_down.load(Relaxed) != (tiles > self.threads);
        went_down.store(goes_down, Relaxed);
        goes_down
    }

    /// Runs a thread's own tiles of a phase, and then those that no other thread has started.
    fn work(&self, thread: usize, epoch: u64, slot: Slot) {
        let Phase { tiles, iterations, .. } = &self.executable.phases[slot.phase];
        let first_of = |thread| tiles.partition_point(|work| work.tile * self.threads < thread * self.executable.tiles);
        let own = first_of(thread)..first_of(thread + 1);
        let goes_down = self.next_goes_down(thread, tiles.len());
        if self.run_unclaimed(thread, epoch, slot, in_order(own.clone(), goes_down)) {
            return;
        }
        // In a loop the others are nearly always about to finish, and looking at their claims would slow them down.
        if *iterations > 1 && self.barrier.ends_soon(epoch) {
            return;
        }
        // Others' tiles are taken from the far end, which their owners reach last.
        let others = in_order(0..own.start, !goes_down).chain(in_order(own.end..tiles.len(), !goes_down));
        self.run_unclaimed(thread, epoch, slot, others);
    }

    /// Runs those of `tiles` that this thread can claim, and adds their arrivals. Returns whether that ended the phase.
    fn run_unclaimed(&self, thread: usize, epoch: u64, slot: Slot, tiles: impl Iterator<Item = usize>) -> bool {
        let phase = &self.executable.phases[slot.phase];
        // With clocks, one arrival is held back until the phase's time has been recorded.
        let held_back = u64::from(self.clocks.is_some());
        // Each tile is one arrival, except the first, which makes up the rest of the epoch.
        let first_tile_arrivals = self.barrier.arrivals_per_epoch() - held_back - (phase.tiles.len() as u64 - 1);
        let mut arrivals = 0;
        for index in tiles {
            let claim = &self.claims[index].0;
            if claim.load(Relaxed) < epoch && claim.fetch_max(epoch, Relaxed) < epoch {
                self.run_tile(phase, &phase.tiles[index], slot.iteration, thread);
                arrivals += if index == 0 { first_tile_arrivals } else { 1 };
            }
        }
        if arrivals == 0 {
            return false;
        }
        if self.failed.load(Relaxed) {
            self.schedule.stop_after(epoch);
        }
        let is_last = self.barrier.arrive(arrivals) == held_back;
        if is_last && held_back > 0 {
            self.record_end(slot.phase);
            self.barrier.arrive(held_back);
        }
        is_last
    }

    fn run_tile(&self, phase: &Phase, work: &TileWork, iteration: usize, thread: usize) {
        let mut iterations = if phase.runs_freely { 0..phase.iterations } else { iteration..iteration + 1 };
        if let Err(error) = iterations.try_for_each(|iteration| self.run_vertices(work, iteration, thread)) {
            let mut fault = self.fault();
            if fault.as_ref().is_none_or(|(tile, _)| work.tile < *tile) {
                *fault = Some((work.tile, error));
            }
            self.failed.store(true, Relaxed);
        }
    }

    /// The address of a byte of an arena. It panics if the arena is a file.
    #[inline]
    pub(super) fn at(&self, space: Space, thread: usize, offset: usize) -> *mut u8 {
        match space {
            Space::Shared => self.memory.at(offset),
            Space::Local => self.memory.at(local_arena(&self.executable, thread) + offset),
            Space::Remote(index) => match &self.remote[index] {
                RemoteArena::Memory(memory) => memory.at(offset),
                RemoteArena::File(_) => panic!("a remote buffer in a file can only be loaded from and stored to"),
            },
        }
    }

    /// The file that holds an arena, if one does.
    pub(super) fn file(&self, space: Space) -> Option<&RemoteFile> {
        let Space::Remote(index) = space else { return None };
        match &self.remote[index] {
            RemoteArena::Memory(_) => None,
            RemoteArena::File(file) => Some(file),
        }
    }

    fn run_vertices(&self, work: &TileWork, iteration: usize, thread: usize) -> Result {
        let locator = TileLocator { team: self, iteration, thread };
        let sets = work.vertices.chunk_by(|a, b| a.set == b.set).flat_map(|set| {
            let is_reversed = iteration % 2 == 1 && self.executable.sets[set[0].set].alternates;
            (0..set.len()).map(move |index| &set[if is_reversed { set.len() - 1 - index } else { index }])
        });
        for vertex in sets {
            // SAFETY: the verifier proved the operands in bounds, well formed and free of conflicts in this phase.
            // Only this thread has claimed the tile, and only it uses this local arena.
            let operands = unsafe { Operands::new(&vertex.operands, &locator, iteration) };
            let start = self.clocks.as_ref().map(|clocks| (clocks, clocks.now()));
            let outcome = catch_unwind(AssertUnwindSafe(|| vertex.kernel.run(self.cpu, &operands)));
            if let Some((clocks, start)) = start {
                clocks.end_vertex(vertex.set, work.tile, thread, start);
            }
            outcome
                .unwrap_or_else(|panic| {
                    let name = &self.executable.sets[vertex.set].name;
                    Err(Error::of_panic(
                        ErrorKind::Codelet,
                        format_args!("`{name}` panicked on tile {}", work.tile),
                        panic,
                    ))
                })
                .map_err(|error| error.located(&self.executable.sets[vertex.set].location))?;
        }
        Ok(())
    }

    fn fault(&self) -> MutexGuard<'_, Option<(usize, Error)>> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Finds regions for one thread in one iteration.
struct TileLocator<'a> {
    team: &'a Team,
    iteration: usize,
    thread: usize,
}

impl TileLocator<'_> {
    /// The arena of a region, and the region's offset in it.
    #[inline]
    fn locate(&self, region: &Region) -> (Space, usize) {
        let buffer = &self.team.executable.buffers[region.buffer.0];
        (buffer.space, buffer.offset.wrapping_add_signed(buffer.motion.shift(self.iteration)) + region.offset)
    }
}

impl Locator for TileLocator<'_> {
    fn address(&self, region: &Region) -> *mut u8 {
        let (space, offset) = self.locate(region);
        self.team.at(space, self.thread, offset)
    }

    fn file(&self, region: &Region) -> Option<(&RemoteFile, usize)> {
        let (space, offset) = self.locate(region);
        Some((self.team.file(space)?, offset))
    }
}

fn in_order(indices: Range<usize>, goes_down: bool) -> impl Iterator<Item = usize> {
    indices.clone().map(move |index| if goes_down { indices.end - 1 - (index - indices.start) } else { index })
}

/// Where a thread's local arena starts. It saturates, and a saturated size cannot be mapped.
fn local_arena(executable: &Executable, thread: usize) -> usize {
    let padded = |bytes: usize| bytes.checked_next_multiple_of(2 * ALIGNMENT).unwrap_or(usize::MAX);
    padded(executable.shared_bytes).saturating_add(padded(executable.local_bytes).saturating_mul(thread))
}
