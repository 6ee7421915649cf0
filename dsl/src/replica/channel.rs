//! An exchange between the replicas, with its memory, to be made again and again.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use tilewright_runtime::{Pattern, Result, fail, zeroed_vec};

use super::{Replica, transport};
use crate::handle::lock;

/// MPI counts in `i32`.
const MAX_BYTES: usize = i32::MAX as usize;

pub(super) struct Transfer {
    pub pattern: Pattern,
    /// What the replica is doing. If replicas differ in it, the exchange fails and says so.
    pub purpose: String,
    pub sent: Vec<u8>,
    pub received: Vec<u8>,
    /// `None` while it is under way.
    outcome: Option<Result>,
}

#[derive(Clone)]
pub(crate) struct Channel(Arc<(Mutex<Transfer>, Condvar)>);

impl Channel {
    /// For sending so many bytes. `purpose` completes "this replica is at …".
    pub fn new(pattern: Pattern, bytes: usize, purpose: &str) -> Result<Self> {
        let received =
            if pattern == Pattern::AllGather { bytes.saturating_mul(Replica::current().count()) } else { bytes };
        if received > MAX_BYTES {
            fail!(OutOfMemory, "{purpose} has {received} bytes, and MPI's limit is {MAX_BYTES}");
        }
        let purpose = format!("{purpose} ({bytes} bytes)");
        let transfer = Transfer {
            pattern,
            purpose,
            sent: zeroed_vec(bytes)?,
            received: zeroed_vec(received)?,
            outcome: Some(Ok(())),
        };
        Ok(Self(Arc::new((transfer.into(), Condvar::new()))))
    }

    /// Starts the exchange. It goes on in the background, if MPI allows that.
    pub fn start(&self, bytes: &[u8]) -> Result {
        self.finish(|_| ())?;
        let mut transfer = lock(&self.0.0);
        transfer.sent.copy_from_slice(bytes);
        transfer.outcome = None;
        drop(transfer);
        transport::submit(self.clone());
        Ok(())
    }

    /// For the transport: carries out the exchange with `work`, and wakes the thread that waits for it.
    pub(super) fn complete(&self, work: impl FnOnce(&mut Transfer) -> Result) {
        let mut transfer = lock(&self.0.0);
        transfer.outcome = Some(work(&mut transfer));
        self.0.1.notify_all();
    }

    /// Waits for the exchange, and shows `look` its result.
    pub fn finish<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let _haste = transport::Haste::new();
        let transfer = self
            .0
            .1
            .wait_while(lock(&self.0.0), |transfer| transfer.outcome.is_none())
            .unwrap_or_else(PoisonError::into_inner);
        transfer.outcome.clone().unwrap_or(Ok(())).map(|()| look(&transfer.received))
    }

    /// Both of those.
    pub fn exchange<R>(&self, bytes: &[u8], look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.start(bytes).and_then(|()| self.finish(look))
    }

    /// The bytes that `root` has, however many those are.
    pub fn broadcast(root: usize, own: &[u8], purpose: &str) -> Result<Vec<u8>> {
        let send =
            |bytes: &[u8]| Self::new(Pattern::Broadcast(root), bytes.len(), purpose)?.exchange(bytes, <[u8]>::to_vec);
        let length =
            send(&(own.len() as u64).to_le_bytes())?.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        let mut all = own.to_vec();
        all.resize(length as usize, 0);
        all.chunks_mut(1 << 26)
            .try_for_each(|part| send(part).map(|received| part.copy_from_slice(&received)))
            .map(|()| all)
    }

    /// Ends every later exchange of every replica with this error.
    pub fn report(error: &tilewright_runtime::Error) {
        transport::report(error);
    }
}
