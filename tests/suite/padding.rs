//! Steps beyond a row's length, and ignored labels, can neither fail a run nor reach a gradient.

use tilewright::plan::Split;
use tilewright::prelude::*;

use crate::harness::{Any, assert_close, assert_mentions, every_isa, widen};
use crate::reference::Random;

const STEPS: usize = 3;
const LENGTHS: [u32; 4] = [3, 1, 0, 2];
/// It equals the number of rows, so that no size gives the batch axis away.
const WIDTH: usize = 4;

/// The elements of what `build` makes, on each instruction set.
fn results(build: impl FnOnce(&Graph) -> Vec<Any<f32>>) -> Vec<Vec<f64>> {
    let graph = Graph::new();
    let (all, step) = graph.fwd(|| {
        let flat = |tensor: Any<f32>| tensor.reshape_to(&[tensor.shape().iter().product()]);
        Tensor::concat_all(&build(&graph).into_iter().map(flat).collect::<Vec<_>>(), 0)
    });
    let program = graph.program("results", sequence![step, download(all)]);
    let run = |options| {
        let mut session = graph.compile_with(&options).unwrap();
        session.run(&program, ()).unwrap();
        widen(session.read(all).unwrap())
    };
    every_isa().map(run).collect()
}

#[track_caller]
fn assert_same(what: &str, got: Vec<Vec<f64>>, expected: Vec<Vec<f64>>) {
    got.iter().zip(&expected).for_each(|(got, expected)| assert_close(what, got, expected, 2e-5));
}

/// Random rows of `WIDTH`, with NaN in those that `is_padding` picks.
fn rows(graph: &Graph, name: &str, shape: &[usize], is_padding: impl Fn(usize) -> bool) -> Any<f32> {
    let mut values = Random(name.len() as u64).floats(shape.iter().product());
    for (_, row) in values.chunks_mut(WIDTH).enumerate().filter(|(index, _)| is_padding(*index)) {
        row.fill(f32::NAN);
    }
    graph.variable_with_shape(name, shape, values)
}

fn padded_sequence(graph: &Graph) -> Any<f32> {
    let count = LENGTHS.len();
    rows(graph, "x", &[STEPS, count, WIDTH], |index| index / count >= LENGTHS[index % count] as usize)
}

/// A value for each row, which is NaN in the empty one.
fn per_row(graph: &Graph, name: &str) -> Any<f32> {
    rows(graph, name, &[LENGTHS.len(), WIDTH], |row| LENGTHS[row] == 0)
}

/// What a body may use.
#[derive(Module)]
struct Weights {
    linear: Linear<WIDTH, WIDTH>,
    norm: LayerNorm<WIDTH>,
    conv: Conv1d<2, 2, 3>,
    table: Embedding<WIDTH, WIDTH>,
}

impl Weights {
    fn all(&self) -> Vec<Any<f32>> {
        let Self { linear, norm, conv, table } = self;
        let [linear_bias, conv_bias] = [linear.bias().unwrap().fit(), conv.bias().unwrap().fit()];
        let [norm_weight, norm_bias] = [norm.weight(), norm.bias()].map(Tensor::fit);
        vec![linear.weight().fit(), linear_bias, norm_weight, norm_bias, conv.weight(), conv_bias, table.weight().fit()]
    }
}

#[codelet(derivative = product_gradient)]
fn product(a: &[f32], b: &[f32], y: &mut [f32]) {
    (0..y.len()).for_each(|at| y[at] = a[at] * b[at]);
}

#[codelet]
fn product_gradient(a: &[f32], b: &[f32], dy: &[f32], da: &mut [f32], db: &mut [f32]) {
    product(b, dy, da);
    product(a, dy, db);
}

type Body = fn(&Weights, Any<f32>) -> Any<f32>;

fn bodies() -> Vec<(&'static str, Body)> {
    vec![
        ("a product", |weights, z| weights.linear.forward(z)),
        ("a transposed product", |weights, z| weights.linear.weight().matmul(z.transpose()).transpose()),
        ("a scale", |weights, z| z * weights.norm.weight()),
        ("a norm", |weights, z| weights.norm.forward(weights.linear.forward(z))),
        ("a softmax", |weights, z| weights.linear.forward(z).softmax::<1>() + z.max_along::<1>()),
        ("a slice codelet", |weights, z| product::rows(weights.linear.forward(z), weights.norm.weight())),
        ("parts", |weights, z| weights.linear.forward(z).roll::<1>(1).flip::<1>()),
        ("a scatter", |weights, z| {
            z.scatter_add::<1, _>(Tensor::<u32, Shape![4]>::constant([1, 1, 0, 3]), weights.linear.forward(z))
        }),
        ("a lookup", |weights, z| z * weights.table.forward(z.argmax::<1>())),
        ("a convolution", |weights, z| {
            let image = weights.conv.forward_any(z.unflatten::<1, 2, 2>());
            image.max_pool_with::<3, 1, 1>().reshape_to(&z.shape())
        }),
        ("attention", |weights, z| {
            let heads = weights.linear.forward(z).reshape_to(&[z.shape()[0], 1, 2, 2]);
            Attention::new().apply_any(heads, heads, heads).matmul(heads).reshape_to(&z.shape())
        }),
    ]
}

