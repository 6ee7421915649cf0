//! Scaled dot-product attention, over `[batch, heads, positions, width]`.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::attention::Settings;
pub use tilewright_codelets::attention::Undefined;
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Binary, Comparison, Op, Unary};
use tilewright_codelets::gemm::{Format, MicroKernel};
use tilewright_codelets::reduce::Reduction;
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
    pub fn attention(&mut self, operands: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        let (op, inputs) = self.checked_attention(operands, masking, scale)?;
        let [q, _, v] = operands;
        let shape = super::replaced(self.shape(q), 3, self.shape(v)[3]);
        self.apply(op, &inputs, Type::new(self.dtype(q), &shape))
    }

    /// The `f32` weights that [`Self::attention`] gives the values. Their memory is quadratic in the lengths.
    pub fn attention_weights(&mut self, operands: [Value; 3], masking: Masking, scale: Option<f32>) -> Result<Value> {
        let (op, inputs) = self.checked_attention(operands, masking, scale)?;
        op.weights(self, inputs[0], inputs[1], &inputs[3..])
    }

    /// The operator and its inputs.
    fn checked_attention(
        &mut self,
        [q, k, v]: [Value; 3],
        masking: Masking,
        scale: Option<f32>,
    ) -> Result<(Attention, Vec<Value>)> {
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
        Ok((Attention { scale, is_causal, is_gradient: false, undefined, round }, inputs))
    }
}

impl Attention {
    /// Whether the products are in bf16. A gradient gets the same answer as its forward pass, and so the same scores.
    fn is_narrow(&self, target: Target, queries: usize, key_width: usize) -> bool {
        let has_pairs = |round| MicroKernel::fastest(target, round, key_width).format == Format::Bf16Pairs;
        queries.min(key_width) >= MIN_NARROW_SIZE && self.round.is_some_and(has_pairs)
    }

    /// The weights, from other operators. `masks` are the node's last inputs.
    fn weights(&self, graph: &mut Graph, q: Value, k: Value, masks: &[Value]) -> Result<Value> {
        let keys = graph.transpose(k)?;
        let products = graph.matmul(q, keys, graph.dtype(q), DType::F32)?;
        let mut scores = self.scaled(graph, products)?;
        let hidden = graph.fill(Op::Constant(f32::NEG_INFINITY.to_bits()), DType::F32, &[])?;
        match *masks {
            [] => {}
            [shown] if graph.dtype(shown) == DType::Bool => scores = graph.select(shown, scores, hidden)?,
            [terms, ..] => scores = graph.binary(Binary::Add, scores, terms)?,
        }
        if let [terms, condition] = *masks {
            scores = graph.select(condition, scores, terms)?;
        }
        if self.is_causal {
            let shown = graph.lower_triangle([graph.shape(q)[2], graph.shape(k)[2]], 0)?;
            scores = graph.select(shown, scores, hidden)?;
        }
        if self.undefined == Undefined::Nan {
            return graph.softmax(scores, 3, false);
        }
        // A row without a softmax takes that of zeros, so that no NaN reaches a gradient.
        let largest = graph.reduce(Reduction::Max, scores, &[3])?;
        let is_defined = graph.map_one(&[largest], DType::Bool, |builder, x| {
            let [lowest, highest] = [f32::NEG_INFINITY, f32::INFINITY].map(|bound| builder.constant(bound));
            if self.undefined == Undefined::Zero {
                let size = builder.unary(Unary::Abs, x[0]);
                return builder.compare(Comparison::Less, size, highest);
            }
            let is_blind = builder.compare(Comparison::Equal, x[0], lowest);
            builder.not(is_blind)
        })?;
        let is_defined = graph.unsqueeze(is_defined, &[3])?;
        let scores = graph.zero_unless(is_defined, scores)?;
        let weights = graph.softmax(scores, 3, false)?;
        graph.zero_unless(is_defined, weights)
    }

    fn scaled(&self, graph: &mut Graph, value: Value) -> Result<Value> {
        let scale = graph.fill(Op::Constant(self.scale.to_bits()), DType::F32, &[])?;
        graph.binary(Binary::Mul, value, scale)
    }

    /// The weights and the gradient of the scores, from the inputs of a gradient's node.
    fn score_gradient(&self, graph: &mut Graph, inputs: &[Value]) -> Result<[Value; 2]> {
        let [q, k, v, seed] = std::array::from_fn(|index| inputs[index]);
        let weights = self.weights(graph, q, k, &inputs[4..])?;
        let values = graph.transpose(v)?;
        let slopes = graph.matmul(seed, values, graph.dtype(q), DType::F32)?;
        Ok([weights, graph.softmax_gradient(weights, slopes, 3, false)?])
    }

    /// What the gradient's kernel computes, from other operators.
    fn gradient_formula(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let [q, k, _, seed] = std::array::from_fn(|index| inputs[index]);
        let [weights, mut of_scores] = self.score_gradient(graph, inputs)?;
        if let Some(&condition) = inputs.get(5) {
            of_scores = graph.zero_unless(condition, of_scores)?;
        }
        let of_products = self.scaled(graph, of_scores)?;
        let sides = [[of_products, k], [graph.transpose(of_products)?, q], [graph.transpose(weights)?, seed]];
        sides.into_iter().map(|[left, right]| graph.matmul(left, right, graph.dtype(q), DType::F32)).collect()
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
            return backward.of_formula(|graph, inputs| self.gradient_formula(graph, inputs));
        }
        let mut inputs = (0..backward.wanted.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let types = inputs[..3].iter().map(|&input| graph.ty(input).clone()).collect();
        inputs.insert(3, graph.cast(seed, graph.dtype(inputs[0]))?);
        let mut gradients = graph.add(Arc::new(Self { is_gradient: true, ..*self }), &inputs, types, &[])?;
        // The gradient of a mask of floats is that of the scores, so its memory is quadratic in the lengths.
        if backward.wanted.get(3) == Some(&true) {
            let [_, of_scores] = self.score_gradient(graph, &inputs)?;
            gradients.push(of_scores);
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
