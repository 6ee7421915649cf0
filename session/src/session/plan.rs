//! One executable of a session, linked to the session's variables.

use tilewright_compiler::{Contents, Source, Value};
use tilewright_runtime::{Blob, Engine, Host, Result, Stop};

use crate::Compiled;
use crate::link::{self, Linked, OwnMemory, Place, Workspace};

/// What all executables of a session share.
pub(super) struct Common {
    pub engine: Engine,
    /// A variable's slot is its value's number.
    pub own: OwnMemory,
    /// For each value that is a variable.
    pub places: Vec<Place>,
    /// It is 0 unless the session packs weights for itself, as it does to profile that.
    pub salt: u64,
}

pub(super) struct Plan {
    pub compiled: Compiled,
    pub linked: Linked,
    /// For each bound buffer.
    leaves: Vec<Leaf>,
    /// For each program, the variables that it assigns.
    pub assigns: Vec<Vec<Value>>,
    /// For each program, the clock of the own memory when its hoisted results were last known to be up to date.
    fresh_at: Vec<Option<u64>>,
}

enum Leaf {
    /// By its value in the session's own graph.
    Variable(Value),
    Constant(Contents),
    None,
}

impl Plan {
    /// `variable` gives the session's value for a variable of `compiled`. Nothing is linked yet.
    pub fn new(compiled: Compiled, engine: &Engine, variable: impl Fn(Value) -> Result<Value>) -> Result<Self> {
        let (graph, code, options) = (compiled.graph(), compiled.code(), compiled.options());
        let leaf = |source: &Source| match (link::constant(graph, source, options.saved.seed.unwrap_or(0))?, source) {
            (Some(contents), _) => Ok(Leaf::Constant(contents)),
            (None, &Source::Leaf(leaf)) => variable(leaf).map(Leaf::Variable),
            (None, _) => Ok(Leaf::None),
        };
        let assigns = code.programs.iter().map(|info| info.assigns.iter().copied().map(&variable).collect());
        Ok(Self {
            linked: Linked::new(code, engine, options.profile)?,
            leaves: code.sources.iter().map(leaf).collect::<Result<_>>()?,
            assigns: assigns.collect::<Result<_>>()?,
            fresh_at: vec![None; code.programs.len()],
            compiled,
        })
    }

    /// Links every program that can run, which one cannot that assigns a shared weight. After an error none is linked.
    pub fn link(&mut self, common: &mut Common, arena: &mut Blob) -> Result {
        let Common { engine, own, places, salt } = common;
        let place = |index: usize| match &self.leaves[index] {
            Leaf::Variable(variable) => places[variable.0].clone(),
            Leaf::Constant(contents) => Place::Shared(contents.clone()),
            Leaf::None => Place::Missing,
        };
        let is_writable = |variable: &Value| matches!(places[variable.0], Place::Own(_) | Place::File(_));
        let programs =
            Vec::from_iter((0..self.assigns.len()).filter(|&index| self.assigns[index].iter().all(is_writable)));
        self.fresh_at.fill(None);
        link::link(
            &mut self.linked,
            self.compiled.code(),
            &programs,
            &place,
            *salt,
            &mut Workspace { engine, arena, own },
        )
        .inspect_err(|_| self.linked.unlink())
    }

    /// Brings a program's hoisted results up to date, and runs it.
    pub fn run(&mut self, index: usize, common: &mut Common, arena: &mut Blob, host: &mut dyn Host) -> Result {
        if !self.linked.is_linked(index) {
            self.link(common, arena)?;
        }
        let mut workspace = Workspace { engine: &mut common.engine, arena, own: &mut common.own };
        if self.fresh_at[index] != Some(workspace.own.clock()) {
            self.linked.refresh(self.compiled.code(), index, &mut workspace)?;
        }
        let outcome = self.linked.run(index, &mut workspace, Stop::default(), host);
        self.assigns[index].iter().for_each(|variable| common.own.note_change(variable.0));
        // A program's hoisted work never reads what the program itself assigns, so it is still up to date.
        self.fresh_at[index] = Some(common.own.clock());
        outcome
    }
}
