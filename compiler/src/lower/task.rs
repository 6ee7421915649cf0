//! The vertices of one operation, and the buffers that they name.

use std::{ops::Range, sync::Arc};

use tilewright_codelets::registry::StoredKernel;
use tilewright_runtime::{BufferId, Kernel, Motion, Operand, Region, SetInfo, Step, Vertex};

use crate::graph::Move;

/// How long a buffer's contents matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// For the whole session, and programs assign them.
    Variable,
    /// For the whole session.
    Persistent,
    /// Within a block. One task writes them.
    Temporary,
    /// As `Temporary`, but the host touches them too, or several tasks write them.
    Shared,
    /// Part of another buffer, from an offset in bytes that moves in a loop.
    Window(BufferId, usize, Motion),
    /// Within a task. Each tile has its own.
    Scratch,
}

/// A buffer that has no address yet.
#[derive(Clone, Debug)]
pub struct Storage {
    pub name: String,
    pub bytes: usize,
    pub life: Life,
}

/// Vertices that do not conflict, except with earlier ones on their own tile.
#[derive(Debug)]
pub struct Task {
    pub set: SetInfo,
    pub vertices: Vec<(usize, Vertex)>,
    /// Whether bad data or a user's code can make it fail.
    pub is_fallible: bool,
    /// Whether it works on the parts of mapped variables, so that its vertices must stay on their tiles.
    pub is_pinned: bool,
    /// The numbers of the plans that it carries out.
    pub plans: Range<usize>,
    /// The invariant buffers whose elements it copies unchanged, each with where they go.
    pub copies: Vec<(BufferId, Move)>,
}

/// Part of a block.
#[derive(Debug)]
pub enum Work {
    Task(Task),
    /// So many iterations.
    Loop(usize, Vec<Work>),
    /// The first list if the buffer holds true, and otherwise the second.
    If(BufferId, [Vec<Work>; 2]),
    /// Iterations for as long as the buffer holds true.
    While(BufferId, Vec<Work>),
    /// What the host does between two phases.
    Host(Step),
}

impl Task {
    pub fn fallible(self) -> Self {
        Self { is_fallible: true, ..self }
    }

    /// Makes it a copy, which the profile explains by `reason`.
    pub fn because(mut self, reason: impl Into<String>) -> Self {
        self.set.category = "copy".into();
        self.set.copy_reason = Some(reason.into());
        self
    }

    pub fn add(&mut self, tile: usize, kernel: impl Kernel + StoredKernel + 'static, operands: Vec<Operand>) {
        self.add_shared(tile, Arc::new(kernel), operands);
    }

    /// As [`add`](Self::add), for a kernel that several vertices have.
    pub fn add_shared(&mut self, tile: usize, kernel: Arc<dyn Kernel>, operands: Vec<Operand>) {
        self.vertices.push((tile, Vertex { kernel, operands, set: 0 }));
    }

    /// Each operand of each vertex, with the tile.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &Operand)> {
        self.vertices.iter().flat_map(|(tile, vertex)| vertex.operands.iter().map(|operand| (*tile, operand)))
    }
}

pub fn read(region: Region) -> Operand {
    Operand { region, writes: false }
}

pub fn write(region: Region) -> Operand {
    Operand { region, writes: true }
}
