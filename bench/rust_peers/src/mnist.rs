//! One training step of the `mnist` example: two convolutions with pooling, two linear layers, and Adam.

use anyhow::Result;
use burn::backend::{Autodiff, Flex};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::{Backend, Int, Module, Tensor};
use burn::tensor::Distribution;
use burn::tensor::activation::relu;

use crate::Step;

const BATCH: usize = 64;
const RATE: f64 = 1e-5;

fn labels() -> Vec<i64> {
    (0..10).cycle().take(BATCH).collect()
}

#[derive(Module, Debug)]
struct Net<B: Backend> {
    convolutions: Vec<Conv2d<B>>,
    hidden: Linear<B>,
    head: Linear<B>,
}

pub fn with_burn() -> Step {
    type B = Autodiff<Flex>;
    let device = Default::default();
    let convolution = |channels| Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same).init(&device);
    let mut net: Net<B> = Net {
        convolutions: vec![convolution([1, 32]), convolution([32, 64])],
        hidden: LinearConfig::new(3136, 128).init(&device),
        head: LinearConfig::new(128, 10).init(&device),
    };
    let pool = MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init();
    let loss = CrossEntropyLossConfig::new().init(&device);
    let mut adam = AdamConfig::new().init();
    let images = Tensor::<B, 4>::random([BATCH, 1, 28, 28], Distribution::Normal(0.0, 1.0), &device);
    let labels = Tensor::<B, 1, Int>::from_ints(&labels()[..], &device);
    Box::new(move || {
        let features = net.convolutions.iter().fold(images.clone(), |x, layer| pool.forward(relu(layer.forward(x))));
        let logits = net.head.forward(relu(net.hidden.forward(features.flatten::<2>(1, 3))));
        let gradients = GradientsParams::from_grads(loss.forward(logits, labels.clone()).backward(), &net);
        net = adam.step(RATE, net.clone(), gradients);
        Ok(())
    })
}

pub fn with_candle() -> Result<Step> {
    use candle_core::{DType, Device, Module, Tensor};
    use candle_nn::{AdamW, Conv2dConfig, Optimizer, ParamsAdamW, VarBuilder, VarMap, conv2d, linear, loss};

    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let padded = Conv2dConfig { padding: 1, ..Default::default() };
    let first = conv2d(1, 32, 3, padded, builder.pp("first"))?;
    let second = conv2d(32, 64, 3, padded, builder.pp("second"))?;
    let hidden = linear(3136, 128, builder.pp("hidden"))?;
    let head = linear(128, 10, builder.pp("head"))?;
    let mut adam = AdamW::new(variables.all_vars(), ParamsAdamW { lr: RATE, weight_decay: 0.0, ..Default::default() })?;
    let images = Tensor::randn(0f32, 1.0, (BATCH, 1, 28, 28), &Device::Cpu)?;
    let labels = Tensor::new(labels(), &Device::Cpu)?;
    Ok(Box::new(move || {
        let features = images.apply(&first)?.relu()?.max_pool2d(2)?.apply(&second)?.relu()?.max_pool2d(2)?;
        let logits = head.forward(&features.flatten_from(1)?.apply(&hidden)?.relu()?)?;
        Ok(adam.backward_step(&loss::cross_entropy(&logits, &labels)?)?)
    }))
}
