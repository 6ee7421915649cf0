//! Attention in chunks of keys, with groups, windows and live lengths.

use tilewright::prelude::*;

use crate::harness::{Any, assert_mentions, check_f32, check_floats, compile_error, evaluate, every_isa};
use crate::reference::{self, Array, Random};

/// `term` takes `[sample, head, query, key]`, and gives what is added to that score.
pub fn attend([q, k, v]: [&Array; 3], term: impl Fn(&[usize]) -> f64) -> Array {
    let [heads, width] = [q.shape[1], q.shape[3]];
    let [k, v] = [k, v].map(|grouped| {
        let shape = reference::with(&grouped.shape, 1, heads);
        Array::from_fn(&shape, |at| grouped.at(&[at[0], at[1] * grouped.shape[1] / heads, at[2], at[3]]))
    });
    let scores = q.matmul(&k.permuted(&[0, 1, 3, 2]));
    let powers = Array::from_fn(&scores.shape, |at| (scores.at(at) / (width as f64).sqrt() + term(at)).exp());
    let totals = powers.fold(&[3], reference::sum);
    powers.zip(&totals, |power, total| if total > 0.0 { power / total } else { 0.0 }).matmul(&v)
}

pub fn only(is_seen: bool) -> f64 {
    if is_seen { 0.0 } else { f64::NEG_INFINITY }
}

fn apply<T: Float>(attention: Attention, x: &[Any<T>]) -> Any<T> {
    attention.apply_any(x[0], x[1], x[2])
}

#[test]
fn chunks_of_keys_are_joined() {
    for shapes in [[[1, 3, 1, 5], [1, 1, 600, 5], [1, 1, 600, 3]], [[1, 2, 53, 2], [1, 1, 259, 2], [1, 1, 259, 1]]] {
        check_floats!(&shapes.each_ref().map(|shape| &shape[..]), |x| apply(Attention::new(), x), |x| attend(
            [&x[0], &x[1], &x[2]],
            |_| 0.0
        ));
    }
}

#[test]
fn positions_windows_and_lengths_hide_keys() {
    const STARTS: [i32; 2] = [290, 3];
    const LENGTHS: [u8; 2] = [255, 9];
    let shapes: &[&[usize]] = &[&[2, 4, 14, 3], &[2, 2, 310, 3], &[2, 2, 310, 2]];
    let placed = || Attention::new().starting_at(Tensor::<i32, Shape![2]>::constant(STARTS));
    let distance = |at: &[usize]| i64::from(STARTS[at[0]]) + at[2] as i64 - at[3] as i64;
    check_f32!(shapes, |x| apply(placed().causal().window(100), x), |x: &[Array]| {
        attend([&x[0], &x[1], &x[2]], |at| only((0..100).contains(&distance(at))))
    });
    // The later queries of the first sequence see nothing.
    let shortened = || placed().window(40).key_lengths(Tensor::<u8, Shape![2]>::constant(LENGTHS));
    check_f32!(shapes, |x| apply(shortened(), x), |x: &[Array]| {
        attend([&x[0], &x[1], &x[2]], |at| only(distance(at) < 40 && at[3] < LENGTHS[at[0]].into()))
    });
}

#[test]
fn each_head_of_a_group_can_have_its_own_bias() {
    let shapes: &[&[usize]] = &[&[2, 4, 5, 3], &[2, 2, 7, 3], &[2, 2, 7, 2], &[1, 4, 5, 7]];
    check_f32!(shapes, |x| apply(Attention::new().causal().window(3).bias(x[3]), x), |x: &[Array]| {
        attend([&x[0], &x[1], &x[2]], |at| {
            x[3].at(&[0, at[1], at[2], at[3]]) + only((at[3]..at[3] + 3).contains(&at[2]))
        })
    });
}

