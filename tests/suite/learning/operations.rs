//! The operations of training in narrow types, at their edges, and on bad input.

use tilewright::layers::PaddingMode;
use tilewright::losses::{CrossEntropy, Ctc};
use tilewright::plan::{Constraints, Method, Pass};
use tilewright::prelude::*;
use tilewright::signal::{MelFilters, Stft};
use tilewright::{ErrorKind, Interpolation};

use crate::harness::{Any, assert_close, assert_mentions, check_floats, compile_error, evaluate, every_isa, widen};
use crate::reference::{Array, Random, mean, with};

#[test]
fn sums_and_resizing_hold_in_every_float_type() {
    check_floats!(&[&[3, 37, 2]], |x| x[0].cumsum::<1>(), |x| {
        Array::from_fn(&x[0].shape, |at| (0..=at[1]).map(|index| x[0].at(&with(at, 1, index))).sum())
    });
    check_floats!(&[&[3, 37]], |x| x[0].logsumexp::<1>(), |x| x[0].reduce(&[1], |row| row
        .iter()
        .map(|x| x.exp())
        .sum::<f64>()
        .ln()));
    check_floats!(&[&[37, 3]], |x| x[0].variance::<0>(), |x| {
        x[0].reduce(&[0], |row| row.iter().map(|x| (x - mean(row)).powi(2)).sum::<f64>() / 36.0)
    });
    // The slice leaves gaps between the pixels.
    check_floats!(
        &[&[2, 4, 6, 75]],
        |x| x[0].slice_range(3, 3..73).permute::<AnyShape>(&[0, 3, 1, 2]).resize_to(&[2, 3], Interpolation::Area),
        |x| {
            Array::from_fn(&[2, 70, 2, 3], |at| {
                mean(&[0, 1, 2, 3].map(|tap| x[0].at(&[at[0], 2 * at[2] + tap / 2, 2 * at[3] + tap % 2, at[1] + 3])))
            })
        }
    );
}

#[test]
fn operations_hold_at_their_edges() {
    let floats = |graph: &Graph| graph.constant::<f32, Shape![5]>([2.0, f32::NAN, -1.0, 2.0, f32::NEG_INFINITY]);
    assert_eq!(evaluate(|graph| floats(graph).sort::<0>().1), [4, 2, 0, 3, 1]);
    assert_eq!(evaluate(|graph| floats(graph).sort_descending::<0>().1), [1, 0, 3, 2, 4]);
    assert_eq!(evaluate(|graph| floats(graph).sign()), [1.0, 0.0, -1.0, 1.0, -1.0]);
    assert_eq!(evaluate(|graph| graph.constant::<u8, Shape![3]>([200, 200, 1]).cumsum::<0>()), [200, 400, 401]);
    assert_eq!(evaluate(|_| <Tensor![bool; 2, 3]>::lower_triangle(0).cumsum::<1>()), [1, 1, 1, 1, 2, 2]);
    assert_eq!(evaluate(|_| (<Tensor![f32; 20_000_000]>::zeros() + 1).cumsum::<0>().at::<0>(19_999_999)), [2e7]);
    let extremes = [f32::NEG_INFINITY, f32::NEG_INFINITY, 1e30, f32::NEG_INFINITY, f32::INFINITY, 0.0];
    let sums = evaluate(|graph| graph.constant::<f32, Shape![3, 2]>(extremes).logsumexp::<1>());
    assert_eq!(sums, [f32::NEG_INFINITY, 1e30, f32::INFINITY]);
    let divergence = evaluate(|graph| {
        let x: Tensor![f32; 1, 2] = graph.variable("x", [0.0, f32::NEG_INFINITY]);
        let loss = x.kl_divergence(graph.constant::<f32, _>([1.0, 0.0]));
        loss.backward(x).of(x) + loss
    });
    assert_eq!(divergence, [-1.0, 0.0]);
    let all_ignored = evaluate(|graph| {
        let x: Tensor![f32; 2, 2] = graph.variable("x", Init::fill(f32::NAN));
        let loss = CrossEntropy::<1>::new().smoothing(0.1).mean(x, graph.constant::<i32, _>([-100; 2]));
        loss.backward(x).of(x) + loss
    });
    assert_eq!(all_ignored, [0.0; 4]);
}

