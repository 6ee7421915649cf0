use tilewright::prelude::*;

#[graph]
fn shift(x: Tensor![f32; 4], by: Tensor![bf16; 4]) -> Tensor![f32; 4] {
    x + by
}

#[graph]
fn loss(logits: Tensor![f32; 4, 10], labels: Tensor![f32; 4]) -> Tensor![f32] {
    logits.cross_entropy(labels)
}

fn main() {}
