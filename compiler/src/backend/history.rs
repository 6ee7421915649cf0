//! What earlier tasks have read or written of one buffer, kept so that a conflict is found without looking at every tile.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tilewright_runtime::Region;

/// What one tile touches in one task. A large tensor has thousands of regions, and most conflicts are ruled out for all
/// of a tile's at once.
struct Accesses {
    tile: usize,
    /// The bytes that cover all regions.
    hull: Range<usize>,
    regions: SmallVec<[Region; 1]>,
}

/// The accesses of one task.
struct Batch {
    task: usize,
    phase: usize,
    accesses: Range<usize>,
    /// Whether the starts of their hulls rise, and the ends too. Most tasks cut a tensor so.
    is_sorted: bool,
}

/// The reads of a buffer, or its writes.
#[derive(Default)]
pub struct History {
    accesses: Vec<Accesses>,
    batches: SmallVec<[Batch; 1]>,
}

impl History {
    /// Adds a region that a tile touches in the latest task, which has this number.
    pub fn record(&mut self, task: usize, phase: usize, tile: usize, region: Region) {
        let count = self.accesses.len();
        if self.batches.last().is_none_or(|batch| batch.task != task) {
            self.batches.push(Batch { task, phase, accesses: count..count, is_sorted: true });
        }
        let batch = self.batches.last_mut().expect("there is one by now");
        let hull = region.hull();
        match self.accesses[batch.accesses.clone()].last_mut().filter(|last| last.tile == tile) {
            Some(last) => {
                last.hull = last.hull.start.min(hull.start)..last.hull.end.max(hull.end);
                last.regions.push(region);
            }
            None => {
                self.accesses.push(Accesses { tile, hull, regions: smallvec![region] });
                batch.accesses.end += 1;
            }
        }
        if let [.., earlier, last] = &self.accesses[batch.accesses.clone()] {
            batch.is_sorted &= earlier.hull.start <= last.hull.start && earlier.hull.end <= last.hull.end;
        }
    }

    /// The first phase from `phase` on in which `tile` can touch `region` after all of these.
    pub fn earliest(&self, mut phase: usize, tile: usize, region: &Region) -> usize {
        let hull = region.hull();
        for batch in self.batches.iter().rev() {
            let mut near = &self.accesses[batch.accesses.clone()];
            if batch.is_sorted && batch.phase >= phase {
                near = &near[near.partition_point(|other| other.hull.end <= hull.start)..];
                near = &near[..near.partition_point(|other| other.hull.start < hull.end)];
            }
            for other in near {
                if batch.phase < phase {
                    break;
                }
                let needed = batch.phase + usize::from(other.tile != tile);
                let is_near = other.hull.start < hull.end && hull.start < other.hull.end;
                if needed > phase && is_near && other.regions.iter().any(|own| own.may_overlap(region)) {
                    phase = needed;
                }
            }
        }
        phase
    }
}
