//! Connectionist temporal classification: the probability of a label sequence, summed over all its alignments.
//!
//! A sequence of `n` labels has `2n + 1` *states*: its labels, with a blank before and after each. From one step to the
//! next, an alignment stays in its state, moves on by one, or skips the blank between two labels that differ.
//!
//! Probabilities are kept as logarithms, less the largest of their step, so that long sequences lose no precision. The
//! backward recursion is the forward one over the reversed steps and states.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_macros::codelet;
use tilewright_runtime::simd::{Simd, math};
use tilewright_runtime::{Error, ErrorKind, Result, View, ViewMut};

use crate::reduce::{Combine, Max, Sum};
use crate::tile::Scratch;

/// A row of states starts with two that cannot be reached, so that every state has two before it.
const MARGIN: usize = 2;

/// What a vertex knows beside its views.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The class that stands for no label.
    pub blank: usize,
    /// The position in the batch of the vertex's first sample.
    pub first: usize,
    /// The operation, for errors.
    pub location: Arc<str>,
}

impl Settings {
    fn refusal(&self, sample: usize, problem: std::fmt::Arguments<'_>) -> Error {
        let message = format!("{}: sample {} has {problem}", self.location, self.first + sample);
        Error::naming_location(ErrorKind::Input, message)
    }

    fn length(&self, sample: usize, length: i64, limit: usize, counted: &str) -> Result<usize> {
        let within = usize::try_from(length).ok().filter(|&length| length <= limit);
        within.ok_or_else(|| self.refusal(sample, format_args!("{length} {counted}, but there is room for {limit}")))
    }

    fn check_labels(&self, sample: usize, labels: &[i64], classes: usize) -> Result {
        let blank = self.blank;
        match labels.iter().find(|&&label| !(0..classes as i64).contains(&label) || label == blank as i64) {
            Some(label) => Err(self.refusal(
                sample,
                format_args!("the label {label}, but there are {classes} classes, of which {blank} is the blank"),
            )),
            None => Ok(()),
        }
    }
}

/// The states of one sample, in either direction.
#[derive(Clone, Copy)]
struct States<'a> {
    labels: &'a [i64],
    blank: usize,
    is_reversed: bool,
}

impl States<'_> {
    #[inline(always)]
    fn count(self) -> usize {
        2 * self.labels.len() + 1
    }

    #[inline(always)]
    fn class(self, state: usize) -> usize {
        let state = if self.is_reversed { self.count() - 1 - state } else { state };
        if state % 2 == 0 { self.blank } else { self.labels[state / 2] as usize }
    }

    /// Sets `row` to what precedes the first step, and `skips` to the logarithm of whether a skip may reach each state.
    fn start(self, row: &mut [f32], skips: &mut [f32]) {
        row.fill(f32::NEG_INFINITY);
        row[MARGIN] = 0.0;
        skips.fill(f32::NEG_INFINITY);
        for state in (2..self.count()).filter(|&state| self.class(state) != self.class(state - 2)) {
            skips[state] = 0.0;
        }
    }

    /// The probability of moving into each state from those of `row`. It is not inlined, so that both recursions share it.
    #[inline(never)]
    fn arrive<S: Simd>(self, simd: S, row: &[f32], skips: &[f32], arrivals: &mut [f32]) {
        simd.enable(
            #[inline(always)]
            || {
                for state in (0..self.count()).step_by(S::LANES) {
                    let stay = simd.load(&row[state + 2..]);
                    let next = simd.load(&row[state + 1..]);
                    let skip = simd.add(simd.load(&row[state..]), simd.load(&skips[state..]));
                    let largest = simd.max(simd.max(stay, next), simd.max(skip, simd.splat(f32::MIN)));
                    let mut sum = math::exp(simd, simd.sub(stay, largest));
                    sum = simd.add(sum, math::exp(simd, simd.sub(next, largest)));
                    sum = simd.add(sum, math::exp(simd, simd.sub(skip, largest)));
                    simd.store(simd.add(largest, math::ln(simd, sum)), &mut arrivals[state..]);
                }
            },
        );
    }

    /// Multiplies the arrivals by the step's probabilities into `row`, and returns the logarithm that it took out.
    fn emit<S: Simd>(self, simd: S, arrivals: &[f32], step: &[f32], row: &mut [f32]) -> f32 {
        let states = &mut row[MARGIN..][..self.count()];
        for (state, probability) in states.iter_mut().enumerate() {
            *probability = arrivals[state] + step[self.class(state)];
        }
        let largest = simd.enable(
            #[inline(always)]
            || simd.first(Max::of_slice(simd, states)),
        );
        if largest.is_finite() {
            states.iter_mut().for_each(|probability| *probability -= largest);
        }
        largest
    }
}

