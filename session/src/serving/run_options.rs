//! The settings of one call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use tilewright_runtime::Stop;

/// The settings of one call of [`Predictor::run_with`](super::Predictor::run_with).
///
/// A call that is cancelled or late fails with the kind `Cancelled`, as soon as the kernels that are running have ended.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RunOptions {
    cancel: Option<Cancel>,
    deadline: Option<Instant>,
    pub(super) seed: Option<u64>,
}

impl RunOptions {
    /// A call that runs to its end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the call when `cancel` is triggered, or at once if it has been.
    pub fn cancelled_by(self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self }
    }

    /// Ends the call at this time.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Sets the seed of the call's random numbers. Without one, every call draws the same.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    pub(super) fn stop(&self) -> Stop<'_> {
        Stop { flag: self.cancel.as_ref().map(|cancel| &*cancel.0), deadline: self.deadline }
    }
}

/// Cancels calls from another thread. Clones are triggered together.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// One that has not been triggered.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the calls that were given it, and all that are given it later.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}
