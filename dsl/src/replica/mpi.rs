//! The one thread that calls MPI. It takes exchanges in order, so they go on while the tiles compute.
//!
//! Before each, the replicas tell one another what they are at. So one that has failed, has ended or does something
//! else gives all the others an error, where MPI would leave them waiting.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mpi::environment::{Threading, Universe};
use mpi::request::{self, Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use tilewright_runtime::{Error, ErrorKind, Pattern, Result, fail, process};

use super::channel::{Channel, Transfer};
use super::{Replica, cores};
use crate::handle::lock;

/// The bytes in which a replica says what it is at.
const NOTICE_BYTES: usize = 256;
const FAILED: &str = "failed: ";
const ENDED: &str = "has ended";
/// A wait is usually short, so it spins for so long before it sleeps.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(200);

enum Job {
    Exchange(Channel),
    Fail(String),
    End,
}

static JOBS: Mutex<VecDeque<Job>> = Mutex::new(VecDeque::new());
static ARRIVAL: Condvar = Condvar::new();
static THREAD: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// While one exists, a thread has nothing to do but wait, and MPI's thread may take its core.
pub struct Haste(());

impl Haste {
    pub fn new() -> Self {
        WAITERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Haste {
    fn drop(&mut self) {
        WAITERS.fetch_sub(1, Relaxed);
    }
}

fn enqueue(job: Job) {
    lock(&JOBS).push_back(job);
    ARRIVAL.notify_one();
}

pub fn submit(channel: Channel) {
    enqueue(Job::Exchange(channel));
}

pub fn report(error: &Error) {
    enqueue(Job::Fail(format!("{FAILED}{error}")));
}

extern "C" fn end() {
    enqueue(Job::End);
    lock(&THREAD).take().into_iter().for_each(|thread| drop(thread.join()));
}

pub fn join() -> Option<Replica> {
    let (sender, receiver) = mpsc::channel();
    let serve = move || {
        let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else { return };
        let world = universe.world();
        let (own, mut all) = (cores::describe(), vec![0; cores::DESCRIPTION_BYTES * world.size() as usize]);
        world.all_gather_into(&own[..], &mut all[..]);
        _ = sender.send(Replica {
            index: world.rank() as usize,
            count: world.size() as usize,
            cores: cores::share(&own, &all),
        });
        serve(universe);
    };
    lock(&JOBS).reserve(1024);
    *lock(&THREAD) = thread::Builder::new().name("tilewright-mpi".into()).spawn(serve).ok();
    // A replica that went on alone would train on part of the data without a word.
    let replica = receiver.recv().ok().filter(|_| process::at_exit(end));
    Some(replica.unwrap_or_else(|| {
        eprintln!("tilewright: error: MPI cannot be started, or other code has started it already");
        std::process::exit(1)
    }))
}

fn serve(universe: Universe) {
    let world = universe.world();
    let (mut notices, mut health) = (vec![0; NOTICE_BYTES * world.size() as usize], Ok(()));
    loop {
        let job =
            ARRIVAL.wait_while(lock(&JOBS), |jobs| jobs.is_empty()).unwrap_or_else(PoisonError::into_inner).pop_front();
        match job {
            Some(Job::Exchange(channel)) => {
                let mut transfer = lock(&channel.0.0);
                health = health.and_then(|()| agree(&world, &transfer.purpose, &mut notices));
                transfer.outcome = Some(health.clone().map(|()| exchange(&world, &mut transfer)));
                channel.0.1.notify_all();
            }
            Some(Job::Fail(notice)) => health = health.and_then(|()| agree(&world, &notice, &mut notices)),
            // Finalising waits for all. Leaving without it makes the launcher end the job.
            _ if health.and_then(|()| agree(&world, ENDED, &mut notices)).is_err() => {
                return std::mem::forget(universe);
            }
            _ => return,
        }
    }
}

/// Fails unless every replica gives the same notice, and that is no failure.
fn agree(world: &SimpleCommunicator, notice: &str, notices: &mut [u8]) -> Result {
    let (mut own, length) = ([0; NOTICE_BYTES], notice.floor_char_boundary(NOTICE_BYTES));
    own[..length].copy_from_slice(&notice.as_bytes()[..length]);
    request::scope(|scope| complete(world.immediate_all_gather_into(scope, &own[..], &mut *notices)));
    let mut all = notices
        .chunks(NOTICE_BYTES)
        .map(|notice| str::from_utf8(notice).unwrap_or_default().trim_end_matches('\0'))
        .enumerate();
    if let Some((index, failure)) = all.clone().find(|(_, notice)| notice.starts_with(FAILED)) {
        return Err(Error::new(ErrorKind::Replica, format!("replica {index} {failure}")));
    }
    match all.find(|(_, other)| *other != &notice[..length]) {
        Some((index, ENDED)) => fail!(Replica, "replica {index} {ENDED}, but this one is at {notice}"),
        Some((index, other)) => {
            fail!(Replica, "the replicas must do the same, but replica {index} is at {other}, and this one at {notice}")
        }
        None => Ok(()),
    }
}

fn exchange(world: &SimpleCommunicator, Transfer { pattern, sent, received, .. }: &mut Transfer) {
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

/// MPI's own wait would spin, and take a core from the tiles.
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
