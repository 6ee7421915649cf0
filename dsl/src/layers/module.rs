//! Modules: values that hold parameters.

use std::{fmt, marker::PhantomData};

use tilewright_compiler::{Initial, SourceLocation, StoredNames, Type, Value};
use tilewright_runtime::{DType, Element, Result};

use super::quantised::variables_of;
use crate::shape::{Shape, dim::Sizes};
use crate::tensor::handle::{Handle, State};
use crate::tensor::init::Recipe;
use crate::tensor::nested::tuples;
use crate::{Graph, Init, Tensor};

/// A value that holds parameters. Derive it for a struct of modules; there is no other way to implement it.
///
/// Layers and [`Parameter`]s are modules, and so are tuples, arrays, `Vec`s, `Box`es and `Option`s of modules. For
/// [`Tensor::backward`], so are tensors and references to modules.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a module",
    note = "derive `Module` for it, or mark the field with `#[module(skip)]`"
)]
pub trait Module: Sized {
    #[doc(hidden)]
    fn __register(&mut self, scope: &Scope<'_>);
    #[doc(hidden)]
    fn __parameters(&self, list: &mut ParameterList);
}

/// A module that needs no settings, so that [`Graph::module`] can make it. `derive(Module)` gives it where it can.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no default settings",
    note = "build the value yourself, and pass it to `graph.add(name, value)`"
)]
pub trait DefaultModule: Module {
    /// The module, not yet in any graph.
    fn default_module() -> Self;
}

/// A graph, and the name of the module that is being added to it.
pub struct Scope<'a> {
    graph: &'a Graph,
    name: String,
    location: SourceLocation,
}

impl<'a> Scope<'a> {
    #[track_caller]
    pub(crate) fn new(graph: &'a Graph, name: &str) -> Self {
        Self { graph, name: name.into(), location: SourceLocation::caller() }
    }

    fn path(&self, name: &str) -> String {
        [&self.name, name].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".")
    }

    pub(crate) fn within(&self, name: &str) -> Self {
        Self { name: self.path(name), ..*self }
    }

    /// Registers a field.
    pub fn child(&self, name: &str, module: &mut impl Module) {
        module.__register(&self.within(name));
    }

    /// Makes an `f32` variable, unless `handle` is one already. That lets two modules share a layer.
    pub(crate) fn variable(
        &self,
        name: &str,
        handle: &mut Handle,
        describe: impl FnOnce(&Sizes) -> Result<(Vec<usize>, Initial)>,
    ) {
        self.variable_of(DType::F32, name, handle, describe);
    }

    /// As [`Self::variable`], for weights with a row for each output, which may be quantised.
    pub(crate) fn matrix(
        &self,
        name: &str,
        handle: &mut Handle,
        describe: impl FnOnce(&Sizes) -> Result<(Vec<usize>, Initial)>,
    ) {
        self.make(name, handle, |State { graph, sizes, ties, quantised, .. }, name| {
            describe(sizes).and_then(|(shape, initial)| quantised.weights(graph, ties, name, shape, initial))
        });
    }

    pub(crate) fn variable_of(
        &self,
        dtype: DType,
        name: &str,
        handle: &mut Handle,
        describe: impl FnOnce(&Sizes) -> Result<(Vec<usize>, Initial)>,
    ) {
        self.make(name, handle, |State { graph, sizes, ties, .. }, name| {
            describe(sizes).and_then(|(shape, initial)| ties.variable(graph, name, Type { dtype, shape }, initial))
        });
    }

    /// Gives `handle` what `build` makes under its full name, unless it has a tensor already.
    fn make(&self, name: &str, handle: &mut Handle, build: impl FnOnce(&mut State, &str) -> Result<Value>) {
        if *handle != Handle::UNATTACHED {
            return self.add_alias(name, *handle);
        }
        let name = self.path(name);
        let value = self.graph.id.with(|state| {
            state.graph.location = self.location;
            match build(state, &name) {
                Ok(value) => Some(value),
                Err(error) => {
                    state.error.get_or_insert(error.about(format_args!("`{name}` at {}", self.location)));
                    None
                }
            }
        });
        *handle = self.graph.id.handle(value.flatten());
    }

    /// Remembers that a shared layer's variable also goes by `name`, for the weights files.
    fn add_alias(&self, name: &str, handle: Handle) {
        let alias = self.path(name);
        let target = handle.inspect(|graph, value| graph.name(variables_of(graph, value)[0]).to_string());
        if let Some(target) = target.filter(|target| handle.graph == self.graph.id && *target != alias) {
            self.graph.id.with(|state| _ = state.graph.stored_names.aliases.entry(alias).or_insert(target));
        }
    }

    /// Makes a weight of type `ty`, unless `handle` is one already. `name` is its name within the module.
    pub fn add_weight(&self, name: &str, handle: &mut Handle, ty: &Type, initial: impl FnOnce() -> Initial) {
        self.variable_of(ty.dtype, name, handle, |_| Ok((ty.shape.clone(), initial())));
    }

    /// Tells the graph under which other names files may hold the module's weights. All are names within the module.
    pub fn add_stored_names(&self, names: &StoredNames) {
        let both = |(first, second): (&String, &String)| (self.path(first), self.path(second));
        self.graph.id.with(|state| {
            let all = &mut state.graph.stored_names;
            all.aliases.extend(names.aliases.iter().map(both));
            all.split_from.extend(names.split_from.iter().map(both));
            all.once_learnt.extend(names.once_learnt.iter().map(|name| self.path(name)));
        });
    }
}

