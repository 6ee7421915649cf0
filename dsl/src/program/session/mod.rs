//! The typed session. It turns handles into values and host data into bytes, and `tilewright_session` does the rest.

#[cfg(feature = "ndarray")]
mod arrays;
mod data;
mod files;
mod host;
mod streams;
mod variables;

use std::fmt;

#[cfg(feature = "ndarray")]
pub use arrays::{ArrayShape, FetchArrays};
pub use data::HostData;
pub use host::{Feed, Fetch};
pub use streams::{CallbackResult, Streams};
use tilewright_compiler::Value;
use tilewright_runtime::Result;
use tilewright_session::{self as untyped, serving::Predictor};

use crate::shape::NamedDims;
use crate::{AnySize, Compiled, Profile, Runnable};

/// A [`Compiled`] graph with its variables, memory and threads. It prints as its programs' phases.
///
/// It can move to another thread, and uses no CPU between runs.
pub struct Session {
    /// It shares its graph and its executable with `untyped`.
    compiled: Compiled,
    pub(crate) untyped: untyped::Session,
}

impl Session {
    pub(crate) fn new(compiled: Compiled) -> Result<Self> {
        Ok(Self { untyped: compiled.untyped.start()?, compiled })
    }

    /// Runs a program on `data`, and gives what it downloads. It allocates nothing, unless it plans a new size.
    ///
    /// After an error the session is still usable, except that the collectives of several replicas are not.
    pub fn run<In: Feed<D>, Out: Fetch, D>(
        &mut self,
        program: &impl Runnable<In, Out>,
        data: D,
    ) -> Result<Out::Host<'_>> {
        self.run_with(program, data, &mut Streams::new())
    }

    /// As [`run`](Self::run), with buffers and callbacks for its uploads, downloads and host functions.
    pub fn run_with<In: Feed<D>, Out: Fetch, D>(
        &mut self,
        program: &impl Runnable<In, Out>,
        data: D,
        streams: &mut Streams<'_>,
    ) -> Result<Out::Host<'_>> {
        let mut outputs = self.run_for_outputs(program, &data, streams)?.iter();
        Ok(Out::fetch(&mut || outputs.next().map_or(&[], |&output| self.untyped.downloaded(output))))
    }

    /// Runs the program that fits the data, and returns which values are its outputs.
    fn run_for_outputs<'p, In: Feed<D>, Out, D>(
        &mut self,
        runnable: &'p impl Runnable<In, Out>,
        data: &D,
        streams: &mut Streams<'_>,
    ) -> Result<&'p [Value]> {
        self.check_owns(runnable)?;
        self.run_untyped(runnable.__untyped(), runnable.__resizable(), &|visit| In::__visit(data, visit), streams)
    }

    /// Not generic, so that it is not compiled again for each of a user's programs.
    fn run_untyped<'p>(
        &mut self,
        programs: &'p [untyped::Program],
        resizable: Option<&dyn untyped::Resizable>,
        data: untyped::DataList<'_>,
        streams: &mut Streams<'_>,
    ) -> Result<&'p [Value]> {
        let check = |program: &untyped::Program| streams.connections.check(&self.compiled, program);
        self.untyped.run(programs, resizable, data, &mut streams.untyped, &check).map(untyped::Program::outputs)
    }

    fn check_owns<In, Out>(&self, runnable: &impl Runnable<In, Out>) -> Result {
        runnable.__programs().iter().try_for_each(|program| self.compiled.check_owns(program.graph, &program.untyped))
    }

    /// Plans a program for these sizes, so that its first run at them need not.
    pub fn warm<D: NamedDims, In, Out>(&mut self, program: &AnySize<'_, D, In, Out>, sizes: D) -> Result {
        self.check_owns(program)?;
        let sized = program.at(sizes);
        sized.__resizable().map_or(Ok(()), |resizable| self.untyped.warm(&program.first().untyped, resizable))
    }

    /// How many plans it keeps for sizes other than its programs' first.
    pub fn plan_count(&self) -> usize {
        self.untyped.plan_count()
    }

    /// A program for any number of threads. Each call starts from the variables as they are now, and what the session
    /// does later has no effect on it. Inputs have the names of the program's arguments.
    ///
    /// The function of an [`AnySize`] must own what it uses, as a `move` closure does.
    pub fn predictor<In, Out>(&self, program: &(impl Runnable<In, Out> + 'static)) -> Result<Predictor> {
        self.check_owns(program)?;
        self.untyped.predictor(program.__untyped(), program.__owned_resizable())
    }

    /// What it runs: its tensors and programs by name, its plans and its memory.
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    /// Where the time has gone. The session must have been compiled with [`Options::profile`](crate::Options::profile).
    pub fn profile(&self) -> Result<Profile> {
        self.untyped.profile()
    }

    /// Forgets the times so far.
    pub fn reset_profile(&mut self) {
        self.untyped.reset_profile();
    }

    /// Makes the profile count the runs from now on under `label` too, or under none.
    pub fn label_runs(&mut self, label: Option<&str>) {
        self.untyped.label_runs(label);
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.untyped, f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.untyped, f)
    }
}
