//! Replicas under a real `mpirun`. Each test starts itself there, and its ranks do the work.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::environment::{Threading, is_initialized};
use mpi::traits::CommunicatorCollectives;
use tilewright::ErrorKind;
use tilewright::prelude::*;

const FOLDER: &str = "TEST_RANK_FOLDER";

dim!(Rows);
dim!(Ranks);

/// The folder that the test gave, if this process is a rank.
fn as_rank() -> Option<PathBuf> {
    std::env::var_os(FOLDER).map(Into::into)
}

/// Runs the calling test on so many ranks. It gives whether the job succeeded, and all that it printed.
fn launch(ranks: usize, folder: &Path) -> (bool, String) {
    let mut log = tempfile::NamedTempFile::new().unwrap();
    let appending = || std::fs::File::options().append(true).open(log.path()).unwrap();
    let mut job = Command::new("mpirun")
        .args(["--oversubscribe", "--bind-to", "none", "-n", &ranks.to_string()])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        // Containers run as root, and these two do nothing for anyone else.
        .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
        .env(FOLDER, folder)
        .stdin(Stdio::null())
        .stdout(appending())
        .stderr(appending())
        .spawn()
        .expect("mpirun is installed");
    let start = Instant::now();
    while job.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(20));
    }
    let has_ended = job.try_wait().unwrap().is_some();
    _ = job.kill();
    let status = job.wait().unwrap();
    let mut printed = String::new();
    log.read_to_string(&mut printed).unwrap();
    assert!(has_ended, "the job hangs: {printed}");
    (status.success(), printed)
}

/// Runs `work` on 2 ranks and on 3.
fn on_ranks(work: impl FnOnce(Replica)) {
    if as_rank().is_some() {
        assert!(Replica::current().count() > 1);
        return work(Replica::current());
    }
    for ranks in [2, 3] {
        let (succeeded, printed) = launch(ranks, Path::new("."));
        assert!(succeeded && printed.contains("1 passed"), "{printed}");
    }
}

fn together(settings: DataParallel) -> Options {
    Options::new().data_parallel(settings).seed(Replica::current().index() as u64)
}

#[program]
fn collectives(
    ranks: Ranks,
    x: Tensor![f32; 5],
    parts: Tensor![i32; Ranks, 2],
) -> ([Tensor![f32; 5]; 4], Tensor![f32; Ranks, 5], Tensor![i32; 2]) {
    let reduced =
        [x.all_reduce(Reduce::Sum), x.all_reduce(Reduce::Mean), x.all_reduce(Reduce::Min), x.broadcast_from(1)];
    (reduced, x.all_gather(), parts.reduce_scatter(Reduce::Max))
}

#[program]
fn slopes(graph: &Graph, ranks: Ranks, x: Tensor![f32; 2]) -> [Tensor![f32; 2]; 3] {
    let factor = graph.replica_index().cast::<f32>() + graph.replica_count().cast::<f32>();
    let results = [x.all_reduce(Reduce::Sum), x.broadcast_from(1), x.all_gather::<Ranks>().reduce_scatter(Reduce::Sum)];
    results.map(|result| (result * factor).sum_all().backward(x).of(x))
}

#[test]
fn collectives_and_their_gradients() {
    on_ranks(|replica| {
        let graph = Graph::new();
        let index = replica.index();
        let count = replica.count();
        let collectives = collectives(&graph, Ranks(count));
        let slopes = slopes(&graph, &graph, Ranks(count));
        let mut session = graph.compile().unwrap();
        let row = |rank: f32| [0.0, 1.0, 2.0, 3.0, 4.0].map(|element| element + 10.0 * rank);
        let parts: Vec<i32> = (0..2 * count).map(|position| (position * (1 + index)) as i32).collect();
        let ([sum, mean, least, second], all, own) = session.run(&collectives, (row(index as f32), parts)).unwrap();
        let middle = row((count - 1) as f32 / 2.0);
        assert_eq!([sum, mean, least, second], [middle.map(|mean| mean * count as f32), middle, row(0.0), row(1.0)]);
        assert_eq!(all, Vec::from_iter((0..count).flat_map(|rank| row(rank as f32))));
        assert_eq!(own, [2 * index, 2 * index + 1].map(|position| (position * count) as i32));

        let factors: f32 = (0..count).map(|rank| (rank + count) as f32).sum();
        let expected = [factors, if index == 1 { factors } else { 0.0 }, (count * (index + count)) as f32];
        assert_eq!(session.run(&slopes, [1.0, 2.0]).unwrap(), expected.map(|slope| [slope; 2]));
    });
}

