use tilewright::prelude::*;

const WIDTH: usize = 4;

#[program]
fn constant(x: Tensor![f32; 8, WIDTH]) -> Tensor![f32] {
    x.mean_all()
}

#[graph]
fn generic<const N: usize>(x: Tensor![f32; N]) -> Tensor![f32] {
    x.mean_all()
}

fn main() {}
