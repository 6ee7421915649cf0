//! Plans of convolutions, and their cache.
//!
//! The method fixes the order of every sum, so it is chosen for a standard machine. Only the tiling fits the real one.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use once_cell::sync::Lazy;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{BufferId, DType, Result, fail, machine::memory_bytes};

use super::{Limits, Tiling};
use crate::Machine;
use crate::ops::conv::{ConvShape, Geometry, Pass, direct, sliding, weights, winograd};

/// After so many new plans, the cache drops those that nothing uses.
const PLANS_BETWEEN_SWEEPS: usize = 1024;
/// The planner takes [`Method::FewChannels`] only below this.
const FEW_CHANNELS: usize = 16;

/// How a pass of a convolution is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Method {
    /// Vectors run along the output channels, and each position of the kernel adds to the sums. It suits any layer.
    Direct,
    /// One matrix product, for a kernel of one element with no stride or padding.
    Pointwise,
    /// Vectors run along the groups, for one channel in each, or for a few under a kernel that is 3 wide.
    Depthwise,
    /// For a result with few channels, vectors run along the sum. For the weights' gradient with few input channels,
    /// several positions of the kernel are done at once.
    FewChannels,
    /// Winograd's F(2×2, 3×3), for a 3×3 or n×3×3 kernel without a stride. It needs fewer products, and rounds a little more.
    Winograd,
    /// Winograd's method with 4 results along each axis: F(4×4, 3×3), or F(4, 3) and F(4, 5) for one axis. It needs
    /// still fewer products, and is not exact even on small integers.
    WideWinograd,
}

impl Method {
    /// Every method with its name, the more special first.
    pub(crate) const ALL: [(Self, &str); 6] = [
        (Self::Depthwise, "depthwise"),
        (Self::Pointwise, "pointwise"),
        (Self::Direct, "direct"),
        (Self::FewChannels, "few_channels"),
        (Self::Winograd, "winograd"),
        (Self::WideWinograd, "wide_winograd"),
    ];
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL.iter().find(|(method, _)| method == self).map_or("", |(_, name)| name))
    }
}

impl std::str::FromStr for Method {
    type Err = tilewright_runtime::Error;

    fn from_str(text: &str) -> Result<Self> {
        match Self::ALL.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim())) {
            Some((method, _)) => Ok(*method),
            None => fail!(Options, "`{text}` is not a method: write {}", Self::ALL.map(|(_, name)| name).join(", ")),
        }
    }
}

/// What the user has fixed of a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Constraints {
    /// The method.
    pub method: Option<Method>,
    /// The tiling.
    pub limits: Limits,
}

/// What is planned.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// The convolution.
    pub shape: Arc<ConvShape>,
    /// Its pass.
    pub pass: Pass,
    /// The types of that pass's operands.
    pub dtypes: [DType; 2],
    /// The type that they are rounded to.
    pub round: DType,
    /// What the user has fixed.
    pub constraints: Constraints,
}

/// How one pass of a convolution is done, and what that should cost.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// What it is for.
    pub request: Request,
    /// Where it runs.
    pub machine: Machine,
    /// The method.
    pub method: Method,
    /// The split and the blocking.
    pub tiling: Tiling,
    /// The cycles of the slowest thread, without the packing of weights.
    pub cycles: f64,
    /// The scratch memory of a tile.
    pub tile_bytes: usize,
    /// The memory for packed weights or partial sums.
    pub shared_bytes: usize,
    /// Only lowering needs it.
    #[serde(skip)]
    pub(crate) geometry: Geometry,
}

/// A plan, with the memory that one use of it was given.
pub(crate) struct Planned {
    pub plan: Arc<Plan>,
    pub scratch: Vec<BufferId>,
    pub shared: Option<BufferId>,
}

/// The memory that a tiling needs.
pub(crate) struct Footprint {
    /// The scratch memory of a tile.
    pub tile_bytes: usize,
    /// The memory for packed weights or partial sums.
    pub shared_bytes: usize,
}

/// The cost model of one method. Each is beside that method's lowering, in `ops/conv/`.
pub(crate) trait Model {
    fn tiling(&self, machine: &Machine, limits: &Limits) -> Tiling;
    fn cycles(&self, machine: &Machine, tiling: &Tiling) -> f64;
    fn footprint(&self, machine: &Machine, tiling: &Tiling) -> Footprint;
}

/// The plans that executables use, and a bounded number of others.
#[derive(Default)]
struct Cache {
    plans: FxHashMap<(Request, Machine), Arc<Plan>>,
    added_since_sweep: usize,
}

impl Cache {
    /// Gives `plan`, or the equal one that another thread has added meanwhile.
    fn insert(&mut self, key: (Request, Machine), plan: Arc<Plan>) -> Arc<Plan> {
        if self.added_since_sweep == PLANS_BETWEEN_SWEEPS {
            self.plans.retain(|_, plan| Arc::strong_count(plan) > 1);
            self.added_since_sweep = 0;
        }
        self.added_since_sweep += 1;
        self.plans.entry(key).or_insert(plan).clone()
    }
}