/// The variables of a module.
#[derive(Default)]
pub struct ParameterList {
    /// The distinct tensors that gradients are taken for.
    pub(crate) trainable: Vec<Handle>,
    /// Those and the others, such as running statistics, in the order of the fields.
    pub(crate) all: Vec<Handle>,
}

impl ParameterList {
    pub(crate) fn of(module: impl Module) -> Self {
        let mut list = Self::default();
        list.add(&module);
        list
    }

    /// Adds those of a field.
    pub fn add(&mut self, module: &impl Module) {
        module.__parameters(self);
    }

    /// Adds a variable that gets no gradient.
    pub fn other(&mut self, handle: Handle) {
        if !self.all.contains(&handle) {
            self.all.push(handle);
        }
    }

    /// Adds the variables of what [`Scope::matrix`] has made. Narrow ones get no gradient.
    pub(crate) fn matrix(&mut self, weights: Handle) {
        match weights.inspect(variables_of).as_deref() {
            None => self.push(weights),
            Some(&[floats]) if weights.inspect(|graph, _| graph.dtype(floats)) == Some(DType::F32) => {
                self.push(weights.graph.handle(Some(floats)))
            }
            Some(stored) => stored.iter().for_each(|&variable| self.other(weights.graph.handle(Some(variable)))),
        }
    }

    /// Adds a tensor that gets a gradient, unless it is listed already.
    pub fn push(&mut self, handle: Handle) {
        if !self.trainable.contains(&handle) {
            self.trainable.push(handle);
        }
        self.other(handle);
    }
}

/// An `f32` tensor that learns, as a field of a module of your own.
pub struct Parameter<S> {
    initial: Recipe,
    handle: Handle,
    shape: PhantomData<fn() -> S>,
}

impl<S: Shape> Parameter<S> {
    /// A parameter that is not yet in any graph.
    pub fn new(init: impl Into<Init<f32>>) -> Self {
        Self { initial: init.into().0, handle: Handle::UNATTACHED, shape: PhantomData }
    }

    /// Its variable.
    pub fn tensor(&self) -> Tensor<f32, S> {
        Tensor::new(self.handle)
    }
}

impl<S> Clone for Parameter<S> {
    fn clone(&self) -> Self {
        Self { initial: self.initial.clone(), ..*self }
    }
}

