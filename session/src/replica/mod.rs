//! Several processes that run one program.

mod channel;
mod cores;
mod launch;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(not(feature = "mpi"))]
mod no_mpi;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use channel::Channel;
pub(crate) use cores::own_cores;
use once_cell::sync::OnceCell;
use serde::{Deserialize, Serialize};
use tilewright_compiler::ops::replica::Averaging;
use tilewright_runtime::{DType, Float, Result};

use self::launch::Launch;
#[cfg(feature = "mpi")]
use self::mpi as transport;
#[cfg(not(feature = "mpi"))]
use self::no_mpi as transport;

/// Locks a mutex even if a thread panicked while it held it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// This process among those that `mpirun` or Slurm started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replica {
    index: usize,
    count: usize,
}

impl Replica {
    const ALONE: Self = Self { index: 0, count: 1 };

    /// This process as the launcher numbers it. Without a launcher, or in a replica's child process, it is replica 0
    /// of 1. It starts MPI only if the launcher gives no count or no index.
    ///
    /// If the replicas cannot reach each other, the first session that needs them fails to start.
    pub fn current() -> Self {
        Self::try_current().unwrap_or_else(|_| {
            let index = Self::launch().and_then(|launch| launch.index).unwrap_or(0);
            let count = Self::launch().and_then(|launch| launch.count).unwrap_or(index.saturating_add(1));
            Self { index, count }
        })
    }

    /// As [`current`](Self::current), with an error where that would have to guess.
    pub(crate) fn try_current() -> Result<Self> {
        match Self::launch() {
            Some(&Launch { index: Some(index), count: Some(count), .. }) => Ok(Self { index, count }),
            _ => Self::connect(),
        }
    }

    /// The index of [`current`](Self::current), which starts MPI only if the launcher gives no index.
    pub(crate) fn current_index() -> usize {
        Self::launch().map_or(0, |launch| launch.index.unwrap_or_else(|| Self::current().index))
    }

    /// Meets the other replicas, unless that has happened. All of them must call it.
    pub(crate) fn connect() -> Result<Self> {
        static OUTCOME: OnceCell<Result<Replica>> = OnceCell::new();
        match Self::launch() {
            Some(launch) => OUTCOME.get_or_init(|| transport::connect(launch)).clone(),
            None => Ok(Self::ALONE),
        }
    }

    /// Makes this process the replica that the launcher started, so that its child processes are not.
    pub(crate) fn claim() {
        Launch::current();
    }

    /// The job in which this process is a replica.
    fn launch() -> Option<&'static Launch> {
        Launch::current().filter(|launch| !launch.is_inherited)
    }

    /// Its number, counted from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// The number of replicas.
    pub fn count(self) -> usize {
        self.count
    }
}

/// How the replicas train one model together, for [`Options::data_parallel`](crate::Options::data_parallel).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataParallel(pub(crate) Parallelism);

/// The settings of a [`DataParallel`], as a saved program has them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Parallelism {
    pub root: usize,
    pub averaging: Averaging,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self { root: 0, averaging: Averaging { bucket_bytes: 1 << 20, dtype: DType::F32 } }
    }
}

impl DataParallel {
    /// With replica 0 as the root, and gradients in `f32`, in buckets of 1 MiB.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the replica whose weights all others take, and that reads and writes checkpoints.
    pub fn root(self, root: usize) -> Self {
        Self(Parallelism { root, ..self.0 })
    }

    /// Sets how many bytes of gradients are collected before they are sent.
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.0.averaging.bucket_bytes = bytes;
        self
    }

    /// Rounds gradients to `T` on the way. `bf16` halves the traffic. Their sum is still taken in `f32`.
    pub fn send_as<T: Float>(mut self) -> Self {
        self.0.averaging.dtype = T::DTYPE;
        self
    }
}
