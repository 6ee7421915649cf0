//! A compiled graph with its memory and threads.

mod choice;
mod data;
mod remote;
mod replicas;
mod run;
mod staging;
mod stale_inputs;
mod streams;
mod timing;
mod variables;

use std::collections::BTreeSet;
use std::{fmt, sync::Once};

pub use data::{Data, DataList, Extent};
pub use streams::{HostCall, Streams};
use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{DType, Engine, Result, fail, machine};
pub use variables::RandomState;

use self::replicas::Links;
use self::staging::{HostCopies, Staging};
use self::stale_inputs::StaleInputCheck;
use self::timing::RunTimes;
use crate::Compiled;

/// A [`Compiled`] graph with its variables, memory and threads. It prints as its programs' phases.
pub struct Session {
    compiled: Compiled,
    engine: Engine,
    stale_inputs: StaleInputCheck,
    /// `None` if the session never talks to other replicas.
    links: Option<Links>,
    seed: u64,
    has_constant_weights: bool,
    /// The variables that have no contents yet.
    missing: BTreeSet<Value>,
    /// Counts the changes of variables.
    version: u64,
    /// For each program, the version at which its hoisted work, such as packing weights, was last up to date.
    prepared: Vec<Option<u64>>,
    /// For each value, whether an earlier run has left it in the tiles' memory.
    is_on_tiles: Vec<bool>,
    copies: HostCopies,
    /// The entry that `read_entry` last read from a remote buffer in a file.
    entry: Staging,
    run_times: RunTimes,
}

impl Session {
    pub(crate) fn new(compiled: Compiled) -> Result<Self> {
        warn_if_unoptimised();
        check_remote_files(&compiled)?;
        let options = compiled.options();
        let code = compiled.code();
        // This comes before the threads are counted, since it tells how many replicas share the cores.
        let links = Links::new(&compiled)?;
        let copies = HostCopies::new(&compiled)?;
        let mut threads = options.machine()?.threads;
        if options.profile {
            // A thread that loses its core would spoil the times.
            threads = threads.min(machine::cores());
        }
        let remote_file =
            |name: &str| options.remote_files.iter().find(|(buffer, _)| buffer == name).map(|(_, path)| path.as_path());
        let mut session = Self {
            engine: Engine::new(code.executable.clone(), threads, options.profile, remote_file)?,
            stale_inputs: StaleInputCheck::new(&code.programs),
            links,
            seed: options.saved.seed.unwrap_or(0),
            has_constant_weights: false,
            missing: BTreeSet::new(),
            version: 0,
            prepared: vec![None; code.programs.len()],
            is_on_tiles: vec![false; code.views.len()],
            copies,
            entry: Staging::default(),
            run_times: RunTimes::new(compiled.graph()),
            compiled,
        };
        session.choose_remote_pages();
        session.initialise_all()?;
        session.copy_from_root(|role| matches!(role, Role::Weight | Role::State | Role::Random))?;
        Ok(session)
    }

    /// Gives variables and constants their first contents. New memory is zero already, and a remote buffer whose file
    /// existed keeps that file's contents.
    fn initialise_all(&mut self) -> Result {
        let graph = self.compiled.graph().clone();
        let code = self.compiled.code().clone();
        for (index, (info, view)) in graph.values().iter().zip(&code.views).enumerate() {
            let is_zero = matches!(info.origin, Origin::Variable(Initial::Zeros) | Origin::Constant(Initial::Zeros));
            if !is_zero && view.as_ref().is_some_and(|view| !self.engine.is_kept(view.buffer)) {
                self.initialise(Value(index))?;
            }
        }
        for (view, contents) in &code.folded {
            view.store(contents, self.engine.buffer(view.buffer));
        }
        Ok(())
    }

    /// What it runs.
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }
}

fn warn_if_unoptimised() {
    static WARNING: Once = Once::new();
    if tilewright_codelets::IS_UNOPTIMISED {
        WARNING.call_once(|| {
            eprintln!(
                "tilewright: the kernels are not optimised, and run hundreds of times slower. InputState --release, or put \
                 `opt-level = 3` under `[profile.dev.package.tilewright-codelets]` in Cargo.toml."
            );
        });
    }
}

fn check_remote_files(compiled: &Compiled) -> Result {
    let graph = compiled.graph();
    for (name, _) in &compiled.options().remote_files {
        match graph.variable_named(name).filter(|value| graph.values()[value.0].role == Role::Remote) {
            None => fail!(Options, "a file is given for `{name}`, which is not a remote buffer"),
            Some(buffer) if graph.dtype(buffer) == DType::Bool => {
                fail!(Options, "`{name}` holds bool, and a file could hold other bytes: use u8")
            }
            Some(_) => {}
        }
    }
    Ok(())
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
