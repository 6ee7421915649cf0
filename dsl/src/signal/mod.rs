//! Spectrograms of sound, computed in the graph in `f32`. They are differentiable.
//!
//! ```
//! # use tilewright::prelude::*;
//! use tilewright::signal::{MelFilters, Stft};
//!
//! #[graph]
//! fn log_mel<B: Dim>(sound: Tensor![f32; B, 16_000]) -> Tensor![f32; B, 80, 101] {
//!     let power = Stft::new(400, 160).power(sound);
//!     (MelFilters::<80>::new(16_000.0).apply(power) + 1e-6).ln().fit()
//! }
//! ```

mod fft;
mod mel;
mod stft;

pub use mel::MelFilters;
pub use stft::Stft;
use tilewright_compiler::{Graph, Initial, Origin, Type, Value};
use tilewright_runtime::{DType, Result, fail};

/// Tables are computed on the host while the graph is built, so their size is limited.
const MAX_TABLE_ELEMENTS: usize = 1 << 26;

/// The `f32` constant whose element at each row-major position is `element(position)`.
fn constant(graph: &mut Graph, shape: &[usize], element: impl Fn(usize) -> f64) -> Result<Value> {
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    if count > MAX_TABLE_ELEMENTS {
        fail!(Graph, "it needs a table of {shape:?}, and the limit is {MAX_TABLE_ELEMENTS} elements");
    }
    let bytes = Vec::from_iter((0..count).flat_map(|position| (element(position) as f32).to_ne_bytes()));
    graph.leaf(None, Type::new(DType::F32, shape), Origin::Constant(Initial::Bytes(bytes.into())))
}
