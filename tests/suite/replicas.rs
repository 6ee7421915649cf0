//! One replica, and launchers that are imitated by their variables. `tests/mpi.rs` has the tests with real ones.

use std::path::Path;

use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::{as_child, assert_mentions, check_f32, child, compile_error, evaluate};

#[test]
fn collectives_of_one_replica_change_nothing() {
    check_f32!(
        &[&[3, 5]],
        |x| x[0].all_reduce(Reduce::Mean).broadcast_from(0).all_gather::<Const<1>>().reduce_scatter(Reduce::Sum),
        |x| x[0].clone()
    );
    assert_eq!(evaluate(|graph| graph.replica_index() + graph.replica_count() * 10), [10]);
    assert_eq!((Replica::current().index(), Replica::current().count()), (0, 1));
}

#[test]
fn a_replica_that_does_not_exist_is_an_error() {
    let gathered =
        compile_error(|graph| _ = graph.program("gather", download(graph.replica_index().all_gather::<Const<4>>())));
    assert_mentions(&gathered, &["all_gather at", "4 replicas", "there are 1"]);
    let error = Graph::new().compile_with(&Options::new().data_parallel(DataParallel::new().root(2))).unwrap_err();
    assert_mentions(&error.to_string(), &["root is 2", "1 replicas"]);
}

/// Runs the calling test again in a process that has these variables. `role` is what `as_child` gives there.
fn rerun(role: &str, variables: &[(&str, &str)]) {
    let mut command = child(std::thread::current().name().unwrap(), Path::new(role));
    let output = command.envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "with {variables:?}: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn processes_that_cannot_reach_each_other_do_not_train_alone() {
    if as_child().is_none() {
        rerun("replica", &[("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "2")]);
        return rerun("replica", &[("PMI_SIZE", "4"), ("PMI_RANK", "2")]);
    }
    assert_eq!((Replica::current().index(), Replica::current().count()), (2, 4));
    assert_eq!(evaluate(|graph| graph.replica_index() + graph.replica_count() * 10), [42], "this needs no others");
    let in_scan = |graph: &Graph| {
        let steps = Tensor::<f32, Shape![3]>::zeros();
        scan(Tensor::zeros(), steps, |sum: Tensor![f32], x| (sum + x + graph.replica_count().cast::<f32>(), ())).0
    };
    assert_eq!(evaluate(in_scan), [12.0]);

    let data_parallel = Graph::new().compile_with(&Options::new().data_parallel(DataParallel::new()));
    let graph = Graph::new();
    graph.program("sum", download(graph.replica_index().all_reduce(Reduce::Sum)));
    for error in [data_parallel.unwrap_err(), graph.compile().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Replica);
        assert_mentions(&error.to_string(), &["4 processes", " 1"]);
    }
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_launcher_that_says_little_still_stops_a_build_without_mpi() {
    if as_child().is_none() {
        rerun("replica", &[("SLURM_STEP_NUM_TASKS", "4")]);
        return rerun("replica", &[("PMIX_RANK", "0")]);
    }
    Graph::new().compile().unwrap();
    let error = Graph::new().compile_with(&Options::new().data_parallel(DataParallel::new())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Replica);
    assert_mentions(&error.to_string(), &["feature `mpi`"]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_child_of_a_replica_is_alone_but_that_of_a_wrapper_is_the_replica() {
    let place = || (Replica::current().index(), Replica::current().count());
    match as_child().as_deref().and_then(Path::to_str) {
        None => rerun("wrapper", &[("PMI_SIZE", "2"), ("PMI_RANK", "1")]),
        Some("wrapper") => rerun("replica", &[]),
        Some("replica") => {
            Graph::new().compile_with(&Options::new().threads(1)).unwrap();
            rerun("child", &[]);
            assert_eq!(place(), (1, 2));
        }
        Some(_) => {
            assert_eq!(place(), (0, 1));
            Graph::new().compile_with(&Options::new().data_parallel(DataParallel::new())).unwrap();
        }
    }
}
