//! The workers that all engines of a process share.
//!
//! A worker has at most one *seat*: a thread number in one engine's [`Team`]. Whenever a run starts or ends, the cores
//! that the callers leave free are divided among the teams that are running. So a lone run gets every core, and as
//! many callers as cores each run alone, with nobody spinning beside them. A seat outlasts its run until another team
//! runs, which keeps the lock out of the workers' way when one session runs again and again.
//!
//! Threads inherit their affinity mask, so there is one pool for each mask that engines are started under.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use super::team::Team;
use crate::{DefaultFloatMode, Result, machine, process};

/// An engine's place in a pool. The workers end with the last one.
pub(super) struct Membership {
    pool: Arc<Pool>,
    team: Arc<Team>,
}

struct Pool {
    mask: Vec<usize>,
    shared: Arc<Shared>,
}

/// The part of a pool that its workers hold.
struct Shared {
    cores: usize,
    state: Mutex<State>,
    /// Wakes the workers without a seat.
    wake: Condvar,
}

#[derive(Default)]
struct State {
    workers: Vec<Worker>,
    threads: Vec<JoinHandle<()>>,
    running: Vec<Running>,
    /// The callers that keep a core busy with other work than a run.
    busy: usize,
    /// The engines, and the workers that all of them together could use.
    members: usize,
    demand: usize,
    is_closed: bool,
}

struct Worker {
    seat: Option<Seat>,
    /// Tells it to leave the team that it serves, and to look at its seat again.
    is_moved: Arc<AtomicBool>,
}

#[derive(Clone)]
struct Seat {
    team: Arc<Team>,
    thread: usize,
}

struct Running {
    team: Arc<Team>,
    /// The threads that the run can use, with its caller.
    threads: usize,
}

impl Membership {
    /// Joins the pool of the calling thread's mask, and starts the workers that it lacks. Runs then allocate nothing.
    pub fn new(team: Arc<Team>) -> Result<Self> {
        let member = Self { pool: Pool::current(), team };
        let shared = &member.pool.shared;
        let mut state = shared.lock();
        state.members += 1;
        state.demand += member.team.seats() - 1;
        let idle = state.members - state.running.len();
        state.running.reserve(idle);
        let wanted = state.demand.min(shared.cores.max(member.team.seats()) - 1);
        while state.workers.len() < wanted {
            let index = state.workers.len();
            let is_moved = Arc::<AtomicBool>::default();
            // A thread allocates while it starts, which must not happen during a run.
            let started = Arc::new(Barrier::new(2));
            let life = {
                let (shared, is_moved, started) = (shared.clone(), is_moved.clone(), started.clone());
                move || {
                    started.wait();
                    shared.serve(index, &is_moved);
                }
            };
            state.threads.push(thread::Builder::new().name(format!("tilewright-{}", index + 1)).spawn(life)?);
            state.workers.push(Worker { seat: None, is_moved });
            started.wait();
        }
        drop(state);
        Ok(member)
    }

    pub fn occupy_core(&self) -> BusyCore {
        let shared = self.pool.shared.clone();
        shared.change_busy(1);
        BusyCore(Some(shared))
    }

    /// Counts the team as running on up to so many threads, until the result is dropped.
    pub fn start_run(&self, threads: usize) -> RunGuard<'_> {
        let shared = &self.pool.shared;
        let mut state = shared.lock();
        state.running.push(Running { team: self.team.clone(), threads });
        shared.divide_cores(&mut state);
        RunGuard(self)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = self.pool.shared.lock();
        state.members -= 1;
        state.demand -= self.team.seats() - 1;
        state.workers.iter_mut().filter(|worker| worker.thread_in(&self.team).is_some()).for_each(Worker::unseat);
    }
}

/// While it lasts, the runs that are under way leave one more core alone.
#[derive(Default)]
#[must_use]
pub struct BusyCore(Option<Arc<Shared>>);

impl Drop for BusyCore {
    fn drop(&mut self) {
        self.0.iter().for_each(|shared| shared.change_busy(-1));
    }
}

pub(super) struct RunGuard<'a>(&'a Membership);

impl Drop for RunGuard<'_> {
    fn drop(&mut self) {
        let shared = &self.0.pool.shared;
        let mut state = shared.lock();
        state.running.retain(|running| !Arc::ptr_eq(&running.team, &self.0.team));
        shared.divide_cores(&mut state);
    }
}

impl Pool {
    fn current() -> Arc<Self> {
        static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
        let mask = process::allowed_cores();
        let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.iter().filter_map(Weak::upgrade).find(|pool| pool.mask == mask).unwrap_or_else(|| {
            let shared = Shared { cores: machine::cores(), state: Mutex::default(), wake: Condvar::new() };
            let pool = Arc::new(Self { mask, shared: shared.into() });
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.shared.wake.notify_all();
        for thread in threads {
            // Workers catch the panics of vertices, so there is nothing to report.
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change_busy(&self, change: isize) {
        let mut state = self.lock();
        state.busy = state.busy.strict_add_signed(change);
        self.divide_cores(&mut state);
    }

    /// The life of a worker.
    fn serve(&self, index: usize, is_moved: &AtomicBool) {
        let _mode = DefaultFloatMode::enter();
        loop {
            let is_idle = |state: &mut State| !state.is_closed && state.workers[index].seat.is_none();
            let state = self.wake.wait_while(self.lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
            let Some(Seat { team, thread }) = state.workers[index].seat.clone() else { return };
            is_moved.store(false, SeqCst);
            drop(state);
            team.serve(thread, is_moved);
        }
    }

    /// Gives each running team an equal share of the free cores, and moves as few workers as that needs.
    fn divide_cores(&self, State { workers, running, busy, .. }: &mut State) {
        // A run that asks for more threads than there are cores gets them.
        let Some(limit) = running.iter().map(|running| running.threads.max(self.cores)).max() else { return };
        let mut free = limit.saturating_sub(running.len() + *busy).min(workers.len());
        for (position, Running { team, threads }) in running.iter().enumerate() {
            let share = free.div_ceil(running.len() - position).min(threads - 1);
            team.set_threads(share + 1);
            free -= share;
        }
        let mut seated = 0usize;
        for worker in workers.iter_mut() {
            let is_needed =
                |Running { team, .. }: &Running| worker.thread_in(team).is_some_and(|own| own < team.threads());
            if running.iter().any(is_needed) { seated += 1 } else { worker.unseat() }
        }
        if seated == running.iter().map(|running| running.team.threads() - 1).sum() {
            return;
        }
        for Running { team, .. } in running.iter() {
            for thread in 1..team.threads() {
                if workers.iter().all(|worker| worker.thread_in(team) != Some(thread))
                    && let Some(worker) = workers.iter_mut().find(|worker| worker.seat.is_none())
                {
                    worker.seat = Some(Seat { team: team.clone(), thread });
                }
            }
        }
        self.wake.notify_all();
    }
}

impl Worker {
    fn thread_in(&self, team: &Arc<Team>) -> Option<usize> {
        self.seat.as_ref().filter(|seat| Arc::ptr_eq(&seat.team, team)).map(|seat| seat.thread)
    }

    fn unseat(&mut self) {
        if let Some(seat) = self.seat.take() {
            self.is_moved.store(true, SeqCst);
            seat.team.wake_workers();
        }
    }
}
