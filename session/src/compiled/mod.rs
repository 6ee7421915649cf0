//! A compiled graph that has no memory or threads yet.

mod listing;
mod memory;
mod program;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub use listing::{ProgramInfo, TensorInfo};
pub use memory::Memory;
pub use program::{Port, Program, Signature};
use tilewright_compiler::{self as compiler, Graph, Initial, Role, Value, report};
use tilewright_runtime::{Isa, Result};

use crate::plan::Plan;
use crate::{Options, Progress, Session};

/// A graph with its executable. Clones share both. It prints as its programs' phases.
#[derive(Clone)]
pub struct Compiled {
    graph: Arc<Graph>,
    code: Arc<compiler::Compiled>,
    options: Options,
    passes: Vec<Progress>,
    /// Made when a tensor is first looked up.
    port_names: Arc<OnceLock<listing::PortNames>>,
}

impl Compiled {
    /// Compiles every program of `graph`, or takes the executable from the cache that `options` name.
    pub fn new(graph: Graph, options: Options) -> Result<Self> {
        let settings = options.settings(&graph)?;
        let mut passes = Vec::new();
        let mut compile = || {
            compiler::compile(&graph, &settings, &mut |index, time| {
                passes.push(Progress { index, time });
                if let Some(observer) = &options.observer {
                    observer.0(Progress { index, time });
                }
            })
        };
        let code = match &options.cache {
            Some(cache) => cache.fetch(&graph, &settings, &mut compile)?,
            None => compile()?,
        };
        Ok(Self { passes, ..Self::with_code(graph, code, options) })
    }

    /// Pairs a graph with the executable that was compiled from it earlier.
    pub(crate) fn with_code(graph: Graph, code: compiler::Compiled, options: Options) -> Self {
        Self { graph: graph.into(), code: code.into(), options, passes: Vec::new(), port_names: Arc::default() }
    }

    /// The graph as it was given, before any pass.
    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub(crate) fn code(&self) -> &Arc<compiler::Compiled> {
        &self.code
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    /// Sets the seed with which sessions start.
    pub(crate) fn set_seed(&mut self, seed: u64) {
        self.options.saved.seed = Some(seed);
    }

    /// Sets the contents with which a variable starts. The executable does not depend on them.
    pub(crate) fn set_initial(&mut self, variable: Value, initial: Initial) -> Result {
        Arc::make_mut(&mut self.graph).set_initial(variable, initial)
    }

    /// The same, except that a session must be given every weight before it runs. Saving it leaves them out.
    #[must_use]
    pub fn without_weights(mut self) -> Self {
        let weights: Vec<Value> = self.graph.variables(|role| role == Role::Weight).collect();
        for weight in weights {
            // `Missing` suits a variable of any type, so this cannot fail.
            _ = self.set_initial(weight, Initial::Missing);
        }
        self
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

    /// The rules of the simplify pass that have fired, each with how often. Their names may change between releases.
    pub fn rewrites(&self) -> impl Iterator<Item = (&str, usize)> {
        self.code.fired.iter().map(|(rule, count)| (&**rule, *count))
    }

    /// The graph as text, with its shapes, layouts and fused groups as they are after a pass: `prune`, `simplify`,
    /// `expand`, `defer`, `layouts` or `fuse`. The text and the passes may change between releases.
    pub fn graph_after(&self, pass: &str) -> Result<String> {
        compiler::graph_after(&self.graph, &self.code.settings, pass)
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
