//! What a profile says about operations and copies. The times themselves are never asserted.

use tilewright::Profile;
use tilewright::prelude::*;

use crate::harness::*;

/// The profile of one run of `step`.
fn profile_of(graph: &Graph, step: Step) -> Profile {
    let program = graph.program("main", step);
    let mut session = graph.compile_with(&Options::new().threads(2).profile(true)).unwrap();
    session.run(&program, ()).unwrap();
    session.profile().unwrap()
}

fn noise<S: Shape>(graph: &Graph, name: &str) -> Tensor<f32, S> {
    graph.variable(name, Init::uniform(0.1))
}

/// The rows of the table that has this heading.
fn rows<'a>(text: &'a str, heading: &str) -> Vec<&'a str> {
    text.lines().skip_while(|line| !line.contains(heading)).skip(1).take_while(|line| !line.is_empty()).collect()
}

fn number(row: &str, column: usize) -> f64 {
    row.split_whitespace().nth(column).unwrap().trim_end_matches('%').parse().unwrap()
}

#[test]
fn totals_come_first_and_largest_first() {
    let graph = Graph::new();
    let x = noise::<Shape![100, 200]>(&graph, "x");
    let w = noise::<Shape![200, 50]>(&graph, "w");
    let line = line!() + 1;
    let (y, step) = graph.fwd(|| x.matmul(w).softmax::<1>());
    let ((), update) = graph.fwd(|| x.assign(x * 0.5));
    let profile = profile_of(&graph, sequence![repeat(50, sequence![step, update]), download(y)]);
    let text = profile.to_string();

    let headings = ["by kind of operation", "by source", "why data are copied", "compute ms", "  operation\n"];
    assert!(headings.map(|heading| text.find(heading).expect(heading)).is_sorted(), "{text}");
    for heading in ["by kind of operation", "by source"] {
        let rows = rows(&text, heading);
        assert!(rows.is_sorted_by(|a, b| number(a, 0) >= number(b, 0)), "{text}");
        assert!((rows.iter().map(|row| number(row, 1)).sum::<f64>() - 100.0).abs() < 0.5, "{text}");
    }
    let kinds = rows(&text, "by kind of operation").join("\n");
    assert_mentions(&kinds, &["matmul [100,200], [200,50] → [100,50]", "softmax [100,50]", "elementwise: mul"]);
    assert_mentions(&rows(&text, "by source").join("\n"), &[&format!("tests/suite/profile.rs:{line} ")]);

    // 50 products of 2 million operations each.
    let matmul = kinds.lines().find(|row| row.contains("matmul")).unwrap();
    assert!((number(matmul, 3) - 100.0 / number(matmul, 0)).abs() <= 0.05 + 0.01 * number(matmul, 3), "{text}");
    assert_mentions(&profile.html(), &["by kind of operation", "why data are copied", "[100,200], [200,50]"]);
}

#[test]
fn products_are_counted_in_every_pass_and_every_step_of_a_loop() {
    let assert_counts = |graph: &Graph, step: Step, operations: f64| {
        let text = profile_of(graph, step).to_string();
        assert_mentions(&text, &[&format!("with {:.3} GFLOP", operations / 1e9)]);
    };

    let graph = Graph::new();
    let conv: Conv2d<32, 48, 3> = graph.module("conv");
    let x = noise::<Shape![4, 32, 20, 20]>(&graph, "x");
    let (gradients, step) = graph.fwd(|| {
        let y: Tensor<f32, Shape![4, 48, 20, 20]> = conv.forward(x);
        let gradients = (y * y).sum_all().backward((&conv, x));
        sequence![download(gradients.of(x)), download(gradients.of(conv.weight()))]
    });
    assert_counts(&graph, sequence![step, gradients], 3.0 * 2.0 * f64::from(4 * 48 * 20 * 20 * 32 * 9));

    // A causal attention of 256 positions has 256 × 257 / 2 scores in each head, each with two products of 32 terms.
    let graph = Graph::new();
    let x = noise::<Shape![2, 4, 256, 32]>(&graph, "x");
    let (y, step) = graph.fwd(|| Attention::new().causal().apply(x, x, x));
    assert_counts(&graph, sequence![step, download(y)], 2.0 * f64::from(2 * 4 * (256 * 257 / 2) * 2 * 32));

    // Many rows are split among tiles that need no barrier, and one row is not.
    for batch in [1, 64] {
        let graph = Graph::new();
        let gru: Gru<40, 128> = graph.module("gru");
        let x = graph.variable_with_shape::<f32>("x", &[100, batch, 40], Init::uniform(1.0));
        let (y, step) = graph.fwd(|| gru.forward_any(x));
        assert_counts(&graph, sequence![step, download(y)], 2.0 * (100 * batch * (40 + 128) * 3 * 128) as f64);
    }
}

#[test]
fn each_copy_has_its_reason() {
    let graph = Graph::new();
    let conv: Conv2d<8, 8, 1> = graph.module("conv");
    let x = noise::<Shape![2, 8, 6, 6]>(&graph, "x");
    let matrix = noise::<Shape![12, 20]>(&graph, "matrix");
    let (downloads, step) = graph.fwd(|| {
        let image: Tensor<f32, Shape![2, 8, 6, 6]> = conv.forward(x);
        let flat = matrix.transpose().reshape::<Shape![240]>().exp();
        let narrow = matrix.cast::<bf16>();
        let row = matrix.at::<0>(1);
        matrix.assign(matrix * 2.0);
        sequence![download(image), download(flat), download(narrow), download(row)]
    });
    let profile = profile_of(&graph, sequence![step, downloads]);
    let text = format!("{profile:#}");
    let reasons = [
        "pack (hoisted): conv needs its weights packed",
        "copy: a download is row-major, but the tensor is kept in channels-last",
        "copy: reshape needs row-major, not column-major",
        "copy: the program casts f32 to bf16",
        "copy: a view is kept for a later step or for the host",
    ];
    assert_mentions(&rows(&text, "why data are copied").join("\n"), &reasons);
    assert_mentions(&profile.trace(), &["reshape needs row-major, not column-major"]);
}

#[test]
fn the_text_is_short_unless_everything_is_asked_for() {
    let graph = Graph::new();
    let (downloads, step) = graph.fwd(|| {
        let exponential = |size: usize| {
            download(graph.variable_with_shape::<f32>(&format!("x{size}"), &[size], Init::uniform(1.0)).exp())
        };
        Step::sequence((1..=100).map(exponential))
    });
    let profile = profile_of(&graph, sequence![step, downloads]);
    let short = profile.to_string();
    assert!(short.lines().count() < 70 && short.contains("(80 more)"), "{short}");
    assert_eq!(rows(&format!("{profile:#}"), "  operation").len(), 100);
}
