//! Scaled dot-product attention, over `[batch, heads, positions, width]`.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::attention::Settings;
pub use tilewright_codelets::attention::Undefined;
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Binary, Op};
use tilewright_codelets::gemm::{Format, MicroKernel};
use tilewright_runtime::{DType, Result, Target, fail};

use super::{Operator, Primitive};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering};

/// Heads lie side by side in memory, so that merging them is free.
const ORDER: [usize; 4] = [0, 2, 1, 3];

/// With fewer queries, or narrower heads, converting the operands to a narrow format would cost what it saves.
const MIN_NARROW_SIZE: usize = 16;

/// Takes the queries, keys and values, then the result's gradient if it is one, and then perhaps a mask and a condition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Attention {
    scale: f32,
    is_causal: bool,
    is_gradient: bool,
    #[serde(default)]
    undefined: Undefined,
    #[serde(default)]
    round: Option<DType>,
}

/// What happens to the scores on their way to the weights. Both tensors broadcast to the scores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Masking {
    /// True for a key that a query may see, or floats that are added to the scores.
    pub mask: Option<Value>,
    /// Where this is false, a mask of floats replaces the score, whatever that is.
    pub condition: Option<Value>,
    /// Whether a query sees only the keys up to its own position.
    pub is_causal: bool,
    /// What a query without a softmax gets.
    pub undefined: Undefined,
    /// The type that the operands of both products may be rounded to, the weights among them. They are rounded only
    /// where that gives a faster micro-kernel. With none, the products are always in `f32`.
    pub round: Option<DType>,
}

impl Graph {
    /// `softmax(scale · q kᵀ) v`.
    pub fn attention(&mut self, [q, k, v]: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        let Masking { mask, condition, is_causal, undefined, round } = masking;
        self.check_float(q)?;
        let dtype = self.dtype(q);
        let shapes = [q, k, v].map(|value| self.shape(value).to_vec());
        let [&[batch, heads, queries, width], &[_, _, keys, _], &[_, _, _, value_width]] =
            shapes.each_ref().map(Vec::as_slice)
        else {
            fail!(Graph, "the queries, keys and values must be [batch, heads, positions, width], not {shapes:?}");
        };
        if [self.ty(k), self.ty(v)]
            != [&Type::new(dtype, &[batch, heads, keys, width]), &Type::new(dtype, &[batch, heads, keys, value_width])]
        {
            fail!(
                Graph,
                "the queries {}, the keys {} and the values {} do not agree",
                self.ty(q),
                self.ty(k),
                self.ty(v)
            );
        }
        if keys == 0 || width == 0 || value_width == 0 {
            fail!(Graph, "there must be a key, and every width must be at least 1, but the shapes are {shapes:?}");
        }
        let scale = scale.unwrap_or((width as f32).sqrt().recip());
        if !scale.is_finite() {
            fail!(Graph, "the scale is {scale}, but must be finite");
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
            let mask = self.map_one(&[mask], dtype, |_, mask| mask[0])?;
            inputs.push(self.broadcast(mask, &[batch, heads, queries, keys])?);
        }
        self.apply(
            Attention { scale, is_causal, is_gradient: false, undefined, round },
            &inputs,
            Type::new(dtype, &[batch, heads, queries, value_width]),
        )
    }
}

impl Attention {
    /// Whether the products are in bf16. A gradient gets the same answer as its forward pass, and so the same scores.
    fn is_narrow(&self, target: Target, queries: usize, key_width: usize) -> bool {
        let has_pairs = |round| MicroKernel::fastest(target, round, key_width).format == Format::Bf16Pairs;
        queries.min(key_width) >= MIN_NARROW_SIZE && self.round.is_some_and(has_pairs)
    }

    /// The gradient of a mask of floats is that of the scores, so its memory is quadratic in the lengths.
    fn mask_gradient(
        &self,
        graph: &mut Graph,
        [q, k, v, seed, mask]: [Value; 5],
        condition: Option<Value>,
    ) -> Result<Value> {
        if self.is_causal {
            fail!(Graph, "the mask of a causal attention has no gradient");
        }
        let round = graph.dtype(q);
        let keys = graph.transpose(k)?;
        let values = graph.transpose(v)?;
        let scores = graph.matmul(q, keys, round, DType::F32)?;
        let slopes = graph.matmul(seed, values, round, DType::F32)?;
        let scores = graph.map_one(&[scores, mask], DType::F32, |builder, x| {
            let scale = builder.constant(self.scale);
            builder.push(Op::MulAdd, &[x[0], scale, x[1]])
        })?;
        let scores = condition.map_or(Ok(scores), |condition| graph.select(condition, scores, mask))?;
        let mut weights = graph.softmax(scores, 3, false)?;
        if self.undefined != Undefined::Nan {
            // `Max` takes the number in place of NaN.
            weights = graph.map_one(&[weights], DType::F32, |builder, x| {
                let zero = builder.constant(0.0);
                builder.binary(Binary::Max, x[0], zero)
            })?;
        }
        graph.softmax_gradient(weights, slopes, 3, false)
    }
}

