//! Windows, mel filters, and Fourier transforms as products with a table, which suits short frames.

use std::f64::consts::TAU;

use super::prelude::*;

table! {
    n;
    "HannWindow" => window(n, [0.5, 0.5, 0.0]),
    "BlackmanWindow" => window(n, [0.42, 0.5, 0.08]),
    "HammingWindow" => hamming_window(n),
    "MelWeightMatrix" => mel_weights(n),
    "DFT" => dft(n),
    "STFT" => stft(n),
}

fn hamming_window<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    if n.opset < 29 {
        return window(n, [25.0 / 46.0, 21.0 / 46.0, 0.0]);
    }
    window(n, [n.float("alpha", 0.54)?, n.float("beta", 0.46)?, 0.0])
}

/// A triangular filter for each mel band, as `[frequencies, bands]`. Its corners lie on whole frequencies.
fn mel_weights<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [bands, length, rate] = [0, 1, 2].map(|index| limits::size(n.input(index)?.integer()?.one_integer()?));
    let [bands, length, rate] = [bands?, length?, rate?];
    let hertz = |index: usize| n.input(index)?.float()?.scalar()?.numbers().map(|numbers| numbers[0]);
    let [low, high] = [hertz(3)?, hertz(4)?];
    let frequencies = length / 2 + 1;
    let frequency = |hertz: f64| ((length + 1) as f64 * hertz / rate as f64).floor();
    if !(0.0 <= low && low <= high && frequency(high) < frequencies as f64) {
        fail!(Graph, "the bands go from {low} to {high} Hz, but must rise within 0 to half of the rate {rate}");
    }
    // The mel scale is proportional to this logarithm. ONNX takes one step more than there are gaps between corners.
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).ln_1p());
    let corner = |index: usize| frequency(700.0 * (low + (high - low) * index as f64 / (bands + 2) as f64).exp_m1());
    let dtype = n.dtype("output_datatype")?.unwrap_or(DType::F32);
    let weights = n.importer.float_table(dtype, &[frequencies, bands], |position| {
        let own = (position / bands) as f64;
        let [start, peak, end] = [0, 1, 2].map(|step| corner(position % bands + step));
        match own {
            _ if own == peak => 1.0,
            _ if own <= start || own >= end => 0.0,
            _ if own < peak => (own - start) / (peak - start),
            _ => (end - own) / (end - peak),
        }
    })?;
    weights.cast(dtype)
}

fn dft<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    let axis = n.optional(2)?.map_or_else(|| n.int("axis", if n.opset < 20 { 1 } else { -2 }), Tensor::one_integer)?;
    let axis = x.axis(axis)?;
    let last = x.rank() - 2;
    let length = n.optional(1)?.map(|length| limits::size(length.one_integer()?)).transpose()?;
    fourier(x.move_axis(axis, last)?, length, n.flag("inverse", false)?, n.flag("onesided", false)?)?
        .move_axis(last, axis)
}

fn stft<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?;
    let step = limits::size(n.input(1)?.one_integer()?)?.max(1);
    let window = n.optional(2)?;
    // A real signal may lack the axis of its parts.
    let x = if x.rank() == 2 { x.unsqueeze(2)? } else { x };
    let [_, samples, _] = x.dims()?;
    let length = n
        .optional(3)?
        .map_or(Ok(window.map_or(samples, Tensor::elements)), |length| limits::size(length.one_integer()?))?;
    let count = samples.checked_sub(length).map_or(0, |room| room / step + 1);
    let frames = x
        .take(1, count * length, |position| position / length * step + position % length)?
        .regroup(1..2, &[count, length])?;
    let frames = window.map_or(Ok(frames), |window| {
        frames.zip(window.shaped(&[length])?.unsqueeze(1)?, |sample, weight| sample * weight)
    })?;
    fourier(frames, None, false, n.flag("onesided", true)?)
}

/// The window `a - b cos(t) + c cos(2 t)`, where `t` goes once around the circle.
fn window<'a>(n: &Node<'a>, [a, b, c]: [f64; 3]) -> Result<Tensor<'a>> {
    let size = limits::size(n.input(0)?.one_integer()?)?;
    let dtype = n.dtype("output_datatype")?.unwrap_or(DType::F32);
    let turn = TAU / (size as f64 - if n.flag("periodic", true)? { 0.0 } else { 1.0 });
    n.importer
        .float_table(dtype, &[size], |index| {
            a - b * (turn * index as f64).cos() + c * (2.0 * turn * index as f64).cos()
        })?
        .cast(dtype)
}

/// Transforms the last axis but one. The last has a real part, and perhaps an imaginary one.
fn fourier(x: Tensor<'_>, length: Option<usize>, is_inverse: bool, is_one_sided: bool) -> Result<Tensor<'_>> {
    let axis = x.rank() - 2;
    let parts = x.size(x.rank() - 1);
    if !matches!(parts, 1 | 2) {
        fail!(Graph, "the last axis of {} must have a real part, and perhaps an imaginary one", x.ty());
    }
    let gives_real = is_inverse && is_one_sided;
    let length = length.unwrap_or(if gives_real { 2 * x.size(axis).saturating_sub(1) } else { x.size(axis) }).max(1);
    let (inputs, outputs) = match (is_one_sided, is_inverse) {
        (true, true) => (x.size(axis).min(length / 2 + 1), [length, 1]),
        (true, false) => (x.size(axis).min(length), [length / 2 + 1, 2]),
        _ => (x.size(axis).min(length), [length, 2]),
    };
    let columns = outputs[0] * outputs[1];
    let table = x.importer.float_table(x.dtype(), &[inputs * parts, columns], |position| {
        let row = position / columns;
        let column = position % columns;
        let input = row / parts;
        let output = column / outputs[1];
        let (sin, cos) =
            (TAU * (input * output % length) as f64 / length as f64 * if is_inverse { 1.0 } else { -1.0 }).sin_cos();
        // In a one-sided spectrum, this frequency also stands for its mirror image.
        let mirrors = gives_real && input > 0 && 2 * input != length;
        let entry = [[cos, sin], [-sin, cos]][row % parts][column % outputs[1]];
        let copies = if mirrors { 2.0 } else { 1.0 };
        let divisor = if is_inverse { length as f64 } else { 1.0 };
        entry * copies / divisor
    })?;
    let rows = x.slice(axis, 0..inputs)?.widened()?.merge(axis..axis + 2)?.merge(0..axis)?;
    let sums = match x.dtype() {
        DType::F64 => super::product::product(rows, table)?,
        _ => rows.then(|graph, rows| graph.matmul(rows, table.value, DType::F32, DType::F32))?,
    };
    sums.reshape(&[&x.shape()[..axis], &outputs].concat())?.cast(x.dtype())
}
