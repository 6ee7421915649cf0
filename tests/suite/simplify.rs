//! The rules of the simplify pass, each against the graph without it. `onnx/rewrites.rs` has the activations, the norms
//! and attention.

use tilewright::onnx::Model;
use tilewright::prelude::*;
use tilewright::{Isa, Optimisation};

use crate::harness::{Any, assert_alike, assert_close, every_isa, widen};
use crate::onnx::builder::*;
use crate::reference::Random;

const EXTREMES: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

fn has_fired(compiled: &Compiled, rule: &str) -> bool {
    compiled.rewrites().any(|(name, _)| name == rule)
}

/// Compares the value and the gradient of `build` with and without the pass, also for NaN and infinities in `x`.
#[track_caller]
fn check(rule: &str, shape: &[usize], build: impl FnOnce(&Graph, Any<f32>) -> Any<f32>) {
    compare(rule, shape, true, build);
}

/// As [`check`], for a rule that does not fire where a gradient needs its pieces.
#[track_caller]
fn check_value(rule: &str, shape: &[usize], build: impl FnOnce(&Graph, Any<f32>) -> Any<f32>) {
    compare(rule, shape, false, build);
}

#[track_caller]
fn compare(rule: &str, shape: &[usize], has_gradient: bool, build: impl FnOnce(&Graph, Any<f32>) -> Any<f32>) {
    let graph = Graph::new();
    let x: Any<f32> = graph.input_with_shape("x", shape);
    let ([y, slope], step) = graph.fwd(|| {
        let y = build(&graph, x);
        let seed = graph.constant_with_shape(&y.shape(), Random(2).floats(y.shape().iter().product()));
        [y, if has_gradient { y.backward_with(seed, x).of(x) } else { -x }]
    });
    let forward = graph.program("forward", sequence![upload(x), step, download(y), download(slope)]);
    for options in every_isa() {
        let mut sessions = [options.clone(), options.without(Optimisation::Rewrites)]
            .map(|options| graph.compile_with(&options).unwrap());
        assert!(
            has_fired(sessions[0].compiled(), rule),
            "{rule}: {:?}",
            Vec::from_iter(sessions[0].compiled().rewrites())
        );
        for extreme in [0.5].into_iter().chain(EXTREMES) {
            let mut data = Random(1).floats(shape.iter().product());
            data[3] = extreme;
            let [with, without] = sessions.each_mut().map(|session| {
                session.write(x, &data).unwrap();
                session.run(&forward, ()).unwrap();
                [y, slope].map(|result| session.read(result).unwrap().to_vec())
            });
            assert_alike(&format!("the value of {rule} at {extreme}"), &with[0], &without[0]);
            assert_alike(&format!("the gradient of {rule} at {extreme}"), &with[1], &without[1]);
        }
    }
}

fn weights(graph: &Graph, name: &str, shape: &[usize]) -> Any<f32> {
    graph.variable_with_shape(name, shape, Random(name.len() as u64 + 5).floats(shape.iter().product()))
}

#[test]
fn a_repeated_operation_is_computed_once() {
    check("common subexpression", &[7, 19], |graph, x| {
        let w = weights(graph, "w", &[19, 33]);
        x.matmul(w).gelu() * x.matmul(w).gelu().softmax::<1>() + x.matmul(w).tanh()
    });
    // The sum is then the epilogue of the one product, and reads it twice.
    check("common subexpression", &[7, 19], |graph, x| {
        let w = weights(graph, "w", &[19, 33]);
        x.matmul(w) + x.matmul(w)
    });
}

#[test]
fn a_chain_of_views_is_one_view() {
    check("chain of views", &[4, 6, 5], |_, x| {
        let turned = x.swap_axes::<0, 1>().swap_axes::<1, 2>().reshape_to(&[30, 4]).reshape_to(&[10, 12]);
        turned.slice_range(1, 2..11).slice_range(1, 3..8).exp()
    });
}

#[test]
fn a_reduction_reads_narrow_floats() {
    check("reduction of narrow floats", &[5, 37], |_, x| x.cast::<bf16>().cast::<f32>().sum::<1>());
}

#[test]
fn a_tensor_between_two_layers_is_stored_as_the_second_rounds_it() {
    check("narrow between layers", &[2, 5, 19], |graph, x| {
        let layer = |x, name, shape: &[usize]| {
            Convolution::new([Window::new()]).forward::<f32>(x, weights(graph, name, shape).cast::<bf16>())
        };
        layer(layer(x, "first", &[21, 5, 3]).clamp(-0.3, 0.7).detach(), "second", &[4, 21, 1]) + x.sum_all()
    });
}

