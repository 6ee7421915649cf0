//! One run of a program: the checks before it, and the bookkeeping after it.

use std::{sync::Arc, time::Instant};

use tilewright_compiler::Value;
use tilewright_runtime::{Result, fail};

use super::data::{Arguments, DataList};
use super::sizes::{Renaming, SizedPlan};
use super::streams::{RunHost, Streams};
use super::{Resizable, Session, choice};
use crate::{Program, listed};

impl Session {
    /// Runs the one of `programs` whose inputs have the sizes of `data`, and returns it. Its outputs are then
    /// [`downloaded`](Self::downloaded). Unless it fails or plans a new size, it allocates nothing.
    ///
    /// With `resizable`, there is one program, which runs at the sizes that that gives.
    ///
    /// `check` holds the caller's own checks of that program. They are made here so that the other replicas hear of a
    /// failure, and do not wait for this one.
    ///
    /// After an error the session is still usable, except that the collectives of several replicas are not.
    pub fn run<'p>(
        &mut self,
        programs: &'p [Program],
        resizable: Option<&dyn Resizable>,
        data: DataList<'_>,
        streams: &mut Streams<'_>,
        check: &dyn Fn(&Program) -> Result,
    ) -> Result<&'p Program> {
        programs.iter().try_for_each(|program| self.check_known(program))?;
        let chosen = match programs {
            [] => fail!(Input, "there is no program to run"),
            [only] => Ok(only),
            _ => choice::choose(self.plan.compiled.graph(), programs, data),
        };
        // Even if no program fits, the replicas must meet in one, so that the others hear of the error.
        let program = chosen.as_ref().map_or(&programs[0], |program| *program);
        let index = program.index();
        let arguments = Arguments { values: program.inputs(), data };
        self.meet_replicas(index)
            .and(chosen)
            .and_then(check)
            .and_then(|()| match resizable {
                Some(resizable) => self.plan_for(program, resizable, resizable.sizes(data)?),
                None => Ok(None),
            })
            .and_then(|sized| {
                self.check_run(index, sized.as_deref(), arguments, streams)?;
                self.execute(index, sized, arguments, streams)
            })
            .inspect_err(|error| self.tell_replicas(index, error))?;
        Ok(program)
    }

    /// A tensor as the host last received it, aligned for its elements.
    pub fn downloaded(&self, value: Value) -> &[u8] {
        self.copies.downloads[value.0].bytes()
    }

    /// The shape of those bytes.
    pub fn downloaded_shape(&self, value: Value) -> &[usize] {
        let graph = self.plan.compiled.graph();
        if graph.is_variable(value) { graph.shape(value) } else { &self.copies.downloads[value.0].shape }
    }

    pub(crate) fn check_known(&self, program: &Program) -> Result {
        if program.index() >= self.plan.assigns.len() {
            fail!(Input, "the program `{}` was added after this session was compiled", program.name());
        }
        Ok(())
    }

    fn check_run(
        &mut self,
        index: usize,
        sized: Option<&SizedPlan>,
        arguments: Arguments<'_>,
        streams: &Streams<'_>,
    ) -> Result {
        let graph = self.plan.compiled.graph();
        let info = &self.plan.compiled.code().programs[index];
        let (name, _) = &graph.programs()[index];
        if !self.missing.is_empty() {
            let missing = listed(self.missing.iter().map(|&value| graph.name(value)));
            fail!(Input, "`{name}` cannot run before these weights are loaded or written: {missing}");
        }
        streams.check(name, info, graph)?;
        let other_size = sized.map(|sized| (sized.lock(), &sized.renaming));
        let ty = |value: Value| match &other_size {
            Some((plan, renaming)) => plan.compiled.graph().ty(renaming.in_plan(value)),
            None => graph.ty(value),
        };
        arguments.try_for_each(|value, data| data.extent().check(|| graph.describe(value), ty(value)))?;
        if let Some(&value) = arguments.values.iter().find(|&&value| streams.feeds(value)) {
            let input = graph.describe(value);
            fail!(Input, "{input} has both data and a stream: run `call(&{name})` in a program of its own");
        }
        let has_data = |value: Value| {
            let written = &self.copies.uploads[value.0];
            let is_written = written.is_filled && written.bytes().len() == ty(value).bytes();
            arguments.values.contains(&value) || is_written || streams.feeds(value)
        };
        if let Some(&value) = info.uploads.iter().find(|&&value| !has_data(value)) {
            fail!(Input, "`{name}` uploads {}, which has no data: give it some with `write`", graph.describe(value));
        }
        if let Some(&value) = info.needs.iter().find(|value| !self.is_on_tiles[value.0]) {
            let needed = graph.describe(value);
            fail!(Input, "`{name}` needs {needed}, which no earlier step has surely uploaded or computed");
        }
        if self.has_constant_weights {
            for &variable in &info.assigns {
                self.check_writable(variable).map_err(|error| error.about(format_args!("`{name}`")))?;
            }
        }
        if let Err(stale) = self.stale_inputs.note_run(info) {
            let stale = graph.describe(stale);
            fail!(
                Input,
                "`{name}` takes a gradient that needs {stale} as the forward step saw it, but it changes in between"
            );
        }
        Ok(())
    }

    fn execute(
        &mut self,
        index: usize,
        sized: Option<Arc<SizedPlan>>,
        arguments: Arguments<'_>,
        streams: &mut Streams<'_>,
    ) -> Result {
        let start = self.plan.compiled.options().profile.then(Instant::now);
        self.latest = sized;
        let unchanged = Renaming::default();
        let mut other_size = self.latest.as_ref().map(|sized| (sized.lock(), &sized.renaming));
        let (plan, program, renaming, arena) = match &mut other_size {
            Some((plan, renaming)) => (&mut **plan, 0, *renaming, &mut self.sized_arena),
            None => (&mut self.plan, index, &unchanged, &mut self.arena),
        };
        let (graph, code) = (plan.compiled.graph().clone(), plan.compiled.code().clone());
        let mut host = RunHost {
            graph: &graph,
            info: &code.programs[program],
            renaming,
            arguments,
            streams,
            copies: &mut self.copies,
            channels: self.links.as_ref().map_or(&[], |links| &links.collectives),
        };
        let outcome = plan.run(program, &mut self.common, arena, &mut host);

        let info = &self.plan.compiled.code().programs[index];
        for value in &info.leaves {
            // At another size, the tensors are not where other programs would look for them.
            self.is_on_tiles[value.0] = outcome.is_ok() && self.latest.is_none();
        }
        if outcome.is_err() {
            for value in &info.downloads {
                self.copies.downloads[value.0].is_filled = false;
            }
        }
        if let Some(start) = start {
            self.run_times.add(index, start.elapsed());
        }
        outcome
    }
}
