//! Convolutions that are cheaper in another form.

use super::Site;
use crate::graph::Value;
use crate::ops::conv::{Conv, ConvShape, PaddingMode, Pass, Transform, Window};
use crate::ops::{Primitive, replaced};

/// A result with fewer channels than this does not fill the widest vector.
const FEW_CHANNELS: usize = 16;

/// What `padded` is made of, if that is one tensor between zeros along an axis of pixels: the tensor, the index of that
/// axis among them, and the zeros at each end.
fn unpadded(site: &Site<'_>, padded: Value) -> Option<(Value, usize, [usize; 2])> {
    let node = site.producer(padded).filter(|_| site.frees(padded))?;
    let axis = node.op.joins()?;
    let position = node.inputs.iter().position(|&part| !site.graph.is_zeros(part))?;
    let ends = [&node.inputs[..position], &node.inputs[position + 1..]];
    ends[1].iter().all(|&part| site.graph.is_zeros(part)).then_some(())?;
    let zeros = ends.map(|parts| parts.iter().map(|&part| site.graph.shape(part)[axis]).sum());
    Some((node.inputs[position], axis.checked_sub(2)?, zeros))
}

/// Zeros around a convolution's input become its own padding, which costs nothing. Models from TensorFlow have such.
pub fn absorb_padding(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::Conv { shape, pass: Pass::Forward, round } = site.node.op.primitive()? else { return None };
    let &[padded, weights] = &site.node.inputs[..] else { return None };
    let mut windows: Vec<Window> = shape.axes.iter().map(|axis| axis.window).collect();
    let mut x = padded;
    while let Some((inner, axis, zeros)) = unpadded(site, x) {
        let input = &mut windows[axis].input;
        if *input != (Transform { padding: input.padding, mode: PaddingMode::Zeros, ..Transform::default() }) {
            break;
        }
        input.padding = [0, 1].map(|end| input.padding[end] + zeros[end]);
        x = inner;
    }
    (x != padded).then_some(())?;
    let shape = ConvShape::new(site.graph.shape(x), site.graph.shape(weights), shape.groups, &windows).ok()?;
    let mut conv = Conv::new(shape, Pass::Forward, round);
    conv.constraints = site.node.op::<Conv>()?.constraints;
    site.graph.conv(conv, [x, weights], site.graph.dtype(site.value())).ok()
}

/// A transposed convolution whose windows neither overlap nor leave gaps is a pointwise one that gives all pixels of a
/// window as channels, and a shuffle of those. With few channels, that fills the vectors.
pub fn transposed_by_windows(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::Conv { shape, pass: Pass::Input, round } = site.node.op.primitive()? else { return None };
    let &[x, weights] = &site.node.inputs[..] else { return None };
    let ConvShape { batch, groups: 1, input_channels: produced @ 1..FEW_CHANNELS, output_channels: summed, .. } =
        *shape
    else {
        return None;
    };
    let is_tiled = shape.axes.iter().all(|axis| {
        axis.window == Window { stride: axis.kernel, ..Window::default() } && axis.input == axis.output * axis.kernel
    });
    let window: Vec<usize> = shape.axes.iter().map(|axis| axis.kernel).collect();
    let channels = produced * window.iter().product::<usize>();
    let is_free = site.node.op::<Conv>()?.constraints == <[_; 3]>::default();
    (is_tiled && is_free && channels > produced).then_some(())?;

    let result = site.graph.ty(site.value()).clone();
    let graph = &mut *site.graph;
    let rank = window.len();
    let columns = graph.reshape(weights, &[summed, channels]).and_then(|matrix| graph.transpose(matrix)).ok()?;
    let weights = graph.reshape(columns, &[vec![channels, summed], vec![1; rank]].concat()).ok()?;
    let shape = ConvShape::new(graph.shape(x), graph.shape(weights), 1, &vec![Window::default(); rank]).ok()?;
    let windows = graph.conv(Conv::new(shape, Pass::Forward, round), [x, weights], result.dtype).ok()?;
    let field = replaced(graph.shape(x), 1, produced);
    let apart = graph.reshape(windows, &[&[batch, produced], &window[..], &field[2..]].concat()).ok()?;
    let order = Vec::from_iter([0, 1].into_iter().chain((2..2 + rank).flat_map(|axis| [axis + rank, axis])));
    graph.permute(apart, &order).and_then(|pixels| graph.reshape(pixels, &result.shape)).ok()
}