#[test]
fn a_softmax_in_pieces_is_one_operation() {
    check_value("softmax", &[5, 37], |_, x| {
        let powers = (x - x.max_along::<1>()).exp();
        powers / powers.sum_along::<1>()
    });
    check_value("softmax", &[5, 37, 3], |_, x| {
        let powers = (x - x.max_along::<1>().detach()).exp();
        powers * (1.0 / powers.sum_along::<1>())
    });
    check_value("log softmax", &[5, 37], |_, x| {
        let shifted = x - x.max_along::<1>();
        shifted - shifted.exp().sum_along::<1>().ln()
    });
}

#[test]
fn a_norm_in_pieces_needs_no_parameters() {
    let normalised = |x: Any<f32>| x / (x.square().mean_along::<1>() + 1e-3).sqrt();
    check_value("norm without parameters", &[5, 37], |_, x| normalised(x));
    check_value("norm without parameters", &[5, 37], |_, x| normalised(x - x.mean_along::<1>()));
    check_value("norm without parameters", &[5, 37], |graph, x| {
        normalised(x - x.mean_along::<1>()) * weights(graph, "gain", &[37])
    });
    check_value("layer norm", &[5, 37], |graph, x| {
        normalised(x - x.mean_along::<1>()) * weights(graph, "gain", &[37]) + weights(graph, "shift", &[37])
    });
}

#[test]
fn zeros_around_an_input_become_the_padding() {
    check("padding into convolution", &[2, 5, 6, 7], |graph, x| {
        let conv: Conv2d<5, 17, 3, Stride<2>> = graph.module("conv");
        let padded = x.fit::<Shape![2, 5, 6, 7]>().pad::<2, 0, 1>().pad::<3, 2, 1>();
        conv.forward_any(padded.fit::<AnyShape>())
    });
}

#[test]
fn the_padding_of_a_kernel_as_long_as_its_signal_is_stored() {
    check("padding of a long kernel", &[1, 6, 29], |graph, x| {
        let convolution = Convolution::new([Window::new().input_padding(16, 15)]).groups(2);
        convolution.forward::<f32>(x, weights(graph, "w", &[18, 3, 32]))
    });
}

#[test]
fn a_transposed_convolution_to_few_channels_takes_whole_windows() {
    check("transposed convolution by windows", &[2, 5, 4, 7], |graph, x| {
        let convolution = Convolution::new([Window::new().stride(2), Window::new().stride(3)]);
        convolution.input_gradient(x, weights(graph, "w", &[5, 3, 2, 3]), &[2, 3, 8, 21])
    });
}

#[test]
fn a_product_with_one_hot_rows_is_a_gather() {
    check_value("product with one-hot rows", &[3, 11, 1], |graph, x| {
        // Some labels are negative, and some are beyond the last row.
        let labels = (x * 9.0).cast::<i32>();
        let all = graph.constant_with_shape(&[7], Vec::from_iter(0..7));
        labels.equal(all).cast::<f32>().matmul(weights(graph, "table", &[7, 19]))
    });
}

#[test]
fn scales_and_shifts_of_channels_go_into_weights() {
    check("scale into weights", &[3, 7, 19], |graph, x| {
        let [bias, mean, gain] = ["b", "mean", "gains"].map(|name| weights(graph, name, &[33]));
        (gain - (x.matmul(weights(graph, "w", &[19, 33])) + bias - mean) / (gain.abs() + 0.5) * 3.0).relu()
    });
    check("scale into weights", &[2, 5, 6, 7], |graph, x| {
        let conv: Conv2d<5, 17, 3> = graph.module("conv");
        conv.forward_any(x) * weights(graph, "gain", &[17, 1, 1]) + weights(graph, "shift", &[17, 1, 1])
    });
    check("scale into weights", &[2, 5, 9], |graph, x| {
        let conv: ConvTranspose1d<5, 3, 4, Stride<2>> = graph.module("conv");
        conv.forward_any(x) * weights(graph, "gain", &[3, 1])
    });
}

#[test]
fn products_of_one_input_are_merged() {
    check("merged products", &[7, 19], |graph, x| {
        let q = x.matmul(weights(graph, "q", &[19, 6])) + weights(graph, "bias", &[6]);
        let k = x.matmul(weights(graph, "key", &[6, 19]).transpose());
        let v = x.matmul(weights(graph, "value", &[19, 34])) + weights(graph, "another", &[34]);
        q.reshape_to(&[7, 2, 3]).sum::<1>().sum::<1>() * k.transpose().sum::<0>() + v.transpose().max::<0>()
    });
}

#[derive(Module)]
struct Block {
    conv: Conv2d<3, 5, 1>,
    norm: BatchNorm<5>,
}

