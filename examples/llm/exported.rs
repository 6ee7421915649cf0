//! The same model from an ONNX file that was exported with its cache.

use std::path::Path;

use tilewright::onnx::{Conversation, Decoder, Model};
use tilewright::{Inputs, Options, Result};

use crate::Generator;

pub struct Exported {
    decoder: Decoder,
    conversation: Conversation,
    logits: Vec<f32>,
}

impl Exported {
    /// `width` is that of a head, which some files leave open.
    pub fn open(path: &Path, capacity: usize, width: usize, options: &Options) -> Result<Self> {
        let model = Model::open(path)?;
        let mut inference = model.inference().output("logits");
        if model.inputs().iter().any(|input| input.to_string().contains("kv_cache_dim")) {
            inference = inference.dim("kv_cache_dim", width);
        }
        let decoder = inference.decoder(capacity, options)?;
        Ok(Self { conversation: decoder.start(), decoder, logits: Vec::new() })
    }
}

impl Generator for Exported {
    fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        let (start, count) = (self.conversation.len(), tokens.len());
        let tokens = Vec::from_iter(tokens.iter().map(|&token| i64::from(token)));
        let positions = Vec::from_iter((start as i64..).take(count));
        let mask = vec![1; start + count];
        let known = [("input_ids", &tokens), ("position_ids", &positions), ("attention_mask", &mask)];
        let taken =
            known.into_iter().filter(|(name, _)| self.decoder.inputs().iter().any(|input| input.name() == *name));
        let inputs = taken.fold(Inputs::new(), |inputs, (name, row)| inputs.with(name, [1, row.len()], row));
        let outputs = self.conversation.run(&inputs)?;
        let (logits, shape) = outputs.get::<f32>("logits")?;
        logits[logits.len() - shape.last().unwrap_or(&0)..].clone_into(&mut self.logits);
        Ok(&self.logits)
    }

    fn cut_back(&mut self, length: usize) -> Result {
        self.conversation.cut_back(length)
    }

    fn report(&self) -> Result<String> {
        Ok(self.decoder.profiles().iter().map(|profile| format!("{profile}\n")).collect())
    }
}
