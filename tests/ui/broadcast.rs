use tilewright::prelude::*;

#[graph]
fn shift(x: Tensor![f32; 4, 3], by: Tensor![f32; 4]) -> Tensor![f32; 4, 3] {
    x + by
}

fn main() {}
