//! Work that need not be done in a run: it has been done already, or it can be done now.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Site;
use crate::graph::{Initial, Origin, Value};
use crate::ops::Primitive;

/// So many earlier nodes with the same inputs are compared with a node, which keeps the pass linear.
const MAX_COMPARED: usize = 64;
/// A larger constant is not worth its room in a saved program.
const MAX_FOLDED_BYTES: usize = 1 << 20;

/// `f(x)` for a second time in one block.
pub fn common_subexpression(site: &mut Site<'_>) -> Option<Value> {
    let key = FxBuildHasher.hash_one((site.node.block, &site.node.inputs, site.graph.ty(site.value())));
    let candidates = site.walk.as_ref()?.computed.get(&key).into_iter().flatten().rev().take(MAX_COMPARED);
    let types = |outputs: &[Value]| Vec::from_iter(outputs.iter().map(|&output| site.graph.ty(output)));
    // An exported result that another rule has replaced now comes from a view of something else.
    let twin = (candidates.filter_map(|&result| site.producer(result)))
        .filter(|earlier| earlier.inputs == site.node.inputs)
        .find(|earlier| earlier.op.equals(&*site.node.op) && types(&earlier.outputs) == types(&site.node.outputs))
        .map(|earlier| earlier.outputs.clone());

    let walk = site.walk.as_mut()?;
    let Some(twin) = twin else {
        walk.computed.entry(key).or_default().push(site.node.outputs[0]);
        return None;
    };
    for (&result, &earlier) in site.node.outputs.iter().zip(&twin).skip(1) {
        walk.replace(result, walk.current(earlier));
    }
    Some(walk.current(twin[0]))
}

/// `f(constants)`, where `f` checks its data, as a gather or an integer division does. Lowering hoists all other work
/// on constants out of the runs, but nothing that might fail, and nothing after that.
pub fn constant(site: &mut Site<'_>) -> Option<Value> {
    let ty = site.graph.ty(site.value());
    let is_checked =
        site.node.op.is_fallible() && matches!(site.node.op.primitive()?, Primitive::Map(_) | Primitive::Gather);
    let is_worthwhile = is_checked && site.node.outputs.len() == 1 && ty.bytes() <= MAX_FOLDED_BYTES;
    if !is_worthwhile || !site.walk.as_ref()?.is_outermost {
        return None;
    }
    let mut folder = site.folder.borrow_mut();
    folder.is_constant(site.graph, site.value()).then_some(())?;
    // The folder remembers these, so the next step of an unrolled loop does not compute all earlier ones again.
    for source in site.node.inputs.iter().map(|&input| site.graph.root(input)) {
        if site.graph.ty(source).bytes() <= MAX_FOLDED_BYTES {
            folder.try_fold(site.graph, source)?;
        }
    }
    // If it does fail, it stays and fails the run.
    let contents = folder.try_fold(site.graph, site.value())?;
    site.graph.leaf(None, ty.clone(), Origin::Constant(Initial::Bytes(contents))).ok()
}
