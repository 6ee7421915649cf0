//! Products, pooling, softmax and the other operations of networks.

use tilewright_codelets::expr::{Binary, Op};
use tilewright_compiler::ops::conv::Window;
use tilewright_compiler::{self as compiler, Initial, Origin, Type, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use super::Tensor;
use crate::Factor;
use crate::shape::{HasAxis, Image, Matmul, Matrices, Shape};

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

    /// The rotary embedding of `[…, positions, width]`, whose first position is `start`.
    ///
    /// Columns `i` and `i + width / 2` turn together, by `position × base^(-2i / width)`.
    /// [`Rotary`](crate::layers::Rotary) takes the positions from a tensor.
    #[track_caller]
    pub fn rotary(self, base: f32, start: usize) -> Self
    where
        S: Matrices,
    {
        self.then("rotary", |graph, x| {
            let shape = graph.shape(x).to_vec();
            let Some(&[positions, width]) =
                shape.last_chunk().filter(|[_, width]| width.is_multiple_of(2) && base > 0.0)
            else {
                fail!(Graph, "it needs positions, an even width and a base above 0, not {shape:?} and {base}");
            };
            let half = width / 2;
            let axis = shape.len() - 1;
            let angle = |at: usize| {
                (start as f64 + (at / width) as f64) * f64::from(base).powf(-((at % half) as f64) / half as f64)
            };
            let mut table = |entry: &dyn Fn(usize) -> f64| {
                let bytes = (0..positions * width).flat_map(|at| (entry(at) as f32).to_ne_bytes()).collect();
                graph.leaf(
                    None,
                    Type::new(DType::F32, &[positions, width]),
                    Origin::Constant(Initial::Bytes(Vec::into(bytes))),
                )
            };
            let cosines = table(&|at| angle(at).cos())?;
            let sines = table(&|at| angle(at).sin() * if at % width < half { -1.0 } else { 1.0 })?;
            let halves = [graph.slice(x, axis, half..width)?, graph.slice(x, axis, 0..half)?];
            let partners = graph.concat(&halves, axis)?;
            graph.map_one(&[x, cosines, partners, sines], T::DTYPE, |builder, x| {
                let turned = builder.binary(Binary::Mul, x[2], x[3]);
                builder.push(Op::MulAdd, &[x[0], x[1], turned])
            })
        })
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
        let pool = |graph: &mut compiler::Graph, x, kernel: &[usize], windows: &[_]| {
            let pooled = graph.max_pool(x, kernel, windows)?;
            Ok(graph.simplify_now(pooled, &[compiler::simplify::RELU_AFTER_POOL], &Default::default()))
        };
        self.pool("max_pool", pool, K, STRIDE, PADDING)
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
        self.pool("mean_pool", compiler::Graph::mean_pool, K, STRIDE, PADDING)
    }

    /// Repeats each element `N` times along every spatial axis: upsampling by the nearest neighbour.
    #[track_caller]
    pub fn upsample<const N: usize>(self) -> Tensor<T, S::Enlarged<N>> {
        self.then("upsample", |graph, mut x| {
            if graph.shape(x).len() < 3 {
                fail!(Graph, "it needs a batch, channels and more axes, but the shape is {:?}", graph.shape(x));
            }
            // Convolutions want the channels innermost.
            let last = graph.shape(x).len() - 1;
            x = graph.move_axis(x, 1, last)?;
            let shape = graph.shape(x).to_vec();
            let count = |axis: usize| if axis == 0 || axis == last { 1 } else { N };
            let (pairs, enlarged): (Vec<[usize; 2]>, Vec<usize>) =
                (0..=last).map(|axis| ([shape[axis], count(axis)], shape[axis].saturating_mul(count(axis)))).unzip();
            x = graph.reshape(x, &shape.iter().flat_map(|&size| [size, 1]).collect::<Vec<_>>())?;
            x = graph.broadcast(x, pairs.as_flattened())?;
            x = graph.reshape(x, &enlarged)?;
            graph.move_axis(x, last, 1)
        })
    }

    #[track_caller]
    fn pool<R>(self, name: &str, pooling: Pooling, kernel: usize, stride: usize, padding: usize) -> Tensor<T, R> {
        self.then(name, |graph, x| {
            let axes = graph.shape(x).len().saturating_sub(2);
            let window = crate::Window::new().stride(stride).input_padding(padding, padding);
            pooling(graph, x, &vec![kernel; axes], &vec![window.0; axes])
        })
    }
}
