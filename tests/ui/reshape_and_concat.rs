use tilewright::prelude::*;

#[graph]
fn split<B: Dim>(x: Tensor![f32; B, 100]) -> Tensor![f32; B, 4, 32] {
    x.unflatten::<1, 4, 32>()
}

#[program]
fn join(a: Tensor![f32; 2, 3], b: Tensor![f32; 2, 4]) -> Tensor![f32; 2, 8] {
    a.concat::<1>(b)
}

fn main() {}
