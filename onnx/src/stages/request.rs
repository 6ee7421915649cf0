//! One call of a predictor: stage after stage, each from the cache or planned now.

use std::sync::Arc;

use tilewright_codelets::random::mix;
use tilewright_runtime::{Result, fail};
use tilewright_session::serving::{Call, Output, SharedProgram, Transfer};

use super::Staged;
use super::array::View;
use super::host::Host;
use super::key::Steps;
use super::outline::{MAIN, Outline, Slot};
use super::plan::{Download, Planner, Stage, Target};
use super::values::{Recycled, Values};

pub struct Request<'a, 'c> {
    pub staged: &'a Staged,
    pub outline: &'a Outline<'a>,
    pub values: Values<'a>,
    pub call: &'a mut Call<'c>,
    /// The seed of the next program.
    pub seed: u64,
    /// The model's outputs that a program has given directly.
    pub outputs: &'a mut [Option<Output>],
    /// The arrays that the running program downloads into. They cannot be in their slots while it reads others.
    pub downloads: &'a mut Vec<Option<Recycled>>,
}

impl Request<'_, '_> {
    /// Runs a body whose arguments are in their slots, and leaves its results in theirs.
    pub fn run(&mut self, body: usize) -> Result {
        let mut stage = self.stage(body, &Steps::default())?;
        loop {
            self.run_stage(&stage)?;
            let Some(done) = &stage.done else { return Ok(()) };
            stage = self.stage(body, done)?;
        }
    }

    fn stage(&mut self, body: usize, done: &Steps) -> Result<Arc<Stage>> {
        self.call.stop.check()?;
        if let Some(stage) = self.cached(body, done) {
            return Ok(stage);
        }
        let mut planner = Planner::new(self.staged, &self.values, self.call)?;
        let cut = planner.import(body, done)?;
        self.call.stop.check()?;
        Ok(self.staged.keep(planner.compile(cut, self.call)?))
    }

    fn cached(&self, body: usize, done: &Steps) -> Option<Arc<Stage>> {
        self.staged.plans.find(|stage| stage.key.matches(body, done, &self.values))
    }

    /// Plans the first stage, unless that depends on the elements of the inputs, which are only stand-ins.
    pub fn warm(&mut self) -> Result {
        let none = Steps::default();
        if self.cached(MAIN, &none).is_none() {
            let mut planner = Planner::new(self.staged, &self.values, self.call)?;
            let cut = planner.import(MAIN, &none);
            if !planner.has_used_elements() {
                self.staged.keep(planner.compile(cut?, self.call)?);
            }
        }
        Ok(())
    }

    fn run_stage(&mut self, stage: &Stage) -> Result {
        for (slot, held) in &stage.known {
            self.values.slots[*slot] = held.clone();
        }
        if let Some(program) = &stage.program {
            self.run_program(program, stage)?;
        }
        let outline = self.outline;
        for &index in &stage.host_steps {
            self.call.stop.check()?;
            let step = &outline.body(stage.key.body)?.steps[index];
            let outcome = match &step.host {
                Some(Host::Operator(operator)) => operator.run(step, &mut self.values),
                Some(Host::Sequence(operator)) => operator.run(step, &mut self.values),
                Some(Host::Control(control)) => control.run(step, self),
                None => fail!(Internal, "the host cannot run {}", step.location),
            };
            outcome.map_err(|error| outline.explain(step, error))?;
        }
        Ok(())
    }

    fn run_program(&mut self, program: &SharedProgram, stage: &Stage) -> Result {
        // Each program starts its counters from the seed, so two stages or two steps would draw the same numbers.
        self.call.seed = self.seed;
        self.call.is_reseeded = true;
        self.seed = mix(self.seed.wrapping_add(1));

        self.downloads.clear();
        for download in &stage.downloads {
            self.downloads.push(match download.target {
                // A tensor that replaces an initializer may be an input too.
                Target::Slot(slot) if !self.outline.sources[slot].is_fixed() => Some(self.values.recycle(slot)),
                Target::Slot(_) | Target::Sequence(_) => Some(Recycled::default()),
                Target::Output(_) => None,
            });
        }
        let values = &self.values;
        let input = |position: usize| {
            let (slot, part) = stage.uploads[position];
            values.bytes(slot, part)
        };
        program.run(self.call, &input, &mut |position, bytes| {
            let Transfer { ty, .. } = &program.outputs()[position];
            let Download { target, bits } = stage.downloads[position];
            if let Target::Output(index) = target {
                self.outputs[index] = Some(Output::new(self.staged.outputs[index].clone(), ty.clone(), bytes)?);
            }
            let view = View { dtype: ty.dtype, shape: &ty.shape, bits, bytes };
            self.downloads[position].as_mut().map_or(Ok(()), |array| array.get().assign(view))
        })?;
        for (download, array) in stage.downloads.iter().zip(self.downloads.drain(..)) {
            match (download.target, array) {
                (Target::Slot(slot), Some(array)) => self.values.slots[slot] = array.into(),
                (Target::Sequence(slot), Some(array)) => self.values.append(slot, array),
                _ => {}
            }
        }
        Ok(())
    }

    /// The model's outputs, once the main body has run.
    pub fn finish(&mut self) -> Result<Vec<Output>> {
        let results = &self.outline.body(MAIN)?.results;
        let mut outputs = Vec::with_capacity(results.len());
        for (index, &slot) in results.iter().enumerate() {
            outputs.push(match self.outputs[index].take() {
                Some(output) => output,
                None => self.copy_out(slot, &self.staged.outputs[index])?,
            });
        }
        Ok(outputs)
    }

    fn copy_out(&self, slot: Slot, name: &Arc<str>) -> Result<Output> {
        let Some(view) = self.values.view(slot) else {
            let name = name.escape_debug();
            fail!(Graph, "`{name}` is a sequence or an empty optional, and only tensors can be results");
        };
        Output::new(name.clone(), view.ty(), view.bytes)
    }
}
