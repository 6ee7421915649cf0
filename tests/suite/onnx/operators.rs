//! The edges of single operators: resizing, narrow integers, attributes and dimensions.

use tilewright::onnx::Model;
use tilewright::prelude::*;

use super::builder::*;
use crate::harness::{assert_close, assert_mentions, ramp, widen};

const UINT4: i64 = 21;
const INT4: i64 = 22;

fn resized(count: usize, scale: f32, attributes: &[Bytes]) -> Vec<f32> {
    let parts = [input("x", FLOAT, "n"), floats("scale", &[1], &[scale]), node("Resize", "x,,scale", "y", attributes)];
    run(model(19, &[parts.concat(), output("y")]).inference().dim("n", count), &[("x", &ramp(count))])
}

#[test]
fn a_nearest_resize_takes_the_fraction_that_its_scale_stands_for() {
    let nearest =
        |coordinates, rounding| [text("coordinate_transformation_mode", coordinates), text("nearest_mode", rounding)];
    let floor = nearest("asymmetric", "floor");
    assert_eq!(resized(9, 1.0 / 3.0, &floor), [1.0, 4.0, 7.0]);
    assert_eq!(resized(10, 0.8, &floor), [1.0, 2.0, 3.0, 4.0, 6.0, 7.0, 8.0, 9.0]);
    // PyTorch's `nearest` and `nearest-exact`, in whole numbers.
    for (above, below) in [(1, 10), (3, 10), (7, 10), (2, 3), (6, 5), (11, 10), (7, 3), (37, 100)] {
        let outputs = 0..300 * above / below;
        let scale = above as f32 / below as f32;
        let expected =
            |source: &dyn Fn(usize) -> usize| Vec::from_iter(outputs.clone().map(|at| source(at) as f32 + 1.0));
        assert_eq!(resized(300, scale, &floor), expected(&|at| at * below / above), "{above}/{below}");
        let centres = expected(&|at| (2 * at + 1) * below / (2 * above));
        assert_eq!(resized(300, scale, &nearest("half_pixel", "round_prefer_ceil")), centres, "{above}/{below}");
    }
}

#[test]
fn a_resize_that_keeps_every_size_copies() {
    assert_eq!(resized(4, 1.2, &[text("mode", "linear")]), ramp(4));
    assert_eq!(
        resized(4, 1.2, &[text("coordinate_transformation_mode", "asymmetric"), text("nearest_mode", "floor")]),
        ramp(4)
    );
    // From PyTorch, whose cubic does use the scale.
    assert_close("cubic", &widen(&resized(4, 1.2, &[text("mode", "cubic")])), &[0.9475, 1.6680, 2.5631, 3.5129], 2e-5);
}

/// `y`, as floats, after `steps` have made `q` of 100, -100 and 3. `narrow` is a zero of that type.
fn through(kind: i64, steps: Bytes) -> Vec<f32> {
    let constants =
        [tensor("narrow", kind, &[1], field(9, [0])), scalar("one", 1.0), integers("none", &[0], &[])].concat();
    let parts = [input("x", FLOAT, "3"), constants, steps, node("Cast", "q", "y", &[int("to", FLOAT)]), output("y")];
    run(model(21, &parts).inference(), &[("x", &[100f32, -100.0, 3.0])])
}

#[test]
fn a_cast_to_four_bits_wraps() {
    assert_eq!(through(INT4, nodes(&["q = CastLike x,narrow"])), [4.0, -4.0, 3.0]);
    assert_eq!(through(UINT4, nodes(&["q = CastLike x,narrow"])), [4.0, 12.0, 3.0]);
    let from_integers =
        [node("Cast", "x", "whole", &[int("to", INT64)]), node("Cast", "whole", "q", &[int("to", INT4)])];
    assert_eq!(through(INT4, from_integers.concat()), [4.0, -4.0, 3.0]);
    // 2.5, -2.5 and 0.075, as ONNX Runtime rounds them.
    assert_eq!(
        through(INT4, [scalar("by", 40.0), nodes(&["part = Div x,by", "q = CastLike part,narrow"])].concat()),
        [3.0, -3.0, 0.0]
    );
}

