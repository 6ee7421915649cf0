//! Control flow inside a step: a branch, and a loop that runs for as long as a condition holds.
//!
//! Both are traced into the graph around them, from a [`Mark`] on. Closing one copies the nodes that its results need
//! into a subgraph of its own. The traced nodes stay behind, and are pruned unless something else reads them.

mod branch;
mod subgraph;
mod while_loop;

pub use branch::Arm;
pub(super) use branch::Branch;
pub use subgraph::Subgraph;
pub(super) use while_loop::While;

use crate::graph::Graph;

/// The size of a graph at the point where a branch or a loop starts to be traced.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    values: usize,
    nodes: usize,
}

impl Graph {
    /// Starts to trace the arms of a branch, or the body of a loop.
    pub fn mark(&self) -> Mark {
        Mark { values: self.values().len(), nodes: self.nodes.len() }
    }
}
