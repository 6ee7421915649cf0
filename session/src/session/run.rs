//! One run of a program: the checks before it, and the bookkeeping after it.

use std::time::Instant;

use tilewright_compiler::Value;
use tilewright_runtime::{Result, fail};

use super::data::{Arguments, DataList};
use super::streams::{RunHost, Streams};
use super::{Session, choice};
use crate::{Program, listed};

impl Session {
    /// Runs the one of `programs` whose inputs have the sizes of `data`, and returns it. Its outputs are then
    /// [`downloaded`](Self::downloaded). Unless it fails, it allocates nothing.
    ///
    /// `check` holds the caller's own checks of that program. They are made here so that the other replicas hear of a
    /// failure, and do not wait for this one.
    ///
    /// After an error the session is still usable, except that the collectives of several replicas are not.
    pub fn run<'p>(
        &mut self,
        programs: &'p [Program],
        data: DataList<'_>,
        streams: &mut Streams<'_>,
        check: &dyn Fn(&Program) -> Result,
    ) -> Result<&'p Program> {
        if let Some(late) = programs.iter().find(|program| program.index() >= self.prepared.len()) {
            fail!(Input, "the program `{}` was added after this session was compiled", late.name());
        }
        let chosen = match programs {
            [] => fail!(Input, "there is no program to run"),
            [only] => Ok(only),
            _ => choice::choose(self.compiled.graph(), programs, data),
        };
        // Even if no program fits, the replicas must meet in one, so that the others hear of the error.
        let program = chosen.as_ref().map_or(&programs[0], |program| *program);
        let index = program.index();
        let arguments = Arguments { values: program.inputs(), data };
        self.meet_replicas(index)
            .and(chosen)
            .and_then(check)
            .and_then(|()| self.check_run(index, arguments, streams))
            .and_then(|()| self.execute(index, arguments, streams))
            .inspect_err(|error| self.tell_replicas(index, error))?;
        Ok(program)
    }

    /// A tensor as the host last received it, aligned for its elements.
    pub fn downloaded(&self, value: Value) -> &[u8] {
        self.copies.downloads[value.0].bytes()
    }

    fn check_run(&mut self, index: usize, arguments: Arguments<'_>, streams: &Streams<'_>) -> Result {
        let graph = self.compiled.graph();
        let info = &self.compiled.code().programs[index];
        let (name, _) = &graph.programs()[index];
        if !self.missing.is_empty() {
            let missing = listed(self.missing.iter().map(|&value| graph.name(value)));
            fail!(Input, "`{name}` cannot run before these weights are loaded or written: {missing}");
        }
        streams.check(name, info, graph)?;
        arguments.try_for_each(|value, data| data.extent().check(|| graph.describe(value), graph.ty(value)))?;
        if let Some(&value) = arguments.values.iter().find(|&&value| streams.feeds(value)) {
            let input = graph.describe(value);
            fail!(Input, "{input} has both data and a stream: run `call(&{name})` in a program of its own");
        }
        let has_data = |value: Value| {
            arguments.values.contains(&value) || self.copies.uploads[value.0].is_filled || streams.feeds(value)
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

    fn execute(&mut self, index: usize, arguments: Arguments<'_>, streams: &mut Streams<'_>) -> Result {
        let info = &self.compiled.code().programs[index];
        let start = self.compiled.options().profile.then(Instant::now);
        let mut host = RunHost {
            graph: self.compiled.graph(),
            info,
            arguments,
            streams,
            copies: &mut self.copies,
            channels: self.links.as_ref().map_or(&[], |links| &links.collectives),
        };
        if self.prepared[index] != Some(self.version) {
            self.engine.run(info.prepare, &mut host)?;
        }
        let outcome = self.engine.run(info.run, &mut host);

        if !info.assigns.is_empty() {
            self.version += 1;
        }
        // A program's hoisted work never reads what the program itself assigns, so it is still up to date.
        self.prepared[index] = Some(self.version);
        for value in &info.leaves {
            self.is_on_tiles[value.0] = outcome.is_ok();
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
