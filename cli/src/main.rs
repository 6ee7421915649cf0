//! The `tilewright` command: runs models, and validates and times layers, through the public API.

/// As `println!`, except that a reader who has gone away, such as `head`, causes no panic.
macro_rules! say {
    ($($text:tt)+) => {
        _ = std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($text)+)))
    };
}

mod bench;
mod compile;
mod conv;
mod data;
mod failure;
mod files;
mod gru;
mod inputs;
mod inspect;
mod matmul;
mod npy;
mod raw;
mod run;
mod runtime;
mod source;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs ONNX models and saved programs, and validates and times Tilewright's layers.
///
/// The exit status is 0 for success, 1 for a failed validation or run, 2 for bad flags or files, and 77 if memory runs out.
#[derive(Parser)]
#[command(name = "tilewright", version)]
#[command(after_help = "Example: tilewright run model.onnx --inputs batch.npz --outputs logits.npy")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs an ONNX model or a saved program on tensors from a file
    Run(run::Flags),
    /// Lists what an ONNX model or a saved program takes, gives and holds
    Inspect(inspect::Flags),
    /// Writes a model as a saved program, or as a Rust crate
    Compile(compile::Flags),
    /// Multiplies an M×K matrix by a constant K×N one
    Matmul(matmul::Flags),
    /// Runs the passes of one convolution, with the flags of PopLibs' single_conv_layer
    ConvLayer(Box<conv::Flags>),
    /// Runs the passes of one GRU or AUGRU, with the flags of PopLibs' gru_layer
    GruLayer(Box<gru::Flags>),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(flags) => run::run(&flags),
        Command::Inspect(flags) => inspect::run(&flags),
        Command::Compile(flags) => compile::run(&flags),
        Command::Matmul(flags) => matmul::run(&flags),
        Command::ConvLayer(flags) => conv::run(&flags),
        Command::GruLayer(flags) => gru::run(&flags),
    };
    outcome.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}
