//! The blocks of tensors that the points of a grid get, and calling a tile codelet on them.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use tilewright_codelets::tile::TileCodelet;
use tilewright_compiler::ops::{MAX_GRID_POINTS, Viewed, grid_point};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Element, Result, fail, positions};

use super::Tensor;
use super::handle::{GraphId, Handle, State};
use crate::shape::dim::Sizes;
use crate::shape::{AnyShape, Dim, Shape};

/// The two ends of a block along one axis.
pub(super) type Ends = (Bound<usize>, Bound<usize>);

mod sealed {
    pub trait Axis {
        fn ends(self) -> super::Ends;
    }

    pub trait Axes {
        fn axes(self) -> Vec<super::Ends>;
    }
}
pub(crate) use sealed::Axes;

/// What a block takes of one axis: a position, or a range of any kind.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a part of an axis",
    note = "write a `usize`, or a range such as `2..5` or `..`"
)]
pub trait AxisRange: sealed::Axis {}

/// A block of a tensor of shape `S`: a tuple with an [`AxisRange`] for each axis. For one axis it needs no tuple.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a block of a tensor of shape `{S}`",
    label = "this needs a position or a range for each axis",
    note = "write a tuple such as `(head, 0..64, ..)`"
)]
pub trait Block<S>: Axes {}

impl sealed::Axis for usize {
    fn ends(self) -> Ends {
        (Bound::Included(self), Bound::Included(self))
    }
}

impl AxisRange for usize {}

macro_rules! ranges {
    ($($range:ty),*) => {$(
        impl sealed::Axis for $range {
            fn ends(self) -> Ends {
                (RangeBounds::<usize>::start_bound(&self).cloned(), RangeBounds::<usize>::end_bound(&self).cloned())
            }
        }

        impl AxisRange for $range {}
    )*};
}
ranges!(Range<usize>, RangeFrom<usize>, RangeFull, RangeInclusive<usize>, RangeTo<usize>, RangeToInclusive<usize>);

impl<A: AxisRange> Axes for A {
    fn axes(self) -> Vec<Ends> {
        vec![self.ends()]
    }
}

#[diagnostic::do_not_recommend]
impl<A: AxisRange, D: Dim> Block<(D,)> for A {}
#[diagnostic::do_not_recommend]
impl<A: Axes> Block<AnyShape> for A {}

macro_rules! tuples {
    ($(($($axis:ident $dim:ident $index:tt),*))*) => {$(
        impl<$($axis: AxisRange),*> Axes for ($($axis,)*) {
            fn axes(self) -> Vec<Ends> {
                vec![$(self.$index.ends()),*]
            }
        }

        #[diagnostic::do_not_recommend]
        impl<$($axis: AxisRange, $dim: Dim),*> Block<($($dim,)*)> for ($($axis,)*) {}
    )*};
}
tuples!(() (A G 0) (A G 0, B H 1) (A G 0, B H 1, C I 2) (A G 0, B H 1, C I 2, D J 3) (A G 0, B H 1, C I 2, D J 3, E K 4)
    (A G 0, B H 1, C I 2, D J 3, E K 4, F L 5));

/// The box of a tensor of this shape. Axes beyond the tensor's are kept, for the graph to refuse.
pub(crate) fn area(axes: &[Ends], shape: &[usize]) -> compiler::Area {
    let size = |axis: usize| shape.get(axis).copied().unwrap_or(0);
    compiler::Area(axes.iter().enumerate().map(|(axis, &ends)| positions(ends, size(axis))).collect())
}

/// The part at `index` when `length` positions are cut into `count` even parts, as a [`Mapping`](super::Mapping) cuts them.
/// An index beyond the parts gives positions beyond the length.
pub fn chunk(index: usize, count: usize, length: usize) -> Range<usize> {
    let start = |index: u128| usize::try_from(length as u128 * index / count.max(1) as u128).unwrap_or(usize::MAX);
    start(index as u128)..start(index as u128 + 1)
}

#[derive(Clone)]
enum Source {
    Tensor(Handle),
    ResultLike(Handle),
    ResultOfType(fn(&Sizes) -> Result<Vec<usize>>),
    ResultOfShape(Vec<usize>),
}

/// Gives the block of a grid point.
type Rule<'a, const RANK: usize> = Box<dyn Fn([usize; RANK]) -> Vec<Ends> + 'a>;

/// An argument of a call, without its types.
pub struct Argument<'a, const RANK: usize> {
    source: Source,
    /// None if every point gets the whole tensor.
    rule: Option<Rule<'a, RANK>>,
}

impl<'a, const RANK: usize> Argument<'a, RANK> {
    fn new<B: Axes>(source: Source, rule: impl Fn([usize; RANK]) -> B + 'a) -> Self {
        Self { source, rule: Some(Box::new(move |point| rule(point).axes())) }
    }
}

/// A tensor with the block of it that each point of a grid gets, as [`Tensor::blocks`] makes it.
pub struct Blocks<'a, T, const RANK: usize>(Argument<'a, RANK>, PhantomData<T>);

/// A new tensor with the block of it that each point of a grid writes, as [`NewTensor::blocks`] makes it.
pub struct ResultBlocks<'a, S, const RANK: usize>(Argument<'a, RANK>, PhantomData<S>);

impl<'a, T, const RANK: usize> From<Blocks<'a, T, RANK>> for Argument<'a, RANK> {
    fn from(blocks: Blocks<'a, T, RANK>) -> Self {
        blocks.0
    }
}

