//! Attention and the other parts of a transformer.

use tilewright::prelude::*;

use crate::harness::{Any, assert_close, assert_mentions, check_floats, compile_error, evaluate, ramp, widen};
use crate::layers::{check_layer, standardised};
use crate::reference::{self, Array};

/// `is_seen` takes the index of a score.
fn attend([q, k, v]: [&Array; 3], scale: f64, is_seen: impl Fn(&[usize]) -> bool) -> Array {
    let scores = q.matmul(&k.permuted(&[0, 1, 3, 2]));
    let powers = Array::from_fn(&scores.shape, |at| if is_seen(at) { (scale * scores.at(at)).exp() } else { 0.0 });
    powers
        .zip(&powers.fold(&[3], reference::sum), |power, total| if total > 0.0 { power / total } else { 0.0 })
        .matmul(v)
}

#[test]
fn attention_has_its_value_and_gradients() {
    macro_rules! each {
        ($([$b:literal $h:literal $q:literal $k:literal $d:literal $e:literal])*) => {$({
            fn apply<T: Float>(attention: Attention, x: &[Any<T>]) -> Tensor![T; $b, $h, $q, $e] {
                attention.apply::<_, _, _, _, Const<$k>, Const<$d>, _>(x[0].fit(), x[1].fit(), x[2].fit())
            }
            let shapes: &[&[usize]] = &[&[$b, $h, $q, $d], &[$b, $h, $k, $d], &[$b, $h, $k, $e]];
            let scale = f64::from($d).sqrt().recip();
            check_floats!(shapes, |x| apply(Attention::new(), x), |x| attend([&x[0], &x[1], &x[2]], scale, |_| true));
            let is_kept = |sequence: usize, key: usize| (sequence + key) % 3 != 1;
            let kept: Vec<bool> = reference::indices(&[$b, $k]).map(|at| is_kept(at[0], at[1])).collect();
            let masked = || Attention::new().causal().scale(0.25).key_mask(Tensor::<bool, Shape![$b, $k]>::constant(&kept));
            check_floats!(shapes, |x| apply(masked(), x), |x| attend([&x[0], &x[1], &x[2]], 0.25, |at| at[3] <= at[2] && is_kept(at[0], at[3])));
        })*};
    }
    each!([1 1 1 1 1 1] [2 3 5 7 3 2] [2 1 101 19 17 33] [1 2 50 67 8 70]);
}

#[test]
fn a_row_that_sees_no_key_gives_zeros() {
    let result = |which: usize| {
        evaluate(|g| {
            let [q, k, v] = [("q", [1.0, 1.0]), ("k", [1.0, 1.0]), ("v", [1.0, 3.0])]
                .map(|(name, values)| g.variable::<f32, Shape![1, 1, 2, 1]>(name, values));
            let y = Attention::new().mask(g.constant::<_, Shape![2, 1]>([true, false])).apply(q, k, v);
            let gradients = y.sum_all().backward((q, k, v));
            [y, gradients.of(q), gradients.of(k), gradients.of(v)][which]
        })
    };
    assert_eq!([0, 1, 2, 3].map(result), [[2.0, 0.0], [0.0, 0.0], [-0.5, 0.5], [0.5, 0.5]]);
}

#[test]
fn attention_takes_memory_that_is_linear_in_the_length() {
    dim!(Time);
    #[program]
    fn gradient(
        time: Time,
        x: Tensor![f32; 1, 2, Time, 8],
        is_seen: Tensor![bool; 1, Time],
    ) -> Tensor![f32; 1, 2, Time, 8] {
        Attention::new().causal().key_mask(is_seen).apply(x, x, x).sum_all().backward(x).of(x)
    }
    let [short, long] = [500, 5000].map(|time| {
        let graph = Graph::new();
        gradient(&graph, Time(time));
        graph.compile_with(&Options::new().tiles(1)).unwrap().compiled().memory().bytes_per_tile()
    });
    assert!(long <= 10 * short, "{short} and {long} bytes");
}

#[test]
fn multi_head_attention() {
    type Layer = MultiHeadAttention<12, 3>;
    let variables = |layer: &Layer| {
        vec![
            layer.weight().fit::<AnyShape>(),
            layer.bias().fit(),
            layer.output_weight().fit(),
            layer.output_bias().fit(),
        ]
    };
    let reference = |x: &[Array]| {
        let linear =
            |input: &Array, index: usize| input.matmul(&x[index].permuted(&[1, 0])).zip(&x[index + 1], |a, b| a + b);
        let all = linear(&x[0], 1);
        let [q, k, v] = [0, 12, 24]
            .map(|first| Array::from_fn(&[2, 3, 5, 4], |at| all.at(&[at[0], at[2], first + 4 * at[1] + at[3]])));
        linear(&attend([&q, &k, &v], 0.05, |at| at[3] <= at[2]).permuted(&[0, 2, 1, 3]).reshaped(&[2, 5, 12]), 3)
    };
    check_layer(
        Layer::new(),
        variables,
        |layer, x: Tensor![f32; 2, 5, 12]| layer.forward(x, &Attention::new().causal().scale(0.05)),
        reference,
    );
    assert_mentions(&compile_error(|g| _ = g.module::<MultiHeadAttention<10, 3>>("layer")), &["10", "3 equal heads"]);
}

