//! Where the time of some runs went.

use std::{fmt, time::Duration};

use tilewright_compiler::PlanUse;
use tilewright_runtime::{Executable, SetInfo, SetKind, Timings};

use crate::plan::Measured;

/// The time that threads spent in compute, in exchange and in waiting. It prints as two tables.
///
/// Times are means over the threads, so those of all steps add up to the time in phases.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Each step's compute, exchange and waiting.
    steps: Vec<(String, [Duration; 3])>,
    sets: Vec<(SetInfo, Duration)>,
    plans: Vec<Measured>,
}

impl Profile {
    pub(super) fn new(executable: &Executable, timings: &Timings, threads: usize, plans: &[PlanUse]) -> Self {
        let busy: Vec<Duration> =
            timings.sets.iter().map(|tiles| tiles.iter().sum::<Duration>() / threads as u32).collect();
        let plans = plans.iter().map(|used| Measured::new(used, &timings.sets[used.set], threads)).collect();
        let mut profile = Self { steps: Vec::new(), sets: Vec::new(), plans };
        for (phase, &elapsed) in executable.phases.iter().zip(&timings.phases).filter(|(_, elapsed)| !elapsed.is_zero())
        {
            let mut sets: Vec<usize> =
                phase.tiles.iter().flat_map(|work| &work.vertices).map(|vertex| vertex.set).collect();
            sets.sort_unstable();
            sets.dedup();
            for &set in &sets {
                let info = &executable.sets[set];
                profile.step(&info.step)[usize::from(info.kind == SetKind::Exchange)] += busy[set];
                profile.sets.push((info.clone(), busy[set]));
            }
            // The wait at a barrier is charged to the step that kept the phase busiest.
            if let Some(&longest) = sets.iter().max_by_key(|&&set| busy[set]) {
                profile.step(&executable.sets[longest].step)[2] +=
                    elapsed.saturating_sub(sets.iter().map(|&set| busy[set]).sum());
            }
        }
        profile
    }

    fn step(&mut self, name: &str) -> &mut [Duration; 3] {
        let position = self.steps.iter().position(|(step, _)| step == name).unwrap_or(self.steps.len());
        if position == self.steps.len() {
            self.steps.push((name.into(), Default::default()));
        }
        &mut self.steps[position].1
    }

    /// What each pass of each convolution took.
    pub fn plans(&self) -> &[Measured] {
        &self.plans
    }

    /// The time in all phases.
    pub fn total(&self) -> Duration {
        self.steps.iter().flat_map(|(_, times)| times).sum()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        writeln!(f, "{:10} {:>12} {:>12} {:>12}", "step", "compute ms", "exchange ms", "waiting ms")?;
        for (name, times) in &self.steps {
            let [compute, exchange, waiting] = times.map(milliseconds);
            writeln!(f, "{name:10} {compute:12.3} {exchange:12.3} {waiting:12.3}")?;
        }
        writeln!(f, "\n{:10} {:>12} {:>6}  operation", "step", "ms", "share")?;
        for (SetInfo { name, step, .. }, time) in &self.sets {
            let share = 100.0 * time.as_secs_f64() / self.total().as_secs_f64();
            writeln!(f, "{step:10} {:12.3} {share:5.1}%  {name}", milliseconds(*time))?;
        }
        Ok(())
    }
}
