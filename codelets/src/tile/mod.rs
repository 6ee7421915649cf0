//! Tile codelets: safe Rust over two-dimensional views, with scratch memory and the tuned product.

mod factor;
mod few_rows;
mod multiplier;
mod vertex;

use std::{fmt, sync::Arc};

pub use factor::{Left, Packed, Right};
pub(crate) use few_rows::FEW_ROWS;
pub use multiplier::{Destination, Multiplier};
use tilewright_runtime::{Result, ViewMut};
pub use vertex::{Block, Call, Extent, ScratchSize, TileVertex};

use crate::linked::Identity;
use crate::slice::SliceParameter;

/// Memory for one call of a tile codelet, of the size that its `#[size(rows, columns)]` gives.
pub type Scratch<'a, T> = ViewMut<'a, T>;

/// The position of a call in its grid.
pub type Point<const RANK: usize> = [usize; RANK];

/// A tile codelet with its scalar arguments. `#[codelet]` implements it.
pub trait TileDefinition: Send + Sync {
    /// The user's name for it.
    fn name(&self) -> &'static str;
    /// Its views, in order.
    fn views(&self) -> Vec<SliceParameter>;
    /// The rank of the grid, if it takes its [`Point`].
    fn rank(&self) -> Option<usize>;
    /// Whether it writes each element of its results and its scratch memory before it reads that.
    fn overwrites(&self) -> bool;
    /// The size of each of its scratch arguments, for views of these sizes.
    fn scratch(&self, views: &[Extent]) -> Vec<ScratchSize>;
    /// Takes each argument once, and calls the user's function.
    fn run(&self, call: &mut Call<'_>) -> Result;
    /// The codelet that gives the gradients of its inputs.
    fn derivative(&self) -> Option<TileCodelet>;
    /// What a saved program knows it by.
    fn identity(&self) -> Identity;
    /// Its scalar arguments, unless one cannot be stored.
    fn scalars(&self) -> Option<Vec<Vec<u8>>>;
}

/// A [`TileDefinition`] that vertices share.
#[derive(Clone)]
pub struct TileCodelet(Arc<dyn TileDefinition>);

impl TileCodelet {
    /// Shares `definition`.
    pub fn new(definition: impl TileDefinition + 'static) -> Self {
        Self(Arc::new(definition))
    }
}

impl std::ops::Deref for TileCodelet {
    type Target = dyn TileDefinition;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Debug for TileCodelet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Leaves out the methods that put a codelet in a typed graph. The built-in codelets lie below that.
#[macro_export]
macro_rules! without_graphs {
    ($($methods:tt)*) => {};
}
