//! `Model::unsupported` agrees with what a predictor refuses, and a program needs sizes that are known.

use tilewright::prelude::*;
use tilewright::{Inputs, onnx::Model};

use super::builder::*;
use crate::harness::assert_mentions;

#[track_caller]
fn assert_agreement(opset: i64, nodes: &[Bytes], functions: Bytes, expected: &[&str]) -> Model {
    let leaves = [input("x", FLOAT, "3"), floats("zero", &[], &[0.0]), floats("w", &[3], &[1.0, 0.0, 2.0])];
    let bytes = file(opset, &[leaves.concat(), integers("k", &[3], &[1, 0, 2]), nodes.concat(), output("y")]);
    let model = Model::from_bytes([bytes, functions].concat()).unwrap();
    assert_eq!(Vec::from_iter(model.unsupported().unwrap().into_keys()), expected);
    let answer =
        model.predictor().and_then(|predictor| predictor.run(&Inputs::new().with("x", [3], &[1f32, 0.0, 2.0])));
    assert_eq!(answer.is_ok(), expected.is_empty(), "{:?}", answer.err());
    model
}

/// A predictor runs the model. A program is refused unless `needs_predictor` is empty, with those words.
#[track_caller]
fn assert_builds(nodes: &[Bytes], functions: Bytes, needs_predictor: &[&str]) {
    let model = assert_agreement(15, nodes, functions, &[]);
    match model.inference().value("x", [1f32, 0.0, 2.0]).build(&Options::new()) {
        Ok(_) => assert!(needs_predictor.is_empty()),
        Err(error) => {
            assert!(!needs_predictor.is_empty(), "{error}");
            assert_mentions(&error.to_string(), &[needs_predictor, &["predictor"]].concat());
        }
    }
}

#[test]
fn a_mask_from_data_needs_a_predictor_and_one_from_shapes_does_not() {
    let check = |nodes: &[Bytes], expected: &[&str]| assert_builds(nodes, Vec::new(), expected);
    let positions = || node("NonZero", "mask", "y", &[]);
    let chosen = || node("Compress", "x,mask", "y", &[]);
    check(&[node("Greater", "x,zero", "mask", &[]), positions()], &["NonZero"]);
    check(&[node("Greater", "x,zero", "mask", &[]), chosen()], &["Compress"]);
    check(&[node("Greater", "w,zero", "mask", &[]), positions()], &["NonZero"]);
    check(&[node("RandomUniform", "", "mask", &[ints("shape", &[3])]), positions()], &["NonZero"]);
    check(&[node("Shape", "x", "mask", &[]), positions()], &[]);
    check(&[node("CastLike", "k,x", "mask", &[]), positions()], &[]);
    check(&[node("Cast", "k", "mask", &[int("to", BOOL)]), chosen()], &[]);
}

#[test]
fn masks_are_followed_into_functions_and_branches() {
    let find = || function("Find", "a", "b", node("NonZero", "a", "b", &[]));
    assert_builds(&[node("Find", "x", "y", &[])], find(), &["NonZero"]);
    assert_builds(&[node("Find", "k", "y", &[])], find(), &[]);
    for (mask, expected) in [("x", &["NonZero"][..]), ("k", &[])] {
        let branch = |name: &str| body(name, &[node("NonZero", mask, name, &[]), output(name)]);
        let choice = node("If", "flag", "y", &[branch("then_branch"), branch("else_branch")]);
        assert_builds(&[node("Equal", "zero,zero", "flag", &[]), choice], Vec::new(), expected);
    }
}

#[test]
fn an_unknown_opset_or_attribute_is_unsupported() {
    let leaky = node("Relu", "x", "y", &[float("alpha", 0.5)]);
    assert_agreement(15, &[leaky], Vec::new(), &["Relu with these attributes or inputs"]);
    assert_agreement(99, &[node("Relu", "x", "y", &[])], Vec::new(), &["Relu of this opset"]);
}
