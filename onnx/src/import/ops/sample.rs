//! Sampling at positions that come from data.

use super::prelude::*;
use super::product::product;

table! {
    n;
    "GridSample" => grid_sample(n),
    "AffineGrid" => affine_grid(n),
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

    /// For each tap, its position within the axis and its weight, which is zero outside.
    fn taps<'a>(self, coordinates: Tensor<'a>, mode: &str) -> Result<Vec<Tap<'a>>> {
        let source =
            coordinates.map(|x| if mode == "cubic" { self.position(x) } else { self.folded(self.position(x)) })?;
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
    // Each corner is one combination of a tap along each axis. Its positions count the pixels of all samples.
    let mut corners =
        vec![Tap { positions: importer.iota(x.size(0), rank - 2)?, weights: importer.full(grid.dtype(), &[], 1.0)? }];
    for axis in 2..rank {
        let size = x.size(axis) as f64;
        let taps = Axis { size, aligns_corners, padding }.taps(grid.at(rank - 1, rank - 1 - axis)?, mode)?;
        importer.spend(corners.len() * taps.len())?;
        let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
        let combined = |(corner, tap): (&Tap<'a>, &Tap<'a>)| {
            let positions = corner.positions.zip(tap.positions, |row, index| row * size + index)?;
            Ok(Tap { positions, weights: corner.weights.zip(tap.weights, |a, b| a * b)? })
        };
        corners = pairs.map(combined).collect::<Result<_>>()?;
    }
    let pixels = x.move_axis(1, rank - 1)?.merge(0..rank - 1)?;
    let mut sum = importer.full(computed(x.dtype()), &[], 0.0)?;
    for Tap { positions, weights } in corners {
        let operands = [sum, pixels.gather(0, positions)?, weights.unsqueeze(rank - 1)?];
        sum = map(operands, sum.dtype(), |[sum, pixel, weight]| sum + pixel * weight)?;
    }
    sum.cast(x.dtype())?.move_axis(rank - 1, 1)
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
