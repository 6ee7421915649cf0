//! Timing, on the platforms that have a clock.

use std::time::{Duration, Instant};

use crate::{Result, fail};

/// Plain WebAssembly has no clock, and the standard library panics when it is asked for one.
const HAS_CLOCK: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

/// The time since some moment. Without a clock, none ever passes.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Option<Instant>);

impl Stopwatch {
    /// Starts now.
    pub fn start() -> Self {
        Self(HAS_CLOCK.then(Instant::now))
    }

    /// The time since the start.
    pub fn elapsed(self) -> Duration {
        self.0.map_or(Duration::ZERO, |start| start.elapsed())
    }

    /// Fails without a clock, for `what` would be meaningless.
    pub fn require(what: &str) -> Result {
        if !HAS_CLOCK {
            fail!(Options, "{what} needs a clock, and WebAssembly has none");
        }
        Ok(())
    }
}
