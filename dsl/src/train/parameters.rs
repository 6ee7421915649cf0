//! The tensors of a module, by name.

use tilewright_codelets::expr::{Binary, Op};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{Result, fail};

use crate::layers::module::{ParameterList, Scope};
use crate::shape::AnyShape;
use crate::tensor::handle::{GraphId, Handle};
use crate::{Graph, Init, Module, Operand, Tensor};

/// The tensors of a module, with the names that they have in its graph.
///
/// It is a module itself, so a selection can go wherever a whole module can: to [`Tensor::backward`], to a
/// [`Group`](crate::optimisers::Group), or to [`Gradients::split`](crate::Gradients::split).
#[derive(Clone, Debug)]
pub struct Parameters(Vec<Entry>);

#[derive(Clone, Debug)]
struct Entry {
    name: String,
    shape: Vec<usize>,
    handle: Handle,
    learns: bool,
}

impl Parameters {
    /// Those of a module that has been added to a graph, in the order of its fields. A tied weight comes once.
    #[track_caller]
    pub fn of(module: impl Module) -> Self {
        let list = ParameterList::of(module);
        let entries = GraphId::of(&list.all).record("Parameters::of", &list.all, |state, values| {
            let entry = |(&handle, &value): (&Handle, &Value)| Entry {
                name: state.graph.name(value).into(),
                shape: state.graph.shape(value).to_vec(),
                handle,
                learns: list.trainable.contains(&handle),
            };
            Ok(list.all.iter().zip(values).map(entry).collect())
        });
        // The next operation on them then reports a module that is in no graph.
        let unknown = |&handle: &Handle| Entry { name: String::new(), shape: Vec::new(), handle, learns: true };
        Self(entries.unwrap_or_else(|| list.all.iter().map(unknown).collect()))
    }

    /// Each tensor that learns, with its name. That leaves out running statistics, and what is [`Frozen`](crate::Frozen).
    pub fn iter(&self) -> impl Iterator<Item = (&str, Tensor<f32, AnyShape>)> {
        self.0.iter().filter(|entry| entry.learns).map(|entry| (entry.name.as_str(), Tensor::as_f32(entry.handle)))
    }

    /// The tensor of this name, whether it learns or not.
    pub fn get(&self, name: &str) -> Option<Tensor<f32, AnyShape>> {
        self.0.iter().find(|entry| entry.name == name).map(|entry| Tensor::as_f32(entry.handle))
    }

    /// Keeps the tensors whose name and shape pass `test`.
    #[must_use]
    pub fn filter(mut self, mut test: impl FnMut(&str, &[usize]) -> bool) -> Self {
        self.0.retain(|entry| test(&entry.name, &entry.shape));
        self
    }

    /// Assigns each tensor the one in its place in `source`, running statistics included.
    #[track_caller]
    pub fn copy_from(&self, source: impl Module) {
        self.pair_with("copy_from", source, &[], |graph, [target, source], _| {
            let copy = graph.detach(source)?;
            graph.assign(target, copy)
        });
    }

    /// Moves each tensor by `share` of the way to the one in its place in `source`, for a moving average. `share` is a
    /// number or a scalar tensor. Running statistics move too, and counts are copied.
    #[track_caller]
    pub fn move_towards(&self, source: impl Module, share: impl Operand<f32, (), Shape = ()>) {
        let graph = GraphId::of(&Vec::from_iter(self.0.iter().map(|entry| entry.handle)));
        self.pair_with("move_towards", source, &[graph.scalar(share).handle], |graph, [target, source], share| {
            if !graph.dtype(target).is_float() || graph.dtype(target).is_wide() {
                return graph.assign(target, source);
            }
            graph.update(&[target], &[target, source, share[0]], |builder, x| {
                let distance = builder.binary(Binary::Sub, x[1], x[0]);
                let moved = builder.push(Op::MulAdd, &[distance, x[2], x[0]]);
                vec![builder.push(Op::Detach, &[moved])]
            })
        });
    }

    /// Calls `update` with each tensor and its counterpart in `source`, and with the values of `others`.
    #[track_caller]
    fn pair_with(
        &self,
        name: &str,
        source: impl Module,
        others: &[Handle],
        update: impl Fn(&mut compiler::Graph, [Value; 2], &[Value]) -> Result,
    ) {
        let own = self.0.iter().map(|entry| entry.handle);
        let handles = Vec::from_iter(others.iter().copied().chain(own).chain(ParameterList::of(source).all));
        GraphId::of(&handles).record(name, &handles, |state, values| {
            let graph = &mut state.graph;
            let (others, rest) = values.split_at(others.len());
            let (targets, sources) = rest.split_at(self.0.len());
            if targets.len() != sources.len() {
                fail!(Graph, "the module has {} tensors, but its source has {}", targets.len(), sources.len());
            }
            for (&target, &source) in targets.iter().zip(sources) {
                if graph.ty(target) != graph.ty(source) {
                    let [target, source] =
                        [target, source].map(|own| format!("{} is {}", graph.describe(own), graph.ty(own)));
                    fail!(Graph, "{target}, but its source {source}");
                }
                update(graph, [target, source], others)?;
            }
            Ok(())
        });
    }
}

impl Module for Parameters {
    fn __register(&mut self, _: &Scope<'_>) {}

    fn __parameters(&self, list: &mut ParameterList) {
        for entry in &self.0 {
            if entry.learns { list.push(entry.handle) } else { list.other(entry.handle) }
        }
    }
}

/// First contents.
impl Graph {
    /// Replaces the first contents of a parameter, or of all that learn in a module.
    #[track_caller]
    pub fn initialise(&self, module: impl Module, init: impl Into<Init<f32>>) {
        let init = init.into();
        self.initialise_by(module, |_, _| Some(init.clone()));
    }

    /// Gives each parameter that learns the first contents that `rule` picks for its name and shape, if it picks any.
    #[track_caller]
    pub fn initialise_by(&self, module: impl Module, mut rule: impl FnMut(&str, &[usize]) -> Option<Init<f32>>) {
        let list = ParameterList::of(module);
        let described = self.id.record("initialise", &list.trainable, |state, values| {
            if values.is_empty() {
                fail!(Graph, "nothing in the module learns: for a frozen one, pass `&*module`");
            }
            let graph = &state.graph;
            Ok(Vec::from_iter(values.iter().map(|&value| (graph.name(value).to_string(), graph.shape(value).to_vec()))))
        });
        for (handle, (name, shape)) in list.trainable.into_iter().zip(described.unwrap_or_default()) {
            let Some(init) = rule(&name, &shape) else { continue };
            self.id.record(&format!("initialise `{name}`"), &[handle], |state, values| {
                state.graph.set_initial(values[0], init.0.for_shape(&shape)?)
            });
        }
    }
}
