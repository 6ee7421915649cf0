//! Sorts the pixels of a result into classes whose windows meet the data at the same taps. Padding, strides and dilation
//! then become offsets, and no zero is stored or multiplied.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use tilewright_codelets::rows::{Run, Tap};

use super::Axis;
use super::reach::{Reach, push_run};

/// The pixels of a result whose windows meet the data at the same taps. Padding and inserted zeros have no tap.
#[derive(Debug)]
pub(crate) struct Class {
    /// Their rows are row-major indices in the kernel, and their sources are offsets from a pixel's anchor.
    tap_runs: Vec<Run>,
    /// The pixels, with their anchors as sources.
    pub runs: Vec<Run>,
}

impl Class {
    /// In rising order of index.
    pub fn taps(&self) -> impl Iterator<Item = Tap> {
        self.tap_runs.iter().flat_map(|run| run.rows()).map(|(offset, index)| Tap { index, offset })
    }

    /// The source pixels that it reads, if it reads any.
    fn sources(&self) -> Option<Range<isize>> {
        let ends = |run: &Run| [run.source, run.source + (run.count as isize - 1) * run.source_step];
        let anchors = self.runs.iter().flat_map(ends);
        let offsets = self.tap_runs.iter().flat_map(ends);
        Some(anchors.clone().min()? + offsets.clone().min()?..anchors.max()? + offsets.max()? + 1)
    }
}

/// How the pixels of a result depend on those of a source. Pixels are numbered in row-major order, image by image.
#[derive(Debug, Default)]
pub(crate) struct Geometry(Vec<Reach>);

impl Geometry {
    /// From the input to the output.
    pub fn forward(axes: &[Axis]) -> Self {
        Self(axes.iter().map(|axis| Reach::new(axis, false)).collect())
    }

    /// From the output to the input.
    pub fn backward(axes: &[Axis]) -> Self {
        Self(axes.iter().map(|axis| Reach::new(axis, true)).collect())
    }

    /// The mean number of taps of a pixel.
    pub fn mean_taps(&self) -> f64 {
        self.0.iter().map(Reach::mean_taps).product()
    }

    /// The number of classes.
    pub fn class_count(&self) -> f64 {
        self.0.iter().map(|reach| reach.classes.len() as f64).product()
    }

    /// Whether each pixel has one tap, whose source is the same pixel.
    pub fn is_identity(&self) -> bool {
        self.0.iter().all(Reach::is_identity)
    }

    /// The classes of some pixels, and the source pixels that they read. Rows and sources count from those starts.
    pub fn classes(&self, pixels: &Range<usize>) -> (Vec<Class>, Range<usize>) {
        let Some((line, outer)) = self.0.split_last().filter(|_| !self.is_identity()) else {
            let run = Run { source: 0, source_step: 1, row: 0, row_step: 1, count: pixels.len() };
            return (vec![Class { tap_runs: vec![ONE_TAP], runs: vec![run] }], pixels.clone());
        };
        let width = line.length;
        // For each class of the outer axes, the runs of each class of the innermost.
        let mut runs: BTreeMap<LineClasses, Vec<Vec<Run>>> = BTreeMap::new();
        for index in pixels.start / width..pixels.end.div_ceil(width) {
            let (key, line_anchor) = locate(outer, index);
            let runs = runs.entry(key).or_insert_with(|| vec![Vec::new(); line.classes.len()]);
            let line_start = index * width;
            let positions = pixels.start.saturating_sub(line_start)..width.min(pixels.end - line_start);
            for (class, runs) in line.classes.iter().zip(runs) {
                for run in class.within(positions.clone()) {
                    let source = (line_anchor * line.sources) as isize + run.source;
                    push_run(runs, Run { source, row: line_start + run.row - pixels.start, ..run });
                }
            }
        }

        let mut classes = Vec::new();
        for (key, runs) in runs {
            for (class, runs) in runs.into_iter().enumerate().filter(|(_, runs)| !runs.is_empty()) {
                classes.push(Class { tap_runs: self.tap_runs(key.iter().copied().chain([class])), runs });
            }
        }
        let hull = |a: Range<isize>, b: Range<isize>| a.start.min(b.start)..a.end.max(b.end);
        let ends = classes.iter().filter_map(Class::sources).reduce(hull).unwrap_or(0..0);
        classes.iter_mut().flat_map(|class| &mut class.runs).for_each(|run| run.source -= ends.start);
        (classes, ends.start as usize..ends.end as usize)
    }

    /// The taps of the pixels that have these classes along the axes, with a run for each line of the kernel.
    fn tap_runs(&self, classes: impl Iterator<Item = usize>) -> Vec<Run> {
        let mut runs = vec![ONE_TAP];
        for (reach, class) in self.0.iter().zip(classes) {
            let extend = |(offset, index): (isize, usize)| {
                reach.classes[class].taps.iter().map(move |own| Run {
                    source: offset * reach.sources as isize + own.source,
                    row: index * reach.kernel + own.row,
                    ..*own
                })
            };
            runs = runs.into_iter().flat_map(Run::rows).flat_map(extend).collect();
        }
        runs
    }
}

/// The taps of a kernel of one element.
const ONE_TAP: Run = Run { source: 0, source_step: 0, row: 0, row_step: 1, count: 1 };

/// The class of a line of the result along each of the outer axes.
type LineClasses = SmallVec<[usize; 2]>;

/// The classes of a line of the result, and the line of the source that is its anchor.
fn locate(outer: &[Reach], line: usize) -> (LineClasses, usize) {
    let mut classes = smallvec![0; outer.len()];
    let mut rest = line;
    let mut anchor = 0;
    let mut pitch = 1;
    for (class, reach) in classes.iter_mut().zip(outer).rev() {
        let (own_class, own_anchor) = reach.at(rest % reach.length);
        *class = own_class;
        anchor += own_anchor * pitch;
        pitch *= reach.sources;
        rest /= reach.length;
    }
    // What is left counts the images.
    (classes, rest * pitch + anchor)
}
