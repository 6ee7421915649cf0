//! The gradient of a scan: a scan in the other direction, over what the first one computed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::{Binary, Op};
use tilewright_runtime::{DType, Result, fail};

use super::{Body, Padding, Scan};
use crate::gradient::Backward;
use crate::graph::{Graph, Node, Origin, Type, Value};
use crate::lower::Lowering;
use crate::ops::{Operator, map::Map, matmul::Matmul};

/// Part of the gradient of something that the body captures.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Term {
    /// The sum of `leftᵀ · right` over all steps, which is one product after the loop.
    Product { sides: [Value; 2], round: DType },
    /// The state of this index, which adds up anything else.
    State(usize),
}

/// Its inputs are the scan's, the scan's first result, the first states of `backward` and its sequences. Its results
/// are the gradients of the scan's float states, `backward`'s outputs and the sums.
#[derive(Debug, Serialize, Deserialize)]
pub struct ScanGradient {
    pub(super) forward: Scan,
    /// Its graph extends the scan's, and it reads the leaves of that too.
    pub(super) backward: Body,
    /// How many of its states are gradients of the scan's.
    pub carried: usize,
    /// The position among the captured values of each that has a gradient, and the terms of that.
    pub(super) sums: Vec<(usize, Vec<Term>)>,
    /// What it needs from each forward step.
    pub residuals: Vec<Value>,
}

pub(super) fn differentiate(scan: &Scan, outer: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
    let forward = &*scan.body;
    let node = outer.node;
    let mut body = Body { graph: forward.graph.clone(), ..Body::new() };
    let mut inputs: Vec<Value> = (0..node.inputs.len()).map(|index| outer.input(index)).collect::<Result<_>>()?;
    inputs.push(node.outputs[0]);
    let graph = &mut *outer.graph;
    let mut seeds = Vec::new();

    let own: Vec<Value> = forward
        .states
        .iter()
        .map(|[state, _]| *state)
        .chain(forward.sequences.clone())
        .chain(forward.captured.clone())
        .collect();
    let is_leaf = |&index: &usize| match index < forward.states.len() {
        true => forward.graph.dtype(own[index]).is_float(),
        false => outer.wanted[index],
    };
    let positions: Vec<usize> = (0..own.len()).filter(is_leaf).collect();
    let carried = positions.partition_point(|&index| index < forward.states.len());
    for &index in &positions[..carried] {
        let ty = Type::new(DType::F32, forward.graph.shape(own[index]));
        let seed = outer.seeds[index].map_or_else(|| graph.zeros(ty.dtype, &ty.shape), Ok)?;
        inputs.push(graph.cast(seed, ty.dtype)?);
        seeds.push((forward.states[index][1], body.graph.leaf(None, ty, Origin::Input)?));
    }
    let mut output_seeds = Vec::new();
    for (&output, seed) in forward.outputs.iter().zip(&outer.seeds[forward.states.len()..]) {
        let Some(seed) = *seed else { continue };
        let step = body.graph.leaf(None, Type::new(graph.dtype(seed), forward.graph.shape(output)), Origin::Input)?;
        output_seeds.push(seed);
        body.sequences.push(step);
        seeds.push((output, step));
    }
    let leaves: Vec<Value> = positions.iter().map(|&index| own[index]).collect();
    let padding = scan.has_lengths.then(|| Padding::of(forward));
    let gradients = body.graph.sweep(&seeds, &leaves, padding.as_ref().map(|padding| padding as _))?;

    let mut results = Vec::new();
    let mut sums = Vec::new();
    for (rank, (&index, gradient)) in positions.iter().zip(gradients).enumerate() {
        let shape = forward.graph.shape(own[index]);
        match gradient {
            _ if rank < carried => {
                let next = gradient.map_or_else(|| body.graph.zeros(DType::F32, shape), Ok)?;
                body.states.push([seeds[rank].1, body.graph.cast(next, DType::F32)?]);
            }
            None => continue,
            Some(gradient) => match index.checked_sub(forward.states.len() + forward.sequences.len()) {
                None => body.outputs.push(gradient),
                Some(captured) => sums.push((captured, terms(&mut body, forward, gradient)?)),
            },
        }
        results.push(index);
    }
    for &[state, _] in &body.states[carried..] {
        inputs.push(graph.zeros(DType::F32, body.graph.shape(state))?);
    }
    inputs.extend(output_seeds);

    let mut types = body.result_types(scan.steps);
    types.drain(carried..body.states.len());
    types.extend(
        sums.iter().map(|(captured, _)| Type::new(DType::F32, forward.graph.shape(forward.captured[*captured]))),
    );
    let mut op = ScanGradient { forward: scan.clone(), backward: body, carried, sums, residuals: Vec::new() };
    op.residuals = op.find_residuals();
    let mut gradients = vec![None; node.inputs.len()];
    for (index, gradient) in results.into_iter().zip(graph.add(Arc::new(op), &inputs, types, &[])?) {
        gradients[index] = outer.wanted[index].then_some(gradient);
    }
    Ok(gradients)
}

