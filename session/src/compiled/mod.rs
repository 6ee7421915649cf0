//! A compiled graph that has no memory or threads yet.

mod listing;
mod memory;
mod program;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub use listing::{ProgramInfo, TensorInfo};
pub use memory::Memory;
pub use program::{Port, Program, Signature};
use tilewright_compiler::{self as compiler, Contents, Graph, Initial, Role, Source, Value, report};
use tilewright_runtime::{Isa, Result, fail};

use crate::plan::Plan;
use crate::{Options, Progress, Session, link};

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

    /// Each variable of a program that was traced again, with the one of this graph that it stands for.
    pub(crate) fn pair_variables(&self, graph: &Graph) -> Result<Vec<[Value; 2]>> {
        let pair = |variable: Value| {
            let (name, ty) = (graph.name(variable), graph.ty(variable));
            match self.graph.variable_named(name).filter(|&known| self.graph.ty(known) == ty) {
                Some(known) => Ok([variable, known]),
                None => fail!(
                    Graph,
                    "at other sizes the program needs a variable `{name}` of {ty}, which it lacks at its first"
                ),
            }
        };
        graph.variables(|_| true).map(pair).collect()
    }

    /// Compiles such a program for the same machine. Its `variables` keep the layouts that they have here.
    pub(crate) fn at_another_size(&self, graph: Graph, variables: &[[Value; 2]]) -> Result<Self> {
        let layout = |&[own, known]: &[Value; 2]| Some((own, self.code.layout(known)?));
        let layouts = &Vec::from_iter(variables.iter().filter_map(layout));
        let code = compiler::compile_with_layouts(&graph, &self.code.settings, layouts, &mut |index, time| {
            self.options.observer.iter().for_each(|observer| observer.0(Progress { index, time }));
        })?;
        Ok(Self::with_code(graph, code, self.options.clone()))
    }

    /// Compiles the same graph for another instruction set of this CPU.
    pub fn for_isa(&self, isa: Isa) -> Result<Self> {
        if isa == self.isa() {
            return Ok(self.clone());
        }
        Self::new(Graph::clone(&self.graph), self.options.clone().isa(isa))
    }

    /// What it was compiled with.
    pub fn settings(&self) -> &compiler::Settings {
        &self.code.settings
    }

    /// The elements with which a bound buffer of one of the graph's executables starts, in row-major order. A result
    /// of a hoisted task has none.
    pub fn first_contents(&self, source: &Source) -> Result<Option<Contents>> {
        let seed = self.options.saved.seed.unwrap_or(0);
        match *source {
            Source::Leaf(leaf) => link::first_contents(&self.graph, leaf, seed).map(Some),
            _ => link::constant(&self.graph, source, seed),
        }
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

    /// Starts a session. Each has its own variables, and shares the weights that it does not change.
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

    /// The name of each exchange, with the bytes that it moves each time that it runs.
    pub fn exchanges(&self) -> impl Iterator<Item = (&str, usize)> {
        let sets = self.code.executable.sets.iter().filter(|set| set.kind == tilewright_runtime::SetKind::Exchange);
        sets.map(|set| (set.name.as_str(), set.bytes))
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
