//! Streams, host functions, and sessions on several threads.

use std::error::Error as _;

use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::*;

#[program]
fn accumulate(total: &Tensor![f32], x: Tensor![f32; 2], keep: Tensor![bool]) -> Tensor![f32] {
    total.assign(*total + keep.select(x.sum_all(), 0.0));
    *total * 1.0
}

#[test]
fn one_run_consumes_many_batches() {
    let graph = Graph::new();
    let step = accumulate(&graph, &graph.state("total", Init::zeros()));
    let program = graph.program("three", repeat(3, call(&step)));
    let (x, keep) = step.inputs();
    let mut session = graph.compile().unwrap();
    let data = ramp(14);
    let mut totals = Vec::new();
    let mut calls = 0;
    let mut streams = Streams::new().input(x, &data).output(step.outputs(), &mut totals).input_with(keep, |keep| {
        calls += 1;
        keep[0] = calls != 2;
        Ok(())
    });
    (0..2).for_each(|_| session.run_with(&program, (), &mut streams).unwrap());
    assert_mentions(
        &session.run_with(&program, (), &mut streams).unwrap_err().to_string(),
        &["stream of `x`", "has 14, of which 14 are used"],
    );
    assert_mentions(
        &session.run_with(&step, ([0.0; 2], true), &mut streams).unwrap_err().to_string(),
        &["both data and a stream"],
    );
    drop(streams);
    assert_eq!(totals, [3.0, 3.0, 14.0, 29.0, 48.0, 71.0, 98.0]);
    let wrong = session.run_with(&program, (), &mut Streams::new().input(step.outputs(), &data));
    assert_mentions(&wrong.unwrap_err().to_string(), &["`three` does not upload it"]);
}

type Sort = HostFunction<(Tensor![f32; 3], Tensor![bool]), Tensor![f32; 3]>;

#[program]
fn sorted(
    calls: &Tensor![u32],
    sort: &Sort,
    log: &HostFunction<Tensor![f32], ()>,
    x: Tensor![f32; 3],
) -> Tensor![f32; 3] {
    calls.assign(*calls + 1u32);
    let y = sort.call((x * 2.0, x.sum_all().less(0.0))) + x;
    log.call(y.sum_all());
    y
}

#[test]
fn a_callback_that_fails_or_panics_ends_only_that_run() {
    let graph = Graph::new();
    let sort = Sort::new("sort");
    let log = HostFunction::new("log");
    let calls = graph.state("calls", Init::zeros());
    let program = sorted(&graph, &calls, &sort, &log);
    let mut session = graph.compile().unwrap();
    let mut logged = Vec::new();
    assert_mentions(&session.run(&program, [0.0; 3]).unwrap_err().to_string(), &["host function `sort`", "connect"]);
    let streams = Streams::new().function(&sort, |(x, is_negative)| {
        assert!(!is_negative, "negative");
        let mut kept: Vec<f32> = x.iter().copied().filter(|x| !x.is_nan()).collect();
        kept.sort_by(f32::total_cmp);
        if kept[0] == 0.0 { Err(std::io::Error::other("a zero").into()) } else { Ok(kept) }
    });
    let mut streams = streams.function(&log, |sum| {
        logged.push(sum);
        Ok(())
    });
    let failed = session.run_with(&program, [0.0, 1.0, 2.0], &mut streams).unwrap_err();
    assert!(failed.kind() == ErrorKind::Callback && failed.source().unwrap().is::<std::io::Error>());
    for (x, parts) in
        [([-1.0; 3], ["`sort`", "panicked: negative"]), ([1.0, f32::NAN, 2.0], ["result 0", "3 elements, but 2"])]
    {
        assert_mentions(&session.run_with(&program, x, &mut streams).unwrap_err().to_string(), &parts);
    }
    assert_eq!(session.run_with(&program, [3.0, 1.0, 2.0], &mut streams).unwrap(), [5.0, 5.0, 8.0]);
    let mut streams = streams.output_with(program.outputs(), |_| panic!("no room"));
    assert_mentions(
        &session.run_with(&program, [1.0; 3], &mut streams).unwrap_err().to_string(),
        &["stream", "no room"],
    );
    drop(streams);
    assert_eq!((logged, session.read(calls).unwrap()), (vec![18.0, 9.0], 2));
}

fn product() -> (Compiled, Program, Tensor![f32]) {
    let graph = Graph::new();
    let x = graph.variable::<f32, Shape![96, 96]>("x", Init::uniform(1.0));
    let (sum, step) = graph.fwd(|| {
        x.assign(x.matmul(x).sin());
        x.sum_all()
    });
    let program = graph.program("product", sequence![repeat(30, step), download(sum)]);
    (graph.build(&Options::new().threads(3)).unwrap(), program, sum)
}

#[test]
fn sessions_move_to_other_threads_and_run_at_once() {
    let (compiled, program, sum) = product();
    let start = |_| {
        let mut session = compiled.start().unwrap();
        let program = program.clone();
        std::thread::spawn(move || session.run(&program, ()).map(|()| session.read(sum).unwrap()).unwrap())
    };
    let sums = [(); 4].map(start).map(|thread| thread.join().unwrap());
    assert_eq!(sums, [sums[0]; 4]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_workers_of_an_idle_session_sleep() {
    if as_child().is_none() {
        return assert!(
            child("host::the_workers_of_an_idle_session_sleep", "none".as_ref()).status().unwrap().success()
        );
    }
    let (compiled, program, _) = product();
    let mut session = compiled.start().unwrap();
    session.run(&program, ()).unwrap();
    // Each worker's state, and how often it has been given a core.
    let workers = || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let tasks = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let facts = |status: String| {
            status
                .lines()
                .filter(|line| line.starts_with("State") || line.contains("ctxt_switches"))
                .collect::<String>()
        };
        tasks.filter(|status| status.contains("tilewright-")).map(facts).collect::<Vec<_>>()
    };
    let first = workers();
    assert!(
        first.len() == 2 && first.iter().all(|facts| facts.contains("sleeping")) && first == workers(),
        "{first:?}"
    );
}
