//! Exported decoders, with their pasts tied to a cache.

use std::ops::Range;

use safetensors::SafeTensors;
use tilewright::onnx::{Conversation, Decoder, Model};
use tilewright::prelude::*;
use tilewright::{Inputs, Outputs};

use super::builder::*;
use super::formula::noise;
use crate::harness::{assert_close, assert_mentions, every_isa, test_file, widen};

const LENGTH: usize = 12;
const WORDS: usize = 40;

/// A model of `record_decoders.py`, with two sequences and PyTorch's logits of them.
struct Recorded {
    model: Model,
    tokens: Vec<i64>,
    mask: Vec<i64>,
    logits: Vec<f32>,
}

/// Some positions of both sequences.
fn part<T: Copy>(all: &[T], positions: &Range<usize>) -> Vec<T> {
    let width = all.len() / 2 / LENGTH;
    all.chunks(LENGTH * width).flat_map(|row| &row[positions.start * width..positions.end * width]).copied().collect()
}

impl Recorded {
    fn new(name: &str) -> Self {
        let bytes = test_file("pytorch/decoders/exported.safetensors");
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let data = |name: &str| file.tensor(name).unwrap().data();
        let [tokens, mask] = ["input_ids", "attention_mask"]
            .map(|name| data(name).as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect());
        let logits = data(name).as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        Self {
            model: Model::from_bytes(test_file(&format!("pytorch/decoders/{name}.onnx"))).unwrap(),
            tokens,
            mask,
            logits,
        }
    }

    /// Feeds these positions, and compares the logits of those that are no padding.
    fn feed(&self, decoder: &Decoder, conversation: &mut Conversation, positions: Range<usize>) -> Result<Vec<f32>> {
        let (tokens, mask) = (part(&self.tokens, &positions), part(&self.mask, &(0..positions.end)));
        let indices = Vec::from_iter(positions.start as i64..positions.end as i64).repeat(2);
        let mut inputs = Inputs::new().with("input_ids", [2, positions.len()], &tokens).with(
            "attention_mask",
            [2, positions.end],
            &mask,
        );
        if decoder.inputs().len() == 3 {
            inputs = inputs.with("position_ids", [2, positions.len()], &indices);
        }
        let outputs = conversation.run(&inputs)?;
        assert_eq!(outputs.iter().len(), 1);
        let unpadded = |logits: &[f32]| {
            let rows = logits.chunks(WORDS).zip(part(&self.mask, &positions)).filter(|&(_, flag)| flag == 1);
            Vec::from_iter(rows.flat_map(|(row, _)| row).copied())
        };
        let logits = unpadded(outputs.get("logits")?.0);
        assert_close(
            &format!("{positions:?}"),
            &widen(&logits),
            &widen(&unpadded(&part(&self.logits, &positions))),
            2e-5,
        );
        Ok(logits)
    }
}

#[test]
fn exported_models_give_the_logits_of_pytorch_from_one_plan_for_each_count() -> Result {
    for name in ["llama", "llama_dynamo", "gpt2"] {
        let recorded = Recorded::new(name);
        // The second capacity is beyond GPT-2's table of positions.
        for (options, capacity) in every_isa().zip([LENGTH, 600, LENGTH]) {
            let decoder = recorded.model.inference().decoder(capacity, &options)?;
            let mut conversation = decoder.start();
            for positions in [0..3, 3..4, 4..5, 5..8, 8..9, 9..12] {
                recorded.feed(&decoder, &mut conversation, positions)?;
            }
            assert_eq!((conversation.len(), decoder.plan_count()), (LENGTH, 2), "{name}");
        }
    }
    Ok(())
}

#[test]
fn conversations_are_cut_back_copied_and_run_at_once() -> Result {
    let recorded = Recorded::new("llama");
    let decoder = recorded.model.inference().decoder(7, &Options::new())?;
    let mut first = decoder.start();
    recorded.feed(&decoder, &mut first, 0..6)?;
    let error = recorded.feed(&decoder, &mut first, 6..8).unwrap_err().to_string();
    assert_mentions(&error, &["cache is full", "holds 6", "get 2 more", "room for 7"]);
    let expected = recorded.feed(&decoder, &mut first, 6..7)?;
    assert_mentions(&first.cut_back(8).unwrap_err().to_string(), &["holds 7", "back to 8"]);

    first.cut_back(4)?;
    let copies = [first.try_clone()?, first.try_clone()?, first];
    std::thread::scope(|scope| {
        for mut conversation in copies {
            let (recorded, decoder, expected) = (&recorded, &decoder, &expected);
            scope.spawn(move || {
                let logits =
                    (4..7).map(|position| recorded.feed(decoder, &mut conversation, position..position + 1).unwrap());
                assert_eq!(&logits.collect::<Vec<_>>()[2], expected);
            });
        }
    });
    Ok(())
}

