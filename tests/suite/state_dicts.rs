//! Weights as people save them from PyTorch. `tests/pytorch/record_weights.py` wrote the files.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tilewright::ErrorKind;
use tilewright::onnx::Model;
use tilewright::prelude::*;

use crate::harness::{assert_mentions, ramp, read, temporary_file};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a214614ab2935\nsize 536\n";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch/weights").join(name)
}

#[derive(Clone, Copy, Debug)]
enum Head {
    /// The embedding, added again.
    Shared,
    Separate,
    /// The graph uses the embedding under its own name only.
    Unnamed,
}

fn session(head: Head) -> Session {
    let graph = Graph::new();
    let tokens: Embedding<3, 2> = graph.module("tokens");
    graph.module::<BatchNorm<2>>("norm");
    match head {
        Head::Shared => _ = graph.add("head", tokens),
        Head::Separate => _ = graph.add("head", Linear::<2, 3>::new().without_bias()),
        Head::Unnamed => {}
    }
    graph.compile().unwrap()
}

#[track_caller]
fn assert_loads(head: Head, path: &Path) {
    let mut session = session(head);
    session.load_weights(path).unwrap_or_else(|error| panic!("{head:?}: {error}"));
    assert_eq!(read::<f32>(&mut session, "tokens.weight"), ramp(6));
    assert_eq!(read::<f32>(&mut session, "norm.bias"), [0.5, -0.25]);
    assert_eq!(read::<i64>(&mut session, "norm.num_batches_tracked"), [7]);
    if let Head::Separate = head {
        assert_eq!(read::<f32>(&mut session, "head.weight"), ramp(6));
    }
}

/// A copy of a fixture in which one tensor has other bytes.
fn altered(fixture_name: &str, name: &str, bytes: &[u8]) -> tempfile::TempPath {
    let original = fs::read(fixture(fixture_name)).unwrap();
    let mut tensors = SafeTensors::deserialize(&original).unwrap().tensors();
    let (_, tensor) = tensors.iter_mut().find(|(own, _)| own == name).unwrap();
    *tensor = TensorView::new(tensor.dtype(), tensor.shape().into(), bytes).unwrap();
    let file = temporary_file();
    fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();
    file
}

#[test]
fn tied_halved_and_sharded_weights_load() {
    for name in ["save_model.safetensors", "both_names.safetensors", "half.safetensors", INDEX] {
        for head in [Head::Shared, Head::Separate, Head::Unnamed] {
            assert_loads(head, &fixture(name));
        }
    }
}

#[test]
fn a_shared_layer_is_saved_under_each_name() {
    let file = temporary_file();
    // A saved program remembers the names too.
    session(Head::Shared).save(&file).unwrap();
    let mut shared = Compiled::load(&file, &Options::new()).unwrap().start().unwrap();
    shared.load_weights(fixture("save_model.safetensors")).unwrap();
    shared.save_weights(&file).unwrap();

    let [ours, state_dict] = [&*file, &fixture("both_names.safetensors")].map(|path| fs::read(path).unwrap());
    let [ours, state_dict] = [&ours, &state_dict].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    assert_eq!(ours.len(), state_dict.len());
    assert!(state_dict.iter().all(|(name, tensor)| ours.tensor(name).unwrap() == tensor));
    for head in [Head::Shared, Head::Separate, Head::Unnamed] {
        assert_loads(head, &file);
    }
}

#[test]
fn untied_weights_do_not_load_into_tied_ones() {
    let file = altered("both_names.safetensors", "head.weight", &[0; 24]);
    let refusal = |head| session(head).load_weights(&file).unwrap_err().to_string();
    assert_mentions(&refusal(Head::Shared), &["`head.weight` and `tokens.weight` differ"]);
    assert_mentions(&refusal(Head::Unnamed), &["extra: `head.weight`"]);
}

