//! Resizing, one axis at a time, with positions and weights that are worked out at compile time.

use super::prelude::*;
use super::shape::listed_axes;

table! {
    n;
    "Resize" | "Upsample" => resize(n),
}

/// A fraction with a larger denominator is no simpler than the `f32` itself.
const MAX_DENOMINATOR: f64 = (1 << f32::MANTISSA_DIGITS) as f64;

/// The weight of a sample at this distance, in Keys' cubic convolution.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        x if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a,
        _ => 0.0,
    }
}

/// The fraction that a scale stands for. The `f32` nearest to 1/3 is a little more, so dividing by it would put a
/// position just before the sample that was meant.
fn intended(scale: f32) -> f64 {
    // The convergents of a continued fraction are the best fractions of their size. Each is a numerator and a denominator.
    let mut earlier = [0.0, 1.0];
    let mut latest = [1.0, 0.0];
    let mut rest = f64::from(scale);
    while rest.is_finite() && latest[1] < MAX_DENOMINATOR {
        let next = [0, 1].map(|part| rest.floor() * latest[part] + earlier[part]);
        if (next[0] / next[1]) as f32 == scale {
            return next[0] / next[1];
        }
        earlier = std::mem::replace(&mut latest, next);
        rest = rest.fract().recip();
    }
    scale.into()
}

struct Method {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    cubic_a: f64,
    antialiases: bool,
    excludes_outside: bool,
}

#[derive(Clone, Copy)]
struct Axis {
    from: usize,
    to: usize,
    scale: f64,
    /// The part of the input that is taken, as shares of it.
    region: [f64; 2],
}

/// One of the samples that an output is interpolated from.
struct Tap {
    position: usize,
    weight: f64,
}

impl Method {
    fn new(n: &Node<'_>) -> Result<Self> {
        let coordinates = [
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_half_pixel_for_nn",
            "tf_crop_and_resize",
        ];
        let is_early = n.opset < 11 || n.proto.op == "Upsample";
        Ok(Self {
            mode: n.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
            coordinates: if is_early {
                "asymmetric"
            } else {
                n.choice("coordinate_transformation_mode", &coordinates)?
            },
            rounding: if is_early {
                "early"
            } else {
                n.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?
            },
            cubic_a: n.float("cubic_coeff_a", -0.75)?,
            antialiases: n.flag("antialias", false)?,
            excludes_outside: n.flag("exclude_outside", false)?,
        })
    }

    /// Where an output lies in the input.
    fn source(&self, Axis { from, to, scale, region: [start, end] }: Axis, output: usize) -> f64 {
        let x = output as f64;
        let last = from as f64 - 1.0;
        let length = from as f64 * scale;
        let source = match self.coordinates {
            "asymmetric" => x / scale,
            "tf_half_pixel_for_nn" => (x + 0.5) / scale,
            "align_corners" | "pytorch_half_pixel" if to == 1 => 0.0,
            "align_corners" => x * last / (to - 1) as f64,
            "tf_crop_and_resize" if to == 1 => (start + end) * last / 2.0,
            "tf_crop_and_resize" => (start + x * (end - start) / (to - 1) as f64) * last,
            "half_pixel_symmetric" => from as f64 / 2.0 * (1.0 - to as f64 / length) + (x + 0.5) / scale - 0.5,
            _ => (x + 0.5) / scale - 0.5,
        };
        // An error of the last bit must not move a position that lies on a sample or halfway between two.
        let halves = (source * 2.0).round();
        if (source * 2.0 - halves).abs() < 1e-9 { halves / 2.0 } else { source }
    }

    fn nearest(&self, axis: Axis, output: usize) -> usize {
        let source = self.source(axis, output);
        let rounded = match self.rounding {
            "round_prefer_floor" => (source - 0.5).ceil(),
            "round_prefer_ceil" => (source + 0.5).floor(),
            "ceil" => source.ceil(),
            "early" if axis.scale < 1.0 => source.ceil(),
            _ => source.floor(),
        };
        (rounded as usize).min(axis.from - 1)
    }

    fn interpolate<'a>(&self, x: Tensor<'a>, index: usize, axis: Axis) -> Result<Tensor<'a>> {
        let narrowing = if self.antialiases { axis.scale.min(1.0) } else { 1.0 };
        let reach = (if self.mode == "cubic" { 2.0 } else { 1.0 } / narrowing).ceil() as usize;
        let taps = reach.saturating_mul(2);
        let mut table = Vec::with_capacity(limits::table(&[axis.to, taps])?);
        for output in 0..axis.to {
            let source = self.source(axis, output);
            let start = table.len();
            for position in (0..taps).map(|tap| source.floor() + 1.0 - reach as f64 + tap as f64) {
                let distance = (position - source) * narrowing;
                let is_outside = position < 0.0 || position >= axis.from as f64;
                let weight =
                    if self.mode == "cubic" { cubic(distance, self.cubic_a) } else { (1.0 - distance.abs()).max(0.0) };
                table.push(Tap {
                    position: (position as usize).min(axis.from - 1),
                    weight: if is_outside && self.excludes_outside { 0.0 } else { weight },
                });
            }
            let total: f64 = table[start..].iter().map(|tap| tap.weight).sum();
            table[start..].iter_mut().for_each(|tap| tap.weight /= total);
        }
        x.importer.spend(taps)?;
        let mut sum: Option<Tensor<'a>> = None;
        for tap in 0..taps {
            let weights = x
                .importer
                .float_table(x.dtype(), &[axis.to], |output| table[output * taps + tap].weight)?
                .along(index, x.rank())?;
            let samples = x.take(index, axis.to, |output| table[output * taps + tap].position)?;
            sum = Some(match sum {
                Some(sum) => map([sum, samples, weights], x.dtype(), |[sum, sample, weight]| sum + sample * weight)?,
                None => samples.zip(weights, |sample, weight| sample * weight)?,
            });
        }
        Ok(sum.unwrap_or(x))
    }
}