impl Request {
    /// The plan, which equal requests share.
    pub fn plan(&self, machine: Machine) -> Result<Arc<Plan>> {
        static CACHE: Lazy<Mutex<Cache>> = Lazy::new(Mutex::default);
        let key = (self.clone(), machine);
        let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = cache().plans.get(&key) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(self.search(machine)?);
        Ok(cache().insert(key, plan))
    }

    /// Whether an operand or the result has no elements, so that there is nothing to plan.
    pub fn is_empty(&self) -> bool {
        [Pass::Forward, Pass::Input, Pass::Weights].iter().any(|&pass| self.shape.result(pass).contains(&0))
    }

    /// Fails if one of the three tensors could not fit this machine, even with a byte for each element.
    pub fn check_size(&self) -> Result {
        for shape in [Pass::Forward, Pass::Input, Pass::Weights].map(|pass| self.shape.result(pass)) {
            let elements = shape.iter().fold(1usize, |elements, &size| elements.saturating_mul(size));
            if elements > memory_bytes().unwrap_or(crate::graph::MAX_ELEMENTS) {
                fail!(OutOfMemory, "a tensor of the shape {shape:?} is too big for this machine");
            }
        }
        Ok(())
    }

    fn model<'a>(&'a self, method: Method, geometry: &'a Geometry, machine: &Machine) -> Option<Box<dyn Model + 'a>> {
        if method == Method::Depthwise
            && let Some(scheme) = sliding::Scheme::new(self, geometry, machine.target)
        {
            return Some(Box::new(scheme));
        }
        let applies = match method {
            Method::Depthwise => self.shape.input_channels == 1 && self.shape.output_channels == 1,
            Method::Pointwise => geometry.is_identity(),
            Method::Direct | Method::FewChannels => true,
            Method::Winograd | Method::WideWinograd => {
                return Some(Box::new(winograd::Scheme::new(self, method, machine.target)?));
            }
        };
        match self.pass {
            _ if !applies => None,
            Pass::Weights => Some(Box::new(weights::Scheme::new(self, method, geometry, machine.target))),
            _ => Some(Box::new(direct::Scheme::new(self, method, geometry, machine.target)?)),
        }
    }

    fn search(&self, machine: Machine) -> Result<Plan> {
        let Self { shape, pass, constraints, .. } = self;
        let geometry =
            if *pass == Pass::Input { Geometry::backward(&shape.axes) } else { Geometry::forward(&shape.axes) };
        let standard = Machine {
            tiles: 1,
            threads: 1,
            l1_bytes: 32 << 10,
            l2_bytes: 1 << 20,
            l3_bytes: 4 << 20,
            scratch_bytes: usize::MAX,
            ..machine
        };
        let cost = |model: &dyn Model| model.cycles(&standard, &model.tiling(&standard, &Limits::default()));
        let models: Vec<_> = Method::ALL
            .iter()
            .filter_map(|&(method, _)| Some((method, self.model(method, &geometry, &machine)?)))
            .collect();
        let is_suitable = |method| match method {
            // With many channels it has cache misses that the cost model does not count.
            Method::FewChannels => {
                FEW_CHANNELS > if *pass == Pass::Forward { shape.output_channels } else { shape.input_channels }
            }
            Method::Winograd | Method::WideWinograd => machine.winograd && winograd::is_suitable(self, method),
            _ => true,
        };
        let allowed = models
            .iter()
            .filter(|(method, _)| constraints.method.map_or_else(|| is_suitable(*method), |fixed| fixed == *method));
        let cheapest = allowed.map(|own| (cost(&*own.1), own)).min_by(|(a, _), (b, _)| a.total_cmp(b));
        let Some((_, &(method, ref model))) = cheapest else {
            let names: Vec<String> = models.iter().map(|(method, _)| method.to_string()).collect();
            let fixed = constraints.method.unwrap_or(Method::Direct);
            fail!(
                Options,
                "the method {fixed} cannot do the {pass} pass of this layer; these can: {}",
                names.join(", ")
            );
        };
        let tiling = model.tiling(&machine, &constraints.limits);
        let cycles = model.cycles(&machine, &tiling);
        let Footprint { tile_bytes, shared_bytes } = model.footprint(&machine, &tiling);
        drop(models);
        check_kept(*pass, &constraints.limits, &tiling, machine.tiles)?;
        Ok(Plan { request: self.clone(), machine, method, tiling, cycles, tile_bytes, shared_bytes, geometry })
    }
}

/// Fails if `tiling` differs from what the user has fixed.
fn check_kept(pass: Pass, limits: &Limits, tiling: &Tiling, tiles: usize) -> Result {
    let mut limits = *limits;
    for ((name, fixed), planned) in limits.fields().into_iter().zip(tiling.fields()) {
        if let Some(fixed) = fixed.filter(|&fixed| fixed != planned) {
            fail!(
                Options,
                "`{name}` cannot be {fixed} in the {pass} pass of this layer on {tiles} tiles; the nearest is {planned}"
            );
        }
    }
    Ok(())
}
