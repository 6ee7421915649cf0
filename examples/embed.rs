//! Ranks sentences by their similarity to a query, with `Xenova/all-MiniLM-L6-v2`. It needs the feature `example-embed`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tilewright::{Inputs, Predictor, onnx::Model};
use tokenizers::{Encoding, Tokenizer, TruncationParams};

/// The model was trained on no longer sentences, so a longer one is embedded in pieces.
const MAX_TOKENS: usize = 256;
const FEATURES: usize = 384;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Prints sentences from the most to the least similar to the first.
#[derive(Parser)]
struct Arguments {
    /// A copy of Xenova/all-MiniLM-L6-v2 from huggingface.co, with tokenizer.json and onnx/model.onnx
    folder: PathBuf,
    /// The query, and then the sentences
    #[arg(num_args = 2.., default_values = [
        "How do I make my program faster?",
        "Profile the code before you optimise it.",
        "The cat sleeps on the warm windowsill.",
        "Vector instructions speed up inner loops.",
        "Bake the bread for forty minutes.",
    ])]
    sentences: Vec<String>,
}

/// The direction of the mean of a sentence's tokens.
fn embed(bert: &Predictor, sentence: &Encoding) -> tilewright::Result<[f32; FEATURES]> {
    let mut sum = [0.0; FEATURES];
    for piece in [sentence].into_iter().chain(sentence.get_overflowing()) {
        let ids: Vec<i64> = piece.get_ids().iter().map(|&id| id.into()).collect();
        let shape = [1, ids.len()];
        let [types, mask] = [0i64, 1].map(|value| vec![value; ids.len()]);
        let inputs = Inputs::new().with("input_ids", shape, &ids).with("attention_mask", shape, &mask).with(
            "token_type_ids",
            shape,
            &types,
        );
        let outputs = bert.run(&inputs)?;
        for token in outputs.get::<f32>("last_hidden_state")?.0.chunks(FEATURES) {
            sum.iter_mut().zip(token).for_each(|(sum, feature)| *sum += feature);
        }
    }
    let length = dot(&sum, &sum).sqrt();
    Ok(sum.map(|feature| feature / length))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn run(Arguments { folder, sentences }: &Arguments) -> Outcome<()> {
    let path = folder.join("tokenizer.json");
    let mut tokenizer =
        Tokenizer::from_file(&path).map_err(|error| format!("cannot load {}: {error}", path.display()))?;
    tokenizer
        .with_padding(None)
        .with_truncation(Some(TruncationParams { max_length: MAX_TOKENS, ..Default::default() }))?;
    let bert = Model::open(folder.join("onnx/model.onnx"))?.predictor()?;
    let embed = |sentence: &str| Outcome::Ok(embed(&bert, &tokenizer.encode(sentence, true)?)?);

    let query = embed(&sentences[0])?;
    let mut ranked = Vec::new();
    for sentence in &sentences[1..] {
        ranked.push((dot(&query, &embed(sentence)?), sentence));
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{}", sentences[0]);
    ranked.iter().for_each(|(cosine, sentence)| println!("{cosine:7.3}  {sentence}"));
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
