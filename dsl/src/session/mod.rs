//! A compiled graph with its memory and threads.

#[cfg(feature = "ndarray")]
mod arrays;
mod checkpoint;
mod choice;
mod conversion;
mod data;
mod host;
mod matching;
mod remote;
mod replicas;
mod shards;
mod staging;
mod streams;
mod tensor_file;
mod variables;
mod watches;
mod weights;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fmt, sync::Once};

#[cfg(feature = "ndarray")]
pub use arrays::{ArrayShape, FetchArrays};
pub use data::HostData;
pub use host::{Feed, Fetch};
pub use streams::{CallbackResult, Streams};
use tilewright_compiler::{self as compiler, Initial, Origin, Role, Value};
use tilewright_runtime::{DType, Engine, Error, ErrorKind, Result, fail, machine};
pub use variables::RandomState;
pub use weights::Mismatch;

use self::staging::{HostCopies, Staging};
use self::{data::Extent, host::Arguments, streams::Run, watches::Watches};
use crate::compiled::listed;
use crate::handle::{GraphId, Handle};
use crate::{Compiled, Profile, Program, Runnable};

/// A [`Compiled`] graph with its variables, memory and threads. It prints as its programs' phases.
///
/// It can move to another thread, and uses no CPU between runs.
pub struct Session {
    compiled: Compiled,
    engine: Engine,
    watches: Watches,
    links: Option<replicas::Links>,
    seed: u64,
    has_constant_weights: bool,
    /// The variables that have no contents yet.
    missing: BTreeSet<Value>,
    /// Counts the changes of variables.
    version: u64,
    /// For each program, the version for which it has been prepared.
    prepared: Vec<Option<u64>>,
    /// The number of runs and their time for each program, and then for each label.
    runs: Vec<(String, u64, Duration)>,
    label: Option<usize>,
    /// The copy that `read_entry` gives of an entry in a file.
    entry: Staging,
    /// The rest is indexed by value.
    is_on_tiles: Vec<bool>,
    written: Vec<Staging>,
    downloaded: Vec<Staging>,
}

impl Session {
    pub(crate) fn new(compiled: Compiled) -> Result<Self> {
        static WARNING: Once = Once::new();
        if tilewright_codelets::IS_UNOPTIMISED {
            WARNING.call_once(|| {
                eprintln!(
                    "tilewright: the kernels are not optimised, and run hundreds of times slower. Use --release, or put \
                     `opt-level = 3` under `[profile.dev.package.tilewright-codelets]` in Cargo.toml."
                );
            });
        }
        let Compiled { graph, code, options, .. } = compiled.clone();
        for (name, _) in &options.remote_files {
            match graph.variable_named(name).filter(|value| graph.values()[value.0].role == Role::Remote) {
                None => fail!(Options, "a file is given for `{name}`, which is not a remote buffer"),
                Some(buffer) if graph.dtype(buffer) == DType::Bool => {
                    fail!(Options, "`{name}` holds bool, and a file could hold other bytes: use u8")
                }
                Some(_) => {}
            }
        }
        let file =
            |name: &str| options.remote_files.iter().find(|(own, _)| own == name).map(|(_, path)| path.as_path());
        // This comes first, since it tells how many replicas share the cores.
        let links = replicas::Links::new(&compiled)?;
        let copies = HostCopies::new(&compiled)?;
        // A thread that loses its core would spoil the times.
        let threads = options.machine()?.threads.min(if options.profile { machine::cores() } else { usize::MAX });
        let mut session = Self {
            engine: Engine::new(code.executable.clone(), threads, options.profile, file)?,
            watches: Watches::new(&code.programs),
            links,
            seed: options.saved.seed.unwrap_or(0),
            has_constant_weights: false,
            missing: BTreeSet::new(),
            version: 0,
            prepared: vec![None; code.programs.len()],
            runs: graph.programs().iter().map(|(name, _)| (name.clone(), 0, Duration::ZERO)).collect(),
            label: None,
            entry: Staging::default(),
            is_on_tiles: vec![false; code.places.len()],
            written: copies.written,
            downloaded: copies.downloaded,
            compiled,
        };
        session.choose_remote_pages();
        for ((value, info), place) in (0..).map(Value).zip(graph.values()).zip(&code.places) {
            let is_zero = matches!(info.origin, Origin::Variable(Initial::Zeros) | Origin::Constant(Initial::Zeros));
            if !is_zero && place.as_ref().is_some_and(|place| !session.engine.is_kept(place.buffer)) {
                session.initialise(value)?;
            }
        }
        session.follow_root(|role| matches!(role, Role::Weight | Role::State | Role::Random))?;
        Ok(session)
    }

