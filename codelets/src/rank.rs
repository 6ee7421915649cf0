//! The positions of the largest or the smallest elements of rows.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, DType, Kernel, Operands, Result, with_stored};

/// Operands: a `u32` of scratch for each element of a row, whole rows, and `count` positions as `u32` for each.
#[derive(Debug, Serialize, Deserialize)]
pub struct Rank {
    /// The type of the rows: `f32`, `f64`, `i64` or `u64`.
    pub dtype: DType,
    /// How many positions each row gives: at least 1.
    pub count: usize,
    /// Whether the smallest come first. NaN is the largest, and equal elements keep their order.
    pub smallest: bool,
}

impl Kernel for Rank {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        with_stored!(@match self.dtype, T, self.sort::<T>(operands.write(0), operands.read(1), operands.write(2)),
            F32 => f32, F64 => f64, I64 => i64, U64 => u64);
        Ok(())
    }
}

impl Rank {
    fn sort<T: PartialOrd>(&self, positions: &mut [u32], rows: &[T], output: &mut [u32]) {
        let is_nan = |value: &T| value.partial_cmp(value).is_none();
        for (row, best) in rows.chunks(positions.len()).zip(output.chunks_mut(self.count)) {
            let compare = |first: u32, second: u32| {
                let a = &row[first as usize];
                let b = &row[second as usize];
                let rising = a.partial_cmp(b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)));
                if self.smallest { rising } else { rising.reverse() }.then(first.cmp(&second))
            };
            positions.iter_mut().zip(0..).for_each(|(position, index)| *position = index);
            pick(positions, best, &compare);
        }
    }
}

/// Not generic, so that the sorts are compiled once.
fn pick(positions: &mut [u32], best: &mut [u32], compare: &dyn Fn(u32, u32) -> std::cmp::Ordering) {
    positions.select_nth_unstable_by(best.len() - 1, |&a, &b| compare(a, b));
    best.copy_from_slice(&positions[..best.len()]);
    best.sort_unstable_by(|&a, &b| compare(a, b));
}
