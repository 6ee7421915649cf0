//! A model as a program of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use tilewright_compiler::{Contents, Graph, Initial, Origin, Role, SourceLocation, Step, Type};
use tilewright_dsl::{Compiled, HostData, interop};
use tilewright_runtime::{DType, Element, Float, Result, fail};
use tilewright_session::Options;

use crate::import::{self, Item, Settings, listed};
use crate::tensor::Data;
use crate::{Model, Port, Size, limits};

/// How a model becomes the program `main`, whose inputs, outputs and weights have the model's names.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inference {
    model: Model,
    dims: BTreeMap<String, usize>,
    shapes: BTreeMap<String, Vec<usize>>,
    values: BTreeMap<String, (DType, Contents)>,
    outputs: Vec<String>,
    precision: DType,
}

impl Model {
    /// Starts to make a program of it.
    pub fn inference(&self) -> Inference {
        Inference {
            model: self.clone(),
            dims: BTreeMap::new(),
            shapes: BTreeMap::new(),
            values: BTreeMap::new(),
            outputs: Vec::new(),
            precision: DType::F32,
        }
    }
}

impl Inference {
    /// Binds a symbolic dimension.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Gives an input its shape, which binds the dimensions in that. An optional input with a shape is uploaded.
    pub fn shape(mut self, input: &str, shape: &[usize]) -> Self {
        self.shapes.insert(input.into(), shape.into());
        self
    }

    /// Offers the elements of an input. Only if they decide a shape or an operator's setting do they become a constant,
    /// and the program then lacks that input.
    pub fn value<T: Element>(mut self, input: &str, data: impl HostData<T>) -> Self {
        self.values.insert(input.into(), (T::DTYPE, interop::bytes(&data).to_vec().into()));
        self
    }

    /// Adds any tensor of the main graph to the outputs, which then replace the model's own.
    pub fn output(mut self, name: &str) -> Self {
        self.outputs.push(name.into());
        self
    }

    /// Rounds the `f32` operands of matrix products, convolutions and recurrent layers to `T`. All else stays `f32`.
    pub fn precision<T: Float>(self) -> Self {
        Self { precision: T::DTYPE, ..self }
    }

    /// Imports and compiles the model.
    pub fn build(&self, options: &Options) -> Result<Compiled> {
        let own: Vec<Port> = self.model.outputs();
        let mut seen = HashSet::new();
        let names = own
            .iter()
            .map(Port::name)
            .filter(|_| self.outputs.is_empty())
            .chain(self.outputs.iter().map(String::as_str));
        let outputs: Vec<&str> = names.filter(|name| seen.insert(*name)).collect();
        import::check_supported(&self.model, &outputs)?;

        let mut graph = Graph::default();
        let mut known = HashMap::new();
        let mut offered = HashMap::new();
        graph.location = SourceLocation::named("the model");
        graph.stored_names = self.model.stored_names();
        let mut inputs = Vec::new();
        for (port, ty) in self.input_types()? {
            let input = graph.leaf(Some(port.name()), ty, Origin::Input)?;
            offered.extend(self.values.get(port.name()).map(|(_, contents)| (input, contents.clone())));
            known.insert(port.name().to_string(), Item::Tensor(input));
            inputs.push(input);
        }
        let weights: HashSet<&str> = self.model.weights().collect();
        for tensor in self.model.graph().initializers.iter().filter(|tensor| weights.contains(&*tensor.name)) {
            if !known.contains_key(&tensor.name) {
                let Data { ty, bytes } = Data::of(tensor)?;
                let weight =
                    graph.variable(&tensor.name, ty, Initial::Bytes(Contents::new(bytes.clone())), Role::Weight)?;
                offered.insert(weight, Contents::new(bytes));
                known.insert(tensor.name.clone(), Item::Tensor(weight));
            }
        }

        let block = graph.open_block()?;
        let settings = Settings { precision: self.precision, offered, rules: Vec::new(), has_gradients: false };
        let results = import::import(&mut graph, &self.model, settings, &mut known, &outputs)?;
        inputs.retain(|input| matches!(graph.values()[input.0].origin, Origin::Input));
        let mut steps: Vec<Step> =
            inputs.iter().map(|&input| Step::Upload(input)).chain([Step::Block(block)]).collect();
        for (name, value) in outputs.into_iter().zip(results) {
            let value =
                if inputs.contains(&value) && graph.name(value) == name { value } else { graph.named(value, name)? };
            steps.push(Step::Download(value, value));
        }
        graph.close_block();
        graph.add_program("main", Step::Sequence(steps))?;
        tilewright_session::Compiled::new(graph, options.clone()).map(interop::typed_compiled)
    }

