//! Links an executable to its weights: it finds memory for each bound buffer, and runs the hoisted tasks.
//!
//! ```text
//! weight ──lay out──▶ · ──concat──▶ · ──pack──▶ panels ◀── the programs of every size and session
//! ```
//!
//! A result's key is a hash of its task and of the keys of its inputs. One that comes from constant weights alone is
//! looked up in the process's store of [`Contents`], and computed only if it is not there. What it was computed from is
//! then no longer needed. One that comes from a variable that changes is in the session's [`OwnMemory`], and is
//! computed again when one of its own inputs has changed.

mod own;
mod resolve;

use std::sync::Arc;

use own::Lease;
pub(crate) use own::OwnMemory;
pub(crate) use resolve::link;
use tilewright_compiler::{self as compiler, Contents, Graph, Initial, Origin, Source, Type, Value};
use tilewright_runtime::{Binding, Blob, Clocks, Engine, Host, RemoteFile, Result, Run, Stop, Verified, fail};

use crate::Replica;

/// An arena that is too small gets at least so many times its size.
const ARENA_GROWTH: usize = 4;

/// Where the elements of a variable or a constant are.
#[derive(Clone, Debug, Default)]
pub(crate) enum Place {
    /// Nowhere yet.
    #[default]
    Missing,
    /// In contents that others may share, in row-major order.
    Shared(Contents),
    /// In this slot of the [`OwnMemory`], in the executable's layout.
    Own(usize),
    File(Arc<RemoteFile>),
}

/// A verified executable with the memory of its bound buffers.
pub(crate) struct Linked {
    pub code: Arc<Verified>,
    pub clocks: Option<Clocks>,
    links: Links,
}

/// The part of a [`Linked`] that is replaced when a weight gets another [`Place`].
#[derive(Default)]
struct Links {
    bindings: Vec<Binding>,
    /// These keep the shared results in the store, and the own ones in their slots.
    _contents: Vec<Contents>,
    _leases: Vec<Lease>,
    /// For each of the graph's programs that is linked, the hoisted tasks with own results that it needs, in order.
    refreshes: Vec<Option<Vec<usize>>>,
    /// The bytes of the constants and results that come with its sizes, and not with the model.
    sized_bytes: usize,
}

/// What a run needs beside an executable and its weights.
pub(crate) struct Workspace<'a> {
    pub engine: &'a mut Engine,
    pub arena: &'a mut Blob,
    pub own: &'a mut OwnMemory,
}

impl Linked {
    /// Verifies an executable. No program is linked yet.
    pub fn new(compiled: &compiler::Compiled, engine: &Engine, is_timed: bool) -> Result<Self> {
        let code = Arc::new(Verified::new(compiled.executable.clone())?);
        Ok(Self { clocks: is_timed.then(|| engine.clocks(&code)), code, links: Links::default() })
    }

    pub fn is_linked(&self, program: usize) -> bool {
        self.links.refreshes.get(program).is_some_and(Option::is_some)
    }

    pub fn unlink(&mut self) {
        self.links = Links::default();
    }

    /// About how much memory it takes, without the model's weights.
    pub fn bytes(&self) -> usize {
        self.code.executable().description_bytes() + self.links.sized_bytes
    }

    /// Makes the workspace large enough, so that a run allocates nothing.
    pub fn make_room(&self, workspace: &mut Workspace<'_>) -> Result {
        workspace.engine.reserve(&self.code, workspace.own.blobs.len());
        let bytes = workspace.engine.arena_bytes(&self.code);
        if workspace.arena.len() < bytes {
            // Room to spare takes no memory until it is used, and then saves faulting in all pages again.
            let generous = bytes.max(workspace.arena.len().saturating_mul(ARENA_GROWTH));
            // The old arena goes first, so that the two never add up.
            *workspace.arena = Blob::default();
            *workspace.arena = Blob::zeroed(generous).or_else(|_| Blob::zeroed(bytes))?;
        }
        Ok(())
    }

    /// Runs again those hoisted tasks of a linked program whose inputs have changed.
    pub fn refresh(&self, compiled: &compiler::Compiled, program: usize, workspace: &mut Workspace<'_>) -> Result {
        let slot = |&index: &usize| if let Binding::Own(slot) = self.links.bindings[index] { Some(slot) } else { None };
        for task in self.links.refreshes[program].iter().flatten().map(|&task| &compiled.hoisted[task]) {
            let newest =
                |buffers: &[usize]| buffers.iter().filter_map(slot).map(|own| workspace.own.version(own)).max();
            if newest(&task.writes) <= newest(&task.reads) {
                self.run(task.program, workspace, Stop::default(), &mut ())?;
                task.writes.iter().filter_map(slot).for_each(|slot| workspace.own.note_change(slot));
            }
        }
        Ok(())
    }

    pub fn run(&self, program: usize, workspace: &mut Workspace<'_>, stop: Stop<'_>, host: &mut dyn Host) -> Result {
        self.make_room(workspace)?;
        let Workspace { engine, arena, own } = workspace;
        let Self { code, clocks, links } = self;
        let run = Run { code, arena, bindings: &links.bindings, own: &mut own.blobs, clocks: clocks.as_ref(), stop };
        engine.run(run, program, host)
    }
}

/// The first contents of a variable or a constant, in row-major order. Random ones are drawn from `seed`.
pub(crate) fn first_contents(graph: &Graph, leaf: Value, seed: u64) -> Result<Contents> {
    let info = &graph.values()[leaf.0];
    let (Origin::Variable(initial) | Origin::Constant(initial)) = &info.origin else {
        fail!(Input, "{} is neither a variable nor a constant", graph.describe(leaf));
    };
    match initial {
        Initial::Missing => fail!(Input, "{} has not been loaded or written", graph.describe(leaf)),
        Initial::Bytes(contents) => Ok(contents.clone()),
        _ => generated(initial, &info.ty, seed, &seed_name(graph, leaf))
            .map_err(|error| error.about(format_args!("a copy of {}", graph.describe(leaf)))),
    }
}

/// The contents of a bound buffer, if it is a constant.
pub(crate) fn constant(graph: &Graph, source: &Source, seed: u64) -> Result<Option<Contents>> {
    match source {
        Source::Leaf(leaf) if !graph.is_variable(*leaf) => first_contents(graph, *leaf, seed).map(Some),
        Source::Added(view, initial) => generated(initial, &Type::new(view.dtype, &view.shape), seed, "").map(Some),
        _ => Ok(None),
    }
}

fn generated(initial: &Initial, ty: &Type, seed: u64, name: &str) -> Result<Contents> {
    match initial {
        Initial::Replica => Ok((Replica::current_index() as u32).to_ne_bytes()[..].into()),
        _ => initial.contents(ty, seed, name),
    }
}

/// The name from which, together with the seed, a leaf's random contents are drawn.
pub(crate) fn seed_name(graph: &Graph, leaf: Value) -> String {
    graph.values()[leaf.0].name.clone().unwrap_or_else(|| leaf.0.to_string())
}
