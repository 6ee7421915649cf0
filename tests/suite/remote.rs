//! Remote buffers.

use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::*;

type Entry = Shape![300, 70];
type Buffer = RemoteBuffer<f32, Entry>;
const ELEMENTS: usize = 300 * 70;

/// Each load must see the store before it, and not the one after.
#[program]
fn shuffle(buffer: Buffer, offset: Tensor![i32], x: Tensor![f32; 70, 300]) -> [Tensor<f32, Entry>; 2] {
    let old = buffer.remote_load(1);
    buffer.remote_store(offset, x.transpose());
    let new = buffer.remote_load(1);
    buffer.remote_store(1, old + new);
    [old, buffer.remote_load(1)]
}

#[test]
fn loads_and_stores_keep_their_order_and_their_range() {
    let graph = Graph::new();
    let buffer = graph.remote_buffer("buffer", 50, Init::fill(1.0));
    let shuffle = shuffle(&graph, buffer);
    let x = ramp(ELEMENTS);
    let sum: Vec<f32> = (0..ELEMENTS).map(|at| 5.0 + x[at % 70 * 300 + at / 70]).collect();
    for options in every_isa() {
        let mut session = graph.compile_with(&options).unwrap();
        assert!(session.compiled().memory().tensor_bytes() < 10 * ELEMENTS * size_of::<f32>());
        session.write_entry(buffer, 1, vec![5.0; ELEMENTS]).unwrap();
        assert!(session.run(&shuffle, (1, &x)).unwrap() == [&[5.0; ELEMENTS][..], &sum]);
        for offset in [50, -1] {
            assert_mentions(
                &session.run(&shuffle, (offset, &x)).unwrap_err().to_string(),
                &["`buffer`", &format!("holds {offset}"), "50 entries"],
            );
        }
        assert!(session.read_entry(buffer, 1).unwrap() == sum);
        assert!([0, 2, 49].into_iter().all(|entry| session.read_entry(buffer, entry).unwrap() == [1.0; ELEMENTS]));
        assert_mentions(&session.read_entry(buffer, 50).unwrap_err().to_string(), &["index is 50", "50 entries"]);
        assert_mentions(
            &session.write_entry(buffer, 0, [1.0]).unwrap_err().to_string(),
            &["21000 elements", "1 were given"],
        );
    }
}

#[test]
fn a_file_outlives_its_session() {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    let buffer = graph.remote_buffer::<u32, Shape![2]>("buffer", 2, [1, 2, 3, 4]);
    let program = graph.program("double", graph.update(|| buffer.remote_store(1, buffer.remote_load(1) * 2u32)));
    let file = folder.path().join("entries");
    let start = |name: &str| graph.compile_with(&Options::new().remote_file(name, &file));
    for _ in 0..2 {
        let mut session = start("buffer").unwrap();
        session.run(&program, ()).unwrap();
        assert_mentions(&start("buffer").unwrap_err().to_string(), &["another session"]);
    }
    assert_eq!(std::fs::read(&file).unwrap(), [1u32, 2, 12, 16].map(u32::to_le_bytes).concat());
    assert_mentions(&start("other").unwrap_err().to_string(), &["`other`", "not a remote buffer"]);
    std::fs::write(&file, "notes").unwrap();
    assert_mentions(&start("buffer").unwrap_err().to_string(), &["has 5 bytes", "has 16"]);
    assert_eq!(std::fs::read(&file).unwrap(), b"notes");
}

