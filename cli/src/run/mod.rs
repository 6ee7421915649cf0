//! `tilewright run`.

mod folder;
mod saved;
mod served;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use safetensors::Dtype;
use tilewright::{DType, Options};

use self::served::Served;
use crate::bench;
use crate::data::{Array, FloatType, Random};
use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, print_note};
use crate::raw::{Raw, stored_type};
use crate::runtime::{RuntimeFlags, WinogradFlag};
use crate::source::Source;

/// So many elements of an output are printed.
const PRINTED_ELEMENTS: usize = 10;

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright run model.onnx --inputs batch.npz --outputs logits.npy")]
pub struct Flags {
    #[command(flatten)]
    source: Source,
    /// The inputs by name, as safetensors or .npz, or the only one as .npy; or a folder of such files, each of which is
    /// a request [default with --bench: generated]
    #[arg(long, value_name = "PATH")]
    inputs: Option<PathBuf>,
    /// Where the outputs go, in the format that the name ends with; for a folder of inputs, a folder that gets files of
    /// the same names [default: their first elements are printed]
    #[arg(long, value_name = "PATH")]
    outputs: Option<PathBuf>,
    /// How many files of a folder are computed at once. They share the threads and the weights
    #[arg(long, value_name = "N", default_value = "1")]
    workers: NonZeroUsize,
    /// Which program to run, if there are several
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// Safetensors, or the JSON index of sharded ones, that replace the saved weights
    #[arg(long, value_name = "PATH")]
    weights: Option<PathBuf>,
    /// Prints the error that each quantised layer adds, on the one file of --inputs
    #[arg(long, requires_all = ["quantise", "inputs"])]
    quantise_report: bool,
    #[command(flatten)]
    winograd: WinogradFlag,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

impl Flags {
    fn options(&self) -> Options {
        self.winograd.apply(self.runtime.options(None)).concurrent_runs(self.workers.get())
    }

    fn generates_inputs(&self) -> bool {
        self.runtime.bench && self.inputs.is_none()
    }

    fn prints_outputs(&self) -> bool {
        self.outputs.is_none() && !self.runtime.bench && !self.quantise_report
    }
}

pub fn run(flags: &Flags) -> Outcome {
    match &flags.inputs {
        Some(folder) if folder.is_dir() && flags.quantise_report => {
            Err(Failure::bad_flags("--quantise-report needs one file as --inputs, and not a folder"))
        }
        Some(folder) if folder.is_dir() => folder::run(flags, folder),
        _ if flags.source.is_onnx() => run_model(flags),
        _ => saved::run(flags),
    }
}

/// Answers one request to an ONNX model.
fn run_model(flags: &Flags) -> Outcome {
    let given = Inputs::read(flags.inputs.as_deref())?;
    let served = Served::open(flags)?;
    let request =
        if flags.generates_inputs() { served.generated_request()? } else { served.request(given, &print_note)? };
    let outputs = served.answer(&request)?;
    if flags.quantise_report {
        say!("{}", served.quantisation_report(&request, &flags.options())?.to_string().trim_end());
    }
    if flags.prints_outputs() {
        say!("{}", served::summary(&outputs)?);
    }
    flags.outputs.iter().try_for_each(|path| served::write(path, &outputs))?;
    let time = flags.runtime.bench.then(|| bench::median(|| served.answer(&request).map(drop))).transpose()?;
    flags.runtime.report_profiles(&served.profiles())?;
    time.into_iter().for_each(bench::report_time);
    Ok(())
}

/// A line with an output's first elements.
fn first_elements<T: std::fmt::Debug>(output: &impl std::fmt::Display, elements: &[T]) -> String {
    let more = if elements.len() > PRINTED_ELEMENTS { " …" } else { "" };
    format!("{output} {:?}{more}", &elements[..elements.len().min(PRINTED_ELEMENTS)])
}

/// Small floats, or ones.
fn generated(dtype: DType, shape: &[usize]) -> Raw {
    let count = shape.iter().product();
    let shape = shape.to_vec();
    match dtype {
        _ if dtype.is_fp8() => Raw { dtype: stored_type(dtype), shape, bytes: vec![1; count] },
        _ if dtype.is_float() => {
            Raw::of_floats(&Array { shape, values: Random::new().uniform(count, -0.1..0.1) }, FloatType::Float)
        }
        _ => Raw { dtype: Dtype::U8, shape, bytes: vec![1; count] },
    }
}
