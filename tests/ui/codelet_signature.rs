use tilewright::prelude::*;

#[codelet]
fn of_integers(x: i32) -> f32 {
    0.0
}

#[codelet]
fn returns(x: &[f32]) -> f32 {
    x[0]
}

#[codelet(gradient = other)]
fn misspelt(x: f32) -> f32 {
    x
}

fn main() {}
