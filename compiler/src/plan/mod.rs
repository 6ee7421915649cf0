//! The planners. They choose how a product is computed and cut, and build no vertices.
//!
//! | File | Chooses | Can it change a result? |
//! |---|---|---|
//! | `arithmetic.rs` | The micro-kernel and so the packed format, and the chunks of a long sum | Yes, so only shapes, types and the target decide |
//! | `conv.rs` | A convolution's method | Likewise |
//! | `panels.rs` | The panels that the columns are cut into | No |
//! | `tiling.rs` | The split over tiles, and the cache blocks | No |
//!
//! Tile shapes, formats and costs come from the [`MicroKernel`](tilewright_codelets::gemm::MicroKernel). No planner
//! names an instruction set.

mod arithmetic;
mod conv;
mod panels;
mod tiling;

pub(crate) use arithmetic::{Arithmetic, PanelLayout, most_chunks};
pub use conv::{Constraints, Method, Plan, Request};
pub(crate) use conv::{Footprint, Model, Planned};
pub(crate) use panels::Columns;
pub(crate) use tiling::{
    BARRIER_CYCLES, FAR_BANDWIDTH, Part, VERTEX_CYCLES, WORD, Workload, open_panels, parallel_cycles,
};
pub use tiling::{Limits, Tiling};
