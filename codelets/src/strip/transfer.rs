//! Moves blocks of rows between tensors and registers. In a register, the rows are contiguous.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tilewright_runtime::simd::{MAX_LANES, Simd, Stored, is_common, transpose};
use tilewright_runtime::{Cpu, DType, Output, with_simd, with_stored};

use super::{Register, Slot};

/// From so many elements on, a plain copy beats vector code that has to be dispatched.
const LONG_ROW: usize = 32;

/// Stored elements, and the distance between those of a row.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The elements.
    pub bytes: &'a [u8],
    /// Their type.
    pub dtype: DType,
    /// The stride from one column to the next.
    pub step: usize,
}

/// Runs `$body` with `$T` standing for an integer type. That of `u64` and `f64` is `i64`.
macro_rules! with_integer {
    ($dtype:expr, |$T:ident| $body:expr) => {
        tilewright_runtime::with_stored!(@match $dtype, $T, $body, I32 => i32, U32 => u32, I64 | U64 | F64 => i64,
            U8 => u8, I8 => i8, I16 => i16, U16 => u16)
    };
}
pub(crate) use with_integer;

impl Source<'_> {
    /// Loads `columns` elements from each of the offsets in `rows`.
    #[inline]
    pub fn load(self, cpu: Cpu, rows: &[usize], columns: usize, slot: Slot<'_>) {
        match slot {
            Slot::Float(register) if self.dtype == DType::F32 && self.step == 1 && columns >= LONG_ROW => {
                let source: &[f32] = cast_slice(self.bytes);
                rows.iter().enumerate().for_each(|(row, &start)| {
                    register[row * columns..][..columns].copy_from_slice(&source[start..][..columns])
                });
            }
            slot => self.convert(cpu, rows, columns, slot),
        }
    }

    /// Whether [`Self::load_planes`] takes so many columns. Those of a picture are its colours.
    pub(crate) fn has_few_planes(self, columns: usize) -> bool {
        self.dtype == DType::F32 && (2..=4).contains(&columns)
    }

    /// Loads rows that start at `first` and at the elements after it. A transposed square would be mostly empty.
    pub(crate) fn load_planes(self, cpu: Cpu, first: usize, [rows, columns]: [usize; 2], slot: Slot<'_>) {
        let Slot::Float(register) = slot else { unreachable!("floats go to registers of floats") };
        let (source, target) = (&cast_slice(self.bytes)[first..], &mut register[..rows * columns]);
        with_simd!(cpu, |simd| match columns {
            2 => interleave::<2>(source, self.step, target),
            3 => interleave::<3>(source, self.step, target),
            _ => interleave::<4>(source, self.step, target),
        });
    }

    #[inline(never)]
    fn convert(self, cpu: Cpu, rows: &[usize], columns: usize, slot: Slot<'_>) {
        let Self { bytes, dtype, step } = self;
        match slot {
            Slot::Float(register) => with_stored!(dtype, |T| {
                with_simd!(cpu, |simd| load_floats::<_, T>(simd, cast_slice(bytes), step, rows, columns, register))
            }),
            Slot::Integer(register) => {
                with_integer!(dtype, |T| load_integers::<T>(cpu, cast_slice(bytes), step, rows, columns, register))
            }
        }
    }
}

/// The optimiser turns this into shuffles.
#[inline(always)]
fn interleave<const PLANES: usize>(source: &[f32], step: usize, target: &mut [f32]) {
    let target = target.as_chunks_mut::<PLANES>().0;
    let mut planes = [source; PLANES];
    for (index, plane) in planes.iter_mut().enumerate() {
        *plane = &source[index * step..][..target.len()];
    }
    for (row, target) in target.iter_mut().enumerate() {
        for (target, plane) in target.iter_mut().zip(planes) {
            *target = plane[row];
        }
    }
}

fn load_integers<T: Pod + Into<i64>>(
    cpu: Cpu,
    source: &[T],
    step: usize,
    rows: &[usize],
    columns: usize,
    register: &mut [i64],
) {
    let rows = rows.iter().zip(register.chunks_mut(columns));
    match step {
        0 => rows.for_each(|(&start, row)| row.fill(source[start].into())),
        // Only this case gains from wide vectors.
        1 => with_simd!(cpu, |simd| for (&start, row) in rows {
            row.iter_mut().zip(&source[start..][..columns]).for_each(|(value, &element)| *value = element.into());
        }),
        _ => rows.for_each(|(&start, row)| {
            row.iter_mut().enumerate().for_each(|(column, value)| *value = source[start + column * step].into())
        }),
    }
}

