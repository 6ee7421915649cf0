//! Scaled dot-product attention, over `[batch, heads, positions, width]`.

mod cache;
mod formula;
mod lower;
mod past;

use std::sync::Arc;

pub use cache::CachedHeads;
pub(super) use cache::{Append, Reorder};
pub(super) use past::Past;
use serde::{Deserialize, Serialize};
pub use tilewright_codelets::attention::Undefined;
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result, fail};

use super::{Operator, Primitive, replaced};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Lowering, row_major};
use crate::passes::layout::Layouts;

/// Heads lie side by side in memory, so that merging them is free.
pub(super) const ORDER: [usize; 4] = [0, 2, 1, 3];

/// Takes the queries, keys and values, then the result's gradient if it is one, and then its [`Extras`].
///
/// Several heads of queries may share one of keys and values. A gradient gives those two for each head of queries.
/// Keys of five axes are the panels of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Attention {
    scale: f32,
    is_causal: bool,
    is_gradient: bool,
    #[serde(default)]
    undefined: Undefined,
    #[serde(default)]
    round: Option<DType>,
    #[serde(default)]
    window: Option<usize>,
    #[serde(default)]
    is_live: bool,
}

/// The inputs that an attention may lack, in their order. They are as in [`Masking`].
#[derive(Clone, Copy)]
struct Extras<T> {
    mask: Option<T>,
    condition: Option<T>,
    live: Option<T>,
}

/// What happens to the scores on their way to the weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Masking {
    /// True for a key that a query may see, or floats that are added to the scores. It broadcasts to those.
    pub mask: Option<Value>,
    /// Where this is false, a mask of floats replaces the score, whatever that is. It broadcasts too.
    pub condition: Option<Value>,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
    /// How many keys a query sees up to its own position, at most.
    pub window: Option<usize>,
    /// The result of [`Graph::live_lengths`]. Without it, the first query stands at 0 and all keys are in use.
    pub live: Option<Value>,
    /// What a query without a softmax gets.
    pub undefined: Undefined,
    /// The type that the operands of both products may be rounded to, the weights among them. They are rounded only
    /// where that gives a faster micro-kernel. With none, the products are always in `f32`.
    pub round: Option<DType>,
}

impl Graph {
    /// `softmax(scale · q kᵀ) v`. Each head of `k` and `v` may serve several consecutive heads of `q`.
    pub fn attention(&mut self, operands: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        self.check_operands(operands, self.ty(operands[1]))?;
        self.attend_to_past(operands, masking, scale)?.map_or_else(|| self.add_attention(operands, masking, scale), Ok)
    }

    /// The `f32` weights that [`Self::attention`] gives the values. Their memory is quadratic in the lengths.
    pub fn attention_weights(&mut self, operands: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        self.check_operands(operands, self.ty(operands[1]))?;
        let (op, inputs) = self.attention_node(operands, masking, scale)?;
        op.weights(self, inputs[0], inputs[1], op.extras(&inputs))
    }

    /// For each of `batch` sequences, the position of its first query and the number of its keys that are in use.
    /// Each is a scalar or a vector of integers.
    pub fn live_lengths(&mut self, starts: Value, lengths: Value, batch: usize) -> Result<Value> {
        let mut columns = Vec::new();
        for value in [starts, lengths] {
            let ty = self.ty(value);
            if !ty.dtype.is_integer() || !(ty.shape.is_empty() || ty.shape == [batch]) {
                fail!(
                    Graph,
                    "positions and lengths must be one integer, or one for each of {batch} sequences, not {ty}"
                );
            }
            let wide = self.cast(value, DType::I64)?;
            let each = self.broadcast(wide, &[batch])?;
            columns.push(self.unsqueeze(each, &[1])?);
        }
        self.concat(&columns, 1)
    }

    fn add_attention(&mut self, operands: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        let (op, inputs) = self.attention_node(operands, masking, scale)?;
        let [q, _, v] = operands;
        let shape = replaced(self.shape(q), 3, self.shape(v)[3]);
        self.apply(op, &inputs, Type::new(self.dtype(q), &shape))
    }

    /// `keys` is the type that the keys have as rows. Only those of a cache may hold other floats than the queries.
    fn check_operands(&self, [q, k, v]: [Value; 3], keys: &Type) -> Result {
        self.check_float(q)?;
        let shapes = [self.shape(q), &keys.shape, self.shape(v)];
        let [&[batch, heads, _, width], &[_, groups, length, _], &[_, _, _, value_width]] = shapes else {
            fail!(Graph, "the queries, keys and values must be [batch, heads, positions, width], not {shapes:?}");
        };
        let dtype = self.dtype(if self.ty(k) == keys { q } else { k });
        let needed = [width, value_width].map(|width| Type::new(dtype, &[batch, groups, length, width]));
        if [keys, self.ty(v)] != needed.each_ref() || !heads.is_multiple_of(groups) || heads < groups {
            fail!(Graph, "the queries {}, the keys {keys} and the values {} do not agree", self.ty(q), self.ty(v));
        }
        if length == 0 || width == 0 || value_width == 0 {
            fail!(Graph, "there must be a key, and every width must be at least 1, but the shapes are {shapes:?}");
        }
        Ok(())
    }

