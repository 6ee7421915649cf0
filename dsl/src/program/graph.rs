//! The graph that a user builds.

use std::sync::{Arc, Mutex};

use tilewright_compiler::{self as compiler, Origin, Role, Type, Value};
use tilewright_runtime::{DefaultFloatMode, Element, Result};

use crate::layers::module::Scope;
use crate::shape::{AnyShape, NamedDim, Shape};
use crate::tensor::handle::{GraphId, State, lock};
use crate::tensor::init::Recipe;
use crate::{Compiled, DefaultModule, Init, Module, Options, Session, Tensor};

/// Tensors, layers and programs, before they are compiled.
///
/// No operation on a graph fails where it is written. The graph keeps the first error, with the line that caused
/// it, and [`compile`](Self::compile) returns that.
#[derive(Debug)]
pub struct Graph {
    pub(crate) id: GraphId,
    state: Arc<Mutex<State>>,
    /// Whether it only stands for the graph of this id, which outlives it or is gone.
    is_stand_in: bool,
}

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.is_stand_in {
            self.id.unregister();
        }
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        let state = Arc::default();
        Self { id: GraphId::register(&state), state, is_stand_in: false }
    }

    /// The graph for the time of [`GraphId::with_stand_in`].
    pub(crate) fn stand_in(id: GraphId, copy: &Arc<Mutex<State>>) -> Self {
        Self { id, state: copy.clone(), is_stand_in: true }
    }

    /// Gives a dimension that `dim!` declared its size, for the tensors and layers that are made from now on.
    pub fn bind<D: NamedDim>(&self, dim: D) {
        self.id.with(|state| state.sizes.bind(dim));
    }

    /// Makes the variables of `module`, with names that start with `name` and a dot. An empty name adds no prefix.
    #[track_caller]
    pub fn add<M: Module>(&self, name: &str, mut module: M) -> M {
        // Layers compute the bounds of their first weights here.
        let _mode = DefaultFloatMode::enter();
        module.__register(&Scope::new(self, name));
        module
    }

    /// Adds a module whose layers all have their default settings.
    #[track_caller]
    pub fn module<M: DefaultModule>(&self, name: &str) -> M {
        self.add(name, M::default_module())
    }

    /// A tensor that programs [`upload`](crate::upload).
    #[track_caller]
    pub fn input<T: Element, S: Shape>(&self, name: &str) -> Tensor<T, S> {
        self.leaf(Leaf::Input(name), None)
    }

    /// A tensor that keeps its contents between runs. Programs can [`assign`](Tensor::assign) it.
    #[track_caller]
    pub fn variable<T: Element, S: Shape>(&self, name: &str, init: impl Into<Init<T>>) -> Tensor<T, S> {
        self.leaf(Leaf::Weight(name, init.into().0), None)
    }

    /// As [`variable`](Self::variable), for what is not a weight, such as the state of a stream. Weights files leave it out.
    #[track_caller]
    pub fn state<T: Element, S: Shape>(&self, name: &str, init: impl Into<Init<T>>) -> Tensor<T, S> {
        self.leaf(Leaf::State(name, init.into().0), None)
    }

    /// A tensor that never changes.
    #[track_caller]
    pub fn constant<T: Element, S: Shape>(&self, init: impl Into<Init<T>>) -> Tensor<T, S> {
        self.leaf(Leaf::Constant(init.into().0), None)
    }

    /// As [`input`](Self::input), with a shape that is known only at run time.
    #[track_caller]
    pub fn input_with_shape<T: Element>(&self, name: &str, shape: &[usize]) -> Tensor<T, AnyShape> {
        self.leaf(Leaf::Input(name), Some(shape))
    }

    /// As [`variable`](Self::variable), with a shape that is known only at run time.
    #[track_caller]
    pub fn variable_with_shape<T: Element>(
        &self,
        name: &str,
        shape: &[usize],
        init: impl Into<Init<T>>,
    ) -> Tensor<T, AnyShape> {
        self.leaf(Leaf::Weight(name, init.into().0), Some(shape))
    }

    /// As [`constant`](Self::constant), with a shape that is known only at run time.
    #[track_caller]
    pub fn constant_with_shape<T: Element>(&self, shape: &[usize], init: impl Into<Init<T>>) -> Tensor<T, AnyShape> {
        self.leaf(Leaf::Constant(init.into().0), Some(shape))
    }

    /// The tensor has the sizes of `S`, unless `shape` gives them.
    #[track_caller]
    fn leaf<T: Element, S: Shape>(&self, leaf: Leaf<'_>, shape: Option<&[usize]>) -> Tensor<T, S> {
        let value = self.id.record(leaf.method(), &[], |state, _| {
            let shape = match shape {
                Some(shape) => shape.to_vec(),
                None => state.sizes.required::<S>()?,
            };
            leaf.add_to(&mut state.graph, Type { dtype: T::DTYPE, shape })
        });
        Tensor::new(self.id.handle(value))
    }

    /// Compiles every program with the default options, and starts a session.
    pub fn compile(&self) -> Result<Session> {
        self.compile_with(&Options::new())
    }

    /// Compiles every program, and starts a session. Each session of a graph has its own variables.
    pub fn compile_with(&self, options: &Options) -> Result<Session> {
        self.build(options)?.start()
    }

    /// Compiles every program without taking its memory or running it. The instruction set may be another CPU's.
    pub fn build(&self, options: &Options) -> Result<Compiled> {
        let graph = {
            let state = lock(&self.state);
            state.error.clone().map_or_else(|| state.ties.check(&state.graph).and(state.quantised.check()), Err)?;
            state.graph.clone()
        };
        Ok(Compiled { id: self.id, untyped: tilewright_session::Compiled::new(graph, options.clone())? })
    }
}

/// A tensor that no operation computes, with its name and its first contents.
enum Leaf<'a> {
    Input(&'a str),
    Weight(&'a str, Recipe),
    State(&'a str, Recipe),
    Constant(Recipe),
}

impl Leaf<'_> {
    /// The method of [`Graph`] that makes it, for messages.
    fn method(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Weight(..) => "variable",
            Self::State(..) => "state",
            Self::Constant(_) => "constant",
        }
    }

    fn add_to(self, graph: &mut compiler::Graph, ty: Type) -> Result<Value> {
        let shape = ty.shape.clone();
        match self {
            Self::Input(name) => graph.leaf(Some(name), ty, Origin::Input),
            Self::Weight(name, recipe) => graph.variable(name, ty, recipe.for_shape(&shape)?, Role::Weight),
            Self::State(name, recipe) => graph.leaf(Some(name), ty, Origin::Variable(recipe.for_shape(&shape)?)),
            Self::Constant(recipe) => graph.leaf(None, ty, Origin::Constant(recipe.for_shape(&shape)?)),
        }
    }
}
