//! Along one axis, the taps and the sources of each position of a result.
//!
//! The taps of a position are equally spaced, so a formula gives them. Nothing is stored for each position or each
//! tap, and a long axis or a long kernel needs no table.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tilewright_codelets::rows::{Run, push_row};

use super::window::Relation;
use super::{Axis, PaddingMode};

/// The kernel indices that meet data at one position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Taps {
    first: usize,
    count: usize,
}

/// Tap `t` of position `p` meets the source `(base + position_step * p + tap_step * t) / divisor`, if that is a whole
/// number within `sources`. All three count from the starts of their ranges.
#[derive(Debug)]
struct Formula {
    positions: Range<usize>,
    taps: Range<usize>,
    sources: Range<usize>,
    base: isize,
    position_step: isize,
    tap_step: isize,
    /// Above zero.
    divisor: isize,
    /// The greatest common divisor of `tap_step` and `divisor`.
    common: isize,
    /// The inverse of `tap_step / common`, modulo the [period](Self::period).
    inverse: isize,
}

impl Formula {
    fn new(relation: Relation, is_backward: bool) -> Self {
        let Relation { inputs, outputs, taps, input_step, shift, stride, tap_step } = relation;
        let (positions, sources) = if is_backward { (inputs, outputs) } else { (outputs, inputs) };
        let numerator = if is_backward { [-shift, input_step, -tap_step] } else { [shift, stride, tap_step] };
        let divisor = if is_backward { stride } else { input_step };
        let [base, position_step, tap_step] = numerator.map(|factor| factor * divisor.signum());
        let divisor = divisor.abs();
        let (common, inverse) = extended_gcd(tap_step.rem_euclid(divisor), divisor);
        Self { positions, taps, sources, base, position_step, tap_step, divisor, common, inverse }
    }

    /// From one tap of a position to its next.
    fn period(&self) -> isize {
        self.divisor / self.common
    }

    /// The positions at which no tap falls beyond an end of the sources.
    fn interior(&self) -> Range<usize> {
        if self.taps.is_empty() {
            return 0..0;
        }
        // At every tap the numerator must stay between 0 and `most`, which bounds `position_step * position`.
        let most = (self.sources.len() as isize - 1) * self.divisor;
        let span = self.tap_step * (self.taps.len() as isize - 1);
        let low = -self.base - span.min(0);
        let high = most - self.base - span.max(0);
        let (low, high) = if self.position_step > 0 { (low, high) } else { (-high, -low) };
        let step = self.position_step.abs();
        let position = |index: isize| self.positions.start + index.clamp(0, self.positions.len() as isize) as usize;
        position(-(-low).div_euclid(step))..position(high.div_euclid(step) + 1)
    }

    /// In the interior, the taps repeat after so many positions, and their sources have then moved so far.
    fn cycle(&self) -> (usize, isize) {
        let (common, _) = extended_gcd(self.position_step.abs(), self.divisor);
        ((self.divisor / common) as usize, self.position_step / common)
    }

    /// The taps of a position and the source of the first, unless it has none.
    fn solve(&self, position: usize) -> Option<(Taps, usize)> {
        if !self.positions.contains(&position) || self.sources.is_empty() {
            return None;
        }
        let start = self.base + self.position_step * (position - self.positions.start) as isize;
        if start % self.common != 0 {
            return None;
        }
        // The numerator must stay between 0 and `most`.
        let most = (self.sources.len() as isize - 1) * self.divisor;
        let (behind, hoisted) = if self.tap_step > 0 { (start, most - start) } else { (most - start, start) };
        let lowest = (-behind.div_euclid(self.tap_step.abs())).max(0);
        let highest = hoisted.div_euclid(self.tap_step.abs()).min(self.taps.len() as isize - 1);
        // It is a multiple of the divisor for every tap that is congruent to `residue`.
        let residue = (-start / self.common) as i128 * self.inverse as i128;
        let first = lowest + (residue - lowest as i128).rem_euclid(self.period() as i128) as isize;
        if first > highest {
            return None;
        }
        let count = (highest - first) / self.period() + 1;
        let source = (start + self.tap_step * first) / self.divisor;
        Some((
            Taps { first: self.taps.start + first as usize, count: count as usize },
            self.sources.start + source as usize,
        ))
    }
}

