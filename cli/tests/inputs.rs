//! The files that `run` and `compile` read and write, and their notes.

use std::io::{Cursor, Write};
use std::{fs, path::Path, process::Command};

use tilewright::prelude::*;
use zip::{ZipWriter, write::SimpleFileOptions};

#[allow(dead_code)]
#[path = "../../tests/suite/onnx/builder.rs"]
mod builder;

/// What the builder needs of the library's tests.
mod harness {
    pub type Any<T> = tilewright::Tensor<T, tilewright::AnyShape>;

    pub fn every_isa() -> impl Iterator<Item = tilewright::Options> {
        tilewright::Isa::available().map(|isa| tilewright::Options::new().isa(isa))
    }
}

use builder::{FLOAT, INT64, file, floats, input, ints, node, output};

const HALF: i64 = 10;
const INT8: i64 = 3;

/// A folder in which the command runs.
struct Folder(tempfile::TempDir);

impl Folder {
    /// With `m.onnx`, which has these parts and the output `y`.
    fn with_model(parts: &[Vec<u8>]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("m.onnx", &file(14, &[parts.concat(), output("y")]));
        folder
    }

    /// With a model that gives its input.
    fn with_identity(kind: i64, shape: &str) -> Self {
        Self::with_model(&[input("x", kind, shape), node("Identity", "x", "y", &[])])
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    /// Checks the status and parts of what it prints, and gives all of that.
    #[track_caller]
    fn expect(&self, words: &str, status: i32, parts: &[&str]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilewright"));
        let done = command.args(words.split_whitespace()).current_dir(&self.0).output().unwrap();
        let text = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        assert_eq!(done.status.code(), Some(status), "{words}: {text}");
        assert!(parts.iter().all(|part| text.contains(part)), "{words} lacks one of {parts:?}: {text}");
        text
    }
}

fn npy_with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn npy<T: Element>(code: &str, values: &[T]) -> Vec<u8> {
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({},), }}\n", values.len());
    npy_with_header(&header, bytemuck::cast_slice(values))
}

