//! How much memory a program takes on each tile, and on the machine.

use std::fmt;

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Executable, Motion, Result, Space, fail, machine};

use crate::graph::{Graph, Role, Value};
use crate::lower::Placements;
use crate::passes::prune::Blocks;

/// The buffers that a report lists.
const LARGEST: usize = 5;

/// The memory of a compiled graph. It prints with its largest tensors.
///
/// A tile's memory is its parts of mapped variables with their halos, an equal share of the other tensors, and the
/// scratch memory of its own vertices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    tiles: usize,
    shared_bytes: usize,
    /// The bytes of the tensors that are not mapped.
    unmapped_bytes: usize,
    fullest: Tile,
    largest: Vec<(String, usize)>,
}

/// What one tile holds beside its share.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Tile {
    number: usize,
    part_bytes: usize,
    scratch_bytes: usize,
}

impl Memory {
    pub(crate) fn of(executable: &Executable, placements: &Placements) -> Self {
        let mut tiles = Vec::from_iter((0..executable.tiles).map(|number| Tile { number, ..Tile::default() }));
        for (tile, bytes) in placements.values().flat_map(|placement| placement.holdings()) {
            tiles[tile].part_bytes += bytes;
        }
        for work in executable.phases.iter().flat_map(|phase| &phase.tiles) {
            for operand in work.vertices.iter().flat_map(|vertex| &vertex.operands) {
                let buffer = &executable.buffers[operand.region.buffer.0];
                if buffer.space == Space::Local {
                    let scratch = &mut tiles[work.tile].scratch_bytes;
                    *scratch = buffer.offset.saturating_add(operand.region.hull().end).max(*scratch);
                }
            }
        }
        let fullest = tiles.into_iter().rev().max_by_key(|tile| tile.part_bytes.saturating_add(tile.scratch_bytes));
        let mut largest: Vec<_> = executable
            .buffers
            .iter()
            .filter(|buffer| {
                buffer.bytes > 0
                    && buffer.name != "scratch"
                    && buffer.motion == Motion::Still
                    && !matches!(buffer.space, Space::Bound(index) if executable.bound[index].is_remote)
            })
            .collect();
        largest.sort_by_key(|buffer| std::cmp::Reverse(buffer.bytes));
        let largest = largest.iter().take(LARGEST).map(|buffer| (buffer.name.clone(), buffer.bytes)).collect();
        let shared_bytes = executable.tensor_bytes();
        let unmapped_bytes = shared_bytes.saturating_sub(placements.values().map(|placement| placement.bytes()).sum());
        Self { tiles: executable.tiles, shared_bytes, unmapped_bytes, fullest: fullest.unwrap_or_default(), largest }
    }

    /// The bytes of all tensors, after those with separate lives have been given the same place.
    pub fn tensor_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// The bytes that the fullest tile needs.
    pub fn bytes_per_tile(&self) -> usize {
        self.share().saturating_add(self.fullest.scratch_bytes)
    }

    /// The bytes of tensors that the fullest tile holds.
    pub(crate) fn share(&self) -> usize {
        self.unmapped_bytes.div_ceil(self.tiles).saturating_add(self.fullest.part_bytes)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tiles, shared_bytes, fullest: Tile { number: tile, scratch_bytes: scratch, .. }, .. } = self;
        let share = self.share();
        write!(
            f,
            "tile {tile} of {tiles} needs {} bytes: {share} of {shared_bytes} in tensors, ",
            self.bytes_per_tile()
        )?;
        write!(f, "and {scratch} of scratch. The largest tensors are")?;
        self.largest.iter().try_for_each(|(name, bytes)| write!(f, "\n{bytes:>14} bytes  {name}"))
    }
}

/// Refuses tensors that cannot fit the machine, before any time or memory goes into planning them.
pub(crate) fn check_sizes(graph: &Graph, blocks: &Blocks) -> Result {
    let is_stored =
        |value: &Value| blocks.live.contains(value) && graph.root(*value) == *value || graph.is_variable(*value);
    let stored: Vec<Value> = (0..graph.values().len())
        .map(Value)
        .filter(is_stored)
        .filter(|value| graph.values()[value.0].role != Role::Remote)
        .collect();
    let lasting = stored.iter().filter(|value| blocks.exported.contains(value) || graph.producer(**value).is_none());
    let total = lasting.fold(0usize, |total, &value| total.saturating_add(graph.ty(value).bytes()));
    let largest = stored.iter().max_by_key(|&&value| (graph.ty(value).bytes(), value));
    let (Some(&largest), Some(limit)) = (largest, machine::memory_bytes()) else { return Ok(()) };
    let name = graph.describe(largest);
    let ty = graph.ty(largest);
    match total.max(ty.bytes()) {
        needed if needed > limit => {
            fail!(
                OutOfMemory,
                "the tensors need {needed} bytes, but this machine has {limit} for the process; the largest is {name}, {ty}"
            )
        }
        _ => Ok(()),
    }
}
