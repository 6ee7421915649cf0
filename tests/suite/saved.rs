//! Saved programs and the compile cache.

use std::{fs, path::Path};

use tilewright::prelude::*;
use tilewright::{ErrorKind, Isa};

use crate::harness::*;
use crate::reference::Random;

#[codelet]
fn softsign(x: f32) -> f32 {
    x / (1.0 + x.abs())
}

#[codelet]
fn running_sum(x: &[f32], sums: &mut [f32], start: f32) {
    sums.iter_mut().zip(x).fold(start, |total, (sum, x)| {
        *sum = total + x;
        *sum
    });
}

#[codelet]
fn copied<T: Element>(x: &[T], y: &mut [T]) {
    y.copy_from_slice(x);
}

#[derive(Module)]
struct Net {
    conv: Conv2d<16, 16, 3>,
    embed: Embedding<3, 4>,
    gru: Gru<4, 4>,
    norm: LayerNorm<4>,
    attention: MultiHeadAttention<4, 2>,
}

type Learn = Program<(Tensor![f32; 2, 16, 8, 8], Tensor![u32; 2]), (Tensor![f32], Tensor![u32; 2])>;

/// Every operator that a file can hold is in this program or in `side`.
#[program]
fn learn(net: &Net, sgd: &Sgd, x: Tensor![f32; 2, 16, 8, 8], y: Tensor![u32; 2]) -> (Tensor![f32], Tensor![u32; 2]) {
    let x = softsign(net.conv.forward(x)).max_pool::<4>().reshape::<Shape![2, 16, 4]>().dropout(0.25, Mode::Train);
    let x = net.attention.forward(net.norm.forward(x), &Attention::new().causal());
    let last = net.gru.over(x.swap_axes::<0, 1>()).lengths(y + 9u32).last() + net.embed.forward(y);
    let logits = last.softmax::<1>().pad::<1, 1, 0>() * Tensor::<f32, Shape![2]>::constant([2.0, 3.0]).sum_all();
    let loss = logits.cross_entropy(y);
    sgd.update(loss.backward(net));
    (loss.named("loss"), logits.argmax::<1>())
}

fn twice() -> HostFunction<Tensor![f32; 3], Tensor![f32; 3]> {
    HostFunction::new("twice")
}

fn side(graph: &Graph) {
    let x = graph.state::<f32, Shape![3]>("x", [1.0, 2.0, 3.0]);
    let y = graph.state::<f32, Shape![3]>("y", Init::zeros());
    let buffer = graph.remote_buffer::<f32, Shape![3]>("buffer", 2, Init::fill(1.0));
    let (sums, step) = graph.function("sums", |x: Tensor![f32; 3]| running_sum::rows(x, 0.5)).call(x);
    let grow = graph.update(|| x.assign(twice().call(sums) + buffer.remote_load(1)));
    let mut set = graph.compute_set("copy");
    set.add(1, copied::vertex(x, y));
    let body = while_loop(x.sum_all().less(50.0), sequence![step, grow]).label("loop");
    graph
        .program("side", sequence![body, if_else(x.max_all().greater(0.0), set.into_step(), sequence![]), download(y)]);
}

fn build(options: &Options) -> Compiled {
    let graph = Graph::new();
    learn(&graph, &graph.module("net"), &Sgd::new(&graph, 0.1));
    side(&graph);
    graph.build(options).unwrap()
}

/// What both programs give, found by name alone.
fn results(session: &mut Session) -> Vec<f64> {
    let compiled = session.compiled().clone();
    let learn: Learn = compiled.program("learn").unwrap();
    let side: Program = compiled.program("side").unwrap();
    let mut results: Vec<f64> =
        (0..3).map(|step| session.run(&learn, (Random(step).floats(2048), [2, 1])).unwrap().0.into()).collect();
    let mut streams = Streams::new().function(&twice(), |x| Ok(x.iter().map(|x| 2.0 * x).collect::<Vec<_>>()));
    session.run_with(&side, (), &mut streams).unwrap();
    results.extend(widen(session.read(compiled.tensor::<f32, Shape![3]>("side.y").unwrap()).unwrap()));
    results
}

fn bytes_of(compiled: &Compiled) -> Vec<u8> {
    let mut bytes = Vec::new();
    compiled.save_to(&mut bytes).map(|()| bytes).unwrap()
}

