//! The values and gradients of frozen layers.

use tilewright::layers::PaddingMode;
use tilewright::prelude::*;
use tilewright::shape::AnyDim;
use tilewright::{Optimisation, Quantisation};

use super::reference::{WIDTHS, Width, linear, weights_file};
use crate::harness::{Any, assert_close, assert_mentions, compile_error, every_isa, widen};
use crate::reference::Random;

/// A module `net`, applied to an input `x`.
struct Applied {
    graph: Graph,
    program: Program<(), ()>,
    x: Any<f32>,
    /// The result, and the gradient of the sum of its elements.
    results: [Any<f32>; 2],
}

impl Applied {
    fn new<M: Module>(
        quantisation: Option<Quantisation>,
        module: M,
        shape: &[usize],
        apply: impl FnOnce(&M, Any<f32>) -> Any<f32>,
    ) -> Self {
        let graph = Graph::new();
        quantisation.into_iter().for_each(|quantisation| graph.quantise("net", quantisation));
        let net = graph.add("net", module);
        let x = graph.input_with_shape("x", shape);
        let (results, step) = graph.fwd(|| {
            let y = apply(&net, x);
            [y, y.backward_with(y.full_like(1.0), x).of(x)]
        });
        let program = graph.program("main", sequence![upload(x), step, Step::sequence(results.map(download))]);
        Self { graph, program, x, results }
    }

    fn start(&self, options: &Options, weights: &[(&str, &[usize], &[f32])]) -> Session {
        let file = weights_file(weights);
        let mut session = self.graph.compile_with(options).unwrap();
        session.load_weights_from(&file[..]).unwrap();
        session
    }

    fn run(&self, session: &mut Session, x: &[f32]) -> [Vec<f64>; 2] {
        session.write(self.x, x).unwrap();
        session.run(&self.program, ()).unwrap();
        self.results.map(|result| widen(session.read(result).unwrap()))
    }
}

fn check_linear<const I: usize, const O: usize>(rows: usize) {
    let mut random = Random(rows as u64);
    let [x, weights, bias] = [rows * I, O * I, O].map(|count| random.floats(count));
    let file: [(&str, &[usize], &[f32]); 2] = [("net.weight", &[O, I], &weights), ("net.bias", &[O], &bias)];
    for width in WIDTHS {
        let applied = Applied::new(Some(width.quantisation()), Linear::<I, O>::new(), &[rows, I], |net, x| {
            net.forward(x.fit::<(AnyDim, Const<I>)>()).fit()
        });
        let rounded = width.weights(&weights, I);
        let result = |x: &[f32]| {
            Vec::from_iter(linear(x, &rounded, I).iter().zip(widen(&bias).iter().cycle()).map(|(y, bias)| y + bias))
        };
        let slopes = Vec::from_iter((0..rows * I).map(|at| widen(&rounded).iter().skip(at % I).step_by(I).sum()));
        for options in every_isa() {
            let mut session = applied.start(&options, &file);
            assert_mentions(&session.to_string(), &[width.product()]);
            let [y, gradient] = applied.run(&mut session, &x);
            assert_close(&format!("{width:?} of {rows} rows"), &y, &result(&width.inputs(&x, I)), 1e-5);
            assert_close("the gradient", &gradient, &slopes, 1e-5);

            let limited = options.clone().bytes_per_tile(100_000);
            for other in [options.clone().threads(1).tiles(1), options.clone().without(Optimisation::Fusion), limited] {
                assert_eq!(applied.run(&mut applied.start(&other, &file), &x)[0], y, "{other:?}");
            }
            let [floats, _] = applied.run(&mut applied.start(&options.without(Optimisation::Rewrites), &file), &x);
            assert_close("the product of floats", &floats, &result(&x), 1e-5);
        }
    }
}

#[test]
fn linear_layers_round_as_the_manual_says() {
    check_linear::<32, 1>(2);
    check_linear::<45, 37>(1);
    check_linear::<131, 70>(23);
}

#[test]
fn a_nan_or_an_infinity_reaches_its_own_row_only() {
    let mut random = Random(1);
    let [mut x, weights] = [4 * 40, 9 * 40].map(|count| random.floats(count));
    (x[45], x[119]) = (f32::NAN, f32::NEG_INFINITY);
    x[120..].fill(0.0);
    for (width, options) in WIDTHS.into_iter().flat_map(|width| every_isa().map(move |options| (width, options))) {
        let layer = Linear::<40, 9>::new().without_bias();
        let applied = Applied::new(Some(width.quantisation()), layer, &[4, 40], |net, x| {
            net.forward(x.fit::<Shape![4, 40]>()).relu().fit()
        });
        let [y, _] = applied.run(&mut applied.start(&options, &[("net.weight", &[9, 40], &weights)]), &x);
        assert!(y[..9].iter().all(|y| y.is_finite()) && y[9..27].iter().all(|y| y.is_nan()), "{y:?}");
        assert_eq!(y[27..], [0.0; 9]);
    }
}

/// Compares a layer with its float self, which gets the rounded weights and, if it `rounds`, the rounded samples.
fn check_conv<M: Module + Clone>(
    layer: M,
    [shape, kernel]: [&[usize]; 2],
    rounds: bool,
    apply: fn(&M, Any<f32>) -> Any<f32>,
) {
    let mut random = Random(5);
    let [x, weights] = [shape, kernel].map(|shape| random.floats(shape.iter().product()));
    let rounded = Width::Eight.weights(&weights, weights.len() / kernel[0]);
    let seen = if rounds { Width::Eight.inputs(&x, x.len() / shape[0]) } else { x.clone() };
    let floats = Applied::new(None, layer.clone(), shape, apply);
    let expected = floats.run(&mut floats.start(&Options::new(), &[("net.weight", kernel, &rounded)]), &seen);
    for (width, options) in WIDTHS.into_iter().cycle().zip(every_isa()) {
        let applied = Applied::new(Some(width.quantisation()), layer.clone(), shape, apply);
        let mut session = applied.start(&options, &[("net.weight", kernel, &weights)]);
        assert_eq!(session.to_string().contains("int8 conv"), rounds);
        for (got, expected) in applied.run(&mut session, &x).iter().zip(&expected) {
            assert_close(&format!("{kernel:?} with {options:?}"), got, expected, 2e-5);
        }
    }
}

