//! Saving a model with external data over an older one, and reading data without a length.

use std::fs;
use std::path::Path;
use std::time::Duration;

use tilewright::onnx::Model;

use super::builder::*;
use crate::harness::{as_child, assert_mentions, child};

/// `y = w * factor` with `w` and `factor` both equal to `version`. Only `w` is large enough to be external.
fn versioned(version: f32) -> Model {
    let parts = [floats("w", &[1000], &[version; 1000]), floats("factor", &[], &[version])];
    model(13, &[parts.concat(), node("Mul", "w,factor", "y", &[]), output("y")]).with_external_data("weights.bin")
}

/// The version of the model at `path`, whose graph and data must belong together.
#[track_caller]
fn version_at(path: &Path) -> f32 {
    let bytes = Model::open(path).unwrap().to_bytes().unwrap();
    let version = [1.0, 2.0, 3.0].into_iter().find(|&version| versioned(version).to_bytes().unwrap() == bytes);
    version.expect("the graph of one version has the data of another")
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_model_that_cannot_be_written_leaves_the_old_data() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    versioned(1.0).save(&path).unwrap();
    fs::create_dir(folder.path().join("taken.onnx")).unwrap();
    assert_mentions(&versioned(2.0).save(folder.path().join("taken.onnx")).unwrap_err().to_string(), &["taken.onnx"]);
    assert_eq!(version_at(&path), 1.0);
}

#[test]
fn data_that_cannot_be_written_leave_a_whole_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    fs::create_dir(folder.path().join("taken")).unwrap();
    versioned(1.0).save(&path).unwrap();
    for version in [2.0, 3.0] {
        assert!(versioned(version).with_external_data("taken").save(&path).is_err());
        assert_eq!(version_at(&path), version);
    }
    versioned(1.0).with_embedded_data().save(&path).unwrap();
    assert_eq!(names_in(folder.path()), ["m.onnx", "taken", "weights.bin"]);
}

#[test]
fn killed_saves_leave_the_old_model_or_the_new() {
    if let Some(path) = as_child() {
        for version in [1.0, 2.0].into_iter().cycle().take(10_000) {
            versioned(version).save(&path).unwrap();
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    for round in 0..12 {
        versioned(3.0).save(&path).unwrap();
        assert_eq!(names_in(folder.path()), ["m.onnx", "weights.bin"]);
        let first = fs::read(&path).unwrap();
        // Two at once must not mix their files either.
        let test = "onnx::saving::killed_saves_leave_the_old_model_or_the_new";
        let mut savers = [(); 2].map(|()| child(test, &path).spawn().unwrap());
        while fs::read(&path).unwrap() == first && savers[0].try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_micros(1700 * round));
        for saver in &mut savers {
            assert!(saver.try_wait().unwrap().is_none(), "a save failed");
            saver.kill().and_then(|()| saver.wait()).unwrap();
        }
        assert_ne!(version_at(&path), 3.0);
    }
}

#[test]
fn a_model_is_saved_to_a_new_folder_and_under_the_longest_names() {
    let root = tempfile::tempdir().unwrap();
    let source = root.path().join("source.onnx");
    for length in [250, 255] {
        let folder = root.path().join(format!("new/{length}"));
        let path = folder.join("m".repeat(length));
        for version in [1.0, 2.0] {
            versioned(version).save(&source).unwrap();
            Model::open(&source).unwrap().save(&path).unwrap();
            assert_eq!(version_at(&path), version);
            assert_eq!(names_in(&folder).len(), 2);
        }
    }
}

#[test]
fn external_data_without_a_length_have_the_tensors_own() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    let external = |name: &str, entries: &[(&str, &str)]| {
        let entries = [("location", "w.bin")].iter().chain(entries);
        let place = entries.flat_map(|(key, value)| field(13, [field(1, key), field(2, value)].concat()));
        tensor(name, FLOAT, &[2], number(14, 1).into_iter().chain(place).collect())
    };
    let parts = [
        external("a", &[]),
        external("b", &[("offset", "8")]),
        external("c", &[("offset", "16"), ("length", "0")]),
        node("Sum", "a,b,c", "y", &[]),
        output("y"),
    ];
    fs::write(&path, file(13, &parts)).unwrap();
    let with_data = |bytes: &[u8]| fs::write(folder.path().join("w.bin"), bytes).map(|()| Model::open(&path)).unwrap();
    let data = [1f32, 2.0, 10.0, 20.0, 100.0, 200.0, 7.0].map(f32::to_le_bytes).concat();
    assert_eq!(run::<f32>(with_data(&data).unwrap().inference(), &[]), [111.0, 222.0]);
    assert_mentions(&with_data(&data[..20]).unwrap_err().to_string(), &["`c`", "20 bytes", "8 from 16"]);
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 28\n";
    assert_mentions(&with_data(pointer).unwrap_err().to_string(), &["w.bin", "Git LFS pointer"]);
}
