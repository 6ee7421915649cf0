//! `tilewright run`, `inspect` and `compile`.

use std::{fs, path::Path, process::Command};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tilewright::prelude::*;

#[codelet]
fn cube(x: f32) -> f32 {
    x * x * x
}

#[program]
fn look_up(table: &Tensor![f32; 3], x: Tensor![f32; 2], rows: Tensor![u32; 2]) -> (Tensor![f32; 2], Tensor![bool; 2]) {
    ((cube(x) + table.gather::<0, _>(rows)).named("sums"), x.less(0.0))
}

#[program]
fn double(x: Tensor![bf16; 2]) -> Tensor![bf16; 2] {
    x * 2.0
}

/// Runs the command in `folder`, and gives its status and all that it printed.
fn run(folder: &Path, words: &str) -> (i32, String) {
    let done = Command::new(env!("CARGO_BIN_EXE_tilewright"))
        .args(words.split_whitespace())
        .current_dir(folder)
        .output()
        .unwrap();
    (done.status.code().unwrap(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
}

fn prepared(rows: [i64; 2]) -> tempfile::TempDir {
    let graph = Graph::new();
    let folder = tempfile::tempdir().unwrap();
    look_up(&graph, &graph.variable("table", [10.0, 20.0, 30.0]));
    double(&graph);
    graph.compile().unwrap().save(folder.path().join("model.tw")).unwrap();
    let x = [2f64, -1.0].map(f64::to_le_bytes).concat();
    let rows = rows.map(i64::to_le_bytes).concat();
    let tensors = [("x", Dtype::F64, &x), ("rows", Dtype::I64, &rows)]
        .map(|(name, dtype, bytes)| (name, TensorView::new(dtype, vec![2], bytes).unwrap()));
    fs::write(folder.path().join("in.safetensors"), safetensors::serialize(tensors.clone(), None).unwrap()).unwrap();
    fs::write(folder.path().join("x.safetensors"), safetensors::serialize(tensors.into_iter().take(1), None).unwrap())
        .unwrap();
    folder
}

#[test]
fn tensors_pass_through_every_format() {
    let folder = prepared([2, 0]);
    let succeed = |words: &str| {
        let (status, text) = run(folder.path(), words);
        assert_eq!(status, 0, "{words}: {text}");
        text
    };
    succeed("run model.tw --program look_up --inputs in.safetensors --outputs out.safetensors");
    let bytes = fs::read(folder.path().join("out.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.tensor("sums").unwrap().data(), [38f32, 9.0].map(f32::to_le_bytes).concat());
    assert_eq!(file.tensor("output_1").unwrap().data(), [0, 1]);

    succeed("run model.tw --program double --inputs x.safetensors --outputs a.npy");
    succeed("run model.tw --program double --inputs a.npy --outputs b.npz");
    assert!(succeed("run model.tw --program double --inputs b.npz").contains("output: bf16 [2] [16.0, -8.0]"));
    assert!(succeed("run model.tw --program look_up --bench --profile-dir profile").contains("median_ms"));
    assert!(
        ["profile.txt", "profile.html", "trace.json"].iter().all(|name| folder
            .path()
            .join("profile")
            .join(name)
            .exists())
    );

    let summary = succeed("inspect model.tw");
    assert!(
        ["program look_up", "input  rows: u32 [2]", "output sums: f32 [2]", "table: f32 [3]"]
            .iter()
            .all(|part| summary.contains(part)),
        "{summary}"
    );
    for view in ["tensors", "phases", "graph-json", "graph-dot", "executable-json", "executable-dot"] {
        assert!(succeed(&format!("inspect model.tw --show {view}")).contains("rows"));
    }
}

#[test]
fn wrong_files_and_flags_are_named() {
    for (rows, words, status, part) in [
        ([0, 0], "run model.tw", 2, "`look_up`, `double`"),
        ([0, 0], "run model.tw --program look_up --inputs x.safetensors", 2, "`rows` is missing"),
        ([0, 0], "run model.tw --program double --inputs in.safetensors", 0, "note: `rows` is not an input"),
        ([0, 0], "run model.tw --program double --inputs model.tw", 2, "neither"),
        ([0, 0], "run model.tw --program double --inputs x.safetensors --weights x.safetensors", 2, "missing: `table`"),
        ([0, 0], "run model.tw --program look_up --inputs in.safetensors --outputs out.npy", 1, "holds one tensor"),
        ([0, -1], "run model.tw --program look_up --inputs in.safetensors", 2, "holds -1, which u32 cannot"),
        ([0, 3], "run model.tw --program look_up --inputs in.safetensors", 1, "holds 3 at position 1"),
        ([0, 0], "inspect in.safetensors", 2, "not a saved"),
        ([0, 0], "inspect absent.tw", 2, "absent.tw"),
    ] {
        let (got, text) = run(prepared(rows).path(), words);
        assert!(got == status && text.contains(part), "{words} gave {got}: {text}");
    }
}

#[test]
fn an_onnx_model_runs_and_compiles_to_a_saved_program() {
    let folder = prepared([0, 0]);
    let recorded = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/pytorch");
    fs::copy(recorded.join("vision.onnx"), folder.path().join("m.onnx")).unwrap();
    let bytes = fs::read(recorded.join("vision.safetensors")).unwrap();
    let input = [("any name", SafeTensors::deserialize(&bytes).unwrap().tensor("input").unwrap())];
    fs::write(folder.path().join("picture"), safetensors::serialize(input, None).unwrap()).unwrap();
    let run = |words: &str| run(folder.path(), words);

    let (status, printed) = run("run m.onnx --inputs picture");
    assert!(status == 0 && printed.starts_with("output: f32 [2, 5]"), "{printed}");
    assert_eq!(run("compile m.onnx -o m.tw").0, 0);
    assert_eq!(run("run m.tw --inputs picture").1, printed);
    assert_ne!(run("run m.onnx --inputs picture --data-type bfloat16").1, printed);
    assert!(run("inspect m.onnx").1.contains("input  input: f32 [2, 3, 10, 9]"));
    for (words, mention) in [
        ("run m.onnx --inputs x.safetensors", "must have the shape [2, 3, 10, 9], but has [2]"),
        ("run m.onnx --dim batch=2", "no dimension `batch`"),
        ("run m.onnx --tensor nothing --bench", "`nothing`"),
        ("run gone.onnx", "gone.onnx"),
        ("run m.tw --data-type half", "for ONNX"),
    ] {
        let (status, printed) = run(words);
        assert!(status == 2 && printed.contains(mention), "{words}: {printed}");
    }
}

#[test]
fn a_saved_program_becomes_a_crate() {
    let folder = prepared([2, 0]);
    let (status, text) = run(folder.path(), "compile model.tw --emit rust --inputs in.safetensors -o looks-up");
    assert_eq!(status, 0, "{text}");
    let read = |file: &str| fs::read_to_string(folder.path().join("looks-up").join(file)).unwrap();
    assert!(read("src/lib.rs").contains("pub fn look_up(&mut self, x: &[f32; 2], rows: &[u32; 2])"));
    assert!(read("Cargo.toml").contains("name = \"looks_up\"") && !read("Cargo.toml").contains("path ="));

    for (flags, message) in [
        ("--emit rust -o .", "is no generated crate"),
        ("--emit rust -o other --isa portable", "a crate picks its instruction set"),
        ("--emit rust -o other --tilewright-path .", "is no checkout"),
        ("-o other.tw --tilewright-path .", "add --emit rust"),
    ] {
        let (status, text) = run(folder.path(), &format!("compile model.tw {flags}"));
        assert!(status == 2 && text.contains(message), "{flags}: {status}, {text}");
    }
}
