//! Notices a variable that changes between a forward step and the step that takes its gradient.

use std::collections::BTreeMap;

use tilewright_compiler::{ProgramInfo, Use, Value, Watch};

/// For each watch, the last thing that was done since its forward step first ran, and room to try a run.
pub(super) struct Watches(BTreeMap<Watch, [Option<Use>; 2]>);

impl Watches {
    pub fn new(programs: &[ProgramInfo]) -> Self {
        Self(programs.iter().flat_map(|info| &info.uses).map(|(watch, _)| (*watch, [None; 2])).collect())
    }

    /// Notes a run, unless it would take a wrong gradient. Then it gives the variable at fault.
    pub fn run(&mut self, program: &ProgramInfo) -> Result<(), Value> {
        self.0.values_mut().for_each(|[last, trial]| *trial = *last);
        for (watch, kind) in &program.uses {
            let Some([_, last]) = self.0.get_mut(watch) else { continue };
            match (kind, *last) {
                (Use::Backward, Some(Use::Assign)) => return Err(watch.1),
                (Use::Forward, _) | (Use::Assign, Some(_)) => *last = Some(*kind),
                _ => {}
            }
        }
        self.0.values_mut().for_each(|[last, trial]| *last = *trial);
        Ok(())
    }

    pub fn assign(&mut self, variable: Value) {
        for (_, [last, _]) in self.0.iter_mut().filter(|((_, watched), _)| *watched == variable) {
            *last = last.and(Some(Use::Assign));
        }
    }
}
