//! Runs verified executables on the calling thread and the pool's workers.

mod barrier;
mod clocks;
mod context;
mod gather;
mod pool;
mod schedule;
mod stop;
mod team;

use std::{slice, sync::Arc};

pub use clocks::{Clocks, Event, Timings};
use context::{Address, Context, local_arena};
pub use pool::BusyCore;
use pool::Membership;
pub use stop::Stop;
use team::Team;

use crate::{ALIGNMENT, Blob, BufferId, RemoteFile, Result, Step, Verified, fail};

/// The other end of a program's uploads and downloads.
pub trait Host {
    /// Fills `bytes` with the next data of `stream`.
    fn upload(&mut self, stream: usize, _bytes: &mut [u8]) -> Result {
        fail!(Internal, "stream {stream} has no source");
    }

    /// Takes the next data of `stream`.
    fn download(&mut self, stream: usize, _bytes: &[u8]) -> Result {
        fail!(Internal, "stream {stream} has no sink");
    }

    /// Calls a function, whose arguments have been downloaded and whose results will be uploaded.
    fn call(&mut self, function: usize) -> Result {
        fail!(Internal, "host function {function} is not connected");
    }

    /// Starts a collective on a copy of `bytes`.
    fn start(&mut self, collective: usize, _bytes: &[u8]) -> Result {
        fail!(Internal, "collective {collective} has no replicas");
    }

    /// Waits for a collective, and fills `bytes` with its result.
    fn finish(&mut self, collective: usize, _bytes: &mut [u8]) -> Result {
        self.start(collective, &[])
    }
}

/// The host of a program that transfers nothing.
impl Host for () {}

/// The memory that a run uses for one of an executable's bound buffers.
#[derive(Clone, Debug, Default)]
pub enum Binding {
    /// None. A program that uses the buffer is refused.
    #[default]
    Absent,
    /// Bytes that other runs may be reading. A program that writes the buffer is refused.
    Shared(Arc<Blob>),
    /// Bytes in the program's own image, at a multiple of [`ALIGNMENT`]. A program that writes the buffer is refused.
    Static(&'static [u8]),
    /// The blob at this position of [`Run::own`].
    Own(usize),
    /// A file, for a remote buffer.
    File(Arc<RemoteFile>),
}

/// An executable with the memory that it runs in.
pub struct Run<'a> {
    /// The executable.
    pub code: &'a Arc<Verified>,
    /// At least [`Engine::arena_bytes`] for the buffers that are not bound. Other executables may have used it.
    pub arena: &'a mut Blob,
    /// One for each bound buffer.
    pub bindings: &'a [Binding],
    /// The memory that the run may write.
    pub own: &'a mut [Blob],
    /// Where the times go. They must be [`Engine::clocks`] for this executable.
    pub clocks: Option<&'a Clocks>,
    /// What ends the run early.
    pub stop: Stop<'a>,
}

/// What one caller needs to run executables, one at a time. It has no threads of its own.
pub struct Engine {
    team: Arc<Team>,
    /// `None` with one thread.
    pool: Option<Membership>,
    addresses: Vec<Address>,
    /// For each blob of [`Run::own`], how the program uses it. It is kept only so that a run need not allocate.
    uses: Vec<Use>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    Read,
    Written,
}

impl Engine {
    /// An engine for executables of up to so many tiles. The caller counts as one of `threads`.
    ///
    /// WebAssembly cannot start a thread, so there the caller is the only one.
    pub fn new(threads: usize, tiles: usize) -> Result<Self> {
        let threads = if cfg!(target_family = "wasm") { 1 } else { threads };
        let team = Arc::new(Team::new(threads.min(tiles).max(1), tiles));
        let pool = (team.seats() > 1).then(|| Membership::new(team.clone())).transpose()?;
        Ok(Self { team, pool, addresses: Vec::new(), uses: Vec::new() })
    }

    /// The most threads that run `code`, which are never more than one of its phases has tiles.
    pub fn threads(&self, code: &Verified) -> usize {
        self.team.threads_for(code)
    }

    /// Tells the pool that the caller will compute something else for a while, such as a plan.
    pub fn occupy_core(&self) -> BusyCore {
        self.pool.as_ref().map(Membership::occupy_core).unwrap_or_default()
    }

    /// The size of the arena that `code` needs. It saturates.
    pub fn arena_bytes(&self, code: &Verified) -> usize {
        local_arena(code.executable(), self.threads(code))
    }

    /// Clocks for the runs of `code`, on this engine or on any with as many threads.
    pub fn clocks(&self, code: &Verified) -> Clocks {
        Clocks::new(code.executable(), self.threads(code))
    }

    /// Makes room, so that a run of `code` with up to so many own blobs allocates nothing.
    pub fn reserve(&mut self, code: &Verified, own: usize) {
        self.addresses.resize(self.addresses.len().max(code.executable().bound.len()), Address::default());
        self.uses.resize(self.uses.len().max(own), Use::None);
    }

