//! Ending a run from outside.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::{Result, fail};

/// What ends a run early. The engine looks at it before each vertex. By default, nothing does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stop<'a> {
    /// Another thread sets it.
    pub flag: Option<&'a AtomicBool>,
    /// When the run must have ended.
    pub deadline: Option<Instant>,
}

impl Stop<'_> {
    /// Fails with the kind `Cancelled` if the run should end.
    #[inline]
    pub fn check(&self) -> Result {
        if self.flag.is_some_and(|flag| flag.load(Relaxed)) {
            fail!(Cancelled, "the run was cancelled");
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            fail!(Cancelled, "the run was cancelled, since its deadline had passed");
        }
        Ok(())
    }
}
