//! Convolutions, and the attributes that pooling shares with them.

use std::ops::Range;

use tilewright_compiler::ops::conv::{Conv, ConvShape, Method, Pass, Window};

use super::integer::dequantised_conv;
use super::prelude::*;
use super::product::{rounding, summed_as};
use super::scatter::scatter;

table! {
    n;
    "Conv" => conv(n),
    "ConvTranspose" => transposed(n),
    "CausalConvWithState" => causal(n),
    "Col2Im" => columns_to_image(n),
}

pub(super) fn conv<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, weights] = n.alike()?;
    let groups = n.count("group", Some(1))?;
    let windows = windows(n, x, weights)?;
    match dequantised_conv([x, weights], n.optional(2)?, groups, &windows)? {
        Some(y) => Ok(y),
        None => with_bias(n, convolve(x, weights, groups, &windows, rounding(x), None)?, 2),
    }
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Sliding {
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

/// Reads an attribute of `count` integers, each at least `least`. That is also their default.
pub(super) fn per_axis(n: &Node<'_>, name: &str, count: usize, least: i64) -> Result<Vec<usize>> {
    let numbers = n.ints(name)?.filter(|numbers| !numbers.is_empty()).unwrap_or(vec![least; count]);
    if numbers.len() != count || numbers.iter().any(|&number| number < least || number > limits::TABLE as i64) {
        fail!(Graph, "`{name}` is {numbers:?}, but must be {count} numbers from {least} to {}", limits::TABLE);
    }
    limits::sizes(&numbers)
}

pub(super) fn auto_pad(n: &Node<'_>) -> Result<&'static str> {
    n.choice("auto_pad", &["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
}

impl Sliding {
    /// From a node's strides, dilations and padding.
    pub fn all(n: &Node<'_>, field: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let rank = field.len();
        let mode = auto_pad(n)?;
        if kernel.len() != rank || kernel.contains(&0) {
            fail!(Graph, "the kernel {kernel:?} must have a size above 0 for each axis of the field {field:?}");
        }
        limits::table(kernel)?;
        let strides = per_axis(n, "strides", rank, 1)?;
        let dilations = per_axis(n, "dilations", rank, 1)?;
        let pads = per_axis(n, "pads", 2 * rank, 0)?;
        let along = |axis: usize| {
            let own = Self {
                size: field[axis],
                kernel: kernel[axis],
                stride: strides[axis],
                dilation: dilations[axis],
                pads: [0; 2],
            };
            let total =
                (own.size.div_ceil(own.stride).saturating_sub(1) * own.stride + own.span()).saturating_sub(own.size);
            let pads = match mode {
                "SAME_UPPER" => [total / 2, total - total / 2],
                "SAME_LOWER" => [total - total / 2, total / 2],
                "VALID" => [0; 2],
                _ => [pads[axis], pads[rank + axis]],
            };
            limits::check_edges((pads[0] + pads[1]).div_ceil(own.stride), own.kernel)?;
            Ok(Self { pads, ..own })
        };
        (0..rank).map(along).collect()
    }

    pub fn span(self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The distance from the first start of the window to the last that fits in the padded input.
    pub fn room(self) -> Result<usize> {
        match self.size + self.pads[0] + self.pads[1] {
            padded if padded >= self.span() => Ok(padded - self.span()),
            padded => {
                fail!(Graph, "the input has {padded} elements with its padding, but the kernel spans {}", self.span())
            }
        }
    }

    /// The position in the input that a tap of a window meets. It may lie in the padding.
    pub fn source(self, window: usize, tap: usize) -> i64 {
        (window * self.stride + tap * self.dilation) as i64 - self.pads[0] as i64
    }

    /// The taps of a window whose sources lie within `bounds`.
    pub fn taps_within(self, window: usize, bounds: Range<i64>) -> Range<usize> {
        let below = |limit: i64| {
            let distance = (limit - self.source(window, 0)).max(0) as usize;
            distance.div_ceil(self.dilation).min(self.kernel)
        };
        below(bounds.start)..below(bounds.end)
    }

    /// Among the first `count` windows, those whose sources all lie within `bounds`.
    pub fn windows_within(self, count: usize, bounds: Range<i64>) -> Range<usize> {
        let below = |tap: usize, limit: i64| {
            let distance = (limit - self.source(0, tap)).max(0) as usize;
            distance.div_ceil(self.stride).min(count)
        };
        let start = below(0, bounds.start);
        start..below(self.kernel - 1, bounds.end).max(start)
    }

    pub fn window(self) -> Window {
        let mut window = Window { stride: self.stride, ..Window::default() };
        window.input.padding = self.pads;
        window.kernel.dilation = self.dilation;
        window
    }
}

pub(super) fn kernel_of(n: &Node<'_>, weights: Tensor<'_>) -> Result<Vec<usize>> {
    let kernel = weights.at_least(3)?.shape().split_off(2);
    match n.ints("kernel_shape")? {
        Some(given) if limits::sizes(&given)? != kernel => {
            fail!(Graph, "`kernel_shape` is {given:?}, but the weights are {}", weights.ty())
        }
        _ => Ok(kernel),
    }
}

pub(super) fn windows(n: &Node<'_>, x: Tensor<'_>, weights: Tensor<'_>) -> Result<Vec<Window>> {
    Ok(Sliding::all(n, &x.at_least(3)?.shape()[2..], &kernel_of(n, weights)?)?
        .into_iter()
        .map(Sliding::window)
        .collect())
}

/// The sums, in the type that [`summed_as`] gives.
pub(super) fn convolve<'a>(
    x: Tensor<'a>,
    weights: Tensor<'a>,
    groups: usize,
    windows: &[Window],
    round: DType,
    method: Option<Method>,
) -> Result<Tensor<'a>> {
    let shape = ConvShape::new(&x.shape(), &weights.shape(), groups, windows)?;
    if x.dtype().is_wide() {
        return convolve_wide(shape, false, x, weights);
    }
    let mut conv = Conv::new(shape, Pass::Forward, round);
    conv.constraints[0].method = method;
    x.then(|graph, x| graph.conv(conv, [x, weights.value], DType::F32))
}

/// For `f64` and integers.
fn convolve_wide<'a>(shape: ConvShape, is_transposed: bool, x: Tensor<'a>, weights: Tensor<'a>) -> Result<Tensor<'a>> {
    let dtype = summed_as(x.dtype());
    let weights = weights.cast(dtype)?.value;
    x.cast(dtype)?.then(|graph, x| graph.wide_conv(shape, is_transposed, x, weights))
}

pub(super) fn with_bias<'a>(n: &Node<'a>, sums: Tensor<'a>, index: usize) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let Some(bias) = n.optional(index)? else { return sums.cast(x.dtype()) };
    map([sums, bias.like(x)?.shaped(&[sums.size(1)])?.widened()?.along(1, sums.rank())?], x.dtype(), |[sum, bias]| {
        sum + bias
    })
}

/// `ConvTranspose` is the input's gradient of the convolution that has the same attributes.
fn transposed<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, weights] = n.alike()?;
    let groups = n.count("group", Some(1))?;
    let mode = auto_pad(n)?;
    let axes = Sliding::all(n, &x.at_least(3)?.shape()[2..], &kernel_of(n, weights)?)?;
    let extra = per_axis(n, "output_padding", axes.len(), 0)?;
    let wanted = limits::sizes(&n.ints("output_shape")?.unwrap_or_default())?;
    let mut shape = vec![x.size(0), weights.size(1).saturating_mul(groups)];
    let mut windows = Vec::new();
    for (index, axis) in axes.iter().enumerate() {
        let full = axis.size.saturating_sub(1) * axis.stride + axis.span() + extra[index];
        let given = (wanted.len() + index).checked_sub(axes.len()).map(|index| wanted[index]);
        let given = given.or(mode.starts_with("SAME").then_some(axis.size * axis.stride));
        let size = given.unwrap_or(full.saturating_sub(axis.pads[0] + axis.pads[1]));
        let total = full.saturating_sub(size);
        let before = if given.is_none() {
            axis.pads[0].min(total)
        } else if mode == "SAME_UPPER" {
            total / 2
        } else {
            total - total / 2
        };
        let mut window = Sliding { pads: [before, total - before], ..*axis }.window();
        window.input.truncation[1] = size.saturating_sub(full);
        window.output_truncation[1] = extra[index];
        // Each position of the result meets one in `stride` of the kernel's taps.
        limits::check_edges(axis.kernel.div_ceil(axis.stride), axis.kernel)?;
        shape.push(size);
        windows.push(window);
    }
    limits::check_shape(&shape)?;
    let shape = ConvShape::new(&shape, &weights.shape(), groups, &windows)?;
    if x.dtype().is_wide() {
        return with_bias(n, convolve_wide(shape, true, x, weights)?, 2);
    }
    let conv = Conv::new(shape, Pass::Input, rounding(x));
    with_bias(n, x.then(|graph, x| graph.conv(conv, [x, weights.value], DType::F32))?, 2)
}

