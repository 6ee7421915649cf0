//! A model as a module of a typed graph.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use tilewright_compiler::{self as compiler, Initial, Origin, Type, Value, simplify};
use tilewright_dsl::interop::{self, Handle, ParameterList, Scope};
use tilewright_dsl::shape::Shape;
use tilewright_dsl::{Module, Session, Tensor, Tensors};
use tilewright_runtime::{DType, Element, Float, Result, fail};

use crate::import::{self, Item, Settings, listed};
use crate::model::is_float;
use crate::tensor::{self, Data};
use crate::{Model, merged, proto};

/// A model as a [`Module`]. Its weights become `f32` variables, with the model's names.
#[derive(Clone)]
pub struct Network {
    model: Model,
    /// One for each initializer that holds floats.
    weights: Vec<Weight>,
    precision: DType,
    checks_sizes: bool,
    rewrites: bool,
}

#[derive(Clone)]
struct Weight {
    /// Its position among the initializers.
    index: usize,
    data: Data,
    handle: Handle,
    learns: bool,
}

impl Weight {
    /// A scalar is a constant unless it learns, since it is far more often a setting than a weight.
    fn is_variable(&self) -> bool {
        self.learns || !self.data.ty.shape.is_empty()
    }
}

impl Model {
    /// The model as a module, for [`Graph::add`](tilewright_dsl::Graph::add). All its [`weights`](Self::weights) learn,
    /// except the statistics of norms, the scales of quantised tensors, and what the model marks as PyTorch's buffers.
    pub fn network(&self) -> Result<Network> {
        let fixed = self.fixed_by_default();
        let weight = |(index, tensor): (usize, &proto::Tensor)| {
            let learns = !tensor.dims.is_empty() && !fixed.contains(&*tensor.name);
            Ok(Weight { index, data: Data::of(tensor)?.converted(DType::F32)?, handle: Handle::UNATTACHED, learns })
        };
        let floats = self.graph().initializers.iter().enumerate().filter(|(_, tensor)| is_float(tensor));
        Ok(Network {
            model: self.clone(),
            weights: floats.map(weight).collect::<Result<_>>()?,
            precision: DType::F32,
            checks_sizes: true,
            rewrites: true,
        })
    }

    fn fixed_by_default(&self) -> HashSet<&str> {
        let mut fixed = statistics(self.graph());
        fixed.extend(merged::constants(&self.proto));
        fixed
    }
}

/// The names of the norms' statistics and of the quantisation scales, and of the tensors that those are views or casts of.
fn statistics(graph: &proto::Graph) -> HashSet<&str> {
    let nodes = merged::nested_nodes(graph);
    let first = |node: &proto::Node| match &*node.op {
        "BatchNormalization" => 3,
        "QuantizeLinear" | "DequantizeLinear" => 1,
        _ => usize::MAX,
    };
    let mut sources = HashMap::new();
    for node in &nodes {
        if matches!(&*node.op, "Cast" | "CastLike" | "Identity" | "Reshape" | "Squeeze" | "Unsqueeze") {
            sources.extend(node.outputs.first().map(String::as_str).zip(node.inputs.first().map(String::as_str)));
        }
    }
    // A batch norm that is spelled out in arithmetic, as frozen ones are, still has PyTorch's names.
    let names = graph.initializers.iter().map(|tensor| &*tensor.name);
    let mut pending: Vec<&str> =
        names.filter(|name| name.ends_with("running_mean") || name.ends_with("running_var")).collect();
    pending.extend(nodes.iter().flat_map(|node| node.inputs.iter().skip(first(node))).map(String::as_str));
    let mut statistics = HashSet::new();
    while let Some(name) = pending.pop() {
        if statistics.insert(name) {
            pending.extend(sources.get(name));
        }
    }
    statistics
}

impl Network {
    /// Sets which initializers learn, by name. It is asked of scalars too, but never of statistics and scales.
    ///
    /// A scalar that is to learn must be chosen before the module is added to a graph.
    #[must_use]
    pub fn learning(mut self, learns: impl Fn(&str) -> bool) -> Self {
        let graph = self.model.graph();
        let fixed = statistics(self.model.graph());
        for weight in &mut self.weights {
            let name = &*graph.initializers[weight.index].name;
            weight.learns = !fixed.contains(name) && learns(name);
        }
        self
    }

    /// As [`Inference::precision`](crate::Inference::precision).
    #[must_use]
    pub fn precision<T: Float>(self) -> Self {
        Self { precision: T::DTYPE, ..self }
    }

    /// Takes inputs of any shape, whatever the model declares. That suits a model that was exported for one batch size,
    /// up to where that size is built into a reshape.
    #[must_use]
    pub fn any_sizes(self) -> Self {
        Self { checks_sizes: false, ..self }
    }