    /// Runs a program on `data`, and gives what it downloads. It allocates nothing.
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
        let (mut outputs, downloaded) = (self.run_one(program.__programs(), &data, streams)?.iter(), &self.downloaded);
        Ok(Out::fetch(&mut || outputs.next().map_or(&[], |output| downloaded[output.0].bytes())))
    }

    /// Runs the program that fits the data, and gives its outputs.
    fn run_one<'a, In: Feed<D>, Out, D>(
        &mut self,
        programs: &'a [Program<In, Out>],
        data: &D,
        streams: &mut Streams<'_>,
    ) -> Result<&'a [Value]> {
        programs.iter().try_for_each(|program| self.check_program(program.graph, &program.name, program.index))?;
        let visit = &|visit: &mut dyn FnMut(&dyn host::Given)| In::__visit(data, visit);
        let all = programs.iter().map(|program| Arguments { values: &program.inputs, visit });
        let chosen = if programs.len() == 1 { Ok(0) } else { choice::choose(&self.compiled.graph, all) };
        // Even without a choice the other replicas must be met, so that they hear of the error.
        let Some(Program { index, inputs, outputs, .. }) = programs.get(*chosen.as_ref().unwrap_or(&0)) else {
            fail!(Input, "there is no program to run");
        };
        let arguments = Arguments { values: inputs, visit };
        self.meet(*index)
            .and(chosen)
            .and_then(|_| self.check_run(*index, arguments, streams))
            .and_then(|()| self.run_checked(*index, arguments, streams))
            .inspect_err(|error| self.report(*index, error))?;
        Ok(outputs)
    }

    fn check_program(&self, graph: GraphId, name: &str, index: usize) -> Result {
        if graph != self.compiled.id {
            fail!(Input, "the program `{name}` belongs to another graph");
        }
        if index >= self.prepared.len() {
            fail!(Input, "the program `{name}` was added after this session was compiled");
        }
        Ok(())
    }

    fn check_run(&mut self, index: usize, arguments: Arguments<'_>, streams: &Streams<'_>) -> Result {
        let Compiled { id, graph, code, .. } = &self.compiled;
        let (info, name) = (&code.programs[index], &graph.programs()[index].0);
        if !self.missing.is_empty() {
            fail!(
                Input,
                "`{name}` cannot run before these weights are loaded or written: {}",
                listed(self.missing.iter().map(|&value| graph.name(value)))
            );
        }
        streams.check(name, info, graph, |handle| self.value(handle))?;
        arguments.try_for_each(|value, given| self.check_extent(value, given.extent()))?;
        for &value in arguments.values {
            if streams.feeds(id.handle(Some(value))) {
                fail!(
                    Input,
                    "{} has both data and a stream: run `call(&{name})` in a program of its own",
                    graph.describe(value)
                );
            }
        }
        let has_data = |value: &Value| {
            arguments.values.contains(value)
                || self.written[value.0].is_filled
                || streams.feeds(id.handle(Some(*value)))
        };
        if let Some(&value) = info.uploads.iter().find(|value| !has_data(value)) {
            fail!(Input, "`{name}` uploads {}, which has no data: give it some with `write`", graph.describe(value));
        }
        if let Some(&value) = info.needs.iter().find(|value| !self.is_on_tiles[value.0]) {
            fail!(
                Input,
                "`{name}` needs {}, which no earlier step has surely uploaded or computed",
                graph.describe(value)
            );
        }
        if self.has_constant_weights {
            info.assigns
                .iter()
                .try_for_each(|&value| self.check_writable(value))
                .map_err(|error| error.about(format_args!("`{name}`")))?;
        }
        if let Err(variable) = self.watches.run(info) {
            let variable = graph.describe(variable);
            fail!(
                Input,
                "`{name}` takes a gradient that needs {variable} as the forward step saw it, but it changes in between"
            );
        }
        Ok(())
    }

    fn run_checked(&mut self, index: usize, arguments: Arguments<'_>, streams: &mut Streams<'_>) -> Result {
        let Compiled { id, graph, code, options, .. } = &self.compiled;
        let (info, start) = (&code.programs[index], options.profile.then(Instant::now));
        let (written, downloaded) = (&mut self.written[..], &mut self.downloaded[..]);
        let mut host = Run {
            id: *id,
            graph,
            info,
            arguments,
            streams,
            written,
            downloaded,
            channels: self.links.as_ref().map_or(&[], |links| &links.collectives),
        };
        if self.prepared[index] != Some(self.version) {
            self.engine.run(info.prepare, &mut host)?;
        }
        let outcome = self.engine.run(info.run, &mut host);
        self.version += u64::from(!info.assigns.is_empty());
        self.prepared[index] = Some(self.version);
        info.leaves.iter().for_each(|value| self.is_on_tiles[value.0] = outcome.is_ok());
        if outcome.is_err() {
            info.downloads.iter().for_each(|value| self.downloaded[value.0].is_filled = false);
        }
        if let Some(time) = start.map(|start| start.elapsed()) {
            for (_, count, total) in self
                .runs
                .iter_mut()
                .enumerate()
                .filter(|(own, _)| *own == index || Some(*own) == self.label)
                .map(|(_, run)| run)
            {
                (*count, *total) = (*count + 1, *total + time);
            }
        }
        outcome
    }

    /// What it runs: its tensors and programs by name, its plans and its memory.
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    /// Where the time has gone. The session must have been compiled with [`Options::profile`](crate::Options::profile).
    pub fn profile(&self) -> Result<Profile> {
        let Some(timings) = self.engine.timings() else {
            fail!(Options, "this session is not timed: compile it with `Options::profile(true)`");
        };
        Ok(Profile::new(
            self.compiled.code.clone(),
            timings,
            [self.engine.threads(), self.compiled.options.machine()?.threads],
            &self.runs,
        ))
    }

    /// Forgets the times so far.
    pub fn reset_profile(&mut self) {
        self.engine.reset_timings();
        self.runs.iter_mut().for_each(|(_, count, time)| (*count, *time) = (0, Duration::ZERO));
    }

    /// Makes the profile count the runs from now on under `label` too, or under none.
    pub fn label_runs(&mut self, label: Option<&str>) {
        self.label = label.map(|label| {
            let known = (self.prepared.len()..self.runs.len()).find(|&index| self.runs[index].0 == label);
            self.runs.extend(known.is_none().then(|| (label.into(), 0, Duration::ZERO)));
            known.unwrap_or(self.runs.len() - 1)
        });
    }

    pub(crate) fn value(&self, handle: Handle) -> Result<Value> {
        let value =
            handle.value_in(self.compiled.id).map_err(|error| Error::new(ErrorKind::Input, error.to_string()))?;
        if value.0 >= self.written.len() {
            let name = handle.inspect(compiler::Graph::describe).unwrap_or_else(|| "a tensor".into());
            fail!(Input, "{name} was made after this session was compiled");
        }
        Ok(value)
    }

    fn check_extent(&self, value: Value, extent: Extent<'_>) -> Result {
        extent.check(|| self.compiled.graph.describe(value), self.compiled.graph.ty(value))
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.compiled.fmt(f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("tiles", &self.compiled.tiles())
            .field("threads", &self.engine.threads())
            .finish_non_exhaustive()
    }
}
