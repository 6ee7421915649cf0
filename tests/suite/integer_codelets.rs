//! Element codelets of integers and `bool`, and the same operators on tensors.

use tilewright::prelude::*;

use crate::harness::{assert_mentions, check_f32, evaluate};
use crate::reference::Array;

type Row<T> = Tensor<T, AnyShape>;

fn row<T: Element>(graph: &Graph, elements: &[T]) -> Row<T> {
    graph.variable_with_shape(&format!("{elements:?} of {}", T::DTYPE), &[elements.len()], elements)
}

/// Defines a codelet and the plain function with the same body.
macro_rules! twins {
    ($(fn $codelet:ident, $plain:ident($($argument:ident: $type:ident),*) -> $result:tt $body:block)*) => {$(
        #[codelet]
        fn $codelet($($argument: $type),*) -> $result $body

        fn $plain($($argument: $type),*) -> $result $body
    )*};
}

twins! {
    fn hash, plain_hash(x: u32, seed: u32) -> u32 {
        let mut h = x ^ seed;
        for shift in [16, 13] {
            h = (h ^ (h >> shift)).wrapping_mul(0x85EB_CA6B);
        }
        !h.rotate_left(seed).wrapping_add(h << 3) | (h.rotate_right(5) & 1)
    }

    fn divide, plain_divide(a: i32, b: i32) -> (i32, i32, bool) {
        let quotient = if b != 0 { a / b + a.rem_euclid(b) } else { a.signum() };
        (quotient, (a % 7).abs().pow(3).clamp(2, 100) + (a as i8 as i32).min(-b).max(-90), b == 0 || a % b == 0)
    }

    fn classify, plain_classify(x: f32, is_strict: bool) -> (u8, f32) {
        let mut count: u8 = 0;
        for limit in [-1.0, 0.0, 2.5] {
            if x > limit || (x == limit) ^ is_strict {
                count = count.wrapping_add(100);
            }
        }
        (count + ((x < 0.0) == is_strict) as u8, (x * 3.0) as i16 as f32 + hash(count as u32, 7) as f32)
    }

    fn mix, plain_mix(x: u64) -> u64 {
        if x < 1 << 63 { x.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 7 } else { x / 3 + (x as f32 > 1e19) as u64 }
    }
}

#[test]
fn a_codelet_gives_what_plain_rust_gives() {
    let words = Vec::from_iter((0..600u32).map(|index| index.wrapping_mul(0x9E37_79B9)));
    let hashed = Vec::from_iter(words.iter().map(|&word| plain_hash(word, 41)));
    assert_eq!(evaluate(|graph| hash(row(graph, &words), 41)), hashed);
    assert_eq!(Vec::from_iter(words.iter().map(|&word| hash(word, 41))), hashed);

    let (a, b): (Vec<i32>, Vec<i32>) =
        [-200, -7, 0, 5, 12, 1 << 30].iter().flat_map(|&a| [-5, -1, 0, 3, 12].map(|b| (a, b))).unzip();
    let expected = Vec::from_iter(a.iter().zip(&b).map(|(&a, &b)| plain_divide(a, b)));
    let on_tensors = |graph: &Graph| divide(row(graph, &a), row(graph, &b));
    let got = evaluate(|graph| on_tensors(graph).0).into_iter().zip(evaluate(|graph| on_tensors(graph).1));
    assert_eq!(Vec::from_iter(got.zip(evaluate(|graph| on_tensors(graph).2)).map(|((a, b), c)| (a, b, c))), expected);
    assert_eq!(Vec::from_iter(a.iter().zip(&b).map(|(&a, &b)| divide(a, b))), expected);

    let x = [-1.0, -0.4, 0.0, 2.5, 7.0, 1e9, f32::NAN, -3.0];
    let is_strict = [true, false, false, true, true, false, true, false];
    let (counts, floats): (Vec<u8>, Vec<f32>) =
        x.iter().zip(is_strict).map(|(&x, is_strict)| plain_classify(x, is_strict)).unzip();
    assert_eq!(evaluate(|graph| classify(row(graph, &x), row(graph, &is_strict)).0), counts);
    assert_eq!(evaluate(|graph| classify(row(graph, &x), row(graph, &is_strict)).1), floats);
    assert_eq!(classify(x[3], true), plain_classify(x[3], true));

    let wide = [0, 5, 1 << 62, 1 << 63, u64::MAX];
    assert_eq!(evaluate(|graph| mix(row(graph, &wide))), wide.map(plain_mix));
    assert_eq!(wide.map(mix), wide.map(plain_mix));
}

#[codelet]
fn alternate(x: f32, position: i64) -> f32 {
    if position % 2 == 0 { x * x } else { x.sin() * position as f32 }
}

/// A codelet of floats, with integers inside.
#[codelet]
fn stairs(x: f32) -> f32 {
    x * ((x * 2.0) as i32 & 1) as f32 + alternate(x, 3)
}

#[test]
fn floats_keep_their_gradient_beside_integers() {
    let positions = || Tensor::<i64, Shape![3]>::constant([0, 1, -3]);
    check_f32!(&[&[5, 3]], |x| alternate(x[0], positions()), |x| {
        Array::from_fn(&[5, 3], |at| {
            if at[1] == 0 { x[0].at(at).powi(2) } else { x[0].at(at).sin() * [0.0, 1.0, -3.0][at[1]] }
        })
    });
    check_f32!(&[&[40]], |x| stairs(x[0]), |x| {
        Array::from_fn(&[40], |at| x[0].at(at) * f64::from((x[0].at(at) * 2.0) as i32 & 1) + x[0].at(at).sin() * 3.0)
    });
    let narrow = evaluate(|graph| alternate(row(graph, &[bf16::from_f32(3.0)]), 4));
    assert_eq!(narrow, [bf16::from_f32(9.0)]);
}

#[test]
fn tensors_have_the_same_operators() {
    let a: [i16; 5] = [-300, -1, 0, 77, i16::MAX];
    let b: [i16; 5] = [7, 3, 1, 15, 2];
    let got = evaluate(|graph| {
        let (a, b) = (row(graph, &a), row(graph, &b));
        ((a % b) ^ (a << b) | (a >> b) & !a) + (a & 0xF0)
    });
    assert_eq!(
        got,
        Vec::from_iter(a.iter().zip(b).map(|(&a, b)| ((a % b) ^ (a << b) | (a >> b) & !a).wrapping_add(a & 0xF0)))
    );
    assert_eq!(evaluate(|graph| row(graph, &[200u8, 3]) >> 8), [0, 0]);
    assert_eq!(
        evaluate(|graph| row(graph, &[true, true, false, false]) ^ row(graph, &[true, false, true, false])),
        [false, true, true, false]
    );
}

#[codelet]
fn ratio(a: i32, b: i32) -> i32 {
    a % b
}

#[test]
fn a_divisor_of_zero_is_an_error() {
    let graph = Graph::new();
    let program = graph.program("run", download(ratio(9, row(&graph, &[1, 0]))));
    assert_mentions(&graph.compile().unwrap().run(&program, ()).unwrap_err().to_string(), &["of 9 has the divisor 0"]);
}
