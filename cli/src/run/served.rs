//! A loaded model, and the requests that tensor files make to it.

use std::path::Path;

use tilewright::onnx::{Inference, Port, QuantisationReport};
use tilewright::{Compiled, DType, Element, Options, Output, Outputs, Predictor, Profile, ProgramInfo};

use super::{Flags, first_elements, generated, saved};
use crate::failure::Outcome;
use crate::files;
use crate::inputs::{Inputs, Note};
use crate::raw::{Raw, stored_type, with_element};
use crate::source::Source;

pub struct Served<'f> {
    source: &'f Source,
    predictor: Predictor,
    origin: Origin,
}

enum Origin {
    Onnx {
        required: Vec<Port>,
        optional: Vec<Port>,
        /// It holds the float weights of a model that is quantised, so it is kept only for the flags that need it.
        inference: Option<Inference>,
    },
    Saved(Compiled, ProgramInfo),
}

/// Inputs that have the model's element types.
#[derive(Default)]
pub struct Request(Vec<Box<dyn Input>>);

trait Input: Send + Sync {
    fn add_to<'a>(&'a self, inputs: tilewright::Inputs<'a>) -> tilewright::Inputs<'a>;
}

struct Typed<T> {
    name: String,
    shape: Vec<usize>,
    elements: Vec<T>,
}

impl<T: Element> Input for Typed<T> {
    fn add_to<'a>(&'a self, inputs: tilewright::Inputs<'a>) -> tilewright::Inputs<'a> {
        inputs.with(&self.name, &self.shape, &self.elements)
    }
}

impl Request {
    fn inputs(&self) -> tilewright::Inputs<'_> {
        self.0.iter().fold(tilewright::Inputs::new(), |inputs, input| input.add_to(inputs))
    }

    fn push(&mut self, name: &str, dtype: DType, raw: &Raw) -> Outcome {
        self.0.push(with_element!(dtype, |T| {
            Box::new(Typed { name: name.into(), shape: raw.shape.clone(), elements: raw.elements::<T>(name)? })
        }));
        Ok(())
    }
}

impl<'f> Served<'f> {
    pub fn open(flags: &'f Flags) -> Outcome<Self> {
        let source = &flags.source;
        let (predictor, origin) = if source.is_onnx() {
            let model = source.model()?;
            saved::choose(flags, &["main"])?;
            let inference = flags.weights.iter().fold(source.inference(&model), Inference::weights);
            let predictor = inference.predictor(&source.options(&flags.options()));
            let inference = Some(inference).filter(|_| flags.generates_inputs() || flags.quantise_report);
            (predictor, Origin::Onnx { required: model.inputs(), optional: model.optional_inputs(), inference })
        } else {
            let (session, info) = saved::start(flags)?;
            let program = session.compiled().program::<(), ()>(info.name())?;
            (session.predictor(&program), Origin::Saved(session.compiled().clone(), info))
        };
        Ok(Self { source, predictor: predictor.map_err(|error| source.failure(error))?, origin })
    }

    pub fn request(&self, mut given: Inputs, note: Note<'_>) -> Outcome<Request> {
        let mut request = Request::default();
        match &self.origin {
            Origin::Onnx { required, optional, .. } => {
                for port in given.for_model(required, optional, note) {
                    if let Some(raw) = given.get(port.name())? {
                        let dtype = port.dtype().map_err(|error| self.source.failure(error))?;
                        crate::inputs::note_conversion(port.name(), raw, dtype, note);
                        request.push(port.name(), dtype, raw)?;
                    }
                }
            }
            Origin::Saved(compiled, info) => {
                let given = given.for_program(compiled, info, note)?;
                info.inputs()
                    .iter()
                    .try_for_each(|input| request.push(input.name(), input.dtype(), &given[input.name()]))?;
            }
        }
        Ok(request)
    }

    /// A request of the sizes that the flags give.
    pub fn generated_request(&self) -> Outcome<Request> {
        let types = match &self.origin {
            Origin::Onnx { .. } => {
                let inference = self.inference();
                inference.input_types().map_err(|error| self.source.unbound(inference, error))?
            }
            Origin::Saved(_, info) => {
                info.inputs().iter().map(|input| (input.name().into(), input.dtype(), input.shape().into())).collect()
            }
        };
        let mut request = Request::default();
        types.iter().try_for_each(|(name, dtype, shape)| request.push(name, *dtype, &generated(*dtype, shape)))?;
        Ok(request)
    }

    pub fn answer(&self, request: &Request) -> Outcome<Outputs> {
        self.predictor.run(&request.inputs()).map_err(|error| self.source.failure(error))
    }

    pub fn quantisation_report(&self, request: &Request, options: &Options) -> Outcome<QuantisationReport> {
        let report = self.inference().quantisation_report(&request.inputs(), &self.source.options(options));
        report.map_err(|error| self.source.failure(error))
    }

    fn inference(&self) -> &Inference {
        match &self.origin {
            Origin::Onnx { inference: Some(inference), .. } => inference,
            _ => unreachable!("it has been kept for these flags"),
        }
    }

    pub fn profiles(&self) -> Vec<Profile> {
        self.predictor.profiles()
    }
}

/// A line for each output.
pub fn summary(outputs: &Outputs) -> Outcome<String> {
    let line = |output: &Output| Ok(with_element!(output.dtype(), |T| first_elements(output, output.elements::<T>()?)));
    Ok(outputs.iter().map(line).collect::<Outcome<Vec<_>>>()?.join("\n"))
}

pub fn write(path: &Path, outputs: &Outputs) -> Outcome {
    let tensors = outputs.iter().map(|output| {
        (output.name(), Raw { dtype: stored_type(output.dtype()), shape: output.shape().into(), bytes: output.bytes() })
    });
    files::write(path, &Vec::from_iter(tensors))
}
