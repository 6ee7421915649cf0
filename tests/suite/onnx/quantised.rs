//! Quantised files against the floats that they are written in, and float files that are quantised here.
//!
//! `bench/quantised_models.py` has more forms and operators, for ONNX Runtime to judge.

use tilewright::onnx::Model;
use tilewright::prelude::*;
use tilewright::{Inputs, Optimisation, Quantisation};

use super::builder::*;
use super::export;
use crate::harness::{assert_close, assert_mentions, every_isa, widen};
use crate::quantised::reference::{WIDTHS, Width, linear};
use crate::reference::Random;

fn bytes(name: &str, kind: i64, shape: &[i64], codes: impl IntoIterator<Item = u8>) -> Bytes {
    tensor(name, kind, shape, field(9, Vec::from_iter(codes)))
}

/// Writes a model in which each operand is dequantised. All scales are powers of two, so floats give exact results too.
struct Pairs {
    parts: Vec<Bytes>,
    kind: i64,
    random: Random,
}

impl Pairs {
    /// Quantises and dequantises `name`, which then has a `'` after it.
    fn round(&mut self, name: &str, scale: f32) {
        let zero = (100 + self.random.below(50)) as u8 ^ if self.kind == INT8 { 128 } else { 0 };
        self.parts.extend([
            scalar(&format!("{name}.s"), scale),
            bytes(&format!("{name}.z"), self.kind, &[], [zero]),
            nodes(&[
                &format!("{name}.q = QuantizeLinear {name},{name}.s,{name}.z"),
                &format!("{name}' = DequantizeLinear {name}.q,{name}.s,{name}.z"),
            ]),
        ]);
    }

    fn weights(&mut self, name: &str, shape: &[i64], axis: usize) {
        let codes = Vec::from_iter((0..shape.iter().product()).map(|_| self.random.below(256) as u8));
        let scales = Vec::from_iter((0..shape[axis]).map(|_| 1.0 / (256 << self.random.below(2)) as f32));
        self.parts.extend([
            bytes(&format!("{name}.q"), INT8, shape, codes),
            floats(&format!("{name}.s"), &[shape[axis]], &scales),
            node("DequantizeLinear", &format!("{name}.q,{name}.s"), name, &[int("axis", axis as i64)]),
        ]);
    }

    fn conv(&mut self, [x, y]: [&str; 2], kernel: [i64; 4], groups: i64) {
        self.weights(&format!("{y}.w"), &kernel, 0);
        let biases = Vec::from_iter((0..kernel[0]).map(|_| self.random.below(9) as f32 / 8.0));
        let window = [int("group", groups), ints("pads", &[kernel[2] / 2; 4])];
        self.parts.push(floats(&format!("{y}.b"), &kernel[..1], &biases));
        self.parts.push(node("Conv", &format!("{x},{y}.w,{y}.b"), y, &window));
    }

    fn apply(&mut self, op: &str, inputs: &str, y: &str, attributes: &[Bytes], scale: f32) {
        self.parts.push(node(op, inputs, y, attributes));
        self.round(y, scale);
    }
}

fn results(model: &Model, options: &Options, x: &[f32]) -> (Vec<f32>, String) {
    let mut session = model.inference().build(options).unwrap().start().unwrap();
    write(&mut session, "x", x);
    (finish(&mut session).unwrap(), session.to_string())
}

#[test]
fn pairs_become_integer_products_with_bytes_between_them() {
    for kind in [UINT8, INT8] {
        let mut net = Pairs { parts: vec![input("x", FLOAT, "2,3,11,9")], kind, random: Random(1) };
        let step = 1.0 / 32.0;
        net.round("x", step);
        net.conv(["x'", "a"], [19, 3, 3, 3], 1);
        net.apply("Relu", "a", "b", &[], step);
        net.apply("MaxPool", "b'", "c", &[ints("kernel_shape", &[2, 2]), ints("pads", &[1, 0, 0, 1])], step);
        net.conv(["c'", "d"], [19, 1, 3, 3], 19);
        net.apply("LeakyRelu", "d", "e", &[float("alpha", 0.25)], 2.0 * step);
        net.conv(["e'", "f"], [19, 19, 1, 1], 1);
        net.round("f", 4.0 * step);
        net.apply("Add", "f',c'", "g", &[], 4.0 * step);
        net.apply("Concat", "g',e'", "h", &[int("axis", 1)], 4.0 * step);
        net.apply("AveragePool", "h'", "i", &[ints("kernel_shape", &[2, 2]), ints("strides", &[4, 4])], 2.0 * step);
        net.weights("w", &[38 * 3 * 2, 21], 1);
        net.parts.extend([nodes(&["j = Flatten i'", "y = MatMul j,w"]), output("y")]);
        let model = model(19, &net.parts);

        let x = Random(2).floats(2 * 3 * 11 * 9);
        for options in every_isa() {
            let (integers, program) = results(&model, &options, &x);
            assert_mentions(&program, &["int8 conv", "int8 matmul"]);
            let graph = model.inference().build(&options).unwrap().graph_after("fuse").unwrap();
            let mut images = graph.lines().filter(|line| line.contains(": f32 [2, ") && line.contains(" order "));
            assert!(images.all(|line| line.starts_with("input") || line.contains("= broadcast")), "{graph}");
            let (floats, program) =
                results(&model, &options.clone().without(Optimisation::Rewrites).winograd(false), &x);
            assert!(!program.contains("int8 "));
            assert_eq!(integers, floats, "{options:?}");
            assert_eq!(results(&model, &options.without(Optimisation::Fusion), &x).0, floats);
        }
    }
}

