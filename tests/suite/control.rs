//! The steps `if_else`, `while_loop` and `call`.

use tilewright::prelude::*;

use crate::harness::*;

#[test]
fn collatz_takes_branches_in_a_loop() {
    let graph = Graph::new();
    let [n, count] = ["n", "count"].map(|name| graph.state::<i64, ()>(name, Init::zeros()));
    let [halve, triple] = [n / 2i64, n * 3i64 + 1i64].map(|next| graph.update(|| n.assign(next)));
    let body =
        sequence![if_else((n / 2i64 * 2i64).equal(n), halve, triple), graph.update(|| count.assign(count + 1i64))];
    let program = graph.program("collatz", while_loop(n.not_equal(1i64), body));
    let mut session = graph.compile().unwrap();
    for (start, steps) in [(1, 0), (27, 111)] {
        session.write(n, start).and_then(|()| session.run(&program, ())).unwrap();
        assert_eq!(session.read(count).unwrap(), steps);
    }
}

#[test]
fn what_only_one_branch_computes_cannot_be_used() {
    let graph = Graph::new();
    let test = graph.input::<bool, ()>("test");
    let (y, step) = graph.fwd(|| test.cast::<f32>() + 1.0);
    let [one, both] = [sequence![], step.clone()]
        .map(|other| graph.program("p", sequence![upload(test), if_else(test, step.clone(), other), download(y)]));
    let mut session = graph.compile().unwrap();
    session.write(test, false).unwrap();
    assert_mentions(&session.run(&one, ()).unwrap_err().to_string(), &["no earlier step has surely"]);
    session.run(&both, ()).unwrap();
    assert_eq!(session.read(y).unwrap(), 1.0);
    let wide =
        compile_error(|graph| _ = graph.program("p", while_loop(graph.input::<bool, Shape![2]>("x"), sequence![])));
    assert_mentions(&wide, &["one element", "bool [2]"]);
}

#[test]
fn a_function_has_one_body_and_each_call_its_own_result() {
    let graph = Graph::new();
    let function = graph.function("square", |(x, bias): (Tensor![f32; 2, 2], Tensor![f32])| x.matmul(x) + bias);
    let x = graph.constant([1.0, 2.0, 3.0, 4.0]);
    let one = graph.constant([1.0]);
    let (y, first) = function.call((x, one));
    let (z, second) = function.call((y.transpose(), one - one));
    let program = graph.program("twice", sequence![first, second, download(y), download(z)]);
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    assert_eq!(session.read(y).unwrap(), [8.0, 11.0, 16.0, 23.0]);
    assert_eq!(session.read(z).unwrap(), [240.0, 496.0, 341.0, 705.0]);
    assert_eq!(session.compiled().executable_json().matches("\"name\":\"matmul").count(), 1);
}

#[test]
fn no_gradient_stops_at_a_call_unnoticed() {
    type Scalar = Tensor![f32];
    let through = |call: &dyn Fn(&Graph, Scalar) -> Scalar| {
        compile_error(|graph| {
            let x = graph.variable("x", Init::zeros());
            let _ = (call(graph, x) + x).backward(x);
        })
    };
    assert_mentions(
        &through(&|graph, x| graph.function("f", |x: Tensor![f32]| x * 2.0).call(x).0),
        &["call of a function", "no derivative"],
    );
    assert_mentions(
        &through(&|graph, x| graph.fwd(|| HostFunction::new("f").call(x)).0),
        &["host function `f`", "no derivative"],
    );
}

#[test]
fn an_argument_is_computed_once_before_the_body() {
    let graph = Graph::new();
    let index = graph.state::<u32, Shape![1]>("index", [0]);
    let table = graph.constant::<f32, Shape![2]>([5.0, 7.0]);
    let function = graph.function("next", |x: Tensor![f32; 1]| {
        index.assign(index + 1u32);
        x * 2.0
    });
    let (y, step) = function.call(table.gather::<0, _>(index));
    let program = graph.program("both", sequence![repeat(2, step), download(y)]);
    let mut session = graph.compile().unwrap();
    session.run(&program, ()).unwrap();
    assert_eq!(session.read(y).unwrap(), [14.0]);
}