#[test]
fn convolutions_round_each_sample() {
    for mode in [PaddingMode::Zeros, PaddingMode::Reflect, PaddingMode::Circular] {
        let layer = Conv2d::<5, 19, 3>::new().without_bias().padding_mode(mode);
        check_conv(layer, [&[3, 5, 7, 9], &[19, 5, 3, 3]], true, |net, x| net.forward_any(x));
    }
    check_conv(Conv1d::<33, 8, 1>::new().without_bias(), [&[2, 33, 21], &[8, 33, 1]], true, |net, x| {
        net.forward_any(x)
    });
    let cube = Conv3d::<2, 17, 3>::new().without_bias();
    check_conv(cube, [&[1, 2, 4, 5, 6], &[17, 2, 3, 3, 3]], true, |net, x| net.forward_any(x));
    let transposed = ConvTranspose2d::<6, 9, 2>::new().without_bias();
    check_conv(transposed, [&[2, 6, 4, 5], &[6, 9, 2, 2]], false, |net, x| net.forward_any(x));
}

#[test]
fn a_table_widens_the_rows_that_are_picked() {
    let table = Random(2).floats(50 * 45);
    let picked = [49u32, 0, 7, 7, 20];
    for (width, options) in WIDTHS.into_iter().flat_map(|width| every_isa().map(move |options| (width, options))) {
        let applied = Applied::new(Some(width.quantisation()), Embedding::<50, 45>::new(), &[5], |net, x| {
            let x: Tensor![f32; 5] = x.fit();
            (net.forward(x.cast::<u32>()) + x.sum::<0>() * 0.0).fit()
        });
        let mut session = applied.start(&options, &[("net.weight", &[50, 45], &table)]);
        assert!(!session.to_string().contains("f32[50,45]"), "{session}");
        let [rows, _] = applied.run(&mut session, &picked.map(|row| row as f32));
        let rounded = width.weights(&table, 45);
        assert_eq!(rows, widen(&picked.map(|row| &rounded[row as usize * 45..][..45]).concat()));
    }
}

#[test]
fn attention_layers_stay_near_their_floats() {
    let mut random = Random(3);
    let [x, inward, outward] =
        [2 * 7 * 48, 3 * 48 * 48, 48 * 48].map(|count| Vec::from_iter(random.floats(count).iter().map(|x| x / 4.0)));
    let file: [(&str, &[usize], &[f32]); 2] =
        [("net.in_proj_weight", &[144, 48], &inward), ("net.out_proj.weight", &[48, 48], &outward)];
    let results = |quantisation: Option<Quantisation>| {
        let is_quantised = quantisation.is_some();
        let layer = MultiHeadAttention::<48, 3>::new().without_bias();
        let applied = Applied::new(quantisation, layer, &[2, 7, 48], |net, x| {
            net.forward_any(x, &Attention::new().causal()) + net.cross_any(x, x * 0.5, &Attention::new())
        });
        let mut session = applied.start(&Options::new(), &file);
        assert_eq!(session.to_string().contains("int8 matmul"), is_quantised);
        applied.run(&mut session, &x)
    };
    for (got, expected) in results(Some(Quantisation::int8())).iter().zip(&results(None)) {
        assert_close("the attention", got, expected, 0.08);
    }
}

#[test]
fn mistakes_are_named() {
    let added_first = compile_error(|graph| {
        graph.module::<Linear<40, 3>>("net");
        graph.quantise("net", Quantisation::int8());
    });
    assert_mentions(&added_first, &["quantise `net`", "layers.rs", "before the module is added"]);
    let misspelt = compile_error(|graph| {
        graph.quantise("", Quantisation::int8().except("blocks.1"));
        graph.module::<Linear<40, 3>>("blocks.10");
    });
    assert_mentions(&misspelt, &["`blocks.1`", "blocks.10.weight"]);
    let half_tied = compile_error(|graph| {
        graph.tie("head.weight", "tokens.weight");
        graph.quantise("", Quantisation::int8().except("head"));
        graph.module::<Embedding<9, 40>>("tokens");
        graph.module::<Linear<40, 9>>("head");
    });
    assert_mentions(&half_tied, &["head.weight", "tied", "i8"]);

    let applied = Applied::new(Some(Quantisation::int4()), Linear::<40, 3>::new(), &[40], |net, x| {
        net.forward(x.fit::<Shape![40]>()).fit()
    });
    let mut session = applied.graph.compile().unwrap();
    session.write(applied.x, [1.0; 40]).unwrap();
    assert_mentions(&session.run(&applied.program, ()).unwrap_err().to_string(), &["net.weight", "load"]);
    for (shape, value, cause) in [([3, 40], f32::INFINITY, "infinity"), ([40, 3], 1.0, "[40, 3]")] {
        let file = weights_file(&[("net.weight", &shape, &[value; 120]), ("net.bias", &[3], &[0.0; 3])]);
        assert_mentions(&session.load_weights_from(&file[..]).unwrap_err().to_string(), &["net.weight", cause]);
    }
}
