//! A value of the graph, with the operations that lowerings are made of.

use std::ops::Range;

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::{Graph, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::Importer;
use super::term::{Term, computed, map};
use crate::limits;

#[derive(Clone, Copy)]
pub(super) struct Tensor<'a> {
    pub importer: &'a Importer,
    pub value: Value,
}

impl PartialEq for Tensor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Importer {
    pub fn tensor(&self, value: Value) -> Tensor<'_> {
        Tensor { importer: self, value }
    }

    pub fn build(&self, work: impl FnOnce(&mut Graph) -> Result<Value>) -> Result<Tensor<'_>> {
        let value = work(&mut self.graph.borrow_mut())?;
        if value.0 > self.last_value {
            fail!(OutOfMemory, "the model becomes more than the limit of {} tensors", limits::VALUES);
        }
        Ok(self.tensor(value))
    }

    pub fn concat<'a>(&'a self, parts: &[Tensor<'a>], axis: usize) -> Result<Tensor<'a>> {
        self.build(|graph| graph.concat(&values(parts), axis))
    }

    /// Joins tensors along a new axis.
    pub fn stack<'a>(&'a self, parts: &[Tensor<'a>], axis: usize) -> Result<Tensor<'a>> {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
    }
}

pub(super) fn values(tensors: &[Tensor<'_>]) -> Vec<Value> {
    tensors.iter().map(|tensor| tensor.value).collect()
}

/// Checks an index into `count` items. A negative index counts from the end.
pub fn position(what: &str, index: i64, count: usize) -> Result<usize> {
    match count as i64 {
        count if (-count..count).contains(&index) => Ok(index.rem_euclid(count) as usize),
        count => fail!(Graph, "the {what} is {index}, but must be from {} to {}", -count, count - 1),
    }
}

/// Checks that `axes` are distinct axes of a tensor of this rank. Negative ones count from the end.
pub fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut distinct = Vec::new();
    for &axis in axes {
        match position("axis", axis, rank)? {
            axis if distinct.contains(&axis) => fail!(Graph, "the axes {axes:?} name axis {axis} twice"),
            axis => distinct.push(axis),
        }
    }
    Ok(distinct)
}

/// Queries of the tensor's type, and checks that return the tensor if it passes.
impl Tensor<'_> {
    pub fn ty(self) -> Type {
        self.importer.graph.borrow().ty(self.value).clone()
    }

    pub fn shape(self) -> Vec<usize> {
        self.ty().shape
    }

    pub fn dtype(self) -> DType {
        self.importer.graph.borrow().dtype(self.value)
    }

    /// Whether it stands in for what a cache holds. Its length then says nothing of where the new positions are.
    pub fn is_past(self) -> bool {
        self.importer.graph.borrow().is_past(self.value)
    }

    pub fn rank(self) -> usize {
        self.importer.graph.borrow().shape(self.value).len()
    }

    pub fn elements(self) -> usize {
        self.importer.graph.borrow().ty(self.value).elements()
    }

    /// The size of an axis that exists.
    pub fn size(self, axis: usize) -> usize {
        self.importer.graph.borrow().shape(self.value)[axis]
    }

    pub fn dims<const N: usize>(self) -> Result<[usize; N]> {
        self.shape().try_into().or_else(|_| fail!(Graph, "it needs a tensor of rank {N}, not {}", self.ty()))
    }

    pub fn axis(self, axis: i64) -> Result<usize> {
        position("axis", axis, self.rank()).map_err(|error| error.about(format_args!("in {}", self.ty())))
    }

    fn require(self, holds: bool, what: impl std::fmt::Display) -> Result<Self> {
        if holds { Ok(self) } else { fail!(Graph, "it needs {what}, not {}", self.ty()) }
    }

    pub fn at_least(self, rank: usize) -> Result<Self> {
        self.require(self.rank() >= rank, format_args!("a rank of at least {rank}"))
    }

    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        self.require(self.shape() == shape, format_args!("the shape {shape:?}"))
    }

    pub fn like(self, other: Self) -> Result<Self> {
        self.require(self.dtype() == other.dtype(), other.dtype())
    }

    pub fn float(self) -> Result<Self> {
        self.require(self.dtype().is_float(), "floats")
    }

    pub fn integer(self) -> Result<Self> {
        self.require(self.dtype().is_integer(), "integers")
    }

    pub fn numeric(self) -> Result<Self> {
        self.require(self.dtype() != DType::Bool, "numbers")
    }

    pub fn boolean(self) -> Result<Self> {
        self.require(self.dtype() == DType::Bool, "bool")
    }
}

