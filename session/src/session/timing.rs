//! The times of whole runs, and the profile that joins them with the engine's.

use std::time::Duration;

use tilewright_compiler::Graph;
use tilewright_runtime::{Clocks, Result, fail};

use super::Session;
use crate::Profile;

/// The runs of one program, or those under one label.
struct Total {
    name: String,
    runs: u64,
    time: Duration,
}

impl Total {
    fn new(name: &str) -> Self {
        Self { name: name.into(), runs: 0, time: Duration::ZERO }
    }

    fn add(&mut self, time: Duration) {
        self.runs += 1;
        self.time += time;
    }
}

pub(super) struct RunTimes {
    programs: Vec<Total>,
    labels: Vec<Total>,
    /// The position of the label under which runs count now.
    current_label: Option<usize>,
}

impl RunTimes {
    pub fn new(graph: &Graph) -> Self {
        let programs = graph.programs().iter().map(|(name, _)| Total::new(name)).collect();
        Self { programs, labels: Vec::new(), current_label: None }
    }

    pub fn add(&mut self, program: usize, time: Duration) {
        self.programs[program].add(time);
        if let Some(label) = self.current_label {
            self.labels[label].add(time);
        }
    }
}

impl Session {
    /// Where the time has gone. The session must have been compiled with [`Options::profile`](crate::Options::profile).
    ///
    /// After a run of a program at another size than its first, it shows the plan for that size.
    pub fn profile(&self) -> Result<Profile> {
        let latest = self.latest.as_ref().map(|sized| sized.lock());
        let plan = latest.as_deref().unwrap_or(&self.plan);
        let Some(clocks) = &plan.linked.clocks else {
            fail!(Options, "this session is not timed: compile it with `Options::profile(true)`");
        };
        let threads = [self.common.engine.threads(&plan.linked.code), plan.compiled.options().machine()?.threads];
        let totals = self.run_times.programs.iter().chain(&self.run_times.labels);
        let runs: Vec<_> = totals.map(|total| (total.name.clone(), total.runs, total.time)).collect();
        Ok(Profile::new(plan.compiled.code().clone(), clocks.timings(), threads, &runs))
    }

    /// Forgets the times so far.
    pub fn reset_profile(&mut self) {
        self.plan.linked.clocks.iter().for_each(Clocks::reset);
        self.sized.plans().iter().for_each(|sized| sized.lock().linked.clocks.iter().for_each(Clocks::reset));
        for total in self.run_times.programs.iter_mut().chain(&mut self.run_times.labels) {
            total.runs = 0;
            total.time = Duration::ZERO;
        }
    }

    /// Makes the profile count the runs from now on under `label` too, or under none.
    pub fn label_runs(&mut self, label: Option<&str>) {
        let labels = &mut self.run_times.labels;
        self.run_times.current_label = label.map(|label| {
            labels.iter().position(|total| total.name == label).unwrap_or_else(|| {
                labels.push(Total::new(label));
                labels.len() - 1
            })
        });
    }
}
