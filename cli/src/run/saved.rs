//! One run of a saved program. It has a session, since the program may talk to other replicas.

use tilewright::prelude::*;
use tilewright::{ProgramInfo, TensorInfo};

use super::{Flags, first_elements, generated};
use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, listed, print_note};
use crate::raw::{Raw, room_for, stored_type, with_element};
use crate::{bench, files};

/// Fails unless `--program` names one of these, or there is only one.
pub fn choose(flags: &Flags, names: &[&str]) -> Outcome<usize> {
    let position = match (&flags.program, names) {
        (None, [_]) => Some(0),
        (wanted, _) => names.iter().position(|&name| Some(name) == wanted.as_deref()),
    };
    let names = listed(names.iter().copied());
    position.ok_or_else(|| Failure::bad_flags(format!("--program must name one of the file's programs: {names}")))
}

/// A session with the weights that the flags ask for, and the program that they choose.
pub fn start(flags: &Flags) -> Outcome<(Session, ProgramInfo)> {
    let compiled = flags.source.compile(&flags.options(), &mut Inputs::default())?;
    let mut programs = compiled.programs();
    let info = programs.swap_remove(choose(flags, &Vec::from_iter(programs.iter().map(ProgramInfo::name)))?);
    let failure = |error| flags.source.failure(error);
    let mut session = compiled.start().map_err(failure)?;
    flags.weights.iter().try_for_each(|path| session.load_weights(path)).map_err(failure)?;
    Ok((session, info))
}

pub fn run(flags: &Flags) -> Outcome {
    let given = Inputs::read(flags.inputs.as_deref())?;
    let (mut session, info) = start(flags)?;
    let compiled = session.compiled().clone();
    let inputs = if flags.generates_inputs() {
        info.inputs().iter().map(|input| (input.name().into(), generated(input.dtype(), input.shape()))).collect()
    } else {
        given.for_program(&compiled, &info, &print_note)?
    };

    let program = compiled.program::<(), ()>(info.name())?;
    let full_name = |tensor: &TensorInfo| format!("{}.{}", info.name(), tensor.name());
    for input in info.inputs() {
        with_element!(input.dtype(), |T| {
            let elements = inputs[input.name()].elements::<T>(input.name())?;
            session.write(compiled.tensor::<T, AnyShape>(&full_name(input))?, elements)?;
        });
    }
    session.run(&program, ()).map_err(|error| flags.source.failure(error))?;
    let mut outputs = Vec::new();
    for output in info.outputs() {
        let bytes = with_element!(output.dtype(), |T| {
            let elements = session.read(compiled.tensor::<T, AnyShape>(&full_name(output))?)?;
            if flags.prints_outputs() {
                say!("{}", first_elements(output, elements));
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
    time.into_iter().for_each(bench::report_time);
    Ok(())
}
