//! The parameters of a convolution or a pooling along one axis, and which elements they bring together.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};

use super::PaddingMode;

/// What is done to one axis of the input or the kernel, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transform {
    /// Elements dropped at each end.
    pub truncation: [usize; 2],
    /// One more than the zeros put between neighbours.
    pub dilation: usize,
    /// Elements added at each end.
    pub padding: [usize; 2],
    /// What those hold. For a kernel, they are zeros.
    #[serde(default)]
    pub mode: PaddingMode,
    /// Whether the result is reversed.
    pub flip: bool,
}

impl Default for Transform {
    fn default() -> Self {
        Self { truncation: [0; 2], dilation: 1, padding: [0; 2], mode: PaddingMode::Zeros, flip: false }
    }
}

/// One spatial axis: the transformed input and kernel are correlated, and the result is truncated, strided and padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// For the input.
    pub input: Transform,
    /// For the kernel.
    pub kernel: Transform,
    /// Results dropped at each end.
    pub output_truncation: [usize; 2],
    /// The distance between the results that are kept.
    pub stride: usize,
    /// Zeros added at each end of those.
    pub output_padding: [usize; 2],
}

impl Default for Window {
    fn default() -> Self {
        let (input, kernel) = Default::default();
        Self { input, kernel, output_truncation: [0; 2], stride: 1, output_padding: [0; 2] }
    }
}

/// Sizes stay below this, so that arithmetic on positions cannot overflow.
const MAX_SIZE: u128 = crate::graph::MAX_ELEMENTS as u128 + 1;

fn both([lower, upper]: [usize; 2]) -> u128 {
    lower as u128 + upper as u128
}

impl Transform {
    /// The size after the transform.
    fn size(&self, what: &str, size: usize) -> Result<usize> {
        let Some(kept) = (size as u128).checked_sub(both(self.truncation)) else {
            fail!(Graph, "the {what}'s truncation {:?} is more than its size, {size}", self.truncation);
        };
        if self.dilation == 0 {
            fail!(Graph, "the {what}'s dilation is 0, and must be at least 1");
        }
        if self.mode != PaddingMode::Zeros && (self.dilation, self.truncation) != (1, [0, 0]) {
            fail!(Graph, "{:?} padding needs an {what} that is neither dilated nor truncated", self.mode);
        }
        self.mode.check(size, self.padding)?;
        match both(self.padding) + if kept == 0 { 0 } else { (kept - 1) * self.dilation as u128 + 1 } {
            size if size < MAX_SIZE => Ok(size as usize),
            size => fail!(OutOfMemory, "the {what} has {size} elements along one axis after dilation and padding"),
        }
    }

    /// Where element `index` goes.
    fn position(&self, index: usize, transformed: usize) -> usize {
        let position = (index - self.truncation[0]) * self.dilation + self.padding[0];
        if self.flip { transformed - 1 - position } else { position }
    }

    /// The element that is at `position`, unless a zero is.
    fn index(&self, position: usize, size: usize, transformed: usize) -> Option<usize> {
        let position = if self.flip { transformed - 1 - position } else { position };
        if self.mode != PaddingMode::Zeros {
            return self.mode.source(position as isize - self.padding[0] as isize, size);
        }
        let position = position.checked_sub(self.padding[0])?;
        let index = position / self.dilation + self.truncation[0];
        (position.is_multiple_of(self.dilation) && index < size - self.truncation[1]).then_some(index)
    }
}

/// A window with its checked sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Axis {
    /// The parameters.
    pub window: Window,
    /// The size of the input.
    pub input: usize,
    /// The size of the kernel.
    pub kernel: usize,
    /// The size of the result.
    pub output: usize,
    transformed: [usize; 2],
    /// The padding that the input holds already, and that is therefore not the window's.
    #[serde(default)]
    held_padding: [usize; 2],
}

/// Which elements of an [`Axis`] meet. With `i`, `o` and `t` counted from the starts of `inputs`, `outputs` and `taps`,
/// they are the solutions of `input_step * i = shift + stride * o + tap_step * t`.
pub(super) struct Relation {
    /// The input's elements that are not truncated.
    pub inputs: Range<usize>,
    /// The outputs that are not padding.
    pub outputs: Range<usize>,
    /// The kernel's elements that are not truncated.
    pub taps: Range<usize>,
    pub input_step: isize,
    pub shift: isize,
    pub stride: isize,
    pub tap_step: isize,
}

