//! Writing models as crates. With `EXPORT_FOLDER` the crates are kept, and `.ci/run` builds them and runs their tests.

use std::fs;
use std::path::Path;

use tilewright::ErrorKind;
use tilewright::generate::Generator;
use tilewright::onnx::Model;
use tilewright::plan::{Constraints, Method, Pass};
use tilewright::prelude::*;
use tilewright::tile::{View, ViewMut};

use crate::harness::{assert_mentions, ramp};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

fn options() -> Options {
    Options::new().threads(2).tiles(3)
}

/// Writes a crate, with the test `tests/generated/NAME.rs` if there is one. It gives the manifest and the library's source.
fn write(name: &str, generator: Generator) -> [String; 2] {
    let temporary = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("EXPORT_FOLDER")
        .map_or(temporary.path().into(), |kept| Path::new(&kept).join("crates"))
        .join(name);
    generator.tilewright_path(CHECKOUT).write_crate(&folder).unwrap();
    if let Ok(test) = fs::read(format!("{CHECKOUT}/tests/generated/{name}.rs")) {
        fs::write(folder.join("tests/own.rs"), test).unwrap();
    }
    ["Cargo.toml", "src/lib.rs"].map(|file| fs::read_to_string(folder.join(file)).unwrap())
}

#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

#[derive(Module)]
struct Net {
    conv: Conv2d<3, 16, 3>,
    norm: BatchNorm<16>,
    depthwise: DepthwiseConv2d<16, 3>,
    head: Linear<256, 5>,
}

#[graph]
fn classify<B: Dim>(net: &Net, x: Tensor![f32; B, 3, 8, 8], mode: Mode) -> Tensor![f32; B, 5] {
    let x = mish(net.norm.forward(net.conv.forward(x), mode));
    net.head.forward(net.depthwise.forward(x).gelu().max_pool::<2>().flatten())
}

