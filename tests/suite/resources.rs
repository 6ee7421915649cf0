//! What sessions take of the machine. Each test has a process of its own, whose memory and limits it can watch.
#![cfg(target_os = "linux")]

use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use tilewright::prelude::*;
use tilewright::{ErrorKind, Inputs};

use crate::harness::{as_child, assert_mentions, child, every_isa};

const MIB: usize = 1 << 20;

fn in_own_process(test: impl FnOnce()) {
    if as_child().is_some() {
        return test();
    }
    // An emulator has memory of its own, and ignores limits.
    if std::env::var_os("TEST_RUNNER").is_none() {
        let mut command = child(std::thread::current().name().unwrap(), Path::new("own"));
        let output = command.env_remove("TILEWRIGHT_THREADS").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// A size in `/proc/self/status`, in bytes.
fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn resident() -> usize {
    status("RssAnon:")
}

#[test]
fn scattered_entries_take_little_more_than_their_pages() {
    in_own_process(|| {
        const ENTRIES: usize = 1 << 22;
        let graph = Graph::new();
        let buffer = graph.remote_buffer::<f32, Shape![64]>("buffer", ENTRIES, Init::zeros());
        let index = graph.input::<u32, ()>("index");
        let copy = graph.update(|| buffer.remote_store(index, buffer.remote_load(0)));
        let copy = graph.program("copy", sequence![upload(index), copy]);
        let mut session = graph.compile().unwrap();
        let before = resident();
        for entry in (0..ENTRIES).step_by(ENTRIES / 200) {
            session.write_entry(buffer, entry, [1.0; 64]).unwrap();
            session.write(index, (ENTRIES - 1 - entry) as u32).and_then(|()| session.run(&copy, ())).unwrap();
        }
        assert_eq!(session.read_entry(buffer, ENTRIES - 1).unwrap(), [1.0; 64]);
        session.reset_all().unwrap();
        assert_eq!(session.read_entry(buffer, ENTRIES - 1).unwrap(), [0.0; 64]);
        let growth = resident().saturating_sub(before);
        // That is 400 pages of up to 64 KiB, with room to spare.
        assert!(growth < 32 * MIB, "{growth} bytes became resident");
    });
}

#[test]
fn small_sessions_take_little_more_than_their_tensors() {
    in_own_process(|| {
        let mut sessions = Vec::new();
        for bytes in [330_000, 1_100_000, 2_200_000] {
            let graph = Graph::new();
            let _ = graph.variable_with_shape::<u8>("state", &[bytes], vec![1; bytes]);
            let compiled = graph.build(&Options::new()).unwrap();
            let before = resident();
            sessions.extend((0..40).map(|_| compiled.start().unwrap()));
            let each = resident().saturating_sub(before) / 40;
            assert!(each < bytes * 3 / 2, "a session of {bytes} bytes takes {each}");
        }
    });
}

#[test]
fn each_session_follows_the_mask_of_its_own_thread() {
    in_own_process(|| {
        let graph = Graph::new();
        let x = graph.state::<f32, Shape![1024, 1024]>("x", Init::zeros());
        graph.program("step", graph.update(|| x.assign(x.exp())));
        let describe = |options: Options| format!("{:?}", graph.compile_with(&options).unwrap());
        let all = sched_getaffinity(None).unwrap();
        let cores = std::thread::available_parallelism().unwrap().get();
        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        for (mask, threads) in [(one, 1), (all, cores), (one, 1)] {
            sched_setaffinity(None, &mask).unwrap();
            assert_eq!(describe(Options::new()), describe(Options::new().threads(threads)));
        }
    });
}

/// Lets the address space grow by only so much more, as `ulimit -v` does.
fn leave_room_for(bytes: usize) {
    let current = Some((status("VmSize:") + bytes) as u64);
    setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();
}

#[track_caller]
fn assert_out_of_memory<T>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.err().expect("there is no room for this");
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert_mentions(&error.to_string(), parts);
}

#[test]
fn an_output_beyond_the_address_space_is_an_error() {
    in_own_process(|| {
        let graph = Graph::new();
        let output = graph.variable_with_shape::<u8>("output", &[1024 * MIB], Init::zeros());
        graph.program("copy", download(output));
        let compiled = graph.build(&Options::new().threads(1)).unwrap();
        // The tensor fits, but not together with its copy.
        leave_room_for(1200 * MIB);
        assert_out_of_memory(compiled.start(), &["1073741824"]);
        // Here the two fit the limit, but not beside what else the process holds.
        leave_room_for(8192 * MIB);
        let _held = std::hint::black_box(vec![0u8; 2048 * MIB]);
        leave_room_for(500 * MIB);
        assert_out_of_memory(compiled.start(), &["`output`", "refused"]);
        assert_eq!(tilewright::machine_memory().map(|bytes| bytes as u64), getrlimit(Resource::As).current);
    });
}

#[test]
fn a_checkpoint_needs_no_room_for_a_remote_file() {
    in_own_process(|| {
        let graph = Graph::new();
        let folder = tempfile::tempdir().unwrap();
        graph.remote_buffer::<u8, Shape![1024]>("buffer", 24 << 10, Init::zeros());
        let options = Options::new().threads(1).remote_file("buffer", folder.path().join("entries"));
        let mut session = graph.compile_with(&options).unwrap();
        let before = status("VmHWM:");
        session.save_checkpoint(folder.path().join("checkpoint")).unwrap();
        let growth = status("VmHWM:").saturating_sub(before);
        assert!(growth < 12 * MIB, "the peak has risen by {growth} bytes");
    });
}

#[test]
fn a_session_outlives_copies_that_do_not_fit() {
    in_own_process(|| {
        const BYTES: usize = 128 * MIB;
        let graph = Graph::new();
        let input = graph.input_with_shape::<u8>("input", &[BYTES]);
        let variable = graph.variable_with_shape::<u8>("variable", &[BYTES], Init::zeros());
        let output = graph.variable_with_shape::<u8>("output", &[BYTES], Init::zeros());
        let copy = graph.program("copy", download(output));
        let mut session = graph.compile_with(&Options::new().threads(1)).unwrap();
        let data = vec![0; BYTES];
        let mut batches = Vec::new();
        leave_room_for(BYTES / 4);
        assert_out_of_memory(session.write(input, &data), &["134217728"]);
        assert_out_of_memory(session.read(variable), &["134217728"]);
        assert_out_of_memory(session.reset(variable), &["`variable`"]);
        assert_out_of_memory(
            session.run_with(&copy, (), &mut Streams::new().output(output, &mut batches)),
            &["`output`"],
        );
        leave_room_for(4 * BYTES);
        assert!(session.read(variable).unwrap() == data);
    });
}

/// What `work` gives, and how far it has raised the resident memory at its peak.
fn with_peak<R>(work: impl FnOnce() -> R) -> (R, usize) {
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = status("VmRSS:");
    let result = work();
    (result, status("VmHWM:").saturating_sub(before))
}

const TENSORS: usize = 12;
const TENSOR_BYTES: usize = 4 * MIB;
const FILE_BYTES: usize = TENSORS * TENSOR_BYTES;

#[test]
fn an_onnx_file_is_held_once_however_often_it_is_opened_or_saved() {
    use tilewright::onnx::Model;

    use crate::onnx::builder::{self as proto, FLOAT, field, number};

    in_own_process(|| {
        let folder = tempfile::tempdir().unwrap();
        let [path, copy, split] = ["model", "copy", "split"].map(|name| folder.path().join(name));
        // Raw and typed elements take turns, in initializers and in the attributes of nodes.
        let part = |index: usize| {
            let name = format!("w{index}");
            let elements = field([9, 4][index % 2], vec![index as u8 + 1; TENSOR_BYTES]);
            let tensor = proto::tensor(&name, FLOAT, &[TENSOR_BYTES as i64 / 4], elements);
            if !index.is_multiple_of(3) {
                return tensor;
            }
            proto::node("Constant", "", &name, &[field(5, [field(1, "value"), number(20, 4), tensor].concat())])
        };
        std::fs::write(&path, proto::file(13, &Vec::from_iter((0..TENSORS).map(part)))).unwrap();

        let (model, peak) = with_peak(|| Model::open(&path).unwrap());
        assert!(peak < FILE_BYTES * 5 / 4, "opening took {peak} bytes");
        std::fs::remove_file(&path).unwrap();
        let ((), peak) = with_peak(|| {
            model.save(&copy).unwrap();
            Model::open(&copy).unwrap().with_external_data("data").save(&split).unwrap();
            Model::open(&split).unwrap();
        });
        assert!(peak < FILE_BYTES / 4, "saving and opening again took {peak} bytes");
        assert!(std::fs::metadata(&copy).unwrap().len() > FILE_BYTES as u64);
    });
}

#[test]
fn weights_and_saved_programs_are_held_once_while_they_load() {
    in_own_process(|| {
        const COLUMNS: usize = TENSOR_BYTES / 4;
        let folder = tempfile::tempdir().unwrap();
        let [weights, checkpoint, program, bare] = ["w", "c", "p", "b"].map(|name| folder.path().join(name));
        {
            let graph = Graph::new();
            for index in 0..TENSORS {
                let _: Tensor![f32; { COLUMNS }] =
                    graph.variable(&format!("w{index}"), vec![index as f32 + 1.0; COLUMNS]);
            }
            let mut session = graph.compile().unwrap();
            session.save_weights(&weights).unwrap();
            session.save_checkpoint(&checkpoint).unwrap();
            session.save(&program).unwrap();
            session.compiled().clone().without_weights().save(&bare).unwrap();
        }
        let start = |path: &Path| Compiled::load(path, &Options::new()).unwrap().start().unwrap();
        let loads: [(&str, &dyn Fn() -> Result); 3] = [
            ("weights", &|| start(&bare).load_weights(&weights)),
            ("a checkpoint", &|| start(&bare).load_checkpoint(&checkpoint)),
            ("a program", &|| Compiled::load(&program, &Options::new()).map(drop)),
        ];
        for (what, load) in loads {
            let ((), peak) = with_peak(|| load().unwrap());
            assert!(peak < FILE_BYTES * 3 / 2, "loading {what} took {peak} bytes");
        }
    });
}

dim!(Rows);

type Wide = [Linear<1024, 1024>; TENSORS];

#[program]
fn wide(layers: &Wide, rows: Rows, x: Tensor![f32; Rows, 1024]) -> Tensor![f32; Rows, 1024] {
    layers.iter().fold(x, |x, layer| layer.forward(x).relu())
}

#[test]
fn all_sizes_and_sessions_share_one_copy_of_the_weights() {
    in_own_process(|| {
        for options in every_isa() {
            let before = resident();
            let graph = Graph::new();
            let layers: Wide = graph.module("layers");
            let fixed = graph.for_sizes([1, 2, 3, 16], |rows| wide(&graph, &layers, Rows(rows)));
            let any = graph.for_any_size(Rows(1), |graph, rows| wide(graph, &layers, rows));
            let compiled = graph.build(&options).unwrap();
            let mut sessions = Vec::from_iter((0..3).map(|_| compiled.start().unwrap()));
            for (session, rows) in sessions.iter_mut().zip([1, 2, 16]) {
                let expected = session.run(&fixed, vec![1.0; rows * 1024]).unwrap().to_vec();
                assert_eq!(session.run(&any, vec![1.0; (rows + 4) * 1024]).unwrap()[..rows * 1024], expected);
            }
            let growth = resident().saturating_sub(before);
            assert!(growth < FILE_BYTES * 3 / 2, "{options:?} took {growth} bytes");
            let first = compiled.tensor::<f32, AnyShape>("layers.0.weight").unwrap();
            assert!(sessions[0].read(first).unwrap().iter().any(|&weight| weight != 0.0));
        }
    });
}

#[test]
fn memory_stays_flat_under_requests_of_many_sizes() {
    use crate::onnx::builder::{FLOAT, floats, input, model, nodes, output, scalar};

    in_own_process(|| {
        let lines = ["h = MatMul x,w", "mask = Greater h,zero", "at = NonZero mask", "y = Add at,at"];
        let parts = [
            input("x", FLOAT, "n,16"),
            floats("w", &[16, 1], &[1.0; 16]),
            scalar("zero", 0.0),
            nodes(&lines),
            output("y"),
        ];
        let predictor = model(18, &parts).inference().predictor(&Options::new().plan_cache(MIB / 4)).unwrap();
        let x = vec![1f32; 16 * 400];
        let serve = |requests: usize| {
            std::thread::scope(|scope| {
                for caller in 0..8 {
                    let (predictor, x) = (&predictor, &x);
                    scope.spawn(move || {
                        for rows in (0..requests / 8).map(|request| (request * 131 + caller * 53) % 400) {
                            let outputs = predictor.run(&Inputs::new().with("x", [rows, 16], &x[..rows * 16])).unwrap();
                            assert_eq!(outputs.get::<i64>("y").unwrap().1, [2, rows]);
                        }
                    });
                }
            });
        };
        serve(400);
        let before = resident();
        serve(1200);
        let growth = resident().saturating_sub(before);
        assert!(growth < 2 * MIB, "{growth} bytes became resident");
    });
}
