//! Buffers that move with a loop's counter, and the bytes that they pass over.

use crate::Region;
use serde::{Deserialize, Serialize};

/// How a buffer's start depends on the counter. Distances are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Motion {
    /// Not at all.
    #[default]
    Still,
    /// It moves so far in each iteration.
    Linear(isize),
    /// It is so far away in odd iterations.
    Alternating(isize),
}

impl Motion {
    /// How far it has moved in an iteration. The verifier makes sure that this does not wrap.
    #[inline]
    pub fn shift(self, iteration: usize) -> isize {
        match self {
            Self::Still => 0,
            Self::Linear(stride) => stride.wrapping_mul(iteration as isize),
            Self::Alternating(stride) => stride * (iteration % 2) as isize,
        }
    }

    /// The least and the most that it moves in so many iterations.
    pub(crate) fn extremes(self, iterations: usize) -> [i128; 2] {
        let furthest = match self {
            Self::Still => 0,
            Self::Linear(stride) => stride as i128 * iterations.saturating_sub(1) as i128,
            Self::Alternating(stride) => stride as i128,
        };
        [furthest.min(0), furthest.max(0)]
    }
}

/// A region through the even or the odd iterations of a loop.
#[derive(Clone, Copy, Debug)]
pub struct Trail {
    first: Region,
    stride: isize,
    /// Covers it in all of those iterations.
    pub all: Region,
}

impl Trail {
    /// The region must stay inside its arena.
    pub fn new(region: Region, motion: Motion, iterations: usize, parity: usize) -> Self {
        let Motion::Linear(stride) = motion else {
            let first = Region { offset: region.offset.wrapping_add_signed(motion.shift(parity)), ..region };
            return Self { first, stride: 0, all: first };
        };
        let length = region.hull().len();
        let pitch = stride.unsigned_abs();
        let offset = region.offset.wrapping_add_signed(motion.extremes(iterations)[0] as isize);
        let all = Region { offset, rows: iterations, row_bytes: length, pitch, ..region };
        Self {
            first: region,
            stride,
            all: if length <= pitch { all } else { Region::contiguous(region.buffer, all.hull()) },
        }
    }

    /// Whether the two may share a byte in one iteration, or in any two if tiles are not `in_step`.
    pub fn may_meet(&self, other: &Self, in_step: bool) -> bool {
        match in_step && self.stride == other.stride {
            true => self.first.may_overlap(&other.first),
            false => self.all.may_overlap(&other.all),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BufferId;

    #[test]
    fn every_real_meeting_is_found() {
        const ITERATIONS: usize = 3;
        let motions = [-5, -2, 0, 2, 3, 5].into_iter().flat_map(|by| [Motion::Linear(by), Motion::Alternating(by)]);
        let regions = (10..17).flat_map(|start| (1..4).map(move |n| Region::contiguous(BufferId(0), start..start + n)));
        let all: Vec<_> = motions.flat_map(|motion| regions.clone().map(move |region| (region, motion))).collect();
        let at = |&(region, motion): &(Region, Motion), iteration: usize| {
            let moved = Region { offset: region.offset.wrapping_add_signed(motion.shift(iteration)), ..region };
            (moved, Trail::new(region, motion, ITERATIONS, iteration % 2))
        };
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            for (i, j) in (0..ITERATIONS).flat_map(|i| (0..ITERATIONS).map(move |j| (i, j))) {
                let (first, first_trail) = at(a, i);
                let (second, second_trail) = at(b, j);
                assert!(!first.may_overlap(&second) || first_trail.may_meet(&second_trail, i == j), "{a:?} {b:?}");
            }
        }
    }
}
