//! External data, limits and damaged files.

use std::fs;

use tilewright::onnx::Model;
use tilewright::prelude::*;

use super::builder::*;
use crate::harness::{assert_mentions, ramp};
use crate::reference::Random;

fn with_external(location: &str, length: &str) -> Bytes {
    let entry = |key: &str, value: &str| field(13, [field(1, key), field(2, value)].concat());
    let place = [number(14, 1), entry("location", location), entry("offset", "4"), entry("length", length)].concat();
    file(13, &[input("x", FLOAT, "2"), tensor("w", FLOAT, &[2], place), node("Add", "x,w", "y", &[]), output("y")])
}

#[test]
fn external_data_lie_beside_the_model_and_nowhere_else() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    let outside = root.path().join("outside.bin");
    fs::create_dir(&folder).unwrap();
    for path in [folder.join("w.bin"), outside.clone()] {
        fs::write(path, [0f32, 10.0, 20.0].map(f32::to_le_bytes).concat()).unwrap();
    }
    let open = |location: &str, length: &str| {
        fs::write(folder.join("m.onnx"), with_external(location, length))
            .map(|()| Model::open(folder.join("m.onnx")))
            .unwrap()
    };
    assert_eq!(run(open("w.bin", "8").unwrap().inference(), &[("x", &[1f32, 2.0])]), [11.0, 22.0]);
    assert_mentions(&open("gone.bin", "8").unwrap_err().to_string(), &["gone.bin", "`w`", "m.onnx"]);
    assert_mentions(&open("w.bin", "9000000000000").unwrap_err().to_string(), &["12 bytes", "9000000000000"]);
    for location in ["../outside.bin", outside.to_str().unwrap()] {
        assert_mentions(&open(location, "8").unwrap_err().to_string(), &["inside the model's folder"]);
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link.bin")).unwrap();
        assert_mentions(&open("link.bin", "8").unwrap_err().to_string(), &["outside the model's folder"]);
    }
}

#[test]
fn external_data_and_weights_may_be_in_memory() {
    let data = [0f32, 10.0, 20.0].map(f32::to_le_bytes).concat();
    let load = |location: &str, length: &str| {
        Model::from_bytes_with_data(&with_external(location, length), &[("w.bin", &data)])
    };
    let model = load("./w.bin", "8").unwrap();
    assert_eq!(run(model.inference(), &[("x", &[1f32, 2.0])]), [11.0, 22.0]);
    assert_mentions(&load("w.bin", "12").unwrap_err().to_string(), &["12 bytes", "from 4 on"]);
    assert_mentions(&load("other.bin", "8").unwrap_err().to_string(), &["other.bin", "by its path"]);

    let replacement = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![2], &data[..8]).unwrap();
    let weights = safetensors::serialize([("w", replacement)], None).unwrap();
    assert_eq!(run(model.inference().weights_from_bytes(weights), &[("x", &[1f32, 2.0])]), [1.0, 12.0]);
}

#[test]
fn the_place_of_external_data_can_be_chosen_and_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let notes = field(14, [field(1, "key"), field(2, "a note")].concat());
    let graph = file(
        13,
        &[input("x", FLOAT, ""), floats("w", &[1000], &ramp(1000)), node("Add", "x,w", "y", &[]), output("y")],
    );
    let original = Model::from_bytes([graph, notes].concat()).unwrap();
    original.clone().with_external_data("weights/first.bin").save(path("a.onnx")).unwrap();
    Model::open(path("a.onnx")).unwrap().save(path("b.onnx")).unwrap();
    fs::remove_file(path("weights/first.bin")).unwrap();
    Model::open(path("b.onnx")).unwrap().with_embedded_data().save(path("c.onnx")).unwrap();
    assert_eq!(fs::metadata(path("b.onnx.data")).unwrap().len(), 4000);
    let last = fs::read(path("c.onnx")).unwrap();
    assert!(last == original.to_bytes().unwrap() && last.ends_with(b"a note"));
    for location in ["../up.bin", "d.onnx"] {
        assert!(
            original.clone().with_external_data(location).save(path("d.onnx")).is_err() && !path("d.onnx").exists()
        );
    }
}

/// A model that adds `w` to `x`, both of `count` elements of a type.
fn adding(kind: i64, count: usize, elements: Bytes) -> Bytes {
    let w = tensor("w", kind, &[count as i64], elements);
    file(14, &[input("x", kind, &count.to_string()), w, node("Add", "x,w", "y", &[]), output("y")])
}

