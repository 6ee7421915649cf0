//! A compiled graph: buffers, phases and programs, with nothing left to decide.

use std::{collections::BTreeMap, fmt, ops::Range};

use crate::{BufferId, Motion, Target, Vertex};
use serde::{Deserialize, Serialize};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    /// In the arena that every tile can read in place.
    Shared,
    /// In the arena of whichever tile uses it, for the length of one phase. Tiles that run one after another on a
    /// thread reuse the same bytes, which therefore stay in that core's cache.
    Local,
    /// In memory of its own, which the caller binds to this index. Variables, constants and hoisted results are there,
    /// so that executables can share them.
    Bound(usize),
}

/// Memory that the caller of a run provides.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bound {
    /// Its size.
    pub bytes: usize,
    /// Whether it lies outside the tiles' memory.
    pub is_remote: bool,
}

/// A named range of an arena.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Buffer {
    /// What it holds.
    pub name: String,
    /// Its arena.
    pub space: Space,
    /// Its start in that arena.
    pub offset: usize,
    /// Its length.
    pub bytes: usize,
    /// How its start follows the counter of the innermost loop.
    pub motion: Motion,
}

/// Whether a set of vertices computes or only moves data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetKind {
    /// Arithmetic.
    #[default]
    Compute,
    /// Copies, layout changes and casts.
    Exchange,
}

/// A compute set or an exchange: vertices that were made for one operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SetInfo {
    /// The operation, with what is fused into it, such as `matmul with add, gelu`.
    pub name: String,
    /// The kind of operation under which a profile totals it, such as `matmul` or `elementwise`.
    pub category: String,
    /// The shapes of the operation's main operands and of its result.
    pub shapes: String,
    /// The floating-point operations in one execution, or 0 if they are not counted. Where an operation has several
    /// sets, one of them has the whole count.
    pub flops: f64,
    /// Why the data are moved, if it is an exchange.
    pub copy_reason: Option<String>,
    /// The bytes that it writes in one execution, if it is an exchange.
    pub bytes: usize,
    /// Whether it is hoisted out of the runs, and is repeated only after a variable changes.
    pub is_hoisted: bool,
    /// The step that it belongs to, such as `fwd`.
    pub step: String,
    /// The line of the user's source that it comes from.
    pub location: String,
    /// What it does.
    pub kind: SetKind,
    /// Whether each tile runs its vertices of this set in reverse in odd iterations, to find their data in the cache.
    pub alternates: bool,
}

/// The vertices that one tile runs, in order, in one phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TileWork {
    /// The tile.
    pub tile: usize,
    /// Its vertices.
    pub vertices: Vec<Vertex>,
}

/// The work between two barriers. Sets between which every tile reads only its own data share a phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Phase {
    /// The tiles that have work, in rising order.
    pub tiles: Vec<TileWork>,
    /// The iterations of the innermost loop around it, or 1.
    pub iterations: usize,
    /// Whether the phase is the whole body of that loop and needs no barrier, so each tile runs all iterations at once.
    pub runs_freely: bool,
    /// Whether tiles work on memory that is mapped to them. Each then waits for its own thread, whose cache has that.
    pub is_pinned: bool,
}

/// How bytes pass between replicas. Sums are taken by the tiles, so their order is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pattern {
    /// Each replica sends an equal part to each, and gets one from each.
    AllToAll,
    /// Each gets the bytes of all, in order.
    AllGather,
    /// Each gets the bytes of this one.
    Broadcast(usize),
}

/// One exchange between replicas, which goes on while phases run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Collective {
    /// Which replicas get which bytes.
    pub pattern: Pattern,
    /// What is sent.
    pub from: BufferId,
    /// Where the result goes.
    pub to: BufferId,
}

/// A node of a program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Steps in order.
    Sequence(Vec<Step>),
    /// Runs a step a fixed number of times.
    Repeat(usize, Box<Step>),
    /// As `Repeat`, with a counter that the offsets of moving buffers follow.
    Loop(usize, Box<Step>),
    /// Consecutive phases of the executable.
    Phases(Range<usize>),
    /// Fills a buffer from the host's stream of this number.
    Upload(usize, BufferId),
    /// Hands a buffer to the host's stream of this number.
    Download(usize, BufferId),
    /// Calls the host's function of this number.
    Call(usize),
    /// Starts the collective of this index, by handing its bytes to the host.
    Start(usize),
    /// Waits for the result of the collective of this index.
    Finish(usize),
    /// The first step if the buffer's first byte is not zero, and otherwise the second.
    If(BufferId, Box<[Step; 2]>),
    /// A loop. The first step computes the condition. While the buffer's first byte is not zero, the second step runs
    /// and the first runs again.
    While(BufferId, Box<[Step; 2]>),
    /// A step whose time is counted under the label of this index.
    Labelled(usize, Box<Step>),
}

impl Step {
    /// Visits the steps within this one, and then this one.
    pub fn visit(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::Sequence(steps) => steps.iter().for_each(|step| step.visit(visit)),
            Self::Repeat(_, body) | Self::Loop(_, body) | Self::Labelled(_, body) => body.visit(visit),
            Self::If(_, steps) | Self::While(_, steps) => steps.iter().for_each(|step| step.visit(visit)),
            _ => {}
        }
        visit(self);
    }
}

/// An entry point.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    /// The user's name for it.
    pub name: String,
    /// What it does.
    pub body: Step,
}

