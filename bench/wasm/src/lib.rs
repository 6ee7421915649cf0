//! A predictor for JavaScript, whose tensors hold `f32` or `i64`.

use tilewright::onnx::Model;
use tilewright::{Inputs, Predictor};
use wasm_bindgen::prelude::*;

type Named<T> = Vec<(String, Vec<usize>, Vec<T>)>;

/// A model with the inputs of one request.
#[wasm_bindgen]
pub struct Runner {
    predictor: Predictor,
    floats: Named<f32>,
    integers: Named<i64>,
}

#[wasm_bindgen]
impl Runner {
    /// Takes the bytes of an ONNX file.
    #[wasm_bindgen(constructor)]
    pub fn new(model: Vec<u8>) -> Result<Self, JsError> {
        Ok(Self { predictor: Model::from_bytes(model)?.predictor()?, floats: Vec::new(), integers: Vec::new() })
    }

    /// Adds an input.
    pub fn add_floats(&mut self, name: String, shape: Vec<usize>, elements: Vec<f32>) {
        self.floats.push((name, shape, elements));
    }

    /// Adds an input.
    pub fn add_integers(&mut self, name: String, shape: Vec<usize>, elements: Vec<i64>) {
        self.integers.push((name, shape, elements));
    }

    /// Runs the model, and gives one of its outputs.
    pub fn run(&self, output: &str) -> Result<Vec<f32>, JsError> {
        let mut inputs = Inputs::new();
        for (name, shape, elements) in &self.floats {
            inputs = inputs.with(name, shape, elements);
        }
        for (name, shape, elements) in &self.integers {
            inputs = inputs.with(name, shape, elements);
        }
        Ok(self.predictor.run(&inputs)?.get::<f32>(output)?.0.to_vec())
    }
}
