//! Reductions. Sums of floats are taken in `f32`, in an order that the shape and the layout decide.

use tilewright_codelets::expr::{Binary, Comparison, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::nn::norm::Replicas;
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

fn logsumexp(graph: &mut compiler::Graph, x: Value, axes: &[usize]) -> Result<Value> {
    // Any shift cancels. The largest element keeps the powers in range, unless it is infinite itself.
    let largest = graph.reduce(Reduction::Max, x, axes)?;
    let largest = graph.detach(largest)?;
    let shift = graph.map_one(&[largest], DType::F32, |builder, x| {
        let [zero, infinity] = [0.0, f32::INFINITY].map(|number| builder.constant(number));
        let size = builder.unary(Unary::Abs, x[0]);
        let is_finite = builder.compare(Comparison::Less, size, infinity);
        builder.select(is_finite, x[0], zero)
    })?;
    let mut sorted = axes.to_vec();
    sorted.sort_unstable();
    let aligned = graph.unsqueeze(shift, &sorted)?;
    let powers = graph.map_one(&[x, aligned], DType::F32, |builder, x| {
        let exponent = builder.binary(Binary::Sub, x[0], x[1]);
        builder.unary(Unary::Exp, exponent)
    })?;
    let sum = graph.reduce(Reduction::Sum, powers, axes)?;
    graph.map_one(&[sum, shift], graph.dtype(x), |builder, x| {
        let logarithm = builder.unary(Unary::Ln, x[0]);
        builder.binary(Binary::Add, logarithm, x[1])
    })
}

/// The sum of the squared deviations from the mean, over their number less `correction`.
fn variance(graph: &mut compiler::Graph, x: Value, axes: &[usize], correction: f64) -> Result<Value> {
    let mean_square = graph.moments(x, axes, Replicas::Own)?.variance;
    let count: f64 = axes.iter().map(|&axis| graph.shape(x)[axis] as f64).product();
    graph.map_one(&[mean_square], graph.dtype(x), |builder, x| {
        let factor = builder.constant((count / (count - correction)) as f32);
        builder.binary(Binary::Mul, x[0], factor)
    })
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

    /// The sum of each element and those before it along `AXIS`. Floats are summed in `f64`.
    #[track_caller]
    pub fn cumsum<const AXIS: usize>(self) -> Tensor<T::Sum, S>
    where
        S: HasAxis<AXIS>,
    {
        self.then("cumsum", |graph, x| {
            graph.cumulative_sum(x, AXIS, false).and_then(|sums| graph.cast(sums, T::Sum::DTYPE))
        })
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
        "logarithm of the sum of exponentials" logsumexp logsumexp_along logsumexp_all logsumexp_over -> T = |graph, x, axes| logsumexp(graph, x, axes);
        "sample variance, which divides by `n - 1` as PyTorch's does," variance variance_along variance_all variance_over -> T = |graph, x, axes| variance(graph, x, axes, 1.0);
        "variance that divides by `n`," biased_variance biased_variance_along biased_variance_all biased_variance_over -> T = |graph, x, axes| variance(graph, x, axes, 0.0);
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
