//! Cross-entropy with all its settings.

use tilewright_runtime::{DType, Float, Integer, fail};

use crate::Tensor;
use crate::shape::{AnyShape, Dim, HasAxis};
use crate::tensor::handle::Handle;

type Any<T> = Tensor<T, AnyShape>;

/// The cross-entropy of logits whose classes are the axis `AXIS`.
///
/// ```
/// # use tilewright::prelude::*;
/// use tilewright::losses::CrossEntropy;
///
/// #[graph]
/// fn segmentation(logits: Tensor![f32; 4, 3, 32, 32], classes: Tensor![u8; 4, 32, 32]) -> Tensor![f32] {
///     CrossEntropy::<1>::new().ignore(255).smoothing(0.1).mean(logits, classes)
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CrossEntropy<const AXIS: usize> {
    ignored: i64,
    smoothing: f32,
    weights: Option<Handle>,
}

impl<const AXIS: usize> Default for CrossEntropy<AXIS> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const AXIS: usize> CrossEntropy<AXIS> {
    /// It ignores the label -100, and has neither smoothing nor weights.
    pub fn new() -> Self {
        Self { ignored: -100, smoothing: 0.0, weights: None }
    }

    /// Sets the label whose positions have no loss and no gradient. Their logits may hold anything.
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored: label, ..self }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn smoothing(self, share: f32) -> Self {
        Self { smoothing: share, ..self }
    }

    /// Multiplies the term of each class by its weight.
    pub fn weights(self, weights: Tensor<f32, (impl Dim,)>) -> Self {
        Self { weights: Some(weights.handle), ..self }
    }

    /// The loss at each position. A label that is neither a class nor ignored makes the run fail.
    #[track_caller]
    pub fn each<T: Float, S: HasAxis<AXIS>>(
        &self,
        logits: Tensor<T, S>,
        labels: Tensor<impl Integer, S::Without>,
    ) -> Tensor<f32, S::Without> {
        self.losses_and_shares(logits.retyped(), labels.retyped()).0.retyped()
    }

    /// The sum of [`each`](Self::each), over the total weight of the labels that count. It is 0 if none does.
    #[track_caller]
    pub fn mean<T: Float, S: HasAxis<AXIS>>(
        &self,
        logits: Tensor<T, S>,
        labels: Tensor<impl Integer, S::Without>,
    ) -> Tensor<f32, ()> {
        let (losses, shares) = self.losses_and_shares(logits.retyped(), labels.retyped());
        let total = shares.sum_all();
        losses.sum_all() / total.equal(0.0).select(1.0, total)
    }

    /// The loss at each position, where `targets` has the probability of each class.
    #[track_caller]
    pub fn soft_each<T: Float, S: HasAxis<AXIS>>(
        &self,
        logits: Tensor<T, S>,
        targets: Tensor<impl Float, S>,
    ) -> Tensor<f32, S::Without> {
        let rows = self.rows::<T>(logits.retyped());
        let mut targets =
            Any::<f32>::build("cross_entropy", &[logits.handle, targets.cast::<f32>().handle], |graph, x| {
                if graph.shape(x[0]) != graph.shape(x[1]) {
                    fail!(Graph, "the logits are {:?}, but the targets are {:?}", graph.shape(x[0]), graph.shape(x[1]));
                }
                graph.move_axis(x[1], AXIS, graph.shape(x[1]).len() - 1)
            });
        if self.smoothing > 0.0 {
            targets = targets * (1.0 - self.smoothing) + self.even_share(rows);
        }
        self.against(rows, targets).retyped()
    }

    /// The mean of [`soft_each`](Self::soft_each).
    #[track_caller]
    pub fn soft_mean<T: Float, S: HasAxis<AXIS>>(
        &self,
        logits: Tensor<T, S>,
        targets: Tensor<impl Float, S>,
    ) -> Tensor<f32, ()> {
        self.soft_each(logits, targets).mean_all()
    }

    /// The logits with their classes last, once the settings have been checked.
    #[track_caller]
    fn rows<T: Float>(&self, logits: Any<T>) -> Any<T> {
        Tensor::build("cross_entropy", &[&[logits.handle], self.weights.as_slice()].concat(), |graph, x| {
            let rows = graph.move_axis(x[0], AXIS, graph.shape(x[0]).len().saturating_sub(1))?;
            let classes = graph.shape(x[0])[AXIS];
            if let Some(&weights) = x.get(1).filter(|&&weights| graph.shape(weights) != [classes]) {
                fail!(Graph, "there are {classes} classes, but the weights are {:?}", graph.shape(weights));
            }
            if !(0.0..=1.0).contains(&self.smoothing) {
                fail!(Graph, "the smoothing is {}, but must be from 0 to 1", self.smoothing);
            }
            Ok(rows)
        })
    }

    /// What smoothing gives each class.
    fn even_share<T: Float>(&self, rows: Any<T>) -> f32 {
        self.smoothing / rows.shape().pop().unwrap_or(1) as f32
    }

    /// `-sum(weights × targets × log_softmax(row))` for each row.
    #[track_caller]
    fn against<T: Float>(&self, rows: Any<T>, mut targets: Any<f32>) -> Any<f32> {
        let last = rows.shape().len().saturating_sub(1);
        let logarithms = Any::<f32>::build("cross_entropy", &[rows.cast::<f32>().handle], |graph, x| {
            graph.softmax(x[0], last, true)
        });
        if let Some(weights) = self.weights {
            targets *= Any::<f32>::new(weights);
        }
        -(logarithms * targets).sum_over(&[last])
    }

    /// The loss at each position, and the weight of its label. Both are zero where that is ignored.
    #[track_caller]
    fn losses_and_shares<T: Float, I: Integer>(&self, logits: Any<T>, labels: Any<I>) -> (Any<f32>, Any<f32>) {
        let rows = self.rows(logits);
        let mut losses = rows.cross_entropy_each(labels);
        let counts = labels.cast::<i64>().not_equal(self.ignored);
        // Unsigned labels cannot be -100, and then need no mask.
        if self.ignored >= 0 || !matches!(I::DTYPE, DType::U8 | DType::U16 | DType::U32) {
            losses = Tensor::build("cross_entropy", &[losses.handle, counts.handle], |graph, x| {
                graph.ignoring_labels(x[0], x[1])
            });
        }
        let mut shares = counts.cast::<f32>();
        if let Some(weights) = self.weights {
            let classes = counts.select(labels.cast::<i64>(), 0);
            shares *=
                Any::<f32>::build("cross_entropy", &[weights, classes.handle], |graph, x| graph.gather(x[0], 0, x[1]));
            losses *= shares;
        }
        if self.smoothing > 0.0 {
            let in_rows = counts.reshape_to(&[counts.shape(), vec![1]].concat());
            let even = self.against(in_rows.select(rows, 0.0), in_rows.select(self.even_share(rows), 0.0));
            losses = losses * (1.0 - self.smoothing) + even;
        }
        (losses, shares)
    }
}
