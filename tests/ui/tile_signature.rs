use tilewright::prelude::*;
use tilewright::tile::{Scratch, View, ViewMut};

#[codelet]
fn only_reads(x: View<f32>) {}

#[codelet]
fn returns(x: View<f32>, y: ViewMut<f32>) -> f32 {
    0.0
}

#[codelet]
fn unsized_scratch(y: ViewMut<f32>, room: Scratch<f32>) {}

#[codelet]
fn half_a_size(y: ViewMut<f32>, #[size(16)] room: Scratch<f32>) {}

#[codelet]
fn sized_view(#[size(1, 2)] x: View<f32>, y: ViewMut<f32>) {}

#[codelet]
fn with_a_slice(x: &[f32], y: ViewMut<f32>) {}

#[codelet]
fn borrowed_view(x: View<f32>, y: &mut ViewMut<f32>) {}

#[codelet]
fn shared_counter(y: ViewMut<f32>, count: &mut usize) {}

#[codelet(overwrites)]
fn of_slices(y: &mut [f32]) {}

fn main() {}