#[inline(always)]
fn load_floats<S: Simd, T: Stored>(
    simd: S,
    source: &[T],
    step: usize,
    rows: &[usize],
    columns: usize,
    register: &mut Register,
) {
    let mut row = 0;
    while row < rows.len() {
        let start = rows[row];
        let target = &mut register[row * columns..];
        if const { size_of::<T>() > 1 && is_common::<S>() }
            && step > 1
            && rows.get(row..row + S::LANES).is_some_and(|next| next.is_sorted_by(|a, b| a + 1 == *b))
        {
            load_transposed(simd, &source[start..], step, columns, target);
            row += S::LANES;
            continue;
        }
        // Whole vectors are stored, and the next row overwrites the overhang.
        let target = target[..columns.next_multiple_of(S::LANES)].chunks_exact_mut(S::LANES);
        if step == 0 {
            let value = simd.splat(source[start].widen(simd));
            for target in target {
                simd.store(value, target);
            }
        } else if let (1, Some(source)) = (step, source.get(start..start + target.len() * S::LANES)) {
            for (target, source) in target.zip(source.chunks_exact(S::LANES)) {
                simd.store(T::load(simd, source), target);
            }
        } else {
            for (vector, target) in target.enumerate() {
                let first = vector * S::LANES;
                simd.store(gather(simd, &source[start + first * step..], step, columns - first), target);
            }
        }
        row += 1;
    }
}

/// Loads up to `count` elements that lie `step` apart into a vector, whose other lanes are zero.
#[inline(always)]
pub(crate) fn gather<S: Simd, T: Stored>(simd: S, source: &[T], step: usize, count: usize) -> S::Vector {
    let count = count.min(S::LANES);
    if step == 1 {
        return T::load(simd, &source[..count]);
    }
    let mut lanes = [T::zeroed(); MAX_LANES];
    for lane in 0..count {
        lanes[lane] = source[lane * step];
    }
    T::load(simd, &lanes)
}

/// The first [`Simd::LANES`] rows of up to as many columns, where a column is contiguous. Missing columns are zero.
#[inline(always)]
pub(crate) fn transposed_square<S: Simd, T: Stored>(
    simd: S,
    source: &[T],
    step: usize,
    columns: usize,
) -> [S::Vector; MAX_LANES] {
    let mut square = [simd.splat(0.0); MAX_LANES];
    // Decoding an 8-bit float is long, so that loop is kept from unrolling.
    for column in 0..if size_of::<T>() == 1 { std::hint::black_box(S::LANES) } else { S::LANES } {
        if column < columns {
            square[column] = T::load(simd, &source[column * step..][..S::LANES]);
        }
    }
    transpose(simd, &mut square);
    square
}

#[inline(always)]
fn load_transposed<S: Simd, T: Stored>(simd: S, source: &[T], step: usize, columns: usize, target: &mut [f32]) {
    for first in (0..columns).step_by(S::LANES) {
        let square = transposed_square(simd, &source[first * step..], step, columns - first);
        // With few columns, whole vectors are stored, and the next row overwrites the overhang.
        let width = columns.max(S::LANES);
        for row in 0..S::LANES {
            simd.store(square[row], &mut target[row * columns + first..row * columns + width]);
        }
    }
}

/// Fills `target`, which holds elements of `dtype`, from the register's elements at `start` and after.
pub fn store(cpu: Cpu, slot: &Slot<'_>, start: usize, dtype: DType, target: &mut [u8]) {
    match slot {
        Slot::Float(register) if dtype == DType::F32 => {
            target.copy_from_slice(&cast_slice(&register[start..])[..target.len()])
        }
        Slot::Float(register) => with_stored!(dtype, |T| {
            with_simd!(cpu, |simd| store_floats::<_, T>(simd, &register[start..], cast_slice_mut(target)))
        }),
        #[allow(clippy::unnecessary_cast)]
        Slot::Integer(register) => with_integer!(dtype, |T| {
            let (target, source): (&mut [T], &[i64]) = (cast_slice_mut(target), &register[start..]);
            with_simd!(cpu, |simd| for (target, &value) in target.iter_mut().zip(source) {
                *target = value as T;
            });
        }),
    }
}

/// Fills the same columns of some rows of `output` from the register.
pub fn store_rows(
    cpu: Cpu,
    slot: &Slot<'_>,
    dtype: DType,
    output: &mut Output<'_>,
    rows: &[usize],
    columns: Range<usize>,
) {
    let is_plain_copy = dtype == DType::F32 && columns.len() >= LONG_ROW;
    if let Slot::Float(register) = slot
        && !is_plain_copy
    {
        return with_stored!(dtype, |T| with_simd!(cpu, |simd| for (index, &row) in rows.iter().enumerate() {
            store_floats::<_, T>(simd, &register[index * columns.len()..], &mut output.row(row)[columns.clone()]);
        }));
    }
    for (index, &row) in rows.iter().enumerate() {
        let bytes = columns.start * dtype.bytes()..columns.end * dtype.bytes();
        store(cpu, slot, index * columns.len(), dtype, &mut output.row(row)[bytes]);
    }
}

#[inline(always)]
fn store_floats<S: Simd, T: Stored>(simd: S, source: &[f32], target: &mut [T]) {
    let (whole, tail) = target.split_at_mut(target.len() / S::LANES * S::LANES);
    if !tail.is_empty() {
        T::store(simd, simd.load(&source[whole.len()..]), tail);
    }
    for (target, source) in whole.chunks_exact_mut(S::LANES).zip(source.chunks_exact(S::LANES)) {
        T::store(simd, simd.load(source), target);
    }
}