    /// The symbolic dimensions that still need a size from [`dim`](Self::dim) or [`shape`](Self::shape) before the model
    /// can be built. It fails if a name or a shape that was given does not fit the model.
    pub fn unbound_dims(&self) -> Result<Vec<String>> {
        let ports = self.ports()?;
        Ok(self
            .open_dims(&ports)?
            .into_iter()
            .filter(|(_, sizes)| sizes.is_empty())
            .map(|(name, _)| name.into())
            .collect())
    }

    /// The dimensions that neither [`dim`](Self::dim) nor their own input's shape binds. Each comes with the sizes that
    /// it has in other inputs. There may be several, since exporters give one name, such as `None`, to unrelated sizes.
    fn open_dims<'p>(&self, ports: &'p [Port]) -> Result<BTreeMap<&'p str, BTreeSet<usize>>> {
        let mut seen = BTreeMap::<&str, BTreeSet<usize>>::new();
        let mut needed = BTreeSet::new();
        for port in ports {
            let Some(shape) = self.shapes.get(port.name()) else {
                needed.extend(port.dims().map(|(_, name)| name));
                continue;
            };
            port.check(shape, &self.dims)?;
            port.dims().for_each(|(axis, name)| _ = seen.entry(name).or_default().insert(shape[axis]));
        }
        needed.retain(|name| !self.dims.contains_key(*name));
        Ok(needed.into_iter().map(|name| (name, seen.remove(name).unwrap_or_default())).collect())
    }

    /// The size of each dimension of the inputs whose shapes are not given.
    fn bound_dims(&self, ports: &[Port]) -> Result<BTreeMap<String, usize>> {
        let unbound = self.unbound_dims()?;
        if !unbound.is_empty() {
            fail!(Input, "these dimensions are not bound: {}", listed(unbound.iter().map(String::as_str)));
        }
        let mut dims = self.dims.clone();
        for (name, sizes) in self.open_dims(ports)? {
            let sizes = Vec::from_iter(sizes);
            let [size] = sizes[..] else {
                let name = name.escape_debug();
                fail!(
                    Input,
                    "the dimension `{name}` has the sizes {sizes:?}, so each input with it needs its own shape"
                );
            };
            dims.insert(name.into(), size);
        }
        Ok(dims)
    }

    /// The inputs of the program. It fails if an input or a dimension that was named is not the model's.
    fn ports(&self) -> Result<Vec<Port>> {
        let is_given = |port: &Port| self.shapes.contains_key(port.name()) || self.values.contains_key(port.name());
        let ports: Vec<Port> =
            self.model.inputs().into_iter().chain(self.model.optional_inputs().into_iter().filter(is_given)).collect();
        if let Some(name) =
            self.shapes.keys().chain(self.values.keys()).find(|name| ports.iter().all(|port| port.name() != *name))
        {
            fail!(
                Input,
                "the model has no input `{}`; it has {}",
                name.escape_debug(),
                listed(ports.iter().map(Port::name))
            );
        }
        let symbols: BTreeSet<&str> = ports.iter().flat_map(Port::dims).map(|(_, name)| name).collect();
        if let Some(name) = self.dims.keys().find(|name| !symbols.contains(name.as_str())) {
            fail!(
                Input,
                "the model's inputs have no dimension `{}`; they have {}",
                name.escape_debug(),
                listed(symbols)
            );
        }
        Ok(ports)
    }

    fn input_types(&self) -> Result<Vec<(Port, Type)>> {
        let ports = self.ports()?;
        let dims = self.bound_dims(&ports)?;
        let typed = |port: Port| {
            let size = |size: &Size| match size {
                Size::Fixed(size) => Some(*size),
                Size::Named(name) => dims.get(name).copied(),
                Size::Unknown => None,
            };
            let dtype = port.dtype()?;
            let Some(shape) =
                self.shapes.get(port.name()).cloned().or_else(|| port.shape()?.iter().map(size).collect())
            else {
                fail!(Input, "the input {port} has sizes without a name, so its whole shape must be given");
            };
            limits::check_shape(&shape).map_err(|error| error.about(format_args!("the input {port}")))?;
            let ty = Type { dtype, shape };
            match self.values.get(port.name()) {
                Some((given, contents)) if *given != dtype || contents.len() != ty.bytes() => {
                    fail!(
                        Input,
                        "the input `{}` is {ty}, but {} of {given} were given",
                        port.name(),
                        contents.len() / given.bytes()
                    )
                }
                _ => Ok((port, ty)),
            }
        };
        ports.into_iter().map(typed).collect()
    }
}
