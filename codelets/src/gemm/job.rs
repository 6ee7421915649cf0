//! A job describes a product by offsets: its rows, the segments of their sums, and its panels.

use std::ops::Range;

use crate::long_sum::Spans;
use crate::rows::Run;
use serde::{Deserialize, Serialize};

/// Equally spaced terms of a sum. Offsets are in words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// The first word of A, from the source of the row.
    pub a: isize,
    /// From one term to the next in A.
    pub a_step: isize,
    /// The first word of B, from the start of the panel.
    pub b: usize,
    /// From one term to the next in B. It wraps around for a step backwards.
    #[serde(with = "signed")]
    pub b_step: usize,
    /// How many terms there are.
    pub length: usize,
}

/// Stores a step that may wrap around with its sign, so that a machine with narrower addresses reads it too.
mod signed {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(step: &usize, serializer: S) -> Result<S::Ok, S::Error> {
        step.cast_signed().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
        isize::deserialize(deserializer).map(isize::cast_unsigned)
    }
}

impl Segment {
    /// The same terms, from the last to the first. The step in B then wraps around.
    #[must_use]
    pub fn reversed(self) -> Self {
        let last = self.length.saturating_sub(1);
        Self {
            a: self.a + last as isize * self.a_step,
            a_step: -self.a_step,
            b: self.b + last * self.b_step,
            b_step: self.b_step.wrapping_neg(),
            length: self.length,
        }
    }
}

/// Neighbouring columns of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Panel {
    /// Added to each offset in A.
    pub a: usize,
    /// Where its words of B start. With [`VectorAxis::Columns`](super::VectorAxis), they are padded to whole vectors.
    pub b: usize,
    /// Its first column in the outputs.
    pub column: usize,
    /// How many columns it has.
    pub width: usize,
}

/// Rows that share their segments, over some panels.
#[derive(Debug, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Job {
    runs: Vec<Run>,
    /// The segments, cut so that a panel's share of B stays in the cache. There is at least one block.
    blocks: Vec<Vec<Segment>>,
    /// The blocks of each span of a long sum. Other sums have none.
    spans: Vec<Range<usize>>,
    /// Whether the total is rounded to `f32` after each span.
    pub(super) rounds_totals: bool,
    panels: Vec<Panel>,
    /// None if the job reads nothing.
    #[serde(skip)]
    reach: Option<Reach>,
    /// The highest offset in A from a row's source.
    #[serde(skip)]
    furthest_a: isize,
    /// Whether each block of rows prefetches the next one's memory. Short sums are bound by memory, and hardware
    /// prefetchers miss their pattern.
    pub prefetches: bool,
    /// A panel that is wider than the kernel's [tile](super::MicroKernel::tile) lies in B as two. This is the offset
    /// from the first to the second.
    pub panel_pitch: usize,
}

/// The highest offsets that a job reads, from a panel's start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    pub a: usize,
    pub b: usize,
}

/// The lowest and highest of some progressions, each given by its start, step and positive length.
fn extremes(progressions: impl Iterator<Item = (i128, i128, usize)> + Clone) -> Option<(i128, i128)> {
    let ends =
        progressions.flat_map(|(start, step, length)| [start, start.saturating_add(step * (length as i128 - 1))]);
    ends.clone().min().zip(ends.max())
}

/// Cuts segments into lists of `limit` terms. There is at least one list, and the last may be shorter.
fn cut(segments: &[Segment], limit: usize) -> Vec<Vec<Segment>> {
    // A plan keeps these lists, so they get no room to spare. Most sums need just one.
    let mut lists = Vec::with_capacity(1);
    let mut list = Vec::with_capacity(segments.len().min(limit));
    let mut room = limit;
    for mut segment in segments.iter().copied() {
        while segment.length > 0 {
            if room == 0 {
                lists.push(std::mem::take(&mut list));
                room = limit;
            }
            let length = segment.length.min(room);
            list.push(Segment { length, ..segment });
            segment.a += length as isize * segment.a_step;
            segment.b = segment.b.wrapping_add(length.wrapping_mul(segment.b_step));
            segment.length -= length;
            room -= length;
        }
    }
    lists.push(list);
    lists
}

