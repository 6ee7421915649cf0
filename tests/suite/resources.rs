//! What sessions take of the machine. Each test has a process of its own, whose memory and limits it can watch.
#![cfg(target_os = "linux")]

use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use tilewright::ErrorKind;
use tilewright::prelude::*;

use crate::harness::{as_child, assert_mentions, child};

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
