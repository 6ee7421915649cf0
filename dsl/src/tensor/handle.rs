//! How a `Copy` handle finds its graph, and how a graph keeps its first error.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use once_cell::sync::Lazy;
use tilewright_compiler::{self as compiler, SourceLocation, Value};
use tilewright_runtime::{DefaultFloatMode, Error, Result, fail};

use crate::layers::quantised::Requests;
use crate::layers::ties::Ties;
use crate::shape::dim::Sizes;

/// What a [`Graph`](crate::Graph) owns.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub graph: compiler::Graph,
    pub error: Option<Error>,
    pub sizes: Sizes,
    pub ties: Ties,
    pub quantised: Requests,
}

type Work<'a, R> = Box<dyn FnOnce(&mut State, &[Value]) -> Result<R> + 'a>;

/// Every live graph. A handle holds only an id, so that it can be `Copy` and need no lifetime.
static GRAPHS: Lazy<Mutex<HashMap<GraphId, Weak<Mutex<State>>>>> = Lazy::new(Mutex::default);

thread_local! {
    /// The graph whose step this thread is building.
    static SCOPE: Cell<GraphId> = const { Cell::new(GraphId::NONE) };
    /// The copies that stand for graphs on this thread, while their programs are traced at other sizes.
    static STAND_INS: RefCell<Vec<(GraphId, Arc<Mutex<State>>)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub const NONE: Self = Self(0);

    /// An id that no graph has had.
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn register(state: &Arc<Mutex<State>>) -> Self {
        let id = Self::new();
        lock(&GRAPHS).insert(id, Arc::downgrade(state));
        id
    }

    pub fn unregister(self) {
        lock(&GRAPHS).remove(&self);
    }

    /// Calls `work`, during which this thread's operations on the graph go to `copy`.
    pub fn with_stand_in<R>(self, copy: &Arc<Mutex<State>>, work: impl FnOnce() -> R) -> R {
        /// Ends the replacement, even if the user's closure panics.
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                STAND_INS.with_borrow_mut(Vec::pop);
            }
        }
        STAND_INS.with_borrow_mut(|copies| copies.push((self, copy.clone())));
        let _end = End;
        work()
    }

    /// The graph of the step that is being built, or else the first that `handles` have.
    pub fn of(handles: &[Handle]) -> Self {
        let mut candidates = [SCOPE.get()].into_iter().chain(handles.iter().map(|handle| handle.graph));
        candidates.find(|&id| id != Self::NONE).unwrap_or(Self::NONE)
    }

    /// Makes this the graph whose step the thread is building, and returns the previous one.
    pub fn enter(self) -> Self {
        SCOPE.replace(self)
    }

    /// Calls `work` with the locked graph, unless that has been dropped.
    pub fn with<R>(self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        self.state().map(|state| work(&mut lock(&state)))
    }

    fn state(self) -> Option<Arc<Mutex<State>>> {
        let copy =
            STAND_INS.with_borrow(|copies| copies.iter().rfind(|(id, _)| *id == self).map(|(_, copy)| copy.clone()));
        copy.or_else(|| lock(&GRAPHS).get(&self)?.upgrade())
    }

    /// Runs one operation on `handles`, unless the graph has failed. The graph keeps the error, with the caller's line.
    #[track_caller]
    pub fn record<R>(
        self,
        name: &str,
        handles: &[Handle],
        work: impl FnOnce(&mut State, &[Value]) -> Result<R>,
    ) -> Option<R> {
        let mut result = None;
        self.attempt(name, handles, Box::new(|state, values| work(state, values).map(|made| result = Some(made))));
        result
    }

    /// The body of `record`. It is not generic, since every operation of a user's graph would compile it again.
    #[track_caller]
    fn attempt(self, name: &str, handles: &[Handle], work: Work<'_, ()>) {
        let location = SourceLocation::caller();
        let _mode = DefaultFloatMode::enter();
        // A foreign handle is described before this graph is locked, so that no thread holds two locks.
        let values: Result<Vec<Value>> = handles.iter().map(|handle| handle.value_in(self)).collect();
        self.with(|state| {
            if state.error.is_none() {
                state.graph.location = location;
                let outcome = values.and_then(|values| work(state, &values));
                state.error = outcome.err().map(|error| error.about(format_args!("{name} at {location}")));
            }
        });
    }

    /// Typed tensors for `values`. After an error there are none, and the tensors stand for nothing.
    pub fn tensors<X: crate::Tensors>(self, values: impl IntoIterator<Item = Value>) -> X {
        let mut values = values.into_iter();
        X::from_handles(&mut || self.handle(values.next()))
    }

    /// The handle of an operation's result. After an error it stands for nothing, and is never looked up.
    pub fn handle(self, value: Option<Value>) -> Handle {
        Handle { graph: self, value: value.unwrap_or(Handle::UNATTACHED.value) }
    }
}

/// A tensor without its types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    pub(crate) graph: GraphId,
    value: Value,
}

impl Handle {
    /// What a layer holds until it is added to a graph.
    pub const UNATTACHED: Self = Self { graph: GraphId::NONE, value: Value(usize::MAX) };

    /// Records an operation with one result.
    #[track_caller]
    pub(crate) fn build(
        name: &str,
        handles: &[Self],
        work: impl FnOnce(&mut State, &[Value]) -> Result<Value>,
    ) -> Self {
        Self::build_boxed(name, handles, Box::new(work))
    }

    #[track_caller]
    fn build_boxed(name: &str, handles: &[Self], work: Work<'_, Value>) -> Self {
        let graph = GraphId::of(handles);
        // An operation that changes nothing must still not follow later changes to its operand.
        graph.handle(
            graph.record(name, handles, |state, values| {
                work(state, values).and_then(|value| state.graph.snapshot(value))
            }),
        )
    }

    /// Its value, or an error if it does not belong to `graph`.
    pub(crate) fn value_in(self, graph: GraphId) -> Result<Value> {
        if self.graph == GraphId::NONE {
            fail!(
                Graph,
                "a layer was never added to the graph: use what `graph.add` or `graph.module` returns, as in `let layer = \
                 graph.add(\"name\", layer)`. For a constant outside a step, write `graph.constant`"
            );
        }
        if self.graph != graph {
            let name = self.inspect(compiler::Graph::describe).unwrap_or_else(|| "a tensor".into());
            fail!(Graph, "{name} belongs to another graph");
        }
        Ok(self.value)
    }

    /// Its value, for a caller that checks the graph later.
    pub(crate) fn unchecked_value(self) -> Value {
        self.value
    }

    /// Looks at the value, if it exists.
    pub(crate) fn inspect<R>(self, look: impl FnOnce(&compiler::Graph, Value) -> R) -> Option<R> {
        self.graph.with(|state| (self.value.0 < state.graph.values().len()).then(|| look(&state.graph, self.value)))?
    }
}
