//! Weights files and checkpoints.

use std::{fs, path::Path, time::Duration};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::*;
use crate::reference::Random;

#[derive(Module)]
struct Net {
    conv: Conv1d<2, 3, 3>,
    norm: BatchNorm<3>,
    head: Linear<12, 2>,
}

type Train = Program<Tensor![f32; 5, 2, 4], Tensor![f32]>;

#[program]
fn train(net: &Net, adam: &AdamW, history: RemoteBuffer<f32, ()>, x: Tensor![f32; 5, 2, 4]) -> Tensor![f32] {
    let x = net.norm.forward(net.conv.forward(x), Mode::Train).dropout(0.3, Mode::Train);
    let y = net.head.forward(x.flatten());
    let loss = (y * y).mean_all() + history.remote_load(1) * 0.5;
    history.remote_store(1, loss.detach());
    adam.update(loss.backward(net));
    loss
}

fn trainer(options: &Options) -> (Net, Train, Session) {
    let graph = Graph::new();
    let net = graph.module("");
    let adam = AdamW::new(&graph, 0.05).schedule(Schedule::cosine(20, 0.1).warm_up(4));
    let train = train(&graph, &net, &adam, graph.remote_buffer("history", 2, Init::zeros()));
    (net, train, graph.compile_with(options).unwrap())
}

fn steps(session: &mut Session, train: &Train, steps: std::ops::Range<u64>) -> Vec<f32> {
    steps.map(|step| session.run(train, Random(step).floats(40)).unwrap()).collect()
}

fn state(session: &mut Session) -> Vec<u8> {
    let mut bytes = Vec::new();
    session.save_checkpoint_to(&mut bytes).unwrap();
    bytes
}

#[test]
fn weights_and_checkpoints_pass_through_memory() {
    let (_, train, mut first) = trainer(&Options::new().seed(3));
    steps(&mut first, &train, 0..3);
    let weights = |session: &mut Session| {
        let mut bytes = Vec::new();
        session.save_weights_to(&mut bytes).map(|()| bytes).unwrap()
    };
    let (trained, checkpoint) = (weights(&mut first), state(&mut first));
    let (_, other_train, mut second) = trainer(&Options::new().seed(4));
    let untrained = weights(&mut second);

    let cut = second.load_weights_from(&trained[..trained.len() - 1]).unwrap_err();
    assert_mentions(&cut.to_string(), &["cannot load the weights", "truncated"]);
    let index = second.load_weights_from(&br#"{"weight_map": {}}"#[..]).unwrap_err();
    assert_mentions(&index.to_string(), &["by its path"]);
    assert!(weights(&mut second) == untrained && untrained != trained);

    second.load_weights_from(&trained[..]).unwrap();
    assert!(weights(&mut second) == trained && state(&mut second) != checkpoint);
    second.load_checkpoint_from(&checkpoint[..]).unwrap();
    assert_eq!(steps(&mut second, &other_train, 3..5), steps(&mut first, &train, 3..5));
}

#[test]
fn twenty_steps_are_ten_a_checkpoint_a_new_process_and_ten_more() {
    if let Some(file) = as_child() {
        let (_, train, mut session) = trainer(&Options::new().seed(99).threads(1));
        session.load_checkpoint(&file).unwrap();
        steps(&mut session, &train, 10..20);
        return session.save_checkpoint(&file).unwrap();
    }
    let file = temporary_file();
    let (_, train, mut session) = trainer(&Options::new().seed(3));
    steps(&mut session, &train, 0..10);
    session.save_checkpoint(&file).unwrap();
    steps(&mut session, &train, 10..20);
    assert!(
        child("files::twenty_steps_are_ten_a_checkpoint_a_new_process_and_ten_more", &file).status().unwrap().success()
    );
    assert!(fs::read(&file).unwrap() == state(&mut session));
}

#[test]
fn a_save_that_is_killed_leaves_a_whole_file() {
    let graph = Graph::new();
    let big = graph.variable::<f32, Shape![500_000]>("big", Init::zeros());
    let mut session = graph.compile().unwrap();
    if let Some(file) = as_child() {
        for round in 0..10_000 {
            session.write(big, vec![round as f32; 500_000]).unwrap();
            session.save_checkpoint(&file).unwrap();
        }
    }
    for delay in [0, 3, 7, 13, 29] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("checkpoint");
        let mut saver = child("files::a_save_that_is_killed_leaves_a_whole_file", &file).spawn().unwrap();
        while !file.exists() && saver.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(delay));
        saver.kill().and_then(|()| saver.wait()).unwrap();
        session.load_checkpoint(&file).unwrap();
    }
}

