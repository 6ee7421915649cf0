//! Integers, truth values, casts and 16-bit floats.

use tilewright::prelude::*;

use crate::harness::evaluate;

fn constant<T: Element>(graph: &Graph, values: &[T]) -> Tensor<T, AnyShape> {
    graph.constant_with_shape(&[values.len()], values)
}

#[test]
fn integer_arithmetic_wraps_as_rust_does() {
    macro_rules! each {
        ($($integer:ty),*) => {$(
            let a = [<$integer>::MAX, <$integer>::MIN, 100, 7, 0, <$integer>::MAX / 3];
            let b = [2, <$integer>::MAX, 3, 7, 5, (0 as $integer).wrapping_sub(1)];
            let expected = |op: fn($integer, $integer) -> $integer| a.iter().zip(b).map(|(&a, b)| op(a, b)).collect::<Vec<_>>();
            assert_eq!(evaluate(|g| constant(g, &a) + constant(g, &b)), expected(<$integer>::wrapping_add));
            assert_eq!(evaluate(|g| constant(g, &a) - constant(g, &b)), expected(<$integer>::wrapping_sub));
            assert_eq!(evaluate(|g| constant(g, &a) * constant(g, &b)), expected(<$integer>::wrapping_mul));
            assert_eq!(evaluate(|g| constant(g, &a) / constant(g, &b)), expected(<$integer>::wrapping_div));
            assert_eq!(evaluate(|g| constant(g, &a).maximum(constant(g, &b))), expected(Ord::max));
            assert_eq!(evaluate(|g| constant(g, &a).minimum(constant(g, &b))), expected(Ord::min));
            assert_eq!(evaluate(|g| -constant(g, &a) + 1), expected(|a, _| a.wrapping_neg().wrapping_add(1)));
            assert_eq!(evaluate(|g| constant(g, &a).max_all()), [<$integer>::MAX]);
            assert_eq!(evaluate(|g| constant(g, &a).argmin::<0>()), [1]);
            assert_eq!(evaluate(|g| constant(g, &a).sum_all()), [a.iter().fold(0i64, |sum, &x| sum.wrapping_add(x.into()))]);
            assert_eq!(evaluate(|g| constant(g, &a).less(constant(g, &b))), a.iter().zip(b).map(|(&a, b)| a < b).collect::<Vec<_>>());
        )*};
    }
    each!(i32, u32, i64, u8);
    assert_eq!(evaluate(|g| constant(g, &[-3, 0, 4]).abs()), [3, 0, 4]);
    assert_eq!(evaluate(|g| constant(g, &[1i64 << 60]).equal((1i64 << 60) + 1)), [false]);
    let scattered = |g: &Graph| {
        constant(g, &[1, 2, 3]).scatter_add::<0, _>(g.constant::<i64, Shape![2]>([2, 2]), constant(g, &[10, 20]))
    };
    assert_eq!(evaluate(scattered), [1, 2, 33]);
}

#[test]
fn comparisons_follow_ieee() {
    assert_eq!(evaluate(|g| constant(g, &[f16::from_f32(0.1)]).equal(0.1)), [true]);
    let a = [1.0, 2.0, 3.0, f32::NAN, 0.0];
    let b = [2.0, 2.0, 2.0, 2.0, -0.0];
    macro_rules! each {
        ($($name:ident $sign:tt),*) => {$(
            assert_eq!(evaluate(|g| constant(g, &a).$name(constant(g, &b))), [0, 1, 2, 3, 4].map(|at| a[at] $sign b[at]));
        )*};
    }
    each!(less <, less_equal <=, greater >, greater_equal >=, equal ==, not_equal !=);
}

#[test]
fn truth_values() {
    let a = [false, false, true, true];
    let b = [false, true, false, true];
    assert_eq!(evaluate(|g| constant(g, &a) & constant(g, &b)), [false, false, false, true]);
    assert_eq!(evaluate(|g| constant(g, &a) | !constant(g, &b)), [true, false, true, true]);
    assert_eq!(evaluate(|g| constant(g, &a).select(constant(g, &[1, 2, 3, 4]), -1)), [-1, -1, 3, 4]);
    assert_eq!(evaluate(|g| constant(g, &a).sum_all()), [2]);
    assert_eq!(evaluate(|g| constant(g, &a).min_all()), [false]);
}

