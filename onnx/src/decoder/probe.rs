//! Imports a decoder at one length of its past. Two such imports show how its sizes grow.

use std::collections::{HashMap, HashSet};

use tilewright_compiler::simplify::ATTENTION;
use tilewright_compiler::{Contents, Folder, Graph, Initial, Origin, Role, SourceLocation, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::Shared;
use super::plan::Signature;
use crate::import::{self, Item, Settings};
use crate::{Size, limits, tensor};

/// The shorter of the two pasts. Axes of fewer than two elements would be taken for ones that broadcast.
pub const SHORTEST_PAST: usize = 2;

/// A graph with the leaves of a decoder, and then with its nodes.
pub struct Import {
    pub graph: Graph,
    pub block: usize,
    pub known: HashMap<String, Item>,
    pub offered: HashMap<Value, Contents>,
    /// The input with each sequence's length before and after the run.
    pub live: Value,
}

/// The number of sequences. Exporters put them on the first axis of the tokens.
pub fn batch(shared: &Shared, given: &Signature) -> usize {
    let mut types = shared.ports.iter().filter_map(|port| given.get(port.name()));
    types.find(|ty| ty.shape.len() >= 2).map_or(1, |ty| ty.shape[0])
}

impl Import {
    pub fn leaves(shared: &Shared, given: &Signature, held: &Signature, past: usize) -> Result<Self> {
        let mut graph = Graph::default();
        graph.location = SourceLocation::named("the model");
        let block = graph.open_block()?;
        let mut values = HashMap::new();
        for (name, ty) in given {
            let mut ty = ty.clone();
            if let Some(columns) = ty.shape.last_mut().filter(|_| shared.ties.grows(name)) {
                *columns += past;
            }
            values.insert(name, graph.leaf(Some(name), ty, Origin::Input)?);
        }
        for (name, ty) in held {
            values.insert(name, graph.variable(name, ty.clone(), Initial::Zeros, Role::Lent)?);
        }

        let batch = batch(shared, given);
        let live = graph.leaf(None, Type::new(DType::I64, &[batch, 2]), Origin::Input)?;
        for (name, port) in &shared.ties.pasts {
            let size = |axis: usize| match port.shape().map(|shape| &shape[axis]) {
                Some(Size::Fixed(size)) => Ok(*size),
                Some(Size::Named(dim)) if shared.sizes.dims.contains_key(dim) => Ok(shared.sizes.dims[dim]),
                _ => fail!(Input, "the past {port} needs a size for axis {axis}: give its dimension one with `dim`"),
            };
            let ty = Type::new(port.dtype()?, &[batch, size(1)?, past, size(3)?]);
            values.insert(name, graph.past(name, ty, live)?);
        }

        let mut offered = HashMap::new();
        let weights: HashSet<&str> = shared.model.weights().collect();
        for tensor in shared.model.graph().initializers.iter().filter(|tensor| weights.contains(&*tensor.name)) {
            let (ty, contents) = shared.weights.of(tensor)?;
            // Some exporters store the scale of the keys with an axis. As a constant, it goes into the attention.
            if ty.elements() == 1 {
                values.insert(&tensor.name, graph.leaf(None, ty, Origin::Constant(Initial::Bytes(contents)))?);
                continue;
            }
            let weight = graph.variable(&tensor.name, ty, Initial::Bytes(contents.clone()), Role::Weight)?;
            offered.insert(weight, contents);
            values.insert(&tensor.name, weight);
        }
        let known = values.into_iter().map(|(name, value)| (name.clone(), Item::Tensor(value))).collect();
        Ok(Self { graph, block, known, offered, live })
    }

    /// Adds the nodes that `wanted` need. Each attention is fused at once, and so finds its past.
    pub fn nodes(&mut self, shared: &Shared, wanted: &[&str]) -> Result<Vec<Value>> {
        let settings = Settings {
            offered: std::mem::take(&mut self.offered),
            rules: vec![ATTENTION],
            ..Settings::for_inference(shared.precision, &shared.options)
        };
        import::import(&mut self.graph, &shared.model, settings, &mut self.known, wanted)
    }

    fn value(&self, name: &str) -> Option<Value> {
        if let Some(&Item::Tensor(value)) = self.known.get(name) { Some(value) } else { None }
    }
}

/// Integers that each grow evenly with the past: each at a length of 0, and its step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Linear(Vec<[i64; 2]>);

impl Linear {
    fn through([first, second]: [Vec<i64>; 2]) -> Option<Self> {
        let line = |(first, second): (&i64, &i64)| {
            let step = second.wrapping_sub(*first);
            [first.wrapping_sub(step.wrapping_mul(SHORTEST_PAST as i64)), step]
        };
        (first.len() == second.len()).then(|| Self(first.iter().zip(&second).map(line).collect()))
    }

    pub fn at(&self, past: usize) -> Vec<i64> {
        self.0.iter().map(|[start, step]| start.wrapping_add(step.wrapping_mul(past as i64))).collect()
    }

    pub fn steps(&self) -> impl DoubleEndedIterator<Item = i64> {
        self.0.iter().map(|[_, step]| *step)
    }

    pub fn grows(&self) -> bool {
        self.steps().any(|step| step != 0)
    }
}

/// What a tensor is like at any length.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Growth {
    pub dtype: DType,
    pub shape: Linear,
    /// Those of a list of sizes that follows from shapes alone.
    pub elements: Option<Linear>,
}

impl Growth {
    pub fn ty(&self, past: usize) -> Result<Type> {
        Ok(Type { dtype: self.dtype, shape: limits::sizes(&self.shape.at(past))? })
    }

    pub fn contents(&self, past: usize) -> Option<Contents> {
        self.elements.as_ref().map(|elements| bytemuck::cast_slice::<i64, u8>(&elements.at(past)).into())
    }
}

pub struct Probes([(Import, Folder); 2]);

impl Probes {
    pub fn new(shared: &Shared, given: &Signature, held: &Signature, wanted: &[&str]) -> Result<Self> {
        let probe = |past: usize| {
            let mut import = Import::leaves(shared, given, held, past)?;
            import.nodes(shared, wanted).map(|_| (import, Folder::default()))
        };
        Ok(Self([probe(SHORTEST_PAST)?, probe(SHORTEST_PAST + 1)?]))
    }

    /// Nothing is known of a name that is no tensor.
    pub fn shape(&self, name: &str) -> Option<Linear> {
        let sizes = |(import, _): &(Import, Folder)| {
            Some(import.graph.shape(import.value(name)?).iter().map(|&size| size as i64).collect())
        };
        Linear::through([sizes(&self.0[0])?, sizes(&self.0[1])?])
    }

    pub fn growth(&mut self, name: &str) -> Option<Growth> {
        let shape = self.shape(name)?;
        let dtype = self.0[0].0.graph.dtype(self.0[0].0.value(name)?);
        let [first, second] = self.0.each_mut().map(|(import, folder)| {
            let (graph, value) = (&import.graph, import.value(name)?);
            let is_list = dtype == DType::I64 && !shape.grows() && graph.ty(value).elements() <= limits::RANK;
            (is_list && folder.is_constant(graph, value))
                .then(|| folder.fold(graph, value).ok())?
                .map(|bytes| tensor::integers(&bytes))
        });
        Some(Growth { dtype, shape, elements: first.zip(second).and_then(|both| Linear::through(both.into())) })
    }
}