#[test]
fn layer_norm_and_rms_norm() {
    fn each<const D: usize>() {
        let variables = |layer: &LayerNorm<D>| vec![layer.weight().fit(), layer.bias().fit()];
        let centred = |x: &[Array]| standardised(&x[0], &[2]).zip(&x[1], |a, b| a * b).zip(&x[2], |a, b| a + b);
        check_layer(LayerNorm::new(), variables, |layer, x: Tensor![f32; 3, 41, {D}]| layer.forward(x), centred);
        let plain = |x: &[Array]| {
            x[0].zip(&x[0].map(|x| x * x).fold(&[0], reference::mean), |x, square| x / (square + 0.5).sqrt())
                .zip(&x[1], |a, b| a * b)
        };
        check_layer(
            RmsNorm::<D>::new().epsilon(0.5),
            |layer| vec![layer.weight().fit()],
            |layer, x: Tensor![f32; {D}]| layer.forward(x),
            plain,
        );
    }
    each::<3>();
    each::<64>();
    each::<83>();

    fn gradient<T: Float>(g: &Graph) -> Tensor![f32; 3] {
        let x: Tensor![f32; 3] = g.variable("x", [1.0, 2.0, 4.0]);
        g.module::<LayerNorm<3>>("norm").forward(x.cast::<T>()).at::<0>(0).backward(x).of(x)
    }
    let expected = [0.22908, -0.34362, 0.11454];
    assert_close("dx in f16", &widen(&evaluate(gradient::<f16>)), &expected, 1e-3);
    assert_close("dx in bf16", &widen(&evaluate(gradient::<bf16>)), &expected, 8e-3);
}

#[test]
fn rotary_embedding_turns_pairs_by_their_position() {
    check_floats!(&[&[2, 5, 6]], |x| x[0].rotary(100.0, 3), |x| Array::from_fn(&[2, 5, 6], |at| {
        let pair = at[2] % 3;
        let angle = (at[1] + 3) as f64 * 100f64.powf(-((at[2] % 3) as f64) / 3.0);
        let [a, b] = [pair, pair + 3].map(|column| x[0].at(&[at[0], at[1], column]));
        if at[2] < 3 { a * angle.cos() - b * angle.sin() } else { b * angle.cos() + a * angle.sin() }
    }));
}

#[test]
fn dropout_keeps_the_mean_and_its_gradient_has_the_same_mask() {
    let both = evaluate(|g| {
        let x: Tensor![f32; 100_000] = g.variable("x", Init::fill(1.0));
        let y = x.dropout(0.2, Mode::Train);
        Tensor::concat_all(&[y, y.sum_all().backward(x).of(x)], 0)
    });
    let (values, gradients) = both.split_at(100_000);
    assert!(values == gradients && values.iter().all(|value| [0.0, 1.25].contains(value)));
    assert!((reference::mean(&widen(values)) - 1.0).abs() < 0.007);
    for (chance, mode, expected) in
        [(0.9, Mode::Infer, ramp(3)), (0.0, Mode::Train, ramp(3)), (1.0, Mode::Train, vec![0.0; 3])]
    {
        assert_eq!(evaluate(|g| g.constant::<f32, Shape![3]>(ramp(3)).dropout(chance, mode)), expected);
    }
    assert_mentions(&compile_error(|g| _ = g.constant::<f32, ()>([1.0]).dropout(1.5, Mode::Infer)), &["1.5"]);
}

#[test]
fn gradients_are_clipped_by_their_joint_norm() {
    for (limit, expected) in [(10.0, [3.0, 4.0, 5.0]), (2.5, [1.5, 2.0, 5.0])] {
        let results = evaluate(|g| {
            let [a, b] = ["a", "b"].map(|name| g.variable::<f32, Shape![1]>(name, [1.0]));
            let gradients = (a * 3.0 + b * 4.0).sum_all().backward((a, b));
            let norm = gradients.norm();
            let clipped = gradients.clip_norm(limit);
            Tensor::concat_all(&[clipped.of(a), clipped.of(b), norm.reshape()], 0)
        });
        assert_close("the gradients and their norm", &widen(&results), &expected, 1e-6);
    }
}

#[test]
fn accumulated_gradients_are_averaged_and_frozen_parameters_stay() {
    type Net = (Parameter<()>, Frozen<Parameter<()>>);
    #[program]
    fn gather(net: &Net, sums: &Accumulator, x: Tensor![f32]) {
        sums.add((net.0.tensor() * net.1.tensor() * x).backward(net));
    }
    let graph = Graph::new();
    let net = graph.add("net", (Parameter::new([1.0]), Frozen::new(Parameter::new([2.0]))));
    let sums = Accumulator::new(&graph);
    let sgd = Sgd::new(&graph, 1.0).weight_decay(1.0);
    let gather = gather(&graph, &net, &sums);
    let step = graph.program("step", graph.update(|| sgd.update(sums.take(&net))));
    let mut session = graph.compile().unwrap();
    for (batches, expected) in [(&[1.0, 2.0, 6.0][..], -6.0), (&[], -6.0), (&[5.0], -10.0)] {
        batches.iter().for_each(|x| session.run(&gather, x).unwrap());
        session.run(&step, ()).unwrap();
        assert_eq!([net.0.tensor(), net.1.tensor()].map(|tensor| session.read(tensor).unwrap()), [expected, 2.0]);
    }
}
