//! Layers whose weights are narrow integers, or narrow floats.
//!
//! Such a layer holds its weights as floats that are computed from the integers, and uses them as any layer does. The
//! compiler's rules then go back to the integers.

use tilewright_compiler::ops::quantised::{StoredWeights, WeightsFormat};
use tilewright_compiler::{self as compiler, Initial, Role, Rounding, SourceLocation, Type, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use super::ties::Ties;
use crate::quantisation::Selection;
use crate::{Graph, Quantisation};

/// What a graph has been asked to quantise. It takes effect as modules are added.
#[derive(Clone, Debug, Default)]
pub(crate) struct Requests {
    integers: Vec<Request>,
    floats: Vec<NarrowFloats>,
}

#[derive(Clone, Debug)]
struct NarrowFloats {
    module: String,
    dtype: DType,
    location: SourceLocation,
    has_met_layer: bool,
}

#[derive(Clone, Debug)]
struct Request {
    module: String,
    selection: Selection,
    location: SourceLocation,
}

/// Whether the weight `name` belongs to `module`.
fn is_within(module: &str, name: &str) -> bool {
    module.is_empty() || name.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl Graph {
    /// Quantises the linear layers, embeddings, convolutions and attention layers within the module `name`, or all of
    /// them if that is empty. Call it before they are added. Of two calls for one layer, the later counts.
    ///
    /// Their weights then do not learn, and must be loaded: from floats, or as this graph saves them. Gradients pass
    /// through. See also [`Quantisation::simulated`].
    #[track_caller]
    pub fn quantise(&self, name: &str, quantisation: Quantisation) {
        self.id.record("quantise", &[], |state, _| {
            let location = state.graph.location;
            state.quantised.integers.push(Request {
                module: name.into(),
                selection: Selection::new(&quantisation),
                location,
            });
            Ok(())
        });
    }

    /// Keeps the weights of the same layers as `T`, where they are not [quantised](Self::quantise). Call it before they
    /// are added. With `f16` or `bf16`, they take half the memory and do not learn. Gradients pass through.
    #[track_caller]
    pub fn narrow_weights<T: Float>(&self, name: &str) {
        self.id.record("narrow_weights", &[], |state, _| {
            let location = state.graph.location;
            state.quantised.floats.push(NarrowFloats {
                module: name.into(),
                dtype: T::DTYPE,
                location,
                has_met_layer: false,
            });
            Ok(())
        });
    }
}

impl Requests {
    /// The weights `name` of a layer, as `f32` with a row for each output.
    pub fn weights(
        &mut self,
        graph: &mut compiler::Graph,
        ties: &mut Ties,
        name: &str,
        shape: Vec<usize>,
        initial: Initial,
    ) -> Result<Value> {
        let mut chosen = None;
        for Request { selection, .. } in self.integers.iter_mut().filter(|request| is_within(&request.module, name)) {
            chosen = selection.bits(&[name], &shape).zip(Some(selection.quantisation.is_simulated));
        }
        let mut dtype = DType::F32;
        for request in self.floats.iter_mut().filter(|request| is_within(&request.module, name)) {
            request.has_met_layer = true;
            dtype = request.dtype;
        }
        if chosen.is_none() && dtype != DType::F32 {
            return ties
                .variable(graph, name, Type { dtype, shape }, initial)
                .and_then(|narrow| graph.cast(narrow, DType::F32));
        }
        let Some((bits, false)) = chosen else {
            let floats = ties.variable(graph, name, Type { dtype: DType::F32, shape }, initial)?;
            return chosen.map_or(Ok(floats), |(bits, _)| graph.round_weights(floats, bits));
        };
        let [codes, scales] = WeightsFormat::own_types(bits, &shape);
        let codes = ties.variable(graph, name, codes, Initial::Missing)?;
        // A tied weight may have another name, and its scales already.
        let name = graph.name(codes).to_string();
        let rounding = Rounding { bits, shape: shape.clone() };
        let scales_name = rounding.scales_of(&name);
        let scales = match graph.stored_names.rounded.insert(name, rounding.clone()) {
            Some(other) if other != rounding => {
                fail!(Graph, "it is tied to a parameter that is quantised in another way")
            }
            Some(_) => graph.variable_named(&scales_name).unwrap_or(codes),
            None => graph.variable(&scales_name, scales, Initial::Missing, Role::Weight)?,
        };
        let format = WeightsFormat::own(bits, shape[1..].iter().product());
        graph.widen(StoredWeights { format, codes, scales, zeros: None }, &shape)
    }

    /// Fails if a request has met no layer, or none for one of its exceptions.
    pub fn check(&self) -> Result {
        if let Some(NarrowFloats { module, location, .. }) = self.floats.iter().find(|request| !request.has_met_layer) {
            fail!(
                Graph,
                "narrow_weights `{module}` at {location}: it has no layer. It must come before the module is added"
            );
        }
        for Request { module, selection, location } in &self.integers {
            if let Err(error) = selection.check() {
                fail!(Graph, "quantise `{module}` at {location}: {error}. It must come before the module is added");
            }
        }
        Ok(())
    }
}

/// The variables that a layer's weights are computed from, which may be just those.
pub(super) fn variables_of(graph: &compiler::Graph, weights: Value) -> Vec<Value> {
    match graph.operands(weights) {
        [] => vec![weights],
        variables => variables.to_vec(),
    }
}
