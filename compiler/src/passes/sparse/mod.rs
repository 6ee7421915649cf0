//! Keeps the gradient of a gather as a list of rows, and updates only those.
//!
//! The sums of a scatter are zero except in the rows that its indices name. So is a map of those sums that gives zero
//! for zero, such as clipping. An assignment that leaves a variable as it is for zero, such as `w -= rate × g`, need
//! touch only those rows, and a norm need read no others.
//!
//! The pass adds the compact form of each such tensor beside the whole one, which goes if nothing else needs it. It runs
//! after fusion, so that it sees each update as one expression. Between replicas, gradients are averaged as whole
//! tensors, and the pass then finds nothing to do.

mod zeros;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tilewright_codelets::expr::Expr;
use tilewright_codelets::sparse::RowNames;
use tilewright_runtime::{DType, Result};

use self::zeros::{Known, ZERO};
use super::State;
use crate::graph::{Graph, Node, Operator, Type, Value};
use crate::ops::index::ScatterSum;
use crate::ops::sparse::{ListRows, MapRows, MarkedRows, ReduceRows, SumRows};
use crate::ops::{Primitive, replaced};

/// A list is worth its sorting if it can have at most one row in so many.
const MIN_ROWS_PER_INDEX: usize = 2;

/// The compact form of a tensor.
#[derive(Clone, Copy)]
struct Compact {
    list: Value,
    rows: Value,
}

pub(super) fn list_rows(state: &mut State<'_>, block: usize) -> Result {
    if !state.blocks.nodes[block].iter().any(|node| row_names(&state.graph, node).is_some()) {
        return Ok(());
    }
    let nodes = std::mem::take(&mut state.blocks.nodes[block]);
    let mut pass = Listing { state, nodes: Vec::new(), compact: FxHashMap::default(), lists: FxHashMap::default() };
    for node in nodes {
        let replacement = pass.follow(&node)?;
        if replacement.is_some() {
            pass.state.note_rewrite("listed rows");
        }
        pass.lists.retain(|sources, _| !sources.iter().any(|source| node.writes.contains(source)));
        pass.nodes.push(replacement.unwrap_or(node));
    }
    let nodes = pass.nodes;
    state.set_block(block, nodes);
    Ok(())
}

/// If the result of `node` is zero in most rows: the input that names the others, and how it does.
fn row_names(graph: &Graph, node: &Node) -> Option<(Value, RowNames)> {
    let result = graph.ty(*node.outputs.first()?);
    let rows = *result.shape.first().filter(|&&rows| rows <= u32::MAX as usize && result.elements() > 0)?;
    if node.op::<MarkedRows>().is_some() {
        return Some((node.inputs[0], RowNames::Marks));
    }
    let ScatterSum(check) = node.op()?;
    let indices = node.inputs[1];
    let is_worthwhile = (1..=rows / MIN_ROWS_PER_INDEX).contains(&graph.ty(indices).elements());
    is_worthwhile.then(|| (indices, RowNames::Indices(check.indices(rows, 0))))
}

struct Listing<'a, 'graph> {
    state: &'a mut State<'graph>,
    /// The block so far.
    nodes: Vec<Node>,
    compact: FxHashMap<Value, Compact>,
    /// Each list, by what names its rows.
    lists: FxHashMap<Vec<Value>, Value>,
}

impl Listing<'_, '_> {
    /// Adds the compact forms of the results of `node`, if they have any. Gives what can stand in its place, if anything.
    fn follow(&mut self, node: &Node) -> Result<Option<Node>> {
        if let Some((source, names)) = row_names(&self.state.graph, node) {
            return self.start(node, source, names).map(|()| None);
        }
        let Some(first) = node.inputs.iter().find_map(|input| self.compact.get(input).copied()) else {
            return Ok(None);
        };
        let graph = &self.state.graph;
        let from = graph.shape(node.inputs[0]);
        let keeps_first_axis = || graph.shape(node.outputs[0]).first() == from.first();
        let keeps_rows = match node.op.primitive() {
            Some(Primitive::Map(expr)) if !expr.is_fallible() => return self.map(node, expr),
            Some(Primitive::Reduce(reduction, axes))
                if axes.len() == from.len() && graph.dtype(node.outputs[0]) == DType::F32 =>
            {
                let op = Arc::new(ReduceRows { reduction, rows: from[0] });
                return Ok(Some(Node { op, inputs: [first.list, first.rows].into(), ..node.clone() }));
            }
            Some(Primitive::Reshape) => keeps_first_axis(),
            Some(Primitive::Broadcast) => keeps_first_axis() && graph.shape(node.outputs[0]).len() == from.len(),
            Some(Primitive::Permute(order)) => order[0] == 0,
            Some(Primitive::Slice { axis, .. }) => axis > 0,
            _ => false,
        };
        if keeps_rows && graph.ty(node.outputs[0]).elements() > 0 {
            self.add_compact(node, node.op.clone(), &[first.rows], first.list)?;
        }
        Ok(None)
    }