#[test]
fn an_activation_between_pairs_becomes_a_table() {
    for kind in [UINT8, INT8] {
        let mut net = Pairs { parts: vec![input("x", FLOAT, "2,5,7,9")], kind, random: Random(5) };
        net.round("x", 1.0 / 64.0);
        net.apply("Sigmoid", "x'", "a", &[], 1.0 / 128.0);
        net.apply("Mul", "x',a'", "b", &[], 1.0 / 64.0);
        net.parts.extend([floats("shift", &[1, 1, 1, 1], &[0.3]), floats("scales", &[4], &[1.0, 1.0, 2.0, 3.0])]);
        net.apply("Add", "b',shift", "c", &[], 1.0 / 32.0);
        net.apply("Resize", "c',,scales", "d", &[], 1.0 / 16.0);
        net.apply("Resize", "a',,scales", "e", &[text("mode", "linear")], 1.0 / 64.0);
        net.apply("Mul", "d',e'", "f", &[], 1.0 / 64.0);
        net.parts.extend([nodes(&["y = Tanh f'"]), output("y")]);
        let model = model(19, &net.parts);
        let x = Random(6).floats(2 * 5 * 7 * 9);
        for options in every_isa() {
            let (integers, program) = results(&model, &options, &x);
            assert_eq!(program.matches("look up").count(), 2, "{program}");
            assert_eq!(integers, results(&model, &options.without(Optimisation::Rewrites), &x).0);
        }
    }
}

/// ONNX Runtime's CPU provider lacks it.
#[test]
fn a_mean_of_codes_is_rounded_again() {
    let settings = [ints("axes", &[1]), int("keepdims", 0), field(7, "com.microsoft")];
    let parts = [
        input("x", UINT8, "2,3"),
        [scalar("s", 0.5), bytes("z", UINT8, &[], [10]), scalar("t", 0.25), bytes("u", UINT8, &[], [100])].concat(),
        node("QLinearReduceMean", "x,s,z,t,u", "y", &settings),
        output("y"),
    ];
    assert_eq!(run::<u8>(model(19, &parts).inference(), &[("x", &[0, 1, 3, 20, 30, 255])]), [83, 255]);
}

#[test]
fn dequantised_weights_stay_narrow_beside_floats() {
    for rows in [1, 9] {
        let mut net = Pairs { parts: vec![input("x", FLOAT, &format!("{rows},45"))], kind: INT8, random: Random(7) };
        net.weights("w", &[45, 37], 1);
        net.parts.extend([nodes(&["y = MatMul x,w"]), output("y")]);
        let model = model(19, &net.parts);
        let x = net.random.floats(rows * 45);
        for options in every_isa() {
            let compiled = model.inference().build(&options).unwrap();
            assert!(compiled.rewrites().any(|(rule, _)| rule == "quantised product"));
            assert_eq!(
                results(&model, &options, &x).0,
                results(&model, &options.without(Optimisation::Rewrites), &x).0
            );
        }
    }
}

#[test]
fn the_dynamic_form_has_the_bits_of_its_pieces() {
    let mut random = Random(3);
    let parts = [
        input("x", FLOAT, "3,211,45"),
        bytes("w", UINT8, &[45, 37], (0..45 * 37).map(|_| random.below(256) as u8)),
        bytes("zeros", UINT8, &[37], (0..37).map(|_| random.below(256) as u8)),
        floats("scales", &[37], &random.floats(37)),
        nodes(&["q,s,z = DynamicQuantizeLinear x", "sums = MatMulInteger q,w,z,zeros", "factors = Mul s,scales"]),
        node("Cast", "sums", "floats", &[int("to", FLOAT)]),
        nodes(&["scaled = Mul floats,factors", "y = Tanh scaled"]),
        output("y"),
    ];
    let model = model(19, &parts);
    let x = Vec::from_iter(random.floats(3 * 211 * 45).iter().map(|x| x / 500.0));
    for options in every_isa() {
        let (integers, program) = results(&model, &options, &x);
        assert_mentions(&program, &["round to bytes", "int8 matmul"]);
        assert_eq!(integers, results(&model, &options.without(Optimisation::Rewrites), &x).0);
    }
}

