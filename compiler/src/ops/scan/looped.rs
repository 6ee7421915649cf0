//! What is left of a scan: a loop whose body reads and writes windows of tensors that hold all steps.

use rustc_hash::FxHashMap;
use tilewright_runtime::{Motion, Result};

use super::{Body, Settings, partition};
use crate::graph::{InnerGraph, Node, Operator, Value};
use crate::lower::{self, BufferView, Lowering, Work, row_major};
use crate::ops::registry::StoredOperator;
use crate::passes::{fuse::fuse, prune::prune_body};

/// Its inputs and results are a scan's.
#[derive(Debug)]
pub(super) struct Loop {
    pub body: Body,
    pub steps: usize,
    pub settings: Settings,
}

// Only expansion makes a loop, and graphs are saved before that.
impl StoredOperator for Loop {}

impl Operator for Loop {
    fn name(&self) -> String {
        "scan".into()
    }

    fn is_fallible(&self) -> bool {
        self.body.is_fallible()
    }

    fn inner_graphs(&self) -> Vec<InnerGraph<'_>> {
        vec![self.body.as_inner_graph()]
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let Self { body, steps, settings } = self;
        let graph = &body.graph;
        let steps = *steps;
        let (first, direction) = if settings.is_reversed { (steps - 1, -1) } else { (0, 1) };
        let [initial, sequences, captured] = body.parts(&node.inputs);
        let mut leaves = Vec::new();
        let mut destinations = FxHashMap::<Value, Vec<BufferView>>::default();
        let mut stored = FxHashMap::default();
        for ((&[state, next], &initial), &last) in body.states.iter().zip(initial).zip(&node.outputs) {
            // A state whose every step is kept lives in that history. Any other alternates between two slots.
            let is_stored = body.outputs.contains(&state) || body.outputs.contains(&next);
            let slots = if is_stored { steps + 1 } else { 2 };
            let ty = graph.ty(state);
            let history = lowering.history(&lowering.graph.describe(last), ty.dtype, slots, &ty.shape);
            let (start, end, windows) = if is_stored {
                let [before, after] = if settings.is_reversed { [1, 0] } else { [0, 1] };
                stored.extend(
                    [(state, before), (next, after)]
                        .map(|(value, lag)| (value, history.sliced(0, &(lag..lag + steps)))),
                );
                (
                    before * steps,
                    after * steps,
                    [before, after].map(|lag| lowering.window(&history, first + lag, direction, Motion::Linear)),
                )
            } else {
                (
                    0,
                    steps % 2,
                    [(0, 1), (1, -1)]
                        .map(|(slot, direction)| lowering.window(&history, slot, direction, Motion::Alternating)),
                )
            };
            let reason = "a scan needs its first state in the loop's own buffer";
            lowering.copy_into(
                &lowering.view_of(initial).clone(),
                &history.at(start),
                &row_major(ty.shape.len()),
                reason,
            );
            lowering.keep(last, history.at(end));
            let [now, later] = windows;
            leaves.push((state, now));
            destinations.entry(next).or_default().push(later);
        }
        for (&output, &result) in body.outputs.iter().zip(&node.outputs[body.states.len()..]) {
            let all = stored.get(&output).cloned().unwrap_or_else(|| {
                let all = lowering.history(&graph.describe(output), graph.dtype(output), steps, graph.shape(output));
                destinations.entry(output).or_default().push(lowering.window(&all, first, direction, Motion::Linear));
                all
            });
            lowering.keep(result, all);
        }
        for (&leaf, &sequence) in body.sequences.iter().zip(sequences) {
            let all = lowering.still(sequence);
            leaves.push((leaf, lowering.window(&all, first, direction, Motion::Linear)));
        }
        leaves.extend(body.captured.iter().zip(captured).map(|(&leaf, &value)| (leaf, lowering.still(value))));

        let mut blocks = prune_body(graph, destinations.keys().copied().collect())?;
        let partition = partition::choose(&lowering.machine, self, &blocks.nodes[0]);
        blocks = fuse(graph, blocks, lowering.skipped);
        // Results are written to their destinations, so none needs lasting memory of its own.
        blocks.exported.clear();
        let invariant = leaves.iter().filter(|(_, view)| !lowering.moves(view)).map(|(leaf, _)| *leaf).collect();
        let step =
            lowering.nested(lower::Body { graph, blocks: &blocks, leaves, invariant, destinations }, partition)?;
        lowering.push_work(Work::Loop(steps, step));
        Ok(())
    }
}
