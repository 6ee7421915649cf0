//! `If` and `Loop`: what is not taken can neither fail nor reach a gradient.

use std::path::Path;

use tilewright::onnx::{self, Model};
use tilewright::prelude::*;
use tilewright::{Compiled, ErrorKind, Isa, Optimisation};

use super::builder::*;
use crate::harness::{Any, assert_close, assert_mentions, compile_error, every_isa, ramp, test_file, widen};
use crate::reference::Random;

/// `y = If(condition)`, whose branches both call their result `r`.
fn choose(condition: &str, then: Bytes, otherwise: Bytes) -> Bytes {
    node(
        "If",
        condition,
        "y",
        &[body("then_branch", &[then, output("r")]), body("else_branch", &[otherwise, output("r")])],
    )
}

/// A `Loop` whose body takes `i` and the state `s`, and gives `again` and `next`.
fn repeat(inputs: &str, result: &str, step: Bytes) -> Bytes {
    let ports = [input("i", INT64, ""), input("go", BOOL, ""), input("s", FLOAT, ""), output("again"), output("next")];
    node("Loop", inputs, result, &[body("body", &[ports.concat(), step])])
}

fn least(of: &str, result: &str) -> Bytes {
    node("ReduceMin", of, result, &[int("keepdims", 0)])
}

/// Programs that are compiled without the elements of any input.
fn sessions(model: &Model) -> impl Iterator<Item = Session> {
    let plain = [Optimisation::Hoisting, Optimisation::BarrierRemoval, Optimisation::MemoryReuse, Optimisation::Fusion];
    let options = every_isa().chain(plain.map(|off| Options::new().without(off)));
    options.map(|options| model.inference().build(&options).unwrap().start().unwrap())
}

