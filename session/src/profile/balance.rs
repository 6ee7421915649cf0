//! What the plan would cost with a core for each of its threads, which this machine need not have.

use std::{fmt, time::Duration};

use tilewright_runtime::{ALIGNMENT, Executable, Operand, Phase, Space, TileWork, Timings, sorting};

use super::{milliseconds, plain};

const WORST_PHASES: usize = 5;

/// The measured times of the tiles, dealt out as the engine does.
pub(super) struct Balance<'a> {
    threads: usize,
    phases: Vec<Share<'a>>,
    exchanged_bytes: usize,
}

struct Share<'a> {
    phase: &'a Phase,
    /// Its costliest operation.
    name: &'a str,
    work: Duration,
    /// Until its last tile is done.
    span: Duration,
}

impl<'a> Balance<'a> {
    pub(super) fn new(executable: &'a Executable, timings: &Timings, threads: usize) -> Self {
        let run = executable.phases.iter().zip(&timings.phases).filter(|(_, elapsed)| !elapsed.is_zero());
        let share = |phase: &'a Phase| {
            let sets = |work: &'a TileWork| work.vertices.chunk_by(|a, b| a.set == b.set).map(|set| set[0].set);
            let mut ends = vec![Duration::ZERO; threads];
            for work in &phase.tiles {
                // Whoever is free takes the next tile.
                let time: Duration = sets(work).map(|set| timings.sets[set][work.tile]).sum();
                ends.iter_mut().min().into_iter().for_each(|end| *end += time);
            }
            let all = phase.tiles.iter().flat_map(|work| sets(work).map(|set| (timings.sets[set][work.tile], set)));
            let name = all.max().map_or("", |(_, set)| &executable.sets[set].name);
            Share { phase, name, work: ends.iter().sum(), span: ends.into_iter().max().unwrap_or_default() }
        };
        let phases: Vec<Share<'a>> = run.map(|(phase, _)| share(phase)).collect();
        let mut lines = Lines { executable, threads, holders: vec![0; executable.shared_bytes.div_ceil(ALIGNMENT)] };
        let mut round = |()| {
            let mut bytes = 0;
            for body in phases.chunk_by(|a, b| a.phase.iterations == b.phase.iterations) {
                for iteration in 0..body[0].phase.iterations {
                    bytes += body.iter().map(|share| lines.pass(share.phase, iteration)).sum::<usize>();
                }
            }
            bytes
        };
        // The first round leaves the weights where a run finds them.
        let [_, exchanged_bytes] = [(); 2].map(&mut round);
        Self { threads, phases, exchanged_bytes }
    }
}

/// For each cache line that has been written, the threads that hold it, modulo 64.
struct Lines<'a> {
    executable: &'a Executable,
    threads: usize,
    holders: Vec<u64>,
}

impl Lines<'_> {
    /// The bytes that threads read from one another in a phase. An operand counts whole.
    fn pass(&mut self, phase: &Phase, iteration: usize) -> usize {
        let mut fetched = 0;
        for work in &phase.tiles {
            let own = 1 << (work.tile * self.threads / self.executable.tiles % 64);
            for Operand { region, writes } in work.vertices.iter().flat_map(|vertex| &vertex.operands) {
                let buffer = &self.executable.buffers[region.buffer.0];
                if buffer.space != Space::Shared || region.is_empty() {
                    continue;
                }
                let first = buffer.offset.wrapping_add_signed(buffer.motion.shift(iteration)) + region.offset;
                for start in (0..region.rows).map(|row| first + row * region.pitch) {
                    for line in &mut self.holders[start / ALIGNMENT..(start + region.row_bytes).div_ceil(ALIGNMENT)] {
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
        let [work, span] = [|share: &Share<'_>| share.work, |share: &Share<'_>| share.span]
            .map(|time| self.phases.iter().map(time).sum::<Duration>());
        if self.threads == 1 || span.is_zero() {
            return Ok(());
        }
        let barriers: usize =
            self.phases.iter().map(|Share { phase, .. }| if phase.runs_freely { 1 } else { phase.iterations }).sum();
        writeln!(
            f,
            "\non {} cores: balance {:.0}%, {barriers} barriers, {:.1} MB exchanged",
            self.threads,
            100.0 * work.div_duration_f64(span) / self.threads as f64,
            self.exchanged_bytes as f64 / 1e6
        )?;
        let idle = |share: &Share<'_>| share.span.saturating_sub(share.work / self.threads as u32);
        let mut worst: Vec<&Share<'_>> = self.phases.iter().collect();
        sorting::sort_by_key(&mut worst, |share| std::cmp::Reverse(idle(share)));
        writeln!(f, "{:>10} {:>12} {:>6}  phase", "tiles", "idle ms", "share")?;
        for share in worst.into_iter().take(WORST_PHASES) {
            let (tiles, part) = (share.phase.tiles.len(), 100.0 * idle(share).div_duration_f64(span));
            writeln!(f, "{tiles:10} {:12.3} {part:5.1}%  {}", milliseconds(idle(share)), plain(share.name))?;
        }
        Ok(())
    }
}