fn affine<T: Float, S: Shape>(x: Tensor<T, S>, scale: Tensor![T]) -> Tensor<T, S> {
    (2 - x * 3 / -2) * scale + 1
}

#[test]
fn whole_numbers_and_scalars_stand_beside_floats() {
    let results = evaluate(|graph| {
        let x: Tensor![f32; 2] = graph.constant([2.0, 4.0]);
        let scalar = x.min_all();
        scalar * affine(x.cast::<bf16>(), scalar.cast()).cast::<f32>().maximum(12) + (x.cast::<i32>() / 3).cast::<f32>()
    });
    assert_eq!(results, [24.0, 35.0]);
}

#[test]
fn samples_follow_the_softmax() {
    let drawn = evaluate(|graph| {
        let logits = graph.constant::<f32, Shape![4]>([0.1f32, 0.0, 0.6, 0.3].map(|chance| chance.ln() + 50.0));
        logits.broadcast::<Shape![20_000, 4]>().sample::<1>().one_hot::<f32, Const<4>>().mean::<0>()
    });
    assert_close("the frequencies", &widen(&drawn), &[0.1, 0.0, 0.6, 0.3], 0.015);
    assert_eq!(drawn[1], 0.0);
}

#[test]
fn attention_drops_weights_and_keeps_their_mean() {
    // With these values, the result is the weights themselves.
    let weights = |mode: Mode| {
        evaluate(|graph| {
            let zeros = <Tensor![f32; 1, 50, 8, 8]>::zeros();
            let values = (zeros + 1).tril(0).triu(0);
            let is_seen = graph.constant::<bool, Shape![8, 1]>([true, true, true, true, true, true, true, false]);
            Attention::new().causal().mask(is_seen).dropout(0.5, mode).apply(zeros, zeros, values)
        })
    };
    let (all, dropped) = (weights(Mode::Infer), weights(Mode::Train));
    assert!(all.iter().zip(&dropped).all(|(all, own)| *own == 0.0 || (own - 2.0 * all).abs() < 1e-6));
    assert!((0.9..1.1).contains(&(dropped.iter().sum::<f32>() / all.iter().sum::<f32>())));
    assert!(dropped.iter().filter(|&&weight| weight > 0.0).count() < 800);
}

/// The output and both gradients of a convolution that pads by itself, and of one whose input is padded before.
fn padded_both_ways<T: Float>(
    options: &Options,
    shapes: [&[usize]; 2],
    mode: PaddingMode,
    method: Option<Method>,
) -> [Vec<f64>; 2] {
    let graph = Graph::new();
    let [x, weights] = [("x", shapes[0]), ("weights", shapes[1])]
        .map(|(name, shape)| graph.variable_with_shape::<T>(name, shape, Init::uniform(1.0)));
    let rank = shapes[0].len() - 2;
    let (results, step) = graph.fwd(|| {
        let mut padded = x.pad_with::<2, 1, 1>(mode);
        padded = if rank > 1 { padded.pad_with::<3, 1, 1>(mode) } else { padded };
        padded = if rank > 2 { padded.pad_with::<4, 1, 1>(mode) } else { padded };
        let groups = shapes[0][1] / shapes[1][1];
        let mut inside =
            Convolution::new(vec![Window::new().input_padding(1, 1).padding_mode(mode); rank]).groups(groups);
        for (pass, method) in [Pass::Forward, Pass::Input, Pass::Weights].into_iter().zip(method.into_iter().cycle()) {
            inside = inside.constrain(pass, Constraints::new().method(method));
        }
        [
            inside.forward::<T>(x, weights),
            Convolution::new(vec![Window::new(); rank]).groups(groups).forward(padded, weights),
        ]
        .map(|y| {
            let seed = graph.constant_with_shape::<f32>(&y.shape(), Random(1).floats(y.shape().iter().product()));
            let gradients = y.backward_with(seed.cast(), (x, weights));
            let flat = |tensor: Any<T>| tensor.reshape_to(&[tensor.shape().iter().product()]);
            Tensor::concat_all(&[y, gradients.of(x), gradients.of(weights) * 0.1].map(flat), 0)
        })
    });
    let program = graph.program("both", sequence![step, download(results[0]), download(results[1])]);
    let mut session = graph.compile_with(options).unwrap();
    session.run(&program, ()).unwrap();
    results.map(|result| widen(session.read(result).unwrap()))
}

