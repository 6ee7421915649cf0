//! `tilewright compile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tilewright::{Isa, Options};

use crate::failure::Outcome;
use crate::inputs::{Inputs, listed};
use crate::runtime::WinogradFlag;
use crate::source::Source;

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright compile model.onnx --dim batch=1 -o model.tw")]
pub struct Flags {
    #[command(flatten)]
    source: Source,
    /// Where the saved program goes
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Inputs whose shapes bind the dimensions. One whose elements decide a shape becomes a constant
    #[arg(long, value_name = "PATH")]
    inputs: Option<PathBuf>,
    /// avx512, avx2 or portable [default: the fastest here]
    #[arg(long)]
    isa: Option<Isa>,
    /// The threads that it is planned for [default: TILEWRIGHT_THREADS, or every physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    winograd: WinogradFlag,
}

pub fn run(flags: &Flags) -> Outcome {
    let mut given = Inputs::read(flags.inputs.as_deref())?;
    let options = flags
        .threads
        .into_iter()
        .map(usize::from)
        .fold(flags.isa.into_iter().fold(Options::new(), Options::isa), Options::threads);
    let compiled = flags.source.compile(&flags.winograd.apply(options), &mut given)?;
    compiled.save(&flags.output)?;
    let constants: Vec<_> = compiled.constant_inputs().map(|(input, _)| input).collect();
    if !constants.is_empty() {
        let names = listed(constants.iter().map(|input| input.name()));
        eprintln!("note: these inputs decide a shape or a setting, so they became constants of the program: {names}");
    }
    crate::inspect::list_programs(&compiled);
    Ok(())
}
