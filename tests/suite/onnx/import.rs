//! The meaning of operators, shapes and control flow.

use tilewright::onnx::Model;
use tilewright::prelude::*;

use super::builder::*;
use crate::harness::{assert_close, assert_mentions, ramp, widen};

fn start(model: &Model) -> Session {
    model.inference().build(&Options::new()).unwrap().start().unwrap()
}

#[test]
fn auto_pad_puts_the_odd_zero_at_its_own_end() {
    for (mode, expected) in [("SAME_UPPER", [21.0, 43.0, 5.0]), ("SAME_LOWER", [10.0, 32.0, 54.0])] {
        let conv = node("Conv", "x,w", "y", &[text("auto_pad", mode), ints("strides", &[2])]);
        let model = model(11, &[input("x", FLOAT, "1,1,5"), floats("w", &[1, 1, 2], &[1.0, 10.0]), conv, output("y")]);
        assert_eq!(run(model.inference(), &[("x", &ramp(5))]), expected);
    }
}

#[test]
fn negative_axes_count_on_the_rank_of_the_result() {
    let shape = |from: &str, node: Bytes| {
        start(&model(11, &[input("x", FLOAT, from), node, output("y")])).compiled().programs()[0].outputs()[0]
            .shape()
            .to_vec()
    };
    assert_eq!(shape("2,3,4", node("Unsqueeze", "x", "y", &[ints("axes", &[-1, 0])])), [1, 2, 3, 4, 1]);
    assert_eq!(shape("1,5,1,1", node("Squeeze", "x", "y", &[])), [5]);
}

#[test]
fn an_optional_input_may_be_left_out() {
    let model = model(
        11,
        &[input("x", FLOAT, "3"), floats("most", &[], &[6.0]), node("Clip", "x,,most", "y", &[]), output("y")],
    );
    assert_eq!(run(model.inference(), &[("x", &[-9f32, 3.0, 9.0])]), [-9.0, 3.0, 6.0]);
}

#[test]
fn an_initializer_that_is_an_input_is_not_demanded() {
    let model = model(
        8,
        &[
            input("x", FLOAT, "2"),
            input("b", FLOAT, "2"),
            floats("b", &[2], &[10.0, 20.0]),
            node("Add", "x,b", "y", &[]),
            output("y"),
        ],
    );
    assert_eq!(Vec::from_iter(model.inputs().iter().map(ToString::to_string)), ["x: f32 [2]"]);
    assert_eq!(run(model.inference(), &[("x", &[1f32, 2.0])]), [11.0, 22.0]);
    assert_eq!(run(model.inference().shape("b", &[2]), &[("x", &[1f32, 2.0]), ("b", &[3.0, 4.0])]), [4.0, 6.0]);
}

#[test]
fn names_need_not_be_identifiers_nor_nodes_in_order() {
    let nodes = [node("Neg", "517", "type", &[]), node("Sub", "a/b:0,a:b/0", "517", &[])].concat();
    let model = model(13, &[input("a/b:0", FLOAT, ""), input("a:b/0", FLOAT, ""), nodes, output("type")]);
    assert_eq!(run(model.inference(), &[("a/b:0", &[5f32]), ("a:b/0", &[2.0])]), [-3.0]);
}

#[test]
fn a_gru_keeps_its_reset_form() {
    for (resets_after, expected) in [(1, [0.23106, 0.37184]), (0, [0.38080, 0.57142])] {
        let weights =
            [floats("w", &[1, 3, 1], &[0.5; 3]), floats("b", &[1, 6], &[0.0, 0.0, 0.0, 0.0, 0.0, 1.0])].concat();
        let gru = node("GRU", "x,w,w,b", "y", &[int("hidden_size", 1), int("linear_before_reset", resets_after)]);
        let mut session = start(&model(14, &[input("x", FLOAT, "2,1,1"), weights, gru, output("y")]));
        let main = session.compiled().program::<(), ()>("main").unwrap();
        let mut exported = start(&tilewright::onnx::export(&mut session, &main).unwrap());
        for session in [&mut session, &mut exported] {
            write(session, "x", &[0f32; 2]);
            assert_close("the states", &widen(&finish::<f32>(session).unwrap()), &expected, 2e-5);
        }
    }
}

