//! Products and convolutions of `f64` and of integers.

use tilewright::prelude::*;

use super::builder::*;
use crate::convolution::{Axis, Case};
use crate::reference::{Array, Random};

const INT32: i64 = 6;

/// Small whole numbers, whose products every type holds exactly.
fn whole(seed: u64, shape: &[usize]) -> Array {
    let mut random = Random(seed);
    let data = (0..shape.iter().product()).map(|_| random.below(19) as f64 - 9.0).collect();
    Array { shape: shape.to_vec(), data }
}

fn model_of(kind: i64, shapes: [&[usize]; 2], node: &Bytes) -> tilewright::onnx::Model {
    let [a, b] = shapes.map(|shape| Vec::from_iter(shape.iter().map(usize::to_string)).join(","));
    model(19, &[input("a", kind, &a), input("b", kind, &b), node.clone(), output("y")])
}

/// Runs a node of `a` and `b` in `f64`, `i32` and `i64`.
#[track_caller]
fn check(node: Bytes, a: &Array, b: &Array, expected: &[f64]) {
    #[track_caller]
    fn check_as<T: Element>(kind: i64, node: &Bytes, [a, b]: [&Array; 2], expected: &[f64], convert: fn(f64) -> T) {
        let converted = |values: &[f64]| Vec::from_iter(values.iter().copied().map(convert));
        let inference = model_of(kind, [&a.shape, &b.shape], node).inference();
        let got = run(inference, &[("a", &converted(&a.data)), ("b", &converted(&b.data))]);
        assert!(got == converted(expected), "{} of {:?} and {:?}", T::DTYPE, a.shape, b.shape);
    }
    check_as(DOUBLE, &node, [a, b], expected, |value| value);
    check_as(INT32, &node, [a, b], expected, |value| value as i32);
    check_as(INT64, &node, [a, b], expected, |value| value as i64);
}

#[test]
fn matrix_products_of_awkward_sizes() {
    let shapes: [[&[usize]; 2]; 7] = [
        [&[1, 1], &[1, 1]],
        [&[5, 0], &[0, 3]],
        [&[67, 131], &[131, 19]],
        [&[2, 300], &[300, 203]],
        [&[3, 45, 7], &[7, 9]],
        [&[2, 3, 5, 17], &[3, 17, 11]],
        [&[0, 4], &[4, 3]],
    ];
    for [a, b] in shapes {
        let a = whole(1, a);
        let b = whole(2, b);
        check(node("MatMul", "a,b", "y", &[]), &a, &b, &a.matmul(&b).data);
    }
    let a = whole(3, &[37, 21]);
    let b = whole(4, &[13, 37]);
    let transposed = a.permuted(&[1, 0]).matmul(&b.permuted(&[1, 0]));
    let gemm = node("Gemm", "a,b", "y", &[int("transA", 1), int("transB", 1), float("alpha", 2.0)]);
    check(gemm, &a, &b, &transposed.map(|sum| 2.0 * sum).data);
    check(node("Einsum", "a,b", "y", &[text("equation", "ki,jk->ij")]), &a, &b, &transposed.data);
    let total = transposed.data.iter().sum();
    check(node("Einsum", "a,b", "y", &[text("equation", "ki,jk->")]), &a, &b, &[total]);
}

#[test]
fn no_bit_of_a_wide_type_is_lost() {
    let dot = |kind| model_of(kind, [&[2], &[2]], &node("MatMul", "a,b", "y", &[])).inference();
    assert_eq!(run(dot(DOUBLE), &[("a", &[1.0, 1e-12]), ("b", &[1.0, 1.0])]), [1.0 + 1e-12]);
    assert_eq!(run(dot(INT64), &[("a", &[1i64 << 40, 1]), ("b", &[1 << 20, -1])]), [(1 << 60) - 1]);
    assert_eq!(run(dot(INT32), &[("a", &[i32::MAX, 1]), ("b", &[1, 1])]), [i32::MIN]);
}

#[test]
fn a_large_product_needs_no_memory_for_its_terms() {
    let [rows, depth, columns] = [4096, 1024, 1024];
    let nodes = [
        node("MatMul", "a,b", "y", &[]),
        node("Gemm", "a,b", "y", &[]),
        node("Einsum", "a,b", "y", &[text("equation", "ik,kj->ij")]),
    ];
    for (kind, bytes) in [(DOUBLE, 8), (INT32, 4)] {
        for node in &nodes {
            let model = model_of(kind, [&[rows, depth], &[depth, columns]], node);
            let needed = model.inference().build(&Options::new()).unwrap().memory().tensor_bytes();
            assert!(needed <= 2 * bytes * (rows * depth + depth * columns + rows * columns), "{needed} bytes");
        }
    }
}

#[test]
fn convolutions_and_their_transposes() {
    let axes = vec![Axis::plain(13, 3, 2, 1, [1, 1]), Axis::plain(11, 2, 1, 2, [3, 0])];
    for counts in [[2, 2, 3, 11], [1, 5, 1, 1], [1, 1, 70, 3]] {
        let case = Case { counts, axes: axes.clone() };
        let [x, w, seed] = case.shapes().map(|shape| whole(5, &shape));
        let [input_gradient, _, output] = case.reference([&x.data, &w.data, &seed.data]);
        let attributes = [
            int("group", counts[1] as i64),
            ints("strides", &[2, 1]),
            ints("dilations", &[1, 2]),
            ints("pads", &[1, 3, 1, 0]),
        ];
        check(node("Conv", "a,b", "y", &attributes), &x, &w, &output);
        check(node("ConvTranspose", "a,b", "y", &attributes), &seed, &w, &input_gradient);
    }
}

#[test]
fn a_mean_pooling_of_doubles() {
    let pool = node("AveragePool", "x", "y", &[ints("kernel_shape", &[2]), ints("pads", &[1, 0])]);
    let model = model(19, &[input("x", DOUBLE, "1,1,2"), pool, output("y")]);
    assert_eq!(run(model.inference(), &[("x", &[1.0, 1e-12])]), [1.0, (1.0 + 1e-12) / 2.0]);
}
