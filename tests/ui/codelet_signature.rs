use tilewright::prelude::*;

#[codelet]
fn of_doubles(x: f64) -> f32 {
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

#[codelet]
fn doubled<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.add(x, x)
}

#[codelet]
fn low_bits(x: u32) -> u32 {
    x & 0xFF
}

fn of_floats(x: Tensor![f32; 4]) {
    low_bits(x);
}

fn main() {}
