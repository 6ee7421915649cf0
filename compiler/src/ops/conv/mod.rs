//! One general convolution. Its three passes are the partial derivatives of one sum, so each one's gradients are the
//! other two.

pub(crate) mod direct;
mod geometry;
mod padding;
mod partial;
mod reach;
pub(crate) mod sliding;
mod staging;
pub(crate) mod weights;
mod wide;
mod window;
pub(crate) mod winograd;

use std::{fmt, ops::Range, sync::Arc};

pub(crate) use geometry::Geometry;
pub(super) use padding::FoldPadding;
pub use padding::PaddingMode;
use serde::{Deserialize, Serialize};
use tilewright_runtime::{DType, Result, fail};
pub(super) use wide::WideConv;
pub use window::{Axis, Transform, Window};

use super::{Operator, Primitive};
use crate::Machine;
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{Banding, BufferView, Lowering, ProductResults, Task};
use crate::passes::layout::Layouts;
pub use crate::plan::{Constraints, Method, Plan, Request};
use crate::plan::{Planned, WORD};

/// The sizes and parameters of a convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConvShape {
    /// The number of images.
    pub batch: usize,
    /// The number of groups of channels, which do not mix.
    pub groups: usize,
    /// In one group.
    pub input_channels: usize,
    /// In one group.
    pub output_channels: usize,
    /// The spatial axes.
    pub axes: Vec<Axis>,
}

/// Which of the three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Pass {
    /// The output, from the input and the weights.
    Forward,
    /// The input's gradient, from the output's and the weights.
    Input,
    /// The weights' gradient, from the input and the output's gradient.
    Weights,
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["forward", "input gradient", "weights gradient"][*self as usize])
    }
}

impl Pass {
    /// The passes whose results are shaped like this one's operands.
    pub(crate) fn operands(self) -> [Self; 2] {
        match self {
            Self::Forward => [Self::Input, Self::Weights],
            Self::Input => [Self::Forward, Self::Weights],
            Self::Weights => [Self::Input, Self::Forward],
        }
    }

    /// The order in memory of the result's axes: channels are innermost, and kernel positions outermost.
    fn order(self, rank: usize) -> Vec<usize> {
        if self == Self::Weights { (2..rank).chain([1, 0]).collect() } else { channels_last(rank) }
    }
}

pub(crate) fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

impl ConvShape {
    /// Checks an input `[batch, channels, field…]` against weights `[output channels, channels of a group, kernel…]`.
    pub fn new(input: &[usize], weights: &[usize], groups: usize, windows: &[Window]) -> Result<Self> {
        if input.len() != windows.len() + 2 || weights.len() != input.len() {
            let spatial = windows.len();
            let rank = windows.len() + 2;
            fail!(
                Graph,
                "{spatial} spatial axes need an input and weights of rank {rank}, not {input:?} and {weights:?}"
            );
        }
        if Some(input[1]) != groups.checked_mul(weights[1]) {
            let has = input[1];
            let each = weights[1];
            fail!(Graph, "the input {input:?} has {has} channels, but the weights {weights:?} take {groups} × {each}");
        }
        if !weights[0].is_multiple_of(groups) {
            fail!(Graph, "the {} output channels of the weights {weights:?} do not make {groups} groups", weights[0]);
        }
        let axis = |(axis, &window): (usize, &Window)| Axis::new(window, input[2 + axis], weights[2 + axis]);
        let axes = windows.iter().enumerate().map(axis).collect::<Result<_>>()?;
        Ok(Self {
            batch: input[0],
            groups,
            input_channels: weights[1],
            output_channels: weights[0] / groups.max(1),
            axes,
        })
    }

    /// The shape of a pass's result.
    pub fn result(&self, pass: Pass) -> Vec<usize> {
        let (leading, size): (_, fn(&Axis) -> usize) = match pass {
            Pass::Forward => ([self.batch, self.groups * self.output_channels], |axis| axis.output),
            Pass::Input => ([self.batch, self.groups * self.input_channels], |axis| axis.input),
            Pass::Weights => ([self.groups * self.output_channels, self.input_channels], |axis| axis.kernel),
        };
        leading.into_iter().chain(self.axes.iter().map(size)).collect()
    }

