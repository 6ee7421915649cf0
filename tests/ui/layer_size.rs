use tilewright::prelude::*;

#[graph]
fn dense(layer: &Linear<500, 10>, x: Tensor![f32; 4, 512]) -> Tensor![f32; 4, 10] {
    layer.forward(x)
}

#[graph]
fn filter(layer: &Conv2d<3, 8, 3>, x: Tensor![f32; 4, 1, 8, 8]) -> Tensor![f32; 4, 8, 8, 8] {
    layer.forward(x)
}

#[graph]
fn total(x: Tensor![f32; 4, 3]) {
    let _ = x.sum::<2>();
}

fn main() {}