fn npz(arrays: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in arrays {
        writer.start_file(format!("{name}.npy"), SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

#[test]
fn an_input_that_overflows_is_refused() {
    for (kind, array, status, part) in [
        (FLOAT, npy("<f8", &[1.0, 1e300]), 2, "`x` holds 1e300, which is too big for f32"),
        (HALF, npy("<f4", &[1f32, -1e6]), 2, "`x` holds -1e6, which is too big for f16"),
        (HALF, npy("<i4", &[1, 70_000]), 2, "`x` holds 7e4, which is too big for f16"),
        (INT8, npy("<i8", &[1i64, 128]), 2, "`x` holds 128, which i8 cannot"),
        (HALF, npy("<f8", &[65_519.0, f64::NEG_INFINITY]), 0, "[65504.0, -inf]"),
    ] {
        let folder = Folder::with_identity(kind, "2");
        folder.write("x.npy", &array);
        folder.expect("compile m.onnx -o m.tw", 0, &[]);
        folder.expect("run m.onnx --inputs x.npy", status, &[part]);
        folder.expect("run m.tw --inputs x.npy", status, &[part]);
    }
    let folder = Folder::with_model(&[]);
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (1, 1)}\n";
    folder.write("dy.npy", &npy_with_header(header, &1e6f32.to_le_bytes()));
    let layer = "conv-layer --input-channels=1 --output-channels=1 --field={} --data-type=half --bwd-in-file=dy.npy";
    folder.expect(layer, 2, &["--bwd-in-file holds 1e6"]);
}

#[test]
fn other_arrays_and_integers_are_taken_with_a_note() {
    let folder = Folder::with_identity(FLOAT, "2");
    let words = npy("<U1", &[97u32, 98]);
    folder.write(
        "batch.npz",
        &npz(&[("labels", npy("<i8", &[3i64])), ("x", npy("|u1", &[7u8, 255])), ("words", words.clone())]),
    );
    folder.write("wrong.npz", &npz(&[("labels", npy("<i8", &[3i64])), ("x", words)]));
    folder.write("none.npz", &npz(&[("a", npy("<f4", &[1f32, 2.0])), ("b", npy("<f4", &[1f32, 2.0]))]));
    folder.expect("compile m.onnx --inputs batch.npz -o m.tw", 0, &["note: `labels` is not an input"]);
    for model in ["m.onnx", "m.tw"] {
        let parts = ["[7.0, 255.0]", "note: `labels` is not", "note: `words` is not", "note: `x` holds U8"];
        let text = folder.expect(&format!("run {model} --inputs batch.npz"), 0, &parts);
        assert_eq!(text.matches("note:").count(), 3, "{text}");
        folder.expect(&format!("run {model} --inputs wrong.npz"), 2, &["`x`", "<U1"]);
        folder.expect(&format!("run {model} --inputs none.npz"), 2, &["`x` is missing"]);
    }
}

#[test]
fn inputs_that_became_constants_are_named_and_checked() {
    let folder =
        Folder::with_model(&[input("x", FLOAT, "2"), input("shape", INT64, "2"), node("Reshape", "x,shape", "y", &[])]);
    for (name, shape) in [("row.npz", [1i64, 2]), ("column.npz", [2, 1])] {
        folder.write(name, &npz(&[("x", npy("<f4", &[1f32, 2.0])), ("shape", npy("<i8", &shape))]));
    }
    folder.write("x.npy", &npy("<f4", &[3f32, 4.0]));
    folder.expect("compile m.onnx --inputs row.npz -o m.tw", 0, &["note: ", "constants of the program: `shape`\n"]);
    folder.expect("inspect m.tw", 0, &["constant shape: i64 [2]"]);
    folder.expect("run m.tw --inputs row.npz", 0, &["y: f32 [1, 2] [1.0, 2.0]"]);
    folder.expect("run m.tw --inputs x.npy", 0, &["y: f32 [1, 2] [3.0, 4.0]"]);
    folder.expect("run m.tw --inputs column.npz", 2, &["`shape` became a constant"]);
    folder.expect("run m.onnx --inputs column.npz", 0, &["y: f32 [2, 1]"]);
}

#[test]
fn inspect_agrees_with_run_on_a_computed_mask() {
    let nodes = [node("Greater", "x,zero", "mask", &[]), node("NonZero", "mask", "y", &[])].concat();
    let folder = Folder::with_model(&[input("x", FLOAT, "2"), floats("zero", &[], &[0.0]), nodes]);
    folder.expect("inspect m.onnx", 0, &["every operator is supported"]);
    folder.expect("run m.onnx --bench", 0, &["median_ms"]);
    folder.expect("compile m.onnx -o m.tw", 2, &["NonZero", "predictor"]);
}

#[test]
fn only_an_unbound_dimension_brings_the_advice_to_bind_it() {
    let folder = Folder::with_identity(FLOAT, "batch,3");
    folder.expect("compile m.onnx -o m.tw", 2, &["`batch`", "give --dim NAME=N"]);
    let misspelt = folder.expect("compile m.onnx -o m.tw --dim bacth=2", 2, &["no dimension `bacth`"]);
    assert!(!misspelt.contains("give --dim"), "{misspelt}");
    folder.expect("compile m.onnx -o m.tw --dim batch=2", 0, &[]);
}

#[test]
fn winograd_can_be_switched_off() {
    let weights = floats("w", &[64, 64, 3, 3], &Vec::from_iter((0..64 * 64 * 9).map(|index| (index as f32).sin())));
    let convolution = node("Conv", "x,w", "y", &[ints("pads", &[1; 4])]);
    let folder = Folder::with_model(&[input("x", FLOAT, "1,64,28,28"), weights, convolution]);
    let header = "{'descr': '|u1', 'fortran_order': False, 'shape': (1, 64, 28, 28)}\n";
    folder.write("x.npy", &npy_with_header(header, &vec![1; 64 * 28 * 28]));
    folder.expect("compile m.onnx -o fast.tw", 0, &[]);
    folder.expect("compile m.onnx -o direct.tw --no-winograd", 0, &[]);
    let output = |source: &str| {
        folder.expect(&format!("run {source} --inputs x.npy --outputs y.npy"), 0, &[]);
        fs::read(folder.0.path().join("y.npy")).unwrap()
    };
    // The methods round differently.
    let fast = output("m.onnx");
    let direct = output("m.onnx --no-winograd");
    assert!(fast != direct);
    assert!(output("fast.tw") == fast);
    assert!(output("direct.tw") == direct);
    assert!(output("fast.tw --no-winograd") == direct);
}

#[test]
fn rewrites_can_be_switched_off() {
    let folder = Folder::with_model(&[]);
    folder.write("m.onnx", include_bytes!("../../tests/pytorch/text.onnx"));
    folder.expect("inspect m.onnx --show phases", 0, &["layer_norm"]);
    folder.expect("inspect m.onnx --show rewrites", 0, &["layer norm"]);
    assert!(!folder.expect("inspect m.onnx --after prune", 0, &["block 0, in main"]).contains("layer_norm"));
    folder.expect("inspect m.onnx --after simplify", 0, &["layer_norm("]);
    folder.expect("inspect m.onnx --show graph", 0, &["layer_norm("]);
    folder.expect("inspect m.onnx --after simple", 2, &["`simple`", "simplify"]);
    assert!(!folder.expect("inspect m.onnx --show phases --no-rewrites", 0, &[]).contains("layer_norm"));
    folder.expect("run m.tw --no-rewrites", 2, &["for ONNX"]);
}

#[test]
fn outputs_go_to_new_folders_and_long_names() {
    let folder = Folder::with_identity(FLOAT, "2");
    folder.write("x.npy", &npy("<f4", &[1f32, 2.0]));
    let long = "n".repeat(246);
    folder.expect(&format!("compile m.onnx -o a/b/{long}.twp"), 0, &[]);
    for extension in ["npy", "npz", "bin"] {
        folder.expect(&format!("run a/b/{long}.twp --inputs x.npy --outputs c/{extension}/{long}.{extension}"), 0, &[]);
        folder.expect(&format!("run m.onnx --inputs c/{extension}/{long}.{extension}"), 0, &["[1.0, 2.0]"]);
    }
}

#[test]
fn a_file_of_another_kind_is_told_for_what_it_is() {
    let folder = Folder::with_identity(FLOAT, "2");
    let state = fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/pytorch/weights/state.pt")).unwrap();
    for (bytes, part) in [(&state[..], "PyTorch"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")] {
        folder.write("other", bytes);
        folder.write("other.onnx", bytes);
        for words in
            ["run m.onnx --inputs other", "run m.onnx --bench --weights other", "run other", "inspect other.onnx"]
        {
            folder.expect(words, 2, &[part]);
        }
    }
}

#[test]
fn npy_headers_are_read_in_every_spelling() {
    let folder = Folder::with_identity(FLOAT, "2,1,3");
    let rows = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    let plain = rows.map(f32::to_le_bytes).concat();
    let columns = [1i16, 4, 2, 5, 3, 6].map(i16::to_be_bytes).concat();
    let halves = rows.map(|value| f16::from_f32(value).to_le_bytes()).concat();
    let run = |header: &str, data: &[u8], status: i32, part: &str| {
        folder.write("x.npy", &npy_with_header(header, data));
        folder.expect("run m.onnx --inputs x.npy", status, &[part]);
    };
    for (header, data) in [
        ("{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 1L, 3L), }   \n", &plain),
        ("{\"shape\":(2,1,3,),\"fortran_order\":false,\"descr\":\"=f4\"}\0\0", &plain),
        ("{'descr': '>i2', 'fortran_order': true, 'shape': (2, 1, 3)}", &columns),
        ("{'descr': '<f2',\n 'fortran_order': False,\n 'shape': (2, 1, 3)}\n", &halves),
    ] {
        run(header, data, 0, "[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]");
    }
    let shaped = |shape: &str| format!("{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}}}\n");
    run(&shaped("(2, 1, 4)"), &plain, 2, "needs 32 bytes, but it has 24");
    run(&shaped("(9999999999999, 9999999999999)"), &plain, 2, "but it has 24");
    run(&shaped("(9999999999999, 9999999999999, 0)"), &[], 2, "too big");
    run(&shaped("(2, -1)"), &plain, 2, "damaged");
    run(&shaped(&"(".repeat(5000)), &plain, 2, "damaged");
    run("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (6,)}\n", &plain, 2, "records");
}

#[test]
fn a_folder_is_answered_file_by_file_and_a_bad_file_stops_no_other() {
    let folder = Folder::with_model(&[input("x", FLOAT, "n"), node("NonZero", "x", "y", &[])]);
    fs::create_dir_all(folder.0.path().join("in/nested")).unwrap();
    let extra = ("label", npy("<i8", &[3i64]));
    folder.write("in/a.npy", &npy("<f4", &[0f32, 2.0, 3.0]));
    folder.write("in/b.npz", &npz(&[("x", npy("<f4", &[1f32])), extra.clone()]));
    folder.write("in/c.npz", &npz(&[("x", npy("<f4", &[0f32; 5])), extra]));
    folder.write("in/._a.npy", b"hidden");
    let text = folder.expect("run m.onnx --inputs in", 0, &["a.npy\ny: i64 [1, 2] [1, 2]", "i64 [1, 0] []", "nested"]);
    assert_eq!(text.matches("`label` is not an input").count(), 1);
    folder.expect("run m.onnx --inputs in --workers 2 --bench", 0, &["median_ms"]);

    folder.write("in/broken.safetensors", b"nothing");
    folder.write("in/lacking.npz", &npz(&[("p", npy("<f4", &[1f32])), ("q", npy("<f4", &[1f32]))]));
    for workers in [1, 3] {
        let words = format!("run m.onnx --inputs in --outputs out/{workers} --workers {workers}");
        folder.expect(
            &words,
            2,
            &["broken.safetensors: ", "lacking.npz: the input `x` is missing", "2 of 5 files failed"],
        );
        let written = fs::read_dir(folder.0.path().join(format!("out/{workers}"))).unwrap();
        let mut names = Vec::from_iter(written.map(|entry| entry.unwrap().file_name()));
        names.sort();
        assert_eq!(names, ["a.npy", "b.npz", "c.npz"]);
        let answer = fs::read(folder.0.path().join(format!("out/{workers}/a.npy"))).unwrap();
        assert!(answer.ends_with(bytemuck::cast_slice(&[1i64, 2])));
    }
    folder.expect("run m.onnx --inputs in --outputs in/../in", 2, &["would replace the inputs"]);
    folder.expect("run m.onnx --inputs in/nested", 2, &["has no .safetensors"]);
}

#[test]
fn a_saved_program_answers_a_folder() {
    let folder = Folder::with_model(&[input("x", FLOAT, "2"), node("Neg", "x", "y", &[])]);
    fs::create_dir(folder.0.path().join("in")).unwrap();
    folder.write("in/a.npy", &npy("<f8", &[1.0, 2.0]));
    folder.write("in/b.npy", &npy("<f4", &[1f32, 2.0, 3.0]));
    folder.expect("compile m.onnx -o m.tw", 0, &[]);
    folder.expect("run m.tw --inputs in --workers 2", 2, &["[-1.0, -2.0]", "b.npy: ", "the shape [2], but has [3]"]);
}

#[test]
fn a_model_is_quantised_on_request() {
    let weights = Vec::from_iter((0..64 * 300).map(|index| (index as f32 * 0.7).sin()));
    let product = node("MatMul", "x,dense.weight", "y", &[]);
    let folder = Folder::with_model(&[input("x", FLOAT, "64"), floats("dense.weight", &[64, 300], &weights), product]);
    folder.write("x.npy", &npy("<f4", &weights[..64]));
    let size = |flags: &str| {
        folder.expect(&format!("compile m.onnx -o m.tw {flags}"), 0, &[]);
        let direct = folder.expect(&format!("run m.onnx --inputs x.npy {flags}"), 0, &[]);
        assert_eq!(folder.expect("run m.tw --inputs x.npy", 0, &[]), direct);
        fs::metadata(folder.0.path().join("m.tw")).unwrap().len()
    };
    let sizes = ["", "--quantise int8", "--quantise int4", "--quantise int4 --quantise-except dense"].map(size);
    assert!(sizes[1] < sizes[0] / 2 && sizes[2] < sizes[1] && sizes[3] == sizes[0], "{sizes:?}");

    folder.expect("run m.onnx --inputs x.npy --quantise int8 --quantise-report", 0, &["error  layer", "%  y"]);
    folder.expect("run m.onnx --inputs x.npy --quantise int8 --quantise-except head", 2, &["`head`"]);
    folder.expect("run m.onnx --inputs . --quantise int8 --quantise-report", 2, &["one file"]);
    folder.expect("run m.tw --inputs x.npy --quantise int8", 2, &["for ONNX models"]);
}