#[test]
fn every_method_of_convolution_reads_repeated_padding() {
    let image: [&[usize]; 2] = [&[2, 17, 29, 13], &[19, 17, 3, 3]];
    let cases: [([&[usize]; 2], _); 8] = [
        (image, Some(Method::Direct)),
        (image, Some(Method::Winograd)),
        (image, Some(Method::WideWinograd)),
        ([&[1, 16, 301], &[16, 16, 3]], Some(Method::WideWinograd)),
        ([&[1, 16, 3, 7, 6], &[16, 16, 3, 3, 3]], Some(Method::Winograd)),
        ([&[2, 19, 5, 2], &[19, 1, 3, 3]], Some(Method::Depthwise)),
        ([&[2, 3, 9, 7], &[16, 3, 3, 3]], None),
        ([&[2, 32, 9, 7], &[2, 32, 3, 3]], None),
    ];
    for options in every_isa() {
        for mode in [PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular] {
            for (shapes, method) in cases {
                let what = format!("{shapes:?} by {method:?} with {mode:?}");
                let [inside, before] = padded_both_ways::<f32>(&options, shapes, mode, method);
                assert_close(&what, &inside, &before, 1e-4);
                let [inside, before] = padded_both_ways::<bf16>(&options, shapes, mode, method);
                assert_close(&what, &inside, &before, 3e-2);
            }
        }
    }
}

#[test]
fn wrong_settings_are_named_with_their_values() {
    let message = |build: fn(Any<f32>) -> Any<f32>| {
        compile_error(|graph| drop(graph.fwd(|| build(graph.constant_with_shape(&[2, 3, 4], Init::zeros())))))
    };
    assert_mentions(&message(|x| x.pad_with::<2, 4, 0>(PaddingMode::Reflect)), &["up to 3", "[4, 0]"]);
    assert_mentions(&message(|x| x.resize_to(&[2, 2], Interpolation::Linear)), &["[2, 3, 4]", "[2, 2]"]);
    assert_mentions(&message(|x| x.adaptive_max_pool_to(&[0])), &["[4] to [0]"]);
    assert_mentions(&message(|x| x.take_along::<1, _>(x.transpose().cast::<u8>())), &["[2, 4, 3]", "axis 1"]);
    assert_mentions(&message(|x| x.huber_each(x, 0.0)), &["delta is 0"]);
    assert_mentions(&message(|x| CrossEntropy::<1>::new().smoothing(2.0).soft_each(x, x)), &["smoothing is 2"]);
    assert_mentions(&message(|x| CrossEntropy::<3>::new().soft_each(x, x)), &["no axis 3"]);
    assert_mentions(
        &message(|x| CrossEntropy::<1>::new().weights(<Tensor![f32; 4]>::zeros()).soft_each(x, x)),
        &["3 classes", "[4]"],
    );
    assert_mentions(
        &message(|x| Stft::new(8, 2).power(x.at::<0>(0).fit::<Shape![3, 4]>()).fit()),
        &["4 samples", "of 8"],
    );
    assert_mentions(
        &message(|x| MelFilters::<2>::new(100.0).range(0.0, 60.0).apply(x.fit::<Shape![2, 3, 4]>()).fit()),
        &["60", "100"],
    );
}

#[program]
fn ctc(labels: Tensor![i32; 2, 2], steps: Tensor![i32; 2], counts: Tensor![i32; 2]) -> Tensor![f32; 2] {
    Ctc::new().each(<Tensor![f32; 3, 2, 4]>::zeros(), labels, steps, counts)
}

#[test]
fn ctc_checks_only_the_labels_in_use() {
    let graph = Graph::new();
    let ctc = ctc(&graph);
    let mut session = graph.compile().unwrap();
    assert_eq!(session.run(&ctc, ([1, 1, -5, 9], [2, 0], [2, 0])).unwrap(), [f32::INFINITY, 0.0]);
    let cases = [
        (([1, 2, 3, 0], [3, 3], [2, 2]), "the label 0"),
        (([1, 2, 4, 1], [3, 3], [2, 2]), "the label 4"),
        (([1; 4], [3, 4], [1, 1]), "4 steps"),
        (([1; 4], [3, 3], [1, -1]), "-1 labels"),
    ];
    for (data, cause) in cases {
        let error = session.run(&ctc, data).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_mentions(&error.to_string(), &["operations.rs", "sample 1", cause]);
    }
}