/// The greatest common divisor of two numbers that are not negative, and a factor that takes `a` to it modulo `b`.
fn extended_gcd(a: isize, b: isize) -> (isize, isize) {
    let mut remainders = [a, b];
    let mut factors = [1, 0];
    while remainders[1] != 0 {
        let quotient = remainders[0] / remainders[1];
        remainders = [remainders[1], remainders[0] - quotient * remainders[1]];
        factors = [factors[1], factors[0] - quotient * factors[1]];
    }
    (remainders[0], factors[0])
}

/// Positions that have the same taps.
#[derive(Debug)]
pub(super) struct AxisClass {
    /// Its rows are kernel indices, and its sources count from a position's *anchor*, the source of the first tap. They
    /// make one run, unless some meet padding that repeats the input.
    pub taps: SmallVec<[Run; 1]>,
    /// Their rows are the positions, in rising order, and their sources the anchors.
    pub positions: Vec<Run>,
}

/// The classes of all positions along an axis.
#[derive(Debug)]
pub(super) struct Reach {
    formula: Formula,
    numbers: FxHashMap<Taps, usize>,
    /// The class and the anchor of each position that meets padding which repeats the input.
    borders: FxHashMap<usize, (usize, usize)>,
    /// In the order of their first positions.
    pub classes: Vec<AxisClass>,
    /// The size of the result.
    pub length: usize,
    /// The size of the source.
    pub sources: usize,
    /// The size of the kernel.
    pub kernel: usize,
}

impl Reach {
    /// The result is the output, or the input's gradient if it `is_backward`. The latter's padding must be zeros.
    pub fn new(axis: &Axis, is_backward: bool) -> Self {
        let formula = Formula::new(axis.relation(), is_backward);
        let (length, sources) = if is_backward { (axis.input, axis.output) } else { (axis.output, axis.input) };
        let mut numbers = FxHashMap::default();
        let mut borders = FxHashMap::default();
        let mut classes: Vec<AxisClass> = Vec::new();
        // One cycle of the interior stands for all. Positions without taps share a class, so their runs would interleave.
        let interior = formula.interior();
        let (cycle, source_step) = formula.cycle();
        let first_cycle = interior.start..interior.start + cycle;
        let repeats = interior.len() >= cycle && first_cycle.clone().all(|position| formula.solve(position).is_some());
        let cycles = if repeats { interior.len() / cycle } else { 1 };
        for position in (0..first_cycle.end.min(length)).chain(interior.start + cycles * cycle..length) {
            let meets_padding = !interior.contains(&position) && formula.positions.contains(&position);
            if meets_padding && axis.window.input.mode != PaddingMode::Zeros {
                let (class, anchor) = AxisClass::of_border(axis, position);
                borders.insert(position, (classes.len(), anchor));
                classes.push(class);
                continue;
            }
            let (taps, anchor) = formula.solve(position).unwrap_or_default();
            let number = *numbers.entry(taps).or_insert(classes.len());
            if number == classes.len() {
                let taps = Run {
                    source: 0,
                    source_step: formula.tap_step / formula.common,
                    row: taps.first,
                    row_step: formula.period() as usize,
                    count: taps.count,
                };
                classes.push(AxisClass {
                    taps: (taps.count > 0).then_some(taps).into_iter().collect(),
                    positions: Vec::new(),
                });
            }
            let count = if first_cycle.contains(&position) { cycles } else { 1 };
            let run = Run { source: anchor as isize, source_step, row: position, row_step: cycle, count };
            push_run(&mut classes[number].positions, run);
        }
        Self { formula, numbers, borders, classes, length, sources, kernel: axis.kernel }
    }

    /// The number of a position's class, and its anchor.
    pub fn at(&self, position: usize) -> (usize, usize) {
        if let Some(&found) = self.borders.get(&position) {
            return found;
        }
        let (taps, anchor) = self.formula.solve(position).unwrap_or_default();
        (self.numbers[&taps], anchor)
    }

    /// The mean number of taps of a position.
    pub fn mean_taps(&self) -> f64 {
        let count = |runs: &[Run]| runs.iter().map(|run| run.count).sum::<usize>() as f64;
        let taps_of = |class: &AxisClass| count(&class.taps) * count(&class.positions);
        self.classes.iter().map(taps_of).sum::<f64>() / self.length.max(1) as f64
    }