#[test]
fn a_nan_that_a_body_makes_in_the_padding_reaches_no_gradient() {
    let scans = [Scan::new(), Scan::new().split(Split::Hidden).shards(2), Scan::new().split(Split::Batch)];
    for (index, (name, body)) in bodies().into_iter().enumerate() {
        let is_reversed = index % 2 == 1;
        let gradients = |is_scanned: bool| {
            results(|graph| {
                let weights: Weights = graph.module("weights");
                let [x, first, context] = [padded_sequence(graph), per_row(graph, "first"), per_row(graph, "context")];
                // `left` counts a row's steps down, so its logarithm is not finite once the row has ended.
                let step = |h: Any<f32>, left: Any<f32>, x: Any<f32>, context: Any<f32>| {
                    body(&weights, h * left.ln().cos() + x * context).tanh()
                };
                let lengths = graph.constant::<u32, Shape![4]>(LENGTHS);
                let left = lengths.cast::<f32>().reshape_to(&[4, 1]);
                let loss = if is_scanned {
                    let scan = scans[index % scans.len()].lengths(lengths);
                    let scan = if is_reversed { scan.reversed() } else { scan };
                    let (_, outputs) = scan.run((first, left), x, |(h, left), x| {
                        let h = step(h, left, x, context);
                        ((h, left - 1.0), h)
                    });
                    outputs.square().sum_all()
                } else {
                    let mut loss = Tensor::zeros();
                    for (row, length) in LENGTHS.into_iter().enumerate() {
                        let own = |all: Any<f32>| all.slice::<0, 1>(row);
                        let mut h = own(first);
                        for count in 0..length {
                            let time = if is_reversed { length - 1 - count } else { count };
                            h = step(h, own(left) - count as f32, own(x.at::<0>(time as usize)), own(context));
                            loss += h.square().sum_all();
                        }
                    }
                    loss
                };
                let leaves = [weights.all(), vec![x, first, context]].concat();
                let gradients = loss.backward(&leaves);
                leaves.into_iter().map(|leaf| gradients.of(leaf)).collect()
            })
        };
        assert_same(name, gradients(true), gradients(false));
    }
}

#[test]
fn a_body_that_mixes_rows_still_sees_the_states_that_stand_still() {
    let gradients = |is_scanned: bool| {
        results(|graph| {
            let layer: Linear<WIDTH, WIDTH> = graph.module("layer");
            let x = rows(graph, "x", &[STEPS, 4, WIDTH], |_| false);
            let first = rows(graph, "first", &[4, WIDTH], |_| false);
            let lengths = graph.constant::<u32, Shape![4]>(LENGTHS);
            let step = |h: Any<f32>, x: Any<f32>| {
                let mixed = layer.forward(h).transpose() + layer.forward(h).softmax::<0>() + h.mean_along::<0>();
                (mixed + x).sin()
            };
            let last = match is_scanned {
                true => Scan::new().lengths(lengths).run(first, x, |h, x| (step(h, x), ())).0,
                false => (0..STEPS).fold(first, |h, time| {
                    lengths.greater(time as u32).reshape_to(&[4, 1]).select(step(h, x.at::<0>(time)), h)
                }),
            };
            let leaves = [layer.weight().fit(), x, first];
            let gradients = last.square().sum_all().backward(leaves);
            leaves.map(|leaf| gradients.of(leaf)).into()
        })
    };
    assert_same("the gradients", gradients(true), gradients(false));
}

