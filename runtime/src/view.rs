//! Matrices in borrowed memory, as tile codelets take them.
//!
//! A view is not a slice, because the gaps between its rows may be another tile's, which writes them meanwhile.

use std::ops::{Bound, Index, IndexMut, Range, RangeBounds};
use std::{fmt, marker::PhantomData, ptr::NonNull, slice};

use crate::{DType, Element};

/// Where the rows of a view are.
///
/// Each row has `columns + spare` valid elements, which the view has borrowed. With `owns_gaps`, so are all elements
/// between the rows. The rows of a [`ViewMut`] do not overlap.
struct Layout<T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    /// The padding after each row, which holds nothing.
    spare: usize,
    owns_gaps: bool,
}

impl<T> Clone for Layout<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Layout<T> {}

#[cold]
#[track_caller]
fn outside(what: &str, which: impl fmt::Debug, [rows, columns]: [usize; 2]) -> ! {
    panic!("{what} {which:?} is outside a view of {rows} rows and {columns} columns")
}

/// The positions that `range` names on an axis of this size. They may lie outside it.
#[inline(always)]
pub fn positions(range: impl RangeBounds<usize>, size: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    start..end
}

impl<T> Layout<T> {
    /// In `length` elements from `start`, which are all borrowed.
    #[inline]
    #[track_caller]
    fn within(start: *mut T, length: usize, [rows, columns]: [usize; 2], stride: usize, spare: usize) -> Self {
        let last_row = rows.saturating_sub(1).saturating_mul(stride);
        let needed = if rows == 0 { 0 } else { last_row.saturating_add(columns).saturating_add(spare) };
        assert!(needed <= length, "{length} elements are too few for {rows} rows and {columns} columns");
        Self { start, rows, columns, stride, spare, owns_gaps: true }
    }

    #[inline(always)]
    #[track_caller]
    fn row(&self, row: usize) -> *mut T {
        if row >= self.rows {
            outside("row", row, [self.rows, self.columns]);
        }
        self.start.wrapping_add(row * self.stride)
    }

    #[inline(always)]
    #[track_caller]
    fn element(&self, [row, column]: [usize; 2]) -> *mut T {
        if row >= self.rows || column >= self.columns {
            outside("element", [row, column], [self.rows, self.columns]);
        }
        self.start.wrapping_add(row * self.stride + column)
    }

    #[inline(always)]
    #[track_caller]
    fn block(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        let rows = positions(rows, self.rows);
        let columns = positions(columns, self.columns);
        if rows.start > rows.end || rows.end > self.rows || columns.start > columns.end || columns.end > self.columns {
            outside("the block", [rows, columns], [self.rows, self.columns]);
        }
        Self {
            start: self.start.wrapping_add(if rows.is_empty() { 0 } else { rows.start * self.stride + columns.start }),
            rows: rows.len(),
            columns: columns.len(),
            spare: if columns.end == self.columns { self.spare } else { 0 },
            ..self
        }
    }

    /// The elements from the first to the end of the last row's padding, if all of those are borrowed.
    #[inline]
    fn hull_length(&self) -> Option<usize> {
        let length = self.rows.checked_sub(1).map_or(0, |last| last * self.stride + self.columns + self.spare);
        (self.owns_gaps || self.rows <= 1).then_some(length)
    }

    /// How many elements it has, if its rows follow one another.
    #[inline]
    fn dense_length(&self) -> Option<usize> {
        (self.rows <= 1 || self.columns == 0 || self.stride == self.columns).then(|| self.rows * self.columns)
    }

    /// The same bytes as another type. The caller checks that they are valid for it.
    #[inline]
    fn cast<U>(self) -> Layout<U> {
        let convert = |count: usize| {
            let bytes = count * size_of::<T>();
            assert!(bytes.is_multiple_of(size_of::<U>()), "the rows of a view hold whole elements");
            bytes / size_of::<U>()
        };
        let columns = convert(self.columns);
        if self.rows == 0 || columns == 0 {
            let start = NonNull::dangling().as_ptr();
            return Layout { start, rows: self.rows, columns, stride: 0, spare: 0, owns_gaps: true };
        }
        let start = self.start.cast::<U>();
        assert!(start.is_aligned(), "a view is aligned for its elements");
        let spare = self.spare * size_of::<T>() / size_of::<U>();
        let stride = if self.rows == 1 { columns + spare } else { convert(self.stride) };
        Layout { start, rows: self.rows, columns, stride, spare, owns_gaps: self.owns_gaps }
    }
}

