use tilewright::prelude::*;

#[graph]
fn classify<B: Dim>(conv: &Conv2d<1, 32, 3>, head: &Linear<500, 10>, x: Tensor![f32; B, 1, 8, 8]) -> Tensor![f32; B, 10] {
    let x = conv.forward(x).max_pool::<2>();
    head.forward(x.flatten())
}

fn main() {}