/// Everything that the engine needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Executable {
    /// The instruction set that the kernels were planned for.
    pub target: Target,
    /// How many tiles there are.
    pub tiles: usize,
    /// The size of the shared arena.
    pub shared_bytes: usize,
    /// The size of a local arena.
    pub local_bytes: usize,
    /// What each index of [`Space::Bound`] stands for.
    pub bound: Vec<Bound>,
    /// The names of the labelled steps.
    pub labels: Vec<String>,
    /// The exchanges between replicas.
    pub collectives: Vec<Collective>,
    /// The memory plan.
    pub buffers: Vec<Buffer>,
    /// The description of each set. A vertex names its set by an index into this.
    pub sets: Vec<SetInfo>,
    /// All phases of all programs.
    pub phases: Vec<Phase>,
    /// The entry points.
    pub programs: Vec<Program>,
}

impl Executable {
    pub(crate) fn arena_bytes(&self, space: Space) -> usize {
        match space {
            Space::Shared => self.shared_bytes,
            Space::Local => self.local_bytes,
            Space::Bound(index) => self.bound.get(index).map_or(0, |bound| bound.bytes),
        }
    }

    /// The bytes of the tensors in the tiles' memory: the shared arena, and what is bound and not remote. It saturates.
    pub fn tensor_bytes(&self) -> usize {
        let bound = self.bound.iter().filter(|bound| !bound.is_remote);
        bound.map(|bound| crate::padded(bound.bytes)).fold(self.shared_bytes, usize::saturating_add)
    }

    /// About how much memory this description takes. Kernels do not tell their sizes, so a typical one is assumed.
    pub fn description_bytes(&self) -> usize {
        const KERNEL_BYTES: usize = 256;
        const TEXT_BYTES: usize = 128;
        let vertices = self.phases.iter().flat_map(|phase| &phase.tiles).flat_map(|work| &work.vertices);
        let vertex_bytes = |vertex: &Vertex| size_of::<Vertex>() + size_of_val(&vertex.operands[..]) + KERNEL_BYTES;
        vertices.map(vertex_bytes).sum::<usize>()
            + self.sets.len() * (size_of::<SetInfo>() + TEXT_BYTES)
            + self.buffers.len() * (size_of::<Buffer>() + TEXT_BYTES)
    }

    /// Whether a program has a collective.
    pub fn communicates(&self, program: usize) -> bool {
        let mut has_any = false;
        self.programs[program].body.visit(&mut |step| has_any |= matches!(step, Step::Start(_)));
        has_any
    }

    fn print_step(&self, f: &mut fmt::Formatter<'_>, step: &Step, indent: usize) -> fmt::Result {
        match step {
            Step::Sequence(steps) => steps.iter().try_for_each(|step| self.print_step(f, step, indent)),
            Step::Repeat(count, body) | Step::Loop(count, body) => {
                writeln!(f, "{:indent$}repeat {count}", "")?;
                self.print_step(f, body, indent + 2)
            }
            Step::Phases(phases) => phases.clone().try_for_each(|phase| self.print_phase(f, phase, indent)),
            Step::If(_, steps) | Step::While(_, steps) => {
                let words = if matches!(step, Step::If(..)) { ["if", "else"] } else { ["while", "do"] };
                words.into_iter().zip(&**steps).try_for_each(|(word, step)| {
                    writeln!(f, "{:indent$}{word}", "").and_then(|()| self.print_step(f, step, indent + 2))
                })
            }
            Step::Labelled(label, body) => {
                writeln!(f, "{:indent$}label {}", "", self.labels[*label])?;
                self.print_step(f, body, indent + 2)
            }
            Step::Start(index) => {
                writeln!(f, "{:indent$}start collective {index}: {:?}", "", self.collectives[*index].pattern)
            }
            Step::Finish(index) => writeln!(f, "{:indent$}finish collective {index}", ""),
            Step::Call(function) => writeln!(f, "{:indent$}host function {function}", ""),
            Step::Upload(_, buffer) => writeln!(f, "{:indent$}upload {}", "", self.buffers[buffer.0].name),
            Step::Download(_, buffer) => writeln!(f, "{:indent$}download {}", "", self.buffers[buffer.0].name),
        }
    }

    fn print_phase(&self, f: &mut fmt::Formatter<'_>, phase: usize, indent: usize) -> fmt::Result {
        let mut tiles_of_set = BTreeMap::<usize, Vec<usize>>::new();
        for work in &self.phases[phase].tiles {
            work.vertices.iter().for_each(|vertex| tiles_of_set.entry(vertex.set).or_default().push(work.tile));
        }
        match self.phases[phase] {
            Phase { runs_freely: true, iterations, .. } => {
                writeln!(f, "{:indent$}phase {phase}, {iterations} times on each tile", "")?
            }
            _ => writeln!(f, "{:indent$}phase {phase}", "")?,
        }
        for (set, mut tiles) in tiles_of_set {
            tiles.dedup();
            let SetInfo { name, step, kind, bytes, .. } = &self.sets[set];
            let bytes = if *bytes == 0 { String::new() } else { format!(", {bytes} bytes") };
            let kind = if *kind == SetKind::Compute { "compute" } else { "exchange" };
            let tiles = match tiles[..] {
                [tile] => format!("tile {tile}"),
                _ => format!("{} tiles", tiles.len()),
            };
            writeln!(f, "{:indent$}  {kind:8} {step}: {name}, on {tiles}{bytes}", "")?;
        }
        Ok(())
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tiles, local_bytes, .. } = self;
        let shared_bytes = self.tensor_bytes();
        writeln!(f, "{tiles} tiles, {}, {shared_bytes} shared bytes, {local_bytes} local bytes", self.target.isa)?;
        // The hoisted tasks are programs of one name.
        for programs in self.programs.chunk_by(|a, b| a.name == b.name) {
            writeln!(f, "program {}", programs[0].name)?;
            programs.iter().try_for_each(|program| self.print_step(f, &program.body, 2))?;
        }
        Ok(())
    }
}
