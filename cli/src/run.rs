//! `tilewright run`.

use std::path::PathBuf;

use clap::Args;
use safetensors::Dtype;
use tilewright::prelude::*;
use tilewright::{ProgramInfo, TensorInfo};

use crate::data::{Array, FloatType, Random};
use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, listed};
use crate::raw::{Raw, room_for, stored_type, with_element};
use crate::runtime::{RuntimeFlags, WinogradFlag};
use crate::source::Source;
use crate::{bench, files};

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright run model.onnx --inputs batch.npz --outputs logits.npy")]
pub struct Flags {
    #[command(flatten)]
    source: Source,
    /// The inputs by name, as safetensors or .npz, or the only one as .npy [default with --bench: generated]
    #[arg(long, value_name = "PATH")]
    inputs: Option<PathBuf>,
    /// Where the outputs go, in the format that the name ends with [default: their first elements are printed]
    #[arg(long, value_name = "PATH")]
    outputs: Option<PathBuf>,
    /// Which program to run, if there are several
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Safetensors, or the JSON index of sharded ones, that replace the saved weights
    #[arg(long, value_name = "PATH")]
    weights: Option<PathBuf>,
    #[command(flatten)]
    winograd: WinogradFlag,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

pub fn run(flags: &Flags) -> Outcome {
    let mut given = Inputs::read(flags.inputs.as_deref())?;
    let compiled = flags.source.compile(&flags.winograd.apply(flags.runtime.options(None)), &mut given)?;
    let failure = |error| flags.source.failure(error);
    let programs = compiled.programs();
    let info = match (&flags.program, &programs[..]) {
        (None, [only]) => Some(only),
        (name, all) => all.iter().find(|program| Some(program.name()) == name.as_deref()),
    };
    let names = || listed(programs.iter().map(ProgramInfo::name));
    let info =
        info.ok_or_else(|| Failure::bad_flags(format!("--program must name one of the file's programs: {}", names())))?;
    let inputs = match given {
        _ if flags.runtime.bench && flags.inputs.is_none() => {
            info.inputs().iter().map(|input| (input.name().into(), generated(input))).collect()
        }
        given => given.for_program(&compiled, info)?,
    };

    let mut session = compiled.start().map_err(failure)?;
    let program = compiled.program::<(), ()>(info.name())?;
    flags.weights.iter().try_for_each(|path| session.load_weights(path)).map_err(failure)?;
    drop(compiled);
    // That frees the model's copy of the weights before they are packed.
    if flags.source.is_onnx() {
        session.make_weights_constant();
    }
    let compiled = session.compiled().clone();
    let full_name = |tensor: &TensorInfo| format!("{}.{}", info.name(), tensor.name());
    for input in info.inputs() {
        with_element!(input.dtype(), |T| {
            let elements = inputs[input.name()].elements::<T>(input.name())?;
            session.write(compiled.tensor::<T, AnyShape>(&full_name(input))?, elements)?;
        });
    }
    session.run(&program, ()).map_err(failure)?;
    let mut outputs = Vec::new();
    for output in info.outputs() {
        let bytes = with_element!(output.dtype(), |T| {
            let elements = session.read(compiled.tensor::<T, AnyShape>(&full_name(output))?)?;
            if flags.outputs.is_none() && !flags.runtime.bench {
                say!(
                    "{output} {:?}{}",
                    &elements[..elements.len().min(10)],
                    if elements.len() > 10 { " …" } else { "" }
                );
            }
            let elements: &[u8] = bytemuck::cast_slice(elements);
            let mut bytes = room_for(elements.len(), output.name())?;
            bytes.extend_from_slice(elements);
            bytes
        });
        outputs.push((output.name(), Raw { dtype: stored_type(output.dtype()), shape: output.shape().into(), bytes }));
    }
    flags.outputs.iter().try_for_each(|path| files::write(path, &outputs))?;
    let time = flags.runtime.bench.then(|| bench::median(|| session.run(&program, ()))).transpose()?;
    flags.runtime.report_profile(&session)?;
    if let Some(time) = time {
        bench::report_time(time);
    }
    Ok(())
}

/// Small floats, or ones.
fn generated(input: &TensorInfo) -> Raw {
    let shape = input.shape().to_vec();
    let count = input.shape().iter().product();
    match input.dtype() {
        dtype if dtype.is_fp8() => Raw { dtype: stored_type(dtype), shape, bytes: vec![1; count] },
        dtype if dtype.is_float() => {
            Raw::of_floats(&Array { shape, values: Random::new().uniform(count, -0.1..0.1) }, FloatType::Float)
        }
        _ => Raw { dtype: Dtype::U8, shape, bytes: vec![1; count] },
    }
}
