//! `NonZero` and `Compress`.

use tilewright_runtime::{DType, Result, fail};

use crate::limits;
use crate::stages::array::{Array, View};

/// The row-major positions of the elements that are not zero. NaN is one of them.
fn true_positions(x: View<'_>) -> Vec<usize> {
    let mut positions = Vec::new();
    let mut position = 0;
    x.for_each(|number| {
        if !number.is_zero() {
            positions.push(position);
        }
        position += 1;
    });
    positions
}

/// Gives `[rank, count]`: a row of indices for each axis.
pub fn non_zero(x: View<'_>, indices: &mut Array) -> Result {
    let hits = true_positions(x);
    let along = |axis: usize| {
        let stride = limits::product(&x.shape[axis + 1..]);
        hits.iter().map(move |hit| hit / stride % x.shape[axis])
    };
    indices.assign_positions(&[x.shape.len(), hits.len()], (0..x.shape.len()).flat_map(along))
}

/// A condition that is shorter than the axis drops the rest.
pub fn compress(x: View<'_>, condition: View<'_>, axis: Option<i64>, kept: &mut Array) -> Result {
    if condition.dtype != DType::Bool || condition.shape.len() != 1 {
        fail!(Graph, "the condition must be a list of bools, but is {}", condition.ty());
    }
    let axis = axis.map(|axis| x.axis(axis)).transpose()?;
    let count = x.slices(axis).count;
    let hits = true_positions(condition);
    if let Some(beyond) = hits.last().filter(|&&last| last >= count) {
        fail!(Input, "the condition is true at position {beyond}, but {} has only {count} to choose from", x.ty());
    }
    kept.assign_slices(x, axis, &hits)
}
