//! Which tensor of a file belongs to which variable.
//!
//! Mostly the names are the same. But a tied weight has several names, of which a file may hold any, and older files
//! hold one tensor for all the weights that an ONNX exporter had merged.

use std::borrow::Cow;
use std::collections::BTreeSet;

use safetensors::Dtype;
use tilewright_compiler::{Contents, Graph, Role, Rounding, Value};
use tilewright_runtime::DType;

use super::conversion::{converted, floats};
use super::tensor_file::{StoredTensor, TensorFile};
use super::{BATCH_COUNT, Mismatch, ROW_MARKS};

/// The new contents of variables.
pub type Matched = Vec<(Value, Contents)>;

/// Finds the contents of the variables whose role passes `has_role`, and all that differs between them and the file.
pub(super) fn match_variables(
    graph: &Graph,
    file: &TensorFile,
    has_role: impl Fn(Role) -> bool,
) -> (Matched, Mismatch) {
    let is_merged = !graph.stored_names.split_from.keys().any(|name| file.resolve(name).is_some());
    let matcher = Matcher { graph, file, is_merged };
    let mut matched = Vec::new();
    let mut mismatch = Mismatch::default();
    let mut used = BTreeSet::new();
    // The scales that have come from floats in the file, with their codes.
    let mut settled = BTreeSet::new();
    for value in graph.variables(has_role) {
        let name = graph.name(value);
        if settled.contains(&value) {
            continue;
        }
        let sources = matcher.sources(name);
        let Some(&source) = sources.first() else {
            if matcher.starts_learning(name) {
                matched.push((value, vec![0; graph.ty(value).bytes()].into()));
            } else if matcher.state_name(name).is_some_and(|state| state.field == ROW_MARKS) {
                // Older checkpoints lack the marks, so any row of their sums may be in use.
                matched.push((value, vec![1; graph.ty(value).bytes()].into()));
            } else {
                mismatch.missing.push(name.into());
            }
            continue;
        };
        for other in sources {
            if other == source || file.tensors[other] == file.tensors[source] {
                used.insert(other);
            } else {
                mismatch.untied.push((other.into(), source.into()));
            }
        }
        let tensor = &file.tensors[source];
        let rounding = graph.stored_names.rounded.get(name).filter(|_| !matches!(tensor.dtype, Dtype::I8 | Dtype::U8));
        let contents =
            match rounding.and_then(|rounding| Some((rounding, graph.variable_named(&rounding.scales_of(name))?))) {
                Some((rounding, scales)) => {
                    settled.insert(scales);
                    rounded(rounding, tensor).map(|contents| [value, scales].into_iter().zip(contents).collect())
                }
                None => fitted(graph, value, tensor).map(|contents| vec![(value, contents)]),
            };
        match contents {
            Ok(contents) => matched.extend(contents),
            Err(problem) => mismatch.misshapen.push((name.into(), problem)),
        }
    }
    for name in file.tensors.keys() {
        if !(used.contains(name.as_str()) || matcher.is_copy(name, &used) || matcher.stops_learning(name)) {
            mismatch.extra.push(name.clone());
        }
    }
    (matched, mismatch)
}

struct Matcher<'m> {
    graph: &'m Graph,
    file: &'m TensorFile,
    /// Whether the file is one of the older ones, which lack every weight that the importer separated from another.
    is_merged: bool,
}

/// The name of an optimiser's or an accumulator's variable for one parameter: `owner.parameter.field`.
struct StateName<'n> {
    owner: &'n str,
    parameter: &'n str,
    field: &'n str,
}