#[track_caller]
fn assert_gradients(model: &Model, inputs: &[Given<'_>], expected: &[&[f64]]) {
    for options in every_isa() {
        let results = differentiate(model.network().unwrap(), inputs, inputs.len(), 0.0, &options);
        assert_eq!(results.len(), expected.len());
        for (index, (got, expected)) in results.iter().zip(expected).enumerate() {
            assert_close(&format!("result {index}"), &widen(got), expected, 1e-5);
        }
    }
}

/// `If(min x > 0, w sqrt x, 2 x)`.
fn guarded_root() -> Model {
    let test = [scalar("zero", 0.0), least("x", "low"), nodes(&["test = Greater low,zero"])].concat();
    let branches = choose("test", nodes(&["root = Sqrt x", "r = Mul root,w"]), nodes(&["r = Add x,x"]));
    model(16, &[input("x", FLOAT, "2"), input("w", FLOAT, "2"), test, branches, output("y")])
}

#[test]
fn the_branch_not_taken_does_not_reach_a_gradient() {
    let at = |x, expected| assert_gradients(&guarded_root(), &[("x", &[2], x), ("w", &[2], &[3.0, 5.0])], expected);
    at(&[-1.0, 4.0], &[&[-2.0, 8.0], &[2.0, 2.0], &[0.0, 0.0]]);
    at(&[1.0, 4.0], &[&[3.0, 10.0], &[1.5, 1.25], &[1.0, 2.0]]);
}

#[test]
fn a_branch_has_a_second_derivative() {
    let second = |at: [f32; 2]| {
        crate::harness::evaluate(|graph| {
            let net = graph.add("", guarded_root().network().unwrap());
            let x: Tensor![f32; 2] = graph.variable("x", at);
            let y: Tensor![f32; 2] = net.forward((x, x));
            y.sum_all().backward(x).of(x).sum_all().backward(x).of(x)
        })
    };
    assert_close("that of x^1.5", &widen(&second([1.0, 4.0])), &[0.75, 0.375], 1e-6);
    assert_eq!(second([-1.0, 4.0]), [0.0, 0.0]);
}

/// `s = sqrt(s) - 1.5` while `s > 0`.
fn shrinking(inputs: &str) -> Model {
    let constants = [integers("five", &[], &[5]), bools("yes", &[], &[true]), scalar("zero", 0.0), scalar("c", 1.5)];
    let step = nodes(&["root = Sqrt s", "next = Sub root,c", "again = Greater next,zero"]);
    model(16, &[input("x", FLOAT, ""), constants.concat(), repeat(inputs, "y", step), output("y")])
}

#[test]
fn the_steps_after_a_stop_do_not_reach_a_gradient() {
    for inputs in ["five,yes,x", "five,,x"] {
        assert_gradients(&shrinking(inputs), &[("x", &[], &[1.0])], &[&[-0.5], &[0.5]]);
        // 30.25 → 4 → 0.5 → √0.5 - 1.5
        let root = 0.5f64.sqrt();
        assert_gradients(
            &shrinking(inputs),
            &[("x", &[], &[30.25])],
            &[&[root - 1.5], &[1.0 / (11.0 * 4.0 * 2.0 * root)]],
        );
    }
}

#[test]
fn a_loop_without_a_count_refuses_a_gradient_unless_constants_end_it() {
    let error = compile_error(|graph| {
        let x: Tensor![f32] = graph.input("x");
        _ = shrinking(",yes,x").network().unwrap().forward::<Tensor![f32]>(x).backward(x);
    });
    assert_mentions(&error, &["Loop", "no gradient", "count"]);

    let constants = [integers("two", &[], &[2]), bools("yes", &[], &[true])].concat();
    let doubling = repeat(",yes,x", "y", nodes(&["next = Add s,s", "again = Less i,two"]));
    let model = model(16, &[input("x", FLOAT, ""), constants, doubling, output("y")]);
    assert_gradients(&model, &[("x", &[], &[3.0])], &[&[24.0], &[8.0]]);
}

/// Adds 1 to `x` until it reaches `limit`.
fn counting(inputs: &str, more: Bytes) -> Model {
    let step = nodes(&["next = Add s,one", "again = Less next,limit"]);
    let ports = [input("x", FLOAT, ""), input("limit", FLOAT, ""), scalar("one", 1.0)].concat();
    model(16, &[ports, more, repeat(inputs, "y", step), output("y")])
}

fn count(session: &mut Session, from: f32, limit: f32) -> f32 {
    write(session, "x", &[from]);
    write(session, "limit", &[limit]);
    finish::<f32>(session).unwrap()[0]
}

#[test]
fn a_loop_without_a_cond_input_obeys_its_body() {
    for mut session in sessions(&counting("ten,,x", integers("ten", &[], &[10]))) {
        assert_eq!([3.0, 99.0, -1.0].map(|limit| count(&mut session, 0.0, limit)), [3.0, 10.0, 1.0]);
    }
    // With a scan output, the stop decides a size.
    let ports = [input("i", INT64, ""), input("go", BOOL, ""), output("again"), output("i")].concat();
    let stopping = node("Loop", "ten,", "y", &[body("body", &[ports, nodes(&["again = Less i,two"])])]);
    let model = model(16, &[integers("ten", &[], &[10]), integers("two", &[], &[2]), stopping, output("y")]);
    assert_eq!(run::<i64>(model.inference(), &[]), [0, 1, 2]);
}

#[test]
fn a_loop_with_only_a_condition_is_compiled_without_its_data() {
    let first = nodes(&["start = Less x,limit"]);
    for (inputs, more) in [(",start,x", Vec::new()), ("most,start,x", integers("most", &[], &[i64::MAX]))] {
        let model = counting(inputs, [first.clone(), more].concat());
        for mut session in sessions(&model) {
            assert_eq!([3.0, -1.0, 1000.0].map(|limit| count(&mut session, 0.0, limit)), [3.0, 0.0, 1000.0]);
        }
        let offered = model.inference().value("x", [0f32]).value("limit", [2f32]).build(&Options::new()).unwrap();
        assert_eq!(offered.programs()[0].inputs().len(), 2);
    }
}

#[test]
fn a_count_may_come_at_run_time() {
    for mut session in sessions(&counting("n,,x", input("n", INT64, ""))) {
        for (n, expected) in [(4i64, 4.0), (0, 0.0), (-3, 0.0), (100, 7.0)] {
            write(&mut session, "n", &[n]);
            assert_eq!(count(&mut session, 0.0, 7.0), expected);
        }
    }
}

#[test]
fn a_long_loop_that_constants_end_is_not_unrolled() {
    let constants = [integers("last", &[], &[49_999]), scalar("one", 1.0)].concat();
    let looping = repeat(",,x", "y", nodes(&["next = Add s,one", "again = Less i,last"]));
    assert_eq!(
        run(model(16, &[input("x", FLOAT, ""), constants, looping, output("y")]).inference(), &[("x", &[0f32])]),
        [5e4]
    );
}

#[test]
fn a_loop_that_cannot_end_is_refused() {
    let endless = repeat(",,x", "y", nodes(&["next = Neg s", "again = Identity go"]));
    assert_mentions(&refusal(model(16, &[input("x", FLOAT, ""), endless, output("y")]).inference()), &["always true"]);
}

#[test]
fn each_step_of_a_loop_draws_its_own_random_numbers() {
    let step = [
        node("RandomUniformLike", "s", "next", &[]),
        node("Equal", "next,s", "same", &[]),
        nodes(&["again = Not same"]),
    ];
    let ports = [input("i", INT64, ""), input("go", BOOL, ""), input("s", FLOAT, ""), input("steps", INT64, "")];
    let outputs = ["again", "next", "i"].map(output);
    let looping = |inputs| {
        let inner = body("body", &[ports.concat(), step.concat(), outputs.concat()]);
        let parts =
            [integers("nine", &[], &[9]), scalar("x", 2.0), node("Loop", inputs, "last,y", &[inner]), output("y")];
        model(16, &parts).inference()
    };
    // The loop would stop at a number that it had just drawn.
    assert_eq!(run::<i64>(looping("nine,,x,nine"), &[]), [8]);
    assert_mentions(&refusal(looping(",,x,nine")), &["random numbers", "count"]);
}

#[test]
fn a_branch_may_compute_its_shape_with_div_and_gather() {
    let halves = nodes(&[
        "shape = Shape x",
        "size = Gather shape,first",
        "half = Div size,two",
        "part = Slice x,first,half",
        "r = Tile part,two",
    ]);
    let constants = [integers("first", &[1], &[0]), integers("two", &[1], &[2])].concat();
    let ports = [input("x", FLOAT, "4"), input("flag", BOOL, "")].concat();
    for mut session in
        sessions(&model(16, &[ports, constants, choose("flag", halves, nodes(&["r = Neg x"])), output("y")]))
    {
        write(&mut session, "x", &ramp(4));
        for (flag, expected) in [(true, [1.0, 2.0, 1.0, 2.0]), (false, [-1.0, -2.0, -3.0, -4.0])] {
            write(&mut session, "flag", &[flag]);
            assert_eq!(finish::<f32>(&mut session).unwrap(), expected);
        }
    }
}

#[test]
fn an_invalid_branch_fails_only_if_it_is_taken() {
    let invalid = [integers("shape", &[1], &[3]), nodes(&["r = Reshape x,shape"])].concat();
    let gathers_nothing =
        [floats("none", &[0], &[]), integers("at", &[2], &[0, 0]), nodes(&["r = Gather none,at"])].concat();
    let valid = nodes(&["r = Neg x"]);
    for (failing, cause) in [(invalid, "Reshape"), (gathers_nothing, "0 rows")] {
        for fails_if in [true, false] {
            let [then, otherwise] = if fails_if { [&failing, &valid] } else { [&valid, &failing] }.map(Bytes::clone);
            let ports = [input("x", FLOAT, "2"), input("flag", BOOL, "")].concat();
            for mut session in sessions(&model(16, &[ports, choose("flag", then, otherwise), output("y")])) {
                write(&mut session, "x", &ramp(2));
                write(&mut session, "flag", &[fails_if]);
                let error = finish::<f32>(&mut session).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Input);
                assert_mentions(&error.to_string(), &[cause]);
                write(&mut session, "flag", &[!fails_if]);
                assert_eq!(finish::<f32>(&mut session).unwrap(), [-1.0, -2.0]);
            }
        }
    }
}

