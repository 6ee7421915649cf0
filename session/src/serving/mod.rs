//! One model that any number of threads run at once.
//!
//! A [`Predictor`] wraps a [`Servable`], which finds or makes the [`SharedProgram`]s for a request's sizes. Each call
//! borrows a [`Runner`], and each program that it runs borrows an arena. So one call can plan while another computes.

mod arenas;
mod compiled;
mod lender;
mod program;
mod run_options;
mod runners;
mod tensors;

use std::time::Duration;
use std::{fmt, sync::Arc};

pub use program::{LentMemory, SharedProgram, Transfer};
pub use run_options::{Cancel, RunOptions};
pub use runners::{Call, Runner, Runners};
pub use tensors::{Input, Inputs, Output, Outputs};
use tilewright_runtime::Result;

pub use crate::plan_cache::PlanCache;
use crate::{Options, Profile};

/// More calls at once than cores would only take memory, so further ones wait. If none could start for so long, the
/// next starts anyway, so that calls without end block no others.
const PATIENCE: Duration = Duration::from_secs(1);

/// A model behind a [`Predictor`].
pub trait Servable: Send + Sync {
    /// Does the work that needs a runner but no request, so that a fault in it shows at once.
    fn prepare(&self, _: &mut Call<'_>) -> Result {
        Ok(())
    }

    /// Answers one request. Each input has as many elements as its shape says, and no name is there twice.
    fn run(&self, inputs: &Inputs<'_>, call: &mut Call<'_>) -> Result<Outputs>;

    /// Makes the plans for inputs of these shapes, as far as the shapes decide them.
    fn warm(&self, shapes: &[(&str, &[usize])], call: &mut Call<'_>) -> Result;

    /// Shows `visit` each program that is kept.
    fn programs(&self, visit: &mut dyn FnMut(&SharedProgram));
}

/// A model that any number of threads can run at once. Clones share its weights and its plans.
///
/// A call changes nothing that another could see. Variables and random numbers start anew in each.
#[derive(Clone)]
pub struct Predictor(Arc<Shared>);

struct Shared {
    model: Box<dyn Servable>,
    runners: Runners,
}

/// `options` for the plans of a predictor. All get the threads and the instruction set that `options` mean now.
pub fn settled(options: &Options) -> Result<Options> {
    let machine = options.machine()?;
    let mut options = options.clone().threads(machine.threads).isa(machine.target.isa);
    options.is_terse = !options.profile;
    Ok(options)
}

/// A predictor for `model`, whose programs are compiled with `options`.
pub fn predictor(model: impl Servable + 'static, options: &Options) -> Result<Predictor> {
    let predictor = Predictor(Shared { model: Box::new(model), runners: Runners::new(options)? }.into());
    predictor.0.runners.call(&RunOptions::new(), |call| predictor.0.model.prepare(call))?;
    Ok(predictor)
}

impl Predictor {
    /// Runs the model. Sizes that it has not seen are planned first. Otherwise it allocates only the outputs.
    pub fn run(&self, inputs: &Inputs<'_>) -> Result<Outputs> {
        self.run_with(inputs, &RunOptions::new())
    }

    /// As [`run`](Self::run), with a way to cancel it, a deadline or a seed.
    pub fn run_with(&self, inputs: &Inputs<'_>, options: &RunOptions) -> Result<Outputs> {
        inputs.check()?;
        self.0.runners.call(options, |call| self.0.model.run(inputs, call))
    }

    /// Plans for inputs of these names and shapes, and packs the weights, so that the first such request need not.
    pub fn warm(&self, shapes: &[(&str, &[usize])]) -> Result {
        self.0.runners.call(&RunOptions::new(), |call| {
            self.0.model.warm(shapes, call)?;
            let mut outcome = Ok(());
            self.0.model.programs(&mut |program| outcome = outcome.clone().and_then(|()| program.make_room(call)));
            outcome
        })
    }

    /// How many plans it keeps now.
    pub fn plan_count(&self) -> usize {
        let mut count = 0;
        self.0.model.programs(&mut |_| count += 1);
        count
    }

    /// Where the time has gone, for each plan that it keeps. There is none without [`Options::profile`]. The times of
    /// calls that overlap are not reliable.
    pub fn profiles(&self) -> Vec<Profile> {
        let mut profiles = Vec::new();
        self.0.model.programs(&mut |program| profiles.extend(program.profile()));
        profiles
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictor").field("plans", &self.plan_count()).finish_non_exhaustive()
    }
}
