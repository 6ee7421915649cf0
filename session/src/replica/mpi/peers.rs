//! The messages between replicas.
//!
//! Before each exchange, the replicas send one another a *notice* of what they are doing. So one that has failed, has
//! ended or does something else gives all the others an error, where MPI would leave them waiting.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use mpi::request::{self, Request, Scope, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use tilewright_runtime::{Error, ErrorKind, Pattern, Result, fail, process};

use crate::replica::channel::{Channel, Transfer};
use crate::replica::launch::Launch;
use crate::replica::{Replica, cores};

const NOTICE_BYTES: usize = 256;
/// The size of an affinity mask.
const MAX_CORES: usize = 1024;
/// A wait is usually short, so it spins for this long before it starts to sleep between polls.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(200);

static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// Marks a thread as blocked on an exchange. Its core is then idle, so MPI is polled without sleeping.
pub struct Waiting(());

impl Waiting {
    pub fn new() -> Self {
        WAITERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITERS.fetch_sub(1, Relaxed);
    }
}

/// What a replica is doing. It travels as one byte for the variant, and then the text, cut or padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Notice<'a> {
    /// It is at the exchange of this purpose.
    At(&'a str),
    /// It has failed with this message.
    Failed(&'a str),
    Ended,
}

impl<'a> Notice<'a> {
    fn encode(self) -> [u8; NOTICE_BYTES] {
        let (variant, text) = match self {
            Self::At(purpose) => (0, purpose),
            Self::Failed(message) => (1, message),
            Self::Ended => (2, ""),
        };
        let length = text.floor_char_boundary(NOTICE_BYTES - 1);
        let mut bytes = [0; NOTICE_BYTES];
        bytes[0] = variant;
        bytes[1..][..length].copy_from_slice(&text.as_bytes()[..length]);
        bytes
    }

    fn decode(bytes: &'a [u8]) -> Self {
        let text = str::from_utf8(&bytes[1..]).unwrap_or_default().trim_end_matches('\0');
        match bytes[0] {
            0 => Self::At(text),
            1 => Self::Failed(text),
            _ => Self::Ended,
        }
    }
}

/// It completes "replica 1 …".
impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(purpose) => write!(f, "is at {purpose}"),
            Self::Failed(message) => write!(f, "failed: {message}"),
            Self::Ended => f.write_str("has ended"),
        }
    }
}

/// The connection to the other replicas.
pub struct Peers {
    /// A duplicate of MPI's world, so that the application's own messages never meet these.
    world: SimpleCommunicator,
    /// The last notice of each replica.
    notices: Vec<u8>,
    /// The first failure. Every later exchange ends with it.
    health: Result,
    /// This replica's notice of a failure, while it is on its way.
    report: Option<Request<'static, [u8], StaticScope>>,
}

impl Peers {
    /// Meets the other replicas. MPI must be running, and must agree with the launcher.
    pub fn connect(launch: &Launch) -> Result<Self> {
        let world = SimpleCommunicator::world();
        let count = world.size() as usize;
        let index = world.rank() as usize;
        if launch.count.is_some_and(|own| own != count) || launch.index.is_some_and(|own| own != index) {
            let problem = format!("MPI makes this one replica {index} of {count}");
            let remedy = "use the `mpirun` of the MPI that the program was built with, or `srun --mpi=pmix`";
            return Err(Error::new(ErrorKind::Replica, launch.refusal(&problem, remedy)));
        }
        let peers =
            Self { world: world.duplicate(), notices: vec![0; NOTICE_BYTES * count], health: Ok(()), report: None };
        cores::NEIGHBOURS.get_or_init(|| peers.neighbours());
        Ok(peers)
    }

    pub fn replica(&self) -> Replica {
        Replica { index: self.world.rank() as usize, count: self.world.size() as usize }
    }