#[test]
fn what_compile_time_lacks_is_not_left_to_the_run() {
    let ports = [input("x", FLOAT, "2"), input("flag", BOOL, ""), input("shape", INT64, "1")].concat();
    let with = |then| model(16, &[ports.clone(), choose("flag", then, nodes(&["r = Neg x"])), output("y")]).inference();
    assert_mentions(&refusal(with(nodes(&["r = Reshape x,shape"]))), &["`shape`", "compile time"]);
    let longer = node("Concat", "x,x", "r", &[int("axis", 0)]);
    assert_mentions(&refusal(with(longer)), &["`flag`", "f32 [4]", "f32 [2]"]);
}

const ROWS: usize = 7;
const WIDTH: usize = 37;

/// A loop around a scan over the rows of `w`. Each step of that branches on its row, and one branch has a product.
fn nested(inputs: &str) -> Model {
    let weights =
        floats("m", &[WIDTH as i64; 2], &Vec::from_iter(Random(3).floats(WIDTH * WIDTH).iter().map(|x| x / 6.0)));
    let constants = [scalar("zero", 0.0), integers("ten", &[], &[10]), weights].concat();
    let inner = choose("test", nodes(&["p = MatMul h,m", "q = Add p,row", "r = Tanh q"]), nodes(&["r = Sub row,h"]));
    let cell = [
        [input("h", FLOAT, ""), input("row", FLOAT, ""), output("y")].concat(),
        node("ReduceSum", "row", "total", &[int("keepdims", 0)]),
        nodes(&["test = Greater total,zero"]),
        inner,
    ];
    let step = [
        node("Scan", "s,w", "next", &[body("body", &cell), int("num_scan_inputs", 1)]),
        node("Cast", "i", "turn", &[int("to", FLOAT)]),
        nodes(&["again = Less turn,last"]),
    ];
    let ports = [input("x", FLOAT, "7,37"), input("w", FLOAT, "5,37"), input("last", FLOAT, "")].concat();
    model(16, &[ports, constants, repeat(inputs, "y", step.concat()), output("y")])
}

