//! A channel: one exchange between the replicas, with buffers that are allocated once so that runs can repeat it.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use tilewright_runtime::{Pattern, Result, fail, zeroed_vec};

use super::{Replica, lock, transport};

/// MPI counts in `i32`.
const MAX_BYTES: usize = i32::MAX as usize;

/// A broadcast of any length is cut into pieces of this size.
const PIECE_BYTES: usize = 1 << 26;

pub(super) struct Transfer {
    pub pattern: Pattern,
    /// What the replica is doing. If replicas differ in it, the exchange fails and says so.
    pub purpose: String,
    pub sent: Vec<u8>,
    pub received: Vec<u8>,
    /// `None` while it is under way.
    outcome: Option<Result>,
}

struct Shared {
    transfer: Mutex<Transfer>,
    /// Signalled when the transfer has its outcome.
    completed: Condvar,
}

#[derive(Clone)]
pub(crate) struct Channel(Arc<Shared>);

impl Channel {
    /// A channel on which each replica sends `bytes` bytes. `purpose` completes "this replica is at …".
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
        Ok(Self(Arc::new(Shared { transfer: transfer.into(), completed: Condvar::new() })))
    }

    /// Starts the exchange. It goes on in the background, if MPI allows that.
    pub fn start(&self, bytes: &[u8]) -> Result {
        self.finish(|_| ())?;
        let mut transfer = lock(&self.0.transfer);
        transfer.sent.copy_from_slice(bytes);
        transfer.outcome = None;
        drop(transfer);
        transport::submit(self.clone());
        Ok(())
    }

    /// For the transport: carries out the exchange with `work`, and wakes the thread that waits for it.
    pub(super) fn complete(&self, work: impl FnOnce(&mut Transfer) -> Result) {
        let mut transfer = lock(&self.0.transfer);
        transfer.outcome = Some(work(&mut transfer));
        self.0.completed.notify_all();
    }

    /// Waits for the exchange, and shows `look` its result.
    pub fn finish<R>(&self, look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let _waiting = transport::Waiting::new();
        let transfer = self
            .0
            .completed
            .wait_while(lock(&self.0.transfer), |transfer| transfer.outcome.is_none())
            .unwrap_or_else(PoisonError::into_inner);
        transfer.outcome.clone().unwrap_or(Ok(())).map(|()| look(&transfer.received))
    }

    /// Starts the exchange, and waits for it.
    pub fn exchange<R>(&self, bytes: &[u8], look: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.start(bytes).and_then(|()| self.finish(look))
    }

    /// Gives every replica the root's `message`, of any length. The other replicas' `message` is ignored.
    pub fn broadcast(root: usize, message: &[u8], purpose: &str) -> Result<Vec<u8>> {
        let send =
            |bytes: &[u8]| Self::new(Pattern::Broadcast(root), bytes.len(), purpose)?.exchange(bytes, <[u8]>::to_vec);
        let length = send(&(message.len() as u64).to_le_bytes())?;
        let length = length.first_chunk().map_or(0, |&length| u64::from_le_bytes(length));
        let mut message = message.to_vec();
        message.resize(length as usize, 0);
        for piece in message.chunks_mut(PIECE_BYTES) {
            let received = send(piece)?;
            piece.copy_from_slice(&received);
        }
        Ok(message)
    }

    /// Ends every later exchange of every replica with this error.
    pub fn report(error: &tilewright_runtime::Error) {
        transport::report(error);
    }
}
