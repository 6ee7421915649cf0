//! Parameters with settings of their own.

use crate::Module;
use crate::layers::module::ParameterList;
use crate::tensor::handle::Handle;

/// Parameters that an optimiser gives another learning rate or weight decay than the rest.
///
/// The optimiser's schedule applies to every group. A parameter can be in one group of an optimiser.
#[derive(Clone, Debug)]
#[must_use]
pub struct Group {
    pub(super) members: Vec<Handle>,
    pub(super) learning_rate: Option<f32>,
    pub(super) weight_decay: Option<f32>,
}

impl Group {
    /// The parameters of a module, or a selection of [`Parameters`](crate::Parameters), with the optimiser's settings.
    pub fn new(module: impl Module) -> Self {
        Self { members: ParameterList::of(module).trainable, learning_rate: None, weight_decay: None }
    }

    /// Sets their learning rate.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate: Some(learning_rate), ..self }
    }

    /// Sets their weight decay.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }
}