#[program]
fn train(net: &Net, adam: &Adam, x: Tensor![f32; 7, 3, 8, 8], y: Tensor![u32; 7]) -> Tensor![f32] {
    let loss = classify(net, x, Mode::Train).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn predict(net: &Net, x: Tensor![f32; 7, 3, 8, 8]) -> Tensor![f32; 7, 5] {
    classify(net, x, Mode::Infer).softmax::<1>()
}

#[test]
fn a_training_program_has_typed_methods_and_only_its_own_kernels() {
    let graph = Graph::new();
    let net = graph.module("net");
    train(&graph, &net, &Adam::new(&graph, 1e-2));
    predict(&graph, &net);
    let [manifest, source] = write("training", Generator::new(&graph.build(&options()).unwrap()));
    let signatures = [
        "pub fn train(&mut self, x: &[[[[f32; 8]; 8]; 3]; 7], y: &[u32; 7]) -> Result<f32>",
        "pub fn predict(&mut self, x: &[[[[f32; 8]; 8]; 3]; 7]) -> Result<&[[f32; 5]; 7]>",
    ];
    assert_mentions(&source, &signatures);
    assert_mentions(&source, &["families::max_pool_gradient", "v.ln_1p("]);
    assert!(!source.contains("families::attention") && !source.contains("IntegerProduct"));
    assert!(!manifest.contains("f16") && !manifest.contains("tilewright-compiler"), "{manifest}");
}

#[codelet]
fn scrambled(a: i64, b: u32, x: f32) -> (i64, f32) {
    let mixed = (a * 31 + b as i64) ^ (a << 3);
    (if x < 0.0 { mixed % 7 } else { mixed / (b as i64 + 1) }, (mixed as f32 * x).sin().exp())
}

#[program]
fn integers(
    a: Tensor![i64; 37],
    b: Tensor![u32; 37],
    x: Tensor![f32; 37],
) -> (Tensor![i64; 37], Tensor![f32; 37], Tensor![bool; 37]) {
    let (whole, wave) = scrambled(a, b, x);
    (whole.named("whole"), wave.named("type"), x.less(0.25))
}

#[program]
fn divide(a: Tensor![i32; 3], by: Tensor![i32]) -> Tensor![i32; 3] {
    a / by
}

#[program]
fn narrow(x: Tensor![bf16; 9, 34], y: Tensor![f16; 9, 34], weights: Tensor![bf16; 34, 21]) -> Tensor![f16; 9, 21] {
    (x * y.to_fp8::<E4M3>(Overflow::Saturate).cast::<bf16>()).matmul(weights).cast::<f16>().tanh()
}

#[program]
fn scaled(weights: &Tensor![f32; 2, 3], factor: &Tensor![f32], x: Tensor![f32; 1, 2]) -> Tensor![f32; 1, 3] {
    x.matmul(*weights * *factor)
}

#[test]
fn programs_of_every_element_type_become_one_crate() {
    let graph = Graph::new();
    integers(&graph);
    divide(&graph);
    narrow(&graph);
    scaled(&graph, &graph.variable("weights", ramp(6)), &graph.variable("factor", [10.0]));
    let kept: Tensor![f32; 2] = graph.input("kept");
    let (doubled, step) = graph.fwd(|| kept * 2.0);
    graph.program("read", sequence![step, download(doubled)]);
    graph.program("keep", upload(kept));
    let generator = Generator::new(&graph.build(&options()).unwrap());
    let [manifest, source] = write("types", generator.sample("b", Vec::from_iter(0u32..37)));
    assert_mentions(&manifest, &["\"bf16\"", "\"f16\"", "\"fp8\""]);
    assert_mentions(
        &source,
        &["pub type_1: &'a [f32; 37]", "by: i32", "pub fn read_1(", "avx512-bf16.plan", "neon-slow-bf16.plan"],
    );
}

#[test]
fn a_crate_has_the_forms_of_winograds_method_that_it_uses() {
    let graph = Graph::new();
    let cases: [(_, &[usize]); 4] = [
        (Method::Winograd, &[3, 3]),
        (Method::WideWinograd, &[3, 3]),
        (Method::WideWinograd, &[3]),
        (Method::WideWinograd, &[5]),
    ];
    for (index, (method, kernel)) in cases.into_iter().enumerate() {
        let windows = Vec::from_iter(kernel.iter().map(|taps| Window::new().input_padding(taps / 2, taps / 2)));
        let convolution = Convolution::new(windows).constrain(Pass::Forward, Constraints::new().method(method));
        let x = graph.input_with_shape::<f32>(&format!("x{index}"), &[&[1, 17], &[9, 10][..kernel.len()]].concat());
        let weights =
            graph.variable_with_shape::<f32>(&format!("w{index}"), &[&[19, 17], kernel].concat(), Init::uniform(0.3));
        graph.program(
            &format!("convolve{index}"),
            sequence![upload(x), download::<f32, _>(convolution.forward(x, weights))],
        );
    }
    let [manifest, _] = write("winograd", Generator::new(&graph.build(&options()).unwrap()));
    assert_mentions(&manifest, &["winograd-2x2", "winograd-4x4", "winograd-3", "winograd-5"]);
}

#[test]
fn a_crate_has_kernels_for_few_columns_and_small_integers_only_if_it_uses_them() {
    let manifest = |name: &str, columns: usize, has_small_integers: bool| {
        let graph = Graph::new();
        let constraints = Constraints::new().method(Method::FewChannels);
        let convolution = Convolution::new([Window::new()]).constrain(Pass::Forward, constraints);
        let x = graph.input_with_shape::<f32>("x", &[1, 32, 9]);
        let y = convolution.forward(x, graph.variable_with_shape::<f32>("w", &[columns, 32, 3], Init::uniform(0.3)));
        let y = if has_small_integers { (y * 9.0).cast::<i16>().cast::<f32>() } else { y };
        graph.program("convolve", sequence![upload(x), download::<f32, _>(y)]);
        let [manifest, _] = write(name, Generator::new(&graph.build(&options()).unwrap()));
        manifest
    };
    assert_mentions(&manifest("one-column", 1, false), &[r#"features = ["one-column"]"#]);
    assert_mentions(&manifest("two-columns", 2, true), &["few-columns", "small-integers"]);
}

#[test]
fn stored_programs_become_crates() {
    for name in ["control-flow", "decoder", "quantised", "training"] {
        let compiled = Compiled::load(format!("{CHECKOUT}/tests/stored/program-1-{name}.tw"), &options()).unwrap();
        let [_, source] = write(&format!("stored-{name}"), Generator::new(&compiled));
        let for_bytes = ["avx2-quads.plan", "neon-signedquads.plan", "neon-matrices.plan"];
        assert!(name != "quantised" || for_bytes.iter().all(|plan| source.contains(plan)));
        compiled
            .programs()
            .iter()
            .for_each(|program| assert_mentions(&source, &[&format!("the program `{}`", program.name())]));
    }
}

#[test]
fn onnx_models_become_crates() {
    for name in ["elements", "recurrent", "text", "vision"] {
        let model = Model::open(format!("{CHECKOUT}/tests/pytorch/{name}.onnx")).unwrap();
        let inference =
            if name == "vision" { model.inference().shape("input", &[2, 3, 10, 9]) } else { model.inference() };
        let [_, source] = write(name, Generator::new(&inference.build(&options()).unwrap()));
        assert_mentions(&source, &["pub fn main(&mut self, input: &["]);
    }
}

fn small() -> Generator {
    let graph = Graph::new();
    divide(&graph);
    Generator::new(&graph.build(&options()).unwrap())
}

#[test]
fn a_module_includes_the_data_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    small().write_module(folder.path(), "my model").unwrap();
    let source = fs::read_to_string(folder.path().join("my model.rs")).unwrap();
    let included = Vec::from_iter(source.split("include_bytes!(\"").skip(1).filter_map(|rest| rest.split('"').next()));
    assert_eq!(included.len(), 6);
    assert!(included.iter().all(|file| folder.path().join(file).is_file()), "{included:?}");
}

#[test]
fn only_a_generated_crate_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    small().write_crate(folder.path()).unwrap();
    small().write_crate(folder.path()).unwrap();
    fs::write(folder.path().join("Cargo.toml"), "[package]").unwrap();
    assert_mentions(&small().write_crate(folder.path()).unwrap_err().to_string(), &["is no generated crate"]);
    assert_eq!(fs::read_to_string(folder.path().join("Cargo.toml")).unwrap(), "[package]");
}

#[codelet]
fn softmax(x: View<f32>, mut y: ViewMut<f32>) {
    y[[0, 0]] = x[[0, 0]];
}

#[program]
fn own_kernel(x: Tensor![f32; 1, 1]) -> Tensor![f32; 1, 1] {
    softmax::call([1], x.whole(), tilewright::tile::result_like(x).whole())
}

#[test]
fn what_a_crate_cannot_do_is_refused_before_a_file_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = |generator: Generator| generator.write_crate(folder.path()).unwrap_err();
    let of_graph = |build: &dyn Fn(&Graph)| {
        let graph = Graph::new();
        build(&graph);
        let error = refusal(Generator::new(&graph.build(&options()).unwrap()));
        assert_eq!(error.kind(), ErrorKind::Graph);
        error.to_string()
    };
    assert_mentions(&of_graph(&|graph| _ = own_kernel(graph)), &["`softmax` is a slice or tile codelet"]);
    let split = of_graph(&|graph| {
        let weights: Tensor![f32; 2] = graph.variable("weights", [1.0, 2.0]);
        let (loss, forward) = graph.fwd(|| (weights * weights).sum_all());
        let (gradient, backward) = graph.fwd(|| loss.backward(&weights).of(weights));
        graph.program("forward", forward);
        graph.program("backward", sequence![backward, download(gradient)]);
    });
    assert_mentions(&split, &["`backward` takes the gradient of another program's forward step"]);

    assert_mentions(&refusal(small().sample("c", [1i32])).to_string(), &["`c`", "`a`, `by`"]);
    assert_mentions(&refusal(small().sample("a", [1i32])).to_string(), &["`a` is i32 [3]", "1 of i32"]);
    assert_mentions(&refusal(small().sample("by", [0i32])).to_string(), &["samples that suit", "divisor 0"]);
    assert_mentions(&refusal(small().tilewright_path(folder.path())).to_string(), &["is no checkout"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
