use tilewright::prelude::*;

#[codelet]
fn halve(x: f32) -> f32 {
    let mut x = x;
    while x > 1.0 {
        x /= 2.0;
    }
    x
}

#[codelet]
fn early(x: f32) -> f32 {
    if x < 0.0 {
        return 0.0;
    }
    x
}

#[codelet]
fn truncate(x: f32) -> f32 {
    x as usize as f32
}

#[codelet]
fn noisy(x: f32) -> f32 {
    println!("{x}");
    x
}

fn plain(x: f32) -> f32 {
    x
}

#[codelet]
fn calls_plain_code(x: f32) -> f32 {
    plain(x)
}

#[codelet]
fn unknown_method(x: f32) -> f32 {
    x.to_bits()
}

#[codelet]
fn wraps(x: f32) -> f32 {
    x % 2.0
}

fn main() {}
