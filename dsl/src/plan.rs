//! Plans of convolutions and scans: reading them, and constraining them.
//!
//! The planner picks a method from the shapes, the types and the instruction set, and then a split over tiles and a
//! blocking from a model of time and memory. Only the method can change a result.

use std::{fmt, sync::Arc, time::Duration};

use tilewright_compiler::PlanUse;
use tilewright_compiler::ops::conv;
pub use tilewright_compiler::ops::conv::{Method, Pass};
pub use tilewright_compiler::ops::scan::Split;
use tilewright_runtime::{Cpu, Result, fail};

/// Whether this is a method of PopLibs, which writes one as `{"type": "AMP", …}`, or in older releases as `"AMP"`.
fn is_ipu_method(method: &serde_json::Value) -> bool {
    const NAMES: [&str; 6] = ["AMP", "HMAC", "MAC", "OUTER_PRODUCT", "SLIC", "VMAC"];
    method.is_object() || method.as_str().is_some_and(|text| NAMES.iter().any(|name| name.eq_ignore_ascii_case(text)))
}

/// Parts of a plan that the planner must keep. One that it cannot keep makes compiling fail.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Constraints(pub(crate) conv::Constraints);

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, count: usize) -> Self {
            self.0.limits.$name = Some(count);
            self
        }
    )*};
}

impl Constraints {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fixes the method.
    pub fn method(mut self, method: Method) -> Self {
        self.0.method = Some(method);
        self
    }

    limits! {
        /// Fixes over how many tiles the pixels are split.
        row_parts,
        /// Fixes over how many tiles the result's channels are split.
        column_parts,
    }

    /// Adds the constraints of a JSON object, such as a [`Plan`] prints.
    ///
    /// The keys that have no method here fix the kernels' blocking, and may change between releases. A key that is not
    /// known is ignored, and given to `on_unknown`. So is a `method` of an IPU, such as `{"type": "AMP"}`.
    pub fn with_json(mut self, json: &str, mut on_unknown: impl FnMut(&str)) -> Result<Self> {
        let object: serde_json::Map<_, _> = match serde_json::from_str(json.trim_start_matches('\u{FEFF}')) {
            Ok(object) => object,
            Err(error) => fail!(Options, "the constraints are not a JSON object: {error}"),
        };
        for (key, value) in object {
            // PopLibs writes numbers in its options as strings.
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_string);
            if key == "method" && !is_ipu_method(&value) {
                self.0.method = Some(text.parse()?);
            } else if let Some((_, field)) = self.0.limits.fields().into_iter().find(|(name, _)| *name == key) {
                let Ok(count @ 1..) = text.parse() else {
                    fail!(Options, "`{key}` must be a whole number above 0, not {value}")
                };
                *field = Some(count);
            } else {
                on_unknown(&key);
            }
        }
        Ok(self)
    }
}

/// How one pass of a convolution is done. It prints as the JSON that [`Constraints::with_json`] reads.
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
    bytes: [usize; 2],
}

impl Measured {
    pub(crate) fn new(used: &PlanUse, tile_times: &[Duration], threads: usize) -> Self {
        Self {
            plan: Plan(used.plan.clone()),
            tile_times: tile_times.to_vec(),
            threads,
            bytes: [used.tile_bytes, used.shared_bytes],
        }
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The time in its vertices, for each of the threads that could share them.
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
        self.bytes[0]
    }

    /// The memory that its packed weights or partial sums were given.
    pub fn shared_bytes(&self) -> usize {
        self.bytes[1]
    }
}
