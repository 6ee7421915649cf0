//! One inference of an ONNX model on all cores. Inputs of floats hold fractions, and those of integers hold ones.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};

use crate::Step;

/// The size of each symbolic dimension.
type Sizes = HashMap<String, usize>;

pub fn sizes(flags: &[String]) -> Result<Sizes> {
    let parse = |flag: &String| {
        let (name, size) = flag.split_once('=').with_context(|| format!("--dim needs NAME=SIZE, not {flag}"))?;
        Ok((name.to_owned(), size.parse()?))
    };
    flags.iter().map(parse).collect()
}

fn fractions(shape: &[usize]) -> Vec<f32> {
    (0..shape.iter().product::<usize>()).map(|index| (index as f32).sin()).collect()
}

pub fn with_rten(path: &Path, sizes: &Sizes) -> Result<Step> {
    use rten::{DataType, Dimension, ModelOptions, Value, ValueType};
    use rten_tensor::Tensor;

    let model = ModelOptions::with_all_ops().prepack_weights(true).load_file(path)?;
    let mut inputs = Vec::new();
    for &id in model.input_ids() {
        let info = model.node_info(id).context("an input is missing")?;
        let size = |dimension| match dimension {
            Dimension::Fixed(size) => Ok(size),
            Dimension::Symbolic(name) => sizes.get(&name).copied().with_context(|| format!("{name} needs a --dim")),
        };
        let shape: Vec<usize> =
            info.shape().context("an input has no shape")?.into_iter().map(size).collect::<Result<_>>()?;
        let value: Value = match info.dtype() {
            Some(ValueType::Tensor(DataType::Float)) => Tensor::from_data(&shape[..], fractions(&shape)).into(),
            _ => Tensor::<i32>::full(&shape[..], 1).into(),
        };
        inputs.push((id, value));
    }
    Ok(Box::new(move || {
        let views = inputs.iter().map(|(id, value)| (*id, value.into())).collect();
        model.run(views, model.output_ids(), None)?;
        Ok(())
    }))
}

pub fn with_tract(path: &Path, sizes: &Sizes) -> Result<Step> {
    use tract_linalg::multithread::{Executor, set_default_executor};
    use tract_onnx::prelude::*;

    set_default_executor(Executor::multithread(std::thread::available_parallelism()?.get()));
    let model = tract_onnx::onnx().model_for_path(path)?.into_typed()?;
    let bound = sizes.iter().map(|(name, &size)| (model.symbols.sym(name), TDim::from(size))).collect();
    let model = model.into_decluttered()?.set_symbols(&bound)?.into_optimized()?;
    let mut inputs: TVec<TValue> = tvec![];
    for index in 0..model.inputs.len() {
        let fact = model.input_fact(index)?;
        let shape = fact.shape.as_concrete().with_context(|| format!("{:?} needs a --dim", fact.shape))?;
        inputs.push(match fact.datum_type {
            DatumType::F32 => Tensor::from_shape(shape, &fractions(shape))?.into(),
            _ => Tensor::from_shape(shape, &vec![1i64; shape.iter().product()])?.into(),
        });
    }
    let mut state = model.into_runnable()?.spawn()?;
    Ok(Box::new(move || state.run(inputs.clone()).map(drop)))
}
