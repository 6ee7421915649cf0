//! Each rewrite against the pieces that it replaces, in its value and its gradients, on ordinary and extreme numbers.

use tilewright::onnx::{self, Model};
use tilewright::prelude::*;
use tilewright::{Inputs, Optimisation};

use super::builder::*;
use crate::harness::{assert_alike, assert_close, every_isa, widen};
use crate::reference::Random;

const EXTREMES: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// Checks that the rewrite fires and can be switched off, by the operation that it makes.
#[track_caller]
fn assert_fires(model: &Model, operation: &str, inputs: &[Given<'_>]) {
    let inference = inputs.iter().fold(model.inference(), |inference, (name, shape, _)| inference.shape(name, shape));
    let has = |options| inference.build(&options).unwrap().to_string().contains(operation);
    assert_eq!([Options::new(), Options::new().without(Optimisation::Rewrites)].map(has), [true, false], "{operation}");
}

/// Gives the value and the gradients with the rewrite.
#[track_caller]
fn compare(what: &str, model: &Model, inputs: &[Given<'_>]) -> Vec<Vec<f32>> {
    let mut last = Vec::new();
    for options in every_isa() {
        let network = model.network().unwrap();
        let fused = differentiate(network.clone(), inputs, inputs.len(), 0.01, &options);
        let without = options.without(Optimisation::Rewrites);
        let pieces = differentiate(network.without_rewrites(), inputs, inputs.len(), 0.01, &without);
        for (index, (fused, pieces)) in fused.iter().zip(&pieces).enumerate() {
            assert_alike(&format!("result {index} of {what}"), fused, pieces);
        }
        last = fused;
    }
    last
}

/// An input of any shape.
fn any(name: &str) -> Bytes {
    field(11, [field(1, name), field(2, field(1, number(1, FLOAT)))].concat())
}

#[test]
fn activations_keep_their_values_and_gradients() {
    let constants = [scalar("root", 2f32.sqrt()), scalar("one", 1.0), scalar("half", 0.5)].concat();
    let gelu = nodes(&["a = Div x,root", "b = Erf a", "c = Add b,one", "d = Mul x,c", "y = Mul d,half"]);
    let silu = nodes(&["a = Sigmoid x", "y = Mul x,a"]);
    let mut x = Vec::from_iter(Random(1).floats(27).into_iter().map(|x| x * 4.0));
    x.extend([0.0, 1e-30, 20.0, -20.0, 200.0, -200.0, 1e30, -1e30].into_iter().chain(EXTREMES));
    for (name, pieces) in [("gelu", gelu), ("silu", silu)] {
        let model = model(17, &[any("x"), constants.clone(), pieces, output("y")]);
        let inputs: [Given<'_>; 1] = [("x", &[x.len()], &x)];
        assert_fires(&model, name, &inputs);
        compare(name, &model, &inputs);
    }
}

#[test]
fn hard_swish_and_gelu_by_tanh_are_found_in_each_form() {
    let numbers = [
        ("zero", 0.0),
        ("half", 0.5),
        ("one", 1.0),
        ("three", 3.0),
        ("six", 6.0),
        ("c", 0.044_715),
        ("k", 0.797_884_6),
    ];
    let constants = numbers.map(|(name, number)| scalar(name, number)).concat();
    let ramp = nodes(&["a = Add x,three", "b = Clip a,zero,six"]);
    let gate = nodes(&["t = Tanh p", "s = Add t,one"]);
    let forms = [
        ("hard_swish", nodes(&["y = HardSwish x"])),
        ("hard_swish", [node("HardSigmoid", "x", "g", &[float("alpha", 1.0 / 6.0)]), nodes(&["y = Mul g,x"])].concat()),
        ("hard_swish", [ramp.clone(), nodes(&["m = Mul x,b", "y = Div m,six"])].concat()),
        ("hard_swish", [ramp.clone(), nodes(&["m = Div b,six", "y = Mul x,m"])].concat()),
        (
            "gelu_tanh",
            [
                nodes(&["a = Pow x,three", "b = Mul a,c", "d = Add x,b", "p = Mul d,k"]),
                gate.clone(),
                nodes(&["h = Mul x,half", "y = Mul h,s"]),
            ]
            .concat(),
        ),
        (
            "gelu_tanh",
            [
                nodes(&["a = Mul x,c", "b = Mul x,a", "d = Add b,one", "e = Mul k,x", "p = Mul e,d"]),
                gate,
                nodes(&["h = Mul half,s", "y = Mul x,h"]),
            ]
            .concat(),
        ),
    ];
    let mut x = Vec::from_iter(Random(1).floats(3 * 19).into_iter().map(|x| x * 4.0));
    x[..9].copy_from_slice(&[0.0, 3.0, -3.0, 20.0, -20.0, 1e-30, EXTREMES[0], EXTREMES[1], EXTREMES[2]]);
    let inputs: [Given<'_>; 1] = [("x", &[3, 19], &x)];
    for (name, pieces) in forms {
        let alone = model(17, &[any("x"), constants.clone(), pieces.clone(), output("y")]);
        assert_fires(&alone, name, &inputs);
        // With its gradient, the pieces are needed and stay. So only the values are compared, alone and as an epilogue.
        let product = [floats("w", &[19, 37], &Random(2).floats(19 * 37)), nodes(&["x = MatMul rows,w"])].concat();
        let after_product = model(17, &[any("rows"), constants.clone(), product, pieces, output("y")]);
        for (model, input) in [(&alone, "x"), (&after_product, "rows")] {
            for options in every_isa() {
                let [fused, pieces] = [options.clone(), options.without(Optimisation::Rewrites)].map(|options| {
                    let outputs =
                        model.inference().predictor(&options).unwrap().run(&Inputs::new().with(input, [3, 19], &x));
                    outputs.unwrap().get::<f32>("y").unwrap().0.to_vec()
                });
                assert_alike(name, &fused, &pieces);
            }
        }
    }
    let other = model(17, &[any("x"), constants, ramp, nodes(&["m = Mul x,b", "y = Div m,three"]), output("y")]);
    assert!(!other.inference().shape("x", &[3]).build(&Options::new()).unwrap().to_string().contains("hard_swish"));
}

#[test]
fn a_constant_that_is_only_near_is_left_alone() {
    let gelu = nodes(&["a = Div x,root", "b = Erf a", "c = Add b,one", "d = Mul x,c", "y = Mul d,half"]);
    let is_fused = |half: f32| {
        let constant = |(name, value)| tensor(name, 10, &[], number(5, f16::from_f32(value).to_bits().into()));
        let constants = [("root", 2f32.sqrt()), ("one", 1.0), ("half", half)].map(constant).concat();
        let model = model(17, &[input("x", 10, "3"), constants, gelu.clone(), output("y")]);
        model.inference().build(&Options::new()).unwrap().to_string().contains("gelu")
    };
    assert_eq!([0.5, 0.5015].map(is_fused), [true, false]);
}

#[test]
fn norms_keep_their_values_and_gradients() {
    const WIDTH: usize = 19;
    let mean = |of, result| node("ReduceMean", of, result, &[ints("axes", &[-1])]);
    let tail = nodes(&["v = Add variance,epsilon", "root = Sqrt v", "normal = Div d,root", "scaled = Mul normal,w"]);
    let tail = [scalar("epsilon", 1e-5), nodes(&["squares = Mul d,d"]), mean("squares", "variance"), tail].concat();
    let layer_norm = [any("b"), mean("x", "mean"), nodes(&["d = Sub x,mean", "y = Add scaled,b"])].concat();
    let rms_norm = nodes(&["d = Identity x", "y = Identity scaled"]);
    for (name, pieces, count) in [("layer_norm", layer_norm, 3), ("rms_norm", rms_norm, 2)] {
        let model = model(17, &[any("x"), any("w"), pieces, tail.clone(), output("y")]);
        let ordinary = [Random(1).floats(3 * WIDTH), Random(2).floats(WIDTH), Random(3).floats(WIDTH)];
        let check = |what: &str, [x, w, b]: &[Vec<f32>; 3]| {
            let inputs: [Given<'_>; 3] = [("x", &[3, WIDTH], x), ("w", &[WIDTH], w), ("b", &[WIDTH], b)];
            assert_fires(&model, name, &inputs[..count]);
            compare(&format!("{name} with {what}"), &model, &inputs[..count]);
        };
        check("ordinary numbers", &ordinary);
        for extreme in EXTREMES {
            let mut data = ordinary.clone();
            data[0][WIDTH + 4] = extreme;
            check(&format!("{extreme}"), &data);
        }
        let mut data = ordinary.clone();
        data[0][..WIDTH].fill(0.0);
        check("a row of zeros", &data);
    }
}

/// `y = softmax(masked) v`, where `masks` lead from `scores` to `masked`.
fn attention(masks: Bytes, drops_nan: bool) -> Model {
    let scores =
        [node("Transpose", "k", "keys", &[ints("perm", &[0, 2, 1])]), nodes(&["scores = MatMul q,keys"])].concat();
    let weights = match drops_nan {
        true => nodes(&["all = Softmax masked", "bad = IsNaN all", "weights = Where bad,zero,all"]),
        false => nodes(&["weights = Softmax masked"]),
    };
    let constants = [scalar("zero", 0.0), scalar("lowest", f32::MIN), scalar("never", f32::NEG_INFINITY)].concat();
    let ports = ["q", "k", "v"].map(any).concat();
    model(17, &[ports, constants, scores, masks, weights, nodes(&["y = MatMul weights,v"]), output("y")])
}

fn small<'a>(q: &'a [f32; 2], k: &'a [f32; 3]) -> [Given<'a>; 3] {
    [("q", &[1, 2, 1], q), ("k", &[1, 3, 1], k), ("v", &[1, 3, 1], &[1.0, 2.0, 3.0])]
}

#[test]
fn a_key_that_is_hidden_may_be_nan() {
    let masks = [bools("shown", &[3], &[true, true, false]), nodes(&["masked = Where shown,scores,never"])].concat();
    assert_eq!(
        compare("attention", &attention(masks, false), &small(&[1.0, 2.0], &[1.0, 1.0, f32::NAN]))[0],
        [1.5, 1.5]
    );
}

#[test]
fn a_row_that_is_wholly_hidden_takes_the_mean_and_passes_no_gradient() {
    let none = bools("none", &[3], &[false; 3]);
    let once = nodes(&["masked = Where none,scores,lowest"]);
    let twice = [
        bools("some", &[3], &[true, false, false]),
        nodes(&["a = Where some,scores,lowest", "masked = Where none,a,lowest"]),
    ];
    for masks in [once, twice.concat()] {
        let results = compare(
            "attention",
            &attention([none.clone(), masks].concat(), false),
            &small(&[1.0, 2.0], &[1.0, 2.0, 4.0]),
        );
        assert_close("the result", &widen(&results[0]), &[2.0, 2.0], 1e-6);
        assert_eq!(results[1..3], [vec![0.0; 2], vec![0.0; 3]]);
    }
}

#[test]
fn pytorchs_softmax_gives_a_blind_query_zeros_and_no_gradient() {
    let masks = [floats("term", &[2, 1], &[0.0, f32::NEG_INFINITY]), nodes(&["masked = Add scores,term"])].concat();
    let results = compare("attention", &attention(masks, true), &small(&[1.0, 2.0], &[1.0, 2.0, 4.0]));
    assert_eq!([results[0][1], results[1][1]], [0.0; 2]);
    assert!(results.iter().flatten().all(|x| x.is_finite()), "{results:?}");
}

/// More queries than the kernel takes at once, and keys that fill no whole vector.
const QUERIES: usize = 50;
const KEYS: usize = 21;

/// Two tests of each query and key, which hide rows 1 and 2 wholly, alone and together; and chains of masks with them.
fn chains() -> Vec<Bytes> {
    let test = |name, seed: u64, hidden: [usize; 2]| {
        let draws = Random(seed).floats(QUERIES * KEYS).into_iter().enumerate();
        let shown = Vec::from_iter(draws.map(|(at, draw)| draw > -0.5 && !hidden.contains(&(at / KEYS))));
        bools(name, &[QUERIES as i64, KEYS as i64], &shown)
    };
    let tests = [test("first", 5, [1, 2]), test("second", 6, [2, 49]), scalar("far", -1e4), any("bias")].concat();
    let [queries, keys] = [QUERIES as i64, KEYS as i64];
    let shapes =
        [integers("apart", &[4], &[1, 2, queries, keys]), integers("whole", &[3], &[2, queries, keys])].concat();
    let low = scalar("low", -20.0);
    let chains: [&[&str]; 9] = [
        &["masked = Add bias,scores"],
        &["t = Where first,bias,never", "masked = Add scores,t"],
        &["t = Where first,bias,lowest", "u = Where second,zero,lowest", "a = Add scores,t", "masked = Add a,u"],
        &["a = Add scores,bias", "masked = Where first,a,never"],
        &["a = Where first,scores,lowest", "masked = Add a,bias"],
        &["a = Where first,scores,lowest", "b = Add a,bias", "masked = Where second,b,lowest"],
        &["hidden = Not second", "a = Where first,scores,never", "b = Where hidden,far,a", "masked = Add b,zero"],
        &["masked = Where first,scores,bias"],
        &[
            "a = Add scores,bias",
            "b = Reshape a,apart",
            "t = Where first,zero,low",
            "c = Add b,t",
            "masked = Reshape c,whole",
        ],
    ];
    chains.into_iter().map(|chain| [tests.clone(), shapes.clone(), low.clone(), nodes(chain)].concat()).collect()
}

#[test]
fn attention_keeps_its_values_and_gradients() {
    let shapes: [&[usize]; 4] = [&[2, QUERIES, 5], &[2, KEYS, 5], &[2, KEYS, 3], &[QUERIES, KEYS]];
    let ordinary = shapes.map(|shape| Random(shape.iter().sum::<usize>() as u64).floats(shape.iter().product()));
    for (index, masks) in chains().into_iter().enumerate() {
        for drops_nan in [false, true] {
            let model = attention(masks.clone(), drops_nan);
            // The seventh chain does not read the bias.
            let count = if index == 6 { 3 } else { 4 };
            // Each chain meets ordinary numbers, and an extreme one in each of its inputs.
            for spoiled in 0..=count {
                let mut data = ordinary.clone();
                if spoiled < count {
                    data[spoiled][17] = EXTREMES[(index + spoiled) % 3];
                }
                let inputs = [0, 1, 2, 3].map(|at| (["q", "k", "v", "bias"][at], shapes[at], &data[at][..]));
                if spoiled == count {
                    assert_fires(&model, "attention", &inputs);
                }
                compare(&format!("chain {index}, {drops_nan}, input {spoiled}"), &model, &inputs[..count]);
            }
        }
    }
}

#[test]
fn a_rewritten_attention_is_exported_with_its_meaning() {
    let masks = [
        bools("shown", &[2, 3], &[true, true, false, false, false, false]),
        nodes(&["masked = Where shown,scores,never"]),
    ];
    let inputs = small(&[1.0, 2.0], &[1.0, 1.0, f32::NAN]);
    for (drops_nan, blind) in [(false, f32::NAN), (true, 0.0)] {
        let model = attention(masks.concat(), drops_nan);
        let inference =
            inputs.iter().fold(model.inference(), |inference, (name, shape, _)| inference.shape(name, shape));
        let mut session = inference.build(&Options::new()).unwrap().start().unwrap();
        let main = session.compiled().program::<(), ()>("main").unwrap();
        let exported = onnx::export(&mut session, &main).unwrap();
        let mut pieces =
            exported.inference().build(&Options::new().without(Optimisation::Rewrites)).unwrap().start().unwrap();
        inputs.iter().for_each(|(name, _, data)| write(&mut pieces, name, data));
        assert_alike("the result", &finish::<f32>(&mut pieces).unwrap(), &[1.5, blind]);
    }
}
