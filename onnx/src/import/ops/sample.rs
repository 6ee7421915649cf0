//! Sampling at positions that come from data.

use tilewright_compiler::ops::conv::Window;
use tilewright_compiler::ops::roi_align::Sampling;

use super::conv::{Sliding, convolve, kernel_of, with_bias};
use super::prelude::*;
use super::product::{product, rounding};

table! {
    n;
    "GridSample" => grid_sample(n),
    "AffineGrid" => affine_grid(n),
    "DeformConv" => deformable_conv(n),
    "RoiAlign" => roi_align(n),
}

/// The cubic weights of PyTorch and of the operator's definition.
const CUBIC_A: f64 = -0.75;

#[derive(Clone, Copy)]
struct Axis {
    size: f64,
    aligns_corners: bool,
    padding: &'static str,
}

/// For each point of the grid, one of the samples that it is interpolated from.
#[derive(Clone, Copy)]
struct Tap<'a> {
    positions: Tensor<'a>,
    weights: Tensor<'a>,
}

impl Axis {
    /// Maps a coordinate from -1 to 1 to a position among the samples.
    fn position(self, x: Term<'_>) -> Term<'_> {
        if self.aligns_corners { (x + 1.0) * ((self.size - 1.0) / 2.0) } else { ((x + 1.0) * self.size - 1.0) / 2.0 }
    }

    /// Maps a position outside the axis to the one inside that the padding mode reads. Zero padding leaves it as it is.
    fn folded(self, x: Term<'_>) -> Term<'_> {
        let (low, span) = if self.aligns_corners { (0.0, self.size - 1.0) } else { (-0.5, self.size) };
        let turned = match self.padding {
            "zeros" => return x,
            "reflection" if span > 0.0 => (x - low - ((x - low) / (2.0 * span)).round() * (2.0 * span)).abs() + low,
            _ => x,
        };
        turned.max(0.0).min(self.size - 1.0)
    }

    /// For each tap around the positions `source`, its own position within the axis and its weight, which is zero outside.
    fn taps<'a>(self, source: Tensor<'a>, mode: &str) -> Result<Vec<Tap<'a>>> {
        let tap = |offset: &f64| {
            let position = source.map(|x| if mode == "nearest" { x.round() } else { x.floor() + *offset })?;
            let weight = source.zip(position, |x, position| {
                let d = (x - position).abs();
                let a = CUBIC_A;
                let place = self.folded(position);
                let weight = match (mode, *offset) {
                    ("nearest", _) => x.number(1.0),
                    ("linear", 0.0) => position + 1.0 - x,
                    ("linear", _) => x - position + 1.0,
                    (_, 0.0 | 1.0) => (d * (a + 2.0) - (a + 3.0)) * d * d + 1.0,
                    _ => ((d * a - 5.0 * a) * d + 8.0 * a) * d - 4.0 * a,
                };
                (place.lt(0.0) | place.ge(self.size)).select(x.number(0.0), weight)
            })?;
            let positions =
                map([position], DType::I64, |[x]| self.folded(x).to(DType::I64).max(0.0).min(self.size - 1.0))?;
            Ok(Tap { positions, weights: weight })
        };
        let offsets: &[f64] = match mode {
            "nearest" => &[0.0],
            "linear" => &[0.0, 1.0],
            _ => &[-1.0, 0.0, 1.0, 2.0],
        };
        offsets.iter().map(tap).collect()
    }
}

fn grid_sample<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(3)?;
    let grid = n.input(1)?.float()?.widened()?;
    let importer = n.importer;
    let rank = x.rank();
    let mode = n.choice("mode", &["linear", "nearest", "cubic", "bilinear", "bicubic"])?.trim_start_matches("bi");
    if grid.rank() != rank || grid.size(0) != x.size(0) || grid.size(rank - 1) != rank - 2 {
        fail!(
            Graph,
            "the grid {} must have each sample of {}, and a coordinate for each of its spatial axes",
            grid.ty(),
            x.ty()
        );
    }
    let aligns_corners = n.flag("align_corners", false)?;
    let padding = n.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let mut axes = Vec::new();
    for index in 2..rank {
        let axis = Axis { size: x.size(index) as f64, aligns_corners, padding };
        let coordinates = grid.at(rank - 1, rank - 1 - index)?;
        let source =
            coordinates.map(|x| if mode == "cubic" { axis.position(x) } else { axis.folded(axis.position(x)) })?;
        axes.push(axis.taps(source, mode)?);
    }
    let images =
        Tap { positions: importer.iota(x.size(0), rank - 2)?, weights: importer.full(grid.dtype(), &[], 1.0)? };
    interpolate(x, images, &axes)?.move_axis(rank - 1, 1)
}

/// The samples of `x` at some points, with the channels last. `images` has each point's image and a factor, and `axes`
/// has its taps along each spatial axis.
fn interpolate<'a>(x: Tensor<'a>, images: Tap<'a>, axes: &[Vec<Tap<'a>>]) -> Result<Tensor<'a>> {
    let importer = x.importer;
    let rank = x.rank();
    // Each corner is one combination of a tap along each axis. Its positions count the pixels of all images.
    let mut corners = vec![images];
    for (taps, &size) in axes.iter().zip(&x.shape()[2..]) {
        importer.spend(corners.len() * taps.len())?;
        let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
        let combined = |(corner, tap): (&Tap<'a>, &Tap<'a>)| {
            let positions = corner.positions.zip(tap.positions, |row, index| row * size as f64 + index)?;
            Ok(Tap { positions, weights: corner.weights.zip(tap.weights, |a, b| a * b)? })
        };
        corners = pairs.map(combined).collect::<Result<_>>()?;
    }
    let pixels = x.move_axis(1, rank - 1)?.merge(0..rank - 1)?;
    let mut sum = importer.full(computed(x.dtype()), &[], 0.0)?;
    for Tap { positions, weights } in corners {
        let operands = [sum, pixels.gather(0, positions)?, weights.unsqueeze(weights.rank())?];
        sum = map(operands, sum.dtype(), |[sum, pixel, weight]| sum + pixel * weight)?;
    }
    sum.cast(x.dtype())
}

