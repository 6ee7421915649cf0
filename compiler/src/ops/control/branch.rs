//! One of two subgraphs, by a condition. The other does not run, so it can neither fail nor reach a gradient.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::refusal::Refusal;
use tilewright_runtime::{DType, Result, SetKind, fail};

use super::{Mark, Subgraph};
use crate::gradient::Backward;
use crate::graph::{Graph, InnerGraph, Node, Type, Value};
use crate::lower::{BufferView, Lowering, Work};
use crate::ops::{Operator, Primitive};

/// One side of a branch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Arm<T> {
    /// It computes the branch's results.
    Runs(T),
    /// It ends the run with this message.
    Fails(String),
}

impl<T> Arm<T> {
    /// What it runs, unless it fails.
    pub fn body(&self) -> Option<&T> {
        match self {
            Self::Runs(body) => Some(body),
            Self::Fails(_) => None,
        }
    }

    fn try_map<U>(&self, change: impl FnOnce(&T) -> Result<U>) -> Result<Arm<U>> {
        match self {
            Self::Runs(body) => change(body).map(Arm::Runs),
            Self::Fails(message) => Ok(Arm::Fails(message.clone())),
        }
    }
}

/// Takes the condition, and then the arguments of both arms.
#[derive(Debug, Serialize, Deserialize)]
pub struct Branch {
    /// For true, and for false.
    arms: [Arm<Subgraph>; 2],
}

impl Graph {
    /// The results of the first arm if `condition` is true, and else those of the second. The arms are what has been
    /// traced since `start`.
    pub fn close_branch(&mut self, start: Mark, condition: Value, arms: [Arm<Vec<Value>>; 2]) -> Result<Vec<Value>> {
        if *self.ty(condition) != Type::new(DType::Bool, &[]) {
            fail!(Graph, "a condition must be one bool, not {}", self.ty(condition));
        }
        let results: Vec<Value> = arms.iter().filter_map(Arm::body).flatten().copied().collect();
        let captured = self.captured(start, &results);
        let [then, otherwise] = arms.map(|arm| arm.try_map(|results| self.subgraph(start, &captured, results)));
        let arms = [then?, otherwise?];
        let types = match arms.each_ref().map(|arm| arm.body().map(Subgraph::result_types)) {
            [Some(then), Some(otherwise)] if then != otherwise => {
                let [then, otherwise] =
                    [then, otherwise].map(|types| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", "));
                fail!(Graph, "one branch gives {then}, but the other gives {otherwise}");
            }
            [Some(types), _] | [_, Some(types)] => types,
            [None, None] => fail!(Graph, "both branches fail"),
        };
        self.add(Arc::new(Branch { arms }), &[&[condition], &captured[..]].concat(), types, &[])
    }
}

impl Operator for Branch {
    fn name(&self) -> String {
        "branch".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Branch(&self.arms))
    }

    fn is_fallible(&self) -> bool {
        self.arms.iter().any(|arm| arm.body().is_none_or(Subgraph::is_fallible))
    }

    fn inner_graphs(&self) -> Vec<InnerGraph<'_>> {
        self.arms.iter().filter_map(Arm::body).map(|body| body.as_inner_graph(0)).collect()
    }

    fn with_inner_graphs(&self, graphs: Vec<Graph>) -> Option<Arc<dyn Operator>> {
        let mut graphs = graphs.into_iter();
        let [then, otherwise] = self.arms.each_ref().map(|arm| match arm {
            Arm::Runs(body) => graphs.next().map(|graph| Arm::Runs(body.with_graph(graph))),
            failing => Some(failing.clone()),
        });
        Some(Arc::new(Self { arms: [then?, otherwise?] }))
    }

    fn varies(&self, inputs: &[bool], results: usize) -> Vec<bool> {
        let by_arm: Vec<Vec<bool>> =
            self.arms.iter().filter_map(Arm::body).map(|body| body.varies(&inputs[1..])).collect();
        (0..results).map(|result| by_arm.iter().any(|varies| varies[result])).collect()
    }

    /// Another branch on the same condition. Its arms compute again what they need of the forward ones.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let inputs = (0..backward.wanted.len()).map(|index| backward.input(index)).collect::<Result<Vec<_>>>()?;
        let arguments = &inputs[1..];
        let Backward { graph, wanted, seeds, .. } = backward;
        let start = graph.mark();
        let [then, otherwise] = (self.arms.each_ref())
            .map(|arm| arm.try_map(|body| body.trace_gradients(graph, arguments, &wanted[1..], seeds)));
        let arms = [then?, otherwise?];

        let is_reached = |position: &usize| arms.iter().filter_map(Arm::body).any(|all| all[*position].is_some());
        let reached: Vec<usize> = (0..arguments.len()).filter(is_reached).collect();
        let mut complete = |all: &Vec<Option<Value>>| {
            let as_f32 = |&position: &usize| match all[position] {
                Some(gradient) => graph.cast(gradient, DType::F32),
                None => {
                    let shape = graph.shape(arguments[position]).to_vec();
                    graph.zeros(DType::F32, &shape)
                }
            };
            reached.iter().map(as_f32).collect()
        };
        let arms = [arms[0].try_map(&mut complete)?, arms[1].try_map(&mut complete)?];

        let mut gradients = vec![None; inputs.len()];
        for (position, gradient) in reached.into_iter().zip(graph.close_branch(start, inputs[0], arms)?) {
            gradients[1 + position] = Some(gradient);
        }
        Ok(gradients)
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let test = lowering.test_buffer(node.inputs[0]);
        let arguments: Vec<BufferView> =
            node.inputs[1..].iter().map(|&input| lowering.view_of(input).clone()).collect();
        let invariant: Vec<bool> = arguments.iter().map(|argument| lowering.is_invariant(argument)).collect();
        let targets: Vec<BufferView> = node.outputs.iter().map(|&output| lowering.shared_like(output)).collect();
        let [then, otherwise] = self.arms.each_ref().map(|arm| match arm {
            Arm::Runs(body) => body.lower(lowering, &arguments, &invariant, &targets),
            Arm::Fails(message) => {
                let mut task = lowering.task("refusal".into(), SetKind::Compute).fallible();
                task.add(0, Refusal(message.clone()), Vec::new());
                Ok(vec![Work::Task(task)])
            }
        });
        lowering.push_work(Work::If(test, [then?, otherwise?]));
        for (&output, target) in node.outputs.iter().zip(targets) {
            lowering.keep(output, target);
        }
        Ok(())
    }
}
