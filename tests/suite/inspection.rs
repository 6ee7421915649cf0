//! Listings, the compiler's progress and switches, and profiles.

use std::sync::{Arc, Mutex};

use serde_json::Value;
use tilewright::Optimisation;
use tilewright::prelude::*;

use crate::harness::*;

const NAME: &str = "</title><script>\"a\\\u{1b}&amp;";

fn model() -> (Graph, Program, Tensor![f32]) {
    let graph = Graph::new();
    let net: (Conv1d<8, 16, 3>, Gru<16, 16>) = graph.module(NAME);
    let x = graph.variable::<f32, Shape![16, 8, 30]>("x", Init::uniform(1.0));
    let adam = Adam::new(&graph, 0.01);
    let (loss, step) = graph.fwd(|| {
        let y = net.1.forward(net.0.forward(x * 2.0).tanh().permute::<Shape![30, 16, 16]>(&[2, 0, 1]));
        let loss = (y * y).mean_all();
        adam.update(loss.backward(&net));
        loss
    });
    let program = graph.program(NAME, sequence![repeat(2, step.label(&format!("{NAME} step"))), download(loss)]);
    (graph, program, loss)
}

#[test]
fn each_optimisation_can_be_switched_off() {
    let (graph, program, loss) = model();
    let outcome = |options: Options| {
        let mut session = graph.compile_with(&options.threads(2)).unwrap();
        session.run(&program, ()).unwrap();
        (f64::from(session.read(loss).unwrap()), session.to_string())
    };
    let (expected, listing) = outcome(Options::new());
    for off in [
        Optimisation::Layouts,
        Optimisation::Fusion,
        Optimisation::Hoisting,
        Optimisation::BarrierRemoval,
        Optimisation::MemoryReuse,
    ] {
        let (got, other) = outcome(Options::new().without(off));
        assert_ne!(other, listing, "{off:?}");
        assert_close(&format!("{off:?}"), &[got], &[expected], if off == Optimisation::Layouts { 1e-5 } else { 0.0 });
    }
}

#[test]
fn progress_reaches_the_end_and_listings_parse() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (graph, ..) = model();
    let list = seen.clone();
    let compiled = graph
        .build(&Options::new().on_progress(move |progress| list.lock().unwrap().push(progress.fraction())))
        .unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen.len() == compiled.passes().len() && seen.is_sorted() && seen.last() == Some(&1.0));
    assert!(compiled.passes().iter().any(|pass| pass.pass() == "lower" && !pass.time().is_zero()));

    assert!(compiled.tensors().iter().any(|tensor| tensor.to_string() == "x: f32 [16, 8, 30]" && tensor.is_weight()));
    let [graph, executable]: [Value; 2] =
        [compiled.graph_json(), compiled.executable_json()].map(|text| serde_json::from_str(&text).unwrap());
    assert!(graph["programs"][0]["name"] == NAME && executable["programs"][0]["name"] == NAME);
    assert!(graph["operations"].as_array().unwrap().iter().any(|operation| operation["name"] == "conv"));
    for dot in [compiled.graph_dot(), compiled.executable_dot()] {
        assert_mentions(&dot, &["digraph", " -> ", "<script>\\\"a\\\\ &amp;amp;"]);
    }
}

#[test]
fn profiles_count_labels_and_keep_names_as_text() {
    let (graph, program, _) = model();
    let mut session = graph.compile_with(&Options::new().threads(2).profile(true)).unwrap();
    session.run(&program, ()).unwrap();
    session.label_runs(Some("later"));
    session.run(&program, ()).unwrap();
    let profile = session.profile().unwrap();
    let [all, later, steps] = [NAME, "later", &format!("{NAME} step")].map(|name| profile.time(name).unwrap());
    assert!(later < all && steps < all && profile.tile_times().len() == 16);

    let trace: Value = serde_json::from_str(&profile.trace()).unwrap();
    let count =
        |name: &str| trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).count();
    assert_eq!((count(NAME), count(&format!("{NAME} step"))), (2, 4));
    let page = profile.html();
    assert!(!page.contains("<script") && !profile.to_string().contains('\u{1b}'));
    assert_mentions(
        &page,
        &[
            "&lt;/title&gt;&lt;script&gt;",
            "<rect class=compute",
            "<rect class=exchange",
            "<rect class=waiting",
            "<rect class=buffer",
            "tests/suite/inspection.rs:",
        ],
    );

    session.reset_profile();
    let empty = session.profile().unwrap();
    assert!(empty.total().is_zero() && empty.time(NAME).is_none() && empty.html().contains("Nothing has run"));
}

#[test]
fn profiles_forecast_the_balance_and_the_exchange_on_more_cores() {
    let forecast = |columns: usize| {
        let graph = Graph::new();
        let x = graph.input_with_shape::<f32>("x", &[16, columns]);
        // Fifteen threads read the first one's row. With one column, one tile does everything.
        let (y, step) = graph.fwd(|| {
            let grown = x.exp();
            grown * grown.at::<0>(0)
        });
        let program = graph.program("forecast", sequence![upload(x), step, download(y)]);
        let mut session = graph.compile_with(&Options::new().threads(16).tiles(16).profile(true)).unwrap();
        session.write(x, vec![0.5; 16 * columns]).unwrap();
        session.run(&program, ()).unwrap();
        session.profile().unwrap().to_string()
    };
    assert_mentions(&forecast(100_000), &["on 16 cores: balance", "2 barriers, 6.0 MB exchanged"]);
    assert_mentions(&forecast(1), &["on 16 cores: balance 6%, 1 barriers, 0.0 MB exchanged"]);
}
