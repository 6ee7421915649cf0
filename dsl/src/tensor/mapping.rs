//! Mapping variables to tiles.

use tilewright_compiler as compiler;
use tilewright_runtime::Element;

use super::Tensor;
use super::blocks::{Axes, Block, Ends, area};
use crate::Graph;
use crate::shape::{AnyShape, Shape};

/// How [`Graph::map_to_tiles`] cuts a variable into parts, and which tile holds each.
#[derive(Clone, Debug)]
pub struct Mapping(Cut);

#[derive(Clone, Debug)]
enum Cut {
    Even,
    Blocks(Vec<usize>),
    Ranges(Vec<(usize, Vec<Ends>)>),
}

impl Mapping {
    /// Even parts of the first axis, one for each tile.
    pub fn even() -> Self {
        Self(Cut::Even)
    }

    /// So many even blocks along each axis. In row-major order, they are spread evenly over the tiles.
    pub fn blocks<const RANK: usize>(counts: [usize; RANK]) -> Self {
        Self(Cut::Blocks(counts.into()))
    }

    /// Each part as its tile and its block, as in `(0, 0..100)` or `(3, (.., 64..))`. Each element must be in one part.
    pub fn ranges(parts: impl IntoIterator<Item = (usize, impl Block<AnyShape>)>) -> Self {
        Self(Cut::Ranges(parts.into_iter().map(|(tile, block)| (tile, Axes::axes(block))).collect()))
    }
}

impl Graph {
    /// Gives each part of a variable memory of its own, which stays with the thread of its tile. No result changes.
    ///
    /// A tile codelet or a vertex works on its tile's part in place, and an exchange brings just the elements that it
    /// reads beyond that. For any other operation, an exchange gathers the variable into one piece.
    #[track_caller]
    pub fn map_to_tiles<T: Element, S: Shape>(&self, variable: Tensor<T, S>, mapping: Mapping) {
        self.id.record("map_to_tiles", &[variable.handle], |state, values| {
            let shape = state.graph.shape(values[0]);
            let mapping = match mapping.0 {
                Cut::Even => compiler::Mapping::Even,
                Cut::Blocks(counts) => compiler::Mapping::Blocks(counts),
                Cut::Ranges(parts) => {
                    compiler::Mapping::Parts(parts.iter().map(|(tile, axes)| (*tile, area(axes, shape))).collect())
                }
            };
            state.graph.map_to_tiles(values[0], mapping)
        });
    }
}
