use tilewright::prelude::*;

#[graph]
fn joined(a: Tensor![f32; 8, 4], b: Tensor![f32; 8, 2]) -> Tensor![f32] {
    a.concat::<1>(b).mean_all()
}

#[graph]
fn flattened(x: Tensor![f32; 8, 3, 4]) -> Tensor![f32] {
    x.flatten().mean_all()
}

fn main() {}
