//! A compiled graph with its memory and threads.

mod choice;
mod data;
mod plan;
mod remote;
mod replicas;
mod run;
mod sizes;
mod snapshot;
mod staging;
mod stale_inputs;
mod streams;
mod timing;
mod variables;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

pub use data::{Data, DataList, Extent};
pub use sizes::{DimSizes, Resizable};
pub use snapshot::Snapshot;
pub(crate) use staging::check_room;
pub use streams::{HostCall, Streams};
use tilewright_compiler::{Role, Value};
use tilewright_runtime::{Blob, DType, Engine, Result, fail};
pub use variables::{Elements, RandomState};

use self::plan::{Common, Plan};
use self::replicas::Links;
use self::sizes::SizedPlan;
use self::staging::{HostCopies, Staging};
use self::stale_inputs::StaleInputCheck;
use self::timing::RunTimes;
use crate::Compiled;
use crate::link::{OwnMemory, Place};
use crate::plan_cache::PlanCache;

/// A [`Compiled`] graph with its variables and memory. It prints as its programs' phases.
pub struct Session {
    common: Common,
    /// The executable of the whole graph. Its arena keeps tensors from one run to the next.
    plan: Plan,
    arena: Blob,
    /// The programs that have run at other sizes. They keep nothing in their arena, and so share one.
    sized: PlanCache<SizedPlan>,
    sized_arena: Blob,
    /// The one of those that the latest run used.
    latest: Option<Arc<SizedPlan>>,
    stale_inputs: StaleInputCheck,
    /// `None` if the session never talks to other replicas.
    links: Option<Links>,
    seed: u64,
    has_constant_weights: bool,
    /// The variables that have no contents yet.
    missing: BTreeSet<Value>,
    /// Whether a variable has got another place since the plans were linked.
    has_moved: bool,
    /// For each value, whether an earlier run has left it in the tiles' memory.
    is_on_tiles: Vec<bool>,
    copies: HostCopies,
    /// The entry that `read_entry` last read from a remote buffer in a file.
    entry: Staging,
    run_times: RunTimes,
}

impl Session {
    pub(crate) fn new(compiled: Compiled) -> Result<Self> {
        static PROFILED: AtomicU64 = AtomicU64::new(1);
        warn_if_unoptimised();
        check_remote_files(&compiled)?;
        let options = compiled.options();
        let values = compiled.graph().values().len();
        // This comes before the threads are counted, since it tells how many replicas share the cores.
        let links = Links::new(&compiled)?;
        let copies = HostCopies::new(&compiled)?;
        let common = Common {
            engine: Engine::new(options.running_threads()?, compiled.tiles())?,
            own: OwnMemory::new(values),
            places: vec![Place::Missing; values],
            salt: if options.profile { PROFILED.fetch_add(1, Relaxed) } else { 0 },
        };
        let mut session = Self {
            plan: Plan::new(compiled.clone(), &common.engine, Ok)?,
            common,
            arena: Blob::default(),
            sized: PlanCache::new(options),
            sized_arena: Blob::default(),
            latest: None,
            stale_inputs: StaleInputCheck::new(&compiled.code().programs),
            links,
            seed: options.saved.seed.unwrap_or(0),
            has_constant_weights: false,
            missing: BTreeSet::new(),
            has_moved: true,
            is_on_tiles: vec![false; values],
            copies,
            entry: Staging::default(),
            run_times: RunTimes::new(compiled.graph()),
        };
        session.place_variables()?;
        session.copy_from_root(|role| matches!(role, Role::Weight | Role::State | Role::Random))?;
        session.relink()?;
        Ok(session)
    }

    /// Links every plan again if a variable has moved. That packs new shared weights, so that no run need allocate.
    fn relink(&mut self) -> Result {
        if !std::mem::take(&mut self.has_moved) {
            return Ok(());
        }
        let mut outcome = Ok(());
        let mut relink = |plan: &mut Plan, arena: &mut Blob| {
            // A plan that is left without links tries again when it runs.
            if self.missing.is_empty() && outcome.is_ok() {
                outcome = plan.link(&mut self.common, arena);
            } else {
                plan.linked.unlink();
            }
        };
        relink(&mut self.plan, &mut self.arena);
        self.sized.plans().iter().for_each(|sized| relink(&mut sized.lock(), &mut self.sized_arena));
        outcome
    }

    /// What it runs.
    pub fn compiled(&self) -> &Compiled {
        &self.plan.compiled
    }
}

pub(crate) fn warn_if_unoptimised() {
    static WARNING: Once = Once::new();
    if tilewright_codelets::IS_UNOPTIMISED {
        WARNING.call_once(|| {
            eprintln!(
                "tilewright: the kernels are not optimised, and run hundreds of times slower. Use --release, or put \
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
        self.compiled().fmt(f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("tiles", &self.compiled().tiles())
            .field("threads", &self.common.engine.threads(&self.plan.linked.code))
            .finish_non_exhaustive()
    }
}
