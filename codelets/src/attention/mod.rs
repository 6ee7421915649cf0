//! Scaled dot-product attention, its gradients, and the cache of keys and values that it can read.
//!
//! | Module | Its job |
//! |---|---|
//! | `forward` | The loop nest, over blocks of queries and chunks of keys |
//! | `gradient` | The gradients of one head. It computes the weights again |
//! | `visibility` | Which keys a query sees, and so which can be skipped |
//! | `softmax` | The masked softmax of a block of scores, and its gradient |
//! | `totals` | The running softmax, which joins the results of chunks |
//! | `cache` | Writes and copies the rows of a cache |

pub mod cache;
pub(crate) mod forward;
pub(crate) mod gradient;
mod softmax;
mod totals;
mod visibility;

pub use forward::{Share, Split};
use serde::{Deserialize, Serialize};
use tilewright_runtime::View;

use crate::tile::Multiplier;

/// The rows of scores in a block: whole micro-tiles, and whole vectors.
pub const BLOCK: usize = 48;
/// The keys in a chunk. Chunks start at multiples of this, so a query's sums are the same whatever runs beside it.
pub const CHUNK: usize = 256;
/// The keys in a panel of a cache, which holds them transposed. It is the width of the widest micro-tile.
pub const PANEL: usize = 64;

/// What a query gets whose softmax is not defined, because its scores are all -∞, or one of them is NaN or +∞.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Undefined {
    /// Weights of zero if it sees no key, and otherwise NaN. No gradient passes a weight of zero, not even NaN.
    #[default]
    ZeroIfBlind,
    /// NaN, as from a plain softmax.
    Nan,
    /// Weights of zero.
    Zero,
}

/// What an attention computes. There is room for at least one key, and every width is at least 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The factor of the scores.
    pub scale: f32,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
    /// How many keys a query sees up to its own position, at most.
    pub window: Option<usize>,
    /// What a query without a softmax gets.
    pub undefined: Undefined,
    /// Whether the two products are in bf16. The gradient does so for the scores only.
    pub is_narrow: bool,
}

/// What hides keys from queries. Each has a row for each query and a column for each key, or else no row.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    /// 0 for a key that is hidden.
    pub mask: View<'a, u8>,
    /// What is added to the scores.
    pub terms: View<'a, f32>,
    /// 0 where the term replaces the score.
    pub condition: View<'a, u8>,
}

impl Settings {
    fn multiplier(&self, plain: Multiplier) -> Multiplier {
        if self.is_narrow { plain.in_bf16() } else { plain }
    }

    /// So many rows of scratch memory, if they are needed for a left side in bf16.
    fn if_narrow(&self, rows: usize) -> usize {
        if self.is_narrow { rows } else { 0 }
    }
}
