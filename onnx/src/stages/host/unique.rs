//! `Unique`.

use tilewright_runtime::Result;

use crate::limits;
use crate::stages::array::{Array, View};

/// Gives the `distinct` slices along `axis`. The `positions` tell where each first occurs, which of them each slice of
/// `x` is, and how often each occurs.
pub fn unique(
    x: View<'_>,
    axis: Option<i64>,
    is_sorted: bool,
    distinct: &mut Array,
    positions: &mut [Array; 3],
) -> Result {
    let axis = axis.map(|axis| x.axis(axis)).transpose()?;
    let count = x.slices(axis).count;
    if x.bytes.is_empty() {
        // Empty slices take no memory, so a small input could have any number of them.
        limits::table(&[count])?;
    }
    let ranks = ranks_by_slice(x, axis);
    let length = ranks.len().checked_div(count).unwrap_or(0);
    let slice = |position: usize| &ranks[position * length..][..length];

    // The sort is stable, so each group starts with its first occurrence.
    let mut order = Vec::from_iter(0..count);
    order.sort_by_key(|&position| slice(position));
    let mut groups = Vec::from_iter(order.chunk_by(|&a, &b| slice(a) == slice(b)));
    if !is_sorted {
        groups.sort_unstable_by_key(|group| group[0]);
    }
    let firsts = Vec::from_iter(groups.iter().map(|group| group[0]));
    let mut inverse = vec![0; count];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&position| inverse[position] = index);
    }

    distinct.assign_slices(x, axis, &firsts)?;
    positions[0].assign_positions(&[groups.len()], firsts)?;
    positions[1].assign_positions(&[count], inverse)?;
    positions[2].assign_positions(&[groups.len()], groups.iter().map(|group| group.len()))
}

/// The sorting key of each element, with `axis` moved to the front so that a slice's keys lie together.
fn ranks_by_slice(x: View<'_>, axis: Option<usize>) -> Vec<u64> {
    let mut ranks = Vec::with_capacity(x.elements());
    let slices = x.slices(axis);
    if slices.blocks == 1 || x.bytes.is_empty() {
        x.for_each(|number| ranks.push(number.rank()));
        return ranks;
    }
    for position in 0..slices.count {
        for block in 0..slices.blocks {
            View { bytes: slices.run(block, position), ..x }.for_each(|number| ranks.push(number.rank()));
        }
    }
    ranks
}