fn causal<'a>(n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
    let [x, weights] = n.alike()?;
    let dilation = n.count("dilation", Some(1))?;
    let [batch, channels, length] = x.dims()?;
    let [_, _, kernel] = weights.dims()?;
    let history = limits::table(&[kernel.saturating_sub(1), dilation])?;
    let past = n.optional(3)?.map_or_else(
        || n.importer.full(x.dtype(), &[batch, channels, history], 0.0),
        |past| past.shaped(&[batch, channels, history]),
    )?;
    let all = n.importer.concat(&[past, x], 2)?;
    let window = Sliding { size: length, kernel, stride: 1, dilation, pads: [0; 2] }.window();
    let mut y =
        if length == 0 { x } else { with_bias(n, convolve(all, weights, channels, &[window], rounding(x), None)?, 2)? };
    if n.choice("activation", &["none", "silu", "swish"])? != "none" {
        y = y.map(|y| y.swish(1.0))?;
    }
    Ok(vec![y, all.slice(2, length..length + history)?])
}

fn columns_to_image<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let field = limits::sizes(&n.input(1)?.integers()?)?;
    let kernel = limits::sizes(&n.input(2)?.integers()?)?;
    limits::check_shape(&field)?;
    let axes = Sliding::all(n, &field, &kernel)?;
    let counts: Vec<usize> = axes.iter().map(|axis| Ok(axis.room()? / axis.stride + 1)).collect::<Result<_>>()?;
    let taps = limits::product(&kernel);
    let blocks = limits::product(&counts);
    let pixels = limits::product(&field);
    let [batch, rows, _] = x.dims()?;
    let columns = x
        .shaped(&[batch, rows, blocks])?
        .reshape(&[batch, rows / taps, taps.saturating_mul(blocks)])?
        .move_axis(2, 0)?;
    // What falls into the padding goes to one spare pixel.
    let positions = n.importer.table(&[columns.size(0)], |column| {
        let mut tap = column / blocks;
        let mut block = column % blocks;
        let mut position = 0;
        let mut pitch = 1;
        for (axis, count) in axes.iter().zip(&counts).rev() {
            let source = axis.source(block % count, tap % axis.kernel);
            if !(0..axis.size as i64).contains(&source) {
                return pixels as i64;
            }
            tap /= axis.kernel;
            block /= count;
            position += source * pitch;
            pitch *= axis.size as i64;
        }
        position
    })?;
    let image =
        scatter(n.importer.full(x.dtype(), &[pixels + 1, batch, rows / taps], 0.0)?, 1, positions, columns, "add")?;
    image.slice(0, 0..pixels)?.move_axis(0, 2)?.regroup(2..3, &field)
}
