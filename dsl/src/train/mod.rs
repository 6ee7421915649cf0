//! Gradients, and what turns them into updates of the weights.

mod accumulator;
pub(crate) mod gradients;
mod loss_scale;
pub mod optimisers;
mod parameters;
mod recompute;
mod state;

pub use accumulator::Accumulator;
pub use gradients::Gradients;
pub use loss_scale::LossScale;
pub use parameters::Parameters;
pub use recompute::recompute;