#[derive(Module)]
struct Net {
    conv: Conv2d<2, 5, 3>,
    norm: BatchNorm<5>,
    gru: Gru<20, 7>,
    head: Linear<7, 3>,
}

#[program]
fn train(net: &Net, sgd: &Sgd, rows: Rows, x: Tensor![f32; Rows, 2, 4, 3], y: Tensor![u32; Rows]) -> Tensor![f32] {
    let maps = net.norm.forward(net.conv.forward(x), Mode::Train).relu();
    let steps = maps.reshape::<Shape![Rows, 3, 20]>().swap_axes::<0, 1>();
    let loss = net.head.forward(net.gru.forward(steps).at::<0>(2)).cross_entropy(y);
    sgd.update(loss.backward(net).clip_norm(0.5));
    loss
}

type Batch = (Tensor![f32; Rows, 2, 4, 3], Tensor![u32; Rows]);

/// Trains on this replica's part of a batch of 12 rows, or on all of them.
struct Trainer {
    session: Session,
    train: Program<Batch, Tensor![f32]>,
    rows: std::ops::Range<usize>,
    sgd: Sgd,
}

impl Trainer {
    fn new(options: &Options, index: usize, count: usize) -> Self {
        let graph = Graph::new();
        let rows = index * 12 / count..(index + 1) * 12 / count;
        let sgd = Sgd::new(&graph, 0.1).momentum(0.9);
        Self {
            train: train(&graph, &graph.module("net"), &sgd, Rows(rows.len())),
            session: graph.compile_with(options).unwrap(),
            rows,
            sgd,
        }
    }

    fn replica(settings: DataParallel) -> Self {
        Self::new(&together(settings).profile(true), Replica::current().index(), Replica::current().count())
    }

    fn step(&mut self, classes: u32) -> Result<f32> {
        let step = self.session.read(self.sgd.steps())? as usize;
        let x: Vec<f32> = (self.rows.start * 24..self.rows.end * 24)
            .map(|position| ((position * position + 7 * step) as f32).sin())
            .collect();
        self.session
            .run(&self.train, (x, Vec::from_iter(self.rows.clone().map(|row| (row * 5 + step) as u32 % classes))))
    }

    fn weights(&mut self) -> Vec<f32> {
        let compiled = self.session.compiled().clone();
        let floats = compiled.tensors().into_iter().filter(|info| info.is_weight() && info.dtype().is_float());
        floats
            .flat_map(|info| {
                self.session.read(compiled.tensor::<f32, AnyShape>(info.name()).unwrap()).unwrap().to_vec()
            })
            .collect()
    }
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, |most, next| if next <= most { most } else { next })
}

#[program]
fn spread(rows: Rows, x: Tensor![f32; Rows]) -> Tensor![f32] {
    (x.all_reduce(Reduce::Max) - x.all_reduce(Reduce::Min)).max_all()
}

/// The most by which the replicas differ in any element.
fn difference(values: &[f32]) -> f32 {
    let graph = Graph::new();
    let spread = spread(&graph, Rows(values.len()));
    graph.compile().unwrap().run(&spread, values).unwrap()
}

#[program]
fn fit(layer: &Linear<2, 1>, sgd: &Sgd, rows: Rows, x: Tensor![f32; Rows, 2]) {
    sgd.update(layer.forward(x).sum_all().backward(layer));
}

#[program]
fn visit(table: &Embedding<100, 2>, adam: &Adam, row: Tensor![u32; 1]) {
    adam.update(table.forward(row).sum_all().backward(table));
}

