//! Each layer's value, its gradients and its first weights.

use tilewright::prelude::*;

use crate::convolution::{Axis, Case};
use crate::harness::{Any, assert_close, every_isa, widen};
use crate::reference::{self, Array, Random};

/// Compares a layer with `reference`, which takes the input and then the `variables`, in value and in one direction
/// of each gradient. Gives the session, after one run.
pub fn check_layer<L: Module, I: Shape, O: Shape>(
    layer: L,
    variables: impl Fn(&L) -> Vec<Any<f32>>,
    forward: impl Fn(&L, Tensor<f32, I>) -> Tensor<f32, O>,
    reference: impl Fn(&[Array]) -> Array,
) -> (L, Array, Session) {
    let graph = Graph::new();
    let mut random = Random(9);
    let layer = graph.add("layer", layer);
    let x = graph.input::<f32, I>("x");
    let operands = [vec![x.fit()], variables(&layer)].concat();
    let mut draw = |shape: Vec<usize>| Array { data: widen(&random.floats(shape.iter().product())), shape };
    let arrays: Vec<Array> = operands.iter().map(|operand| draw(operand.shape())).collect();
    let expected = reference(&arrays);
    let seed = draw(expected.shape.clone());
    let singles = |array: &Array| array.data.iter().map(|&value| value as f32).collect::<Vec<_>>();
    let ((y, gradients), step) = graph.fwd(|| {
        // The round trip checks that the type names the real sizes.
        let y = forward(&layer, x).fit::<O>().fit::<AnyShape>();
        let gradients = y.backward_with(graph.constant_with_shape(&seed.shape, singles(&seed)), (&layer, x));
        (y, operands.iter().map(|&operand| gradients.of(operand)).collect::<Vec<_>>())
    });
    let program = graph.program(
        "check",
        sequence![upload(x), step, download(y), Step::sequence(gradients.iter().copied().map(download))],
    );
    let mut check = |options| {
        let mut session = graph.compile_with(&options).unwrap();
        operands.iter().zip(&arrays).for_each(|(&operand, array)| session.write(operand, singles(array)).unwrap());
        session.run(&program, ()).unwrap();
        assert_eq!(y.shape(), expected.shape);
        assert_close("the output", &widen(session.read(y).unwrap()), &expected.data, 1e-5);
        for (index, &gradient) in gradients.iter().enumerate() {
            let got = widen(session.read(gradient).unwrap());
            let direction = draw(gradient.shape());
            let loss = |step: f64| {
                let mut moved = arrays.clone();
                moved[index] = moved[index].zip(&direction, |value, along| value + step * along);
                reference::sum(&reference(&moved).zip(&seed, |y, seed| y * seed).data)
            };
            let slope = (loss(1e-5) - loss(-1e-5)) / 2e-5;
            let norm = got.iter().map(|value| value * value).sum::<f64>().sqrt();
            let projection: f64 = got.iter().zip(&direction.data).map(|(a, b)| a * b).sum();
            assert!((projection - slope).abs() <= 2e-5 * norm, "gradient {index} gives {projection}, not {slope}");
        }
        session
    };
    let session = every_isa().map(&mut check).reduce(|_, last| last).unwrap();
    (layer, arrays[0].clone(), session)
}

fn along_channels(vector: &Array, like: &Array) -> Array {
    vector.reshaped(&[&vector.shape[..], &vec![1; like.shape.len() - 2]].concat())
}

#[test]
fn linear() {
    let variables = |layer: &Linear<7, 19>| vec![layer.weight().fit(), layer.bias().unwrap().fit()];
    let reference = |x: &[Array]| x[0].matmul(&x[1].permuted(&[1, 0])).zip(&x[2], |a, b| a + b);
    check_layer(Linear::new(), variables, |layer, x: Tensor![f32; 2, 3, 7]| layer.forward(x), reference);
}

#[test]
fn convolutions() {
    macro_rules! each {
        ($($layer:ty, $input:ty, $counts:expr, $axes:expr, $transposed:literal;)*) => {$(
            let case = Case { counts: $counts, axes: $axes.to_vec() };
            let reference = |x: &[Array]| {
                let shapes = case.shapes();
                let zeros = vec![0.0; shapes[if $transposed { 0 } else { 2 }].iter().product()];
                let (operands, result): ([&[f64]; 3], _) =
                    if $transposed { ([&zeros, &x[1].data, &x[0].data], 0) } else { ([&x[0].data, &x[1].data, &zeros], 2) };
                let sums = Array { shape: shapes[result].clone(), data: case.reference(operands)[result].clone() };
                sums.zip(&along_channels(&x[2], &sums), |a, b| a + b)
            };
            let variables = |layer: &$layer| vec![layer.weight(), layer.bias().unwrap().fit()];
            check_layer(<$layer>::new(), variables, |layer, x: Tensor<f32, $input>| layer.forward(x), reference);
        )*};
    }
    each! {
        Conv1d<3, 5, 4>, Shape![2, 3, 9], [2, 1, 3, 5], [Axis::plain(9, 4, 1, 1, [1, 2])], false;
        Conv1d<3, 5, 3, Unit, Causal, 2>, Shape![2, 3, 9], [2, 1, 3, 5], [Axis::plain(9, 3, 1, 2, [4, 0])], false;
        Conv2d<4, 18, 3, Stride<2>, Same, 1, 2>, Shape![2, 4, 7, 6], [2, 2, 2, 9], [7, 6].map(|size| Axis::plain(size, 3, 2, 1, [1, 1])), false;
        Conv3d<2, 3, 2, Unit, Valid>, Shape![1, 2, 3, 4, 5], [1, 1, 2, 3], [3, 4, 5].map(|size| Axis::plain(size, 2, 1, 1, [0, 0])), false;
        DepthwiseConv2d<19, 3, Stride<3>, Pad<2, 0>>, Shape![2, 19, 8, 8], [2, 19, 1, 1], [Axis::plain(8, 3, 3, 1, [2, 0]); 2], false;
        ConvTranspose2d<5, 3, 4, Stride<2>>, Shape![2, 5, 3, 3], [2, 1, 3, 5], [Axis::plain(6, 4, 2, 1, [1, 2]); 2], true;
        ConvTranspose1d<4, 6, 3, Stride<2>, Valid, 2, 2>, Shape![2, 4, 3], [2, 2, 3, 2], [Axis::plain(9, 3, 2, 2, [0, 0])], true;
        ConvTranspose3d<2, 2, 3, Unit, Pad<1, 0>>, Shape![1, 2, 2, 2, 2], [1, 1, 2, 2], [Axis::plain(3, 3, 1, 1, [1, 0]); 3], true;
    }
}

