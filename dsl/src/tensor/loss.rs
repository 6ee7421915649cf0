//! Losses. They are computed in `f32`.

use tilewright_codelets::expr::{Binary, Builder, Comparison, Id, Op, Unary};
use tilewright_runtime::{DType, Float, Integer, fail};

use super::Tensor;
use super::handle::GraphId;
use crate::shape::{Rows, Shape};

impl<T: Float, S: Shape> Tensor<T, S> {
    /// The mean of [`cross_entropy_each`](Self::cross_entropy_each). For another axis of classes, an ignored label,
    /// smoothing, weights or soft targets, see [`CrossEntropy`](crate::losses::CrossEntropy).
    // The compiler shows the line of the name, with its comment, for labels of another shape.
    #[track_caller]
    #[rustfmt::skip]
    pub fn cross_entropy( // The classes must be the last axis. If not, write `losses::CrossEntropy::<AXIS>::new().mean(…)`.
        self, labels: Tensor<impl Integer, S::Leading>) -> Tensor<f32, ()>
    where
        S: Rows,
    {
        self.cross_entropy_each(labels).mean_all()
    }

    /// `-log_softmax(row)[label]` for each row of logits. The classes are the last axis.
    ///
    /// A label out of range makes the run fail. To leave out rows, take [`mean_where`](Self::mean_where):
    /// their labels and logits may then hold anything, such as PyTorch's `ignore_index` of -100. Any
    /// other use of these losses still checks every label.
    #[track_caller]
    #[rustfmt::skip]
    pub fn cross_entropy_each( // The classes must be the last axis. If not, write `losses::CrossEntropy::<AXIS>::new().each(…)`.
        self, labels: Tensor<impl Integer, S::Leading>) -> Tensor<f32, S::Leading>
    where
        S: Rows,
    {
        Tensor::build("cross_entropy", &[self.handle, labels.handle], |graph, x| graph.cross_entropy(x[0], x[1]))
    }

    /// The mean of [`binary_cross_entropy_each`](Self::binary_cross_entropy_each).
    #[track_caller]
    pub fn binary_cross_entropy(self, target: Tensor<impl Float, S>) -> Tensor<f32, ()> {
        self.binary_cross_entropy_each(target).mean_all()
    }

    /// `-target ln(p) - (1 - target) ln(1 - p)` for each logit, where `p` is its sigmoid. No logit overflows it.
    #[track_caller]
    pub fn binary_cross_entropy_each(self, target: Tensor<impl Float, S>) -> Tensor<f32, S> {
        self.against("binary_cross_entropy", target, |builder, x, target| {
            // `max(x, 0) - x target + ln(1 + exp(-|x|))`. Each side of 0 is a whole smooth formula, and 0 takes one of
            // them, so every derivative is right there too.
            let zero = builder.constant(0.0);
            let is_negative = builder.compare(Comparison::Less, x, zero);
            let negated = builder.unary(Unary::Neg, x);
            let positive_part = builder.select(is_negative, zero, x);
            let exponent = builder.select(is_negative, x, negated);
            let power = builder.unary(Unary::Exp, exponent);
            let curve = builder.unary(Unary::Ln1p, power);
            let product = builder.binary(Binary::Mul, x, target);
            let line = builder.binary(Binary::Sub, positive_part, product);
            builder.binary(Binary::Add, line, curve)
        })
    }

    /// The mean of `(self - target)²`.
    #[track_caller]
    pub fn mean_squared_error(self, target: Tensor<impl Float, S>) -> Tensor<f32, ()> {
        let squares = self.against("mean_squared_error", target, |builder, x, target| {
            let error = builder.binary(Binary::Sub, x, target);
            builder.binary(Binary::Mul, error, error)
        });
        squares.mean_all()
    }

    /// The mean of `|self - target|`, which is the L1 loss.
    #[track_caller]
    pub fn mean_absolute_error(self, target: Tensor<impl Float, S>) -> Tensor<f32, ()> {
        let distances = self.against("mean_absolute_error", target, |builder, x, target| {
            let error = builder.binary(Binary::Sub, x, target);
            builder.unary(Unary::Abs, error)
        });
        distances.mean_all()
    }

    /// The mean of [`huber_each`](Self::huber_each). Over `delta`, it is PyTorch's smooth L1 loss.
    #[track_caller]
    pub fn huber(self, target: Tensor<impl Float, S>, delta: f32) -> Tensor<f32, ()> {
        self.huber_each(target, delta).mean_all()
    }

    /// Half the squared error up to an error of `delta`, and beyond that the line which continues it.
    #[track_caller]
    pub fn huber_each(self, target: Tensor<impl Float, S>, delta: f32) -> Tensor<f32, S> {
        GraphId::of(&[self.handle]).record("huber", &[], |_, _| match delta > 0.0 {
            true => Ok(()),
            false => fail!(Graph, "delta is {delta}, but must be above 0"),
        });
        self.against("huber", target, |builder, x, target| {
            // With the error held within `delta` as `c`, both pieces are `c × (error - c / 2)`.
            let error = builder.binary(Binary::Sub, x, target);
            let held = builder.clamp(error, -delta, delta);
            let factor = builder.constant(-0.5);
            let rest = builder.push(Op::MulAdd, &[held, factor, error]);
            builder.binary(Binary::Mul, held, rest)
        })
    }

    /// The sum of [`kl_divergence_each`](Self::kl_divergence_each) over the size of the first axis, as PyTorch's
    /// `batchmean`.
    #[track_caller]
    pub fn kl_divergence(self, target: Tensor<impl Float, S>) -> Tensor<f32, ()> {
        self.kl_divergence_each(target).sum_all() / self.shape().first().copied().unwrap_or(1) as f32
    }

    /// `target × (ln(target) - self)`, for log-probabilities and the probabilities that they should have. It is 0 where
    /// the target is.
    #[track_caller]
    pub fn kl_divergence_each(self, target: Tensor<impl Float, S>) -> Tensor<f32, S> {
        self.against("kl_divergence", target, |builder, x, target| {
            // The operands are replaced, and not the result, so that no infinite slope meets a gradient of zero.
            let [zero, one] = [0.0, 1.0].map(|number| builder.constant(number));
            let is_zero = builder.not(target);
            let x = builder.select(is_zero, zero, x);
            let positive = builder.select(is_zero, one, target);
            let logarithm = builder.unary(Unary::Ln, positive);
            let ratio = builder.binary(Binary::Sub, logarithm, x);
            builder.binary(Binary::Mul, target, ratio)
        })
    }

    /// Applies `loss` to each element and its target. A target does not broadcast, since that would hide a mistake.
    #[track_caller]
    fn against<U>(
        self,
        name: &str,
        target: Tensor<U, S>,
        loss: impl FnOnce(&mut Builder, Id, Id) -> Id,
    ) -> Tensor<f32, S> {
        Tensor::build(name, &[self.handle, target.handle], |graph, x| {
            if graph.shape(x[0]) != graph.shape(x[1]) {
                fail!(Graph, "the tensor is {:?}, but the target is {:?}", graph.shape(x[0]), graph.shape(x[1]));
            }
            graph.map_one(x, DType::F32, |builder, x| loss(builder, x[0], x[1]))
        })
    }
}