#[test]
#[cfg(unix)]
fn a_save_keeps_links_and_permissions_and_leaves_nothing_else() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let (_, _, mut session) = trainer(&Options::new());
    let [plain, new, private, link] = ["plain", "new", "private", "link"].map(|name| folder.path().join(name));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    [&plain, &private].into_iter().for_each(|path| fs::write(path, "old").unwrap());
    fs::set_permissions(&private, PermissionsExt::from_mode(0o640)).unwrap();
    symlink(&private, &link).unwrap();
    [&new, &link].into_iter().for_each(|path| session.save_weights(path).unwrap());
    assert_eq!([mode(&new), mode(&private)], [mode(&plain), 0o640]);
    assert!(link.is_symlink() && fs::read(&private).unwrap() == fs::read(&new).unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 4);
}

#[test]
fn a_bad_checkpoint_is_named_and_changes_nothing() {
    let file = temporary_file();
    let (_, train, mut session) = trainer(&Options::new());
    let good = state(&mut session);
    steps(&mut session, &train, 0..2);
    let before = state(&mut session);
    let mut flipped = good.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let mut newer = good.clone();
    let key = b"\"tilewright_checkpoint\":\"";
    newer[good.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = b'7';
    let other_graph = {
        let graph = Graph::new();
        let _ = graph.variable::<f32, Shape![3]>("conv.bias", Init::fill(9.0));
        state(&mut graph.compile().unwrap())
    };
    for (bytes, part) in [
        (&good[..good.len() - 1], "truncated"),
        (&[], "truncated"),
        (&flipped, "checksum"),
        (&newer, "version is 7"),
        (&other_graph, "missing: `conv.weight`"),
    ] {
        fs::write(&file, bytes).unwrap();
        let error = session.load_checkpoint(&file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::File);
        assert_mentions(&error.to_string(), &[part, &file.display().to_string()]);
        assert!(state(&mut session) == before);
    }
    session.save_weights(&file).unwrap();
    assert_mentions(&session.load_checkpoint(&file).unwrap_err().to_string(), &["not a checkpoint"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let (_, _, mut session) = trainer(&Options::new());
    // A link, so that a fault in the library would replace that and not the device.
    let folder = tempfile::tempdir().unwrap();
    let full = folder.path().join("full");
    std::os::unix::fs::symlink("/dev/full", &full).unwrap();
    for outcome in [session.save_checkpoint(&full), session.save_weights(&full), session.save(&full)] {
        assert_mentions(&outcome.unwrap_err().to_string(), &["cannot write", "No space left"]);
    }
}

#[test]
fn a_wrong_weights_file_lists_every_fault() {
    let file = temporary_file();
    let (net, _, mut session) = trainer(&Options::new());
    let halves = narrow::<f16>(&[1.0, 2.0, 3.0]).iter().flat_map(|half| half.to_le_bytes()).collect::<Vec<_>>();
    let huge = [1e300f64; 3].map(f64::to_le_bytes).concat();
    let view = |dtype, shape: &[usize], bytes| TensorView::new(dtype, shape.into(), bytes).unwrap();
    let tensors = [
        ("conv.bias", view(Dtype::F16, &[3], &halves)),
        ("head.bias", view(Dtype::F16, &[3], &halves)),
        ("norm.bias", view(Dtype::I16, &[3], &halves)),
        ("norm.weight", view(Dtype::F64, &[3], &huge)),
        ("stray", view(Dtype::F16, &[3], &halves)),
    ];
    fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();
    let before = state(&mut session);
    let parts = [
        "`conv.weight`, `norm.running_mean`",
        "extra: `stray`",
        "`head.bias` is [3] in the file, but [2] here",
        "`norm.bias` holds I16",
        "too big for f32",
    ];
    assert_mentions(&session.load_weights(&file).unwrap_err().to_string(), &parts);
    assert!(state(&mut session) == before);

    let mismatch = session.load_matching_weights(&file).unwrap();
    assert_eq!((mismatch.missing().count(), mismatch.extra().count(), mismatch.misshapen().count()), (4, 1, 3));
    assert_eq!(session.read(net.conv.bias().unwrap()).unwrap(), [1.0, 2.0, 3.0]);
}

#[test]
fn weights_pass_through_any_float_type_and_a_checkpoint() {
    let file = temporary_file();
    let (net, train, mut session) = trainer(&Options::new());
    let first = session.read(net.conv.weight()).unwrap().to_vec();
    steps(&mut session, &train, 0..3);
    let trained = session.read(net.conv.weight()).unwrap().to_vec();
    session.save_checkpoint(&file).unwrap();
    session.reset(&net).unwrap();
    assert_eq!(session.read(net.conv.weight()).unwrap(), first);
    assert_eq!(session.read(net.norm.running_mean()).unwrap(), [0.0; 3]);
    session.load_weights(&file).unwrap();

    session.save_weights_as::<bf16>(&file).unwrap();
    let bytes = fs::read(&file).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(stored.tensor("conv.weight").unwrap().dtype(), Dtype::BF16);
    assert_eq!(stored.tensor("norm.num_batches_tracked").unwrap().data(), 3i64.to_le_bytes());
    session.load_weights(&file).unwrap();
    assert_eq!(widen(session.read(net.conv.weight()).unwrap()), widen(&narrow::<bf16>(&trained)));

    session.write(net.head.bias().unwrap(), [1e5, 0.0]).unwrap();
    assert_mentions(
        &session.save_weights_as::<f16>(&file).unwrap_err().to_string(),
        &["`head.bias`", "too big for f16"],
    );
    assert!(fs::read(&file).unwrap() == bytes);
}

#[test]
fn constant_weights_cannot_change() {
    let file = temporary_file();
    let (net, train, mut session) = trainer(&Options::new());
    session.save_weights(&file).unwrap();
    session.make_weights_constant();
    let outcomes = [
        session.write(net.norm.bias(), [0.0; 3]),
        session.load_weights(&file),
        session.reset_all(),
        session.run(&train, [0.0; 40]).map(drop),
    ];
    outcomes
        .into_iter()
        .for_each(|outcome| assert_mentions(&outcome.unwrap_err().to_string(), &["weights are constant"]));
}

#[test]
fn the_seed_and_the_random_state_decide_the_draws() {
    let graph = Graph::new();
    let (y, step) = graph.fwd(|| graph.constant::<f32, Shape![64]>(Init::fill(1.0)).dropout(0.5, Mode::Train));
    let program = graph.program("draw", sequence![step, download(y)]);
    let draw = |session: &mut Session| session.run(&program, ()).map(|()| session.read(y).unwrap().to_vec()).unwrap();
    let [mut first, mut second] = [1, 2].map(|seed| graph.compile_with(&Options::new().seed(seed)).unwrap());
    let expected = draw(&mut first);
    assert_ne!(draw(&mut second), expected);
    second.set_seed(first.seed());
    assert_eq!(draw(&mut second), expected);
    draw(&mut first);
    second.set_random_state(&first.random_state().unwrap()).unwrap();
    assert_eq!(draw(&mut second), draw(&mut first));
    first.reset_all().unwrap();
    assert_eq!(draw(&mut first), expected);
}

#[test]
fn schedules_and_settings_need_no_compiling() {
    let graph = Graph::new();
    let x = graph.variable::<f32, ()>("x", Init::zeros());
    let sgd = Sgd::new(&graph, 2.0).momentum(0.0).schedule(Schedule::cosine(6, 0.25).warm_up(2));
    let momentum = sgd.setting(Setting::Momentum);
    let program = graph.program("step", graph.update(|| sgd.update((-x).backward(x))));
    let mut session = graph.compile().unwrap();
    let step = |session: &mut Session| {
        session.write(x, 0.0).and_then(|()| session.run(&program, ())).unwrap();
        f64::from(session.read(x).unwrap())
    };
    let cosine = |quarters: f64| 2.0 * (0.25 + 0.375 * (1.0 + (std::f64::consts::FRAC_PI_4 * quarters).cos()));
    assert_close(
        "the rates",
        &[(); 8].map(|()| step(&mut session)),
        &[1.0, 2.0, 2.0, cosine(1.0), cosine(2.0), cosine(3.0), 0.5, 0.5],
        1e-6,
    );
    session.write(momentum, 0.5).unwrap();
    assert_eq!((step(&mut session), session.read(sgd.steps()).unwrap()), (0.75, 9));
    assert_mentions(
        &compile_error(|graph| _ = Adam::new(graph, 0.1).setting(Setting::Momentum)),
        &["`adam` has no setting Momentum"],
    );
}

/// These files stay as they are. With `WRITE_STORED_FILES` set, missing ones are written for a new format version.
#[test]
fn the_files_of_every_format_version_open() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    let [weights, checkpoint] =
        ["weights-1", "checkpoint-1"].map(|name| folder.join(name).with_extension("safetensors"));
    let options = Options::new().isa(tilewright::Isa::Portable);
    let (net, train, mut session) = trainer(&options);
    steps(&mut session, &train, 0..3);
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !checkpoint.exists() {
        session.save_weights(&weights).and_then(|()| session.save_checkpoint(&checkpoint)).unwrap();
    }
    let expected = (widen(session.read(net.head.weight()).unwrap()), widen(&steps(&mut session, &train, 3..6)));
    session.reset_all().and_then(|()| session.load_weights(&weights)).unwrap();
    assert_close("the weights", &widen(session.read(net.head.weight()).unwrap()), &expected.0, 1e-4);
    session.load_checkpoint(&checkpoint).unwrap();
    assert_close("the losses", &widen(&steps(&mut session, &train, 3..6)), &expected.1, 1e-4);
}
