//! A stored program with the operators that imported models bring, and that no other file in `tests/stored/` has.

use std::path::Path;

use tilewright::onnx::Model;
use tilewright::prelude::*;
use tilewright::{Compiled, Isa};

use super::builder::*;
use crate::harness::{assert_mentions, read, test_file};

/// Its input is one picture of 2 × 2 pixels.
fn operators() -> Model {
    let cast = |from: &str, to: &str, kind: i64| node("Cast", from, to, &[int("to", kind)]);
    let constants = [
        integers("square", &[2], &[2, 2]),
        integers("one", &[1], &[1]),
        integers("places", &[2, 1], &[1, 0]),
        floats("updates", &[2, 1], &[-1.0, -2.0]),
        floats("boxes", &[1, 4], &[0.0, 0.0, 2.0, 2.0]),
        integers("owners", &[1], &[0]),
        tensor("codes", INT8, &[2, 1], field(9, [3, -2i8 as u8])),
    ];
    let parts = [
        input("x", FLOAT, "1,1,2,2"),
        constants.concat(),
        nodes(&["matrix = Reshape x,square"]),
        cast("matrix", "longs", INT64),
        cast("matrix", "bytes", UINT8),
        cast("x", "doubles", DOUBLE),
        node("ScatterElements", "matrix,places,updates", "scattered", &[int("axis", 1)]),
        nodes(&[
            "largest,at = TopK matrix,one",
            "pooled = RoiAlign x,boxes,owners",
            "squared = MatMul longs,longs",
            "convolved = Conv doubles,doubles",
            "sums = MatMulInteger bytes,codes",
        ]),
        ["scattered", "largest", "pooled", "squared", "convolved", "sums"].map(output).concat(),
    ];
    model(17, &parts)
}

/// The file stays as it is. With `WRITE_STORED_FILES` set, a missing one is written.
#[test]
fn a_stored_program_of_imported_operators_opens() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1-imported.tw");
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !file.exists() {
        operators().inference().build(&Options::new().isa(Isa::Portable).tiles(2)).unwrap().save(&file).unwrap();
    }
    let stored = test_file("stored/program-1-imported.tw");
    let names = ["Scatter", "Rank", "RoiAlign", "WideMatmul", "WideConv", "IntegerProduct"];
    assert_mentions(&String::from_utf8_lossy(&stored), &names);

    let mut session = Compiled::load_from(&stored[..], &Options::new().tiles(3)).unwrap().start().unwrap();
    write(&mut session, "x", &[1f32, 2.0, 4.0, 3.0]);
    assert_eq!(finish::<i32>(&mut session).unwrap(), [-1, 6]);
    assert_eq!(read::<f32>(&mut session, "scattered"), [1.0, -1.0, -2.0, 3.0]);
    assert_eq!(read::<f32>(&mut session, "largest"), [2.0, 4.0]);
    assert_eq!(read::<f32>(&mut session, "pooled"), [2.5]);
    assert_eq!(read::<i64>(&mut session, "squared"), [9, 8, 16, 17]);
    assert_eq!(read::<f64>(&mut session, "convolved"), [30.0]);
}