/// What [`nested`] gives after so many turns of its loop.
fn nested_reference(x: &[f64], w: &[f64], turns: usize) -> Vec<f64> {
    let m = Vec::from_iter(Random(3).floats(WIDTH * WIDTH).iter().map(|x| f64::from(x / 6.0)));
    let step = |h: Vec<f64>, row: &[f64]| {
        let element = |at: usize| {
            let start = at / WIDTH * WIDTH;
            let column = at % WIDTH;
            let product: f64 = (0..WIDTH).map(|term| h[start + term] * m[term * WIDTH + column]).sum();
            if row.iter().sum::<f64>() > 0.0 { (product + row[column]).tanh() } else { row[column] - h[at] }
        };
        (0..h.len()).map(element).collect()
    };
    (0..turns).flat_map(|_| w.chunks(WIDTH)).fold(x.to_vec(), step)
}

fn nested_data() -> [Vec<f32>; 2] {
    let mut w = Random(2).floats(5 * WIDTH);
    // The rows take the two branches in turn.
    w.iter_mut()
        .enumerate()
        .for_each(|(at, weight)| *weight += if (at / WIDTH).is_multiple_of(2) { 0.4 } else { -0.4 });
    [Random(1).floats(ROWS * WIDTH), w]
}

#[track_caller]
fn check_nested(session: &mut Session) {
    let [x, w] = nested_data();
    write(session, "x", &x);
    write(session, "w", &w);
    for turns in [1, 4] {
        write(session, "last", &[turns as f32 - 1.0]);
        let expected = nested_reference(&widen(&x), &widen(&w), turns);
        assert_close("the state", &widen(&finish::<f32>(session).unwrap()), &expected, 2e-5);
    }
}

#[test]
fn branches_scans_and_loops_nest() {
    sessions(&nested(",,x")).for_each(|mut session| check_nested(&mut session));
}

#[test]
fn gradients_pass_through_nested_control_flow() {
    let [x, w] = nested_data();
    let total = |x: &[f64], w: &[f64]| nested_reference(x, w, 2).iter().sum::<f64>();
    let slopes = |of: &[f32], total: &dyn Fn(&[f64]) -> f64| {
        let moved = |at: usize, by: f64| {
            let mut point = widen(of);
            point[at] += by;
            total(&point)
        };
        Vec::from_iter((0..of.len()).step_by(11).map(|at| (moved(at, 1e-6) - moved(at, -1e-6)) / 2e-6))
    };
    let expected = [slopes(&x, &|x| total(x, &widen(&w))), slopes(&w, &|w| total(&widen(&x), w))];
    let inputs: [Given<'_>; 3] = [("x", &[ROWS, WIDTH], &x), ("w", &[5, WIDTH], &w), ("last", &[], &[1.0])];
    for options in every_isa() {
        let results = differentiate(nested("ten,,x").network().unwrap(), &inputs, 2, 0.0, &options);
        for (got, expected) in results[1..].iter().zip(&expected) {
            assert_close("a gradient", &Vec::from_iter(widen(got).into_iter().step_by(11)), expected, 1e-4);
        }
    }
}

#[test]
fn control_flow_is_exported() {
    let mut session = sessions(&nested(",,x")).next().unwrap();
    let main = session.compiled().program::<(), ()>("main").unwrap();
    check_nested(&mut sessions(&onnx::export(&mut session, &main).unwrap()).next().unwrap());

    super::export::check("control", &[2], |graph, x| {
        let [root, looping] = [guarded_root(), shrinking(",yes,x")].map(|model| model.network().unwrap().any_sizes());
        let picked: Any<f32> = graph.add("root", root).forward((x, x));
        graph.add("loop", looping).forward::<Any<f32>>((picked.abs() + 30.0).sum_all())
    });
}

/// The file stays as it is. With `WRITE_STORED_FILES` set, a missing one is written.
#[test]
fn a_stored_program_with_control_flow_opens() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1-control-flow.tw");
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !file.exists() {
        nested(",,x").inference().build(&Options::new().isa(Isa::Portable).tiles(2)).unwrap().save(&file).unwrap();
    }
    let stored = test_file("stored/program-1-control-flow.tw");
    check_nested(&mut Compiled::load_from(&stored[..], &Options::new().tiles(3)).unwrap().start().unwrap());
}