/// Two layers, `first` and `second`, with the weights of each and the input.
fn float_model() -> (Model, [Vec<f32>; 3]) {
    let mut random = Random(4);
    let data = [50 * 45, 7 * 50, 6 * 45].map(|count| random.floats(count));
    let columns = Vec::from_iter((0..45 * 50).map(|at| data[0][at % 50 * 45 + at / 50]));
    let parts = [
        input("x", FLOAT, "rows,45"),
        floats("first.weight", &[45, 50], &columns),
        floats("second.weight", &[7, 50], &data[1]),
        node("MatMul", "x,first.weight", "hidden", &[]),
        node("Gemm", "hidden,second.weight", "y", &[int("transB", 1)]),
        output("y"),
    ];
    (model(19, &parts), data)
}

#[test]
fn a_float_model_is_quantised_with_its_exceptions() -> Result {
    let (model, [first, second, x]) = float_model();
    for (width, options) in WIDTHS.into_iter().flat_map(|width| every_isa().map(move |options| (width, options))) {
        let inference = model.inference().quantise(width.quantisation().except("second"));
        let hidden = linear(&width.inputs(&x, 45), &width.weights(&first, 45), 45);
        let expected = linear(&Vec::from_iter(hidden.iter().map(|&x| x as f32)), &second, 50);
        let predictor = inference.predictor(&options)?;
        for rows in [6, 1] {
            let outputs = predictor.run(&Inputs::new().with("x", [rows, 45], &x[..rows * 45]))?;
            assert_close("y", &widen(outputs.get::<f32>("y")?.0), &expected[..rows * 7], 1e-5);
        }

        let mut saved = Vec::new();
        inference.dim("rows", 6).build(&options)?.save_to(&mut saved)?;
        let compiled = Compiled::load_from(&saved[..], &options)?;
        assert!(compiled.tensors().iter().all(|tensor| tensor.name() != "first.weight"));
        let mut session = compiled.start()?;
        write(&mut session, "x", &x);
        assert_close("the saved y", &widen(&finish::<f32>(&mut session)?), &expected, 1e-5);
    }
    let misspelt = model.inference().dim("rows", 1).quantise(Quantisation::int8().except("sec"));
    assert_mentions(&refusal(misspelt), &["`sec`", "hidden"]);
    Ok(())
}

#[test]
fn the_report_gives_the_error_of_each_layer() -> Result {
    let (model, [first, _, x]) = float_model();
    let inputs = Inputs::new().with("x", [6, 45], &x);
    let report = model.inference().quantise(Quantisation::int4()).quantisation_report(&inputs, &Options::new())?;
    let exact = linear(&x, &first, 45);
    let near = linear(&Width::Four.inputs(&x, 45), &Width::Four.weights(&first, 45), 45);
    let differences: f64 = exact.iter().zip(near).map(|(exact, near)| (exact - near).powi(2)).sum();
    let expected = (differences / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt();
    let layers = Vec::from_iter(report.layers());
    assert!(layers.len() == 2 && layers[0].1 >= layers[1].1, "{report}");
    assert_close("the error", &[layers.iter().find(|(name, _)| *name == "hidden").unwrap().1], &[expected], 1e-4);
    assert!(
        matches!(Vec::from_iter(report.outputs())[..], [("y", error)] if error > layers[1].1 && error < 0.2),
        "{report}"
    );
    let unasked = model.inference().quantisation_report(&inputs, &Options::new()).unwrap_err();
    assert_mentions(&unasked.to_string(), &["`quantise`"]);
    Ok(())
}

#[test]
fn a_quantised_program_is_exported() -> Result {
    let (model, [.., x]) = float_model();
    let inference = model.inference().dim("rows", 6).quantise(Quantisation::int4());
    let mut session = inference.build(&Options::new().without(Optimisation::Rewrites))?.start()?;
    write(&mut session, "x", &x);
    let expected = widen(&finish::<f32>(&mut session)?);
    let program = session.compiled().program::<(), ()>("main")?;
    let exported = tilewright::onnx::export(&mut session, &program)?;
    assert_close("y", &widen(&results(&exported, &Options::new(), &x).0), &expected, 1e-5);
    export::keep("quantised", &exported, &[6, 45], &x);

    let mut net = Pairs { parts: vec![input("x", FLOAT, "2,3,5,9")], kind: INT8, random: Random(1) };
    net.round("x", 1.0 / 32.0);
    net.apply("Tanh", "x'", "t", &[], 1.0 / 64.0);
    net.conv(["t'", "a"], [7, 3, 3, 3], 1);
    net.parts.extend([
        bytes("w", UINT8, &[9, 2], 100..118),
        nodes(&["q,s,z = DynamicQuantizeLinear a", "sums = MatMulInteger q,w,z", "y = DequantizeLinear sums,s"]),
        output("y"),
    ]);
    let pairs = super::builder::model(19, &net.parts);
    let mut session = pairs.inference().build(&Options::new())?.start()?;
    let program = session.compiled().program::<(), ()>("main")?;
    let exported = tilewright::onnx::export(&mut session, &program)?;
    assert_eq!(results(&exported, &Options::new(), &x).0, results(&pairs, &Options::new(), &x).0);
    export::keep("integer_products", &exported, &[2, 3, 5, 9], &x);
    Ok(())
}
