//! Lets a model that joins past and new keys in every run, as exported decoders do, use a cache in their place.
//!
//! The importer stands a [`Past`] in for each such input, as long as the capacity allows. An attention over the joined
//! tensors then becomes a write to a cache and an attention over that. So the stand-ins are never computed.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Result, fail};

use super::{CachedHeads, Masking};
use crate::graph::{Graph, Node, Role, Type, Value};
use crate::lower::{BufferView, Lowering};
use crate::ops::{Operator, Primitive, replaced};

/// Has the name of the model's input, and takes the live lengths.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::ops) struct Past(String);

/// A past, and the new rows that follow it.
struct Joined {
    name: String,
    live: Value,
    new: Value,
    ty: Type,
}

impl Graph {
    /// Stands in for the input `name`, whose type is `[batch, heads, positions, width]`. Only `live` of them count.
    pub fn past(&mut self, name: &str, ty: Type, live: Value) -> Result<Value> {
        self.apply(Past(name.into()), &[live], ty)
    }

    /// Whether `value` is such a stand-in.
    pub fn is_past(&self, value: Value) -> bool {
        self.producer(value).is_some_and(|node| node.op::<Past>().is_some())
    }

    /// The attention over a cache, if its keys and values each are a past with new rows. Live lengths in `masking`
    /// replace those of the past.
    pub(super) fn attend_to_past(
        &mut self,
        [q, k, v]: [Value; 3],
        masking: Masking,
        scale: Option<f32>,
    ) -> Result<Option<Value>> {
        let (Some(keys), Some(values)) = (self.joined_past(k), self.joined_past(v)) else { return Ok(None) };
        let variable = |field: &str| self.variable_named(&format!("{}.{field}", keys.name));
        let cache = match (variable("keys"), variable("values")) {
            (Some(keys), Some(values)) => CachedHeads { keys, values },
            _ => self.cached_heads(&keys.name, &keys.ty, values.ty.shape[3], Role::Lent)?,
        };
        let live = masking.live.unwrap_or(keys.live);
        self.append(cache, [keys.new, values.new], live)?;

        // Some exporters merge the batch and the heads.
        let merged = self.shape(q).to_vec();
        let batch = keys.ty.shape[0];
        let unmerged = |graph: &mut Self, x: Value| match *graph.shape(x) {
            [1, all, rows, columns] if merged[0] != batch && all > 1 => {
                graph.reshape(x, &[batch, all / batch, rows, columns])
            }
            [all, rows, columns] if merged[0] != batch && all > 1 => {
                graph.reshape(x, &[batch, all / batch, rows, columns])
            }
            _ => Ok(x),
        };
        let [mask, condition] =
            [masking.mask, masking.condition].map(|mask| mask.map(|mask| unmerged(self, mask)).transpose());
        let masking = Masking { mask: mask?, condition: condition?, live: Some(live), ..masking };
        let q = unmerged(self, q)?;
        let heads = self.cached_attention(q, cache, masking, scale)?;
        self.reshape(heads, &replaced(&merged, 3, values.ty.shape[3])).map(Some)
    }

    /// What `operand` is a view of, if that is a past with new rows, and the views at most repeat its heads.
    fn joined_past(&self, operand: Value) -> Option<Joined> {
        let root = self.root(operand);
        let concat = self.producer(root).filter(|node| node.op.joins() == Some(2))?;
        let &[past, new] = &concat.inputs[..] else { return None };
        let past = self.producer(past)?;
        let (Past(name), ty) = (past.op()?, self.ty(root));
        self.only_repeats_heads(operand, root)?.then(|| Joined {
            name: name.clone(),
            live: past.inputs[0],
            new,
            ty: ty.clone(),
        })
    }

    /// It follows the elements along each axis, from two opposite corners, back through the views.
    fn only_repeats_heads(&self, view: Value, root: Value) -> Option<bool> {
        let (&[batch, heads, rows, width], &[own_batch, groups, ..]) = (self.shape(view), self.shape(root)) else {
            return None;
        };
        let repeats = (batch * heads).checked_div(own_batch * groups).filter(|&repeats| repeats > 0)?;
        let is_alike = self.shape(root)[2..] == [rows, width] && repeats * own_batch * groups == batch * heads;
        if !is_alike || batch != own_batch && batch != 1 || rows * width == 0 {
            return None;
        }
        let sizes = [batch * heads, rows, width];
        for corner in [[0; 3], sizes.map(|size| size - 1)] {
            for (axis, size) in sizes.into_iter().enumerate() {
                // A few positions tell a long axis from any other that views could make.
                for index in (0..size).step_by(size.div_ceil(16) | 1).chain([1.min(size - 1)]) {
                    let mut at = corner;
                    at[axis] = index;
                    let position = |head: usize| (head * rows + at[1]) * width + at[2];
                    if self.position_in_root(view, position(at[0]))? != position(at[0] / repeats) {
                        return Some(false);
                    }
                }
            }
        }
        Some(true)
    }

    /// The row-major position, in its root, of an element of a view.
    fn position_in_root(&self, mut view: Value, mut position: usize) -> Option<usize> {
        while let Some(node) = self.producer(view).filter(|node| node.op.is_view()) {
            let source = BufferView::detached(self.ty(node.inputs[0]));
            let seen = match node.op.primitive()? {
                Primitive::Reshape => source,
                Primitive::Permute(order) => source.permuted(order),
                Primitive::Broadcast => source.broadcast(self.shape(view)),
                Primitive::Slice { axis, start } => source.sliced(axis, &(start..start + self.shape(view)[axis])),
                _ => return None,
            };
            position = seen.offset + seen.offset_of(position);
            view = node.inputs[0];
        }
        Some(position)
    }

    /// The inputs that `results` and the caches need. It fails if they need a past itself, or if one of `masks` is more
    /// than the mask of an attention over a cache. Those have a column for each position of the capacity, of which the
    /// ones that are not in use must reach no result.
    pub fn check_pasts(&self, results: &[Value], masks: &[Value]) -> Result<FxHashSet<Value>> {
        let mut needed = FxHashSet::from_iter(results.iter().copied());
        let mut nodes = Vec::new();
        for node in self.nodes.iter().rev() {
            if node.has_effect() || node.outputs.iter().any(|output| needed.contains(output)) {
                needed.extend(&node.inputs);
                nodes.push(node);
            }
        }
        let mut masks = FxHashSet::from_iter(masks.iter().copied());
        for node in nodes.into_iter().rev() {
            if let Some(Past(name)) = node.op() {
                fail!(Graph, "`{name}` is used by more than an attention of the usual form, so no cache can hold it");
            }
            let Some(first) = node.inputs.iter().position(|input| masks.contains(input)) else { continue };
            let columns = |value: Value| self.shape(value).last();
            let keeps_columns = match node.op.primitive() {
                Some(Primitive::Attention { is_live: true, .. }) if first >= 3 => continue,
                Some(Primitive::Permute(order)) => order.last() == Some(&(order.len() - 1)),
                Some(Primitive::Map(_) | Primitive::Reshape | Primitive::Broadcast | Primitive::Slice { .. }) => {
                    columns(node.outputs[0]) == columns(node.inputs[first])
                }
                _ => false,
            };
            if !keeps_columns || node.outputs.iter().any(|output| results.contains(output)) {
                fail!(Graph, "{} grows with the past, but is no mask of an attention", node.location);
            }
            masks.extend(&node.outputs);
        }
        Ok(needed)
    }
}

impl Operator for Past {
    fn name(&self) -> String {
        "past".into()
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Internal, "`{}` stands in for a cache, and cannot be computed", self.0)
    }
}
