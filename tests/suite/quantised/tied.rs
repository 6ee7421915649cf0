//! A table that is also the weights of a product, and layers that are too large to keep as floats.

use serde_json::Value;
use tilewright::Quantisation;
use tilewright::prelude::*;

use super::reference::{WIDTHS, linear, weights_file};
use crate::harness::{assert_close, assert_mentions, compile_error, every_isa, narrow, widen};
use crate::reference::Random;

const WORDS: usize = 75;
const WIDTH: usize = 70;
const TOKENS: [u32; 2] = [74, 17];

type Table = Embedding<WORDS, WIDTH>;

#[program]
fn rows_and_logits(
    table: &Table,
    tokens: Tensor![u32; 2],
    x: Tensor![f32; 2, {WIDTH}],
) -> (Tensor![f32; 2, {WIDTH}], Tensor![f32; 2, {WORDS}]) {
    (table.forward(tokens), x.matmul(table.weight().transpose()))
}

fn gathers_from_panels(compiled: &Compiled) -> bool {
    let executable: Value = serde_json::from_str(&compiled.executable_json()).unwrap();
    let name = |list: &str, index: &Value| executable[list][index.as_u64().unwrap() as usize]["name"].as_str().unwrap();
    let tiles = executable["phases"].as_array().unwrap().iter().flat_map(|phase| phase["tiles"].as_array().unwrap());
    tiles.flat_map(|tile| tile["vertices"].as_array().unwrap()).any(|vertex| {
        name("sets", &vertex["set"]) == "gather"
            && name("buffers", &vertex["operands"][0]["region"]["buffer"]).starts_with("packed")
    })
}

/// `request` makes the table hold `held`, and its product sees its other side as `seen` makes it.
fn check_table(weights: &[f32], request: impl Fn(&Graph), held: &[f32], seen: impl Fn(&[f32]) -> Vec<f32>) -> Result {
    let file = weights_file(&[("weight", &[WORDS, WIDTH], weights)]);
    let graph = Graph::new();
    request(&graph);
    let program = rows_and_logits(&graph, &graph.module(""));
    let x = Random(5).floats(2 * WIDTH);
    let expected = TOKENS.map(|token| &held[token as usize * WIDTH..][..WIDTH]).concat();
    for options in every_isa() {
        let mut session = graph.compile_with(&options)?;
        assert!(gathers_from_panels(session.compiled()), "the gather reads no panels:\n{session}");
        session.load_weights_from(&file[..])?;
        let (rows, logits) = session.run(&program, (TOKENS, &x))?;
        assert_close("the rows", &widen(rows), &widen(&expected), 1e-6);
        assert_close("the logits", &widen(logits), &linear(&seen(&x), held, WIDTH), 1e-5);
    }
    Ok(())
}

#[test]
fn a_gather_reads_the_panels_of_the_product() -> Result {
    let weights = Random(4).floats(WORDS * WIDTH);
    check_table(&weights, |_| {}, &weights, <[f32]>::to_vec)?;
    let halves = Vec::from_iter(narrow::<bf16>(&weights).into_iter().map(bf16::to_f32));
    check_table(&weights, |graph| graph.narrow_weights::<bf16>(""), &halves, <[f32]>::to_vec)?;
    for width in WIDTHS {
        let held = width.weights(&weights, WIDTH);
        check_table(
            &weights,
            |graph| graph.quantise("", width.quantisation()),
            &held,
            |rows| width.inputs(rows, WIDTH),
        )?;
    }
    Ok(())
}

#[test]
fn narrow_floats_do_not_learn_and_must_meet_a_layer() {
    let graph = Graph::new();
    graph.narrow_weights::<f16>("frozen");
    let layers: [Linear<2, 2>; 2] = ["frozen", "free"].map(|name| graph.module(name));
    let names = Vec::from_iter(tilewright::Parameters::of(&layers).iter().map(|(name, _)| name.to_string()));
    assert_eq!(names, ["frozen.bias", "free.weight", "free.bias"]);
    assert_mentions(&compile_error(|g| g.narrow_weights::<f16>("net")), &["narrow_weights `net`", "no layer"]);
}

#[test]
fn a_gradient_keeps_no_floats_of_a_large_frozen_layer() -> Result {
    #[program]
    fn gradient(layer: &Linear<WIDTH, WORDS>, x: Tensor![f32; 3, {WIDTH}]) -> Tensor![f32; 3, {WIDTH}] {
        layer.forward(x).sum_all().backward(x).of(x)
    }
    let weights = Random(5).floats(WORDS * WIDTH);
    let file = weights_file(&[("weight", &[WORDS, WIDTH], &weights)]);
    for (width, options) in WIDTHS.into_iter().flat_map(|width| every_isa().map(move |options| (width, options))) {
        let graph = Graph::new();
        graph.quantise("", width.quantisation());
        let _ = graph.state::<f32, Shape![{ 1 << 20 }]>("other weights", Init::zeros());
        let gradient = gradient(&graph, &graph.add("", Linear::new().without_bias()));
        let mut session = graph.compile_with(&options)?;
        assert_mentions(&session.to_string(), &["bwd: widen"]);
        session.load_weights_from(&file[..])?;
        let held = widen(&width.weights(&weights, WIDTH));
        let slopes = Vec::from_iter((0..3 * WIDTH).map(|at| held.iter().skip(at % WIDTH).step_by(WIDTH).sum()));
        assert_close("the gradient", &widen(session.run(&gradient, [1.0; 3 * WIDTH])?), &slopes, 1e-5);
    }
    Ok(())
}

#[test]
fn rotated_codes_are_not_taken_for_plain_ones() -> Result {
    let floats = weights_file(&[("weight", &[WORDS, WIDTH], &Random(6).floats(WORDS * WIDTH))]);
    let start = |quantisation: Quantisation| {
        let graph = Graph::new();
        graph.quantise("", quantisation);
        let program = rows_and_logits(&graph, &graph.module(""));
        graph.compile().map(|session| (session, program))
    };
    let (mut session, program) = start(Quantisation::int8_rotated())?;
    session.load_weights_from(&floats[..])?;
    let mut codes = Vec::new();
    session.save_weights_to(&mut codes)?;
    let (mut again, same) = start(Quantisation::int8_rotated())?;
    again.load_weights_from(&codes[..])?;
    let inputs = (TOKENS, [0.5; 2 * WIDTH]);
    assert_eq!(again.run(&same, inputs)?, session.run(&program, inputs)?);
    let error = start(Quantisation::int8())?.0.load_weights_from(&codes[..]).unwrap_err();
    assert_mentions(&error.to_string(), &["extra: `weight_rotated_scale`"]);
    Ok(())
}
