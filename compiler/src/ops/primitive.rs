//! The operators as others see them.

use tilewright_codelets::expr::{Binary, Expr};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::DType;

use super::Interpolation;
use super::attention::Undefined;
use super::control::{Arm, Subgraph};
use super::conv::{Axis, ConvShape, Pass};
use super::quantised::WeightsFormat;
use super::roi_align::Sampling;
use crate::{Graph, SourceLocation, Value};

/// What an operation computes. The graph's method of the same name says how.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Primitive<'a> {
    Map(&'a Expr),
    Reshape,
    Permute(&'a [usize]),
    Slice {
        axis: usize,
        start: usize,
    },
    SliceAt {
        axis: usize,
    },
    WithSliceAt {
        axis: usize,
    },
    Broadcast,
    Concat {
        axis: usize,
    },
    Gather,
    ScatterSum,
    Scatter(Binary),
    Reduce(Reduction, &'a [usize]),
    ChannelSums,
    ArgExtreme {
        axis: usize,
        smallest: bool,
    },
    Rank {
        smallest: bool,
    },
    CumulativeSum {
        axis: usize,
        is_reversed: bool,
    },
    Resize(Interpolation),
    RoiAlign(Sampling),
    Matmul {
        round: DType,
    },
    Conv {
        shape: &'a ConvShape,
        pass: Pass,
        round: DType,
    },
    /// With the convolution that it is, unless it is a matmul.
    IntegerProduct(Option<&'a ConvShape>),
    /// The rounding of a whole tensor as one row.
    RoundTensor,
    Widen(WeightsFormat),
    MaxPool(&'a [Axis]),
    Norm {
        centres: bool,
        epsilon: f32,
    },
    Softmax {
        axis: usize,
        logarithm: bool,
    },
    CrossEntropy,
    Attention {
        scale: f32,
        is_causal: bool,
        undefined: Undefined,
        window: Option<usize>,
        /// Whether its last input holds live lengths.
        is_live: bool,
        round: Option<DType>,
    },
    Rotary {
        is_reversed: bool,
    },
    LiveSteps,
    Branch(&'a [Arm<Subgraph>; 2]),
    While(&'a Subgraph),
    Scan {
        body: &'a Graph,
        /// Each leaf, with its next value.
        states: &'a [[Value; 2]],
        sequences: &'a [Value],
        captured: &'a [Value],
        outputs: &'a [Value],
        is_reversed: bool,
    },
}

/// A node of a graph.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Operation<'a> {
    pub name: String,
    pub location: SourceLocation,
    /// Gradients' own operators, slice codelets, random numbers and host calls have none.
    pub primitive: Option<Primitive<'a>>,
    pub inputs: &'a [Value],
    pub outputs: &'a [Value],
}

impl Graph {
    /// The operations that compute `results`, in order.
    pub fn operations(&self, results: &[Value]) -> impl Iterator<Item = Operation<'_>> {
        self.ancestors(results, |_| false).into_iter().map(|index| &self.nodes[index]).map(|node| Operation {
            name: node.op.name(),
            location: node.location,
            primitive: node.op.primitive(),
            inputs: &node.inputs,
            outputs: &node.outputs,
        })
    }
}