    /// Runs the program of this index. After an error, later phases have not run.
    pub fn run(&mut self, mut run: Run<'_>, program: usize, host: &mut dyn Host) -> Result {
        let threads = self.threads(run.code);
        let fits = run.code.widest_phase() <= self.team.max_tiles()
            && run.arena.len() >= self.arena_bytes(run.code)
            && run.clocks.is_none_or(|clocks| clocks.suit(run.code.executable(), threads));
        if !fits {
            fail!(Internal, "the engine, the arena or the clocks were made for another executable");
        }
        self.bind(&mut run, program)?;
        let Run { code, arena, bindings, clocks, stop, .. } = run;
        let context = Context { code, arena: arena.as_mut_ptr(), bindings, addresses: &self.addresses, clocks, stop };
        let _running = self.pool.as_ref().filter(|_| threads > 1).map(|pool| {
            self.team.set_code(code);
            pool.start_run(threads)
        });
        let start = clocks.inspect(|clocks| clocks.make_room()).map(|clocks| (clocks, clocks.now()));
        let outcome = self.walk(&context, &code.executable().programs[program].body, 0, host);
        if let Some((clocks, start)) = start {
            clocks.note(clocks::PROGRAMS, program, 0, start);
        }
        outcome
    }

    /// Finds the address of each bound buffer that a program uses. It proves the rest of what the verifier assumes: each
    /// is large enough, and one that is written is neither shared nor the same memory as another.
    fn bind(&mut self, run: &mut Run<'_>, program: usize) -> Result {
        self.reserve(run.code, run.own.len());
        let bound = run.code.bound_by(program);
        for used in bound {
            if let Some(&Binding::Own(slot)) = run.bindings.get(used.index)
                && let Some(earlier) = self.uses.get_mut(slot)
            {
                *earlier = Use::None;
            }
        }
        for used in bound {
            let bytes = run.code.executable().bound[used.index].bytes;
            let address = match run.bindings.get(used.index) {
                Some(Binding::Shared(blob)) if !used.is_written && blob.len() >= bytes => {
                    Some(blob.as_ptr().cast_mut())
                }
                Some(Binding::Static(all)) if !used.is_written && all.len() >= bytes => {
                    Some(all.as_ptr().cast_mut()).filter(|start| start.addr().is_multiple_of(ALIGNMENT))
                }
                Some(Binding::File(_)) => Some(std::ptr::null_mut()),
                Some(&Binding::Own(slot)) if run.own.get(slot).is_some_and(|blob| blob.len() >= bytes) => {
                    let now = if used.is_written { Use::Written } else { Use::Read };
                    match (std::mem::replace(&mut self.uses[slot], now), now) {
                        (Use::None, Use::Written) => Some(run.own[slot].as_mut_ptr()),
                        (Use::None | Use::Read, Use::Read) => Some(run.own[slot].as_ptr().cast_mut()),
                        _ => None,
                    }
                }
                _ => None,
            };
            let Some(address) = address else {
                fail!(Internal, "{used:?} of {bytes} bytes has no binding that suits it");
            };
            self.addresses[used.index] = Address(address);
        }
        Ok(())
    }

    /// `iteration` is the counter of the innermost loop.
    fn walk(&self, context: &Context<'_>, step: &Step, iteration: usize, host: &mut dyn Host) -> Result {
        let executable = context.code.executable();
        let locate = |buffer: BufferId| {
            let buffer = &executable.buffers[buffer.0];
            (context.at(buffer.space, 0, buffer.offset), buffer.bytes)
        };
        let read = |buffer: BufferId| {
            let (start, bytes) = locate(buffer);
            // SAFETY: the verifier found the buffer inside its arena, and no phase runs between steps.
            unsafe { slice::from_raw_parts(start, bytes) }
        };
        let write = |buffer: BufferId| {
            let (start, bytes) = locate(buffer);
            // SAFETY: as above. The verifier counted the buffer as written, and each slice ends with its step.
            unsafe { slice::from_raw_parts_mut(start, bytes) }
        };
        let mut walk = |step: &Step, iteration: usize| self.walk(context, step, iteration, host);
        match step {
            Step::Sequence(steps) => steps.iter().try_for_each(|step| walk(step, iteration)),
            Step::Repeat(count, body) => (0..*count).try_for_each(|_| walk(body, iteration)),
            Step::If(test, steps) => walk(&steps[usize::from(read(*test)[0] == 0)], iteration),
            Step::While(test, steps) => {
                while walk(&steps[0], iteration).map(|()| read(*test)[0] != 0)? {
                    context.stop.check()?;
                    walk(&steps[1], iteration)?;
                }
                Ok(())
            }
            Step::Labelled(label, body) => {
                let start = context.clocks.map(|clocks| (clocks, clocks.now()));
                walk(body, iteration)?;
                if let Some((clocks, start)) = start {
                    clocks.end_label(*label, start);
                }
                Ok(())
            }
            Step::Loop(count, body) => match &**body {
                // SAFETY: `run` holds the engine exclusively and has checked the context, and no slice is alive.
                Step::Phases(phases) => unsafe { self.team.run_phases(context, phases, 0..*count) },
                _ => (0..*count).try_for_each(|iteration| walk(body, iteration)),
            },
            // SAFETY: as above.
            Step::Phases(phases) => unsafe { self.team.run_phases(context, phases, iteration..iteration + 1) },
            Step::Call(function) => host.call(*function),
            Step::Upload(stream, buffer) => host.upload(*stream, write(*buffer)),
            Step::Download(stream, buffer) => host.download(*stream, read(*buffer)),
            Step::Start(index) => host.start(*index, read(executable.collectives[*index].from)),
            Step::Finish(index) => host.finish(*index, write(executable.collectives[*index].to)),
        }
    }
}
