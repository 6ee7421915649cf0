//! The bytes that a vertex touches.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The index of a buffer in its executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BufferId(pub usize);

/// Equally spaced runs of bytes in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The buffer that holds it.
    pub buffer: BufferId,
    /// Where the first row starts.
    pub offset: usize,
    /// How many rows there are.
    pub rows: usize,
    /// The length of each row.
    pub row_bytes: usize,
    /// From the start of one row to that of the next.
    pub pitch: usize,
}

impl Region {
    /// One run of bytes.
    pub fn contiguous(buffer: BufferId, bytes: Range<usize>) -> Self {
        Self { buffer, offset: bytes.start, rows: 1, row_bytes: bytes.len(), pitch: bytes.len() }
    }

    /// Whether there is no gap between the rows.
    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.pitch == self.row_bytes
    }

    /// Whether it holds no byte.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.row_bytes == 0
    }

    /// The smallest range that holds every row. It saturates, so that an absurd region fails a bounds check.
    pub fn hull(&self) -> Range<usize> {
        let last_row = self.pitch.saturating_mul(self.rows.saturating_sub(1));
        let length = if self.is_empty() { 0 } else { last_row.saturating_add(self.row_bytes) };
        self.offset..self.offset.saturating_add(length)
    }

    /// Whether the two may share a byte, were they in one buffer. It is exact unless rows overlap one another.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let (first, second) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        if self.is_empty() || other.is_empty() || first.hull().end <= second.offset {
            return false;
        }
        // Column blocks of one matrix interleave without touching.
        let mut pitches = [first, second].into_iter().filter(|region| region.rows > 1).map(|region| region.pitch);
        match (pitches.next(), pitches.next()) {
            (Some(pitch), other) if pitch > 0 && other.is_none_or(|other| other == pitch) => {
                let column = (second.offset - first.offset) % pitch;
                column < first.row_bytes || column.saturating_add(second.row_bytes) > pitch
            }
            (Some(1..), Some(1..)) => {
                let (few, many) = if first.rows <= second.rows { (first, second) } else { (second, first) };
                let mut starts = (0..few.rows).map(|row| few.offset + row * few.pitch);
                starts.any(|start| many.meets(start..start + few.row_bytes))
            }
            _ => true,
        }
    }

    /// Whether one of its rows, whose pitch is not 0, has some of these bytes.
    fn meets(&self, bytes: Range<usize>) -> bool {
        let rows_before = (bytes.start + 1).saturating_sub(self.offset + self.row_bytes).div_ceil(self.pitch);
        rows_before < self.rows && self.offset + rows_before * self.pitch < bytes.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(region: &Region) -> u64 {
        let row = |row| ((1u64 << region.row_bytes) - 1) << (region.offset + row * region.pitch);
        (0..region.rows).map(row).fold(0, |all, row| all | row)
    }

    #[test]
    fn every_real_overlap_is_found_and_no_other() {
        let mut regions = Vec::new();
        for offset in 0..9 {
            for (rows, row_bytes) in (0..4).flat_map(|rows| (0..5).map(move |row_bytes| (rows, row_bytes))) {
                let region = |pitch| Region { buffer: BufferId(0), offset, rows, row_bytes, pitch };
                regions.extend((row_bytes..7).map(region));
            }
        }
        for a in &regions {
            for b in &regions {
                assert_eq!(a.may_overlap(b), bytes(a) & bytes(b) != 0, "{a:?} and {b:?}");
            }
        }
    }

    #[test]
    fn column_blocks_do_not_overlap() {
        let block = |offset| Region { buffer: BufferId(0), offset, rows: 5, row_bytes: 4, pitch: 8 };
        assert!(!block(0).may_overlap(&block(4)));
        assert!(!block(4).may_overlap(&block(16)));
    }
}
