//! `If`.

use tilewright_compiler::Value;
use tilewright_compiler::ops::control::{Arm, Mark};
use tilewright_runtime::{Error, ErrorKind};

use super::control::{items, tensors};
use super::prelude::*;
use crate::proto;

table! {
    n;
    "If" => branch(n),
}

/// Why a branch cannot be imported.
struct Obstacle {
    error: Error,
    /// Whether the branch itself is invalid at these sizes. Otherwise it needs data that are unknown at compile time, or it
    /// exceeds a limit.
    is_invalid: bool,
}

/// The condition is tested at run time, unless it is a constant or must become one for the results to have a shape.
fn branch(n: &Node<'_>) -> Result<Vec<Item>> {
    let condition = n.input(0)?.boolean()?.scalar()?;
    let graphs = [n.graph("then_branch")?, n.graph("else_branch")?];
    let only_taken = |is_true: bool| n.enter(graphs[usize::from(!is_true)], Vec::new());
    if condition.is_constant() {
        return only_taken(condition.truth()?);
    }

    let start = n.graph.borrow().mark();
    let traced = graphs.map(|graph| trace(n, graph));
    let obstacle = match &traced {
        [Ok(then), Ok(otherwise)] => {
            match select(condition, start, [then, otherwise].map(|arm| Arm::Runs(values(arm)))) {
                Ok(results) => return Ok(items(&results)),
                Err(error) => error,
            }
        }
        [Err(obstacle), _] | [_, Err(obstacle)] => obstacle.error.clone(),
    };
    let unknown = match condition.truth() {
        Ok(is_true) => return only_taken(is_true),
        Err(unknown) => unknown,
    };

    // A model may have a branch for each of several sizes, as one for each sample rate.
    let failing = |Obstacle { error, .. }| Arm::Fails(format!("the branch that is taken cannot run: {error}"));
    let arms = match traced {
        [Ok(then), Err(otherwise)] if otherwise.is_invalid => [Arm::Runs(values(&then)), failing(otherwise)],
        [Err(then), Ok(otherwise)] if then.is_invalid => [failing(then), Arm::Runs(values(&otherwise))],
        _ => return Err(unknown.about(format_args!("its branches cannot both be computed ({obstacle})"))),
    };
    select(condition, start, arms).map(|results| items(&results))
}

fn trace<'a>(n: &Node<'a>, graph: &'a proto::Graph) -> Result<Vec<Tensor<'a>>, Obstacle> {
    let results = n.enter(graph, Vec::new()).map_err(|error| {
        let is_invalid = !n.lacks_elements.get() && error.kind() != ErrorKind::OutOfMemory;
        Obstacle { error, is_invalid }
    })?;
    tensors(n, &results).map_err(|error| Obstacle { error, is_invalid: false })
}

/// The results of the arm that `condition` picks. Both have been traced since `start`.
pub(super) fn select<'a>(condition: Tensor<'a>, start: Mark, arms: [Arm<Vec<Value>>; 2]) -> Result<Vec<Tensor<'a>>> {
    let importer = condition.importer;
    let sources = arms.iter().find_map(Arm::body).cloned().unwrap_or_default();
    let results = importer.graph.borrow_mut().close_branch(start, condition.value, arms)?;
    Ok(importer.as_narrow_as(results, &sources))
}
