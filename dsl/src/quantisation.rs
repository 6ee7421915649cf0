//! How weights are rounded to narrow integers.

use tilewright_compiler::ops::quantised::Bits;
use tilewright_runtime::{Result, fail};

/// Sums of fewer terms gain no speed from integers, and lose the most accuracy. Depthwise convolutions have such.
const MIN_TERMS: usize = 32;

/// Asks for a model's weights as narrow integers. Their products round their inputs to bytes at run time, so nothing
/// needs calibrating.
///
/// Give it to [`Graph::quantise`](crate::Graph::quantise), or to `Inference::quantise` for an ONNX model.
#[derive(Clone, Debug)]
#[must_use]
pub struct Quantisation {
    bits: Bits,
    exceptions: Vec<String>,
    pub(crate) is_simulated: bool,
}

impl Quantisation {
    /// A byte for each weight, and a scale for each output of a layer.
    pub fn int8() -> Self {
        Self { bits: Bits::Eight, exceptions: Vec::new(), is_simulated: false }
    }

    /// As [`int8`](Self::int8), for models whose activations have a few very large elements, as language models do.
    ///
    /// A matmul's weights and inputs are both rotated before they are rounded, which spreads such an element over 64.
    /// Convolutions get plain bytes.
    pub fn int8_rotated() -> Self {
        Self { bits: Bits::Rotated, ..Self::int8() }
    }

    /// Four bits for each weight, and a scale for each 32 of them. Convolutions get bytes.
    pub fn int4() -> Self {
        Self { bits: Bits::Four, ..Self::int8() }
    }

    /// Leaves the layers as floats that have `name` as a part of theirs: `blocks.1` is a part of `net.blocks.1.up`, but
    /// not of `net.blocks.10.up`. It is an error if there is no such layer.
    pub fn except(mut self, name: &str) -> Self {
        self.exceptions.push(name.into());
        self
    }

    /// For training in a [`Graph`](crate::Graph): the weights stay `f32` and learn, and are rounded in every step.
    /// Results have the bits that the quantised model will give.
    pub fn simulated(self) -> Self {
        Self { is_simulated: true, ..self }
    }
}

/// Whether `part` is in `name`, and cuts no word or number there.
fn is_part(part: &str, name: &str) -> bool {
    let joins =
        |a: Option<char>, b: Option<char>| a.zip(b).is_some_and(|(a, b)| a.is_alphanumeric() && b.is_alphanumeric());
    name.match_indices(part).any(|(start, _)| {
        !joins(name[..start].chars().next_back(), part.chars().next())
            && !joins(part.chars().next_back(), name[start + part.len()..].chars().next())
    })
}

/// Applies a [`Quantisation`] to one layer after another.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(crate) quantisation: Quantisation,
    /// The exceptions that no layer has had.
    unused: Vec<String>,
    /// The first few names, for a message.
    examples: Vec<String>,
}

impl Selection {
    /// Before any layer.
    pub fn new(quantisation: &Quantisation) -> Self {
        Self { quantisation: quantisation.clone(), unused: quantisation.exceptions.clone(), examples: Vec::new() }
    }

    /// The width for weights of `shape`, with a row for each output, in a layer that has these `names`. None if they
    /// stay floats.
    pub fn bits(&mut self, names: &[&str], shape: &[usize]) -> Option<Bits> {
        let is_named = |part: &String| names.iter().any(|name| is_part(part, name));
        self.unused.retain(|part| !is_named(part));
        if self.examples.len() < 4 {
            self.examples.push(names[0].into());
        }
        let is_worthwhile = shape.len() >= 2 && shape[0] > 0 && shape[1..].iter().product::<usize>() >= MIN_TERMS;
        let bits = if shape.len() == 2 { self.quantisation.bits } else { Bits::Eight };
        (is_worthwhile && !self.quantisation.exceptions.iter().any(is_named)).then_some(bits)
    }

    /// Fails if there was no layer, or none for an exception.
    pub fn check(&self) -> Result {
        if self.examples.is_empty() {
            fail!(Graph, "no layer has float weights that could be quantised");
        }
        if let Some(name) = self.unused.first() {
            let examples = tilewright_session::listed(self.examples.iter().map(String::as_str));
            fail!(Graph, "no layer that could be quantised has `{name}` in its name; the first are {examples}");
        }
        Ok(())
    }
}
