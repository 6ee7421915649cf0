//! Values, gradients and optimisers' steps against those that `tests/pytorch/record_training.py` stored.

use safetensors::SafeTensors;
use tilewright::layers::{GroupedAttention, PaddingMode};
use tilewright::losses::{CrossEntropy, Ctc};
use tilewright::optimisers::Group;
use tilewright::prelude::*;
use tilewright::shape::AnyDim;
use tilewright::signal::{MelFilters, Stft};
use tilewright::{Interpolation, Parameters};

use crate::harness::{Any, assert_close, every_isa, widen};

/// The shape and the elements of a stored tensor.
fn stored(name: &str) -> Option<(Vec<usize>, Vec<f32>)> {
    let file = SafeTensors::deserialize(include_bytes!("../../pytorch/training.safetensors")).unwrap();
    let tensor = file.tensor(name).ok()?;
    Some((
        tensor.shape().to_vec(),
        tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    ))
}

#[track_caller]
fn matches<S: Shape>(case: &str, build: impl FnOnce(&[Any<f32>]) -> Tensor<f32, S>) {
    matches_with_layer(case, &Graph::new(), Parameters::of(None::<Tensor![f32]>), build);
}

/// The last inputs of a case are the parameters of `layer`.
#[track_caller]
fn matches_with_layer<S: Shape>(
    case: &str,
    graph: &Graph,
    layer: Parameters,
    build: impl FnOnce(&[Any<f32>]) -> Tensor<f32, S>,
) {
    // Rounding adds up over 900 steps. In `f32`, PyTorch itself is off by more than this.
    let tolerance = if case == "ctc long" { 1e-4 } else { 1e-5 };
    let of_case = |name: &str| stored(&format!("{case}/{name}"));
    let data = Vec::from_iter((0..).map_while(|index| of_case(&format!("x{index}"))));
    let weights = weights_of(&layer);
    let own = data[..data.len() - weights.len()].iter().enumerate();
    let inputs = own.map(|(index, (shape, _))| graph.variable_with_shape(&format!("x{index}"), shape, Init::zeros()));
    let inputs: Vec<Any<f32>> = inputs.chain(weights).collect();
    let (results, step) = graph.fwd(|| {
        let output = build(&inputs).fit::<AnyShape>();
        let (shape, seed) = of_case("output.grad").unwrap();
        let gradients = output.backward_with(graph.constant_with_shape(&shape, seed), &inputs);
        let named = inputs.iter().enumerate().map(|(index, &input)| (format!("x{index}.grad"), gradients.of(input)));
        Vec::from_iter(named.filter(|(name, _)| of_case(name).is_some()).chain([("output".into(), output)]))
    });
    let downloads = Step::sequence(results.iter().map(|(_, result)| download(*result)));
    let program = graph.program("check", sequence![step, downloads]);
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        inputs.iter().zip(&data).for_each(|(&input, (_, elements))| session.write(input, elements).unwrap());
        session.run(&program, ()).unwrap();
        for (name, result) in &results {
            let expected = widen(&of_case(name).unwrap().1);
            assert_close(&format!("{case}/{name}"), &widen(session.read(*result).unwrap()), &expected, tolerance);
        }
    }
}

fn weights_of(parameters: &Parameters) -> Vec<Any<f32>> {
    parameters.iter().map(|(_, weight)| weight).collect()
}

const MODES: [(&str, PaddingMode); 3] =
    [("reflect", PaddingMode::Reflect), ("replicate", PaddingMode::Replicate), ("circular", PaddingMode::Circular)];

#[test]
fn everyday_operations_match_pytorch() {
    matches("cumsum", |x| x[0].cumsum::<0>() + x[0].cumsum::<1>() + x[0].cumsum::<2>());
    matches("logsumexp", |x| (x[0] * 50).logsumexp_over(&[2, 0]) + x[0].logsumexp::<1>().sum_all());
    matches("variance", |x| x[0].variance::<2>() * x[0].biased_variance_over(&[0, 2]) + x[0].variance_all());
    matches("sort", |x| x[0].sort::<0>().0 + x[0].sort_descending::<1>().0);
    matches("take_along", |x| x[0].take_along::<1, _>(x[1].cast::<i64>()));
    matches("triangles", |x| x[0].tril(-1) + 2 * x[0].triu(2));
    for (name, mode) in MODES {
        matches(&format!("pad {name}"), |x| x[0].pad_with::<2, 4, 2>(mode));
    }
}

