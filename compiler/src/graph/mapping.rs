//! Which tiles hold which parts of a variable, as the user states it.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};

use super::{Area, Graph, Value};
use crate::Machine;
use crate::machine::evenly;

/// More parts than this would make planning slow. No machine has nearly as many cores.
const MAX_PARTS: usize = 4096;

/// How a variable is cut into parts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mapping {
    /// Along the first axis, with a part for each tile.
    Even,
    /// Into so many even blocks along each axis, which are spread over the tiles in row-major order.
    Blocks(Vec<usize>),
    /// Each part with its tile.
    Parts(Vec<(usize, Area)>),
}

impl Mapping {
    fn check(&self, name: &str, shape: &[usize]) -> Result {
        let count = match self {
            Self::Even => 1,
            Self::Blocks(counts) if counts.len() != shape.len() || counts.contains(&0) => {
                fail!(Graph, "{name} is {shape:?}, and needs a count of at least 1 for each axis, not {counts:?}");
            }
            Self::Blocks(counts) => counts.iter().copied().fold(1, usize::saturating_mul),
            Self::Parts(parts) => parts.len(),
        };
        if count > MAX_PARTS {
            fail!(Graph, "{name} would have {count} parts, and the limit is {MAX_PARTS}");
        }
        let Self::Parts(parts) = self else { return Ok(()) };
        if let Some((tile, area)) = parts.iter().find(|(_, area)| !area.fits(shape)) {
            fail!(Graph, "the part {area:?} for tile {tile} is not within {name}, which is {shape:?}");
        }
        let areas = Vec::from_iter(parts.iter().map(|(_, area)| area.clone()));
        if let Some([first, second]) = Area::overlap(&areas) {
            fail!(Graph, "the parts {:?} and {:?} of {name} overlap", areas[first], areas[second]);
        }
        let (mapped, all) = (areas.iter().map(Area::elements).sum::<usize>(), shape.iter().product::<usize>());
        if mapped < all {
            fail!(Graph, "the parts hold {mapped} of the {all} elements of {name}: give every element a tile");
        }
        Ok(())
    }

    /// The parts that are not empty, each with its tile.
    pub(crate) fn parts(&self, name: &str, shape: &[usize], machine: &Machine) -> Result<Vec<(usize, Area)>> {
        // A saved program may hold anything.
        self.check(name, shape)?;
        let blocks = |counts: &[usize]| {
            let areas = shape.iter().zip(counts).rev().fold(vec![Area(Vec::new())], |inner, (&size, &count)| {
                evenly(0..size, count)
                    .flat_map(|range| inner.iter().map(move |area| area.under(range.clone())))
                    .collect()
            });
            let count = areas.len();
            areas.into_iter().enumerate().map(|(part, area)| (machine.tile(part, count), area)).collect()
        };
        let mut parts: Vec<(usize, Area)> = match self {
            Self::Even => {
                blocks(&Vec::from_iter((0..shape.len()).map(|axis| if axis == 0 { machine.tiles } else { 1 })))
            }
            Self::Blocks(counts) => blocks(counts),
            Self::Parts(parts) => parts.clone(),
        };
        if let Some((tile, _)) = parts.iter().find(|(tile, _)| *tile >= machine.tiles) {
            fail!(
                Options,
                "{name} has a part on tile {tile}, but there are {} tiles: raise `Options::tiles`",
                machine.tiles
            );
        }
        parts.retain(|(_, area)| area.elements() > 0);
        Ok(parts)
    }
}

impl Graph {
    /// Gives each part of a variable memory of its own, on its tile.
    pub fn map_to_tiles(&mut self, variable: Value, mapping: Mapping) -> Result {
        let name = self.describe(variable);
        if !self.is_variable(variable) {
            fail!(Graph, "only a variable can be mapped to tiles, and {name} is none: assign it to one");
        }
        mapping.check(&name, self.shape(variable))?;
        if self.mapping(variable).is_some_and(|earlier| *earlier != mapping) {
            fail!(Graph, "{name} has another mapping already");
        }
        self.values[variable.0].mapping = Some(mapping.into());
        Ok(())
    }

    /// How a value is cut into parts, if it is a mapped variable.
    pub fn mapping(&self, value: Value) -> Option<&Mapping> {
        self.values[value.0].mapping.as_deref().filter(|_| self.is_variable(value))
    }
}