#[test]
fn a_lazy_optimiser_updates_the_rows_of_all_replicas() {
    on_ranks(|replica| {
        let graph = Graph::new();
        let table = graph.module("table");
        graph.initialise(&table, Init::zeros());
        let visit = visit(&graph, &table, &Adam::new(&graph, 1.0).lazy());
        let mut session = graph.compile_with(&together(DataParallel::new())).unwrap();
        [0, 50].into_iter().for_each(|first| session.run(&visit, [first + replica.index() as u32]).unwrap());
        let weights = session.read(table.weight()).unwrap();
        let changed = Vec::from_iter((0..100).filter(|row| weights[2 * row] != 0.0));
        assert_eq!(changed, Vec::from_iter((0..replica.count()).chain(50..50 + replica.count())));
        // The second step has left the first step's rows alone.
        assert!((weights[0] + 1.0).abs() < 1e-4, "{}", weights[0]);
    });
}

#[test]
fn each_replica_may_have_batches_of_its_own_sizes() {
    on_ranks(|replica| {
        let graph = Graph::new();
        let (layer, sgd) = (graph.module("layer"), Sgd::new(&graph, 1.0));
        let fit = graph.for_any_size(Rows(1), |graph, rows| fit(graph, &layer, &sgd, rows));
        let mut session = graph.compile_with(&together(DataParallel::new())).unwrap();
        let bias = session.compiled().tensor::<f32, Shape![1]>("layer.bias").unwrap();
        for step in 1..4 {
            let before = session.read(bias).unwrap()[0];
            session.run(&fit, vec![0.5; 2 * (step + replica.index())]).unwrap();
            // The bias's gradient is the number of rows.
            let mean_rows = step as f32 + (replica.count() - 1) as f32 / 2.0;
            assert!((before - session.read(bias).unwrap()[0] - mean_rows).abs() < 1e-5);
        }
    });
}

#[test]
fn replicas_hold_the_same_bits_and_match_one_big_batch() {
    on_ranks(|_| {
        let small = DataParallel::new().root(1).bucket_bytes(400);
        for (settings, allowed) in
            [(DataParallel::new().root(1), 1e-5), (small.clone(), 1e-5), (small.clone().send_as::<bf16>(), 3e-3)]
        {
            let mut replica = Trainer::replica(settings);
            let mut alone = Trainer::new(&Options::new().seed(1), 0, 1);
            let first = alone.weights();
            for _ in 0..5 {
                replica.step(3).and(alone.step(3)).unwrap();
                assert_eq!(difference(&replica.weights()), 0.0);
                assert!(distance(&replica.weights(), &alone.weights()) < allowed);
            }
            assert!(distance(&first, &alone.weights()) > 0.1);
            assert!(replica.session.profile().unwrap().time("collectives").is_some());
        }
        let phases = Trainer::replica(small).session.to_string();
        let (_, after_start) = phases.split_once("average: concat").unwrap();
        assert!(
            after_start.contains("conv weight gradient"),
            "a bucket starts while the backward pass goes on: {phases}"
        );
    });
}

#[program]
fn noisy(weight: &Tensor![f32; 64], scale: &LossScale, sgd: &Sgd, x: Tensor![f32; 64]) -> [Tensor![f32; 64]; 2] {
    sgd.update(scale.backward((x * *weight).sum_all(), weight));
    [x.dropout(0.5, Mode::Train), (x * 1.001).cast_stochastic::<bf16>().cast()]
}

#[test]
fn dropout_is_each_replicas_own_and_a_skipped_step_is_common() {
    on_ranks(|replica| {
        let graph = Graph::new();
        let weight = graph.variable("weight", Init::fill(1.0));
        let scale = LossScale::dynamic(&graph, 8.0);
        let noisy = noisy(&graph, &weight, &scale, &Sgd::new(&graph, 0.25));
        let mut session = graph.compile_with(&together(DataParallel::new())).unwrap();
        let [dropped, rounded] = session.run(&noisy, [1.0; 64]).unwrap();
        assert_eq!([difference(dropped), difference(rounded)], [2.0, 0.0]);
        session.run(&noisy, [if replica.index() == 1 { f32::INFINITY } else { 1.0 }; 64]).unwrap();
        assert_eq!((session.read(weight).unwrap()[0], session.read(scale.scale()).unwrap()), (0.75, 4.0));

        session.write(weight, [5.0 + replica.index() as f32; 64]).unwrap();
        session.run(&noisy, [1.0; 64]).unwrap();
        assert_eq!(session.read(weight).unwrap(), [4.75; 64], "all take the root's weights");
        let cores = std::thread::available_parallelism().unwrap().get();
        assert_eq!(
            Options::new().tile_count().unwrap(),
            Options::new().threads((cores / replica.count()).max(1)).tile_count().unwrap()
        );
    });
}