    fn start(&mut self, node: &Node, source: Value, names: RowNames) -> Result {
        let list = self.list(node, vec![source], names.clone())?;
        if matches!(names, RowNames::Marks) {
            let expr = Expr::new(&[], |builder, _| vec![builder.constant(1.0)]);
            return self.add_compact(node, Arc::new(MapRows { expr, is_compact: Vec::new() }), &[list], list);
        }
        self.add_compact(node, Arc::new(SumRows(names)), &[list, source, node.inputs[0]], list)
    }

    fn map(&mut self, node: &Node, expr: &Expr) -> Result<Option<Node>> {
        let graph = &self.state.graph;
        let known = |(position, &input): (usize, &Value)| match self.compact.contains_key(&input) {
            true => (graph.dtype(input), ZERO),
            false if graph.ty(graph.root(input)).elements() == 1 => (graph.dtype(input), Known::Scalar),
            false => (graph.dtype(input), Known::Input(position)),
        };
        let results = zeros::evaluate(expr, &Vec::from_iter(node.inputs.iter().enumerate().map(known)));
        let stays = |(position, result): (usize, &Known)| match (node.writes.get(position), *result) {
            (Some(&target), Known::Input(input)) => node.inputs[input] == target,
            (Some(_), _) => false,
            (None, result) => result == ZERO,
        };
        if !results.iter().enumerate().all(stays) {
            return Ok(None);
        }

        let mut lists = Vec::from_iter(node.inputs.iter().filter_map(|input| Some(self.compact.get(input)?.list)));
        lists.sort_unstable();
        lists.dedup();
        let list = if let [only] = lists[..] { only } else { self.list(node, lists, RowNames::List)? };
        let is_compact = node.inputs.iter().map(|input| self.compact.contains_key(input)).collect();
        let op = Arc::new(MapRows { expr: expr.clone(), is_compact });
        let mut inputs =
            node.inputs.iter().map(|&input| self.in_list(node, input, list)).collect::<Result<Vec<_>>>()?;
        inputs.push(list);
        if node.writes.is_empty() {
            return self.add_compact(node, op, &inputs, list).map(|()| None);
        }
        Ok(Some(Node { op, inputs: inputs.into(), ..node.clone() }))
    }

    /// The list of all rows that `sources` name.
    fn list(&mut self, like: &Node, sources: Vec<Value>, names: RowNames) -> Result<Value> {
        if let Some(&list) = self.lists.get(&sources) {
            return Ok(list);
        }
        let room: usize = sources.iter().map(|&source| self.state.graph.ty(source).elements()).sum();
        let op = Arc::new(ListRows(vec![names; sources.len()]));
        let list = self.add(like, op, &sources, vec![Type::new(DType::U32, &[1 + room])])?[0];
        self.lists.insert(sources, list);
        Ok(list)
    }

    /// The compact form of `value` for a list that has all its rows, or `value` itself if it has no such form.
    fn in_list(&mut self, like: &Node, value: Value, list: Value) -> Result<Value> {
        let Some(&own) = self.compact.get(&value) else { return Ok(value) };
        if own.list == list {
            return Ok(own.rows);
        }
        let mut ty = self.compact_type(value, list);
        ty.dtype = if ty.dtype.is_integer() { DType::I64 } else { DType::F32 };
        Ok(self.add(like, Arc::new(SumRows(RowNames::List)), &[list, own.list, own.rows], vec![ty])?[0])
    }

    fn compact_type(&self, whole: Value, list: Value) -> Type {
        let Type { dtype, shape } = self.state.graph.ty(whole);
        Type::new(*dtype, &replaced(shape, 0, shape[0].min(self.state.graph.shape(list)[0] - 1)))
    }

    /// Adds the node that gives the compact forms of the results of `node`.
    fn add_compact(&mut self, node: &Node, op: Arc<dyn Operator>, inputs: &[Value], list: Value) -> Result {
        let types = node.outputs.iter().map(|&output| self.compact_type(output, list)).collect();
        for (&output, rows) in node.outputs.iter().zip(self.add(node, op, inputs, types)?) {
            self.compact.insert(output, Compact { list, rows });
        }
        Ok(())
    }

    fn add(&mut self, like: &Node, op: Arc<dyn Operator>, inputs: &[Value], types: Vec<Type>) -> Result<Vec<Value>> {
        let node = self.state.new_node(like, op, inputs, types, &[])?;
        let outputs = node.outputs.to_vec();
        self.nodes.push(node);
        Ok(outputs)
    }
}