impl<'a, S, const RANK: usize> From<ResultBlocks<'a, S, RANK>> for Argument<'a, RANK> {
    fn from(blocks: ResultBlocks<'a, S, RANK>) -> Self {
        blocks.0
    }
}

impl<T: Element, S: Shape> Tensor<T, S> {
    /// This tensor as an argument of a tile codelet. `block` takes a grid point, and gives the block that it gets.
    ///
    /// The codelet sees a matrix: the last axis gives its columns, and all others together its rows.
    pub fn blocks<'a, B: Block<S>, const RANK: usize>(
        self,
        block: impl Fn([usize; RANK]) -> B + 'a,
    ) -> Blocks<'a, T, RANK> {
        Blocks(Argument::new(Source::Tensor(self.handle), block), PhantomData)
    }

    /// As [`blocks`](Self::blocks), where every grid point gets all of it.
    pub fn whole<const RANK: usize>(self) -> Blocks<'static, T, RANK> {
        Blocks(Argument { source: Source::Tensor(self.handle), rule: None }, PhantomData)
    }
}

/// The shape of a tile codelet's result. Elements that no grid point gets are zero.
#[derive(Clone)]
pub struct NewTensor<S>(Source, PhantomData<S>);

/// A result of the shape `S`.
pub fn result<S: Shape>() -> NewTensor<S> {
    NewTensor(Source::ResultOfType(Sizes::required::<S>), PhantomData)
}

/// A result with the shape of `tensor`.
pub fn result_like<T: Element, S: Shape>(tensor: Tensor<T, S>) -> NewTensor<S> {
    NewTensor(Source::ResultLike(tensor.handle), PhantomData)
}

/// A result with a shape that is known only at run time.
pub fn result_with_shape(shape: &[usize]) -> NewTensor<AnyShape> {
    NewTensor(Source::ResultOfShape(shape.into()), PhantomData)
}

impl<S: Shape> NewTensor<S> {
    /// As [`Tensor::blocks`]. The blocks must not overlap.
    pub fn blocks<'a, B: Block<S>, const RANK: usize>(
        self,
        block: impl Fn([usize; RANK]) -> B + 'a,
    ) -> ResultBlocks<'a, S, RANK> {
        ResultBlocks(Argument::new(self.0, block), PhantomData)
    }

    /// All of it, for a grid of one point.
    pub fn whole<const RANK: usize>(self) -> ResultBlocks<'static, S, RANK> {
        ResultBlocks(Argument { source: self.0, rule: None }, PhantomData)
    }
}

/// Calls `codelet` at each point of `grid`, and gives its new results.
#[track_caller]
pub fn call_tiles<const RANK: usize, const RESULTS: usize>(
    codelet: TileCodelet,
    grid: [usize; RANK],
    arguments: Vec<Argument<'_, RANK>>,
) -> [Handle; RESULTS] {
    let points = grid.iter().copied().fold(1, usize::saturating_mul);
    // The user's closures may look at the graph, so they run before it is locked.
    let evaluate = |Argument { source, rule }: Argument<'_, RANK>| {
        let at = |rule: &Rule<'_, RANK>, position| {
            let point = grid_point(&grid, position);
            rule(std::array::from_fn(|axis| point[axis]))
        };
        let count = if points <= MAX_GRID_POINTS { points } else { 0 };
        (source, rule.map(|rule| (0..count).map(|position| at(&rule, position)).collect()))
    };
    let (graph, results) = record(codelet, &grid, points, arguments.into_iter().map(evaluate).collect());
    std::array::from_fn(|index| graph.handle(results.as_ref().map(|results| results[index])))
}

/// A tensor with the block of each point, unless each gets all of it.
type Evaluated = (Source, Option<Vec<Vec<Ends>>>);

#[track_caller]
fn record(
    codelet: TileCodelet,
    grid: &[usize],
    points: usize,
    arguments: Vec<Evaluated>,
) -> (GraphId, Option<Vec<Value>>) {
    let handle = |(source, _): &Evaluated| match source {
        Source::Tensor(handle) | Source::ResultLike(handle) => Some(*handle),
        _ => None,
    };
    let handles = Vec::from_iter(arguments.iter().filter_map(handle));
    let graph = GraphId::of(&handles);
    let results = graph.record(codelet.name(), &handles, |State { graph, sizes, .. }, mut values| {
        if points > MAX_GRID_POINTS {
            fail!(Graph, "the grid {grid:?} has more than {MAX_GRID_POINTS} points: give each point a larger block");
        }
        let mut next = || *values.split_off_first().expect("there is a value for each handle");
        let mut views = Vec::new();
        for (source, blocks) in arguments {
            let viewed = match source {
                Source::Tensor(_) => Viewed::Tensor(next()),
                Source::ResultLike(_) => Viewed::Result(graph.shape(next()).into()),
                Source::ResultOfType(shape) => Viewed::Result(shape(sizes)?),
                Source::ResultOfShape(shape) => Viewed::Result(shape),
            };
            let shape = viewed.shape(graph);
            let areas = match blocks {
                Some(blocks) => blocks.iter().map(|axes| area(axes, shape)).collect(),
                None => vec![compiler::Area::whole(shape); points].into(),
            };
            views.push((viewed, areas));
        }
        graph.call_tiles(codelet, grid, views)
    });
    (graph, results)
}

/// Keeps the methods that put a tile codelet in a graph.
#[macro_export]
#[doc(hidden)]
macro_rules! with_graphs {
    ($($methods:tt)*) => { $($methods)* };
}