/// A matrix that a tile codelet reads. Each row is a slice.
///
/// An index outside the view panics, and the run then returns an error that names the grid point.
pub struct View<'a, T>(Layout<T>, PhantomData<&'a [T]>);

/// A matrix that a tile codelet writes, and may read. Each row is a slice.
pub struct ViewMut<'a, T>(Layout<T>, PhantomData<&'a mut [T]>);

/// A view with its rows and columns exchanged, as an operand of a product.
#[derive(Clone, Copy)]
pub struct Transposed<'a, T>(View<'a, T>);

// SAFETY: a view is a shared borrow of its rows.
unsafe impl<T: Sync> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for View<'_, T> {}
// SAFETY: it is an exclusive borrow of its rows.
unsafe impl<T: Send> Send for ViewMut<'_, T> {}
// SAFETY: a shared reference to it only reads.
unsafe impl<T: Sync> Sync for ViewMut<'_, T> {}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<'a> View<'a, u8> {
    /// # Safety
    /// The rows must be valid for `'a`, and nothing may write them meanwhile.
    pub(crate) unsafe fn of_rows(start: *mut u8, rows: usize, columns: usize, stride: usize) -> Self {
        Self(Layout { start, rows, columns, stride, spare: 0, owns_gaps: stride == columns }, PhantomData)
    }
}

impl<'a> ViewMut<'a, u8> {
    /// # Safety
    /// The rows must be valid for `'a` and must not overlap, and nothing else may touch them meanwhile.
    pub(crate) unsafe fn of_rows(start: *mut u8, rows: usize, columns: usize, stride: usize) -> Self {
        Self(Layout { start, rows, columns, stride, spare: 0, owns_gaps: stride == columns }, PhantomData)
    }
}

impl<'a, T: Element> View<'a, T> {
    /// The first elements of a slice, row by row. It panics if there are too few.
    #[track_caller]
    pub fn new(elements: &'a [T], rows: usize, columns: usize) -> Self {
        Self::strided(elements, [rows, columns], columns)
    }

    #[doc(hidden)]
    #[inline]
    #[track_caller]
    pub fn strided(elements: &'a [T], size: [usize; 2], stride: usize) -> Self {
        Self(Layout::within(elements.as_ptr().cast_mut(), elements.len(), size, stride, 0), PhantomData)
    }