    /// Takes gradients of the pieces that an exporter has made of norms, activations and attention, and not of the whole
    /// operations. That is slower, but has second derivatives. `Optimisation::Rewrites` decides about all other nodes.
    #[must_use]
    pub fn without_rewrites(self) -> Self {
        Self { rewrites: false, ..self }
    }

    fn variables(&self) -> impl Iterator<Item = (&proto::Tensor, &Weight)> {
        let weights = self.weights.iter().filter(|weight| weight.is_variable() || weight.handle != Handle::UNATTACHED);
        weights.map(|weight| (&self.model.graph().initializers[weight.index], weight))
    }

    /// The variable of a weight.
    #[track_caller]
    pub fn weight<S: Shape>(&self, name: &str) -> Tensor<f32, S> {
        let position = self.variables().position(|(tensor, _)| tensor.name == name);
        let handles: Vec<Handle> = self.variables().map(|(_, weight)| weight.handle).collect();
        interop::record("Network::weight", &handles, |_, values, _| match position {
            Some(position) => Ok(vec![(name.into(), values[position])]),
            None => fail!(Graph, "the model has no weight `{name}`"),
        })
    }

    /// Applies the model to its inputs in order, and gives as many of its outputs as the result's type has.
    #[track_caller]
    pub fn forward<Out: Tensors>(&self, inputs: impl Tensors) -> Out {
        let ports = self.model.inputs();
        let handles = interop::handles(&inputs);
        let names = ports.iter().map(|port| port.name().to_string());
        let mut call =
            Call { network: self, given: names.zip(handles.iter().copied()).collect(), known: HashMap::new() };
        call.results("Network::forward", |count| {
            let outputs = &self.model.graph().outputs;
            if handles.len() != ports.len() {
                fail!(
                    Graph,
                    "{} tensors are given, but the model takes {}",
                    handles.len(),
                    listed(ports.iter().map(|port| port.name()))
                );
            }
            if count > outputs.len() {
                fail!(
                    Graph,
                    "the result has {count} tensors, but the model gives {}",
                    listed(outputs.iter().map(|output| &*output.name))
                );
            }
            Ok(outputs[..count].iter().map(|output| &*output.name).collect())
        })
    }

    /// Starts a use of the model in which tensors are given and taken by name.
    pub fn call(&self) -> Call<'_> {
        Call { network: self, given: Vec::new(), known: HashMap::new() }
    }

    /// The model with the weights that `session` has now.
    pub fn trained(&self, session: &mut Session) -> Result<Model> {
        let mut model = proto::Model::clone(&self.model.proto);
        let initializers = model.graph.iter_mut().flat_map(|graph| &mut graph.initializers);
        let mut initializers: Vec<&mut proto::Tensor> = initializers.collect();
        for (tensor, weight) in self.variables() {
            let Some(variable) = variable_in(session, weight.handle)? else { continue };
            let contents = interop::untyped_session(session).snapshot_of(variable)?;
            let data = Data { ty: weight.data.ty.clone(), contents };
            let data = data
                .converted(tensor::dtype(tensor.data_type.into())?)
                .map_err(|error| error.about(format_args!("`{}`", tensor.name)))?;
            let target = &mut *initializers[weight.index];
            target.raw = Some(data.contents.into());
            target.floats = Vec::new();
            target.int32s = Vec::new();
        }
        Ok(self.model.with_proto(model))
    }

    /// Sets the weights in `session` to those of another model. If one is missing or misshapen there, or an initializer
    /// that is a constant here differs, the error lists them all and nothing changes.
    pub fn load_weights(&self, session: &mut Session, from: &Model) -> Result {
        let theirs: HashMap<&str, &proto::Tensor> =
            from.graph().initializers.iter().map(|tensor| (&*tensor.name, tensor)).collect();
        let handles: HashMap<&str, Handle> =
            self.variables().map(|(tensor, weight)| (&*tensor.name, weight.handle)).collect();
        let split_from = self.model.stored_names().split_from;
        let mut contents = Vec::new();
        let mut problems = Vec::new();
        for own in &self.model.graph().initializers {
            let name = own.name.escape_debug();
            let variable = handles.get(&*own.name).map(|&handle| variable_in(session, handle)).transpose()?.flatten();
            // A model that was trained with two weights merged has only the first.
            let merged = || theirs.get(split_from.get(&own.name)?.as_str());
            let Some(other) = theirs.get(&*own.name).or_else(merged) else {
                problems.extend(variable.map(|_| format!("`{name}` is missing")));
                continue;
            };
            match (variable, Data::of(own)?.converted(DType::F32)?, Data::of(other)?.converted(DType::F32)?) {
                (Some(variable), own, other) if own.ty == other.ty => contents.push((variable, other.contents)),
                (Some(_), own, other) => problems.push(format!("`{name}` is {} there, but {} here", other.ty, own.ty)),
                (None, own, other) => {
                    problems.extend((own != other).then(|| format!("`{name}` differs, and is a constant here")))
                }
            }
        }
        if !problems.is_empty() {
            fail!(File, "the other model's weights do not fit: {}", problems.join("; "));
        }
        interop::untyped_session(session).write_all(contents)
    }
}

