//! Connectionist temporal classification.

use tilewright_runtime::{Float, Integer};

use crate::Tensor;
use crate::shape::Dim;

/// The loss of label sequences that are not aligned with the steps of a model's output, as in speech or handwriting.
///
/// The logits are `[steps, batch, classes]`, and may as well be log-probabilities. The labels are `[batch, room]`. Each
/// sample uses as many steps and labels as its two lengths say, and its other labels may hold anything. A length or a
/// label out of range makes the run fail.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Ctc {
    blank: usize,
    zeroes_infinity: bool,
}

impl Ctc {
    /// With class 0 as the blank.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the class that stands for no label.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// Gives a loss of 0, and not infinity, to a sample with too few steps for its labels. It has no gradient either way.
    pub fn zero_infinity(self) -> Self {
        Self { zeroes_infinity: true, ..self }
    }

    /// The negative log-likelihood of each sample's labels.
    #[track_caller]
    pub fn each<T: Float, B: Dim>(
        &self,
        logits: Tensor<T, (impl Dim, B, impl Dim)>,
        labels: Tensor<impl Integer, (B, impl Dim)>,
        step_counts: Tensor<impl Integer, (B,)>,
        label_counts: Tensor<impl Integer, (B,)>,
    ) -> Tensor<f32, (B,)> {
        let handles = [logits.handle, labels.handle, step_counts.handle, label_counts.handle];
        let losses =
            Tensor::<f32, (B,)>::build("ctc", &handles, |graph, x| graph.ctc(x[0], x[1], [x[2], x[3]], self.blank));
        if self.zeroes_infinity { losses.equal(f32::INFINITY).select(0.0, losses) } else { losses }
    }

    /// The mean of [`each`](Self::each), after dividing each sample's loss by its number of labels, or by 1 if it has none.
    #[track_caller]
    pub fn mean<T: Float, B: Dim>(
        &self,
        logits: Tensor<T, (impl Dim, B, impl Dim)>,
        labels: Tensor<impl Integer, (B, impl Dim)>,
        step_counts: Tensor<impl Integer, (B,)>,
        label_counts: Tensor<impl Integer, (B,)>,
    ) -> Tensor<f32, ()> {
        (self.each(logits, labels, step_counts, label_counts) / label_counts.cast::<f32>().maximum(1.0)).mean_all()
    }
}
