//! The network of the example `digits`, for JavaScript. It is compiled and trained in the browser.

mod data;

use data::{Example, PIXELS};
use tilewright::prelude::*;
use wasm_bindgen::prelude::*;

const BATCH: usize = 32;

dim!(TestRows);

#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

#[derive(Module)]
struct Net {
    conv1: Conv2d<1, 16, 3>,
    conv2: Conv2d<16, 32, 3>,
    head: Linear<512, 10>,
}

#[graph]
fn classify<B: Dim>(net: &Net, x: Tensor![f32; B, 1, 8, 8]) -> Tensor![f32; B, 10] {
    let x = mish(net.conv1.forward(x));
    let x = mish(net.conv2.forward(x)).max_pool::<2>();
    net.head.forward(x.flatten())
}

#[program]
fn train(net: &Net, adam: &Adam, x: Tensor![f32; {BATCH}, 1, 8, 8], y: Tensor![u32; {BATCH}]) -> Tensor![f32] {
    let loss = classify(net, x).cross_entropy(y);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn accuracy(net: &Net, rows: TestRows, x: Tensor![f32; TestRows, 1, 8, 8], y: Tensor![u32; TestRows]) -> Tensor![f32] {
    classify(net, x).argmax::<1>().equal(y).cast::<f32>().mean_all()
}

#[program]
fn predict(net: &Net, x: Tensor![f32; 1, 1, 8, 8]) -> Tensor![f32; 1, 10] {
    classify(net, x).softmax::<1>()
}

type Pictures<Rows> = Tensor![f32; Rows, 1, 8, 8];
type Labelled<Rows> = (Pictures<Rows>, Tensor![u32; Rows]);
type Probabilities = Tensor![f32; 1, 10];

/// The network with its data.
#[wasm_bindgen]
pub struct Digits {
    session: Session,
    train: Program<Labelled<Const<BATCH>>, Tensor![f32]>,
    accuracy: Program<Labelled<TestRows>, Tensor![f32]>,
    predict: Program<Pictures<Const<1>>, Probabilities>,
    training_rows: Vec<Example>,
    test_rows: Vec<Example>,
    random: fastrand::Rng,
}

#[wasm_bindgen]
impl Digits {
    /// Compiles the three programs. The weights and the order of the data come from `seed`.
    #[wasm_bindgen(constructor)]
    pub fn new(seed: u32) -> Result<Self, JsError> {
        let (training_rows, test_rows) = data::split();
        let graph = Graph::new();
        let net: Net = graph.module("net");
        Ok(Self {
            train: train(&graph, &net, &Adam::new(&graph, 2e-3)),
            accuracy: accuracy(&graph, &net, TestRows(test_rows.len())),
            predict: predict(&graph, &net),
            session: graph.compile_with(&Options::new().seed(seed.into()))?,
            training_rows,
            test_rows,
            random: fastrand::Rng::with_seed(seed.into()),
        })
    }

    /// Trains on one batch, and gives its loss.
    pub fn step(&mut self) -> Result<f32, JsError> {
        let draw = |_| {
            let (pixels, label) = &self.training_rows[self.random.usize(..self.training_rows.len())];
            (data::distorted(pixels, &mut self.random), *label)
        };
        let batch: (Vec<[f32; PIXELS]>, Vec<u32>) = (0..BATCH).map(draw).unzip();
        Ok(self.session.run(&self.train, batch)?)
    }

    /// The share of the held-out digits that it gets right.
    pub fn accuracy(&mut self) -> Result<f32, JsError> {
        let rows: (Vec<[f32; PIXELS]>, Vec<u32>) = self.test_rows.iter().copied().unzip();
        Ok(self.session.run(&self.accuracy, rows)?)
    }

    /// The probability of each digit, for 8 × 8 pixels from 0 to 1.
    pub fn predict(&mut self, pixels: &[f32]) -> Result<Vec<f32>, JsError> {
        Ok(self.session.run(&self.predict, pixels)?.to_vec())
    }
}
