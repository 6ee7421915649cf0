//! Resizing and adaptive pooling. Each result is a weighted sum of sources, with weights for each axis apart.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::resample::{Lines, Term};
use tilewright_runtime::{Result, fail};

use super::conv::{Window, channels_last};
use super::{Operator, Primitive};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::Lowering;
use crate::passes::layout::Layouts;

/// The terms of each axis are listed while a graph is compiled, so its size is limited.
const MAX_SIZE: usize = 1 << 26;

/// How a resized tensor is computed from its source, along each spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Interpolation {
    /// Result `i` is source `floor(i × from / to)`. It is PyTorch's `nearest`.
    Nearest,
    /// Between the two nearest sources, where the outer edges of the first and the last pixels coincide. It is PyTorch's
    /// `linear`, `bilinear` or `trilinear`.
    Linear,
    /// As `Linear`, where the centres of the first and the last pixels coincide. It is PyTorch's `align_corners=True`.
    LinearAligned,
    /// The mean of the sources that a result overlaps. It is PyTorch's `area`, and adaptive average pooling.
    Area,
}

/// The sources that result `index` of `to` overlaps.
fn overlapped(index: usize, from: usize, to: usize) -> Range<usize> {
    let [index, from, to] = [index, from, to].map(|size| size as u64);
    (index * from / to) as usize..((index + 1) * from).div_ceil(to) as usize
}

impl Interpolation {
    /// For each of `to` results, the positions among `from` sources that it sums, with their weights.
    pub fn terms(self, from: usize, to: usize) -> Vec<Vec<Term>> {
        let between = |position: f64| {
            let position = position.clamp(0.0, (from - 1) as f64);
            let (offset, weight) = (position as usize, position.fract() as f32);
            let both = [Term { offset, weight: 1.0 - weight }, Term { offset: offset + 1, weight }];
            both.into_iter().filter(|term| term.weight > 0.0).collect()
        };
        let of_result = |index: usize| match self {
            // PyTorch rounds the ratio to `f32`, which decides the sources of some results.
            Self::Nearest => between(f64::from(index as f32 * (from as f32 / to as f32)).floor()),
            Self::Linear => between((index as f64 + 0.5) * from as f64 / to as f64 - 0.5),
            Self::LinearAligned => between(index as f64 * (from - 1) as f64 / (to - 1).max(1) as f64),
            Self::Area => {
                let window = overlapped(index, from, to);
                window.clone().map(|offset| Term { offset, weight: (window.len() as f32).recip() }).collect()
            }
        };
        (0..to).map(of_result).collect()
    }
}

/// Resizes the spatial axes of its input to those of its result. A gradient applies the transposed weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Resample {
    interpolation: Interpolation,
    is_gradient: bool,
}

impl Graph {
    fn check_field(&self, value: Value, field: &[usize]) -> Result {
        self.check_float(value)?;
        let shape = self.shape(value);
        if field.is_empty() || shape.len() != field.len() + 2 {
            fail!(Graph, "it needs a size for each axis of {shape:?} after the batch and the channels, not {field:?}");
        }
        if shape[2..].iter().chain(field).any(|size| !(1..=MAX_SIZE).contains(size)) {
            fail!(Graph, "it goes from {:?} to {field:?}, but each size must be from 1 to {MAX_SIZE}", &shape[2..]);
        }
        Ok(())
    }

    /// Gives the spatial axes of `[batch, channels, …]` the sizes `field`.
    pub fn resize(&mut self, value: Value, field: &[usize], interpolation: Interpolation) -> Result<Value> {
        self.check_field(value, field)?;
        let Type { dtype, shape } = self.ty(value).clone();
        let resized = [&shape[..2], field].concat();
        if resized == shape {
            return Ok(value);
        }
        if interpolation == Interpolation::Area && field.iter().all(|&size| size == 1) {
            let mean = self.mean(value, &Vec::from_iter(2..shape.len()), dtype)?;
            return self.reshape(mean, &resized);
        }
        self.apply(Resample { interpolation, is_gradient: false }, &[value], Type::new(dtype, &resized))
    }