#[test]
fn each_opset_has_its_own_softmax() {
    let at = |opset| {
        run(
            model(opset, &[input("x", FLOAT, "1,2,2"), node("Softmax", "x", "y", &[int("axis", 1)]), output("y")])
                .inference(),
            &[("x", &[0f32; 4])],
        )
    };
    assert_eq!((at(11), at(13)), (vec![0.25; 4], vec![0.5; 4]));
    assert_mentions(
        &refusal(model(30, &[input("x", FLOAT, ""), node("Neg", "x", "y", &[]), output("y")]).inference()),
        &["30", "7 to 29"],
    );
}

#[test]
fn doubles_and_wide_integers_keep_their_digits() {
    let parts = |kind, op| [input("a", kind, "2"), input("b", kind, "2"), node(op, "a,b", "y", &[]), output("y")];
    assert_eq!(
        run(model(14, &parts(DOUBLE, "Add")).inference(), &[("a", &[1.0, 1e300]), ("b", &[1e-15, 1e300])]),
        [1.0 + 1e-15, 2e300]
    );
    assert_eq!(
        run(model(14, &parts(13, "Div")).inference(), &[("a", &[u64::MAX, 7]), ("b", &[2, u64::MAX])]),
        [u64::MAX / 2, 0]
    );
    assert_eq!(run(model(14, &parts(3, "Mul")).inference(), &[("a", &[-128i8, 100]), ("b", &[-1, 2])]), [-128, -56]);
}

#[test]
fn integer_products_are_exact_beyond_24_bits() {
    let model = model(
        13,
        &[input("a", 2, "1,1001"), input("b", 2, "1001,1"), node("MatMulInteger", "a,b", "y", &[]), output("y")],
    );
    let mut session = start(&model);
    ["a", "b"].into_iter().for_each(|name| write(&mut session, name, &[255u8; 1001]));
    assert_eq!(finish::<i32>(&mut session).unwrap(), [255 * 255 * 1001]);
}

#[test]
fn only_inputs_that_decide_a_shape_become_constants() {
    let nodes = [node("Reshape", "x,shape", "rows", &[]), node("Gather", "rows,index", "y", &[])].concat();
    let model =
        model(13, &[input("x", FLOAT, "n"), input("shape", INT64, "2"), input("index", INT64, ""), nodes, output("y")]);
    assert_mentions(&refusal(model.inference()), &["`n`", "not bound"]);
    assert_eq!(model.inference().unbound_dims().unwrap(), ["n"]);
    assert!(model.inference().dim("n", 2).unbound_dims().unwrap().is_empty());
    assert!(model.inference().dim("absent", 2).unbound_dims().is_err());
    assert_mentions(&refusal(model.inference().dim("m", 6)), &["no dimension `m`", "`n`"]);
    assert_mentions(&refusal(model.inference().dim("n", 6).shape("x", &[5])), &["`x`", "[n] with n = 6", "[5]"]);
    assert_mentions(&refusal(model.inference().dim("n", 6)), &["Reshape", "`shape`", "compile time"]);

    let compiled =
        model.inference().dim("n", 6).value("shape", [-1i64, 2]).value("index", [0i64]).build(&Options::new()).unwrap();
    assert_eq!(Vec::from_iter(compiled.programs()[0].inputs().iter().map(|input| input.name())), ["x", "index"]);
    let mut session = compiled.start().unwrap();
    write(&mut session, "x", &ramp(6));
    write(&mut session, "index", &[-1i64]);
    assert_eq!(finish::<f32>(&mut session).unwrap(), [5.0, 6.0]);
    write(&mut session, "index", &[-4i64]);
    assert_mentions(&finish::<f32>(&mut session).unwrap_err().to_string(), &["`index`", "-4", "3 rows"]);
}