/// Samples the input where each tap of each window has been moved to. The taps then count as channels of a convolution
/// whose kernel has one element.
fn deformable_conv<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, weights, offsets] = n.alike()?;
    let importer = n.importer;
    let groups = n.count("group", Some(1))?;
    let offset_groups = n.count("offset_group", Some(1))?;
    let kernel = kernel_of(n, weights)?;
    let slides = Sliding::all(n, &x.float()?.at_least(3)?.shape()[2..], &kernel)?;
    let field: Vec<usize> = slides.iter().map(|axis| Ok(axis.room()? / axis.stride + 1)).collect::<Result<_>>()?;
    let batch = x.size(0);
    let taps = limits::product(&kernel);
    let windows = limits::product(&field);
    if x.divide(1, groups)?.size(2) != weights.size(1) {
        fail!(Graph, "the input is {}, but the weights {} have {groups} groups", x.ty(), weights.ty());
    }
    // As `[batch, windows, taps, offset groups, parts]`.
    let per_tap = |all: Tensor<'a>, parts: usize| {
        let channels = limits::product(&[offset_groups, taps, parts]);
        let all = all.like(x)?.shaped(&[&[batch, channels], &field[..]].concat())?.widened()?;
        all.reshape(&[batch, offset_groups, taps, parts, windows])?.permute(&[0, 4, 2, 1, 3])
    };
    let offsets = per_tap(offsets, slides.len())?;
    let mut axes = Vec::new();
    for (axis, slide) in slides.iter().enumerate() {
        let along = |position: usize, shape: &[usize]| position / limits::product(&shape[axis + 1..]) % shape[axis];
        let starts = importer
            .float_table(x.dtype(), &[windows, 1, 1], |window| slide.source(along(window, &field), 0) as f64)?;
        let steps = importer.float_table(x.dtype(), &[taps, 1], |tap| (along(tap, &kernel) * slide.dilation) as f64)?;
        let source =
            map([starts, steps, offsets.at(4, axis)?], offsets.dtype(), |[start, step, offset]| start + step + offset)?;
        axes.push(Axis { size: slide.size as f64, aligns_corners: true, padding: "zeros" }.taps(source, "linear")?);
    }
    // The channels of each offset group are an image of their own.
    let images = Tap {
        positions: importer.iota(limits::product(&[batch, offset_groups]), 0)?.reshape(&[
            batch,
            1,
            1,
            offset_groups,
        ])?,
        weights: match n.optional(4)? {
            Some(mask) => per_tap(mask, 1)?.at(4, 0)?,
            None => importer.full(offsets.dtype(), &[], 1.0)?,
        },
    };
    let samples = interpolate(x.divide(1, offset_groups)?.merge(0..2)?, images, &axes)?;
    let columns = samples.merge(3..5)?.divide(3, groups)?.move_axis(3, 2)?.merge(2..5)?;
    let columns = columns.regroup(1..2, &field)?.move_axis(1 + field.len(), 1)?;
    let filters = weights.merge(2..weights.rank())?.transpose()?.merge(1..3)?.along(0, x.rank())?;
    let sums = convolve(columns, filters, groups, &vec![Window::default(); field.len()], rounding(x), None)?;
    with_bias(n, sums, 3)
}

fn roi_align<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let [x, boxes] = n.alike()?;
    let indices = n.input(2)?;
    // The attribute came with opset 16, and its default is not what had been done until then.
    let mut modes = ["half_pixel", "output_half_pixel"];
    if n.opset < 16 {
        modes.reverse();
    }
    let sampling = Sampling {
        bins: [n.count("output_height", Some(1))?, n.count("output_width", Some(1))?],
        samples: limits::size(n.int("sampling_ratio", 0)?)?,
        scale: n.float("spatial_scale", 1.0)? as f32,
        is_half_pixel: n.choice("coordinate_transformation_mode", &modes)? == "half_pixel",
        takes_maximum: n.choice("mode", &["avg", "max"])? == "max",
    };
    limits::table(&[sampling.samples; 2])?;
    x.then(|graph, x| graph.roi_align(x, boxes.value, indices.value, sampling))
}

fn affine_grid<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let theta = n.input(0)?.float()?;
    let shape = limits::sizes(&n.input(1)?.integers()?)?;
    let aligns_corners = n.flag("align_corners", false)?;
    let [batch, _, ref field @ ..] = shape[..] else {
        fail!(Graph, "the size {shape:?} must have a batch and channels")
    };
    let rank = theta.shaped(&[batch, field.len(), field.len() + 1])?.size(1);
    limits::check_shape(field)?;
    let points = n.importer.float_table(theta.dtype(), &[limits::product(field), rank + 1], |position| {
        let Some(axis) = rank.checked_sub(position % (rank + 1) + 1) else { return 1.0 };
        let index = (position / (rank + 1) / limits::product(&field[axis + 1..]) % field[axis]) as f64;
        let size = field[axis] as f64;
        if aligns_corners { 2.0 * index / (size - 1.0).max(1.0) - 1.0 } else { (2.0 * index + 1.0) / size - 1.0 }
    })?;
    product(points, theta.widened()?.transpose()?)?.regroup(1..2, field)?.cast(theta.dtype())
}
