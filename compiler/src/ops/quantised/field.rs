//! The *field* of an integer product: its input with the padding in place. Every window then has all its taps.
//!
//! Pixels of the input, the field and the result are each numbered in row-major order.

use std::ops::Range;

use tilewright_codelets::rows::{Run, push_row};

use crate::machine::in_groups;
use crate::ops::conv::{Axis, ConvShape};

#[derive(Debug)]
struct FieldAxis {
    input: usize,
    /// The input's index at each position. None if the axis is the input's own.
    sources: Option<Vec<Option<usize>>>,
    size: usize,
    outputs: usize,
    /// The position of the first tap of the first output.
    first: usize,
    stride: usize,
    taps: usize,
    dilation: usize,
}

impl FieldAxis {
    /// An axis along which each output has its own input.
    fn plain(size: usize) -> Self {
        Self { input: size, sources: None, size, outputs: size, first: 0, stride: 1, taps: 1, dilation: 1 }
    }

    fn new(axis: &Axis) -> Self {
        let window = axis.window;
        let sources = axis.field();
        let is_own = sources.iter().copied().eq((0..axis.input).map(Some));
        Self {
            input: axis.input,
            size: sources.len(),
            sources: (!is_own).then_some(sources),
            outputs: axis.output,
            first: window.output_truncation[0] + window.kernel.padding[0],
            stride: if axis.output > 1 { window.stride } else { 1 },
            taps: axis.kernel,
            dilation: if axis.kernel > 1 { window.kernel.dilation } else { 1 },
        }
    }

    fn is_plain(&self) -> bool {
        self.sources.is_none() && self.outputs == self.input
    }

    fn source(&self, position: usize) -> Option<usize> {
        match &self.sources {
            Some(sources) => sources.get(position).copied().flatten(),
            None => Some(position).filter(|&position| position < self.input),
        }
    }
}

pub struct Field {
    /// From the batch to the axis of a *line*.
    axes: Vec<FieldAxis>,
    /// The pixels of a line that come from the input: their indices there, and their positions.
    line: Vec<Run>,
}

impl Field {
    /// For a matmul, whose rows are its pixels.
    pub fn of_rows(rows: usize) -> Self {
        Self::with_axes(vec![FieldAxis::plain(rows)])
    }

    pub fn of_conv(shape: &ConvShape) -> Self {
        let axes =
            Vec::from_iter([FieldAxis::plain(shape.batch)].into_iter().chain(shape.axes.iter().map(FieldAxis::new)));
        match axes.iter().all(FieldAxis::is_plain) {
            true => Self::of_rows(axes.iter().map(|axis| axis.size).product()),
            false => Self::with_axes(axes),
        }
    }

    fn with_axes(axes: Vec<FieldAxis>) -> Self {
        let last = &axes[axes.len() - 1];
        let mut line = Vec::new();
        match &last.sources {
            Some(sources) => {
                let present = sources.iter().enumerate().filter_map(|(position, source)| Some((position, (*source)?)));
                present.for_each(|(position, source)| push_row(&mut line, source as isize, position));
            }
            None => line.push(Run { source: 0, source_step: 1, row: 0, row_step: 1, count: last.input }),
        }
        Self { axes, line }
    }

    fn last(&self) -> &FieldAxis {
        &self.axes[self.axes.len() - 1]
    }

    /// Whether it is the input as that stands.
    pub fn is_input(&self) -> bool {
        self.axes.iter().all(|axis| axis.sources.is_none() && axis.size == axis.input)
    }

    /// The taps along a line, and the distance between them.
    pub fn line_taps(&self) -> [usize; 2] {
        [self.last().taps, self.last().dilation]
    }

    /// Makes every window start at an even pixel, if that is possible, and says so.
    pub fn align_to_pairs(&mut self) -> bool {
        let Some(last) = self.axes.last_mut().filter(|last| (last.stride | last.first).is_multiple_of(2)) else {
            return false;
        };
        last.size = last.size.next_multiple_of(2);
        true
    }

    /// From a window's first pixel to the start of each of its lines.
    pub fn line_offsets(&self) -> Vec<usize> {
        let outer = &self.axes[..self.axes.len() - 1];
        let lines = outer.iter().fold(vec![0], |offsets, axis| {
            let taps = |offset: usize| (0..axis.taps).map(move |tap| offset * axis.size + tap * axis.dilation);
            offsets.into_iter().flat_map(taps).collect()
        });
        lines.into_iter().map(|line| line * self.last().size).collect()
    }

    /// The first pixel of the window of a result's pixel.
    fn anchor(&self, mut pixel: usize) -> usize {
        let mut anchor = 0;
        let mut pitch = 1;
        for axis in self.axes.iter().rev() {
            anchor += (axis.first + pixel % axis.outputs * axis.stride) * pitch;
            pixel /= axis.outputs;
            pitch *= axis.size;
        }
        anchor
    }

    /// The pixels that the windows of some results cover.
    pub fn covered(&self, results: &Range<usize>) -> Range<usize> {
        let reach = self.axes.iter().fold(0, |reach, axis| reach * axis.size + (axis.taps - 1) * axis.dilation);
        self.anchor(results.start)..self.anchor(results.end - 1) + reach + 1
    }

    /// Some results, with their windows' first pixels as sources. Both count from the first, and a pixel has `bytes`.
    pub fn rows(&self, results: &Range<usize>, bytes: usize) -> Vec<Run> {
        let &FieldAxis { outputs, stride, .. } = self.last();
        let origin = self.anchor(results.start);
        let of_line = |(_, own): (usize, Range<usize>)| Run {
            source: ((self.anchor(own.start) - origin) * bytes) as isize,
            source_step: (stride * bytes) as isize,
            row: own.start - results.start,
            row_step: 1,
            count: own.len(),
        };
        in_groups(results.clone(), outputs).map(of_line).collect()
    }

    /// The line of the input that a line of the field holds, unless it is padding.
    fn source_line(&self, mut line: usize) -> Option<usize> {
        let mut source = 0;
        let mut pitch = 1;
        for axis in self.axes.iter().rev().skip(1) {
            source += axis.source(line % axis.size)? * pitch;
            line /= axis.size;
            pitch *= axis.input;
        }
        Some(source)
    }

    /// Where some of its pixels come from, and the input's pixels that those are among. Both count from their starts.
    pub fn copies(&self, pixels: &Range<usize>) -> (Vec<Run>, Range<usize>) {
        let &FieldAxis { size, input, .. } = self.last();
        let mut copies = Vec::new();
        for line in pixels.start / size..pixels.end.div_ceil(size) {
            let Some(source_line) = self.source_line(line) else { continue };
            for run in &self.line {
                let start = line * size + run.row;
                let [skipped, end] = [pixels.start, pixels.end]
                    .map(|limit| limit.saturating_sub(start).div_ceil(run.row_step).min(run.count));
                if skipped < end {
                    let source = (source_line * input) as isize + run.source + skipped as isize * run.source_step;
                    let row = start + skipped * run.row_step - pixels.start;
                    copies.push(Run { source, row, count: end - skipped, ..*run });
                }
            }
        }
        let ends = copies.iter().flat_map(|run| [run.source, run.source + (run.count as isize - 1) * run.source_step]);
        let hull = ends.clone().min().zip(ends.max()).map_or(0..0, |(least, most)| least..most + 1);
        copies.iter_mut().for_each(|run| run.source -= hull.start);
        (copies, hull.start as usize..hull.end as usize)
    }
}
