//! An operation that changes nothing still gives a tensor of its own.

use tilewright::prelude::*;

use crate::harness::{Any, assert_mentions};

type Operation = fn(Any<f32>) -> Any<f32>;

fn identities() -> Vec<(&'static str, Operation)> {
    vec![
        ("cast", |x| x.cast()),
        ("reshape", |x| x.reshape::<Shape![1, 1]>().fit()),
        ("reshape_to", |x| x.reshape_to(&[1, 1])),
        ("flatten", |x| x.flatten::<Const<1>>()),
        ("broadcast", |x| x.broadcast_to(&[1, 1])),
        ("permute", |x| x.permute(&[0, 1])),
        ("swap_axes", |x| x.swap_axes::<1, 1>()),
        ("slice", |x| x.slice::<0, 1>(0)),
        ("pad", |x| x.pad::<0, 0, 0>()),
        ("shift", |x| x.shift::<0>(0)),
        ("roll", |x| x.roll::<0>(1)),
        ("with_slice", |x| x.full_like(0.0).with_slice::<0>(0, x)),
        ("concat", |x| Tensor::concat_all(&[x], 0)),
        ("dropout of 0", |x| x.dropout(0.0, Mode::Train)),
        ("dropout in inference", |x| x.dropout(0.5, Mode::Infer)),
        ("a sum of one", |x| [x].into_iter().sum()),
        ("a gradient that is its seed", |x| {
            let leaf = Tensor::<f32, Shape![1, 1]>::constant([0.0]).fit::<AnyShape>();
            (leaf + 1.0).backward_with(x, leaf).of(leaf)
        }),
    ]
}

#[test]
fn a_result_keeps_its_value_when_its_operand_changes() {
    for (name, identity) in identities() {
        let graph = Graph::new();
        let input = graph.input_with_shape::<f32>("input", &[1, 1]);
        let variable = graph.variable_with_shape::<f32>("variable", &[1, 1], [0.0]);
        let (of_another_step, compute) = graph.fwd(|| input * 1.0);
        let of_no_step = input * 1.0;
        let (results, step) = graph.fwd(|| [input, variable, of_another_step, of_no_step].map(identity));
        let change = sequence![upload(input), compute, graph.update(|| variable.assign(input))];
        let first = graph.program("first", sequence![change, step]);
        let second = graph.program("second", sequence![change, Step::sequence(results.map(download))]);
        let mut session = graph.compile().unwrap();
        for (value, program) in [(1.0, &first), (2.0, &second)] {
            session.write(input, [value]).unwrap();
            session.run(program, ()).unwrap();
        }
        assert_eq!(results.map(|result| session.read(result).unwrap()[0]), [1.0; 4], "{name}");
    }
}

#[test]
fn an_input_that_is_cast_to_its_own_type_still_has_a_gradient() {
    #[program]
    fn slope(x: Tensor![f32]) -> Tensor![f32] {
        let x = x.cast::<f32>();
        (x * x).backward(x).of(x)
    }
    let graph = Graph::new();
    let slope = slope(&graph);
    assert_eq!(graph.compile().unwrap().run(&slope, 3.0).unwrap(), 6.0);
}

#[test]
fn an_input_that_a_gradient_reads_through_a_view_may_not_change() {
    let views: [Operation; 2] = [|x| x.cast(), |x| x.transpose()];
    for view in views {
        let graph = Graph::new();
        let x = graph.input_with_shape::<f32>("x", &[2, 2]);
        let weight = graph.variable_with_shape("weight", &[2, 2], [1.0; 4]);
        let (loss, fwd) = graph.fwd(|| (view(x) * weight).sum_all());
        let (gradients, bwd) = graph.bwd(loss, graph.constant([1.0]), weight);
        let program = graph.program("stale", sequence![upload(x), fwd, upload(x), bwd, download(gradients.of(weight))]);
        let mut session = graph.compile().unwrap();
        session.write(x, [1.0; 4]).unwrap();
        assert_mentions(&session.run(&program, ()).unwrap_err().to_string(), &["`x`", "changes in between"]);
    }
}
