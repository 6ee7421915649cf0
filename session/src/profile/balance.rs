//! A forecast of the plan's load balance, barriers and traffic, with one core for each of its threads. This machine may
//! have fewer.

use std::collections::HashMap;
use std::{fmt, time::Duration};

use tilewright_runtime::{ALIGNMENT, Executable, Operand, Phase, Space, TileWork, Timings};

use super::{milliseconds, plain};

const WORST_PHASES: usize = 5;
/// A barrier takes about so long for each doubling of its threads, as a few cache lines pass from core to core.
const BARRIER_LEVEL: Duration = Duration::from_nanos(250);
/// The bytes that a core reads from other cores' caches in a second.
const EXCHANGE_RATE: f64 = 20e9;

/// The measured times of the tiles, assigned to the planned threads as the engine would.
pub(super) struct Balance<'a> {
    threads: usize,
    phases: Vec<PhaseForecast<'a>>,
    exchanged_bytes: usize,
}

struct PhaseForecast<'a> {
    phase: &'a Phase,
    /// Its costliest operation.
    name: &'a str,
    /// The time of all its tiles together.
    work: Duration,
    /// The time until its last tile is done.
    span: Duration,
    /// How often it has run. Each iteration of a loop that has barriers counts.
    runs: u64,
    /// The bytes that its busiest thread fetches in all iterations of one run.
    fetched: usize,
}

impl<'a> Balance<'a> {
    pub(super) fn new(executable: &'a Executable, timings: &Timings, threads: usize) -> Self {
        let run = executable.phases.iter().zip(&timings.phase_runs).filter(|(_, runs)| **runs > 0);
        let forecast = |(phase, &runs): (&'a Phase, &u64)| {
            let sets = |work: &'a TileWork| work.vertices.chunk_by(|a, b| a.set == b.set).map(|set| set[0].set);
            let mut ends = vec![Duration::ZERO; threads];
            for work in &phase.tiles {
                // The thread that is free first takes the next tile.
                let time: Duration = sets(work).map(|set| timings.sets[set][work.tile]).sum();
                if let Some(end) = ends.iter_mut().min() {
                    *end += time;
                }
            }
            let all = phase.tiles.iter().flat_map(|work| sets(work).map(|set| (timings.sets[set][work.tile], set)));
            let name = all.max().map_or("", |(_, set)| &executable.sets[set].name);
            let span = ends.iter().copied().max().unwrap_or_default();
            PhaseForecast { phase, name, work: ends.iter().sum(), span, runs, fetched: 0 }
        };
        let mut phases: Vec<PhaseForecast<'a>> = run.map(forecast).collect();
        let mut lines = CacheLines { executable, threads, holders: HashMap::new() };
        let mut round = || {
            let mut bytes = 0;
            for body in phases.chunk_by_mut(|a, b| a.phase.iterations == b.phase.iterations) {
                body.iter_mut().for_each(|forecast| forecast.fetched = 0);
                for iteration in 0..body[0].phase.iterations {
                    for forecast in body.iter_mut() {
                        let fetched = lines.pass(forecast.phase, iteration);
                        bytes += fetched.iter().sum::<usize>();
                        forecast.fetched += fetched.into_iter().max().unwrap_or(0);
                    }
                }
            }
            bytes
        };
        // The first round only warms the simulated caches, as earlier runs would have.
        round();
        let exchanged_bytes = round();
        Self { threads, phases, exchanged_bytes }
    }
}

impl PhaseForecast<'_> {
    /// The barriers in one run of its program.
    fn barriers(&self) -> usize {
        if self.phase.runs_freely { 1 } else { self.phase.iterations }
    }

    /// The time that its barriers and its traffic add to the span.
    fn overhead(&self, threads: usize) -> Duration {
        let levels = if self.phase.tiles.len() > 1 { threads.next_power_of_two().ilog2() } else { 0 };
        let traffic = Duration::from_secs_f64(self.fetched as f64 / self.barriers() as f64 / EXCHANGE_RATE);
        (BARRIER_LEVEL * levels + traffic).mul_f64(self.runs as f64)
    }
}

