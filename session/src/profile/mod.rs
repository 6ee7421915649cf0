//! Where the time of some runs went.

mod balance;
mod page;
mod trace;

use std::{fmt, path::Path, sync::Arc, time::Duration};

use tilewright_compiler::Compiled;
use tilewright_runtime::{Result, SetInfo, SetKind, Timings, sorting};

use crate::{files, plan::Measured};

/// The time that threads spent in compute, in exchange and in waiting. It prints as tables.
///
/// Times are means over the threads, so those of all steps add up to the time in phases.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Each step's compute, exchange and waiting.
    steps: Vec<(String, [Duration; 3])>,
    sets: Vec<(SetInfo, Duration)>,
    plans: Vec<Measured>,
    /// Programs, labelled runs and labelled steps, with how often each ran.
    labels: Vec<(String, u64, Duration)>,
    code: Arc<Compiled>,
    timings: Timings,
    /// Those that it was planned for.
    planned_threads: usize,
}

impl Profile {
    pub(crate) fn new(
        code: Arc<Compiled>,
        timings: Timings,
        [threads, planned_threads]: [usize; 2],
        runs: &[(String, u64, Duration)],
    ) -> Self {
        let Compiled { executable, plans, .. } = &*code;
        let busy: Vec<Duration> =
            timings.sets.iter().map(|tiles| tiles.iter().sum::<Duration>() / threads as u32).collect();
        let plans = plans.iter().map(|used| Measured::new(used, &timings.sets[used.set], threads)).collect();
        let steps =
            executable.labels.iter().zip(&timings.labels).map(|(label, &(count, time))| (label.clone(), count, time));
        let labels = runs.iter().cloned().chain(steps).filter(|(_, count, _)| *count > 0).collect();
        let mut profile = Self {
            steps: Vec::new(),
            sets: Vec::new(),
            plans,
            labels,
            code: code.clone(),
            timings: timings.clone(),
            planned_threads,
        };
        for (phase, &elapsed) in executable.phases.iter().zip(&timings.phases).filter(|(_, elapsed)| !elapsed.is_zero())
        {
            let mut sets: Vec<usize> =
                phase.tiles.iter().flat_map(|work| &work.vertices).map(|vertex| vertex.set).collect();
            sorting::sort(&mut sets);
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

    /// The time in the runs of a program, in the runs with a label, or in the steps with a label.
    pub fn time(&self, name: &str) -> Option<Duration> {
        self.labels.iter().filter(|(own, ..)| own == name).map(|(.., time)| *time).reduce(|a, b| a + b)
    }

    /// The time that each tile spent in compute and exchange.
    pub fn tile_times(&self) -> Vec<Duration> {
        (0..self.code.executable.tiles).map(|tile| self.timings.sets.iter().map(|tiles| tiles[tile]).sum()).collect()
    }

    /// Writes `profile.txt`, `profile.html` and, for Perfetto, `trace.json` to a folder, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result {
        let folder = folder.as_ref();
        let texts = [("profile.txt", self.to_string()), ("profile.html", self.html()), ("trace.json", self.trace())];
        texts.into_iter().try_for_each(|(name, text)| {
            files::replace_file(folder.join(name), |writer| Ok(writer.write_all(text.as_bytes())?))
        })
    }

    /// The time in all phases.
    pub fn total(&self) -> Duration {
        self.steps.iter().flat_map(|(_, times)| times).sum()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>8} {:>12}  program or label", "runs", "ms")?;
        for (name, count, time) in &self.labels {
            writeln!(f, "{count:8} {:12.3}  {}", milliseconds(*time), plain(name))?;
        }
        writeln!(f, "\n{:10} {:>12} {:>12} {:>12}", "step", "compute ms", "exchange ms", "waiting ms")?;
        for (name, times) in &self.steps {
            let [compute, exchange, waiting] = times.map(milliseconds);
            writeln!(f, "{:10} {compute:12.3} {exchange:12.3} {waiting:12.3}", plain(name))?;
        }
        let tiles: Vec<String> =
            self.tile_times().into_iter().map(|time| format!("{:.3}", milliseconds(time))).collect();
        writeln!(f, "\nms on each tile: {}", tiles.join(" "))?;
        balance::Balance::new(&self.code.executable, &self.timings, self.planned_threads).fmt(f)?;
        writeln!(f, "\n{:10} {:>12} {:>6}  operation", "step", "ms", "share")?;
        for (SetInfo { name, step, place, .. }, time) in &self.sets {
            let share = 100.0 * time.div_duration_f64(self.total());
            writeln!(
                f,
                "{:10} {:12.3} {share:5.1}%  {} ({})",
                plain(step),
                milliseconds(*time),
                plain(name),
                plain(place)
            )?;
        }
        Ok(())
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// A name that cannot steer a terminal.
fn plain(name: &str) -> String {
    name.replace(char::is_control, " ")
}