    /// Whether each position has one tap, whose source is the same position.
    pub fn is_identity(&self) -> bool {
        let [AxisClass { taps, positions }] = &self.classes[..] else { return false };
        let is_in_place = matches!(positions[..], [run] if run.source == 0 && (run.source_step == 1 || run.count == 1));
        self.kernel == 1 && taps.len() == 1 && self.length == self.sources && is_in_place
    }
}

impl AxisClass {
    /// The class of one output position whose taps are listed one by one, and its anchor.
    fn of_border(axis: &Axis, position: usize) -> (Self, usize) {
        let anchor = axis.taps(position).next().map_or(0, |(_, source)| source);
        let mut taps = Vec::new();
        axis.taps(position).for_each(|(tap, source)| push_row(&mut taps, source as isize - anchor as isize, tap));
        let only = Run { source: anchor as isize, source_step: 0, row: position, row_step: 1, count: 1 };
        (Self { taps: taps.into(), positions: vec![only] }, anchor)
    }

    /// Its positions within a range.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = Run> {
        let before = self.positions.partition_point(|run| run.row + (run.count - 1) * run.row_step < range.start);
        let near = self.positions[before..].iter().take_while(move |run| run.row < range.end);
        let clipped = near.map(move |run| {
            let below = |limit: usize| limit.saturating_sub(run.row).div_ceil(run.row_step).min(run.count);
            let skipped = below(range.start);
            Run {
                source: run.source + skipped as isize * run.source_step,
                row: run.row + skipped * run.row_step,
                count: below(range.end) - skipped,
                ..*run
            }
        });
        clipped.filter(|run| run.count > 0)
    }
}

/// As `push_row` for each row of `run`, in constant time.
pub(super) fn push_run(runs: &mut Vec<Run>, run: Run) {
    // However the first two rows join the earlier runs, after the third the last run has this one's steps.
    const SETTLING_ROWS: usize = 3;
    run.rows().take(SETTLING_ROWS).for_each(|(source, row)| push_row(runs, source, row));
    if let Some(last) = runs.last_mut() {
        last.count += run.count.saturating_sub(SETTLING_ROWS);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Transform, Window};
    use super::*;

    /// Every kind of transform, on axes that are long enough for their taps to repeat.
    fn axes() -> impl Iterator<Item = Axis> {
        let mut state = 1u64;
        let mut below = move |limit: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % limit
        };
        (0..4000).filter_map(move |_| {
            let [input, kernel] = [(); 2].map(|()| Transform {
                truncation: [below(2), below(2)],
                dilation: 1 + below(2) * below(6),
                padding: [below(2) * below(9), below(2) * below(9)],
                flip: below(2) == 0,
                mode: PaddingMode::Zeros,
            });
            let input = match [PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular].get(below(9)) {
                Some(&mode) => Transform { mode, truncation: [0; 2], dilation: 1, ..input },
                None => input,
            };
            let [output_truncation, output_padding] = [(); 2].map(|()| [below(3), below(3)]);
            let window = Window { input, kernel, output_truncation, stride: 1 + below(2) * below(6), output_padding };
            Axis::new(window, below(60), below(9)).ok()
        })
    }

    #[test]
    fn the_classes_hold_every_meeting_once() {
        for axis in axes() {
            let of_output = |output| axis.taps(output).map(move |(tap, input)| [output, tap, input]);
            let expected = Vec::from_iter((0..axis.output).flat_map(of_output));
            let has_zeros = axis.window.input.mode == PaddingMode::Zeros;
            for is_backward in [false, has_zeros] {
                let reach = Reach::new(&axis, is_backward);
                let mut meetings = Vec::new();
                let mut positions = 0;
                for (number, class) in reach.classes.iter().enumerate() {
                    let halves = [0..reach.length / 2, reach.length / 2..reach.length];
                    for (anchor, position) in halves.into_iter().flat_map(|half| class.within(half)).flat_map(Run::rows)
                    {
                        assert_eq!(reach.at(position), (number, anchor as usize), "{axis:?}");
                        positions += 1;
                        for (offset, tap) in class.taps.iter().flat_map(|run| run.rows()) {
                            let source = (anchor + offset) as usize;
                            meetings.push(if is_backward { [source, tap, position] } else { [position, tap, source] });
                        }
                    }
                }
                meetings.sort_unstable();
                assert_eq!((positions, &meetings), (reach.length, &expected), "{axis:?}");
            }
        }
    }
}