#[test]
fn resizing_matches_pytorch() {
    matches("nearest", |x| x[0].resize_to(&[11, 4], Interpolation::Nearest));
    matches("linear", |x| x[0].resize::<Shape![23]>(Interpolation::Linear));
    matches("bilinear", |x| x[0].resize_like(<Tensor![u8; 1, 1, 10, 3]>::zeros(), Interpolation::Linear));
    matches("trilinear", |x| x[0].resize_to(&[4, 1, 5], Interpolation::LinearAligned));
    matches("adaptive mean", |x| x[0].adaptive_mean_pool::<Shape![3, 9]>());
    matches("adaptive max", |x| x[0].adaptive_max_pool::<Shape![3, 9]>());
}

#[test]
fn padding_modes_match_pytorch() {
    for (name, mode) in MODES {
        let graph = Graph::new();
        let conv = graph.add("conv", Conv2d::<4, 6, 3, Stride<2>, Same, 2, 2>::new().without_bias().padding_mode(mode));
        matches_with_layer(&format!("conv {name}"), &graph, Parameters::of(&conv), |x| conv.forward_any(x[0]));
    }
}

#[test]
fn losses_match_pytorch() {
    let entropy = CrossEntropy::<1>::new();
    let weighted = |weights: Any<f32>| entropy.smoothing(0.2).weights(weights.fit::<Shape![5]>());
    matches("ignored", |x| entropy.mean(x[0], x[1].cast::<i32>()));
    matches("weighted", |x| weighted(x[2]).mean(x[0], x[1].cast::<i64>()));
    matches("each", |x| entropy.ignore(2).smoothing(0.1).each(x[0], x[1].cast::<u8>()));
    matches("soft", |x| weighted(x[2]).soft_mean(x[0], x[1]));
    matches("huber", |x| x[0].huber(x[1], 0.7));
    matches("l1", |x| x[0].mean_absolute_error(x[1]));
    matches("kl", |x| x[0].kl_divergence(x[1]));
}

#[test]
fn ctc_matches_pytorch() {
    let operands = |x: &[Any<f32>]| {
        let lengths = |index: usize| x[index].cast::<u32>().fit::<Shape![AnyDim]>();
        (
            x[0].fit::<Shape![AnyDim, AnyDim, AnyDim]>(),
            x[1].cast::<i32>().fit::<Shape![AnyDim, AnyDim]>(),
            lengths(2),
            lengths(3),
        )
    };
    for case in ["ctc", "ctc long"] {
        matches(case, |x| {
            let (logits, labels, steps, counts) = operands(x);
            Ctc::new().zero_infinity().each(logits, labels, steps, counts)
        });
    }
    matches("ctc mean", |x| {
        let (logits, labels, steps, counts) = operands(x);
        Ctc::new().blank(4).zero_infinity().mean(logits, labels, steps, counts)
    });
}

#[test]
fn attention_matches_pytorch() {
    matches("biased", |x| {
        let is_seen = <Tensor![u8; 7]>::zeros().positions::<0>().not_equal(2);
        Attention::new().causal().mask(is_seen).bias(x[3]).apply_any(x[0], x[1], x[2])
    });

    let graph = Graph::new();
    let layer: GroupedAttention<8, 4, 2, 3> = graph.module("layer");
    matches_with_layer("grouped", &graph, Parameters::of(&layer), |x| layer.cross_any(x[0], x[1], &Attention::new()));

    let graph = Graph::new();
    let layers =
        graph.add("", (LayerNorm::<6>::new().without_bias(), MultiHeadAttention::<6, 2>::new().without_bias()));
    matches_with_layer("unbiased", &graph, Parameters::of(&layers), |x| {
        layers.1.forward_any(layers.0.forward(x[0]), &Attention::new())
    });
}

#[test]
fn spectra_match_pytorch() {
    let sound = |x: &[Any<f32>]| x[0].fit::<Shape![AnyDim, AnyDim]>();
    let short = Stft::new(69, 7).window(&[0.5, 0.625, 0.75, 0.875, 1.0]).uncentred();
    for (case, stft) in [("stft 400", Stft::new(400, 160)), ("stft 512", Stft::new(512, 600)), ("stft 69", short)] {
        matches(case, |x| Tensor::stack::<3, 2>(stft.transform(sound(x))));
    }
    let filters = MelFilters::<12>::new(8000.0).range(50.0, 3800.0);
    for (case, filters) in [("mel htk", filters), ("mel slaney", filters.slaney())] {
        matches(case, |x| filters.apply(Stft::new(200, 80).power(sound(x))));
    }
}

