//! Low-rank adapters (LoRA), in the files of Hugging Face's PEFT.

use std::collections::BTreeSet;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tilewright::prelude::*;
use tilewright::{Parameters, replace_file};

use super::dims::{Batch, Rank};
use crate::common::Outcome;

/// What PEFT puts before the name of the layer that an adapter belongs to.
pub const PREFIX: &str = "base_model.model.";
const SETTINGS_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// The way down, the way up, and the factor of their result.
type Adapter<I, O> = (LinearOf<I, Rank>, LinearOf<Rank, O>, f32);

/// A linear layer of the model, with its adapter if it has one.
pub struct Projection<I, O> {
    linear: LinearOf<I, O>,
    adapter: Option<Adapter<I, O>>,
}

impl<I: Dim, O: Dim> Projection<I, O> {
    /// The products are in `T`, and their sums stay `f32`.
    pub fn forward<T: Float, N: Dim>(&self, x: Tensor<T, (Batch, N, I)>) -> Tensor<f32, (Batch, N, O)> {
        let mut y = x.matmul_as::<f32, _>(self.linear.weight().transpose());
        if let Some(bias) = self.linear.bias() {
            y += bias;
        }
        match &self.adapter {
            Some((down, up, factor)) => y + up.forward(down.forward(x).cast::<f32>() * *factor),
            None => y,
        }
    }
}

/// The part of PEFT's settings that changes what adapters compute.
#[derive(Default, Deserialize)]
struct Settings {
    peft_type: String,
    r: usize,
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
    rank_pattern: Option<serde_json::Map<String, serde_json::Value>>,
    alpha_pattern: Option<serde_json::Map<String, serde_json::Value>>,
}

/// Which layers get adapters, and the adapters of those that have been made.
#[derive(Default)]
pub struct Adapters {
    settings: Settings,
    /// The ends of the layers' names.
    targets: BTreeSet<String>,
    weights: Vec<Tensor<f32, AnyShape>>,
}

impl Adapters {
    /// New ones, for the layers whose names end with one of `targets`.
    pub fn new(rank: usize, alpha: f32, targets: &[String]) -> Self {
        let settings = Settings { r: rank, lora_alpha: alpha, ..Settings::default() };
        Self { settings, targets: targets.iter().cloned().collect(), weights: Vec::new() }
    }

    /// Those that PEFT, or [`Self::save`], has put into a folder. Their weights come with [`Self::load`].
    pub fn described_in(folder: &Path) -> Outcome<Self> {
        let path = folder.join(SETTINGS_FILE);
        let settings: Settings = crate::hub::read_json(&path)?;
        let has_patterns =
            [&settings.rank_pattern, &settings.alpha_pattern].into_iter().flatten().any(|map| !map.is_empty());
        if settings.peft_type != "LORA" || has_patterns || settings.r == 0 {
            return Err(format!(
                "{} must describe LORA adapters, all of one rank above 0 and one alpha",
                path.display()
            )
            .into());
        }
        let path = folder.join(WEIGHTS_FILE);
        let describe = |error: &dyn std::error::Error| format!("cannot read {}: {error}", path.display());
        let bytes = std::fs::read(&path).map_err(|error| describe(&error))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| describe(&error))?;
        let layers =
            file.names().into_iter().filter_map(|name| name.strip_prefix(PREFIX)?.strip_suffix(".lora_A.weight"));
        Ok(Self { settings, targets: layers.map(String::from).collect(), weights: Vec::new() })
    }

    /// Adds the layer `name` to the graph.
    pub fn projection<I: Dim, O: Dim>(&mut self, graph: &Graph, name: &str, has_bias: bool) -> Projection<I, O> {
        let linear = graph.add(name, if has_bias { LinearOf::new() } else { LinearOf::new().without_bias() });
        if !self.targets.iter().any(|target| format!(".{name}").ends_with(&format!(".{target}"))) {
            return Projection { linear, adapter: None };
        }
        let Settings { r: rank, lora_alpha, use_rslora, .. } = self.settings;
        graph.bind(Rank(rank));
        let down = graph.add(&format!("{PREFIX}{name}.lora_A"), LinearOf::new().without_bias());
        let up = graph.add(&format!("{PREFIX}{name}.lora_B"), LinearOf::new().without_bias());
        self.weights.extend(Parameters::of((&down, &up)).iter().map(|(_, weight)| weight));
        let factor = lora_alpha / if use_rslora { (rank as f32).sqrt() } else { rank as f32 };
        Projection { linear, adapter: Some((down, up, factor)) }
    }

    pub fn parameters(&self) -> Parameters {
        Parameters::of(&self.weights)
    }

    /// Starts them as PEFT does, so that they change nothing yet: the way down is uniform, and the way up is zero.
    pub fn initialise(&self, session: &mut Session, random: &mut fastrand::Rng) -> Outcome {
        for (name, weight) in self.parameters().iter() {
            let shape = weight.shape();
            let bound = if name.ends_with("lora_A.weight") { (shape[1] as f32).sqrt().recip() } else { 0.0 };
            session
                .write(weight, Vec::from_iter((0..shape[0] * shape[1]).map(|_| bound * (2.0 * random.f32() - 1.0))))?;
        }
        Ok(())
    }

    pub fn load(&self, session: &mut Session, folder: &Path) -> Outcome {
        let path = folder.join(WEIGHTS_FILE);
        let mismatch = session.load_matching_weights(&path)?;
        let lacking = mismatch.missing().filter(|name| name.starts_with(PREFIX));
        match lacking.chain(mismatch.extra()).chain(mismatch.misshapen()).next() {
            Some(name) => {
                Err(format!("{} does not fit the model: `{name}` is missing, extra or misshapen", path.display())
                    .into())
            }
            None => Ok(()),
        }
    }

    /// `model` is the folder of the model that they belong to.
    pub fn save(&self, session: &mut Session, folder: &Path, model: &Path) -> Outcome {
        let mut tensors = Vec::new();
        for (name, weight) in self.parameters().iter() {
            let bytes = Vec::from_iter(session.read(weight)?.iter().flat_map(|element| element.to_le_bytes()));
            tensors.push((name.to_string(), weight.shape(), bytes));
        }
        let views =
            tensors.iter().map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?)));
        let weights =
            safetensors::serialize(views.collect::<Outcome<Vec<_>>>()?, Some([("format".into(), "pt".into())].into()))?;
        let settings = serde_json::json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.to_string_lossy(),
            "r": self.settings.r,
            "lora_alpha": self.settings.lora_alpha,
            "target_modules": self.targets,
        });
        for (file, bytes) in [(WEIGHTS_FILE, weights), (SETTINGS_FILE, format!("{settings:#}\n").into())] {
            replace_file(folder.join(file), |writer| Ok(writer.write_all(&bytes)?))?;
        }
        Ok(())
    }
}
