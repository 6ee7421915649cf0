//! What the training examples share.

// Not every example has replicas.
#![allow(dead_code)]

use indicatif::ProgressBar;
use std::ops::Range;
use std::{error::Error, process::ExitCode, time::Instant};
use tilewright::{DataParallel, Options, Replica, Session};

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

/// Under `mpirun`, the replicas train together.
pub fn options(profile: bool) -> Options {
    Options::new().profile(profile).data_parallel(DataParallel::new())
}

/// This replica's rows of a batch. If that does not divide evenly, it grows a little.
pub fn shard(batch: usize) -> Range<usize> {
    let replica = Replica::current();
    let rows = batch.div_ceil(Replica::current().count());
    replica.index() * rows..(replica.index() + 1) * rows
}

/// Whether this is the replica that tests and reports.
pub fn is_first() -> bool {
    Replica::current().index() == 0
}

pub fn progress(steps: u64) -> ProgressBar {
    if is_first() { ProgressBar::new(steps) } else { ProgressBar::hidden() }
}

/// As [`time`], and the session's profile then covers only the timed runs.
pub fn bench(session: &mut Session, run: impl Fn(&mut Session) -> tilewright::Result<f32>) -> Outcome<String> {
    time(|is_first| {
        if is_first {
            session.reset_profile();
        }
        run(session).map(drop)
    })
}

/// Warms up for 0.3 s, then gives the line that reports the median of the runs of one second. `run` is told whether it
/// is the first of either kind.
pub fn time(mut run: impl FnMut(bool) -> tilewright::Result) -> Outcome<String> {
    let mut times = Vec::new();
    // Replicas must all take as many steps, which their clocks would not agree on.
    for (seconds, least) in if Replica::current().count() > 1 { [(0.0, 5), (0.0, 25)] } else { [(0.3, 1), (1.0, 5)] } {
        let start = Instant::now();
        times.clear();
        while start.elapsed().as_secs_f64() < seconds || times.len() < least {
            let before = Instant::now();
            run(times.is_empty())?;
            times.push(before.elapsed());
        }
    }
    times.sort();
    Ok(format!("{{\"median_ms\": {}}}", times[times.len() / 2].as_secs_f64() * 1e3))
}

pub fn exit_code(outcome: Outcome) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
