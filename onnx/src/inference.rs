//! A model as a program of its own, or as a predictor.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use tilewright_compiler::{Contents, Graph, Initial, Origin, Role, SourceLocation, Step, Type};
use tilewright_dsl::{Compiled, HostData, Quantisation, interop};
use tilewright_runtime::{DType, Element, Float, Result, fail};
use tilewright_session::Options;
use tilewright_session::serving::{self, Inputs, Predictor};

use crate::import::{self, Item, Settings, listed};
use crate::quantise::Rounded;
use crate::sizes::{Sizes, find_port};
use crate::stages::Staged;
use crate::weights::{Weights, WeightsFile};
use crate::{Decoder, Model, Port, QuantisationReport, limits};

/// How a model becomes a [`Predictor`], or the program `main`. Inputs, outputs and weights keep the model's names.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inference {
    model: Model,
    sizes: Sizes,
    values: BTreeMap<String, (DType, Contents)>,
    outputs: Vec<String>,
    precision: DType,
    weights: Option<WeightsFile>,
    quantisation: Option<Quantisation>,
}

impl Model {
    /// Starts to make a program or a predictor of it.
    pub fn inference(&self) -> Inference {
        Inference {
            model: self.clone(),
            sizes: Sizes::default(),
            values: BTreeMap::new(),
            outputs: Vec::new(),
            precision: DType::F32,
            weights: None,
            quantisation: None,
        }
    }

    /// Makes it ready to run at any size, from any thread. [`Inference::predictor`] has the settings.
    pub fn predictor(&self) -> Result<Predictor> {
        self.inference().predictor(&Options::new())
    }
}