    /// If some padding repeats the input: the same convolution of an input that holds that padding.
    fn over_padded_field(&self) -> Option<Self> {
        let repeats = self.axes.iter().any(|axis| axis.window.input.mode != PaddingMode::Zeros);
        repeats.then(|| Self { axes: self.axes.iter().map(Axis::over_padded_field).collect(), ..*self })
    }

    /// The channels of a group that a pass sums over. For the weights' gradient, those of the input.
    fn summed_channels(&self, pass: Pass) -> usize {
        if pass == Pass::Input { self.output_channels } else { self.input_channels }
    }

    /// The channels of a group that are the columns of a pass's product.
    fn produced_channels(&self, pass: Pass) -> usize {
        if pass == Pass::Input { self.input_channels } else { self.output_channels }
    }

    /// The operations of any one pass by the direct method, counting the taps that meet padding too.
    fn flops(&self) -> f64 {
        let channels = [self.batch, self.groups, self.input_channels, self.output_channels];
        let taps = self.axes.iter().flat_map(|axis| [axis.output, axis.kernel]);
        2.0 * channels.into_iter().chain(taps).map(|size| size as f64).product::<f64>()
    }

    /// The pixels of an image, or the positions of the kernel, in a pass's result.
    pub(crate) fn pixels(&self, pass: Pass) -> usize {
        self.result(pass)[2..].iter().product()
    }
}

/// One pass of a convolution. Operands are rounded to `round`, and sums are `f32`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    shape: Arc<ConvShape>,
    pass: Pass,
    round: DType,
    /// One for each pass, because the gradients of a pass are the other two.
    pub constraints: [Constraints; 3],
}

impl Conv {
    /// Without constraints.
    pub fn new(shape: ConvShape, pass: Pass, round: DType) -> Self {
        Self { shape: Arc::new(shape), pass, round, constraints: Default::default() }
    }

    /// What the planner is asked, for operands of these types.
    pub fn request(&self, dtypes: [DType; 2]) -> Request {
        let Self { shape, pass, round, constraints } = self.before_folding().unwrap_or_else(|| self.clone());
        Request { shape, pass, dtypes, round, constraints: constraints[pass as usize] }
    }

    /// If this is an input's gradient that needs a [`FoldPadding`], the pass that comes before that.
    fn before_folding(&self) -> Option<Self> {
        let shape = (self.pass == Pass::Input).then(|| self.shape.over_padded_field()).flatten()?;
        Some(Self { shape: Arc::new(shape), ..*self })
    }
}

impl Graph {
    /// One pass of a convolution, with the operands that [`Pass`] lists.
    pub fn conv(&mut self, conv: Conv, operands: [Value; 2], dtype: DType) -> Result<Value> {
        operands.iter().try_for_each(|&operand| self.check_float(operand))?;
        self.check_conv_operands(&conv.shape, conv.pass, operands)?;
        let shape = conv.shape.result(conv.pass);
        if let Some(padded) = conv.before_folding() {
            let field = self.conv(padded, operands, dtype)?;
            return self.apply(FoldPadding(conv.shape.axes.clone()), &[field], Type { dtype, shape });
        }
        let summed = if conv.pass == Pass::Weights { DType::F32 } else { dtype };
        let sums = self.apply(conv, &operands, Type { dtype: summed, shape })?;
        self.cast(sums, dtype)
    }

    fn check_conv_operands(&self, shape: &ConvShape, pass: Pass, operands: [Value; 2]) -> Result {
        for (operand, role) in operands.into_iter().zip(pass.operands()) {
            if self.shape(operand) != shape.result(role) {
                let name = self.describe(operand);
                let has = self.shape(operand);
                let needed = shape.result(role);
                fail!(Graph, "{name} has the shape {has:?}, but this convolution needs {needed:?}");
            }
        }
        Ok(())
    }
}