    /// The cores that each other replica on this host may use.
    fn neighbours(&self) -> Vec<Vec<usize>> {
        // Each replica sends the hash of its host's name, and then a byte for each core.
        let host = blake3::hash(mpi::environment::processor_name().unwrap_or_default().as_bytes());
        let allowed = process::allowed_cores();
        let mask = (0..MAX_CORES).map(|core| u8::from(allowed.binary_search(&core).is_ok()));
        let own: Vec<u8> = host.as_bytes().iter().copied().chain(mask).collect();
        let mut all = vec![0; own.len() * self.replica().count];
        self.world.all_gather_into(&own[..], &mut all[..]);
        let others = all.chunks(own.len()).enumerate().filter(|(index, _)| *index != self.replica().index);
        let masks = others.filter_map(|(_, other)| other.strip_prefix(host.as_bytes()));
        masks.map(|mask| (0..MAX_CORES).filter(|&core| mask[core] != 0).collect()).collect()
    }

    /// Carries out the exchange that has been started on a channel.
    pub fn exchange(&mut self, channel: &Channel) {
        channel.complete(|transfer| self.agree(Notice::At(&transfer.purpose)).map(|()| self.transfer(transfer)));
    }

    /// Starts to tell the others of a failure. It does not wait, since they may not listen for a long time.
    pub fn start_report(&mut self, error: &Error) {
        if self.health.is_err() {
            return;
        }
        let message = error.to_string();
        let notice = Notice::Failed(&message);
        self.health = Err(Error::new(ErrorKind::Replica, format!("replica {} {notice}", self.replica().index)));
        // MPI keeps both buffers beyond this call. That happens at most once in a process.
        let own: &[u8] = notice.encode().to_vec().leak();
        let all = std::mem::take(&mut self.notices).leak();
        self.report = Some(self.world.immediate_all_gather_into(StaticScope, own, all));
    }

    /// Waits until the others have heard of a failure, if there has been one.
    pub fn finish_report(&mut self) {
        if let Some(request) = self.report.take() {
            complete(request);
        }
    }

    /// Tells the others that this replica has ended. It fails unless they all have, without a failure.
    pub fn end(&mut self) -> Result {
        self.finish_report();
        self.agree(Notice::Ended)
    }

    /// Fails unless every replica gives the same notice, now and in every call before.
    fn agree(&mut self, notice: Notice<'_>) -> Result {
        if self.health.is_ok() {
            let own = notice.encode();
            let all = &mut self.notices[..];
            request::scope(|scope| complete(self.world.immediate_all_gather_into(scope, &own[..], all)));
            self.health = compare(Notice::decode(&own), &self.notices);
        }
        self.health.clone()
    }

    fn transfer(&self, Transfer { pattern, sent, received, .. }: &mut Transfer) {
        let world = &self.world;
        if *pattern == Pattern::Broadcast(world.rank() as usize) {
            received.copy_from_slice(sent);
        }
        request::scope(|scope| match *pattern {
            Pattern::AllToAll => complete(world.immediate_all_to_all_into(scope, &sent[..], &mut received[..])),
            Pattern::AllGather => complete(world.immediate_all_gather_into(scope, &sent[..], &mut received[..])),
            Pattern::Broadcast(root) => {
                complete(world.process_at_rank(root as i32).immediate_broadcast_into(scope, &mut received[..]))
            }
        });
    }
}

/// Fails unless all `notices` equal this replica's. A failure is reported before any other difference.
fn compare(own: Notice<'_>, notices: &[u8]) -> Result {
    let mut all = notices.chunks(NOTICE_BYTES).map(Notice::decode).enumerate();
    if let Some((index, failure)) = all.clone().find(|(_, notice)| matches!(notice, Notice::Failed(_))) {
        fail!(Replica, "replica {index} {failure}");
    }
    match (all.find(|(_, other)| *other != own), own) {
        (None, _) => Ok(()),
        (Some((index, Notice::At(other))), Notice::At(own)) => {
            fail!(Replica, "the replicas must do the same, but replica {index} is at {other}, and this one at {own}")
        }
        (Some((index, other)), _) => fail!(Replica, "replica {index} {other}, but this one {own}"),
    }
}

/// Waits for a request by polling. MPI's own wait would spin, and take a core from the tiles.
fn complete<'a, D: ?Sized, S: Scope<'a>>(mut request: Request<'a, D, S>) {
    let start = Instant::now();
    loop {
        // Each test takes an exchange only one round further.
        for _ in 0..4 {
            match request.test() {
                Ok(_) => return,
                Err(unfinished) => request = unfinished,
            }
        }
        if WAITERS.load(Relaxed) > 0 && start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
    }
}
