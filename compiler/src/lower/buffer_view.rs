//! Where the elements of a tensor lie.

use std::{cmp::Reverse, ops::Range};

use serde::{Deserialize, Serialize};
use tilewright_runtime::{BufferId, DType, Region};

use crate::graph::{Area, Type};

/// A view of a buffer. Offsets and strides count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BufferView {
    /// The memory.
    pub buffer: BufferId,
    /// The element type.
    pub dtype: DType,
    /// The first element.
    pub offset: usize,
    /// The logical shape.
    pub shape: Vec<usize>,
    /// The distance between neighbours along each axis.
    pub strides: Vec<usize>,
}

/// The order of axes in which the last is innermost.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

impl BufferView {
    /// Without gaps, with the axes in `order` from outermost to innermost.
    pub(crate) fn dense(buffer: BufferId, dtype: DType, shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Self { buffer, dtype, offset: 0, shape: shape.to_vec(), strides }
    }

    /// A row-major tensor that lies in no buffer, for the arithmetic of positions.
    pub(crate) fn detached(ty: &Type) -> Self {
        Self::dense(BufferId(usize::MAX), ty.dtype, &ty.shape, &row_major(ty.shape.len()))
    }

    /// The same shape from the start of the buffer, in row-major order.
    pub fn as_row_major(&self) -> Self {
        Self::dense(self.buffer, self.dtype, &self.shape, &row_major(self.shape.len()))
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its axes from outermost to innermost.
    pub(crate) fn order(&self) -> Vec<usize> {
        let mut order = row_major(self.shape.len());
        if !self.is_broadcast() {
            order.sort_by_key(|&axis| (Reverse(self.strides[axis]), self.shape[axis] == 1));
        }
        order
    }

    pub(crate) fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    pub(crate) fn is_dense(&self, order: &[usize]) -> bool {
        self.elements() <= 1 || self.merged_stride(order) == Some(1)
    }

    /// Whether its elements follow one another in row-major order.
    pub fn is_row_major(&self) -> bool {
        self.elements() <= 1 || self.stride_of(0..self.shape.len()) == Some(1)
    }

    /// The stride of `axes` taken as one, if they can be. It is 0 if they have one element.
    pub(crate) fn merged_stride(&self, axes: &[usize]) -> Option<usize> {
        self.stride_of(axes.iter().copied())
    }

    fn stride_of(&self, axes: impl Iterator<Item = usize>) -> Option<usize> {
        let mut axes = axes.filter(|&axis| self.shape[axis] != 1);
        let Some(outermost) = axes.next() else { return Some(0) };
        axes.try_fold(self.strides[outermost], |outer, inner| {
            (outer == self.strides[inner] * self.shape[inner]).then_some(self.strides[inner])
        })
    }

    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let pick = |items: &[usize]| order.iter().map(|&axis| items[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), ..*self }
    }

