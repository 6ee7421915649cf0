//! Quantised tensors, and their products.
//!
//! | File | Its job |
//! |---|---|
//! | `weights.rs` | Narrow weights as floats. The rules in `simplify/quantised.rs` then keep them narrow |
//! | `rounding.rs` | Activations that are rounded at run time |
//! | `product.rs` | Exact sums of bytes, in a matmul or a convolution. Its `field.rs` finds each row's pixels |
//! | `nibbles.rs` | A matmul with groups of four-bit weights |
//! | `vertices.rs` | What the two have in common |
//! | `table.rs` | Any function of a byte |

mod field;
mod nibbles;
mod product;
mod rounding;
mod table;
mod vertices;
mod weights;

pub(super) use nibbles::NibbleMatmul;
pub use product::Codes;
pub(super) use product::IntegerProduct;
pub use rounding::RoundedRows;
pub(crate) use rounding::{RoundChunks, RoundRotatedRows, RoundRows};
pub(super) use table::LookUp;
pub use tilewright_codelets::quantise::Bits;
pub(crate) use weights::WidenInRun;
pub(super) use weights::{RoundWeights, Widen};
pub use weights::{Rounding, StoredWeights, WeightsFormat};
