//! Runs a Llama-style language model from Hugging Face's files. It needs the feature `example-llm`.

mod chat;
#[path = "../common/mod.rs"]
mod common;
mod exported;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/llama/mod.rs"]
mod llama;
mod sampling;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::Outcome;
use exported::Exported;
use llama::Weights;
use llama::adapters::Adapters;
use llama::config::Config;
use llama::dims::*;
use llama::model::Llama;
use tilewright::AnySize;
use tilewright::layers::KeyValueCache;
use tilewright::prelude::*;

/// The perplexity is taken over so many windows of so many tokens.
const WINDOWS: usize = 4;
const WINDOW: usize = 512;

/// Streams a model's answer to a prompt.
#[derive(Parser)]
struct Arguments {
    /// A model from huggingface.co, such as HuggingFaceTB/SmolLM2-135M-Instruct: config.json, tokenizer.json and safetensors
    folder: PathBuf,
    /// What to answer
    #[arg(long, default_value = "Why is the sky blue?", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, and do not make it a message with the model's chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in the answer
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    #[command(flatten)]
    sampling: sampling::Sampling,
    /// The seed of the sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How the weights are kept. With any but float, the cache holds f16
    #[arg(long, value_enum, default_value_t = Weights::Float)]
    weights: Weights,
    /// A folder of LoRA adapters, from the example `lora` or from PEFT
    #[arg(long)]
    adapters: Option<PathBuf>,
    /// Run this ONNX file of the model, which was exported with its cache, in place of its safetensors
    #[arg(long, value_name = "FILE", conflicts_with_all = ["weights", "adapters", "perplexity"])]
    onnx: Option<PathBuf>,
    /// The positions that the cache has room for [default: as many as are needed]
    #[arg(long)]
    capacity: Option<usize>,
    /// The most tokens of a prompt in one run. It changes no result
    #[arg(long, default_value = "512")]
    piece: std::num::NonZeroUsize,
    /// Print the perplexity of the first four windows of 512 tokens of this UTF-8 text
    #[arg(long, value_name = "FILE", conflicts_with_all = ["bench", "profile"])]
    perplexity: Option<PathBuf>,
    /// Time --steps runs of --tokens tokens each, after --past tokens
    #[arg(long)]
    bench: bool,
    /// The tokens in the cache before each timed run
    #[arg(long, default_value_t = 64, requires = "bench")]
    past: usize,
    /// The tokens of a step
    #[arg(long, default_value = "1", requires = "bench")]
    tokens: std::num::NonZeroUsize,
    /// The steps of a timed run
    #[arg(long, default_value_t = 32, requires = "bench")]
    steps: usize,
    /// Print where the time went, and the memory
    #[arg(long)]
    profile: bool,
}

type Cache<C> = KeyValueCache<C, Batch, KeyHeads, Width>;
type Feed<'a> = AnySize<'a, Tokens, Tensor![u32; Batch, Tokens], Tensor![f32; Batch, 1, Vocabulary]>;

/// Adds tokens to the cache, and gives the logits of the one after them.
#[program]
fn feed<T: Float, C: Float>(
    model: &Llama,
    cache: &Cache<C>,
    count: Tokens,
    tokens: Tensor![u32; Batch, Tokens],
) -> Tensor![f32; Batch, 1, Vocabulary] {
    model.logits::<T, _>(model.hidden::<T, C>(tokens, Some(&cache.extend())).slice::<1, 1>(count.0 - 1))
}

/// As `feed`, with the mean loss of the tokens that follow each.
#[program]
fn score<T: Float, C: Float>(
    model: &Llama,
    cache: &Cache<C>,
    tokens: Tensor![u32; Batch, Tokens],
    next: Tensor![u32; Batch, Tokens],
) -> Tensor![f32] {
    model.logits::<T, _>(model.hidden::<T, C>(tokens, Some(&cache.extend()))).cross_entropy(next)
}

/// A model with its cache.
trait Generator {
    /// Adds tokens to the cache, and gives the logits of the one after them.
    fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]>;
    fn cut_back(&mut self, length: usize) -> Result;
    /// Where the time has gone.
    fn report(&self) -> Result<String>;
}

struct Native<'a, C> {
    session: Session,
    cache: Cache<C>,
    feed: Feed<'a>,
}

impl<C: Float> Generator for Native<'_, C> {
    fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.session.run(&self.feed, tokens)
    }

    fn cut_back(&mut self, length: usize) -> Result {
        self.session.cut_back(&self.cache, &[length as u32])
    }

    fn report(&self) -> Result<String> {
        Ok(format!("{}\n{}", self.session.profile()?, self.session.compiled().memory()))
    }
}

impl Arguments {
    fn options(&self) -> Options {
        Options::new().profile(self.profile)
    }

    /// The model in a graph, with an empty cache, and with its adapters, whose weights are still to be loaded.
    fn graph<C: Float>(&self, config: &Config, capacity: usize) -> Outcome<(Graph, Llama, Cache<C>, Adapters)> {
        let mut adapters = self.adapters.as_deref().map_or(Ok(Adapters::default()), Adapters::described_in)?;
        let graph = Graph::new();
        graph.bind(Batch(1));
        self.weights.request(&graph);
        let model = Llama::new(&graph, config, &mut adapters);
        let cache = Cache::new(&graph, "cache", config.num_hidden_layers, self.capacity.unwrap_or(capacity));
        Ok((graph, model, cache, adapters))
    }

    fn start(&self, graph: &Graph, adapters: &Adapters) -> Outcome<Session> {
        let mut session = llama::start(graph, &self.options(), &self.folder)?;
        if let Some(folder) = &self.adapters {
            adapters.load(&mut session, folder)?;
        }
        Ok(session)
    }

