//! What the calls of one model share: an engine for each, and the arenas of those that compute.

use std::any::Any;

use tilewright_runtime::{BusyCore, Engine, Result, Stop, machine};

use super::arenas::Arenas;
use super::lender::Lender;
use super::{PATIENCE, RunOptions};
use crate::Options;
use crate::link::OwnMemory;

/// What one call at a time keeps for the next.
pub struct Runner {
    pub(super) engine: Engine,
    pub(super) variables: OwnMemory,
    /// Whatever the model wants to use again.
    pub state: Option<Box<dyn Any + Send>>,
}

/// One call of a model.
pub struct Call<'a> {
    /// Its memory.
    pub runner: &'a mut Runner,
    /// What ends it early. Programs look at it by themselves, and other long work should too.
    pub stop: Stop<'a>,
    /// The seed of its random numbers. A model of several programs should give each its own.
    pub seed: u64,
    /// Whether that is the call's own, and not the one that the model was compiled with.
    pub is_reseeded: bool,
    pub(super) arenas: &'a Arenas,
}

impl Call<'_> {
    /// Keeps other calls off this one's core while it plans.
    pub fn occupy_core(&self) -> BusyCore {
        self.runner.engine.occupy_core()
    }
}

/// Lets any number of threads call one model.
pub struct Runners {
    seed: u64,
    threads: usize,
    tiles: usize,
    runners: Lender<Runner>,
    arenas: Arenas,
}

impl Runners {
    /// For programs that are compiled with `options`.
    pub fn new(options: &Options) -> Result<Self> {
        crate::session::warn_if_unoptimised();
        Ok(Self {
            seed: options.saved.seed.unwrap_or(0),
            threads: options.running_threads()?,
            tiles: options.tile_count()?,
            runners: Lender::new(machine::cores(), PATIENCE, |_| 0),
            arenas: Arenas::new(options.concurrent_runs)?,
        })
    }

    /// Waits for a runner, and does `work` with it.
    pub fn call<R>(&self, options: &RunOptions, work: impl FnOnce(&mut Call<'_>) -> Result<R>) -> Result<R> {
        let stop = options.stop();
        stop.check()?;
        let Self { seed, threads, tiles, runners, arenas } = self;
        let make =
            || Ok(Runner { engine: Engine::new(*threads, *tiles)?, variables: OwnMemory::default(), state: None });
        let is_reseeded = options.seed.is_some();
        let seed = options.seed.unwrap_or(*seed);
        runners.lend(1, stop, make, |runner| work(&mut Call { runner, stop, seed, is_reseeded, arenas }))
    }
}