/// A weight's variable in a session, unless it has become a constant.
fn variable_in(session: &mut Session, weight: Handle) -> Result<Option<Value>> {
    let value = interop::value(session, weight)?;
    Ok(interop::untyped_session(session).compiled().graph().is_variable(value).then_some(value))
}

impl Module for Network {
    fn __register(&mut self, scope: &Scope<'_>) {
        for weight in self.weights.iter_mut().filter(|weight| weight.is_variable()) {
            let name = &self.model.graph().initializers[weight.index].name;
            let Data { ty, contents } = &weight.data;
            scope.add_weight(name, &mut weight.handle, ty, || Initial::Bytes(contents.clone()));
        }
        let mut names = self.model.stored_names();
        let fixed = self.model.fixed_by_default();
        names.once_learnt.extend(self.model.weights().filter(|name| fixed.contains(name)).map(String::from));
        scope.add_stored_names(&names);
    }

    fn __parameters(&self, list: &mut ParameterList) {
        for (_, weight) in self.variables().filter(|(_, weight)| interop::is_variable(weight.handle)) {
            if weight.learns {
                list.push(weight.handle);
            } else {
                list.other(weight.handle);
            }
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("model", &self.model).finish_non_exhaustive()
    }
}

/// One use of a [`Network`]. Only the nodes that lie between what is given and what is taken are imported, each once.
#[derive(Debug)]
#[must_use]
pub struct Call<'a> {
    network: &'a Network,
    given: Vec<(String, Handle)>,
    known: HashMap<String, Item>,
}

impl Call<'_> {
    /// Gives an input. Giving any other tensor of the main graph cuts the model there.
    pub fn with<T: Element, S: Shape>(mut self, name: &str, tensor: Tensor<T, S>) -> Self {
        self.given.extend(interop::handles(&tensor).into_iter().map(|handle| (name.into(), handle)));
        self.known.clear();
        self
    }

    /// Any tensor of the main graph. The graph checks it against the result's type.
    #[track_caller]
    pub fn get<T: Element, S: Shape>(&mut self, name: &str) -> Tensor<T, S> {
        self.results("Call::get", |_| Ok(vec![name]))
    }

    #[track_caller]
    fn results<'n, X: Tensors>(&mut self, what: &str, names: impl FnOnce(usize) -> Result<Vec<&'n str>>) -> X {
        let network = self.network;
        let handles: Vec<Handle> = self
            .given
            .iter()
            .map(|(_, handle)| *handle)
            .chain(network.variables().map(|(_, weight)| weight.handle))
            .collect();
        interop::record(what, &handles, |graph, values, count| {
            let names = names(count)?;
            let (given, weights) = values.split_at(self.given.len());
            let mut offered = HashMap::new();
            for ((tensor, _), &weight) in network.variables().zip(weights) {
                if let Origin::Variable(Initial::Bytes(contents)) = &graph.values()[weight.0].origin {
                    offered.insert(weight, contents.clone());
                }
                if !self.known.contains_key(&tensor.name) {
                    self.known.insert(
                        tensor.name.clone(),
                        Item::Tensor(graph.cast(weight, tensor::dtype(tensor.data_type.into())?)?),
                    );
                }
            }
            self.bind(graph, given)?;
            let rules =
                [&[simplify::SAFE_SOFTMAX][..], if network.rewrites { simplify::FOR_TRAINING } else { &[] }].concat();
            let settings =
                Settings { precision: network.precision, offered, rules, has_gradients: true, keeps_integers: false };
            let results = import::import(graph, &network.model, settings, &mut self.known, &names)?;
            names.into_iter().zip(results).map(|(name, value)| Ok((name.into(), graph.snapshot(value)?))).collect()
        })
    }

    fn bind(&mut self, graph: &compiler::Graph, given: &[Value]) -> Result {
        let model = &self.network.model;
        let ports = [model.inputs(), model.optional_inputs()].concat();
        for ((name, _), &value) in self.given.iter().zip(given) {
            let Type { dtype, shape } = graph.ty(value);
            match ports.iter().find(|port| port.name() == name) {
                Some(port) if port.dtype()? != *dtype => fail!(Graph, "the model takes {port}, but is given {dtype}"),
                Some(port) if self.network.checks_sizes => port.check(shape, &BTreeMap::new())?,
                None if !self.known.contains_key(name) && model.tensors().all(|own| own.name() != name) => {
                    fail!(Graph, "the model has no tensor `{name}`")
                }
                _ => {}
            }
            self.known.insert(name.clone(), Item::Tensor(value));
        }
        Ok(())
    }
}
