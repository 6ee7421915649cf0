//! The sums that a batch norm and its gradient take for each channel, in one pass and with no tensor of their terms.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::built_in;
use tilewright_codelets::expr::{Binary, Unary};
use tilewright_codelets::reduce::{Chunks, Items, Reduction};
use tilewright_runtime::{DType, Result, fail};

use super::conv::channels_last;
use super::{Operator, Primitive};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::Lowering;
use crate::passes::layout::Layouts;

/// A chunk has about so many elements, unless it would then have too few rows to be worth its sums.
const CHUNK_ELEMENTS: usize = 16 << 10;
const MIN_CHUNK_ROWS: usize = 32;
/// Longer chunks would lose precision.
const MAX_CHUNK_ROWS: usize = 1 << 10;

/// Takes `a`, `b`, and a centre of each for each channel. It gives the sums of `a - centre` and of
/// `(a - centre) × (b - centre)` over all axes but axis 1.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ChannelSums;

/// `(x - mean) × gain + bias`, with one of each for each channel. It only stands in for a map while gradients are taken.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ChannelAffine;

impl Graph {
    /// Whether [`Self::channel_sums`] takes this tensor.
    pub(crate) fn has_channels(&self, x: Value) -> bool {
        let ty = self.ty(x);
        ty.shape.len() >= 2 && ty.elements() > 0 && matches!(ty.dtype, DType::F32 | DType::F16 | DType::Bf16)
    }

    /// The results of [`ChannelSums`], for tensors of one type with their `f32` centres.
    pub(crate) fn channel_sums(&mut self, [a, b]: [Value; 2], centres: [Value; 2]) -> Result<[Value; 2]> {
        let sums = Type::new(DType::F32, &self.shape(a)[1..2]);
        let sums = self.add(Arc::new(ChannelSums), &[a, b, centres[0], centres[1]], vec![sums; 2], &[])?;
        Ok([sums[0], sums[1]])
    }

    /// What `build` gives, which must be [`ChannelAffine`] of `inputs`. It gets that operator's gradient.
    pub(crate) fn as_channel_affine(
        &mut self,
        inputs: [Value; 4],
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let stand_in = self.apply(ChannelAffine, &inputs, self.ty(inputs[0]).clone())?;
        build(self).inspect(|&result| self.detours.stand_ins.push([result, stand_in]))
    }
}

impl Operator for ChannelSums {
    fn name(&self) -> String {
        "channel sums".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::ChannelSums)
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.of_formula(|graph, inputs| {
            let mut centred = |side: usize| {
                let centre = graph.align_with_channels(inputs[2 + side], inputs[side])?;
                graph.binary(Binary::Sub, inputs[side], centre)
            };
            let [a, b] = [centred(0)?, centred(1)?];
            let axes = Vec::from_iter((0..graph.shape(a).len()).filter(|&axis| axis != 1));
            [a, graph.binary(Binary::Mul, a, b)?]
                .into_iter()
                .map(|terms| graph.reduce(Reduction::Sum, terms, &axes))
                .collect()
        })
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        for &side in &node.inputs[..2] {
            layouts.prefer(side, channels_last(layouts.shape(side).len()));
        }
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let order = channels_last(lowering.graph.shape(node.inputs[0]).len());
        let sides = [0, 1].map(|index| lowering.dense(node.inputs[index], &order));
        let centres = [2, 3].map(|index| lowering.dense_row_major(node.inputs[index]));
        let channels = sides[0].shape[1];
        let length = sides[0].elements() / channels;
        let rows = (CHUNK_ELEMENTS / channels).clamp(MIN_CHUNK_ROWS, MAX_CHUNK_ROWS);
        let chunks = Chunks { length, count: length.div_ceil(rows).next_power_of_two() };
        let partial = [(); 2].map(|()| lowering.temporary("partial results", DType::F32, &[chunks.count, channels]));
        let cycles = 3 * length * channels.div_ceil(lowering.machine.lanes());
        let mut calls = lowering.tile_calls(self.name());
        for (tile, items) in lowering.machine.partition(&[chunks.count], cycles) {
            let rows = chunks.rows(items.start).start..chunks.rows(items.end - 1).end;
            let views = [
                sides.each_ref().map(|side| side.matrix_rows(&rows, channels)),
                centres.each_ref().map(|centre| centre.one_row(&(0..channels))),
                partial.each_ref().map(|sums| sums.matrix_rows(&items, channels)),
            ];
            let codelet = built_in::channel_sums(sides[0].dtype, Items { chunks, first: items.start });
            calls.add(tile, &codelet, views.as_flattened());
        }
        lowering.push(calls.task);
        for (&output, partial) in node.outputs.iter().zip(&partial) {
            if lowering.is_used(output) {
                let sums = lowering.output_row_major(output);
                lowering.reduce(Reduction::Sum, partial, [1, chunks.count, channels], &sums);
            }
        }
        Ok(())
    }
}

impl Operator for ChannelAffine {
    fn name(&self) -> String {
        "batch norm".into()
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let [x, mean, gain] = [backward.input(0)?, backward.input(1)?, backward.input(2)?];
        let seed = backward.seed();
        let graph = &mut *backward.graph;
        let seed = graph.cast(seed, graph.dtype(x))?;
        let zeros = graph.zeros(DType::F32, &graph.ty(mean).shape.clone())?;
        let [of_bias, of_gain] = graph.channel_sums([seed, x], [zeros, mean])?;
        let of_mean = graph.map_one(&[of_bias, gain], DType::F32, |builder, x| {
            let product = builder.binary(Binary::Mul, x[0], x[1]);
            builder.unary(Unary::Neg, product)
        })?;
        let gain = graph.align_with_channels(gain, x)?;
        let of_x = graph.binary(Binary::Mul, seed, gain)?;
        backward.each(|_, index| Ok([of_x, of_mean, of_gain, of_bias][index]))
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Internal, "nothing reads the result of a stand-in");
    }
}