/// The index of each axis that the node resizes, with its sizes and its scale.
fn axes(n: &Node<'_>, x: Tensor<'_>, crops: bool) -> Result<Vec<(usize, Axis)>> {
    let given = |index: usize| n.optional(index)?.filter(|input| input.elements() > 0).map(Tensor::numbers).transpose();
    let (scales, sizes) = match n.opset {
        _ if n.proto.op == "Upsample" || n.opset < 11 => {
            (n.floats("scales")?.map_or_else(|| given(1), |scales| Ok(Some(scales)))?, None)
        }
        _ => (given(2)?, given(3)?),
    };
    let Some(numbers) =
        scales.as_ref().xor(sizes.as_ref()).filter(|numbers| numbers.iter().all(|number| *number > 0.0))
    else {
        fail!(Graph, "it needs either scales or sizes, all above 0, but has {scales:?} and {sizes:?}");
    };
    let axes = listed_axes(x, n.ints("axes")?, numbers.len())?;
    let regions = if crops { n.input(1)?.shaped(&[2 * axes.len()])?.numbers()? } else { Vec::new() };
    let ratios = || axes.iter().zip(numbers).map(|(&axis, size)| size / x.size(axis) as f64);
    let common = match n.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
        "not_larger" => ratios().reduce(f64::min),
        "not_smaller" => ratios().reduce(f64::max),
        _ => None,
    };
    let resized = |(index, &axis): (usize, &usize)| {
        let from = x.size(axis);
        let number = numbers[index];
        let (scale, to) = match common {
            _ if scales.is_some() => (intended(number as f32), f64::from(from as f32 * number as f32)),
            Some(scale) => (scale, from as f64 * scale + 0.5),
            None => (number / from as f64, number),
        };
        if from == 0 && to >= 1.0 {
            fail!(Graph, "axis {axis} of {} is empty, so it has nothing to sample", x.ty());
        }
        let region = if crops { [regions[index], regions[axes.len() + index]] } else { [0.0, 1.0] };
        Ok((axis, Axis { from, to: limits::table(&[to as usize])?, scale, region }))
    };
    axes.iter().enumerate().map(resized).collect()
}

/// A picture in which each pixel is only repeated, if that is what `method` does. This takes one copy, not one for each axis.
fn repeated<'a>(x: Tensor<'a>, method: &Method, axes: &[(usize, Axis)]) -> Result<Option<Tensor<'a>>> {
    let mut counts = vec![1; x.rank()];
    for &(index, axis) in axes {
        let count = axis.to / axis.from.max(1);
        let repeats = count > 0
            && axis.to == count * axis.from
            && (0..axis.to).all(|output| method.nearest(axis, output) == output / count);
        if !repeats || index < 2 && count > 1 || 2 * x.rank() > limits::RANK {
            return Ok(None);
        }
        counts[index] = count;
    }
    // Convolutions want the channels innermost.
    let last = x.rank() - 1;
    counts[1..].rotate_left(1);
    let x = x.move_axis(1, last)?;
    let pairs = Vec::from_iter(x.shape().into_iter().zip(counts));
    x.reshape(&Vec::from_iter(pairs.iter().flat_map(|&(size, _)| [size, 1])))?
        .broadcast(&Vec::from_iter(pairs.iter().flat_map(|&(size, count)| [size, count])))?
        .reshape(&Vec::from_iter(pairs.iter().map(|(size, count)| size * count)))?
        .move_axis(last, 1)
        .map(Some)
}

fn resize<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let input = n.input(0)?;
    let method = Method::new(n)?;
    let crops = method.coordinates == "tf_crop_and_resize";
    let outside = n.float("extrapolation_value", 0.0)?;
    let mut x = match input.dtype() {
        _ if method.mode == "nearest" => input,
        dtype if dtype.is_float() => input.widened()?,
        _ => input.numeric()?.cast(DType::F64)?,
    };
    let axes = axes(n, input, crops)?;
    // Where no size changes, PyTorch and ONNX Runtime both copy, whatever the scales are. PyTorch's cubic does not.
    if method.mode != "cubic" && axes.iter().all(|(_, axis)| axis.to == axis.from && axis.region == [0.0, 1.0]) {
        return Ok(input);
    }
    if method.mode == "nearest"
        && !crops
        && x.rank() > 2
        && let Some(enlarged) = repeated(x, &method, &axes)?
    {
        return Ok(enlarged);
    }
    for (index, axis) in axes {
        if axis.to == axis.from && (axis.scale == 1.0 || axis.from == 0) && axis.region == [0.0, 1.0] {
            continue;
        }
        x = match method.mode {
            "nearest" => x.take(index, axis.to, |output| method.nearest(axis, output))?,
            _ => method.interpolate(x, index, axis)?,
        };
        if crops {
            let is_inside = n
                .importer
                .table(&[axis.to], |output| (0.0..=axis.from as f64 - 1.0).contains(&method.source(axis, output)))?;
            x = x.zip(is_inside.along(index, x.rank())?, |x, is_inside| is_inside.select(x, outside))?;
        }
    }
    if input.dtype().is_integer() { x.map(|x| x.round())? } else { x }.cast(input.dtype())
}
