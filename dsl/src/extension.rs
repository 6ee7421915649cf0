//! What the crates that build on this one need of its insides.

use std::sync::Arc;

use tilewright_compiler::{self as compiler, Initial, Origin, Step, StoredNames, Type, Value};
use tilewright_runtime::{Result, fail};

use crate::handle::GraphId;
pub use crate::handle::Handle;
pub use crate::module::{ParameterList, Scope};
use crate::{Compiled, Options, Program, Session, Tensors};

/// The handle of a variable that is in no graph yet.
pub const UNATTACHED: Handle = Handle::UNATTACHED;

/// Makes a module's variable, unless `handle` is one already.
pub fn register(scope: &Scope<'_>, name: &str, handle: &mut Handle, ty: &Type, initial: impl FnOnce() -> Initial) {
    scope.variable_of(ty.dtype, name, handle, |_| Ok((ty.shape.clone(), initial())));
}

/// Tells the graph how files may name a module's variables. The names are those within the module.
pub fn register_stored_names(scope: &Scope<'_>, names: &StoredNames) {
    scope.add_stored_names(names);
}

/// Lists a module's variable, unless it has become a constant.
pub fn list(list: &mut ParameterList, handle: Handle, learns: bool) {
    match handle.inspect(|graph, value| graph.is_variable(value)) {
        Some(false) => {}
        _ if learns => list.push(handle),
        _ => list.other(handle),
    }
}

/// Records an operation on `handles`. It is told how many results `X` has, and gives each with its name.
#[track_caller]
pub fn record<X: Tensors>(
    name: &str,
    handles: &[Handle],
    work: impl FnOnce(&mut compiler::Graph, &[Value], usize) -> Result<Vec<(String, Value)>>,
) -> X {
    let (graph, declared) = (GraphId::of(handles), X::declared());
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

/// Compiles an untyped graph.
pub fn build(graph: compiler::Graph, options: &Options) -> Result<Compiled> {
    Compiled::new(GraphId::new(), graph, options.clone())
}

/// Whether `options` leave an optimisation on.
pub fn allows(options: &Options, optimisation: compiler::Optimisation) -> bool {
    !options.skipped.contains(&optimisation)
}

/// A session's variable, unless it has become a constant.
pub fn variable(session: &Session, handle: Handle) -> Result<Option<Value>> {
    session.value(handle).map(|value| session.compiled().graph.is_variable(value).then_some(value))
}

/// The present elements of a variable or a constant.
pub fn contents(session: &mut Session, leaf: Value) -> Result<Vec<u8>> {
    match &session.compiled().graph.values()[leaf.0].origin {
        Origin::Constant(Initial::Bytes(bytes)) => Ok(bytes.to_vec()),
        _ => session.contents(leaf).map(Vec::from),
    }
}

/// Sets all of some variables, or none.
pub fn store(session: &mut Session, contents: &[(Value, compiler::Contents)]) -> Result {
    session.store_all(contents.iter().map(|(value, bytes)| (*value, bytes[..].into())).collect())
}

/// A program that only computes its outputs from its inputs.
pub struct Inference {
    /// Its name.
    pub name: String,
    /// The graph that it is in.
    pub graph: Arc<compiler::Graph>,
    /// Its inputs and its outputs, by name.
    pub transfers: [Vec<(String, Value)>; 2],
}

/// Fails if the program changes a variable or branches.
pub fn inference<In, Out>(session: &Session, program: &Program<In, Out>) -> Result<Inference> {
    let (compiled, name) = (session.compiled(), program.name.clone());
    let Some(info) = compiled.programs().into_iter().nth(program.index).filter(|_| program.graph == compiled.id) else {
        fail!(Input, "the program `{name}` is not one of this session's");
    };
    if let Some(&variable) = compiled.code.programs[program.index].assigns.first() {
        fail!(Graph, "`{name}` assigns {}, so it is no inference", compiled.graph.describe(variable));
    }
    let mut branches = false;
    compiled.graph.programs()[program.index].1.visit(&mut |step| branches |= matches!(step, Step::Test(_)));
    if branches {
        fail!(Graph, "`{name}` has an `if_else` or a `while_loop` step");
    }
    let transfers = [info.inputs(), info.outputs()]
        .map(|tensors| tensors.iter().map(|tensor| (tensor.name().into(), tensor.value)).collect());
    Ok(Inference { name, graph: compiled.graph.clone(), transfers })
}