#[derive(Module)]
struct Net {
    table: Embedding<40, 3>,
    head: Linear<3, 2>,
}

type Optimiser = Box<dyn Fn(Gradients)>;

#[program]
fn add(net: &Net, take: &dyn Fn(Gradients), pairs: Tensor![f32; 2, 6]) {
    let [a, b] = [0, 1].map(|side| net.table.forward(pairs.at::<0>(side).cast::<u32>()));
    take(net.head.forward(a * b).square().mean_all().backward(net));
}

/// Trains with a step after every `runs` batches. It gives the number of updates that touch only listed rows.
#[track_caller]
fn trains_as_recorded(case: &str, runs: usize, make: impl Fn(&Graph, &Net) -> Optimiser) -> usize {
    let graph = Graph::new();
    let net: Net = graph.module("net");
    let optimiser = make(&graph, &net);
    let update = |gradients: Gradients| optimiser(gradients.clip_norm(0.5));
    let accumulator = Accumulator::new(&graph);
    let add = add(&graph, &net, &|gradients| if runs > 1 { accumulator.add(gradients) } else { update(gradients) });
    let take = graph.program(
        "take",
        graph.update(|| {
            if runs > 1 {
                update(accumulator.take(&net))
            }
        }),
    );
    let weights = weights_of(&Parameters::of(&net));
    let mut listed = 0;
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        for (index, &weight) in weights.iter().enumerate() {
            session.write(weight, stored(&format!("optimisers/x{index}")).unwrap().1).unwrap();
        }
        for group in stored("optimisers/batches").unwrap().1.chunks(12 * runs) {
            group.chunks(12).for_each(|pairs| session.run(&add, pairs).unwrap());
            session.run(&take, ()).unwrap();
        }
        for (index, &weight) in weights.iter().enumerate() {
            let name = format!("{case}/x{index}");
            assert_close(&name, &widen(session.read(weight).unwrap()), &widen(&stored(&name).unwrap().1), 1e-5);
        }
        listed = super::sparse::fired(&session, "listed rows");
    }
    listed
}

#[test]
fn groups_under_one_clip_match_pytorch() {
    trains_as_recorded("groups", 1, |graph, net| {
        let vectors = Parameters::of(net).filter(|_, shape| shape.len() < 2);
        let adam = AdamW::new(graph, 0.1).weight_decay(0.5);
        let adam = adam.group(Group::new(&net.table).learning_rate(0.3)).group(Group::new(vectors).weight_decay(0.0));
        Box::new(move |gradients| adam.update(gradients))
    });
}

#[test]
fn sparse_optimisers_match_pytorch() {
    let sgd = |decay: f32| {
        move |graph: &Graph, _: &Net| -> Optimiser {
            let sgd = Sgd::new(graph, 0.5).weight_decay(decay);
            Box::new(move |gradients| sgd.update(gradients))
        }
    };
    let lazy = |graph: &Graph, _: &Net| -> Optimiser {
        let adam = Adam::new(graph, 0.1).epsilon(1e-3).lazy();
        Box::new(move |gradients| adam.update(gradients))
    };
    assert!(trains_as_recorded("sgd", 1, sgd(0.0)) > 0);
    assert!(trains_as_recorded("sgd with decay", 1, sgd(0.2)) > 0);
    assert!(trains_as_recorded("accumulated sgd", 2, sgd(0.0)) > 0);
    assert!(trains_as_recorded("lazy", 1, lazy) > 0);
    assert!(trains_as_recorded("accumulated lazy", 2, lazy) > 0);
}

#[test]
fn an_optimiser_of_the_users_own_matches_pytorch() {
    let rms_prop = |gradients: Gradients| {
        gradients.apply("rms_prop", |step| {
            let (weight, gradient, square) = (step.parameter(), step.gradient(), step.state("square_avg"));
            step.assign(square, 0.99 * square + 0.01 * gradient.square());
            step.assign(weight, weight - 0.01 * gradient / (square.sqrt() + 1e-8));
        });
    };
    trains_as_recorded("rms_prop", 1, |_, _| Box::new(rms_prop));
}
