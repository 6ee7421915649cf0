//! The variables that optimisers, accumulators and loss scales keep for themselves.

use tilewright_compiler::{Graph, Initial, Origin, Type, Value};
use tilewright_runtime::{DType, Result};

/// A scalar variable that starts as `value`.
pub(crate) fn scalar(graph: &mut Graph, name: &str, dtype: DType, value: f32) -> Result<Value> {
    let initial = if value == 0.0 { Initial::Zeros } else { Initial::Fill(value) };
    graph.leaf(Some(name), Type::new(dtype, &[]), Origin::Variable(initial))
}

/// Finds an unused name, starting from `base`, for a new *owner* of variables, such as an optimiser. It reserves the
/// name by making the `f32` scalar `name.field`, and returns that scalar and the name.
pub(crate) fn new_owner(graph: &mut Graph, base: &str, field: &str, value: f32) -> Result<(Value, String)> {
    let name = graph.unused_name(base, field);
    Ok((scalar(graph, &format!("{name}.{field}"), DType::F32, value)?, name))
}

/// The variable `owner.parameter.field`. It starts as zeros, and programs share it.
pub(crate) fn for_parameter(graph: &mut Graph, owner: &str, parameter: Value, field: &str, ty: Type) -> Result<Value> {
    let name = format!("{owner}.{}.{field}", graph.values()[parameter.0].name.as_deref().unwrap_or_default());
    match graph.variable_named(&name) {
        Some(value) if *graph.ty(value) == ty => Ok(value),
        _ => graph.leaf(Some(&name), ty, Origin::Variable(Initial::Zeros)),
    }
}