    /// How many rows it has.
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// How many elements a row has.
    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// One row.
    #[inline(always)]
    #[track_caller]
    pub fn row(&self, row: usize) -> &'a [T] {
        // SAFETY: the row exists, and the view has borrowed it for `'a`.
        unsafe { slice::from_raw_parts(self.0.row(row), self.0.columns) }
    }

    /// The rows, in order.
    #[inline(always)]
    pub fn iter(self) -> impl ExactSizeIterator<Item = &'a [T]> + DoubleEndedIterator + Clone {
        (0..self.rows()).map(
            #[inline(always)]
            move |row| self.row(row),
        )
    }

    /// Some of its rows and columns.
    #[inline(always)]
    #[track_caller]
    pub fn block(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        Self(self.0.block(rows, columns), PhantomData)
    }

    /// Some of its columns, with all after them as padding.
    #[doc(hidden)]
    #[inline]
    pub fn block_with_padding(self, columns: Range<usize>) -> Self {
        let end = columns.end;
        let block = self.0.block(.., columns);
        Self(Layout { spare: self.padded_columns() - end, ..block }, PhantomData)
    }

    /// All its elements, if there are no gaps between its rows.
    #[inline]
    pub fn as_slice(&self) -> Option<&'a [T]> {
        // SAFETY: the rows follow one another, and the view has borrowed them for `'a`.
        self.0.dense_length().map(|length| unsafe { slice::from_raw_parts(self.0.start, length) })
    }

    /// Its transpose, for a product. Nothing is copied.
    #[inline(always)]
    pub fn transposed(self) -> Transposed<'a, T> {
        Transposed(self)
    }

    /// All elements from its first to the end of its padding, unless the gaps between the rows are another tile's.
    #[doc(hidden)]
    #[inline]
    pub fn hull(&self) -> Option<&'a [T]> {
        // SAFETY: the view has borrowed that many elements for `'a`.
        self.0.hull_length().map(|length| unsafe { slice::from_raw_parts(self.0.start, length) })
    }

    /// Its first element. The pointer may be used to read all its rows.
    #[doc(hidden)]
    #[inline]
    pub fn start(&self) -> *const T {
        self.0.start
    }

    /// From one row to the next, in elements.
    #[doc(hidden)]
    #[inline]
    pub fn stride(&self) -> usize {
        self.0.stride
    }

    /// The columns with the padding after them.
    #[doc(hidden)]
    #[inline]
    pub fn padded_columns(&self) -> usize {
        self.0.columns + self.0.spare
    }

    /// The same bytes as another type. It panics if they are not whole, aligned and valid elements of that.
    #[doc(hidden)]
    #[inline]
    pub fn cast<U: Element>(self) -> View<'a, U> {
        if U::DTYPE != DType::Bool {
            return View(self.0.cast(), PhantomData);
        }
        let bytes = View::<u8>(self.0.cast(), PhantomData);
        let distinct_rows = if bytes.stride() == 0 { 1 } else { bytes.rows() };
        let are_valid = bytes.iter().take(distinct_rows).all(|row| row.iter().fold(0, |all, byte| all | byte) <= 1);
        assert!(are_valid, "a tensor of bool holds a byte that is neither 0 nor 1");
        // The padding and the gaps have not been checked.
        View(Layout { spare: 0, owns_gaps: false, ..bytes.0.cast() }, PhantomData)
    }
}

impl<'a, T> Transposed<'a, T> {
    /// The view that it is the transpose of.
    #[inline(always)]
    pub fn transposed(self) -> View<'a, T> {
        self.0
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// The first elements of a slice, row by row. It panics if there are too few.
    #[track_caller]
    pub fn new(elements: &'a mut [T], rows: usize, columns: usize) -> Self {
        Self::padded(elements, [rows, columns], columns, 0)
    }

    /// With rows that are `stride` apart, and are each followed by `spare` elements of padding.
    #[doc(hidden)]
    #[inline]
    #[track_caller]
    pub fn padded(elements: &'a mut [T], size: [usize; 2], stride: usize, spare: usize) -> Self {
        assert!(size[1].saturating_add(spare) <= stride, "the rows of a view that is written do not overlap");
        Self(Layout::within(elements.as_mut_ptr(), elements.len(), size, stride, spare), PhantomData)
    }

