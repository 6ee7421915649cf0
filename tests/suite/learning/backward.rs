//! Gradients of computed tensors, recomputation, and finding a NaN.

use tilewright::layers::PaddingMode;
use tilewright::prelude::*;
use tilewright::{ErrorKind, Interpolation, Parameters, recompute};

use crate::harness::{Any, assert_mentions, compile_error, evaluate, every_isa};
use crate::reference::Random;

#[test]
fn a_computed_tensor_has_its_gradient_and_passes_it_on() {
    let both = evaluate(|graph| {
        let x: Tensor![f32; 3] = graph.variable("x", [1.0, 2.0, 3.0]);
        let square = x.square();
        let gradients = (square * x).sum_all().backward((square, x));
        Tensor::stack::<0, 2>([gradients.of(square), gradients.of(x)])
    });
    assert_eq!(both, [1.0, 2.0, 3.0, 3.0, 12.0, 27.0]);
}

#[test]
fn no_rewrite_or_copy_hides_a_computed_tensor() {
    // The ReLU moves behind the pool.
    let of_activation = evaluate(|graph| {
        let x: Tensor![f32; 1, 1, 4] = graph.variable("x", [1.0, 2.0, -3.0, -4.0]);
        let active = x.relu();
        active.max_pool::<2>().sum_all().backward(active).of(active)
    });
    assert_eq!(of_activation, [0.0, 1.0, 1.0, 0.0]);

    // The mean takes a copy of the losses.
    let of_losses = evaluate(|graph| {
        let labels: Tensor![i32; 3] = graph.constant([0, -100, 1]);
        let losses = graph.variable::<f32, Shape![3, 2]>("x", Init::zeros()).cross_entropy_each(labels);
        losses.mean_where(labels.not_equal(-100)).backward(losses).of(losses)
    });
    assert_eq!(of_losses, [0.5, 0.0, 0.5]);

    // The first gradient takes the view again.
    let curvature = evaluate(|graph| {
        let view = graph.variable::<f32, Shape![2]>("x", [1.0, 2.0]).reshape::<Shape![2, 1]>();
        let slope = view.powf(3.0).sum_all().backward(view).of(view);
        slope.sum_all().backward(view).of(view).round_ties_even()
    });
    assert_eq!(curvature, [6.0, 12.0]);

    // Each step has its own copy of what was computed outside any.
    let graph = Graph::new();
    let double = graph.variable::<f32, Shape![2]>("x", [1.0, 2.0]) * 2;
    let (loss, forward) = graph.fwd(|| double.square().sum_all());
    let (gradient, backward) = graph.fwd(|| loss.backward(double).of(double));
    let program = graph.program("both", sequence![forward, backward, download(gradient)]);
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    assert_eq!(session.read(gradient).unwrap(), [4.0, 8.0]);
}

#[test]
fn a_tensor_inside_a_scan_is_refused() {
    let message = compile_error(|graph| {
        let x: Tensor![f32; 3, 2] = graph.variable("x", Init::zeros());
        let _ = graph.fwd(|| {
            let mut inner = None;
            let (last, ()) = scan(x.at::<0>(0), x, |state, step| (*inner.insert(state * step), ()));
            last.sum_all().backward((inner, x))
        });
    });
    assert_mentions(&message, &["inside a scan", "backward.rs"]);
}

#[derive(Module)]
struct Block {
    norm: LayerNorm<16>,
    attention: MultiHeadAttention<16, 2>,
    conv: Conv1d<16, 16, 3>,
    batch_norm: BatchNorm<16>,
    gru: Gru<16, 16>,
}

impl Block {
    fn forward<T: Float>(&self, x: Any<T>) -> Any<T> {
        let attention = Attention::new().causal().dropout(0.1, Mode::Train);
        let x = x + self.attention.forward_any(self.norm.forward(x), &attention).dropout(0.2, Mode::Train);
        let field =
            self.batch_norm.forward_any(self.conv.forward_any(x.transpose()), Mode::Train).relu().max_pool::<2>();
        let x = x + field.resize_like(x.transpose(), Interpolation::Linear).transpose();
        // The rules put such pieces together only if no gradient needs them.
        x * x.sigmoid() + self.gru.forward_any(x)
    }
}

