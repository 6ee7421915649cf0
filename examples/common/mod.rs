//! What the training examples share.

use std::{error::Error, process::ExitCode, time::Instant};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DataType {
    Float,
    Half,
    Bfloat16,
}

/// A linear congruential generator, which is enough to pick batches.
pub fn random(state: &mut u64) -> usize {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (*state >> 33) as usize
}

/// Warms up for 0.3 s, then gives the line that reports the median of the runs of one second.
pub fn bench(mut run: impl FnMut() -> tilewright::Result<f32>) -> Outcome<String> {
    let mut times = Vec::new();
    for (seconds, least) in [(0.3, 1), (1.0, 5)] {
        let start = Instant::now();
        times.clear();
        while start.elapsed().as_secs_f64() < seconds || times.len() < least {
            let before = Instant::now();
            run()?;
            times.push(before.elapsed());
        }
    }
    times.sort();
    Ok(format!("{{\"median_ms\": {}}}", times[times.len() / 2].as_secs_f64() * 1e3))
}

pub fn exit_code(outcome: Outcome) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
