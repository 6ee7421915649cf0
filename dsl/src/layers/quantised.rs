//! Layers whose weights are narrow integers.
//!
//! Such a layer holds its weights as floats that are computed from the integers, and uses them as any layer does. The
//! compiler's rules then go back to the integers.

use tilewright_compiler::ops::quantised::{StoredWeights, WeightsFormat};
use tilewright_compiler::{self as compiler, Initial, Role, Rounding, SourceLocation, Type, Value};
use tilewright_runtime::{DType, Result, fail};

use super::ties::Ties;
use crate::quantisation::Selection;
use crate::{Graph, Quantisation};

/// What a graph has been asked to quantise. It takes effect as modules are added.
#[derive(Clone, Debug, Default)]
pub(crate) struct Requests(Vec<Request>);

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
            state.quantised.0.push(Request { module: name.into(), selection: Selection::new(&quantisation), location });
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
        for Request { selection, .. } in self.0.iter_mut().filter(|request| is_within(&request.module, name)) {
            chosen = selection.bits(&[name], &shape).zip(Some(selection.quantisation.is_simulated));
        }
        let Some((bits, false)) = chosen else {
            let floats = ties.variable(graph, name, Type { dtype: DType::F32, shape }, initial)?;
            return chosen.map_or(Ok(floats), |(bits, _)| graph.round_weights(floats, bits));
        };
        let [codes, scales] = WeightsFormat::own_types(bits, &shape);
        let codes = ties.variable(graph, name, codes, Initial::Missing)?;
        // A tied weight may have another name, and its scales already.
        let name = graph.name(codes).to_string();
        let scales_name = Rounding::scales_of(&name);
        let scales = match graph.stored_names.rounded.insert(name, Rounding { bits, shape: shape.clone() }) {
            Some(_) => graph.variable_named(&scales_name).unwrap_or(codes),
            None => graph.variable(&scales_name, scales, Initial::Missing, Role::Weight)?,
        };
        let format = WeightsFormat::own(bits, shape[1..].iter().product());
        graph.widen(StoredWeights { format, codes, scales, zeros: None }, &shape)
    }

    /// Fails if a request has met no layer, or none for one of its exceptions.
    pub fn check(&self) -> Result {
        for Request { module, selection, location } in &self.0 {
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
