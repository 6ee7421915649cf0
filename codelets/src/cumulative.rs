//! Cumulative sums along the middle axis of a dense `[outer, length, inner]` tensor.

use tilewright_macros::codelet;
use tilewright_runtime::{Element, View, ViewMut};

use crate::tile::Scratch;

/// An element type, with the type of its running total.
pub(crate) trait Summed: Element {
    type Total: bytemuck::Pod;

    fn add_to(self, total: Self::Total) -> Self::Total;
    fn of_total(total: Self::Total) -> Self;
}

/// One `f32` total would drift over a long axis.
impl Summed for f32 {
    type Total = f64;

    #[inline(always)]
    fn add_to(self, total: f64) -> f64 {
        total + f64::from(self)
    }

    #[inline(always)]
    fn of_total(total: f64) -> Self {
        total as f32
    }
}

impl Summed for i64 {
    type Total = Self;

    #[inline(always)]
    fn add_to(self, total: Self) -> Self {
        total.wrapping_add(self)
    }

    #[inline(always)]
    fn of_total(total: Self) -> Self {
        total
    }
}

/// Each view has a row for each outer index. The sums start at the end of the axis if it `is_reversed`.
#[codelet(overwrites)]
pub(crate) fn cumulative_sum<T: Summed>(
    terms: View<T>,
    mut sums: ViewMut<T>,
    #[size(1, inner)] mut totals: Scratch<i64>,
    inner: usize,
    is_reversed: bool,
) {
    let totals: &mut [T::Total] = bytemuck::cast_slice_mut(totals.row_mut(0));
    let length = terms.columns() / inner;
    let positions = (0..length).map(|step| if is_reversed { length - 1 - step } else { step });
    for (terms, sums) in terms.iter().zip(sums.iter_mut()) {
        bytemuck::fill_zeroes(totals);
        if let &mut [mut total] = totals {
            for position in positions.clone() {
                total = terms[position].add_to(total);
                sums[position] = T::of_total(total);
            }
            continue;
        }
        for position in positions.clone() {
            let pairs = terms[position * inner..][..inner].iter().zip(&mut sums[position * inner..][..inner]);
            for (total, (term, sum)) in totals.iter_mut().zip(pairs) {
                *total = term.add_to(*total);
                *sum = T::of_total(*total);
            }
        }
    }
}
