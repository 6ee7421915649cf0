//! Replaces collectives and averages by exchanges.
//!
//! An all-reduce sends each replica its part from all others. That one reduces the part in the order of the replicas
//! and sends the result to all. So every replica gets the same bits, whatever the transport does.

use rustc_hash::FxHashSet;
use tilewright_codelets::expr::{IntegerOp, Op};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{DType, Pattern, Result, fail};

use super::buckets::Buckets;
use super::{Averaged, Collective, Count, Replication};
use crate::graph::{Graph, Node, Type, Value};
use crate::ops::view::View;

/// The graph with exchanges in place of its collectives, or `None` if it needs no change.
pub(crate) fn expand_collectives(
    graph: &Graph,
    live: &FxHashSet<Value>,
    replication: Replication,
) -> Result<Option<Graph>> {
    let count = replication.count;
    let averaging = replication.averaging.filter(|_| replication.count > 1);
    let is_live = |node: &Node| node.outputs.iter().any(|output| live.contains(output));
    let is_replaced =
        |node: &Node| is_live(node) && (node.op::<Collective>().is_some() || node.op::<Count>().is_some());
    if averaging.is_none() && !graph.nodes.iter().any(is_replaced) {
        return Ok(None);
    }
    let mut buckets = averaging.map(|averaging| Buckets::new(graph, live, count, averaging));
    let mut positions = 0..;
    let expanded = graph.rewritten(|graph, node| {
        let position = positions.next().unwrap_or_default();
        if let Some(mean) =
            buckets.as_mut().map(|buckets| buckets.advance(graph, position, node)).transpose()?.flatten()
        {
            return Ok(Some(vec![Some(mean)]));
        }
        let value = match (node.op::<Collective>(), node.op::<Count>(), node.op::<View>()) {
            _ if !is_live(node) => return Ok(None),
            (Some(&collective), ..) => expand(graph, collective, node.inputs[0], count)
                .map_err(|error| error.about(format_args!("{} at {}", node.op.name(), node.location)))?,
            (_, Some(Count { of_averages }), _) => {
                let number = if *of_averages && averaging.is_none() { 1 } else { count as i64 };
                graph.fill(Op::Integer(IntegerOp::Constant(number)), DType::U32, &[])?
            }
            (.., Some(View::Averaged(Averaged::Statistic))) if averaging.is_some() => {
                let sum = expand(graph, Collective::AllReduce(Reduction::Sum), node.inputs[0], count)?;
                graph.divided(sum, count, graph.dtype(sum))?
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![Some(value)]))
    });
    expanded.map(Some)
}

fn expand(graph: &mut Graph, collective: Collective, value: Value, count: usize) -> Result<Value> {
    let Type { dtype, shape } = graph.ty(value).clone();
    match collective {
        Collective::Broadcast(root) if root >= count => {
            fail!(Graph, "the root is {root}, but there are {count} replicas")
        }
        Collective::Broadcast(root) => graph.exchanged(Pattern::Broadcast(root), value, &shape, count),
        Collective::AllGather(size) if size != count => {
            fail!(Graph, "the result has room for {size} replicas, but there are {count}")
        }
        Collective::AllGather(_) => graph.exchanged(Pattern::AllGather, value, &[&[count], &shape[..]].concat(), count),
        Collective::ReduceScatter(_) if shape[0] != count => {
            fail!(Graph, "the first axis of {shape:?} must have a position for each of {count} replicas")
        }
        Collective::ReduceScatter(reduction) => {
            let parts = graph.exchanged(Pattern::AllToAll, value, &shape, count)?;
            let reduced = graph.reduce(reduction, parts, &[0])?;
            graph.cast(reduced, dtype)
        }
        Collective::AllReduce(reduction) => {
            let parts = graph.in_parts(&[value], count, dtype)?;
            let own = expand(graph, Collective::ReduceScatter(reduction), parts, count)?;
            let all = expand(graph, Collective::AllGather(count), own, count)?;
            graph.piece(all, 0, &shape)
        }
    }
}

impl Graph {
    fn exchanged(&mut self, pattern: Pattern, value: Value, shape: &[usize], count: usize) -> Result<Value> {
        if count == 1 || shape.contains(&0) {
            return self.reshape(value, shape);
        }
        let started = self.start(pattern, value, shape)?;
        self.finish(started)
    }

    /// The elements of all `values` in a row, as `dtype`, with zeros to make `count` equal parts.
    pub(super) fn in_parts(&mut self, values: &[Value], count: usize, dtype: DType) -> Result<Value> {
        let total: usize = values.iter().map(|&value| self.ty(value).elements()).sum();
        let flat = |&value: &Value| {
            self.cast(value, dtype).and_then(|value| self.reshape(value, &[self.ty(value).elements()]))
        };
        let mut pieces: Vec<Value> = values.iter().map(flat).collect::<Result<_>>()?;
        pieces.push(self.zeros(dtype, &[total.next_multiple_of(count) - total])?);
        let row = self.concat(&pieces, 0)?;
        self.reshape(row, &[count, total.div_ceil(count)])
    }

    /// The tensor of this shape whose elements are those of `parts` from `start` on.
    pub(super) fn piece(&mut self, parts: Value, start: usize, shape: &[usize]) -> Result<Value> {
        let row = self.reshape(parts, &[self.ty(parts).elements()])?;
        let own = self.slice(row, 0, start..start + shape.iter().product::<usize>())?;
        self.reshape(own, shape)
    }
}