#[test]
fn different_graphs_are_refused() {
    on_ranks(|replica| {
        let graph = Graph::new();
        spread(&graph, Rows(3 + replica.index() % 2));
        let error = graph.compile().unwrap_err();
        assert!(error.kind() == ErrorKind::Replica && error.to_string().contains("different graphs"), "{error}");
    });
}

#[test]
fn a_fault_of_one_rank_ends_the_job_and_the_checkpoint_resumes_on_more() {
    let Some(folder) = as_rank() else {
        for (fault, mention) in
            [("label", "replica 1 failed: cross_entropy"), ("exit", "replica 1 has ended"), ("death", "signal")]
        {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("fault"), fault).unwrap();
            let (succeeded, printed) = launch(2, folder.path());
            assert!(!succeeded && printed.contains(mention), "{printed}");
            let (succeeded, printed) = launch(3, folder.path());
            assert!(succeeded, "{printed}");
        }
        return;
    };
    let mut trainer = Trainer::replica(DataParallel::new());
    let checkpoint = folder.join("checkpoint");
    if Replica::current().count() == 3 {
        let mut alone = Trainer::new(&Options::new(), 0, 1);
        trainer.session.load_checkpoint(checkpoint).and_then(|()| trainer.step(3)).unwrap();
        (0..4).for_each(|_| _ = alone.step(3).unwrap());
        return assert!(distance(&trainer.weights(), &alone.weights()) < 1e-5);
    }
    for _ in 0..3 {
        trainer.step(3).and_then(|_| trainer.session.save_checkpoint(&checkpoint)).unwrap();
    }
    // The root's last save has ended before the fault.
    difference(&[0.0]);
    match (Replica::current().index(), &*std::fs::read_to_string(folder.join("fault")).unwrap()) {
        (1, "label") => _ = trainer.step(9).unwrap_err(),
        (1, "exit") => std::process::exit(0),
        (1, _) => std::process::abort(),
        _ => panic!("{}", trainer.step(3).unwrap_err()),
    }
    // Only the launcher can end this rank now.
    std::thread::sleep(Duration::from_secs(600));
}

/// The command that runs the calling test in a new process, which `as_rank` then gives `role`.
fn rerun(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(FOLDER, role);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command
}

