//! The tensors of `--inputs`, and which of them a model or a program takes.

use std::collections::BTreeMap;
use std::path::Path;

use tilewright::onnx::Port;
use tilewright::{Compiled, DType, ProgramInfo, TensorInfo};

use crate::failure::{Failure, Outcome};
use crate::files::{self, Contents};
use crate::raw::Raw;

/// `names`, for a message.
pub fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{}`", name.escape_debug())).collect::<Vec<_>>().join(", ")
}

/// Takes a remark about the inputs that is no error.
pub type Note<'a> = &'a dyn Fn(String);

pub fn print_note(note: String) {
    eprintln!("note: {note}");
}

/// Integers for a float input may be pixels that should have been scaled.
pub fn note_conversion(name: &str, raw: &Raw, dtype: DType, note: Note<'_>) {
    if raw.is_integral() && dtype.is_float() && !dtype.is_fp8() {
        note(format!("`{}` holds {}, which is converted to {dtype}", name.escape_debug(), raw.dtype));
    }
}

#[derive(Default)]
pub struct Inputs(Contents);

impl Inputs {
    /// There are none without a file.
    pub fn read(path: Option<&Path>) -> Outcome<Self> {
        Ok(Self(path.map(|path| files::read_all(path, "inputs")).transpose()?.unwrap_or_default()))
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Fails if the file has the tensor, but it cannot be read.
    pub fn get(&self, name: &str) -> Outcome<Option<&Raw>> {
        let unreadable =
            |cause| Failure::bad_flags(format!("--inputs: cannot read `{}`: {cause}", name.escape_debug()));
        self.0.get(name).map(|tensor| tensor.as_ref().map_err(unreadable)).transpose()
    }

    /// A lone tensor for a lone input may have any name.
    fn name_lone(&mut self, name: &str) {
        if self.0.len() == 1 {
            self.0 = std::mem::take(&mut self.0).into_values().map(|tensor| (name.into(), tensor)).collect();
        }
    }

    /// Drops the other tensors, such as a batch's labels, with a note.
    fn keep_only(&mut self, names: &[&str], note: Note<'_>) {
        for (name, _) in self.0.extract_if(.., |name, _| !names.contains(&name.as_str())) {
            let subject =
                if name.is_empty() { "the unnamed array".into() } else { format!("`{}`", name.escape_debug()) };
            note(format!("{subject} is not an input, so it is ignored"));
        }
    }

    /// Keeps the tensors that a model takes, and gives all its inputs.
    pub fn for_model(&mut self, required: &[Port], optional: &[Port], note: Note<'_>) -> Vec<Port> {
        if let [only] = required
            && optional.iter().all(|port| !self.has(port.name()))
        {
            self.name_lone(only.name());
        }
        let ports = [required, optional].concat();
        self.keep_only(&Vec::from_iter(ports.iter().map(Port::name)), note);
        ports
    }

    /// A tensor of the right shape for each of the program's inputs.
    pub fn for_program(
        mut self,
        compiled: &Compiled,
        program: &ProgramInfo,
        note: Note<'_>,
    ) -> Outcome<BTreeMap<String, Raw>> {
        let names: Vec<&str> = program.inputs().iter().map(TensorInfo::name).collect();
        let is_lone = self.0.len() == 1;
        self.remove_constants(compiled)?;
        if let ([only], true) = (&names[..], is_lone) {
            self.name_lone(only);
        }
        self.keep_only(&names, note);

        let mut problems = Vec::new();
        for input in program.inputs() {
            let name = input.name().escape_debug();
            match self.get(input.name())? {
                None => problems.push(format!("`{name}` is missing")),
                Some(raw) if raw.shape != input.shape() => {
                    problems.push(format!("`{name}` must have the shape {:?}, but has {:?}", input.shape(), raw.shape));
                }
                Some(raw) => note_conversion(input.name(), raw, input.dtype(), note),
            }
        }
        if !problems.is_empty() {
            let names = listed(names.into_iter());
            let problems = problems.join("; ");
            let message = format!("--inputs must give `{}` its inputs ({names}): {problems}", program.name());
            return Err(Failure::bad_flags(message));
        }
        Ok(self.0.into_iter().filter_map(|(name, tensor)| Some((name, tensor.ok()?))).collect())
    }

    /// Takes out the inputs that became constants. Ignoring one with other elements would give a wrong answer.
    fn remove_constants(&mut self, compiled: &Compiled) -> Outcome {
        for (input, bytes) in compiled.constant_inputs() {
            let Some(raw) = self.get(input.name())? else { continue };
            if raw.shape != input.shape() || !raw.converted(input.dtype()).is_ok_and(|given| *given == *bytes) {
                return Err(Failure::bad_flags(format!(
                    "--inputs: `{}` became a constant when the program was compiled, with other elements than these: \
                     compile the model again with them",
                    input.name().escape_debug()
                )));
            }
            self.0.remove(input.name());
        }
        Ok(())
    }
}
