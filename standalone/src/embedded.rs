//! What a generated crate holds, and how it becomes an executable with packed weights.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tilewright_codelets::built_in::Family;
use tilewright_codelets::registry::Reader;
use tilewright_codelets::strip::printed::{self, Codelet};
use tilewright_runtime::{Cpu, Result, Target, Verified, fail};

use crate::plan::{self, Description};

/// Bytes that kernels can read where they lie.
#[repr(C, align(64))]
pub struct Aligned<Bytes: ?Sized>(pub Bytes);

const _: () = assert!(align_of::<Aligned<u8>>() == tilewright_runtime::ALIGNMENT);

/// The data and the code of one model.
pub struct Embedded {
    /// The release that generated it.
    pub version: &'static str,
    /// Those for this architecture, each before any that assumes less.
    pub plans: &'static [(Target, &'static [u8])],
    /// Variables and constants, as the plans lay them out.
    pub weights: &'static Aligned<[u8]>,
    /// The kernels that the plans use.
    pub kernels: &'static [Reader],
    /// The built-in tile codelets that they use.
    pub families: &'static [&'static Family],
    /// The fused expressions.
    pub codelets: &'static [Codelet],
    /// The plans that instances are using.
    pub loaded: &'static Loaded,
}

/// Lets the instances of a model share their plan and their packed weights.
pub struct Loaded(Mutex<Vec<Weak<Plan>>>);

impl Loaded {
    /// With none.
    #[allow(clippy::new_without_default)] // It is always a static.
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }
}

/// A plan that has been read and verified.
pub(crate) struct Plan {
    pub code: Arc<Verified>,
    pub description: Description,
    pub weights: &'static [u8],
    /// The memory that no program changes, once the first instance has computed it.
    pub constants: Mutex<Option<Vec<tilewright_runtime::Binding>>>,
}

impl Embedded {
    /// The best plan for `cpu`.
    pub(crate) fn plan(&self, cpu: Cpu) -> Result<Arc<Plan>> {
        if self.version != crate::__private::VERSION {
            let (theirs, own) = (self.version, crate::__private::VERSION);
            fail!(File, "Tilewright {theirs} generated the model, but tilewright-standalone is {own}: use one release");
        }
        let own = cpu.target();
        let suits = |target: &Target| {
            let agrees_on_bf16 = !target.bf16_pairs || target.full_rate_bf16 == own.full_rate_bf16;
            target.isa == own.isa && target.runs_here() && agrees_on_bf16
        };
        let Some(&(target, bytes)) = self.plans.iter().find(|(target, _)| suits(target)) else {
            fail!(Options, "the model has no plan for {}", own.isa);
        };
        let mut loaded = self.loaded.0.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.retain(|plan| plan.strong_count() > 0);
        if let Some(plan) = loaded.iter().filter_map(Weak::upgrade).find(|plan| plan.code.executable().target == target)
        {
            return Ok(plan);
        }
        self.families.iter().for_each(|family| family.register());
        let (executable, description) = printed::linking(self.codelets, || plan::decode(bytes, self.kernels))?;
        let code = Arc::new(Verified::new(executable.into())?);
        let plan = Arc::new(Plan { code, description, weights: &self.weights.0, constants: Mutex::new(None) });
        loaded.push(Arc::downgrade(&plan));
        Ok(plan)
    }
}