#[test]
fn wrong_inputs_are_named() -> Result {
    let recorded = Recorded::new("gpt2");
    let decoder = recorded.model.inference().decoder(8, &Options::new())?;
    let mut conversation = decoder.start();
    recorded.feed(&decoder, &mut conversation, 0..3)?;
    let mut error = |inputs: Inputs| conversation.run(&inputs).unwrap_err().to_string();
    let tokens = |batch: usize, token: &'static [i64]| Inputs::new().with("input_ids", [batch, 1], token);
    assert_mentions(&error(tokens(2, &[1, 1])), &["`attention_mask` is missing"]);
    assert_mentions(
        &error(tokens(2, &[1, 1]).with("attention_mask", [2, 1], &[1i64; 2])),
        &["1 columns", "3 past positions"],
    );
    assert_mentions(
        &error(tokens(1, &[1]).with("attention_mask", [1, 4], &[1i64; 4])),
        &["has 2 sequences", "given 1"],
    );
    assert_mentions(&error(tokens(2, &[1, 40]).with("attention_mask", [2, 4], &[1i64; 8])), &["holds 40"]);
    assert_mentions(&error(Inputs::new().with("past_key_values.0.key", [0], &[0f32; 0])), &["in the cache"]);
    recorded.feed(&decoder, &mut conversation, 3..4).map(drop)
}

const PASTS: [&str; 2] = ["past_keys", "past_values"];

/// A model whose `parts` make `y` and the presents from `x` of `[batch, new, 16]`, and from pasts of so many heads of 4.
fn with_pasts(heads: usize, parts: &[Bytes]) -> Vec<Bytes> {
    let pasts = PASTS.map(|name| input(name, FLOAT, &format!("batch,{heads},past,4")));
    [&[input("x", FLOAT, "batch,new,16")], &pasts[..], parts, &["y", "keys", "values"].map(output)].concat()
}

fn microsoft(op: &str, inputs: &str, attributes: &[Bytes]) -> Bytes {
    node(op, inputs, "y,keys,values", &[attributes.concat(), field(7, "com.microsoft")])
}

/// The tied model must give what the same model gives when its presents are fed back, and `held` is given in each run.
fn check_against_predictor(model: &Model, heads: usize, switch: &[bool], held: &[f32]) -> Result {
    let predictor = model.predictor()?;
    let takes = |name: &str| model.inputs().iter().any(|input| input.name() == name);
    for options in every_isa() {
        let mut conversation = model.inference().decoder(9, &options)?.start();
        if takes("memory") {
            conversation.hold(&Inputs::new().with("memory", [2, held.len() / 32, 16], held))?;
        }
        let mut earlier: Option<Outputs> = None;
        for count in [3, 1, 1, 3, 1] {
            let total = conversation.len() + count;
            let (x, last, all) = (noise(2 * count * 16, total), [total as i32 - 1; 2], [total as i32]);
            let mut inputs = Inputs::new().with("x", [2, count, 16], &x);
            if takes("last") {
                inputs = inputs.with("last", [2], &last).with("all", [], &all);
            }
            if takes("switch") {
                inputs = inputs.with("switch", [1], switch);
            }
            let got = conversation.run(&inputs)?;
            for (past, present) in PASTS.into_iter().zip(["keys", "values"]) {
                let rows = earlier.as_ref().map_or(&[][..], |outputs| outputs.get::<f32>(present).unwrap().0);
                inputs = inputs.with(past, [2, heads, total - count, 4], rows);
            }
            if takes("memory") {
                inputs = inputs.with("memory", [2, held.len() / 32, 16], held);
            }
            let expected = predictor.run(&inputs)?;
            assert_close(
                &format!("{total} tokens"),
                &widen(got.get::<f32>("y")?.0),
                &widen(expected.get::<f32>("y")?.0),
                1e-5,
            );
            earlier = Some(expected);
        }
    }
    Ok(())
}

#[test]
fn fused_attention_operators_are_tied() -> Result {
    const INT32: i64 = 6;
    let grouped = [
        input("last", INT32, "batch"),
        input("all", INT32, ""),
        floats("cos", &[9, 2], &noise(18, 1)),
        floats("sin", &[9, 2], &noise(18, 2)),
        microsoft(
            "GroupQueryAttention",
            "x,,,past_keys,past_values,last,all,cos,sin",
            &[int("num_heads", 2), int("kv_num_heads", 1), int("do_rotary", 1), int("local_window_size", 4)],
        ),
    ];
    check_against_predictor(&model(19, &with_pasts(1, &grouped)), 1, &[], &[])?;
    let multi_head = microsoft(
        "MultiHeadAttention",
        "x,x,x,,,,past_keys,past_values",
        &[int("num_heads", 4), int("unidirectional", 1)],
    );
    check_against_predictor(&model(19, &with_pasts(4, &[multi_head])), 4, &[], &[])?;
    let heads = [int("q_num_heads", 4), int("kv_num_heads", 4), int("is_causal", 1)];
    check_against_predictor(
        &model(23, &with_pasts(4, &[node("Attention", "x,x,x,,past_keys,past_values", "y,keys,values", &heads)])),
        4,
        &[],
        &[],
    )
}