impl Axis {
    /// Checks the parameters.
    pub fn new(mut window: Window, input: usize, kernel: usize) -> Result<Self> {
        if window.input.padding == [0, 0] {
            window.input.mode = PaddingMode::Zeros;
        }
        let transformed = [window.input.size("input", input)?, window.kernel.size("kernel", kernel)?];
        let [field, span] = transformed;
        if span == 0 {
            fail!(Graph, "the kernel is empty along one axis");
        }
        if field < span {
            fail!(Graph, "the input has {field} elements with its padding, but the kernel spans {span}");
        }
        if window.stride == 0 {
            fail!(Graph, "the stride is 0, and must be at least 1");
        }
        let full = field - span + 1;
        let Some(kept) = (full as u128).checked_sub(both(window.output_truncation)) else {
            fail!(Graph, "the output's truncation {:?} is more than its size, {full}", window.output_truncation);
        };
        match kept.div_ceil(window.stride as u128) + both(window.output_padding) {
            output if output < MAX_SIZE => {
                Ok(Self { window, input, kernel, output: output as usize, transformed, held_padding: [0; 2] })
            }
            output => fail!(OutOfMemory, "the output has {output} elements along one axis"),
        }
    }

    /// The same axis with an input that holds its padding, unless that is zeros.
    pub(super) fn over_padded_field(&self) -> Self {
        let Transform { padding, mode, .. } = self.window.input;
        if mode == PaddingMode::Zeros {
            return *self;
        }
        let input = Transform { padding: [0; 2], mode: PaddingMode::Zeros, ..self.window.input };
        Self { window: Window { input, ..self.window }, input: self.transformed[0], held_padding: padding, ..*self }
    }

    /// The padding at each end of the layer's own input.
    pub(super) fn layer_padding(&self) -> [usize; 2] {
        [0, 1].map(|end| self.window.input.padding[end] + self.held_padding[end])
    }

    /// The input index that an index in the padding stands for, if it does not hold a zero. Both count from the input's
    /// first element.
    pub(super) fn repeated(&self, index: isize) -> Option<usize> {
        let Transform { padding: [before, after], mode, .. } = self.window.input;
        (-(before as isize)..(self.input + after) as isize).contains(&index).then(|| mode.source(index, self.input))?
    }

    /// If every output meets every kernel element, padding aside: the input index that output 0 and kernel element 0
    /// meet, and how far it moves with the next of each.
    pub(crate) fn lattice(&self) -> Option<[isize; 3]> {
        let Window { input, kernel, output_truncation, stride, output_padding } = self.window;
        let is_whole = [input.truncation, kernel.truncation, output_truncation, output_padding] == [[0; 2]; 4];
        let index = |position: usize| {
            let position = position as isize;
            (if input.flip { self.transformed[0] as isize - 1 - position } else { position })
                - input.padding[0] as isize
        };
        (is_whole && stride == 1 && input.dilation == 1 && self.kernel > 1).then(|| {
            let [first, second] = [0, 1].map(|tap| kernel.position(tap, self.transformed[1]));
            [index(first), index(first + 1) - index(first), index(second) - index(first)]
        })
    }

    /// The input's index at each position of the transformed input, unless that holds a zero.
    pub(crate) fn field(&self) -> Vec<Option<usize>> {
        let size = self.transformed[0];
        (0..size).map(|position| self.window.input.index(position, self.input, size)).collect()
    }

    /// The window as one linear equation.
    pub(super) fn relation(&self) -> Relation {
        let Window { input, kernel, output_truncation, stride, output_padding } = self.window;
        let inputs = input.truncation[0]..self.input - input.truncation[1];
        let outputs = output_padding[0]..self.output - output_padding[1];
        let taps = kernel.truncation[0]..self.kernel - kernel.truncation[1];
        // Only a step between two elements is bounded by the sizes. With fewer elements, any step will do.
        let step = |range: &Range<usize>, step: usize, is_flipped: bool| match range.len() {
            0 | 1 => 1,
            _ if is_flipped => -(step as isize),
            _ => step as isize,
        };
        let shift = if inputs.is_empty() || taps.is_empty() {
            0
        } else {
            let first_tap = output_truncation[0] + kernel.position(taps.start, self.transformed[1]);
            first_tap as isize - input.position(inputs.start, self.transformed[0]) as isize
        };
        Relation {
            input_step: step(&inputs, input.dilation, input.flip),
            shift,
            stride: step(&outputs, stride, false),
            tap_step: step(&taps, kernel.dilation, kernel.flip),
            inputs,
            outputs,
            taps,
        }
    }

    /// Each kernel index, in rising order, with the input index that it meets at an output index.
    pub(crate) fn taps(&self, output: usize) -> impl Iterator<Item = (usize, usize)> {
        let Window { input, kernel, output_truncation, stride, output_padding } = self.window;
        let start = output.checked_sub(output_padding[0]).filter(|_| output < self.output - output_padding[1]);
        let indices = if start.is_some() { kernel.truncation[0]..self.kernel - kernel.truncation[1] } else { 0..0 };
        let start = start.unwrap_or(0) * stride + output_truncation[0];
        indices.filter_map(move |tap| {
            Some((
                tap,
                input.index(start + kernel.position(tap, self.transformed[1]), self.input, self.transformed[0])?,
            ))
        })
    }
}