/// Cuts segments into the fewest even blocks of at most `depth` terms.
fn cut_evenly(segments: &[Segment], depth: usize) -> Vec<Vec<Segment>> {
    let total: usize = segments.iter().map(|segment| segment.length).sum();
    cut(segments, total.div_ceil(total.div_ceil(depth).max(1)))
}

impl Job {
    /// A depth block has about `depth` terms. No offset in A may be negative.
    pub fn new(runs: Vec<Run>, segments: &[Segment], panels: Vec<Panel>, depth: usize) -> Self {
        Self::in_spans(runs, segments, panels, depth, None)
    }

    /// As [`new`](Self::new), for a sum that may be [long](crate::long_sum). Its `spans` do not depend on `depth`, so
    /// neither does the result.
    pub fn in_spans(
        mut runs: Vec<Run>,
        segments: &[Segment],
        panels: Vec<Panel>,
        depth: usize,
        spans: Option<Spans>,
    ) -> Self {
        let mut blocks = Vec::new();
        let mut span_blocks = Vec::new();
        if let Some(Spans { steps, .. }) = spans {
            for span in cut(segments, steps) {
                let start = blocks.len();
                blocks.extend(cut_evenly(&span, depth));
                span_blocks.push(start..blocks.len());
            }
            // The micro-kernels run the epilogue with the last block, so an empty one follows the last span.
            blocks.push(Vec::new());
        } else {
            blocks = cut_evenly(segments, depth);
        }
        runs.retain(|run| run.count > 0);
        let job = Self {
            runs,
            blocks,
            spans: span_blocks,
            rounds_totals: spans.is_some_and(|spans| spans.is_resumable),
            panels,
            reach: None,
            furthest_a: 0,
            prefetches: false,
            panel_pitch: 0,
        };
        job.measured().expect("a job reads nothing before its operands")
    }

    /// Sets how far it reads, which the kernels' `unsafe` code relies on. None if it reads before its operands.
    fn measured(self) -> Option<Self> {
        let segments = || self.blocks.iter().flatten();
        let rows = extremes(self.runs.iter().map(|run| (run.source as i128, run.source_step as i128, run.count)));
        let a = extremes(segments().map(|segment| (segment.a as i128, segment.a_step as i128, segment.length)));
        let b =
            extremes(segments().map(|segment| (segment.b as i128, segment.b_step as isize as i128, segment.length)));
        let Some(((rows, a), b)) = rows.zip(a).zip(b) else { return Some(self) };
        let saturated = |offset: i128| usize::try_from(offset).unwrap_or(usize::MAX);
        let reach = Some(Reach { a: saturated(rows.1.saturating_add(a.1)), b: saturated(b.1) });
        (rows.0.saturating_add(a.0) >= 0 && b.0 >= 0).then_some(Self { reach, furthest_a: a.1 as isize, ..self })
    }

    pub(super) fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The parts of B that it multiplies by.
    pub fn panels(&self) -> &[Panel] {
        &self.panels
    }

    pub(super) fn depth_blocks(&self) -> &[Vec<Segment>] {
        &self.blocks
    }

    pub(super) fn spans(&self) -> &[Range<usize>] {
        &self.spans
    }

    /// The first word of B in a depth block of a panel.
    pub(super) fn start_in_b(&self, panel: usize, depth: usize) -> usize {
        let segment = self.blocks.get(depth).and_then(|block| block.first());
        self.panels.get(panel).map_or(0, |panel| panel.b).wrapping_add(segment.map_or(0, |segment| segment.b))
    }

    pub(super) fn furthest_a(&self) -> isize {
        self.furthest_a
    }

    pub(super) fn reach(&self) -> Option<Reach> {
        self.reach
    }
}

#[derive(Deserialize)]
struct Unchecked {
    runs: Vec<Run>,
    blocks: Vec<Vec<Segment>>,
    spans: Vec<Range<usize>>,
    rounds_totals: bool,
    panels: Vec<Panel>,
    prefetches: bool,
    panel_pitch: usize,
}

impl TryFrom<Unchecked> for Job {
    type Error = &'static str;

    fn try_from(
        Unchecked { runs, blocks, spans, rounds_totals, panels, prefetches, panel_pitch }: Unchecked,
    ) -> Result<Self, Self::Error> {
        let job =
            Self { runs, blocks, spans, rounds_totals, panels, reach: None, furthest_a: 0, prefetches, panel_pitch };
        job.measured().ok_or("a job reads before its operands")
    }
}
