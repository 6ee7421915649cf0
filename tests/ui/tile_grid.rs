use tilewright::prelude::*;
use tilewright::tile::{Point, View, ViewMut, result_like};

#[codelet]
fn copy(x: View<f32>, mut y: ViewMut<f32>) {
    y.row_mut(0).copy_from_slice(x.row(0));
}

#[codelet]
fn number(point: Point<2>, mut y: ViewMut<u32>) {
    y.fill(point[1] as u32);
}

fn too_few_axes(x: Tensor![f32; 2, 3, 4]) {
    let _ = x.blocks(|[row]| (row, ..));
}

fn another_rank_of_grid(x: Tensor![f32; 2, 3]) {
    let _ = copy::call([2], x.blocks(|[row, column]| (row, column)), result_like(x).blocks(|[row]| (row, ..)));
}

fn another_rank_of_point(x: Tensor![f32; 2, 3]) {
    let _ = number::call([2], result_like(x).blocks(|[row, _]| (row, ..)));
}

fn another_element_type(x: Tensor![i32; 2, 3]) {
    let _ = copy::call([2], x.blocks(|[row]| (row, ..)), result_like(x).blocks(|[row]| (row, ..)));
}

fn no_blocks(x: Tensor![f32; 2, 3]) {
    let _ = copy::call([2], x, result_like(x).blocks(|[row]| (row, ..)));
}

fn main() {}
