//! Turns the cycles of a cost model into time.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, with_simd};

const STEPS: usize = 100_000;
const SUMS: usize = 12;

/// Measures the seconds in a cycle, taken as the time in which this CPU does two multiply-adds of vectors.
pub fn cycle_seconds(cpu: Cpu) -> f64 {
    let mut times = [(); 9].map(|()| with_simd!(cpu, |simd| time(simd)));
    times.sort();
    times[times.len() / 2].as_secs_f64() / (STEPS * SUMS / 2) as f64
}

#[inline(always)]
fn time<S: Simd>(simd: S) -> Duration {
    let start = Instant::now();
    let factor = black_box(simd.splat(0.5));
    let mut sums = black_box([simd.splat(1.0); SUMS]);
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = simd.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums);
    start.elapsed()
}