/// The loss of each sample, and its gradient for `logarithms` unless that view has no rows.
///
/// `logarithms` has a row of classes for each step of each sample. `labels` has a row for each sample, and the lengths
/// and the losses are one row each. A sample that has no alignment gets an infinite loss and a gradient of zero.
#[codelet(overwrites)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn ctc<S: Simd>(
    simd: S,
    logarithms: View<f32>,
    labels: View<i64>,
    step_counts: View<i64>,
    label_counts: View<i64>,
    mut losses: ViewMut<f32>,
    mut gradient: ViewMut<f32>,
    #[size(logarithms.rows() / losses.columns() + 1, 2 * labels.columns() + 1)] mut history: Scratch<f32>,
    #[size(1, 2 * labels.columns() + 1 + MARGIN + tilewright_runtime::simd::MAX_LANES)] mut row: Scratch<f32>,
    #[size(1, 2 * labels.columns() + 1)] mut skips: Scratch<f32>,
    #[size(1, 2 * labels.columns() + 1)] mut arrivals: Scratch<f32>,
    settings: &Settings,
) -> Result {
    let room = logarithms.rows() / losses.columns();
    let row = row.padded_row_mut(0);
    let skips = skips.padded_row_mut(0);
    let arrivals = arrivals.padded_row_mut(0);
    gradient.iter_mut().for_each(|row| row.fill(0.0));
    for sample in 0..losses.columns() {
        let steps = settings.length(sample, step_counts[[0, sample]], room, "steps")?;
        let label_count = settings.length(sample, label_counts[[0, sample]], labels.columns(), "labels")?;
        let labels = &labels.row(sample)[..label_count];
        settings.check_labels(sample, labels, logarithms.columns())?;
        let forward = States { labels, blank: settings.blank, is_reversed: false };
        let count = forward.count();

        forward.start(row, skips);
        let mut total = 0.0;
        for step in 0..steps {
            forward.arrive(simd, row, skips, arrivals);
            total += f64::from(forward.emit(simd, arrivals, logarithms.row(sample * room + step), row));
            history.row_mut(step)[..count].copy_from_slice(&row[MARGIN..][..count]);
        }
        // An alignment ends in the last label or the last blank, which are the two ways into that blank.
        forward.arrive(simd, row, skips, arrivals);
        let loss = 0.0 - (total + f64::from(arrivals[count - 1])) as f32;
        losses[[0, sample]] = loss;
        if gradient.rows() == 0 || loss == f32::INFINITY {
            continue;
        }

        let backward = States { is_reversed: true, ..forward };
        backward.start(row, skips);
        for step in (0..steps).rev() {
            backward.arrive(simd, row, skips, arrivals);
            // The share of all alignments that pass through each state at this step.
            let shares = &mut history.row_mut(step)[..count];
            shares.iter_mut().zip(arrivals[..count].iter().rev()).for_each(|(before, after)| *before += after);
            let largest = Max::of_slice(simd, shares);
            for part in shares.chunks_mut(S::LANES) {
                simd.store(math::exp(simd, simd.sub(simd.load(part), largest)), part);
            }
            let sum = simd.first(Sum::of_slice(simd, shares));
            let slopes = gradient.row_mut(sample * room + step);
            shares.iter().enumerate().for_each(|(state, share)| slopes[forward.class(state)] -= share / sum);
            backward.emit(simd, arrivals, logarithms.row(sample * room + step), row);
        }
    }
    Ok(())
}
