//! Convolutions, pooling and resizing. What ONNX has no attribute for is done to the operands or the result.

use tilewright_compiler::ops::Interpolation;
use tilewright_compiler::ops::conv::{Axis, ConvShape, PaddingMode, Pass, Transform, Window};
use tilewright_runtime::{Result, fail};

use super::writer::{Wire, Writer, int, ints, text};
use crate::proto::Attribute;

/// Whether ONNX's attributes can express the window: they have a stride, the input's padding and the kernel's dilation.
pub fn is_plain(window: Window) -> bool {
    let input = Transform { padding: window.input.padding, ..Transform::default() };
    let kernel = Transform { dilation: window.kernel.dilation, ..Transform::default() };
    window == Window { input, kernel, stride: window.stride, ..Window::default() }
}

pub fn attributes(windows: &[Window]) -> Vec<Attribute> {
    vec![
        ints("strides", windows.iter().map(|window| window.stride)),
        ints("dilations", windows.iter().map(|window| window.kernel.dilation)),
        ints("pads", (0..2).flat_map(|end| windows.iter().map(move |window| window.input.padding[end]))),
    ]
}

pub fn max_pool(w: &Writer, x: Wire, axes: &[Axis]) -> Result<Wire> {
    let windows: Vec<Window> = axes.iter().map(|axis| axis.window).collect();
    if !windows.iter().copied().all(is_plain) {
        fail!(Graph, "only a stride, padding and a dilated window can be exported");
    }
    Ok(w.op_with(
        "MaxPool",
        &[x],
        [attributes(&windows), vec![ints("kernel_shape", axes.iter().map(|axis| axis.kernel))]].concat(),
    ))
}

pub fn resize(w: &Writer, mut x: Wire, from: &[usize], to: &[usize], interpolation: Interpolation) -> Wire {
    let coordinates = match interpolation {
        Interpolation::Linear => Some("half_pixel"),
        Interpolation::LinearAligned => Some("align_corners"),
        _ => None,
    };
    if let Some(coordinates) = coordinates {
        let attributes = [text("mode", "linear"), text("coordinate_transformation_mode", coordinates)];
        let nothing = w.constant::<f32>(&[0], &[]);
        return w.op_with("Resize", &[x, nothing, nothing, w.sizes(to)], attributes);
    }
    // Runtimes differ in how they round to the nearest source, and ONNX has no adaptive pooling. So the terms are listed.
    for axis in (2..to.len()).filter(|&axis| from[axis] != to[axis]) {
        let terms = interpolation.terms(from[axis], to[axis]);
        let weights_shape = [&to[axis..=axis], &vec![1; to.len() - axis - 1]].concat();
        let term = |index: usize| {
            let sources = Vec::from_iter(terms.iter().map(|own| own[index.min(own.len() - 1)].offset));
            let weights = Vec::from_iter(terms.iter().map(|own| own.get(index).map_or(0.0, |term| term.weight)));
            let picked = w.op_with("Gather", &[x, w.sizes(&sources)], [int("axis", axis)]);
            w.op("Mul", &[picked, w.constant(&weights_shape, &weights)])
        };
        x = w.op("Sum", &Vec::from_iter((0..terms.iter().map(Vec::len).max().unwrap_or(0)).map(term)));
    }
    x
}

/// Applies a transform to one axis, and notes the new size in `shape`.
fn transformed(
    w: &Writer,
    x: Wire,
    shape: &mut [usize],
    axis: usize,
    Transform { truncation, dilation, padding, mode, flip }: Transform,
) -> Wire {
    let kept = shape[axis] - truncation[0] - truncation[1];
    let mut x = w.slice(x, axis, [truncation[0] as i64, (truncation[0] + kept) as i64, 1]);
    shape[axis] = kept * dilation;
    if dilation > 1 {
        let spread = w.pad(w.op("Unsqueeze", &[x, w.sizes(&[axis + 1])]), axis + 1, [0, dilation - 1]);
        x = w.slice(w.reshape(spread, shape), axis, [0, 1 - dilation as i64, 1]);
    }
    shape[axis] = shape[axis].saturating_sub(dilation - 1) + padding[0] + padding[1];
    let name = match mode {
        PaddingMode::Reflect => "reflect",
        PaddingMode::Replicate => "edge",
        PaddingMode::Circular => "wrap",
        _ => "constant",
    };
    x = w.pad_as(x, axis, padding, name);
    if flip { w.slice(x, axis, [-1, i64::MIN, -1]) } else { x }
}

pub fn conv(w: &Writer, [mut x, mut weights]: [Wire; 2], shape: &ConvShape, pass: Pass) -> Result<Wire> {
    if pass != Pass::Forward {
        return transposed(w, [x, weights], shape, pass);
    }
    let mut input_shape = shape.result(Pass::Input);
    let mut weights_shape = shape.result(Pass::Weights);
    let mut windows = Vec::new();
    for (axis, &Axis { window, .. }) in (2..).zip(&shape.axes) {
        if !is_plain(window) {
            x = transformed(w, x, &mut input_shape, axis, window.input);
            weights = transformed(w, weights, &mut weights_shape, axis, window.kernel);
        }
        windows.push(if is_plain(window) { window } else { Window::default() });
    }
    let mut y = w.op_with("Conv", &[x, weights], [attributes(&windows), vec![int("group", shape.groups)]].concat());
    for (axis, &Axis { window, .. }) in (2..).zip(&shape.axes).filter(|(_, axis)| !is_plain(axis.window)) {
        let end = input_shape[axis] + 1 - weights_shape[axis] - window.output_truncation[1];
        y = w.pad(
            w.slice(y, axis, [window.output_truncation[0], end, window.stride].map(|number| number as i64)),
            axis,
            window.output_padding,
        );
    }
    Ok(y)
}

fn transposed(w: &Writer, operands: [Wire; 2], shape: &ConvShape, pass: Pass) -> Result<Wire> {
    let mut windows = Vec::new();
    let mut zeros = Vec::new();
    for &Axis { mut window, input, kernel, output, .. } in &shape.axes {
        let reached = input - std::mem::take(&mut window.input.truncation[1]);
        let before = window.input.padding[0];
        window.output_truncation[1] = 0;
        if pass != Pass::Input || !is_plain(window) {
            fail!(
                Graph,
                "of a convolution's gradients, only the input's can be exported, with a stride, padding and a dilated kernel"
            );
        }
        let size = (output.saturating_sub(1) * window.stride + (kernel - 1) * window.kernel.dilation + 1)
            .saturating_sub(before);
        window.input.padding[1] = size.saturating_sub(reached);
        windows.push(window);
        zeros.push(input - size.min(reached));
    }
    let y = w.op_with("ConvTranspose", &operands, [attributes(&windows), vec![int("group", shape.groups)]].concat());
    Ok((2..).zip(zeros).fold(y, |y, (axis, count)| w.pad(y, axis, [0, count])))
}