/// Takes a step's share of a gradient apart, so that its products can leave the loop.
fn terms(body: &mut Body, forward: &Body, gradient: Value) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    let mut rest = Vec::new();
    let mut pending = vec![gradient];
    while let Some(value) = pending.pop() {
        let node = body.graph.producer(value).filter(|_| value.0 >= forward.graph.values().len()).cloned();
        let product = node.as_ref().and_then(|node| node.op::<Matmul>()).filter(|_| body.graph.shape(value).len() == 2);
        match (&node, product) {
            (Some(node), _) if is_sum(node) => pending.extend(&node.inputs),
            (Some(node), Some(&Matmul { round, .. })) => {
                terms.push(Term::Product { sides: [body.graph.transpose(node.inputs[0])?, node.inputs[1]], round });
            }
            _ => rest.push(value),
        }
    }
    if !rest.is_empty() {
        let total = body.graph.leaf(None, Type::new(DType::F32, body.graph.shape(gradient)), Origin::Input)?;
        let next = rest.into_iter().try_fold(total, |sum, term| body.graph.binary(Binary::Add, sum, term))?;
        terms.push(Term::State(body.states.len()));
        body.states.push([total, next]);
    }
    Ok(terms)
}

fn is_sum(node: &Node) -> bool {
    let ops = [Op::Input(0), Op::Input(1), Op::Binary(Binary::Add)];
    node.op().is_some_and(|Map(expr)| {
        expr.nodes.iter().map(|node| &node.op).eq(&ops) && expr.outputs.len() == 1 && expr.output(0).op == ops[2]
    })
}

impl ScanGradient {
    /// The values that are needed for all steps: the outputs, and then the sides of each product.
    pub(super) fn wanted(&self) -> Vec<Value> {
        let sides = self.sums.iter().flat_map(|(_, terms)| terms).flat_map(|term| match term {
            Term::Product { sides, .. } => &sides[..],
            Term::State(_) => &[],
        });
        self.backward.outputs.iter().chain(sides).copied().collect()
    }

    fn find_residuals(&self) -> Vec<Value> {
        let forward = &self.forward.body;
        let graph: &Graph = &self.backward.graph;
        let is_forward = |value: Value| value.0 < forward.graph.values().len();
        let mut read = self.wanted();
        read.extend(self.backward.states.iter().map(|[_, next]| next));
        read.extend(graph.ancestors(&read, is_forward).into_iter().flat_map(|index| &graph.nodes[index].inputs));
        read.retain(|&value| {
            is_forward(value) && !forward.sequences.contains(&value) && !forward.captured.contains(&value)
        });
        read.sort_unstable();
        read.dedup();
        read
    }
}

impl Operator for ScanGradient {
    fn name(&self) -> String {
        "the gradient of scan".into()
    }

    fn reads_inner_graph(&self) -> bool {
        true
    }

    fn is_fallible(&self) -> bool {
        self.backward.is_fallible()
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        backward.no_second_derivative("the scan or recurrent layer")
    }

    fn lower(&self, _: &Node, _: &mut Lowering<'_>) -> Result {
        fail!(Internal, "the gradient of a scan was not expanded");
    }
}
