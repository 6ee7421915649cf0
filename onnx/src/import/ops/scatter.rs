//! Writing elements to positions.

use tilewright_codelets::expr::Binary;

use super::index::{element_positions, tuple_positions};
use super::prelude::*;

table! {
    n;
    "Scatter" | "ScatterElements" => scatter_elements(n),
    "ScatterND" => scatter_nd(n),
    "TensorScatter" => tensor_scatter(n),
}

fn scatter_elements<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let indices = n.input(1)?;
    let positions = element_positions(x, x.axis(n.int("axis", 0)?)?, indices)?;
    scatter(x, x.rank(), positions, n.input(2)?, reduction(n)?)
}

fn scatter_nd<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let (positions, axes) = tuple_positions(n.input(0)?, n.input(1)?, 0)?;
    scatter(n.input(0)?, axes, positions, n.input(2)?, reduction(n)?)
}

/// Writes new steps into a cache, from a start that each sample has for itself.
fn tensor_scatter<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let cache = n.input(0)?;
    let wraps = n.choice("mode", &["linear", "circular"])? == "circular";
    let axis = cache.axis(n.int("axis", -2)?)?;
    let update = n.input(1)?.at_least(cache.rank())?;
    let starts = match n.optional(2)? {
        Some(starts) => starts.integer()?.along(0, axis + 1)?,
        None => n.importer.full(DType::I64, &[], 0.0)?,
    };
    let size = cache.size(axis) as f64;
    let steps = n.importer.iota(update.size(axis), 0)?;
    let steps = steps.zip(starts, |step, start| if wraps { (step + start).modulo(size) } else { step + start })?;
    let rows = n.importer.full(DType::Bool, &cache.shape()[..=axis], 0.0)?;
    let positions = element_positions(rows, axis, steps.broadcast(&update.shape()[..=axis])?)?;
    scatter(cache, axis + 1, positions, update, "none")
}

fn reduction(n: &Node<'_>) -> Result<&'static str> {
    n.choice("reduction", &["none", "add", "mul", "max", "min", "mean"][..if n.opset < 29 { 5 } else { 6 }])
}

/// `x`, with each update applied at its row-major position in the first `axes`.
pub(super) fn scatter<'a>(
    x: Tensor<'a>,
    axes: usize,
    positions: Tensor<'a>,
    updates: Tensor<'a>,
    reduction: &str,
) -> Result<Tensor<'a>> {
    let importer = x.importer;
    let count = positions.elements();
    let rows = x.merge(axes..x.rank())?.merge(0..axes)?;
    let updates =
        updates.like(x)?.shaped(&[&positions.shape(), &x.shape()[axes..]].concat())?.reshape(&[count, rows.size(1)])?;
    let positions = positions.reshape(&[count])?.value;
    let combine = |op, rows: Tensor<'a>, updates: Tensor<'a>| match op {
        Binary::Add if is_common_float(rows.dtype()) => {
            rows.then(|graph, rows| graph.scatter_add(rows, 0, positions, updates.value))
        }
        _ => rows.then(|graph, rows| graph.scatter(op, rows, positions, updates.value)),
    };
    let column = |number: f64| importer.full(DType::I64, &[rows.size(0), 1], number);
    let result = match reduction {
        _ if count == 0 => rows,
        // Finding the last update of each row makes this a gather, which has a gradient and takes any type.
        "none" => {
            let last = combine(Binary::Max, column(-1.0)?, importer.iota(count, 1)?)?;
            map([last], DType::Bool, |[last]| last.ge(0.0))?.select(updates.gather(0, last.at(1, 0)?)?, rows)?
        }
        "add" => combine(Binary::Add, rows, updates)?,
        "mul" => combine(Binary::Mul, rows, updates)?,
        "max" => combine(Binary::Maximum, rows, updates)?,
        "min" => combine(Binary::Minimum, rows, updates)?,
        _ => {
            let wide = if x.numeric()?.dtype().is_integer() { x.sum(&[0])?.dtype() } else { computed(x.dtype()) };
            let sums = combine(Binary::Add, rows.cast(wide)?, updates.cast(wide)?)?;
            let ones = importer.full(DType::I64, &[count, 1], 1.0)?;
            let counts = combine(Binary::Add, column(1.0)?, ones)?;
            map([sums, counts], x.dtype(), |[sum, count]| {
                if wide.is_integer() { (sum - sum.modulo(count)) / count } else { sum / count }
            })?
        }
    };
    result.reshape(&x.shape())
}
