//! Where the time of some runs went.

mod balance;
mod page;
mod tables;
mod text;
mod totals;
mod trace;

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use tilewright_compiler::Compiled;
use tilewright_runtime::{Result, SetKind, Timings};
use totals::{Cost, Operation};

use crate::{Memory, files, plan::Measured};

/// Where the time of a session's runs went.
///
/// It prints as tables. The totals by kind of operation, by source line and by the reason for a copy come first, and the
/// costliest operations last. The format `{:#}` lists every operation.
#[derive(Clone, Debug)]
pub struct Profile {
    steps: Vec<StepTimes>,
    operations: Vec<Operation>,
    plans: Vec<Measured>,
    /// Programs, labelled runs and labelled steps.
    labels: Vec<Label>,
    code: Arc<Compiled>,
    timings: Timings,
    /// The threads that the plan was made for. A profiled session runs on fewer if it has fewer cores.
    planned_threads: usize,
}

/// The times of one step, such as `fwd`. They are means over the threads, so all steps add up to the time in phases.
#[derive(Clone, Debug, Default)]
struct StepTimes {
    name: String,
    compute: Duration,
    exchange: Duration,
    waiting: Duration,
}

#[derive(Clone, Debug)]
struct Label {
    name: String,
    runs: u64,
    time: Duration,
}

impl Profile {
    pub(crate) fn new(
        code: Arc<Compiled>,
        timings: Timings,
        [threads, planned_threads]: [usize; 2],
        runs: &[(String, u64, Duration)],
    ) -> Self {
        let Compiled { executable, plans, .. } = &*code;
        let plans = plans.iter().map(|used| Measured::new(used, &timings.sets[used.set], threads)).collect();
        let of_runs = runs.iter().cloned().map(|(name, runs, time)| Label { name, runs, time });
        let of_steps = executable.labels.iter().zip(&timings.labels);
        let of_steps = of_steps.map(|(name, &(runs, time))| Label { name: name.clone(), runs, time });
        let labels = of_runs.chain(of_steps).filter(|label| label.runs > 0).collect();
        let mut profile =
            Self { steps: Vec::new(), operations: Vec::new(), plans, labels, code, timings, planned_threads };
        for phase in 0..profile.timings.phases.len() {
            profile.add_phase(phase, threads);
        }
        profile
    }

    /// Divides a phase's time among its sets, in proportion to the time in their vertices. So each set also pays its
    /// share of the wait at the barrier, and one that leaves threads idle shows what it really costs.
    fn add_phase(&mut self, index: usize, threads: usize) {
        let executable = self.code.executable.clone();
        let phase = &executable.phases[index];
        let runs = self.timings.phase_runs[index];
        if runs == 0 {
            return;
        }
        let executions = runs as f64 * if phase.runs_freely { phase.iterations as f64 } else { 1.0 };
        let sets: BTreeSet<usize> =
            phase.tiles.iter().flat_map(|work| &work.vertices).map(|vertex| vertex.set).collect();
        let busy: Vec<Duration> =
            sets.iter().map(|&set| self.timings.sets[set].iter().sum::<Duration>() / threads as u32).collect();
        let all_busy: Duration = busy.iter().sum();
        let all_waiting = self.timings.phases[index].saturating_sub(all_busy);
        for (&set, busy) in sets.iter().zip(busy) {
            let info = &executable.sets[set];
            // A coarse clock may have seen no time at all in the vertices.
            let share = if all_busy.is_zero() { 1.0 / sets.len() as f64 } else { busy.div_duration_f64(all_busy) };
            let waiting = all_waiting.mul_f64(share);
            let step = self.step(&info.step);
            step.waiting += waiting;
            match info.kind {
                SetKind::Compute => step.compute += busy,
                SetKind::Exchange => step.exchange += busy,
            }
            let cost = Cost { time: busy + waiting, waiting, flops: info.flops * executions, sets: 1 };
            self.operations.push(Operation { info: info.clone(), cost });
        }
    }

    fn step(&mut self, name: &str) -> &mut StepTimes {
        let position = self.steps.iter().position(|step| step.name == name).unwrap_or(self.steps.len());
        if position == self.steps.len() {
            self.steps.push(StepTimes { name: name.into(), ..StepTimes::default() });
        }
        &mut self.steps[position]
    }

    /// One line on the total, and on what it was measured with.
    fn headline(&self) -> String {
        let executable = &self.code.executable;
        let threads = self.timings.threads.len();
        let flops = totals::total(self.operations.iter().map(|operation| &operation.cost)).flops;
        format!(
            "{:.3} ms in phases, with {:.3} GFLOP in products (threads: {threads}, tiles: {}, {})",
            milliseconds(self.total()),
            flops / 1e9,
            executable.tiles,
            executable.target.isa
        )
    }

    /// What each pass of each convolution took.
    pub fn plans(&self) -> &[Measured] {
        &self.plans
    }

    /// The time in the runs of a program, in the runs with a label, or in the steps with a label.
    pub fn time(&self, name: &str) -> Option<Duration> {
        self.labels.iter().filter(|label| label.name == name).map(|label| label.time).reduce(|a, b| a + b)
    }

    /// The time that each tile spent in compute and exchange.
    pub fn tile_times(&self) -> Vec<Duration> {
        (0..self.code.executable.tiles).map(|tile| self.timings.sets.iter().map(|tiles| tiles[tile]).sum()).collect()
    }

    /// Writes `profile.txt`, `profile.html` and, for Perfetto, `trace.json` to a folder, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result {
        let folder = folder.as_ref();
        let texts = [("profile.txt", format!("{self:#}")), ("profile.html", self.html()), ("trace.json", self.trace())];
        texts.into_iter().try_for_each(|(name, text)| {
            files::replace_file(folder.join(name), |writer| Ok(writer.write_all(text.as_bytes())?))
        })
    }

    /// The phases of the programs that were timed, as a session prints them.
    pub fn phases(&self) -> String {
        self.code.executable.to_string()
    }

    /// The memory that they take.
    pub fn memory(&self) -> Memory {
        Memory(self.code.memory.clone())
    }

    /// The time in all phases.
    pub fn total(&self) -> Duration {
        self.steps.iter().map(|step| step.compute + step.exchange + step.waiting).sum()
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Replaces control characters, so that a name from a model file cannot send escape codes to a terminal.
fn plain(name: &str) -> String {
    name.replace(char::is_control, " ")
}