#[test]
fn all_unsupported_operators_are_listed_at_once() {
    let nodes = [
        node("Multinomial", "x", "a", &[]),
        node("MaxRoiPool", "a", "b", &[]),
        node("NonZero", "b", "c", &[]),
        node("Multinomial", "c", "y", &[]),
    ];
    let parts = [input("x", FLOAT, "2,2"), nodes.concat(), node("Relu", "x", "before", &[]), output("y")];
    assert_mentions(&refusal(model(13, &parts).inference()), &["Multinomial (2 nodes)", "MaxRoiPool (1 node)"]);
    assert_eq!(
        run(model(13, &parts).inference().output("before"), &[("x", &[-1f32, 2.0, -3.0, 4.0])]),
        [0.0, 2.0, 0.0, 4.0]
    );
    let lone = model(13, &[input("x", FLOAT, "2"), node("NonZero", "x", "y", &[]), output("y")]);
    assert_mentions(&refusal(lone.inference().value("x", [1f32, 0.0])), &["NonZero", "depends on the data"]);
}

#[test]
fn functions_take_their_callers_attributes() {
    let main = file(16, &[input("x", FLOAT, "2"), node("Outer", "x", "y", &[float("slope", 0.5)]), output("y")]);
    let outer = function("Outer", "a", "b", node("Inner", "a", "b", &[reference("factor", "slope")]));
    let inner = function("Inner", "x", "y", node("LeakyRelu", "x", "y", &[reference("alpha", "factor")]));
    assert_eq!(
        run(
            Model::from_bytes([main.clone(), outer.clone(), inner].concat()).unwrap().inference(),
            &[("x", &[-4f32, 3.0])]
        ),
        [-2.0, 3.0]
    );
    let endless = function("Inner", "x", "y", node("Outer", "x", "y", &[reference("slope", "factor")]));
    assert_mentions(
        &refusal(Model::from_bytes([main, outer, endless].concat()).unwrap().inference()),
        &["limit of 16"],
    );
}

#[test]
fn a_branch_that_is_not_taken_cannot_fail() {
    let branches =
        [body("then_branch", &[node("Div", "a,b", "c", &[]), output("c")]), body("else_branch", &[output("a")])];
    let inputs = [input("a", INT64, ""), input("b", INT64, ""), node("Cast", "b", "test", &[int("to", BOOL)])].concat();
    let model = model(16, &[inputs, node("If", "test", "y", &branches), output("y")]);
    assert_eq!([2i64, 0].map(|b| run(model.inference(), &[("a", &[8]), ("b", &[b])])), [[4], [8]]);
}

#[test]
fn a_loop_is_compiled_once_and_may_stop_early() {
    let steps =
        [node("Add", "x,x", "twice", &[]), node("Less", "twice,limit", "again", &[]), output("again"), output("twice")];
    let inner = [input("i", INT64, ""), input("go", BOOL, ""), input("x", FLOAT, ""), steps.concat()];
    let looping = |count| {
        let constants =
            [integers("count", &[], &[count]), tensor("yes", BOOL, &[], number(5, 1)), floats("limit", &[], &[100.0])]
                .concat();
        model(
            16,
            &[
                input("first", FLOAT, ""),
                constants,
                node("Loop", "count,yes,first", "y", &[body("body", &inner)]),
                output("y"),
            ],
        )
    };
    assert_eq!([3, 50].map(|count| run(looping(count).inference(), &[("first", &[3f32])])), [[24.0], [192.0]]);
    assert_eq!(start(&looping(50)).to_string().lines().count(), start(&looping(5000)).to_string().lines().count());
}

#[test]
fn a_loop_whose_state_grows_is_unrolled() {
    let steps = [node("SequenceInsert", "list,x", "longer", &[]), output("go"), output("longer")].concat();
    let inner = body("body", &[input("i", INT64, ""), input("go", BOOL, ""), input("list", 0, ""), steps]);
    let nodes = [
        node("SequenceEmpty", "", "none", &[]),
        node("Loop", "count,,none", "all", &[inner]),
        node("ConcatFromSequence", "all", "y", &[int("axis", 0)]),
    ];
    let looping = |count| {
        model(16, &[input("x", FLOAT, "2"), integers("count", &[], &[count]), nodes.concat(), output("y")]).inference()
    };
    assert_eq!(run(looping(3), &[("x", &[1f32, 2.0])]), [1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
    assert_mentions(&refusal(looping(i64::MAX)), &["limit of 200000 nodes"]);
}
