//! Weights that are tied by name.

use tilewright_compiler::{self as compiler, Initial, Role, SourceLocation, Type, Value};
use tilewright_runtime::{Result, fail};

use crate::Graph;

/// The ties of a graph, which take effect as modules are added.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ties(Vec<Tie>);

#[derive(Clone, Debug)]
struct Tie {
    alias: String,
    /// The name of the shared variable.
    source: String,
    location: SourceLocation,
    has_alias: bool,
    has_source: bool,
}

impl Graph {
    /// Makes the parameter `name` the same variable as `source`, whose name and first contents it then has.
    ///
    /// Call it before the module that has `name` is added. A weights file may hold the tensor under either name.
    #[track_caller]
    pub fn tie(&self, name: &str, source: &str) {
        self.id.record("tie", &[], |state, _| {
            let Ties(ties) = &mut state.ties;
            if state.graph.variable_named(name).is_some() {
                fail!(Graph, "`{name}` is a variable already: tie it before its module is added");
            }
            let source = ties.iter().find(|tie| tie.alias == source).map_or(source, |tie| &tie.source).to_string();
            if name == source || ties.iter().any(|tie| tie.alias == name || tie.source == name) {
                fail!(Graph, "`{name}` is tied already: tie every other name to one source");
            }
            let earlier = ties.iter().find(|tie| tie.source == source);
            let has_source = earlier.map_or(state.graph.variable_named(&source).is_some(), |tie| tie.has_source);
            ties.push(Tie { alias: name.into(), source, location: state.graph.location, has_alias: false, has_source });
            Ok(())
        });
    }
}

impl Ties {
    /// The variable of the parameter `name`. It is new, unless a tie has made it already.
    pub fn variable(&mut self, graph: &mut compiler::Graph, name: &str, ty: Type, initial: Initial) -> Result<Value> {
        let mut source = None;
        for tie in &mut self.0 {
            let is_alias = tie.alias == name && !std::mem::replace(&mut tie.has_alias, true);
            if is_alias || tie.source == name && !std::mem::replace(&mut tie.has_source, true) {
                graph.stored_names.aliases.insert(tie.alias.clone(), tie.source.clone());
                source = Some(tie.source.clone());
            }
        }
        let Some(shared) = source.as_deref().and_then(|source| graph.variable_named(source)) else {
            return graph.variable(source.as_deref().unwrap_or(name), ty, initial, Role::Weight);
        };
        if *graph.ty(shared) != ty {
            fail!(Graph, "it is {ty}, but is tied to a parameter that is {}", graph.ty(shared));
        }
        if source.as_deref() == Some(name) {
            graph.set_initial(shared, initial)?;
        }
        Ok(shared)
    }

    /// Fails if a tie names a parameter that no module has had.
    pub fn check(&self, graph: &compiler::Graph) -> Result {
        for Tie { alias, source, location, has_alias, has_source } in &self.0 {
            let missing = match (has_alias, has_source) {
                (true, true) => continue,
                (false, _) => alias,
                (_, false) => source,
            };
            let last = missing.rsplit('.').next().unwrap_or_default();
            let names = graph.variables(|role| role == Role::Weight).map(|value| graph.name(value));
            let alike =
                tilewright_session::listed(names.filter(|name| name != missing && name.ends_with(last)).take(8));
            fail!(Graph, "tie at {location}: no module has a parameter `{missing}`; similar names are: {alike}");
        }
        Ok(())
    }
}