#[test]
fn typed_fields_are_read_in_any_packing_and_saved_as_they_were() {
    let packed = |values: &[f32]| field(4, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())));
    let single = |value: f32| [&[4 << 3 | 5], &value.to_le_bytes()[..]].concat();
    let mixed = [single(1.0), packed(&[2.0, 3.0]), packed(&[]), single(4.0), single(5.0)].concat();
    for elements in [packed(&ramp(5)), mixed] {
        let model = Model::from_bytes(adding(FLOAT, 5, elements)).unwrap();
        assert_eq!(run(model.inference(), &[("x", &[0f32; 5])]), ramp(5));
        assert!(holds(&model.to_bytes().unwrap(), &packed(&ramp(5))));
    }
    // The last is -3 without the bits that extend its sign, so its element would not give it again.
    for last in [-3, 0xFFFD] {
        const INT16: i64 = 5;
        let elements =
            field(5, Vec::from_iter([300, -2, last].into_iter().flat_map(|value| number(1, value).split_off(1))));
        let model = Model::from_bytes(adding(INT16, 3, elements.clone())).unwrap();
        assert_eq!(run(model.inference(), &[("x", &[0i16; 3])]), [300, -2, -3]);
        assert!(holds(&model.to_bytes().unwrap(), &elements));
    }
    for broken in [field(4, [0; 7]), field(7, [0x80]), field(7, [[0xFF; 10], [1; 10]].concat()), number(9, 1)] {
        assert_mentions(&Model::from_bytes(adding(FLOAT, 2, broken)).unwrap_err().to_string(), &["damaged"]);
    }
}

fn holds(file: &[u8], part: &[u8]) -> bool {
    file.windows(part.len()).any(|window| window == part)
}

#[test]
fn every_truncation_is_refused() {
    let whole = adding(FLOAT, 200, field(9, [7; 800]));
    for length in 0..whole.len() {
        assert_mentions(&Model::from_bytes(&whole[..length]).unwrap_err().to_string(), &["truncated"]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_is_read_from_a_pipe() {
    use std::{io::Write, os::fd::AsRawFd};

    let through_pipe = |bytes: &[u8]| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || writer.write_all(bytes).unwrap());
            Model::open(format!("/proc/self/fd/{}", reader.as_raw_fd()))
        })
    };
    let w = ramp(100_000);
    let whole = file(14, &[input("x", FLOAT, ""), floats("w", &[100_000], &w), nodes(&["y = Add x,w"]), output("y")]);
    assert_eq!(run(through_pipe(&whole).unwrap().inference(), &[("x", &[0f32])]), w);
    assert_mentions(&through_pipe(&whole[..300_000]).unwrap_err().to_string(), &["truncated"]);
}

#[test]
fn what_is_beyond_a_limit_is_refused() {
    let nested = (0..20).fold(output("x"), |inner, _| node("If", "x", "y", &[body("then_branch", &[inner])]));
    assert_mentions(&Model::from_bytes(file(13, &[nested])).unwrap_err().to_string(), &["limit of 16"]);
    assert_mentions(
        &Model::from_bytes(file(13, &[[10, 0].repeat(4_000_001)])).unwrap_err().to_string(),
        &["limit of 4000000"],
    );
    let filled = |shape: &[i64]| {
        model(13, &[integers("s", &[shape.len() as i64], shape), node("ConstantOfShape", "s", "y", &[]), output("y")])
            .inference()
    };
    assert_mentions(&refusal(filled(&[1; 17])), &["rank 17", "16"]);
    assert_mentions(&refusal(filled(&[1 << 31, 1 << 31, 1 << 31])), &["4294967295 elements"]);
    if usize::BITS == 32 {
        assert_mentions(&refusal(filled(&[1 << 15, 1 << 15])), &["too big for a 32-bit machine"]);
    }
    let cycle = model(13, &[node("Neg", "y", "x", &[]), node("Neg", "x", "y", &[]), output("y")]);
    assert_mentions(&refusal(cycle.inference()), &["its own result"]);
}

#[test]
fn a_damaged_file_gives_an_error_or_a_model() {
    let original = include_bytes!("../../pytorch/recurrent.onnx");
    let mut random = Random(1);
    let mut outcomes = [0; 3];
    for round in 0..400 {
        let mut bytes = original.to_vec();
        let [place, byte] = [(); 2].map(|()| random.floats(1)[0].abs().fract());
        let place = (place * bytes.len() as f32) as usize;
        if round % 8 == 0 {
            bytes.truncate(place)
        } else {
            bytes[place] ^= 1 << (byte * 8.0) as u32
        }
        outcomes[Model::from_bytes(bytes)
            .map_or(0, |model| 1 + usize::from(model.inference().build(&Options::new()).is_ok()))] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 10), "{outcomes:?}");
}
