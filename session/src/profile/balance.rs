//! A forecast of the plan's load balance with one core for each of its threads. This machine may have fewer.

use std::collections::HashMap;
use std::{fmt, time::Duration};

use tilewright_runtime::{ALIGNMENT, Executable, Operand, Phase, Space, TileWork, Timings};

use super::{milliseconds, plain};

const WORST_PHASES: usize = 5;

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
}

impl<'a> Balance<'a> {
    pub(super) fn new(executable: &'a Executable, timings: &Timings, threads: usize) -> Self {
        let run = executable.phases.iter().zip(&timings.phases).filter(|(_, elapsed)| !elapsed.is_zero());
        let forecast = |phase: &'a Phase| {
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
            PhaseForecast { phase, name, work: ends.iter().sum(), span: ends.into_iter().max().unwrap_or_default() }
        };
        let phases: Vec<PhaseForecast<'a>> = run.map(|(phase, _)| forecast(phase)).collect();
        let mut lines = CacheLines { executable, threads, holders: HashMap::new() };
        let mut round = || {
            let mut bytes = 0;
            for body in phases.chunk_by(|a, b| a.phase.iterations == b.phase.iterations) {
                for iteration in 0..body[0].phase.iterations {
                    bytes += body.iter().map(|forecast| lines.pass(forecast.phase, iteration)).sum::<usize>();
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

/// A simulation of which threads hold each cache line of the arenas that tiles share.
struct CacheLines<'a> {
    executable: &'a Executable,
    threads: usize,
    /// For each line of each arena that is written, a bit for each thread (modulo 64) that holds it. It is 0 until the line is written.
    holders: HashMap<Space, Vec<u64>>,
}

impl CacheLines<'_> {
    /// Simulates a phase, and returns the bytes that threads read from other threads' caches. It assumes that a vertex
    /// reads the whole of each operand.
    fn pass(&mut self, phase: &Phase, iteration: usize) -> usize {
        let mut fetched = 0;
        for work in &phase.tiles {
            let own = 1 << (work.tile * self.threads / self.executable.tiles % 64);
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
                        fetched += usize::from(!writes && *line != 0 && *line & own == 0);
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
        fetched * ALIGNMENT
    }
}

impl fmt::Display for Balance<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work: Duration = self.phases.iter().map(|forecast| forecast.work).sum();
        let span: Duration = self.phases.iter().map(|forecast| forecast.span).sum();
        if self.threads == 1 || span.is_zero() {
            return Ok(());
        }
        let barriers: usize = self
            .phases
            .iter()
            .map(|PhaseForecast { phase, .. }| if phase.runs_freely { 1 } else { phase.iterations })
            .sum();
        writeln!(
            f,
            "\non {} cores: balance {:.0}%, {barriers} barriers, {:.1} MB exchanged",
            self.threads,
            100.0 * work.div_duration_f64(span) / self.threads as f64,
            self.exchanged_bytes as f64 / 1e6
        )?;
        let idle = |forecast: &PhaseForecast<'_>| forecast.span.saturating_sub(forecast.work / self.threads as u32);
        let mut worst: Vec<&PhaseForecast<'_>> = self.phases.iter().collect();
        worst.sort_by_key(|forecast| std::cmp::Reverse(idle(forecast)));
        writeln!(f, "{:>10} {:>12} {:>6}  phase", "tiles", "idle ms", "share")?;
        for forecast in worst.into_iter().take(WORST_PHASES) {
            let tiles = forecast.phase.tiles.len();
            let part = 100.0 * idle(forecast).div_duration_f64(span);
            writeln!(f, "{tiles:10} {:12.3} {part:5.1}%  {}", milliseconds(idle(forecast)), plain(forecast.name))?;
        }
        Ok(())
    }
}
