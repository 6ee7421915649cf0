//! The pieces of programs that are scheduled and allocated apart.

use rustc_hash::FxHashMap;
use tilewright_runtime::{BufferId, Result};

use crate::graph::{Node, Step, Value};
use crate::lower::{Lowering, Task, Work};
use crate::passes::State;

/// A run of phases that shares no temporary buffer with any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Unit {
    /// The hoisted task at this position.
    Hoisted(usize),
    Block(usize),
    /// An upload if the flag is set, and otherwise a download.
    Transfer(Value, bool),
}

pub struct Units {
    pub(super) hoisted: Vec<Task>,
    pub(super) work: Vec<(Unit, Vec<Work>)>,
    /// For each transfer, the buffer that the host touches.
    pub(super) host_buffers: FxHashMap<Unit, BufferId>,
}

impl Units {
    /// Lowers every block and every transfer.
    pub fn lower(lowering: &mut Lowering<'_>, state: &State<'_>) -> Result<Self> {
        let graph = lowering.graph;
        let mut hoisted = Vec::new();
        let mut work = Vec::new();
        for (block, nodes) in state.blocks.nodes.iter().enumerate() {
            let invariant = nodes.iter().flat_map(Node::reads).filter(|&leaf| state.is_invariant(block, leaf));
            let tasks = lowering.block(nodes, invariant)?;
            hoisted.extend(tasks.hoisted);
            work.push((Unit::Block(block), tasks.each_run));
        }
        let mut host_buffers = FxHashMap::default();
        for (_, body) in &graph.programs {
            body.visit(&mut |step| {
                let unit = match *step {
                    Step::Upload(value) => Unit::Transfer(value, true),
                    Step::Download(_, value) | Step::Test(value) => Unit::Transfer(value, false),
                    _ => return,
                };
                if let (Unit::Transfer(value, is_upload), false) = (unit, host_buffers.contains_key(&unit)) {
                    let (buffer, tasks) = lowering.transfer(value, is_upload);
                    host_buffers.insert(unit, buffer);
                    work.push((unit, tasks));
                }
            });
        }
        work.sort_by_cached_key(|(unit, _)| *unit);
        Ok(Self { hoisted, work, host_buffers })
    }
}