/// A simulation of which threads hold each cache line of the arenas that tiles share.
struct CacheLines<'a> {
    executable: &'a Executable,
    threads: usize,
    /// For each line of each arena that is written, a bit for each thread (modulo 64) that holds it. It is 0 until the line is written.
    holders: HashMap<Space, Vec<u64>>,
}

impl CacheLines<'_> {
    /// Simulates a phase, and returns the bytes that each thread reads from other threads' caches. It assumes that a vertex
    /// reads the whole of each operand.
    fn pass(&mut self, phase: &Phase, iteration: usize) -> Vec<usize> {
        let mut fetched = vec![0; self.threads];
        for work in &phase.tiles {
            let thread = work.tile * self.threads / self.executable.tiles;
            let own = 1 << (thread % 64);
            for Operand { region, writes } in work.vertices.iter().flat_map(|vertex| &vertex.operands) {
                let buffer = &self.executable.buffers[region.buffer.0];
                let bytes = match buffer.space {
                    Space::Shared => self.executable.shared_bytes,
                    Space::Bound(index) if !self.executable.bound[index].is_remote => {
                        self.executable.bound[index].bytes
                    }
                    _ => continue,
                };
                if region.is_empty() {
                    continue;
                }
                let holders = self.holders.entry(buffer.space).or_insert_with(|| vec![0; bytes.div_ceil(ALIGNMENT)]);
                let first = buffer.offset.wrapping_add_signed(buffer.motion.shift(iteration)) + region.offset;
                for start in (0..region.rows).map(|row| first + row * region.pitch) {
                    for line in &mut holders[start / ALIGNMENT..(start + region.row_bytes).div_ceil(ALIGNMENT)] {
                        fetched[thread] += ALIGNMENT * usize::from(!writes && *line != 0 && *line & own == 0);
                        *line = if *writes {
                            own
                        } else if *line == 0 {
                            0
                        } else {
                            *line | own
                        };
                    }
                }
            }
        }
        fetched
    }
}

impl fmt::Display for Balance<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work: Duration = self.phases.iter().map(|forecast| forecast.work).sum();
        let span: Duration = self.phases.iter().map(|forecast| forecast.span).sum();
        if self.threads == 1 || span.is_zero() {
            return Ok(());
        }
        let barriers: usize = self.phases.iter().map(PhaseForecast::barriers).sum();
        let whole = span + self.phases.iter().map(|forecast| forecast.overhead(self.threads)).sum();
        let share = |time: Duration| 100.0 * work.div_duration_f64(time) / self.threads as f64;
        writeln!(
            f,
            "\non {} cores: balance {:.0}%, {barriers} barriers, {:.1} MB exchanged, efficiency {:.0}%",
            self.threads,
            share(span),
            self.exchanged_bytes as f64 / 1e6,
            share(whole)
        )?;
        let idle = |forecast: &PhaseForecast<'_>| {
            (forecast.span + forecast.overhead(self.threads)).saturating_sub(forecast.work / self.threads as u32)
        };
        let mut worst: Vec<&PhaseForecast<'_>> = self.phases.iter().collect();
        worst.sort_by_cached_key(|forecast| std::cmp::Reverse(idle(forecast)));
        writeln!(f, "{:>10} {:>12} {:>6}  phase", "tiles", "idle ms", "share")?;
        for forecast in worst.into_iter().take(WORST_PHASES) {
            let tiles = forecast.phase.tiles.len();
            let part = 100.0 * idle(forecast).div_duration_f64(whole);
            writeln!(f, "{tiles:10} {:12.3} {part:5.1}%  {}", milliseconds(idle(forecast)), plain(forecast.name))?;
        }
        Ok(())
    }
}
