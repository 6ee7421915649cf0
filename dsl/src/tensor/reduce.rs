//! Reductions. Sums of floats are taken in `f32`, in an order that the shape and the layout decide.

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Element, Float, Result};

use super::{Tensor, elementwise::check_broadcast};
use crate::shape::{AnyShape, Broadcast, HasAxis, Shape};

fn reduce(
    graph: &mut compiler::Graph,
    reduction: Reduction,
    mut value: Value,
    axes: &[usize],
    dtype: DType,
) -> Result<Value> {
    if graph.dtype(value) == DType::Bool {
        value = graph.cast(value, DType::U8)?;
    }
    let wide = graph.reduce(reduction, value, axes)?;
    graph.cast(wide, dtype)
}

fn all_axes(graph: &compiler::Graph, value: Value) -> Vec<usize> {
    (0..graph.shape(value).len()).collect()
}

macro_rules! reductions {
    ($($what:literal $one:ident $along:ident $all:ident $many:ident -> $element:ty = |$graph:ident, $x:ident, $axes:ident| $body:expr;)*) => {$(
        #[doc = concat!("The ", $what, " along `AXIS`, without that axis.")]
        #[track_caller]
        pub fn $one<const AXIS: usize>(self) -> Tensor<$element, S::Without>
        where
            S: HasAxis<AXIS>,
        {
            Tensor::new(self.$many(&[AXIS]).handle)
        }

        #[doc = concat!("The ", $what, " along `AXIS`, repeated so that the shape stays.")]
        #[track_caller]
        pub fn $along<const AXIS: usize>(self) -> Tensor<$element, S>
        where
            S: HasAxis<AXIS>,
        {
            Tensor::build(stringify!($along), &[self.handle, self.$many(&[AXIS]).handle], |graph, x| {
                let kept = graph.unsqueeze(x[1], &[AXIS])?;
                graph.broadcast(kept, &graph.shape(x[0]).to_vec())
            })
        }

        #[doc = concat!("The ", $what, " of all elements.")]
        #[track_caller]
        pub fn $all(self) -> Tensor<$element, ()> {
            self.then(stringify!($all), |$graph, $x| {
                let $axes = &all_axes($graph, $x);
                $body
            })
        }

        #[doc = concat!("The ", $what, " over axes that are known only at run time, without those axes.")]
        #[track_caller]
        pub fn $many(self, $axes: &[usize]) -> Tensor<$element, AnyShape> {
            self.then(stringify!($one), |$graph, $x| $body)
        }
    )*};
}

impl<T: Element, S: Shape> Tensor<T, S> {
    reductions! {
        "sum" sum sum_along sum_all sum_over -> T::Sum = |graph, x, axes| reduce(graph, Reduction::Sum, x, axes, T::Sum::DTYPE);
        "maximum" max max_along max_all max_over -> T = |graph, x, axes| reduce(graph, Reduction::Max, x, axes, T::DTYPE);
        "minimum" min min_along min_all min_over -> T = |graph, x, axes| reduce(graph, Reduction::Min, x, axes, T::DTYPE);
    }

    /// The position of the first largest element, or the first NaN, along `AXIS`.
    #[track_caller]
    pub fn argmax<const AXIS: usize>(self) -> Tensor<u32, S::Without>
    where
        S: HasAxis<AXIS>,
    {
        self.then("argmax", |graph, x| graph.arg_extreme(x, AXIS, false))
    }

    /// The position of the first smallest element, or the first NaN, along `AXIS`.
    #[track_caller]
    pub fn argmin<const AXIS: usize>(self) -> Tensor<u32, S::Without>
    where
        S: HasAxis<AXIS>,
    {
        self.then("argmin", |graph, x| graph.arg_extreme(x, AXIS, true))
    }
}

impl<T: Float, S: Shape> Tensor<T, S> {
    reductions! {
        "mean" mean mean_along mean_all mean_over -> T = |graph, x, axes| graph.mean(x, axes, T::DTYPE);
    }

    /// The mean of the elements where `mask` is true, or 0 if there are none. The others may hold anything.
    ///
    /// If the elements come from [`cross_entropy_each`](Self::cross_entropy_each), directly or through element-wise
    /// operations of the same step, so may the labels and the logits of the others.
    #[track_caller]
    pub fn mean_where<R: Shape>(self, mask: Tensor<bool, R>) -> Tensor<T, ()>
    where
        S: Broadcast<R, Output = S>,
    {
        let counted = Tensor::<bool, AnyShape>::build("mean_where", &[self.handle, mask.handle], |graph, x| {
            check_broadcast::<S>(graph, x).and_then(|()| graph.broadcast(x[1], &graph.ty(x[0]).shape.clone()))
        });
        let terms = Tensor::<T, AnyShape>::build("mean_where", &[self.handle, counted.handle], |graph, x| {
            graph.ignoring_labels(x[0], x[1])
        });
        let total = counted.select(terms.cast::<f32>(), 0.0).sum_all();
        (total / counted.sum_all().maximum(1).cast::<f32>()).cast()
    }
}