#[test]
fn floats_become_integers_only_where_nothing_is_lost() {
    let overflowed = altered("half.safetensors", "norm.num_batches_tracked", &f16::INFINITY.to_le_bytes());
    let mut counting = session(Head::Shared);
    counting.load_weights(&overflowed).unwrap();
    assert_eq!(read::<i64>(&mut counting, "norm.num_batches_tracked"), [0]);

    let graph = Graph::new();
    let position = graph.variable::<u32, ()>("position", Init::zeros());
    let mut session = graph.compile().unwrap();
    let mut load = |value: f32| {
        let bytes = f16::from_f32(value).to_le_bytes();
        let tensors = [("position", TensorView::new(Dtype::F16, Vec::new(), &bytes).unwrap())];
        fs::write(&overflowed, safetensors::serialize(tensors, None).unwrap()).unwrap();
        session.load_weights(&overflowed).map(|()| session.read(position).unwrap())
    };
    assert_eq!(load(2047.0).unwrap(), 2047);
    for (value, part) in [(2049.0, "may have rounded"), (0.5, "0.5, which u32"), (-1.0, "-1.0"), (f32::NAN, "NaN")] {
        assert_mentions(&load(value).unwrap_err().to_string(), &["`position`", part]);
    }
}

#[test]
fn a_fault_of_an_index_or_a_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let index = folder.path().join(INDEX);
    let text = fs::read_to_string(fixture(INDEX)).unwrap();
    let refusal = |text: &str| {
        fs::write(&index, text).unwrap();
        session(Head::Shared).load_weights(&index).unwrap_err().to_string()
    };
    fs::copy(fixture(SHARDS[0]), folder.path().join(SHARDS[0])).unwrap();
    assert_mentions(&refusal(&text), &[INDEX, SHARDS[1]]);
    fs::write(folder.path().join(SHARDS[1]), POINTER).unwrap();
    assert_mentions(&refusal(&text), &[SHARDS[1], "Git LFS"]);
    fs::copy(fixture(SHARDS[1]), folder.path().join(SHARDS[1])).unwrap();
    assert_mentions(&refusal(&text.replace("norm.bias", "norm.shift")), &["`norm.shift`", "no such tensor"]);
    assert_mentions(&refusal(&text.replace("model-00001", "../model-00001")), &["inside the index's folder"]);
    assert_mentions(&refusal(&format!("// An index\n{text}")), &["it is text"]);
    assert_mentions(&refusal(r#"{"hidden_size": 2}"#), &["not an index", "weight_map"]);

    fs::write(&index, format!("\u{FEFF}\r\n{}", text.replace('\n', "\r\n"))).unwrap();
    assert_loads(Head::Shared, &index);
}

#[test]
fn a_file_of_another_kind_is_told_for_what_it_is() {
    let file = temporary_file();
    let mut session = session(Head::Shared);
    for (bytes, parts) in [
        (fs::read(fixture("state.pt")).unwrap(), ["PyTorch", "safetensors.torch.save_file"]),
        (fs::read(fixture("old_state.pt")).unwrap(), ["PyTorch", "safetensors.torch.save_file"]),
        (POINTER.into(), ["Git LFS pointer", "git lfs pull"]),
        (b"\n<!DOCTYPE html><html>".into(), ["web page", "download"]),
        (b"\x93NUMPY\x01\x00".into(), ["NumPy", "safetensors.numpy"]),
    ] {
        fs::write(&file, bytes).unwrap();
        for error in [
            session.load_weights(&file).unwrap_err(),
            session.load_checkpoint(&file).unwrap_err(),
            Compiled::load(&file, &Options::new()).unwrap_err(),
            Model::open(&file).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::File);
            assert_mentions(&error.to_string(), &parts);
        }
    }
    session.save(&file).unwrap();
    assert_mentions(&session.load_weights(&file).unwrap_err().to_string(), &["saved Tilewright program"]);
    assert_mentions(&Model::open(fixture(SHARDS[0])).unwrap_err().to_string(), &["safetensors", "no graph"]);
}
