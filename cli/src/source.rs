//! The file that `run`, `inspect` and `compile` start from: a saved program or an ONNX model.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tilewright::onnx::{Inference, Model};
use tilewright::{Compiled, ErrorKind, Optimisation, Options, Quantisation};

use crate::data::{FloatType, with_float};
use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, print_note};
use crate::raw::with_element;

#[derive(Args, Debug)]
pub struct Source {
    /// A saved program, or an ONNX model whose name ends with .onnx
    file: PathBuf,
    /// For ONNX: binds a symbolic dimension [default: as in --inputs]
    #[arg(long, value_name = "NAME=N", value_parser = parse_dim)]
    dim: Vec<(String, usize)>,
    /// For ONNX: the whole shape of an input [default: as in --inputs]
    #[arg(long, value_name = "INPUT=N,N,…", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// For ONNX: a tensor to give in place of the model's outputs; it may be repeated
    #[arg(long, value_name = "NAME")]
    tensor: Vec<String>,
    /// For ONNX: what the operands of products and convolutions are rounded to [default: float]
    #[arg(long, value_enum)]
    data_type: Option<FloatType>,
    /// For ONNX: leaves the pieces of norms, activations, attention and quantised layers as the exporter wrote them
    #[arg(long)]
    no_rewrites: bool,
    /// For ONNX: rounds float weights to integers. Activations are rounded as the model runs
    #[arg(long, value_enum, value_name = "TYPE")]
    quantise: Option<IntegerType>,
    /// Keeps the layers as floats whose nodes or weights have this in their names; it may be repeated
    #[arg(long, value_name = "NAME", requires = "quantise")]
    quantise_except: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum IntegerType {
    Int8,
    Int8Rotated,
    Int4,
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) = text.rsplit_once('=').ok_or("it must be a name, = and the size")?;
    let size = |size: &str| size.trim().parse().map_err(|_| format!("`{size}` is not a size"));
    Ok((name.into(), sizes.split_terminator(',').map(size).collect::<Result<_, _>>()?))
}

fn parse_dim(text: &str) -> Result<(String, usize), String> {
    match parse_shape(text)? {
        (name, sizes) if sizes.len() == 1 => Ok((name, sizes[0])),
        _ => Err("a dimension has one size".into()),
    }
}

impl Source {
    pub fn is_onnx(&self) -> bool {
        self.file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
    }

    /// A file that cannot be read is the user's mistake, as a flag would be. So is all that goes wrong with a model.
    pub fn failure(&self, error: tilewright::Error) -> Failure {
        match error.kind() {
            ErrorKind::Io => Failure::bad_flags(error.to_string()),
            ErrorKind::Input | ErrorKind::OutOfMemory if self.is_onnx() => Failure::bad_flags(error.to_string()),
            _ => error.into(),
        }
    }

    pub fn model(&self) -> Outcome<Model> {
        Model::open(&self.file).map_err(|error| self.failure(error))
    }

    /// The inputs that decide a shape of a model become constants.
    pub fn compile(&self, options: &Options, given: &mut Inputs) -> Outcome<Compiled> {
        if !self.is_onnx() {
            let has_selection = !(self.dim.is_empty() && self.shape.is_empty() && self.tensor.is_empty());
            if has_selection || self.data_type.is_some() || self.no_rewrites || self.quantise.is_some() {
                return Err(Failure::bad_flags(
                    "--dim, --shape, --tensor, --data-type, --no-rewrites and --quantise are for ONNX models",
                ));
            }
            return Compiled::load(&self.file, options).map_err(|error| self.failure(error));
        }
        let model = self.model()?;
        let mut inference = self.inference(&model);
        for port in given.for_model(&model.inputs(), &model.optional_inputs(), &print_note) {
            let name = port.name();
            let Some(raw) = given.get(name)? else { continue };
            if self.shape.iter().all(|(input, _)| input != name) {
                inference = inference.shape(name, &raw.shape);
            }
            if let Ok(dtype) = port.dtype() {
                inference = with_element!(dtype, |T| inference.value(name, raw.elements::<T>(name)?));
            }
        }
        inference.build(&self.options(options)).map_err(|error| self.unbound(&inference, error))
    }

    /// As [`failure`](Self::failure), with advice if a dimension has no size.
    pub fn unbound(&self, inference: &Inference, error: tilewright::Error) -> Failure {
        if error.kind() == ErrorKind::Input && inference.unbound_dims().is_ok_and(|dims| !dims.is_empty()) {
            Failure::bad_flags(format!("{error}; give --dim NAME=N or --inputs"))
        } else {
            self.failure(error)
        }
    }

    /// The options for a model.
    pub fn options(&self, options: &Options) -> Options {
        if self.no_rewrites { options.clone().without(Optimisation::Rewrites) } else { options.clone() }
    }

    /// What the flags say of a model.
    pub fn inference(&self, model: &Model) -> Inference {
        let mut inference =
            with_float!(self.data_type.unwrap_or(FloatType::Float), |T| model.inference().precision::<T>());
        if let Some(integers) = self.quantise {
            let all = match integers {
                IntegerType::Int8 => Quantisation::int8(),
                IntegerType::Int8Rotated => Quantisation::int8_rotated(),
                IntegerType::Int4 => Quantisation::int4(),
            };
            inference = inference.quantise(self.quantise_except.iter().fold(all, |rest, name| rest.except(name)));
        }
        inference = self.dim.iter().fold(inference, |inference, (name, size)| inference.dim(name, *size));
        inference = self.shape.iter().fold(inference, |inference, (name, shape)| inference.shape(name, shape));
        self.tensor.iter().fold(inference, |inference, name| inference.output(name))
    }
}