/// Cuts a run of the batch's heads where samples meet. Gives each sample with those of its own `heads` that are in the run.
fn by_sample(run: Range<usize>, heads: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (run.start / heads..run.end.div_ceil(heads)).map(move |sample| {
        let first = sample * heads;
        (sample, run.start.saturating_sub(first)..heads.min(run.end - first))
    })
}

impl Operator for Attention {
    fn name(&self) -> String {
        if self.is_gradient { "attention gradient" } else { "attention" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        let [q, k, v] = [0, 1, 2].map(|index| graph.shape(node.inputs[index]));
        let keys_seen = |query: usize| if self.is_causal { k[2].min(query + 1) } else { k[2] };
        let scores = (q[0] * q[1]) as f64 * (0..q[2]).map(|query| keys_seen(query) as f64).sum::<f64>();
        // The gradient computes the scores again, and then four more products.
        let terms = if self.is_gradient { 3 * q[3] + 2 * v[3] } else { q[3] + v[3] };
        2.0 * scores * terms as f64
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        let Self { scale, is_causal, is_gradient, undefined, .. } = *self;
        (!is_gradient).then_some(Primitive::Attention { scale, is_causal, undefined })
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        if self.is_gradient {
            return backward.no_second_derivative("attention");
        }
        let mut inputs = (0..backward.wanted.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let types = inputs[..3].iter().map(|&input| graph.ty(input).clone()).collect();
        inputs.insert(3, graph.cast(seed, graph.dtype(inputs[0]))?);
        let mut gradients = graph.add(Arc::new(Self { is_gradient: true, ..*self }), &inputs, types, &[])?;
        if let (&[q, k, v, seed, mask, ..], Some(true)) = (&inputs[..], backward.wanted.get(3)) {
            gradients.push(self.mask_gradient(graph, [q, k, v, seed, mask], inputs.get(5).copied())?);
        }
        Ok(gradients.into_iter().zip(&backward.wanted).map(|(gradient, wanted)| wanted.then_some(gradient)).collect())
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let with_whole_rows = |&input: &Value| match lowering.view_of(input) {
            view if view.strides[3] == 1 || view.shape[3] == 1 => view.clone(),
            _ => lowering.dense(input, &ORDER),
        };
        let inputs: Vec<BufferView> = node.inputs.iter().map(with_whole_rows).collect();
        let outputs: Vec<BufferView> = node.outputs.iter().map(|&output| lowering.output(output, &ORDER)).collect();
        let Self { scale, is_causal, is_gradient, undefined, .. } = *self;
        let [q, k, v] = [0, 1, 2].map(|index| &inputs[index]);
        let seed = inputs.get(3).filter(|_| is_gradient);
        let [mask, condition] = [3, 4].map(|index| inputs.get(index + usize::from(is_gradient)));
        let [shown, terms] = [DType::Bool, DType::F32].map(|dtype| mask.filter(|mask| mask.dtype == dtype));
        let mut views = vec![Some(q), Some(k), Some(v), shown, terms, condition];
        views.extend(seed.into_iter().chain(&outputs).map(Some));
        let queries = q.shape[2];
        let keys = v.shape[2];
        let key_width = q.shape[3];
        let value_width = v.shape[3];
        let is_narrow = self.is_narrow(lowering.machine.target, queries, key_width);
        let settings = Settings { scale, is_causal, undefined, is_narrow };
        let codelet = if is_gradient { built_in::attention_gradient } else { built_in::attention }(q.dtype, settings);

        let heads = q.shape[1];
        let cycles = q.shape[0] * heads * queries * keys * (key_width + value_width + 20) / lowering.machine.lanes();
        let mut calls = lowering.tile_calls(self.name());
        for (tile, share) in lowering.machine.partition(&q.shape[..2], cycles) {
            for (sample, own) in by_sample(share, heads) {
                let first_head =
                    |view: &BufferView| Some(view.at(sample).at(own.start).matrix()?.stepping(view, view.strides[1]));
                let matrices =
                    Vec::from_iter(views.iter().map(|view| view.and_then(first_head).unwrap_or(q.no_rows())));
                calls.add_with(tile, &codelet, &matrices, |vertex| vertex.repeats = own.len());
            }
        }
        lowering.push(calls.task);
        Ok(())
    }
}
