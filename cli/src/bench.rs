//! The method of `--bench`.

use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_secs(1);
const LEAST_RUNS: usize = 5;

/// The median time of `run`, once it is warm.
pub fn median<E>(mut run: impl FnMut() -> Result<(), E>) -> Result<Duration, E> {
    let mut sample = |length: Duration, least: usize| -> Result<Vec<Duration>, E> {
        let start = Instant::now();
        let mut times = Vec::new();
        while start.elapsed() < length || times.len() < least {
            let before = Instant::now();
            run()?;
            times.push(before.elapsed());
        }
        Ok(times)
    };
    sample(WARM_UP, 1)?;
    let mut times = sample(MEASURED, LEAST_RUNS)?;
    times.sort();
    Ok(times[times.len() / 2])
}

/// Prints the rate, and then the line that scripts read.
pub fn report(time: Duration, operations: f64) {
    say!("{:.1} GFLOP/s", operations / time.as_secs_f64() / 1e9);
    report_time(time);
}

pub fn report_time(time: Duration) {
    say!("{{\"median_ms\": {}}}", time.as_secs_f64() * 1e3);
}
