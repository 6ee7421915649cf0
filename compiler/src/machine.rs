//! What a graph is compiled for, and how work is partitioned over its tiles.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tilewright_runtime::Target;

use crate::plan::FAR_BANDWIDTH;

/// What a graph is compiled for. On one architecture, only `target` and `winograd` can change a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    /// The instructions.
    pub target: Target,
    /// At least 1.
    pub tiles: usize,
    /// At least 1.
    pub threads: usize,
    /// The size of a core's first-level data cache.
    pub l1_bytes: usize,
    /// The size of its second-level cache.
    pub l2_bytes: usize,
    /// The size of the cache that the cores share, or 0 if there is none.
    pub l3_bytes: usize,
    /// The scratch memory that a plan should stay within.
    pub scratch_bytes: usize,
    /// Whether the planner may choose Winograd's method.
    pub winograd: bool,
    /// The cycles of work below which another tile costs more than it saves.
    pub grain: usize,
    /// The shards of a scan for which the user has set none.
    pub shards: usize,
}

impl Machine {
    /// With this machine's caches, and no memory limit.
    pub fn new(target: Target, tiles: usize, threads: usize, winograd: bool) -> Self {
        let [l1_bytes, l2_bytes, l3_bytes] = tilewright_runtime::machine::cache_bytes();
        Self {
            target,
            tiles,
            threads,
            l1_bytes,
            l2_bytes,
            l3_bytes,
            scratch_bytes: usize::MAX,
            winograd,
            grain: 8_000,
            shards: 1,
        }
    }

    pub(crate) fn lanes(&self) -> usize {
        self.target.lanes()
    }

    /// The bytes that reach a core in a cycle, where it reads so many again and again.
    pub(crate) fn bandwidth(&self, bytes: usize) -> f64 {
        /// From memory, when all cores read at once.
        const MEMORY_BANDWIDTH: f64 = 4.0;
        /// A second-level cache gives nearly half a line in each cycle, but no more than a vector.
        const NEAR_BANDWIDTH: f64 = 28.0;
        match bytes {
            _ if bytes <= self.l2_bytes => NEAR_BANDWIDTH.min((self.lanes() * size_of::<f32>()) as f64),
            _ if bytes <= self.l3_bytes / self.threads => FAR_BANDWIDTH,
            _ => MEMORY_BANDWIDTH,
        }
    }

    /// Over how many tiles to split so many cycles of work. Powers of two make neighbouring operations split alike.
    pub(crate) fn parts(&self, cycles: usize) -> usize {
        let worthwhile = cycles.checked_div(self.grain).unwrap_or(usize::MAX).max(1);
        let most = self.most_parts(cycles);
        if worthwhile >= most { most } else { 1 << worthwhile.ilog2() }
    }

    /// The tiles that so many cycles of work may use. Several parts for each thread let the others help one that falls
    /// behind. With many threads, that pays for the time to compile them only if they are long.
    pub(crate) fn most_parts(&self, cycles: usize) -> usize {
        const FEW_THREADS: usize = 4;
        const LONG_PART_CYCLES: usize = 200_000;
        let mut parts = self.tiles;
        while self.threads > FEW_THREADS && parts.is_multiple_of(2 * self.threads) && cycles / parts < LONG_PART_CYCLES
        {
            parts /= 2;
        }
        parts
    }

    /// The tile that runs `part`, when `parts` are spaced evenly over all tiles.
    pub(crate) fn tile(&self, part: usize, parts: usize) -> usize {
        part * self.tiles / parts
    }

    /// Partitions the elements of a row-major `shape`, which take `cycles` in all. Returns each tile with its range.
    pub(crate) fn partition(&self, shape: &[usize], cycles: usize) -> Vec<(usize, Range<usize>)> {
        let parts = self.parts(cycles);
        let placed = split(shape, parts).enumerate().map(|(part, range)| (self.tile(part, parts), range));
        placed.filter(|(_, range)| !range.is_empty()).collect()
    }
}

/// Cuts a row-major `shape` at the outermost axis that gives even parts, so that a tile keeps the same samples from
/// one operation to the next. Some parts may be empty.
pub(crate) fn split(shape: &[usize], parts: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let mut units = 1usize;
    let mut axes = shape.iter();
    while !units.is_multiple_of(parts)
        && units < 16 * parts
        && let Some(size) = axes.next()
    {
        units *= size;
    }
    let unit: usize = axes.product();
    evenly(0..units, parts).map(move |range| range.start * unit..range.end * unit)
}

/// `parts` ranges whose lengths differ by at most one.
pub(crate) fn evenly(range: Range<usize>, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |part: usize| range.start + (range.len() as u128 * part as u128 / parts as u128) as usize;
    (0..parts).map(move |part| start(part)..start(part + 1))
}

/// Cuts `range` at each multiple of `size`. Each piece comes after the index of the group of that size that it is in.
pub(crate) fn in_groups(range: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let groups = range.start / size..range.end.div_ceil(size);
    groups.map(move |group| (group, range.start.max(group * size)..range.end.min((group + 1) * size)))
}

/// The fewest even ranges that are at most `limit` long.
pub(crate) fn blocks(range: Range<usize>, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(limit.max(1));
    evenly(range, count)
}
