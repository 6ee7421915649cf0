//! Padding that repeats the input's own elements.
//!
//! The forward pass and the weights' gradient read such padding through their offsets. The input's gradient is taken
//! for the padded field, and [`FoldPadding`] then adds its border to the elements that the border repeats.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::resample::{PaddedAxes, PaddedAxis};
use tilewright_runtime::{Result, fail};

use super::{Axis, channels_last};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Operator, Value, is_equal};
use crate::lower::Lowering;
use crate::passes::layout::Layouts;

/// What padding holds. The examples pad `1 2 3 4` by two at each end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum PaddingMode {
    /// `0 0 1 2 3 4 0 0`.
    #[default]
    Zeros,
    /// `3 2 1 2 3 4 3 2`. The padding must be shorter than the axis.
    Reflect,
    /// `1 1 1 2 3 4 4 4`.
    Replicate,
    /// `3 4 1 2 3 4 1 2`. The padding must not be longer than the axis.
    Circular,
}

impl PaddingMode {
    /// Fails unless an axis of `size` has the elements for this padding.
    pub(super) fn check(self, size: usize, padding: [usize; 2]) -> Result {
        let most = match self {
            Self::Zeros => usize::MAX,
            Self::Replicate if size > 0 => usize::MAX,
            Self::Reflect | Self::Replicate => size.saturating_sub(1),
            Self::Circular => size,
        };
        if padding.iter().any(|&count| count > most) {
            fail!(Graph, "{self:?} padding can add up to {most} at each end of an axis of {size}, not {padding:?}");
        }
        Ok(())
    }

    /// The element that is at `position`, which counts from the first element and lies within the checked padding.
    pub(super) fn source(self, position: isize, size: usize) -> Option<usize> {
        let last = size as isize - 1;
        let source = match self {
            _ if (0..=last).contains(&position) => position,
            Self::Zeros => return None,
            Self::Reflect => last - (last - position.abs()).abs(),
            Self::Replicate => position.clamp(0, last),
            Self::Circular => position.rem_euclid(last + 1),
        };
        Some(source as usize)
    }
}

impl Graph {
    /// Adds so many elements before and after along `axis`.
    pub fn pad_with(&mut self, value: Value, axis: usize, padding: [usize; 2], mode: PaddingMode) -> Result<Value> {
        let size = self.check_axis(value, axis)?;
        if mode == PaddingMode::Zeros {
            return self.pad(value, axis, padding);
        }
        mode.check(size, padding)?;
        let mut border = |first: isize, count: usize| {
            let source = |index: usize| mode.source(first + index as isize, size).unwrap_or(0);
            if count == 0 {
                return self.slice(value, axis, 0..0);
            }
            // The sources of one end rise or fall steadily. Only they are gathered from, so that the rest is not copied.
            let ends = [source(0), source(count - 1)];
            let start = ends[0].min(ends[1]);
            let near = self.slice(value, axis, start..ends[0].max(ends[1]) + 1)?;
            let sources = self.table(count, |index| source(index) - start)?;
            self.gather(near, axis, sources)
        };
        let [before, after] = padding.map(|count| count.min(isize::MAX as usize / 2));
        let parts = [border(-(before as isize), before)?, value, border(size as isize, after)?];
        self.concat(&parts, axis)
    }
}

/// Takes the gradient of a padded field, and gives that of the field. Nothing else reads its input.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FoldPadding(pub Vec<Axis>);

/// The padding that the gradient of an axis is taken with. Zeros need none.
fn folded(axis: &Axis) -> [usize; 2] {
    if axis.window.input.mode == PaddingMode::Zeros { [0, 0] } else { axis.window.input.padding }
}

fn interior(axis: &Axis) -> Range<usize> {
    folded(axis)[0]..folded(axis)[0] + axis.input
}

fn padded(axis: &Axis) -> PaddedAxis {
    let interior = interior(axis);
    let size = interior.end + folded(axis)[1];
    let copy = |position: usize| {
        let source = axis.window.input.mode.source(position as isize - interior.start as isize, axis.input)?;
        Some([position, interior.start + source])
    };
    PaddedAxis { size, copies: (0..interior.start).chain(interior.end..size).filter_map(copy).collect() }
}

impl Operator for FoldPadding {
    fn name(&self) -> String {
        "padding gradient".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let mut gradient = backward.seed();
        for (index, axis) in (2..).zip(&self.0) {
            gradient = backward.graph.pad_with(gradient, index, folded(axis), axis.window.input.mode)?;
        }
        Ok(vec![Some(gradient)])
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        layouts.prefer(node.outputs[0], channels_last(self.0.len() + 2));
    }

    /// Only the border is touched, and the result is a view of the interior.
    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let field = lowering.take_to_change(node.inputs[0], &channels_last(self.0.len() + 2));
        let axes = PaddedAxes(self.0.iter().map(padded).collect());
        let cycles = axes.0.iter().map(|axis| field.elements() / axis.size * axis.copies.len()).sum();
        let codelet = built_in::fold_padding(field.dtype, axes);
        let mut calls = lowering.tile_calls(self.name());
        for (tile, images) in lowering.machine.partition(&field.shape[..1], cycles) {
            calls.add(tile, &codelet, &[field.matrix_rows(&images, field.elements() / field.shape[0])]);
        }
        lowering.push(calls.task);
        let interior = (2..).zip(&self.0).fold(field, |view, (index, axis)| view.sliced(index, &interior(axis)));
        lowering.keep(node.outputs[0], interior);
        Ok(())
    }
}
