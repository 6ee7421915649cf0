//! The command under a limit on its address space.
#![cfg(target_os = "linux")]

use std::process::Command;

use tilewright::prelude::*;

const OUTPUT_MIB: usize = 64;

#[test]
fn an_output_beyond_the_limit_is_an_error_and_never_an_abort() {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    let output = graph.variable_with_shape::<u8>("output", &[OUTPUT_MIB << 20], Init::zeros());
    graph.program("copy", download(output));
    graph.build(&Options::new()).unwrap().save(folder.path().join("model.tw")).unwrap();
    for file in ["y.npy", "y.npz", "y.safetensors"] {
        // The limit rises in steps that are smaller than a copy, so each copy is refused once.
        let limits = (2 * OUTPUT_MIB..16 * OUTPUT_MIB).step_by(OUTPUT_MIB / 2);
        let refusals = limits.clone().position(|mebibytes| {
            let script = format!("ulimit -v {} && exec \"$0\" run model.tw --outputs {file}", mebibytes << 10);
            let mut command = Command::new("sh");
            command.args(["-c", &script, env!("CARGO_BIN_EXE_tilewright")]).env("TILEWRIGHT_THREADS", "1");
            let done = command.current_dir(&folder).output().unwrap();
            let message = String::from_utf8_lossy(&done.stderr);
            assert!(matches!(done.status.code(), Some(0 | 77)), "{file} in {mebibytes} MiB: {message}");
            done.status.success()
        });
        assert!(refusals.is_some_and(|count| count > 0), "{file} was refused {refusals:?} times");
        assert!(std::fs::metadata(folder.path().join(file)).unwrap().len() > (OUTPUT_MIB << 20) as u64);
    }
}