    /// Repeated along new leading axes, and along axes of size 1.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Self {
        let added = shape.len() - self.shape.len();
        let stride = |axis: usize| match axis.checked_sub(added) {
            Some(own) if self.shape[own] == shape[axis] => self.strides[own],
            _ => 0,
        };
        Self { strides: (0..shape.len()).map(stride).collect(), shape: shape.to_vec(), ..*self }
    }

    /// Part of one axis.
    pub(crate) fn sliced(&self, axis: usize, range: &Range<usize>) -> Self {
        let mut part = Self { offset: self.offset + range.start * self.strides[axis], ..self.clone() };
        part.shape[axis] = range.len();
        part
    }

    /// A box of it.
    pub(crate) fn area(&self, area: &Area) -> Self {
        let offset =
            self.offset + area.0.iter().zip(&self.strides).map(|(range, stride)| range.start * stride).sum::<usize>();
        Self { offset, shape: area.shape(), strides: self.strides.clone(), ..*self }
    }

    /// Pairs of regions of equal size that cover it and `other`. Both are boxes of row-major memory, of one shape.
    pub(crate) fn regions_with(&self, other: &Self) -> Vec<[Region; 2]> {
        let axes = Vec::from_iter((0..self.shape.len()).filter(|&axis| self.shape[axis] != 1));
        let nests = |&outer: &usize, &inner: &usize| {
            [self, other].iter().all(|view| view.merged_stride(&[outer, inner]).is_some())
        };
        // Each run of axes that both can take as one, as its size and its two strides.
        let merged = |run: &[usize]| {
            (
                run.iter().map(|&axis| self.shape[axis]).product(),
                [self, other].map(|view| view.strides[run[run.len() - 1]]),
            )
        };
        let mut runs: Vec<(usize, [usize; 2])> = axes.chunk_by(nests).map(merged).collect();
        let (columns, _) = runs.pop_if(|(_, strides)| *strides == [1, 1]).unwrap_or((1, [1, 1]));
        let (rows, pitches) = runs.pop().unwrap_or((1, [columns; 2]));
        let starts = runs.iter().fold(vec![[self.offset, other.offset]], |starts, &(size, [own, others])| {
            starts
                .iter()
                .flat_map(|&[a, b]| (0..size).map(move |index| [a + index * own, b + index * others]))
                .collect()
        });
        let bytes = self.dtype.bytes();
        let region = |side: usize, start: [usize; 2]| Region {
            buffer: [self, other][side].buffer,
            offset: start[side] * bytes,
            rows,
            row_bytes: columns * bytes,
            pitch: pitches[side] * bytes,
        };
        starts.into_iter().map(|start| [0, 1].map(|side| region(side, start))).collect()
    }

    /// One position of the first axis, without that axis.
    pub(crate) fn at(&self, index: usize) -> Self {
        let offset = self.offset + index * self.strides[0];
        Self { offset, shape: self.shape[1..].to_vec(), strides: self.strides[1..].to_vec(), ..*self }
    }

    /// The same elements with another shape, if strides can express that.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut strides = vec![0; shape.len()];
        let mut from = self.shape.len();
        let mut to = shape.len();
        while to > 0 && self.elements() > 1 {
            // The fewest innermost axes that are left, on each side, that have as many elements.
            let from_end = from;
            let to_end = to;
            let mut old = 1;
            let mut new = shape[to - 1];
            to -= 1;
            while old != new {
                if old < new {
                    from -= 1;
                    old *= self.shape[from];
                } else {
                    to -= 1;
                    new *= shape[to];
                }
            }
            let mut stride = self.stride_of(from..from_end)?;
            for axis in (to..to_end).rev() {
                strides[axis] = stride;
                stride *= shape[axis];
            }
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }

    /// The offset, from the first element, of the one at a row-major position.
    pub(crate) fn offset_of(&self, mut position: usize) -> usize {
        let mut offset = 0;
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            offset += position % size * stride;
            position /= size;
        }
        offset
    }

    /// Copies row-major `bytes` to their places in the buffer's `memory`.
    pub fn store(&self, bytes: &[u8], memory: &mut [u8]) {
        self.copy(bytes, &mut memory[self.offset * self.dtype.bytes()..], true);
    }

    /// The reverse of [`Self::store`].
    pub fn load(&self, memory: &[u8], bytes: &mut [u8]) {
        self.copy(&memory[self.offset * self.dtype.bytes()..], bytes, false);
    }

    fn copy(&self, from: &[u8], to: &mut [u8], stores: bool) {
        match self.dtype.bytes() {
            size if self.is_row_major() || self.elements() == 0 => {
                to[..self.elements() * size].copy_from_slice(&from[..self.elements() * size])
            }
            1 => self.reorder::<1>(from, to, stores),
            2 => self.reorder::<2>(from, to, stores),
            4 => self.reorder::<4>(from, to, stores),
            _ => self.reorder::<8>(from, to, stores),
        }
    }

    /// Copies in blocks along the axis that is innermost in memory, so that reads and writes both use whole cache lines.
    fn reorder<const N: usize>(&self, from: &[u8], to: &mut [u8], stores: bool) {
        const NEIGHBOURS: usize = 16;
        let from = from.as_chunks::<N>().0;
        let to = to.as_chunks_mut::<N>().0;
        let rank = self.shape.len();
        let plain = self.as_row_major();
        let [source, target] = if stores { [&plain.strides, &self.strides] } else { [&self.strides, &plain.strides] };
        let inner = self.order().into_iter().rfind(|&axis| self.shape[axis] > 1).unwrap_or(0);
        let others: Vec<usize> = (0..rank).rev().filter(|&axis| axis != inner && self.shape[axis] > 1).collect();
        for first in (0..self.shape[inner]).step_by(NEIGHBOURS) {
            let mut position = vec![0; rank];
            let mut read = 0;
            let mut written = 0;
            for _ in 0..self.elements() / self.shape[inner] {
                for index in first..self.shape[inner].min(first + NEIGHBOURS) {
                    to[written + index * target[inner]] = from[read + index * source[inner]];
                }
                for &axis in &others {
                    position[axis] += 1;
                    read += source[axis];
                    written += target[axis];
                    if position[axis] < self.shape[axis] {
                        break;
                    }
                    read -= position[axis] * source[axis];
                    written -= position[axis] * target[axis];
                    position[axis] = 0;
                }
            }
        }
    }

    /// The range of offsets, from the first element, that holds all elements in a range of row-major positions.
    pub(crate) fn hull(&self, positions: &Range<usize>) -> Range<usize> {
        if positions.is_empty() || self.is_row_major() {
            return positions.clone();
        }
        let mut low = 0;
        let mut high = 0;
        let mut inner = self.elements();
        let mut has_wrapped = false;
        for (size, stride) in self.shape.iter().zip(&self.strides) {
            inner /= size;
            let [first, last] = if has_wrapped {
                [0, size - 1]
            } else {
                [positions.start, positions.end - 1].map(|at| at / inner % size)
            };
            low += first * stride;
            high += last * stride;
            has_wrapped = has_wrapped || first != last;
        }
        low..high + 1
    }

    /// The bytes of some runs of `width` elements, counted from the first element.
    pub(crate) fn rows(&self, rows: &Range<usize>, width: usize) -> Region {
        let byte = |row: usize| (self.offset + row * width) * self.dtype.bytes();
        Region::contiguous(
            self.buffer,
            if rows.is_empty() || width == 0 { 0..0 } else { byte(rows.start)..byte(rows.end) },
        )
    }

    /// The bytes that cover every element.
    pub(crate) fn whole(&self) -> Region {
        self.rows(&self.hull(&(0..self.elements())), 1)
    }

    /// Part of a dense matrix with `width` columns, with one row of the region for each of its own.
    pub(crate) fn block(&self, rows: &Range<usize>, columns: &Range<usize>, width: usize) -> Region {
        let bytes = self.dtype.bytes();
        let offset = (self.offset + rows.start * width + columns.start) * bytes;
        Region { buffer: self.buffer, offset, rows: rows.len(), row_bytes: columns.len() * bytes, pitch: width * bytes }
    }
}
