//! Faults of differentiation that other libraries have had.

use tilewright::prelude::*;

use crate::harness::{assert_close, assert_mentions, compile_error, evaluate, ramp, widen};

#[test]
fn both_operands_broadcast() {
    let gradients = |g: &Graph| {
        let w = g.variable_with_shape("w", &[3, 1], [1.0f32; 3]);
        let b = g.variable_with_shape("b", &[1, 3], ramp(3));
        let gradients = (g.constant_with_shape(&[2, 3], ramp(6)).matmul(w) + b).sum_all().backward((w, b));
        Tensor::concat_all(&[gradients.of(w).transpose(), gradients.of(b)], 1)
    };
    assert_eq!(evaluate(gradients), [15.0, 21.0, 27.0, 2.0, 2.0, 2.0]);
}

#[test]
fn tied_maxima() {
    let x = |g: &Graph| g.variable::<f32, Shape![1, 1, 2, 2]>("x", [1.0, 2.0, 2.0, 2.0]);
    let of_reduction = |g: &Graph| {
        let x = x(g);
        x.max_all().backward(x).of(x)
    };
    assert_eq!(evaluate(of_reduction), [0.0, 1.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0]);
    let of_pooling = |g: &Graph| {
        let x = x(g);
        x.max_pool::<2>().sum_all().backward(x).of(x)
    };
    assert_eq!(evaluate(of_pooling), [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn a_fused_norm_keeps_its_gradient() {
    let gradient = |g: &Graph| {
        let x: Tensor![f32; 3] = g.variable("x", [1.0, 2.0, 4.0]);
        let centred = x - x.mean_along::<0>();
        let normalised = centred / ((centred * centred).mean_along::<0>() + 1e-5).sqrt();
        normalised.at::<0>(0).backward(x).of(x)
    };
    assert_close("dx", &widen(&evaluate(gradient)), &[0.22908, -0.34362, 0.11454], 2e-5);
}

#[test]
fn a_gradient_has_a_gradient() {
    let second = |g: &Graph| {
        let x: Tensor![f32; 2] = g.variable("x", [1.0, 3.0]);
        let first = (x * x * x).sum_all().backward(x).of(x);
        first.sum_all().backward(x).of(x)
    };
    assert_eq!(evaluate(second), [6.0, 18.0]);
}

#[test]
fn what_is_detached_or_unused_gets_zero() {
    let gradients = |g: &Graph| {
        let x: Tensor![f32; 1] = g.variable("x", [3.0]);
        let unused: Tensor![f32; 1] = g.variable("unused", [1.0]);
        let gradients = (x * x.detach()).sum_all().backward((x, unused));
        Tensor::concat_all(&[gradients.of(x), gradients.of(unused)], 0)
    };
    assert_eq!(evaluate(gradients), [3.0, 0.0]);
}

#[test]
fn a_gradient_is_never_cut_silently() {
    #[codelet]
    fn opaque(x: &[f32], y: &mut [f32]) {
        y.copy_from_slice(x);
    }
    type Pair = Tensor![f32; 2];
    let failure = |loss: fn(&Graph, Pair) -> Pair| {
        compile_error(|g| {
            let w = g.variable("w", [1.0, 2.0]);
            let _ = g.fwd(|| loss(g, w).sum_all().backward(w));
        })
    };
    assert_mentions(&failure(|_, w| opaque::rows(w)), &["`opaque`", "no derivative", "gradients.rs"]);
    assert_mentions(&failure(|_, w| w.detach()), &["depends on none"]);
    let through_a_variable = |g: &Graph, w: Tensor![f32; 2]| {
        let cache: Tensor![f32; 2] = g.variable("cache", Init::zeros());
        cache.assign(w * 2.0);
        cache * w
    };
    assert_mentions(&failure(through_a_variable), &["would stop at `cache`"]);
    let after_an_update = |_: &Graph, w: Tensor![f32; 2]| {
        let square = w * w;
        w.assign(Tensor::zeros());
        square
    };
    assert_mentions(&failure(after_an_update), &["needs `w` as it was"]);
}

#[test]
fn a_view_of_a_variable_keeps_its_contents_for_the_gradient() {
    let gradient = |g: &Graph| {
        let v: Tensor![f32; 2] = g.variable("v", [1.0, 2.0]);
        let w: Tensor![f32; 2, 1] = g.variable("w", [1.0, 1.0]);
        let old = v.reshape::<Shape![1, 2]>();
        v.assign(v * 100.0);
        old.matmul(w).sum_all().backward(w).of(w)
    };
    assert_eq!(evaluate(gradient), [1.0, 2.0]);
}

#[test]
fn a_variable_may_not_change_between_forward_and_backward_steps() {
    let graph = Graph::new();
    let w: Tensor![f32] = graph.variable("w", [3.0]);
    let (square, fwd) = graph.fwd(|| w * w);
    let (gradients, bwd) = graph.bwd(square, graph.constant([1.0]), w);
    let gradient = gradients.of(w);
    let update = graph.update(|| w.assign(w * 100.0));
    let wrong = graph.program("wrong", sequence![fwd, update, bwd, download(gradient)]);
    let forward = graph.program("forward", fwd);
    let backward = graph.program("backward", sequence![bwd, download(gradient)]);
    let mut session = graph.compile().unwrap();
    assert_mentions(&session.run(&wrong, ()).unwrap_err().to_string(), &["`wrong`", "`w`", "changes in between"]);
    session.run(&forward, ()).unwrap();
    session.run(&backward, ()).unwrap();
    assert_eq!(session.read(gradient).unwrap(), 6.0);
    session.write(w, 4.0).unwrap();
    assert_mentions(&session.run(&backward, ()).unwrap_err().to_string(), &["`backward`", "`w`"]);
}

#[test]
fn whatever_may_change_between_fwd_and_bwd_is_refused() {
    let graph = Graph::new();
    let w = graph.variable::<f32, ()>("w", [3.0]);
    let x = graph.input::<f32, ()>("x");
    let test = graph.state::<bool, ()>("test", [false]);
    let (shifted, shift) = graph.fwd(|| w + 1.0);
    let (y, fwd) = graph.fwd(|| (w * w * x * shifted).sin());
    let (gradients, bwd) = graph.bwd(y, graph.constant([1.0]), w);
    let update = graph.update(|| w.assign(w + 1.0));
    let start = sequence![upload(x), shift, fwd];
    let bwd = sequence![bwd, download(gradients.of(w))];
    let cases = [
        (sequence![upload(x), bwd], Some("`x`")),
        (sequence![shift, bwd], Some("the result of add")),
        (sequence![update, if_else(test, fwd.clone(), sequence![]), bwd], Some("`w`")),
        (while_loop(test, sequence![bwd, update]), Some("`w`")),
        (if_else(test, update.clone(), bwd.clone()), None),
    ];
    let programs = cases.map(|(rest, fault)| (graph.program("case", sequence![start, rest]), fault));
    let mut session = graph.compile().unwrap();
    session.write(x, 1.0).unwrap();
    for (program, fault) in programs {
        match fault {
            Some(name) => {
                assert_mentions(&session.run(&program, ()).unwrap_err().to_string(), &[name, "changes in between"])
            }
            None => session.run(&program, ()).unwrap(),
        }
    }
}