    /// The largest of the sources that each result overlaps.
    pub fn adaptive_max_pool(&mut self, mut value: Value, field: &[usize]) -> Result<Value> {
        self.check_field(value, field)?;
        let mut kernel = Vec::new();
        for (axis, &to) in (2..).zip(field) {
            let from = self.shape(value)[axis];
            let size = (0..to).map(|index| overlapped(index, from, to).len()).max().unwrap_or(1);
            // The windows are laid side by side. A short one repeats its last element, which then cannot win.
            if size * to != from {
                let sources = self.table(size * to, |position| {
                    let window = overlapped(position / size, from, to);
                    (window.start + position % size).min(window.end - 1)
                })?;
                value = self.gather(value, axis, sources)?;
            }
            kernel.push(size);
        }
        let windows = Vec::from_iter(kernel.iter().map(|&stride| Window { stride, ..Window::default() }));
        self.max_pool(value, &kernel, &windows)
    }
}

impl Resample {
    /// The terms of each result along one axis, for sources that lie `stride` apart.
    fn terms(&self, sources: usize, results: usize, stride: usize) -> Vec<Vec<Term>> {
        let mut all = vec![Vec::new(); results];
        let (from, to) = if self.is_gradient { (results, sources) } else { (sources, results) };
        for (index, terms) in self.interpolation.terms(from, to).into_iter().enumerate() {
            for Term { offset, weight } in terms {
                let (result, source) = if self.is_gradient { (offset, index) } else { (index, offset) };
                all[result].push(Term { offset: source * stride, weight });
            }
        }
        all
    }
}

impl Operator for Resample {
    fn name(&self) -> String {
        if self.is_gradient { "resize gradient" } else { "resize" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        (!self.is_gradient).then_some(Primitive::Resize(self.interpolation))
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let seed = backward.seed();
        let ty = Type::new(backward.graph.dtype(seed), backward.graph.shape(backward.node.inputs[0]));
        Ok(vec![Some(backward.graph.apply(Self { is_gradient: !self.is_gradient, ..*self }, &[seed], ty)?)])
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        for &value in node.inputs.iter().chain(&node.outputs) {
            layouts.prefer(value, channels_last(layouts.shape(value).len()));
        }
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = channels_last(lowering.graph.shape(node.inputs[0]).len());
        // The terms hold offsets, so a slice with gaps is read in place.
        let source = match lowering.view_of(node.inputs[0]) {
            view if view.strides[1] == 1 || view.shape[1] == 1 => view.clone(),
            _ => lowering.dense(node.inputs[0], &order),
        };
        let target = lowering.output(node.outputs[0], &order);
        let (channels, last) = (target.shape[1], order.len() - 1);
        let along = |axis: usize| self.terms(source.shape[axis], target.shape[axis], source.strides[axis]);
        let columns: Arc<[Vec<Term>]> = along(last).into();
        let of_sample = |sample: usize| vec![Term { offset: sample * source.strides[0], weight: 1.0 }];
        let mut lines = Vec::from_iter((0..target.shape[0]).map(of_sample));
        for inner in (2..last).map(along) {
            lines = lines.iter().flat_map(|outer| inner.iter().map(|inner| every_pair(outer, inner))).collect();
        }

        let count = |all: &[Vec<Term>]| all.iter().map(Vec::len).sum::<usize>();
        let cycles = count(&lines) * count(&columns) * (2 + channels.div_ceil(lowering.machine.lanes()));
        let line_length = source.strides[last] * (source.shape[last] - 1) + channels;
        let sizes = super::without(&target.shape[..last], 1);
        let mut calls = lowering.tile_calls(self.name());
        for (tile, own) in lowering.machine.partition(&sizes, cycles) {
            let pixels = own.start * columns.len()..own.end * columns.len();
            let mut lines = lines[own].to_vec();
            let offsets = || lines.iter().flatten().map(|term| term.offset);
            let read = offsets().min().unwrap_or(0)..offsets().max().map_or(0, |last| last + line_length);
            lines.iter_mut().flatten().for_each(|term| term.offset -= read.start);
            let codelet = built_in::resample(target.dtype, Lines { lines, columns: columns.clone() });
            calls.add(tile, &codelet, &[source.one_row(&read), target.matrix_rows(&pixels, channels)]);
        }
        lowering.push(calls.task);
        Ok(())
    }
}

/// The terms of two axes taken as one.
fn every_pair(outer: &[Term], inner: &[Term]) -> Vec<Term> {
    let both = |a: &Term, b: &Term| Term { offset: a.offset + b.offset, weight: a.weight * b.weight };
    outer.iter().flat_map(|a| inner.iter().map(move |b| both(a, b))).collect()
}
