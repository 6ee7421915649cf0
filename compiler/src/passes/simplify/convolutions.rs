//! Convolutions that are cheaper in another form.

use super::Site;
use crate::graph::Value;
use crate::ops::conv::{Conv, ConvShape, Geometry, PaddingMode, Pass, Transform, Window};
use crate::ops::{Primitive, replaced};

/// A result with fewer channels than this does not fill the widest vector.
const FEW_CHANNELS: usize = 16;

/// Whether most windows overhang the data in a way of their own, as with a kernel that is about as long as its signal.
/// Each pixel is then a product of one row, which waits for its weights. Multiplying up to twice as many zeros is faster.
fn is_faster_with_zeros(shape: &ConvShape) -> bool {
    /// Fewer pixels would not fill a few micro-tiles either.
    const MIN_PIXELS: usize = 24;
    let rows = shape.batch * shape.pixels(Pass::Forward);
    let taps = shape.pixels(Pass::Weights);
    if rows < MIN_PIXELS || rows > 2 * taps || shape.output_channels == 1 {
        return false;
    }
    let geometry = Geometry::forward(&shape.axes);
    2.0 * geometry.class_count() > rows as f64 && 2.0 * geometry.mean_taps() >= taps as f64
}

/// Whether zeros are all that is added to or taken from an input.
fn only_adds_zeros(input: &Transform) -> bool {
    *input == Transform { padding: input.padding, mode: PaddingMode::Zeros, ..Transform::default() }
}

/// The node's convolution and constraints, with another shape.
fn with_shape(site: &mut Site<'_>, shape: ConvShape, operands: [Value; 2]) -> Option<Value> {
    let Primitive::Conv { round, .. } = site.node.op.primitive()? else { return None };
    let mut conv = Conv::new(shape, Pass::Forward, round);
    conv.constraints = site.node.op::<Conv>()?.constraints;
    site.graph.conv(conv, operands, site.graph.dtype(site.value())).ok()
}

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
    let Primitive::Conv { shape, pass: Pass::Forward, .. } = site.node.op.primitive()? else { return None };
    let &[padded, weights] = &site.node.inputs[..] else { return None };
    let mut windows: Vec<Window> = shape.axes.iter().map(|axis| axis.window).collect();
    let mut x = padded;
    while let Some((inner, axis, zeros)) = unpadded(site, x) {
        let input = &mut windows[axis].input;
        if !only_adds_zeros(input) {
            break;
        }
        input.padding = [0, 1].map(|end| input.padding[end] + zeros[end]);
        x = inner;
    }
    (x != padded).then_some(())?;
    let shape = ConvShape::new(site.graph.shape(x), site.graph.shape(weights), shape.groups, &windows).ok()?;
    (!is_faster_with_zeros(&shape)).then_some(())?;
    with_shape(site, shape, [x, weights])
}

/// The reverse, for a kernel so long that nearly every window meets the padding.
pub fn store_padding(site: &mut Site<'_>) -> Option<Value> {
    let Primitive::Conv { shape, pass: Pass::Forward, .. } = site.node.op.primitive()? else { return None };
    let &[mut x, weights] = &site.node.inputs[..] else { return None };
    let is_free = site.node.op::<Conv>()?.constraints == <[_; 3]>::default();
    let is_plain = shape.axes.iter().all(|axis| only_adds_zeros(&axis.window.input));
    (is_free && is_plain && is_faster_with_zeros(shape)).then_some(())?;
    let mut windows = Vec::new();
    for (index, axis) in shape.axes.iter().enumerate() {
        x = site.graph.pad(x, 2 + index, axis.window.input.padding).ok()?;
        windows.push(Window { input: Transform::default(), ..axis.window });
    }
    (x != site.node.inputs[0]).then_some(())?;
    let shape = ConvShape::new(site.graph.shape(x), site.graph.shape(weights), shape.groups, &windows).ok()?;
    with_shape(site, shape, [x, weights])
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
