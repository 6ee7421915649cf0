//! Functions: those that are compiled once for many call sites, and those of the host.

use std::{fmt, marker::PhantomData};

use tilewright_compiler::{Initial, Role, Value};
use tilewright_runtime::Result;

use crate::tensor::handle::{GraphId, Handle};
use crate::tensor::nested::Declared;
use crate::{Graph, Step, Tensors};

/// A body that is compiled once, whatever the number of its call sites. No gradient passes through a call.
#[must_use = "a function runs only where it is called"]
pub struct Function<In, Out> {
    graph: GraphId,
    arguments: Vec<Handle>,
    results: Vec<Handle>,
    body: Step,
    tensors: PhantomData<fn(In) -> Out>,
}

impl Graph {
    /// The function that `body` builds. It may assign variables and take gradients.
    #[track_caller]
    pub fn function<In: Tensors, Out: Tensors>(
        &self,
        name: &'static str,
        body: impl FnOnce(In) -> Out,
    ) -> Function<In, Out> {
        let arguments = self.id.record(name, &[], |state, _| {
            let owner = state.graph.unused_name(name, "argument.0");
            let argument = |(index, declared): (usize, &Declared)| {
                state.graph.variable(
                    &format!("{owner}.argument.{index}"),
                    declared.ty(&state.sizes)?,
                    Initial::Zeros,
                    Role::Argument,
                )
            };
            In::declared().iter().enumerate().map(argument).collect::<Result<Vec<_>>>()
        });
        let arguments: In = self.id.tensors(arguments.unwrap_or_default());
        let handles = arguments.handles();
        let (results, body) = self.step(name, || body(arguments).handles());
        Function { graph: self.id, arguments: handles, results, body, tensors: PhantomData }
    }
}

impl<In: Tensors, Out: Tensors> Function<In, Out> {
    /// The results for `arguments`, and the step that computes them. Later calls leave them as they are.
    #[track_caller]
    pub fn call(&self, arguments: In) -> (Out, Step) {
        let graph = self.graph;
        let given = arguments.handles();
        // A call is three steps: one assigns the arguments, the shared body runs, and one copies the results out.
        let (open, passing) = graph.open("call");
        let given = graph.record("call", &[&self.arguments[..], &given].concat(), |state, values| {
            let (targets, given) = values.split_at(self.arguments.len());
            // The last step must not compute an argument again, from variables that the body has changed.
            let given: Vec<Value> = given.iter().map(|&value| state.graph.adopt(value)).collect();
            targets
                .iter()
                .zip(&given)
                .try_for_each(|(&target, &value)| state.graph.assign(target, value))
                .map(|()| given)
        });
        drop(open);
        let (_open, returning) = graph.open("call");
        let results = graph.record("call", &self.results, |state, results| {
            results
                .iter()
                .map(|&result| state.graph.returned(result, given.as_deref().unwrap_or_default()))
                .collect::<Result<Vec<_>>>()
        });
        (graph.tensors(results.unwrap_or_default()), Step::sequence([passing, self.body.clone(), returning]))
    }
}

impl<In, Out> Clone for Function<In, Out> {
    fn clone(&self) -> Self {
        Self { arguments: self.arguments.clone(), results: self.results.clone(), body: self.body.clone(), ..*self }
    }
}

impl<In, Out> fmt::Debug for Function<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("body", &self.body).finish_non_exhaustive()
    }
}

/// The name and the types of a function of the host. [`Streams::function`](crate::Streams::function) gives it its code.
pub struct HostFunction<In, Out> {
    pub(crate) name: String,
    tensors: PhantomData<fn(In) -> Out>,
}

impl<In: Tensors, Out: Tensors> HostFunction<In, Out> {
    /// The function of this name.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), tensors: PhantomData }
    }

    /// Calls it at this point of a step, on the thread that runs the program. It has no gradient.
    #[track_caller]
    pub fn call(&self, arguments: In) -> Out {
        let handles = arguments.handles();
        let graph = GraphId::of(&handles);
        let results = graph.record(&self.name, &handles, |state, values| {
            let types = Out::declared().iter().map(|declared| declared.ty(&state.sizes)).collect::<Result<_>>()?;
            state.graph.host_call(&self.name, values, types)
        });
        graph.tensors(results.unwrap_or_default())
    }
}

impl<In, Out> Clone for HostFunction<In, Out> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), ..*self }
    }
}

impl<In, Out> fmt::Debug for HostFunction<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostFunction").field(&self.name).finish()
    }
}
