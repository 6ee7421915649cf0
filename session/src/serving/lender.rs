//! Lends a limited number of things, such as arenas, to the calls of a predictor. Further calls wait their turn.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tilewright_runtime::{Result, Stop};

/// How often a waiting call looks whether it has been cancelled.
const POLLING: Duration = Duration::from_millis(5);

pub(super) struct Lender<T> {
    /// How many shares there are. Each loan takes some.
    limit: usize,
    /// If nothing could be lent for so long, one more is lent beyond the limit.
    patience: Duration,
    /// The idle thing with the highest rank is lent first.
    rank: fn(&T) -> usize,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// By rank, and then by the time of their return. The last is the likeliest to be in a cache.
    idle: Vec<T>,
    lent: usize,
    /// In the order in which they came.
    waiting: VecDeque<Thread>,
    /// Since when calls have waited without any getting its turn.
    blocked_since: Option<Instant>,
}

impl<T> State<T> {
    fn wake_first(&self) {
        self.waiting.front().into_iter().for_each(Thread::unpark);
    }
}

/// Dropping it passes the turn on, even after a panic.
struct Turn<'a, T> {
    lender: &'a Lender<T>,
    shares: usize,
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        let mut state = self.lender.lock();
        state.lent -= self.shares;
        state.wake_first();
    }
}

impl<T> Lender<T> {
    pub fn new(limit: usize, patience: Duration, rank: fn(&T) -> usize) -> Self {
        let state = State { idle: Vec::new(), lent: 0, waiting: VecDeque::new(), blocked_since: None };
        Self { limit, patience, rank, state: state.into() }
    }

    /// Waits for a turn, and does `work` with a thing that is idle, or else with one from `make`.
    pub fn lend<R>(
        &self,
        shares: usize,
        stop: Stop<'_>,
        make: impl FnOnce() -> Result<T>,
        work: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let _turn = self.wait(shares, stop)?;
        let idle = self.lock().idle.pop();
        let mut thing = idle.map_or_else(make, Ok)?;
        let outcome = work(&mut thing);
        let mut state = self.lock();
        let position = state.idle.partition_point(|other| (self.rank)(other) <= (self.rank)(&thing));
        state.idle.insert(position, thing);
        drop(state);
        outcome
    }

    fn wait(&self, shares: usize, stop: Stop<'_>) -> Result<Turn<'_, T>> {
        let mut state = self.lock();
        if state.lent + shares > self.limit || !state.waiting.is_empty() {
            let own = thread::current().id();
            state.waiting.push_back(thread::current());
            let outcome = loop {
                let is_first = state.waiting.front().is_some_and(|first| first.id() == own);
                let is_overdue = state.blocked_since.get_or_insert_with(Instant::now).elapsed() > self.patience;
                if is_first && (state.lent + shares <= self.limit || is_overdue) {
                    break Ok(());
                }
                drop(state);
                thread::park_timeout(POLLING);
                state = self.lock();
                if let Err(error) = stop.check() {
                    break Err(error);
                }
            };
            state.waiting.retain(|waiting| waiting.id() != own);
            state.wake_first();
            outcome?;
        }
        state.blocked_since = None;
        state.lent += shares;
        Ok(Turn { lender: self, shares })
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