fn variance(values: &[f64]) -> f64 {
    let mean = reference::mean(values);
    reference::mean(&values.iter().map(|value| (value - mean).powi(2)).collect::<Vec<_>>())
}

pub fn standardised(x: &Array, axes: &[usize]) -> Array {
    x.zip(&x.fold(axes, reference::mean), |x, mean| x - mean)
        .zip(&x.fold(axes, variance), |x, variance| x / (variance + 1e-5).sqrt())
}

fn scaled_and_shifted(y: &Array, x: &[Array]) -> Array {
    y.zip(&along_channels(&x[1], y), |a, b| a * b).zip(&along_channels(&x[2], y), |a, b| a + b)
}

#[test]
fn batch_norm() {
    let variables = |layer: &BatchNorm<5>| vec![layer.weight().fit(), layer.bias().fit()];
    let training = |layer: &BatchNorm<5>, x: Tensor![f32; 3, 5, 2, 4]| layer.forward(x, Mode::Train);
    let (layer, x, mut session) =
        check_layer(BatchNorm::new(), variables, training, |x| scaled_and_shifted(&standardised(&x[0], &[0, 2, 3]), x));
    let means = x.fold(&[0, 2, 3], reference::mean).map(|mean| 0.1 * mean);
    assert_close("the running mean", &widen(session.read(layer.running_mean()).unwrap()), &means.data, 1e-5);
    let variances = x.fold(&[0, 2, 3], variance).map(|variance| 0.9 + 0.1 * variance * 24.0 / 23.0);
    assert_close(
        "the running variance",
        &widen(session.read(layer.running_variance()).unwrap()),
        &variances.data,
        1e-5,
    );

    let inference = |layer: &BatchNorm<5>, x: Tensor![f32; 3, 5]| {
        layer.running_mean().assign(Tensor::constant(Init::fill(0.5)));
        layer.forward(x, Mode::Infer)
    };
    check_layer(BatchNorm::new().epsilon(3.0), variables, inference, |x| {
        scaled_and_shifted(&x[0].map(|x| (x - 0.5) / 2.0), x)
    });
}

#[test]
fn batch_norm_adds_no_pass_to_inference() {
    #[program]
    fn infer(layers: &(Conv2d<3, 8, 3>, BatchNorm<8>), x: Tensor![f32; 1, 3, 9, 9]) -> Tensor![f32; 1, 8, 9, 9] {
        layers.1.forward(layers.0.forward(x), Mode::Infer).relu()
    }
    let graph = Graph::new();
    infer(&graph, &graph.module("net"));
    let listing = graph.compile().unwrap().to_string();
    assert_eq!(listing.lines().filter(|line| line.contains("fwd:")).count(), 1, "{listing}");
}

#[test]
fn group_norm() {
    let variables = |layer: &GroupNorm<2, 6>| vec![layer.weight().fit(), layer.bias().fit()];
    let reference = |x: &[Array]| {
        scaled_and_shifted(&standardised(&x[0].reshaped(&[3, 2, x[0].data.len() / 6]), &[2]).reshaped(&x[0].shape), x)
    };
    check_layer(GroupNorm::new(), variables, |layer, x: Tensor![f32; 3, 6, 2, 5]| layer.forward(x), reference);
    check_layer(GroupNorm::new(), variables, |layer, x: Tensor![f32; 3, 6]| layer.forward(x), reference);
}

#[test]
fn first_weights_are_drawn_as_pytorch_draws_them() {
    let graph = Graph::new();
    let (linear, conv, table): (Linear<100, 300>, Conv2d<4, 900, 5>, Embedding<300, 100>) = graph.module("");
    let mut session = graph.compile().unwrap();
    let mut read = |tensor: Any<f32>| widen(session.read(tensor).unwrap());
    for values in [read(linear.weight().fit()), read(conv.weight()), read(conv.bias().unwrap().fit())] {
        let largest = reference::max(&values).max(-reference::min(&values));
        assert!((0.099..=0.1).contains(&largest), "{largest}");
        assert!(reference::mean(&values).abs() < 0.006 && (variance(&values) * 300.0 - 1.0).abs() < 0.1);
    }
    let values = read(table.weight().fit());
    assert!(
        reference::mean(&values).abs() < 0.02
            && (variance(&values) - 1.0).abs() < 0.03
            && reference::max(&values) > 3.0
    );
}
