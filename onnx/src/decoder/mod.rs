//! An exported decoder, whose past and present tensors are tied to a cache.
//!
//! As it is exported, such a model has other shapes at every length, and so would need a plan for each token. It is
//! therefore split. The *bulk* has the layers, and is planned once, at the capacity. The *side* has the few nodes that
//! make masks and positions from the length, and is evaluated before each run.
//!
//! | Module | Its job |
//! |---|---|
//! | `ties` | Finds the pasts, and the inputs that grow with them |
//! | `probe` | Imports the model at two lengths, to see what depends on the length |
//! | `side` | Splits the nodes, and evaluates the side |
//! | `plan` | Compiles the bulk, and runs it |

mod plan;
mod probe;
mod side;
mod ties;

use std::fmt;
use std::sync::Arc;

use tilewright_compiler::Type;
use tilewright_runtime::{Blob, DType, Result, fail};
use tilewright_session::serving::{Inputs, LentMemory, Outputs, PlanCache, RunOptions, Runners};
use tilewright_session::{Options, Profile};

use self::plan::{Plan, Signature};
use self::ties::Ties;
use crate::import::{self, listed};
use crate::sizes::{Sizes, find_port};
use crate::weights::Weights;
use crate::{Model, Port, limits};

/// A decoder that keeps its past keys and values in a cache, so that they are neither uploaded nor copied.
///
/// It is `Send + Sync`, and its clones and its [`Conversation`]s share its weights and its plans.
#[derive(Clone)]
pub struct Decoder(Arc<Shared>);

struct Shared {
    model: Model,
    ties: Ties,
    /// The inputs that the caller gives, and the outputs that it gets.
    ports: Vec<Port>,
    outputs: Vec<Arc<str>>,
    sizes: Sizes,
    weights: Weights,
    precision: DType,
    capacity: usize,
    options: Options,
    runners: Runners,
    plans: PlanCache<Plan>,
}

/// The cache of one batch of sequences, which a [`Decoder`] continues.
pub struct Conversation {
    decoder: Decoder,
    length: usize,
    /// The number of sequences that `memory` has caches for.
    batch: usize,
    /// The inputs that stay from run to run. Their elements are in `memory`, under their names.
    held: Signature,
    memory: LentMemory,
}

impl Decoder {
    pub(crate) fn new(
        model: &Model,
        sizes: Sizes,
        outputs: &[&str],
        weights: Weights,
        precision: DType,
        capacity: usize,
        options: &Options,
    ) -> Result<Self> {
        if !(1..=i32::MAX as usize).contains(&capacity) {
            fail!(Options, "the capacity is {capacity}, but must be from 1 to {}", i32::MAX);
        }
        let (model, ties) = Ties::find(model)?;
        let outputs = Vec::from_iter(outputs.iter().copied().filter(|name| !ties.is_present(name)));
        import::check_supported(&model, &outputs)?;
        let mut ports = model.inputs();
        sizes.check_names(&ports)?;
        ports.retain(|port| !ties.is_past(port.name()));
        Ok(Self(Arc::new(Shared {
            outputs: outputs.into_iter().map(Arc::from).collect(),
            runners: Runners::new(options)?,
            plans: PlanCache::new(options),
            options: options.clone(),
            model,
            ties,
            ports,
            sizes,
            weights,
            precision,
            capacity,
        })))
    }

    /// An empty conversation. Its memory comes with its first run.
    pub fn start(&self) -> Conversation {
        Conversation { decoder: self.clone(), length: 0, batch: 0, held: Signature::new(), memory: LentMemory::new() }
    }

    /// The inputs that a run needs. They are the model's without its pasts.
    pub fn inputs(&self) -> &[Port] {
        &self.0.ports
    }

    /// How many plans it keeps now. It needs one for each shape of the new tokens, whatever the length.
    pub fn plan_count(&self) -> usize {
        self.0.plans.plans().len()
    }

    /// Where the time has gone, for each of those. There is none without [`Options::profile`].
    pub fn profiles(&self) -> Vec<Profile> {
        self.0.plans.plans().iter().filter_map(|plan| plan.program.profile()).collect()
    }
}

impl Shared {
    /// Fails unless the caller gives an input of this name, which may have this type.
    fn admit(&self, name: &str, ty: &Type) -> Result {
        if self.ties.is_past(name) {
            fail!(Input, "`{}` is in the cache, so it cannot be given", name.escape_debug());
        }
        let port = find_port(&self.ports, name)?;
        if port.dtype()? != ty.dtype {
            fail!(Input, "the input {port} was given {ty}");
        }
        self.sizes.check(port, &ty.shape)?;
        limits::check_shape(&ty.shape).map_err(|error| error.about(format_args!("the input {port}")))
    }
}

