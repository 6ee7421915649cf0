use tilewright::prelude::*;

#[graph]
fn loss_of_each_row(layer: &Linear<4, 2>, x: Tensor![f32; 8, 4]) -> Gradients {
    layer.forward(x).backward(layer)
}

#[graph]
fn classes_first(logits: Tensor![f32; 8, 3, 16, 16], labels: Tensor![u32; 8, 16, 16]) -> Tensor![f32] {
    logits.cross_entropy(labels)
}

#[graph]
fn pooled_and_back(x: Tensor![f32; 8, 3, 16, 16]) -> Tensor![f32; 8, 3, 16, 16] {
    x + x.max_pool::<2>().upsample::<2>()
}

fn main() {}
