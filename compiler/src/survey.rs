//! What each program takes, leaves and changes.

use std::collections::BTreeSet;

use crate::graph::{Graph, Node, Origin, Step, Value};

/// What running a program involves.
#[derive(Debug, Default)]
pub struct ProgramInfo {
    /// Its index in the executable.
    pub run: usize,
    /// The executable's program that must have run since a variable last changed, other than by this program.
    pub prepare: usize,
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
    /// What it does, in order, to the variables that a gradient in one step needs as another step saw them.
    pub uses: Vec<(Watch, Use)>,
    pub(crate) blocks: BTreeSet<usize>,
}

/// Such a variable, with a number for it and its two steps.
pub type Watch = (usize, Value);

/// What a step does to a watched variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It reads it, for a later gradient.
    Forward,
    /// It changes it.
    Assign,
    /// It needs it unchanged.
    Backward,
}

fn watch(graph: &Graph, blocks: &[Vec<Node>], step: &Step, uses: &mut Vec<(Watch, Use)>) {
    match *step {
        Step::Sequence(ref steps) => steps.iter().for_each(|step| watch(graph, blocks, step, uses)),
        Step::Repeat(count, ref body) => (0..count.min(2)).for_each(|_| watch(graph, blocks, body, uses)),
        Step::Block(block) => {
            for (index, reread) in graph.rereads.iter().enumerate() {
                let assigns = blocks[block].iter().any(|node| node.writes.contains(&reread.variable));
                let needs =
                    block == reread.backward && blocks[block].iter().any(|node| node.inputs.contains(&reread.variable));
                let happens = [(needs, Use::Backward), (assigns, Use::Assign), (block == reread.forward, Use::Forward)];
                uses.extend(
                    happens
                        .into_iter()
                        .filter(|(happens, _)| *happens)
                        .map(|(_, kind)| ((index, reread.variable), kind)),
                );
            }
        }
        Step::Upload(_) | Step::Download(..) => {}
    }
}

pub(crate) fn survey(graph: &Graph, blocks: &[Vec<Node>], body: &Step) -> ProgramInfo {
    let mut info = ProgramInfo::default();
    watch(graph, blocks, body, &mut info.uses);
    let read = |info: &mut ProgramInfo, value: Value| {
        if matches!(graph.values()[value.0].origin, Origin::Input | Origin::Node(_)) && !info.leaves.contains(&value) {
            info.needs.insert(value);
        }
    };
    body.visit(&mut |step| match *step {
        Step::Upload(value) => {
            info.uploads.insert(value);
            info.leaves.insert(value);
        }
        Step::Download(handle, value) => {
            info.downloads.insert(handle);
            read(&mut info, value);
        }
        Step::Block(block) if info.blocks.insert(block) => {
            for node in &blocks[block] {
                node.inputs.iter().for_each(|&input| read(&mut info, input));
                info.leaves.extend(&node.outputs);
                info.assigns.extend(&node.writes);
            }
        }
        _ => {}
    });
    info
}
