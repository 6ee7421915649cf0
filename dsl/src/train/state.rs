//! The variables that optimisers, accumulators and loss scales keep for themselves.

use tilewright_codelets::expr::{Builder, Id, Op};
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

/// The name `owner.parameter.field`.
pub(crate) fn state_name(graph: &Graph, owner: &str, parameter: Value, field: &str) -> String {
    format!("{owner}.{}.{field}", graph.name(parameter))
}

/// The variable `owner.parameter.field`. It starts as zeros, and programs share it.
pub(crate) fn for_parameter(graph: &mut Graph, owner: &str, parameter: Value, field: &str, ty: Type) -> Result<Value> {
    let name = state_name(graph, owner, parameter, field);
    match graph.variable_named(&name) {
        Some(value) if *graph.ty(value) == ty => Ok(value),
        _ => graph.leaf(Some(&name), ty, Origin::Variable(Initial::Zeros)),
    }
}

/// Assigns `targets` the results of `rule` where all `conditions` are true. `rule` takes the targets, and then `others`.
pub(crate) fn update_if(
    graph: &mut Graph,
    targets: &[Value],
    others: &[Value],
    conditions: &[Value],
    rule: impl FnOnce(&mut Builder, &[Id]) -> Vec<Id>,
) -> Result {
    let dtypes: Vec<DType> = targets.iter().map(|&target| graph.dtype(target)).collect();
    graph.update(targets, &[targets, others, conditions].concat(), |builder, x| {
        let (operands, conditions) = x.split_at(x.len() - conditions.len());
        let mut results = rule(builder, operands);
        for ((result, &old), dtype) in results.iter_mut().zip(x).zip(dtypes) {
            *result = conditions.iter().fold(*result, |new, &condition| builder.select(condition, new, old));
            if dtype.is_float() {
                *result = builder.push(Op::Detach, &[*result]);
            }
        }
        results
    })
}
