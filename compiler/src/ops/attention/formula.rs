//! Attention from other operators, for dropout, for a bias that learns, and for second derivatives.

use tilewright_codelets::expr::{Binary, Comparison, Op, Unary};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Result};

use super::{Attention, Extras, Undefined};
use crate::graph::{Graph, Value};

impl Graph {
    /// Repeats each head of grouped keys or values, so that there are so many `heads`.
    pub fn repeat_heads(&mut self, grouped: Value, heads: usize) -> Result<Value> {
        let &[batch, groups, length, width] = self.shape(grouped) else { return Ok(grouped) };
        if groups == heads {
            return Ok(grouped);
        }
        let single = self.unsqueeze(grouped, &[2])?;
        let repeated = self.broadcast(single, &[batch, groups, heads / groups, length, width])?;
        self.reshape(repeated, &[batch, heads, length, width])
    }
}

impl Attention {
    /// Which keys each query's position lets it see, unless that is all of them.
    fn seen_by_position(&self, graph: &mut Graph, sizes: [usize; 2], live: Option<Value>) -> Result<Option<Value>> {
        if live.is_none() && self.window.is_none() {
            return self.is_causal.then(|| graph.lower_triangle(sizes, 0)).transpose();
        }
        let queries = graph.table(sizes[0], |query| query)?;
        let mut inputs = vec![graph.unsqueeze(queries, &[1])?, graph.table(sizes[1], |key| key)?];
        if let Some(live) = live {
            let live = graph.unsqueeze(live, &[1, 2])?;
            inputs.extend([graph.slice(live, 3, 0..1)?, graph.slice(live, 3, 1..2)?]);
        }
        let seen = graph.map_one(&inputs, DType::Bool, |builder, x| {
            let position = x.get(2).map_or(x[0], |&start| builder.binary_of(DType::I64, Binary::Add, x[0], start));
            let distance = builder.binary_of(DType::I64, Binary::Sub, position, x[1]);
            let mut bounds = Vec::from_iter(x.get(3).map(|&length| [x[1], length]));
            bounds.extend(self.is_causal.then(|| [builder.integer(-1), distance]));
            bounds.extend(self.window.map(|window| [distance, builder.integer(window as i64)]));
            let tests =
                Vec::from_iter(bounds.iter().map(|&[a, b]| builder.compare_of(DType::I64, Comparison::Less, a, b)));
            tests[1..].iter().fold(tests[0], |all, &test| builder.both(all, test))
        });
        seen.map(Some)
    }

    /// The weights.
    pub(super) fn weights(&self, graph: &mut Graph, q: Value, k: Value, extras: Extras<Value>) -> Result<Value> {
        let k = graph.repeat_heads(k, graph.shape(q)[1])?;
        let keys = graph.transpose(k)?;
        let products = graph.matmul(q, keys, graph.dtype(q), DType::F32)?;
        let mut scores = self.scaled(graph, products)?;
        let hidden = graph.fill(Op::Constant(f32::NEG_INFINITY.to_bits()), DType::F32, &[])?;
        match extras.mask {
            None => {}
            Some(shown) if graph.dtype(shown) == DType::Bool => scores = graph.select(shown, scores, hidden)?,
            Some(terms) => scores = graph.binary(Binary::Add, scores, terms)?,
        }
        if let (Some(terms), Some(condition)) = (extras.mask, extras.condition) {
            scores = graph.select(condition, scores, terms)?;
        }
        if let Some(shown) = self.seen_by_position(graph, [graph.shape(q)[2], graph.shape(k)[2]], extras.live)? {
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
    pub(super) fn score_gradient(&self, graph: &mut Graph, inputs: &[Value]) -> Result<[Value; 2]> {
        let [q, k, v, seed] = std::array::from_fn(|index| inputs[index]);
        let weights = self.weights(graph, q, k, self.extras(inputs))?;
        let v = graph.repeat_heads(v, graph.shape(q)[1])?;
        let values = graph.transpose(v)?;
        let slopes = graph.matmul(seed, values, graph.dtype(q), DType::F32)?;
        Ok([weights, graph.softmax_gradient(weights, slopes, 3, false)?])
    }

    /// What the gradient's kernel computes, from other operators.
    pub(super) fn gradient_formula(&self, graph: &mut Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let [q, k, _, seed] = std::array::from_fn(|index| inputs[index]);
        let [weights, mut of_scores] = self.score_gradient(graph, inputs)?;
        if let Some(condition) = self.extras(inputs).condition {
            of_scores = graph.zero_unless(condition, of_scores)?;
        }
        let of_products = self.scaled(graph, of_scores)?;
        let k = graph.repeat_heads(k, graph.shape(q)[1])?;
        let sides = [[of_products, k], [graph.transpose(of_products)?, q], [graph.transpose(weights)?, seed]];
        sides.into_iter().map(|[left, right]| graph.matmul(left, right, graph.dtype(q), DType::F32)).collect()
    }
}
