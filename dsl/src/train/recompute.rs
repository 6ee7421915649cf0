//! Trading time for the memory of the backward pass.

use crate::tensor::handle::GraphId;

/// The result of `build`, whose other tensors are not kept for the backward pass but computed again there.
///
/// Results and gradients keep their bits, with dropout too, and a batch norm updates its statistics once. It applies
/// where the gradient is taken in the same step, as in a `#[program]`. One inside another has no further effect.
///
/// ```
/// # use tilewright::prelude::*;
/// #[graph]
/// fn deep(layers: &[Linear<64, 64>], mut x: Tensor![f32; 8, 64]) -> Tensor![f32; 8, 64] {
///     for pair in layers.chunks(2) {
///         x = tilewright::recompute(|| pair.iter().fold(x, |x, layer| layer.forward(x).gelu()));
///     }
///     x
/// }
/// ```
pub fn recompute<R>(build: impl FnOnce() -> R) -> R {
    /// Ends the marked part, even if the user's closure panics.
    struct End(GraphId);

    impl Drop for End {
        fn drop(&mut self) {
            self.0.with(|state| state.graph.end_recomputed());
        }
    }

    let graph = GraphId::of(&[]);
    let is_outermost = graph.with(|state| state.graph.start_recomputed()).unwrap_or(false);
    let _end = is_outermost.then(|| End(graph));
    build()
}
