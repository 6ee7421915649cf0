use tilewright::prelude::*;

#[graph]
fn project<B: Dim>(x: Tensor![f32; B, 512], w: Tensor![f32; 500, 10]) -> Tensor![f32; B, 10] {
    x.matmul(w)
}

#[graph]
fn batched(x: Tensor![f32; 4, 3, 512], w: Tensor![f32; 4, 500, 10]) -> Tensor![f32; 4, 3, 10] {
    x.matmul(w)
}

fn main() {}
