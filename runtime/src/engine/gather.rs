//! Counts finished tiles in groups, so that only the last of each group touches the barrier. All waiting threads spin on
//! the barrier's cache line, and each arrival there takes it from every one of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::clocks::defaults;
use super::team::OwnCacheLine;

/// The threads that share a counter. With fewer than two groups, they all use the barrier's own.
const GROUP_THREADS: usize = 4;

/// For each group of consecutive tiles in a phase's list, how many have finished. It is 0 between phases.
pub(super) struct Gatherer(Vec<OwnCacheLine<AtomicU64>>);

/// The tiles that one thread has finished, and has not yet reported.
pub(super) struct Tally<'a> {
    /// None if the phase has too few tiles for groups.
    counters: Option<&'a [OwnCacheLine<AtomicU64>]>,
    tiles: usize,
    group_tiles: usize,
    /// The first tile counts as so many more arrivals than one, which makes up the rest of the epoch.
    surplus: u64,
    /// The latest tile's group, and how many of its tiles have not been added to its counter.
    pending: (usize, u64),
    arrivals: u64,
}

impl Gatherer {
    pub(super) fn new(threads: usize) -> Self {
        Self(defaults(threads / GROUP_THREADS))
    }

    /// For a phase of so many `tiles`, which together give the barrier so many `arrivals`. Only a thread that holds a claim
    /// may use it.
    pub(super) fn tally(&self, tiles: usize, arrivals: u64) -> Tally<'_> {
        let groups = self.0.len().min(tiles / GROUP_THREADS);
        let (counters, group_tiles) = if groups > 1 { (Some(&self.0[..]), tiles.div_ceil(groups)) } else { (None, 1) };
        Tally { counters, tiles, group_tiles, surplus: arrivals - tiles as u64, pending: (0, 0), arrivals: 0 }
    }
}

impl Tally<'_> {
    /// Counts the tile at this position of the phase's list, which has finished.
    pub(super) fn add(&mut self, index: usize) {
        let group = if self.counters.is_some() { index / self.group_tiles } else { index };
        if group != self.pending.0 {
            self.flush();
        }
        self.pending = (group, self.pending.1 + 1);
    }

    /// The arrivals that the thread must add to the barrier. If there are none, the phase may have ended already.
    pub(super) fn close(mut self) -> u64 {
        self.flush();
        self.arrivals
    }

    fn flush(&mut self) {
        let (group, finished @ 1..) = std::mem::take(&mut self.pending) else { return };
        let size = self.group_tiles.min(self.tiles - group * self.group_tiles) as u64;
        if let Some(counters) = self.counters {
            // The last thread of a group thereby sees what the others wrote, and its own arrival passes that on.
            if counters[group].0.fetch_add(finished, AcqRel) + finished < size {
                return;
            }
            counters[group].0.store(0, Relaxed);
        }
        self.arrivals += size + if group == 0 { self.surplus } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arrivals_are_complete_only_with_the_last_tile() {
        for threads in [1, 7, 8, 13, 64] {
            let gatherer = Gatherer::new(threads);
            for tiles in 1..100 {
                // 101 is a prime, so this visits each tile once.
                let order = Vec::from_iter((0..101).map(|position| position * 37 % 101).filter(|&index| index < tiles));
                let mut total = 0;
                for own in order.chunks(3) {
                    assert!(total < 128, "{tiles} tiles on {threads} threads");
                    let mut tally = gatherer.tally(tiles, 128);
                    own.iter().for_each(|&index| tally.add(index));
                    total += tally.close();
                }
                assert_eq!(total, 128, "{tiles} tiles on {threads} threads");
            }
        }
    }
}