#[test]
fn a_buffer_in_a_file_behaves_as_one_in_memory() {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    // It is initialised in several pieces, and each entry is split among tiles.
    let buffer = graph.remote_buffer("buffer", 15, Init::normal(1.0));
    let shuffle = shuffle(&graph, buffer);
    let checkpoint = folder.path().join("checkpoint");
    let entries = |session: &mut Session| -> Vec<f32> {
        (0..15).flat_map(|entry| session.read_entry(buffer, entry).unwrap().to_vec()).collect()
    };
    let history = |options: Options| {
        let mut session = graph.compile_with(&options.threads(3)).unwrap();
        let first = entries(&mut session);
        session.write_entry(buffer, 14, ramp(ELEMENTS)).unwrap();
        let loaded = session.run(&shuffle, (7, ramp(ELEMENTS))).unwrap().concat();
        let changed = entries(&mut session);
        session.save_checkpoint(&checkpoint).unwrap();
        session.reset_all().unwrap();
        assert!(entries(&mut session) == first);
        session.load_checkpoint(&checkpoint).unwrap();
        assert!(entries(&mut session) == changed);
        [first, loaded, changed]
    };
    let in_file = history(Options::new().remote_file("buffer", folder.path().join("entries")));
    assert!(in_file == history(Options::new()));

    let whole = Graph::new();
    let variable = whole.state::<f32, Shape![15, 300, 70]>("buffer", Init::normal(1.0));
    assert!(whole.compile().unwrap().read(variable).unwrap() == in_file[0], "the pieces continue one sequence");
}

#[test]
fn a_change_of_the_file_leaves_a_borrowed_entry_alone() {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    let buffer = graph.remote_buffer::<u8, Shape![2]>("buffer", 2, [1, 2, 3, 4]);
    let file = folder.path().join("entries");
    let mut session = graph.compile_with(&Options::new().remote_file("buffer", &file)).unwrap();
    let entry = session.read_entry(buffer, 1).unwrap();
    std::fs::write(&file, [5, 6, 7, 8]).unwrap();
    assert_eq!(std::hint::black_box(entry), [3, 4]);
    assert_eq!(session.read_entry(buffer, 1).unwrap(), [7, 8]);
}

#[test]
fn every_use_of_a_shortened_file_is_an_error() {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    let buffer: Buffer = graph.remote_buffer("buffer", 3, Init::fill(1.0));
    let (loaded, load) = graph.fwd(|| buffer.remote_load(2));
    let load = graph.program("load", sequence![load, download(loaded)]);
    let store = graph.program("store", graph.update(|| buffer.remote_store(2, Tensor::zeros())));
    let file = folder.path().join("entries");
    let mut session = graph.compile_with(&Options::new().threads(2).remote_file("buffer", &file)).unwrap();
    let whole = std::fs::read(&file).unwrap();

    std::fs::write(&file, "short").unwrap();
    let errors = [
        session.read_entry(buffer, 2).unwrap_err(),
        session.write_entry(buffer, 2, ramp(ELEMENTS)).unwrap_err(),
        session.run(&load, ()).unwrap_err(),
        session.run(&store, ()).unwrap_err(),
        session.reset_all().unwrap_err(),
        session.save_checkpoint(folder.path().join("checkpoint")).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Io, "{error}");
        assert_mentions(&error.to_string(), &["entries", "has 5 bytes", "has 252000"]);
    }
    assert_eq!(std::fs::read(&file).unwrap(), b"short");

    std::fs::write(&file, whole).unwrap();
    session.run(&load, ()).unwrap();
    assert!(session.read(loaded).unwrap() == [1.0; ELEMENTS]);
}

dim!(Width);

#[test]
fn a_wrong_shape_or_a_constant_out_of_range_does_not_compile() {
    let error = |offset: usize, width: usize| {
        compile_error(|graph| {
            graph.bind(Width(2));
            let buffer = graph.remote_buffer::<f32, Shape![Width]>("buffer", 3, Init::zeros());
            graph.bind(Width(width));
            let _ = graph.update(|| buffer.remote_store(offset, Tensor::zeros()));
        })
    };
    assert_mentions(&error(3, 2), &["offset is 3", "3 entries"]);
    assert_mentions(&error(0, 5), &["is f32 [2]", "f32 [5]"]);
}