#[program]
fn learn(block: &Block, sgd: &Sgd, x: Tensor![f32; 2, 3, 4, 4]) {
    sgd.update(block.norm.forward(block.conv.forward(x), Mode::Train).relu().mean_all().backward(block));
}

#[program]
fn infer(block: &Block, x: Tensor![f32; 2, 3, 4, 4]) -> Tensor![f32; 2, 5, 4, 4] {
    block.norm.forward(block.conv.forward(x), Mode::Infer).relu()
}

#[test]
fn a_folded_batch_norm_follows_its_training() {
    let graph = Graph::new();
    let block: Block = graph.module("block");
    let learn = learn(&graph, &block, &Sgd::new(&graph, 0.5));
    let infer = infer(&graph, &block);
    let x = Random(1).floats(96);
    let [folded, plain] = [Options::new(), Options::new().without(Optimisation::Rewrites)].map(|options| {
        let mut session = graph.compile_with(&options).unwrap();
        let mut results = Vec::new();
        for _ in 0..3 {
            results.extend(widen(session.run(&infer, &x).unwrap()));
            session.run(&learn, &x).unwrap();
        }
        (has_fired(session.compiled(), "scale into weights"), results)
    });
    assert!(folded.0 && !plain.0 && plain.1[..160] != plain.1[160..320]);
    assert_close("the results", &folded.1, &plain.1, 1e-5);
}

/// `x + table[at / 2]`.
fn lookup(table: &[f32], at: i64) -> Model {
    let constants = [
        node("Constant", "", "table", &[floats_attribute("value_floats", table)]),
        integers("at", &[2], &[at, at]),
        integers("two", &[], &[2]),
    ];
    let steps = nodes(&["half = Div at,two", "term = Gather table,half", "y = Add x,term"]);
    model(17, &[input("x", FLOAT, "2"), constants.concat(), steps, output("y")])
}

fn add_to_zero(compiled: &Compiled) -> Result<Vec<f32>> {
    let mut session = compiled.start()?;
    write(&mut session, "x", &[0f32; 2]);
    finish(&mut session)
}

#[test]
fn checked_work_on_constants_is_done_at_compile_time() {
    let options = Options::new().isa(Isa::Portable);
    let compiled = lookup(&[3.0, 4.0], 3).inference().build(&options).unwrap();
    assert!(has_fired(&compiled, "constant") && !compiled.to_string().contains("gather"), "{compiled}");
    let mut saved = Vec::new();
    compiled.save_to(&mut saved).unwrap();
    for compiled in [compiled, Compiled::load_from(&saved[..], &options).unwrap()] {
        assert_eq!(add_to_zero(&compiled).unwrap(), [4.0; 2]);
    }
    let beyond = lookup(&[3.0, 4.0], 9).inference().build(&options).unwrap();
    assert!(add_to_zero(&beyond).unwrap_err().to_string().contains("2 rows"));
}

#[test]
fn the_cache_tells_graphs_apart_by_their_constants() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new().cache(folder.path(), 1 << 20);
    for last in [4.0, 5.0] {
        assert_eq!(add_to_zero(&lookup(&[3.0, last], 3).inference().build(&options).unwrap()).unwrap(), [last; 2]);
    }
}

#[test]
fn a_relu_moves_behind_a_pool_in_a_model_too() {
    let pool = node("MaxPool", "rectified", "y", &[ints("kernel_shape", &[2]), ints("strides", &[2])]);
    let model = model(17, &[input("x", FLOAT, "1,1,10"), nodes(&["rectified = Relu x"]), pool, output("y")]);
    let x = [-1.0, -2.0, 3.0, -4.0, f32::NAN, 1.0, f32::NEG_INFINITY, -1.0, 2.0, f32::INFINITY];
    assert!(has_fired(&model.inference().build(&Options::new()).unwrap(), "relu after pool"));
    for options in every_isa() {
        let network = model.network().unwrap();
        let with = differentiate(network.clone(), &[("x", &[1, 1, 10], &x)], 1, 0.5, &options);
        let without = differentiate(
            network.without_rewrites(),
            &[("x", &[1, 1, 10], &x)],
            1,
            0.5,
            &options.without(Optimisation::Rewrites),
        );
        with.iter().zip(&without).for_each(|(with, without)| assert_alike("a result", with, without));
    }
}