impl Inference {
    /// Binds a symbolic dimension.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.sizes.dims.insert(name.into(), size);
        self
    }

    /// Gives an input its shape, which binds the dimensions in that. An optional input with a shape is uploaded.
    pub fn shape(mut self, input: &str, shape: &[usize]) -> Self {
        self.sizes.shapes.insert(input.into(), shape.into());
        self
    }

    /// Refuses inputs in which a symbolic dimension is larger than `size`.
    pub fn max_dim(mut self, name: &str, size: usize) -> Self {
        self.sizes.max_dims.insert(name.into(), size);
        self
    }

    /// Refuses an input that is larger than `shape` along any axis. It also serves for axes without a name.
    pub fn max_shape(mut self, input: &str, shape: &[usize]) -> Self {
        self.sizes.max_shapes.insert(input.into(), shape.into());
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

    /// Replaces the model's weights with those of a weights file, which must have all of them.
    pub fn weights(self, path: impl Into<PathBuf>) -> Self {
        Self { weights: Some(WeightsFile::Path(path.into())), ..self }
    }

    /// The same, with the bytes of such a file.
    pub fn weights_from_bytes(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { weights: Some(WeightsFile::Bytes(Contents::from(bytes.into()))), ..self }
    }

    /// Rounds the weights of the main graph's products, convolutions and tables to narrow integers. A layer goes by the
    /// names of its node and of its weights.
    ///
    /// What is built keeps only the integers. The floats stay in memory for as long as this value or the model does.
    pub fn quantise(self, quantisation: Quantisation) -> Self {
        Self { quantisation: Some(quantisation), ..self }
    }

    /// Runs the model on `inputs` with and without its [quantisation](Self::quantise), and compares the two.
    pub fn quantisation_report(&self, inputs: &Inputs<'_>, options: &Options) -> Result<QuantisationReport> {
        let Some(quantisation) = &self.quantisation else {
            fail!(Options, "there is nothing to report without `quantise`")
        };
        let weights = Weights::read(&self.model, self.weights.as_ref())?;
        let (compared, layers) = Rounded::new(&self.model, &weights, quantisation)?.compared();
        let outputs = self.output_names();
        let sums = layers.iter().flat_map(|(_, sums)| sums).map(String::as_str);
        let exact =
            self.served(&compared, weights, &Vec::from_iter(sums.chain(outputs.clone())), options)?.run(inputs)?;
        QuantisationReport::new(layers, &outputs, &exact, &self.predictor(options)?.run(inputs)?)
    }

    /// The model that runs, and the weights that replace its own.
    fn prepared(&self) -> Result<(Model, Weights)> {
        let weights = Weights::read(&self.model, self.weights.as_ref())?;
        let Some(quantisation) = &self.quantisation else { return Ok((self.model.clone(), weights)) };
        let model = Rounded::new(&self.model, &weights, quantisation)?.model(&self.output_names());
        let weights = weights.only_of(&model);
        Ok((model, weights))
    }

    /// Makes the model ready to run from any thread, at any size that is not bound. Sizes may also depend on data.
    ///
    /// It refuses unsupported operators at once. Each size is planned when it is first used.
    pub fn predictor(&self, options: &Options) -> Result<Predictor> {
        let (model, weights) = self.prepared()?;
        self.served(&model, weights, &self.output_names(), options)
    }

    /// Ties a decoder's past inputs and present outputs to a cache, which has room for `capacity` positions.
    ///
    /// It finds them by the nodes that join them to new keys and values. Each shape of the new tokens is planned when it
    /// is first used, and then serves every length of the past.
    pub fn decoder(&self, capacity: usize, options: &Options) -> Result<Decoder> {
        self.refuse_values()?;
        let (model, weights) = self.prepared()?;
        let options = &serving::settled(options)?;
        Decoder::new(&model, self.sizes.clone(), &self.output_names(), weights, self.precision, capacity, options)
    }

    fn refuse_values(&self) -> Result {
        if let Some(name) = self.values.keys().next() {
            let name = name.escape_debug();
            fail!(Input, "a predictor takes the elements of `{name}` with each request, and not from `value`");
        }
        Ok(())
    }

    fn served(&self, model: &Model, weights: Weights, outputs: &[&str], options: &Options) -> Result<Predictor> {
        self.refuse_values()?;
        let options = &serving::settled(options)?;
        serving::predictor(Staged::new(model, self.sizes.clone(), outputs, weights, self.precision, options)?, options)
    }

    fn output_names(&self) -> Vec<&str> {
        let own = self.model.graph().outputs.iter().map(|output| &output.name).filter(|_| self.outputs.is_empty());
        let mut seen = HashSet::new();
        own.chain(&self.outputs).map(String::as_str).filter(|name| seen.insert(*name)).collect()
    }

    /// Imports and compiles the model for one size. No size may depend on data.
    pub fn build(&self, options: &Options) -> Result<Compiled> {
        let outputs = self.output_names();
        import::check_supported(&self.model, &outputs)?;

        let mut graph = Graph::default();
        let mut known = HashMap::new();
        let mut offered = HashMap::new();
        graph.location = SourceLocation::named("the model");
        graph.stored_names = self.model.stored_names();
        let mut inputs = Vec::new();
        for (port, ty) in self.typed_ports()? {
            let input = graph.leaf(Some(port.name()), ty, Origin::Input)?;
            offered.extend(self.values.get(port.name()).map(|(_, contents)| (input, contents.clone())));
            known.insert(port.name().to_string(), Item::Tensor(input));
            inputs.push(input);
        }
        let (model, replaced) = self.prepared()?;
        let weights: HashSet<&str> = model.weights().collect();
        for tensor in model.graph().initializers.iter().filter(|tensor| weights.contains(&*tensor.name)) {
            if !known.contains_key(&tensor.name) {
                let (ty, contents) = replaced.of(tensor)?;
                let weight = graph.variable(&tensor.name, ty, Initial::Bytes(contents.clone()), Role::Weight)?;
                offered.insert(weight, contents);
                known.insert(tensor.name.clone(), Item::Tensor(weight));
            }
        }

        let block = graph.open_block()?;
        let settings = Settings { offered, ..Settings::for_inference(self.precision, options) };
        let results = import::import(&mut graph, &model, settings, &mut known, &outputs)?;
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

    /// The name, the element type and the shape of each input, once every dimension is bound.
    pub fn input_types(&self) -> Result<Vec<(String, DType, Vec<usize>)>> {
        Ok(self.typed_ports()?.into_iter().map(|(port, ty)| (port.name().into(), ty.dtype, ty.shape)).collect())
    }

    /// The dimensions that neither [`dim`](Self::dim) nor their own input's shape binds. Each comes with the sizes that
    /// it has in other inputs. There may be several, since exporters give one name, such as `None`, to unrelated sizes.
    fn open_dims<'p>(&self, ports: &'p [Port]) -> Result<BTreeMap<&'p str, BTreeSet<usize>>> {
        let mut seen = BTreeMap::<&str, BTreeSet<usize>>::new();
        let mut needed = BTreeSet::new();
        for port in ports {
            let Some(shape) = self.sizes.shapes.get(port.name()) else {
                needed.extend(port.dims().map(|(_, name)| name));
                continue;
            };
            port.check(shape, &self.sizes.dims)?;
            port.dims().for_each(|(axis, name)| _ = seen.entry(name).or_default().insert(shape[axis]));
        }
        needed.retain(|name| !self.sizes.dims.contains_key(*name));
        Ok(needed.into_iter().map(|name| (name, seen.remove(name).unwrap_or_default())).collect())
    }

    /// The size of each dimension of the inputs whose shapes are not given.
    fn bound_dims(&self, ports: &[Port]) -> Result<BTreeMap<String, usize>> {
        let unbound = self.unbound_dims()?;
        if !unbound.is_empty() {
            fail!(Input, "these dimensions are not bound: {}", listed(unbound.iter().map(String::as_str)));
        }
        let mut dims = self.sizes.dims.clone();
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
        let is_given =
            |port: &Port| self.sizes.shapes.contains_key(port.name()) || self.values.contains_key(port.name());
        let ports: Vec<Port> =
            self.model.inputs().into_iter().chain(self.model.optional_inputs().into_iter().filter(is_given)).collect();
        self.values.keys().try_for_each(|name| find_port(&ports, name).map(drop))?;
        self.sizes.check_names(&ports)?;
        Ok(ports)
    }

    fn typed_ports(&self) -> Result<Vec<(Port, Type)>> {
        let ports = self.ports()?;
        let dims = self.bound_dims(&ports)?;
        let typed = |port: Port| {
            let dtype = port.dtype()?;
            let Some(shape) = self.sizes.shape_of(&port, &dims) else {
                fail!(Input, "the input {port} has sizes without a name, so its whole shape must be given");
            };
            self.sizes.check(&port, &shape)?;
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
