//! A loop whose steps are not counted beforehand. It keeps nothing of earlier steps, so it has no gradient.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_runtime::{DType, Result, fail};

use super::{Mark, Subgraph};
use crate::gradient::Backward;
use crate::graph::{Graph, InnerGraph, Node, Origin, Type, Value};
use crate::lower::{BufferView, Lowering, Work, row_major};
use crate::ops::{Operator, Primitive};

/// Takes the first states and then what the body captures, and gives the last states. State 0 is the condition.
#[derive(Debug, Serialize, Deserialize)]
pub struct While {
    body: Subgraph,
}

impl Graph {
    /// Gives what stands for each state in the body of a loop.
    pub fn open_while(&mut self, initial: &[Value]) -> Result<Vec<Value>> {
        initial.iter().map(|&state| self.leaf(None, self.ty(state).clone(), Origin::Step)).collect()
    }

    /// The states once the first of them is false. From `initial` on, each step takes `states` to `next`.
    pub fn close_while(
        &mut self,
        start: Mark,
        initial: &[Value],
        states: &[Value],
        next: &[Value],
    ) -> Result<Vec<Value>> {
        if self.ty(states[0]) != &Type::new(DType::Bool, &[]) {
            fail!(Graph, "a condition must be one bool, not {}", self.ty(states[0]));
        }
        if let Some((&state, &next)) = states.iter().zip(next).find(|(state, next)| self.ty(**state) != self.ty(**next))
        {
            fail!(Graph, "a state is {}, but the body makes it {}", self.ty(state), self.ty(next));
        }
        if self.nodes[start.nodes..].iter().any(Node::has_effect) {
            fail!(Graph, "random numbers can be drawn only in a loop with a count");
        }
        let mut captured = self.captured(start, next);
        captured.retain(|value| !states.contains(value));
        let body = self.subgraph(start, &[states, &captured].concat(), next)?;
        let types = body.result_types();
        self.add(Arc::new(While { body }), &[initial, &captured].concat(), types, &[])
    }
}

impl Operator for While {
    fn name(&self) -> String {
        "while".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::While(&self.body))
    }

    fn is_fallible(&self) -> bool {
        self.body.is_fallible()
    }

    fn inner_graphs(&self) -> Vec<InnerGraph<'_>> {
        vec![self.body.as_inner_graph(self.body.results.len())]
    }

    fn with_inner_graphs(&self, mut graphs: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        Some(Arc::new(Self { body: self.body.with_graph(graphs.pop()?) }))
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let location = backward.node.location;
        fail!(
            Graph,
            "the loop at {location} has no gradient, since nothing bounds its steps: give it a constant count"
        );
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let copy = |lowering: &mut Lowering<'_>, from: &[BufferView], to: &[BufferView]| {
            for (from, to) in from.iter().zip(to) {
                lowering.copy_into(
                    from,
                    to,
                    &row_major(to.shape.len()),
                    "a while loop carries its state in buffers of its own",
                );
            }
        };
        let mut arguments: Vec<BufferView> = node.inputs.iter().map(|&input| lowering.view_of(input).clone()).collect();
        let mut states = vec![lowering.for_host(node.outputs[0])];
        states.extend(node.outputs[1..].iter().map(|&output| lowering.shared_like(output)));
        copy(lowering, &arguments, &states);
        arguments[..states.len()].clone_from_slice(&states);

        // A step may read a state after it has computed the next one, so that waits in other memory.
        let next: Vec<BufferView> = node.outputs.iter().map(|&output| lowering.shared_like(output)).collect();
        let invariant: Vec<bool> = (0..arguments.len()).map(|position| position >= states.len()).collect();
        let mut step = self.body.lower(lowering, &arguments, &invariant, &next)?;
        step.extend(lowering.work_of(|lowering| copy(lowering, &next, &states)));
        lowering.push_work(Work::While(states[0].buffer, step));
        for (&output, state) in node.outputs.iter().zip(states) {
            lowering.keep(output, state);
        }
        Ok(())
    }
}
