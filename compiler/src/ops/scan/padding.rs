//! Keeps the padding of a scan with lengths from failing a run or reaching a gradient.
//!
//! The body runs on every row of the batch, and the results of the rows that have ended are dropped. That is not
//! enough: such a row may hold a bad index, and its zero gradient times its NaN is a NaN in a weight's gradient.
//!
//! So the batch axis is followed backwards from the results, through each node that keeps the rows apart. Nothing
//! depends on what those nodes compute in the padding, which can therefore be masked.

use rustc_hash::FxHashMap;
use tilewright_codelets::expr::{Binary, Builder, Expr, Id, IntegerOp, Op};
use tilewright_runtime::Result;

use super::Body;
use crate::gradient::RowMask;
use crate::graph::{Graph, Node, Value};
use crate::ops::conv::Pass;
use crate::ops::{Primitive, map::Map, rows::Rows};

/// Where the batch is in the operands of a node that keeps its rows apart.
struct BatchAxes {
    outputs: usize,
    /// `None` stands for an input that all rows share, such as a weight.
    inputs: Vec<Option<usize>>,
}

/// The nodes of a body whose work on the padding nothing depends on.
pub(super) struct Padding {
    /// For each row of a step, whether it is within its length.
    live: Value,
    /// The steps of the sequences, whose gradients the scan masks anyway.
    sequences: Vec<Value>,
    /// By the index of the node.
    nodes: FxHashMap<usize, BatchAxes>,
}

impl Padding {
    /// Analyses the body of a scan with lengths.
    pub(super) fn of(body: &Body) -> Self {
        let graph = &body.graph;
        let results: Vec<Value> = body.states.iter().map(|&[_, next]| next).chain(body.outputs.clone()).collect();
        // The batch axis on which all uses of a value agree, or `None` if one of them needs its padding.
        let mut uses: FxHashMap<Value, Option<usize>> = results.iter().map(|&result| (result, None)).collect();
        let mut nodes = FxHashMap::default();
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let output_axes = node.outputs.iter().filter_map(|output| uses.get(output).copied());
            let Some(output_axis) = output_axes.reduce(agreed) else { continue };
            let axes = output_axis.and_then(|axis| batch_axes(graph, node, axis));
            let kept = node.op::<Map>().filter(|_| results.contains(&node.outputs[0])).and_then(selected_input);
            for (position, &input) in node.inputs.iter().enumerate() {
                let axis = match &axes {
                    Some(axes) => axes.inputs[position],
                    None => (kept == Some(position)).then_some(0),
                };
                uses.entry(input).and_modify(|known| *known = agreed(*known, axis)).or_insert(axis);
            }
            nodes.extend(axes.map(|axes| (index, axes)));
        }
        Self { live: body.sequences[0], sequences: body.sequences.clone(), nodes }
    }

    /// `graph`, with harmless indices and divisors in the padding.
    pub(super) fn without_failures(&self, graph: &Graph) -> Result<Graph> {
        let mut indices = 0..;
        graph.rewritten(|graph, node| {
            let axes = indices.next().and_then(|index| self.nodes.get(&index));
            let Some(axes) = axes.filter(|_| node.op.is_fallible()) else { return Ok(None) };
            let mut inputs = node.inputs.clone();
            let types: Vec<_> = node.outputs.iter().map(|&output| graph.ty(output).clone()).collect();
            let outputs = match (node.op.primitive(), &axes.inputs[..]) {
                (Some(Primitive::Map(expr)), _) => {
                    inputs.push(graph.live_along(self.live, types[0].shape.len(), axes.outputs)?);
                    let dtypes: Vec<_> = types.iter().map(|ty| ty.dtype).collect();
                    graph.map(&inputs, &dtypes, |builder, inputs| inline_guarded(builder, expr, inputs))?
                }
                (Some(Primitive::Gather | Primitive::CrossEntropy), &[_, Some(axis), ..]) => {
                    inputs[1] = self.masked(graph, inputs[1], axis)?;
                    graph.add(node.op.clone(), &inputs, types, &[])?
                }
                _ => return Ok(None),
            };
            Ok(Some(outputs.into_iter().map(Some).collect()))
        })
    }

    /// `value`, with zeros in the padding. Its batch is along `axis`.
    fn masked(&self, graph: &mut Graph, value: Value, axis: usize) -> Result<Value> {
        let live = graph.live_along(self.live, graph.shape(value).len(), axis)?;
        graph.zero_unless(live, value)
    }
}

impl RowMask for Padding {
    /// Zeroes the padding of all that a node's gradient rule reads, if the rule sums over the rows for a shared input.
    fn mask_operands(
        &self,
        graph: &mut Graph,
        index: usize,
        node: &mut Node,
        seeds: &mut [Option<Value>],
        wanted: &[bool],
    ) -> Result {
        let Some(axes) = self.nodes.get(&index) else { return Ok(()) };
        if !axes.inputs.iter().zip(wanted).any(|(axis, &is_wanted)| axis.is_none() && is_wanted) {
            return Ok(());
        }
        for output in node.outputs.iter_mut().chain(seeds.iter_mut().flatten()) {
            *output = self.masked(graph, *output, axes.outputs)?;
        }
        for (input, axis) in node.inputs.iter_mut().zip(&axes.inputs) {
            if let Some(axis) = axis.filter(|_| graph.dtype(*input).is_float()) {
                *input = self.masked(graph, *input, axis)?;
            }
        }
        Ok(())
    }

