//! A compiled graph that has no memory or threads yet.

mod cache;
mod container;
mod listing;
mod memory;
mod saved;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub(crate) use cache::Cache;
pub(crate) use listing::listed;
pub use listing::{ProgramInfo, TensorInfo};
pub use memory::Memory;
use tilewright_compiler::{self as compiler, report};
use tilewright_runtime::{Isa, Result};

use crate::handle::GraphId;
use crate::plan::Plan;
use crate::{Options, Progress, Session};

/// A graph with its executable, from [`Graph::build`](crate::Graph::build) or from a file. It can be looked at, saved
/// and started. It prints as its programs' phases.
#[derive(Clone)]
pub struct Compiled {
    pub(crate) id: GraphId,
    pub(crate) graph: Arc<compiler::Graph>,
    pub(crate) code: Arc<compiler::Compiled>,
    pub(crate) options: Options,
    passes: Vec<Progress>,
    /// Made when a tensor is first looked up.
    names: Arc<OnceLock<listing::Names>>,
}

impl Compiled {
    pub(crate) fn new(id: GraphId, graph: compiler::Graph, options: Options) -> Result<Self> {
        let (settings, mut passes) = (options.settings(&graph)?, Vec::new());
        let mut compile = || {
            compiler::compile(&graph, &settings, &mut |index, time| {
                passes.push(Progress { index, time });
                options.observer.iter().for_each(|observer| observer.0(Progress { index, time }));
            })
        };
        let code = match &options.cache {
            Some(cache) => cache.fetch(&graph, &settings, &mut compile)?,
            None => compile()?,
        };
        Ok(Self { id, graph: graph.into(), code: code.into(), options, passes, names: Arc::default() })
    }

    /// Starts a session. Each has its own variables and threads.
    pub fn start(&self) -> Result<Session> {
        Session::new(self.clone())
    }

    /// The passes of the compiler, with their times. There are none if the executable came from a file or the cache.
    pub fn passes(&self) -> &[Progress] {
        &self.passes
    }

    /// The instruction set that it was compiled for.
    pub fn isa(&self) -> Isa {
        self.code.executable.target.isa
    }

    /// The number of tiles.
    pub fn tiles(&self) -> usize {
        self.code.executable.tiles
    }

    /// The plan of each pass of each convolution. Identical layers share one.
    pub fn plans(&self) -> impl Iterator<Item = Plan> {
        self.code.plans.iter().map(|used| Plan(used.plan.clone()))
    }

    /// The memory that a session takes.
    pub fn memory(&self) -> Memory {
        Memory(self.code.memory.clone())
    }

    /// The graph's tensors, operations and programs as JSON. The keys may change between releases.
    pub fn graph_json(&self) -> String {
        report::graph_json(&self.graph)
    }

    /// The graph for Graphviz.
    pub fn graph_dot(&self) -> String {
        report::graph_dot(&self.graph)
    }

    /// The executable's buffers, phases, vertices and programs as JSON. The keys may change between releases.
    pub fn executable_json(&self) -> String {
        report::executable_json(&self.code.executable)
    }

    /// The flow of each program through its phases, for Graphviz.
    pub fn executable_dot(&self) -> String {
        report::executable_dot(&self.code.executable)
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code.executable.fmt(f)
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiled").field("isa", &self.isa()).field("tiles", &self.tiles()).finish_non_exhaustive()
    }
}
