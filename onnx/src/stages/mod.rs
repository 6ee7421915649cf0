//! A model at any size, and with sizes that depend on data.
//!
//! A program knows every shape. So a model is cut wherever a shape comes from elements that it computes:
//!
//! ```text
//! inputs ─▶ stage 0: program, host steps ─▶ slots ─▶ stage 1: program, host steps ─▶ … ─▶ outputs
//! ```
//!
//! A stage is found and compiled when a call first reaches it with these sizes, and is then kept in a cache.
//!
//! | Module | Its job |
//! |---|---|
//! | `outline` | Once for a model: orders the nodes, expands the functions, and gives each name a slot |
//! | `admission` | Checks a request's inputs |
//! | `request` | Runs stage after stage, on the `values` in the slots, which are `array`s |
//! | `plan` | Finds and compiles a stage. Its `key` says which requests it serves |
//! | `host` | The nodes that no program can hold |

mod admission;
mod array;
mod host;
mod key;
mod outline;
mod plan;
mod request;
mod values;

use std::sync::Arc;

use tilewright_compiler::Type;
use tilewright_runtime::{DType, Result, zeroed_vec};
use tilewright_session::Options;
use tilewright_session::serving::{Call, Input, Inputs, Output, Outputs, PlanCache, Servable, SharedProgram};

use self::admission::Admission;
use self::outline::{MAIN, Outline};
use self::plan::Stage;
use self::request::Request;
use self::values::{Held, Recycled, Values};
use crate::sizes::Sizes;
use crate::weights::Weights;
use crate::{Model, Port, import};

self_cell::self_cell!(
    struct Outlined {
        owner: Model,
        #[covariant]
        dependent: Outline,
    }
);

/// An ONNX model behind a predictor.
pub struct Staged {
    outlined: Outlined,
    admission: Admission,
    outputs: Vec<Arc<str>>,
    weights: Weights,
    precision: DType,
    options: Options,
    plans: PlanCache<Stage>,
}

/// What a call leaves for the next one on its runner, so that a warm call allocates only its outputs.
#[derive(Default)]
struct Scratch {
    slots: Vec<Held>,
    outputs: Vec<Option<Output>>,
    downloads: Vec<Option<Recycled>>,
}

impl Staged {
    pub fn new(
        model: &Model,
        sizes: Sizes,
        outputs: &[&str],
        weights: Weights,
        precision: DType,
        options: &Options,
    ) -> Result<Self> {
        import::check_supported(model, outputs)?;
        let admission = Admission::new(model, sizes)?;
        let inputs = Vec::from_iter(admission.ports.iter().map(Port::name));
        Ok(Self {
            outlined: Outlined::try_new(model.clone(), |model| Outline::new(model, &inputs, outputs))?,
            admission,
            outputs: outputs.iter().map(|&name| name.into()).collect(),
            weights,
            precision,
            options: options.clone(),
            plans: PlanCache::new(options),
        })
    }

    fn model(&self) -> &Model {
        self.outlined.borrow_owner()
    }

    fn outline(&self) -> &Outline<'_> {
        self.outlined.borrow_dependent()
    }

    fn keep(&self, mut stage: Stage) -> Arc<Stage> {
        let bytes = stage.bytes();
        self.plans.insert(stage, bytes)
    }

    /// Checks the inputs, puts them into their slots, and does `work`.
    fn serve<R>(
        &self,
        given: &[Input<'_>],
        call: &mut Call<'_>,
        work: impl FnOnce(&mut Request<'_, '_>) -> Result<R>,
    ) -> Result<R> {
        let outline = self.outline();
        let arguments = &outline.body(MAIN)?.arguments;
        let kept = call.runner.state.take().and_then(|state| state.downcast::<Scratch>().ok());
        let mut scratch = kept.unwrap_or_default();
        let Scratch { slots, outputs, downloads } = &mut *scratch;
        slots.resize_with(outline.sources.len(), Held::default);
        outputs.clear();
        outputs.resize_with(self.outputs.len(), || None);
        arguments.iter().for_each(|&slot| slots[slot] = Held::Absent);

        let admitted = given.iter().enumerate().try_for_each(|(index, input)| {
            let position = self.admission.position(input.name)?;
            slots[arguments[position]] = Held::Given(index);
            self.admission.check(position, &input.ty)
        });
        let outcome = admitted.and_then(|()| self.admission.check_complete(given)).and_then(|()| {
            let seed = call.seed;
            work(&mut Request {
                staged: self,
                outline,
                values: Values { slots, given },
                call,
                seed,
                outputs,
                downloads,
            })
        });
        call.runner.state = Some(scratch);
        outcome
    }
}

impl Servable for Staged {
    fn run(&self, inputs: &Inputs<'_>, call: &mut Call<'_>) -> Result<Outputs> {
        self.serve(inputs.all(), call, |request| {
            request.run(MAIN)?;
            request.finish().map(Outputs::new)
        })
    }

    fn warm(&self, shapes: &[(&str, &[usize])], call: &mut Call<'_>) -> Result {
        let Admission { ports, sizes, .. } = &self.admission;
        // An input that can have only one shape need not be named.
        let unnamed =
            self.admission.required().iter().filter(|port| shapes.iter().all(|(name, _)| *name != port.name()));
        let implied = unnamed.filter_map(|port| Some((port.name(), sizes.shape_of(port, &sizes.dims)?)));
        let mut types = Vec::new();
        for (name, shape) in shapes.iter().map(|&(name, shape)| (name, shape.to_vec())).chain(implied) {
            let position = self.admission.position(name)?;
            let ty = Type { dtype: ports[position].dtype()?, shape };
            self.admission.check(position, &ty)?;
            types.push((name, ty));
        }
        let zeros = zeroed_vec::<u8>(types.iter().map(|(_, ty)| ty.bytes()).max().unwrap_or(0))?;
        let given = Vec::from_iter(types.into_iter().map(|(name, ty)| Input { name, bytes: &zeros[..ty.bytes()], ty }));
        self.serve(&given, call, |request| request.warm())
    }

    fn programs(&self, visit: &mut dyn FnMut(&SharedProgram)) {
        self.plans.plans().iter().filter_map(|stage| stage.program.as_ref()).for_each(visit);
    }
}
