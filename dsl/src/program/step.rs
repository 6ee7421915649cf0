//! Steps, and the programs that are made of them.

use std::{fmt, marker::PhantomData};

use tilewright_compiler as compiler;
use tilewright_runtime::{Element, Float, fail};
use tilewright_session as untyped;

use crate::shape::{NamedDim, Shape, check::Probe, dim::Sizes};
use crate::tensor::handle::{GraphId, Handle};
use crate::{Fetch, Gradients, Graph, Module, Tensor, Tensors};

/// Part of a program: an upload, a download, some computation, or a sequence or repetition of steps.
#[derive(Clone, Debug)]
#[must_use = "a step runs only as part of a program"]
pub struct Step(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Sequence(Vec<Step>),
    Repeat(usize, Box<Step>),
    Block(GraphId, usize),
    Upload(Handle),
    Download(Handle),
    If { condition: Handle, then: Box<Step>, otherwise: Box<Step> },
    While(Handle, Box<Step>),
    Labelled(String, Box<Step>),
    Program(GraphId, usize),
}

/// Fills an input with what [`Session::write`](crate::Session::write) last gave for it.
pub fn upload<T: Element, S: Shape>(input: Tensor<T, S>) -> Step {
    Step(Kind::Upload(input.handle))
}

/// Copies a tensor out, for [`Session::read`](crate::Session::read).
pub fn download<T: Element, S: Shape>(tensor: Tensor<T, S>) -> Step {
    Step(Kind::Download(tensor.handle))
}

/// Runs `step` so many times.
pub fn repeat(count: usize, step: Step) -> Step {
    Step(Kind::Repeat(count, Box::new(step)))
}

/// Runs `then` if `condition`, which has one element, is true, and else `otherwise`.
pub fn if_else(condition: Tensor<bool, impl Shape>, then: Step, otherwise: Step) -> Step {
    Step(Kind::If { condition: condition.handle, then: Box::new(then), otherwise: Box::new(otherwise) })
}

/// Runs `body` for as long as `condition`, which has one element, is true.
///
/// A condition that was made outside any step is computed again before each test.
pub fn while_loop(condition: Tensor<bool, impl Shape>, body: Step) -> Step {
    Step(Kind::While(condition.handle, Box::new(body)))
}

/// Runs a whole program, with its uploads and downloads, as a step of another. It is compiled only once.
pub fn call<In, Out>(program: &Program<In, Out>) -> Step {
    Step(Kind::Program(program.graph, program.untyped.index()))
}

impl Step {
    /// Runs steps in order. `sequence![a, b]` is the short form.
    pub fn sequence(steps: impl IntoIterator<Item = Self>) -> Self {
        Self(Kind::Sequence(steps.into_iter().collect()))
    }

    /// The same step, whose time a [`Profile`](crate::Profile) also counts under `label`.
    pub fn label(self, label: &str) -> Self {
        Self(Kind::Labelled(label.into(), Box::new(self)))
    }

    /// Replaces handles by values of `graph`, and calls by the bodies of `programs`, which are the graph's so far.
    fn resolve(
        &self,
        graph: GraphId,
        programs: &[(String, compiler::Step)],
    ) -> tilewright_runtime::Result<compiler::Step> {
        let inner = |step: &Self| step.resolve(graph, programs);
        let test = |test: Handle| test.value_in(graph).map(compiler::Step::Test);
        Ok(match self.0 {
            Kind::Sequence(ref steps) => compiler::Step::Sequence(steps.iter().map(inner).collect::<Result<_, _>>()?),
            Kind::Repeat(count, ref body) => compiler::Step::Repeat(count, Box::new(inner(body)?)),
            Kind::If { condition, ref then, ref otherwise } => {
                compiler::Step::If(Box::new([test(condition)?, inner(then)?, inner(otherwise)?]))
            }
            Kind::While(condition, ref body) => compiler::Step::While(Box::new([test(condition)?, inner(body)?])),
            Kind::Labelled(ref label, ref body) => compiler::Step::Labelled(label.clone(), Box::new(inner(body)?)),
            Kind::Program(owner, index) if owner == graph && index < programs.len() => programs[index].1.clone(),
            Kind::Block(owner, block) if owner == graph => compiler::Step::Block(block),
            Kind::Block(..) | Kind::Program(..) => fail!(Graph, "one of its steps belongs to another graph"),
            Kind::Upload(handle) => compiler::Step::Upload(handle.value_in(graph)?),
            Kind::Download(handle) => compiler::Step::Download(handle.value_in(graph)?, handle.value_in(graph)?),
        })
    }
}

/// Something that a session can run. `In` and `Out` are the tensors that a run takes from the host and gives back.
pub struct Program<In = (), Out = ()> {
    pub(crate) graph: GraphId,
    pub(crate) untyped: untyped::Program,
    tensors: PhantomData<fn(In) -> Out>,
}

impl<In, Out> Program<In, Out> {
    pub(crate) fn new(graph: GraphId, untyped: untyped::Program) -> Self {
        Self { graph, untyped, tensors: PhantomData }
    }
}

impl<In: Tensors, Out: Tensors> Program<In, Out> {
    /// The tensors that it uploads, to be connected to [`Streams`](crate::Streams).
    pub fn inputs(&self) -> In {
        self.graph.tensors(self.untyped.inputs().iter().copied())
    }

    /// The tensors that it downloads.
    pub fn outputs(&self) -> Out {
        self.graph.tensors(self.untyped.outputs().iter().copied())
    }
}

