//! Starting and ending MPI, and which thread calls it.
//!
//! | Who starts MPI | Who calls it | The replica ends |
//! |---|---|---|
//! | Tilewright | A background thread, so exchanges go on while the tiles compute | When the process exits |
//! | The application, with `Threading::Multiple` | The same | When the application finalises MPI |
//! | The application, with a lower level | The thread that connected, which waits for each exchange | The same |

mod peers;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use mpi::attribute::CommAttribute;
use mpi::environment::{self, Threading};
use mpi::topology::SimpleCommunicator;
use mpi::traits::AnyCommunicator;
use tilewright_runtime::{Error, ErrorKind, Result, fail, process};

use self::peers::Peers;
pub use self::peers::Waiting;
use super::{Replica, channel::Channel, launch::Launch, lock};

/// The work of the background thread.
enum Job {
    Exchange(Channel),
    Report(Error),
    End,
}

struct Background {
    jobs: VecDeque<Job>,
    /// `None` if the thread was never started, or has been told to end.
    thread: Option<JoinHandle<()>>,
}

static BACKGROUND: Mutex<Background> = Mutex::new(Background { jobs: VecDeque::new(), thread: None });
static NEW_JOB: Condvar = Condvar::new();

thread_local! {
    /// The connection, if there is no background thread. It is never dropped, since MPI may have ended by then.
    static OWN_PEERS: RefCell<Option<ManuallyDrop<Peers>>> = const { RefCell::new(None) };
}

/// Meets the other replicas, and starts MPI unless the application has. It is called once in a process.
pub fn connect(launch: &'static Launch) -> Result<Replica> {
    if environment::is_finalized() {
        fail!(Replica, "the replicas cannot connect, since the application has already finalised MPI");
    }
    if !environment::is_initialized() {
        if !process::at_exit(end) {
            fail!(Replica, "MPI cannot be started, since the system refused a handler to end it at exit");
        }
        return start_background(launch);
    }
    let replica = if environment::threading_support() == Threading::Multiple {
        start_background(launch)?
    } else {
        let peers = Peers::connect(launch)?;
        let replica = peers.replica();
        OWN_PEERS.set(Some(ManuallyDrop::new(peers)));
        replica
    };
    SimpleCommunicator::self_comm().set_attr(EndOnFinalize);
    Ok(replica)
}

/// `MPI_Finalize` deletes the attributes of `MPI_COMM_SELF` first, while messages can still be sent.
#[derive(Clone)]
struct EndOnFinalize;

impl CommAttribute for EndOnFinalize {}

impl Drop for EndOnFinalize {
    fn drop(&mut self) {
        end();
    }
}

fn start_background(launch: &'static Launch) -> Result<Replica> {
    let (sender, receiver) = mpsc::channel();
    let work = move || {
        // The universe is `None` if the application has started MPI, and so will end it.
        let universe = mpi::initialize_with_threading(Threading::Funneled);
        let peers = Peers::connect(launch);
        _ = sender.send(peers.as_ref().map(Peers::replica).map_err(Error::clone));
        if peers.is_ok_and(|peers| serve(peers).is_err()) {
            // Finalising waits for all. Leaving without it makes the launcher end the job.
            std::mem::forget(universe);
        }
    };
    let thread = thread::Builder::new().name("tilewright-mpi".into()).spawn(work);
    let thread = thread.map_err(|error| Error::from(error).about("cannot start the thread for MPI"))?;
    match receiver.recv().unwrap_or_else(|_| fail!(Replica, "MPI cannot be started")) {
        Ok(replica) => {
            let mut background = lock(&BACKGROUND);
            // Runs must not allocate.
            background.jobs.reserve(1024);
            background.thread = Some(thread);
            Ok(replica)
        }
        Err(error) => {
            _ = thread.join();
            Err(error)
        }
    }
}

/// Does the jobs in order. It fails unless all replicas have ended together.
fn serve(mut peers: Peers) -> Result {
    loop {
        let waited = NEW_JOB.wait_while(lock(&BACKGROUND), |background| background.jobs.is_empty());
        let job = waited.unwrap_or_else(PoisonError::into_inner).jobs.pop_front();
        match job {
            Some(Job::Exchange(channel)) => peers.exchange(&channel),
            Some(Job::Report(error)) => {
                peers.start_report(&error);
                peers.finish_report();
            }
            Some(Job::End) | None => return peers.end(),
        }
    }
}

/// Gives a job to the background thread, and returns whether there is one.
fn enqueue(job: Job) -> bool {
    let mut background = lock(&BACKGROUND);
    let has_thread = background.thread.is_some();
    if has_thread {
        background.jobs.push_back(job);
        NEW_JOB.notify_one();
    }
    has_thread
}

/// Carries out the exchange that was started on a channel: in the background if there is a thread for that, or else now.
pub fn submit(channel: Channel) {
    if enqueue(Job::Exchange(channel.clone())) {
        return;
    }
    let _waiting = Waiting::new();
    OWN_PEERS.with_borrow_mut(|peers| match peers {
        Some(peers) => peers.exchange(&channel),
        None => channel.complete(|transfer| {
            let reason = if environment::is_finalized() {
                "MPI has been finalised"
            } else {
                "another thread connected the replicas: use that one, or initialise MPI with `Threading::Multiple`"
            };
            Err(Error::new(ErrorKind::Replica, format!("{} needs MPI, but {reason}", transfer.purpose)))
        }),
    });
}

/// Tells the other replicas of a failure.
pub fn report(error: &Error) {
    if !enqueue(Job::Report(error.clone())) {
        OWN_PEERS.with_borrow_mut(|peers| {
            if let Some(peers) = peers {
                peers.start_report(error);
            }
        });
    }
}

/// Tells the other replicas that this one has ended. Those that go on get the error, so it is dropped here.
extern "C" fn end() {
    let mut background = lock(&BACKGROUND);
    if let Some(thread) = background.thread.take() {
        background.jobs.push_back(Job::End);
        drop(background);
        NEW_JOB.notify_one();
        _ = thread.join();
    } else if let Some(mut peers) = OWN_PEERS.take() {
        _ = peers.end();
    }
}