#[test]
fn keys_that_a_mask_hides_wholly_are_skipped() {
    const KEYS: usize = 520;
    let is_seen = |key: usize| (130..150).contains(&key);
    let flags = Vec::from_iter((0..KEYS).map(is_seen));
    let terms = Vec::from_iter(flags.iter().map(|&flag| if flag { 0.0 } else { f32::MIN }));
    let masks: [&dyn Fn() -> Attention; 2] =
        [&|| Attention::new().mask(Tensor::<bool, Shape![{ KEYS }]>::constant(&flags)), &|| {
            Attention::new().bias(Tensor::<f32, Shape![{ KEYS }]>::constant(&terms))
        }];
    for mask in masks {
        let shapes: &[&[usize]] = &[&[1, 2, 11, 3], &[1, 2, KEYS, 3], &[1, 2, KEYS, 2]];
        check_f32!(shapes, |x| apply(mask(), x), |x: &[Array]| attend([&x[0], &x[1], &x[2]], |at| only(is_seen(
            at[3]
        ))));
        // A NaN would reach the result from any value that was read.
        let values = Vec::from_iter((0..KEYS).map(|key| if (128..160).contains(&key) { 2.0 } else { f32::NAN }));
        let result = evaluate(|g| {
            let zeros = |rows: usize| g.constant_with_shape::<f32>(&[1, 1, rows, 1], Init::zeros());
            mask().apply_any(zeros(1), zeros(KEYS), g.constant_with_shape(&[1, 1, KEYS, 1], &values))
        });
        assert_eq!(result, [2.0]);
    }
}

#[test]
fn a_row_of_nothing_but_the_lowest_terms_takes_the_mean() {
    let result = evaluate(|g| {
        let zeros = |rows: usize| g.constant_with_shape::<f32>(&[1, 1, rows, 1], Init::zeros());
        let values = g.constant_with_shape(&[1, 1, 512, 1], Vec::from_iter((0..512).map(|key| key as f32)));
        Attention::new().bias(g.constant_with_shape::<f32>(&[512], Init::fill(f32::MIN))).apply_any(
            zeros(1),
            zeros(512),
            values,
        )
    });
    assert_eq!(result, [255.5]);
}

#[test]
fn no_split_changes_a_bit() {
    for (queries, keys) in [(2, 1100), (700, 700)] {
        let graph = Graph::new();
        let mut random = Random(1);
        let x = [("q", 6, queries), ("k", 3, keys), ("v", 3, keys)].map(|(name, heads, rows)| {
            graph.variable_with_shape(name, &[1, heads, rows, 24], random.floats(heads * rows * 24))
        });
        let (y, step) =
            graph.fwd(|| apply(if queries == keys { Attention::new().causal() } else { Attention::new() }, &x));
        let program = graph.program("main", sequence![step, download(y)]);
        for options in every_isa() {
            let run = |threads: usize| {
                let mut session = graph.compile_with(&options.clone().threads(threads).tiles(8 * threads)).unwrap();
                session.run(&program, ()).unwrap();
                (session.read(y).unwrap().to_vec(), session.to_string().contains("join chunks"))
            };
            let (alone, _) = run(1);
            for threads in [2, 5] {
                assert_eq!(run(threads), (alone.clone(), queries == 2), "{threads} threads");
            }
        }
    }
}

#[test]
fn mistakes_are_named() {
    #[program]
    fn attend(x: Tensor![f32; 1, 1, 3, 1], start: Tensor![i32], length: Tensor![i32]) -> Tensor![f32; 1, 1, 3, 1] {
        Attention::new().starting_at(start).key_lengths(length).apply(x, x, x)
    }
    let graph = Graph::new();
    let attend = attend(&graph);
    let mut session = graph.compile().unwrap();
    let mut run =
        |start: i32, length: i32| session.run(&attend, ([1.0, f32::NAN, f32::NAN], start, length)).map(|y| y[0]);
    assert_mentions(&run(0, 4).unwrap_err().to_string(), &["4 keys", "there are 3", "attention.rs"]);
    assert_mentions(&run(-1, 3).unwrap_err().to_string(), &["position is -1"]);
    assert_eq!([run(0, 1).unwrap(), run(0, 0).unwrap()], [1.0, 0.0]);

    let refusal = |heads: usize, attention: fn(&Graph) -> Attention| {
        compile_error(|g| {
            _ = apply::<f32>(attention(g), &[heads, 2, 2].map(|heads| g.input_with_shape("x", &[1, heads, 3, 1])))
        })
    };
    assert_mentions(&refusal(3, |_| Attention::new()), &["[1, 3, 3, 1]", "do not agree"]);
    assert_mentions(&refusal(2, |_| Attention::new().window(0)), &["window is 0"]);
    assert_mentions(
        &refusal(2, |g| Attention::new().key_lengths(g.input::<u32, Shape![2]>("n"))),
        &["each of 1 sequences", "[2]"],
    );
}
