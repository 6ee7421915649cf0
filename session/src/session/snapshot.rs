//! Variables that are kept in memory, to return to later.

use std::fmt;

use tilewright_compiler::{Contents, Role, Type, Value};
use tilewright_runtime::{Result, fail};

use super::Session;

/// What some variables held at one time. Clones share the memory.
#[derive(Clone)]
pub struct Snapshot(Vec<Kept>);

#[derive(Clone)]
struct Kept {
    name: String,
    ty: Type,
    contents: Contents,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Snapshot").field(&Vec::from_iter(self.0.iter().map(|kept| &kept.name))).finish()
    }
}

impl Session {
    /// Keeps the present contents of all weights.
    pub fn snapshot_weights(&self) -> Result<Snapshot> {
        self.snapshot_variables(&Vec::from_iter(self.compiled().graph().variables(|role| role == Role::Weight)))
    }

    /// Keeps the present contents of some variables.
    pub fn snapshot_variables(&self, variables: &[Value]) -> Result<Snapshot> {
        let graph = self.compiled().graph();
        let keep = |&variable: &Value| {
            if !graph.is_variable(variable) {
                fail!(Input, "{} is not a variable", graph.describe(variable));
            }
            let (name, ty) = (graph.name(variable).into(), graph.ty(variable).clone());
            Ok(Kept { name, ty, contents: self.snapshot_of(variable)? })
        };
        variables.iter().map(keep).collect::<Result<_>>().map(Snapshot)
    }

    /// Sets each variable of a snapshot, by its name, or else changes none.
    pub fn restore_snapshot(&mut self, snapshot: &Snapshot) -> Result {
        let graph = self.compiled().graph();
        let find = |Kept { name, ty, contents }: &Kept| match graph.variable_named(name) {
            Some(variable) if graph.ty(variable) == ty => Ok((variable, contents.clone())),
            Some(variable) => fail!(Input, "`{name}` is {ty} in the snapshot, but {} here", graph.ty(variable)),
            None => fail!(Input, "the snapshot has `{name}`, but this session has no such variable"),
        };
        self.write_all(snapshot.0.iter().map(find).collect::<Result<_>>()?)
    }
}
