//! Losses that have settings, with PyTorch's formulas. They are computed in `f32`.
//!
//! The others are methods of [`Tensor`](crate::Tensor), such as `cross_entropy`, `huber` and `kl_divergence`.

mod cross_entropy;
mod ctc;

pub use cross_entropy::CrossEntropy;
pub use ctc::Ctc;