    /// Zeroes the padding of a node's gradients, unless they go on to a node that keeps the rows apart too.
    fn mask_gradients(&self, graph: &mut Graph, index: usize, gradients: &mut [Option<Value>]) -> Result {
        let Some(axes) = self.nodes.get(&index) else { return Ok(()) };
        for (position, gradient) in gradients.iter_mut().enumerate() {
            let (Some(gradient), Some(axis)) = (gradient, axes.inputs[position]) else { continue };
            let input = graph.nodes[index].inputs[position];
            let is_masked_later = match graph.producer_index(input) {
                Some(producer) => self.nodes.contains_key(&producer),
                None => self.sequences.contains(&input),
            };
            if !is_masked_later {
                *gradient = self.masked(graph, *gradient, axis)?;
            }
        }
        Ok(())
    }
}

fn agreed(first: Option<usize>, second: Option<usize>) -> Option<usize> {
    first.filter(|_| first == second)
}

/// The input that the `select` at the end of a body takes only in the live rows.
fn selected_input(Map(expr): &Map) -> Option<usize> {
    match expr.output(0).arguments[..] {
        [_, then, otherwise] if then != otherwise => expr.nodes[then.0].op.input(),
        _ => None,
    }
}

/// Follows the batch from `axis` of a node's outputs to its inputs. Gives `None` if the node may mix the rows.
fn batch_axes(graph: &Graph, node: &Node, axis: usize) -> Option<BatchAxes> {
    let output = graph.shape(node.outputs[0]);
    let input = |position: usize| graph.shape(node.inputs[position]);
    let is_last = axis + 1 == output.len();
    let in_all = vec![Some(axis); node.inputs.len()];
    if node.op::<Rows>().is_some() {
        return (!is_last).then_some(BatchAxes { outputs: axis, inputs: in_all });
    }
    let inputs = match node.op.primitive()? {
        Primitive::Map(_) | Primitive::CrossEntropy => in_all,
        Primitive::Slice { axis: own, .. } | Primitive::Concat { axis: own } | Primitive::Softmax { axis: own, .. }
            if own != axis =>
        {
            in_all
        }
        Primitive::MaxPool(_) if axis < 2 => in_all,
        Primitive::Rotary { .. } if axis == 0 => in_all,
        Primitive::Attention { .. }
            if axis == 0 || axis == 1 && input(1)[1] == output[1] && input(node.inputs.len() - 1).len() == 4 =>
        {
            in_all
        }
        Primitive::Permute(order) => vec![Some(order[axis])],
        Primitive::Reshape => {
            let outer: usize = output[..axis].iter().product();
            let is_same =
                |&own: &usize| input(0)[own] == output[axis] && input(0)[..own].iter().product::<usize>() == outer;
            vec![Some((0..input(0).len()).find(is_same)?)]
        }
        Primitive::Broadcast => {
            let own = axis.checked_sub(output.len() - input(0).len());
            vec![own.filter(|&own| input(0)[own] == output[axis])]
        }
        Primitive::Reduce(_, reduced) => vec![(0..input(0).len()).filter(|own| !reduced.contains(own)).nth(axis)],
        Primitive::ArgExtreme { axis: reduced, .. } => vec![Some(axis + usize::from(axis >= reduced))],
        Primitive::Matmul { .. } if is_last => vec![None, Some(input(1).len() - 1)],
        Primitive::Matmul { .. } if axis + 2 < input(1).len() => in_all,
        Primitive::Matmul { .. } => vec![Some(axis), None],
        Primitive::Conv { pass: Pass::Forward | Pass::Input, .. } if axis == 0 => vec![Some(0), None],
        Primitive::Norm { .. } if !is_last => vec![Some(axis), None, None],
        Primitive::Gather => match axis.checked_sub(input(1).len()) {
            None => vec![None, Some(axis)],
            Some(within_row) => vec![Some(within_row + 1), None],
        },
        Primitive::ScatterSum if axis > 0 => vec![Some(axis - 1 + input(1).len()), None],
        _ => return None,
    };
    Some(BatchAxes { outputs: axis, inputs })
}

/// Copies `expr` in, so that it cannot fail where the last of `inputs` is false.
fn inline_guarded(builder: &mut Builder, expr: &Expr, inputs: &[Id]) -> Vec<Id> {
    let is_live = inputs[inputs.len() - 1];
    let mut copies: Vec<Id> = Vec::new();
    for node in &expr.nodes {
        let mut arguments: Vec<Id> = node.arguments.iter().map(|argument| copies[argument.0]).collect();
        let harmless = match node.op {
            Op::Integer(IntegerOp::Binary(Binary::Div, _) | IntegerOp::Remainder(_)) => Some(1),
            Op::Integer(IntegerOp::Scale | IntegerOp::Index(_)) => Some(0),
            _ => None,
        };
        // The argument that can make each of those fail is its last.
        if let (Some(harmless), Some(argument)) = (harmless, arguments.last_mut()) {
            let harmless = builder.integer(harmless);
            *argument = builder.select(is_live, *argument, harmless);
        }
        copies.push(match node.op.input() {
            Some(input) => inputs[input],
            None => builder.push(node.op.clone(), &arguments),
        });
    }
    expr.outputs.iter().map(|output| copies[output.0]).collect()
}