#[test]
fn recurrent_layers_ignore_their_padding_and_the_state_of_an_empty_row() {
    macro_rules! check {
        ($layer:ty, $state:expr) => {
            let gradients = |has_nan: bool| {
                results(|graph| {
                    let layer: $layer = graph.module("layer");
                    let clean = |all: Any<f32>| if has_nan { all } else { all.equal(all).select(all, 0.5) };
                    let [x, first] = [padded_sequence(graph), per_row(graph, "first")];
                    let outputs = layer
                        .over(clean(x).fit::<Shape![3, 4, 4]>())
                        .lengths(graph.constant::<u32, _>(LENGTHS))
                        .initial(&$state(clean(first).fit::<Shape![4, 4]>()))
                        .outputs();
                    let leaves = [layer.weights(), vec![x, first]].concat();
                    let gradients = outputs.square().sum_all().backward(&leaves);
                    leaves.into_iter().map(|leaf| gradients.of(leaf)).chain([outputs.fit()]).collect()
                })
            };
            assert_same(stringify!($layer), gradients(true), gradients(false));
        };
    }
    check!(Gru<4, 4, 2, Bidirectional>, |first| RecurrentState::new([first; 4]));
    check!(Lstm<4, 4, 1, Reverse>, |first| RecurrentState::with_cells([[first; 2]]));
    check!(Rnn<4, 4>, |first| RecurrentState::new([first]));
}

#[test]
fn indices_and_divisors_fail_only_within_the_lengths() {
    #[program]
    fn walk(lengths: Tensor![u32; 2], divisors: Tensor![i32; 3, 2]) -> (Tensor![i32; 3, 2], Tensor![f32; 3, 2]) {
        let table = Tensor::<i32, Shape![2]>::constant([12, 24]);
        let start = Tensor::<u32, Shape![2]>::zeros();
        let (_, outputs) = Scan::new().lengths(lengths).run(start, divisors, |position, divisor| {
            let losses = Tensor::<f32, Shape![2, 2]>::constant([0.0, -200.0, 0.0, -200.0]).cross_entropy_each(position);
            (position + 1, (table.gather::<0, _>(position) / divisor, losses))
        });
        outputs
    }
    let graph = Graph::new();
    let walk = walk(&graph);
    let mut session = graph.compile().unwrap();
    let (quotients, losses) = session.run(&walk, ([2, 0], [2, 0, 3, 0, 0, 0])).unwrap();
    assert_eq!(quotients, [6, 0, 8, 0, 0, 0]);
    assert_eq!(losses, [0.0, 0.0, 200.0, 0.0, 0.0, 0.0]);
    assert_mentions(&session.run(&walk, ([3, 0], [1; 6])).unwrap_err().to_string(), &["holds 2"]);
    assert_mentions(&session.run(&walk, ([1, 1], [1, 0, 1, 1, 1, 1])).unwrap_err().to_string(), &["divisor 0"]);
}

#[test]
fn ignored_labels_and_their_logits_may_hold_anything() {
    let variants: [fn(Any<f32>) -> Any<f32>; 3] = [
        |losses| losses,
        |losses| (1.0 - (-losses).exp()).powf(0.5) * losses,
        |losses| losses.reshape_to(&[1, losses.shape()[0]]).named("losses") * 2.0,
    ];
    for variant in variants {
        let loss_and_gradient = |is_masked: bool| {
            results(|graph| {
                let logits = rows(graph, "logits", &[5, WIDTH], |row| row == 1);
                let labels = graph.constant::<i64, Shape![5]>([3, -100, 0, -100, 1]);
                let loss = if is_masked {
                    variant(logits.cross_entropy_each(labels.fit())).mean_where(labels.not_equal(-100i64))
                } else {
                    let real = graph.constant::<u32, Shape![3]>([0, 2, 4]);
                    let losses = logits.gather::<0, _>(real).cross_entropy_each(labels.gather::<0, _>(real).fit());
                    variant(losses).mean_all()
                };
                vec![loss.fit(), loss.backward(logits).of(logits)]
            })
        };
        assert_same("the loss and its gradient", loss_and_gradient(true), loss_and_gradient(false));
    }
}

#[test]
fn a_label_that_counts_is_still_checked() {
    #[program]
    fn loss(labels: Tensor![i32; 2]) -> Tensor![f32] {
        Tensor::<f32, Shape![2, 3]>::zeros().cross_entropy_each(labels).mean_where(labels.not_equal(-100))
    }
    let graph = Graph::new();
    let loss = loss(&graph);
    let mut session = graph.compile().unwrap();
    assert_eq!(session.run(&loss, [-100, -100]).unwrap(), 0.0);
    assert_mentions(&session.run(&loss, [-100, -1]).unwrap_err().to_string(), &["`labels` holds -1 at position 1"]);
}

#[test]
fn a_masked_loss_reads_its_logits_as_they_were() {
    let loss = results(|graph| {
        let logits = graph.variable::<f32, Shape![1, 2]>("logits", [0.0, -200.0]);
        let losses = logits.cross_entropy_each(graph.constant::<u32, _>([1]));
        logits.assign(Tensor::zeros());
        vec![losses.mean_where(graph.constant::<bool, Shape![1]>([true])).fit()]
    });
    assert!(loss.iter().all(|loss| *loss == [200.0]), "{loss:?}");
}
