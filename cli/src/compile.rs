//! `tilewright compile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tilewright::generate::Generator;
use tilewright::{Compiled, ErrorKind, Isa, Options};

use crate::failure::{Failure, Outcome};
use crate::inputs::{Inputs, listed};
use crate::raw::with_element;
use crate::runtime::WinogradFlag;
use crate::source::Source;

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright compile model.onnx --dim batch=1 -o model.tw
     or: tilewright compile model.onnx --dim batch=1 --emit rust -o model")]
pub struct Flags {
    #[command(flatten)]
    source: Source,
    /// The saved program's file, or the crate's folder
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// What is written
    #[arg(long, value_enum, default_value_t = Emit::Program)]
    emit: Emit,
    /// For a crate: makes it depend on the checkout of Tilewright in this folder
    #[arg(long, value_name = "DIR")]
    tilewright_path: Option<PathBuf>,
    /// Inputs whose shapes bind the dimensions. One whose elements decide a shape becomes a constant. A crate's test runs on them
    #[arg(long, value_name = "PATH")]
    inputs: Option<PathBuf>,
    /// For a saved program: avx512, avx2, neon, simd128 or portable [default: the fastest here]
    #[arg(long)]
    isa: Option<Isa>,
    /// The threads that it is planned for [default: TILEWRIGHT_THREADS, or every physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    winograd: WinogradFlag,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Emit {
    /// A saved program, which `tilewright run` and `Compiled::load` read
    Program,
    /// A library crate with the weights in it, which needs no compiler
    Rust,
}

pub fn run(flags: &Flags) -> Outcome {
    match flags.emit {
        Emit::Program if flags.tilewright_path.is_some() => {
            return Err(Failure::bad_flags("--tilewright-path is for a crate: add --emit rust"));
        }
        Emit::Rust if flags.isa.is_some() => {
            return Err(Failure::bad_flags(
                "--isa is for a saved program: a crate picks its instruction set when it runs",
            ));
        }
        _ => {}
    }
    let mut given = Inputs::read(flags.inputs.as_deref())?;
    let options = flags
        .threads
        .into_iter()
        .map(usize::from)
        .fold(flags.isa.into_iter().fold(Options::new(), Options::isa), Options::threads);
    let compiled = flags.source.compile(&flags.winograd.apply(options), &mut given)?;
    match flags.emit {
        Emit::Program => compiled.save(&flags.output)?,
        Emit::Rust => write_crate(flags, &compiled, &given)?,
    }
    let constants: Vec<_> = compiled.constant_inputs().map(|(input, _)| input).collect();
    if !constants.is_empty() {
        let names = listed(constants.iter().map(|input| input.name()));
        eprintln!("note: these inputs decide a shape or a setting, so they became constants of the program: {names}");
    }
    crate::inspect::list_programs(&compiled);
    Ok(())
}

fn write_crate(flags: &Flags, compiled: &Compiled, given: &Inputs) -> Outcome {
    let mut generator = flags.tilewright_path.iter().fold(Generator::new(compiled), Generator::tilewright_path);
    let programs = compiled.programs();
    for input in programs.iter().flat_map(|program| program.inputs()).filter(|input| !input.shape().contains(&0)) {
        let name = input.name();
        // --dim may have given the model other sizes than the file has.
        if let Some(raw) = given.get(name)?.filter(|raw| raw.shape == input.shape()) {
            generator = with_element!(input.dtype(), |T| generator.sample(name, raw.elements::<T>(name)?));
        }
    }
    generator.write_crate(&flags.output).map_err(|error| match error.kind() {
        ErrorKind::Internal | ErrorKind::OutOfMemory => error.into(),
        _ => Failure::bad_flags(error.to_string()),
    })
}
