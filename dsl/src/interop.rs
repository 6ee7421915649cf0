//! For crates that work on the untyped graph, and offer their work to users of the typed one.
//!
//! `tilewright` does not re-export this module, so it may change with any release.
//!
//! # Implementing [`Module`](crate::Module)
//!
//! A module holds a [`Handle`] for each weight, which starts as [`Handle::UNATTACHED`]. The trait has two methods,
//! which are hidden from users because they derive it:
//!
//! | Method | Called by | What it must do |
//! |---|---|---|
//! | `__register(&mut self, &Scope)` | `Graph::add` | Make each weight with [`Scope::add_weight`] |
//! | `__parameters(&self, &mut ParameterList)` | `backward`, `Session::reset` | List each weight that [`is_variable`] |
//!
//! Its `forward` passes the [`handles`] of its arguments and its weights to [`record`].
//!
//! # Reaching `tilewright_session`
//!
//! [`untyped_session`], [`value`] and [`program_index`] give what the typed wrappers hold, and [`typed_compiled`] wraps
//! a graph that was compiled without them.

use std::borrow::Cow;

use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Result, fail};
use tilewright_session as untyped;

pub use crate::layers::module::{ParameterList, Scope};
pub use crate::quantisation::Selection;
use crate::tensor::handle::GraphId;
pub use crate::tensor::handle::Handle;
use crate::{Compiled, HostData, Program, Session, Tensors};

/// The handle of each tensor, in order.
pub fn handles(tensors: &impl Tensors) -> Vec<Handle> {
    tensors.handles()
}

/// False if the weight has become a constant, as one does that decides a shape.
///
/// It is true for a handle that is in no graph, so that using it reports that mistake.
pub fn is_variable(weight: Handle) -> bool {
    weight.inspect(|graph, value| graph.is_variable(value)).unwrap_or(true)
}

/// Records the operation `name` in the graph of `handles`, which keeps any error.
///
/// `work` takes the values of `handles` and the number of tensors in `X`. It returns so many results, each with a name
/// for messages. They are checked against `X`.
#[track_caller]
pub fn record<X: Tensors>(
    name: &str,
    handles: &[Handle],
    work: impl FnOnce(&mut compiler::Graph, &[Value], usize) -> Result<Vec<(String, Value)>>,
) -> X {
    let graph = GraphId::of(handles);
    let declared = X::declared();
    let results = graph.record(name, handles, |state, values| {
        let results = work(&mut state.graph, values, declared.len())?;
        for (declared, (name, value)) in declared.iter().zip(&results) {
            let ty = state.graph.ty(*value);
            declared.check(name, ty)?;
            if let Some(needed) = declared.ty(&state.sizes).ok().filter(|needed| needed != ty) {
                fail!(Graph, "`{name}` is {ty}, but its type here says {needed}");
            }
        }
        Ok(results.into_iter().map(|(_, value)| value))
    });
    graph.tensors(results.into_iter().flatten())
}

/// The elements of host data, in row-major order.
pub fn bytes<T>(data: &impl HostData<T>) -> Cow<'_, [u8]> {
    data.__bytes()
}

/// Wraps an untyped graph that has been compiled. Users find its programs and tensors by name.
pub fn typed_compiled(compiled: untyped::Compiled) -> Compiled {
    Compiled::from_untyped(compiled)
}

/// The compiled graph that a typed one wraps.
pub fn untyped_compiled(compiled: &Compiled) -> &untyped::Compiled {
    &compiled.untyped
}

/// The session that a typed one wraps.
pub fn untyped_session(session: &mut Session) -> &mut untyped::Session {
    &mut session.untyped
}

/// What a handle stands for in a session. It fails if the session does not have that tensor.
pub fn value(session: &Session, handle: Handle) -> Result<Value> {
    session.compiled().value(handle)
}

/// A program's position in a session. It fails if the session does not have that program.
pub fn program_index<In, Out>(session: &Session, program: &Program<In, Out>) -> Result<usize> {
    let compiled = session.compiled();
    let index = program.untyped.index();
    if program.graph != compiled.id || index >= compiled.untyped.graph().programs().len() {
        fail!(Input, "the program `{}` is not one of this session's", program.untyped.name());
    }
    Ok(index)
}