impl Operator for Conv {
    fn name(&self) -> String {
        let name = match self.pass {
            Pass::Forward => "conv",
            Pass::Input => "conv input gradient",
            Pass::Weights => "conv weight gradient",
        };
        name.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, _: &Node, _: &Graph) -> f64 {
        self.shape.flops()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Conv { shape: &self.shape, pass: self.pass, round: self.round })
    }

    fn takes_epilogue(&self) -> bool {
        self.pass != Pass::Weights
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.each(|backward, index| {
            let pass = self.pass.operands()[index];
            let other = backward.input(1 - index)?;
            let seed = backward.seed();
            let operands = pass.operands().map(|role| if role == self.pass { seed } else { other });
            let dtype = backward.graph.gradient_type(backward.node.inputs[index]);
            backward.graph.conv(Self { pass, ..self.clone() }, operands, dtype)
        })
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        let roles = self.pass.operands().into_iter().chain([self.pass]);
        for (&value, role) in node.inputs.iter().chain(&node.outputs).zip(roles) {
            layouts.prefer(value, role.order(self.shape.axes.len() + 2));
        }
    }

    fn works_in_bands(&self) -> bool {
        self.pass != Pass::Weights
    }

    fn banding(&self, node: &Node, lowering: &Lowering<'_>) -> Option<Banding> {
        /// The pixels of a sequence that a band is made of: whole micro-tiles, and whole blocks of a sliding kernel.
        const SEQUENCE_UNIT: usize = 24;
        let request = self.request_of(node, lowering.graph);
        if request.is_empty() || request.constraints != Constraints::default() {
            return None;
        }
        let plan = request.plan(Machine { tiles: 1, threads: 1, ..lowering.machine }).ok()?;
        let result = self.shape.result(self.pass);
        let is_whole = ProductResults::is_one_task(lowering, node, &channels_last(result.len()));
        (is_whole && !matches!(plan.method, Method::Winograd | Method::WideWinograd)).then(|| Banding {
            rows: self.shape.batch * self.shape.pixels(self.pass),
            unit: if let [_, _, _, .., line @ (2..)] = result[..] { line } else { SEQUENCE_UNIT },
            cycles: plan.cycles,
            weight_bytes: self.shape.result(Pass::Weights).iter().product::<usize>() * WORD,
            reads: Box::new(move |pixels| plan.geometry.classes(pixels).1),
        })
    }

    fn lower_in_bands(&self, node: &Node, lowering: &mut Lowering<'_>, bands: &[Range<usize>]) -> Result<Task> {
        let (plan, operands) = self.prepare(node, lowering)?;
        let (task, results) = lower_by_rows(&plan, node, operands, Some(bands), lowering);
        Ok(results.described(task))
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        if self.request_of(node, lowering.graph).is_empty() {
            lowering.zeros(node.outputs[0], &self.pass.order(self.shape.axes.len() + 2));
            return node.epilogue.as_ref().map_or(Ok(()), |map| map.op.lower(map, lowering));
        }
        let (plan, operands) = self.prepare(node, lowering)?;
        if matches!(plan.method, Method::Winograd | Method::WideWinograd) {
            return winograd::lower(&plan, node, operands, lowering);
        }
        if self.pass != Pass::Weights {
            let (task, results) = lower_by_rows(&plan, node, operands, None, lowering);
            return results.close(lowering, task);
        }
        match sliding::Scheme::of(&plan) {
            Some(scheme) => scheme.lower_weights(&plan.tiling, node, operands, lowering),
            None => weights::lower(&plan, node, operands, lowering),
        }
        Ok(())
    }
}

impl Conv {
    fn request_of(&self, node: &Node, graph: &Graph) -> Request {
        self.request([0, 1].map(|index| graph.dtype(node.inputs[index])))
    }

    /// The plan, and the operands in the layouts that every method reads.
    fn prepare(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result<(Arc<Plan>, [BufferView; 2])> {
        let rank = self.shape.axes.len() + 2;
        let operands = [0, 1].map(|index| lowering.dense(node.inputs[index], &self.pass.operands()[index].order(rank)));
        let plan = self.request_of(node, lowering.graph).plan(lowering.machine)?;
        lowering.plans.push(Planned { plan: plan.clone(), scratch: Vec::new(), shared: None });
        Ok((plan, operands))
    }
}

/// The forward pass or the input's gradient, by a method that can take any run of pixels.
fn lower_by_rows<'a>(
    plan: &Plan,
    node: &'a Node,
    operands: [BufferView; 2],
    bands: Option<&[Range<usize>]>,
    lowering: &mut Lowering<'_>,
) -> (Task, ProductResults<'a>) {
    match sliding::Scheme::of(plan) {
        Some(scheme) => scheme.lower(&plan.tiling, node, operands, bands, lowering),
        None => direct::lower(plan, node, operands, bands, lowering),
    }
}