    /// The operator and its inputs, for operands that have been checked.
    fn attention_node(
        &mut self,
        [q, k, v]: [Value; 3],
        masking: Masking,
        scale: Option<f32>,
    ) -> Result<(Attention, Vec<Value>)> {
        let Masking { mask, condition, is_causal, window, live, undefined, round } = masking;
        let keys = self.shape(v)[2];
        let scores = replaced(self.shape(q), 3, keys);
        let scale = scale.unwrap_or((self.shape(q)[3] as f32).sqrt().recip());
        if !scale.is_finite() {
            fail!(Graph, "the scale is {scale}, but must be finite");
        }
        if window == Some(0) {
            fail!(Graph, "the window is 0, but must hold at least the query's own position");
        }
        let mut inputs = vec![q, k, v];
        if condition.is_some_and(|condition| {
            self.dtype(condition) != DType::Bool || mask.is_none_or(|mask| !self.dtype(mask).is_float())
        }) {
            fail!(Graph, "a condition must hold bool, and needs a mask of floats");
        }
        for mask in mask.into_iter().chain(condition) {
            // Broadcasting along the keys first keeps any copy of the mask as small as it can be.
            let own = self.shape(mask);
            let rows = [&own[..own.len().saturating_sub(1)], &[keys]].concat();
            let mask = self.broadcast(mask, &rows)?;
            let dtype = if self.dtype(mask) == DType::Bool {
                DType::Bool
            } else {
                self.check_float(mask).map(|()| DType::F32)?
            };
            // The layers of a model mostly share one mask, which a map has just written.
            let is_fresh = self.producer(mask).is_some_and(|node| {
                node.block == self.current_block() && matches!(node.op.primitive(), Some(Primitive::Map(_)))
            });
            let is_ready = is_fresh && self.dtype(mask) == dtype;
            let mask = if is_ready { mask } else { self.map_one(&[mask], dtype, |_, mask| mask[0])? };
            inputs.push(self.broadcast(mask, &scores)?);
        }
        inputs.extend(live);
        // No position is further than this from a key.
        let window = window.filter(|&window| window <= u32::MAX as usize);
        Ok((
            Attention { scale, is_causal, is_gradient: false, undefined, round, window, is_live: live.is_some() },
            inputs,
        ))
    }

    /// Adds up the gradients of the heads that share each of so many `groups`.
    fn sum_groups(&mut self, gradient: Value, groups: usize) -> Result<Value> {
        let shape = self.shape(gradient).to_vec();
        if shape[1] == groups {
            return Ok(gradient);
        }
        // This is the order in which the kernel writes them.
        let by_position = self.move_axis(gradient, 1, 2)?;
        let grouped = self.reshape(by_position, &[shape[0], shape[2], groups, shape[1] / groups, shape[3]])?;
        let sums = self.reduce(Reduction::Sum, grouped, &[3])?;
        self.move_axis(sums, 2, 1)
    }
}

impl Attention {
    fn extras<T: Copy>(&self, inputs: &[T]) -> Extras<T> {
        let (masks, live) = inputs.split_at(inputs.len() - usize::from(self.is_live));
        let first = if self.is_gradient { 4 } else { 3 };
        Extras {
            mask: masks.get(first).copied(),
            condition: masks.get(first + 1).copied(),
            live: live.first().copied(),
        }
    }

    /// About how many of so many keys a query sees. How many are in use is known only at run time.
    fn keys_seen(&self, query: usize, keys: usize) -> usize {
        const TYPICAL_START: usize = 512;
        let after = query + 1 + if self.is_live { TYPICAL_START } else { 0 };
        let end = if self.is_causal { keys.min(after) } else { keys };
        end - self.window.map_or(0, |window| after.saturating_sub(window).min(end))
    }
}

impl Operator for Attention {
    fn name(&self) -> String {
        if self.is_gradient { "attention gradient" } else { "attention" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        if self.is_live {
            return 0.0;
        }
        let [q, v] = [0, 2].map(|index| graph.shape(node.inputs[index]));
        let scores = (q[0] * q[1]) as f64 * (0..q[2]).map(|query| self.keys_seen(query, v[2]) as f64).sum::<f64>();
        // The gradient computes the scores again, and then four more products.
        let terms = if self.is_gradient { 3 * q[3] + 2 * v[3] } else { q[3] + v[3] };
        2.0 * scores * terms as f64
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        let Self { scale, is_causal, is_gradient, undefined, window, is_live, round } = *self;
        (!is_gradient).then_some(Primitive::Attention { scale, is_causal, undefined, window, is_live, round })
    }

    fn is_fallible(&self) -> bool {
        self.is_live
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if self.is_gradient {
            return backward.of_formula(|graph, inputs| self.gradient_formula(graph, inputs));
        }
        if backward.graph.shape(backward.node.inputs[1]).len() == 5 {
            let location = backward.node.location;
            fail!(Graph, "attention at {location} reads a cache, and so has no gradient: train on whole sequences");
        }
        let mut inputs = (0..backward.wanted.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let [heads, groups] = [0, 1].map(|index| graph.shape(inputs[index])[1]);
        let for_each_head = |&input: &Value| Type::new(graph.dtype(input), &replaced(graph.shape(input), 1, heads));
        let types = inputs[..3].iter().map(for_each_head).collect();
        inputs.insert(3, graph.cast(seed, graph.dtype(inputs[0]))?);
        let op = Self { is_gradient: true, ..*self };
        let mut gradients = graph.add(Arc::new(op), &inputs, types, &[])?;
        for gradient in &mut gradients[1..] {
            *gradient = graph.sum_groups(*gradient, groups)?;
        }
        // The gradient of a mask of floats is that of the scores, so its memory is quadratic in the lengths.
        if backward.wanted.get(3) == Some(&true) {
            let [_, of_scores] = op.score_gradient(graph, &inputs)?;
            gradients.push(of_scores);
        }
        Ok(gradients.into_iter().zip(&backward.wanted).map(|(gradient, wanted)| wanted.then_some(gradient)).collect())
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        let Extras { mask, condition, .. } = self.extras(&node.inputs);
        mask.into_iter().chain(condition).for_each(|mask| layouts.prefer(mask, row_major(4)));
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        lower::lower(self, node, lowering);
        Ok(())
    }
}
