//! Where the time of runs goes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::{Executable, Stopwatch};

/// A thread keeps so many events, and counts the time of later ones without keeping them.
const MAX_EVENTS: usize = 1 << 16;

/// Something that took time, counted from the start of the clocks.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The index of the set, the phase, the label or the program.
    pub index: usize,
    /// The tile, for a set.
    pub tile: usize,
    /// Its start and its end.
    pub times: [Duration; 2],
}

/// The time of all runs since the last reset.
#[derive(Clone, Debug)]
pub struct Timings {
    /// For each set and then each tile, the time in its vertices.
    pub sets: Vec<Vec<Duration>>,
    /// For each phase, the time from its start to the end of its last tile.
    pub phases: Vec<Duration>,
    /// For each phase, how often it ran.
    pub phase_runs: Vec<u64>,
    /// For each label, how often its steps ran, and for how long.
    pub labels: Vec<(u64, Duration)>,
    /// The events of the latest runs: of programs, of labels and of phases.
    pub spans: [Vec<Event>; 3],
    /// For each thread, the events of sets in those runs.
    pub threads: Vec<Vec<Event>>,
}

/// The lists of events.
pub(super) const PROGRAMS: usize = 0;
const LABELS: usize = 1;
const PHASES: usize = 2;
const THREADS: usize = 3;

/// The times of one executable's runs, in nanoseconds.
pub struct Clocks {
    origin: Stopwatch,
    phase_start: AtomicU64,
    phases: Vec<AtomicU64>,
    phase_runs: Vec<AtomicU64>,
    sets: Vec<Vec<AtomicU64>>,
    labels: Vec<[AtomicU64; 2]>,
    events: Vec<Mutex<Vec<Event>>>,
}

pub(super) fn defaults<T: Default>(count: usize) -> Vec<T> {
    std::iter::repeat_with(T::default).take(count).collect()
}

impl Clocks {
    pub(super) fn new(executable: &Executable, threads: usize) -> Self {
        Self {
            origin: Stopwatch::start(),
            phase_start: AtomicU64::new(0),
            phases: defaults(executable.phases.len()),
            phase_runs: defaults(executable.phases.len()),
            sets: executable.sets.iter().map(|_| defaults(executable.tiles)).collect(),
            labels: defaults(executable.labels.len()),
            events: (0..THREADS + threads).map(|_| Mutex::new(Vec::with_capacity(MAX_EVENTS))).collect(),
        }
    }

    /// Whether it has a clock for all that so many threads could time in `executable`.
    pub(super) fn suit(&self, executable: &Executable, threads: usize) -> bool {
        self.phases.len() == executable.phases.len()
            && self.labels.len() == executable.labels.len()
            && self.sets.len() == executable.sets.len()
            && self.sets.first().is_none_or(|tiles| tiles.len() == executable.tiles)
            && self.events.len() >= THREADS + threads
    }

    pub(super) fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    fn list(&self, list: usize) -> MutexGuard<'_, Vec<Event>> {
        self.events[list].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes an event that ends now, and gives its end.
    pub(super) fn note(&self, list: usize, index: usize, tile: usize, start: u64) -> u64 {
        let end = self.now();
        let mut events = self.list(list);
        let times = [start, end].map(Duration::from_nanos);
        let has_room = events.len() < MAX_EVENTS;
        match events.last_mut() {
            Some(last)
                if list >= THREADS
                    && (last.index, last.tile) == (index, tile)
                    && times[0].saturating_sub(last.times[1]) < Duration::from_nanos(200) =>
            {
                last.times[1] = times[1]
            }
            _ if has_room => events.push(Event { index, tile, times }),
            _ => {}
        }
        end
    }

    /// Drops the events so far if the next run's might not fit.
    pub(super) fn make_room(&self) {
        if (0..self.events.len()).any(|list| self.list(list).len() > MAX_EVENTS / 2) {
            (0..self.events.len()).for_each(|list| self.list(list).clear());
        }
    }

    pub(super) fn start_phase(&self) {
        self.phase_start.store(self.now(), Relaxed);
    }

    pub(super) fn end_phase(&self, phase: usize) {
        let start = self.phase_start.load(Relaxed);
        let end = self.note(PHASES, phase, 0, start);
        self.phase_start.store(end, Relaxed);
        self.phases[phase].fetch_add(end.saturating_sub(start), Relaxed);
        self.phase_runs[phase].fetch_add(1, Relaxed);
    }

    pub(super) fn end_vertex(&self, set: usize, tile: usize, thread: usize, start: u64) {
        self.sets[set][tile].fetch_add(self.note(THREADS + thread, set, tile, start) - start, Relaxed);
    }

    pub(super) fn end_label(&self, label: usize, start: u64) {
        self.labels[label][0].fetch_add(1, Relaxed);
        self.labels[label][1].fetch_add(self.note(LABELS, label, 0, start) - start, Relaxed);
    }

    /// The times since the last reset.
    pub fn timings(&self) -> Timings {
        let time = |clock: &AtomicU64| Duration::from_nanos(clock.load(Relaxed));
        Timings {
            sets: self.sets.iter().map(|tiles| tiles.iter().map(time).collect()).collect(),
            phases: self.phases.iter().map(time).collect(),
            phase_runs: self.phase_runs.iter().map(|count| count.load(Relaxed)).collect(),
            labels: self.labels.iter().map(|[count, clock]| (count.load(Relaxed), time(clock))).collect(),
            spans: [PROGRAMS, LABELS, PHASES].map(|list| self.list(list).clone()),
            threads: (THREADS..self.events.len()).map(|list| self.list(list).clone()).collect(),
        }
    }

    /// Forgets the times so far.
    pub fn reset(&self) {
        let clocks = self.sets.iter().flatten().chain(&self.phases).chain(self.labels.iter().flatten());
        clocks.chain(&self.phase_runs).for_each(|clock| clock.store(0, Relaxed));
        (0..self.events.len()).for_each(|list| self.list(list).clear());
    }
}