#[test]
fn rules_reach_into_branches_and_scans() {
    let constants = [scalar("two", 2.0), scalar("one", 1.0), scalar("half", 0.5), nodes(&["root = Sqrt two"])].concat();
    let gelu = nodes(&["a = Div s,root", "b = Erf a", "c = Add b,one", "d = Mul s,c", "r = Mul d,half"]);
    let arms = [body("then_branch", &[gelu.clone(), output("r")]), body("else_branch", &[output("s")])];
    let branch = [
        nodes(&["s = Identity x"]),
        node("ReduceMax", "x", "most", &[int("keepdims", 0)]),
        nodes(&["test = Less half,most"]),
        node("If", "test", "y", &arms),
    ];
    let scan =
        node("Scan", "x", "y", &[body("body", &[input("s", FLOAT, ""), gelu, output("r")]), int("num_scan_inputs", 1)]);
    for steps in [branch.concat(), scan] {
        let model = model(17, &[input("x", FLOAT, "3,1"), constants.clone(), steps, output("y")]);
        let compiled = model.inference().build(&Options::new()).unwrap();
        assert!(has_fired(&compiled, "gelu") && compiled.graph_after("simplify").unwrap().contains("map{gelu}"));
        let mut session = compiled.start().unwrap();
        write(&mut session, "x", &[-1f32, 0.0, 1.0]);
        assert_close("gelu", &widen(&finish::<f32>(&mut session).unwrap()), &[-0.158_655_25, 0.0, 0.841_344_75], 1e-6);
    }
}

#[test]
fn pieces_are_put_together_in_the_dsl_too() {
    let graph = Graph::new();
    let x: Tensor![f32; 2, 5, 8] = graph.input("x");
    let [gain, shift]: [Tensor![f32; 8]; 2] = ["gain", "bias of it"].map(|name| weights(&graph, name, &[8]).fit());
    let (y, step) = graph.fwd(|| {
        let deviations = x - x.mean_along::<2>();
        let normal = deviations / ((deviations * deviations).mean_along::<2>() + 1e-5).sqrt() * gain + shift;
        let mixed = (normal.matmul(normal.transpose()) * 0.35).softmax::<2>().matmul(normal);
        mixed * mixed.sigmoid()
    });
    let program = graph.program("main", sequence![upload(x), step, download(y)]);
    let [whole, pieces] = [Options::new(), Options::new().without(Optimisation::Rewrites)].map(|options| {
        let mut session = graph.compile_with(&options).unwrap();
        session.write(x, Random(1).floats(80)).unwrap();
        session.run(&program, ()).unwrap();
        (
            ["layer norm", "attention", "silu"].map(|rule| has_fired(session.compiled(), rule)),
            widen(session.read(y).unwrap()),
        )
    });
    assert_eq!([whole.0, pieces.0], [[true; 3], [false; 3]]);
    assert_close("the result", &whole.1, &pieces.1, 1e-5);
}

#[test]
fn a_result_that_became_a_view_is_not_taken_for_another_node() {
    let views =
        [integers("shape", &[2], &[2, 3]), nodes(&["t = Transpose x", "a = Transpose t", "b = Reshape t,shape"])];
    let arms = [
        body("then_branch", &[views.concat(), output("a"), output("b")]),
        body("else_branch", &[output("x"), output("x")]),
    ];
    let test =
        [node("ReduceMax", "x", "most", &[int("keepdims", 0)]), node("Cast", "most", "test", &[int("to", BOOL)])];
    let model = model(
        17,
        &[input("x", FLOAT, "2,3"), test.concat(), node("If", "test", "same,y", &arms), output("same"), output("y")],
    );
    assert_eq!(run(model.inference(), &[("x", &[0f32, 1.0, 2.0, 3.0, 4.0, 5.0])]), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
}

#[test]
fn a_scan_may_take_one_product_as_two_sequences() {
    let ports = ["s", "p", "q"].map(|name| input(name, FLOAT, "")).concat();
    let step = body("body", &[ports, nodes(&["square = Mul p,q", "next = Add s,square"]), output("next")]);
    let constants = [floats("w", &[2, 1], &[1.0, 2.0]), floats("first", &[1], &[0.0])].concat();
    for second in ["b = MatMul x,w", "b = Identity a"] {
        let scan = node("Scan", "first,a,b", "y", &[step.clone(), int("num_scan_inputs", 2)]);
        let model = model(
            17,
            &[input("x", FLOAT, "8,2"), constants.clone(), nodes(&["a = MatMul x,w", second]), scan, output("y")],
        );
        assert_eq!(run(model.inference(), &[("x", &[1f32; 16])]), [72.0]);
    }
}

#[test]
fn a_relu_stays_before_a_pool_whose_window_can_be_all_padding() {
    let window = [ints("kernel_shape", &[2]), ints("dilations", &[3]), ints("pads", &[1, 1])];
    let model = model(
        17,
        &[input("x", FLOAT, "1,1,2"), nodes(&["r = Relu x"]), node("MaxPool", "r", "y", &window), output("y")],
    );
    assert_eq!(run(model.inference(), &[("x", &[1f32, 2.0])]), [f32::NEG_INFINITY]);
}
