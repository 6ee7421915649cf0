//! The compiled gradient of an element codelet, against the interpreter's reverse mode on the same body.

use tilewright::prelude::*;

use crate::harness::{assert_alike, every_isa};

type Row = Tensor<f32, AnyShape>;

fn compare(name: &str, generated: fn(Row, Row) -> Row, reverse: fn(Row, Row) -> Row) {
    let values = [-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 3.0];
    let (a, b): (Vec<f32>, Vec<f32>) = values.iter().flat_map(|&a| values.map(|b| (a, b))).unzip();
    let graph = Graph::new();
    let inputs = [("a", a), ("b", b)].map(|(name, values)| graph.variable_with_shape(name, &[values.len()], values));
    let gradients = [generated, reverse].map(|apply| {
        let all = (apply(inputs[0], inputs[1]) * 0.7).sum_all().backward(inputs);
        inputs.map(|input| all.of(input))
    });
    let program = graph.program("run", Step::sequence(gradients.as_flattened().iter().copied().map(download)));
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        assert!(
            session.compiled().graph_after("prune").unwrap().contains(&format!("{name} gradient")),
            "{name} is not compiled"
        );
        session.run(&program, ()).unwrap();
        let [got, expected] =
            gradients.map(|pair| pair.map(|gradient| session.read(gradient).unwrap().to_vec()).concat());
        assert_alike(name, &got, &expected);
    }
}

/// A call of which one result has no gradient is left to reverse mode.
macro_rules! compare {
    ($($name:ident |$a:ident, $b:ident| $body:expr;)*) => {$({
        #[codelet]
        fn $name($a: f32, $b: f32) -> f32 {
            $body
        }

        #[codelet]
        fn pair(a: f32, b: f32) -> (f32, f32) {
            ($name(a, b), a)
        }

        compare(stringify!($name), $name, |a, b| pair(a, b).0);
    })*};
}

#[test]
fn forward_mode_agrees_with_reverse_mode() {
    compare! {
        smooth |a, b| (a.sin() * b.cos() - a.tanh().exp()).mul_add((a * b).sigmoid(), -b.erf() / (2.0 + a.atan()));
        logarithms |a, b| if a > 0.0 { a.ln() * b + a.log2() * (a + b * b).ln_1p() } else { a * b };
        untaken |a, b| (if a > 0.0 { a } else { 0.0 }).sqrt() * b + (if b > 0.0 { b.sqrt() } else { a * a });
        kinks |a, b| a.relu().sqrt() + b.abs().sqrt() * a + (a * b).clamp(-1.0, 2.0);
        extremes |a, b| a.max(b) * a.min(0.5) + a.maximum(b) * 3.0 + b.minimum(a) * b;
        powers |a, b| if a > 0.0 { a.powf(b) } else { a.powf(2.0) * b + b.powf(0.0) };
        steps |a, b| a * b.floor() + b * a.round_ties_even() + (a * b).detach() * a;
    }
}

#[codelet]
fn polar(x: f32, y: f32) -> (f32, f32) {
    let square = x * x + y * y;
    (if square > 0.0 { square.sqrt() } else { 0.0 }, if x > 0.0 { (y / x).atan() } else { y })
}

#[test]
fn several_results_add_their_gradients() {
    let together = |x, y| {
        let (radius, angle): (Row, Row) = polar(x, y);
        radius * 2.0 + angle
    };
    compare("polar", together, |x, y| polar(x, y).0 * 2.0 + polar(x, y).1);
}
