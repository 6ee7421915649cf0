//! Attention as products, masks and a softmax, and the rotary embedding.

use tilewright_compiler::Value;
use tilewright_compiler::ops::attention::Undefined;
use tilewright_runtime::DType;

use super::operators::Translation;
use super::writer::{Wire, int, ints};

/// What hides keys by their positions.
pub struct Sight {
    pub is_causal: bool,
    pub window: Option<usize>,
    /// Whether the last input holds live lengths.
    pub is_live: bool,
}

impl Translation<'_> {
    pub fn rotary(&self, inputs: &[Value], x: &[Wire], is_reversed: bool) -> Wire {
        let w = self.writer;
        let [width, pairs] = [self.graph.shape(inputs[0])[3] as i64, self.graph.shape(inputs[1])[2] as i64];
        let [first, second, rest] =
            [[0, pairs], [pairs, 2 * pairs], [2 * pairs, width]].map(|[start, end]| w.slice(x[0], 3, [start, end, 1]));
        let [cosines, sines] = [x[1], x[2]].map(|table| w.op("Unsqueeze", &[table, w.list(&[1])]));
        let [minus, plus] = if is_reversed { ["Add", "Sub"] } else { ["Sub", "Add"] };
        let turned =
            |op: &str, own: Wire, other: Wire| w.op(op, &[w.op("Mul", &[own, cosines]), w.op("Mul", &[other, sines])]);
        w.op_with("Concat", &[turned(minus, first, second), turned(plus, second, first), rest], [int("axis", 3)])
    }

    pub fn attention(&self, inputs: &[Value], x: &[Wire], sight: Sight, scale: f32, undefined: Undefined) -> Wire {
        let w = self.writer;
        let [queries, keys] = [0, 1].map(|side| self.graph.shape(inputs[side])[2]);
        let barred = |allowed: Wire, scores: Wire| w.op("Where", &[allowed, scores, w.scalar(f32::NEG_INFINITY)]);
        let [heads, groups] = [0, 1].map(|side| self.graph.shape(inputs[side])[1]);
        let for_each_head = |grouped: Wire| {
            let sources = Vec::from_iter((0..heads).map(|head| head * groups / heads));
            if groups == heads { grouped } else { w.op_with("Gather", &[grouped, w.sizes(&sources)], [int("axis", 1)]) }
        };
        let transposed_keys = w.op_with("Transpose", &[for_each_head(x[1])], [ints("perm", [0, 1, 3, 2])]);
        let mut scores = w.op("Mul", &[w.op("MatMul", &[x[0], transposed_keys]), w.scalar(scale)]);
        let (inputs, live) = inputs.split_at(inputs.len() - usize::from(sight.is_live));
        let live_column = |column: i64| {
            w.reshape(w.slice(x[inputs.len()], 1, [column, column + 1, 1]), &[self.graph.shape(live[0])[0], 1, 1, 1])
        };
        let key = || w.reshape(w.column(keys), &[keys]);
        let position =
            || if sight.is_live { w.op("Add", &[w.column(queries), live_column(0)]) } else { w.column(queries) };
        if sight.is_causal {
            scores = barred(w.op("LessOrEqual", &[key(), position()]), scores);
        }
        if let Some(window) = sight.window {
            scores = barred(w.op("Less", &[w.op("Sub", &[position(), key()]), w.scalar(window as i64)]), scores);
        }
        if sight.is_live {
            scores = barred(w.op("Less", &[key(), live_column(1)]), scores);
        }
        let may_be_blind = inputs.len() > 3 || sight.is_live || sight.window.is_some();
        let compact =
            |index: usize| inputs.get(index).map(|input| self.repeated.get(input).copied().unwrap_or(x[index]));
        let masked = match (compact(3), compact(4)) {
            (None, _) => scores,
            (Some(mask), _) if self.graph.dtype(inputs[3]) == DType::Bool => barred(mask, scores),
            (Some(term), None) => w.op("Add", &[scores, term]),
            (Some(term), Some(condition)) => w.op("Where", &[condition, w.op("Add", &[scores, term]), term]),
        };
        let mut weights = w.op("Softmax", &[masked]);
        if undefined == Undefined::Zero || undefined == Undefined::ZeroIfBlind && may_be_blind {
            weights = w.op("Where", &[w.op("IsNaN", &[weights]), w.scalar(0f32), weights]);
        }
        w.op("MatMul", &[weights, for_each_head(x[2])])
    }
}
