//! Times one Rust library on one workload of `workloads.txt`, as `peers.py` does for the others:
//! `rust-peers PEER WORKLOAD [FLAGS]`.

mod mnist;
mod onnx;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Parser, ValueEnum};

/// Tells `compare.py` that the peer does not do this workload.
const NOT_APPLICABLE: u8 = 3;

type Step = Box<dyn FnMut() -> Result<()>>;

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    Burn,
    Candle,
    Rten,
    Tract,
}

#[derive(Parser)]
struct Job {
    peer: Peer,
    workload: String,
    model: Option<PathBuf>,
    #[arg(long, default_value = "float")]
    data_type: String,
    /// Binds a symbolic dimension, as NAME=SIZE.
    #[arg(long)]
    dim: Vec<String>,
}

/// The times of at least `least` steps that fill `duration`.
fn times(step: &mut Step, duration: Duration, least: usize) -> Result<Vec<Duration>> {
    let end = Instant::now() + duration;
    let mut times = Vec::new();
    while times.len() < least || Instant::now() < end {
        let start = Instant::now();
        step()?;
        times.push(start.elapsed());
    }
    Ok(times)
}

fn main() -> Result<ExitCode> {
    let job = match Job::try_parse() {
        Ok(job) => job,
        // Such flags are those of other workloads.
        Err(error) if error.kind() == ErrorKind::UnknownArgument => return Ok(NOT_APPLICABLE.into()),
        Err(error) => error.exit(),
    };
    let mut step = match (job.peer, job.workload.as_str(), &job.model) {
        _ if job.data_type != "float" => return Ok(NOT_APPLICABLE.into()),
        (Peer::Burn, "examples/mnist", _) => mnist::with_burn(),
        (Peer::Candle, "examples/mnist", _) => mnist::with_candle()?,
        (Peer::Rten, "run", Some(model)) => onnx::with_rten(model, &onnx::sizes(&job.dim)?)?,
        (Peer::Tract, "run", Some(model)) => onnx::with_tract(model, &onnx::sizes(&job.dim)?)?,
        _ => return Ok(NOT_APPLICABLE.into()),
    };
    times(&mut step, Duration::from_millis(300), 3)?;
    let mut times = times(&mut step, Duration::from_secs(1), 5)?;
    times.sort();
    println!("{{\"median_ms\": {}}}", times[times.len() / 2].as_secs_f64() * 1e3);
    Ok(ExitCode::SUCCESS)
}
