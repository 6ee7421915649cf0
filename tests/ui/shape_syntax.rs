use tilewright::prelude::*;

const N: usize = 3;

type Comma = Tensor![f32, 2];
type Product = Tensor![f32; 4 * N];
type Long = Shape![1, 2, 3, 4, 5, 6, 7];

fn main() {}