#[test]
fn four_bits_stay_four_until_a_cast() {
    let quantised = |zero: Bytes| through(INT4, [zero, nodes(&["q = QuantizeLinear x,one,zero"])].concat());
    let arm = |name| body(name, &[nodes(&["r = Transpose narrow"]), output("r")]);
    let test = [node("ReduceMax", "x", "most", &[int("keepdims", 0)]), nodes(&["test = Less one,most"])].concat();
    let zeros = [
        nodes(&["zero = Reshape narrow,none"]),
        nodes(&["a = Squeeze narrow", "zero = Identity a"]),
        nodes(&["small = Sub one,one", "zero = QuantizeLinear small,one,narrow"]),
        [test, node("If", "test", "zero", &[arm("then_branch"), arm("else_branch")])].concat(),
    ];
    for zero in zeros {
        assert_eq!(quantised(zero), [7.0, -8.0, 3.0]);
    }
    assert_eq!(quantised(node("Cast", "narrow", "zero", &[int("to", INT8)])), [100.0, -100.0, 3.0]);
}

#[test]
fn an_attribute_or_an_input_that_would_be_ignored_is_refused() {
    let refused = |opset, node: Bytes| {
        let ports =
            [input("x", FLOAT, "1,1,4"), floats("w", &[1, 1, 1], &[1.0]), integers("axes", &[1], &[0])].concat();
        refusal(model(opset, &[ports, node, output("y")]).inference())
    };
    assert_mentions(
        &refused(17, node("Conv", "x,w", "y", &[ints("stride", &[2])])),
        &["Conv", "`stride`", "`strides`"],
    );
    assert_mentions(&refused(17, node("Relu", "x", "y", &[float("alpha", 0.1)])), &["Relu", "`alpha`"]);
    assert_mentions(&refused(17, node("Softmax", "x", "y", &[int("axis", 1), int("axis", 2)])), &["`axis` twice"]);
    assert_mentions(&refused(17, node("Add", "x,x,x", "y", &[])), &["3 inputs", "only 2"]);
    assert_mentions(&refused(17, node("Squeeze", "x,axes", "y", &[ints("axes", &[1])])), &["`axes`", "both"]);
    assert_mentions(&refused(10, node("Resize", "x,w", "y", &[text("nearest_mode", "ceil")])), &["`nearest_mode`"]);
    let rnn = [floats("wide", &[1, 1, 4], &[0.0; 4]), node("RNN", "x,wide,w", "y", &[int("hidden_size", 2)])];
    assert_mentions(&refused(17, rnn.concat()), &["`hidden_size` is 2", "1"]);

    let caller = file(16, &[input("x", FLOAT, "2"), node("Own", "x", "y", &[float("slop", 0.5)]), output("y")]);
    let own = function("Own", "x", "y", node("LeakyRelu", "x", "y", &[reference("alpha", "slope")]));
    assert_mentions(&refusal(Model::from_bytes([caller, own].concat()).unwrap().inference()), &["`slop`", "`slope`"]);
}

#[test]
fn one_dimension_may_name_several_sizes() {
    let ports = [input("x", FLOAT, "None,3,None,None"), input("b", FLOAT, "None")].concat();
    let model = model(17, &[ports, nodes(&["y = Add x,b"]), output("y")]);
    let inference = model.inference().shape("x", &[1, 3, 2, 4]);
    assert_eq!(run(inference.clone().shape("b", &[4]), &[("x", &ramp(24)), ("b", &[0.0; 4])]), ramp(24));
    assert_mentions(&refusal(inference), &["`None`", "[1, 2, 4]", "its own shape"]);
    let inputs: [Given<'_>; 2] = [("x", &[1, 3, 2, 4], &ramp(24)), ("b", &[4], &[0.0; 4])];
    assert_eq!(differentiate(model.network().unwrap(), &inputs, 2, 0.0, &Options::new())[2], [6.0; 4]);
}

#[test]
fn stft_takes_a_signal_of_rank_two() {
    let parts = [integers("two", &[], &[2]), node("STFT", "x,two,,two", "y", &[]), output("y")].concat();
    let spectra = run(model(17, &[input("x", FLOAT, "1,4"), parts]).inference(), &[("x", &ramp(4))]);
    assert_close("the spectra", &widen(&spectra), &[3.0, 0.0, -1.0, 0.0, 7.0, 0.0, -1.0, 0.0], 1e-6);
}