#[test]
fn pasts_behind_casts_are_tied() -> Result {
    const FLOAT16: i64 = 10;
    let cast = |from: &str, to: &str, code: i64| node("Cast", from, to, &[int("to", code)]);
    let heads = [int("q_num_heads", 4), int("kv_num_heads", 4), int("is_causal", 1)];
    let parts = [
        ["x", "past_keys", "past_values"].map(|name| cast(name, &format!("half_{name}"), FLOAT16)).concat(),
        node(
            "Attention",
            "half_x,half_x,half_x,,half_past_keys,half_past_values",
            "half_y,half_keys,half_values",
            &heads,
        ),
        ["y", "keys", "values"].map(|name| cast(&format!("half_{name}"), name, FLOAT)).concat(),
    ];
    check_against_predictor(&model(23, &with_pasts(4, &parts)), 4, &[], &[])
}

#[test]
fn a_merged_model_reads_its_held_inputs_in_place() -> Result {
    let heads = [int("q_num_heads", 4), int("kv_num_heads", 4)].concat();
    let with_past = [
        node(
            "Attention",
            "x,x,x,,past_keys,past_values",
            "own,new_keys,new_values",
            &[heads.clone(), int("is_causal", 1)],
        ),
        node("MatMul", "memory,weights", "projected", &[]),
        node("Attention", "own,projected,memory", "result", &[heads]),
        ["result", "new_keys", "new_values"].map(output).concat(),
    ];
    let parts = [
        input("switch", BOOL, "1"),
        input("memory", FLOAT, "batch,frames,16"),
        floats("weights", &[16, 16], &noise(256, 3)),
        node("If", "switch", "y,keys,values", &[body("then_branch", &with_past), body("else_branch", &with_past)]),
    ];
    let model = model(23, &with_pasts(4, &parts));
    [5, 7]
        .into_iter()
        .try_for_each(|frames| check_against_predictor(&model, 4, &[true], &noise(32 * frames, frames)))?;

    // Two conversations share a plan, but not what they hold.
    let decoder = model.inference().decoder(2, &Options::new())?;
    let [first, second] = [1.0f32, 2.0].map(|element| {
        let mut conversation = decoder.start();
        conversation.hold(&Inputs::new().with("memory", [1, 1, 16], &[element; 16])).unwrap();
        conversation.run(&Inputs::new().with("x", [1, 1, 16], &[0.5f32; 16])).unwrap().get::<f32>("y").unwrap().0[0]
    });
    assert_eq!((first, second, decoder.plan_count()), (1.0, 2.0, 1));
    Ok(())
}

#[test]
fn a_past_that_no_cache_can_hold_is_refused() {
    let joined = |past: &str, present: &str| node("Concat", &format!("{past},new"), present, &[int("axis", 2)]);
    let start = [
        integers("shape", &[4], &[0, 4, -1, 4]),
        nodes(&["new = Reshape x,shape"]),
        joined(PASTS[0], "keys"),
        joined(PASTS[1], "values"),
    ];
    let refusal = |rest: &[Bytes]| {
        let decoder =
            model(23, &with_pasts(4, &[&start, rest].concat())).inference().decoder(8, &Options::new()).unwrap();
        decoder.start().run(&Inputs::new().with("x", [1, 1, 16], &[0f32; 16])).unwrap_err().to_string()
    };
    assert_mentions(&refusal(&[nodes(&["y = ReduceSum keys"])]), &["`past_keys` is used by more than an attention"]);
    let reversed = [
        node("Transpose", "keys", "swapped", &[ints("perm", &[0, 3, 2, 1])]),
        nodes(&["y = Attention new,swapped,values"]),
    ];
    assert_mentions(&refusal(&reversed), &["`past_keys` is used by more"]);
    let counted = [
        nodes(&["heads = Attention new,keys,values", "sizes = Shape keys", "ones = ConstantOfShape sizes"]),
        nodes(&["all = Add heads,ones", "y = ReduceSum all"]),
    ];
    assert_mentions(&refusal(&counted), &["grows with the past"]);

    let plain = model(19, &[input("x", FLOAT, "2"), nodes(&["y = Relu x"]), output("y")]);
    assert_mentions(&plain.inference().decoder(8, &Options::new()).unwrap_err().to_string(), &["no past to tie"]);
}