impl<'a> Tensor<'a> {
    pub fn then(self, work: impl FnOnce(&mut Graph, Value) -> Result<Value>) -> Result<Self> {
        self.importer.build(|graph| work(graph, self.value))
    }

    /// `formula` of each element, in the same type.
    pub fn map(self, formula: impl for<'b> FnOnce(Term<'b>) -> Term<'b>) -> Result<Self> {
        map([self], self.dtype(), |[x]| formula(x))
    }

    /// `formula` of each pair of elements, in this one's type.
    pub fn zip(self, other: Self, formula: impl for<'b> FnOnce(Term<'b>, Term<'b>) -> Term<'b>) -> Result<Self> {
        map([self, other], self.dtype(), |[a, b]| formula(a, b))
    }

    /// Picks from `then` where this tensor is true, and from `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: Self) -> Result<Self> {
        map([self.boolean()?, then, otherwise.like(then)?], then.dtype(), |[test, a, b]| test.select(a, b))
    }

    pub fn cast(self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype { Ok(self) } else { map([self], dtype, |[x]| x) }
    }

    /// Casts floats of fewer than 32 bits to `f32`, in which they are computed.
    pub fn widened(self) -> Result<Self> {
        self.cast(computed(self.dtype()))
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.then(|graph, x| graph.reshape(x, shape))
    }

    pub fn scalar(self) -> Result<Self> {
        self.require(self.elements() == 1, "one element")?.reshape(&[])
    }

    /// Reshapes, replacing `axes` by new axes of `sizes`.
    pub fn regroup(self, axes: Range<usize>, sizes: &[usize]) -> Result<Self> {
        self.at_least(axes.end)?.then(|graph, x| {
            let shape = graph.shape(x);
            graph.reshape(x, &[&shape[..axes.start], sizes, &shape[axes.end..]].concat())
        })
    }

    /// Reshapes, merging `axes` into one.
    pub fn merge(self, axes: Range<usize>) -> Result<Self> {
        self.regroup(axes.clone(), &[limits::product(&self.at_least(axes.end)?.shape()[axes])])
    }

    /// Reshapes, splitting an axis into `[parts, size / parts]`.
    pub fn divide(self, axis: usize, parts: usize) -> Result<Self> {
        let size = self.at_least(axis + 1)?.size(axis);
        self.require(parts > 0 && size.is_multiple_of(parts), format_args!("{parts} equal parts of axis {axis}"))?
            .regroup(axis..axis + 1, &[parts, size / parts])
    }

    pub fn unsqueeze(self, axis: usize) -> Result<Self> {
        self.regroup(axis..axis, &[1])
    }

    /// Appends axes of size 1, so that its first axis broadcasts along `axis` of a tensor of this rank.
    pub fn along(self, axis: usize, rank: usize) -> Result<Self> {
        self.regroup(self.rank()..self.rank(), &vec![1; rank.saturating_sub(axis + self.rank())])
    }

    pub fn permute(self, order: &[usize]) -> Result<Self> {
        self.pass_note(self.then(|graph, x| graph.permute(x, order))?, order)
    }

    pub fn transpose(self) -> Result<Self> {
        let swapped = self.then(Graph::transpose)?;
        if self.rank() == 2 { self.pass_note(swapped, &[1, 0]) } else { Ok(swapped) }
    }

    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        self.then(|graph, x| graph.move_axis(x, from, to))
    }

    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        self.then(|graph, x| graph.broadcast(x, shape))
    }

    /// Broadcasts one axis from size 1 to `size`.
    pub fn broadcast_axis(self, axis: usize, size: usize) -> Result<Self> {
        let mut shape = self.at_least(axis + 1)?.shape();
        shape[axis] = size;
        self.broadcast(&shape)
    }

    /// Repeats each position of an axis `count` times in a row.
    pub fn repeat_each(self, axis: usize, count: usize) -> Result<Self> {
        if count == 1 {
            Ok(self)
        } else {
            self.unsqueeze(axis + 1)?.broadcast_axis(axis + 1, count)?.merge(axis..axis + 2)
        }
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.then(|graph, x| graph.slice(x, axis, range))
    }

    /// Selects one position of an axis, and drops that axis.
    pub fn at(self, axis: usize, index: usize) -> Result<Self> {
        self.slice(axis, index..index + 1)?.regroup(axis..axis + 1, &[])
    }

    /// Pads an axis with the scalar `filler`. `counts` are for its start and its end.
    pub fn pad(self, axis: usize, counts: [usize; 2], filler: Self) -> Result<Self> {
        let [before, after] = counts.map(|count| {
            let mut shape = self.at_least(axis + 1)?.shape();
            shape[axis] = count;
            filler.broadcast(&shape)
        });
        self.importer.concat(&[before?, self, after?], axis)
    }

    pub fn pad_with(self, axis: usize, counts: [usize; 2], number: f64) -> Result<Self> {
        self.pad(axis, counts, self.importer.full(self.dtype(), &[], number)?)
    }

    /// Replaces `axis` by the axes of `indices`, where -1 is the last.
    pub fn gather(self, axis: usize, indices: Self) -> Result<Self> {
        self.then(|graph, x| graph.gather_wrapping(x, axis, indices.value, true))
    }

    /// Picks `count` positions along an axis, where `source` maps each new position to an old one. If those are evenly
    /// spaced and rising, the result is a view.
    pub fn take(self, axis: usize, count: usize, source: impl FnMut(usize) -> usize) -> Result<Self> {
        let size = self.size(axis);
        let sources = Vec::from_iter((0..limits::table(&[count])?).map(source));
        let Some(&first) = sources.first() else { return self.slice(axis, 0..0) };
        let step = sources.get(1).map_or(1, |second| second.saturating_sub(first));
        if step > 0
            && step.saturating_mul(count) <= size
            && sources.iter().copied().eq((first..size).step_by(step).take(count))
        {
            let start = first.min(size - step * count);
            let window = self.slice(axis, start..start + step * count)?;
            return if step == 1 { Ok(window) } else { window.divide(axis, count)?.at(axis + 1, first - start) };
        }
        let indices = self.importer.table(&[count], |position| sources[position] as i64)?;
        // Channels lie innermost, so with them last a gather copies long rows.
        let last = self.rank() - 1;
        if axis < 2 {
            self.gather(axis, indices)
        } else {
            self.move_axis(1, last)?.gather(axis - 1, indices)?.move_axis(last, 1)
        }
    }

    pub fn flip(self, axis: usize) -> Result<Self> {
        let size = self.size(axis);
        self.take(axis, size, |position| size - 1 - position)
    }

    /// Reduces `axes`, which stay with size 1. The result has the accumulator's type.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Result<Self> {
        let mut shape = self.shape();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if axes.is_empty() {
            self.widened()
        } else {
            self.then(|graph, x| graph.reduce(reduction, x, axes))?.reshape(&shape)
        }
    }

    pub fn sum(self, axes: &[usize]) -> Result<Self> {
        self.reduce(Reduction::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Result<Self> {
        let count: usize = axes.iter().map(|&axis| self.size(axis)).product();
        self.sum(axes)?.map(|sum| sum / count as f64)
    }
}