    /// Products round to `T`, and the cache holds `C`. Runs of `count` tokens are planned at once, and others later.
    fn generator<T: Float, C: Float>(
        &self,
        config: &Config,
        capacity: usize,
        count: usize,
    ) -> Outcome<Box<dyn Generator>> {
        if let Some(path) = &self.onnx {
            return Ok(Box::new(Exported::open(
                path,
                self.capacity.unwrap_or(capacity),
                config.width(),
                &self.options(),
            )?));
        }
        let (graph, model, cache, adapters) = self.graph::<C>(config, capacity)?;
        let own = cache.clone();
        let feed = graph.for_any_size(Tokens(count), move |graph, count| feed::<T, C>(graph, &model, &own, count));
        Ok(Box::new(Native { session: self.start(&graph, &adapters)?, cache, feed }))
    }

    /// Feeds any number of tokens, and gives the last logits.
    fn feed_all<'a>(&self, generator: &'a mut dyn Generator, tokens: &[u32]) -> Outcome<&'a [f32]> {
        let mut pieces = tokens.chunks(self.piece.get());
        let last = pieces.next_back().ok_or("the prompt has no tokens")?;
        pieces.try_for_each(|piece| generator.feed(piece).map(drop))?;
        Ok(generator.feed(last)?)
    }

    fn answer<T: Float, C: Float>(&self, config: &Config) -> Outcome {
        let tokenizer = hub::tokenizer(&self.folder)?;
        let message = if self.raw { None } else { chat::as_message(&self.folder, &self.prompt)? };
        let mut tokens = hub::encode(&tokenizer, message.as_ref().unwrap_or(&self.prompt), message.is_none())?;
        let (prompt_length, limit) = (tokens.len(), config.max_position_embeddings);
        if prompt_length >= limit {
            return Err(format!(
                "the prompt has {prompt_length} tokens, but the model takes only {limit} with its answer"
            )
            .into());
        }
        let max_tokens = self.max_tokens.min(limit - prompt_length);
        let mut generator = self.generator::<T, C>(config, prompt_length + max_tokens, 1)?;

        let end_tokens = chat::end_tokens(&self.folder)?;
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut text = tokenizer.decode_stream(true);
        // Some tokenizers drop the space before the first word that they see.
        if let (None, Some(&last)) = (&message, tokens.last()) {
            text.step(last).map_err(|error| error.to_string())?;
        }
        let mut out = std::io::stdout();
        let mut times = vec![Instant::now()];
        for _ in 0..max_tokens {
            let token = self.sampling.pick(self.feed_all(&mut *generator, &tokens)?, random.f64())?;
            times.push(Instant::now());
            if end_tokens.contains(&token.into()) {
                break;
            }
            write!(out, "{}", text.step(token).map_err(|error| error.to_string())?.unwrap_or_default())?;
            out.flush()?;
            tokens = vec![token];
        }
        writeln!(out)?;
        if let [start, first, .., last] = times[..] {
            let rate = (times.len() - 2) as f64 / (last - first).as_secs_f64();
            eprintln!("{prompt_length} tokens read in {:.2?}, then {rate:.1} written in a second", first - start);
        }
        if self.profile {
            writeln!(out, "{}", generator.report()?)?;
        }
        Ok(())
    }

    fn perplexity<T: Float, C: Float>(&self, config: &Config, path: &Path) -> Outcome {
        let tokens = hub::encode(&hub::tokenizer(&self.folder)?, &hub::read_text(path)?, false)?;
        if tokens.len() < 2 {
            return Err(format!("{} has {} tokens, but needs at least 2", path.display(), tokens.len()).into());
        }
        let window = WINDOW.min(tokens.len()).min(config.max_position_embeddings.max(2));
        let (graph, model, cache, adapters) = self.graph::<C>(config, window)?;
        graph.bind(Tokens(window - 1));
        let score = score::<T, C>(&graph, &model, &cache);
        let mut session = self.start(&graph, &adapters)?;
        let mut losses = Vec::new();
        for tokens in tokens.chunks_exact(window).take(WINDOWS) {
            session.cut_back(&cache, &[0])?;
            losses.push(f64::from(session.run(&score, (&tokens[..window - 1], &tokens[1..]))?));
        }
        println!("perplexity {:.3}", (losses.iter().sum::<f64>() / losses.len() as f64).exp());
        Ok(())
    }

    fn bench<T: Float, C: Float>(&self, config: &Config) -> Outcome {
        let (past, count) = (self.past, self.tokens.get());
        let mut generator =
            self.generator::<T, C>(config, past.saturating_add(count.saturating_mul(self.steps)), count)?;
        let mut random = fastrand::Rng::with_seed(self.seed);
        let tokens = Vec::from_iter((0..past + count).map(|_| random.usize(..config.vocab_size) as u32));
        if past > 0 {
            self.feed_all(&mut *generator, &tokens[..past])?;
        }
        let line = common::time(|_| {
            generator.cut_back(past)?;
            (0..self.steps).try_for_each(|_| generator.feed(&tokens[past..]).map(drop))
        })?;
        if self.profile {
            writeln!(std::io::stdout(), "{}", generator.report()?)?;
        }
        println!("{line}");
        Ok(())
    }

    fn run<T: Float, C: Float>(&self) -> Outcome {
        let config = Config::read(&self.folder)?;
        match &self.perplexity {
            Some(path) => self.perplexity::<T, C>(&config, path),
            None if self.bench => self.bench::<T, C>(&config),
            None => self.answer::<T, C>(&config),
        }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::exit_code(match arguments.weights {
        Weights::Float => arguments.run::<f32, f32>(),
        Weights::Bfloat16 => arguments.run::<bf16, f16>(),
        Weights::Int8 | Weights::Int4 => arguments.run::<f32, f16>(),
    })
}
