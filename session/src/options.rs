//! How a graph is compiled and run.

use std::path::PathBuf;
use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tilewright_compiler::ops::replica::Replication;
use tilewright_compiler::{Graph, Machine, Optimisation, PASSES, Settings};
use tilewright_runtime::{Cpu, Isa, Result, Stopwatch, Target, environment, machine};

use crate::files::Cache;
use crate::replica::{Parallelism, own_cores};
use crate::{DataParallel, Replica};

/// With several tiles for each thread, the others can take over tiles from a thread that falls behind.
const TILES_PER_THREAD: usize = 8;
const PLAN_CACHE_BYTES: usize = 64 << 20;
const MAX_TILES: usize = 1 << 16;

/// How a graph is compiled and run. The tiles, the threads and the memory limit never change a result.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) saved: SavedOptions,
    threads: Option<usize>,
    isa: Option<Isa>,
    skipped: Vec<Optimisation>,
    plan_cache: Option<usize>,
    pub(crate) concurrent_runs: Option<usize>,
    /// Set for the plans of a predictor that has no profile, which nobody can list.
    pub(crate) is_terse: bool,
    finds_nan: bool,
    pub(crate) profile: bool,
    pub(crate) cache: Option<Cache>,
    pub(crate) remote_files: Vec<(String, PathBuf)>,
    pub(crate) observer: Option<Observer>,
}

/// The options that a saved program remembers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename = "Saved")]
pub(crate) struct SavedOptions {
    tiles: Option<usize>,
    winograd: Option<bool>,
    bytes_per_tile: Option<usize>,
    pub seed: Option<u64>,
    pub data_parallel: Option<Parallelism>,
}

/// A pass of the compiler that has ended. Under a memory limit, the passes may start again.
#[derive(Clone, Debug)]
pub struct Progress {
    pub(crate) index: usize,
    pub(crate) time: Duration,
}

impl Progress {
    /// The name of the pass.
    pub fn pass(&self) -> &str {
        PASSES[self.index]
    }

    /// How long it took.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// The share of the passes that are done, up to 1.
    pub fn fraction(&self) -> f32 {
        (self.index + 1) as f32 / PASSES.len() as f32
    }
}