impl<In, Out> Clone for Program<In, Out> {
    fn clone(&self) -> Self {
        Self { untyped: self.untyped.clone(), ..*self }
    }
}

impl<In, Out> fmt::Debug for Program<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.untyped.name()).finish()
    }
}

/// A step that is being built. Dropping it ends the step, even if the user's closure panics.
pub(crate) struct OpenStep {
    graph: GraphId,
    /// The graph whose step this thread was building before.
    outer_scope: GraphId,
    /// `None` if the graph has failed, so that no block was opened.
    outer: Option<OuterState>,
}

/// What a step may change in its graph, to be restored when it ends.
struct OuterState {
    sizes: Sizes,
    label: &'static str,
}

impl Drop for OpenStep {
    fn drop(&mut self) {
        self.outer_scope.enter();
        if let Some(outer) = self.outer.take() {
            self.graph.with(|state| {
                state.graph.close_block();
                state.sizes = outer.sizes;
                state.graph.step = outer.label;
            });
        }
    }
}

impl GraphId {
    /// Starts a step. It collects the operations that are recorded until the [`OpenStep`] is dropped.
    #[track_caller]
    pub(crate) fn open(self, label: &'static str) -> (OpenStep, Step) {
        let opened = self.record(label, &[], |state, _| {
            let block = state.graph.open_block()?;
            let outer = OuterState { sizes: state.sizes.clone(), label: state.graph.step };
            state.graph.step = label;
            Ok((block, outer))
        });
        let (block, outer) = opened.unzip();
        (OpenStep { graph: self, outer_scope: self.enter(), outer }, Step(Kind::Block(self, block.unwrap_or(0))))
    }
}

impl Graph {
    /// The result of `build`, and the step that computes it.
    #[track_caller]
    pub fn fwd<R>(&self, build: impl FnOnce() -> R) -> (R, Step) {
        self.step("fwd", build)
    }

    /// The gradients of `output` for `module`, given the gradient `seed` of `output`, and the step that computes them.
    #[track_caller]
    pub fn bwd<T: Float, S: Shape>(
        &self,
        output: Tensor<T, S>,
        seed: Tensor<T, S>,
        module: impl Module,
    ) -> (Gradients, Step) {
        let (_open, step) = self.id.open("bwd");
        (output.backward_with(seed, module), step)
    }

    /// The step that makes the assignments of `build`, such as an optimiser's.
    #[track_caller]
    pub fn update(&self, build: impl FnOnce()) -> Step {
        self.step("update", build).1
    }

    /// Adds a program that is composed by hand. It takes and gives data through the session's `write` and `read`.
    #[track_caller]
    pub fn program(&self, name: &str, body: Step) -> Program {
        Program::new(self.id, self.add_program(name, &body, &[], &[]))
    }

    /// As [`fwd`](Self::fwd), for a step that listings and profiles call `label`.
    #[track_caller]
    pub fn step<R>(&self, label: &'static str, build: impl FnOnce() -> R) -> (R, Step) {
        let (_open, step) = self.id.open(label);
        (build(), step)
    }

    #[track_caller]
    fn add_program(&self, name: &str, body: &Step, inputs: &[Handle], outputs: &[Handle]) -> untyped::Program {
        let body = body.resolve(self.id, &self.id.with(|state| state.graph.programs().to_vec()).unwrap_or_default());
        let index =
            self.id.record(&format!("the program `{name}`"), &[], |state, _| state.graph.add_program(name, body?));
        let [inputs, outputs] =
            [inputs, outputs].map(|handles| handles.iter().flat_map(|handle| handle.value_in(self.id)).collect());
        untyped::Program::new(name, index.unwrap_or(usize::MAX), inputs, outputs)
    }
}

/// Makes the arguments of a `#[program]`, for the code that the macro writes.
#[derive(Clone, Copy)]
pub struct Tracer<'a>(&'a Graph);

impl Tracer<'_> {
    /// The input of this name.
    #[track_caller]
    pub fn argument<T: Element, S: Shape>(self, name: &str) -> Tensor<T, S> {
        self.0.input(name)
    }
}

/// Adds the program of a `#[program]` function. `body` returns the inputs to upload and the outputs to download.
#[track_caller]
pub fn program<In: Fetch, Out: Fetch>(
    graph: &Graph,
    name: &str,
    body: impl FnOnce(Tracer<'_>) -> (In, Out),
) -> Program<In, Out> {
    let ((inputs, outputs), block) = graph.step("fwd", || body(Tracer(graph)));
    let inputs = inputs.handles();
    let outputs = outputs.handles();
    let uploads = inputs.iter().map(|&input| Step(Kind::Upload(input)));
    let downloads = outputs.iter().map(|&output| Step(Kind::Download(output)));
    let body = Step::sequence(uploads.chain([block]).chain(downloads));
    Program::new(graph.id, graph.add_program(name, &body, &inputs, &outputs))
}

/// Binds an argument of a `#[program]` that is a dimension.
pub trait BindDim {
    /// Binds it until the program ends.
    fn bind_if_dim(&self, tracer: Tracer<'_>);
}

impl<D: NamedDim> BindDim for Probe<'_, D> {
    fn bind_if_dim(&self, tracer: Tracer<'_>) {
        tracer.0.bind(*self.0);
    }
}

/// The fallback that method resolution finds for an argument that is not a dimension.
pub trait BindNothing {
    /// Does nothing.
    fn bind_if_dim(&self, _: Tracer<'_>) {}
}

impl<X> BindNothing for &Probe<'_, X> {}
