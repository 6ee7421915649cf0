//! Boxes of a tensor's elements.

use std::{fmt, ops::Range};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

/// A range of positions along each axis of a tensor.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Area(pub Vec<Range<usize>>);

impl fmt::Debug for Area {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Area {
    /// All of a tensor.
    pub fn whole(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&size| 0..size).collect())
    }

    /// The boxes that a range of row-major positions consists of, in order.
    pub(crate) fn of_span(shape: &[usize], span: Range<usize>) -> Vec<Self> {
        let Some((_, inner)) = shape.split_first() else { return span.map(|_| Self(Vec::new())).collect() };
        let size: usize = inner.iter().product();
        let mut areas = Vec::new();
        let mut at = span.start;
        while at < span.end {
            let index = at / size;
            let first = index * size;
            let whole = if at == first { (span.end - at) / size } else { 0 };
            if whole > 0 {
                areas.push(Self::whole(inner).under(index..index + whole));
                at += whole * size;
            } else {
                let end = span.end.min(first + size);
                let parts = Self::of_span(inner, at - first..end - first);
                areas.extend(parts.iter().map(|part| part.under(index..index + 1)));
                at = end;
            }
        }
        areas
    }

    /// The same, with one more axis before its own.
    pub(crate) fn under(&self, outer: Range<usize>) -> Self {
        Self([outer].into_iter().chain(self.0.iter().cloned()).collect())
    }

    pub(crate) fn shape(&self) -> Vec<usize> {
        self.0.iter().map(Range::len).collect()
    }

    pub(crate) fn elements(&self) -> usize {
        self.0.iter().map(Range::len).product()
    }

    /// Whether it is a box of a tensor of this shape.
    pub(crate) fn fits(&self, shape: &[usize]) -> bool {
        self.0.len() == shape.len()
            && self.0.iter().zip(shape).all(|(range, &size)| range.start <= range.end && range.end <= size)
    }

    /// How many elements both have.
    pub(crate) fn shared_elements(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).map(|(a, b)| common(a, b).len()).product()
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.shared_elements(other) == other.elements()
    }

    /// The elements that both have, if there are any.
    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        (self.shared_elements(other) > 0)
            .then(|| Self(self.0.iter().zip(&other.0).map(|(a, b)| common(a, b)).collect()))
    }

    /// The smallest box that holds both.
    pub(crate) fn hull(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)).collect())
    }

    /// Boxes that hold, once, each of its elements that `other` lacks.
    pub(crate) fn without(mut self, other: &Self) -> Vec<Self> {
        let Some(inner) = self.intersection(other) else { return vec![self] };
        let mut rest = Vec::new();
        for (axis, inner) in inner.0.into_iter().enumerate() {
            let Range { start, end } = self.0[axis];
            for side in [start..inner.start, inner.end..end].into_iter().filter(|side| !side.is_empty()) {
                rest.push(Self(crate::ops::replaced(&self.0, axis, side)));
            }
            self.0[axis] = inner;
        }
        rest
    }

    /// Its positions, counted from the first of `outer`.
    pub(crate) fn within(&self, outer: &Self) -> Self {
        Self(self.0.iter().zip(&outer.0).map(|(own, outer)| own.start - outer.start..own.end - outer.start).collect())
    }

    /// Calls `visit` with the index of each area, and those of the areas before it that it meets, until that breaks off.
    ///
    /// The order is that of a sweep along one axis, which spares comparing all pairs.
    fn sweep<B>(
        areas: &[Self],
        mut visit: impl FnMut(usize, &mut dyn Iterator<Item = usize>) -> Option<B>,
    ) -> Option<B> {
        let mut order = Vec::from_iter((0..areas.len()).filter(|&index| areas[index].elements() > 0));
        let starts = |axis: &usize| FxHashSet::from_iter(areas.iter().map(|area| area.0[*axis].start)).len();
        let axis = (0..areas.first()?.0.len()).rev().max_by_key(starts);
        let along = |index: usize| axis.map_or(0..1, |axis| areas[index].0[axis].clone());
        order.sort_by_cached_key(|&index| along(index).start);
        let mut open = Vec::new();
        order.into_iter().find_map(|index| {
            open.retain(|&other| along(other).end > along(index).start);
            let outcome = visit(
                index,
                &mut open.iter().copied().filter(|&other| areas[other].shared_elements(&areas[index]) > 0),
            );
            open.push(index);
            outcome
        })
    }

    /// The indices of two areas that share an element, in rising order.
    pub(crate) fn overlap(areas: &[Self]) -> Option<[usize; 2]> {
        Self::sweep(areas, |index, met| met.next().map(|other| [index.min(other), index.max(other)]))
    }

    /// Gives each area a layer, so that those of one layer share no element.
    pub(crate) fn layers(areas: &[Self]) -> Vec<usize> {
        // Many areas are often the same, and comparing those with one another would take quadratic time.
        let mut distinct = Vec::new();
        let mut known = FxHashMap::default();
        let mut number = |area| {
            let (index, copies) = known.entry(area).or_insert_with(|| {
                distinct.push(Self::clone(area));
                (distinct.len() - 1, 0)
            });
            *copies += 1;
            (*index, *copies - 1)
        };
        let numbers = Vec::from_iter(areas.iter().map(&mut number));
        let mut colours = vec![0; distinct.len()];
        Self::sweep::<()>(&distinct, |index, met| {
            let taken = FxHashSet::from_iter(met.map(|other| colours[other]));
            colours[index] = (0..).find(|colour| !taken.contains(colour))?;
            None
        });
        let count = colours.iter().max().map_or(1, |last| last + 1);
        numbers.into_iter().map(|(index, copy)| copy * count + colours[index]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: [usize; 3] = [3, 2, 3];

    /// The row-major positions of its elements, in order.
    fn positions(area: &Area) -> Vec<usize> {
        let axes = area.0.iter().zip(SHAPE);
        axes.fold(vec![0], |outer, (range, size)| {
            outer.iter().flat_map(|at| range.clone().map(move |own| at * size + own)).collect()
        })
    }

    fn all_areas() -> Vec<Area> {
        let ranges = |size: usize| (0..=size).flat_map(move |start| (start..=size).map(move |end| start..end));
        SHAPE.iter().rev().fold(vec![Area(Vec::new())], |inner, &size| {
            ranges(size).flat_map(|range| inner.iter().map(move |area| area.under(range.clone()))).collect()
        })
    }

    #[test]
    fn a_span_is_its_boxes_in_order() {
        for span in (0..=18).flat_map(|start| (start..=18).map(move |end| start..end)) {
            let boxes = Area::of_span(&SHAPE, span.clone());
            assert_eq!(Vec::from_iter(boxes.iter().flat_map(positions)), Vec::from_iter(span));
        }
    }

    #[test]
    fn differences_and_overlaps_are_those_of_the_elements() {
        let areas = all_areas();
        for (a, b) in areas.iter().step_by(3).flat_map(|a| areas.iter().step_by(7).map(move |b| (a, b))) {
            let expected = Vec::from_iter(positions(a).into_iter().filter(|at| !positions(b).contains(at)));
            let mut rest = Vec::from_iter(a.clone().without(b).iter().flat_map(positions));
            rest.sort_unstable();
            assert_eq!(rest, expected);
            assert_eq!(Area::overlap(&[a.clone(), b.clone()]).is_some(), expected.len() < a.elements());
        }
        let areas = [&areas[..], &areas[200..]].concat();
        let layers = Area::layers(&areas);
        for (a, b) in (0..areas.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            assert!(layers[a] != layers[b] || areas[a].shared_elements(&areas[b]) == 0);
        }
    }
}