    /// How many rows it has.
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// How many elements a row has.
    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// The same elements, to read.
    #[inline(always)]
    pub fn view(&self) -> View<'_, T> {
        View(self.0, PhantomData)
    }

    /// One row, to read.
    #[inline(always)]
    #[track_caller]
    pub fn row(&self, row: usize) -> &[T] {
        self.view().row(row)
    }

    /// One row.
    #[inline(always)]
    #[track_caller]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row exists, and `self` is its only borrow.
        unsafe { slice::from_raw_parts_mut(self.0.row(row), self.0.columns) }
    }

    /// One row with its padding. A row of scratch memory then has whole vectors, so that a loop over it needs no tail.
    /// A product may overwrite the padding. A result has none, and nor has a block that leaves out the last column.
    #[inline(always)]
    #[track_caller]
    pub fn padded_row_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row exists, and `self` is the only borrow of it and its padding.
        unsafe { slice::from_raw_parts_mut(self.0.row(row), self.0.columns + self.0.spare) }
    }

    /// The rows, in order.
    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [T]> + DoubleEndedIterator {
        let layout = self.0;
        (0..layout.rows).map(
            #[inline(always)]
            // SAFETY: the rows do not overlap, each is given once, and `self` stays borrowed.
            move |row| unsafe { slice::from_raw_parts_mut(layout.row(row), layout.columns) },
        )
    }

    /// Some of its rows and columns, to read.
    #[inline(always)]
    #[track_caller]
    pub fn block(&self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> View<'_, T> {
        self.view().block(rows, columns)
    }

    /// Some of its rows and columns.
    #[inline(always)]
    #[track_caller]
    pub fn block_mut(&mut self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> ViewMut<'_, T> {
        ViewMut(self.0.block(rows, columns), PhantomData)
    }

    /// All its elements, if there are no gaps between its rows.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        // SAFETY: the rows follow one another, and `self` is their only borrow.
        self.0.dense_length().map(|length| unsafe { slice::from_raw_parts_mut(self.0.start, length) })
    }

    /// Sets every element.
    #[inline]
    pub fn fill(&mut self, value: T) {
        self.iter_mut().for_each(|row| row.fill(value));
    }

    #[doc(hidden)]
    #[inline]
    pub fn into_columns(self, columns: Range<usize>) -> Self {
        Self(self.0.block(.., columns), PhantomData)
    }

    /// As [`View::hull`].
    #[doc(hidden)]
    #[inline]
    pub fn hull_mut(&mut self) -> Option<&mut [T]> {
        // SAFETY: `self` is the only borrow of that many elements.
        self.0.hull_length().map(|length| unsafe { slice::from_raw_parts_mut(self.0.start, length) })
    }

    /// As [`View::cast`]. A view of `bool` has no other type, since that could write any byte.
    #[doc(hidden)]
    #[inline]
    pub fn cast<U: Element>(self) -> ViewMut<'a, U> {
        assert!(T::DTYPE != DType::Bool);
        ViewMut(self.view().cast::<U>().0, PhantomData)
    }
}

impl<T: Element> Index<[usize; 2]> for View<'_, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, position: [usize; 2]) -> &T {
        // SAFETY: the element exists, and the view has borrowed it.
        unsafe { &*self.0.element(position) }
    }
}

impl<T: Element> Index<[usize; 2]> for ViewMut<'_, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, position: [usize; 2]) -> &T {
        // SAFETY: the element exists, and the view has borrowed it.
        unsafe { &*self.0.element(position) }
    }
}

impl<T: Element> IndexMut<[usize; 2]> for ViewMut<'_, T> {
    #[inline(always)]
    fn index_mut(&mut self, position: [usize; 2]) -> &mut T {
        // SAFETY: the element exists, and `self` is its only borrow.
        unsafe { &mut *self.0.element(position) }
    }
}

impl<T: Element> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<T: Element> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_block_reaches_its_own_elements_only() {
        let mut elements: Vec<i32> = (0..20).collect();
        let mut whole = ViewMut::padded(&mut elements, [4, 3], 5, 2);
        let mut inner = whole.block_mut(1..3, ..2);
        assert_eq!(format!("{inner:?}"), "[[5, 6], [10, 11]]");
        assert_eq!(inner.padded_row_mut(1), [10, 11]);
        assert_eq!((inner.view().as_slice(), inner.block(1.., ..).as_slice()), (None, Some(&[10, 11][..])));
        inner.fill(-1);
        inner[[1, 1]] = -2;
        assert_eq!(whole.block_mut(2.., 1..).padded_row_mut(0), [-2, 12, 13, 14]);
        assert_eq!(whole.block(4.., 3..).hull(), Some(&[][..]));
        assert_eq!(elements[4..8], [4, -1, -1, 7]);
    }

    #[test]
    fn whatever_is_outside_panics() {
        let elements = [0u8, 1, 2, 1, 0, 1];
        let view = View::new(&elements, 2, 3);
        assert!(catch_unwind(|| view.row(2)).is_err());
        assert!(catch_unwind(|| view[[0, 3]]).is_err());
        assert!(catch_unwind(|| view.block(..=2, ..)).is_err());
        assert!(catch_unwind(|| view.block(.., 4..)).is_err());
        assert!(catch_unwind(|| View::new(&elements, usize::MAX, 2)).is_err());
        assert!(catch_unwind(|| view.cast::<u16>()).is_err());
        assert!(catch_unwind(|| view.cast::<bool>()).is_err());
        assert_eq!(view.block(1.., ..).cast::<bool>().row(0), [true, false, true]);
    }
}