/// The weights after two steps, and the memory that they take.
fn train<T: Float>(options: &Options, is_recomputed: bool) -> (Vec<f32>, usize) {
    let graph = Graph::new();
    let block = || Block {
        conv: Conv1d::new().padding_mode(PaddingMode::Reflect),
        ..tilewright::DefaultModule::default_module()
    };
    let blocks = graph.add("blocks", [(); 4].map(|()| block()));
    let adam = Adam::new(&graph, 0.01);
    let x = graph.constant_with_shape::<f32>(&[6, 24, 16], Random(1).floats(6 * 24 * 16));
    let step = graph.update(|| {
        let apply = |x, block: &Block| if is_recomputed { recompute(|| block.forward(x)) } else { block.forward(x) };
        adam.update(blocks.iter().fold(x.cast::<T>(), apply).cast::<f32>().square().mean_all().backward(&blocks));
    });
    let program = graph.program("train", repeat(2, step));
    let mut session = graph.compile_with(options).unwrap();
    session.run(&program, ()).unwrap();
    let weights = Parameters::of(&blocks);
    let statistics = blocks.iter().map(|block| block.batch_norm.running_mean().fit());
    let all = weights.iter().map(|(_, weight)| weight).chain(statistics);
    (
        all.flat_map(|weight| session.read(weight).unwrap().to_vec()).collect(),
        session.compiled().memory().tensor_bytes(),
    )
}

#[test]
fn recomputing_saves_memory_and_changes_no_bit() {
    for options in every_isa() {
        for train in [train::<f32>, train::<bf16>] {
            let [(kept, kept_bytes), (recomputed, bytes)] =
                [false, true].map(|is_recomputed| train(&options, is_recomputed));
            assert!(kept == recomputed && kept.iter().all(|weight| weight.is_finite()), "{options:?}");
            assert!(bytes < kept_bytes * 3 / 4, "{bytes} of {kept_bytes}");
        }
    }
}

#[test]
fn a_second_derivative_passes_through_a_recomputed_part() {
    let curvature = evaluate(|graph| {
        let x: Tensor![f32; 2] = graph.variable("x", [1.0, 2.0]);
        let y = recompute(|| recompute(|| x.square()).square() * x);
        y.sum_all().backward(x).of(x).sum_all().backward(x).of(x)
    });
    assert_eq!(curvature, [20.0, 160.0]);
}

#[program]
fn faulty(gru: &Gru<2, 2>, x: Tensor![f32; 3, 1, 2]) -> (Tensor![f32; 3, 1, 2], Tensor![f32; 3, 1, 2]) {
    let root = (x + 1).sqrt() * 0.0;
    let (_, quotients) = scan(x.at::<0>(0), x, |state, step| (state, (step - 5) / (step - 5.0)));
    let y = gru.forward(root + quotients);
    (y, y.sum_all().backward(x).of(x))
}

#[test]
fn the_first_nan_is_named_with_its_line() {
    let line = |text: &str| 1 + include_str!("backward.rs").lines().position(|line| line.contains(text)).unwrap();
    let [root, quotient] = ["let root =", "let (_, quotients)"].map(|text| format!("backward.rs:{}", line(text)));
    let graph = Graph::new();
    let faulty = faulty(&graph, &graph.module("gru"));
    for options in every_isa() {
        let mut session = graph.compile_with(&options.find_nan(true)).unwrap();
        let mut message = |last: f32| {
            let error = session.run(&faulty, [0.0, 1.0, 2.0, 3.0, 4.0, last]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input);
            error.to_string()
        };
        assert_mentions(&message(f32::NAN), &["`x` holds a NaN", "position 5"]);
        assert_mentions(&message(-2.0), &["sqrt at", &root, "made a NaN", "position 5"]);
        assert_mentions(&message(5.0), &["div at", &quotient]);
        assert_mentions(&message(-1.0), &["the gradient of", &root]);
        assert!(session.run(&faulty, [0.5; 6]).unwrap().1.iter().all(|slope| slope.is_finite()));
    }
    assert!(graph.compile().unwrap().run(&faulty, [-2.0; 6]).unwrap().0[0].is_nan());
}