#[track_caller]
fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_launcher_that_mpi_cannot_see_is_an_error_with_both_counts() {
    if as_rank().is_none() {
        assert_passes(rerun("task").envs([("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "3")]));
        assert_passes(rerun("task").env("SLURM_STEP_NUM_TASKS", "4"));
        return assert_passes(rerun("task").envs([("PMI_SIZE", "4"), ("PMI_RANK", "0")]));
    }
    for _ in 0..2 {
        let error = Graph::new().compile_with(&together(DataParallel::new())).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Replica);
        assert!(message.contains("4 processes") && message.contains("replica 0 of 1"), "{message}");
    }
}

#[test]
fn a_launcher_that_gives_no_count_leaves_that_to_mpi() {
    match as_rank() {
        None => {
            let (succeeded, printed) = launch(2, Path::new("wrapper"));
            assert!(succeeded, "{printed}");
        }
        Some(role) if role == Path::new("wrapper") => assert_passes(rerun("rank").env_remove("OMPI_COMM_WORLD_SIZE")),
        Some(_) => {
            Trainer::new(&Options::new(), 0, 1).step(3).unwrap();
            assert!(!is_initialized());
            assert_eq!(Replica::current().count(), 2);
            assert_eq!(difference(&[Replica::current().index() as f32]), 1.0);
        }
    }
}

#[test]
fn the_child_process_of_a_rank_runs_alone() {
    if as_rank().is_some_and(|role| role == Path::new("child")) {
        assert_eq!(Replica::current().count(), 1);
        Trainer::replica(DataParallel::new()).step(3).unwrap();
        return assert!(!is_initialized());
    }
    on_ranks(|replica| {
        // Before this rank has started MPI, and after.
        for _ in 0..2 {
            assert_passes(&mut rerun("child"));
            assert_eq!(difference(&[replica.index() as f32]), (replica.count() - 1) as f32);
        }
    });
}

#[test]
fn a_graph_without_collectives_leaves_mpi_to_the_application() {
    on_ranks(|replica| {
        Trainer::new(&Options::new(), 0, 1).step(3).unwrap();
        let cores = std::thread::available_parallelism().unwrap().get();
        let share = Options::new().threads((cores / replica.count()).max(1));
        assert_eq!(Options::new().tile_count().unwrap(), share.tile_count().unwrap());
        let universe = mpi::initialize().expect("nothing has started MPI");
        Trainer::new(&Options::new(), 0, 1).step(3).unwrap();
        universe.world().barrier();
    });
}

/// Runs `work` on 3 ranks that start MPI themselves, without and with support for threads.
fn with_the_applications_mpi(work: impl FnOnce(mpi::environment::Universe, Threading)) {
    if let Some(role) = as_rank() {
        let level = if role == Path::new("multiple") { Threading::Multiple } else { Threading::Single };
        let (universe, level) = mpi::initialize_with_threading(level).unwrap();
        return work(universe, level);
    }
    for role in ["single", "multiple"] {
        let (succeeded, printed) = launch(3, Path::new(role));
        assert!(succeeded && printed.contains("1 passed"), "{role}: {printed}");
    }
}

#[test]
fn replicas_train_over_the_applications_mpi() {
    with_the_applications_mpi(|universe, level| {
        let mut replica = Trainer::replica(DataParallel::new().bucket_bytes(400));
        let mut alone = Trainer::new(&Options::new(), 0, 1);
        for _ in 0..3 {
            replica.step(3).and(alone.step(3)).unwrap();
            universe.world().barrier();
        }
        assert!(distance(&replica.weights(), &alone.weights()) < 1e-5);

        let mut moved = Trainer::replica(DataParallel::new());
        let elsewhere = std::thread::spawn(move || moved.step(3)).join().unwrap();
        match level {
            Threading::Multiple => _ = elsewhere.unwrap(),
            _ => assert!(elsewhere.unwrap_err().to_string().contains("Threading::Multiple")),
        }
        drop(universe);
        let error = replica.step(3).unwrap_err();
        assert!(error.kind() == ErrorKind::Replica && error.to_string().contains("finalised"), "{error}");
    });
}

#[test]
fn a_failure_reaches_the_others_over_the_applications_mpi() {
    with_the_applications_mpi(|universe, _| {
        let classes = if Replica::current().index() == 1 { 9 } else { 3 };
        let error = Trainer::replica(DataParallel::new()).step(classes).unwrap_err();
        assert!(error.to_string().contains("cross_entropy"), "{error}");
        let mut failures = 0;
        universe.world().all_reduce_into(&1, &mut failures, SystemOperation::sum());
        assert_eq!(failures, 3);
    });
}

#[test]
fn a_rank_that_finalises_mpi_leaves_nobody_waiting() {
    with_the_applications_mpi(|_universe, _| {
        let mut trainer = Trainer::replica(DataParallel::new());
        if Replica::current().index() != 1 {
            let error = trainer.step(3).unwrap_err();
            assert!(error.to_string().contains("replica 1 has ended"), "{error}");
        }
    });
}

#[test]
fn replicas_cannot_connect_after_mpi_has_ended() {
    on_ranks(|_| {
        drop(mpi::initialize());
        let error = Graph::new().compile_with(&together(DataParallel::new())).unwrap_err();
        assert!(error.kind() == ErrorKind::Replica && error.to_string().contains("finalised"), "{error}");
    });
}