impl<'m> Matcher<'m> {
    /// The names of the file's tensors that stand for a variable, its own first.
    fn sources(&self, name: &str) -> Vec<&'m str> {
        let aliases = self.graph.stored_names.aliases.iter().filter(|(alias, target)| {
            // A variable that was made later may have taken the name.
            *target == name && self.graph.variable_named(alias).is_none()
        });
        let names = [name].into_iter().chain(aliases.map(|(alias, _)| alias.as_str()));
        let mut sources: Vec<&str> = names.filter_map(|name| self.file.resolve(name)).collect();
        if sources.is_empty() && self.is_merged {
            sources.extend(self.merged_name(name).and_then(|merged| self.file.resolve(&merged)));
        }
        sources
    }

    /// The name that a weight, or the state for one, had while the weight was merged into another.
    fn merged_name(&self, name: &str) -> Option<String> {
        let split_from = &self.graph.stored_names.split_from;
        if let Some(origin) = split_from.get(name) {
            return Some(origin.clone());
        }
        let StateName { owner, parameter, field } = self.state_name(name)?;
        split_from.get(parameter).map(|origin| format!("{owner}.{origin}.{field}"))
    }

    fn state_name<'n>(&self, name: &'n str) -> Option<StateName<'n>> {
        if self.graph.variable_named(name).is_some_and(|value| self.graph.values()[value.0].role == Role::Weight) {
            return None;
        }
        let (path, field) = name.rsplit_once('.')?;
        let mut splits = path.match_indices('.').map(|(dot, _)| StateName {
            owner: &path[..dot],
            parameter: &path[dot + 1..],
            field,
        });
        splits.find(|split| self.graph.variable_named(split.parameter).is_some())
    }

    /// Whether this is state for a weight that did not learn while it was merged with a norm's statistics.
    fn starts_learning(&self, name: &str) -> bool {
        let Some(state) = self.state_name(name).filter(|_| self.is_merged) else { return false };
        let mut splits = self.graph.stored_names.split_from.iter();
        splits.any(|(copy, origin)| copy == state.parameter || origin == state.parameter)
    }

    /// Whether this is state for a tensor that learnt when the file was written, but is fixed now, such as a buffer.
    fn stops_learning(&self, name: &str) -> bool {
        self.file.is_checkpoint()
            && self.state_name(name).is_some_and(|state| self.graph.stored_names.once_learnt.contains(state.parameter))
    }

    /// Whether a tensor that no variable takes is a tied weight under a second name, such as the head of a language
    /// model for which the graph uses the embedding itself. Either the metadata say so, or it is a matrix with the same
    /// bits as one that is `used`. Vectors and filled matrices are often equal without being tied.
    fn is_copy(&self, name: &str, used: &BTreeSet<&str>) -> bool {
        let tensor = &self.file.tensors[name];
        let is_same = |other: &str| self.file.tensors[other] == *tensor;
        if self.file.metadata.get(name).is_some_and(|other| used.contains(other.as_str()) && is_same(other)) {
            return true;
        }
        let mut elements = tensor.bytes.chunks(tensor.dtype.bitsize().div_ceil(8));
        let first = elements.next();
        tensor.shape.len() >= 2 && elements.any(|element| Some(element) != first) && used.iter().copied().any(is_same)
    }
}

/// The codes and the scales of a tensor of floats.
fn rounded(rounding: &Rounding, tensor: &StoredTensor) -> Result<[Contents; 2], String> {
    if tensor.shape != rounding.shape {
        return Err(format!("is {:?} in the file, but {:?} here", tensor.shape, rounding.shape));
    }
    let floats: Vec<f32> = bytemuck::pod_collect_to_vec(&converted(&tensor.bytes, tensor.dtype, DType::F32)?);
    rounding.apply(&floats).map(|parts| parts.map(|(_, contents)| contents)).map_err(|error| error.to_string())
}

/// What `tensor` holds, as the variable would store it.
fn fitted(graph: &Graph, value: Value, tensor: &StoredTensor) -> Result<Contents, String> {
    let ty = graph.ty(value);
    if tensor.shape != ty.shape {
        return Err(format!("is {:?} in the file, but {:?} here", tensor.shape, ty.shape));
    }
    if graph.name(value).ends_with(BATCH_COUNT)
        && ty.dtype == DType::I64
        && let Some(counts) = floats(&tensor.bytes, tensor.dtype)
    {
        // Nothing is computed from these counts, so one that `.half()` has rounded or overflowed will do.
        let restored = |count: f64| if count.is_finite() { count as i64 } else { 0 };
        return Ok(Vec::from_iter(counts.into_iter().flat_map(|count| restored(count).to_le_bytes())).into());
    }
    Ok(match converted(&tensor.bytes, tensor.dtype, ty.dtype)? {
        Cow::Borrowed(_) => tensor.contents.clone(),
        Cow::Owned(bytes) => bytes.into(),
    })
}
