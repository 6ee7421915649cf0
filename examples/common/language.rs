//! Trains a model of text, one character at a time, and reports on it.

use std::path::PathBuf;

use tilewright::prelude::*;

use crate::common::{self, DataType, Outcome, random};
use crate::text::Text;

const VALIDATION_BATCHES: usize = 16;
const SAMPLE_LENGTH: usize = 300;

/// Trains on the first 90% of a text, then prints a sample and the loss on the rest.
#[derive(clap::Parser)]
pub struct Arguments {
    /// A UTF-8 text [default: Tilewright's manual]
    #[arg(long)]
    text: Option<PathBuf>,
    /// Training steps
    #[arg(long, default_value_t = 500)]
    steps: u64,
    /// The type that the layers compute in
    #[arg(long, value_enum, default_value_t = DataType::Float)]
    pub data_type: DataType,
    /// Time one training step on generated data
    #[arg(long)]
    bench: bool,
    /// Print where the time went
    #[arg(long)]
    profile: bool,
}

/// A program that takes symbols and the same one symbol later, and gives the loss.
pub type Loss<S> = Program<(Tensor<u32, S>, Tensor<u32, S>), Tensor![f32]>;

pub struct Model<S> {
    pub train: Loss<S>,
    pub validate: Loss<S>,
    /// That of all replicas together.
    pub batch: usize,
    pub window: usize,
    /// Whether the programs take `[window, batch]`, and not `[batch, window]`.
    pub is_time_major: bool,
}

impl<S> Model<S> {
    /// The windows of `symbols` at `starts`, and the same one symbol later.
    fn windows(&self, symbols: &[u32], starts: &[usize]) -> (Vec<u32>, Vec<u32>) {
        let position = |at: usize| match self.is_time_major {
            true => starts[at % starts.len()] + at / starts.len(),
            false => starts[at / self.window] + at % self.window,
        };
        (0..starts.len() * self.window).map(position).map(|at| (symbols[at], symbols[at + 1])).unzip()
    }
}

impl Arguments {
    pub fn text(&self, window: usize) -> Outcome<Text> {
        if self.bench { Ok(Text::noise(65)) } else { Text::read(self.text.as_deref(), window) }
    }

    pub fn learning_rate(&self) -> f32 {
        if self.bench { 1e-5 } else { 2e-3 }
    }

    /// Half needs one.
    pub fn loss_scale(&self, graph: &Graph) -> Option<LossScale> {
        (self.data_type == DataType::Half).then(|| LossScale::dynamic(graph, 1024.0))
    }

    /// `predict` takes the text so far, which grows by one symbol each time, and gives each next symbol's chance.
    pub fn run<S: Shape>(
        &self,
        graph: &Graph,
        text: &Text,
        model: &Model<S>,
        mut predict: impl FnMut(&mut Session, &[u32]) -> Result<Vec<f32>>,
    ) -> Outcome {
        let mut session = graph.compile_with(&common::options(self.profile))?;
        let mut state = 1;
        let own = common::shard(model.batch);
        let batch_rows = own.len() * Replica::current().count();
        let mut batch = || {
            let starts: Vec<usize> =
                (0..batch_rows).map(|_| random(&mut state) % (text.training.len() - model.window)).collect();
            model.windows(&text.training, &starts[own.clone()])
        };
        let mut timing = None;
        if self.bench {
            let (x, y) = batch();
            timing = Some(common::bench(&mut session, |session| session.run(&model.train, (&x, &y)))?);
        } else {
            let progress = common::progress(self.steps);
            progress.wrap_iter(0..self.steps).try_for_each(|_| session.run(&model.train, batch()).map(drop))?;
            progress.finish_and_clear();
        }
        if !common::is_first() {
            return Ok(());
        }
        if self.profile {
            println!("{}", session.profile()?);
        }
        if let Some(line) = timing {
            println!("{line}");
            return Ok(());
        }

        let mut sample = text.validation[..model.window].to_vec();
        for _ in 0..SAMPLE_LENGTH {
            let mut left = (random(&mut state) % 10_000) as f32 / 10_000.0;
            let picked = predict(&mut session, &sample)?.iter().position(|chance| {
                left -= chance;
                left < 0.0
            });
            sample.push(picked.unwrap_or(0) as u32);
        }
        println!(
            "{}\n",
            sample[model.window..].iter().map(|&symbol| text.alphabet[symbol as usize]).collect::<String>()
        );

        let rows = VALIDATION_BATCHES * batch_rows;
        let starts: Vec<usize> = (0..rows).map(|row| row * (text.validation.len() - model.window) / rows).collect();
        let losses = starts
            .chunks(own.len())
            .map(|starts| session.run(&model.validate, model.windows(&text.validation, starts)));
        println!("validation loss {:.3}", losses.sum::<Result<f32>>()? / (rows / own.len()) as f32);
        Ok(())
    }
}