#[test]
fn casts_are_rusts() {
    let floats = [0.0, -0.9, 1.9, 255.5, -3e9, 5e9, 1e30, f32::NAN, f32::NEG_INFINITY];
    let integers = [0i64, -1, 255, 256, 1 << 31, (1 << 40) + 1, i64::MIN];
    macro_rules! each {
        ($($target:ty),*) => {$(
            assert_eq!(evaluate(|g| constant(g, &floats).cast::<$target>()), floats.map(|x| x as $target));
            assert_eq!(evaluate(|g| constant(g, &integers).cast::<$target>()), integers.map(|x| <$target>::from_le_bytes(*x.to_le_bytes().first_chunk().unwrap())));
        )*};
    }
    each!(i32, u32, i64, u8);
    assert_eq!(evaluate(|g| constant(g, &integers).cast::<f32>()), integers.map(|x| x as f32));
    assert_eq!(evaluate(|g| constant(g, &integers).cast::<bool>()), integers.map(|x| x != 0));
    assert_eq!(evaluate(|g| constant(g, &floats).cast::<bool>()), floats.map(|x| x != 0.0));
    assert_eq!(evaluate(|g| constant(g, &[true, false]).cast::<i32>()), [1, 0]);
    // Rounding to f32 first would lose the last 1, and then tie to even.
    assert_eq!(
        evaluate(|g| constant(g, &[(1i64 << 40) + (1 << 32) + 1]).cast::<bf16>()),
        [bf16::from_f32(2f32.powi(40) + 2f32.powi(33))]
    );
}

#[test]
fn the_first_extreme_or_nan_wins() {
    let values = [1.0, 5.0, 5.0, 0.0, f32::NAN, 9.0, -1.0, -1.0, -1.0];
    let matrix = |g: &Graph| g.constant::<f32, Shape![3, 3]>(values);
    assert_eq!(evaluate(|g| matrix(g).argmax::<1>()), [1, 1, 0]);
    assert_eq!(evaluate(|g| matrix(g).transpose().argmin::<1>()), [2, 1, 2]);
    assert!(evaluate(|g| matrix(g).max_all())[0].is_nan());
}

#[test]
fn sums_of_16_bit_floats_do_not_stall() {
    fn each<T: Float>() {
        let filled = |g: &Graph, value| g.constant::<T, Shape![1, 4096]>(Init::fill(value));
        assert_eq!(evaluate(|g| filled(g, 1.0).sum_all()), [T::from_f32(4096.0)]);
        assert_eq!(evaluate(|g| filled(g, 1.0).mean_all()), [T::from_f32(1.0)]);
        assert_eq!(evaluate(|g| filled(g, 1.0).matmul(filled(g, 1.0).transpose())), [T::from_f32(4096.0)]);
        assert_eq!(evaluate(|g| filled(g, 0.0).softmax::<1>()), [T::from_f32(1.0 / 4096.0); 4096]);
    }
    each::<f16>();
    each::<bf16>();
}

#[test]
fn ties_round_to_even_in_the_body_and_the_tail() {
    let power = |exponent| 2f32.powi(exponent);
    for repeats in [1, 7, 8, 179] {
        let values = [1.0 + power(-8), 1.0 + 3.0 * power(-8)].repeat(repeats);
        assert_eq!(
            evaluate(|g| constant(g, &values).cast::<bf16>()),
            [0x3F80, 0x3F82].map(bf16::from_bits).repeat(repeats)
        );
        let values = [1.0 + power(-11), 1.0 + 3.0 * power(-11), 1.0 + power(-11) + power(-22)].repeat(repeats);
        assert_eq!(
            evaluate(|g| constant(g, &values).cast::<f16>()),
            [0x3C00, 0x3C02, 0x3C01].map(f16::from_bits).repeat(repeats)
        );
    }
}

#[test]
fn fusion_keeps_every_rounding() {
    let values = [1.001, 2.003, -7.77];
    assert_eq!(
        evaluate(|g| constant(g, &values).cast::<bf16>().cast::<f32>()),
        values.map(|x| bf16::from_f32(x).to_f32())
    );
    assert_eq!(evaluate(|g| constant(g, &[bf16::ONE]) + 0.001 - 1.0), [bf16::ZERO]);
}

#[test]
fn typed_shapes_give_the_sizes_that_they_name() {
    let x = |g: &Graph| g.constant::<i32, Shape![2, 6]>(std::array::from_fn::<_, 12, _>(|at| at as i32));
    let swapped = |g: &Graph| -> Tensor![i32; 3, 4] { x(g).unflatten::<1, 2, 3>().swap_axes::<0, 2>().merge::<1>() };
    assert_eq!(evaluate(swapped), [0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11]);
    let joined = |g: &Graph| -> Tensor![i32; 2, 3] { x(g).slice::<1, 2>(4).concat::<1>(x(g).slice::<1, 1>(0)) };
    assert_eq!(evaluate(joined), [4, 5, 0, 10, 11, 6]);
    assert_eq!(evaluate(|g| x(g).at::<1>(1).reshape::<Shape![2, 1]>().broadcast::<Shape![2, 2]>()), [1, 1, 7, 7]);
}

#[test]
fn public_types_cross_threads() {
    use tilewright::{Error, Profile, Vertex, onnx};

    fn shared<T: Send + Sync + 'static>(_: Option<T>) {}
    shared::<(Graph, Compiled, Program, Programs<(), ()>, Step, Vertex, Options, Profile, Error, Gradients)>(None);
    shared::<(onnx::Model, onnx::Network, onnx::Inference, Adam, Gru<1, 1>, Parameter<()>, Tensor![f32])>(None);
    let session = Graph::new().compile().unwrap();
    assert!(std::thread::spawn(move || session.compiled().programs().is_empty()).join().unwrap());
}
