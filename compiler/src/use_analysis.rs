//! What each program takes, leaves and changes.

use std::collections::{BTreeMap, BTreeSet};

use crate::gradient::Reread;
use crate::graph::{Graph, Node, Origin, Step, Value};
use crate::passes::prune::Blocks;
use serde::{Deserialize, Serialize};

/// What running a program involves.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProgramInfo {
    /// What it takes from the host.
    pub uploads: BTreeSet<Value>,
    /// What it gives to the host.
    pub downloads: BTreeSet<Value>,
    /// The inputs and computed tensors that an earlier run must have left.
    pub needs: BTreeSet<Value>,
    /// Those that it leaves.
    pub leaves: BTreeSet<Value>,
    /// The variables that it changes.
    pub assigns: BTreeSet<Value>,
    /// Each tensor that a gradient in one step needs as another step saw it, and what becomes of each state of that.
    pub stale_input_checks: Vec<(Value, [InputState; 3])>,
    /// Its calls of host functions, by number.
    pub calls: BTreeMap<usize, CallInfo>,
    pub(crate) blocks: BTreeSet<usize>,
}

/// One place that calls a host function.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallInfo {
    /// The function.
    pub name: String,
    /// The streams that are downloaded before it. The first is empty, and its number is the call's.
    pub arguments: Vec<Value>,
    /// The streams that are uploaded after it.
    pub results: Vec<Value>,
}

/// What may have happened to a tensor that a gradient reads again, from the harmless to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum InputState {
    /// The forward step has not read it.
    Unread,
    /// It is as the forward step last saw it.
    Read,
    /// It has changed since.
    Changed,
    /// A gradient has been taken after that.
    Misused,
}

impl InputState {
    /// The state after a change.
    #[must_use]
    pub fn changed(self) -> Self {
        if self == Self::Read { Self::Changed } else { self }
    }
}

/// The worst state in which any path through `step` leaves a stale-input check.
fn worst_state(reread: &Reread, blocks: &[Vec<Node>], step: &Step, state: InputState) -> InputState {
    let after = |state: InputState, step: &Step| worst_state(reread, blocks, step, state);
    match *step {
        _ if state == InputState::Misused => state,
        Step::Sequence(ref steps) => steps.iter().fold(state, after),
        Step::Repeat(count, ref body) => (0..count.min(3)).fold(state, |state, _| after(state, body)),
        Step::If(ref steps) => {
            let tested = after(state, &steps[0]);
            after(tested, &steps[1]).max(after(tested, &steps[2]))
        }
        Step::While(ref steps) => {
            (0..3).fold(after(state, &steps[0]), |state, _| state.max(after(after(state, &steps[1]), &steps[0])))
        }
        Step::Labelled(_, ref body) => after(state, body),
        Step::Upload(value) if value == reread.variable => state.changed(),
        Step::Block(block) => {
            let has =
                |list: fn(&Node) -> &[Value]| blocks[block].iter().any(|node| list(node).contains(&reread.variable));
            if block == reread.backward && state == InputState::Changed && has(|node| &node.inputs) {
                InputState::Misused
            } else if block == reread.forward {
                InputState::Read
            } else if has(|node| &node.writes) || has(|node| &node.outputs) {
                state.changed()
            } else {
                state
            }
        }
        Step::Upload(_) | Step::Download(..) | Step::Test(_) => state,
    }
}

pub(crate) fn analyse_uses(graph: &Graph, blocks: &Blocks, body: &Step) -> ProgramInfo {
    let mut info = ProgramInfo::default();
    let effect = |reread: &Reread| {
        (
            reread.variable,
            [InputState::Unread, InputState::Read, InputState::Changed]
                .map(|state| worst_state(reread, &blocks.nodes, body, state)),
        )
    };
    info.stale_input_checks = graph.rereads.iter().map(effect).collect();
    info.follow(graph, blocks, body);
    info
}

impl ProgramInfo {
    /// A tensor that one run changes between a forward step and the gradient that needs it.
    pub fn misused_input(&self) -> Option<Value> {
        let is_misused =
            |(_, next): &&(Value, [InputState; 3])| next[InputState::Unread as usize] == InputState::Misused;
        self.stale_input_checks.iter().find(is_misused).map(|(value, _)| *value)
    }

    fn read(&mut self, graph: &Graph, value: Value) {
        if matches!(graph.values()[value.0].origin, Origin::Input | Origin::Node(_)) && !self.leaves.contains(&value) {
            self.needs.insert(value);
        }
    }

    fn follow(&mut self, graph: &Graph, blocks: &Blocks, step: &Step) {
        match *step {
            Step::Sequence(ref steps) => steps.iter().for_each(|step| self.follow(graph, blocks, step)),
            Step::Repeat(0, _) => {}
            Step::Repeat(_, ref body) | Step::Labelled(_, ref body) => self.follow(graph, blocks, body),
            // What only one branch computes is not surely there afterwards.
            Step::If(ref steps) => {
                self.follow(graph, blocks, &steps[0]);
                let [then, otherwise] = [&steps[1], &steps[2]].map(|branch| self.perhaps(graph, blocks, branch));
                self.leaves = &then & &otherwise;
            }
            Step::While(ref steps) => {
                self.follow(graph, blocks, &steps[0]);
                self.perhaps(graph, blocks, &steps[1]);
            }
            Step::Upload(value) => {
                self.uploads.insert(value);
                self.leaves.insert(value);
            }
            Step::Download(handle, value) => {
                self.downloads.insert(handle);
                self.read(graph, value);
            }
            Step::Test(value) => self.read(graph, value),
            Step::Block(block) => {
                self.blocks.insert(block);
                for node in &blocks.nodes[block] {
                    // What stays within its block is no concern of the program's.
                    let is_foreign = |input: &&Value| graph.producer(**input).is_none_or(|own| own.block != node.block);
                    node.inputs.iter().filter(is_foreign).for_each(|&input| self.read(graph, input));
                    self.leaves.extend(node.outputs.iter().filter(|output| blocks.exported.contains(output)));
                    self.assigns.extend(&node.writes);
                    if let Some(name) = node.op.host_function() {
                        let call = CallInfo {
                            name: name.into(),
                            arguments: node.inputs.to_vec(),
                            results: node.outputs.to_vec(),
                        };
                        self.calls.insert(node.inputs[0].0, call);
                    }
                }
            }
        }
    }

    /// Follows a step that may not run, and gives what would be left if it did.
    fn perhaps(&mut self, graph: &Graph, blocks: &Blocks, step: &Step) -> BTreeSet<Value> {
        let before = self.leaves.clone();
        self.follow(graph, blocks, step);
        std::mem::replace(&mut self.leaves, before)
    }
}
