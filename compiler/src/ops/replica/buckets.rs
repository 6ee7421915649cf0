//! Gradients are averaged in buckets. Each starts as soon as the backward pass has computed it, and takes its second
//! exchange when the next one starts.

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_codelets::reduce::Reduction;
use tilewright_runtime::{Pattern, Result};

use super::{Averaged, Averaging};
use crate::graph::{Graph, Node, Value};
use crate::ops::view::View;

/// Each replica's own gradient, and the value that stands for the mean.
type Bucket = Vec<[Value; 2]>;

pub struct Buckets {
    count: usize,
    averaging: Averaging,
    /// By the position of the node that they start before.
    waiting: FxHashMap<usize, Vec<Bucket>>,
    /// Those in their first exchange and in their second.
    scattering: Option<(Bucket, Value)>,
    gathering: Vec<(Bucket, Value)>,
    /// The values that stand for means, with those means once they are there.
    means: FxHashMap<Value, Option<Value>>,
}

impl Buckets {
    pub fn new(graph: &Graph, live: &FxHashSet<Value>, count: usize, averaging: Averaging) -> Self {
        let is_mark = |node: &Node| node.op() == Some(&View::Averaged(Averaged::Gradient));
        let mut waiting = FxHashMap::<usize, Vec<Bucket>>::default();
        let mut means = FxHashMap::default();
        let mut first = 0;
        // The nodes that mark the gradients of one backward pass are consecutive.
        for nodes in graph.nodes.chunk_by(|a, b| is_mark(a) && is_mark(b) && a.block == b.block) {
            let is_wanted = |node: &&Node| {
                is_mark(node) && live.contains(&node.outputs[0]) && graph.ty(node.outputs[0]).elements() > 0
            };
            let with_start = |node: &Node| {
                let own = graph.producer_index(node.inputs[0]).filter(|&index| graph.nodes[index].block == node.block);
                (own.map_or(first, |index| index + 1), [node.inputs[0], node.outputs[0]])
            };
            let mut gradients: Vec<(usize, [Value; 2])> = nodes.iter().filter(is_wanted).map(with_start).collect();
            means.extend(gradients.iter().map(|(_, [_, mark])| (*mark, None)));
            first += nodes.len();
            gradients.sort_unstable();
            let mut bucket = Vec::new();
            let mut bytes = 0;
            for (index, &(ready, pair)) in gradients.iter().enumerate() {
                bucket.push(pair);
                bytes += graph.ty(pair[0]).elements() * averaging.dtype.bytes();
                if bytes >= averaging.bucket_bytes || index + 1 == gradients.len() {
                    waiting.entry(ready).or_default().push(std::mem::take(&mut bucket));
                    bytes = 0;
                }
            }
        }
        Self { count, averaging, waiting, scattering: None, gathering: Vec::new(), means }
    }

    /// Adds what comes before the node at `position`. If that stands for a mean, it gives the mean.
    pub fn advance(&mut self, graph: &mut Graph, position: usize, node: &Node) -> Result<Option<Value>> {
        let step = std::mem::replace(&mut graph.step, "average");
        for bucket in self.waiting.remove(&position).unwrap_or_default() {
            self.gather(graph)?;
            let parts = graph.in_parts(
                &Vec::from_iter(bucket.iter().map(|[own, _]| *own)),
                self.count,
                self.averaging.dtype,
            )?;
            self.scattering = Some((bucket, graph.start(Pattern::AllToAll, parts, &graph.ty(parts).shape.clone())?));
        }
        if node.outputs.first().and_then(|output| self.means.get(output)) == Some(&None) {
            self.collect(graph)?;
        }
        graph.step = step;
        Ok(node.outputs.first().and_then(|output| *self.means.get(output)?))
    }

    fn gather(&mut self, graph: &mut Graph) -> Result {
        let Some((bucket, started)) = self.scattering.take() else { return Ok(()) };
        let parts = graph.finish(started)?;
        let sum = graph.reduce(Reduction::Sum, parts, &[0])?;
        let mean = graph.divided(sum, self.count, self.averaging.dtype)?;
        self.gathering.push((bucket, graph.start(Pattern::AllGather, mean, &graph.ty(parts).shape.clone())?));
        Ok(())
    }

    fn collect(&mut self, graph: &mut Graph) -> Result {
        self.gather(graph)?;
        for (bucket, started) in std::mem::take(&mut self.gathering) {
            let all = graph.finish(started)?;
            let mut start = 0;
            for [own, mark] in bucket {
                let ty = graph.ty(own).clone();
                let piece = graph.piece(all, start, &ty.shape)?;
                self.means.insert(mark, Some(graph.cast(piece, ty.dtype)?));
                start += ty.elements();
            }
        }
        Ok(())
    }
}