impl<S: Shape> fmt::Debug for Parameter<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Parameter").field(&self.tensor()).finish()
    }
}

impl<S: Shape> Module for Parameter<S> {
    fn __register(&mut self, scope: &Scope<'_>) {
        scope.variable("", &mut self.handle, |sizes| {
            let shape = sizes.required::<S>()?;
            self.initial.clone().for_shape(&shape).map(|initial| (shape, initial))
        });
    }

    fn __parameters(&self, list: &mut ParameterList) {
        list.push(self.handle);
    }
}

/// A module that gets no gradients of its own, and so does not learn. Gradients still pass through it.
#[derive(Clone, Debug)]
pub struct Frozen<M>(M);

impl<M: Module> Frozen<M> {
    /// Freezes `module`.
    pub fn new(module: M) -> Self {
        Self(module)
    }
}

impl<M> std::ops::Deref for Frozen<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.0
    }
}

impl<M: Module> Module for Frozen<M> {
    fn __register(&mut self, scope: &Scope<'_>) {
        self.0.__register(scope);
    }

    fn __parameters(&self, list: &mut ParameterList) {
        ParameterList::of(&self.0).all.into_iter().for_each(|handle| list.other(handle));
    }
}

impl<M: DefaultModule> DefaultModule for Frozen<M> {
    fn default_module() -> Self {
        Self(M::default_module())
    }
}

impl<T: Element, S: Shape> Module for Tensor<T, S> {
    fn __register(&mut self, _: &Scope<'_>) {}

    fn __parameters(&self, list: &mut ParameterList) {
        if T::DTYPE.is_float() {
            list.push(self.handle);
        } else {
            list.other(self.handle);
        }
    }
}

impl<M: Module> Module for &M {
    fn __register(&mut self, _: &Scope<'_>) {}

    fn __parameters(&self, list: &mut ParameterList) {
        list.add(*self);
    }
}

impl<M: Module> Module for Box<M> {
    fn __register(&mut self, scope: &Scope<'_>) {
        M::__register(self, scope);
    }

    fn __parameters(&self, list: &mut ParameterList) {
        M::__parameters(self, list);
    }
}

impl<M: DefaultModule> DefaultModule for Box<M> {
    fn default_module() -> Self {
        Self::new(M::default_module())
    }
}

impl<M: Module> Module for Option<M> {
    fn __register(&mut self, scope: &Scope<'_>) {
        if let Some(module) = self {
            module.__register(scope);
        }
    }

    fn __parameters(&self, list: &mut ParameterList) {
        if let Some(module) = self {
            list.add(module);
        }
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $sequence:ty),*) => {$(
        impl<M: Module, $($generics)*> Module for $sequence {
            fn __register(&mut self, scope: &Scope<'_>) {
                self.iter_mut().enumerate().for_each(|(index, module)| scope.child(&index.to_string(), module));
            }

            fn __parameters(&self, list: &mut ParameterList) {
                self.iter().for_each(|module| list.add(module));
            }
        }
    )*};
}
sequences!([] Vec<M>, [const N: usize] [M; N]);

impl<M: DefaultModule, const N: usize> DefaultModule for [M; N] {
    fn default_module() -> Self {
        std::array::from_fn(|_| M::default_module())
    }
}

macro_rules! tuple_modules {
    ($($name:ident $unused:ident $index:tt)*) => {
        impl<$($name: Module),*> Module for ($($name,)*) {
            fn __register(&mut self, scope: &Scope<'_>) {
                $(scope.child(stringify!($index), &mut self.$index);)*
            }

            fn __parameters(&self, list: &mut ParameterList) {
                $(list.add(&self.$index);)*
            }
        }

        impl<$($name: DefaultModule),*> DefaultModule for ($($name,)*) {
            fn default_module() -> Self {
                ($($name::default_module(),)*)
            }
        }
    };
}
tuples!(tuple_modules);
