//! The memory of one run, and how a thread runs a tile's vertices in it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Binding, Clocks, Stop};
use crate::{
    ALIGNMENT, Buffer, Error, ErrorKind, Executable, Operands, Region, RemoteFile, Result, Space, TileWork, Verified,
    vertex::Locator,
};

/// All that the threads of a run share. It lives on the caller's stack.
pub(super) struct Context<'a> {
    pub code: &'a Verified,
    /// The shared arena, followed by the local arena of each thread.
    pub arena: *mut u8,
    pub bindings: &'a [Binding],
    /// The start of each bound buffer that the program uses, or null for one in a file.
    pub addresses: &'a [Address],
    pub clocks: Option<&'a Clocks>,
    pub stop: Stop<'a>,
}

/// The start of a bound buffer. It is valid only during the run that set it.
#[derive(Clone, Copy, Default)]
pub(super) struct Address(pub *mut u8);

// SAFETY: it is only a number between runs, and the verifier rules out races on what it points to during one.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Context<'_> {
    /// The address of a byte of an arena. It panics if the arena is a file.
    #[inline]
    pub fn at(&self, space: Space, thread: usize, offset: usize) -> *mut u8 {
        let start = match space {
            Space::Shared => self.arena,
            Space::Local => self.arena.wrapping_add(local_arena(self.code.executable(), thread)),
            Space::Bound(index) => self.addresses[index].0,
        };
        assert!(!start.is_null(), "a remote buffer in a file can only be loaded from and stored to");
        start.wrapping_add(offset)
    }

    /// # Safety
    /// The tile must belong to a phase of the run's program, and the verifier must have allowed that this iteration.
    /// No other phase may be running, no other thread may run this tile, and none may have this number.
    pub unsafe fn run_vertices(&self, work: &TileWork, iteration: usize, thread: usize) -> Result {
        let executable = self.code.executable();
        let locator = TileLocator {
            context: self,
            buffers: &executable.buffers,
            iteration,
            local: self.at(Space::Local, thread, 0),
        };
        let sets = work.vertices.chunk_by(|a, b| a.set == b.set).flat_map(|set| {
            let is_reversed = iteration % 2 == 1 && executable.sets[set[0].set].alternates;
            (0..set.len()).map(move |index| &set[if is_reversed { set.len() - 1 - index } else { index }])
        });
        for vertex in sets {
            self.stop.check()?;
            // SAFETY: the verifier proved the operands in bounds, well formed and free of conflicts in this phase, and
            // the engine has checked the bindings. Only this thread uses this local arena.
            let operands = unsafe { Operands::new(&vertex.operands, &locator, iteration) };
            let start = self.clocks.map(|clocks| (clocks, clocks.now()));
            let outcome = catch_unwind(AssertUnwindSafe(|| vertex.kernel.run(self.code.cpu(), &operands)));
            if let Some((clocks, start)) = start {
                clocks.end_vertex(vertex.set, work.tile, thread, start);
            }
            let set = &executable.sets[vertex.set];
            outcome
                .unwrap_or_else(|panic| {
                    let what = format_args!("`{}` panicked on tile {}", set.name, work.tile);
                    Err(Error::of_panic(ErrorKind::Codelet, what, panic))
                })
                .map_err(|error| error.located(&set.location))?;
        }
        Ok(())
    }
}

/// Finds regions for one thread in one iteration.
struct TileLocator<'a> {
    context: &'a Context<'a>,
    buffers: &'a [Buffer],
    iteration: usize,
    /// The thread's arena.
    local: *mut u8,
}

impl TileLocator<'_> {
    /// The arena of a region, and the region's offset in it.
    #[inline]
    fn locate(&self, region: &Region) -> (Space, usize) {
        let buffer = &self.buffers[region.buffer.0];
        (buffer.space, buffer.offset.wrapping_add_signed(buffer.motion.shift(self.iteration)) + region.offset)
    }
}

impl Locator for TileLocator<'_> {
    fn address(&self, region: &Region) -> *mut u8 {
        match self.locate(region) {
            (Space::Local, offset) => self.local.wrapping_add(offset),
            (space, offset) => self.context.at(space, 0, offset),
        }
    }

    fn file(&self, region: &Region) -> Option<(&RemoteFile, usize)> {
        let (Space::Bound(index), offset) = self.locate(region) else { return None };
        let Binding::File(file) = &self.context.bindings[index] else { return None };
        Some((file, offset))
    }
}

/// Where a thread's local arena starts. It saturates, and a saturated size cannot be mapped.
pub(super) fn local_arena(executable: &Executable, thread: usize) -> usize {
    let padded = |bytes: usize| bytes.checked_next_multiple_of(2 * ALIGNMENT).unwrap_or(usize::MAX);
    padded(executable.shared_bytes).saturating_add(padded(executable.local_bytes).saturating_mul(thread))
}
