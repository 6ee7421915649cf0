//! Cooley and Tukey's fast Fourier transform of many real signals at once, with mixed radices.
//!
//! The length is a product of radices, and time is a number with a digit for each. One stage sums over the leading digit
//! of time that is left, and makes the next digit of the frequency, from the lowest up:
//!
//! ```text
//! [frequency digits so far, (part, time digit), (later time digits, signals)]
//!                       ──► [frequency digits so far, (frequency digit, part), (later time digits, signals)]
//! ```
//!
//! That is a batch of small matrix products with the twiddle factors in their left sides, and the result is already the
//! next stage's input. So the transform runs on the tuned product, and its gradients need no rule of their own.

use std::f64::consts::TAU;

use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{DType, Result};

use super::constant;

/// Smaller radices need fewer operations, but more passes over the data, which cost more than they save.
const MAX_RADIX: usize = 20;

/// The factors of `length`, in rising order. A prime factor beyond [`MAX_RADIX`] is one direct sum.
fn radices(mut length: usize) -> Vec<usize> {
    let mut radices = Vec::new();
    while length > 1 || radices.is_empty() {
        let mut candidates = (2..=MAX_RADIX).rev().chain(MAX_RADIX..length);
        let radix = candidates.find(|&radix| length.is_multiple_of(radix)).unwrap_or(length);
        radices.push(radix);
        length /= radix;
    }
    radices.sort_unstable();
    radices
}

/// Transforms each column of `[length, signals]`. It gives `[2, length / 2 + 1, signals]`, with the real parts first.
pub(super) fn real_fft(graph: &mut Graph, mut x: Value) -> Result<Value> {
    let (length, signals) = (graph.shape(x)[0], graph.shape(x)[1]);
    let radices = radices(length);
    // For each product of a stage, the part of the frequency that earlier stages have decided.
    let mut lows = vec![0];
    let mut digit_counts = Vec::new();
    for (stage, &radix) in radices.iter().enumerate() {
        let decided = lows.len();
        let later = length / (decided * radix);
        let parts = if stage == 0 { 1 } else { 2 };
        // The upper half of a real signal's spectrum mirrors the lower.
        let digits = if stage + 1 == radices.len() { radix / 2 + 1 } else { radix };
        lows = lows.iter().flat_map(|low| (0..digits).map(move |digit| low + decided * digit)).collect();
        let factors = constant(graph, &[decided, 2 * digits, parts * radix], |position| {
            let (row, column) = (position / (parts * radix), position % (parts * radix));
            let turns = (lows[row / 2] as u64 * (column % radix * later) as u64 % length as u64) as f64 / length as f64;
            let (sin, cos) = (TAU * turns).sin_cos();
            [[cos, sin], [-sin, cos]][row % 2][column / radix]
        })?;
        let terms = graph.reshape(x, &[decided, parts * radix, later * signals])?;
        x = graph.matmul(factors, terms, DType::F32, DType::F32)?;
        digit_counts.push(digits);
    }
    // The lowest digit of the frequency is the outermost axis, and must become the innermost.
    let stages = radices.len();
    let by_digit = graph.reshape(x, &[&digit_counts[..], &[2, signals]].concat())?;
    let ordered = graph.permute(by_digit, &Vec::from_iter((0..=stages).rev().chain([stages + 1])))?;
    let spectrum = graph.reshape(ordered, &[2, lows.len(), signals])?;
    graph.slice(spectrum, 1, 0..length / 2 + 1)
}