#[test]
fn a_loaded_program_goes_on_where_the_saved_one_stood() {
    for options in every_isa() {
        let mut session = build(&options.clone().seed(5)).start().unwrap();
        let mut bytes = Vec::new();
        assert_eq!(results(&mut session)[3..], [10.0, 26.0, 54.0]);
        session.save_to(&mut bytes).unwrap();
        let expected = results(&mut session);
        for (options, is_reused) in [(Options::new().threads(1), true), (options.tiles(5), false)] {
            let loaded = Compiled::load_from(&bytes[..], &options).unwrap();
            assert_eq!((loaded.passes().is_empty(), loaded.isa()), (is_reused, session.compiled().isa()));
            assert_eq!(loaded.plans().count(), session.compiled().plans().count());
            assert_eq!(results(&mut loaded.start().unwrap()), expected);
        }
    }
}

#[test]
fn a_program_saved_for_avx512_runs_on_portable_code() {
    let expected = results(&mut build(&Options::new().isa(Isa::Portable)).start().unwrap());
    if let Some(file) = as_child() {
        let loaded = Compiled::load(file, &Options::new()).unwrap();
        assert_eq!((loaded.isa(), loaded.tiles()), (Isa::Portable, 64));
        return assert_eq!(results(&mut loaded.start().unwrap()), expected);
    }
    let file = temporary_file();
    let compiled = build(&Options::new().isa(Isa::Avx512).tiles(64));
    assert_eq!(compiled.isa(), Isa::Avx512);
    compiled.save(&file).unwrap();
    assert!(
        child("saved::a_program_saved_for_avx512_runs_on_portable_code", &file)
            .env("TILEWRIGHT_ISA", "portable")
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn compiling_twice_gives_the_same_bytes() {
    assert!(bytes_of(&build(&Options::new())) == bytes_of(&build(&Options::new())));
}

#[test]
fn a_program_without_weights_asks_for_them() {
    let file = temporary_file();
    let compiled = build(&Options::new());
    let mut full = compiled.start().unwrap();
    full.save_weights(&file).unwrap();
    let mut empty =
        Compiled::load_from(&bytes_of(&compiled.without_weights())[..], &Options::new()).unwrap().start().unwrap();
    let side: Program = empty.compiled().program("side").unwrap();
    assert_mentions(&empty.run(&side, ()).unwrap_err().to_string(), &["loaded or written", "`net.conv.weight`"]);
    empty.load_weights(&file).unwrap();
    assert_eq!(results(&mut empty), results(&mut full));
}

#[test]
fn a_damaged_or_newer_file_is_named() {
    let good = bytes_of(&build(&Options::new()));
    let message = |bytes: &[u8]| {
        let error = Compiled::load_from(bytes, &Options::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::File);
        error.to_string()
    };
    let flipped = |position: usize| [&good[..position], &[good[position] ^ 2], &good[position + 1..]].concat();
    for length in [3, 30, 60, good.len() / 2, good.len() - 1] {
        assert_mentions(&message(&good[..length]), &["truncated"]);
    }
    for position in (20..good.len()).step_by(good.len() / 40).chain([good.len() - 1]) {
        assert_mentions(&message(&flipped(position)), &["checksum"]);
    }
    (0..20).for_each(|position| drop(message(&flipped(position))));
    assert_mentions(&message(&flipped(8)), &["version is 3", "newer"]);
    assert_mentions(&message(b"{}"), &["not a saved"]);
}

/// The file with `old` replaced by as many other bytes, and a checksum that fits.
fn forged(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let positions: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(old.as_bytes())).collect();
    assert!(!positions.is_empty(), "{old}");
    positions.into_iter().for_each(|at| bytes[at..at + old.len()].copy_from_slice(new.as_bytes()));
    let checksum = blake3::hash(&bytes[52..]);
    bytes[20..52].copy_from_slice(checksum.as_bytes());
    bytes
}

#[test]
fn codelets_travel_as_expressions_or_by_name() {
    let compiled = build(&Options::new());
    let bytes = bytes_of(&compiled);
    let expected = results(&mut compiled.start().unwrap());
    let load = |old, new| Compiled::load_from(&forged(&bytes, old, new)[..], &Options::new());
    assert_eq!(results(&mut load("softsign", "stranger").unwrap().start().unwrap()), expected);
    assert_mentions(
        &load("running_sum", "unknown_sum").unwrap_err().to_string(),
        &["`unknown_sum(&[f32], &mut [f32], f32)`", "not linked"],
    );
    assert_mentions(&load("\"MaxPool\"", "\"MaxPond\"").unwrap_err().to_string(), &["MaxPond", "newer"]);
    assert_mentions(&load("\"inputs\":[1", "\"inputs\":[9").unwrap_err().to_string(), &["cannot have"]);
}

#[derive(Clone, Copy)]
struct Opaque(f32);

#[codelet]
fn filled(x: &[f32], y: &mut [f32], value: Opaque) {
    y.fill(value.0 + x[0]);
}

#[test]
fn a_scalar_that_cannot_be_stored_is_named() {
    let graph = Graph::new();
    graph.program("fill", download(filled::rows(graph.constant::<f32, Shape![2]>(Init::zeros()), Opaque(1.0))));
    assert_mentions(
        &graph.build(&Options::new()).unwrap().save_to(Vec::new()).unwrap_err().to_string(),
        &["`filled`", "scalar"],
    );
}

#[test]
fn names_and_types_are_checked() {
    let compiled = build(&Options::new());
    let errors = [
        (compiled.program::<(), ()>("teach").unwrap_err(), "only `learn`, `side`"),
        (compiled.program::<Tensor![f32], ()>("learn").unwrap_err(), "takes 2 tensors (`x`, `y`)"),
        (
            compiled.tensor::<f32, Shape![4, 4]>("net.embed.weight").unwrap_err(),
            "is f32 [3, 4], but its type here says f32 [4, 4]",
        ),
        (compiled.tensor::<i64, AnyShape>("loss").unwrap_err(), "says i64"),
        (compiled.tensor::<f32, AnyShape>("nothing").unwrap_err(), "no variable, input or output"),
        (compiled.remote_buffer::<f32, Shape![3]>("x").unwrap_err(), "no remote buffer"),
    ];
    errors.iter().for_each(|(error, part)| assert_mentions(&error.to_string(), &[part]));
    let buffer = compiled.remote_buffer::<f32, Shape![3]>("buffer").unwrap();
    assert_eq!(compiled.start().unwrap().read_entry(buffer, 1).unwrap(), [1.0; 3]);
}

#[test]
fn the_cache_serves_only_the_same_compilation() {
    let folder = tempfile::tempdir().unwrap();
    let cached = |max_bytes| Options::new().cache(folder.path().join("cache"), max_bytes);
    let entries =
        || folder.path().join("cache").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let [first, second] = [(); 2].map(|()| build(&cached(u64::MAX)));
    assert!(!first.passes().is_empty() && second.passes().is_empty());
    assert_eq!(results(&mut first.start().unwrap()), results(&mut second.start().unwrap()));

    let [entry] = &entries()[..] else { panic!("there is one entry") };
    let good = fs::read(entry).unwrap();
    fs::write(entry, &good[..100]).unwrap();
    assert!(!build(&cached(u64::MAX)).passes().is_empty() && fs::read(entry).unwrap() == good);

    let scaled = |factor: f32| {
        let graph = Graph::new();
        graph.program("scale", download(graph.variable::<f32, ()>("x", Init::zeros()) * factor));
        graph.build(&cached(u64::MAX)).unwrap().passes().is_empty()
    };
    assert_eq!([2.0, 3.0, 2.0].map(scaled), [false, false, true]);

    fs::write(folder.path().join("cache/notes.txt"), vec![0; 10 * good.len()]).unwrap();
    std::thread::scope(|scope| {
        for tiles in [2, 2, 3, 4] {
            let options = cached(good.len() as u64).tiles(tiles);
            scope.spawn(move || assert_eq!(build(&options).tiles(), tiles));
        }
    });
    let total: u64 = entries().iter().map(|entry| entry.metadata().unwrap().len()).sum();
    assert!((10 * good.len() as u64..=11 * good.len() as u64).contains(&total) && !entry.exists());
}

/// The file stays as it is. With `WRITE_STORED_FILES` set, a missing one is written for a new format version.
#[test]
fn the_program_of_every_format_version_opens() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1.tw");
    let options = Options::new().isa(Isa::Portable).tiles(2);
    let mut session = build(&options).start().unwrap();
    results(&mut session);
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !file.exists() {
        session.save(&file).unwrap();
    }
    let stored = test_file("stored/program-1.tw");
    let loaded = results(&mut Compiled::load_from(&stored[..], &Options::new().tiles(3)).unwrap().start().unwrap());
    assert_close("the results", &loaded, &results(&mut session), 1e-5);
}

dim!(Steps);

#[test]
fn a_saved_recurrence_does_not_grow_with_its_length() {
    let bytes = |steps: usize| {
        let graph = Graph::new();
        graph.bind(Steps(steps));
        let gru: Gru<8, 24> = graph.module("gru");
        let sgd = Sgd::new(&graph, 0.1);
        let x = graph.input::<f32, Shape![Steps, 4, 8]>("x");
        graph.program(
            "train",
            sequence![upload(x), graph.update(|| sgd.update(gru.forward(x).sum_all().backward(&gru)))],
        );
        bytes_of(&graph.build(&Options::new().threads(2).tiles(2)).unwrap()).len()
    };
    let [short, long] = [500, 5000].map(bytes);
    assert!(long < short + short / 20, "{short} bytes become {long}");
}