#[derive(Clone)]
pub(crate) struct Observer(pub Arc<dyn Fn(Progress) + Send + Sync>);

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a callback")
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of tiles. The default is 8 for each thread.
    pub fn tiles(mut self, tiles: usize) -> Self {
        self.saved.tiles = Some(tiles);
        self
    }

    /// Sets the number of threads, with the caller's. The default is `TILEWRIGHT_THREADS`, or else the cores that
    /// the calling thread's affinity mask and the CPU quota allow, divided among the replicas that share them.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Sets the instruction set. The default is `TILEWRIGHT_ISA`, or else the fastest that the CPU has.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa: Some(isa), ..self }
    }

    /// Limits the memory of each tile, as [`Memory`](crate::Memory) counts it. Work is split serially to fit.
    pub fn bytes_per_tile(mut self, bytes: usize) -> Self {
        self.saved.bytes_per_tile = Some(bytes);
        self
    }

    /// Sets whether convolutions may use Winograd's [methods](crate::plan::Method). The default is yes.
    pub fn winograd(mut self, is_allowed: bool) -> Self {
        self.saved.winograd = Some(is_allowed);
        self
    }

    /// Sets the seed of all random numbers. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.saved.seed = Some(seed);
        self
    }

    /// Makes the [replicas](Replica) train one model. They take the root's weights, and the gradients of variables and the
    /// statistics of batch norms become means over all of them. With one replica it changes nothing.
    pub fn data_parallel(mut self, settings: DataParallel) -> Self {
        self.saved.data_parallel = Some(settings.0);
        self
    }

    /// Times every vertex, for `Session::profile`.
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// Ends a run at the first operation that makes a NaN, with an error that names it and its source line. A NaN in an
    /// input or a variable is named where it is first read.
    ///
    /// Operations then run one by one as they were written, which is several times slower. Variables that the run has
    /// assigned before the error keep their new contents.
    pub fn find_nan(self, finds_nan: bool) -> Self {
        Self { finds_nan, ..self }
    }

    /// Switches an optimisation off.
    pub fn without(mut self, optimisation: Optimisation) -> Self {
        self.skipped.push(optimisation);
        self
    }

    /// Calls `observer` at the end of each pass of the compiler.
    pub fn on_progress(self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Observer(Arc::new(observer))), ..self }
    }

    /// Keeps executables in `folder`, which processes can share. Beyond `max_bytes`, the least recently used go.
    pub fn cache(self, folder: impl Into<PathBuf>, max_bytes: u64) -> Self {
        Self { cache: Some(Cache::new(folder.into(), max_bytes)), ..self }
    }

    /// Limits the memory of the plans that a session or a predictor keeps for the sizes that it has seen. Beyond
    /// `max_bytes`, the least recently used go. The default is 64 MiB.
    pub fn plan_cache(self, max_bytes: usize) -> Self {
        Self { plan_cache: Some(max_bytes), ..self }
    }

    /// Limits how many calls of a predictor compute at once, each with memory of its own for its tensors. The others
    /// plan or wait. The default is one for each core.
    pub fn concurrent_runs(self, runs: usize) -> Self {
        Self { concurrent_runs: Some(runs), ..self }
    }

    /// Keeps the remote buffer `name` in a file of its raw entries. A new file gets the buffer's first contents, and one
    /// that exists keeps its own. If other code shortens the file, using what is lost is an error.
    pub fn remote_file(mut self, name: &str, path: impl Into<PathBuf>) -> Self {
        self.remote_files.insert(0, (name.into(), path.into()));
        self
    }

    /// The number of tiles that these options give here.
    pub fn tile_count(&self) -> Result<usize> {
        Ok(self.machine()?.tiles)
    }

    pub(crate) fn plan_cache_bytes(&self) -> usize {
        self.plan_cache.unwrap_or(PLAN_CACHE_BYTES)
    }

    /// The threads that a run may have. With a profile they fit the cores, since one that lost its core would spoil it.
    pub(crate) fn running_threads(&self) -> Result<usize> {
        let threads = self.machine()?.threads;
        Ok(if self.profile { threads.min(machine::cores()) } else { threads })
    }

    /// These options, with a saved program's in place of those that are not set.
    pub(crate) fn with_defaults(&self, saved: SavedOptions) -> Self {
        let SavedOptions { tiles, winograd, bytes_per_tile, seed, data_parallel } = self.saved;
        let saved = SavedOptions {
            tiles: tiles.or(saved.tiles),
            winograd: winograd.or(saved.winograd),
            bytes_per_tile: bytes_per_tile.or(saved.bytes_per_tile),
            seed: seed.or(saved.seed),
            data_parallel: data_parallel.or(saved.data_parallel),
        };
        Self { saved, ..self.clone() }
    }

    pub(crate) fn settings(&self, graph: &Graph) -> Result<Settings> {
        Replica::claim();
        let needs_count = self.saved.data_parallel.is_some() || graph.needs_replica_count();
        let count = if needs_count { Replica::try_current()?.count() } else { 1 };
        let mut skipped = self.skipped.clone();
        if self.finds_nan {
            use Optimisation::{BarrierRemoval, Fusion, Hoisting, Rewrites};
            skipped.extend([Rewrites, Fusion, Hoisting, BarrierRemoval]);
        }
        Ok(Settings {
            machine: self.machine()?,
            bytes_per_tile: self.saved.bytes_per_tile,
            skipped,
            finds_nan: self.finds_nan,
            is_terse: self.is_terse,
            replication: Replication { count, averaging: self.saved.data_parallel.map(|own| own.averaging) },
        })
    }

    /// Whether an executable of `graph` that was compiled with `stored` runs here, and is what these options ask for.
    pub(crate) fn accepts(&self, graph: &Graph, stored: &Settings) -> Result<bool> {
        let wanted = self.settings(graph)?;
        let target = stored.machine.target;
        let runs_here = target.runs_here();
        let has_enough_tiles = match self.saved.tiles {
            Some(tiles) => tiles == stored.machine.tiles,
            None => stored.machine.threads >= wanted.machine.threads,
        };
        Ok(runs_here
            && self.chosen_isa()?.is_none_or(|isa| isa == target.isa)
            && has_enough_tiles
            && stored.replication == wanted.replication
            && stored.machine.winograd == wanted.machine.winograd
            && stored.bytes_per_tile == wanted.bytes_per_tile
            && stored.finds_nan == wanted.finds_nan
            && stored.skipped == wanted.skipped)
    }

    fn chosen_isa(&self) -> Result<Option<Isa>> {
        self.isa.map_or_else(environment::isa, |isa| Ok(Some(isa)))
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        if self.profile {
            Stopwatch::require("a profile")?;
        }
        let threads = environment::threads(self.threads, own_cores)?;
        let isa = self.chosen_isa()?.or_else(|| Isa::available().next()).unwrap_or(Isa::Portable);
        let target = Cpu::new(isa).map_or(Target::baseline(isa), Cpu::target);
        let tiles = environment::count("tile", self.saved.tiles.unwrap_or(TILES_PER_THREAD * threads), MAX_TILES)?;
        Ok(Machine::new(target, tiles, threads, self.saved.winograd.unwrap_or(true)))
    }
}

/// Whether `options` let a graph be rewritten.
pub fn allows_rewrites(options: &Options) -> bool {
    !options.finds_nan && !options.skipped.contains(&Optimisation::Rewrites)
}
