//! A compiled graph that has no memory or threads yet.

use std::fmt;
use std::io::{Read, Write};
use std::path::Path;

use tilewright_runtime::{Isa, Result};
use tilewright_session as untyped;

use crate::plan::Plan;
use crate::tensor::handle::GraphId;
use crate::{Memory, Options, Progress, Session};

/// A graph with its executable, from [`Graph::build`](crate::Graph::build) or from a file. It can be looked at, saved
/// and started. It prints as its programs' phases.
#[derive(Clone)]
pub struct Compiled {
    /// The graph whose handles it accepts.
    pub(crate) id: GraphId,
    pub(crate) untyped: untyped::Compiled,
}

impl Compiled {
    /// Wraps one that came from no [`Graph`](crate::Graph). Its handles can only be looked up by name.
    pub(crate) fn from_untyped(untyped: untyped::Compiled) -> Self {
        Self { id: GraphId::new(), untyped }
    }

    /// Starts a session. Each has its own variables, and shares the weights that it does not change.
    pub fn start(&self) -> Result<Session> {
        Session::new(self.clone())
    }

    /// The program of this name, for any number of threads. Each call starts from the variables' first contents.
    pub fn predictor(&self, program: &str) -> Result<untyped::serving::Predictor> {
        self.untyped.predictor(program)
    }

    /// The passes of the compiler, with their times. There are none if the executable came from a file or the cache.
    pub fn passes(&self) -> &[Progress] {
        self.untyped.passes()
    }

    /// The instruction set that it was compiled for.
    pub fn isa(&self) -> Isa {
        self.untyped.isa()
    }

    /// The number of tiles.
    pub fn tiles(&self) -> usize {
        self.untyped.tiles()
    }

    /// The plan of each pass of each convolution. Identical layers share one.
    pub fn plans(&self) -> impl Iterator<Item = Plan> {
        self.untyped.plans()
    }

    /// The name of each exchange, with the bytes that it moves each time that it runs.
    pub fn exchanges(&self) -> impl Iterator<Item = (&str, usize)> {
        self.untyped.exchanges()
    }

    /// The memory that a session takes.
    pub fn memory(&self) -> Memory {
        self.untyped.memory()
    }

    /// The rules of the simplify pass that have fired, each with how often. Their names may change between releases.
    pub fn rewrites(&self) -> impl Iterator<Item = (&str, usize)> {
        self.untyped.rewrites()
    }

    /// The graph as text, with its shapes, layouts and fused groups as they are after a pass: `prune`, `simplify`,
    /// `expand`, `defer`, `layouts` or `fuse`. The text and the passes may change between releases.
    pub fn graph_after(&self, pass: &str) -> Result<String> {
        self.untyped.graph_after(pass)
    }

    /// The graph's tensors, operations and programs as JSON. The keys may change between releases.
    pub fn graph_json(&self) -> String {
        self.untyped.graph_json()
    }

    /// The graph for Graphviz.
    pub fn graph_dot(&self) -> String {
        self.untyped.graph_dot()
    }

    /// The executable's buffers, phases, vertices and programs as JSON. The keys may change between releases.
    pub fn executable_json(&self) -> String {
        self.untyped.executable_json()
    }

    /// The flow of each program through its phases, for Graphviz.
    pub fn executable_dot(&self) -> String {
        self.untyped.executable_dot()
    }
}

/// Saved programs.
impl Compiled {
    /// The same, except that a session must be given every weight before it runs. Saving it leaves them out.
    #[must_use]
    pub fn without_weights(self) -> Self {
        Self { untyped: self.untyped.without_weights(), ..self }
    }

    /// Writes a saved program whose variables have their first contents. [`Session::save`] writes one with their
    /// present ones. The file is replaced in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result {
        self.untyped.save(path)
    }

    /// As [`save`](Self::save), to a writer.
    pub fn save_to(&self, writer: impl Write) -> Result {
        self.untyped.save_to(writer)
    }

    /// Reads a saved program. It is compiled again if its executable does not fit this CPU, this release or `options`.
    ///
    /// The tiles, the memory limit, the seed and the choice of Winograd are the saved ones, unless `options` set them.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        untyped::Compiled::load(path, options).map(Self::from_untyped)
    }

    /// As [`load`](Self::load), from a reader.
    pub fn load_from(reader: impl Read, options: &Options) -> Result<Self> {
        untyped::Compiled::load_from(reader, options).map(Self::from_untyped)
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.untyped, f)
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.untyped, f)
    }
}