impl Conversation {
    /// Runs the model on new tokens, and keeps their keys and values. It gives all outputs but the presents.
    ///
    /// The inputs are those that the model takes beside its pasts, so a mask covers the whole length. After an error,
    /// such as that of a full cache, the conversation is as it was.
    pub fn run(&mut self, inputs: &Inputs<'_>) -> Result<Outputs> {
        self.run_with(inputs, &RunOptions::new())
    }

    /// As [`run`](Self::run), with a way to cancel it, a deadline or a seed.
    pub fn run_with(&mut self, inputs: &Inputs<'_>, options: &RunOptions) -> Result<Outputs> {
        let shared = &*self.decoder.0;
        let given = self.signature(inputs)?;
        shared.runners.call(options, |call| {
            let plan = match shared.plans.find(|plan| plan.given == given && plan.held == self.held) {
                Some(plan) => plan,
                None => {
                    let plan = Plan::new(shared, given, self.held.clone(), self.length, call)?;
                    let bytes = plan.program.bytes();
                    shared.plans.insert(plan, bytes)
                }
            };
            shared.check_room(self.length, plan.count)?;
            if plan.batch != self.batch && self.length > 0 {
                fail!(Input, "the conversation has {} sequences, but was given {}", self.batch, plan.batch);
            }
            self.batch = plan.batch;
            let outputs = plan.run(shared, inputs, self.length, &mut self.memory, call)?;
            self.length += plan.count;
            Ok(outputs)
        })
    }

    /// Checks the inputs. In their types, an axis that grows with the past counts only what is beyond that.
    fn signature(&self, inputs: &Inputs<'_>) -> Result<Signature> {
        let shared = &*self.decoder.0;
        inputs.check()?;
        let mut given = Signature::new();
        for input in inputs.all().iter().filter(|input| Some(input.name) != shared.ties.switch.as_deref()) {
            let (name, mut ty) = (input.name.escape_debug(), input.ty.clone());
            shared.admit(input.name, &ty)?;
            if self.held.contains_key(input.name) {
                fail!(Input, "`{name}` is held, so a run cannot take it too: hold its new elements");
            }
            if let Some(columns) = ty.shape.last_mut().filter(|_| shared.ties.grows(input.name)) {
                let Some(new) = columns.checked_sub(self.length).filter(|&new| new > 0) else {
                    fail!(
                        Input,
                        "`{name}` has {columns} columns, but must cover {} past positions and the new ones",
                        self.length
                    );
                };
                *columns = new;
            }
            given.insert(input.name.into(), ty);
        }
        let is_missing = |port: &&Port| !given.contains_key(port.name()) && !self.held.contains_key(port.name());
        if let Some(port) = shared.ports.iter().find(is_missing) {
            let names = listed(shared.ports.iter().map(Port::name));
            fail!(Input, "the input `{}` is missing: the decoder takes {names}", port.name().escape_debug());
        }
        Ok(given)
    }

    /// Keeps inputs that do not change, such as an encoder's keys and values. Later runs leave them out, and read them
    /// where they are.
    pub fn hold(&mut self, inputs: &Inputs<'_>) -> Result {
        inputs.check()?;
        let mut copies = Vec::new();
        for input in inputs.all() {
            self.decoder.0.admit(input.name, &input.ty)?;
            if self.decoder.0.ties.grows(input.name) {
                fail!(Input, "`{}` grows with the past, so each run must give it", input.name.escape_debug());
            }
            copies.push((input, Blob::copy_of(input.bytes)?));
        }
        for (input, copy) in copies {
            self.held.insert(input.name.into(), input.ty.clone());
            self.memory.insert(input.name.into(), copy);
        }
        Ok(())
    }

    /// The positions that it holds.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Forgets the positions from `length` on. That takes no time. It fails if there are not so many.
    pub fn cut_back(&mut self, length: usize) -> Result {
        if length > self.length {
            fail!(Input, "the conversation holds {} positions, so it cannot be cut back to {length}", self.length);
        }
        self.length = length;
        Ok(())
    }

    /// A copy that goes on by itself. It fails if there is no memory for it.
    pub fn try_clone(&self) -> Result<Self> {
        let memory = self.memory.iter().map(|(name, memory)| Ok((name.clone(), Blob::copy_of(memory)?)));
        Ok(Self {
            decoder: self.decoder.clone(),
            held: self.held.clone(),
            memory: memory.collect::<Result<_>>()?,
            ..*self
        })
    }
}

impl Shared {
    fn check_room(&self, length: usize, count: usize) -> Result {
        if length + count > self.capacity {
            fail!(
                Input,
                "the cache is full: it holds {length} positions and is to get {count} more, but there is room for {}. \
                 Cut it back, or give it a larger capacity",
                self.capacity
            );
        }
        Ok(())
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("capacity", &self.0.capacity)
            .field("plans", &self.plan_count())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("length", &self.length).finish_non_exhaustive()
    }
}
