//! Two views of one kind in a row are one view. A reshape that the strides cannot express is a copy, so this saves copies.

use super::Site;
use crate::graph::Value;
use crate::ops::view::View;

pub fn chain(site: &mut Site<'_>) -> Option<Value> {
    let outer = site.node.op::<View>()?;
    let shape = site.graph.shape(site.value()).to_vec();
    let input = site.node.inputs[0];
    if *outer == View::Reshape && site.graph.shape(input) == shape {
        // Such a view keeps the contents of a variable, or gives a result a number of its own.
        let is_needed = site.graph.is_variable(input) || site.walk.as_ref()?.is_exported(site.value());
        return (!is_needed).then_some(input);
    }
    let node = site.producer(input)?;
    let x = node.inputs.first().copied()?;
    let merged = match (node.op::<View>()?, outer) {
        (View::Reshape, View::Reshape) => site.graph.reshape(x, &shape),
        (View::Broadcast, View::Broadcast) => site.graph.broadcast(x, &shape),
        (View::Permute(first), View::Permute(second)) => {
            let order: Vec<usize> = second.iter().map(|&axis| first[axis]).collect();
            site.graph.permute(x, &order)
        }
        (&View::Slice { axis, start }, &View::Slice { axis: again, start: more }) if axis == again => {
            site.graph.slice(x, axis, start + more..start + more + shape[axis])
        }
        _ => return None,
    };
    merged.ok()
}
