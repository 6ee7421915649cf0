//! The plans of convolutions, and what they took when they ran.

use std::{fmt, sync::Arc, time::Duration};

use tilewright_compiler::PlanUse;
use tilewright_compiler::ops::conv;
pub use tilewright_compiler::ops::conv::{Method, Pass};
use tilewright_runtime::{Cpu, Result, Stopwatch};

use crate::Options;

/// Plans one pass of a convolution for the machine that `options` describe.
pub fn plan_convolution(request: &conv::Request, options: &Options) -> Result<Plan> {
    request.plan(options.machine()?).map(Plan)
}

/// How one pass of a convolution is done. It prints as the JSON that `Constraints::with_json` reads.
///
/// Two plans are equal if they are the same shared plan.
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<conv::Plan>);

impl PartialEq for Plan {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Plan {}

impl Plan {
    /// The pass that it is for.
    pub fn pass(&self) -> Pass {
        self.0.request.pass
    }

    /// Its method.
    pub fn method(&self) -> Method {
        self.0.method
    }

    /// The scratch memory that it needs on a tile.
    pub fn tile_bytes(&self) -> usize {
        self.0.tile_bytes
    }

    /// The memory of its packed weights or partial sums.
    pub fn shared_bytes(&self) -> usize {
        self.0.shared_bytes
    }

    /// The time that the cost model expects, without packing the weights. It spends a few milliseconds on
    /// measuring how fast this CPU multiplies.
    pub fn estimate_time(&self) -> Result<Duration> {
        Stopwatch::require("estimating a time")?;
        let cycle = tilewright_codelets::gemm::cycle_seconds(Cpu::new(self.0.machine.target.isa)?);
        Ok(Duration::try_from_secs_f64(self.0.cycles * cycle).unwrap_or(Duration::MAX))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{\"method\": \"{}\"", self.method())?;
        for ((name, _), count) in
            tilewright_compiler::Limits::default().fields().into_iter().zip(self.0.tiling.fields())
        {
            write!(f, ", \"{name}\": {count}")?;
        }
        f.write_str("}")
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({}: {self})", self.pass())
    }
}

/// What a plan really took, in all the runs of a [`Profile`](crate::Profile).
#[derive(Clone, Debug)]
pub struct Measured {
    plan: Plan,
    tile_times: Vec<Duration>,
    threads: usize,
    tile_bytes: usize,
    shared_bytes: usize,
}

impl Measured {
    pub(crate) fn new(used: &PlanUse, tile_times: &[Duration], threads: usize) -> Self {
        Self {
            plan: Plan(used.plan.clone()),
            tile_times: tile_times.to_vec(),
            threads,
            tile_bytes: used.tile_bytes,
            shared_bytes: used.shared_bytes,
        }
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The time in its vertices, divided by the number of threads that could run them.
    pub fn time(&self) -> Duration {
        let busy_tiles = self.tile_times.iter().filter(|time| !time.is_zero()).count();
        self.tile_times.iter().sum::<Duration>() / busy_tiles.clamp(1, self.threads) as u32
    }

    /// The time on each tile.
    pub fn tile_times(&self) -> &[Duration] {
        &self.tile_times
    }

    /// The scratch memory that it was given on a tile.
    pub fn tile_bytes(&self) -> usize {
        self.tile_bytes
    }

    /// The memory that its packed weights or partial sums were given.
    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }
}
