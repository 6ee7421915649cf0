//! Predictors under many threads, and calls that fail or are cancelled.

use std::thread;
use std::time::{Duration, Instant};

use tilewright::prelude::*;
use tilewright::{Cancel, ErrorKind, Inputs, Predictor, RunOptions};

use crate::harness::{assert_mentions, ramp};

dim!(Tokens);

type Net = (Embedding<50, 64>, Linear<64, 200>);

#[program]
fn embed(net: &Net, tokens: Tokens, ids: Tensor![u32; Tokens]) -> Tensor![f32; Tokens, 200] {
    net.1.forward(net.0.forward(ids)).softmax::<1>().named("scores")
}

fn embedder(options: &Options) -> Predictor {
    let graph = Graph::new();
    let net: Net = graph.module("net");
    let embed = graph.for_any_size(Tokens(1), move |graph, tokens| embed(graph, &net, tokens));
    graph.compile_with(options).unwrap().predictor(&embed).unwrap()
}

fn scores(predictor: &Predictor, ids: &[u32]) -> Result<Vec<f32>> {
    let outputs = predictor.run(&Inputs::new().with("ids", [ids.len()], ids))?;
    Ok(outputs.get("scores")?.0.to_vec())
}

#[test]
fn results_depend_on_neither_threads_nor_other_calls_nor_the_cache() {
    let requests = Vec::from_iter([1, 2, 3, 17, 64, 301].map(|count| Vec::from_iter((0..count).map(|id| id * 7 % 50))));
    let alone = Vec::from_iter(requests.iter().map(|ids| scores(&embedder(&Options::new().threads(1)), ids).unwrap()));
    for options in [Options::new(), Options::new().threads(3), Options::new().plan_cache(0)] {
        let predictor = embedder(&options);
        thread::scope(|scope| {
            for caller in 0..8 {
                let (predictor, requests, alone) = (predictor.clone(), &requests, &alone);
                scope.spawn(move || {
                    for round in 0..30 {
                        let index = (caller * 5 + round * (caller + 1)) % requests.len();
                        if (round + caller) % 4 == 0 {
                            let bad = [&requests[index][..], &[50]].concat();
                            assert_mentions(&scores(&predictor, &bad).unwrap_err().to_string(), &["50"]);
                        }
                        assert_eq!(scores(&predictor, &requests[index]).unwrap(), alone[index]);
                    }
                });
            }
        });
    }
}

#[test]
fn mistakes_in_a_request_are_named() {
    let predictor = embedder(&Options::new());
    let refusal = |inputs: Inputs<'_>| predictor.run(&inputs).unwrap_err().to_string();
    assert_mentions(&refusal(Inputs::new().with("ids", [3], &[1u32, 2])), &["`ids`", "[3]", "2 were given"]);
    assert_mentions(&refusal(Inputs::new().with("ids", [1], &[1i64])), &["`ids` must be u32 [1]", "i64"]);
    assert_mentions(&refusal(Inputs::new().with("ids", [1], &[1u32]).with("id", [1], &[1u32])), &["no input `id`"]);
    let outputs = predictor.run(&Inputs::new().with("ids", [1], &[1u32])).unwrap();
    assert_mentions(&outputs.get::<f32>("score").unwrap_err().to_string(), &["`score`", "`scores`"]);
    assert_mentions(&outputs.get::<f16>("scores").unwrap_err().to_string(), &["holds f32, not f16"]);
    predictor.warm(&[("ids", &[9])]).unwrap();
    assert_eq!(predictor.plan_count(), 2);
}

/// It counts `x` down to zero, which never ends from infinity.
fn countdown() -> Predictor {
    let graph = Graph::new();
    let x = graph.input::<f32, ()>("x");
    let left = graph.state::<f32, ()>("left", Init::zeros());
    let busy = graph.state::<f32, Shape![256, 256]>("busy", Init::zeros());
    let step = graph.update(|| {
        left.assign(left - 1.0);
        busy.assign(busy + 1.0);
    });
    let (steps, count) = graph.fwd(|| busy.mean_all().named("steps"));
    let start = graph.update(|| left.assign(x));
    graph
        .program("countdown", sequence![upload(x), start, while_loop(left.greater(0.0), step), count, download(steps)]);
    graph.build(&Options::new()).unwrap().predictor("countdown").unwrap()
}

