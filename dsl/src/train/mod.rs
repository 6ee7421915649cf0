//! Gradients, and what turns them into updates of the weights.

mod accumulator;
mod gradients;
mod loss_scale;
pub mod optimisers;
mod state;

pub use accumulator::Accumulator;
pub use gradients::Gradients;
pub use loss_scale::LossScale;
