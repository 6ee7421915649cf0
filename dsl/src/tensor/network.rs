//! Products, pooling, softmax and losses.

use tilewright_codelets::expr::Binary;
use tilewright_compiler::ops::conv::Window;
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Float, Integer, Result, fail};

use super::Tensor;
use crate::Factor;
use crate::shape::{HasAxis, Image, Matmul, Rows, Shape};

type Pooling = fn(&mut compiler::Graph, Value, &[usize], &[Window]) -> Result<Value>;

impl<T: Float, S: Shape> Tensor<T, S> {
    /// The matrix product over the last two axes. Sums are taken in `f32`.
    #[track_caller]
    pub fn matmul<R: Shape>(self, right: Tensor<T, R>) -> Tensor<T, <S as Matmul<R>>::Output>
    where
        S: Matmul<R>,
    {
        self.matmul_as(right)
    }

    /// `exp(x) / sum(exp(x))` along `AXIS`.
    #[track_caller]
    pub fn softmax<const AXIS: usize>(self) -> Self
    where
        S: HasAxis<AXIS>,
    {
        self.then("softmax", |graph, x| graph.softmax(x, AXIS, false))
    }

    /// The logarithm of the softmax along `AXIS`.
    #[track_caller]
    pub fn log_softmax<const AXIS: usize>(self) -> Self
    where
        S: HasAxis<AXIS>,
    {
        self.then("log_softmax", |graph, x| graph.softmax(x, AXIS, true))
    }

    /// The mean over all rows of `-log_softmax(row)[label]`. The classes are the last axis.
    ///
    /// A label out of range makes the run fail.
    #[track_caller]
    pub fn cross_entropy(self, labels: Tensor<impl Integer, S::Leading>) -> Tensor<f32, ()>
    where
        S: Rows,
    {
        let handles = [self.handle, labels.handle];
        Tensor::<f32, S::Leading>::build("cross_entropy", &handles, |graph, x| graph.cross_entropy(x[0], x[1]))
            .mean_all()
    }

    /// The mean of `(self - target)²`.
    #[track_caller]
    pub fn mean_squared_error(self, target: Self) -> Tensor<f32, ()> {
        let squares = Tensor::<f32, S>::build("mean_squared_error", &[self.handle, target.handle], |graph, x| {
            if graph.shape(x[0]) != graph.shape(x[1]) {
                fail!(Graph, "the tensor is {:?}, but the target is {:?}", graph.shape(x[0]), graph.shape(x[1]));
            }
            graph.map_one(x, DType::F32, |builder, x| {
                let error = builder.binary(Binary::Sub, x[0], x[1]);
                builder.binary(Binary::Mul, error, error)
            })
        });
        squares.mean_all()
    }
}

impl<T: Float, S: Image> Tensor<T, S> {
    /// The maximum of each window of `K` along every spatial axis, with a stride of `K`. The first maximum gets the
    /// gradient.
    #[track_caller]
    pub fn max_pool<const K: usize>(self) -> Tensor<T, S::Pooled<K, K, 0>> {
        self.max_pool_with::<K, K, 0>()
    }

    /// As [`max_pool`](Self::max_pool), with a stride, and padding that never wins.
    #[track_caller]
    pub fn max_pool_with<const K: usize, const STRIDE: usize, const PADDING: usize>(
        self,
    ) -> Tensor<T, S::Pooled<K, STRIDE, PADDING>> {
        self.pool("max_pool", compiler::Graph::max_pool, [K, STRIDE, PADDING])
    }

    /// The mean of each window of `K` along every spatial axis, with a stride of `K`.
    #[track_caller]
    pub fn mean_pool<const K: usize>(self) -> Tensor<T, S::Pooled<K, K, 0>> {
        self.mean_pool_with::<K, K, 0>()
    }

    /// As [`mean_pool`](Self::mean_pool), with a stride, and padding that counts as zeros.
    #[track_caller]
    pub fn mean_pool_with<const K: usize, const STRIDE: usize, const PADDING: usize>(
        self,
    ) -> Tensor<T, S::Pooled<K, STRIDE, PADDING>> {
        self.pool("mean_pool", compiler::Graph::mean_pool, [K, STRIDE, PADDING])
    }

    #[track_caller]
    fn pool<R>(self, name: &str, pooling: Pooling, [kernel, stride, padding]: [usize; 3]) -> Tensor<T, R> {
        self.then(name, |graph, x| {
            let (axes, window) = (
                graph.shape(x).len().saturating_sub(2),
                crate::Window::new().stride(stride).input_padding(padding, padding),
            );
            pooling(graph, x, &vec![kernel; axes], &vec![window.0; axes])
        })
    }
}