#[test]
fn a_call_ends_when_it_is_cancelled_or_late_and_leaves_nothing_behind() {
    let predictor = countdown();
    let run = |x: f32, options: &RunOptions| {
        let outputs = predictor.run_with(&Inputs::new().with("x", [], &[x]), options)?;
        Result::<f32>::Ok(outputs.get::<f32>("steps")?.0[0])
    };
    let cancel = Cancel::new();
    thread::scope(|scope| {
        let cancelled = scope.spawn(|| run(f32::INFINITY, &RunOptions::new().cancelled_by(&cancel)));
        let soon = RunOptions::new().deadline(Instant::now() + Duration::from_millis(50));
        let late = run(f32::INFINITY, &soon).unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Cancelled);
        assert_mentions(&late.to_string(), &["deadline"]);
        assert_eq!(run(3.0, &RunOptions::new()).unwrap(), 3.0);
        cancel.cancel();
        assert_eq!(cancelled.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    });
    assert_eq!(run(1.0, &RunOptions::new().cancelled_by(&cancel)).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(run(5.0, &RunOptions::new()).unwrap(), 5.0);
}

#[test]
fn calls_without_end_on_every_core_block_no_other() {
    let predictor = countdown();
    let cancel = Cancel::new();
    let run = |x: f32| predictor.run_with(&Inputs::new().with("x", [], &[x]), &RunOptions::new().cancelled_by(&cancel));
    thread::scope(|scope| {
        let cores = thread::available_parallelism().unwrap().get();
        let endless = Vec::from_iter((0..cores).map(|_| scope.spawn(|| run(f32::INFINITY))));
        thread::sleep(Duration::from_millis(100));
        let answer = run(2.0);
        let waiting = Vec::from_iter((0..3).map(|_| scope.spawn(|| run(f32::INFINITY))));
        thread::sleep(Duration::from_millis(20));
        cancel.cancel();
        assert_eq!(answer.unwrap().get::<f32>("steps").unwrap().0, [2.0]);
        for call in endless.into_iter().chain(waiting) {
            assert_eq!(call.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        }
    });
}

#[program]
fn noise(x: Tensor![f32; 64]) -> Tensor![f32; 64] {
    x.dropout(0.5, Mode::Train)
}

#[test]
fn a_call_draws_the_same_numbers_unless_it_has_a_seed() {
    let graph = Graph::new();
    let noise = noise(&graph);
    let mut session = graph.compile().unwrap();
    let predictor = session.predictor(&noise).unwrap();
    let draw = |options: RunOptions| {
        let outputs = predictor.run_with(&Inputs::new().with("x", [64], &[1f32; 64]), &options).unwrap();
        outputs.get::<f32>("output").unwrap().0.to_vec()
    };
    assert_eq!(draw(RunOptions::new()), session.run(&noise, [1.0; 64]).unwrap());
    assert_ne!(draw(RunOptions::new().seed(1)), draw(RunOptions::new()));
    session.set_seed(1);
    assert_eq!(draw(RunOptions::new().seed(1)), session.run(&noise, [1.0; 64]).unwrap());
}

#[program]
fn two_layers(layers: &[Linear<70, 70>; 2], state: &Tensor![f32; 1, 70]) -> Tensor![f32; 1, 70] {
    layers[1].forward(layers[0].forward(*state))
}

#[test]
fn a_write_packs_again_only_what_has_changed() {
    let graph = Graph::new();
    let state = graph.state("state", Init::zeros());
    let program = two_layers(&graph, &graph.module("net"), &state);
    let mut session = graph.compile_with(&Options::new().profile(true)).unwrap();
    let weight = |session: &Session, name| session.compiled().tensor::<f32, Shape![70, 70]>(name).unwrap();
    let [first, second] = [weight(&session, "net.0.weight"), weight(&session, "net.1.weight")];
    let mut packs_after = |change: &dyn Fn(&mut Session) -> Result| {
        session.reset_profile();
        change(&mut session).unwrap();
        session.run(&program, ()).unwrap();
        let profile = format!("{:#}", session.profile().unwrap());
        let row = profile.lines().find_map(|line| line.split_once("pack (hoisted): "));
        row.map_or(0, |(figures, _)| figures.split_whitespace().last().unwrap().parse().unwrap())
    };
    assert_eq!(packs_after(&|session| session.write(state, ramp(70))), 0);
    assert_eq!(packs_after(&|session| session.write(first, ramp(4900))), 1);
    assert_eq!(packs_after(&|session| session.write(second, ramp(4900))), 1);
    assert_eq!(packs_after(&|session| session.write(first, vec![0.5; 4900])), 1);
    assert_eq!(packs_after(&|session| session.reset(&state)), 0);
}
